"""Calls of Linux that `os` lacks. Those on files are for shortcuts that pay on some filesystems."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import starmap

# Reserving less than this is not worth the call.
LEAST_RESERVED_BYTES = 1 << 20

# From <linux/magic.h>.
_FILESYSTEMS = {0xEF53: "ext4", 0x58465342: "xfs", 0x9123683E: "btrfs", 0x01021994: "tmpfs"}
# The file's length must still grow only as its data reaches the disk, so that a loss of power shows.
_KEEP_SIZE = 1
_START_WRITING = 2
_NO_REPLACE = 1


@functools.cache
def libc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    library, word = ctypes.CDLL(None, use_errno=True), ctypes.c_long
    try:
        library.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, word, word]
        library.sync_file_range.argtypes = [ctypes.c_int, word, word, ctypes.c_uint]
        library.mmap.argtypes = [ctypes.c_void_p, word, ctypes.c_int, ctypes.c_int, ctypes.c_int, word]
        library.munmap.argtypes = [word, word]
        library.madvise.argtypes = [word, word, ctypes.c_int]
        library.mincore.argtypes = [word, word, ctypes.c_char_p]
        library.mmap.restype = library.syscall.restype = word
    except AttributeError:
        return None
    return library


@functools.cache
def is_unfiltered() -> bool:
    """A filter of system calls, as in most containers, may kill the process for trying an unusual one."""
    if libc() is not None:
        with suppress(OSError), open("/proc/self/status", "rb") as status:
            return b"Seccomp:\t0\n" in status.read()
    return False


def filesystem(where: int | str) -> str | None:
    """That of an open file or of a path, if it is one that has shortcuts."""
    library, status = libc(), (ctypes.c_long * 32)()
    if library is None:
        return None
    if isinstance(where, int):
        failed = library.fstatfs(where, status)
    else:
        failed = library.statfs(os.fsencode(where), status)
    return None if failed else _FILESYSTEMS.get(status[0])


@functools.lru_cache
def filesystem_of(folder: str) -> str | None:
    """Remembered, which the answer for a descriptor cannot be."""
    return filesystem(folder)


@functools.cache
def can_rename_to_new() -> bool:
    return hasattr(libc(), "renameat2")


def rename_to_new(renames: Sequence[tuple[int, str, str]]) -> Iterator[int]:
    """Within each open folder, change one name to another that must be free. Gives 0 for each success.

    `os.rename` would replace an empty folder, just as another library creates a file in it.
    """
    library = libc()
    assert library is not None
    calls = [(fd, os.fsencode(old), fd, os.fsencode(new), _NO_REPLACE) for fd, old, new in renames]
    return starmap(library.renameat2, calls)


def reserve(fd: int, start: int, length: int) -> None:
    """Give a new file its blocks just ahead of a large write, which ext4 then takes a third faster.

    Elsewhere this can cost a round trip, or turn compression off. A failure is left for the write to meet.
    """
    # `os.posix_fallocate` cannot keep the size.
    if (library := libc()) is not None:
        library.fallocate(fd, _KEEP_SIZE, start, length)


def start_flush(fd: int) -> None:
    """Set the disk to work on what a file has so far. A later sync meets any error."""
    if (library := libc()) is not None:
        library.sync_file_range(fd, 0, 0, _START_WRITING)
