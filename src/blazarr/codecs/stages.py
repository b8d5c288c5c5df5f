"""Builds the stages of a chain. A codec's library is imported here, when a chain first needs it."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from blazarr.buffers import Buffer
from blazarr.codecs.base import (
    Array,
    ArrayCodec,
    ByteCodec,
    Config,
    Payload,
    Serializer,
    bytes_of,
    integer,
    wrong_size,
)
from blazarr.codecs.registry import PREFIX
from blazarr.format import CodecSpec


def check_keys(config: Config, *known: str) -> None:
    """For codecs that lay values out, a setting that is not understood could mean a misread."""
    if unknown := [key for key in config if key not in known]:
        raise ValueError(f"unknown setting {unknown[0]!r}")


class Transpose(ArrayCodec):
    def __init__(self, config: Config, shape: tuple[int, ...], fill: Array) -> None:
        check_keys(config, "order")
        order, axes = config.get("order"), list(range(len(shape)))
        if order in ("C", "F"):
            order = axes if order == "C" else axes[::-1]
        if not (
            isinstance(order, list | tuple) and all(type(a) is int for a in order) and sorted(order) == axes
        ):
            raise ValueError(f"order must be a permutation of {axes}, not {order!r}")
        self.order = tuple(order)
        self._inverse = tuple(map(self.order.index, axes))
        self.shape, self.dtype, self.fill = tuple(shape[axis] for axis in order), fill.dtype, fill

    def encode(self, chunk: Array) -> Array:
        return chunk.transpose(self.order)

    def decode(self, chunk: Array) -> Array:
        return chunk.transpose(self._inverse)


class BitRound(ArrayCodec):
    """Rounds mantissas to the nearest, ties to even. Types other than NumPy's floats are stored exactly."""

    def __init__(self, config: Config, shape: tuple[int, ...], fill: Array) -> None:
        self.shape, self.dtype, self.fill = shape, fill.dtype, fill
        keep = integer(config, "keepbits", -1)
        if keep < 0:
            raise ValueError(f"keepbits must be zero or more, not {config.get('keepbits')!r}")
        self._dropped = np.finfo(self.dtype).nmant - keep if issubclass(self.dtype.type, np.inexact) else 0

    def encode(self, chunk: Array) -> Array:
        """Takes values of any shape and byte order."""
        if self._dropped <= 0:
            return chunk
        values = chunk.ravel().view(chunk.real.dtype)
        bits = values.view(values.dtype.str.replace("f", "u"))
        rounded = bits >> self._dropped
        rounded &= 1
        rounded += (1 << self._dropped - 1) - 1
        rounded += bits
        rounded &= (1 << 8 * bits.itemsize) - (1 << self._dropped)
        if (is_nan := np.isnan(values)).any():  # rounding could make a number of a NaN
            np.copyto(rounded, bits, where=is_nan)
        return np.reshape(rounded.astype(bits.dtype, copy=False).view(chunk.dtype), chunk.shape)

    def decode(self, chunk: Array) -> Array:
        return chunk


class Bytes(Serializer):
    roundings = ()

    def __init__(self, config: Config, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        check_keys(config, "endian")
        endian = config.get("endian")
        if endian not in (None, "little", "big"):
            raise ValueError(f"endian must be 'little' or 'big', not {endian!r}")
        if dtype.hasobject or not dtype.itemsize:
            raise ValueError(f"items of type {dtype} have no fixed size: use vlen-utf8 or vlen-bytes")
        self._dtype = stored = dtype
        if endian and dtype.itemsize > 1 and not (endian == sys.byteorder and dtype.isnative):
            stored = dtype.newbyteorder("<" if endian == "little" else ">")
        self.payload = Payload(math.prod(shape) * dtype.itemsize, True, stored, shape)

    def encode(self, chunk: Array) -> Buffer:
        return bytes_of(chunk.astype(self.payload.dtype, order="C", copy=False))

    def decode(self, data: Buffer, verify: bool) -> Array:
        size, _, stored, shape = self.payload
        if len(data) != size:
            raise wrong_size(len(data), size)
        return np.frombuffer(data, stored).reshape(shape).astype(self._dtype, copy=False)


def array_codec(spec: CodecSpec, shape: tuple[int, ...], fill: Array) -> ArrayCodec:
    if spec.name == "transpose":
        return Transpose(spec.configuration, shape, fill)
    if spec.name.removeprefix(PREFIX) == "bitround":
        return BitRound(spec.configuration, shape, fill)
    from blazarr.codecs.foreign import Filter

    return Filter(spec.name.removeprefix(PREFIX), spec.configuration, shape, fill)


def serializer(spec: CodecSpec, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Serializer:
    if spec.name in ("bytes", "endian"):
        return Bytes(spec.configuration, shape, dtype)
    from blazarr.codecs.foreign import Pipeline

    if spec.name == "v2_filters":
        return Pipeline(spec.configuration["filters"], shape, dtype, byte_codec)
    return Pipeline([{**spec.configuration, "id": spec.name.removeprefix(PREFIX)}], shape, dtype, byte_codec)


def byte_codec(name: str, config: Config, payload: Payload) -> ByteCodec:
    name = name.removeprefix(PREFIX)
    if name == "zstd":
        from blazarr.codecs.zstd import Zstd

        return Zstd(config, payload)
    if name == "blosc":
        from blazarr.codecs.blosc import Blosc

        return Blosc(config, payload)
    if name in ("gzip", "zlib"):
        from blazarr.codecs.deflate import Deflate

        return Deflate(config, payload, gzip=name == "gzip")
    if name == "crc32c" and config.get("location") in (None, "end"):
        from blazarr.codecs.crc32c import Crc32c

        return Crc32c(payload)
    if name == "shuffle":
        from blazarr.codecs.shuffle import Shuffle

        return Shuffle(config, payload)
    from blazarr.codecs.foreign import Compressor

    return Compressor(name, config, payload)
