"""Reading many ranges of open files by few system calls."""

from __future__ import annotations

from collections.abc import Iterator

from blazarr.buffers import Packed
from blazarr.storage import files, ring
from blazarr.storage.chatter import Chatter

# Unwanted bytes that are cheaper to read than to step over, and where they go.
_GAP_BYTES = 8 << 10
_WASTE = memoryview(bytearray(_GAP_BYTES))


def read(folder: str, fds: list[int], starts: list[int], outs: Packed) -> bool:
    """Fill `outs`, which lie end to end, from files below `folder`. False if any call fell short."""
    room = outs.span()
    if len(room) > files.CALL_BYTES:
        return False
    fds, starts, lengths = _runs(fds, starts, outs.lengths)
    if len(fds) == 1:
        return bool(files.preadv(fds[0], (room,), starts[0]) == len(room))
    if len(fds) >= ring.LEAST_RANGES and ring.read_ranges(folder, fds, starts, lengths, room):
        return True
    calls = list(_vectors(fds, starts, Packed(room, lengths)))
    with Chatter(len(calls), len(room)):
        return all(files.preadv(fd, vector, start) == stop - start for fd, vector, start, stop in calls)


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


def _vectors(
    fds: list[int], starts: list[int], outs: Packed
) -> Iterator[tuple[int, list[memoryview], int, int]]:
    """Ranges that lie close together, in whatever order, take one call: its file, buffers, start and stop."""
    vector: list[memoryview] = []
    last = first = stop = -1
    for fd, start, _, out in sorted(zip(fds, starts, range(len(fds)), outs, strict=True)):
        if fd != last or not 0 <= start - stop <= _GAP_BYTES or len(vector) > files.IOV_MAX - 2:
            if vector:
                yield last, vector, first, stop
            vector, last, first = [], fd, start
        elif start > stop:
            vector.append(_WASTE[: start - stop])
        vector.append(out)
        stop = start + len(out)
    yield last, vector, first, stop
