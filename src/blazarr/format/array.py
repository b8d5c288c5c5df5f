"""One model for the metadata of v3 and v2 arrays."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from blazarr.format import dtypes
from blazarr.format.documents import (
    Document,
    as_count,
    as_extension,
    as_list,
    as_object,
    brief,
    check_format,
    check_understood,
    naming,
    same_json,
    to_json,
)
from blazarr.format.fill import Fill, boxed, cast_fill, parse_fill
from blazarr.format.keys import KeyEncoding

AXIS_LIMIT = 32
SHARDING = "sharding_indexed"

_SHUFFLE_NAMES = ("NONE", "BYTE", "BIT")
_NETCDF_FIELDS = ("zarr_format", "shape", "dtype", "chunks", "fill_value", "order", "compressor", "filters")
_V3_FIELDS = (
    "attributes",
    "chunk_grid",
    "chunk_key_encoding",
    "codecs",
    "data_type",
    "dimension_names",
    "fill_value",
    "node_type",
    "shape",
    "storage_transformers",
    "zarr_format",
)


class CodecSpec(NamedTuple):
    """A codec as the metadata names it."""

    name: str
    configuration: Mapping[str, Any]

    def to_dict(self) -> Document:
        if not self.configuration and not self.name.startswith(("numcodecs.", "vlen-")):
            return {"name": self.name}
        return {"name": self.name, "configuration": to_json(self.configuration, f"codec {self.name!r}")}


def default_serializer(dtype: dtypes.DType) -> CodecSpec:
    if dtype.kind in "OT":
        return CodecSpec("vlen-utf8" if dtype.kind == "T" else "vlen-bytes", {})
    return CodecSpec("bytes", {"endian": "little"})


class ArrayMetadata:
    """An array's metadata. It keeps the documents that it came from, so unknown fields survive a rewrite."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    chunk_shape: tuple[int, ...]
    fill: Fill
    codecs: tuple[CodecSpec, ...]
    key_encoding: KeyEncoding
    attributes: Mapping[str, Any]
    dimension_names: tuple[str | None, ...] | None = None
    order: Literal["C", "F"] = "C"

    def __init__(self, documents: Mapping[str, Document], where: str = "the array") -> None:
        self.zarr_format: Literal[2, 3] = 3 if "zarr.json" in documents else 2
        # The name of the document that makes the node exist.
        self.marker = "zarr.json" if self.zarr_format == 3 else ".zarray"
        with naming(where):
            self._document = dict(documents[self.marker])
            check_format(self._document, self.zarr_format)
            self.shape = _lengths(self._required("shape"), "shape")
            if self.zarr_format == 3:
                self._parse_v3()
            else:
                self.attributes = as_object(documents.get(".zattrs"), ".zattrs")
                self._parse_v2()
            if max(self.shape, default=0) > sys.maxsize:
                raise ValueError(f"the shape {brief(self.shape)} has an axis too long for a 32-bit Python")
            if math.prod(self.chunk_shape) * self.dtype.itemsize > sys.maxsize:
                raise ValueError(f"a chunk of shape {brief(self.chunk_shape)} is too large to address")
        self.fill.flags.writeable = False

    def _required(self, name: str) -> Any:
        if self._document.get(name) is None:
            raise ValueError(f"the field {name!r} is missing")
        return self._document[name]

    def _parse_v3(self) -> None:
        document = self._document
        check_understood(document, _V3_FIELDS, "the array")
        for transformer in as_list(document.get("storage_transformers"), "storage_transformers"):
            name = transformer.get("name") if isinstance(transformer, dict) else None
            raise ValueError(f"the storage transformer {brief(name or transformer)} is not supported")
        self.dtype = dtypes.from_v3(self._required("data_type"))
        fill = parse_fill(document.get("fill_value"), dtypes.little_endian(self.dtype))
        self.fill = fill.astype(self.dtype, copy=False)
        self.key_encoding = KeyEncoding.from_json(document.get("chunk_key_encoding") or "default")
        self.attributes = as_object(document.get("attributes"), "attributes")
        codecs = as_list(document.get("codecs"), "codecs")
        self.codecs = tuple(map(_codec, codecs)) or (default_serializer(self.dtype),)

        described = {"name": "regular"} | as_object(self._required("chunk_grid"), "chunk_grid")
        grid, configuration = as_extension(described, "chunk_grid")
        stored = configuration.get("chunk_shape")
        if grid == "regular" and isinstance(stored, list) and any(isinstance(n, list) for n in stored):
            grid = "rectilinear"
        if grid != "regular":
            raise ValueError(f"the chunk grid {brief(grid)} is not supported; only 'regular' is")
        check_understood(configuration, ("chunk_shape",), "chunk_grid")
        inner = self.codecs[0].configuration["chunk_shape"] if self.codecs[0].name == SHARDING else []
        self.chunk_shape = _chunk_shape(stored, len(self.shape), inner)
        if _repaired(self.chunk_shape, stored):
            document["chunk_grid"] = {"name": grid, "configuration": {"chunk_shape": list(self.chunk_shape)}}

        if (names := document.get("dimension_names")) not in (None, []) or (names == [] and not self.shape):
            names = as_list(names, "dimension_names")
            if len(names) != len(self.shape) or not all(isinstance(name, str | None) for name in names):
                raise ValueError(
                    f"dimension_names must be {len(self.shape)} strings or nulls, not {brief(names)}"
                )
            self.dimension_names = tuple(names)

    def _parse_v2(self) -> None:
        document, ndim = self._document, len(self.shape)
        dtype = self._required("dtype")
        # zarr-python 3.0 gave items of variable length no width.
        self.dtype = dtypes.from_v2("|O" if dtype in ("|S0", "<U0") and document.get("filters") else dtype)
        stored = self._required("chunks")
        self.chunk_shape = () if not ndim and stored == [1] else _chunk_shape(stored, ndim, [])
        if _repaired(self.chunk_shape, stored):
            document["chunks"] = list(self.chunk_shape)
        self.key_encoding = KeyEncoding.from_json(
            {"name": "v2", "configuration": {"separator": document.get("dimension_separator")}}
        )
        self.order = document.get("order") or "C"
        if self.order not in ("C", "F"):
            raise ValueError(f"order must be 'C' or 'F', not {brief(self.order)}")

        filters = [parse_numcodec(item, self.dtype) for item in as_list(document.get("filters"), "filters")]
        compressor = document.get("compressor")
        compressor = None if compressor in (None, {}, []) else parse_numcodec(compressor, self.dtype)
        fill_value = document.get("fill_value")
        if self.dtype.kind == "O":
            if not filters and compressor:
                filters, compressor = [compressor], None
            if not filters:
                raise ValueError("the data type '|O' needs a filter, such as vlen-utf8, to give it a meaning")
            if filters[0]["id"] == "vlen-utf8":
                self.dtype = dtypes.STRING
        if self.dtype.kind == "O" and filters[0]["id"] != "vlen-bytes":
            self.fill = boxed(fill_value)
        elif self.dtype.kind == "S" and _is_netcdf_text(fill_value, document, self.attributes):
            self.fill = cast_fill(str(fill_value), self.dtype)
        else:
            self.fill = parse_fill(None if fill_value == {} else fill_value, self.dtype)

        codecs = [CodecSpec("v2_filters", {"filters": filters}) if filters else CodecSpec("bytes", {})]
        if self.order == "F" and ndim > 1:
            codecs.insert(0, CodecSpec("transpose", {"order": list(reversed(range(ndim)))}))
        if compressor:
            settings = {name: value for name, value in compressor.items() if name != "id"}
            codecs.append(CodecSpec(f"numcodecs.{compressor['id']}", settings))
        self.codecs = tuple(codecs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def fill_value(self) -> Any:
        if self.zarr_format == 2 and self._document.get("fill_value") in (None, {}):
            return None
        return self.fill[()]

    def documents(self) -> dict[str, Document]:
        """The files that store this metadata, by name. Their contents must not be changed."""
        if self.zarr_format == 3:
            return {"zarr.json": self._document}
        return {".zarray": self._document, ".zattrs": dict(self.attributes)}

    def to_dict(self) -> Document:
        """The stored document, with the attributes inside it in both formats."""
        stated = {"attributes": self.attributes, "zarr_format": self.zarr_format}
        return dict(to_json(self._document | stated, "the metadata", depth=-1))

    def with_shape(self, shape: Iterable[int]) -> ArrayMetadata:
        lengths = to_json(tuple(shape), "shape")
        if len(lengths) != self.ndim:
            raise ValueError(f"the new shape {tuple(lengths)} must have {self.ndim} dimensions")
        return ArrayMetadata(self.documents() | {self.marker: self._document | {"shape": lengths}})

    def with_attributes(self, attributes: Document) -> ArrayMetadata:
        """They are kept as they are given, so a user's must pass through `to_attributes` first."""
        if self.zarr_format == 3:
            return ArrayMetadata({"zarr.json": self._document | {"attributes": attributes}})
        return ArrayMetadata({".zarray": self._document, ".zattrs": attributes})

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayMetadata, (self.documents(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArrayMetadata) and same_json(self.to_dict(), other.to_dict())

    def __repr__(self) -> str:
        return f"ArrayMetadata({self.to_dict()})"


def _lengths(value: Any, what: str) -> tuple[int, ...]:
    if isinstance(value, int | float):  # R unwraps a list of one
        value = [value]
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list of whole numbers, not {brief(value)}")
    if len(value) > AXIS_LIMIT:
        raise ValueError(f"{what} has {len(value)} dimensions; the limit is {AXIS_LIMIT}")
    return tuple(as_count(length, f"each length in {what}") for length in value)


def _chunk_shape(value: Any, ndim: int, inner: list[int]) -> tuple[int, ...]:
    lengths = _lengths(value, "the chunk shape")
    if len(lengths) != ndim:
        raise ValueError(f"the chunk shape {list(lengths)} must have {ndim} dimensions, like the shape")
    # zarr-python once stored 0 for an empty axis. No chunk can exist under it, so the least length will do.
    least = inner if len(inner) == ndim else [1] * ndim
    return tuple(length or unit or 1 for length, unit in zip(lengths, least, strict=True))


def _is_netcdf_text(fill_value: Any, document: Document, attributes: Mapping[str, Any]) -> bool:
    """netCDF-C writes a string fill as it is, which can pass for base64, and a digit as a bare number.

    It is known by the order of its fields with its usual width of strings, or by the attribute that repeats
    the fill. xarray's base64 may be repeated there too, but netCDF-C never spells out the default separator.
    """
    if type(fill_value) is int:
        return document["dtype"] == ">S1" and 0 <= fill_value <= 9
    if not isinstance(fill_value, str) or document.get("dimension_separator") == ".":
        return False
    as_it_writes = tuple(document)[: len(_NETCDF_FIELDS)] == _NETCDF_FIELDS and document["dtype"] == "|S128"
    return (as_it_writes or fill_value == attributes.get("_FillValue")) and not fill_value.endswith("=")


def _repaired(chunk_shape: tuple[int, ...], stored: Any) -> bool:
    return repr(list(chunk_shape)) != repr(stored)  # unlike ==, this tells 1 from 1.0 and true


def _codec(value: Any) -> CodecSpec:
    name, configuration = as_extension(value, "the codec")
    if name == SHARDING:
        inner = _lengths(configuration.get("chunk_shape"), f"chunk_shape of {name}")
        configuration = configuration | {"chunk_shape": list(inner)}
    return v3_codec(name, configuration)


def v3_codec(name: str, configuration: Document) -> CodecSpec:
    """With no `endian`, v2's bytes follow the data type. v3's, which has no order, are little-endian."""
    if sys.byteorder == "big" and name in ("bytes", "endian") and not configuration.get("endian"):
        configuration = configuration | {"endian": "little"}
    return CodecSpec(name, configuration)


def parse_numcodec(value: Any, dtype: dtypes.DType) -> Document:
    """A v2 filter or compressor, in the terms that numcodecs takes."""
    match value:
        case str():
            return {"id": value}
        case {"id": "shuffle", "elementsize": 0 | "0"}:
            # netCDF-C means the size of its C type, for strings a pointer. numcodecs would not unshuffle.
            is_string = dtype.kind == "S" and dtype.itemsize > 1
            return {**value, "elementsize": 8 if is_string else dtype.itemsize}
        case {"id": "blosc", "shuffle": str(name)} if name.upper() in _SHUFFLE_NAMES:
            return {**value, "shuffle": _SHUFFLE_NAMES.index(name.upper())}
        case {"id": "lzma", "delta": _}:
            # GDAL's addition, which the stream's own header repeats.
            return {name: setting for name, setting in value.items() if name != "delta"}
        case {"id": str()}:
            return dict(value)
    raise ValueError(f"a filter or compressor must be an object with an 'id', not {brief(value)}")
