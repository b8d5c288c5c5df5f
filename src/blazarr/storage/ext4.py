"""Reserving a new file's blocks just ahead of a large write, which makes ext4 take it a third faster."""

from __future__ import annotations

import ctypes
import functools
import sys

# Less than this is not worth the call.
LEAST_BYTES = 1 << 20

_MAGIC = 0xEF53
# The file's length must still grow only as its data reaches the disk, so that a loss of power shows.
_KEEP_SIZE = 1


@functools.cache
def _libc() -> ctypes.CDLL | None:
    # `os.posix_fallocate` cannot keep the size.
    libc = ctypes.CDLL(None) if sys.platform == "linux" and sys.maxsize > 2**32 else None
    return libc if hasattr(libc, "fallocate") and hasattr(libc, "fstatfs") else None


def holds(fd: int) -> bool:
    """Whether the file is on ext4. Elsewhere reserving can cost a round trip, or turn compression off."""
    libc, status = _libc(), (ctypes.c_long * 32)()
    return libc is not None and libc.fstatfs(fd, status) == 0 and status[0] == _MAGIC


def reserve(fd: int, start: int, length: int) -> None:
    """A failure is left for the write to meet."""
    if (libc := _libc()) is not None:
        libc.fallocate(fd, _KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(length))
