"""What the codecs share: the contract of a bytes-to-bytes stage, and the plain route behind each shortcut."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blazarr.buffers import Buffer, Packed

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Config: TypeAlias = Mapping[str, Any]
Ranges: TypeAlias = Sequence[tuple[int, int]]
# For chunks that are shards themselves, some places in the index of each.
Slots: TypeAlias = Sequence[Sequence[int]]

KIB, MIB = 1 << 10, 1 << 20
# The most that a chunk of strings or other variable-length items may hold before compression.
VARIABLE_LIMIT = 1 << 30
# Decoded bytes taken from a stream at once: few enough to stay in the processor's cache.
STEP = 256 * KIB

_UINT8 = np.dtype(np.uint8)


class DecodeError(Exception):
    """Encoded bytes are damaged. `position` says which chunk of a batch; the engine adds the key."""

    def __init__(self, cause: str, position: int = 0) -> None:
        super().__init__(cause)
        self.position = position


class Payload(NamedTuple):
    """The bytes that a stage is given to encode."""

    size: int
    exact: bool = True  # otherwise `size` is an upper bound
    dtype: np.dtype[Any] = _UINT8  # of the values that they are, or were before shuffling
    shape: tuple[int, ...] = (-1,)


class Crew(NamedTuple):
    """The threads that may encode one large chunk."""

    threads: int
    # `map`, on which the caller's idle threads run up to so many items ahead.
    map: Callable[[Callable[[Any], Any], Iterable[Any], int], Iterator[Any]]

    def share_of(self, size: int) -> int:
        """Each thread buffers a few MiB: together they should stay near a tenth of a chunk of that size."""
        return min(self.threads, max(2, size // (32 * MIB)))


class Source:
    """One encoded chunk, read by range."""

    __slots__ = ()

    request_bytes: int  # how much to read at once when streaming

    @property
    def size(self) -> int:
        raise NotImplementedError

    def read(self, start: int, stop: int) -> Buffer:
        raise NotImplementedError

    def read_into(self, start: int, out: memoryview) -> None:
        data = self.read(start, start + len(out))
        if len(data) != len(out):
            raise cut_short()
        copy_into(out, data)


class Window:
    """Reads parts of one chunk's decoded bytes."""

    seekable = False  # in any order and from many threads; otherwise ascending and from one
    granule = 1  # decoded bytes that come as one piece anyway
    best_whole = False  # one read of all its bytes is faster than several

    def read_into(self, start: int, out: memoryview) -> None:
        raise NotImplementedError

    def finish(self, whole: bool) -> None:
        """Check checksums and, if `whole`, decode and check the rest."""


class DecodedWindow(Window):
    """The plain route: the chunk has been decoded whole."""

    seekable = True

    def __init__(self, decoded: memoryview) -> None:
        self._decoded = decoded

    def read_into(self, start: int, out: memoryview) -> None:
        copy_into(out, self._decoded[start : start + len(out)])


class StreamWindow(Window):
    """A window on a codec that can only be decoded from its start."""

    def __init__(self, size: int, verify: bool) -> None:
        self._size, self._verify, self._position = size, verify, 0

    def _pull(self, out: memoryview) -> int:
        """Decode some bytes into `out` and count them: none only at the sound end of the stream."""
        raise NotImplementedError

    def _has_checksum(self) -> bool:
        return True

    def read_into(self, start: int, out: memoryview) -> None:
        if start < self._position:
            raise ValueError("a stream must be read in ascending order")
        if start > self._position:
            scratch = empty(min(STEP, start - self._position))
            while start > self._position:
                self._fill(scratch[: start - self._position])
        self._fill(out)

    def _fill(self, out: memoryview) -> None:
        while len(out):
            count = self._pull(out)
            if not count:
                raise wrong_size(self._position, self._size)
            self._position += count
            out = out[count:]

    def finish(self, whole: bool) -> None:
        if whole or self._position == self._size or (self._verify and self._has_checksum()):
            self.read_into(self._size, memoryview(b""))
            if self._pull(memoryview(bytearray(1))):
                raise too_long(self._size)


