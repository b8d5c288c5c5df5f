"""The layouts that are worth trying for some reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from blazarr.indexing import Edges
from blazarr.tools.converting import KEEP, Changes
from blazarr.tools.options import parse_compressor

# In the order in which they are tried, since the budget may end first.
CHUNK_BYTES = (64 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 10)
COMPRESSORS = ("blosc-lz4:5", "zstd:3", "blosc-zstd:3", "none")
_SHARD_BYTES = 64 << 20
# Every reader fetches a shard's whole index.
_CHUNKS_IN_SHARD = 4096


class Layout(NamedTuple):
    chunks: Edges
    shards: Edges | None
    compressor: str = KEEP

    def changes(self) -> Changes:
        compressor = KEEP if self.compressor == KEEP else parse_compressor(self.compressor)
        return Changes(self.chunks, self.shards, compressor, 3 if self.shards else None)


def chunks_touched(shape: Edges, chunks: Edges, read: Edges) -> float:
    """How many chunks a read at a random place touches, on average."""
    count = 1.0
    for length, edge, span in zip(shape, chunks, read, strict=True):
        # With the read starting at each of 0 .. length - span in turn, sum (last chunk - first chunk).
        starts = length - span + 1
        borders = _floor_sum(length, edge) - _floor_sum(span - 1, edge) - _floor_sum(starts, edge)
        count *= 1 + borders / starts
    return count


def _floor_sum(stop: int, edge: int) -> int:
    """The sum of `i // edge` for i below `stop`."""
    whole, rest = divmod(stop, edge)
    return edge * whole * (whole - 1) // 2 + whole * rest


def block_for(shape: Edges, reads: Sequence[Edges], unit: Edges, items: int, most: Edges) -> Edges:
    """From `unit` to about `items`, doubling the axis that most lessens how many blocks the reads touch."""

    def doubled(block: Edges, axis: int) -> Edges:
        step, edge = unit[axis], 2 * block[axis]
        if edge >= most[axis]:
            edge = -(-most[axis] // step) * step
        return (*block[:axis], max(edge, block[axis]), *block[axis + 1 :])

    def merit(each: Edges) -> tuple[float, float]:
        saved = sum(math.log(chunks_touched(shape, block, r) / chunks_touched(shape, each, r)) for r in reads)
        # Where the reads do not care, keep the block compact.
        return round(saved / math.log(math.prod(each) / math.prod(block)), 6), -max(
            new for new, old in zip(each, block, strict=True) if new != old
        )

    block = unit
    while True:
        larger = [doubled(block, axis) for axis in reversed(range(len(shape)))]
        larger = [each for each in larger if math.prod(block) < math.prod(each) <= 1.2 * items]
        if not larger:
            return block
        block = max(larger, key=merit)


def shards_for(shape: Edges, reads: Sequence[Edges], chunks: Edges, itemsize: int) -> Edges | None:
    items = min(_SHARD_BYTES // itemsize, _CHUNKS_IN_SHARD * math.prod(chunks))
    shards = block_for(shape, reads, chunks, items, shape)
    return None if shards == chunks else shards
