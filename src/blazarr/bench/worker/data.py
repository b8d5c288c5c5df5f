"""The data that is written, the same in every process, and the fingerprint that results are checked by."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_BLOCK = 1 << 17  # elements at a time, to stay in the processor's cache
_CUBE = 32


def waves(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> NDArray[Any]:
    """One slow sine wave of amplitude 400 per axis, summed, plus random integers below 16."""
    amplitude = 400 if np.dtype(dtype).itemsize > 1 else 20
    axes = [
        (amplitude * (1 + np.sin(np.arange(length) / 100 + axis + seed))).astype("f4")
        for axis, length in enumerate(shape)
    ]
    split = next(axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) <= _BLOCK)
    outer, inner = (
        functools.reduce(np.add.outer, part, np.zeros(1, "f4")).ravel()
        for part in (axes[:split], axes[split:])
    )
    result = np.empty(shape, dtype)
    rows, bits, step = result.reshape(outer.size, inner.size), np.random.PCG64(seed), _BLOCK // inner.size
    for start in range(0, outer.size, step):
        block = outer[start : start + step, None] + inner
        noise = bits.random_raw(block.size // 8 + 1).view("u1")[: block.size]
        block += (noise & 15).reshape(block.shape)
        rows[start : start + step] = block
    return result


def patchy(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> NDArray[Any]:
    """Waves in a random fifth of the cubes of a grid, and elsewhere zero, which is the fill value."""
    kept = np.random.Generator(np.random.PCG64(seed)).random([-(-n // _CUBE) for n in shape]) < 0.2
    result = waves(shape, dtype, seed)
    result *= kept[np.ix_(*[np.arange(n) // _CUBE for n in shape])]
    return result


def generate(source: str, shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> Any:
    """A value to assign to a region of this shape and type."""
    random = np.random.Generator(np.random.PCG64(seed))
    if source == "waves":
        return waves(shape, dtype, seed)
    if source == "patchy":
        return patchy(shape, dtype, seed)
    if source == "constant":
        return np.dtype(dtype).type(1)
    if source == "random":
        return random.random(shape, dtype="f4")
    if source == "cast":
        values = random.random(shape)
        values *= 2**30
        return values
    if source == "broadcast":
        return random.random(shape[-1], dtype="f4")
    if source == "strided":
        return random.random((*shape[:-1], 2 * shape[-1]), dtype="f4")[..., ::2]
    raise ValueError(f"unknown data source {source!r}")


def fingerprint(arrays: Iterable[Any]) -> int:
    """A checksum of the bytes in C order, at memory speed: a CRC of each tile's row and column sums."""
    crc = 0
    for array in arrays:
        data = np.ascontiguousarray(array).reshape(-1).view("u1")
        whole = data.size - data.size % (1 << 19)
        for tile in data[:whole].view("u8").reshape(-1, 64, 1024):
            crc = zlib.crc32(tile.sum(axis=0).data, zlib.crc32(tile.sum(axis=1).data, crc))
        crc = zlib.crc32(data[whole:].data, crc)
    return crc
