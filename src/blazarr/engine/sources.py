"""Where encoded chunks come from: objects of their own, one version of a shard, or memory."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from blazarr.buffers import ABSENT, Buffer, Packed
from blazarr.codecs.base import DecodeError, Source, Window, cut_short
from blazarr.config import Settings
from blazarr.engine import pool, tuning
from blazarr.engine.scratch import Scratch
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.base import BufferReader, Missing, Reader
from blazarr.storage.chatter import Chatter

# Compression seldom makes a chunk larger by more.
_USUAL_GROWTH_BYTES = 64


def wrong_length(found: int, expected: int) -> DecodeError:
    # Of an object that is too long, one byte too many may be all that was fetched.
    if found > expected:
        return DecodeError(f"it is longer than its {expected} bytes")
    return DecodeError(f"it is {found} bytes long, not {expected}")


class Encoded(Source):
    """One chunk's stored bytes, read on demand: all of an object (`length` None) or a range of it."""

    __slots__ = ("_length", "_offset", "_reader", "request_bytes")

    def __init__(self, reader: Reader, remote: bool, offset: int = 0, length: int | None = None) -> None:
        self._reader, self._offset, self._length = reader, offset, length
        self.request_bytes = tuning.REMOTE_SLAB_BYTES if remote else tuning.SLAB_BYTES

    @property
    def size(self) -> int:
        return self._reader.size if self._length is None else self._length

    def read(self, start: int, stop: int) -> Buffer:
        pool.check()  # a codec may take all of a long chunk in one step
        if self._length is not None:
            stop = min(stop, self._length)
        return self._reader.read(self._offset + start, self._offset + stop) if start < stop else b""

    def read_into(self, start: int, out: memoryview) -> None:
        pool.check()
        if self._reader.read_into(self._offset + start, out) != len(out):
            raise cut_short()

    def read_raw(self, start: int, out: memoryview, nbytes: int) -> None:
        """Fill `out` from an uncompressed chunk that must be `nbytes` long."""
        found = self._reader.read_into(self._offset + start, out)
        if self.size != nbytes or found != len(out):
            raise wrong_length(self.size, nbytes)

    def close(self) -> None:
        if self._length is None:
            self._reader.close()


class RawWindow(Window):
    """An uncompressed chunk, as the `Window` that codecs give onto a compressed one."""

    seekable = True

    def __init__(self, encoded: Encoded, nbytes: int) -> None:
        self._encoded, self._nbytes = encoded, nbytes

    def read_into(self, start: int, out: memoryview) -> None:
        self._encoded.read_raw(start, out, self._nbytes)

    def finish(self, whole: bool) -> None:
        pass


def open_window(array: StoredArray, encoded: Encoded, settings: Settings) -> Window:
    chain = array.chain
    if chain.raw:
        return RawWindow(encoded, chain.nbytes)
    return chain.window(encoded, settings.validate_checksums)


# Gives each chunk's bytes, or None if it is absent. Local ones lie end to end in the scratch as a rule.
Fetch: TypeAlias = Callable[[Scratch], Sequence[Buffer | None]]
# The same for any chunks, with nothing planned.
Fetcher: TypeAlias = Callable[[Sequence[Edges], Scratch], Sequence[Buffer | None]]


class Located(NamedTuple):
    """For each chunk an open object, and its offset and length there. Both are `ABSENT` if the chunk is."""

    readers: list[Any]
    offsets: list[int]
    lengths: list[int]


def already(found: Sequence[Buffer | None]) -> Fetch:
    return lambda scratch: found


