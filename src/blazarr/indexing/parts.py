"""What a selection is a product of: evenly spaced indices and scattered points, or a mask (see `masks`).

Each part owns one axis of the caller's array. Its methods take `edges`, the shape of a cell, and speak of
the cells that the part touches, in ascending order. A cell's rank is its place among those.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Edges: TypeAlias = tuple[int, ...]
Indices: TypeAlias = NDArray[np.intp]
# Cells that are selected alike: their ranks, what is selected in each, and where all that goes.
Run: TypeAlias = tuple[slice, slice, slice]


class Span:
    """`count` ascending indices on one axis, which belong at `dest` and onward in the caller's array."""

    __slots__ = ("axis", "count", "dest", "start", "step")

    def __init__(self, axis: int, start: int, step: int, count: int, dest: int = 0) -> None:
        self.axis = axis
        self.start = start
        self.step = step if count > 1 else 1
        self.count = count
        self.dest = dest

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @property
    def last(self) -> int:
        return self.start + (self.count - 1) * self.step

    def destination(self) -> slice:
        return slice(self.dest, self.dest + self.count)

    def cell_count(self, edges: Edges) -> int:
        edge = edges[self.axis]
        if self.step >= edge:
            return self.count
        return (self.start % edge + (self.count - 1) * self.step) // edge + 1

    def cells(self, edges: Edges) -> Sequence[int]:
        edge = edges[self.axis]
        if self.step <= edge:
            return range(self.start // edge, self.last // edge + 1)
        return [index // edge for index in range(self.start, self.last + 1, self.step)]

    def bounds(self, weights: Edges) -> tuple[int, int]:
        """The least and the greatest index, times the axis's weight."""
        return self.start * weights[self.axis], self.last * weights[self.axis]

    def locate(self, edges: Edges, weights: Edges) -> tuple[Indices, Indices, slice]:
        """The rank of each index's cell, and its place there times the axis's weight; and where they go."""
        edge = edges[self.axis]
        first = self.start % edge
        ranks, within = np.divmod(np.arange(first, first + self.count * self.step, self.step), edge)
        ranks = np.arange(self.count) if self.step > edge else ranks
        return ranks, within * weights[self.axis], self.destination()

    def reaches(self, edges: Edges, weights: Edges) -> list[tuple[int, int]]:
        """`bounds` for each touched cell, counted from its corner."""
        weight, found = weights[self.axis], []
        for ranks, within, _ in self.runs(edges):
            found += [(within.start * weight, (within.stop - 1) * weight)] * (ranks.stop - ranks.start)
        return found

    def shifted(self, origin: Edges) -> Span:
        return Span(self.axis, self.start - origin[self.axis], self.step, self.count, self.dest)

    def _piece(self, begin: int, end: int) -> Span:
        return Span(self.axis, self.start + begin * self.step, self.step, end - begin, self.dest + begin)

    def split(self, edges: Edges, most: int) -> Iterator[Span]:
        """Pieces that touch at most `most` cells each, and share none."""
        edge, start, step, count = edges[self.axis], self.start, self.step, self.count
        begin = 0
        while begin < count:
            if step >= edge:
                end = begin + most
            else:
                boundary = ((start + begin * step) // edge + most) * edge
                end = -((start - boundary) // step)
            yield self._piece(begin, min(end, count))
            begin = end

    def by_coverage(self, edges: Edges) -> list[Span]:
        """Pieces that each fill either all of their cells or none."""
        edge = edges[self.axis]
        if self.step > 1 or edge == 1:
            return [self]
        head = min(-self.start % edge, self.count)
        body = head + (self.count - head) // edge * edge
        return [self._piece(a, b) for a, b in ((0, head), (head, body), (body, self.count)) if a < b]

    def fills(self, edges: Edges) -> bool:
        """Whether every element of every touched cell is selected."""
        return self.count == self.cell_count(edges) * edges[self.axis]

    def filled(self, edges: Edges) -> list[bool]:
        """For each touched cell, whether all of it is selected."""
        edge = edges[self.axis]
        if self.step > 1:
            return [edge == 1] * self.cell_count(edges)
        stop = self.start + self.count
        return [self.start <= cell * edge <= stop - edge for cell in self.cells(edges)]

    def padded(self, edges: Edges, shape: Edges) -> Span:
        """Up to the end of its last cell, if it is unbroken and reaches the end of the array."""
        length = shape[self.axis]
        padding = -length % edges[self.axis]
        reaches = padding and self.step == 1 and self.start + self.count == length
        return self._piece(0, self.count + padding) if reaches else self

    def distinct(self) -> int:
        return self.count

    def run_count(self, edges: Edges) -> int:
        """The number of `runs`, without making them."""
        edge, step = edges[self.axis], self.step
        if edge % step:
            return self.cell_count(edges) if step % edge else 1
        in_cell = edge // step
        head = min(-(self.start // step) % in_cell, self.count)
        body, tail = divmod(self.count - head, in_cell)
        return (head > 0) + (body > 0) + (tail > 0)

    def runs(self, edges: Edges, cuts: Iterable[int] = ()) -> list[Run]:
        """The cells whose ranks are in `cuts` each begin a run."""
        edge, step, ahead = edges[self.axis], self.step, sorted(cuts) if cuts else None
        offset, left, dest, rank = self.start % edge, self.count, self.dest, 0
        runs = []
        while left:
            taken = min(-((offset - edge) // step), left)
            following = (offset + taken * step) % edge
            alike = left // taken if following == offset else 1
            if ahead and ahead[-1] > rank:
                alike = min(alike, ahead[bisect_right(ahead, rank)] - rank)
            within = slice(offset, offset + (taken - 1) * step + 1, step)
            runs.append((slice(rank, rank + alike), within, slice(dest, dest + alike * taken)))
            offset, left, dest, rank = following, left - alike * taken, dest + alike * taken, rank + alike
        return runs

    def in_tile(self, edges: Edges) -> tuple[slice | Indices, slice]:
        """The selected positions in the touched cells, laid end to end; and where they go."""
        edge = edges[self.axis]
        if self.step <= edge:
            first = self.start % edge
            return slice(first, first + (self.count - 1) * self.step + 1, self.step), self.destination()
        ranks = np.arange(self.count)
        return ranks * edge + (self.start + ranks * self.step) % edge, self.destination()


class _Grouped(NamedTuple):
    """Points sorted by cell. Those of the cell of rank i are `starts[i]:starts[i + 1]`."""

    coords: tuple[Indices, ...]
    dest: Indices
    starts: Indices
    cells: tuple[Indices, ...]

    def ranks(self) -> Indices:
        """Of each point's cell."""
        return np.arange(len(self.starts) - 1).repeat(self.starts[1:] - self.starts[:-1])


class Points:
    """Points in any order over one or more axes; the i-th belongs at `dest[i]` in the caller's array."""

    __slots__ = ("_grouped", "_in_order", "axes", "coords", "count", "dest")

    def __init__(self, axes: tuple[int, ...], coords: tuple[Indices, ...], dest: Indices | None = None):
        self.axes = axes
        self.coords = coords
        self.count = len(coords[0])
        self._in_order = dest is None
        self.dest = np.arange(self.count) if dest is None else dest
        self._grouped: dict[Edges, _Grouped] = {}

    def destination(self) -> Indices:
        return self.dest

    def _group(self, edges: Edges) -> _Grouped:
        grouped = self._grouped.get(edges)
        if grouped is None:
            cells = [along // edges[axis] for axis, along in zip(self.axes, self.coords, strict=True)]
            coords, dest, labels = self.coords, self.dest, _labels(cells)
            if (labels[1:] < labels[:-1]).any():
                # Stable, so that of two writes to one point the later still wins.
                order = labels.argsort(kind="stable")
                coords, labels = tuple(along[order] for along in coords), labels[order]
                dest = order if self._in_order else dest[order]
            is_first = np.empty(self.count + 1, bool)
            is_first[0] = is_first[-1] = True
            np.not_equal(labels[1:], labels[:-1], out=is_first[1:-1])
            starts = is_first.nonzero()[0]
            firsts = tuple(c[starts[:-1]] // edges[a] for a, c in zip(self.axes, coords, strict=True))
            grouped = self._grouped[edges] = _Grouped(coords, dest, starts, firsts)
        return grouped

    def cell_count(self, edges: Edges) -> int:
        return len(self._group(edges).starts) - 1

    def cells(self, edges: Edges) -> Sequence[Any]:
        return listed(self._group(edges).cells)

    def bounds(self, weights: Edges) -> tuple[int, int]:
        """The least and the greatest weighted sum of a point's coordinates."""
        sums = reduce(iadd, (c * weights[a] for a, c in zip(self.axes, self.coords, strict=True)))
        return int(sums.min()), int(sums.max())

    def locate(self, edges: Edges, weights: Edges) -> tuple[Indices, Indices, Indices]:
        grouped = self._group(edges)
        return grouped.ranks(), self._offsets(edges, weights), grouped.dest

    def _offsets(self, edges: Edges, weights: Edges) -> Indices:
        along = zip(self.axes, self._group(edges).coords, strict=True)
        return reduce(iadd, (c % edges[axis] * weights[axis] for axis, c in along))

    def reaches(self, edges: Edges, weights: Edges) -> list[tuple[int, int]]:
        starts, sums = self._group(edges).starts, self._offsets(edges, weights)
        least, greatest = (each.reduceat(sums, starts[:-1]).tolist() for each in (np.minimum, np.maximum))
        return list(zip(least, greatest, strict=True))

    def shifted(self, origin: Edges) -> Points:
        coords = tuple(along - origin[axis] for axis, along in zip(self.axes, self.coords, strict=True))
        return Points(self.axes, coords, self.dest)

    def _like(self, coords: tuple[Indices, ...], dest: Indices) -> Points:
        return Points(self.axes, coords, dest)

    def split(self, edges: Edges, most: int) -> Iterator[Points]:
        coords, dest, starts, cells = self._group(edges)
        for rank in range(0, len(starts) - 1, most):
            cuts = starts[rank : rank + most + 1]
            taken = slice(cuts[0], cuts[-1])
            piece = self._like(tuple(along[taken] for along in coords), dest[taken])
            its_cells = tuple(along[rank : rank + most] for along in cells)
            piece._grouped[edges] = _Grouped(piece.coords, piece.dest, cuts - cuts[0], its_cells)
            yield piece

    def _volume(self, edges: Edges) -> int:
        return math.prod(edges[axis] for axis in self.axes)

    def fills(self, edges: Edges) -> bool:
        return self.count >= self.cell_count(edges) * self._volume(edges) and all(self.filled(edges))

    def filled(self, edges: Edges) -> list[bool]:
        count, volume = self.cell_count(edges), self._volume(edges)
        if volume == 1 or np.diff(self._group(edges).starts).max() < volume:
            return [volume == 1] * count
        selected = np.zeros(count * volume, bool)
        selected[self.in_tile(edges)[0]] = True
        return [bool(cell.all()) for cell in selected.reshape(count, volume)]

    def distinct(self) -> int:
        # `np.unique` hashes, which takes many times as long as sorting.
        return 1 + int(np.count_nonzero(np.diff(np.sort(_labels(self.coords)))))

    def run_count(self, edges: Edges) -> int:
        return self.count

    def runs(self, edges: Edges, cuts: Iterable[int] = ()) -> list[Run]:
        """One for each point, if they are on one axis."""
        grouped, [axis] = self._group(edges), self.axes
        columns = grouped.ranks(), grouped.coords[0] % edges[axis], grouped.dest
        points = zip(*[column.tolist() for column in columns], strict=True)
        return [(slice(rank, rank + 1), slice(at, at + 1), slice(to, to + 1)) for rank, at, to in points]

    def in_cells(self, edges: Edges) -> tuple[list[Any], Indices]:
        """The rank of each point's cell and its coordinates there, as a NumPy key; and where each goes."""
        coords, dest, starts, _ = grouped = self._group(edges)
        if self.count == len(starts) - 1 and self._volume(edges) == 1:
            return [slice(0, self.count, 1), *[0] * len(self.axes)], dest
        within = [along % edges[axis] for axis, along in zip(self.axes, coords, strict=True)]
        return [grouped.ranks(), *within], dest

    def in_tile(self, edges: Edges) -> tuple[Indices, Indices]:
        """The points' positions in the touched cells, flattened and laid end to end; and where each goes."""
        (position, *within), dest = self.in_cells(edges)
        if isinstance(position, slice):
            return np.arange(self.count), dest
        for axis, along in zip(self.axes, within, strict=True):
            position = position * edges[axis] + along
        return position, dest


def listed(coords: Sequence[Indices]) -> Sequence[Any]:
    """Integers for one axis; tuples for several."""
    columns = [along.tolist() for along in coords]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _labels(columns: Sequence[Indices]) -> NDArray[Any]:
    """One integer for each row of `columns`, that sorts as the rows do."""
    extents = [int(column.max()) + 1 for column in columns]
    size = math.prod(extents)
    if size >= 2**63:
        return np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)[1].ravel()
    labels = columns[0].astype(np.int64, copy=False)
    for column, extent in zip(columns[1:], extents[1:], strict=True):
        labels = labels * extent + column
    # NumPy sorts 16-bit keys by radix, in linear time.
    return labels.astype(np.uint16) if size <= 2**16 else labels
