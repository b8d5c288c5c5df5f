"""Storing a new array with its first data, which may be larger than memory or read from what it replaces."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.config import Settings
from blazarr.engine import Engine, map_requests, tuning
from blazarr.engine.values import refuse_group
from blazarr.indexing import select_basic
from blazarr.nodes.lifecycle import Creation, Policy
from blazarr.nodes.tiling import aligned_block, regions
from blazarr.storage.path import StorePath
from blazarr.storage.resolve import resolve

# A lazy source is copied in blocks of about this size, or one stored object if that is larger.
BLOCK_BYTES = 32 << 20
_MIXED_OBJECTS = "data of dtype object must hold only strings, or only bytes"


def is_lazy(data: Any) -> bool:
    """Whether `data` is an array that is read by slicing, such as Zarr's, dask's or h5py's."""
    return (
        not isinstance(data, np.ndarray | np.generic)
        and isinstance(getattr(data, "dtype", None), np.dtype)
        and isinstance(getattr(data, "shape", None), tuple)
        and hasattr(data, "__getitem__")
    )


def as_source(data: Any) -> Any:
    refuse_group(data)
    if hasattr(type(data), "getitem"):  # an `AsyncArray`
        of_zarr = type(data).__module__.startswith("zarr.")
        data = sys.modules["zarr"].Array(data) if of_zarr else getattr(data, "_array", data)
    return data if is_lazy(data) else np.asarray(data)


def dtype_of(data: Any) -> Any:
    """The type to store a source as. Python objects must be strings or bytes; a lazy source is sampled."""
    if data.dtype.kind != "O":
        return data.dtype
    items = np.asarray(_first_of(data) if is_lazy(data) else data)
    # With no items to go by, a lazy source is likely Zarr's, whose objects are bytes.
    for kind in (bytes, str) if is_lazy(data) else (str, bytes):
        if all(isinstance(item, kind) for item in items.flat):
            return kind
    raise ValueError(_MIXED_OBJECTS)


def dtype_of_values(data: Any) -> Any:
    """For a source that is copied: netCDF4 and nibabel state the file's type, but give scaled values."""
    is_trusted = hasattr(data, "nchunks") or hasattr(type(data), "__dask_graph__")  # and costly to sample
    if is_lazy(data) and data.dtype.kind in "iuf" and 0 not in data.shape and not is_trusted:
        sample = _first_of(data)
        given = np.asarray(sample).dtype
        # NumPy's masked constant is a float, whatever it stands for.
        if given.kind in "iufc" and not np.can_cast(given, data.dtype) and sample is not np.ma.masked:
            return given
    return dtype_of(data)


def _by_position(source: Any) -> Any:
    """pandas may take a slice for labels."""
    return source.iloc if hasattr(type(source), "iloc") else source


def _part_of(source: Any, region: tuple[slice, ...]) -> Any:
    return _by_position(source)[region[0] if len(region) == 1 else region or ...]


def _first_of(source: Any) -> Any:
    return _part_of(source, (slice(1),) * len(source.shape))


class _OnlyStrings:
    """A lazy source whose type came from a sample. NumPy would turn a later None into "None"."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.shape, self.dtype, self.chunks = source.shape, source.dtype, regular_chunks(source)

    def __getitem__(self, key: Any) -> NDArray[Any]:
        values = np.asarray(_by_position(self._source)[key])
        if not all(isinstance(item, str) for item in values.flat):
            raise ValueError(_MIXED_OBJECTS)
        return values


def held_to(dtype: Any, data: Any) -> Any:
    """The source, refusing any value that is not of its `dtype_of`."""
    return _OnlyStrings(data) if dtype is str and is_lazy(data) else data


def regular_chunks(data: Any) -> tuple[int, ...] | None:
    """The chunk shape of an array of any library, if it has just one."""
    chunks = getattr(data, "chunks", None)
    is_regular = isinstance(chunks, tuple) and all(isinstance(length, int) for length in chunks)
    return chunks if is_regular else None


class _Nowhere(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        pass


def rehearse(engine: Engine, values: NDArray[Any], settings: Settings) -> None:
    """Raise what writing the values would, if filters may refuse them. Nothing is stored."""
    if not (engine.array.chain.flat or engine.metadata.dtype.hasobject):
        stand_in = Engine(resolve(_Nowhere(), mode="a"), engine.metadata)
        stand_in.write(select_basic(..., engine.metadata.shape), values, settings)


def create_filled(engine: Engine, data: Any, settings: Settings, policy: Policy) -> None:
    """Store the engine's array, with `data` unless that is None."""
    shape = engine.metadata.shape
    creation = Creation(engine.store_path, engine.metadata, settings, policy)
    if data is None:
        creation.commit()
    elif not is_lazy(data) or data.shape != shape:
        values = engine.coerce(data)
        try:
            np.broadcast_to(values, shape)
        except ValueError:
            raise ValueError(f"data of shape {values.shape} does not fit the shape {shape}") from None
        if creation.existing:
            rehearse(engine, values, settings)
        creation.commit()
        engine.write(select_basic(..., shape), values, settings)
    elif creation.existing:
        _replace_by_way_of_copy(creation, engine, data, settings)
    else:
        creation.commit()
        _copy(data, engine, settings)


def _replace_by_way_of_copy(creation: Creation, engine: Engine, data: Any, settings: Settings) -> None:
    """A lazy source may read from the node being replaced, or fail halfway: take it whole first."""
    import shutil
    import tempfile

    folder = tempfile.mkdtemp(prefix="blazarr-")
    try:
        staged = Engine(resolve(folder, mode="a"), engine.metadata)
        create_filled(staged, data, settings, "new")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    try:
        creation.commit()
        _move_objects(staged, engine.store_path, settings)
    except BaseException as error:
        error.add_note(f"A complete copy of the new array is in {folder}")
        raise
    shutil.rmtree(folder)


def _move_objects(staged: Engine, to: StorePath, settings: Settings) -> None:
    def move(key: str) -> None:
        with staged.store_path.store.open(staged.store_path.key(key)) as reader:
            to.store.put(to.key(key), [reader.read_all()], settings)

    sizes = {key: size for _, key, size in staged.stored_objects()}
    fitting = tuning.IN_FLIGHT_BYTES // max([1, *sizes.values()]) or 1
    map_requests(to.store, move, sizes, settings._replace(concurrency=min(settings.concurrency, fitting)))


def _copy(source: Any, engine: Engine, settings: Settings) -> None:
    shape, unit = engine.metadata.shape, engine.metadata.chunk_shape
    items = BLOCK_BYTES // max(source.dtype.itemsize, engine.metadata.dtype.itemsize, 1)
    # Where it fits, a block spans a chunk of the source, so that few are decoded more than once.
    spanning = [-(-max(a, 1) // b) * b for a, b in zip(regular_chunks(source) or unit, unit, strict=True)]
    block = aligned_block(shape, spanning if math.prod(spanning) <= items else unit, items)
    for region in regions(shape, block):
        engine.write(select_basic((*region, ...), shape), np.asarray(_part_of(source, region)), settings)
