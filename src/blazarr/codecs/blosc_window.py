"""Parts of a large Blosc chunk, for which only their blocks are fetched and decoded."""

from __future__ import annotations

from bisect import bisect_right

from blazarr.codecs.base import KIB, DecodeError, Source, Window, copy_into, empty, wrong_size
from blazarr.codecs.blosc_format import (
    BIT_SHUFFLED,
    FLAGS_AT,
    HEADER,
    RUN,
    SHUFFLED,
    STORED,
    decompress,
    parse_header,
    table,
)

_FIRST_READ = 4 * KIB  # the header, and the table of a thousand blocks
# Python unshuffles far more slowly than Blosc, so it is given at most this fraction of a block.
_SMALL_SHARE = 1 / 1024


class BloscWindow(Window):
    seekable = True

    def __init__(self, source: Source, size: int) -> None:
        self._source = source
        head = source.read(0, min(_FIRST_READ, source.size))
        self._header = header = parse_header(head, source.size)
        if header.size != size:
            raise wrong_size(header.size, size)
        if header.flags & STORED:
            return
        self.granule = header.blocksize
        lead = HEADER.size + 4 * header.blocks
        self._starts = table(head if lead <= len(head) else source.read(0, lead), header)
        # Blocks written by several threads are stored in the order in which they were finished.
        self._edges = sorted(self._starts)
        if self._edges[0] < lead or self._edges[-1] >= header.stored_size:
            raise DecodeError("a Blosc block offset is outside the chunk")
        self._edges.append(header.stored_size)
        self._recent = ((-1, False), memoryview(b""))
        self._seen: set[int] = set()

    def read_into(self, start: int, out: memoryview) -> None:
        stop, blocksize, size = start + len(out), self.granule, self._header.size
        step = max(RUN, self._source.request_bytes)
        position = start
        while position < stop:
            block, skip = divmod(position, blocksize)
            if self._header.flags & STORED:
                end = min(stop, position + step)
                self._source.read_into(HEADER.size + position, out[position - start : end - start])
            elif skip or stop < min(position + blocksize, size):
                end = min(stop, position - skip + blocksize)
                self._read_part(block, skip, out[position - start : end - start])
            else:
                end = position + max(1, step // blocksize) * blocksize
                if end > stop:
                    end = stop if stop == size else stop - stop % blocksize
                self._decode_blocks(block, out[position - start : end - start])
            position = end

    def _read_part(self, block: int, skip: int, out: memoryview) -> None:
        """For a few values, the block is left shuffled: each byte of theirs is then in a plane of its own."""
        header, stop = self._header, skip + len(out)
        size, width = min(header.blocksize, header.size - block * header.blocksize), header.typesize
        few = len(out) <= _SMALL_SHARE * size and not (skip % width or stop % width or size % width)
        shuffled = few and header.flags & (SHUFFLED | BIT_SHUFFLED) == SHUFFLED
        recent, decoded = self._recent
        if recent != (block, shuffled):
            self._decode_blocks(block, decoded := empty(size), keep_shuffled=shuffled)
            self._recent = (block, shuffled), decoded
        if shuffled:
            for plane in range(width):
                first = (plane * size + skip) // width
                out[plane::width] = decoded[first : first + len(out) // width]
        else:
            copy_into(out, decoded[skip:stop])

    def _decode_blocks(self, first: int, out: memoryview, *, keep_shuffled: bool = False) -> None:
        stop = first - (-len(out) // self.granule)
        starts = self._starts[first:stop]
        low, high = min(starts), self._edges[bisect_right(self._edges, max(starts))]
        lead = self._header.pack(len(out), starts, high - low, -low)
        data = empty(len(lead) + high - low)
        data[: len(lead)] = lead
        if keep_shuffled:
            data[FLAGS_AT] &= ~SHUFFLED
        self._source.read_into(low, data[len(lead) :])
        decompress(data, out)
        self._seen.update(range(first, stop))

    def finish(self, whole: bool) -> None:
        if whole and not self._header.flags & STORED:
            step, size = max(1, RUN // self.granule), self._header.size
            for block in range(len(self._starts)):
                if block not in self._seen:
                    self._decode_blocks(block, empty(min(step * self.granule, size - block * self.granule)))
