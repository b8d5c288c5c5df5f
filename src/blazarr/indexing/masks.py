"""The part for a mask that selects much of a box. It is cut as the box is, so its points need no sorting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from blazarr.indexing.parts import Edges, Indices, Points, Run, Span, listed
from blazarr.indexing.regions import Region

Marks: TypeAlias = NDArray[np.bool_]

# It is cheaper to list points that are so few, or under one in so many elements, or under so many a row.
FEW_POINTS = 1 << 13
SPARSE = 20
FEW_IN_ROW = 4


def true_positions(marks: Marks) -> tuple[Indices, ...]:
    # NumPy searches one axis many times faster. Flattening a broadcast mask might take too much memory.
    if marks.ndim > 1 and marks.size and all(marks.strides):
        return np.unravel_index(np.flatnonzero(marks), marks.shape)
    return marks.nonzero()


def of_mask(marks: Marks, axis: int) -> Mask | None:
    """For a mask that begins at `axis`; None if its points are better listed."""
    count = int(np.count_nonzero(marks))
    if not (key := _dense_box(marks, count)):
        return None
    spans = [Span(axis + place, at.start, 1, at.stop - at.start) for place, at in enumerate(key)]
    counts = _row_counts(marks[key])
    return Mask(spans, marks[key], counts.cumsum().reshape(counts.shape) - counts, count)


class Mask:
    """The marked elements of the least box that holds them. Those of a row belong at `firsts[row]` and on."""

    __slots__ = ("_box", "_firsts", "_marks", "_spans", "_touched_by_edges", "axes", "count")

    def __init__(self, spans: Sequence[Span], marks: Marks, firsts: Indices, count: int) -> None:
        self._spans, self._marks, self._firsts, self.count = spans, marks, firsts, count
        self._box = Region(tuple(spans), marks)
        self.axes = tuple(span.axis for span in spans)
        self._touched_by_edges: dict[Edges, Marks] = {}

    def _as_points(self) -> Points:
        return _points(self._spans, self._marks, self.destination())

    def destination(self) -> Indices:
        return _spread(self._firsts, _row_counts(self._marks))

    def _per_cell(self, edges: Edges, operation: np.ufunc) -> Marks:
        """The marks in each cell of the box, reduced to one."""
        marks = self._marks
        for place, span in enumerate(self._spans):
            if (edge := edges[span.axis]) == 1:
                continue
            cuts = range(edge - span.start % edge, span.count, edge)
            if place == marks.ndim - 1:
                marks = operation.reduceat(marks, [0, *cuts], place)
            else:  # where `reduceat` is many times slower
                layers = np.split(marks, cuts, place)
                marks = np.stack([operation.reduce(layer, place) for layer in layers], place)
        return marks

    def _touched(self, edges: Edges) -> Marks:
        if edges not in self._touched_by_edges:
            self._touched_by_edges[edges] = self._per_cell(edges, np.logical_or)
        return self._touched_by_edges[edges]

    def cell_count(self, edges: Edges) -> int:
        return int(np.count_nonzero(self._touched(edges)))

    def cells(self, edges: Edges) -> Sequence[Any]:
        found = zip(self._touched(edges).nonzero(), self._spans, strict=True)
        return listed([along + span.start // edges[span.axis] for along, span in found])

    def bounds(self, weights: Edges) -> tuple[int, int]:
        """Those of the box, as are its `reaches`, so they may be wider than the points'."""
        return self._box.bounds(weights)

    def reaches(self, edges: Edges, weights: Edges) -> list[tuple[int, int]]:
        return list(itertools.compress(self._box.reaches(edges, weights), self._touched(edges).flat))

    def locate(self, edges: Edges, weights: Edges) -> tuple[Indices, Indices, Indices]:
        return self._as_points().locate(edges, weights)

    def shifted(self, origin: Edges) -> Mask:
        return Mask([span.shifted(origin) for span in self._spans], self._marks, self._firsts, self.count)

    def split(self, edges: Edges, most: int) -> Iterator[Mask | Points]:
        # Boxes come in C order, so the points of a row go on from where the last box left them.
        firsts = self._firsts
        for box in self._box.boxes(edges, most):
            spans = cast(Sequence[Span], box.parts)
            *rows, columns = [span.destination() for span in spans]
            if columns.start == 0:
                firsts = self._firsts[*rows]
            counts = _row_counts(marks := self._marks[*rows, columns])
            if key := _dense_box(marks, count := int(counts.sum())):
                cuts = zip(spans, key, strict=True)
                inner = [Span(span.axis, span.start + at.start, 1, at.stop - at.start) for span, at in cuts]
                yield Mask(inner, marks[key], firsts[key[:-1]], count)
            elif count:
                yield _points(spans, marks, _spread(firsts, counts))
            firsts = firsts + counts

    def fills(self, edges: Edges) -> bool:
        return self.count == self.cell_count(edges) * math.prod([edges[axis] for axis in self.axes])

    def filled(self, edges: Edges) -> list[bool]:
        whole = self._per_cell(edges, np.logical_and).ravel() & self._box.filled(edges)
        return list(itertools.compress(whole.tolist(), self._touched(edges).flat))

    def distinct(self) -> int:
        return self.count

    def run_count(self, edges: Edges) -> int:
        return self.count

    def runs(self, edges: Edges, cuts: Iterable[int] = ()) -> list[Run]:
        return self._as_points().runs(edges)

    def in_tile(self, edges: Edges) -> tuple[Indices, Indices]:
        *rows, columns = self._spans
        if self.count < FEW_IN_ROW * self._firsts.size * columns.cell_count(edges):
            return self._as_points().in_tile(edges)
        marks = _by_cell(self._marks, self._spans, edges)
        counts, across = _row_counts(marks), len(rows)
        firsts = np.expand_dims(_by_cell(self._firsts, rows, edges), across) + counts.cumsum(across) - counts
        return np.flatnonzero(marks[self._touched(edges)]), _spread(firsts, counts)


