"""The write loop.

An object that the write fills is replaced without being read. Any other is read, changed and replaced with
no other writer between. That includes objects at the array's edge, however much of them is written:
through another handle the array may have grown, and what looks like padding may be data.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.encode import Encoder
from blazarr.engine.objects import attempts
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard import ShardWriter, head_length
from blazarr.engine.shard_sources import ShardChunks, in_memory
from blazarr.engine.sources import HeldChunks, LooseChunks, OneChunk
from blazarr.engine.stored import StoredArray
from blazarr.errors import CorruptChunkError
from blazarr.indexing import Edges, Region
from blazarr.storage.base import Conflict, Contents, Missing, Reader, Writer


class Write:
    """One call's writing."""

    def __init__(self, array: StoredArray, settings: Settings, region: Region) -> None:
        self.array, self.settings, self.region, self.store = array, settings, region, array.store
        self.effort = tuning.Effort(array, settings, [region])
        self.encoder = Encoder(array, settings, region, self.effort)
        # Objects that are built a few at a time are sent while later ones are still being encoded.
        sent_whole = self.store.remote and array.object_nbytes <= tuning.WHOLE_SHARD_BYTES
        self._building = threading.Semaphore(self.effort.threads) if sent_whole else None

    def run(self) -> None:
        pool.run(self._tasks(), self._write, self.effort.width, abandon=True)

    def _tasks(self) -> Iterator[Region]:
        """One object each, or a batch of small local ones."""
        edges = self.array.object_shape
        if self.array.sharding or self.encoder.streams or self.store.remote:
            yield from self.region.boxes(edges, 1)
        else:
            for region in self.region.by_coverage(edges):
                yield from region.boxes(edges, self.effort.per_step)

    def _write(self, region: Region) -> None:
        array, edges = self.array, self.array.object_shape
        objects = region.cells(edges)
        keys = [array.key_template % each for each in objects]
        with caches.changing(array, keys):
            together = not (array.sharding or self.encoder.streams) and (len(keys) > 1 or region.fills(edges))
            if left := set(self._write_together(objects, keys, region) if together else keys):
                for key, piece in zip(keys, region.boxes(edges, 1), strict=True):
                    if key in left:
                        self._write_object(key, piece)

    def _write_together(self, chunks: Sequence[Edges], keys: list[str], region: Region) -> list[str]:
        """Work out a batch with no lock held, and commit each chunk if what was read of it still holds.

        Returns the keys that must be done on their own.
        """
        with Scratch() as scratch:
            if region.fills(self.array.object_shape):
                changes, seen = list(zip(keys, self.encoder.batch(region, None, scratch), strict=True)), None
            else:
                old = LooseChunks(self.array).fetch(chunks, scratch)
                try:
                    new = self.encoder.batch(region, HeldChunks(dict(zip(chunks, old, strict=True))), scratch)
                except CorruptChunkError:
                    return keys
                seen = dict(zip(keys, old, strict=True))
                pairs = zip(keys, new, strict=True)
                changes = [(key, data) for key, data in pairs if data is not None or seen[key] is not None]
            return self._store_all(changes, seen)

    def _store_all(self, changes: list[tuple[str, Buffer | None]], seen: Contents | None) -> list[str]:
        """Returns the keys that no longer held what was `seen`, and were left alone."""
        store, settings, stale = self.store, self.settings, []
        for start in range(0, len(changes), tuning.OBJECTS_AT_ONCE):
            pool.check()
            some = dict(changes[start : start + tuning.OBJECTS_AT_ONCE])
            for key in store.put_together(some, settings, seen):
                del some[key]
            for key, data in some.items():
                pool.check()
                if seen is not None:
                    if not store.swap(key, seen[key], data, settings):
                        stale.append(key)
                elif data is None:
                    store.delete(key, settings)
                else:
                    store.put(key, [data], settings)
        return stale

    def _write_object(self, key: str, region: Region) -> None:
        edges = self.array.object_shape
        for _ in attempts(self.store, key):
            with contextlib.suppress(Conflict):
                try:
                    return self._update(key, region, reads_old=not region.fills(edges))
                except CorruptChunkError:
                    # What is wholly overwritten need not be readable.
                    if not region.covers(region.cells(edges)[0], edges, self.array.shape):
                        raise
                    return self._update(key, region, reads_old=False)
        return None

    def _update(self, key: str, region: Region, *, reads_old: bool) -> None:
        with self.store.begin(key, self.settings, head_length(self.array)) as writer:
            with contextlib.ExitStack() as stack:
                old = None
                writer.expect(self.array.object_nbytes)
                if self._building and not reads_old:
                    stack.enter_context(self._building)
                if reads_old:
                    with contextlib.suppress(Missing):
                        old = stack.enter_context(writer.previous())
                # Where a delete cannot wait on a condition, it could undo another writer's update.
                may_remove = not reads_old or self.store.removes_safely
                build = self._build_shard if self.array.sharding else self._build_chunk
                publish = build(key, region, writer, self._prepare(region, old), may_remove)
            pool.check()
            publish()

    def _prepare(self, region: Region, old: Reader | None) -> Reader | None:
        """Called when no other writer can come between any more. Returns the version to build on."""
        return old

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
