"""Which codecs a copy can put its values through a second time, in other chunks, and get them back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from blazarr.codecs.base import Config
from blazarr.codecs.registry import KINDS, PREFIX, conversion, in_byte_order, kind_of, with_defaults
from blazarr.codecs.specs import check_filters, to_spec, to_v2_config
from blazarr.format import ArrayMetadata, CodecSpec
from blazarr.format.array import default_serializer, parse_numcodec
from blazarr.format.dtypes import DType
from blazarr.format.fill import Fill
from blazarr.nodes.factories import create_array
from blazarr.nodes.properties import unsharded_codecs

_Filter: TypeAlias = tuple[str, Config]
# How many of the type's smallest steps a scaled value needs to be safe from the errors of its arithmetic.
_STEPS_OF_ERROR = 8


def without_drift(source: ArrayMetadata, fill: Fill, encodes_fill: Callable[[], bool]) -> ArrayMetadata:
    """Without the codecs that may change values, unless they are sure to give these ones back.

    They go all together, since each may be set for the type that another gives. The `fill` of an absent
    chunk has never been through them, so `encodes_fill` says whether it now may.
    """
    if source.dtype.hasobject or _give_back(_codecs_of(source), source, fill, encodes_fill):
        return source
    return _keeping(source, lambda name, config: _can_stay(name, config, source.dtype))


def for_other_chunks(source: ArrayMetadata) -> ArrayMetadata:
    """Without the codecs that are set for one shape of chunk, as imagecodecs' filters are."""

    def suits(name: str, config: Config) -> bool:
        return not (_is_foreign(name) and config.get("shape"))

    return source if all(suits(*each) for each in _codecs_of(source)) else _keeping(source, suits)


def foreign_codecs(array: ArrayMetadata) -> list[str]:
    """The names of those from other packages than numcodecs."""
    return [name for name, _ in _codecs_of(array) if _is_foreign(name)]


def _is_foreign(name: str) -> bool:
    return name not in KINDS and PREFIX + name not in KINDS


def _codecs_of(array: ArrayMetadata) -> list[_Filter]:
    if array.zarr_format == 3:
        return [(_name(spec), spec.configuration) for spec in unsharded_codecs(array)]
    filters, compressor = _v2_codecs(array)
    return [(each["id"], each) for each in filters + compressor]


def _v2_codecs(array: ArrayMetadata) -> tuple[list[Config], list[Config]]:
    """The filters, and the compressor if there is one."""
    document = array.documents()[".zarray"]
    filters, compressor = document.get("filters") or (), filter(None, [document.get("compressor")])
    parse = partial(parse_numcodec, dtype=array.dtype)
    return list(map(parse, filters)), list(map(parse, compressor))


def _keeping(source: ArrayMetadata, stays: Callable[[str, Config], bool]) -> ArrayMetadata:
    """Only some of its codecs. zstd takes the place of v2's compressor or v3's serializer, if that goes."""
    documents, dtype = source.documents(), source.dtype
    if source.zarr_format == 2:
        document = documents[".zarray"] = dict(documents[".zarray"])
        filters, compressor = _v2_codecs(source)
        document["filters"] = [each for each in filters if stays(each["id"], each)] or None
        if not all(stays(each["id"], each) for each in compressor):
            document["compressor"] = to_v2_config("zstd", dtype)
    else:
        kept = [spec for spec in unsharded_codecs(source) if stays(_name(spec), spec.configuration)]
        # A filter that gave single bytes needed no byte order.
        kept = [
            default_serializer(dtype) if spec.name == "bytes" and not spec.configuration else spec
            for spec in kept
        ]
        if not any(kind_of(spec, "serializer") == "serializer" for spec in kept):
            kept = [default_serializer(dtype), to_spec("zstd", dtype)]
        documents["zarr.json"] = documents["zarr.json"] | {"codecs": [spec.to_dict() for spec in kept]}
    return ArrayMetadata(documents, "the copy")


