"""Working memory that is used again and again."""

from __future__ import annotations

import os
from bisect import bisect_left

import numpy as np

from blazarr.buffers import NO_ROOM

_BUFFER_BYTES = 2 << 20
_STEP_BYTES = 512 << 10
_LARGEST_KEPT_BYTES = 9 << 20  # the largest chunk that is taken whole, with room to spare
_KEPT_COUNT = 3 * (os.cpu_count() or 1) + 2

# By length, the latest of equals first. Were a large one lent for little, its own user would make another.
_spare: list[memoryview] = []

# Freeing one large block teaches glibc to keep smaller ones for reuse. Until then, each buffer that a codec
# returns is mapped, faulted in and unmapped again.
np.empty(_LARGEST_KEPT_BYTES, np.uint8)


def _place_of(nbytes: int) -> int:
    """That of the shortest spare buffer that holds so much. Other threads may change the list meanwhile."""
    return bisect_left(_spare.copy(), nbytes, key=len)


class Scratch:
    """Lends bytes that were used before: fresh memory costs a page fault for every 4 KiB."""

    __slots__ = ("_buffers", "_room")

    def __init__(self, first: memoryview = NO_ROOM) -> None:
        """`first` is lent before anything else."""
        self._buffers: list[memoryview] = []
        self._room = first

    def take(self, nbytes: int) -> memoryview:
        room = self._room
        if len(room) < nbytes:
            try:  # noqa: SIM105 (`suppress` would triple the cost of this method)
                room = _spare.pop(min(_place_of(nbytes), len(_spare) - 1))
            except IndexError:
                pass
            if len(room) < nbytes:
                # Rounded up, as the next step may be a little longer.
                room = np.empty(max(nbytes + -nbytes % _STEP_BYTES, _BUFFER_BYTES) + 64, np.uint8).data
            self._buffers.append(room)
        self._room = room[(nbytes + 63) & ~63 :]
        return room[:nbytes]

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        # After a failure, a task that was left behind may still be using them.
        if failure is None:
            for buffer in reversed(self._buffers):
                if len(buffer) <= _LARGEST_KEPT_BYTES and len(_spare) < _KEPT_COUNT:
                    _spare.insert(_place_of(len(buffer)), buffer)
