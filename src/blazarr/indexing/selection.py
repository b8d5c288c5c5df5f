"""Turns what users put in brackets into a `Selection`, with NumPy's rules and NumPy's errors."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blazarr.errors import BoundsCheckError, VindexInvalidSelectionError
from blazarr.indexing import masks
from blazarr.indexing.parts import Edges, Indices, Points, Span
from blazarr.indexing.regions import Part, Region

_FORWARD, _BACKWARD = slice(None), slice(None, None, -1)
_MOST_DIMENSIONS = 64  # NumPy's


class Selection(NamedTuple):
    """Which elements are meant, and the shape that they come in."""

    parts: tuple[Part, ...]
    shape: Edges
    # `shape` with the axes of the index arrays merged into one.
    merged: Edges
    # Leads from `merged` to one ascending axis for each part.
    view: tuple[Any, ...]
    # A lone element, which is read as a scalar.
    scalar: bool = False
    # Where NumPy moved the points' axis to the front: the place among the parts that it came from.
    moved_from: int = 0
    # NumPy's rules for an assigned value differ a little between these kinds of key.
    kind: Literal["basic", "advanced", "mask"] = "basic"

    def region(self, array: NDArray[Any]) -> Region:
        """All of the selection, tied to an array of its shape. Merging axes may copy; nothing else does."""
        if self.merged != self.shape:
            array = array.reshape(self.merged)
        array = array[self.view]
        return Region(self.parts, np.moveaxis(array, 0, self.moved_from) if self.moved_from else array)


def _item(item: Any) -> Any:
    """One entry of a key as an int, a slice, None, Ellipsis, or an array of integers or booleans."""
    if type(item) is int or type(item) is slice or item is None or item is Ellipsis:
        return item
    if isinstance(item, np.integer) and item.dtype.kind != "m":
        return int(item)
    if not isinstance(item, bool | np.bool_ | np.ndarray) and hasattr(item, "__index__"):
        try:
            return operator.index(item)
        except TypeError:
            pass  # array-likes have the method whatever their size
    array = np.asarray(item)
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(
            "only integers, slices, Ellipsis, None and integer or boolean arrays are valid indices, "
            f"not {type(item).__name__}" + (f" of {array.dtype}" if array.ndim else "")
        )
    return int(array) if array.ndim == 0 and array.dtype.kind != "b" else array


def _items(key: Any, ndim: int) -> list[Any]:
    """The key's entries, with a slice for each axis left out. An Ellipsis stays, standing for nothing."""
    items = [_item(item) for item in key] if isinstance(key, tuple) else [_item(key)]
    used, ellipsis = 0, None
    for place, item in enumerate(items):
        if item is Ellipsis:
            if ellipsis is not None:
                raise IndexError("an index can only have a single ellipsis ('...')")
            ellipsis = place
        elif item is not None:
            used += item.ndim if type(item) is np.ndarray and item.dtype.kind == "b" else 1
    if used > ndim:
        raise IndexError(f"too many indices: the array has {ndim} dimensions, but {used} were indexed")
    place = len(items) if ellipsis is None else ellipsis
    items[place:place] = [_FORWARD] * (ndim - used)
    if len(items) > _MOST_DIMENSIONS and sum(i is None or type(i) is slice for i in items) > _MOST_DIMENSIONS:
        raise IndexError(f"the result would have more than {_MOST_DIMENSIONS} dimensions")
    return items


def _out_of_bounds(index: int, axis: int, length: int) -> BoundsCheckError:
    return BoundsCheckError(f"index {index} is out of bounds for axis {axis} with size {length}")


def _wrap(index: int, axis: int, length: int) -> int:
    if not -length <= index < length:
        raise _out_of_bounds(index, axis, length)
    return index + length if index < 0 else index


def _wrap_all(indices: NDArray[Any], axis: int, length: int) -> Indices:
    if indices.size == 0:
        return indices.astype(np.intp)
    least, greatest = int(indices.min()), int(indices.max())
    if least < -length or greatest >= length:
        raise _out_of_bounds(least if least < -length else greatest, axis, length)
    indices = indices.astype(np.intp, copy=False)
    return np.where(indices < 0, indices + length, indices) if least < 0 else indices


