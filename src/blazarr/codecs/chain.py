"""A chain of codecs, set up for chunks of one shape and type."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from blazarr.buffers import Buffer, Packed
from blazarr.codecs import stages
from blazarr.codecs.base import (
    MIB,
    Array,
    ArrayCodec,
    ByteCodec,
    Crew,
    DecodedWindow,
    Payload,
    Ranges,
    Serializer,
    Slots,
    Source,
    Window,
    as_decode_error,
    bytes_of,
    empty,
)
from blazarr.codecs.registry import is_lossless, split_codecs
from blazarr.codecs.sharding import Sharding
from blazarr.errors import MetadataValidationError, PickleCodecDisabledError, UnknownCodecError
from blazarr.format import CodecSpec
from blazarr.format.array import SHARDING


def build_chain(
    specs: Sequence[CodecSpec], shape: Sequence[int], dtype: np.dtype[Any], fill: Array, where: str
) -> Chain:
    try:
        return Chain(specs, tuple(shape), np.asarray(fill, dtype))
    except (UnknownCodecError, PickleCodecDisabledError) as error:
        raise type(error)(f"{where}: {error}") from None
    except ValueError as error:
        raise MetadataValidationError(f"{where}: {error}") from error


@contextmanager
def _building(spec: CodecSpec) -> Iterator[None]:
    try:
        yield
    except (UnknownCodecError, PickleCodecDisabledError, RecursionError):
        raise
    except Exception as error:  # a library's constructor may raise anything at a bad setting
        cause = f"the setting {error} is missing" if isinstance(error, KeyError) else error
        name = "filters" if spec.name == "v2_filters" else f"codec {spec.name!r}"
        raise ValueError(f"{name}: {cause}") from error


def _array_codecs(
    specs: Sequence[CodecSpec], shape: tuple[int, ...], fill: Array
) -> tuple[list[ArrayCodec], tuple[int, ...]]:
    """The stages, and the order that their transposes put the axes in."""
    built, order = [], tuple(range(len(shape)))
    for spec in specs:
        with _building(spec):
            built.append(stage := stages.array_codec(spec, shape, fill))
        if isinstance(stage, stages.Transpose) and len(order) == len(shape):
            order = tuple(order[axis] for axis in stage.order)
        shape, fill = stage.shape, stage.fill
    return built, order


def _byte_codecs(serializer: Serializer, specs: Sequence[CodecSpec]) -> tuple[list[ByteCodec], Payload]:
    """The stages after the serializer, and what the last of them gives."""
    built, payload = list(serializer.compressors), serializer.payload
    for stage in built:
        payload = stage.encoded(payload)
    for spec in specs:
        with _building(spec):
            built.append(stage := stages.byte_codec(spec.name, spec.configuration, payload))
            payload = stage.encoded(payload)
    return built, payload


class _Unchanged(ByteCodec):
    """Stands in where a chain has no bytes-to-bytes codec."""

    overhead = 0
    streams = True

    def encode(self, data: Buffer) -> Buffer:
        return data

    def encode_batch(self, data: memoryview) -> Sequence[Buffer]:
        starts = range(0, len(data), self.size)
        return Packed(data, [self.size] * len(starts), starts)

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        return data

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        return iter(pieces)


class Chain:
    """Encodes and decodes batches of chunks. Threads may share it.

    A batch is a C-contiguous array of shape `(n, *stored_shape)` and type `stored_dtype`. In a `flat` chain
    the decompressed bytes are the values, and transposing and swapping them is left to the caller: stored
    axis `i` is chunk axis `order[i]`. It may round them as it encodes, which leaves nothing to undo.
    In any other chain a batch holds the chunks as users see them.
    """

    def __init__(
        self, specs: Sequence[CodecSpec], shape: tuple[int, ...], fill: Array, fill_varies: bool = False
    ) -> None:
        self.specs, self.shape, self.dtype, self.fill = tuple(specs), shape, fill.dtype, fill
        self.nbytes = math.prod(shape) * fill.dtype.itemsize
        filters, serializer, compressors = split_codecs(specs)

        self._filters, order = _array_codecs(filters, shape, fill)
        if self._filters:
            shape, fill = self._filters[-1].shape, self._filters[-1].fill
        changing = [stage for stage in self._filters if not isinstance(stage, stages.Transpose)]
        as_given = tuple(range(len(self.shape)))
        self._serializer: Serializer
        with _building(serializer):
            if serializer.name == SHARDING:
                inner_order = tuple(range(len(shape)))
                fill_varies |= any(stage.fill_varies for stage in changing)
                build = partial(Chain, fill_varies=fill_varies)
                if not changing:  # Moved inside, transposes leave each chunk within the engine's reach.
                    self._filters, shape, order, inner_order = [], self.shape, as_given, order
                self._serializer = Sharding(
                    serializer.configuration, shape, inner_order, fill, build, fill_varies
                )
            else:
                self._serializer = stages.serializer(serializer, shape, fill.dtype)
        codecs, self.encoded = _byte_codecs(self._serializer, compressors)
        self._first, *self._later = codecs or [_Unchanged(self.encoded)]
        # The size of an encoded chunk, with room for what some writers leave after it.
        self.limit = self.encoded.size if self.encoded.exact else 2 * self.encoded.size + MIB

        only_rounded = all(isinstance(stage, stages.BitRound) for stage in changing)
        self.flat = only_rounded and self._serializer.roundings is not None
        self.roundings = [*changing, *(self._serializer.roundings or ())] if self.flat else []
        self.raw = self.flat and not codecs
        self.order = order if self.flat else as_given
        self.stored_shape = shape if self.flat else self.shape
        self.stored_dtype = self._serializer.payload.dtype if self.flat else self.dtype
        self.windowed = self.flat and self._first.windowed and all(codec.wraps for codec in self._later)
        self.in_parts = self.raw or self.windowed  # part of a chunk costs less than all of it
        self.quick = self.flat and all(codec.quick for codec in codecs)
        self.repeats_quickly = self.flat and all(codec.repeats_quickly for codec in codecs)
        self.encodes_quickly = self.flat and all(codec.encodes_quickly for codec in codecs)
        self.skips_in_batch = self.flat and self._first.skips_in_batch
        self.chatters = self.flat and self._first.chatters
        self.headroom = self._first.headroom
        self.streams = self.flat and all(codec.streams for codec in codecs)
        self.lossless: bool = all(map(is_lossless, specs))

        # The sharding codec, if no filter comes before it; and if nothing comes after it either.
        self.unfiltered_sharding: Sharding | None = None
        self.sharding: Sharding | None = None
        self.chunks_inside: tuple[int, ...] | None = None
        if isinstance(self._serializer, Sharding):
            self.lossless &= self._serializer.inner.lossless
            self.unfiltered_sharding = None if self._filters else self._serializer
            self.sharding = None if codecs else self.unfiltered_sharding
            if shape == tuple(self.shape[axis] for axis in order):
                inner = self._serializer.inner.shape
                self.chunks_inside = tuple(inner[order.index(axis)] for axis in range(len(order)))

    def decode_into(
        self,
        encoded: Sequence[Buffer],
        out: Array,
        verify: bool,
        wanted: Ranges | None = None,
        slots: Slots | None = None,
    ) -> None:
        """What lies outside each chunk's `wanted` bytes, or the inner chunks at its `slots`, may be left."""
        if self.flat:
            self._first.decode_batch(self._undo_later(encoded, verify), bytes_of(out), verify, wanted)
            return
        for position, data in enumerate(self.decompress(encoded, verify)):
            try:
                self._decode_one(data, out[position, ...], verify, slots[position] if slots else None)
            except Exception as error:
                raise as_decode_error(error, position) from error

    def _decode_one(self, data: Buffer, out: Array, verify: bool, slots: Sequence[int] | None) -> None:
        if self.unfiltered_sharding:
            self.unfiltered_sharding.decode_into(data, out, verify, slots)
            return
        chunk = self._serializer.decode(data, verify)
        for stage in reversed(self._filters):
            chunk = stage.decode(chunk)
        out[...] = chunk

    def decompress(self, encoded: Sequence[Buffer], verify: bool) -> Iterable[Buffer]:
        """Each chunk as the serializer gave it."""
        return self._first.decode_each(self._undo_later(encoded, verify), verify)

    def compress(self, serialized: Buffer) -> Buffer:
        for codec in (self._first, *self._later):
            serialized = codec.encode(serialized)
        return serialized

    def _undo_later(self, encoded: Sequence[Buffer], verify: bool) -> Sequence[Buffer]:
        for codec in reversed(self._later):
            decoded = codec.decode_each(encoded, verify)
            encoded = decoded if isinstance(decoded, Packed) else list(decoded)
        return encoded

    def encode(self, chunks: Array) -> Sequence[Buffer]:
        """The results may be views of `chunks`."""
        if not self.flat:
            return [self._encode_one(chunks[position, ...]) for position in range(len(chunks))]
        encoded = self._first.encode_batch(self._rounded(bytes_of(chunks)))
        for codec in self._later:
            encoded = list(map(codec.encode, encoded))
        return encoded

    def _rounded(self, data: Buffer) -> memoryview:
        for stage in self.roundings:
            data = bytes_of(stage.encode(np.frombuffer(data, self.stored_dtype)))
        return memoryview(data)

    def _encode_one(self, chunk: Array) -> Buffer:
        for stage in self._filters:
            chunk = stage.encode(chunk)
        return self.compress(self._serializer.encode(chunk))

    def decode_values(self, encoded: Sequence[Buffer], verify: bool) -> Array:
        """Decode to a batch in the chunks' own axis order and type."""
        out = np.empty((len(encoded), *self.stored_shape), self.stored_dtype)
        self.decode_into(encoded, out, verify)
        axes = [1 + self.order.index(axis) for axis in range(len(self.order))]
        return out.transpose(0, *axes).astype(self.dtype, copy=False)

    def encode_values(self, chunks: Array) -> Sequence[Buffer]:
        """Encode a batch in the chunks' own axis order and type."""
        stored = chunks.transpose(0, *[1 + axis for axis in self.order])
        return self.encode(stored.astype(self.stored_dtype, order="C", copy=False))

    def window(self, source: Source, verify: bool) -> Window:
        """Read parts of one chunk of a flat chain."""
        if not self.windowed:
            decoded = empty(self.nbytes)
            encoded = source.read(0, min(source.size, self.limit + 1))
            self._first.decode_batch(self._undo_later([encoded], verify), decoded, verify)
            return DecodedWindow(decoded)
        if not self._later:
            return self._first.window(source, verify)
        opener: Callable[[Source], Window] = partial(self._first.window, verify=verify)
        for codec in self._later:
            opener = partial(codec.wrap_window, opener, verify=verify)
        return opener(source)

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        """Encode one chunk, if the chain `streams`. Unless it is raw, a piece must not change once given."""
        stream = self._first.encode_stream(map(self._rounded, pieces), crew)
        for codec in self._later:
            stream = codec.encode_stream(stream, crew)
        return stream
