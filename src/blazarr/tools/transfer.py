"""The tasks of a copy. Each can be repeated, and can run in another process."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import Engine, cores, map_requests, pool, tuning
from blazarr.engine.effort import Effort
from blazarr.engine.encode import Encoder
from blazarr.engine.objects import read_steadily
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard import ShardWriter, head_length
from blazarr.engine.shard_sources import ShardChunks
from blazarr.engine.sources import ChunkSource, Encoded, LooseChunks
from blazarr.errors import CorruptChunkError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges
from blazarr.storage.base import Missing
from blazarr.storage.path import StorePath
from blazarr.tools.boxes import Box
from blazarr.tools.contents import chunks_in_shard, vanished
from blazarr.tools.staging import Stage, Values

T = TypeVar("T")

Place = tuple[StorePath, ArrayMetadata]
# A batch of small chunks with their bytes, or one large chunk to read in parts.
Fetched = tuple[Sequence[Edges], Sequence[Buffer | None] | Encoded]


class Transfer:
    """Moves the values of one array. `listed` says that the source objects given to it must exist."""

    def __init__(
        self, source: Place, target: Place, settings: Settings, listed: bool, stage: Stage | None = None
    ) -> None:
        self._arguments = source, target, settings, listed, stage
        self._source, self._target = Engine(*source), Engine(*target)
        self._settings, self._listed, self._stage = settings, listed, stage
        self._own = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Transfer, self._arguments

    def _for_each(self, items: Sequence[T], move: Callable[[T], None], together: int) -> None:
        """So many at once where a store is remote. They and their own requests share the concurrency."""
        old, new = self._source.array.store, self._target.array.store

        def steadily(item: T) -> None:
            read_steadily(old, partial(move, item))

        for start in range(0, len(items), together):
            map_requests(
                old if old.remote else new, steadily, items[start : start + together], self._settings
            )

    def copy_objects(self, cells: Sequence[Edges]) -> None:
        """Pass whole objects along, unread."""
        self._for_each(cells, self._copy_object, len(cells))

    def _copy_object(self, cell: Edges) -> None:
        old = self._source.array
        with self._if_present(cell), old.store.open(old.key_template % cell) as reader:
            self._store_encoded(cell, Encoded(reader, old.store.remote))

    def pack_shards(self, shards: Sequence[tuple[Edges, Sequence[Edges]]], together: int) -> None:
        """Fill each shard with the chunks, still encoded, that some source objects hold of it."""
        self._for_each(shards, self._pack_shard, together)

    def _pack_shard(self, shard_and_sources: tuple[Edges, Sequence[Edges]]) -> None:
        new, (cell, sources) = self._target.array, shard_and_sources
        with self._shard(cell) as shard:
            for chunks, encoded in self._encoded(sources, Box.of_cell(cell, new.object_shape)):
                if isinstance(encoded, Encoded):
                    shard.append_pieces(new.grid.slots(chunks)[0], self._pieces(encoded))
                else:
                    shard.append(new.grid.slots(chunks), encoded)

    def unpack_shards(self, cells: Sequence[Edges], together: int) -> None:
        """Store each chunk of some shards, still encoded, as an object of its own."""
        self._for_each(cells, self._unpack_shard, together)

    def _unpack_shard(self, cell: Edges) -> None:
        new, settings = self._target.array, self._settings

        def put(item: tuple[Edges, Buffer | None]) -> None:
            if item[1] is not None:
                new.store.put(new.key_template % item[0], [item[1]], settings)

        for chunks, encoded in self._encoded([cell], Box.whole(new.shape)):
            if isinstance(encoded, Encoded):
                self._store_encoded(chunks[0], encoded)
            else:
                map_requests(new.store, put, zip(chunks, encoded, strict=True), settings)

    def stage_block(self, box: Box) -> None:
        assert self._stage is not None
        self._stage.put(box, self._read(box, None), self._settings)

    def write_blocks(self, blocks: Sequence[tuple[Box, Sequence[Box] | None]], shard: Edges | None) -> None:
        """Each block comes with the staged boxes that it meets, or None. Several make up one `shard`."""
        new, settings = self._target.array, self._settings
        with contextlib.nullcontext() if shard is None else self._shard(shard) as writer:
            for box, staged in blocks:
                selection, values = box.selection(new.shape), self._read(box, staged)
                if writer is None:
                    self._target.write(selection, values, settings)
                else:
                    region = selection.region(values)
                    effort = Effort(new, settings, [region])
                    writer.write(region, Encoder(new, settings, region, effort), None, effort)

    def _read(self, box: Box, staged: Sequence[Box] | None) -> Values:
        old, values = self._source.array, self._room(box.shape)
        if staged is None:
            self._source.read(box.selection(old.shape), self._settings, values)
            return values
        stage = self._stage
        assert stage is not None
        if sum(each.clipped(box).size for each in staged) < box.size:
            values[...] = self._source.metadata.fill

        def get(each: Box) -> None:
            piece = each.clipped(box)
            stage.get(each, piece, values[piece.inside(box).slices])

        remote = stage.at.store.remote
        pool.run(
            staged, get, min(self._settings.concurrency, 4) if remote else cores.thread_count(self._settings)
        )
        return values

    def _room(self, shape: Edges) -> Values:
        """A thread keeps its block's memory, since fresh pages cost more than the copying does."""
        dtype, count = self._source.array.dtype, math.prod(shape)
        if dtype.hasobject:
            return np.empty(shape, dtype)
        if len(getattr(self._own, "values", ())) < count:
            self._own.values = None
            self._own.values = np.empty(count, dtype)
        values: Values = self._own.values[:count].reshape(shape)
        return values

    @contextlib.contextmanager
    def _shard(self, cell: Edges) -> Iterator[ShardWriter]:
        new = self._target.array
        with new.store.begin(new.key_template % cell, self._settings, head_length(new)) as writer:
            shard = ShardWriter(new, writer)
            yield shard
            if not shard.is_empty:
                shard.commit()

    @contextlib.contextmanager
    def _if_present(self, cell: Edges) -> Iterator[None]:
        try:
            yield
        except Missing:
            if self._listed:
                raise vanished(self._source.array, cell) from None

    def _encoded(self, cells: Sequence[Edges], wanted: Box) -> Iterator[Fetched]:
        """The wanted chunks of some source objects."""
        old = self._source.array
        if old.sharding is None:
            yield from self._fetch(LooseChunks(old), cells)
            return
        low, high = wanted.clipped(Box.whole(old.shape)).in_cells(old.chunk_shape)
        for cell in cells:
            key = old.key_template % cell
            with self._if_present(cell), old.store.open(key) as reader:
                shard = ShardChunks.load(old, key, reader, self._settings)
                chunks = chunks_in_shard(old, shard, cell)
                yield from self._fetch(shard, chunks[((chunks >= low) & (chunks < high)).all(axis=1)])

    def _fetch(self, source: ChunkSource, chunks: Any) -> Iterator[Fetched]:
        old = self._source.array
        nbytes = tuning.REMOTE_SLAB_BYTES if old.store.remote else tuning.SLAB_BYTES
        step = 1 if old.dtype.hasobject else min(nbytes // old.chain.nbytes, tuning.MOST_CHUNKS_IN_STEP)
        for start in range(0, len(chunks), step or 1):
            pool.check()
            batch = list(map(tuple, np.asarray(chunks[start : start + (step or 1)]).tolist()))
            if not step:
                with (
                    self._if_present(old.grid.object_of(batch[0])),
                    contextlib.closing(source.open(batch[0])) as one,
                ):
                    if one.size:  # on a remote store, asking shows whether it exists
                        yield batch, one
                continue
            with Scratch() as scratch:
                if source.remote and old.sharding is None:
                    keys = [old.key_template % chunk for chunk in batch]
                    yield batch, map_requests(old.store, old.store.get, keys, self._settings)
                else:
                    yield batch, source.fetch(batch, scratch)

    def _store_encoded(self, cell: Edges, encoded: Encoded) -> None:
        new = self._target.array
        with new.store.begin(new.key_template % cell, self._settings) as writer:
            for piece in self._pieces(encoded):
                writer.append([piece])
            writer.commit()

    def _pieces(self, encoded: Encoded) -> Iterator[Buffer]:
        """Stored bytes, a slab at a time. A small remote object takes one request."""
        for start in itertools.count(0, encoded.request_bytes):
            pool.check()
            piece = encoded.read(start, start + encoded.request_bytes)
            yield piece
            if start + len(piece) >= encoded.size:
                return
            if len(piece) < encoded.request_bytes:
                raise CorruptChunkError(
                    f"an object of {self._source.array.url} was cut short while being read"
                )
