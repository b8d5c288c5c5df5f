"""A selection that takes only short stretches of its chunks, such as a column or a pixel's time series.

The stretches all have one length, and are read end to end, where one strided view finds the wanted elements.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blazarr.buffers import ABSENT
from blazarr.codecs.base import Window, bytes_of, cut_short
from blazarr.config import Settings
from blazarr.engine import bands, pool, tuning
from blazarr.engine.blocks import Layout
from blazarr.engine.copying import assign
from blazarr.engine.effort import Effort
from blazarr.engine.placement import outer
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Located
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region, Span
from blazarr.indexing.parts import Indices

# Reads a box's stretches into their room, given the rank of each one's chunk in the box and its start there.
_Fetch: TypeAlias = Callable[[Region, Indices, Indices, memoryview], None]


class Stretches(NamedTuple):
    """Each holds what the selection takes of a chunk along `axes`, for one choice along all the others."""

    axes: tuple[int, ...]
    number: int
    length: int
    # The least that a codec decodes to give any of them.
    granule: int

    @property
    def cost(self) -> int:
        """Of reading them all, as if in bytes."""
        return self.number * (self.length + max(self.granule, tuning.STRETCH_COST_BYTES))

    @property
    def per_step(self) -> int:
        """Short raw ones cost mostly Python, which threads cannot share, so their steps are longer."""
        if self.granule > tuning.STRETCH_COST_BYTES:
            return max(tuning.STEP_BYTES // (self.length + self.granule), 1)
        return max(tuning.RAW_SLAB_BYTES // (self.length + tuning.STRETCH_COST_BYTES // 4), 1)


def cheapest(layout: Layout, region: Region, granule: int = 1, part_cost: int = 0) -> Stretches | None:
    """None if it is better to read each chunk from its first wanted byte to its last, at `part_cost` more."""
    edges, strides, itemsize = layout.edges, layout.strides, layout.dtype.itemsize
    reach, spans = itemsize, []
    for part in region.parts:
        if (cells := part.cell_count(edges)) == part.count:
            continue
        if isinstance(part, Span):
            spans.append((step := part.step * strides[part.axis], part.axis, part, cells))
            reach += (part.count - cells) * step // cells
        else:
            reach += sum([(edges[axis] - 1) * strides[axis] for axis in part.axes])
    best = cut = Stretches((), region.size, itemsize, granule)
    for _, axis, span, cells in sorted(spans):
        number = cut.number // span.count * cells
        length = cut.length + (_width(span, edges) - 1) * strides[axis]
        cut = Stretches((*cut.axes, axis), number, length, granule)
        best = cut if cut.cost <= best.cost else best
    plain = region.cell_count(edges) * (reach + part_cost)
    return best if max(2 * best.cost, best.cost + tuning.WORTH_STRETCHES_BYTES) < plain else None


def _width(span: Span, edges: Edges) -> int:
    """A span through several chunks is fetched from edge to edge in each, so that all are alike."""
    return edges[span.axis] if span.cell_count(edges) > 1 else span.last - span.start + 1


def of_raw_chunks(array: StoredArray, region: Region, effort: Effort) -> Stretches | None:
    """None unless the chunks are raw and local, and stretches beat a band or whole chunks too."""
    layout = array.layout
    whole = effort.chunk_count * (layout.nbytes - (0 if array.sharding else tuning.OPENING_COST_BYTES))
    if not (array.chain.raw and array.store.reads_freely) or whole <= tuning.WORTH_STRETCHES_BYTES:
        return None
    cut = cheapest(layout, region, part_cost=tuning.PART_COST_BYTES)
    # A long stretch would need room of its length, where slabs need little.
    pays = cut and cut.length <= tuning.SLAB_BYTES and 2 * cut.cost <= whole
    return cut if pays and bands.chunks_at_once(array, region, effort) == 1 else None


def chunks_at_once(array: StoredArray, cut: Stretches, effort: Effort) -> int:
    """How many chunks to take stretches from at a time."""
    return tuning.open_at_once(array, cut.per_step * effort.chunk_count // cut.number, effort.threads)


def read_raw(
    cut: Stretches, settings: Settings, array: StoredArray, source: ChunkSource, region: Region, threads: int
) -> bool:
    """False if anything is unusual, which is left to the read loop."""
    layout = array.layout

    def read_stretches(located: Located) -> None:
        pool.run(steps(layout, region, cut, _from_objects(array, region, located)), operator.call, threads)

    usual = {layout.nbytes, ABSENT} if settings.read_missing_chunks else {layout.nbytes}
    return source.attempt(region.cells(layout.edges), usual, read_stretches)


def _from_objects(array: StoredArray, region: Region, located: Located) -> _Fetch:
    layout, readers, offsets = array.layout, located.readers, np.array(located.offsets)

    def read(places: Indices, starts: Indices, room: memoryview) -> None:
        each = list(map(readers.__getitem__, places.tolist()))
        lengths = [len(room) // len(each)] * len(each)
        if not array.store.plan_ranges(each, (offsets[places] + starts).tolist(), lengths)(room):
            raise cut_short()

    def fetch(box: Region, places: Indices, starts: Indices, room: memoryview) -> None:
        if box is not region:
            place_of = dict(zip(region.cells(layout.edges), itertools.count()))
            places = np.array([place_of[chunk] for chunk in box.cells(layout.edges)])[places]
        if ABSENT not in located.offsets:
            return read(places, starts, room)
        rows, present = np.frombuffer(room, layout.dtype).reshape(len(places), -1), offsets[places] != ABSENT
        if len(found := rows[present]):
            read(places[present], starts[present], bytes_of(found))
        rows[present], rows[~present] = found, layout.fill
        return None

    return fetch


def from_window(window: Window) -> _Fetch:
    """For one chunk, whose window is `seekable`."""

    def fetch(box: Region, ranks: Indices, starts: Indices, room: memoryview) -> None:
        length = len(room) // len(starts)
        for place, start in enumerate(starts.tolist()):
            window.read_into(start, room[place * length : (place + 1) * length])

    return fetch


def steps(layout: Layout, region: Region, cut: Stretches, fetch: _Fetch) -> Iterator[Callable[[], None]]:
    edges = layout.edges
    number = math.prod([p.cell_count(edges) if p.axes[0] in cut.axes else p.count for p in region.parts])
    one_each = tuple([edge if axis in cut.axes else 1 for axis, edge in enumerate(edges)])
    for box in [region] if number <= 2 * cut.per_step else region.boxes(one_each, cut.per_step):
        yield partial(_read, layout, box, cut.axes, fetch)


def _read(layout: Layout, box: Region, axes: tuple[int, ...], fetch: _Fetch) -> None:
    edges, weights = layout.edges, layout.strides
    along = {part.axis: part for part in box.parts if isinstance(part, Span) and part.axis in axes}
    length = layout.dtype.itemsize + sum([(_width(along[axis], edges) - 1) * weights[axis] for axis in axes])
    ranks = starts = np.zeros(1, np.intp)
    # Each part is two axes of the view: its stretches, and the elements in each.
    view: list[tuple[int, int]] = []
    keys: list[tuple[slice, Any]] = []
    chunks = 1
    for part in reversed(box.parts):
        cells, width, axis = part.cell_count(edges), 1, part.axes[0]
        if span := along.get(axis):
            width, skipped = _width(span, edges), span.start % edges[axis]
            first = skipped if cells > 1 else 0
            its_ranks, offsets = np.arange(cells), np.full(cells, (skipped - first) * weights[axis])
            keys.append((slice(first, first + span.last - span.start + 1, span.step), span.destination()))
        else:
            its_ranks, offsets, destination = part.locate(edges, weights)
            keys.append((slice(None), destination))
        view += [(width, weights[axis]), (len(offsets), len(starts) * length)]
        ranks = np.add.outer(its_ranks * chunks, ranks).ravel()
        starts, chunks = np.add.outer(offsets, starts).ravel(), chunks * cells
    (shape, strides), (wanted, destinations) = zip(*view[::-1], strict=True), zip(*keys[::-1], strict=True)
    with Scratch() as scratch:
        fetch(box, ranks, starts, room := scratch.take(len(starts) * length))
        values = np.ndarray(shape, layout.dtype, room, 0, strides)
        if values.size == box.size and all(type(each) is slice for each in destinations):
            assign(box.array[destinations].reshape(shape).squeeze(), values.squeeze())
        else:
            joined = values.reshape(list(map(operator.mul, shape[::2], shape[1::2])))
            box.array[outer(list(destinations))] = joined[wanted]
