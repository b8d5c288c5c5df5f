"""Where a run of zstd frames ends, and what their headers declare."""

from __future__ import annotations

import struct

from blazarr.buffers import Buffer
from blazarr.codecs.base import DecodeError, Source, empty, too_long

MAGIC, _SKIPPABLE = 0xFD2FB528, 0x184D2A50
_LONGEST_HEADER = 18
_FRAME_START, _TWO_WORDS, _BLOCK = struct.Struct("<IB"), struct.Struct("<II"), struct.Struct("<HB")
_TRUNCATED = "the zstd frame is cut short"


class Frames:
    """Follows the headers to where the frames end, as the library takes a cut stream for a whole one."""

    def __init__(self, size: int, limit: int) -> None:
        self._size, self._limit, self._in_frame, self._trailer = size, limit, False, 0
        self.end, self.done, self.checksummed = 0, False, False
        self.declared, self.all_declared = 0, True  # the decoded size, by the frames so far

    def follow(self, data: Buffer, base: int, stop: int) -> None:
        """Pass the headers that begin before `stop`. `data` holds them, and starts at `base`."""
        end = self.end
        try:
            while end < stop:
                if self._in_frame:
                    low, high = _BLOCK.unpack_from(data, end - base)
                    is_run = low & 6 == 2
                    end += 4 if is_run else 3 + (low >> 3 | high << 13)
                    if low & 1:
                        end += self._trailer
                        self._in_frame = False
                    continue
                magic, flags = _FRAME_START.unpack_from(data, end - base) if self._size - end > 4 else (0, 0)
                if magic == MAGIC:
                    single_segment = flags >> 5 & 1
                    width = (single_segment, 2, 4, 8)[flags >> 6]
                    end += 6 - single_segment + (0, 1, 2, 4)[flags & 3] + width
                    self.declared += int.from_bytes(data[end - base - width : end - base], "little")
                    self.declared += 256 if width == 2 else 0
                    self.all_declared &= width > 0
                    self._in_frame, self._trailer = True, flags & 4
                    self.checksummed |= bool(flags & 4)
                elif magic & ~15 == _SKIPPABLE:
                    end += 8 + _TWO_WORDS.unpack_from(data, end - base)[1]
                else:
                    self.done = True
                    break
        except struct.error:
            raise DecodeError(_TRUNCATED) from None
        if not end:
            raise DecodeError("it does not start with a zstd frame")
        if end > self._size or (end == self._size and self._in_frame):
            raise DecodeError(_TRUNCATED)
        if self.declared > self._limit:
            raise too_long(self._limit)
        self.end, self.done = end, self.done or end == self._size


def whole_frames(data: Buffer, limit: int) -> Buffer:
    frames = Frames(len(data), limit)
    frames.follow(data, 0, len(data))
    return data if frames.end == len(data) else memoryview(data)[: frames.end]


class Feed:
    """A source as the file that the library reads, ending with the last frame."""

    def __init__(self, source: Source, limit: int) -> None:
        self._source, self._position = source, 0
        self.frames = Frames(source.size, limit)
        self.likely_stop = source.size

    def read(self, count: int) -> Buffer:
        frames, source, start = self.frames, self._source, self._position
        if frames.done and start >= frames.end:
            return b""
        count = min(count, max(self.likely_stop - start, count // 8))
        stop = source.size if source.size - start <= count + _LONGEST_HEADER else start + count
        source.read_into(start, data := empty(min(stop + _LONGEST_HEADER, source.size) - start))
        frames.follow(data, start, stop)
        self._position = min(stop, frames.end)
        return data[: self._position - start]
