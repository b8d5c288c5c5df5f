"""What the read and write loops know of one array: its grid, its codecs, and the names of its objects."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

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
        self._slot_strides = [math.prod(self._counts[axis + 1 :]) for axis in range(len(self.shape))]
        self._prefix = f"{store_path.path}/" if store_path.path else ""
        self.metadata_key = self._prefix + ("zarr.json" if metadata.zarr_format == 3 else ".zarray")
        self.key_template = self._prefix.replace("%", "%%") + metadata.key_encoding.template(len(self.shape))

    def object_of(self, chunk: Edges) -> Edges:
        return tuple(map(operator.floordiv, chunk, self._counts))

    def inside(self, chunk: Edges) -> int:
        """How many of a chunk's elements lie inside the array."""
        sizes = zip(chunk, self.chunk_shape, self.shape, strict=True)
        return math.prod([min(edge, length - at * edge) for at, edge, length in sizes])

    def object_url(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key[len(self._prefix) :]}"

    def slot(self, chunk: Edges) -> int:
        """A chunk's place in its shard's index."""
        slot = 0
        for index, count in zip(chunk, self._counts):  # noqa: B905
            slot = slot * count + index % count
        return slot

    def slots(self, chunks: Sequence[Edges]) -> list[int]:
        if len(chunks) < 24:
            return list(map(self.slot, chunks))
        slots: list[int] = (_as_rows(chunks) % self._counts @ self._slot_strides).tolist()
        return slots

    def by_shard(self, chunks: Sequence[Edges]) -> dict[Edges, tuple[list[int], list[int]]]:
        """For each shard that has some of the chunks: their places in the list, and in its index."""
        shards, within = np.divmod(_as_rows(chunks), self._counts)
        slots = (within @ self._slot_strides).tolist()
        cuts = (np.flatnonzero((shards[1:] != shards[:-1]).any(axis=1)) + 1).tolist()
        groups: dict[Edges, tuple[list[int], list[int]]] = {}
        for begin, end, shard in zip(
            [0, *cuts], [*cuts, len(chunks)], shards[[0, *cuts]].tolist(), strict=True
        ):
            places, its_slots = groups.setdefault(tuple(shard), ([], []))
            places += range(begin, end)
            its_slots += slots[begin:end]
        return groups

    def describe(self, chunk: Edges) -> str:
        url = self.object_url(self.key_template % self.object_of(chunk))
        if self.sharding is None:
            return f"chunk {url}"
        return f"chunk {tuple(map(operator.mod, chunk, self._counts))} of shard {url}"

    def damaged(self, chunk: Edges, cause: object) -> CorruptChunkError:
        return CorruptChunkError(f"{self.describe(chunk)} is damaged: {cause}")

    def absent(self, chunk: Edges) -> ChunkNotFoundError:
        return ChunkNotFoundError(f"{self.describe(chunk)} is absent, and array.read_missing_chunks is off")


def _as_rows(chunks: Sequence[Edges]) -> NDArray[np.int64]:
    flat = np.fromiter(itertools.chain.from_iterable(chunks), np.int64, len(chunks) * len(chunks[0]))
    return flat.reshape(len(chunks), -1)
