"""Between the many ways in which users give a codec and the one way in which metadata holds it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from blazarr.codecs.base import Config
from blazarr.codecs.classes import CLASSES, BloscShuffle, ShardingCodec
from blazarr.codecs.registry import (
    KINDS,
    PREFIX,
    conversion,
    get_numcodec,
    in_byte_order,
    unknown,
    with_defaults,
)
from blazarr.codecs.sharding import nested_specs
from blazarr.errors import UnknownCodecError
from blazarr.format import CodecSpec
from blazarr.format.array import SHARDING

_SHUFFLES = [shuffle.value for shuffle in BloscShuffle]  # by numcodecs' numbers
_CHECKED_ON_FIRST_USE = ("bz2", "jenkins_lookup3", "lz4", "lzma")
_IN_BOTH_FORMATS = ("blosc", "crc32c", "gzip", "vlen-bytes", "vlen-utf8", "zstd")


def _name_and_config(codec: Any) -> tuple[str, dict[str, Any], bool]:
    """Also says whether they are in numcodecs' terms rather than v3's."""
    if isinstance(codec, type):
        raise TypeError(f"a codec must be an instance, such as {codec.__name__}(), not a class")
    if isinstance(codec, str):
        return codec, {}, False
    if type(codec).__name__ == "ShardingCodec":  # `to_dict` would fix the inner codecs' open settings
        return SHARDING, {f.name: getattr(codec, f.name) for f in fields(ShardingCodec)}, False
    entry = codec
    if hasattr(codec, "to_dict"):
        entry = codec.to_dict()
    elif hasattr(codec, "get_config"):
        entry = codec.get_config()
    if isinstance(entry, Mapping) and isinstance(entry.get("id"), str):
        return entry["id"], {key: value for key, value in entry.items() if key != "id"}, True
    if not (isinstance(entry, Mapping) and isinstance(entry.get("name"), str)):
        raise TypeError(
            f"{codec!r} is not a codec: give a codec object, a name, or a dict with 'name' or 'id'"
        )
    if extra := set(entry) - {"name", "configuration", "must_understand"}:
        raise ValueError(f"codec {entry['name']!r}: {', '.join(sorted(extra))} belongs under 'configuration'")
    if not isinstance(given := entry.get("configuration") or {}, Mapping):
        raise TypeError(f"codec {entry['name']!r}: 'configuration' must be a dict, not {given!r}")
    # zarr-python's BloscCodec holds stand-ins for the settings that it leaves to the data type.
    left_open = getattr(codec, "_tunable_attrs", ())
    config = {key: value for key, value in given.items() if key not in left_open}
    return entry["name"], config, False


def _numcodecs_config(codec_id: str, config: Config, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Checked by the codec itself, and with its defaults spelled out."""
    if codec_id == "bitround" and not issubclass(dtype.type, np.inexact):
        raise ValueError(f"bitround needs a floating-point type, not {dtype}")
    try:
        codec = get_numcodec(codec_id, with_defaults(codec_id, config, dtype))
    except TypeError as error:
        raise TypeError(f"codec {codec_id!r}: {error}") from error
    if codec_id in _CHECKED_ON_FIRST_USE:
        try:
            codec.encode(bytes(8))
        except Exception as error:  # Each library has errors of its own.
            raise ValueError(f"codec {codec_id!r} cannot encode with {dict(config)}: {error}") from error
    return {key: value for key, value in codec.get_config().items() if key != "id"}


