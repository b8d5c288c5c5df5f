"""Pieces of a selection, and cutting them into batches of cells."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

from blazarr.indexing.parts import Edges, Points, Span

if TYPE_CHECKING:
    from blazarr.indexing.masks import Mask

Part: TypeAlias = "Span | Points | Mask"


class Cells(Sequence[Edges]):
    """All combinations of some coordinates along each axis, in C order. They are listed only on demand."""

    __slots__ = ("_listed", "along")

    def __init__(self, along: list[Sequence[int]]) -> None:
        self.along = along
        self._listed: list[Edges] = []

    def __len__(self) -> int:
        return math.prod(map(len, self.along))

    def __iter__(self) -> Iterator[Edges]:
        return itertools.product(*self.along)

    def __getitem__(self, key: Any) -> Any:
        self._listed = self._listed or list(itertools.product(*self.along))
        return self._listed[key]


class Region:
    """The product of some parts, and the caller's array (one axis a part) that it is read to or written from.

    Parts are in the order of their first axes. Lists about the touched cells are in C order over the parts.
    """

    __slots__ = ("array", "parts")

    def __init__(self, parts: tuple[Part, ...], array: NDArray[Any]) -> None:
        self.parts = parts
        self.array = array

    @property
    def size(self) -> int:
        return math.prod([part.count for part in self.parts])

    @property
    def is_constant(self) -> bool:
        """Whether the caller's array is one value, broadcast."""
        return not any(step and n > 1 for step, n in zip(self.array.strides, self.array.shape, strict=True))

    def cell_count(self, edges: Edges) -> int:
        return math.prod([part.cell_count(edges) for part in self.parts])

    def cells(self, edges: Edges) -> Sequence[Edges]:
        """The grid coordinates of the touched cells."""
        along: list[Sequence[Any]] = [part.cells(edges) for part in self.parts]
        if len(along) == len(edges):
            return Cells(along)
        if len(along) == 1:
            return list(along[0])
        # Points over several axes give a tuple for each cell, and other axes may lie between theirs.
        axes = [axis for part in self.parts for axis in part.axes]
        in_order = operator.itemgetter(*map(axes.index, range(len(axes))))
        tuples = [cells if isinstance(cells[0], tuple) else list(zip(cells)) for cells in along]
        return [in_order(sum(row, ())) for row in itertools.product(*tuples)]

    def first_cell(self, edges: Edges) -> Edges:
        """The first of `cells`, without listing the rest."""
        return next(self.boxes(edges, 1)).cells(edges)[0]

    def fills(self, edges: Edges) -> bool:
        """Whether every element of every touched cell is selected."""
        return all(part.fills(edges) for part in self.parts)

    def filled(self, edges: Edges) -> list[bool]:
        """For each touched cell, whether all of it is selected."""
        return list(map(all, itertools.product(*[part.filled(edges) for part in self.parts])))

    def lacking_only_padding(self, edges: Edges, shape: Edges) -> Iterator[bool]:
        """For each touched cell, whether it is filled but for its part beyond `shape`. May end early."""
        parts = tuple([part.padded(edges, shape) if type(part) is Span else part for part in self.parts])
        if parts == self.parts:
            return iter(())
        return map(operator.gt, Region(parts, self.array).filled(edges), self.filled(edges))

    def covers(self, cell: Edges, edges: Edges, shape: Edges) -> bool:
        """Whether this region, which lies in `cell`, has all of that cell that is inside `shape`."""
        inside = math.prod(min(e, n - c * e) for c, e, n in zip(cell, edges, shape, strict=True))
        return self.size >= inside and math.prod([part.distinct() for part in self.parts]) == inside

    def bounds(self, strides: Edges) -> tuple[int, int]:
        """The offsets of the first and the last selected element in a buffer with these strides."""
        first = last = 0
        for part in self.parts:
            low, high = part.bounds(strides)
            first, last = first + low, last + high
        return first, last

    def reaches(self, edges: Edges, strides: Edges) -> list[tuple[int, int]]:
        """`bounds` for each touched cell, counted from its corner."""
        found = [(0, 0)]
        for part in self.parts:
            along = part.reaches(edges, strides)
            found = [(first + low, last + high) for first, last in found for low, high in along]
        return found

    def within(self, cell: Edges, edges: Edges) -> Region:
        """The same elements, counted from the corner of the cell that holds them."""
        origin = tuple([index * edge for index, edge in zip(cell, edges, strict=True)])
        return Region(tuple([part.shifted(origin) for part in self.parts]), self.array)

    def peeled(self, edges: Edges) -> list[Region]:
        """The interior, whose cells are filled, and then up to two faces an axis. Without one, all as one."""
        inner, faces = list(self.parts), []
        for place, part in enumerate(self.parts):
            pieces: Sequence[Part] = part.by_coverage(edges) if isinstance(part, Span) else [part]
            if (body := next((piece for piece in pieces if piece.fills(edges)), None)) is None:
                return [self]
            faces += [[*inner[:place], end, *inner[place + 1 :]] for end in pieces if end is not body]
            inner[place] = body
        return [Region(tuple(parts), self.array) for parts in (inner, *faces)]

    def boxes(self, edges: Edges, most: int, *, compact: bool = False) -> Iterator[Region]:
        """Regions of up to about `most` cells each, long in the last axes and made as they are needed.

        `compact` ones are long only in the very last, so that they lie together in Morton order too.
        """
        pieces: list[Iterable[Part]] = []
        counts = [part.cell_count(edges) for part in self.parts]
        whole = True
        compact = compact and math.prod(counts) > 4 * most
        for place in reversed(range(len(counts))):
            part, count = self.parts[place], counts[place]
            shared = (
                compact and max(counts[place + 1 :], default=1) > 1 and max(counts[:place], default=1) > 1
            )
            side = 1 << most.bit_length() // 2
            if shared and side < count:
                pieces.append(part.split(edges, side))
                most, whole = most // side, False
            elif count <= most:
                pieces.append((part,))
                most = (most + count // 2) // count
            else:
                cuts = -(-count // most)
                pieces.append(part.split(edges, -(-count // cuts)))
                most, whole = 1, False
        if whole:
            yield self
            return
        rest: list[list[Part]] = [list(each) for each in pieces[-2::-1]]
        for head in pieces[-1]:
            for tail in itertools.product(*rest):
                yield Region((head, *tail), self.array)


def split(
    regions: Sequence[Region], edges: Edges, most: int, *, compact: bool = False
) -> Iterator[list[Region]]:
    """Batches that touch about `most` cells each. No cell is in two batches, however the regions overlap."""
    if len(regions) == 1:
        for box in regions[0].boxes(edges, most, compact=compact):
            yield [box]
        return
    tile, capacity = _tile(regions, edges, most)
    tiles: dict[Edges, list[Region]] = {}
    for region in regions:
        for piece in region.boxes(tile, 1):
            tiles.setdefault(piece.cells(tile)[0], []).append(piece)
    batch: list[Region] = []
    count = 0
    for _, pieces in sorted(tiles.items()):
        added = min(capacity, sum(piece.cell_count(edges) for piece in pieces))
        if batch and count + added > most:
            yield batch
            batch, count = [], 0
        batch += pieces
        count += added
    if batch:
        yield batch


def _tile(regions: Sequence[Region], edges: Edges, most: int) -> tuple[Edges, int]:
    """A box of at most `most` cells, in the proportions of the largest region; and its number of cells."""
    wanted = [1] * len(edges)
    if most > 1:
        for part in max(regions, key=lambda region: region.size).parts:
            count = part.cell_count(edges)
            # Room for a region to straddle few tiles.
            wanted[part.axes[-1]] = 1 if count == 1 else 1 << (2 * count).bit_length()
        while math.prod(wanted) > most:
            wanted[wanted.index(max(wanted))] //= 2
    return tuple(edge * count for edge, count in zip(edges, wanted, strict=True)), math.prod(wanted)
