"""Zstandard (RFC 8878). Writes one frame; reads any run of frames, and ignores what follows them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, cast

import numcodecs
import numcodecs.zstd
import numpy as np
import zstandard

from blazarr.buffers import Buffer, Packed
from blazarr.codecs import zstd_native, zstd_parts
from blazarr.codecs.base import (
    KIB,
    MIB,
    STEP,
    ByteCodec,
    Config,
    Crew,
    DecodeError,
    Payload,
    Ranges,
    Source,
    StreamWindow,
    Window,
    gather,
    integer,
    too_long,
    wrong_size,
)
from blazarr.codecs.zstd_frames import Feed, whole_frames

_LONGEST_BLOCK = 128 * KIB
_WIDEST_WINDOW_LOG = zstandard.WINDOWLOG_MAX

# Up to this size, the chunks of a batch are compressed by one call.
_SMALL = 64 * KIB
# zstd may scribble 32 bytes past a frame's end, so shorter chunks could not prove that they filled a batch.
_TINY = 64
_SENTINEL = bytes.fromhex("9d3c71e5b20f48a6")

_SLICE = 64 * KIB
# What shrinks less than this is mostly literals, which numcodecs' build decodes faster. Matches it does not.
_NOISY_RATIO = 0.6

# Idle contexts. Popping and appending are atomic, so no lock can be left held by a fork.
_decompressors: list[zstandard.ZstdDecompressor] = []
_compressors: dict[tuple[int, bool], list[zstandard.ZstdCompressor]] = {}
_native_contexts: list[zstd_native.Context] = []
_LARGEST_KEPT = 32 * MIB


def _decompressor() -> zstandard.ZstdDecompressor:
    try:
        return _decompressors.pop()
    except IndexError:
        return zstandard.ZstdDecompressor(max_window_size=1 << _WIDEST_WINDOW_LOG)


def _native_context() -> zstd_native.Context:
    try:
        return _native_contexts.pop()
    except IndexError:
        return zstd_native.Context(_WIDEST_WINDOW_LOG)


def _keep(context: Any, idle: list[Any]) -> None:
    if context.memory_size() <= _LARGEST_KEPT:
        idle.append(context)


def _fill(out: memoryview, frames: Buffer) -> bool:
    """Whether the frames decode to exactly the length of `out`: a cut one can swallow the next whole."""
    if zstd_native.AVAILABLE:
        context = _native_context()
        filled = context.fill(out, frames)
        _native_contexts.append(context)
        return filled
    out[-len(_SENTINEL) :] = _SENTINEL  # the wrapper does not say how much it wrote
    try:
        numcodecs.zstd.decompress(frames, out)
    except (RuntimeError, ValueError):
        return False
    return out[-len(_SENTINEL) :] != _SENTINEL


class _Window(StreamWindow):
    best_whole = zstd_native.IS_TESTED

    def __init__(self, source: Source, size: int, verify: bool) -> None:
        super().__init__(size, verify)
        self._source, self._feed = source, Feed(source, size)
        self._frames = self._feed.frames
        self._decode: Callable[[memoryview], int] | None = None

    def read_into(self, start: int, out: memoryview) -> None:
        stored = self._source.size
        if self._decode is None:  # Many windows are read only once.
            self._feed.likely_stop = (start + len(out) + _LONGEST_BLOCK) * stored // self._size
            self._decode = self._begin(whole=self.best_whole and len(out) == self._size)
        else:
            self._feed.likely_stop = stored
        super().read_into(start, out)

    def _begin(self, *, whole: bool) -> Callable[[memoryview], int]:
        stored, request = self._source.size, self._source.request_bytes
        if whole or (zstd_native.AVAILABLE and stored > _NOISY_RATIO * self._size):
            kept = _native_context()
            self._release = partial(_keep, kept, _native_contexts)
            stream = zstd_native.Stream(kept, partial(self._feed.read, request))
            return stream.read_all if whole else stream.readinto
        context: Any = _decompressor()
        self._release = partial(_keep, context, _decompressors)
        reader = context.stream_reader(self._feed, request, read_across_frames=True)
        return cast(Callable[[memoryview], int], reader.readinto)

    def _pull(self, out: memoryview) -> int:
        assert self._decode is not None
        try:
            return self._decode(out)
        except zstandard.ZstdError as error:
            raise DecodeError(str(error)) from error

    def _has_checksum(self) -> bool:
        return self._frames.checksummed

    def finish(self, whole: bool) -> None:
        frames = self._frames
        if frames.done and frames.all_declared and frames.declared != self._size:
            raise wrong_size(frames.declared, self._size)
        super().finish(whole)
        if self._decode is not None:
            self._decode = None
            self._release()


class Zstd(ByteCodec):
    repeats_quickly = True

    def __init__(self, config: Config, payload: Payload) -> None:
        super().__init__(payload)
        self._level = max(-(1 << 17), min(integer(config, "level", 0), zstandard.MAX_COMPRESSION_LEVEL))
        self._checksum = bool(config.get("checksum"))
        self._idle = _compressors.setdefault((self._level, self._checksum), [])
        self.streams = payload.exact
        self.windowed = self.size > STEP
        self._joins = payload.exact and self.size >= _TINY

    def _compressor(self) -> zstandard.ZstdCompressor:
        try:
            return self._idle.pop()
        except IndexError:
            return zstandard.ZstdCompressor(self._level, write_checksum=self._checksum)

    def encode(self, data: Buffer) -> Buffer:
        if len(data) > _LONGEST_BLOCK:
            # This build of the library is a tenth faster on chunks of several blocks.
            return cast(bytes, numcodecs.zstd.compress(data, self._level, self._checksum))
        context = self._compressor()
        encoded = context.compress(data)
        _keep(context, self._idle)
        return encoded

    def encode_batch(self, data: memoryview) -> Sequence[Buffer]:
        count = len(data) // self.size
        if count < 4 or self.size > _SMALL or "multi_compress_to_buffer" not in zstandard.backend_features:
            return super().encode_batch(data)
        segments = np.full((count, 2), self.size, np.uint64)
        segments[:, 0] = np.arange(0, len(data), self.size)
        context: Any = self._compressor()
        frames = context.multi_compress_to_buffer(zstandard.BufferWithSegments(data, segments.tobytes()))
        _keep(context, self._idle)
        return [memoryview(frames[position]) for position in range(count)]

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        level, threads = self._level, crew.share_of(self.size)
        if threads > 1 and zstd_parts.AVAILABLE and level <= zstd_parts.HIGHEST_LEVEL and not self._checksum:
            yield from zstd_parts.frame(level, self.size, pieces, crew)
        else:
            yield from self._stream(pieces, threads)

    def _stream(self, pieces: Iterable[Buffer], threads: int) -> Iterator[Buffer]:
        # With threads, a call hands back about one block. Fed faster than that, finished jobs would pile up.
        step = _SLICE if threads > 1 else MIB
        slices = (memoryview(piece)[at : at + step] for piece in pieces for at in range(0, len(piece), step))
        stream, encoded = self._begin(next(slices, b""), threads)
        yield from filter(None, chain([encoded], map(stream.compress, slices)))
        yield stream.flush()

    def _begin(self, first: Buffer, threads: int) -> tuple[zstandard.ZstdCompressionObj, bytes]:
        """A stream that has taken its first bytes, and what it gave for them."""
        for_level = zstandard.ZstdCompressionParameters.from_level
        options = {"source_size": self.size, "write_checksum": self._checksum, "write_content_size": True}
        if threads > 1:
            # The default job is four windows long, and several are buffered.
            job_size = max(768 * KIB, 1 << for_level(self._level, **options).window_log - 2)
            options |= {"threads": threads, "job_size": job_size}
        context = zstandard.ZstdCompressor(compression_params=for_level(self._level, **options))
        stream = context.compressobj(self.size)
        try:
            return stream, stream.compress(first)
        except zstandard.ZstdError:
            if threads == 1:
                raise
        return self._begin(first, 1)  # The library starts its threads here, and the system may have none.

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        frames, context = whole_frames(data, self.size), _decompressor()

        def pieces() -> Iterator[Buffer]:
            reader = context.stream_reader(frames, read_across_frames=True)
            while piece := reader.read(min(self.size + 1, STEP)):
                yield piece

        decoded = gather(pieces, self.size)
        _keep(context, _decompressors)
        return decoded

    def decode_one(self, data: Buffer, out: memoryview, verify: bool) -> None:
        if zstd_native.AVAILABLE and _fill(out, data):
            return
        context = _decompressor()
        reader = context.stream_reader(whole_frames(data, self.size), read_across_frames=True)
        if (count := reader.readinto(out)) != self.size:
            raise wrong_size(count, self.size)
        if reader.read(1):
            raise too_long(self.size)
        _keep(context, _decompressors)

    def decode_batch(
        self, encoded: Sequence[Buffer], out: memoryview, verify: bool, wanted: Ranges | None = None
    ) -> None:
        if not (self._joins and len(encoded) > 1 and self._decode_joined(Packed.of(encoded), out)):
            super().decode_batch(encoded, out, verify)

    def _decode_joined(self, encoded: Packed, out: memoryview) -> bool:
        """Decode all in one call. False if anything is unusual: the plain route then says what."""
        try:
            length = zstandard.frame_header_size(encoded[0])
            if min(encoded.lengths) <= length:
                return False
            leads = encoded.leads(length)
            if leads == leads[:length] * len(encoded):
                leads = leads[:length]
            kinds = {leads[at : at + length] for at in range(0, len(leads), length)}
            sizes = set(map(zstandard.frame_content_size, kinds))
        except zstandard.ZstdError:
            return False
        return sizes == {self.size} and _fill(out, encoded.joined())

    def window(self, source: Source, verify: bool) -> Window:
        return _Window(source, self.size, verify)