def _dense_box(marks: Marks, count: int) -> tuple[slice, ...]:
    """The key of the least box that holds all `count` points; empty if they are better listed."""
    if count <= FEW_POINTS:
        return ()
    key, rest = [], marks
    for _ in marks.shape:
        along = rest.any(axis=tuple(range(1, rest.ndim)))
        key.append(slice(int(along.argmax()), len(along) - int(along[::-1].argmax())))
        rest = np.asarray(rest[key[-1]].any(axis=0))
    *rows, columns = marks[*key].shape
    return tuple(key) if count >= math.prod(rows) * max(columns / SPARSE, FEW_IN_ROW) else ()


def _points(spans: Sequence[Span], marks: Marks, dest: Indices) -> Points:
    coords = tuple(along + span.start for along, span in zip(true_positions(marks), spans, strict=True))
    return Points(tuple(span.axis for span in spans), coords, dest)


def _row_counts(marks: Marks) -> Indices:
    return np.asarray(np.count_nonzero(marks, axis=-1 if marks.ndim > 1 else None))


def _spread(firsts: Indices, counts: Indices) -> Indices:
    """So many integers upward from each of `firsts`, end to end."""
    counts = counts.ravel()
    places = (firsts.ravel() - counts.cumsum() + counts).repeat(counts)
    places += np.arange(len(places))
    return places


def _by_cell(array: NDArray[Any], spans: Sequence[Span], edges: Edges) -> NDArray[Any]:
    """Padded with zeros to whole cells, with axes for the cells and then axes within one."""
    shape = [length for span in spans for length in (span.cell_count(edges), edges[span.axis])]
    padded = np.zeros([span.cell_count(edges) * edges[span.axis] for span in spans], array.dtype)
    padded[*[span.in_tile(edges)[0] for span in spans]] = array
    return padded.reshape(shape).transpose(*range(0, len(shape), 2), *range(1, len(shape), 2))
