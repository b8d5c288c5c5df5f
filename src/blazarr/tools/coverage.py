"""How much of an array its stored objects cover, as any other grid would count it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from blazarr.engine import pool
from blazarr.indexing import Edges
from blazarr.tools.boxes import Box


class Coverage:
    """Some cells of the grid of `edges`."""

    def __init__(self, cells: Iterable[Edges], edges: Edges) -> None:
        self._cells, self._edges = frozenset(cells), edges
        self._counts: dict[tuple[Box, Edges], int] = {}

    @classmethod
    def full(cls, shape: Edges) -> Coverage:
        return cls([(0,) * len(shape)], shape)

    def cells(self, box: Box, grid: Edges) -> int:
        """How many cells of a grid, laid from the box's corner, hold something covered inside the box."""

        @cache
        def count(tails: frozenset[Edges], axis: int) -> int:
            """`tails` are covered cells, less their coordinates before the axis."""
            if axis == len(grid):
                return 1
            pool.check()
            by_index, by_run = defaultdict(set), defaultdict[range, set[Edges]](set)
            for tail in tails:
                by_index[tail[0]].add(tail[1:])
            for index, rest in by_index.items():
                for run in self._runs(index, axis, box, grid[axis]):
                    by_run[run] |= rest
            return sum(len(run) * count(frozenset(rest), axis + 1) for run, rest in by_run.items())

        if (box, grid) not in self._counts:
            self._counts[box, grid] = count(self._cells, 0)
        return self._counts[box, grid]

    def _runs(self, index: int, axis: int, box: Box, step: int) -> Iterable[range]:
        """The grid's cells along one axis that one of ours touches. Only the two ends can be shared."""
        edge, start = self._edges[axis], box.low[axis]
        low, high = max(index * edge, start) - start, min((index + 1) * edge, box.high[axis]) - start
        if low >= high:
            return ()
        first, last = low // step, (high - 1) // step
        return filter(None, {range(first, first + 1), range(first + 1, last), range(last, last + 1)})
