"""Which stretch of each chunk a read wants, and whether that is so little that decoding only it pays."""

from __future__ import annotations

from collections.abc import Sequence

from blazarr.codecs.base import Ranges
from blazarr.engine import tuning
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region


def wanted(array: StoredArray, chunks: Sequence[Edges], regions: Sequence[Region]) -> Ranges | None:
    """The bytes from the first to the last wanted element of each chunk; None if skipping cannot pay."""
    chain, edges, strides = array.chain, array.chunk_shape, array.layout.strides
    least = tuning.WORTH_SKIPPING_IN_BATCH_BYTES if chain.skips_in_batch else tuning.WORTH_SKIPPING_BYTES
    skips = chain.raw or chain.windowed or chain.skips_in_batch
    if not skips or chain.nbytes <= least or all(region.fills(edges) for region in regions):
        return None
    if len(regions) == 1:
        reaches = regions[0].reaches(edges, strides)
    else:
        found: dict[Edges, tuple[int, ...]] = dict.fromkeys(chunks, ())
        for region in regions:
            for chunk, reach in zip(region.cells(edges), region.reaches(edges, strides), strict=True):
                found[chunk] += reach
        reaches = [(min(offsets), max(offsets)) for offsets in found.values()]
    return [array.stretch(chunk, *reach) for chunk, reach in zip(chunks, reaches, strict=True)]


def pays_one_by_one(array: StoredArray, stretches: Ranges | None) -> bool:
    """Each chunk is then opened on its own, and only its stretch is fetched."""
    # A codec that skips within a batch would be spared only the fetching.
    enough = tuning.WORTH_SKIPPING_BYTES * (8 if array.chain.skips_in_batch else 1)
    return (array.chain.raw or array.chain.windowed) and _leave(array, stretches, enough)


def pays_in_batch(array: StoredArray, stretches: Ranges | None) -> bool:
    return array.chain.skips_in_batch and _leave(array, stretches, tuning.WORTH_SKIPPING_IN_BATCH_BYTES)


def _leave(array: StoredArray, stretches: Ranges | None, enough: int) -> bool:
    """Whether much of each chunk, on average, lies outside its stretch."""
    if stretches is None:
        return False
    most = array.layout.nbytes - max(enough, array.layout.nbytes // 3)
    return sum([stop - start for start, stop in stretches]) <= most * len(stretches)
