"""What a user assigns, made into an array that can be cast batch by batch without failing halfway."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from blazarr.indexing import Selection


def coerce(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array of `dtype`, or of another numeric type. Raises what NumPy's assignment would."""
    if hasattr(value, "__array__") and not (isinstance(value, np.generic) or is_nullable(value)):
        array: NDArray[Any] = np.asarray(value)
        kinds = array.dtype.kind + dtype.kind
        if kinds in ("ci", "cu", "cf"):
            np.zeros(1, array.dtype).astype(dtype)  # for NumPy's warning, once and on the caller's thread
            return array.real
        if array.dtype == dtype or set(kinds) <= set("biufc"):
            return array
        value = array
    refuse_group(value)
    _refuse_long_strings(value, dtype)
    if isinstance(value, np.generic):
        # Assignment checks a scalar's range, where conversion would wrap it.
        held = np.empty((), dtype)
        held[...] = value
        return held
    return np.asarray(value, dtype)


def is_nullable(value: Any) -> bool:
    """Unless it is told the type, such a column of pandas turns into floats to show what is missing."""
    return hasattr(getattr(value, "dtype", None), "na_value")


def refuse_group(value: Any) -> None:
    """NumPy would take a group, whether Zarr's or h5py's, for the list of its members' names."""
    if hasattr(value, "attrs") and hasattr(value, "keys") and not hasattr(value, "shape"):
        kind = type(value).__name__
        raise TypeError(f"the data must be an array, not a {kind}; blazarr.tools.copy copies a whole group")


def fit(value: Any, selection: Selection, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The value, coerced and broadcast to the selection's shape."""
    if selection.scalar:
        held = np.empty(1, dtype)
        held[0] = value  # NumPy decides whether a sequence may stand for an element
        _refuse_long_strings(value, dtype)
        return held.reshape(())
    if isinstance(value, np.generic) and selection.kind != "basic":
        value = np.asarray(value)
    array, shape = coerce(value, dtype), selection.shape
    if array.shape == shape:
        return array
    extra = max(array.ndim - len(shape), 0)
    if extra and selection.kind == "mask":
        raise TypeError(f"the value for a boolean mask must have 0 or 1 dimensions, not {array.ndim}")
    if extra and selection.kind == "basic" and isinstance(value, list | tuple):
        raise ValueError(f"a sequence of shape {array.shape} is nested too deeply for shape {shape}")
    try:
        return np.broadcast_to(array.reshape(array.shape[extra:]), shape)
    except ValueError:
        raise ValueError(
            f"could not broadcast input array from shape {array.shape} into shape {shape}"
        ) from None


def casting_into(out: NDArray[Any]) -> Literal["same_kind", "safe"]:
    """How values may be cast for a caller's array: numbers may narrow, but nothing else is cut to fit."""
    return "same_kind" if out.dtype.kind in "biufc" else "safe"


def require_bytes(items: NDArray[Any], where: str) -> None:
    """Refuse now what the codec would refuse after other chunks were stored. It takes None and 0 as empty."""
    distinct = items[(*[slice(None if stride else 1) for stride in items.strides], ...)]
    if set(map(type, distinct.flat)) != {bytes}:
        for item in distinct.flat:
            if not (isinstance(item, bytes) or item is None or (isinstance(item, int) and item == 0)):
                raise TypeError(f"{where} holds bytes, not {type(item).__name__}")


def _refuse_long_strings(value: Any, dtype: np.dtype[Any]) -> None:
    if dtype.names:
        if _widened(dtype) != dtype:
            records = np.asarray(value, _widened(dtype))
            for name in dtype.names:
                _refuse_long_strings(records[name], dtype[name].base)
    elif dtype.kind in "SU":
        width = dtype.itemsize // (4 if dtype.kind == "U" else 1)
        text = np.asarray(value)
        if text.dtype.kind not in "SUT":
            text = text.astype(dtype.kind)
        longest = int(np.strings.str_len(text).max(initial=0))
        if longest > width:
            raise ValueError(f"a string of length {longest} does not fit in {dtype.str}, which holds {width}")
    elif (
        dtype.type is np.void
        and (raw := np.asarray(value).dtype).kind in "SV"
        and raw.itemsize > dtype.itemsize
    ):
        raise ValueError(f"{raw.itemsize} bytes do not fit in {dtype.str}, which holds {dtype.itemsize}")


def _widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type with objects in place of its fixed-width strings."""
    if dtype.subdtype:
        return np.dtype((_widened(dtype.base), dtype.shape))
    if dtype.names:
        return np.dtype([(name, _widened(dtype[name])) for name in dtype.names])
    return np.dtype(object) if dtype.kind in "SU" else dtype
