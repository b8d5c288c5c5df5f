"""The kinds of selection besides NumPy's own, and the fields of records."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blazarr.config import ArrayConfig
from blazarr.engine import Engine
from blazarr.engine.values import casting_into, coerce
from blazarr.indexing import Selection, select_basic, select_blocks, select_coordinates, select_orthogonal

Fields: TypeAlias = str | Sequence[str] | None
Out: TypeAlias = NDArray[Any] | None
Selector: TypeAlias = Callable[[Any, tuple[int, ...]], Selection]


def split_fields(key: Any) -> tuple[Any, Fields]:
    """Take field names out of a key such as `"x"`, `["x", "y"]` or `("x", slice(0, 3))`."""
    if isinstance(key, str) or (isinstance(key, list) and key and all(isinstance(k, str) for k in key)):
        return ..., key
    if not isinstance(key, tuple) or not (names := [item for item in key if isinstance(item, str)]):
        return key, None
    rest = tuple(item for item in key if not isinstance(item, str))
    return rest or ..., names[0] if len(names) == 1 else names


def _select_points(key: Any, shape: tuple[int, ...]) -> Selection:
    if any(np.asarray(item).dtype == bool for item in (key if isinstance(key, tuple) else (key,))):
        raise IndexError("a coordinate selection takes one integer array for each axis, not a mask")
    return select_coordinates(key, shape)


def _select_mask(key: Any, shape: tuple[int, ...]) -> Selection:
    mask = np.asarray(key[0] if isinstance(key, tuple) and len(key) == 1 else key)
    if mask.dtype != bool or mask.shape != shape:
        raise IndexError(f"a mask must be booleans of shape {shape}, not {mask.dtype} of shape {mask.shape}")
    return select_coordinates(mask, shape)


class Selections:
    """Array's accessors and its `get_*_selection` and `set_*_selection` methods."""

    _engine: Engine
    _config: ArrayConfig

    @property
    def oindex(self) -> Accessor:
        """Index each axis by itself, as `np.ix_` does."""
        return Accessor(self, select_orthogonal)

    @property
    def vindex(self) -> Accessor:
        """Index points, by one coordinate array for each axis or by a mask."""
        return Accessor(self, select_coordinates)

    @property
    def blocks(self) -> Accessor:
        """Index whole stored objects: shards if there are any, else chunks."""
        return Accessor(self, self._select_blocks)

    def get_basic_selection(self, selection: Any = ..., *, out: Out = None, fields: Fields = None) -> Any:
        """Read by integers, slices, Ellipsis and None."""
        return self._get(select_basic, selection, fields, out)

    def get_orthogonal_selection(self, selection: Any, *, out: Out = None, fields: Fields = None) -> Any:
        """Read as `oindex` does."""
        return self._get(select_orthogonal, selection, fields, out)

    def get_coordinate_selection(self, selection: Any, *, out: Out = None, fields: Fields = None) -> Any:
        """Read points, given one coordinate array for each axis."""
        return self._get(_select_points, selection, fields, out)

    def get_mask_selection(self, mask: Any, *, out: Out = None, fields: Fields = None) -> Any:
        """Read the points where a mask of the array's shape is true."""
        return self._get(_select_mask, mask, fields, out)

    def get_block_selection(self, selection: Any, *, out: Out = None, fields: Fields = None) -> Any:
        """Read as `blocks` does."""
        return self._get(self._select_blocks, selection, fields, out)

    def set_basic_selection(self, selection: Any, value: Any, *, fields: Fields = None) -> None:
        """Write by integers, slices, Ellipsis and None."""
        self._set(select_basic, selection, fields, value)

    def set_orthogonal_selection(self, selection: Any, value: Any, *, fields: Fields = None) -> None:
        """Write as `oindex` does."""
        self._set(select_orthogonal, selection, fields, value)

    def set_coordinate_selection(self, selection: Any, value: Any, *, fields: Fields = None) -> None:
        """Write points, given one coordinate array for each axis."""
        self._set(_select_points, selection, fields, value)

    def set_mask_selection(self, mask: Any, value: Any, *, fields: Fields = None) -> None:
        """Write the points where a mask of the array's shape is true."""
        self._set(_select_mask, mask, fields, value)

    def set_block_selection(self, selection: Any, value: Any, *, fields: Fields = None) -> None:
        """Write as `blocks` does."""
        self._set(self._select_blocks, selection, fields, value)

    def _select_blocks(self, key: Any, shape: tuple[int, ...]) -> Selection:
        return select_blocks(key, shape, self._engine.metadata.chunk_shape)

    def _get(self, selector: Selector, key: Any, fields: Fields, out: Out = None) -> Any:
        engine, settings = self._engine, self._config.resolve()
        selection, names = self._select(engine, selector, key, fields)
        if names is None:
            return engine.read(selection, settings, out)
        result = engine.read(selection, settings)[names]
        if out is None:
            return result
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if out.shape != result.shape:
            raise ValueError(f"out has shape {out.shape}, but the selection has shape {result.shape}")
        np.copyto(out, result, casting_into(out))
        return out

    def _set(self, selector: Selector, key: Any, fields: Fields, value: Any) -> None:
        engine, settings = self._engine, self._config.resolve()
        selection, names = self._select(engine, selector, key, fields)
        if selector in (select_coordinates, _select_points) and len(selection.shape) > 1:
            # zarr-python takes the values of points flat, whatever the shape of their coordinates.
            dtype = engine.metadata.dtype if names is None else engine.metadata.dtype[names]
            value = coerce(value, dtype.base)
            if value.shape == (math.prod(selection.shape), *dtype.shape):
                value = value.reshape(*selection.shape, *dtype.shape)
        if names is None:
            engine.write(selection, value, settings)
        else:
            engine.write_fields(selection, names, value, settings)

    @staticmethod
    def _select(engine: Engine, selector: Selector, key: Any, fields: Fields) -> tuple[Selection, Any]:
        metadata = engine.metadata
        known = metadata.dtype.names or ()
        if known and fields is None:
            key, fields = split_fields(key)
        if not fields:
            return selector(key, metadata.shape), None
        for name in [fields] if isinstance(fields, str) else fields:
            if name not in known:
                raise IndexError(f"{engine.store_path} has no field {name!r}; its dtype is {metadata.dtype}")
        return selector(key, metadata.shape), fields if isinstance(fields, str) else list(fields)


class Accessor:
    """Square brackets with another kind of selection."""

    def __init__(self, array: Selections, selector: Selector) -> None:
        self._array = array
        self._selector = selector

    def __getitem__(self, key: Any) -> Any:
        return self._array._get(self._selector, key, None)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._array._set(self._selector, key, None, value)
