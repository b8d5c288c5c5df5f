"""Reading many ranges of open files by few system calls."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from operator import add
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import table_of
from blazarr.storage import disk, files, ring
from blazarr.storage.chatter import Chatter

# Unwanted bytes that are cheaper to read than to step over, and where they go.
_GAP_BYTES = 8 << 10
_WASTE = bytearray(_GAP_BYTES)

# A file, the start and length of a stretch of it, and where its pieces go: a slice of the room, or waste.
_Call: TypeAlias = tuple[int, int, int, list[slice | memoryview]]


def plan(folder: str, fds: list[int], starts: list[int], lengths: list[int]) -> Callable[[memoryview], bool]:
    """A function that reads the ranges end to end, from files below `folder`. False if a call falls short."""
    nbytes = sum(lengths)
    if nbytes > files.CALL_BYTES:
        return lambda room: False
    if len(fds) >= ring.LEAST_RANGES:
        table = _joined(table_of(fds, starts, lengths))
        if table.shape[1] >= ring.LEAST_RANGES:
            return lambda room: ring.read_ranges(folder, table, room) or _without_ring(table, room)
        fds, starts, lengths, _ = table.tolist()
    if starts[1:] == list(map(add, starts, lengths[:-1])) and len(set(fds)) == 1:
        return lambda room: files.preadv(fds[0], (room,), starts[0]) == nbytes
    calls = _calls(fds, starts, lengths)
    return lambda room: _make(calls, room)


def _joined(ranges: NDArray[np.int64]) -> NDArray[np.int64]:
    """Join each range to any that it carries on from. A fourth row gives their places in the room."""
    fds, starts, lengths = ranges
    begins = np.ones(len(fds), bool)
    begins[1:] = (starts[1:] != starts[:-1] + lengths[:-1]) | (fds[1:] != fds[:-1])
    [firsts] = begins.nonzero()
    lengths = np.add.reduceat(lengths, firsts)
    return np.array([fds[firsts], starts[firsts], lengths, lengths.cumsum() - lengths])


def _without_ring(table: NDArray[np.int64], room: memoryview) -> bool:
    fds, starts, lengths, _ = table.tolist()
    if len(room) > len(fds) * _GAP_BYTES:
        return _make(_calls(fds, starts, lengths), room)
    # The first range alone tells whether the disk is needed.
    series = disk.Series(len(fds), lambda _: disk.ask_for_ranges(zip(fds, starts, lengths, strict=True)))
    first, rest = room[: lengths[0]], room[lengths[0] :]
    if not series.read(0, fds[0], (first,), starts[0], len(first)):
        return False
    # Short ranges are copied once more in less time than it takes to plan their calls.
    with Chatter(len(fds), len(room)):
        data = b"".join(map(files.pread, fds[1:], lengths[1:], starts[1:]))
    rest[: len(data)] = data
    return len(data) == len(rest)


def _calls(fds: list[int], starts: list[int], lengths: list[int]) -> list[_Call]:
    """Ranges that lie close together, in whatever order, take one call."""
    calls: list[_Call] = []
    pieces: list[slice | memoryview] = []
    last = first = stop = -1
    waste = memoryview(_WASTE)
    for fd, start, length, at in sorted(zip(fds, starts, lengths, accumulate(lengths, initial=0))):  # noqa: B905
        if fd != last or not 0 <= start - stop <= _GAP_BYTES or len(pieces) > files.IOV_MAX - 2:
            if pieces:
                calls.append((last, first, stop - first, pieces))
            pieces, last, first = [], fd, start
        elif start > stop:
            pieces.append(waste[: start - stop])
        pieces.append(slice(at, at + length))
        stop = start + length
    return [*calls, (last, first, stop - first, pieces)]


def _make(calls: list[_Call], room: memoryview) -> bool:
    series = disk.Series(len(calls), lambda place: disk.ask_for_ranges(call[:3] for call in calls[place:]))
    with Chatter(len(calls), len(room)):
        for place, (fd, start, length, pieces) in enumerate(calls):
            vector = [room[piece] if isinstance(piece, slice) else piece for piece in pieces]
            if not series.read(place, fd, vector, start, length):
                return False
    return True
