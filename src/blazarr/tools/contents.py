"""What a source array has stored, so that a copy costs what is there and not what the shape allows."""

from __future__ import annotations

import array
import hashlib
import math
import os
from collections.abc import Iterator

import numpy as np

from blazarr.config import Settings
from blazarr.engine import Engine
from blazarr.engine.shard_sources import ShardChunks
from blazarr.indexing import Edges, select_basic
from blazarr.storage import LocalStore
from blazarr.tools.boxes import Box
from blazarr.tools.hierarchy import can_list, live_objects

# A shard that holds more than this is worth asking which chunks it has.
_LARGE_SHARD_BYTES = 16 << 20
_SAMPLED_OBJECTS = 3
# What Python adds to each string, here and in the codec.
_OBJECT_BYTES = 96


class Contents:
    def __init__(self, engine: Engine) -> None:
        self.engine, at = engine, engine.store_path
        self.whole = Box.whole(engine.array.shape)
        self.possible = self.whole.in_cells(engine.array.object_shape).size
        self.listed = can_list(at)
        self.count = self.possible
        # Changes when an object is added, removed or resized, or a local file is written.
        self.digest = 0
        self._largest: list[tuple[int, Edges]] = []
        if not self.listed:
            return
        folder = os.path.join(at.store.root, at.path) if isinstance(at.store, LocalStore) else None
        flat, self.count = array.array("q"), 0
        for cell, key, size in live_objects(engine):
            flat.extend(cell)
            self.count += 1
            state = f"{key} {size} {folder and os.stat(f'{folder}/{key}').st_mtime_ns}"
            self.digest ^= int.from_bytes(hashlib.blake2b(state.encode(), digest_size=16).digest())
            if engine.array.dtype.hasobject:
                self._largest = sorted([*self._largest, (size, cell)])[-_SAMPLED_OBJECTS:]
        if not self.is_full:
            cells = np.array(flat, np.int64).reshape(self.count, len(self.whole.low))
            self._cells = cells[np.lexsort(cells.T[::-1])] if self.count else cells

    @property
    def is_full(self) -> bool:
        """Whether every object is stored, or must be taken to be."""
        return self.count == self.possible

    def cells(self) -> Iterator[Edges]:
        """In C order."""
        if self.is_full:
            return self.whole.cells(self.engine.array.object_shape)
        return (tuple(row.tolist()) for row in self._cells)

    def boxes(self, settings: Settings) -> Iterator[Box]:
        """Together they hold every stored value."""
        stored = self.engine.array
        large = stored.sharding is not None and stored.object_nbytes > _LARGE_SHARD_BYTES and self.listed
        if self.is_full and not large:
            yield self.whole
            return
        for cell in self.cells():
            box = Box.of_cell(cell, stored.object_shape).clipped(self.whole)
            if not (large and stored.sharding):
                yield box
                continue
            key, counts = stored.key_template % cell, stored.sharding.counts
            with stored.store.open(key) as reader:
                present = ShardChunks.load(stored, key, reader, settings).index[:, 0] >= 0
            if 2 * present.sum() > box.in_cells(stored.chunk_shape).size:
                yield box
                continue
            for chunk in np.argwhere(present.reshape(counts)) + np.multiply(cell, counts):
                if (part := Box.of_cell(chunk.tolist(), stored.chunk_shape).clipped(box)).size:
                    yield part

    def itemsize(self, settings: Settings) -> int:
        """The memory that a value takes. For strings it is judged by the largest objects."""
        stored = self.engine.array
        if not stored.dtype.hasobject:
            return max(stored.dtype.itemsize, 1)
        lengths = [0.0]
        for cell in [cell for _, cell in self._largest] or [self.whole.low][: self.count]:
            corner = Box.of_cell(cell, stored.object_shape).clipped(self.whole)
            first = next(corner.pieces(stored.chunk_shape))
            values = np.ravel(self.engine.read(select_basic((*first.slices, ...), stored.shape), settings))
            lengths.append(sum(len(str(value).encode(errors="replace")) for value in values) / len(values))
        return math.ceil(2 * max(lengths)) + _OBJECT_BYTES
