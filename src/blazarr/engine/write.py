"""The write loop.

An object that the write fills is replaced without being read. Any other is read, changed and replaced with
no other writer between. That includes objects at the array's edge, however much of them is written:
through another handle the array may have grown, and what looks like padding may be data.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.blocks import Scratch
from blazarr.engine.encode import Encoder
from blazarr.engine.objects import attempts
from blazarr.engine.shard import ShardWriter, head_length
from blazarr.engine.shard_sources import ShardChunks, in_memory
from blazarr.engine.sources import OneChunk
from blazarr.engine.stored import StoredArray
from blazarr.errors import CorruptChunkError
from blazarr.indexing import Region
from blazarr.storage.base import Buffer, Conflict, Missing, Reader, Writer


class Write:
    """One call's writing."""

    def __init__(self, array: StoredArray, settings: Settings, region: Region) -> None:
        self.array, self.settings, self.region, self.store = array, settings, region, array.store
        self.effort = tuning.Effort(array, settings, region.cell_count(array.chunk_shape))
        self.encoder = Encoder(array, settings, region, self.effort)

    def run(self) -> None:
        pool.run(self._tasks(), self._write, self.effort.width, abandon=True)

    def _tasks(self) -> Iterator[Region]:
        """One object each, or many small ones that need not be read."""
        edges = self.array.object_shape
        batches = not (self.array.sharding or self.encoder.streams or self.store.remote)
        for region in self.region.by_coverage(edges) if batches else [self.region]:
            yield from region.boxes(edges, self.effort.per_batch if batches and region.fills(edges) else 1)

    def _write(self, region: Region) -> None:
        array = self.array
        objects = region.cells(array.object_shape)
        keys = [array.key_template % each for each in objects]
        fills = region.fills(array.object_shape)
        with caches.changing(array, keys):
            if fills and not (array.sharding or self.encoder.streams):
                return self._replace_chunks(keys, region)
            for _ in attempts(self.store, keys[0]):
                with contextlib.suppress(Conflict):
                    try:
                        return self._update(keys[0], region, reads_old=not fills)
                    except CorruptChunkError:
                        if not region.covers(objects[0], array.object_shape, array.shape):
                            raise
                        return self._update(keys[0], region, reads_old=False)

    def _replace_chunks(self, keys: list[str], region: Region) -> None:
        with Scratch() as scratch:
            for key, data in zip(keys, self.encoder.batch(region, None, scratch), strict=True):
                pool.check()
                if data is None:
                    self.store.delete(key, self.settings)
                else:
                    self.store.put(key, [data], self.settings)

    def _update(self, key: str, region: Region, *, reads_old: bool) -> None:
        with self.store.begin(key, self.settings, head_length(self.array)) as writer:
            with contextlib.ExitStack() as stack:
                old = None
                if reads_old:
                    with contextlib.suppress(Missing):
                        old = stack.enter_context(writer.previous())
                # Where a delete cannot wait on a condition, it could undo another writer's update.
                may_remove = not reads_old or self.store.removes_safely
                build = self._build_shard if self.array.sharding else self._build_chunk
                publish = build(key, region, writer, old, may_remove)
            pool.check()
            publish()

    def _build_shard(
        self, key: str, region: Region, writer: Writer, reader: Reader | None, may_remove: bool
    ) -> Callable[[], None]:
        array, shard, old = self.array, ShardWriter(self.array, writer), None
        if reader is not None:
            with contextlib.suppress(Missing):
                if self.store.remote and array.object_nbytes <= tuning.WHOLE_SHARD_BYTES:
                    reader = in_memory(reader)
                old = ShardChunks.load(array, key, reader, self.settings)
        try:
            if old is not None:
                shard.keep(old, [region])
            shard.write(region, self.encoder, old, self.effort)
        except Missing:
            raise Conflict(key) from None
        if not shard.is_empty:
            return shard.commit
        if may_remove:
            return writer.remove
        return writer.abort if old is None else shard.commit

    def _build_chunk(
        self, key: str, region: Region, writer: Writer, reader: Reader | None, may_remove: bool
    ) -> Callable[[], None]:
        old = None if reader is None else OneChunk(self.array, reader)
        encoder = self.encoder if may_remove else self.encoder.keeping_empty()
        with Scratch() as scratch:
            pieces: Iterable[Buffer] | None
            if encoder.streams:
                pieces = encoder.stream(region, old, scratch)
            else:
                [data] = encoder.batch(region, old, scratch)
                pieces = None if data is None else [data]
            for piece in pieces or ():
                writer.append([piece])
        return writer.remove if pieces is None else writer.commit