class ByteCodec:
    """A bytes-to-bytes stage. `encode` and `decode` are all that it needs: the rest are shortcuts."""

    overhead: int | None = None  # bytes added, if that is always the same
    windowed = False  # `window` is implemented, and saves work or memory
    quick = False  # it decodes several GB a second
    repeats_quickly = False  # it decodes repeated bytes about as fast as memory is filled
    encodes_quickly = False  # over a GB a second
    chatters = False  # `encode_batch` makes a call for each chunk, shorter than it takes to wake a thread
    skips_in_batch = False  # `decode_batch` heeds what is wanted
    headroom = 0  # bytes for each chunk that `decode_batch` would like to have in front of them all
    wraps = False  # `wrap_window` is implemented
    streams = False  # `encode_stream` is implemented, and saves time or memory

    def __init__(self, payload: Payload) -> None:
        self.size, self._exact = payload.size, payload.exact

    def bound(self) -> int:
        """No encoder makes more bytes than this."""
        if self.overhead is not None:
            return self.size + self.overhead
        return self.size + self.size // 4 + 4 * KIB

    def encoded(self, payload: Payload) -> Payload:
        """What the next stage is given."""
        if self.overhead == 0:
            return payload
        return Payload(self.bound(), payload.exact and self.overhead is not None)

    def encode(self, data: Buffer) -> Buffer:
        raise NotImplementedError

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        """Decode to at most `size` bytes."""
        raise NotImplementedError

    def encode_batch(self, data: memoryview) -> Sequence[Buffer]:
        """Encode each `size` bytes."""
        size = self.size
        return [self.encode(data[start : start + size]) for start in range(0, len(data), size)]

    def decode_one(self, data: Buffer, out: memoryview, verify: bool) -> None:
        decoded = self.decode(data, verify)
        if len(decoded) != len(out):
            raise wrong_size(len(decoded), len(out))
        copy_into(out, decoded)

    def decode_batch(
        self, encoded: Sequence[Buffer], out: memoryview, verify: bool, wanted: Ranges | None = None
    ) -> None:
        """Decode each chunk to `size` bytes. Those outside its `wanted` range may be left undefined."""
        size, position = self.size, 0
        try:
            for position, data in enumerate(encoded):
                self.decode_one(data, out[position * size : (position + 1) * size], verify)
        except Exception as error:
            raise as_decode_error(error, position) from error

    def decode_each(self, encoded: Sequence[Buffer], verify: bool) -> Packed | Iterator[Buffer]:
        """`decode` of each chunk. One of unknown size may be huge, so it waits until it is drawn."""
        # Where nothing is compressed, `decode` may give views.
        if not self._exact or self.overhead is not None:
            return self._decode_in_turn(encoded, verify)
        self.decode_batch(encoded, out := empty(len(encoded) * self.size), verify)
        return Packed(out, [self.size] * len(encoded))

    def _decode_in_turn(self, encoded: Sequence[Buffer], verify: bool) -> Iterator[Buffer]:
        for position, data in enumerate(encoded):
            try:
                yield self.decode(data, verify)
            except Exception as error:
                raise as_decode_error(error, position) from error

    def window(self, source: Source, verify: bool) -> Window:
        raise NotImplementedError

    def wrap_window(self, inner: Callable[[Source], Window], source: Source, verify: bool) -> Window:
        """Open an earlier stage's window through this one, which leaves the bytes as they are."""
        raise NotImplementedError

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        raise NotImplementedError


class ArrayCodec:
    """An array-to-array stage. `shape`, `dtype` and `fill` describe what it encodes to."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Array
    # Whether other processors may arrive at another `fill`, so that no shard can let it stand for a chunk.
    fill_varies = False

    def encode(self, chunk: Array) -> Array:
        raise NotImplementedError

    def decode(self, chunk: Array) -> Array:
        raise NotImplementedError


class Serializer:
    """An array-to-bytes stage."""

    payload: Payload
    # If its bytes are just the values, what rounds those first.
    roundings: Sequence[ArrayCodec] | None = None
    # Stages that its settings name, but that the chain is to run on its bytes.
    compressors: Sequence[ByteCodec] = ()

    def encode(self, chunk: Array) -> Buffer:
        raise NotImplementedError

    def decode(self, data: Buffer, verify: bool) -> Array:
        """Strings may come as objects, which the caller then casts straight into their place."""
        raise NotImplementedError


def wrong_size(found: int, expected: int) -> DecodeError:
    return DecodeError(f"it decodes to {found} bytes instead of {expected}")


def cut_short() -> DecodeError:
    return DecodeError("it was cut short while being read")


def too_long(limit: int) -> DecodeError:
    return DecodeError(f"it decodes to more than the {limit} bytes that the chunk may hold")


def as_decode_error(error: Exception, position: int = 0) -> DecodeError:
    """Codec libraries report damage with any exception. A warning, or want of memory or stack, is none."""
    if isinstance(error, MemoryError | RecursionError | Warning):
        raise error
    return DecodeError(str(error) or type(error).__name__, position)


def integer(config: Config, key: str, default: int) -> int:
    """A whole-number setting. netCDF writes these as strings."""
    value = config.get(key)
    try:
        return default if value is None else int(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{key} must be an integer, not {value!r}") from None


def empty(size: int) -> memoryview:
    return np.empty(size, _UINT8).data


def bytes_of(array: Array) -> memoryview:
    """The bytes of an array in C order: a view, if it is contiguous."""
    return array.ravel().view(_UINT8).data


def copy_into(out: memoryview, data: Buffer) -> None:
    # NumPy releases the GIL, which is worth a hand-over only for a long copy.
    if len(out) < STEP:
        out[:] = data
    else:
        np.frombuffer(out, _UINT8)[:] = np.frombuffer(data, _UINT8)


def gather(decode: Callable[[], Iterator[Buffer]], limit: int) -> Buffer:
    """Join a stream of unknown length. A long one is measured first, so that a bomb takes little memory."""
    pieces, total = [], 0
    for piece in decode():
        total += len(piece)
        if total > limit:
            raise too_long(limit)
        if total <= 64 * MIB:
            pieces.append(piece)
    return b"".join(pieces if total <= 64 * MIB else decode())
