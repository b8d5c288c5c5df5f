"""Keeps what lies beyond an array's shape blank, so that growing it shows the fill value."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.config import Settings
from blazarr.engine import caches, inventory, pool, tuning
from blazarr.engine.padding import has_shape
from blazarr.engine.read import Read
from blazarr.engine.requests import map_requests
from blazarr.engine.stored import StoredArray
from blazarr.engine.write import Write
from blazarr.errors import ZarrUserWarning
from blazarr.indexing import Edges, Region, Span
from blazarr.storage.base import Conflict, Missing

# With more objects than this along an edge, listing what is stored is cheaper than asking for each.
_MOST_PROBES = 4096
_MOST_ROUNDING = 0.1


def clear_outside(array: StoredArray, shape: Edges, settings: Settings) -> None:
    """Delete the objects outside `shape`, and blank the parts of the others that the array loses."""
    shrinking = [axis for axis, length in enumerate(shape) if length < array.shape[axis]]
    if not shrinking:
        return
    edges, outside, cut = array.object_shape, [], []
    for cell in inventory.cells_from(array, shape[0] // edges[0] if shrinking == [0] else 0, settings):
        if any(cell[axis] * edges[axis] >= shape[axis] for axis in shrinking):
            outside.append(array.key_template % cell)
        elif any((cell[axis] + 1) * edges[axis] > shape[axis] for axis in shrinking):
            cut.append(cell)

    def delete(start: int) -> None:
        with caches.changing(array, keys := outside[start : start + together]):
            array.store.delete_many(keys, settings)

    def clear(cell: Edges) -> None:
        for axis in shrinking:
            region = _beyond(array, cell, axis, shape[axis], None)
            if region.size and not _spoils_the_rest(array, region, shape, settings):
                Write(array, settings, region).run()

    together = array.store.deleted_together
    map_requests(array.store, delete, range(0, len(outside), together), settings)
    map_requests(array.store, clear, cut, settings)


def clear_overhang(array: StoredArray, shape: Edges, settings: Settings) -> None:
    """Blank what growing to `shape` would uncover in the edge objects; other writers leave anything there."""
    edges, old = array.object_shape, array.shape
    grid = [range(-(-min(a, b) // edge)) for a, b, edge in zip(old, shape, edges, strict=True)]
    if not all(grid):
        return
    growing = [axis for axis, edge in enumerate(edges) if shape[axis] > old[axis] and old[axis] % edge]
    faces = [[along[-1:] if at == axis else along for at, along in enumerate(grid)] for axis in growing]
    if sum(math.prod(along.stop - along.start for along in face) for face in faces) <= _MOST_PROBES:
        cells = {cell for face in faces for cell in itertools.product(*face)}
    else:
        stored = inventory.cells_from(array, min(face[0].start for face in faces), settings)
        cells = {cell for cell in stored if any(all(map(range.__contains__, face, cell)) for face in faces)}

    def clear(cell: Edges) -> None:
        for axis in growing:
            region = _beyond(array, cell, axis, old[axis], shape)
            if not _holds_values(array, region, settings):
                continue
            if not _spoils_the_rest(array, region, shape, settings):
                _require_same_shape(array)
                Write(array, settings, region).run()
            if not array.chain.lossless and _holds_values(array, region, settings, roughly=True):
                left.append(array.key_template % cell)

    left: list[str] = []
    map_requests(array.store, clear, cells, settings)
    if left:
        warnings.warn(
            f"growing {array.url} shows other values than the fill value, as in {min(left)}: its codecs "
            "cannot store that there without changing it, or the rest of the chunk",
            ZarrUserWarning,
            stacklevel=1,
        )


def clear_box(array: StoredArray, corner: Edges, counts: Edges, settings: Settings) -> None:
    """Make a box read as the fill value, writing only where it does not."""

    def clear(region: Region) -> None:
        if _holds_values(array, region, settings):
            Write(array, settings, region).run()

    map_requests(array.store, clear, _blank(array, corner, counts).boxes(array.object_shape, 1), settings)


def _require_same_shape(array: StoredArray) -> None:
    """Where metadata is swapped and not locked, values beyond the shape may be those of a rival's append."""
    document = array.store.get(array.metadata_key)
    if document is None or not has_shape(array, document):
        raise Conflict(array.metadata_key)


