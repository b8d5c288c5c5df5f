"""What a source array has stored, so that a copy costs what is there and not what the shape allows."""

from __future__ import annotations

import array
import hashlib
import itertools
import math
import os
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from blazarr.config import Settings
from blazarr.engine import Engine, map_requests
from blazarr.engine.objects import read_steadily
from blazarr.engine.shard_sources import ShardChunks
from blazarr.engine.stored import StoredArray
from blazarr.errors import StorageError
from blazarr.indexing import Edges
from blazarr.nodes.properties import live_objects
from blazarr.storage import LocalStore
from blazarr.storage.base import Missing
from blazarr.tools.boxes import Box
from blazarr.tools.hierarchy import listing
from blazarr.tools.places import local_path

# A shard that holds more than this is worth asking which chunks it has.
_LARGE_SHARD_BYTES = 16 << 20
# The indexes that are fetched together have at most so many entries in all.
_CHUNKS_AT_ONCE = 1 << 16
_SAMPLED_OBJECTS = 3
# What Python adds to each string, here and in the codec.
_OBJECT_BYTES = 96


def chunks_in_shard(array: StoredArray, shard: ShardChunks, cell: Edges) -> NDArray[np.int64]:
    """The chunks that the shard at a cell holds, one to a row."""
    assert array.sharding is not None
    counts = array.sharding.counts
    chunks: NDArray[np.int64] = np.argwhere((shard.index[:, 0] >= 0).reshape(counts)).astype(np.int64)
    chunks += np.array(cell, np.int64) * np.array(counts, np.int64)
    return chunks


def vanished(array: StoredArray, cell: Edges) -> StorageError:
    return StorageError(f"{array.object_url(array.key_template % cell)} vanished during the copy")


class Contents:
    def __init__(self, engine: Engine) -> None:
        self.engine, at = engine, engine.store_path
        self.whole = Box.whole(engine.array.shape)
        self.possible = self.whole.in_cells(engine.array.object_shape).size
        objects = listing(at, lambda: live_objects(engine))
        self.listed = objects is not None
        self.count = self.possible
        # Changes when an object is added, removed or resized, or a local file is written.
        self.digest = 0
        self._largest: list[tuple[int, Edges]] = []
        if objects is None:
            return
        folder = local_path(at) if isinstance(at.store, LocalStore) else None
        flat, self.count = array.array("q"), 0
        for cell, key, size in objects:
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

    @property
    def is_known_full(self) -> bool:
        return self.listed and self.is_full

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
        if not large:
            yield from (self.whole.piece(cell, stored.object_shape) for cell in self.cells())
            return
        for cell, present in self._chunks_by_shard(settings):
            box = self.whole.piece(cell, stored.object_shape)
            if 2 * len(present) > box.in_cells(stored.chunk_shape).size:
                yield box
                continue
            for chunk in present.tolist():
                if (part := box.piece(chunk, stored.chunk_shape)).size:
                    yield part

    def _chunks_by_shard(self, settings: Settings) -> Iterator[tuple[Edges, NDArray[np.int64]]]:
        stored, cells = self.engine.array, self.cells()
        assert stored.sharding is not None

        def chunks_in(cell: Edges) -> NDArray[np.int64]:
            return read_steadily(stored.store, partial(self._chunks_in, cell, settings))

        together = min(max(_CHUNKS_AT_ONCE // stored.sharding.chunk_count, 1), settings.concurrency)
        while some := list(itertools.islice(cells, together)):
            yield from zip(some, map_requests(stored.store, chunks_in, some, settings), strict=True)

    def _chunks_in(self, cell: Edges, settings: Settings) -> NDArray[np.int64]:
        stored = self.engine.array
        try:
            with stored.store.open(key := stored.key_template % cell) as reader:
                return chunks_in_shard(stored, ShardChunks.load(stored, key, reader, settings), cell)
        except Missing:
            raise vanished(stored, cell) from None

    def itemsize(self, settings: Settings) -> int:
        """The memory that a value takes. For strings it is judged by the largest objects."""
        stored = self.engine.array
        if not stored.dtype.hasobject:
            return max(stored.dtype.itemsize, 1)
        lengths = [0.0]
        for cell in [cell for _, cell in self._largest] or [self.whole.low][: self.count]:
            corner = self.whole.piece(cell, stored.object_shape)
            first = next(corner.pieces(stored.chunk_shape))
            values = np.ravel(self.engine.read(first.selection(stored.shape), settings))
            lengths.append(sum(len(str(value).encode(errors="replace")) for value in values) / len(values))
        return math.ceil(2 * max(lengths)) + _OBJECT_BYTES
