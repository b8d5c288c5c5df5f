"""In which object each chunk lies, and at which slot of its index."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import FEW_CHUNKS, table_of
from blazarr.indexing import Cells, Edges


def _along(chunks: Sequence[Edges]) -> Iterable[Sequence[int]]:
    return chunks.along if isinstance(chunks, Cells) else zip(*chunks, strict=True)


class Grid:
    """Objects that hold `counts` chunks along each axis. Coordinates count from the array's corner."""

    def __init__(self, counts: Edges) -> None:
        self.counts = counts

    def object_of(self, chunk: Edges) -> Edges:
        return tuple(map(operator.floordiv, chunk, self.counts))

    def slot(self, chunk: Edges) -> int:
        """A chunk's place in its shard's index."""
        slot = 0
        for index, count in zip(chunk, self.counts):  # noqa: B905
            slot = slot * count + index % count
        return slot

    def slots(self, chunks: Sequence[Edges]) -> list[int]:
        """`slot` of each, worked out axis by axis."""
        if len(chunks) == 1:
            return [self.slot(chunks[0])]
        combined = isinstance(chunks, Cells)
        slots = [0] if combined else [0] * len(chunks)
        for along, count in zip(_along(chunks), self.counts, strict=False):
            if count == 1 and (len(along) == 1 or not combined):
                continue
            within = [index % count for index in along]
            pairs = itertools.product(slots, within) if combined else zip(slots, within, strict=True)
            slots = within if slots == [0] else [slot * count + index for slot, index in pairs]
        return slots

    def entries(self, index: NDArray[np.int64], chunks: Sequence[Edges]) -> NDArray[np.int64]:
        """The rows of a shard's index for some of its chunks."""
        if isinstance(chunks, Cells) and all(type(along) is range for along in chunks.along):
            axes = zip(chunks.along, self.counts, strict=True)
            box = tuple([slice(along[0] % count, along[-1] % count + 1) for along, count in axes])
            return index.reshape(*self.counts, 2)[box].reshape(-1, 2)
        slots = self.slots(chunks) if len(chunks) <= FEW_CHUNKS else self.locate(chunks)[1].ravel()
        return index.take(slots, axis=0)

    def locate(self, chunks: Sequence[Edges]) -> tuple[tuple[NDArray[Any], ...], NDArray[Any]]:
        """`object_of` many chunks, as an array for each axis, and their slots, to which those broadcast."""
        along = [table_of(indices)[0] for indices in _along(chunks)]
        pairs = map(np.divmod, np.ix_(*along) if isinstance(chunks, Cells) else along, self.counts)
        objects, within = zip(*pairs, strict=True)
        return objects, np.ravel_multi_index(within, self.counts)

    def objects_of(self, chunks: Sequence[Edges]) -> Iterable[Edges]:
        axes = zip(_along(chunks), self.counts, strict=True)
        along = [[index // count for index in indices] for indices, count in axes]
        return (
            itertools.product(*along) if isinstance(chunks, Cells) or not along else zip(*along, strict=True)
        )
