"""Telling reads that wait for a disk from those that the page cache serves, and keeping that disk busy.

A disk answers many requests nearly as soon as one, so a thread should not wait for each in turn.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from blazarr.storage import files

if sys.platform == "linux":
    import resource

# The flag of a read that takes only what is cached, or 0 where there is none.
NO_WAIT: int = getattr(os, "RWF_NOWAIT", 0) if hasattr(os, "preadv") else 0
# A read this long keeps the disk busy by itself. Left alone, it is cached in larger pages, which are faster.
LONG_READ_BYTES = 512 << 10
_CANNOT_TELL = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


def blocks_read() -> int:
    """A count that grows when this thread reads from a disk. It stays 0 where the system keeps none."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock if sys.platform == "linux" else 0


class Series:
    """Some reads in a row. The first that would wait calls `ask_from` with its place, to order the rest."""

    __slots__ = ("_ask_from", "_flag")

    def __init__(self, count: int, ask_from: Callable[[int], None]) -> None:
        self._ask_from, self._flag = ask_from, NO_WAIT if count > 1 else 0

    def read(self, place: int, fd: int, vector: Sequence[memoryview], start: int, length: int) -> bool:
        """Whether `length` bytes came."""
        if self._flag and length < LONG_READ_BYTES:
            try:
                if files.preadv(fd, vector, start, self._flag) == length:
                    return True
                self._ask_from(place)
            except BlockingIOError:
                self._ask_from(place)
            except NotImplementedError:  # a Python built for an old C library has the flag but not the call
                pass
            except OSError as error:
                if error.errno not in _CANNOT_TELL:
                    raise
            self._flag = 0
        return files.preadv(fd, vector, start) == length


def ask_for_ranges(ranges: Iterable[tuple[int, int, int]]) -> None:
    """Have each (descriptor, start, length) fetched into the cache. An error is left for its read to meet."""
    with suppress(OSError):
        for fd, start, length in ranges:
            if 0 < length < LONG_READ_BYTES:
                os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)


def ask_for_files(folder: str, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            fd = os.open(folder + name, files.READ_FLAGS)
            try:
                ask_for_ranges([(fd, 0, os.lseek(fd, 0, os.SEEK_END))])
            finally:
                os.close(fd)
