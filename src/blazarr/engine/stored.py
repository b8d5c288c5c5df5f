"""What the read and write loops know of one array: its grid, its codecs, and the names of its objects."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat

from blazarr.codecs.chain import build_chain
from blazarr.engine.blocks import Layout
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges
from blazarr.storage.path import StorePath


class StoredArray:
    """A chunk is the unit of decoding, and an object the unit of storage: a shard, or else one chunk.

    Both are named by their coordinates in a grid over the whole array.
    """

    def __init__(self, store_path: StorePath, metadata: ArrayMetadata) -> None:
        self.store = store_path.store
        self.shape = metadata.shape
        self.dtype = metadata.dtype
        self.url = str(store_path)
        self.object_shape = metadata.chunk_shape
        self.object_nbytes = math.prod(self.object_shape) * self.dtype.itemsize
        self.whole_chain = build_chain(
            metadata.codecs, self.object_shape, self.dtype, metadata.fill, self.url
        )
        self.sharding = self.whole_chain.sharding
        self.chain = self.sharding.inner if self.sharding else self.whole_chain
        self.chunk_shape: Edges = self.chain.shape
        self.layout = Layout(self.chunk_shape, self.chain.order, self.chain.stored_dtype, metadata.fill)
        # Other readers leave an absent chunk undefined where the fill value is null.
        self.keeps_empty_chunks = metadata.fill_value is None
        self._counts = tuple(o // c for o, c in zip(self.object_shape, self.chunk_shape, strict=True))
        self._prefix = f"{store_path.path}/" if store_path.path else ""
        self.metadata_key = self._prefix + ("zarr.json" if metadata.zarr_format == 3 else ".zarray")
        self.key_template = self._prefix.replace("%", "%%") + metadata.key_encoding.template(len(self.shape))

    def object_of(self, chunk: Edges) -> Edges:
        return tuple(map(operator.floordiv, chunk, self._counts))

    def last_inside(self, chunk: Edges) -> int:
        """The offset in a chunk of its last element inside the array."""
        offset = 0
        for at, edge, length, stride in zip(chunk, self.chunk_shape, self.shape, self.layout.strides):  # noqa: B905
            offset += (min(edge, length - at * edge) - 1) * stride
        return offset

    def object_url(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key[len(self._prefix) :]}"

    def slot(self, chunk: Edges) -> int:
        """A chunk's place in its shard's index."""
        slot = 0
        for index, count in zip(chunk, self._counts):  # noqa: B905
            slot = slot * count + index % count
        return slot

    def slots(self, chunks: Sequence[Edges]) -> list[int]:
        # NumPy would cost more to start than these loops, which run in C, take over a batch.
        slots: Iterable[int] = repeat(0, len(chunks))
        for within, count in zip(self._along(operator.mod, chunks), self._counts, strict=False):
            if count > 1:
                slots = map(operator.add, map(operator.mul, slots, repeat(count)), within)
        return list(slots)

    def by_shard(self, chunks: Sequence[Edges]) -> dict[Edges, tuple[list[int], list[int]]]:
        """For each shard that has some of the chunks: their places in the list, and in its index."""
        groups: dict[Edges, tuple[list[int], list[int]]] = {}
        shards = zip(*self._along(operator.floordiv, chunks), strict=True) if self._counts else chunks
        for place, (shard, slot) in enumerate(zip(shards, self.slots(chunks), strict=True)):
            if (group := groups.get(shard)) is None:
                group = groups[shard] = [], []
            group[0].append(place)
            group[1].append(slot)
        return groups

    def _along(self, operation: Callable[[int, int], int], chunks: Sequence[Edges]) -> list[Iterator[int]]:
        """For each axis, `operation` of each chunk's coordinate and the number of chunks across a shard."""
        columns = zip(*chunks, strict=True)
        return list(map(map, repeat(operation), columns, map(repeat, self._counts)))

    def describe(self, chunk: Edges) -> str:
        url = self.object_url(self.key_template % self.object_of(chunk))
        if self.sharding is None:
            return f"chunk {url}"
        return f"chunk {tuple(map(operator.mod, chunk, self._counts))} of shard {url}"

    def damaged(self, chunk: Edges, cause: object) -> CorruptChunkError:
        return CorruptChunkError(f"{self.describe(chunk)} is damaged: {cause}")

    def absent(self, chunk: Edges) -> ChunkNotFoundError:
        return ChunkNotFoundError(f"{self.describe(chunk)} is absent, and array.read_missing_chunks is off")
