"""Codec names: which exist, where in a chain each stands, and the way into numcodecs' registry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from blazarr.codecs.base import Config
from blazarr.errors import PickleCodecDisabledError, UnknownCodecError
from blazarr.format import CodecSpec

Kind = Literal["filter", "serializer", "compressor"]
PREFIX = "numcodecs."

_OWN: dict[Kind, str] = {
    "filter": "transpose bitround",
    "serializer": "bytes endian sharding_indexed vlen-utf8 vlen-bytes v2_filters",
    "compressor": "zstd blosc gzip crc32c",
}
_NUMCODECS: dict[Kind, str] = {
    "filter": "astype bitround categorize delta fixedscaleoffset packbits quantize",
    "serializer": "json2 msgpack2 pcodec vlen-array vlen-bytes vlen-utf8 zfpy",
    "compressor": "adler32 base64 blosc bz2 crc32 crc32c fletcher32 gzip jenkins_lookup3 lz4 lzma shuffle "
    "zlib zstd",
}
KINDS: dict[str, Kind] = {
    prefix + name: kind
    for prefix, table in (("", _OWN), (PREFIX, _NUMCODECS))
    for kind, names in table.items()
    for name in names.split()
}
_TYPE_SETTINGS = ("dtype", "astype", "encode_dtype", "decode_dtype")
_PICKLE = "the pickle codec is refused, because decoding it runs whatever code the data's author chose"


def register_codec(cls: type, codec_id: str | None = None) -> None:
    """Make a numcodecs-style codec usable in both formats: v2 names it by its id, v3 `numcodecs.<id>`.

    The class needs `codec_id`, `encode`, `decode`, `get_config` and `from_config`, as numcodecs has them.
    """
    needed = ["encode", "decode", "get_config", "from_config"] + ([] if codec_id else ["codec_id"])
    if not isinstance(cls, type):
        raise TypeError(f"register_codec takes a codec class, not {cls!r}")
    if missing := [name for name in needed if not getattr(cls, name, None)]:
        raise TypeError(f"{cls.__name__} is not a numcodecs-style codec: it lacks {', '.join(missing)}")
    import numcodecs

    numcodecs.register_codec(cls, codec_id)


def kind_of(spec: CodecSpec, default: Kind = "compressor") -> Kind:
    """Where a codec stands. Those of other packages can stand anywhere, and get `default`."""
    return KINDS.get(spec.name, default)


def is_lossless(spec: CodecSpec) -> bool:
    """Whether a codec is known to give back whatever it is given, apart from any inner chunks' own codecs."""
    if spec.name == "v2_filters":
        return all(is_lossless(CodecSpec(PREFIX + each["id"], {})) for each in spec.configuration["filters"])
    kind = KINDS.get(spec.name)
    return spec.name == "transpose" or (kind not in (None, "filter") and spec.name != PREFIX + "zfpy")


def split_codecs(specs: Sequence[CodecSpec]) -> tuple[Sequence[CodecSpec], CodecSpec, Sequence[CodecSpec]]:
    """Filters, serializer and compressors."""
    for spec in specs:
        if spec.name not in KINDS and not spec.name.startswith(PREFIX):
            raise unknown(spec.name)
    kinds = [KINDS.get(spec.name) for spec in specs]
    if "serializer" not in kinds and None not in kinds:
        raise ValueError("the codecs need one array-to-bytes codec, such as 'bytes'")
    at = kinds.index("serializer" if "serializer" in kinds else None)
    for position, spec in enumerate(specs):
        if position < at and kinds[position] == "compressor":
            raise ValueError(f"codec {spec.name!r} must come after the array-to-bytes codec")
        # In v2, any numcodecs codec may be the compressor.
        if position > at and kinds[position] != "compressor" and not spec.name.startswith(PREFIX):
            raise ValueError(
                f"codec {spec.name!r} cannot come after the array-to-bytes codec {specs[at].name!r}"
            )
    return specs[:at], specs[at], specs[at + 1 :]


def unknown(name: str) -> UnknownCodecError:
    return UnknownCodecError(f"codec {name!r} is not supported")


def _mentions_pickle(value: Any) -> bool:
    """Codecs of other packages can wrap further codecs."""
    if isinstance(value, Mapping):
        if value.get("id") == "pickle" or value.get("allow_pickle"):
            return True
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_mentions_pickle, value))


def get_numcodec(codec_id: str, config: Config) -> Any:
    import numcodecs
    from numcodecs import registry

    if codec_id == "pickle" or _mentions_pickle(config):
        raise PickleCodecDisabledError(_PICKLE)
    if codec_id not in registry.codec_registry and codec_id not in registry.entries:
        raise UnknownCodecError(
            f"codec {codec_id!r} is not available: install and import the package that provides it, "
            "or pass its class to blazarr.codecs.register_codec"
        )
    numbers = {key: int(config[key]) for key in ("level", "elementsize") if _is_numeral(config.get(key))}
    try:
        codec = numcodecs.get_codec({**config, **numbers, "id": codec_id})
    except ImportError as error:
        raise UnknownCodecError(f"codec {codec_id!r} is not available: {error}") from error
    if isinstance(codec, getattr(numcodecs, "Pickle", ())):  # numcodecs 0.19 is to drop it
        raise PickleCodecDisabledError(_PICKLE)
    return codec


def _is_numeral(value: Any) -> bool:
    """netCDF writes numbers as strings."""
    return isinstance(value, str) and value.isdecimal()


def with_defaults(codec_id: str, config: Config, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Fill in the settings that zarr-python takes from the data type."""
    given = {key: value for key, value in config.items() if key != "id"}
    if codec_id == "shuffle" and given.get("elementsize") is None:
        given["elementsize"] = dtype.itemsize
    elif codec_id in ("delta", "fixedscaleoffset", "quantize") and given.get("dtype") is None:
        given["dtype"] = dtype.str
    elif codec_id == "astype" and given.get("decode_dtype") is None:
        given["decode_dtype"] = dtype.str
    return given


def in_byte_order(codec_id: str, config: Config, order: Literal["<", "="]) -> Config:
    """A v3 filter works on values, so the byte order of the types in its settings means nothing."""
    if not conversion(codec_id, config):
        return config
    types = {key: np.dtype(config[key]) for key in _TYPE_SETTINGS if config.get(key)}
    return {**config, **{key: dtype.newbyteorder(order).str for key, dtype in types.items()}}


def conversion(codec_id: str, config: Config) -> tuple[np.dtype[Any], np.dtype[Any]] | None:
    """The types that a numcodecs filter turns from and into, if it works item by item."""
    if codec_id == "astype":
        return np.dtype(config["decode_dtype"]), np.dtype(config["encode_dtype"])
    if codec_id in ("delta", "fixedscaleoffset", "quantize", "categorize"):
        default = "u1" if codec_id == "categorize" else config["dtype"]
        return np.dtype(config["dtype"]), np.dtype(config.get("astype") or default)
    return None