class ChunkSource(ABC):
    remote = False

    @abstractmethod
    def plan(self, chunks: Sequence[Edges], runs: Sequence[slice]) -> list[Fetch]:
        """How to fetch each run of the chunks, with all worked out that can be."""

    def fetch(self, chunks: Sequence[Edges], scratch: Scratch) -> Sequence[Buffer | None]:
        return self.plan(chunks, [slice(None)])[0](scratch)

    @abstractmethod
    def open(self, chunk: Edges) -> Encoded:
        """One chunk, to read in parts and close. If it is absent, this or a read raises `Missing`."""

    def locate(self, chunks: Sequence[Edges]) -> contextlib.AbstractContextManager[Located]:
        """Only for the chunks of a store that `reads_freely`."""
        raise NotImplementedError

    def attempt(self, chunks: Sequence[Edges], usual: set[int], read: Callable[[Located], None]) -> bool:
        """Call `read` with all the chunks open, each in one version, if their lengths are all `usual`.

        False if anything is unusual, which is left to the read loop.
        """
        with contextlib.suppress(DecodeError), contextlib.ExitStack() as stack:
            try:
                located = stack.enter_context(self.locate(chunks))
            except OSError:  # there may be no more descriptors
                return False
            if usual.issuperset(located.lengths):
                read(located)
                return True
        return False


class HeldChunks(ChunkSource):
    """Chunks that are in memory. Any other is absent."""

    def __init__(self, held: Mapping[Edges, Buffer | None]) -> None:
        self._held = held

    def plan(self, chunks: Sequence[Edges], runs: Sequence[slice]) -> list[Fetch]:
        found = list(map(self._held.get, chunks))
        return [already(found[run]) for run in runs]

    def open(self, chunk: Edges) -> Encoded:
        data = self._held.get(chunk)
        if data is None:
            raise Missing
        return Encoded(BufferReader(data), False)


def fetch_objects(array: StoredArray, keys: list[str], scratch: Scratch) -> Sequence[Buffer | None]:
    """Whole chunks or shards, with None for those that are absent."""
    chain, sharding = array.whole_chain, array.sharding
    headroom = len(keys) * chain.headroom
    spare = 0 if chain.raw else _USUAL_GROWTH_BYTES
    if sharding:
        spare = spare * sharding.chunk_count + sharding.index_nbytes
    wider = scratch.take(headroom + len(keys) * (chain.nbytes + spare))
    found = array.store.get_many(keys, chain.limit, room := wider[headroom:])
    if isinstance(found, Packed) and found.whole is room:
        found.wider = wider
    return found


class LooseChunks(ChunkSource):
    """The chunks of an array without shards."""

    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self.remote = array.store.remote

    def plan(self, chunks: Sequence[Edges], runs: Sequence[slice]) -> list[Fetch]:
        keys = list(map(self._array.key_template.__mod__, chunks))
        return [partial(fetch_objects, self._array, keys[run]) for run in runs]

    def open(self, chunk: Edges) -> Encoded:
        return Encoded(self._array.store.open(self._array.key_template % chunk), self.remote)

    @contextlib.contextmanager
    def locate(self, chunks: Sequence[Edges]) -> Iterator[Located]:
        readers: list[Reader | None] = []
        open_object = self._array.store.open
        try:
            with Chatter(len(chunks), 0):
                for key in map(self._array.key_template.__mod__, chunks):
                    try:
                        readers.append(open_object(key))
                    except Missing:
                        readers.append(None)
            lengths = [reader.size if reader else ABSENT for reader in readers]
            yield Located(readers, [0 if reader else ABSENT for reader in readers], lengths)
        finally:
            with Chatter(len(readers), 0):
                for reader in filter(None, readers):
                    reader.close()


class OneChunk(ChunkSource):
    """One open version of an object that is a single chunk."""

    def __init__(self, array: StoredArray, reader: Reader) -> None:
        self._reader, self._limit = reader, array.chain.limit
        self.remote = array.store.remote

    def plan(self, chunks: Sequence[Edges], runs: Sequence[slice]) -> list[Fetch]:
        return [self._get]

    def _get(self, scratch: Scratch) -> Sequence[Buffer | None]:
        try:
            return [self._reader.read_all() if self.remote else self._reader.read(0, self._limit + 1)]
        except Missing:
            return [None]

    def open(self, chunk: Edges) -> Encoded:
        return Encoded(self._reader, self.remote, 0, self._reader.size)