def _true_positions(mask: NDArray[Any], axis: int, shape: Edges) -> tuple[Indices, ...]:
    expected = shape[axis : axis + mask.ndim]
    if any(found not in (length, 0) for found, length in zip(mask.shape, expected, strict=True)):
        raise IndexError(f"a boolean index of shape {mask.shape} does not match {expected} at axis {axis}")
    return masks.true_positions(mask)


def _dense_mask(item: NDArray[Any], items: list[Any], axis: int, shape: Edges) -> Part | None:
    """The part for a mask of many points, if no other array needs their coordinates to pair with."""
    fits = item.dtype.kind == "b" and item.shape == shape[axis : axis + item.ndim]
    alone = fits and sum(isinstance(each, np.ndarray) for each in items) == 1
    return masks.of_mask(item, axis) if alone else None


def _listed(axes: tuple[int, ...], coords: tuple[Indices, ...]) -> Part:
    """A span, if the points are a rising range along one axis."""
    along, count = coords[0], len(coords[0])
    if len(axes) == 1 and count:
        start, stop = along.item(0), along.item(-1) + 1
        step = along.item(1) - start if count > 1 else 1
        if step > 0 and len(range(start, stop, step)) == count and (np.diff(along) == step).all():
            return Span(axes[0], start, step, count)
    return Points(axes, coords)


