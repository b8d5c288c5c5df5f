"""Whether a read wants so little of each chunk that decoding only a stretch pays, and which stretch."""

from __future__ import annotations

from blazarr.engine import tuning
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region, Span


def pays_one_by_one(array: StoredArray, regions: list[Region]) -> bool:
    """Each chunk is then opened on its own, and only its stretch is fetched."""
    # A codec that skips within a batch would be spared only the fetching.
    enough = tuning.WORTH_SKIPPING_BYTES * (8 if array.chain.skips_in_batch else 1)
    return (array.chain.raw or array.chain.windowed) and _leave(array, regions, enough)


def pays_in_batch(array: StoredArray, regions: list[Region]) -> bool:
    return array.chain.skips_in_batch and _leave(array, regions, tuning.WORTH_SKIPPING_IN_BATCH_BYTES)


def _leave(array: StoredArray, regions: list[Region], enough: int) -> bool:
    """Whether much of each chunk lies before or after all that each region wants of it."""
    most = array.layout.nbytes - max(enough, array.layout.nbytes // 3)
    return most >= 0 and len(regions) <= 2 and all(_spanned(array, region) <= most for region in regions)


def _spanned(array: StoredArray, region: Region) -> int:
    """The bytes from the first to the last wanted element of a chunk, on average."""
    edges, strides, spanned = array.chunk_shape, array.layout.strides, 0
    for part in region.parts:
        cells = part.cell_count(edges)
        if isinstance(part, Span):
            steps = (part.count - cells) * part.step
            if not array.chain.raw and part.last + 1 == array.shape[part.axis]:
                steps += -(part.last + 1) % edges[part.axis]  # a full read checks the padding too
            spanned += steps * strides[part.axis] // cells
        elif part.count > cells:
            spanned += sum((edges[axis] - 1) * strides[axis] for axis in part.axes)
    return spanned


def reaches(array: StoredArray, chunks: list[Edges], regions: list[Region]) -> list[tuple[int, int]]:
    """The offsets of the first and the last wanted element of each chunk."""
    edges, strides = array.chunk_shape, array.layout.strides
    if len(regions) == 1:
        return regions[0].reaches(edges, strides)
    found: dict[Edges, tuple[int, ...]] = dict.fromkeys(chunks, ())
    for region in regions:
        for chunk, reach in zip(region.cells(edges), region.reaches(edges, strides), strict=True):
            found[chunk] += reach
    return [(min(offsets), max(offsets)) for offsets in found.values()]
