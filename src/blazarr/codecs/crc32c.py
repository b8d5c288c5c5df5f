"""CRC-32C, appended as four little-endian bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from google_crc32c import extend

from blazarr.buffers import Buffer
from blazarr.codecs.base import STEP, ByteCodec, Crew, DecodeError, Payload, Source, Window, wrong_size

_TOO_SHORT = "it is too short to hold its crc32c checksum"


def _check(computed: int, trailer: Buffer) -> None:
    if computed != (stored := int.from_bytes(trailer, "little")):
        raise DecodeError(f"the crc32c checksum is {computed:08x}, but {stored:08x} is stored")


class _CheckedSource(Source):
    """A source less its checksum, which is computed as the bytes pass."""

    def __init__(self, source: Source, verify: bool) -> None:
        if source.size < 4:
            raise DecodeError(_TOO_SHORT)
        self.request_bytes = source.request_bytes
        self._source, self._verify = source, verify
        self._crc, self._summed, self._trailer = 0, 0, b""

    @property
    def size(self) -> int:
        return self._source.size - 4

    def read(self, start: int, stop: int) -> Buffer:
        if not self._verify or stop <= self._summed:
            return self._source.read(start, stop)
        self._sum_until(start)
        # The checksum comes with the last bytes, to save a request.
        data = memoryview(self._source.read(start, stop + 4 if stop == self.size else stop))
        data, self._trailer = data[: stop - start], bytes(data[stop - start :])
        self._crc, self._summed = extend(self._crc, data[self._summed - start :]), stop
        return data

    def _sum_until(self, stop: int) -> None:
        while self._summed < stop:
            self.read(self._summed, min(stop, self._summed + self.request_bytes))

    def finish(self) -> None:
        if self._verify:
            self._sum_until(self.size)
            _check(self._crc, self._trailer)


class _CheckedWindow(Window):
    """A window whose source has a checksum to check at the end."""

    def __init__(self, inner: Window, source: _CheckedSource, verify: bool) -> None:
        self._inner, self._source = inner, source
        self.seekable, self.granule = inner.seekable and not verify, inner.granule
        self.best_whole = inner.best_whole

    def read_into(self, start: int, out: memoryview) -> None:
        self._inner.read_into(start, out)

    def finish(self, whole: bool) -> None:
        self._inner.finish(whole)
        self._source.finish()


class _RawWindow(Window):
    seekable = True

    def __init__(self, source: Source) -> None:
        self._source = source

    def read_into(self, start: int, out: memoryview) -> None:
        step = self._source.request_bytes
        for at in range(0, len(out), step):
            self._source.read_into(start + at, out[at : at + step])


class Crc32c(ByteCodec):
    overhead = 4
    quick = repeats_quickly = encodes_quickly = streams = wraps = True

    def __init__(self, payload: Payload) -> None:
        super().__init__(payload)
        self.windowed = self.size > STEP

    def encode(self, data: Buffer) -> Buffer:
        return b"".join((data, extend(0, data).to_bytes(4, "little")))

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        crc = 0
        for piece in pieces:
            crc = extend(crc, piece)
            yield piece
        yield crc.to_bytes(4, "little")

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        if len(data) < 4:
            raise DecodeError(_TOO_SHORT)
        body = memoryview(data)[:-4]
        if verify:
            _check(extend(0, body), data[-4:])
        return body

    def window(self, source: Source, verify: bool) -> Window:
        if source.size != self.size + 4:
            raise wrong_size(max(0, source.size - 4), self.size)
        return self.wrap_window(_RawWindow, source, verify)

    def wrap_window(self, inner: Callable[[Source], Window], source: Source, verify: bool) -> Window:
        checked = _CheckedSource(source, verify)
        return _CheckedWindow(inner(checked), checked, verify)