def _filtered_type(codec_id: str, config: Config, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that later codecs see."""
    types = conversion(codec_id, config)
    return types[1] if types else dtype


def check_filters(filters: Iterable[tuple[str, Config]], dtype: np.dtype[Any]) -> None:
    """numcodecs takes a chunk's bytes for whatever type its filter was told, and loses the values."""
    for name, config in filters:
        name = name.removeprefix(PREFIX)
        if name == SHARDING:
            return check_filters(nested_specs(config, "codecs"), dtype)
        if name in ("bitround", "transpose"):
            continue
        if name == "packbits" and dtype.itemsize == 1:
            return None
        if not (types := (np.dtype(bool), dtype) if name == "packbits" else conversion(name, config)):
            return None  # What any other codec passes on is not known.
        source, target = types
        same_integers = source.kind in "iu" and dtype.kind in "iumM" and source.str[::2] == dtype.str[:3:2]
        keeps_bytes = name == "delta" and source.kind in "iu" and source == target
        if not (same_integers or keeps_bytes or (source == dtype and not dtype.hasobject)):
            raise ValueError(
                f"the filter {name!r} is set to take {source}, but would be given "
                f"{'encoded strings' if dtype.hasobject else dtype}, and would store wrong values"
            )
        dtype = target
    return None


def _v3_config(name: str, config: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    itemsize = 1 if dtype.hasobject else dtype.itemsize
    if name == "bytes":
        # Single bytes, and strings of them, have no order.
        ordered = itemsize > 1 and dtype.newbyteorder("<") != dtype.newbyteorder(">")
        endian = CLASSES[name](**config).to_dict().get("configuration", {}).get("endian", "little")
        return {"endian": endian} if ordered else {}
    if name == "blosc":
        if config.get("typesize") is None:
            config["typesize"] = itemsize if itemsize < 256 else 1
        shuffle = config.get("shuffle")
        if shuffle is None or shuffle == -1:
            config["shuffle"] = "bitshuffle" if itemsize == 1 else "shuffle"
        elif shuffle in (0, 1, 2):
            config["shuffle"] = _SHUFFLES[shuffle]
    elif name == SHARDING:
        given: Any = ShardingCodec(**config)
        for key, inner_dtype in (("codecs", dtype), ("index_codecs", np.dtype(np.uint64))):
            config[key] = [spec.to_dict() for spec in to_specs(getattr(given, key), inner_dtype)]
    complete: dict[str, Any] = CLASSES[name](**config).to_dict().get("configuration", {})
    return complete


def to_spec(codec: Any, dtype: np.dtype[Any]) -> CodecSpec:
    """A user's codec as v3 metadata, checked and complete."""
    name, config, from_numcodecs = _name_and_config(codec)
    name = "bytes" if name == "endian" else name
    if from_numcodecs and name in _IN_BOTH_FORMATS and config.get("location") in (None, "end"):
        config = _numcodecs_config(name, config, dtype)
        config.pop("location", None)
    elif from_numcodecs or name not in KINDS:
        # A bare name may be numcodecs' id, unless v3 gives it to a different codec.
        bare = not from_numcodecs and not name.startswith(PREFIX)
        if bare and name == "packbits":
            raise unknown(name)
        name = PREFIX + name.removeprefix(PREFIX)
    if name in CLASSES:
        return CodecSpec(name, _v3_config(name, config, dtype))
    if name == "v2_filters":
        raise unknown(name)
    codec_id = name.removeprefix(PREFIX)
    return CodecSpec(name, dict(in_byte_order(codec_id, _numcodecs_config(codec_id, config, dtype), "<")))


def to_specs(codecs: Iterable[Any], dtype: np.dtype[Any]) -> list[CodecSpec]:
    """`to_spec` for a chain, in which a filter may change the type that later codecs see."""
    specs = []
    for codec in codecs:
        specs.append(spec := to_spec(codec, dtype))
        dtype = _filtered_type(spec.name.removeprefix(PREFIX), spec.configuration, dtype)
    return specs


def to_v2_config(codec: Any, dtype: np.dtype[Any]) -> dict[str, Any]:
    """A user's codec as v2 metadata, checked and complete."""
    name, config, from_numcodecs = _name_and_config(codec)
    if not from_numcodecs and name in CLASSES:
        if name not in _IN_BOTH_FORMATS:
            raise ValueError(f"codec {name!r} does not exist in Zarr format 2")
        config = _v3_config(name, config, dtype)
        if name == "blosc":
            config["shuffle"] = _SHUFFLES.index(config["shuffle"])
    name = name.removeprefix(PREFIX)
    config = _numcodecs_config(name, config, dtype)
    # Older readers refuse these two.
    if name == "blosc":
        config.pop("typesize", None)
    if name == "zstd" and not config.get("checksum"):
        config.pop("checksum", None)
    return {"id": name, **config}


def to_v2_configs(codecs: Iterable[Any], dtype: np.dtype[Any]) -> list[dict[str, Any]]:
    """`to_v2_config` for a chain."""
    configs = []
    for codec in codecs:
        configs.append(config := to_v2_config(codec, dtype))
        dtype = _filtered_type(config["id"], config, dtype)
    return configs


def describe(spec: CodecSpec) -> Any:
    """A codec of an array as users see it. v2's filters come as a tuple, and what has no class as a dict."""
    name, config = "bytes" if spec.name == "endian" else spec.name, dict(spec.configuration)
    if name == "v2_filters":
        return tuple(describe(CodecSpec(PREFIX + entry["id"], entry)) for entry in config["filters"])
    try:
        if name not in CLASSES:
            known = name == "bitround" or name.startswith(PREFIX)
            return get_numcodec(name.removeprefix(PREFIX), config) if known else spec.to_dict()
        if name == "bytes":
            config.setdefault("endian", None)
        elif name == SHARDING:
            config |= {key: map(describe, nested_specs(config, key)) for key in ("codecs", "index_codecs")}
        return CLASSES[name](**config)
    except (TypeError, ValueError, UnknownCodecError):  # reading is more lenient than the classes are
        return spec.to_dict()
