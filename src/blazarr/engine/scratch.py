"""Working memory that is used again and again."""

from __future__ import annotations

import os
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import NO_ROOM

_BUFFER_BYTES = 2 << 20
_ROUNDING_BYTES = 512 << 10
_LARGEST_USUAL_BYTES = 9 << 20  # the largest chunk that is taken whole by choice, with room to spare
# For up to 16 cores, so that a large machine's processes do not each keep gigabytes.
_KEPT_COUNT = 3 * min(os.cpu_count() or 1, 16) + 2
# Codecs that take only whole chunks need larger buffers. Beyond this size, glibc would not keep one either.
_LARGEST_KEPT_BYTES = 33 << 20
# Larger buffers are kept only within what the usual ones might take together.
_KEPT_BYTES = _KEPT_COUNT * _LARGEST_USUAL_BYTES

# By length, the latest of equals first. Were a large one lent for little, its own user would make another.
# They are arrays, since views of one memoryview must not pass between calls (see `pool`).
_spare: list[NDArray[np.uint8]] = []

# Freeing one large block teaches glibc to keep smaller ones for reuse. Until then, each buffer that a codec
# returns is mapped, faulted in and unmapped again.
np.empty(_LARGEST_USUAL_BYTES, np.uint8)


def _place_of(nbytes: int) -> int:
    """That of the shortest spare buffer that holds so much. Other threads may change the list meanwhile."""
    return bisect_left(_spare.copy(), nbytes, key=len)


def _borrow(nbytes: int) -> NDArray[np.uint8]:
    try:
        if len(buffer := _spare.pop(min(_place_of(nbytes), len(_spare) - 1))) >= nbytes:
            return buffer
    except IndexError:
        pass
    # Rounded up, as the next step may be a little longer.
    return np.empty(max(nbytes + -nbytes % _ROUNDING_BYTES, _BUFFER_BYTES) + 64, np.uint8)


def _keep(buffer: NDArray[np.uint8]) -> None:
    nbytes = len(buffer)
    if nbytes > _LARGEST_KEPT_BYTES or len(_spare) >= _KEPT_COUNT:
        return
    if nbytes <= _LARGEST_USUAL_BYTES or sum(map(len, _spare), nbytes) <= _KEPT_BYTES:
        _spare.insert(_place_of(nbytes), buffer)


class Scratch:
    """Lends bytes that were used before: fresh memory costs a page fault for every 4 KiB."""

    __slots__ = ("_buffers", "_room")

    def __init__(self, first: memoryview = NO_ROOM) -> None:
        """`first` is lent before anything else."""
        self._buffers: list[NDArray[np.uint8]] = []
        self._room = first

    def take(self, nbytes: int) -> memoryview:
        room = self._room
        if len(room) < nbytes or room is NO_ROOM:
            self._buffers.append(buffer := _borrow(nbytes))
            room = buffer.data
        self._room = room[(nbytes + 63) & ~63 :]
        return room[:nbytes]

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        # After a failure, a task that was left behind may still be using them.
        if failure is None:
            for buffer in reversed(self._buffers):
                _keep(buffer)