def filters_for_v3(specs: Sequence[CodecSpec], dtype: DType) -> list[CodecSpec]:
    """Of a v2 array's codecs. None if zarr-python cannot apply them in v3 as in v2: the values need none."""
    filters = [spec for spec in specs if kind_of(spec) == "filter"]
    if specs[: len(filters)] != filters or dtype.byteorder == ">":
        return []
    for spec in filters:
        name = _name(spec)
        taken, given = conversion(name, spec.configuration) or (dtype, dtype)
        unknown = name == "categorize" or (name == "quantize" and given.itemsize != taken.itemsize)
        if unknown or taken.itemsize != dtype.itemsize:
            return []
        dtype = np.dtype("u1") if name == "packbits" else given
    return filters


def compressors_for_v3(specs: Sequence[CodecSpec]) -> list[CodecSpec]:
    """Of the same. zarr-python has base64 only in v2, and a shuffle may be set for what that gave."""
    found = [spec for spec in specs if kind_of(spec) == "compressor"]
    if "base64" not in map(_name, found):
        return found
    return [spec for spec in found if _name(spec) not in ("base64", "shuffle")]


def _name(spec: CodecSpec) -> str:
    return spec.name.removeprefix(PREFIX)


def _may_change(name: str) -> bool:
    return name == "zfpy" or KINDS.get(PREFIX + name) == "filter"


def _can_stay(name: str, config: Config, dtype: DType) -> bool:
    """When those that may change values go. A shuffle may be set for the items that one of them gave."""
    return not _may_change(name) and (name != "shuffle" or config.get("elementsize") == dtype.itemsize)


def _give_back(
    codecs: Sequence[_Filter], source: ArrayMetadata, fill: Fill, encodes_fill: Callable[[], bool]
) -> bool:
    """Only the first may round: any later one would round what that has made of the values."""
    dtype = source.dtype
    filters = [(name, with_defaults(name, config, dtype)) for name, config in codecs if _may_change(name)]
    if source.zarr_format == 3:
        filters = [(name, dict(in_byte_order(name, config, "="))) for name, config in filters]
    try:
        check_filters(filters, dtype)
    except ValueError:
        return False
    if filters and _rounds_once(*filters[0]):
        if not _keeps_fill(*filters[0], fill, source.zarr_format) and encodes_fill():
            return False
        filters = filters[1:]
    return all(_is_exact(*each) for each in filters)


def _is_exact(name: str, config: Config) -> bool:
    if name != "delta" or (types := conversion(name, config)) is None:
        return False
    return all(each.kind in "iu" for each in types) and types[1].itemsize >= types[0].itemsize


def _rounds_once(name: str, config: Config) -> bool:
    """Whether a value that has been through the filter goes through it unchanged."""
    if name != "fixedscaleoffset" or (types := conversion(name, config)) is None:
        return name not in ("delta", "zfpy")
    values, codes = types
    scale, offset = config["scale"], config["offset"]
    if values.kind != "f":
        return bool(scale == 1 and offset == int(offset))
    return codes.kind in "iu" and _resolves(values, np.iinfo(codes).max + abs(offset * scale))


def _resolves(dtype: DType, steps: float) -> bool:
    return bool(steps * _STEPS_OF_ERROR * float(np.finfo(dtype).eps) < 1)


def _keeps_fill(name: str, config: Config, fill: Fill, zarr_format: int) -> bool:
    """Found by storing it."""
    fill = fill[np.newaxis]
    with warnings.catch_warnings(action="ignore"):
        try:
            trial = create_array(
                None,
                data=fill,
                filters=[{**config, "id": name}],
                compressors=None,
                zarr_format=zarr_format,
                config={"write_empty_chunks": True},
            )
        except (ValueError, TypeError, ArithmeticError):
            return False
        return bool(np.array_equal(trial[...], fill, equal_nan=fill.dtype.kind in "fcmM"))
