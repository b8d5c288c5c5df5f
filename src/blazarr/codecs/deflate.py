"""gzip and zlib. libdeflate is fastest but needs whole buffers, so large or unusual chunks are streamed."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import deflate

from blazarr.buffers import Buffer, Packed
from blazarr.codecs import deflate_native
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
    copy_into,
    gather,
    integer,
)

try:
    from isal import isal_zlib as _streaming
except ImportError:  # it has no wheels for some processors
    _streaming = zlib  # type: ignore[misc,unused-ignore]

_StreamError: Any = _streaming.error
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_HEADER, _ZLIB_HEADER = _GZIP_MAGIC + b"\x08\0\0\0\0\0\0\xff", b"\x78\x9c"
_LAST_BLOCK = b"\x03\x00"
# A decompressor copies the input that it leaves over, so it is given little at a time.
_FEED = 64 * KIB


def _inflate(blocks: Iterator[Buffer], gzip: bool) -> Iterator[Buffer]:
    """Decode a zlib stream or a run of gzip members, ignoring what follows."""
    feed = (memoryview(block)[at : at + _FEED] for block in blocks for at in range(0, len(block), _FEED))
    name, data = "gzip" if gzip else "zlib", b""
    while True:
        stream: Any = _streaming.decompressobj(31 if gzip else 15)
        while not stream.eof:
            given = data or next(feed, b"")
            try:
                piece = stream.decompress(given, STEP)
            except _StreamError as error:
                raise DecodeError(f"{name}: {error}") from error
            if not (given or piece or stream.eof):
                raise DecodeError(f"the {name} stream is cut short")
            data = stream.unconsumed_tail
            if piece:
                yield piece
        data = stream.unused_data
        while len(data) < len(_GZIP_MAGIC) and (more := next(feed, None)):
            data += more
        if not (gzip and data.startswith(_GZIP_MAGIC)):
            return


class _Window(StreamWindow):
    def __init__(self, source: Source, size: int, verify: bool, gzip: bool) -> None:
        super().__init__(size, verify)
        step = source.request_bytes
        blocks = (source.read(at, min(at + step, source.size)) for at in range(0, source.size, step))
        self._pieces, self._rest = _inflate(blocks, gzip), memoryview(b"")

    def _pull(self, out: memoryview) -> int:
        rest = self._rest if len(self._rest) else memoryview(next(self._pieces, b""))
        count = min(len(out), len(rest))
        copy_into(out[:count], rest[:count])
        self._rest = rest[count:]
        return count


class Deflate(ByteCodec):
    def __init__(self, config: Config, payload: Payload, *, gzip: bool) -> None:
        super().__init__(payload)
        level = integer(config, "level", 1)
        if not -1 <= level <= 12:
            raise ValueError(f"level must be from 0 to 9, not {level}")
        self._gzip, self._level = gzip, 6 if level < 0 else level
        self._compress: Callable[..., Buffer] = deflate.gzip_compress if gzip else deflate.zlib_compress
        self._decompress: Callable[..., bytearray] = (
            deflate.gzip_decompress if gzip else deflate.zlib_decompress
        )
        self.windowed = self.size > 4 * MIB
        # ISA-L's level 2 packs as tightly as zlib's 1. Above that only zlib streams, at a third of
        # libdeflate's speed, which is worth paying only when much memory is at stake.
        fast = self._level == 1 and _streaming is not zlib
        if fast:  # and it is twice as fast as libdeflate
            self._compress = lambda data, _: _streaming.compress(data, 2, 31 if gzip else 15)
        self._stream: Callable[..., Any] = (
            partial(_streaming.compressobj, 2) if fast else partial(zlib.compressobj, min(level, 9))
        )
        self.streams = payload.exact and self.size > (4 if fast else 128) * MIB

    def encode(self, data: Buffer) -> Buffer:
        return self._compress(data, self._level)

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        """Runs of blocks that each end on a byte boundary can be made side by side, and form one stream."""
        update, checksum = (_streaming.crc32, 0) if self._gzip else (_streaming.adler32, 1)

        def compress(piece: Buffer) -> tuple[Buffer, bytes]:
            stream = self._stream(wbits=-15)
            return piece, stream.compress(piece) + stream.flush(zlib.Z_SYNC_FLUSH)

        yield _GZIP_HEADER if self._gzip else _ZLIB_HEADER
        for piece, blocks in crew.map(compress, pieces, crew.share_of(self.size)):
            checksum = update(piece, checksum)
            yield blocks
        if self._gzip:
            yield _LAST_BLOCK + struct.pack("<II", checksum, self.size & 0xFFFFFFFF)
        else:
            yield _LAST_BLOCK + struct.pack(">I", checksum)

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        # A lone gzip member ends with its decoded size.
        usual = not self._gzip or int.from_bytes(data[-4:], "little") == self.size
        if usual and self._exact and self.size < 1 << 31:
            try:
                decoded = self._decompress(data, self.size)
                if len(decoded) == self.size:
                    return decoded
            except (deflate.DeflateError, ValueError):
                pass  # libdeflate gives no cause, and stops after the first member
        return gather(lambda: _inflate(iter([data]), self._gzip), self.size)

    def decode_batch(
        self, encoded: Sequence[Buffer], out: memoryview, verify: bool, wanted: Ranges | None = None
    ) -> None:
        direct = deflate_native.AVAILABLE and self._exact
        if not (direct and deflate_native.fill(out, Packed.of(encoded), self.size, gzip=self._gzip)):
            super().decode_batch(encoded, out, verify)

    def window(self, source: Source, verify: bool) -> Window:
        return _Window(source, self.size, verify, self._gzip)
