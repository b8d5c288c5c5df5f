"""The Array class."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from blazarr.config import Settings
from blazarr.errors import NodeTypeValidationError
from blazarr.format import ArrayMetadata, node_from_dict
from blazarr.imports import _restore
from blazarr.indexing import select
from blazarr.locking import Lock
from blazarr.nodes import properties, resizing
from blazarr.nodes.creation import legacy_array_metadata
from blazarr.nodes.display import Report, exact_size_text, node_html, printable
from blazarr.nodes.documents import find
from blazarr.nodes.filling import BLOCK_BYTES, create_filled
from blazarr.nodes.lifecycle import Creation, Policy
from blazarr.nodes.nesting import engine_for
from blazarr.nodes.node import Node
from blazarr.nodes.opening import array_config, laid_over, not_found, parse_as
from blazarr.nodes.selections import Selections, split_fields
from blazarr.nodes.tiling import aligned_block, grid_shape
from blazarr.storage.path import StorePath
from blazarr.storage.resolve import resolve

if TYPE_CHECKING:
    from blazarr.async_array import AsyncArray
    from blazarr.nodes.streaming import ArrayWriter


class Array(Node, Selections):
    """An array in a store, indexed as a NumPy array is. Make one with `create_array` or `open_array`.

    It may be shared between threads and pickled. It holds the metadata as it was when it was opened or
    last changed through this handle.
    """

    def __init__(
        self, store_path: StorePath, metadata: ArrayMetadata, config: Any = None, _unsaved: bool = False
    ) -> None:
        super().__init__(store_path)
        self._config = array_config(config)
        if metadata.order == "F":
            self._config.overrides.setdefault("order", "F")
        self._unsaved = _unsaved
        self._adopt(metadata)

    @classmethod
    def create(
        cls,
        store: Any,
        *,
        shape: int | Sequence[int],
        dtype: Any,
        chunk_shape: int | Sequence[int],
        fill_value: Any = None,
        chunk_key_encoding: Any = ("default", "/"),
        codecs: Iterable[Any] | None = None,
        dimension_names: Iterable[str | None] | None = None,
        attributes: Mapping[str, Any] | None = None,
        config: Any = None,
        exists_ok: bool = False,
    ) -> Self:
        """Create a v3 array, uncompressed if no codecs are given. `exists_ok` replaces what is there."""
        config = array_config(config)
        metadata = legacy_array_metadata(
            shape=shape,
            dtype=dtype,
            chunks=chunk_shape,
            codecs=codecs or (),
            fill_value=fill_value,
            zarr_format=3,
            attributes=attributes,
            chunk_key_encoding=chunk_key_encoding,
            dimension_names=dimension_names,
            settings=config.resolve(),
        )
        return cls._create(resolve(store, mode="a"), metadata, config, None, "w" if exists_ok else "new")

    @classmethod
    def _create(cls, at: StorePath, metadata: ArrayMetadata, config: Any, data: Any, policy: Policy) -> Self:
        array = cls(at, metadata, config)
        create_filled(array._engine, data, array._settings(), policy)
        return array

    @classmethod
    def open(cls, store: Any, zarr_format: int | None = 3, *, config: Any = None) -> Self:
        """Open an existing array of one format, writable unless the store is read-only."""
        at, config = resolve(store, mode=None), array_config(config)
        if (stored := find(at, config.resolve(), zarr_format)) is None:
            raise not_found(at, "array", zarr_format)
        return cls(at, parse_as(stored, ArrayMetadata), config)

    @classmethod
    def open_auto(cls, store: Any, *, config: Any = None) -> Self:
        """Open an existing array: v3 if there is one, else v2."""
        return cls.open(store, None, config=config)

    @classmethod
    def from_dict(cls, store_path: Any, data: Mapping[str, Any], *, config: Any = None) -> Self:
        """An array with the given metadata. Nothing is read, nor stored until the metadata changes."""
        at = resolve(store_path, mode=None)
        metadata = node_from_dict(data, str(at))
        if not isinstance(metadata, ArrayMetadata):
            raise NodeTypeValidationError(f"the metadata given for {at} is a group's, not an array's")
        return cls(at, metadata, config, _unsaved=True)

    def __getitem__(self, key: Any) -> Any:
        if self._has_fields:
            return self._get(select, key, None)
        return self._engine.get(key, self._config.resolve())

    def __setitem__(self, key: Any, value: Any) -> None:
        self._set(select, key, None, value)

    def read(self, selection: Any = ..., out: NDArray[Any] | None = None) -> Any:
        """`self[selection]`, into `out` if that is given."""
        return self._get(select, selection, None, out)

    def read_many(self, selections: Iterable[Any], out: Any = None) -> Any:
        """Read several selections as one plan, and return a list of the results.

        `out` is a list of arrays, or one array with a leading axis over the selections; it is returned.
        """
        engine, keys = self._engine, list(selections)
        if self._has_fields and any(split_fields(key)[1] for key in keys):
            raise IndexError(
                "read_many takes no field names; take the fields from the records that it returns"
            )
        parsed = [select(key, engine.metadata.shape) for key in keys]
        return engine.read_many(parsed, self._config.resolve(), out)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self.store_path} is stored, so it cannot be viewed without a copy")
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        """Along the first axis, reading a layer of chunks at a time where that is of moderate size."""
        length, row_bytes = len(self), self.dtype.itemsize * math.prod(self.shape[1:])
        step = max(1, min(self.chunks[0], 8 * BLOCK_BYTES // max(row_bytes, 1)))
        return (row for start in range(0, length, step) for row in self[start : start + step])

    def resize(self, new_shape: int | Sequence[int]) -> Self:
        """Change the shape, and return this array. What is cut off is deleted; what is added is fill."""
        resizing.resize(self, new_shape)
        return self

    def append(self, data: Any, axis: int = 0) -> tuple[int, ...]:
        """Add data at the stored end of an axis, and return the shape just after that."""
        return resizing.append(self, data, axis)

    def writer(self) -> ArrayWriter:
        """A context manager that appends frames along the first axis, storing each shard once."""
        from blazarr.nodes.streaming import ArrayWriter

        return ArrayWriter(self)

    def with_config(self, config: Any) -> Self:
        """Another handle on the same array, with these settings laid over this one's."""
        return type(self)(self.store_path, self.metadata, laid_over(self._config, config), self._unsaved)

    @property
    def metadata(self) -> ArrayMetadata:
        """Only its `zarr_format` and `to_dict()` are public."""
        return self._engine.metadata

    @property
    def config(self) -> Settings:
        """The settings now in force for this array, each named by the last part of its key."""
        return self._settings()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.metadata.shape

    @shape.setter
    def shape(self, value: int | Sequence[int]) -> None:
        self.resize(value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.metadata.dtype

    @property
    def nbytes(self) -> int:
        """The size in memory, not counting the text of variable-length items."""
        return self.size * self.dtype.itemsize

    @property
    def fill_value(self) -> Any:
        return self.metadata.fill_value

    @property
    def order(self) -> Literal["C", "F"]:
        """The memory layout of results."""
        return self._settings().order

    @property
    def chunks(self) -> tuple[int, ...]:
        """The unit of reading: in a sharded array, the inner chunk."""
        return self._engine.chunks

    @property
    def shards(self) -> tuple[int, ...] | None:
        return self._engine.shards

    @property
    def read_chunk_sizes(self) -> tuple[tuple[int, ...], ...]:
        """For each axis, the length of each chunk, as dask writes chunks."""
        return properties.sizes_along_axes(self.shape, self.chunks)

    @property
    def write_chunk_sizes(self) -> tuple[tuple[int, ...], ...]:
        """For each axis, the length of each stored object: writers that keep to these never wait."""
        return properties.sizes_along_axes(self.shape, self.metadata.chunk_shape)

    @property
    def cdata_shape(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return grid_shape(self.shape, self.chunks)

    @property
    def nchunks(self) -> int:
        return math.prod(self.cdata_shape)

    @property
    def nchunks_initialized(self) -> int:
        """The number of stored chunks. Each stored shard counts as all the chunks it has room for."""
        per_object = math.prod(grid_shape(self.metadata.chunk_shape, self.chunks))
        return self._count_objects() * per_object

    def nbytes_stored(self) -> int:
        """The size of everything stored for this array, its metadata included."""
        return sum(size for _, size in self.store_path.store.walk(self.path))

    @property
    def filters(self) -> tuple[Any, ...]:
        return properties.codecs_of(self.metadata).filters

    @property
    def serializer(self) -> Any:
        """The codec from values to bytes; None in v2."""
        return properties.codecs_of(self.metadata).serializer

    @property
    def compressors(self) -> tuple[Any, ...]:
        return properties.codecs_of(self.metadata).compressors

    @property
    def compressor(self) -> Any:
        """The one compressor of a v2 array, or None."""
        if self.metadata.zarr_format != 2:
            raise TypeError("`compressor` is for v2 arrays: use `compressors`")
        return next(iter(self.compressors), None)

    @property
    def info(self) -> Report:
        """A summary of the metadata, to print. It reads nothing."""
        return Report(properties.summary(self))

    def info_complete(self) -> Report:
        """`info`, with the stored size. It lists the store."""
        stored = self.nbytes_stored()
        return Report(
            properties.summary(self)
            | {
                "No. bytes stored": exact_size_text(stored),
                "Storage ratio": f"{self.nbytes / max(stored, 1):.1f}",
                f"{'Shards' if self.shards else 'Chunks'} Initialized": self._count_objects(),
            }
        )

    @property
    def async_array(self) -> AsyncArray:
        """The same handle, for use with `await`."""
        from blazarr.async_array import AsyncArray

        return AsyncArray(self)

    def to_dask(self, chunks: Any = "auto") -> Any:
        """A dask array. "auto" gives blocks of whole stored objects, up to dask's `array.chunk-size`."""
        import dask
        import dask.array
        import dask.utils

        if isinstance(chunks, str) and chunks == "auto":
            items = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // max(self.dtype.itemsize, 1)
            chunks = aligned_block(self.shape, self.metadata.chunk_shape, items)
        return dask.array.from_array(self, chunks, meta=np.empty((0,) * self.ndim, self.dtype))

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        url, documents = self._identity()
        return "blazarr.Array", url, documents, sorted(self._config.overrides.items())

    def __repr__(self) -> str:
        shards = f" shards={self.shards}" if self.shards else ""
        place = printable(str(self.store_path))
        return f"<Array {place} shape={self.shape} dtype={self.dtype} chunks={self.chunks}{shards}>"

    def _repr_html_(self) -> str:
        return node_html(f"Array {self.store_path}", self.info, self.attrs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.store_path, self.metadata, self._config, self._unsaved)

    def _count_objects(self) -> int:
        return sum(1 for _ in properties.live_objects(self._engine))

    def _settings(self) -> Settings:
        return self._config.resolve()

    def _adopt(self, metadata: ArrayMetadata) -> None:
        self._engine = engine_for(self.store_path, metadata)
        self._has_fields = metadata.dtype.names is not None

    def _adopt_attributes(self, attributes: dict[str, Any]) -> None:
        self._adopt(self.metadata.with_attributes(attributes))

    def _changing_metadata(self) -> Lock:
        with (lock := super()._changing_metadata()):
            if self._unsaved:
                Creation(self.store_path, self.metadata, self._settings(), "a").commit()
                self._unsaved = False
        return lock
