"""What the tools are given: settings, and sizes, shapes and compressors as people type them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from blazarr.codecs import BloscCodec, GzipCodec, ZstdCodec
from blazarr.config import Settings, current

# Is told what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, float, float], None]

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_COMPRESSORS = "none, zstd[:LEVEL], gzip[:LEVEL] or blosc-NAME[:LEVEL[:SHUFFLE]], such as blosc-lz4:5:shuffle"


def no_progress(what: str, done: float, total: float) -> None:
    pass


def plain_settings() -> Settings:
    """The user's settings, less those that would change what a read gives or keep it in memory."""
    return current()._replace(order="C", read_missing_chunks=True, chunk_cache_bytes=0)


def options_for(place: Any, options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Storage options also serve a second place, if that is a remote URL."""
    return options if isinstance(place, str) and "://" in place.removeprefix("file://") else None


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "256MB" or "1.5GiB"."""
    if found := _SIZE.fullmatch(str(size)):
        number, prefix, binary = found.groups()
        power = " kmgt".index((prefix or " ").lower())
        if nbytes := int(float(number) * (1024 if binary else 1000) ** power):
            return nbytes
    raise ValueError(f"{size!r} is not a size such as 256MB or 2GiB")


def parse_lengths(text: str) -> tuple[int, ...] | dict[str, int]:
    """From "24,10,10" or "time=24,lat=10". -1 spans an axis."""
    items = [item.rpartition("=") for item in text.split(",")]
    try:
        lengths = tuple(int(length) for _, _, length in items)
    except ValueError:
        raise ValueError(f"{text!r} is not a list of whole numbers such as 24,10,10") from None
    if any(length < 1 and length != -1 for length in lengths):
        raise ValueError(f"each length in {text!r} must be positive, or -1 for a whole axis")
    names = [name.strip() for name, _, _ in items]
    if any(names) and not all(names):
        raise ValueError(f"{text!r} must name all of its dimensions or none")
    if any(names) and len(set(names)) < len(names):
        raise ValueError(f"{text!r} names a dimension twice")
    return dict(zip(names, lengths, strict=True)) if any(names) else lengths


def parse_compressor(text: str) -> Any:
    """A codec, or None for "none"."""
    name, *rest = re.sub("^blosc:(?=[a-z])", "blosc-", text.lower()).split(":")
    family, _, cname = name.partition("-")
    try:
        if name == "none" and not rest:
            return None
        if name in ("zstd", "gzip") and len(rest) <= 1:
            codec = ZstdCodec if name == "zstd" else GzipCodec
            return codec(level=int(rest[0])) if rest else codec()
        if family == "blosc" and len(rest) <= 2:
            level, shuffle = int(rest[0]) if rest else 5, rest[1] if len(rest) > 1 else None
            return BloscCodec(cname=cname or "zstd", clevel=level, shuffle=shuffle)
    except ValueError as cause:
        raise ValueError(f"{text!r} is not a valid compressor: {cause}") from None
    raise ValueError(f"{text!r} is not a compressor; give {_COMPRESSORS}")
