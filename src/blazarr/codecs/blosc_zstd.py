"""Decodes Blosc chunks of small zstd blocks with contexts that are kept.

The library makes a new zstd context for every block, and each asks the processor what it can do. A virtual
machine traps that question, which then takes longer than decoding the block. Encoding is slow enough to hide
it, and the same route would there hold the GIL three times as long.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from itertools import accumulate

from blazarr.buffers import Buffer, Packed
from blazarr.codecs import blosc_format, native, zstd
from blazarr.codecs.base import KIB, MIB, Ranges, empty
from blazarr.codecs.blosc_format import BIT_SHUFFLED, BYTE_SHUFFLED, HEADER, UNSPLIT, Header

_UNSPLIT_ZSTD = 0x80 | UNSPLIT
_SHUFFLED = BYTE_SHUFFLED | BIT_SHUFFLED
_LARGEST_BLOCK = 64 * KIB
_FEWEST_BLOCKS = 4
_MOST_BYTES = 8 * MIB  # the route takes as much memory again
_WORD = struct.Struct("<I")


def _suits(header: Header) -> bool:
    usual = header.flags & ~_SHUFFLED == _UNSPLIT_ZSTD and header.codec_version == 1
    return usual and header.blocksize <= _LARGEST_BLOCK and native.is_virtual()


def _block_lengths(size: int, blocksize: int) -> list[int]:
    whole, rest = divmod(size, blocksize)
    return [blocksize] * whole + [rest] * (rest > 0)


def _interleaved(even: Sequence[Buffer], odd: Sequence[Buffer]) -> list[Buffer]:
    both = [*even, *odd]
    both[::2], both[1::2] = even, odd
    return both


def decompress(data: Buffer, header: Header, out: memoryview) -> None:
    """Decode one chunk, whose header is sound, by the better route."""
    if not (_suits(header) and decode(Packed(memoryview(data), [header.stored_size]), header, None, out)):
        blosc_format.decompress(data, out)


def decode(encoded: Packed, header: Header, wanted: Ranges | None, out: memoryview) -> bool:
    """Decode at least the wanted bytes of chunks that share a sound header. False if it is not done."""
    if not (_suits(header) and len(encoded) * header.blocks >= _FEWEST_BLOCKS and len(out) <= _MOST_BYTES):
        return False
    size, blocksize = header.size, header.blocksize
    wanted = wanted or [(0, size)] * len(encoded)
    taken = [range(low // blocksize, -(-high // blocksize)) for low, high in wanted]
    if (frames := _frames(encoded, header, taken)) is None:
        return False
    whole = len(frames) == len(encoded) * header.blocks
    if whole and not header.flags & (_SHUFFLED if header.typesize > 1 else BIT_SHUFFLED):
        return zstd.fill(out, b"".join(frames))
    if whole and size % blocksize == 0:
        return _unshuffle(frames, header, [0], [len(out)], out)
    places = [at * size + blocks.start * blocksize for at, blocks in enumerate(taken)]
    sizes = [min(blocks.stop * blocksize, size) - blocks.start * blocksize for blocks in taken]
    return _unshuffle(frames, header, places, sizes, out)


def _frames(encoded: Packed, header: Header, taken: list[range]) -> list[Buffer] | None:
    """Some blocks of each chunk, as frames that declare their lengths. None if any is unusual."""
    whole, lengths = encoded.whole, _block_lengths(header.size, header.blocksize)
    openings = [zstd.opening(lengths[0])] * (len(lengths) - 1) + [zstd.opening(lengths[-1])]
    table, word = struct.Struct(f"<{len(lengths)}I"), _WORD.unpack_from
    frames: list[Buffer] = []
    try:
        for start, length, blocks in zip(encoded.starts, encoded.lengths, taken, strict=True):
            chunk = whole[start : start + length]
            offsets = table.unpack_from(chunk, HEADER.size)
            for block in blocks:
                [stored] = word(chunk, offset := offsets[block])
                frame: Buffer = chunk[offset + 4 : offset + 4 + stored]
                if len(frame) != stored:
                    return None
                if stored == lengths[block]:
                    frame = zstd.raw_frame(frame)
                elif frame[: len(openings[block])] != openings[block]:
                    return None
                frames.append(frame)
    except struct.error:
        return None
    return frames


def _unshuffle(
    frames: list[Buffer], header: Header, places: list[int], sizes: list[int], out: memoryview
) -> bool:
    """Fill some stretches of `out` from the frames, which are their blocks.

    More frames go between those, so that each stretch decodes to a Blosc chunk whose blocks did not shrink.
    The library then only unshuffles them.
    """
    kind = header._replace(size=0, stored_size=0)
    fillings = {size: _filling(kind, size) for size in set(sizes)}
    between = [frame for size in sizes for frame in fillings[size][0]]
    *starts, end = accumulate([fillings[size][1] for size in sizes], initial=0)
    room = empty(end)
    return zstd.fill(room, b"".join(_interleaved(between, frames))) and blosc_format.decompress_all(
        room, starts, out, places, sizes
    )


@functools.lru_cache(64)
def _filling(kind: Header, size: int) -> tuple[list[bytes], int]:
    """A frame for all that stands in front of each block in such a chunk; and the chunk's length."""
    lengths = _block_lengths(size, kind.blocksize)
    *starts, end = accumulate([_WORD.size + length for length in lengths], initial=0)
    lead, (first, *others) = kind.pack(size, starts, end), map(_WORD.pack, lengths)
    return list(map(zstd.raw_frame, [lead + first, *others])), len(lead) + end
