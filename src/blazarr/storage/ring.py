"""Reading many small files, or many ranges of files, by one system call, through Linux's io_uring.

Opening, reading and closing a file from Python hands the GIL over four times, so a second thread gains
nothing. A ring does all that for a whole batch without the GIL. It is only a shortcut: whatever it cannot do,
or meets an error in, is left to the plain calls.
"""

from __future__ import annotations

import ctypes
import errno
import functools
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
from blazarr.forking import register_at_fork
from blazarr.storage.linux import filesystem_of, is_unfiltered, libc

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
        "formats": ["u1", "u1", "i4", "u8", "i8", "u4", "u8", "u4"],
        "offsets": [0, 1, 4, 8, 16, 24, 32, 44],
        "itemsize": 64,
    }
)
_RESULT = np.dtype([("tag", "u8"), ("value", "i4"), ("flags", "u4")])


@functools.cache
def _allowed() -> bool:
    return is_unfiltered() and os.uname().machine in ("x86_64", "aarch64")


def _suits(folder: str) -> bool:
    """On other filesystems, a ring may hand each request to a kernel thread."""
    return _allowed() and filesystem_of(folder) in ("ext4", "xfs", "btrfs")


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
        self._count, self._numbers = np.arange(_ENTRIES, dtype="u8"), np.arange(_ENTRIES, dtype="u4").data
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
        self._queue = queues[sending[6] :][: 4 * _ENTRIES].view("u4").data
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
        results, values = self._run(0, _STEPS * count), np.empty(_STEPS * count, "i4")
        values[results["tag"]] = results["value"]
        opened, lengths = values[0::_STEPS], values[1::_STEPS]
        if values.min() < 0:
            lengths[(opened < 0) | (lengths < 0)] = share + 1
            lengths[opened == -errno.ENOENT] = ABSENT
        found: list[int] = lengths.tolist()
        return found

    def read_ranges(self, table: NDArray[np.int64], room: int) -> int:
        """How many bytes came, less the numbers of any errors."""
        count = table.shape[1]
        fds, starts, lengths, addresses = self._range_fields
        fds[:count], starts[:count], lengths[:count] = table[0], table[1], table[2]
        np.add(table[3], room, out=addresses[:count])
        return int(self._run(_FIRST_RANGE, count)["value"].sum())

    def _run(self, first: int, count: int) -> NDArray[np.void]:
        """Carry out some of the requests. Their results come in any order, and last until the next run."""
        words, start = self._words, self._words[self._sent]
        at, numbers = start % _ENTRIES, self._numbers[first : first + count]
        before_end = min(count, _ENTRIES - at)
        self._queue[at : at + before_end] = numbers[:before_end]
        self._queue[: count - before_end] = numbers[before_end:]
        end = (start + count) & 0xFFFFFFFF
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
        words[self._seen] = end
        if interruption is not None:
            raise interruption
        at = start % len(self._results)
        results = self._results[at : at + count]
        return results if len(results) == count else np.append(results, self._results[: count - len(results)])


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


def read_ranges(folder: str, table: NDArray[np.int64], room: memoryview) -> bool:
    """Read ranges of files below `folder` end to end into `room`, which they fill; say whether all came.

    The table's rows are their descriptors, offsets, lengths and places in the room.
    """

    def work(ring: _Ring) -> bool:
        address, found = _address(room), 0
        for first in range(0, table.shape[1], _AT_ONCE):
            found += ring.read_ranges(table[:, first : first + _AT_ONCE], address)
        return found == len(room)

    # The kernel would write beyond a room that is too short.
    return 0 < len(room) == table[3, -1] + table[2, -1] and bool(_with_ring(folder, work))


def _start_afresh() -> None:
    global _here
    _here = _Here()


_here = _Here()
register_at_fork(after_in_child=_start_afresh)
