"""Boxes in an array, and the grids that cut them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blazarr.indexing import Edges, Selection, select_basic


class Box(NamedTuple):
    """From `low` up to, and without, `high`."""

    low: Edges
    high: Edges

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, low: Edges, shape: Edges) -> Box:
        return cls(low, tuple(map(int.__add__, low, shape)))

    @classmethod
    def of_cell(cls, cell: Sequence[int], edges: Edges) -> Box:
        return cls.at(tuple(map(int.__mul__, cell, edges)), edges)

    @property
    def shape(self) -> Edges:
        return tuple(map(int.__sub__, self.high, self.low))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.low, self.high))

    @property
    def name(self) -> str:
        return "_".join(map("{}-{}".format, self.low, self.high)) or "all"

    def selection(self, shape: Edges) -> Selection:
        """In an array of that shape. With the Ellipsis, the values of a 0-d one are an array too."""
        return select_basic((*self.slices, ...), shape)

    def inside(self, outer: Box) -> Box:
        """The same box, measured from the corner of another."""
        return Box(*(tuple(map(int.__sub__, corner, outer.low)) for corner in self))

    def clipped(self, other: Box) -> Box:
        low = tuple(map(max, self.low, other.low))
        return Box(low, tuple(map(max, low, map(min, self.high, other.high))))

    def joined(self, other: Box) -> Box:
        return Box(tuple(map(min, self.low, other.low)), tuple(map(max, self.high, other.high)))

    def in_cells(self, edges: Edges) -> Box:
        """The cells of a grid that the box touches."""
        high = tuple(-(-end // edge) for end, edge in zip(self.high, edges, strict=True))
        return Box(tuple(map(int.__floordiv__, self.low, edges)), high)

    def rounded(self, edges: Edges) -> Box:
        """Grown to whole cells."""
        return Box(*(tuple(map(int.__mul__, corner, edges)) for corner in self.in_cells(edges)))

    def cells(self, edges: Edges) -> Iterator[Edges]:
        return itertools.product(*map(range, *self.in_cells(edges)))

    def piece(self, cell: Sequence[int], edges: Edges) -> Box:
        """Its part in one cell."""
        return self.clipped(Box.of_cell(cell, edges))

    def pieces(self, edges: Edges) -> Iterator[Box]:
        """Its part in each cell, in C order."""
        return (self.piece(cell, edges) for cell in self.cells(edges))

    def elements_before(self, piece: Box) -> int:
        """How many elements the earlier of its `pieces` hold."""
        start, lengths, own = piece.inside(self).low, piece.shape, self.shape
        return sum(
            math.prod(lengths[:axis]) * start[axis] * math.prod(own[axis + 1 :]) for axis in range(len(own))
        )
