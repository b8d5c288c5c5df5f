"""How much of an array its stored objects cover, as any other grid would count it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.engine import pool
from blazarr.indexing import Edges
from blazarr.tools.boxes import Box


class Coverage:
    """Some cells of the grid of `edges`."""

    def __init__(self, cells: Iterable[Edges], edges: Edges) -> None:
        self._cells, self._edges = np.array(list(cells), np.int64).reshape(-1, len(edges)), edges
        self._counts: dict[tuple[Box, Edges], int] = {}

    @classmethod
    def full(cls, shape: Edges) -> Coverage:
        return cls([(0,) * len(shape)], shape)

    def cells(self, box: Box, grid: Edges) -> int:
        """How many cells of a grid, laid from the box's corner, hold something covered inside the box."""
        if (box, grid) not in self._counts:
            self._counts[box, grid] = self._count(box, grid)
        return self._counts[box, grid]

    def _count(self, box: Box, grid: Edges) -> int:
        """One axis at a time, each of our cells becomes the runs of the grid's cells that it touches."""
        low, high = box.in_cells(self._edges)
        starts = self._cells[((self._cells >= low) & (self._cells < high)).all(axis=1)]
        weights = np.ones(len(starts))
        for axis, step in enumerate(grid):
            pool.check()
            lows = starts[:, axis] * self._edges[axis] - box.low[axis]
            lows, highs = lows.clip(0), (lows + self._edges[axis]).clip(0, box.shape[axis])
            # Only a cell that one of ours fills in part can be shared, so each of those is a run of its own.
            first, end = -(-lows // step), highs // step
            lengths = np.stack([lows % step > 0, end - first, highs % step > 0])
            kinds, ours = np.nonzero(lengths > 0)
            starts = starts[ours]
            starts[:, axis] = np.stack([first - 1, first, end])[kinds, ours]
            starts, weights = _distinct(starts, weights[ours] * lengths[kinds, ours])
        return round(weights.sum())


def _distinct(rows: NDArray[Any], weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    order = np.lexsort(rows.T)
    is_new = np.arange(len(rows)) == 0
    for column in rows.T:
        is_new[1:] |= np.diff(column[order]) != 0
    return rows[order[is_new]], weights[order[is_new]]
