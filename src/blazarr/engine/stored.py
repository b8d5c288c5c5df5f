"""What the read and write loops know of one array: its grid, its codecs, and the names of its objects."""

from __future__ import annotations

import math
import operator

from blazarr.codecs.chain import build_chain
from blazarr.config import Settings
from blazarr.engine.blocks import Layout
from blazarr.engine.grid import Grid
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges
from blazarr.storage.path import StorePath


class StoredArray:
    """A chunk is the unit of decoding, and an object the unit of storage: a shard, or else one chunk.

    Both are named by their coordinates in a grid over the whole array.
    """

    def __init__(self, store_path: StorePath, metadata: ArrayMetadata) -> None:
        self.store, self.path = store_path.store, store_path.path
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
        self.grid = Grid(tuple(map(operator.floordiv, self.object_shape, self.chunk_shape)))
        self._prefix = f"{store_path.path}/" if store_path.path else ""
        self.metadata_key = self._prefix + metadata.marker
        # No object has this key; its lock is held while a stream is open.
        self.stream_key = self._prefix + "writer"
        self.key_encoding = metadata.key_encoding
        self.key_template = self._prefix.replace("%", "%%") + self.key_encoding.template(len(self.shape))
        # See `effort.note_fetched`. It is only a guess, so threads may race on it.
        self.density = 1.0

    def keeps_empty_chunks(self, settings: Settings) -> bool:
        # Other readers leave an absent chunk undefined where the fill value is null.
        return settings.write_empty_chunks or self._fill_is_null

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

    def describe(self, chunk: Edges) -> str:
        url = self.object_url(self.key_template % self.grid.object_of(chunk))
        if self.sharding is None:
            return f"chunk {url}"
        return f"chunk {tuple(map(operator.mod, chunk, self.grid.counts))} of shard {url}"

    def damaged(self, chunk: Edges, cause: object) -> CorruptChunkError:
        return CorruptChunkError(f"{self.describe(chunk)} is damaged: {cause}{self.store.suspicion}")

    def absent(self, chunk: Edges) -> ChunkNotFoundError:
        return ChunkNotFoundError(f"{self.describe(chunk)} is absent, and array.read_missing_chunks is off")
