"""What the read and write loops know of one array: its grid, its codecs, and the names of its objects."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import FEW_CHUNKS, table_of
from blazarr.codecs.chain import build_chain
from blazarr.config import Settings
from blazarr.engine.blocks import Layout
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Cells, Edges
from blazarr.storage.path import StorePath


def _along(chunks: Sequence[Edges]) -> Iterable[Sequence[int]]:
    return chunks.along if isinstance(chunks, Cells) else zip(*chunks, strict=True)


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
        self._fill_is_null = metadata.fill_value is None
        self._counts = tuple(o // c for o, c in zip(self.object_shape, self.chunk_shape, strict=True))
        self._prefix = f"{store_path.path}/" if store_path.path else ""
        self.metadata_key = self._prefix + metadata.marker
        # No object has this key; its lock is held while a stream is open.
        self.stream_key = self._prefix + "writer"
        self.key_template = self._prefix.replace("%", "%%") + metadata.key_encoding.template(len(self.shape))
        # See `effort.note_fetched`. It is only a guess, so threads may race on it.
        self.density = 1.0

    def keeps_empty_chunks(self, settings: Settings) -> bool:
        # Other readers leave an absent chunk undefined where the fill value is null.
        return settings.write_empty_chunks or self._fill_is_null

    def object_of(self, chunk: Edges) -> Edges:
        return tuple(map(operator.floordiv, chunk, self._counts))

    def stretch(self, chunk: Edges, first: int, last: int) -> tuple[int, int]:
        """The bytes to decode for the elements from one offset in a chunk to another.

        A read of all that is inside the array decodes the padding too, and so finds any damage.
        """
        if not (first or self.chain.raw):
            last_inside = 0
            for at, edge, length, stride in zip(chunk, self.chunk_shape, self.shape, self.layout.strides):  # noqa: B905
                last_inside += (min(edge, length - at * edge) - 1) * stride
            if last == last_inside:
                return 0, self.layout.nbytes
        return first, last + self.layout.dtype.itemsize

    def object_url(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key[len(self._prefix) :]}"

    def slot(self, chunk: Edges) -> int:
        """A chunk's place in its shard's index."""
        slot = 0
        for index, count in zip(chunk, self._counts):  # noqa: B905
            slot = slot * count + index % count
        return slot

    def slots(self, chunks: Sequence[Edges]) -> list[int]:
        """`slot` of each, worked out axis by axis."""
        if len(chunks) == 1:
            return [self.slot(chunks[0])]
        combined = isinstance(chunks, Cells)
        slots = [0] if combined else [0] * len(chunks)
        for along, count in zip(_along(chunks), self._counts, strict=False):
            if count == 1 and (len(along) == 1 or not combined):
                continue
            within = [index % count for index in along]
            pairs = itertools.product(slots, within) if combined else zip(slots, within, strict=True)
            slots = within if slots == [0] else [slot * count + index for slot, index in pairs]
        return slots

    def entries(self, index: NDArray[np.int64], chunks: Sequence[Edges]) -> NDArray[np.int64]:
        """The rows of a shard's index for some of its chunks."""
        if isinstance(chunks, Cells) and all(type(along) is range for along in chunks.along):
            axes = zip(chunks.along, self._counts, strict=True)
            box = tuple([slice(along[0] % count, along[-1] % count + 1) for along, count in axes])
            return index.reshape(*self._counts, 2)[box].reshape(-1, 2)
        slots = self.slots(chunks) if len(chunks) <= FEW_CHUNKS else self.locate(chunks)[1].ravel()
        return index.take(slots, axis=0)

    def locate(self, chunks: Sequence[Edges]) -> tuple[tuple[NDArray[Any], ...], NDArray[Any]]:
        """`object_of` many chunks, as an array for each axis, and their slots, to which those broadcast."""
        along = [table_of(indices)[0] for indices in _along(chunks)]
        pairs = map(np.divmod, np.ix_(*along) if isinstance(chunks, Cells) else along, self._counts)
        objects, within = zip(*pairs, strict=True)
        return objects, np.ravel_multi_index(within, self._counts)

    def objects_of(self, chunks: Sequence[Edges]) -> Iterable[Edges]:
        axes = zip(_along(chunks), self._counts, strict=True)
        along = [[index // count for index in indices] for indices, count in axes]
        return (
            itertools.product(*along) if isinstance(chunks, Cells) or not along else zip(*along, strict=True)
        )

    def describe(self, chunk: Edges) -> str:
        url = self.object_url(self.key_template % self.object_of(chunk))
        if self.sharding is None:
            return f"chunk {url}"
        return f"chunk {tuple(map(operator.mod, chunk, self._counts))} of shard {url}"

    def damaged(self, chunk: Edges, cause: object) -> CorruptChunkError:
        return CorruptChunkError(f"{self.describe(chunk)} is damaged: {cause}{self.store.suspicion}")

    def absent(self, chunk: Edges) -> ChunkNotFoundError:
        return ChunkNotFoundError(f"{self.describe(chunk)} is absent, and array.read_missing_chunks is off")
