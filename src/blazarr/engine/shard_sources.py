"""Encoded chunks from shards, as byte ranges merged into few reads."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from itertools import compress, repeat
from operator import and_, eq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import ABSENT, FEW_CHUNKS, NO_ROOM, Buffer, Packed, table_of
from blazarr.codecs.base import DecodeError, empty
from blazarr.codecs.sharding import INDEX_LIMIT
from blazarr.config import Settings
from blazarr.engine import indexes, pool, tuning
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Encoded, Fetch, Located, already
from blazarr.engine.stored import StoredArray
from blazarr.errors import CorruptChunkError
from blazarr.indexing import Edges
from blazarr.storage import descriptors
from blazarr.storage.base import BufferReader, Conflict, Missing, Reader
from blazarr.storage.chatter import Chatter

_EMPTY_INDEX = np.broadcast_to(ABSENT, (INDEX_LIMIT, 2))


class Stretch(NamedTuple):
    """Some bytes of a shard, and where they go."""

    start: int
    stop: int
    position: int


def merge_ranges(entries: NDArray[np.int64], gap: int) -> tuple[list[Stretch], NDArray[np.int64]]:
    """Join the ranges of some index entries that are at most `gap` apart, and lay the stretches end to end.

    Returns the stretches, and the entries with their positions there for offsets.
    """
    [places] = (entries[:, 0] >= 0).nonzero()
    places = places[entries[places, 0].argsort(kind="stable")]
    starts, moved = entries[places, 0], entries.copy()
    # Chunks may share bytes, so one that starts later can end sooner.
    stops = np.maximum.accumulate(starts + entries[places, 1])
    skipped = starts.copy()
    skipped[1:] -= stops[:-1]
    bounds = np.ones(len(places) + 1, bool)
    np.greater(skipped[1:], gap, out=bounds[1:-1])
    firsts, lasts = bounds[:-1], bounds[1:]
    moved[places, 0] = positions = starts - (skipped * firsts).cumsum()
    columns = starts[firsts].tolist(), stops[lasts].tolist(), positions[firsts].tolist()
    return list(map(Stretch, *columns)), moved


class ShardChunks(ChunkSource):
    """The chunks in one version of a shard. The reader stays the caller's to close."""

    def __init__(
        self, array: StoredArray, url: str, reader: Reader, index: NDArray[np.int64], settings: Settings
    ) -> None:
        self._array, self._settings = array, settings
        self.url, self.reader, self.index = url, reader, index
        self.remote = array.store.remote and not isinstance(reader, BufferReader)

    @classmethod
    def load(cls, array: StoredArray, key: str, reader: Reader, settings: Settings) -> ShardChunks:
        """Raises `Missing`."""
        url = array.object_url(key)
        return cls(array, url, reader, indexes.load(array, url, reader, settings), settings)

    def any_present(self, chunks: Sequence[Edges]) -> bool:
        return bool((self._array.grid.entries(self.index, chunks)[:, 0] >= 0).any())

    def plan(self, chunks: Sequence[Edges], runs: Sequence[slice]) -> list[Fetch]:
        array = self._array
        offsets, lengths = array.grid.entries(self.index, chunks).T.tolist()
        lengths = _within_limit(array, lengths)
        if isinstance(self.reader, BufferReader):
            found = _cut(memoryview(self.reader.read_all()), offsets, lengths)
            return [already(found[run]) for run in runs]
        if self.remote:
            return [partial(self._fetch_remote, offsets[run], lengths[run]) for run in runs]
        readers = [self.reader] * len(offsets)
        return [_plan_ranges(array, readers[run], offsets[run], lengths[run], self.too_short) for run in runs]

    def locate(self, chunks: Sequence[Edges]) -> contextlib.AbstractContextManager[Located]:
        offsets, lengths = self._array.grid.entries(self.index, chunks).T.tolist()
        return contextlib.nullcontext(Located([self.reader] * len(offsets), offsets, lengths))

    def _fetch_remote(self, offsets: list[int], lengths: list[int], scratch: Scratch) -> list[Buffer | None]:
        joined, moved = merge_ranges(table_of(offsets, lengths).T, tuning.REMOTE_GAP_BYTES)
        positions, longest = moved[:, 0].tolist(), max(2 * tuning.REQUEST_BYTES, *lengths)
        # Gaps can make a stretch too long for one request.
        stretches = [
            Stretch(at, min(at + longest, stop), position + at - start)
            for start, stop, position in joined
            for at in range(start, max(stop, start + 1), longest)
        ]
        if not stretches:
            return [None] * len(offsets)
        start, stop, position = stretches[-1]
        if len(stretches) == 1:
            return _cut(memoryview(self.reader.read(start, stop)), positions, lengths)
        room = empty(position + stop - start)  # not in `scratch`, whose user may expect the chunks in order

        def read(stretch: Stretch) -> None:
            start, stop, position = stretch
            if self.reader.read_into(start, room[position : position + stop - start]) != stop - start:
                raise self.too_short()

        pool.run(stretches, read, self._settings.concurrency)
        return _cut(room, positions, lengths)

    def too_short(self) -> CorruptChunkError:
        suspicion = self._array.store.suspicion
        return CorruptChunkError(f"shard {self.url} is shorter than its index says{suspicion}")

    def open(self, chunk: Edges) -> Encoded:
        offset, length = self.index[self._array.grid.slot(chunk)].tolist()
        if offset < 0:
            raise Missing
        return Encoded(self.reader, self.remote, offset, length)


