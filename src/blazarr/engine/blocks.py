"""Moving values between the caller's array and a block: some cells' values, stacked as they are stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from operator import add, itemgetter
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from blazarr.codecs.base import bytes_of
from blazarr.engine.copying import SMALL_COPY_BYTES, assign
from blazarr.engine.scratch import Scratch
from blazarr.indexing import Edges, Points, Region, Span

Block: TypeAlias = NDArray[Any]

_SCAN_ITEMS = 1 << 16


class _Scattered(NamedTuple):
    """`cells[pick].reshape(lengths)[positions]` are the values that belong at `destinations`.

    `cells` views a block with the axes of each part side by side. Picking one part's points first keeps the
    reshape, which may copy, small.
    """

    cells: Block
    pick: tuple[Any, ...]
    lengths: list[int]
    positions: tuple[Any, ...]
    destinations: tuple[Any, ...]


class Layout:
    """Cells of one shape, type and axis order. A block of n of them has the shape (n, *stored_shape)."""

    def __init__(self, edges: Edges, order: Edges, dtype: np.dtype[Any], fill: NDArray[Any]) -> None:
        self.edges = edges
        self.order = order
        self.dtype = dtype
        self.fill = fill.astype(dtype)
        self.stored_shape = tuple(edges[axis] for axis in order)
        self.nbytes = math.prod(edges) * dtype.itemsize
        ndim = len(edges)
        self._stored_at = tuple(order.index(axis) for axis in range(ndim))
        self.strides = tuple(
            math.prod(self.stored_shape[at + 1 :]) * dtype.itemsize for at in self._stored_at
        )
        # From (cells along each axis..., stored axes...) to (cells, within a cell) for each axis in turn.
        self._interleave = [each for axis, at in enumerate(self._stored_at) for each in (axis, ndim + at)]
        self._separate = [self._interleave.index(axis) for axis in range(2 * ndim)]
        self._long_axes = [axis for axis in range(ndim) if edges[axis] > 1]
        self._slabs: dict[int, Layout] = {}

    def slab(self, nbytes: int) -> Layout:
        """The layout of the stretches, of at most about `nbytes`, that a cell's bytes divide into."""
        if nbytes not in self._slabs:
            edges, room = [1] * len(self.edges), max(nbytes // self.dtype.itemsize, 1)
            for axis in reversed(self.order):
                cuts = -(-self.edges[axis] // room)
                edges[axis] = -(-self.edges[axis] // cuts)
                room = room // edges[axis] if cuts == 1 else 1
            self._slabs[nbytes] = Layout(tuple(edges), self.order, self.dtype, self.fill)
        return self._slabs[nbytes]

    def new_block(self, count: int, scratch: Scratch) -> Block:
        if self.dtype.hasobject:
            return np.empty((count, *self.stored_shape), self.dtype)
        return np.ndarray((count, *self.stored_shape), self.dtype, scratch.take(count * self.nbytes))

    def block_in_place(self, region: Region) -> Block | None:
        """The caller's own memory as a block, where it is laid out as one."""
        strides = region.array.strides
        if len(strides) != len(self.edges) or region.array.dtype != self.dtype:
            return None
        for axis in self._long_axes:
            if strides[axis] != self.strides[axis]:
                return None
        where: list[Any] = []
        shape = []
        for part in region.parts:
            if not isinstance(part, Span) or not part.fills(self.edges):
                return None
            where.append(part.destination())
            shape += [part.count // self.edges[part.axis], self.edges[part.axis]]
        block = region.array[(*where, ...)].reshape(shape).transpose(self._separate)
        return block.reshape(-1, *self.stored_shape) if block.flags.c_contiguous else None

    def stretch_in_place(self, region: Region, nbytes: int) -> memoryview | None:
        """The caller's own memory, where it is laid out as the `nbytes` of a cell that the region spans."""
        if region.array.dtype != self.dtype or region.size * self.dtype.itemsize != nbytes:
            return None
        where: list[Any] = [part.destination() for part in region.parts if isinstance(part, Span)]
        if len(where) != len(self.edges):
            return None
        stretch = region.array[(*where, ...)].transpose(self.order)
        return bytes_of(stretch) if stretch.flags.c_contiguous else None

    def unload(self, block: Block, region: Region) -> None:
        """Copy what the region selects from the block of its cells into the caller's array."""
        pairs = self._pairs(block, region)
        if pairs is not None:
            for inside, outside in pairs:
                assign(outside, inside)
        else:
            scattered = self._scattered(block, region)
            tile = scattered.cells[scattered.pick].reshape(scattered.lengths)
            region.array[scattered.destinations] = tile[scattered.positions]

    def load(self, block: Block, region: Region) -> None:
        """Copy the caller's values into the block of the region's cells."""
        pairs = self._pairs(block, region)
        if pairs is not None:
            for inside, outside in pairs:
                assign(inside, outside)
        else:
            cells, pick, lengths, positions, destinations = self._scattered(block, region)
            picked = cells[pick]
            tile = picked.reshape(lengths)
            tile[positions] = region.array[destinations]
            if not np.may_share_memory(tile, block):
                cells[pick] = tile.reshape(picked.shape)

    def blank(self, block: Block, places: list[int]) -> None:
        """Put the fill value in some cells of the block."""
        where = ... if len(places) == len(block) else places
        if self.dtype.hasobject or any(self.fill.tobytes()):
            block[where] = self.fill
        else:  # NumPy sets single bytes fastest
            block.reshape(len(block), -1).view(np.uint8)[where] = 0

    def unload_fill(self, region: Region) -> None:
        """Put the fill value in all of the region."""
        region.array[places_of(region)] = self.fill

    def _pairs(self, block: Block, region: Region) -> Iterator[tuple[Block, NDArray[Any]]] | None:
        """Matching views of the block and the caller's array; None if it would take too many."""
        runs = [part.runs(self.edges) for part in region.parts if isinstance(part, Span)]
        if len(runs) != len(self.edges):
            return None
        if math.prod(map(len, runs)) > 3 ** len(runs) + block.nbytes // SMALL_COPY_BYTES:
            return None
        counts = [along[-1][0].stop for along in runs]
        cells = block.reshape((*counts, *self.stored_shape)).transpose(self._interleave)
        return _matching_views(cells, region.array, runs)

    def _scattered(self, block: Block, region: Region) -> _Scattered:
        parts, edges = region.parts, self.edges
        counts = [part.cell_count(edges) for part in parts]
        axes: list[int] = []
        pick: list[Any] = []
        lengths, positions, destinations = [], [], []
        for place, part in enumerate(parts):
            position: Any
            destination: Any
            if isinstance(part, Points) and not pick:
                within, destination = part.in_cells(edges)
                pick = [slice(None)] * len(axes) + within
                length, position = part.count, slice(0, part.count, 1)
            else:
                length = counts[place] * math.prod([edges[axis] for axis in part.axes])
                position, destination = part.in_tile(edges)
            axes += [place, *[len(parts) + self._stored_at[axis] for axis in part.axes]]
            lengths.append(length)
            positions.append(position)
            destinations.append(destination)
        cells = block.reshape((*counts, *self.stored_shape)).transpose(axes)
        return _Scattered(cells, (*pick, ...), lengths, _outer(positions), _outer(destinations))

    def all_fill(self, block: Block, written: Region | None = None) -> list[bool]:
        """For each cell of the block, whether it is the fill value bit for bit."""
        if self.dtype.hasobject:
            return cast(list[bool], (block == self.fill).reshape(len(block), -1).all(axis=1).tolist())
        # As a rule every cell differs in its first item, or the first that was written.
        data, fill = bytes_of(block), self.fill.tobytes()
        nbytes = len(data) // len(block)
        firsts: Iterable[int] = range(0, len(data), nbytes)
        if written is not None:
            firsts = map(add, firsts, map(itemgetter(0), written.reaches(self.edges, self.strides)))
        alike = [data[at : at + len(fill)] == fill for at in firsts]
        if not any(alike):
            return alike
        # Narrow items are compared several at a time, in the widest word that divides a cell.
        fill *= math.gcd(nbytes // len(fill), 8 // math.gcd(len(fill), 8))
        pattern = np.frombuffer(fill, f"u{math.gcd(len(fill), 8)}")
        items = np.frombuffer(data, pattern.dtype).reshape(len(block), -1, len(pattern))
        # Most others differ within a small sample, so that only the rest are looked at whole.
        verdicts = (items[:, :: items.shape[1] // 8 | 1] == pattern).all(axis=(1, 2)) & alike
        for start in range(0, items.shape[1], _SCAN_ITEMS):
            if not len(left := verdicts.nonzero()[0]):
                break
            cells = slice(left[0], left[-1] + 1)
            for extreme in (np.maximum, np.minimum) if any(fill) else (np.maximum,):
                found = extreme.reduce(items[cells, start : start + _SCAN_ITEMS], axis=1)
                verdicts[cells] &= (found == pattern).all(axis=1)
        return cast(list[bool], verdicts.tolist())


def _matching_views(
    cells: Block, array: NDArray[Any], runs: list[list[tuple[slice, slice, slice]]]
) -> Iterator[tuple[Block, NDArray[Any]]]:
    keys: list[tuple[tuple[Any, ...], tuple[Any, ...]]] = [((...,), (...,))]
    for along in reversed(runs):
        keys = [
            ((ranks, within, *inner), (to, *outer)) for ranks, within, to in along for inner, outer in keys
        ]
    for inner, outer in keys:
        inside = cells[inner]
        yield inside, array[outer].reshape(inside.shape)


def places_of(region: Region) -> tuple[Any, ...]:
    """The key of the region's elements in the caller's array."""
    return _outer([part.destination() for part in region.parts])


def _outer(keys: list[Any]) -> tuple[Any, ...]:
    """A NumPy key that applies each slice or array to its own axis."""
    arrays = [place for place, key in enumerate(keys) if not isinstance(key, slice)]
    if len(arrays) > 1:
        first, end = arrays[0], arrays[-1] + 1
        mesh = [np.arange(k.start, k.stop, k.step) if isinstance(k, slice) else k for k in keys[first:end]]
        keys[first:end] = np.ix_(*mesh)
    return (*keys, ...)
