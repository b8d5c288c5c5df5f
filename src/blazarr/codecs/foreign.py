"""Stages that run numcodecs objects, with the bounds on their output that numcodecs does not set."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from blazarr.buffers import Buffer
from blazarr.codecs.base import (
    MIB,
    STEP,
    VARIABLE_LIMIT,
    Array,
    ArrayCodec,
    ByteCodec,
    Config,
    DecodeError,
    Payload,
    Serializer,
    bytes_of,
    gather,
    too_long,
    wrong_size,
)
from blazarr.codecs.registry import KINDS, PREFIX, conversion, get_numcodec, in_byte_order, with_defaults
from blazarr.codecs.stages import BitRound
from blazarr.format.dtypes import little_endian

_OVERHEADS = {"adler32": 4, "crc32": 4, "crc32c": 4, "fletcher32": 4, "jenkins_lookup3": 4}
_VLEN = ("vlen-array", "vlen-bytes", "vlen-utf8")
_LISTS = ("json2", "msgpack2")
_OBJECT = np.dtype(object)


def _as_bytes(value: Any) -> Buffer:
    if isinstance(value, np.ndarray):
        return bytes_of(value)
    return value if isinstance(value, bytes) else memoryview(value).cast("B")


def _encode(codec_id: str, codec: Any, value: Any) -> Any:
    """A batch is encoded before any of it is stored, and another package's codec may reuse its buffer."""
    encoded = codec.encode(value)
    if PREFIX + codec_id in KINDS or isinstance(encoded, bytes):
        return encoded
    return encoded.copy("K") if isinstance(encoded, np.ndarray) else bytearray(encoded)


