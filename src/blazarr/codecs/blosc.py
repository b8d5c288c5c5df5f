"""Blosc 1: a 16-byte header, a table of block offsets, and blocks that decode independently."""

from __future__ import annotations

import ctypes
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc

from blazarr.buffers import Buffer, Packed
from blazarr.codecs.base import (
    KIB,
    MIB,
    ByteCodec,
    Config,
    Crew,
    DecodeError,
    Payload,
    Ranges,
    Source,
    Window,
    copy_into,
    empty,
    integer,
    regroup,
    too_long,
    wrong_size,
)

# Blosc's own thread pool is global, takes a lock, and does not survive a fork.
blosc.use_threads = False

_HEADER = struct.Struct("<BBBBIII")
# The header less its last word; that word, the stored size; and the offset of the first block.
_LEAD = struct.Struct("<12sII")
_STORED, _UNSPLIT = 0x02, 0x10
_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_SMALL = 64 * KIB  # up to this size, the chunks of a batch go through the library in one call
_FIRST_READ = 4 * KIB  # the header, and the table of a thousand blocks
_RUN = MIB  # decoded bytes for each call on a large chunk


class _Header(NamedTuple):
    version: int
    codec_version: int
    flags: int
    typesize: int
    size: int
    blocksize: int
    stored_size: int

    @property
    def blocks(self) -> int:
        return -(-self.size // self.blocksize)

    def pack(self, size: int, starts: Sequence[int], body_size: int) -> bytes:
        """The header and table for `size` bytes of such blocks, which begin at `starts` within the body."""
        flags, blocksize, lead = self.flags, self.blocksize, _HEADER.size + 4 * len(starts)
        if size < blocksize:  # a chunk's short last block, which is never split, now stands alone
            flags, blocksize = flags | _UNSPLIT, size
        header = _HEADER.pack(*self[:2], flags, self.typesize, size, blocksize, lead + body_size)
        return header + struct.pack(f"<{len(starts)}I", *[lead + start for start in starts])


def _parse_header(data: Buffer, stored_size: int) -> _Header:
    """The library trusts the lengths in a header, and would read past a chunk that is cut short."""
    if len(data) < _HEADER.size:
        raise DecodeError(f"{len(data)} bytes are too few for a Blosc header")
    header = _Header._make(_HEADER.unpack_from(data))
    version, _, flags, typesize, size, blocksize, declared = header
    if version != 2:
        raise DecodeError(f"it is not Blosc 1 data (the header's format version is {version})")
    if declared > stored_size:
        raise DecodeError(f"the Blosc header declares {declared} stored bytes, but there are {stored_size}")
    if flags & _STORED:
        sound = declared == _HEADER.size + size
    else:
        sound = 0 < blocksize <= size and _HEADER.size + 8 * header.blocks <= declared
    if not (sound and typesize):
        raise DecodeError("the sizes in the Blosc header contradict each other")
    return header


def _table(data: Buffer, header: _Header) -> tuple[int, ...]:
    return struct.unpack_from(f"<{header.blocks}I", data, _HEADER.size)


def _c_function(name: str, *argument_types: Any) -> Any:
    """Blosc's own function, or None if numcodecs hides it. Its wrappers hold the GIL three times as long."""
    function = None
    with suppress(OSError, AttributeError):
        function = getattr(ctypes.CDLL(blosc.__file__), name)
        function.argtypes = argument_types
    return function


_c_decompress = _c_function("blosc_decompress_ctx", c_void_p, c_void_p, c_size_t, c_int)
_c_get_items = _c_function("blosc_getitem", c_void_p, c_int, c_int, c_void_p)


def _address(data: Buffer) -> int:
    """Where the bytes are, for as long as the caller holds `data`."""
    if memoryview(data).readonly:
        return int(np.frombuffer(data, np.uint8).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def _decompress(data: Buffer, out: memoryview) -> None:
    """`data` has a sound header, which declares as many bytes as `out` has."""
    if _c_decompress is not None and len(out):
        if (result := _c_decompress(_address(data), _address(out), len(out), 1)) != len(out):
            raise DecodeError(f"error during blosc decompression: {result}")
        return
    try:
        blosc.decompress(data, out)
    except (RuntimeError, ValueError) as error:
        raise DecodeError(str(error)) from error


def _decode_each(encoded: Packed, headers: Iterable[_Header], wanted: Ranges, out: memoryview) -> bool:
    """Decode at least the wanted bytes of each chunk, whose header is sound. False if one fails."""
    if not (_c_decompress and _c_get_items):
        return False
    source, target, at = _address(encoded.whole), _address(out), 0
    for start, header, (low, high) in zip(encoded.starts, headers, wanted, strict=True):
        _, _, flags, typesize, size, blocksize, _ = header
        if flags & _STORED and size <= _SMALL:  # not worth handing the GIL over
            out[at : at + size] = encoded.whole[start + _HEADER.size : start + _HEADER.size + size]
        elif (low < blocksize and high > size - blocksize) or size % typesize:
            if _c_decompress(source + start, target + at, size, 1) != size:
                return False
        else:
            first = low // typesize
            items = -(-high // typesize) - first
            if _c_get_items(source + start, first, items, target + at + first * typesize) != items * typesize:
                return False
        at += size
    return True


class _Window(Window):
    seekable = True

    def __init__(self, source: Source, size: int) -> None:
        self._source = source
        head = source.read(0, min(_FIRST_READ, source.size))
        self._header = header = _parse_header(head, source.size)
        if header.size != size:
            raise wrong_size(header.size, size)
        if header.flags & _STORED:
            return
        self.granule = header.blocksize
        lead = _HEADER.size + 4 * header.blocks
        self._starts = _table(head if lead <= len(head) else source.read(0, lead), header)
        # Blocks written by several threads are stored in the order in which they were finished.
        self._edges = sorted(self._starts)
        if self._edges[0] < lead or self._edges[-1] >= header.stored_size:
            raise DecodeError("a Blosc block offset is outside the chunk")
        self._edges.append(header.stored_size)
        self._recent = (-1, memoryview(b""))
        self._unseen = set(range(header.blocks))

    def read_into(self, start: int, out: memoryview) -> None:
        stop, blocksize, size = start + len(out), self.granule, self._header.size
        step = max(_RUN, self._source.request_bytes)
        position = start
        while position < stop:
            block, skip = divmod(position, blocksize)
            if self._header.flags & _STORED:
                end = min(stop, position + step)
                self._source.read_into(_HEADER.size + position, out[position - start : end - start])
            elif skip or stop < min(position + blocksize, size):
                end = min(stop, position - skip + blocksize)
                copy_into(
                    out[position - start : end - start], self._block(block)[skip : skip + end - position]
                )
            else:
                end = position + max(1, step // blocksize) * blocksize
                if end > stop:
                    end = stop if stop == size else stop - stop % blocksize
                self._decode_blocks(block, out[position - start : end - start])
            position = end

    def _block(self, block: int) -> memoryview:
        recent, decoded = self._recent
        if recent != block:
            decoded = empty(min(self.granule, self._header.size - block * self.granule))
            self._decode_blocks(block, decoded)
            self._recent = block, decoded
        return decoded

    def _decode_blocks(self, first: int, out: memoryview) -> None:
        stop = first - (-len(out) // self.granule)
        starts = self._starts[first:stop]
        low, high = min(starts), self._edges[bisect_right(self._edges, max(starts))]
        lead = self._header.pack(len(out), [start - low for start in starts], high - low)
        data = empty(len(lead) + high - low)
        data[: len(lead)] = lead
        self._source.read_into(low, data[len(lead) :])
        _decompress(data, out)
        self._unseen.difference_update(range(first, stop))

    def finish(self, whole: bool) -> None:
        if whole and not self._header.flags & _STORED:
            step, size = max(1, _RUN // self.granule), self._header.size
            room = empty(min(step * self.granule, size)) if self._unseen else memoryview(b"")
            for block in sorted(self._unseen):
                if block in self._unseen:
                    self._decode_blocks(block, room[: size - block * self.granule])


class Blosc(ByteCodec):
    quick = skips_in_batch = True

    def __init__(self, config: Config, payload: Payload) -> None:
        super().__init__(payload)
        if payload.exact and payload.size > blosc.MAX_BUFFERSIZE:
            raise ValueError(f"Blosc holds at most 2 GiB, and a chunk has {payload.size} bytes")
        name, shuffle = config.get("cname", "lz4"), config.get("shuffle", 1)
        if name not in blosc.list_compressors():
            raise ValueError(f"cname must be one of {', '.join(blosc.list_compressors())}, not {name!r}")
        shuffle = _SHUFFLES[shuffle] if shuffle in _SHUFFLES else integer(config, "shuffle", 1)
        level, blocksize = integer(config, "clevel", 5), integer(config, "blocksize", 0)
        typesize = integer(config, "typesize", 0) or payload.dtype.itemsize
        if not (-1 <= shuffle <= 2 and 0 <= level <= 9 and 0 <= blocksize < 1 << 31 and typesize > 0):
            raise ValueError(f"shuffle, clevel, blocksize or typesize is out of range in {dict(config)}")
        self._options = (name.encode(), level, shuffle, blocksize, typesize if typesize < 256 else 1)
        self.windowed = self.size > 2 * _SMALL
        # Runs of blocks can be joined only if a block of zeros saves more than a run's table costs.
        joinable = level > 0 and (blocksize == 0 or 16 * KIB <= blocksize <= MIB)
        self.streams = payload.exact and joinable and self.size > 4 * MIB
        self._model: _Header | None = None  # of a long, compressible chunk

    def encode(self, data: Buffer) -> Buffer:
        encoded: bytes = blosc.compress(data, *self._options)
        return encoded

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        """Compress runs of blocks side by side. The table comes first, so all are held until the end."""
        if not self.streams:
            yield from super().encode_stream(pieces, crew)
            return
        model = self._model = self._model or _Header._make(_HEADER.unpack_from(self.encode(bytes(2 * _RUN))))
        groups = regroup(pieces, max(1, _RUN // model.blocksize) * model.blocksize)
        numbered: list[tuple[int, Buffer]] = []
        crew.share(enumerate(groups), lambda group: numbered.append((group[0], self.encode(group[1]))))
        runs = [run for _, run in sorted(numbered)]
        starts: list[int] = []
        bodies, total = [], 0
        if sum(map(len, runs)) < self.size:
            for run in runs:
                run_starts, body = self._blocks_like(model, run)
                starts += [total + start for start in run_starts]
                bodies.append(body)
                total += len(body)
        if bodies and 4 * len(starts) + total <= self.size:
            yield model.pack(self.size, starts, total)
            yield from bodies
        else:
            yield _HEADER.pack(
                *model._replace(
                    flags=model.flags | _STORED, size=self.size, stored_size=_HEADER.size + self.size
                )
            )
            yield from map(blosc.decompress, runs)

    def _blocks_like(self, model: _Header, run: Buffer) -> tuple[list[int], memoryview]:
        """The offsets and bytes of a run's blocks, in the form that `model` declares."""
        header, padding = _parse_header(run, len(run)), 0
        if (header.flags, header.blocksize) != (model.flags, model.blocksize):
            # The run is short or incompressible. Behind a block of zeros it is neither.
            run, padding = self.encode(bytes(model.blocksize) + blosc.decompress(run)), 1
            header = _parse_header(run, len(run))
        starts = _table(run, header)[padding:]
        low = min(starts)
        return [start - low for start in starts], memoryview(run)[low:]

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        size = _parse_header(data, len(data)).size
        if size > self.size:
            raise too_long(self.size)
        out = empty(size)
        _decompress(data, out)
        return out

    def decode_one(self, data: Buffer, out: memoryview, verify: bool) -> None:
        header = _parse_header(data, len(data))
        if header.size != self.size:
            raise wrong_size(header.size, self.size)
        if header.flags & _STORED:
            copy_into(out, memoryview(data)[_HEADER.size : header.stored_size])
        else:
            _decompress(data, out)

    def decode_batch(
        self, encoded: Sequence[Buffer], out: memoryview, verify: bool, wanted: Ranges | None = None
    ) -> None:
        with suppress(DecodeError, struct.error):  # the plain route says which chunk, and why
            if (wanted or len(encoded) > 1) and self._decode_together(Packed.of(encoded), out, wanted):
                return
        super().decode_batch(encoded, out, verify)

    def _decode_together(self, encoded: Packed, out: memoryview, wanted: Ranges | None) -> bool:
        """Check each kind of header once. False if anything is unusual."""
        size, count = self.size, len(encoded)
        leads = map(_LEAD.unpack_from, repeat(encoded.whole), encoded.starts)
        kinds, stored_sizes, first_blocks = zip(*leads, strict=True)
        if list(stored_sizes) != encoded.lengths or len(out) != count * size:
            return False
        # Of a kind, only the shortest can have too little room for its table.
        by_length = sorted(range(count), key=stored_sizes.__getitem__, reverse=True)
        shortest = dict(zip(map(kinds.__getitem__, by_length), by_length, strict=True))
        headers = {kind: _parse_header(encoded[at], stored_sizes[at]) for kind, at in shortest.items()}
        if any(header.size != size for header in headers.values()):
            return False
        header = headers[kinds[0]]
        alike = len(headers) == 1 and not header.flags & _STORED and set(first_blocks) == {_LEAD.size}
        if alike and header.blocksize == size <= _SMALL:  # as the blocks of one chunk
            body, shift = encoded.span(), _LEAD.size - encoded.starts[0]
            lead = header.pack(len(out), [start + shift for start in encoded.starts], len(body))
            _decompress(b"".join((lead, body)), out)
            return True
        return _decode_each(encoded, map(headers.__getitem__, kinds), wanted or [(0, size)] * count, out)

    def window(self, source: Source, verify: bool) -> Window:
        return _Window(source, self.size)
