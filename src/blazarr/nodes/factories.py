"""The functions that create arrays. Each checks all its arguments before it changes the store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from blazarr.array import Array
from blazarr.codecs.registry import split_codecs
from blazarr.engine.values import is_nullable
from blazarr.format.dtypes import DType
from blazarr.format.fill import cast_fill
from blazarr.nodes.creation import DEFAULT, legacy_array_metadata, new_array_metadata, parse_dtype
from blazarr.nodes.filling import as_source, dtype_of, dtype_of_values, held_to, regular_chunks
from blazarr.nodes.lifecycle import Policy
from blazarr.nodes.opening import Mode, array_config, warn_unused
from blazarr.nodes.properties import has_codecs_around_shards, unsharded_codecs
from blazarr.storage.resolve import resolve

ShapeLike: TypeAlias = int | Sequence[int]


def create_array(
    store: Any,
    *,
    name: str | None = None,
    shape: ShapeLike | None = None,
    dtype: Any = None,
    data: Any = None,
    chunks: Any = "auto",
    shards: Any = None,
    filters: Any = "auto",
    compressors: Any = "auto",
    serializer: Any = "auto",
    fill_value: Any = DEFAULT,
    order: Literal["C", "F"] | None = None,
    zarr_format: int | None = 3,
    attributes: Mapping[str, Any] | None = None,
    chunk_key_encoding: Any = None,
    dimension_names: Iterable[str | None] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    config: Any = None,
    write_data: bool = True,
) -> Array:
    """Create an array from `shape` and `dtype`, or from `data`.

    `chunks` is the unit of reading; `shards`, if given, is the stored object that holds several chunks.
    A Zarr array as `data` gives the default fill value, attributes and dimension names.
    """
    config, data = array_config(config, order=order), None if data is None else as_source(data)
    if _zarr_format_of(data):
        fill_value = data.fill_value if fill_value is DEFAULT else fill_value
        attributes = dict(data.attrs) if attributes is None else attributes
        if dimension_names is None and (zarr_format or config.resolve().default_zarr_format) == 3:
            dimension_names = data.metadata.to_dict().get("dimension_names")
    if data is not None:
        if shape is not None or dtype is not None:
            raise ValueError(
                "give either `data`, or `shape` and `dtype`, but not both; `array` can cast data"
            )
        shape, dtype = data.shape, dtype_of_values(data) if write_data else dtype_of(data)
        data = held_to(dtype, data)
    elif shape is None or dtype is None:
        raise ValueError("give either `data`, or both `shape` and `dtype`")
    metadata = new_array_metadata(
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        shards=shards,
        filters=filters,
        compressors=compressors,
        serializer=serializer,
        fill_value=fill_value,
        order=order,
        zarr_format=zarr_format,
        attributes=attributes,
        chunk_key_encoding=chunk_key_encoding,
        dimension_names=dimension_names,
        settings=config.resolve(),
    )
    at = resolve(store, name, mode="a", storage_options=storage_options)
    return Array._create(at, metadata, config, data if write_data else None, "w" if overwrite else "new")


def from_array(
    store: Any,
    *,
    data: Any,
    chunks: Any = "keep",
    shards: Any = "keep",
    filters: Any = "keep",
    compressors: Any = "keep",
    serializer: Any = "keep",
    zarr_format: int | None = None,
    **keywords: Any,
) -> Array:
    """Create an array from another, with `create_array`'s keywords.

    A Zarr array's layout, codecs, fill value and attributes are kept unless others are given. It, and any
    other array that is read by slicing, is copied block by block.
    """
    data = as_source(data)
    given = {
        "chunks": chunks,
        "shards": shards,
        "filters": filters,
        "compressors": compressors,
        "serializer": serializer,
    }
    given = {name: value for name, value in given.items() if not (isinstance(value, str) and value == "keep")}
    given |= {name: value for name, value in keywords.items() if value is not None or name == "fill_value"}
    kept: dict[str, Any] = {}
    if source_format := _zarr_format_of(data):
        zarr_format, document = zarr_format or source_format, data.metadata.to_dict()
        kept = {"chunks": data.chunks, "shards": data.shards if zarr_format == 3 else None}
        if zarr_format == source_format:
            kept |= {"filters": data.filters or None, "compressors": data.compressors or None}
        if zarr_format == source_format == 3:
            kept |= {"serializer": data.serializer, "chunk_key_encoding": document.get("chunk_key_encoding")}
            if isinstance(data, Array) and has_codecs_around_shards(data):
                kept |= _around_shards(data, relaid=bool(given.keys() & {"chunks", "shards", "serializer"}))
            elif data.shards:
                location = document["codecs"][0]["configuration"].get("index_location")
                kept["shards"] = {"shape": data.shards, "index_location": location}
        if zarr_format == source_format == 2:
            separator = document.get("dimension_separator") or "."
            kept |= {
                "order": document.get("order"),
                "chunk_key_encoding": {"name": "v2", "separator": separator},
            }
            if parse_dtype(dtype_of(data)) != data.dtype:  # Python objects, which are stored as strings
                del kept["filters"]
    return create_array(store, data=data, zarr_format=zarr_format, **kept | given)


def _around_shards(data: Array, *, relaid: bool) -> dict[str, Any]:
    """For a new layout, the codecs around the shards move inside them."""
    if not relaid:
        return {"chunks": data.shards, "shards": None}
    filters, serializer, compressors = split_codecs(unsharded_codecs(data.metadata))
    return {"filters": filters, "serializer": serializer, "compressors": compressors}


def create(
    shape: ShapeLike,
    *,
    chunks: Any = None,
    dtype: Any = None,
    compressor: Any = "auto",
    fill_value: Any = DEFAULT,
    order: Literal["C", "F"] | None = None,
    store: Any = None,
    synchronizer: Any = None,
    overwrite: bool = False,
    path: str | None = None,
    chunk_store: Any = None,
    filters: Any = None,
    cache_metadata: bool | None = None,
    cache_attrs: bool | None = None,
    read_only: bool | None = None,
    object_codec: Any = None,
    dimension_separator: Literal[".", "/"] | None = None,
    write_empty_chunks: bool | None = None,
    zarr_format: int | None = None,
    meta_array: Any = None,
    attributes: Mapping[str, Any] | None = None,
    chunk_shape: ShapeLike | None = None,
    chunk_key_encoding: Any = None,
    codecs: Iterable[Any] | None = None,
    dimension_names: Iterable[str | None] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    config: Any = None,
    mode: Mode | None = None,
    data: Any = None,
) -> Array:
    """Create an array in the older style: in memory by default, with `codecs` (v3) or `compressor` (v2).

    `chunks` is the stored object, so with a `ShardingCodec` it is the shard.
    """
    warn_unused(
        synchronizer=synchronizer,
        chunk_store=chunk_store,
        cache_metadata=cache_metadata,
        cache_attrs=cache_attrs,
        read_only=read_only,
        object_codec=object_codec,
        meta_array=meta_array,
    )
    if chunks is not None and chunk_shape is not None:
        raise ValueError("give `chunks` or `chunk_shape`, not both")
    config = array_config(config, order=order, write_empty_chunks=write_empty_chunks)
    metadata = legacy_array_metadata(
        shape=shape,
        dtype=dtype,
        chunks=chunk_shape if chunks is None else chunks,
        codecs=codecs,
        compressor=compressor,
        filters=filters,
        fill_value=fill_value,
        order=order,
        dimension_separator=dimension_separator,
        zarr_format=zarr_format,
        attributes=attributes,
        chunk_key_encoding=chunk_key_encoding,
        dimension_names=dimension_names,
        settings=config.resolve(),
    )
    at = resolve(store, path, mode=mode or "a", storage_options=storage_options)
    policy: Policy = "w-" if mode == "w-" else "w" if overwrite or mode == "w" else "new"
    return Array._create(at, metadata, config, data, policy)


def array(data: Any, **keywords: Any) -> Array:
    """`create`, with the shape and values of `data`; or `from_array`, if that is a Zarr array."""
    if (dtype := keywords.get("dtype")) is not None and _goes_straight(data, dtype):
        data = checked_values(data, dtype, keywords.get("zarr_format"))
    data = as_source(data)
    if _zarr_format_of(data):
        if keywords.keys() <= {"store", *(create_array.__kwdefaults__ or ())} - {"shape", "dtype"}:
            return from_array(keywords.pop("store", None), data=data, **keywords)
        keywords = {"attributes": dict(data.attrs)} | keywords
        if keywords.get("zarr_format") in (None, 3):
            keywords.setdefault("dimension_names", getattr(data.metadata, "dimension_names", None))
    keywords["dtype"] = dtype_of_values(data) if dtype is None else dtype
    keywords = like_keywords(data, keywords) | {"shape": data.shape}
    return create(data=held_to(keywords["dtype"], data) if dtype is None else data, **keywords)


def _goes_straight(data: Any, dtype: Any) -> bool:
    """The type that NumPy would guess first can lose values, such as the NULs at the end of a string.

    But floats in a list reach a type of time in no other way.
    """
    is_plain = isinstance(data, list | tuple | bytes | str)
    return is_nullable(data) or (is_plain and parse_dtype(dtype).kind not in "mM")


def empty(shape: ShapeLike, **keywords: Any) -> Array:
    """`create`. Elements that were never written read as the fill value."""
    return create(shape, **keywords)


def zeros(shape: ShapeLike, **keywords: Any) -> Array:
    """`create`, with a fill value of zero."""
    return create(shape, fill_value=0, **keywords)


def ones(shape: ShapeLike, **keywords: Any) -> Array:
    """`create`, with a fill value of one."""
    return create(shape, fill_value=1, **keywords)


def full(shape: ShapeLike, fill_value: Any, **keywords: Any) -> Array:
    """`create`, with the given fill value."""
    return create(shape, fill_value=fill_value, **keywords)


def empty_like(a: Any, **keywords: Any) -> Array:
    """`empty`, with the shape, type, chunks and codecs of `a` unless others are given."""
    return create(**like_keywords(a, keywords))


def zeros_like(a: Any, **keywords: Any) -> Array:
    """`zeros`, with the shape, type, chunks and codecs of `a` unless others are given."""
    return empty_like(a, fill_value=0, **keywords)


def ones_like(a: Any, **keywords: Any) -> Array:
    """`ones`, with the shape, type, chunks and codecs of `a` unless others are given."""
    return empty_like(a, fill_value=1, **keywords)


def full_like(a: Any, **keywords: Any) -> Array:
    """`full`, with the shape, type, chunks, codecs and fill value of `a` unless others are given."""
    if "fill_value" not in keywords and not _zarr_format_of(a):
        raise TypeError("full_like needs a `fill_value` unless `a` is a Zarr array")
    return empty_like(a, **keywords)


def like_keywords(model: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`create`'s keywords for an array like `model`, with `keywords` laid over them."""
    model = as_source(model)
    given = {
        k: v for k, v in keywords.items() if v is not None or k not in ("dtype", "chunks", "zarr_format")
    }
    dtype = given["dtype"] if "dtype" in given else dtype_of(model)
    like = {"shape": model.shape, "dtype": dtype, "chunks": regular_chunks(model)}
    if source_format := _zarr_format_of(model):
        document = model.metadata.to_dict()
        same_format = given.get("zarr_format", source_format) == source_format
        new = parse_dtype(dtype)
        like["zarr_format"] = source_format
        with suppress(ValueError):  # Another type may have no such value, as an integer has no NaN.
            like["fill_value"] = None if model.fill_value is None else cast_fill(model.fill_value, new)[()]
        if same_format and source_format == 2:
            like |= {name: document.get(name) for name in ("order", "compressor")}
            like["filters"] = document.get("filters") if new == model.dtype else None
        elif same_format and _codecs_still_fit(model, new, given):
            like |= {"codecs": document["codecs"], "chunks": model.shards or model.chunks}
    if "chunk_shape" in given:
        del like["chunks"]
    return like | given


def _codecs_still_fit(model: Any, dtype: DType, given: Mapping[str, Any]) -> bool:
    if model.shards and given.keys() & {"chunks", "chunk_shape", "codecs"}:
        return False
    # Filters are made for one type, and variable-length types each have a serializer of their own.
    return bool(model.dtype == dtype) or not (model.filters or model.dtype.hasobject or dtype.hasobject)


def checked_values(data: Any, dtype: Any, zarr_format: int | None) -> NDArray[Any]:
    """`data` in memory, having raised what creating an array of `dtype` and writing it there would."""
    return create((), dtype=dtype, zarr_format=zarr_format)._engine.coerce(data)


def _zarr_format_of(data: Any) -> int | None:
    """2 or 3 for an array of blazarr or zarr-python."""
    return getattr(getattr(data, "metadata", None), "zarr_format", None) if hasattr(data, "shape") else None