class SeveralShards(ChunkSource):
    """Local shards that each give too little for a step. Each stays open, as one version, until `close`."""

    def __init__(self, array: StoredArray, settings: Settings) -> None:
        self._array, self._settings = array, settings
        self._readers: list[Reader] = []
        self._shards: dict[Edges, ShardChunks] = {}

    def load(self, cells: Collection[Edges]) -> None:
        """Raises `Conflict` if the shards are better read one by one."""
        array = self._array
        if descriptors.claim(len(cells)) < len(cells):
            raise Conflict(array.url)
        keys: dict[Edges, str] = {}
        with Chatter(len(cells), 0):
            for cell in cells:
                try:
                    self._readers.append(array.store.open(key := array.key_template % cell))
                    keys[cell] = key
                except Missing:
                    pass
                except OSError as error:
                    if error.errno != errno.EMFILE:
                        raise
                    raise Conflict(array.url) from None
        urls = list(map(array.object_url, keys.values()))
        try:
            found = indexes.load_many(array, urls, self._readers, self._settings)
        except (DecodeError, Missing):
            raise Conflict(array.url) from None
        for cell, url, reader, index in zip(keys, urls, self._readers, found, strict=True):
            self._shards[cell] = ShardChunks(array, url, reader, index, self._settings)

    def plan(self, chunks: Sequence[Edges], runs: Sequence[slice]) -> list[Fetch]:
        array = self._array
        readers, offsets, lengths = self._locate(chunks)
        lengths = _within_limit(array, lengths)
        too_short = partial(Conflict, array.url)  # reading the shards one by one names the short one
        return [_plan_ranges(array, readers[run], offsets[run], lengths[run], too_short) for run in runs]

    def locate(self, chunks: Sequence[Edges]) -> contextlib.AbstractContextManager[Located]:
        return contextlib.nullcontext(self._locate(chunks))

    def _locate(self, chunks: Sequence[Edges]) -> Located:
        if len(chunks) > FEW_CHUNKS * max(len(self._shards), 1):
            return self._locate_many(chunks)
        grid = self._array.grid
        slots, shards = grid.slots(chunks), list(map(self._shards.get, grid.objects_of(chunks)))
        tables = [shard.index if shard else _EMPTY_INDEX for shard in shards]
        offsets, lengths = (list(map(np.ndarray.item, tables, slots, repeat(column))) for column in (0, 1))
        return Located([shard and shard.reader for shard in shards], offsets, lengths)

    def _locate_many(self, chunks: Sequence[Edges]) -> Located:
        """A shard at a time."""
        objects, slots = self._array.grid.locate(chunks)
        readers, entries = np.empty(slots.size, object), np.full((slots.size, 2), ABSENT)
        for cell, shard in self._shards.items():
            own = np.flatnonzero(reduce(and_, map(eq, objects, cell)))
            readers[own], entries[own] = shard.reader, shard.index.take(slots.take(own), axis=0)
        offsets, lengths = entries.T.tolist()
        return Located(readers.tolist(), offsets, lengths)

    def open(self, chunk: Edges) -> Encoded:
        if (shard := self._shards.get(self._array.grid.object_of(chunk))) is None:
            raise Missing
        return shard.open(chunk)

    def close(self) -> None:
        with Chatter(len(self._readers), 0):
            while self._readers:
                self._readers.pop().close()
        descriptors.give_back()


def _within_limit(array: StoredArray, lengths: list[int]) -> list[int]:
    """One byte too many shows that a chunk is too long."""
    limit = array.chain.limit + 1
    return lengths if max(lengths) <= limit else [min(length, limit) for length in lengths]


def _plan_ranges(
    array: StoredArray,
    readers: list[Reader],
    offsets: list[int],
    lengths: list[int],
    too_short: Callable[[], Exception],
) -> Fetch:
    """Lays the chunks that are present end to end."""
    laid_out, sizes = Packed(NO_ROOM, lengths), lengths
    if ABSENT in lengths:
        present = [length != ABSENT for length in lengths]
        readers, offsets = list(compress(readers, present)), list(compress(offsets, present))
        if not (sizes := list(compress(lengths, present))):
            return already(laid_out)
    read, nbytes = array.store.plan_ranges(readers, offsets, sizes), sum(sizes)
    headroom = array.chain.headroom * len(sizes)

    def fetch(scratch: Scratch) -> Packed:
        wider = scratch.take(headroom + nbytes)
        if not read(room := wider[headroom:]):
            raise too_short()
        return Packed(room, lengths, laid_out.starts, wider)

    return fetch


def _cut(data: memoryview, starts: list[int], lengths: list[int]) -> list[Buffer | None]:
    return [data[at : at + length] if at >= 0 else None for at, length in zip(starts, lengths, strict=True)]


def in_memory(reader: Reader) -> BufferReader:
    """All of an object, fetched by one request. Raises `Missing`."""
    return BufferReader(reader.read_all(), reader.version)
