"""A band: uncompressed chunks that lie side by side in the result, and are read a slab of each at a time.

A step then fills one unbroken stretch of the result while its fresh pages are in the processor's cache.
Chunk by chunk, each page would come from memory again for every chunk that shares it. A plane through
many chunks takes one step, and not one for each.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial

from blazarr.codecs.base import bytes_of
from blazarr.engine import pool, tuning
from blazarr.engine.blocks import Layout
from blazarr.engine.effort import Effort
from blazarr.engine.placement import Placement, steps_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Encoded, Located
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Region, Span

_FEW_SLABS = 8


def chunks_at_once(array: StoredArray, region: Region, effort: Effort) -> int:
    """How many of the region's chunks to read as one band; 1 if that does not pay."""
    layout, edges = array.layout, array.chunk_shape
    if not (array.chain.raw and array.store.reads_freely) or layout.nbytes <= 4 * tuning.BAND_SLAB_BYTES:
        return 1
    in_order = layout.order == tuple(range(len(edges))) and region.array.flags.c_contiguous
    slab = layout.slab(tuning.BAND_SLAB_BYTES)
    if not (in_order and all(type(part) is Span for part in region.parts) and _pays(layout, slab, region)):
        return 1
    uncut = itertools.takewhile(lambda axis: slab.edges[axis] == edges[axis], reversed(layout.order))
    abreast = math.prod([region.parts[axis].cell_count(edges) for axis in uncut])
    wanted = min(abreast, tuning.RAW_SLAB_BYTES // tuning.BAND_SLAB_BYTES)
    most = tuning.open_at_once(array, wanted, effort.threads + tuning.SPARE_THREADS)
    return most if most > effort.per_step else 1


def _pays(layout: Layout, slab: Layout, region: Region) -> bool:
    """For much of each chunk, or for few of its slabs; not for a little of many."""
    chunks, few = region.cell_count(layout.edges), min(layout.nbytes // (4 * slab.nbytes), _FEW_SLABS)
    return (
        4 * region.size >= chunks * math.prod(layout.edges) or region.cell_count(slab.edges) <= few * chunks
    )


def read(array: StoredArray, source: ChunkSource, band: Region, threads: int) -> bool:
    """False if a chunk is absent or anything else is unusual, which is left to the read loop."""
    layout, chunks = array.layout, band.cells(array.chunk_shape)

    def read_slabs(located: Located) -> None:
        opened = list(
            map(Encoded, located.readers, itertools.repeat(False), located.offsets, located.lengths)
        )
        pool.run(_steps(layout, opened, band.within(chunks[0], layout.edges)), operator.call, threads)

    return source.attempt(chunks, {layout.nbytes}, read_slabs)


def _steps(layout: Layout, opened: list[Encoded], band: Region) -> Iterator[Callable[[], None]]:
    """Counted from the first chunk's corner, the cells of a grid of slabs belong to each chunk in turn."""
    count = len(opened)
    # No thinner than `width` took them to be, or they would cut an axis that the band runs along.
    slab = layout.slab(max(tuning.RAW_SLAB_BYTES // count, tuning.BAND_SLAB_BYTES))
    weights = [
        part * stride if part < edge else 0
        for part, edge, stride in zip(slab.edges, layout.edges, layout.strides, strict=True)
    ]

    def step(reads: list[tuple[Encoded, int, tuple[int, int]]], placement: Placement) -> None:
        with Scratch() as scratch:
            block = slab.new_block(len(reads), scratch) if placement.in_place is None else placement.in_place
            out, itemsize = bytes_of(block), slab.dtype.itemsize
            for at, (encoded, start, (first, last)) in zip(itertools.count(0, slab.nbytes), reads):
                encoded.read_raw(start + first, out[at + first : at + last + itemsize], layout.nbytes)
            if placement.in_place is None:
                placement.unload(block)

    for batch in band.boxes(slab.edges, count * tuning.STEPS_IN_BATCH):
        starts = [sum(map(operator.mul, cell, weights)) for cell in batch.cells(slab.edges)]
        reads = list(zip(itertools.cycle(opened), starts, batch.reaches(slab.edges, slab.strides)))
        yield from [partial(step, reads[run], placement) for run, placement in steps_of(slab, batch, count)]
