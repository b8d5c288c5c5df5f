"""Reading many ranges of open files by few system calls."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from operator import add, eq
from typing import TypeAlias

from blazarr.buffers import table_of
from blazarr.storage import files, ring
from blazarr.storage.chatter import Chatter

# Unwanted bytes that are cheaper to read than to step over, and where they go.
_GAP_BYTES = 8 << 10
_WASTE = memoryview(bytearray(_GAP_BYTES))

# A file, the start and length of a stretch of it, and where its pieces go: a slice of the room, or waste.
_Call: TypeAlias = tuple[int, int, int, list[slice | memoryview]]


def plan(folder: str, fds: list[int], starts: list[int], lengths: list[int]) -> Callable[[memoryview], bool]:
    """A function that reads the ranges end to end, from files below `folder`. False if a call falls short."""
    nbytes = sum(lengths)
    if nbytes > files.CALL_BYTES:
        return lambda room: False
    if sum(map(eq, starts[1:], map(add, starts, lengths))) > len(fds) // 16:  # a few are not worth joining
        fds, starts, lengths = _runs(fds, starts, lengths)
    if len(fds) == 1:
        return lambda room: bool(files.preadv(fds[0], (room,), starts[0]) == nbytes)
    if len(fds) >= ring.LEAST_RANGES:
        table = table_of(fds, starts, lengths, list(accumulate(lengths[:-1], initial=0)))
        return lambda room: ring.read_ranges(folder, table, room) or _make(_calls(fds, starts, lengths), room)
    calls = _calls(fds, starts, lengths)
    return lambda room: _make(calls, room)


def _runs(fds: list[int], starts: list[int], lengths: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Join each range to the one before it, where it carries on from that."""
    runs: tuple[list[int], list[int], list[int]] = [], [], []
    run_fds, run_starts, run_lengths = runs
    last = stop = -1
    for fd, start, length in zip(fds, starts, lengths, strict=True):
        if start == stop and fd == last:
            run_lengths[-1] += length
        else:
            run_fds.append(last := fd)
            run_starts.append(start)
            run_lengths.append(length)
        stop = start + length
    return runs


def _calls(fds: list[int], starts: list[int], lengths: list[int]) -> list[_Call]:
    """Ranges that lie close together, in whatever order, take one call."""
    calls: list[_Call] = []
    pieces: list[slice | memoryview] = []
    last = first = stop = -1
    for fd, start, length, at in sorted(zip(fds, starts, lengths, accumulate(lengths, initial=0))):  # noqa: B905
        if fd != last or not 0 <= start - stop <= _GAP_BYTES or len(pieces) > files.IOV_MAX - 2:
            if pieces:
                calls.append((last, first, stop - first, pieces))
            pieces, last, first = [], fd, start
        elif start > stop:
            pieces.append(_WASTE[: start - stop])
        pieces.append(slice(at, at + length))
        stop = start + length
    return [*calls, (last, first, stop - first, pieces)]


def _make(calls: list[_Call], room: memoryview) -> bool:
    with Chatter(len(calls), len(room)):
        for fd, start, length, pieces in calls:
            vector = [room[piece] if isinstance(piece, slice) else piece for piece in pieces]
            if files.preadv(fd, vector, start) != length:
                return False
    return True