def _beyond(array: StoredArray, cell: Edges, axis: int, start: int, limits: Edges | None) -> Region:
    """The part of an object from `start` on along one axis, and within `limits`, tied to the fill value."""
    corner, counts = [], []
    for at, (index, edge) in enumerate(zip(cell, array.object_shape, strict=True)):
        low = max(index * edge, start) if at == axis else index * edge
        high = (index + 1) * edge if limits is None else min((index + 1) * edge, limits[at])
        corner.append(low)
        counts.append(max(high - low, 0))
    return _blank(array, tuple(corner), tuple(counts))


def _blank(array: StoredArray, corner: Edges, counts: Edges) -> Region:
    spans = tuple(Span(axis, corner[axis], 1, count) for axis, count in enumerate(counts))
    return Region(spans, np.broadcast_to(array.layout.fill, counts))


def _holds_values(array: StoredArray, region: Region, settings: Settings, *, roughly: bool = False) -> bool:
    """Whether a box inside one object reads as anything but the fill value, or `roughly` as that rounded."""
    if not region.size or not _exists(array, region.cells(array.object_shape)[0]):
        return False
    layout = array.layout
    for box in region.boxes(layout.edges, max(tuning.REQUEST_BYTES // layout.nbytes, 1)):
        values = _read(array, *_corner_and_counts(box), settings)
        if roughly and values.dtype.kind in "fc":
            if not np.allclose(values, layout.fill, rtol=_MOST_ROUNDING, equal_nan=True):
                return True
        elif not layout.all_fill(values[np.newaxis])[0]:
            return True
    return False


def _spoils_the_rest(array: StoredArray, region: Region, shape: Edges, settings: Settings) -> bool:
    """Whether blanking a box would change other values within both shapes, found by trying it in memory.

    A delta filter carries a NaN, a rounding or an overflow on to every later element of the chunk.
    """
    chain, edges = array.chain, array.chunk_shape
    if chain.lossless or array.dtype.hasobject:
        return False
    for box in region.boxes(edges, 1):
        [chunk] = box.cells(edges)
        corner, counts = _corner_and_counts(box.within(chunk, edges))
        if not any(corner):
            continue  # none of it stays
        origin = tuple(map(operator.mul, chunk, edges))
        values = _read(array, origin, edges, settings)
        values[tuple(map(slice, corner, map(operator.add, corner, counts)))] = array.layout.fill
        if array.layout.all_fill(values[np.newaxis])[0] and not array.keeps_empty_chunks(settings):
            continue  # it will not be stored
        [again] = chain.decode_values(chain.encode_values(values[np.newaxis]), verify=False)
        kept = tuple(
            slice(max(min(ends) - at, 0)) for at, *ends in zip(origin, shape, array.shape, strict=True)
        )
        if again[kept].astype(values.dtype).tobytes() != values[kept].tobytes():
            return True
    return False


def _corner_and_counts(box: Region) -> tuple[Edges, Edges]:
    spans = [part for part in box.parts if isinstance(part, Span)]
    return tuple(span.start for span in spans), tuple(span.count for span in spans)


def _read(array: StoredArray, corner: Edges, counts: Edges, settings: Settings) -> NDArray[Any]:
    pool.check()
    region = Region(_blank(array, corner, counts).parts, np.empty(counts, array.layout.dtype))
    Read(array, settings._replace(read_missing_chunks=True), [region]).run()
    return region.array


def _exists(array: StoredArray, cell: Edges) -> bool:
    try:
        with array.store.open(array.key_template % cell) as reader:
            return reader.size >= 0
    except Missing:
        return False
