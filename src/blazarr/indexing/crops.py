"""Many small boxes as one part, so that they are planned by a few calls of NumPy and not one by one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from blazarr.buffers import table_of
from blazarr.indexing.parts import Edges, Indices, Points, Span
from blazarr.indexing.regions import Region

# Fewer boxes do not pay for the calls, and larger ones are moved by fewer assignments on their own.
LEAST_BOXES = 4
MOST_CELLS_A_BOX = 32


class Crops(Points):
    """Boxes cut along a grid. A point is the first corner of a piece, and `dest` the number of its box.

    The region's array holds each box's own array. Cells may be larger than those of the cut, but no smaller.
    """

    __slots__ = ("_origins", "_stops")

    def __init__(
        self, corners: tuple[Indices, ...], boxes: Indices, origins: Indices, stops: Indices
    ) -> None:
        """A column for each box gives where its array begins on the grid, and where the box ends."""
        super().__init__(tuple(range(len(corners))), corners, boxes)
        self._origins, self._stops = origins, stops

    def _like(self, coords: tuple[Indices, ...], dest: Indices) -> Crops:
        return Crops(coords, dest, self._origins, self._stops)

    def _pieces(self, edges: Edges) -> tuple[Indices, Indices, Indices]:
        """Where each piece starts in its cell and in its box's array, and its lengths."""
        coords, boxes, _, _ = self._group(edges)
        corners, sides = np.array(coords), np.array(edges)[:, np.newaxis]
        within = corners % sides
        lengths = np.minimum(self._stops[:, boxes] - corners, sides - within)
        return within, corners - self._origins[:, boxes], lengths

    def reaches(self, edges: Edges, weights: Edges) -> list[tuple[int, int]]:
        within, _, lengths = self._pieces(edges)
        firsts = self._group(edges).starts[:-1]
        least = np.minimum.reduceat(np.dot(weights, within), firsts)
        greatest = np.maximum.reduceat(np.dot(weights, within + lengths - 1), firsts)
        return list(zip(least.tolist(), greatest.tolist(), strict=True))

    def keys(self, edges: Edges) -> tuple[Indices, Iterable[tuple[Any, ...]], Iterable[tuple[Any, ...]]]:
        """For each piece, its box, its key in that box's array, and its key in the stack of touched cells."""
        grouped = self._group(edges)
        within, placed, lengths = self._pieces(edges)
        in_cells = zip(grouped.ranks().tolist(), *_slices(within, lengths), strict=True)
        return grouped.dest, zip(*_slices(placed, lengths), strict=True), in_cells


def _slices(starts: Indices, lengths: Indices) -> list[Iterator[slice]]:
    return [map(slice, *bounds) for bounds in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]


def cropped(regions: Sequence[Region], edges: Edges) -> Region | None:
    """One region for all, if they are many unbroken boxes that each touch few cells."""
    if len(regions) < LEAST_BOXES or not edges:
        return None
    spans = [part for region in regions for part in region.parts]
    if set(map(type, spans)) != {Span} or set(map(attrgetter("step"), spans)) != {1}:
        return None
    columns = table_of(*[list(map(attrgetter(name), spans)) for name in ("start", "count", "dest")])
    starts, counts, dests = columns.reshape(3, len(regions), len(edges)).transpose(0, 2, 1)
    sides = np.array(edges)[:, np.newaxis]
    firsts = starts // sides
    cells = (starts + counts - 1) // sides - firsts + 1
    pieces = cells.prod(axis=0)
    if pieces.sum() > MOST_CELLS_A_BOX * len(regions):
        return None
    boxes = np.arange(len(regions)).repeat(pieces.astype(np.intp, copy=False))
    numbers, corners = np.arange(len(boxes)) - (pieces.cumsum() - pieces)[boxes], []
    for axis, edge in enumerate(edges):
        numbers, along = np.divmod(numbers, cells[axis, boxes])
        corners.append(np.maximum((firsts[axis, boxes] + along) * edge, starts[axis, boxes]))
    arrays = np.fromiter([region.array for region in regions], object, len(regions))
    return Region((Crops(tuple(corners), boxes, starts - dests, starts + counts),), arrays)
