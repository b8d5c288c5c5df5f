"""Codecs, with the names and arguments that zarr-python gives them."""

from importlib import import_module
from typing import TYPE_CHECKING

from blazarr.codecs.registry import register_codec

__all__ = [
    "BloscCname",
    "BloscCodec",
    "BloscShuffle",
    "BytesCodec",
    "Crc32cCodec",
    "GzipCodec",
    "ShardingCodec",
    "ShardingCodecIndexLocation",
    "TransposeCodec",
    "VLenBytesCodec",
    "VLenUTF8Codec",
    "ZstdCodec",
    "register_codec",
]

if TYPE_CHECKING:
    from blazarr.codecs.classes import (
        BloscCname,
        BloscCodec,
        BloscShuffle,
        BytesCodec,
        Crc32cCodec,
        GzipCodec,
        ShardingCodec,
        ShardingCodecIndexLocation,
        TransposeCodec,
        VLenBytesCodec,
        VLenUTF8Codec,
        ZstdCodec,
    )
else:  # Dataclasses are slow to define, and opening, reading and writing need none of these.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.classes"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
