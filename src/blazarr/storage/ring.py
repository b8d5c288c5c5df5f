"""Reading many small files, or many ranges of files, by one system call, through Linux's io_uring.

Opening, reading and closing a file from Python hands the GIL over four times, so a second thread gains
nothing. A ring does all that for a whole batch without the GIL. It is only a shortcut: whatever it cannot do,
or meets an error in, is left to the plain calls.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import ABSENT
from blazarr.storage.linux import is_ext4, libc

T = TypeVar("T")

# Fewer do not pay for filling in the requests.
LEAST_FILES = 24
LEAST_RANGES = 32
_AT_ONCE = 256
_STEPS = 3  # open, read, close
# The requests for files come first, and then those for ranges.
_FIRST_RANGE = _STEPS * _AT_ONCE
_ENTRIES = _FIRST_RANGE + _AT_ONCE

# From <linux/io_uring.h>. The numbers of the calls are the same on the processors that `_allowed` names.
_SETUP, _ENTER, _REGISTER = 425, 426, 427
_OPENAT, _READV, _CLOSE, _READ = 18, 1, 19, 22
_FIXED_FILE, _HARD_LINK = 1, 8
_GET_EVENTS, _REGISTERED_RING = 1, 16
_REGISTER_FILES, _REGISTER_RING = 2, 20
_LINKED_FILE = 1 << 12  # a feature of Linux 5.18: a read may name the file that the step before it opens
_REQUESTS_AT = 0x10000000
_CURRENT_FOLDER = -100
_REQUEST = np.dtype(
    {
        "names": ["operation", "flags", "fd", "offset", "address", "length", "tag", "slot"],
        "formats": ["u1", "u1", "i4", "u8", "u8", "u4", "u8", "u4"],
        "offsets": [0, 1, 4, 8, 16, 24, 32, 44],
        "itemsize": 64,
    }
)
_RESULT = np.dtype([("tag", "u8"), ("value", "i4"), ("flags", "u4")])


@functools.cache
def _allowed() -> bool:
    """Not under a filter of system calls, as in most containers: one may kill the process for trying."""
    if libc() is not None and os.uname().machine in ("x86_64", "aarch64"):
        with suppress(OSError), open("/proc/self/status", "rb") as status:
            return b"Seccomp:\t0\n" in status.read()
    return False


@functools.lru_cache
def _suits(folder: str) -> bool:
    """On other filesystems, a ring may hand each request to a kernel thread."""
    return _allowed() and is_ext4(folder)


def _call(number: int, *arguments: int) -> int:
    library = libc()
    assert library is not None
    result: int = library.syscall(*map(ctypes.c_long, (number, *arguments, 0, 0, 0, 0, 0, 0)[:7]))
    if result < 0:
        raise OSError(ctypes.get_errno(), "io_uring")
    return result


def _address(array: NDArray[np.generic] | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


class _Ring:
    """One thread's ring. It is registered with that thread, so takes none of the process's descriptors."""

    def __init__(self) -> None:
        parameters = np.zeros(30, "u4")
        fd = _call(_SETUP, _ENTRIES, _address(parameters))
        try:
            if not parameters[5] & _LINKED_FILE:
                raise OSError(errno.ENOSYS, "io_uring")
            self._map_queues(fd, parameters.tolist())
            slots = np.full(_AT_ONCE, -1, "i4")
            _call(_REGISTER, fd, _REGISTER_FILES, _address(slots), _AT_ONCE)
            registration = np.array([-1, 0, fd, 0], "i4")
            _call(_REGISTER, fd, _REGISTER_RING, _address(registration), 1)
            self._number = int(registration[0])
        finally:
            os.close(fd)
        self._count = np.arange(_ENTRIES, dtype="u8")
        # For each file its share of the room, and then one byte that shows whether it is longer than that.
        self._excess = np.zeros(1, "u1")
        self._vectors = np.array([[0, 0, _address(self._excess), 1]] * _AT_ONCE, "u8")
        self._requests["tag"] = self._count
        steps = self._requests[:_FIRST_RANGE].reshape(_AT_ONCE, _STEPS)
        steps["operation"] = _OPENAT, _READV, _CLOSE
        steps["flags"] = _HARD_LINK, _HARD_LINK | _FIXED_FILE, 0
        opening, reading, closing = steps.T
        files = self._count[:_AT_ONCE]
        opening["fd"], opening["slot"], closing["slot"] = _CURRENT_FOLDER, files + 1, files + 1
        reading["fd"], reading["length"] = files, 2
        reading["address"] = _address(self._vectors) + self._vectors.strides[0] * files
        self._path_addresses = opening["address"]
        ranges = self._requests[_FIRST_RANGE:]
        ranges["operation"] = _READ
        self._range_fields = [ranges[name] for name in ("fd", "offset", "length", "address")]

    def _map_queues(self, fd: int, parameters: list[int]) -> None:
        results, sending, receiving = parameters[1], parameters[10:20], parameters[20:30]
        queues = self._map(fd, max(sending[6] + 4 * _ENTRIES, receiving[5] + _RESULT.itemsize * results), 0)
        self._words = queues[: len(queues) // 4 * 4].view("u4").data
        self._taken, self._sent = sending[0] // 4, sending[1] // 4
        self._seen, self._done = receiving[0] // 4, receiving[1] // 4
        self._queue = queues[sending[6] :][: 4 * _ENTRIES].view("u4")
        self._results = queues[receiving[5] :][: _RESULT.itemsize * results].view(_RESULT)
        self._requests = self._map(fd, _REQUEST.itemsize * _ENTRIES, _REQUESTS_AT).view(_REQUEST)

    def _map(self, fd: int, length: int, offset: int) -> NDArray[np.uint8]:
        # Python's `mmap` would keep a descriptor.
        library = libc()
        assert library is not None
        access = mmap.PROT_READ | mmap.PROT_WRITE
        start = library.mmap(None, length, access, mmap.MAP_SHARED, fd, offset)
        if start == -1:
            raise OSError(ctypes.get_errno(), "io_uring")
        memory = (ctypes.c_uint8 * length).from_address(start)
        weakref.finalize(memory, library.munmap, start, length).atexit = False
        return np.frombuffer(memory, "u1")

    def read_files(self, paths: NDArray[np.intp], room: int, share: int) -> list[int]:
        count = len(paths)
        self._path_addresses[:count] = paths
        self._vectors[:count, 0] = self._count[:count] * share + room
        self._vectors[:count, 1] = share
        values = self._run(0, _STEPS * count)
        opened, lengths = values[0::_STEPS], values[1::_STEPS]
        if values.min() < 0:
            lengths[(opened < 0) | (lengths < 0)] = share + 1
            lengths[opened == -errno.ENOENT] = ABSENT
        found: list[int] = lengths.tolist()
        return found

    def read_ranges(self, *columns: list[int]) -> list[int]:
        """Given each range's descriptor, offset, length and address, say how many bytes came."""
        count = len(columns[0])
        for field, column in zip(self._range_fields, columns, strict=True):
            field[:count] = column
        found: list[int] = self._run(_FIRST_RANGE, count).tolist()
        return found

    def _run(self, first: int, count: int) -> NDArray[np.int32]:
        """Carry out some of the requests, and return their results."""
        words = self._words
        positions = self._count[:count] + words[self._sent]
        self._queue[positions % _ENTRIES] = self._count[first : first + count]
        end = (words[self._sent] + count) & 0xFFFFFFFF
        interruption = None
        words[self._sent] = end
        # The kernel is writing to the caller's memory, so not even Ctrl-C may cut this short.
        while True:
            try:
                if words[self._done] == end:
                    break
                unsent = (end - words[self._taken]) & 0xFFFFFFFF
                _call(_ENTER, self._number, unsent, count, _GET_EVENTS | _REGISTERED_RING)
            except OSError as error:
                if words[self._taken] == words[self._done] and error.errno != errno.EINTR:
                    raise
            except BaseException as error:
                interruption = error
        results = self._results[positions % len(self._results)]
        words[self._seen] = end
        if interruption is not None:
            raise interruption
        values = np.empty(first + count, "i4")
        values[results["tag"]] = results["value"]
        return values[first:]


