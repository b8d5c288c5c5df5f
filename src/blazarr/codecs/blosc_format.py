"""Blosc 1: a 16-byte header, a table of block offsets, and blocks that decode independently."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from ctypes import c_int, c_size_t, c_void_p
from operator import sub
from typing import NamedTuple

import numpy as np
from numcodecs import blosc

from blazarr.buffers import Buffer, Packed
from blazarr.codecs import native
from blazarr.codecs.base import KIB, MIB, DecodeError, Ranges

# Blosc's own thread pool is global, takes a lock, and does not survive a fork.
blosc.use_threads = False

HEADER = struct.Struct("<BBBBIII")
# The header less its last word; that word, the stored size; and the offset of the first block.
LEAD = np.dtype([("kind", "V12"), ("stored_size", "<u4"), ("first_block", "<u4")])
FLAGS_AT = 2
SHUFFLED, STORED, BIT_SHUFFLED, _UNSPLIT = 0x01, 0x02, 0x04, 0x10
# A block is split into one stream for each byte of an item, if they are so few and so long.
_MOST_SPLITS, _LEAST_SPLIT = 16, 128
SMALL = 64 * KIB  # up to this size, it pays to copy the chunks of a batch to make one call of the library
RUN = MIB  # decoded bytes for each call on a large chunk


class Header(NamedTuple):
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

    def pack(self, size: int, starts: Sequence[int], body_size: int, shift: int = 0) -> bytes:
        """The header and table for `size` bytes of such blocks, at `starts` + `shift` in the body."""
        flags, blocksize, lead = self.flags, self.blocksize, HEADER.size + 4 * len(starts)
        if size < blocksize:  # a chunk's short last block, which is never split, now stands alone
            flags, blocksize = flags | _UNSPLIT, size
        header = HEADER.pack(*self[:2], flags, self.typesize, size, blocksize, lead + body_size)
        shift += lead
        return header + struct.pack(f"<{len(starts)}I", *[shift + start for start in starts])


def parse_header(data: Buffer, stored_size: int) -> Header:
    """The library trusts the lengths in a header, and would read past a chunk that is cut short."""
    if len(data) < HEADER.size:
        raise DecodeError(f"{len(data)} bytes are too few for a Blosc header")
    header = Header._make(HEADER.unpack_from(data))
    version, _, flags, typesize, size, blocksize, declared = header
    if version != 2:
        raise DecodeError(f"it is not Blosc 1 data (the header's format version is {version})")
    if declared > stored_size:
        raise DecodeError(f"the Blosc header declares {declared} stored bytes, but there are {stored_size}")
    if flags & STORED:
        sound = declared == HEADER.size + size
    else:
        sound = 0 < blocksize <= size and HEADER.size + 8 * header.blocks <= declared
        # Older builds would leave the end of such a block unwritten.
        if not flags & _UNSPLIT and 0 < typesize <= _MOST_SPLITS and blocksize >= _LEAST_SPLIT * typesize:
            sound = sound and blocksize % typesize == 0
    if not (sound and typesize):
        raise DecodeError("the sizes in the Blosc header contradict each other")
    return header


def table(data: Buffer, header: Header) -> tuple[int, ...]:
    return struct.unpack_from(f"<{header.blocks}I", data, HEADER.size)


def as_one_chunk(encoded: Packed, header: Header) -> Buffer | None:
    """Chunks of one block each, all of that kind, as the blocks of a longer one. None if it does not pay."""
    size, spare = header.size * len(encoded), len(encoded.wider) - len(encoded.whole)
    if spare >= HEADER.size + 4 * len(encoded):
        end = encoded.starts[-1] + encoded.lengths[-1]
        lead = header.pack(size, encoded.starts, end, LEAD.itemsize)
        encoded.wider[spare - len(lead) : spare] = lead
        return encoded.wider[spare - len(lead) : spare + end]
    if header.size > SMALL:
        return None
    body, shift = encoded.span(), LEAD.itemsize - encoded.starts[0]
    return b"".join((header.pack(size, encoded.starts, len(body), shift), body))


def copy_stored(encoded: Packed, out: memoryview) -> bool:
    """Copy chunks that Blosc left uncompressed, without the GIL. False unless they are evenly spaced."""
    gaps = set(map(sub, encoded.starts[1:], encoded.starts))
    if len(gaps) != 1:
        return False
    shape, first = (len(encoded), len(out) // len(encoded)), encoded.starts[0] + HEADER.size
    np.ndarray(shape, np.uint8, out)[...] = np.ndarray(shape, np.uint8, encoded.whole, first, (*gaps, 1))
    return True


_c_decompress = native.function(blosc, "blosc_decompress_ctx", c_int, c_void_p, c_void_p, c_size_t, c_int)
_c_get_items = native.function(blosc, "blosc_getitem", c_int, c_void_p, c_int, c_int, c_void_p)


def decompress(data: Buffer, out: memoryview) -> None:
    """`data` has a sound header, which declares as many bytes as `out` has."""
    if _c_decompress is not None and len(out):
        if (result := _c_decompress(native.address(data), native.address(out), len(out), 1)) != len(out):
            raise DecodeError(f"error during blosc decompression: {result}")
        return
    try:
        blosc.decompress(data, out)
    except (RuntimeError, ValueError) as error:
        raise DecodeError(str(error)) from error


def decode_each(encoded: Packed, headers: Iterable[Header], wanted: Ranges, out: memoryview) -> bool:
    """Decode at least the wanted bytes of each chunk, whose header is sound. False if one fails."""
    if not (_c_decompress and _c_get_items):
        return False
    source, target, at = native.address(encoded.whole), native.address(out), 0
    for start, header, (low, high) in zip(encoded.starts, headers, wanted, strict=True):
        _, _, flags, typesize, size, blocksize, _ = header
        if flags & STORED and high - low <= SMALL:  # not worth handing the GIL over
            out[at + low : at + high] = encoded.whole[start + HEADER.size + low : start + HEADER.size + high]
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
