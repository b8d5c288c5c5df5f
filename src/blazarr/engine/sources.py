"""Where encoded chunks come from: objects of their own, one version of a shard, or memory."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blazarr.codecs.base import DecodeError
from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.blocks import Scratch
from blazarr.engine.stored import StoredArray
from blazarr.errors import CorruptChunkError
from blazarr.indexing import Edges
from blazarr.storage.base import Buffer, BufferReader, Missing, Reader

if TYPE_CHECKING:
    from blazarr.codecs.base import Window


class Encoded:
    """One chunk's stored bytes, read on demand: all of an object (`length` None) or a range of it."""

    __slots__ = ("_length", "_offset", "_reader", "request_bytes")

    def __init__(self, reader: Reader, remote: bool, offset: int = 0, length: int | None = None) -> None:
        self._reader, self._offset, self._length = reader, offset, length
        self.request_bytes = tuning.REMOTE_SLAB_BYTES if remote else tuning.SLAB_BYTES

    @property
    def size(self) -> int:
        return self._reader.size if self._length is None else self._length

    def read(self, start: int, stop: int) -> Buffer:
        if self._length is not None:
            stop = min(stop, self._length)
        return self._reader.read(self._offset + start, self._offset + stop) if start < stop else b""

    def read_raw(self, start: int, out: memoryview, nbytes: int) -> None:
        """Fill `out` from an uncompressed chunk that must be `nbytes` long."""
        found = self._reader.read_into(self._offset + start, out)
        if self.size != nbytes or found != len(out):
            raise DecodeError(f"it is {self.size} bytes long, not {nbytes}")

    def close(self) -> None:
        if self._length is None:
            self._reader.close()


class RawWindow:
    """An uncompressed chunk, as the `Window` that codecs give onto a compressed one."""

    seekable = True
    granule = 1

    def __init__(self, encoded: Encoded, nbytes: int) -> None:
        self._encoded, self._nbytes = encoded, nbytes

    def read_into(self, start: int, out: memoryview) -> None:
        self._encoded.read_raw(start, out, self._nbytes)

    def finish(self, whole: bool) -> None:
        pass


def open_window(array: StoredArray, encoded: Encoded, settings: Settings) -> Window:
    chain = array.chain
    return (
        RawWindow(encoded, chain.nbytes) if chain.raw else chain.window(encoded, settings.validate_checksums)
    )


class ChunkSource(ABC):
    remote = False

    @abstractmethod
    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        """Each chunk's bytes, or None if it is absent."""

    @abstractmethod
    def open(self, chunk: Edges) -> Encoded:
        """One chunk, to read in parts and close. This, or the first read, raises `Missing` if it is absent."""


class HeldChunks(ChunkSource):
    """Chunks that are in memory. Any other is absent."""

    def __init__(self, held: Mapping[Edges, Buffer | None]) -> None:
        self._held = held

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        return [self._held.get(chunk) for chunk in chunks]

    def open(self, chunk: Edges) -> Encoded:
        data = self._held.get(chunk)
        if data is None:
            raise Missing
        return Encoded(BufferReader(data), False)


