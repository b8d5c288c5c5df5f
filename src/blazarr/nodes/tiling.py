"""Cutting a shape into blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence


def grid_shape(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // step) for length, step in zip(shape, chunks, strict=True))


def aligned_block(shape: Sequence[int], unit: Sequence[int], items: int) -> tuple[int, ...]:
    """The largest block of whole units with at most `items` elements, or one unit. Last axes grow first."""
    block = list(unit)
    for axis in reversed(range(len(shape))):
        room = items // math.prod(map(min, block, (max(length, 1) for length in shape)))
        block[axis] *= max(1, min(room, -(-shape[axis] // unit[axis])))
    return tuple(block)


def regions(shape: Sequence[int], block: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    for corner in itertools.product(*map(range, [0] * len(shape), shape, block)):
        yield tuple(slice(low, min(low + step, n)) for low, step, n in zip(corner, block, shape, strict=True))
