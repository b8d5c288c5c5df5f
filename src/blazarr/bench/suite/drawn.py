"""Random cases with the awkwardness of real arrays. Each depends only on the seed and its own number."""

from __future__ import annotations

import math
import random

import numpy as np

from blazarr.bench.units import shape_text
from blazarr.bench.worker.layout import CODECS, Layout, Selection
from blazarr.bench.worker.tasks import Read, Task, Write

_CHUNK_BYTES = (4e3, 50e6)
_ARRAY_BYTES = (16e6, 96e6)
_MOST_CHUNKS = 4000  # keeps the slowest libraries to a few seconds


def draw(seed: int, number: int, size: float = 1) -> tuple[Task, str]:
    """A task and its description; `size` shrinks everything."""
    dice = random.Random(f"{seed}/{number}")
    layout = _layout(dice, size)
    kind = dice.choice(("whole", "unaligned", "strided", "thin", "scattered"))
    work = dice.choice(("read", "read", "write", "overwrite"))
    selections = () if kind == "whole" else (_selection(dice, kind, layout.shape),)
    task = (
        Read(layout, selections=selections)
        if work == "read"
        else Write(layout, selections=selections, overwrite=work == "overwrite")
    )
    grid = shape_text(layout.chunks) + (f" in {shape_text(layout.shards)}" if layout.shards else "")
    words = [f"{work} {kind}", f"{shape_text(layout.shape)} {layout.dtype}", grid, layout.codec]
    return task, ", ".join(words + ["v2"] * (layout.zarr_format == 2) + ["F"] * (layout.order == "F"))


def _between(dice: random.Random, least: float, most: float) -> float:
    return float(least * (most / least) ** dice.random())


def _shares(dice: random.Random, total: float, ndim: int) -> list[float]:
    """Factors of `total`, in rising order, as arrays tend to have their longest axes last."""
    weights = sorted(dice.random() + 0.1 for _ in range(ndim))
    return [total ** (weight / sum(weights)) for weight in weights]


def _layout(dice: random.Random, size: float) -> Layout:
    ndim, dtype = (
        dice.choice((1, 2, 2, 3, 3, 3, 4, 5)),
        dice.choice(("u1", "u2", "i2", "i4", "f4", "f4", "f8")),
    )
    chunk_bytes = max(256, _between(dice, *_CHUNK_BYTES) * size)
    chunks = tuple(max(1, round(n)) for n in _shares(dice, chunk_bytes / np.dtype(dtype).itemsize, ndim))
    count = min(_MOST_CHUNKS, max(1.2, _between(dice, *_ARRAY_BYTES) * size / chunk_bytes))
    while True:
        counts = _shares(dice, count, ndim)
        dice.shuffle(counts)
        # Real arrays do not overhang on every axis at once, which would store mostly padding.
        counts = [n if n > 1.5 or n == max(counts) else 1 for n in counts]
        if math.prod(map(math.ceil, counts)) <= 3 * math.prod(counts):
            break
        count *= 1.05
    shape = tuple(math.ceil(chunk * n) for chunk, n in zip(chunks, counts, strict=True))
    zarr_format, shards = dice.choice((2, 3, 3)), None
    if zarr_format == 3 and dice.random() < 0.6:
        per_shard = (math.ceil(n / dice.choice((1, 1, 2, 3))) for n in counts)
        shards = tuple(chunk * n for chunk, n in zip(chunks, per_shard, strict=True))
    order = "F" if ndim > 1 and dice.random() < 0.2 else "C"
    return Layout(shape, dtype, chunks, shards, dice.choice(("none", *CODECS)), zarr_format, order)


def _selection(dice: random.Random, kind: str, shape: tuple[int, ...]) -> Selection:
    key: list[object] = [slice(None)] * len(shape)
    axis = dice.choice([axis for axis, length in enumerate(shape) if length > 1])
    if kind == "unaligned":
        return tuple(slice(dice.randint(0, n // 4), n - dice.randint(0, n // 4)) for n in shape)
    if kind == "strided":
        steps = [
            dice.choice((2, 3, 4, 10)) if i == axis or dice.random() < 0.4 else None
            for i in range(len(shape))
        ]
        return tuple(slice(0, n, step) for n, step in zip(shape, steps, strict=True))
    if kind == "thin":
        start = dice.randrange(shape[axis])
        key[axis] = slice(start, min(shape[axis], start + (1 if len(shape) > 1 else 1000)))
    elif len(shape) > 1 and dice.random() < 0.5:  # whole planes, or else single points
        key[axis] = sorted(dice.sample(range(shape[axis]), max(1, min(100, shape[axis] // 8))))
    else:
        flat = dice.sample(range(math.prod(shape)), min(math.prod(shape), round(_between(dice, 100, 20_000))))
        return tuple(coordinates.tolist() for coordinates in np.unravel_index(flat, shape))
    return tuple(key)
