"""The metadata of a new array, from the keywords of `create_array` or of the older `create`.

Everything is checked here, the codec chain included, so that callers can delete old data afterwards.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from blazarr.codecs.chain import build_chain
from blazarr.codecs.registry import Kind, kind_of
from blazarr.config import Settings, current
from blazarr.format import ArrayMetadata, CodecSpec, KeyEncoding, dtypes, dump_json, to_json
from blazarr.format.array import SHARDING, default_serializer, parse_numcodec
from blazarr.format.documents import Document, brief, to_attributes
from blazarr.format.dtypes import DType
from blazarr.format.fill import cast_fill, default_fill, spell_fill
from blazarr.nodes.layout import Shape, guess_chunks, guess_shards, is_auto, parse_block_shape, parse_shape

_WHERE = "the new array"


class _Default(enum.Enum):
    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "DEFAULT"


DEFAULT = _Default.DEFAULT
"""No fill value was given. None differs from this in v2, where it is stored as null."""


def new_array_metadata(
    *,
    chunks: Any = "auto",
    shards: Any = None,
    filters: Any = "auto",
    compressors: Any = "auto",
    serializer: Any = "auto",
    **shared: Any,
) -> ArrayMetadata:
    """`chunks` is the inner chunk and `shards` the stored object. The other keywords are `_Draft`'s."""
    draft = _Draft(**shared)
    chunk_shape = draft.chunk_shape(chunks, sharded=shards is not None)
    if draft.zarr_format == 2:
        _refuse(2, shards=shards, serializer=serializer)
        return draft.v2(chunk_shape, filters, compressors)
    codecs = draft.codecs(filters, serializer, compressors)
    if shards is None:
        return draft.v3(chunk_shape, codecs)
    shard_shape, sharding = draft.shard(shards, chunk_shape, codecs)
    return draft.v3(shard_shape, [sharding])


def legacy_array_metadata(
    *,
    dtype: Any = None,
    chunks: Any = None,
    codecs: Any = None,
    compressor: Any = "auto",
    filters: Any = None,
    dimension_separator: str | None = None,
    **shared: Any,
) -> ArrayMetadata:
    """`chunks` is the stored object, so the shard if `codecs` holds a ShardingCodec."""
    if dimension_separator is not None:
        if shared.get("chunk_key_encoding") is not None:
            raise ValueError("give dimension_separator or chunk_key_encoding, not both")
        shared["chunk_key_encoding"] = {"separator": dimension_separator}
    draft = _Draft(dtype="float64" if dtype is None else dtype, **shared)
    chunk_shape = draft.chunk_shape(chunks)
    if isinstance(compressor, str) and compressor == "default":
        compressor = "auto"
    if draft.zarr_format == 2:
        _refuse(2, codecs=codecs)
        return draft.v2(chunk_shape, filters, compressor)
    _refuse(3, compressor=compressor, filters=filters or None, dimension_separator=dimension_separator)
    if codecs is None:
        return draft.v3(chunk_shape, draft.codecs(None, "auto", compressor))
    from blazarr.codecs.specs import to_specs

    specs = to_specs(_each(codecs), draft.dtype)
    kinds = [kind_of(spec, "serializer") for spec in specs]
    if "serializer" not in kinds:
        specs.insert(kinds.count("filter"), default_serializer(draft.dtype))
        specs = to_specs(specs, draft.dtype)
    return draft.v3(chunk_shape, specs)


_INSTEAD = {
    "shards": "use zarr_format=3",
    "serializer": "use zarr_format=3",
    "dimension_names": "use zarr_format=3, or xarray's attribute _ARRAY_DIMENSIONS",
    "codecs": "use filters and compressor",
    "compressor": "use codecs, or zarr_format=2",
    "filters": "use codecs, or zarr_format=2",
    "dimension_separator": "use chunk_key_encoding, or zarr_format=2",
}


