"""Parts of a large Blosc chunk, for which only their blocks are fetched and decoded."""

from __future__ import annotations

from bisect import bisect_right

from blazarr.codecs.base import KIB, DecodeError, Source, Window, copy_into, empty, wrong_size
from blazarr.codecs.blosc_format import HEADER, RUN, STORED, decompress, parse_header, table

_FIRST_READ = 4 * KIB  # the header, and the table of a thousand blocks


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
        self._recent = (-1, memoryview(b""))
        self._unseen = set(range(header.blocks))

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
        decompress(data, out)
        self._unseen.difference_update(range(first, stop))

    def finish(self, whole: bool) -> None:
        if whole and not self._header.flags & STORED:
            step, size = max(1, RUN // self.granule), self._header.size
            room = empty(min(step * self.granule, size)) if self._unseen else memoryview(b"")
            for block in sorted(self._unseen):
                if block in self._unseen:
                    self._decode_blocks(block, room[: size - block * self.granule])
