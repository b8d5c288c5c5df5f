"""Encoded chunks from shards: the index, and byte ranges merged into few reads."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.codecs.base import Adjacent, DecodeError
from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Encoded
from blazarr.engine.stored import StoredArray
from blazarr.errors import CorruptChunkError
from blazarr.indexing import Edges
from blazarr.storage.base import Buffer, BufferReader, Missing, Reader


def merge_ranges(
    offsets: list[int], lengths: list[int], gap: int, longest: int
) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Join byte ranges that are at most `gap` apart, and lay the joined stretches end to end.

    Returns each stretch's start, stop and position; and each range's position, or -1 where its offset is.
    """
    stretches = []
    positions = [-1] * len(offsets)
    start = stop = -gap - 1
    position = 0
    for place in sorted(range(len(offsets)), key=offsets.__getitem__):
        offset = offsets[place]
        if offset < 0:
            continue
        end = offset + lengths[place]
        if offset - stop > gap or end - start > longest:
            if start >= 0:
                stretches.append((start, stop, position))
                position += stop - start
            start, stop = offset, end
        elif end > stop:
            stop = end
        positions[place] = position + offset - start
    if start >= 0:
        stretches.append((start, stop, position))
    return stretches, positions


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
        """Read the index, unless that of this very version is remembered. Raises `Missing`."""
        sharding, verify, url = array.sharding, settings.validate_checksums, array.object_url(key)
        assert sharding is not None
        version, index = remembered_index(array, key, settings)
        if index is None or version != reader.version:
            length = sharding.index_nbytes
            data = reader.read(0, length) if sharding.index_at_start else reader.read_tail(length)
            try:
                index = sharding.decode_index(data, reader.size, verify)
            except DecodeError as cause:
                raise CorruptChunkError(f"the index of shard {url} is damaged: {cause}") from None
            if (version := reader.version) is not None:
                name = _index_name(array, settings)
                caches.indexes.put(url, name, (version, index), index.nbytes, caches.INDEX_CACHE_BYTES)
        return cls(array, url, reader, index, settings)

    def any_present(self, chunks: Sequence[Edges]) -> bool:
        return bool((self.index[self._array.slots(chunks), 0] >= 0).any())

    def ranges(self, slots: list[int]) -> tuple[list[int], list[int]]:
        """The chunks' offsets and lengths, both -1 where one is absent."""
        offsets, lengths = self.index.take(slots, axis=0).T.tolist()
        if max(lengths) > (limit := self._array.chain.limit + 1):
            lengths = [min(length, limit) for length in lengths]
        return offsets, lengths

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        offsets, lengths = self.ranges(self._array.slots(chunks))
        if isinstance(self.reader, BufferReader):
            return _cut(memoryview(self.reader.read_all()), offsets, lengths)
        if self.remote:
            return self._fetch_remote(offsets, lengths, scratch)
        found = _end_to_end(lengths, scratch)
        self.read_scattered(offsets, found)
        return found

    def read_scattered(self, offsets: list[int], outs: list[Any]) -> None:
        if min(offsets) < 0:
            offsets, outs = [at for at in offsets if at >= 0], [out for out in outs if out is not None]
        if not self.reader.read_scattered(offsets, list(outs)):
            raise self.too_short()

    def _fetch_remote(self, offsets: list[int], lengths: list[int], scratch: Scratch) -> list[Buffer | None]:
        stretches, positions = merge_ranges(
            offsets, lengths, tuning.REMOTE_GAP_BYTES, 2 * tuning.REQUEST_BYTES
        )
        if not stretches:
            return [None] * len(offsets)
        start, stop, position = stretches[-1]
        if len(stretches) == 1:
            return _cut(memoryview(self.reader.read(start, stop)), positions, lengths)
        room = scratch.take(position + stop - start)

        def read(stretch: tuple[int, int, int]) -> None:
            start, stop, position = stretch
            if self.reader.read_into(start, room[position : position + stop - start]) != stop - start:
                raise self.too_short()

        pool.run(stretches, read, self._settings.concurrency)
        return _cut(room, positions, lengths)

    def too_short(self) -> CorruptChunkError:
        return CorruptChunkError(f"shard {self.url} is shorter than its index says")

    def open(self, chunk: Edges) -> Encoded:
        offset, length = self.index[self._array.slot(chunk)].tolist()
        if offset < 0:
            raise Missing
        return Encoded(self.reader, self.remote, offset, length)


class SeveralShards(ChunkSource):
    """Local shards that each give too little for a batch. Each stays open, as one version, until `close`."""

    def __init__(self, array: StoredArray, settings: Settings) -> None:
        self._array, self._settings = array, settings
        self._readers: list[Reader] = []
        self._shards: dict[Edges, ShardChunks] = {}

    def load(self, cells: Iterable[Edges]) -> None:
        array = self._array
        for cell in cells:
            key = array.key_template % cell
            with contextlib.suppress(Missing):
                self._readers.append(array.store.open(key))
                self._shards[cell] = ShardChunks.load(array, key, self._readers[-1], self._settings)

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        lengths, wanted = [-1] * len(chunks), []
        for cell, (places, slots) in self._array.by_shard(chunks).items():
            if (shard := self._shards.get(cell)) is not None:
                offsets, its_lengths = shard.ranges(slots)
                wanted.append((shard, offsets, places))
                for place, length in zip(places, its_lengths, strict=True):
                    lengths[place] = length
        found = _end_to_end(lengths, scratch)
        outs = list(found)
        for shard, offsets, places in wanted:
            shard.read_scattered(offsets, [outs[place] for place in places])
        return found

    def open(self, chunk: Edges) -> Encoded:
        if (shard := self._shards.get(self._array.object_of(chunk))) is None:
            raise Missing
        return shard.open(chunk)

    def close(self) -> None:
        while self._readers:
            self._readers.pop().close()


def _end_to_end(lengths: list[int], scratch: Scratch) -> Adjacent:
    """Room for each chunk that is present."""
    some_absent = min(lengths) < 0
    bounds = list(itertools.accumulate([max(n, 0) for n in lengths] if some_absent else lengths, initial=0))
    room = scratch.take(bounds[-1])
    outs: Iterable[Any] = map(room.__getitem__, map(slice, bounds, bounds[1:]))
    if some_absent:
        outs = [None if length < 0 else out for out, length in zip(outs, lengths, strict=True)]
    return Adjacent(outs, room)


def _cut(data: memoryview, starts: list[int], lengths: list[int]) -> list[Buffer | None]:
    return [data[at : at + length] if at >= 0 else None for at, length in zip(starts, lengths, strict=True)]


def remembered_index(
    array: StoredArray, key: str, settings: Settings
) -> tuple[Hashable | None, NDArray[np.int64] | None]:
    """The version of a shard that was last read, and its index."""
    return caches.indexes.get(array.object_url(key), _index_name(array, settings)) or (None, None)


def _index_name(array: StoredArray, settings: Settings) -> tuple[object, ...]:
    """What, besides the shard's bytes, a decoded index depends on."""
    return array.object_shape, array.chunk_shape, settings.validate_checksums


def in_memory(reader: Reader) -> BufferReader:
    """All of an object, fetched by one request. Raises `Missing`."""
    return BufferReader(reader.read_all(), reader.version)
