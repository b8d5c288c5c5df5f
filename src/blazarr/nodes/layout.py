"""The shape, chunk shape and shard shape of a new array, from what users pass or from zarr-python's guess."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from blazarr.format.documents import brief

Shape = tuple[int, ...]

_KIB, _MIB = 1 << 10, 1 << 20


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _is_sequence(value: object) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
    )


def _integer(value: Any, name: str, whole: object) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer or a sequence of integers, not {brief(whole)}")


def parse_shape(shape: Any) -> Shape:
    lengths = tuple(
        _integer(length, "shape", shape) for length in (shape if _is_sequence(shape) else [shape])
    )
    if not all(0 <= length < 2**63 for length in lengths):
        raise ValueError(f"each length in shape must be from 0 to 2**63 - 1, not {brief(lengths)}")
    return lengths


def parse_block_shape(value: Any, shape: Shape, name: str, unit: Shape | None = None) -> Shape:
    """`chunks` or `shards` as a shape. -1 or None spans an axis, in whole `unit`s; False spans them all."""
    lengths = list(value) if _is_sequence(value) else [-1 if value is False else value] * len(shape)
    if any(map(_is_sequence, lengths)):
        raise ValueError(f"{name}={brief(value)} asks for a rectilinear grid, which is not supported")
    if len(lengths) != len(shape):
        raise ValueError(f"{name} has {len(lengths)} dimensions but shape has {len(shape)} dimensions")
    block = []
    for given, span, step in zip(lengths, shape, unit or (1,) * len(shape), strict=True):
        length = -1 if given is None else _integer(given, name, value)
        if length < 1 and length != -1:
            raise ValueError(f"each length in {name} must be positive or -1, not {brief(value)}")
        block.append(step * max(1, -(-span // step)) if length == -1 else length)
    if unit and any(length % step for length, step in zip(block, unit, strict=True)):
        raise ValueError(f"{name} {tuple(block)} must be divisible by chunks {unit} along every axis")
    return tuple(block)


def guess_chunks(shape: Shape, itemsize: int, *, sharded: bool = False) -> Shape:
    """Halve the axes in turn until a chunk is near a target that doubles with each tenfold of array size."""
    ceiling = _MIB if sharded else 64 * _MIB
    chunks = [max(length, 1) for length in shape]
    tenfolds = math.log10(math.prod(chunks) * itemsize) - math.log10(_MIB)
    target = min(max(256 * _KIB * 2**tenfolds, 128 * _KIB), ceiling)
    for axis in itertools.cycle(range(len(shape))):
        items = math.prod(chunks)
        if items == 1 or items * itemsize < min(1.5 * target, ceiling):
            break
        chunks[axis] = -(-chunks[axis] // 2)
    return tuple(chunks)


def guess_shards(shape: Shape, chunks: Shape, itemsize: int, target_bytes: int | None) -> Shape:
    """Two chunks along each long axis or, given a target size, the most that fit along all axes alike."""
    pairs = list(zip(shape, chunks, strict=True))
    if target_bytes is None or not shape:
        return tuple(2 * chunk if length // chunk > 8 else chunk for length, chunk in pairs)
    most_chunks = target_bytes // (math.prod(chunks) * itemsize)
    count = round(most_chunks ** (1 / len(shape)))
    if count ** len(shape) > most_chunks:
        count -= 1
    count = max(1, min(count, *(length // chunk for length, chunk in pairs)))
    return tuple(count * chunk for chunk in chunks)