def _as_array(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """What a codec returned, as a chunk. Codecs keep the bytes, but seldom the shape or the type."""
    count = math.prod(shape)
    if isinstance(value, np.ndarray) and (value.dtype.hasobject or dtype.hasobject):
        if value.size != count:
            raise DecodeError(f"it decodes to {value.size} items instead of {count}")
        return value.reshape(shape).astype(dtype, copy=False)
    data = _as_bytes(value)
    if len(data) != count * dtype.itemsize:
        raise wrong_size(len(data), count * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def _encoded_payload(codec_id: str, config: Config, given: Payload) -> Payload:
    """What a filter makes of `given`. A tight bound here is what bounds its output when it decodes."""
    if types := conversion(codec_id, config):
        source, target = types
        if not (source.itemsize and target.itemsize) or (given.exact and given.size % source.itemsize):
            raise ValueError(f"{codec_id} cannot read the chunk as {source} and store it as {target}")
        return Payload(given.size // source.itemsize * target.itemsize, given.exact, target)
    if codec_id == "bitround":
        return given
    if codec_id == "packbits":
        return Payload(1 + (given.size + 7) // 8, given.exact)
    if codec_id in _VLEN or codec_id in _LISTS:
        return Payload(VARIABLE_LIMIT, False)
    return Payload(max(VARIABLE_LIMIT, given.size) if given.dtype.hasobject else 16 * given.size + MIB, False)


class Compressor(ByteCodec):
    def __init__(self, codec_id: str, config: Config, payload: Payload) -> None:
        super().__init__(payload)
        self._id, self._config, self._payload = (
            codec_id,
            with_defaults(codec_id, config, payload.dtype),
            payload,
        )
        self._codec = get_numcodec(codec_id, self._config)
        self.overhead = _OVERHEADS.get(codec_id)
        if codec_id == "lz4" and payload.exact and payload.size > self._codec.max_buffer_size:
            raise ValueError(f"LZ4 holds less than 2 GiB, and a chunk has {payload.size} bytes")

    def bound(self) -> int:
        if self.overhead is not None or self._id in ("bz2", "lz4", "lzma"):
            return super().bound()
        return _encoded_payload(self._id, self._config, self._payload).size

    def encode(self, data: Buffer) -> Buffer:
        _, exact, dtype, shape = self._payload
        # Image and floating-point compressors need the values' type and shape.
        if exact and dtype.kind in "biufc" and KINDS.get(PREFIX + self._id) != "compressor":
            values = np.frombuffer(data, dtype).reshape(shape)
        else:
            values = np.frombuffer(data, np.uint8)
        return _as_bytes(_encode(self._id, self._codec, values))

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        if self._id in ("bz2", "lzma"):
            return gather(lambda: self._decode_streams(data), self.size)
        if self._id == "lz4":
            if int.from_bytes(data[:4], "little") > self.size:
                raise too_long(self.size)
        elif len(data) > self.bound():
            raise too_long(self.size)
        if self._id == "fletcher32" and len(data) <= 4:  # numcodecs would read outside the buffer
            raise DecodeError("it is too short to hold its fletcher32 checksum")
        if self._id in _LISTS:
            decoded = _as_bytes(_decode_list(self._codec, data, self.size))
        else:
            # Codecs of other packages may expect `bytes`, as zarr-python gives them.
            decoded = _as_bytes(self._codec.decode(data if PREFIX + self._id in KINDS else bytes(data)))
        if len(decoded) > self.size:
            raise too_long(self.size)
        return decoded

    def decode_one(self, data: Buffer, out: memoryview, verify: bool) -> None:
        if self._id == "lz4" and int.from_bytes(data[:4], "little") == len(out):
            self._codec.decode(data, out)
        else:
            super().decode_one(data, out, verify)

    def _decode_streams(self, data: Buffer) -> Iterator[Buffer]:
        import bz2
        import lzma

        while True:
            stream: Any
            if self._id == "bz2":
                stream, magic = bz2.BZ2Decompressor(), b"BZh"
            else:
                filters = self._codec.filters if self._codec.format == lzma.FORMAT_RAW else None
                stream, magic = lzma.LZMADecompressor(self._codec.format, filters=filters), b"\xfd7zXZ"
            yield stream.decompress(data, STEP)
            while not stream.eof:
                if stream.needs_input:
                    raise DecodeError(f"the {self._id} stream is cut short")
                yield stream.decompress(b"", STEP)
            data = stream.unused_data
            if data[: len(magic)] != magic:
                return


def _decode_list(codec: Any, data: Buffer, limit: int) -> Array:
    """json2 and msgpack2 end with a type and a shape, which numcodecs would allocate unchecked."""
    if codec.codec_id == "json2":
        items = json.loads(str(data, codec.get_config()["encoding"]), strict=False)
    else:
        import msgpack

        items = msgpack.unpackb(data, raw=codec.raw)
    dtype, shape = np.dtype(items[-2]), items[-1]
    if math.prod(map(int, shape)) * dtype.itemsize > limit:
        raise too_long(limit)
    decoded = np.empty(shape, dtype)
    if shape and len(items) - 2 != shape[0]:
        raise DecodeError(f"it lists {len(items) - 2} items instead of {shape[0]}")
    decoded[...] = items[:-2] if shape else items[0]
    return decoded


class Filter(ArrayCodec):
    """A v3 array-to-array codec."""

    def __init__(self, codec_id: str, config: Config, shape: tuple[int, ...], fill: Array) -> None:
        # Some take the values' bytes for another type. Earlier releases kept a big-endian machine's order,
        # so that stays unless the settings can show otherwise.
        native = str(config.get("dtype")).startswith((">", "|")) or PREFIX + codec_id not in KINDS
        fill = fill if native else fill.astype(little_endian(fill.dtype))
        config = with_defaults(codec_id, config, fill.dtype)
        if fill.dtype.byteorder != ">":
            config = in_byte_order(codec_id, config, "=" if fill.dtype.isnative else "<")
        self._id, self._codec, self._decoded = codec_id, get_numcodec(codec_id, config), (shape, fill.dtype)
        count = math.prod(shape)
        if PREFIX + codec_id in KINDS:
            size, _, self.dtype, _ = _encoded_payload(codec_id, config, Payload(count * fill.dtype.itemsize))
            encoded_count = size // self.dtype.itemsize
        else:
            sample = self._codec.encode(np.zeros(shape, fill.dtype))
            sample = sample if isinstance(sample, np.ndarray) else np.frombuffer(sample, np.uint8)
            self.dtype, encoded_count = sample.dtype, sample.size
        self.shape = shape if encoded_count == count else (encoded_count,)
        # As in zarr-python, a shard behind the filter keeps the array's fill value.
        try:
            with np.errstate(all="ignore"):
                self.fill = fill.astype(self.dtype)
        except (TypeError, ValueError):
            self.fill = np.zeros((), self.dtype)
        if fill.dtype.kind == "f" and self.dtype.kind in "iu":  # C does not define a cast that overflows.
            self.fill_varies = not (np.isfinite(fill) and int(fill) == int(self.fill))

    def encode(self, chunk: Array) -> Array:
        chunk = chunk.astype(object if chunk.dtype.kind == "T" else self._decoded[1], order="C", copy=False)
        try:
            return _as_array(_encode(self._id, self._codec, chunk), self.shape, self.dtype)
        except DecodeError:
            raise ValueError(f"filter {self._codec!r} must always give the same number of bytes") from None

    def decode(self, chunk: Array) -> Array:
        encoded = np.ascontiguousarray(chunk, self.dtype if chunk.dtype.hasobject else None)
        return _as_array(self._codec.decode(encoded), *self._decoded)


class Pipeline(Serializer):
    """numcodecs codecs that turn a chunk into bytes: v2's filters, or one v3 array-to-bytes codec."""

    def __init__(
        self,
        configs: Sequence[Config],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        byte_codec: Callable[[str, Config, Payload], ByteCodec],
    ) -> None:
        self._shape, self._dtype = shape, dtype
        self._steps: list[tuple[str, Any, Payload]] = []
        given = _OBJECT if dtype.hasobject else dtype
        payload = Payload(math.prod(shape) * given.itemsize, True, given, shape)
        for config in configs:
            if not (isinstance(config, Mapping) and isinstance(name := config.get("id"), str)):
                raise ValueError(f"a filter must be an object with an id, not {config!r}")
            if KINDS.get(PREFIX + name) == "compressor" and not payload.dtype.hasobject:
                stage = byte_codec(name, config, payload)
                self._steps.append((name, stage, payload))
                payload = stage.encoded(payload)
                continue
            config = with_defaults(name, config, payload.dtype)
            if name == "bitround":  # numcodecs' takes only little-endian floats
                rounding = BitRound(config, payload.shape, np.zeros((), payload.dtype))
                self._steps.append((name, rounding, payload))
                continue
            self._steps.append((name, get_numcodec(name, config), payload))
            _check_input(name, payload.dtype, dtype)
            payload = _encoded_payload(name, config, payload)
        if payload.dtype.hasobject:
            raise ValueError("objects need a filter that stores them, such as vlen-utf8")
        # HDF5's compressors come as v2 filters. Handed on to the chain, they can take its shortcuts.
        while self._steps and isinstance(self._steps[-1][1], ByteCodec):
            _, stage, payload = self._steps.pop()
            self.compressors = [stage, *self.compressors]
        self.payload = payload
        if all(isinstance(codec, BitRound) for _, codec, _ in self._steps):
            self.roundings = [codec for _, codec, _ in self._steps]

    def encode(self, chunk: Array) -> Buffer:
        value: Any = chunk.astype(object if chunk.dtype.hasobject else chunk.dtype, order="C", copy=False)
        for name, codec, _ in self._steps:
            if isinstance(codec, ByteCodec):
                value = np.frombuffer(codec.encode(_as_bytes(value)), np.uint8)
            else:
                value = _encode(name, codec, value.astype(object) if name in _VLEN else value)
        data = _as_bytes(value)
        if len(data) > self.payload.size:
            raise ValueError(f"a chunk of {len(data)} bytes is over the limit of {self.payload.size}")
        return data

    def decode(self, data: Buffer, verify: bool) -> Array:
        if len(data) > self.payload.size or (self.payload.exact and len(data) < self.payload.size):
            raise wrong_size(len(data), self.payload.size)
        value: Any = data
        for name, codec, given in reversed(self._steps):
            if isinstance(codec, ByteCodec):
                value = codec.decode(_as_bytes(value), verify)
            elif name in _LISTS:
                try:
                    value = _decode_list(codec, _as_bytes(value), given.size)
                except RecursionError:  # Only here does the data decide how much stack is needed.
                    raise DecodeError("its lists are nested too deeply") from None
            elif name in _VLEN:
                value = codec.decode(_checked_items(_as_bytes(value), math.prod(self._shape)))
            elif name != "bitround":  # which has nothing to undo
                known = PREFIX + name in KINDS or isinstance(value, np.ndarray)
                value = codec.decode(value if known else bytes(value))
        return _as_array(value, self._shape, _OBJECT if self._dtype.kind == "T" else self._dtype)


def _check_input(name: str, given: np.dtype[Any], declared: np.dtype[Any]) -> None:
    kinds = {"vlen-utf8": "TOU", "vlen-bytes": "OS", "vlen-array": "O"}.get(name)
    if kinds and declared.kind not in kinds:
        raise ValueError(f"{name} cannot store items of type {declared}")
    if given.hasobject and name != "categorize" and KINDS.get(PREFIX + name) in ("filter", "compressor"):
        raise ValueError(f"{name} cannot store objects: a filter such as vlen-utf8 must come first")


def _checked_items(data: Buffer, count: int) -> Buffer:
    """numcodecs allocates as many items as the first four bytes say."""
    if len(data) < 4 + 4 * count:
        raise DecodeError(f"{len(data)} bytes are too few for {count} items")
    if (declared := int.from_bytes(data[:4], "little")) != count:
        raise DecodeError(f"it declares {declared} items instead of {count}")
    return data
