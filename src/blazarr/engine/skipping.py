"""Which part of each chunk a read wants, and whether that is so little that decoding only it pays."""

from __future__ import annotations

from collections.abc import Sequence

from blazarr.codecs.base import Ranges, Slots
from blazarr.engine import tuning
from blazarr.engine.grid import Grid
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region


def reaches(array: StoredArray, chunks: Sequence[Edges], regions: Sequence[Region]) -> Ranges | None:
    """The offsets of the first and the last wanted element of each chunk; None if skipping cannot pay."""
    chain, edges, strides = array.chain, array.chunk_shape, array.layout.strides
    least = tuning.WORTH_SKIPPING_IN_BATCH_BYTES if chain.skips_in_batch else _worth_opening(array)
    skips = chain.in_parts or chain.skips_in_batch
    if not skips or chain.nbytes <= least or all(region.fills(edges) for region in regions):
        return None
    if len(regions) == 1:
        return regions[0].reaches(edges, strides)
    found: dict[Edges, tuple[int, ...]] = dict.fromkeys(chunks, ())
    for region in regions:
        for chunk, reach in zip(region.cells(edges), region.reaches(edges, strides), strict=True):
            found[chunk] += reach
    return [(min(offsets), max(offsets)) for offsets in found.values()]


def one_by_one(array: StoredArray, chunks: Sequence[Edges], reaches: Ranges) -> Ranges | None:
    """The bytes to decode of each chunk, if it pays to open each on its own and fetch only those."""
    return _stretches(array, chunks, reaches, _worth_opening(array)) if array.chain.in_parts else None


def _worth_opening(array: StoredArray) -> int:
    if array.chain.raw and not array.store.remote:
        return tuning.WORTH_SKIPPING_LOCAL_RAW_BYTES
    # A codec that skips within a batch would be spared only the fetching.
    return tuning.WORTH_SKIPPING_BYTES * (8 if array.chain.skips_in_batch else 1)


def in_batch(array: StoredArray, chunks: Sequence[Edges], reaches: Ranges) -> Ranges | None:
    """The same, if it pays to fetch them whole and let the codec skip."""
    enough = tuning.WORTH_SKIPPING_IN_BATCH_BYTES
    return _stretches(array, chunks, reaches, enough) if array.chain.skips_in_batch else None


def _stretches(array: StoredArray, chunks: Sequence[Edges], reaches: Ranges, enough: int) -> Ranges | None:
    """None unless much of each chunk, on average, lies outside its stretch."""
    most = (array.layout.nbytes - max(enough, array.layout.nbytes // 3)) * len(chunks)
    if length_of(reaches) > most:
        return None
    stretches = [array.stretch(chunk, *reach) for chunk, reach in zip(chunks, reaches, strict=True)]
    return stretches if length_of(stretches) <= most else None


def inner_chunks(array: StoredArray, chunks: Sequence[Edges], regions: Sequence[Region]) -> Slots | None:
    """Those that are touched, if each chunk is a shard itself: inside another, or under a compressor."""
    sharding = array.chain.unfiltered_sharding
    if sharding is None or all(region.fills(array.chunk_shape) for region in regions):
        return None
    found: dict[Edges, set[int]] = {chunk: set() for chunk in chunks}
    grid = Grid(sharding.counts)
    for region in regions:
        inner = region.cells(sharding.inner.shape)
        for chunk, slot in zip(grid.objects_of(inner), grid.slots(inner), strict=True):
            found[chunk].add(slot)
    return list(map(sorted, found.values()))


def length_of(ranges: Ranges) -> int:
    return sum([stop - start for start, stop in ranges])
