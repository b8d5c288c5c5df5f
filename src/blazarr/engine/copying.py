"""Strided copies, arranged so that NumPy's loops are long and stay in the processor's cache."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.engine.scratch import Scratch

# Below these, an assignment, or NumPy's loop over one row, costs more than the bytes that it moves.
SMALL_COPY_BYTES = 16 << 10
_SHORT_ROW_BYTES = 512
_SHORT_ROW_ITEMS = 4
_LINE_BYTES = 64
# Addresses a multiple of this apart compete for the same few lines of the cache.
_ALIASING_BYTES = 256
_LARGEST_STAGED_BYTES = 8 << 20
_row_type = functools.cache(lambda nbytes: np.dtype((np.void, nbytes)))


def assign(target: NDArray[Any], source: NDArray[Any]) -> None:
    """`target[...] = source`, for arrays of one shape."""
    size = target.itemsize
    if target.nbytes <= SMALL_COPY_BYTES or target.dtype.hasobject or source.dtype.hasobject:
        target[...] = source
    elif target.strides[-1] == size == source.strides[-1] and target.shape[-1] > 1:
        _assign_rows(target, source)
    else:
        _assign_across(target.squeeze(), source.squeeze())


def row_type(array: NDArray[Any], dtype: np.dtype[Any], stride: int) -> np.dtype[Any] | None:
    """The type that moves each short row as one item, to or from items of `dtype` that are `stride` apart."""
    nbytes = array.shape[-1] * stride
    packed = array.strides[-1] == stride == dtype.itemsize and array.dtype == dtype
    return _row_type(nbytes) if packed and stride < nbytes <= _SHORT_ROW_BYTES else None


def _assign_rows(target: NDArray[Any], source: NDArray[Any]) -> None:
    if (row := row_type(target, source.dtype, source.strides[-1])) is not None:
        target, source = target.view(row), source.view(row)
    target[...] = source


def _assign_across(target: NDArray[Any], source: NDArray[Any]) -> None:
    """NumPy walks along the target's rows, however the source lies."""
    if target.ndim < 2:
        target[...] = source
        return
    order = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    target, source = target.transpose(order), source.transpose(order)
    length, step = target.shape[-1], abs(source.strides[-1])
    if target.strides[-1] == target.itemsize == source.strides[-1]:
        _assign_rows(target, source)
    elif length <= _SHORT_ROW_ITEMS and step:
        for column in range(length):
            assign(target[..., column], source[..., column])
    elif step and step % _ALIASING_BYTES == 0 and length > 8 and source.nbytes <= _LARGEST_STAGED_BYTES:
        # Restack the source with an odd number of cache lines between the items of a target row.
        inner = sorted(range(source.ndim - 1), key=lambda axis: -abs(source.strides[axis]))
        target, source = target.transpose(-1, *inner), source.transpose(-1, *inner)
        first = source[0]
        pitch = (-(-first.nbytes // _LINE_BYTES) | 1) * _LINE_BYTES
        with Scratch() as scratch:
            room = scratch.take(length * pitch)
            strides = np.ndarray(first.shape, source.dtype, room).strides
            staged = np.ndarray(source.shape, source.dtype, room, strides=(pitch, *strides))
            staged[...] = source
            target[...] = staged
    else:
        target[...] = source
