"""Writes an array front to back, a layer of chunks at a time, keeping each shard open until it is full."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.effort import Effort
from blazarr.engine.encode import Encoder
from blazarr.engine.shard import ShardWriter, head_length
from blazarr.engine.shard_sources import ShardChunks
from blazarr.engine.stored import StoredArray
from blazarr.engine.write import Write
from blazarr.errors import StorageError
from blazarr.indexing import Edges, Region
from blazarr.storage.base import Conflict, Missing


def _last_index(region: Region, axis: int, ndim: int) -> int:
    return region.bounds(tuple([int(each == axis) for each in range(ndim)]))[1]


def refuse_own_stream(array: StoredArray, region: Region | None = None) -> None:
    """Raise where a resize (no region) would end this process's stream, or a write would deadlock on it."""
    stream = caches.shared(array).stream
    if stream is None or stream.feeder is None:
        return
    if region is not None:
        edge = array.object_shape[0]
        held = array.sharding and _last_index(region, 0, len(array.shape)) >= stream.published // edge * edge
        if not held or stream.feeder != threading.get_ident():
            return
    raise RuntimeError(f"{array.url} has a writer with unpublished frames here: flush() it first")


class _OpenShard:
    def __init__(self, array: StoredArray, key: str, settings: Settings, *, has_values: bool) -> None:
        self.key, self.written = key, list[Region]()
        self.old: ShardChunks | None = None
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(array.store.begin(key, settings, head_length(array)))
            self.reading = stack.enter_context(contextlib.ExitStack())
            if has_values:
                with contextlib.suppress(Missing):
                    reader = self.reading.enter_context(writer.previous())
                    self.old = ShardChunks.load(array, key, reader, settings)
            self.shard = ShardWriter(array, writer)
            self.resources = stack.pop_all()


class ShardStream:
    """Takes regions that follow each other in C order and share no chunk, except across a `commit_all`."""

    def __init__(self, array: StoredArray, settings: Settings, before_commit: Callable[[], None]) -> None:
        self.array, self._settings, self._before_commit = array, settings, before_commit
        # The length of the first axis in the stored metadata, and the thread with frames beyond it.
        self.published = array.shape[0]
        self.feeder: int | None = None
        self._open: dict[Edges, _OpenShard] = {}

    def write(self, region: Region) -> None:
        array = self.array
        if array.sharding is None:
            self._before_commit()
            return Write(array, self._settings, region).run()
        effort = Effort(array, self._settings, [region])
        encoder = Encoder(array, self._settings, region, effort)

        def write_piece(piece: Region) -> None:
            [cell] = piece.cells(array.object_shape)
            if cell not in self._open:
                has_values = cell[0] * array.object_shape[0] < self.published
                key = array.key_template % cell
                self._open[cell] = _OpenShard(array, key, self._settings, has_values=has_values)
            opened = self._open[cell]
            opened.shard.write(piece, encoder, opened.old, effort)
            if opened.old is not None:
                opened.written.append(piece)
            if self._ends_shard(piece):
                self._commit(cell)

        with self._rivals_refused():
            return pool.run(region.boxes(array.object_shape, 1), write_piece, effort.width)

    def _ends_shard(self, piece: Region) -> bool:
        edges, shape = self.array.object_shape, self.array.shape
        lasts = (_last_index(piece, axis, len(shape)) for axis in range(len(shape)))
        return all(
            (last + 1) % edges[axis] == 0 or (axis > 0 and last + 1 == shape[axis])
            for axis, last in enumerate(lasts)
        )

    def commit_all(self) -> None:
        width = tuning.requests_at_once(self.array.store, self._settings)
        with self._rivals_refused():
            pool.run(list(self._open), self._commit, width)

    def _commit(self, cell: Edges) -> None:
        opened = self._open.pop(cell)
        with opened.resources:
            if opened.old is not None:
                opened.shard.keep(opened.old, opened.written)
            opened.reading.close()  # Windows cannot replace an open file.
            self._before_commit()
            with caches.changing(self.array, [opened.key]):
                if opened.shard.is_empty and self.array.store.removes_safely:
                    opened.shard.writer.remove()
                else:
                    opened.shard.commit()

    @contextlib.contextmanager
    def _rivals_refused(self) -> Iterator[None]:
        try:
            yield
        except (Conflict, Missing) as rival:
            # The frames have left memory, so the update cannot be made again.
            raise StorageError(
                f"{self.array.url}: another writer replaced {rival} during streaming"
            ) from None

    def abort(self) -> None:
        """Drop the unfinished shards: all of them, whichever fail."""
        with contextlib.ExitStack() as stack:
            while self._open:
                stack.push(self._open.popitem()[1].resources)
