"""The write loop.

An object that the write fills is replaced without being read. Any other is read, changed and replaced with
no other writer between. At the array's edge, what looks like padding may be data that another handle has
appended. So an object there goes unread only if `Padding` rules that out.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial

from blazarr.buffers import Pieces
from blazarr.codecs.base import DecodeError
from blazarr.config import Settings
from blazarr.engine import caches, object_steps, pool, tuning
from blazarr.engine.effort import Effort
from blazarr.engine.encode import Encoder
from blazarr.engine.object_steps import ObjectStep
from blazarr.engine.objects import attempts
from blazarr.engine.padding import Padding
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard import ShardWriter, head_length
from blazarr.engine.shard_sources import ShardChunks, in_memory
from blazarr.engine.sources import OneChunk, fetch_objects
from blazarr.engine.stored import StoredArray
from blazarr.engine.turns import Seats
from blazarr.errors import CorruptChunkError
from blazarr.indexing import Region, Span
from blazarr.storage.base import Conflict, Contents, Missing, Reader, Writer


class Write:
    """One call's writing."""

    def __init__(self, array: StoredArray, settings: Settings, region: Region) -> None:
        self.array, self.settings, self.region, self.store = array, settings, region, array.store
        self.effort = Effort(array, settings, [region])
        self.encoder = Encoder(array, settings, region, self.effort)
        self._padding = Padding(array)
        self._held_whole = self.store.remote and array.object_nbytes <= tuning.WHOLE_SHARD_BYTES
        # Objects that are built a few at a time are sent while later ones are still being encoded.
        self._building = Seats(self.effort.threads) if self._held_whole else None

    def run(self) -> None:
        pool.run(self._tasks(), operator.call, self.effort.width, abandon=True)

    def _tasks(self) -> Iterator[Callable[[], None]]:
        """One object each, or a step of small local ones."""
        array, effort, region = self.array, self.effort, self.region
        edges, most = array.object_shape, effort.objects_in_step(array, region)
        if not most or self.encoder.streams:
            yield from self._single_objects()
            return
        for batch in self.encoder.batches(region, edges, effort.per_batch):
            keys = list(map(array.key_template.__mod__, batch.cells(edges)))
            unread = self._at_edge(batch, keys)
            for step in object_steps.plan(self.encoder, batch, most):
                yield partial(self._write_step, batch, step, keys[step.run], unread)

    def _at_edge(self, batch: Region, keys: list[str]) -> set[str]:
        """The objects of which only padding is left unwritten, if it seems that they need not be read."""
        lacking = batch.lacking_only_padding(self.array.object_shape, self.array.shape)
        found = set(itertools.compress(keys, lacking))
        return found if found and self._padding.is_spare() else set()

    def _single_objects(self) -> Iterator[Callable[[], None]]:
        return (partial(self._write_announced, one) for one in self.region.boxes(self.array.object_shape, 1))

    def _write_announced(self, piece: Region) -> None:
        key = self.array.key_template % piece.cells(self.array.object_shape)[0]
        with caches.changing(self.array, [key]):
            self._write_object(key, piece)

    def _write_step(self, batch: Region, step: ObjectStep, keys: list[str], unread: set[str]) -> None:
        with caches.changing(self.array, keys):
            if left := set(self._write_together(step, keys, unread)):
                boxes = itertools.islice(batch.boxes(self.array.object_shape, 1), step.run.start, None)
                for key, box in zip(keys, boxes, strict=False):
                    if key in left:
                        self._write_object(key, box)

    def _write_together(self, step: ObjectStep, keys: list[str], unread: set[str]) -> list[str]:
        """Work out a step with no lock held, and commit each object if what was assumed of it still holds.

        Returns the keys that must be done on their own.
        """
        with Scratch() as scratch:
            unfilled = list(map(keys.__getitem__, step.unfilled))
            needed = list(itertools.filterfalse(unread.__contains__, unfilled))
            old = fetch_objects(self.array, needed, scratch) if needed else []
            seen = dict(zip(needed, old, strict=True))
            if len(needed) < len(unfilled):
                old = list(map(seen.get, unfilled))
            try:
                new = step.encode(old, scratch)
            except (CorruptChunkError, DecodeError):
                return keys
            emptied = [key for key, data in zip(keys, new, strict=True) if data is None and key not in seen]
            seen.update(dict.fromkeys(self.store.known_absent(emptied)))
            changes = [
                (key, pieces)
                for key, pieces in zip(keys, new, strict=True)
                if pieces is not None or key not in seen or seen[key] is not None
            ]
            return self._store_all(changes, seen, unread)

    def _store_all(
        self, changes: list[tuple[str, Pieces | None]], seen: Contents, unread: set[str]
    ) -> list[str]:
        """Returns the keys that no longer held what was `seen`, or had to be read after all."""
        stale = []
        if self._takes_most_of_each_row():
            fresh = {key: new for key, new in changes if new is not None and seen.get(key) is None}
            done = set(self.store.put_first(fresh, self.settings))
            changes = [change for change in changes if change[0] not in done]
        for start in range(0, len(changes), tuning.OBJECTS_AT_ONCE):
            pool.check()
            some = dict(changes[start : start + tuning.OBJECTS_AT_ONCE])
            may_replace = None if unread.isdisjoint(some) else self._padding.is_spare
            for key in self.store.put_together(some, self.settings, seen, may_replace):
                del some[key]
            stale += [key for key, new in some.items() if not self._store_one(key, new, seen, unread)]
        return stale

    def _takes_most_of_each_row(self) -> bool:
        """A row of objects shares a folder. Writers side by side would spoil each other's start on it."""
        edges, last = self.array.object_shape, self.region.parts[-1] if self.region.parts else None
        if not isinstance(last, Span) or last.axis != len(edges) - 1:
            return False
        return 2 * last.cell_count(edges) * edges[-1] > self.array.shape[-1]

    def _store_one(self, key: str, new: Pieces | None, seen: Contents, unread: set[str]) -> bool:
        pool.check()
        if key in seen:
            return self.store.swap(key, seen[key], new, self.settings)
        with self.store.begin(key, self.settings) as writer:
            if key in unread:
                with contextlib.suppress(Missing), writer.previous():
                    if not self._padding.is_spare():
                        return False
            writer.conclude(new)
        return True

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
        covers = old is not None and any(
            region.lacking_only_padding(self.array.object_shape, self.array.shape)
        )
        return None if covers and self._padding.is_spare() else old

    def _build_shard(
        self, key: str, region: Region, writer: Writer, reader: Reader | None, may_remove: bool
    ) -> Callable[[], None]:
        array, shard, old = self.array, ShardWriter(self.array, writer), None
        if reader is not None:
            with contextlib.suppress(Missing):
                if self._held_whole:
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
        with encoder.stream(region, old) if encoder.streams else encoder.whole(region, old) as pieces:
            for piece in pieces or ():
                writer.append([piece])
        return writer.remove if pieces is None else writer.commit