class LooseChunks(ChunkSource):
    """The chunks of an array without shards."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self.remote = array.store.remote
        self._fetching = threading.Lock()

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        array = self._array
        keys = [array.key_template % chunk for chunk in chunks]
        # Threads that make tiny system calls at once spend their time handing the GIL over. So one
        # fetches while the others decode, unless it is so slow that it must be waiting for the disk.
        alone = len(keys) > tuning.FEW_REQUESTS and self._fetching.acquire(timeout=len(keys) * 50e-6)
        try:
            return array.store.get_many(keys, array.chain.limit)
        finally:
            if alone:
                self._fetching.release()

    def open(self, chunk: Edges) -> Encoded:
        return Encoded(self._array.store.open(self._array.key_template % chunk), self.remote)


class OneChunk(ChunkSource):
    """One open version of an object that is a single chunk."""

    def __init__(self, array: StoredArray, reader: Reader) -> None:
        self._reader, self._limit = reader, array.chain.limit
        self.remote = array.store.remote

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        try:
            return [self._reader.read_all() if self.remote else self._reader.read(0, self._limit + 1)]
        except Missing:
            return [None]

    def open(self, chunk: Edges) -> Encoded:
        return Encoded(self._reader, self.remote, 0, self._reader.size)


class Stretch(NamedTuple):
    """A byte range of a shard, and the (offset, length, label) of each chunk in it."""

    start: int
    stop: int
    chunks: list[tuple[int, int, int]]


def merge_ranges(ranges: Iterator[tuple[int, int, int]], gap: int, longest: int) -> list[Stretch]:
    """Join (offset, length, label) ranges that are at most `gap` apart. A negative offset means absent."""
    stretches = []
    start = stop = 0
    members: list[tuple[int, int, int]] = []
    for member in sorted(ranges):
        offset, end = member[0], member[0] + member[1]
        if offset < 0:
            continue
        if not members or offset - stop > gap or end - start > longest:
            if members:
                stretches.append(Stretch(start, stop, members))
            start, stop, members = offset, end, []
        members.append(member)
        if end > stop:
            stop = end
    if members:
        stretches.append(Stretch(start, stop, members))
    return stretches


class ShardChunks(ChunkSource):
    """The chunks in one version of a shard. The reader stays the caller's to close."""

    def __init__(self, array: StoredArray, reader: Reader, index: NDArray[np.int64], settings: Settings):
        self._array, self._settings = array, settings
        self.reader, self.index = reader, index
        self.remote = array.store.remote and not isinstance(reader, BufferReader)

    @classmethod
    def load(cls, array: StoredArray, key: str, reader: Reader, settings: Settings) -> ShardChunks:
        """Read the index, unless that of this very version is remembered. Raises `Missing`."""
        sharding, verify, url = array.sharding, settings.validate_checksums, array.object_url(key)
        assert sharding is not None
        name = index_name(array, settings)
        version, index = caches.indexes.get(url, name) or (None, None)
        if version is None or version != reader.version:
            length = sharding.index_nbytes
            data = reader.read(0, length) if sharding.index_at_start else reader.read_tail(length)
            try:
                index = sharding.decode_index(data, reader.size, verify)
            except DecodeError as cause:
                raise CorruptChunkError(f"the index of shard {url} is damaged: {cause}") from None
            if (version := reader.version) is not None:
                caches.indexes.put(url, name, (version, index), index.nbytes, caches.INDEX_CACHE_BYTES)
        return cls(array, reader, index, settings)

    def ranges(self, chunks: Sequence[Edges]) -> list[list[int]]:
        """The offset and length of each chunk; -1 if it is absent."""
        ranges: list[list[int]] = self.index.take(self._array.slots(chunks), axis=0).tolist()
        return ranges

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        limit, reader = self._array.chain.limit + 1, self.reader
        ranges = ((o, n if n < limit else limit, place) for place, (o, n) in enumerate(self.ranges(chunks)))
        gap = tuning.REMOTE_GAP_BYTES if self.remote else tuning.GAP_BYTES
        stretches = merge_ranges(ranges, gap, 2 * tuning.REQUEST_BYTES)
        found: list[Buffer | None] = [None] * len(chunks)

        def distribute(stretch: Stretch, data: memoryview) -> None:
            start = stretch.start
            for offset, length, place in stretch.chunks:
                found[place] = data[offset - start : offset - start + length]

        if self._array.store.remote or isinstance(reader, BufferReader):
            width = self._settings.concurrency if self.remote else 1
            pool.run(stretches, lambda s: distribute(s, memoryview(reader.read(s.start, s.stop))), width)
        elif stretches:
            room = scratch.take(sum(stop - start for start, stop, _ in stretches)).data
            for stretch in stretches:
                data, room = room[: stretch.stop - stretch.start], room[stretch.stop - stretch.start :]
                distribute(stretch, data[: reader.read_into(stretch.start, data)])
        return found

    def open(self, chunk: Edges) -> Encoded:
        offset, length = self.index[self._array.slots([chunk])[0]].tolist()
        if offset < 0:
            raise Missing
        return Encoded(self.reader, self.remote, offset, length)


def index_name(array: StoredArray, settings: Settings) -> tuple[object, ...]:
    """What, besides the shard's bytes, a decoded index depends on."""
    return array.object_shape, array.chunk_shape, settings.validate_checksums


def in_memory(reader: Reader) -> BufferReader:
    """All of an object, fetched by one request. Raises `Missing`."""
    return BufferReader(reader.read_all(), reader.version)