class _Here(threading.local):
    ring: _Ring | None = None
    usable = True


def _with_ring(folder: str, work: Callable[[_Ring], T]) -> T | None:
    here = _here
    if here.usable and _suits(folder):
        # Stays off after any exception, which may have left the ring's queues in disorder.
        here.usable = False
        with suppress(OSError):
            here.ring = here.ring or _Ring()
            result = work(here.ring)
            here.usable = True
            return result
    return None


def read_files(folder: str, names: Sequence[str], room: memoryview) -> list[int] | None:
    """Read each file into its equal share of `room`; None if there is no ring to be had.

    Gives each file's length, or `ABSENT`, or one more than its share if it is longer or could not be read.
    """

    def work(ring: _Ring) -> list[int] | None:
        text = np.frombuffer(bytearray(os.fsencode(f"\0{folder}".join(["", *names]) + "\0")), "u1")
        paths = np.flatnonzero(text == 0)[:-1] + (_address(text) + 1)
        if len(paths) != len(names):
            return None
        share, found = len(room) // len(names), []
        for first in range(0, len(names), _AT_ONCE):
            found += ring.read_files(paths[first : first + _AT_ONCE], _address(room) + first * share, share)
        return found

    return _with_ring(folder, work)


def read_ranges(folder: str, fds: list[int], starts: list[int], lengths: list[int], room: memoryview) -> bool:
    """Read ranges of files below `folder` end to end into `room`, which holds them; say whether all came."""

    def work(ring: _Ring) -> bool:
        addresses = list(itertools.accumulate(lengths[:-1], initial=_address(room)))
        parts = (slice(first, first + _AT_ONCE) for first in range(0, len(fds), _AT_ONCE))
        return all(ring.read_ranges(fds[p], starts[p], lengths[p], addresses[p]) == lengths[p] for p in parts)

    return len(room) > 0 and bool(_with_ring(folder, work))


def _start_afresh() -> None:
    global _here
    _here = _Here()


_here = _Here()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