def _is_open_mesh(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether each array varies along an axis of its own, in order, as those of `np.ix_` do."""
    ndim = len(arrays)
    return all(
        ndim - place <= array.ndim <= ndim and array.size == array.shape[place - ndim]
        for place, array in enumerate(arrays)
    )


def _picks_axis_by_axis(items: list[Any]) -> bool:
    """Whether the arrays' combinations need not be listed. NumPy checks no bounds if there are none."""
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    return _is_open_mesh(arrays) and all(array.size and array.dtype.kind != "b" for array in arrays)


def _build(items: list[Any], shape: Edges, *, orthogonal: bool = False) -> Selection:
    parts: list[Part] = []
    lengths: list[int] = []
    view: list[Any] = []
    arrays: dict[int, NDArray[Any]] = {}
    flags: list[Edges] = []  # the shapes of 0-d booleans, which index no axis but do broadcast
    first: tuple[int, int] | None = None  # where in `lengths` and `view` the first array stood
    points: Part | None = None
    axis = 0
    for item in items:
        if type(item) is slice:
            start, stop, step = item.indices(shape[axis])
            count = max(0, -((start - stop) // step))
            if step < 0:
                start += (count - 1) * step
            parts.append(Span(axis, start, abs(step), count))
            lengths.append(count)
            view.append(_FORWARD if step > 0 else _BACKWARD)
            axis += 1
        elif type(item) is int:
            parts.append(Span(axis, _wrap(item, axis, shape[axis]), 1, 1))
            view.append(None)
            axis += 1
        elif item is None:
            lengths.append(1)
            view.append(0)
        elif item is Ellipsis:
            pass
        elif orthogonal:
            if item.ndim != 1:
                raise IndexError(f"an orthogonal index must be 1-dimensional, not of shape {item.shape}")
            along = _true_positions(item, axis, shape)[0] if item.dtype.kind == "b" else item
            parts.append(_listed((axis,), (_wrap_all(along, axis, shape[axis]),)))
            lengths.append(len(along))
            view.append(_FORWARD)
            axis += 1
        else:
            if not arrays:
                first = (len(lengths), len(view))
            if item.ndim == 0:
                flags.append((int(item),))
                continue
            if points := _dense_mask(item, items, axis, shape):
                axis += item.ndim
                continue
            for along in _true_positions(item, axis, shape) if item.dtype.kind == "b" else (item,):
                arrays[axis] = along
                axis += 1
    if first is None:
        scalar = not lengths and Ellipsis not in items
        result = tuple(lengths)
        return Selection(
            tuple(parts), result, result, (*view, ...), scalar, 0, "advanced" if orthogonal else "basic"
        )

    # NumPy leaves the points' axes in place only if nothing stands between the arrays and integers.
    places = [place for place, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    in_place = places[-1] - places[0] == len(places) - 1
    if len(arrays) > 1 and in_place and _picks_axis_by_axis(items):
        return _build([i.ravel() if isinstance(i, np.ndarray) else i for i in items], shape, orthogonal=True)
    at_length, at_view = first if in_place else (0, 0)
    common = (points.count,) if points else _common_shape([*(a.shape for a in arrays.values()), *flags])
    count = math.prod(common)
    moved_from = 0
    if arrays:
        wrapped = [_wrap_all(along, axis, shape[axis]) if count else along for axis, along in arrays.items()]
        coords = tuple([(a if a.shape == common else np.broadcast_to(a, common)).ravel() for a in wrapped])
        points = _listed(tuple(arrays), coords)
    if points:
        place = sum(part.axes[0] < points.axes[0] for part in parts)
        parts.insert(place, points)
        moved_from = 0 if in_place else place
    view.insert(at_view, _FORWARD if points else 0)
    before, after = lengths[:at_length], lengths[at_length:]
    result, merged = (*before, *common, *after), (*before, count, *after)
    one_mask = len(items) == 1 and items[0].dtype.kind == "b" and items[0].shape == shape
    return Selection(
        tuple(parts), result, merged, (*view, ...), False, moved_from, "mask" if one_mask else "advanced"
    )


def _common_shape(shapes: list[Edges]) -> Edges:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise IndexError(
            f"shape mismatch: index arrays of shapes {listed} do not broadcast; see `oindex`"
        ) from None


def select(key: Any, shape: Edges) -> Selection:
    """Anything that NumPy accepts."""
    return _build(_items(key, len(shape)), shape)


def select_basic(key: Any, shape: Edges) -> Selection:
    """Integers, slices, Ellipsis and None."""
    items = _items(key, len(shape))
    if any(isinstance(item, np.ndarray) for item in items):
        raise IndexError("a basic selection takes integers and slices, not arrays")
    return _build(items, shape)


def select_orthogonal(key: Any, shape: Edges) -> Selection:
    """Each array or mask picks along its own axis."""
    return _build(_items(_unmeshed(key), len(shape)), shape, orthogonal=True)


def _unmeshed(key: Any) -> Any:
    """The arrays that `np.ix_` was given, if the key came from there."""
    full = isinstance(key, tuple) and all(isinstance(a, np.ndarray) and a.ndim == len(key) for a in key)
    return tuple(array.ravel() for array in key) if full and _is_open_mesh(key) else key


def select_coordinates(key: Any, shape: Edges) -> Selection:
    """An array of coordinates for each axis, or one mask of the array's shape."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    if len(items) == 1 and isinstance(items[0], np.ndarray) and items[0].dtype.kind == "b":
        if items[0].shape != shape:
            raise VindexInvalidSelectionError(f"a mask of shape {items[0].shape} does not match {shape}")
        return _build(items, shape)
    if len(items) != len(shape) or any(np.asarray(item).dtype.kind not in "iu" for item in items):
        raise VindexInvalidSelectionError(
            f"a coordinate selection takes integers or integer arrays for all {len(shape)} axes, or one mask"
        )
    return _build([np.atleast_1d(item) for item in items], shape)


def select_blocks(key: Any, shape: Edges, block_shape: Edges) -> Selection:
    """Integers and slices that count whole blocks."""
    items = [item for item in _items(key, len(shape)) if item is not Ellipsis]
    if not all(type(item) is int or (type(item) is slice and item.step in (None, 1)) for item in items):
        raise IndexError("a block selection takes integers and slices with step 1")
    slices = []
    for axis, (item, length, edge) in enumerate(zip(items, shape, block_shape, strict=True)):
        count = -(-length // edge)
        if isinstance(item, slice):
            start, stop, _ = item.indices(count)
        else:
            start = _wrap(item, axis, count)
            stop = start + 1
        slices.append(slice(start * edge, stop * edge))
    return _build(slices, shape)
