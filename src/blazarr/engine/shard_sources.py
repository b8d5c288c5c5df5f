"""Encoded chunks from shards: the index, and byte ranges merged into few reads."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from blazarr.codecs.base import Adjacent, DecodeError
from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.chatter import Chatter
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

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        return self.fetch_slots(self._array.slots(chunks), scratch)

    def fetch_slots(self, slots: list[int], scratch: Scratch) -> Sequence[Buffer | None]:
        reader, limit = self.reader, self._array.chain.limit + 1
        offsets, lengths = self.index.take(slots, axis=0).T.tolist()
        if max(lengths) > limit:
            lengths = [min(length, limit) for length in lengths]
        if isinstance(reader, BufferReader):
            return _cut(memoryview(reader.read_all()), offsets, lengths)
        least, total = min(offsets), sum(lengths)
        apart = max(offsets) - least > 16 * (total + len(slots) * tuning.GAP_BYTES)
        if apart and least >= 0 and not self.remote:  # next to nothing would merge
            with Chatter(len(slots), total):
                return reader.read_each(offsets, lengths)
        gap = tuning.REMOTE_GAP_BYTES if self.remote else tuning.GAP_BYTES
        stretches, positions = merge_ranges(offsets, lengths, gap, 2 * tuning.REQUEST_BYTES)
        if not stretches:
            return [None] * len(slots)
        start, stop, position = stretches[-1]
        if self.remote and len(stretches) == 1:
            return _cut(memoryview(reader.read(start, stop)), positions, lengths)
        room = scratch.take(position + stop - start)

        def read(stretches: Iterable[tuple[int, int, int]]) -> None:
            read_into = reader.read_into
            for start, stop, position in stretches:
                if read_into(start, room[position : position + stop - start]) != stop - start:
                    raise CorruptChunkError(f"shard {self.url} is shorter than its index says")

        if self.remote:
            pool.run(zip(stretches), read, self._settings.concurrency)
        else:
            with Chatter(len(stretches), len(room)):
                read(stretches)
        found = _cut(room, positions, lengths)
        if positions == list(itertools.accumulate(lengths[:-1], initial=0)) and positions[-1] >= 0:
            return Adjacent(found, room)
        return found

    def open(self, chunk: Edges) -> Encoded:
        offset, length = self.index[self._array.slot(chunk)].tolist()
        if offset < 0:
            raise Missing
        return Encoded(self.reader, self.remote, offset, length)


class SeveralShards(ChunkSource):
    """Local shards that each give too little for a batch. One `fetch` takes all that is wanted of each."""

    opens = False

    def __init__(self, array: StoredArray, settings: Settings) -> None:
        self._array, self._settings = array, settings

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        array = self._array
        found: list[Buffer | None] = [None] * len(chunks)
        with Chatter(len(chunks), len(chunks) * array.chain.nbytes):
            for cell, (places, slots) in array.by_shard(chunks).items():
                key = array.key_template % cell
                try:
                    with array.store.open(key) as reader:
                        fetched = ShardChunks.load(array, key, reader, self._settings).fetch_slots(
                            slots, scratch
                        )
                except Missing:
                    continue
                for place, data in zip(places, fetched, strict=True):
                    found[place] = data
        return found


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
