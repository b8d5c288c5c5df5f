"""Writes an array front to back, a layer of chunks at a time, keeping each shard open until it is full."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.encode import Encoder
from blazarr.engine.shard import ShardWriter, head_length
from blazarr.engine.sources import ShardChunks
from blazarr.engine.stored import StoredArray
from blazarr.engine.write import Write
from blazarr.errors import StorageError
from blazarr.indexing import Edges, Region, Span
from blazarr.storage.base import Conflict, Missing

_streams: weakref.WeakSet[ShardStream] = weakref.WeakSet()


def refuse_own_stream(array: StoredArray, region: Region | None = None) -> None:
    """Raise where a write would wait for ever on shards that its own thread's stream holds."""
    for stream in list(_streams) if _streams else ():
        if stream.feeder == threading.get_ident() and stream.array.url == array.url:
            first_axis = (1,) + (0,) * (len(array.shape) - 1)
            edge = array.object_shape[0]
            if region is None or region.bounds(first_axis)[1] >= stream.published // edge * edge:
                raise RuntimeError(f"{array.url} has a writer with unpublished frames here: flush() it first")


class _OpenShard:
    def __init__(self, array: StoredArray, key: str, settings: Settings, *, has_values: bool) -> None:
        self.key, self.written = key, list[Region]()
        self.old: ShardChunks | None = None
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(array.store.begin(key, settings, head_length(array)))
            if has_values:
                with contextlib.suppress(Missing):
                    self.old = ShardChunks.load(array, key, stack.enter_context(writer.previous()), settings)
            self.shard = ShardWriter(array, writer)
            self.resources = stack.pop_all()


class ShardStream:
    """Takes boxes that follow each other in C order and share no chunk, except across a `commit_all`."""

    def __init__(self, array: StoredArray, settings: Settings, before_commit: Callable[[], None]) -> None:
        self.array, self._settings, self._before_commit = array, settings, before_commit
        # The length of the first axis in the stored metadata, and the thread with frames beyond it.
        self.published = array.shape[0]
        self.feeder: int | None = None
        self._open: dict[Edges, _OpenShard] = {}
        _streams.add(self)

    def write(self, region: Region) -> None:
        array = self.array
        if array.sharding is None:
            self._before_commit()
            return Write(array, self._settings, region).run()
        effort = tuning.Effort(array, self._settings, region.cell_count(array.chunk_shape))
        encoder = Encoder(array, self._settings, region, effort)
        full = []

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
                full.append(cell)

        with self._rivals_refused():
            pool.run(region.boxes(array.object_shape, 1), write_piece, effort.width)
        return self._commit(full)

    def _ends_shard(self, piece: Region) -> bool:
        edges, shape = self.array.object_shape, self.array.shape
        return all(
            (part.last + 1) % edges[part.axis] == 0 or (part.axis > 0 and part.last + 1 == shape[part.axis])
            for part in piece.parts
            if isinstance(part, Span)
        )

    def commit_all(self) -> None:
        self._commit(list(self._open))

    def _commit(self, cells: list[Edges]) -> None:
        def commit(cell: Edges) -> None:
            opened = self._open.pop(cell)
            with opened.resources:
                if opened.old is not None:
                    opened.shard.keep(opened.old, opened.written)
                if opened.shard.is_empty and self.array.store.removes_safely:
                    opened.shard.writer.remove()
                else:
                    opened.shard.commit()
            caches.forget_cached(self.array.object_url(opened.key))

        if cells:
            self._before_commit()
            with self._rivals_refused():
                pool.run(cells, commit, self._settings.concurrency if self.array.store.remote else 1)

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
        while self._open:
            self._open.popitem()[1].resources.close()
