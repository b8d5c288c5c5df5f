"""Keeps what lies beyond an array's shape blank, so that growing it shows the fill value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.objects import map_requests
from blazarr.engine.read import Read
from blazarr.engine.stored import StoredArray
from blazarr.engine.write import Write
from blazarr.indexing import Edges, Region, Span
from blazarr.storage.base import Missing

# With more objects than this along an edge, listing what is stored is cheaper than asking for each.
_MOST_PROBES = 4096


def clear_outside(array: StoredArray, stored: Iterable[Edges], shape: Edges, settings: Settings) -> None:
    """Delete the objects outside `shape`, and blank the parts of the others that the array loses."""
    shrinking = [axis for axis, length in enumerate(shape) if length < array.shape[axis]]

    def clear(cell: Edges) -> None:
        if any(cell[axis] * array.object_shape[axis] >= shape[axis] for axis in shrinking):
            key = array.key_template % cell
            array.store.delete(key, settings)
            caches.forget_cached(array.object_url(key))
        else:
            for axis in shrinking:
                _blank(array, _beyond(array, cell, axis, shape[axis], None), settings)

    if shrinking:
        map_requests(array.store, clear, list(stored), settings)


def clear_overhang(array: StoredArray, stored: Iterable[Edges], shape: Edges, settings: Settings) -> None:
    """Blank what growing to `shape` would uncover in the edge objects; other writers leave anything there."""
    edges, old = array.object_shape, array.shape
    grid = [range(-(-min(a, b) // edge)) for a, b, edge in zip(old, shape, edges, strict=True)]
    growing = [axis for axis, edge in enumerate(edges) if shape[axis] > old[axis] and old[axis] % edge]
    faces = [[along[-1:] if at == axis else along for at, along in enumerate(grid)] for axis in growing]
    if sum(math.prod(map(len, face)) for face in faces) <= _MOST_PROBES:
        cells = {cell for face in faces for cell in itertools.product(*face)}
    else:
        cells = {cell for cell in stored if any(all(map(range.__contains__, face, cell)) for face in faces)}

    def clear(cell: Edges) -> None:
        if not _exists(array, cell):
            return
        for axis in growing:
            region = _beyond(array, cell, axis, old[axis], shape)
            if not all(_are_blank(array, region, settings)):
                _blank(array, region, settings)

    map_requests(array.store, clear, cells, settings)


def _beyond(array: StoredArray, cell: Edges, axis: int, start: int, limits: Edges | None) -> Region:
    """The part of an object from `start` on along one axis, and within `limits`, tied to the fill value."""
    spans = []
    for at, (index, edge) in enumerate(zip(cell, array.object_shape, strict=True)):
        low = max(index * edge, start) if at == axis else index * edge
        high = (index + 1) * edge if limits is None else min((index + 1) * edge, limits[at])
        spans.append(Span(at, low, 1, max(high - low, 0)))
    return Region(tuple(spans), np.broadcast_to(array.layout.fill, [span.count for span in spans]))


def _blank(array: StoredArray, region: Region, settings: Settings) -> None:
    if region.size:
        Write(array, settings, region).run()


def _exists(array: StoredArray, cell: Edges) -> bool:
    try:
        with array.store.open(array.key_template % cell) as reader:
            return reader.size >= 0
    except Missing:
        return False


def _are_blank(array: StoredArray, region: Region, settings: Settings) -> Iterator[bool]:
    layout, settings = array.layout, settings._replace(read_missing_chunks=True)
    for box in (
        region.boxes(layout.edges, max(tuning.REQUEST_BYTES // layout.nbytes, 1)) if region.size else ()
    ):
        pool.check()
        spans = tuple(Span(p.axis, p.start, 1, p.count) for p in box.parts if isinstance(p, Span))
        values = np.empty([span.count for span in spans], layout.dtype)
        Read(array, settings, [Region(spans, values)]).run()
        yield layout.all_fill(values[np.newaxis])[0]
