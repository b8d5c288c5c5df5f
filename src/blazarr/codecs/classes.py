"""The codec classes that users pass and get back. They only describe: a chain does the work."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass, fields
from enum import StrEnum
from typing import Any, ClassVar, Self

from blazarr.errors import ZarrUserWarning
from blazarr.format import CodecSpec
from blazarr.format.array import SHARDING


class BloscShuffle(StrEnum):
    noshuffle = "noshuffle"
    shuffle = "shuffle"
    bitshuffle = "bitshuffle"


class BloscCname(StrEnum):
    lz4 = "lz4"
    lz4hc = "lz4hc"
    blosclz = "blosclz"
    zstd = "zstd"
    snappy = "snappy"
    zlib = "zlib"


class ShardingCodecIndexLocation(StrEnum):
    start = "start"
    end = "end"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "get_config"):
        config = dict(value.get_config())
        return {"name": f"numcodecs.{config.pop('id')}", "configuration": config}
    return value.value if isinstance(value, StrEnum) else value


@dataclass(frozen=True, repr=False)
class Codec:
    _name: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        """The codec as v3 metadata, less any settings that are left to the array's data type."""
        config = {key: _plain(value) for key, value in self._settings().items() if value is not None}
        return CodecSpec(self._name, config).to_dict()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        if data.get("name") != cls._name:
            raise ValueError(f"{cls.__name__} needs the name {cls._name!r}, not {data.get('name')!r}")
        return cls(**(data.get("configuration") or {}))

    def __repr__(self) -> str:
        shown = {key: str(v) if isinstance(v, StrEnum) else v for key, v in self._settings().items()}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def _settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _set(self, key: str, value: Any) -> None:
        object.__setattr__(self, key, value)

    def _check_integer(self, key: str, low: int, high: int) -> None:
        value = getattr(self, key)
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{self._name}: {key} must be an integer, not {value!r}")
        if not low <= value <= high:
            raise ValueError(f"{self._name}: {key} must be from {low} to {high}, not {value}")
        self._set(key, operator.index(value))

    def _check_integers(self, key: str) -> None:
        value = getattr(self, key)
        try:
            self._set(key, tuple(map(operator.index, [value] if isinstance(value, int) else value)))
        except TypeError:
            raise TypeError(f"{self._name}: {key} must be a sequence of integers, not {value!r}") from None

    def _check_choice(self, key: str, choices: Iterable[str]) -> None:
        value = getattr(self, key)
        value = getattr(value, "value", value)  # zarr-python's own enums
        for choice in choices:
            if choice == value:
                return self._set(key, choice)
        raise ValueError(f"{self._name}: {key} must be one of {', '.join(choices)}, not {value!r}")


@dataclass(frozen=True, repr=False, kw_only=True)
class BytesCodec(Codec):
    """Stores values of a fixed size as they are, in the given byte order."""

    _name = "bytes"
    endian: str | None = sys.byteorder

    def __post_init__(self) -> None:
        if self.endian is not None:
            self._check_choice("endian", ("little", "big"))


@dataclass(frozen=True, repr=False, kw_only=True)
class TransposeCodec(Codec):
    """Stores axis `order[i]` of a chunk as axis `i`."""

    _name = "transpose"
    order: Iterable[int]

    def __post_init__(self) -> None:
        self._check_integers("order")


@dataclass(frozen=True, repr=False, kw_only=True)
class ZstdCodec(Codec):
    """Zstandard compression. Level 0 is the library's default."""

    _name = "zstd"
    level: int = 0
    checksum: bool = False

    def __post_init__(self) -> None:
        self._check_integer("level", -(1 << 17), 22)
        if self.checksum not in (True, False):
            raise TypeError(f"zstd: checksum must be True or False, not {self.checksum!r}")
        self._set("checksum", bool(self.checksum))


@dataclass(frozen=True, repr=False, kw_only=True)
class GzipCodec(Codec):
    """gzip compression."""

    _name = "gzip"
    level: int = 5

    def __post_init__(self) -> None:
        self._check_integer("level", 0, 9)


@dataclass(frozen=True, repr=False, kw_only=True)
class BloscCodec(Codec):
    """Blosc compression. `typesize` and `shuffle` default to what suits the array's data type."""

    _name = "blosc"
    typesize: int | None = None
    cname: BloscCname | str = BloscCname.zstd
    clevel: int = 5
    shuffle: BloscShuffle | str | None = None
    blocksize: int = 0

    def __post_init__(self) -> None:
        self._check_choice("cname", BloscCname)
        self._check_integer("clevel", 0, 9)
        self._check_integer("blocksize", 0, (1 << 31) - 1)
        if self.typesize is not None:
            self._check_integer("typesize", 1, (1 << 31) - 1)
        if self.shuffle is not None:
            self._check_choice("shuffle", BloscShuffle)


@dataclass(frozen=True, repr=False)
class Crc32cCodec(Codec):
    """Appends a CRC-32C checksum."""

    _name = "crc32c"


@dataclass(frozen=True, repr=False)
class VLenUTF8Codec(Codec):
    """Stores strings of any length."""

    _name = "vlen-utf8"


@dataclass(frozen=True, repr=False)
class VLenBytesCodec(Codec):
    """Stores byte strings of any length."""

    _name = "vlen-bytes"


@dataclass(frozen=True, repr=False, kw_only=True)
class ShardingCodec(Codec):
    """Stores a grid of inner chunks, each encoded by `codecs`, in one object with an index."""

    _name = SHARDING
    chunk_shape: Iterable[int]
    codecs: Iterable[Any] = (BytesCodec(endian="little"),)
    index_codecs: Iterable[Any] = (BytesCodec(endian="little"), Crc32cCodec())
    index_location: ShardingCodecIndexLocation | str = ShardingCodecIndexLocation.end
    subchunk_write_order: InitVar[str | None] = None

    def __post_init__(self, subchunk_write_order: str | None) -> None:
        self._check_integers("chunk_shape")
        self._check_choice("index_location", ShardingCodecIndexLocation)
        self._set("codecs", tuple(self.codecs))
        self._set("index_codecs", tuple(self.index_codecs))
        if subchunk_write_order not in (None, "unordered"):
            warnings.warn("subchunk_write_order does nothing in blazarr", ZarrUserWarning, stacklevel=3)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        codec = super().from_dict(data)
        for key in ("codecs", "index_codecs"):
            codec._set(key, tuple(map(_as_instance, getattr(codec, key))))
        return codec


def _as_instance(entry: Any) -> Any:
    """What no class can hold stays as it is, and is checked when an array takes it."""
    try:
        return CLASSES[entry["name"]].from_dict(entry) if set(entry) <= {"name", "configuration"} else entry
    except (KeyError, TypeError, ValueError):
        return entry


CLASSES: dict[str, type[Codec]] = {cls._name: cls for cls in Codec.__subclasses__()}