def _refuse(zarr_format: int, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and (name == "shards" or not is_auto(value)):
            raise ValueError(
                f"{name} cannot be used for arrays with zarr_format {zarr_format}; {_INSTEAD[name]}"
            )


def _each(codecs: Any) -> list[Any]:
    """None, one codec or several, as a list."""
    if codecs is None:
        return []
    several = isinstance(codecs, Iterable) and not isinstance(codecs, str | Mapping | CodecSpec)
    return list(codecs) if several else [codecs]


def _filters(given: Any) -> list[Any]:
    return [] if is_auto(given) else _each(given)


def _compressors(given: Any) -> list[Any]:
    return [CodecSpec("zstd", {"level": 0, "checksum": False})] if is_auto(given) else _each(given)


def parse_dtype(dtype: Any) -> DType:
    """A NumPy type or anything that names one, a v3 name or JSON object, or one of zarr-python's types."""
    if dtype is None:
        raise ValueError("dtype must be given when data is not")
    if hasattr(dtype, "to_native_dtype"):
        dtype = dtype.to_native_dtype()
        return dtypes.OBJECT if dtype.kind == "O" else parse_dtype(dtype)
    if dtype is str or dtype is bytes:
        dtype = dtype.__name__
    if isinstance(dtype, str):
        known = dtypes.named("string" if dtype == "str" else dtype)
        if known is not None:
            return known
    if isinstance(dtype, Mapping) and "name" in dtype and "formats" not in dtype:
        return dtypes.from_v3(to_json(dtype, "dtype"))
    try:
        parsed: DType = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as cause:
        raise TypeError(f"dtype {brief(dtype)} is not a data type ({cause})") from None
    if parsed.kind == "O":
        raise ValueError(
            "dtype object is ambiguous: use dtype=str for strings or dtype=bytes for byte strings"
        )
    if parsed.kind == "T":
        if hasattr(parsed, "na_object"):
            raise ValueError(f"Zarr has no missing strings, so dtype {parsed} cannot be stored")
        return dtypes.STRING
    if parsed.subdtype is not None:
        raise ValueError(f"dtype {parsed} is an array type; put its lengths in the shape")
    # The round trip packs records and refuses what no reader would take.
    return dtypes.from_v2(dtypes.to_v2(parsed))


def _key_encoding(given: Any, zarr_format: int) -> KeyEncoding:
    if hasattr(given, "to_dict"):
        given = given.to_dict()
    elif isinstance(given, tuple | list) and len(given) == 2:
        given = {"name": given[0], "separator": given[1]}
    if given is None or isinstance(given, Mapping):
        given = {"name": "default" if zarr_format == 3 else "v2", **(given or {})}
        if "separator" in given:
            given["configuration"] = {"separator": given.pop("separator")}
    encoding = KeyEncoding.from_json(to_json(given, "chunk_key_encoding"))
    if zarr_format == 2 and encoding.name != "v2":
        raise ValueError(
            f"with zarr_format 2 the chunk_key_encoding must be named 'v2', not {encoding.name!r}"
        )
    return encoding


class _Draft:
    """The arguments that both styles and both formats share, checked."""

    def __init__(
        self,
        *,
        shape: Any,
        dtype: Any,
        fill_value: Any = DEFAULT,
        order: str | None = None,
        zarr_format: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        chunk_key_encoding: Any = None,
        dimension_names: Iterable[str | None] | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.settings, self.attributes = settings or current(), attributes
        self.zarr_format = self.settings.default_zarr_format if zarr_format is None else zarr_format
        if self.zarr_format not in (2, 3):
            raise ValueError(f"zarr_format must be 2 or 3, not {brief(zarr_format)}")
        if order not in (None, "C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {brief(order)}")
        if dimension_names is not None and (
            isinstance(dimension_names, str) or not isinstance(dimension_names, Iterable)
        ):
            raise TypeError(f"dimension_names must be a sequence of names, not {brief(dimension_names)}")
        self.shape = parse_shape(shape)
        self.order = order or self.settings.order
        self.key_encoding = _key_encoding(chunk_key_encoding, self.zarr_format)
        self.dimension_names = None if dimension_names is None else list(dimension_names)
        self.dtype = parse_dtype(dtype)
        if self.zarr_format == 3:
            self.dtype = dtypes.from_v3(dtypes.to_v3(self.dtype))  # v3 leaves byte order to the codec
        self.itemsize = 1 if self.dtype.kind in "OT" else self.dtype.itemsize
        self.raw_bits = dtype if isinstance(dtype, str) and dtype.startswith("r") else None

        given = fill_value is not None and fill_value is not DEFAULT
        self.fill = cast_fill(fill_value, self.dtype) if given else default_fill(self.dtype)
        self.null_fill = fill_value is None

    def chunk_shape(self, chunks: Any, *, sharded: bool = False) -> Shape:
        if chunks is None or chunks is True or is_auto(chunks):
            return guess_chunks(self.shape, self.itemsize, sharded=sharded)
        return parse_block_shape(chunks, self.shape, "chunks")

    def codecs(self, filters: Any, serializer: Any, compressors: Any) -> list[CodecSpec]:
        from blazarr.codecs.specs import to_specs

        if serializer is None or is_auto(serializer):
            serializer = default_serializer(self.dtype)
        slots: list[tuple[Kind, str, Any]] = [
            *(("filter", "filters", codec) for codec in _filters(filters)),
            ("serializer", "serializer", serializer),
            *(("compressor", "compressors", codec) for codec in _compressors(compressors)),
        ]
        specs = to_specs([codec for _, _, codec in slots], self.dtype)
        for spec, (kind, argument, _) in zip(specs, slots, strict=True):
            if (found := kind_of(spec, kind)) != kind:
                raise TypeError(f"the codec {spec.name!r} is a {found}, so it cannot go in {argument}=")
        return specs

    def shard(self, shards: Any, chunks: Shape, codecs: list[CodecSpec]) -> tuple[Shape, CodecSpec]:
        location = "end"
        if isinstance(shards, Mapping):
            if "shape" not in shards or shards.keys() - {"shape", "index_location"}:
                raise ValueError(f"shards takes the keys 'shape' and 'index_location', not {brief(shards)}")
            shards, location = shards["shape"], shards.get("index_location") or location
        if is_auto(shards):
            shards = guess_shards(self.shape, chunks, self.itemsize, self.settings.target_shard_size_bytes)
        configuration = {
            "chunk_shape": list(chunks),
            "codecs": [codec.to_dict() for codec in codecs],
            "index_codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            "index_location": getattr(location, "value", location),
        }
        sharding = CodecSpec(SHARDING, configuration)
        return parse_block_shape(shards, self.shape, "shards", chunks), sharding

    def v3(self, chunk_shape: Shape, codecs: list[CodecSpec]) -> ArrayMetadata:
        from blazarr.codecs.specs import check_filters

        check_filters(codecs, dtypes.little_endian(self.dtype))
        document = {
            "shape": list(self.shape),
            "data_type": self.raw_bits or dtypes.to_v3(self.dtype),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunk_shape)}},
            "chunk_key_encoding": self.key_encoding.to_dict(),
            "fill_value": list(self.fill.tobytes()) if self.raw_bits else spell_fill(self.fill, 3),
            "codecs": [codec.to_dict() for codec in codecs],
            "attributes": {},
            "zarr_format": 3,
            "node_type": "array",
            "storage_transformers": [],
        }
        if self.dimension_names is not None:
            if len(self.dimension_names) != len(self.shape):
                raise ValueError(
                    f"dimension_names has {len(self.dimension_names)} names but shape has {len(self.shape)} "
                    "dimensions"
                )
            document["dimension_names"] = to_json(self.dimension_names, "dimension_names")
        return _checked({"zarr.json": document}, self.attributes)

    def v2(self, chunk_shape: Shape, filters: Any, compressors: Any) -> ArrayMetadata:
        from blazarr.codecs.specs import check_filters, to_v2_configs

        _refuse(2, dimension_names=self.dimension_names)
        filters, compressors = _filters(filters), _compressors(compressors)
        if len(compressors) > 1:
            raise TypeError(f"with zarr_format 2 an array has one compressor, not {len(compressors)}")
        configs = to_json(to_v2_configs(filters + compressors, self.dtype), "a codec")
        configs = [parse_numcodec(config, self.dtype) for config in configs]
        filters, compressors = configs[: len(filters)], configs[len(filters) :]
        check_filters(((config["id"], config) for config in configs), self.dtype)
        if self.dtype.kind in "OT":
            needed = default_serializer(self.dtype).name
            if not filters or filters[0]["id"] != needed:
                filters.insert(0, {"id": needed})
        document = {
            "shape": list(self.shape),
            "chunks": list(chunk_shape),
            "dtype": dtypes.to_v2(self.dtype),
            "fill_value": None if self.null_fill else spell_fill(self.fill, 2),
            "order": self.order,
            "filters": filters or None,
            "dimension_separator": self.key_encoding.separator,
            "compressor": compressors[0] if compressors else None,
            "zarr_format": 2,
        }
        return _checked({".zarray": document}, self.attributes)


def _checked(documents: dict[str, Document], attributes: Any) -> ArrayMetadata:
    metadata = ArrayMetadata(documents, _WHERE).with_attributes(to_attributes(attributes))
    build_chain(metadata.codecs, metadata.chunk_shape, metadata.dtype, metadata.fill, _WHERE)
    for document in metadata.documents().values():
        dump_json(document)  # refuses what is past the limits
    return metadata
