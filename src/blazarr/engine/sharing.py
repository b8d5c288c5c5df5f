"""Handing out the values of one block to the several selections that a read has."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import cast

from blazarr.engine.blocks import Block, Layout
from blazarr.engine.copying import assign
from blazarr.engine.placement import Placement, placement_of
from blazarr.indexing import Crops, Edges, Region
from blazarr.storage.chatter import Chatter


class Overlapping(Placement):
    """Regions that each have some of the block's `cells`, and together touch all."""

    def __init__(self, layout: Layout, regions: Sequence[Region], cells: Sequence[Edges]) -> None:
        places = dict(zip(cells, itertools.count()))
        self._shares: list[tuple[slice | list[int], Placement]] = []
        for region in regions:
            own = [places[cell] for cell in region.cells(layout.edges)]
            adjacent = own == list(range(own[0], own[0] + len(own)))
            self._shares.append(
                (slice(own[0], own[-1] + 1) if adjacent else own, placement_of(layout, region))
            )

    def unload(self, block: Block) -> None:
        for own, placement in self._shares:
            placement.unload(block[own])

    def unload_fill(self) -> None:
        for _, placement in self._shares:
            placement.unload_fill()


class Cropped(Placement):
    """A region of `Crops`, by one assignment for each piece."""

    def __init__(self, layout: Layout, region: Region) -> None:
        boxes, in_boxes, in_cells = cast(Crops, region.parts[0]).keys(layout.edges)
        self._layout, self._keys = layout, list(in_cells)
        self._targets = list(map(operator.getitem, region.array[boxes].tolist(), in_boxes))

    def unload(self, block: Block) -> None:
        cells = block.transpose(0, *[1 + at for at in self._layout.stored_at])
        with Chatter(len(self._keys), block.nbytes):
            list(map(assign, self._targets, map(cells.__getitem__, self._keys)))

    def unload_fill(self) -> None:
        for target in self._targets:
            target[...] = self._layout.fill
