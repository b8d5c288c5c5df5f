"""A large chunk passes through in slabs: stretches of its bytes that are also boxes of its values."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from blazarr.codecs.base import DecodeError, Window, bytes_of
from blazarr.config import Settings
from blazarr.engine import paging, pool, sparse, tuning
from blazarr.engine.blocks import Block, Layout
from blazarr.engine.placement import TwoWay, placement_of, steps_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, open_window
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region, split
from blazarr.storage.base import Missing

T = TypeVar("T")
# A slab's byte offset and number of elements, what is written to it, and whether that covers it.
_SlabWrite: TypeAlias = tuple[int, int, TwoWay | None, bool]


def read(
    array: StoredArray, settings: Settings, source: ChunkSource, regions: Sequence[Region], threads: int
) -> None:
    """Read only the wanted stretches of one chunk. Raises `Missing`."""
    layout, chunk = array.layout, regions[0].cells(array.chunk_shape)[0]
    inside = [region.within(chunk, layout.edges) for region in regions]
    try:
        with contextlib.closing(source.open(chunk)) as encoded:
            window = open_window(array, encoded, settings)
            width = 1 if not window.seekable else tuning.REMOTE_SLABS_IN_FLIGHT if source.remote else threads
            usual = max(encoded.request_bytes, tuning.slab_bytes(array), 16 * window.granule)
            may_hop = window.seekable and array.store.reads_freely and len(inside) == 1
            cut = sparse.cheapest(layout, inside[0], window.granule) if may_hop else None
            # With one stretch in each, slabs skip as much.
            if cut and cut.number > inside[0].cell_count(layout.slab(usual).edges):
                steps = sparse.steps(layout, inside[0], cut, sparse.from_window(window))
            else:
                nbytes = _bytes_to_read(array, inside, window, usual, width, source.remote)
                steps = _read_steps(layout, layout.slab(nbytes), window, inside)
            result = regions[0].array
            leaves_idle = width < threads and result.nbytes <= threads * layout.nbytes
            with paging.while_decoding(result) if leaves_idle else contextlib.nullcontext():
                pool.run(_in_batches(steps), operator.call, width)
            window.finish(any(region.covers(chunk, layout.edges, array.shape) for region in regions))
    except DecodeError as cause:
        raise array.damaged(chunk, cause) from None


def _read_steps(
    layout: Layout, slab: Layout, window: Window, regions: list[Region]
) -> Iterator[Callable[[], None]]:
    starts = tuple(map(operator.mul, slab.edges, layout.strides))
    slabs = {
        sum(map(operator.mul, pieces[0].cells(slab.edges)[0], starts)): pieces
        for pieces in split(regions, slab.edges, 1)
    }
    return (_plan_read(layout, slab, window, start, slabs[start]) for start in sorted(slabs))


def _bytes_to_read(
    array: StoredArray, regions: list[Region], window: Window, usual: int, width: int, remote: bool
) -> int:
    whole, in_place = array.layout.nbytes, _stretch(array.layout, regions)[2]
    if remote and array.chain.raw and whole <= tuning.REQUEST_BYTES:
        return whole
    if window.best_whole and in_place is not None and len(in_place) == whole:
        return whole
    if remote or in_place is None:
        return usual
    # Such slabs take no memory, so they need only be enough to even out the threads' load.
    return usual * max(min(len(in_place) // (4 * width), tuning.UNCOPIED_BYTES) // usual, 1)


def _stretch(layout: Layout, regions: list[Region]) -> tuple[int, int, memoryview | None]:
    """Where the wanted bytes of a chunk start and end, and the caller's memory if it lies as they do."""
    bounds = [region.bounds(layout.strides) for region in regions]
    first, end = min(bounds)[0], max([last for _, last in bounds]) + layout.dtype.itemsize
    return first, end, layout.stretch_in_place(regions[0], end - first) if len(regions) == 1 else None


def _plan_read(
    layout: Layout, slab: Layout, window: Window, start: int, regions: list[Region]
) -> Callable[[], None]:
    first, end, in_place = _stretch(layout, regions)
    if in_place is not None:
        return partial(window.read_into, first, in_place)
    placements = [placement_of(slab, region) for region in regions]

    def step() -> None:
        with Scratch() as scratch:
            block = slab.new_block(1, scratch)
            window.read_into(first, bytes_of(block)[first - start : end - start])
            for placement in placements:
                placement.unload(block)

    return step


def new_values(
    array: StoredArray,
    settings: Settings,
    region: Region,
    old: ChunkSource | None,
    scratch: Scratch,
    ahead: pool.Lookahead | None,
) -> Iterator[Block]:
    """The region laid over its chunk, in stored order, as flat arrays. A raw one lasts until the next.

    With `ahead`, which is only for raw chunks, another thread makes the next while this one is stored.
    """
    layout, chunk = array.layout, region.cells(array.chunk_shape)[0]
    in_place = placement_of(layout, region).in_place
    if in_place is not None:
        # Files take writes fastest at offsets that are multiples of a large power of two.
        uncopied = array.chain.raw and not array.store.remote
        nbytes = tuning.UNCOPIED_BYTES if uncopied else tuning.slab_bytes(array)
        values, step = in_place.reshape(-1), max(nbytes // layout.dtype.itemsize, 1)
        for start in range(0, len(values), step):
            pool.check()
            yield values[start : start + step]
        return

    slab, window = layout.slab(tuning.slab_bytes(array)), None
    # A codec may still be at work on the slabs before.
    reused = [slab.new_block(1, scratch) if array.chain.raw else None for _ in range(2 if ahead else 1)]

    def build(task: tuple[_SlabWrite, Block | None]) -> Block:
        pool.check()
        (start, length, placement, covered), block = task
        block = np.empty((1, *slab.stored_shape), slab.dtype) if block is None else block
        values = block.reshape(-1)[:length]
        if not covered:
            if window is None:
                layout.blank(values[np.newaxis], [0])
            else:
                window.read_into(start, bytes_of(values))
        if placement is not None:
            placement.load(block)
        return values

    try:
        with contextlib.ExitStack() as stack:
            if old is not None and not region.fills(layout.edges):
                with contextlib.suppress(Missing):
                    encoded = stack.enter_context(contextlib.closing(old.open(chunk)))
                    window = open_window(array, encoded, settings)
            plan = _plan_write(layout, slab, region.within(chunk, layout.edges))
            tasks = zip(_in_batches(plan), itertools.cycle(reused))
            yield from ahead.map(build, tasks, 1) if ahead else map(build, tasks)
            if window is not None:
                window.finish(True)
    except DecodeError as cause:
        raise array.damaged(chunk, cause) from None


def _plan_write(layout: Layout, slab: Layout, region: Region) -> Iterator[_SlabWrite]:
    ragged = region.lacking_only_padding(slab.edges, layout.edges)
    covered = map(any, itertools.zip_longest(region.filled(slab.edges), ragged))
    touched = zip(region.cells(slab.edges), steps_of(slab, region, 1), covered, strict=True)
    written = {cell: (step[1], is_covered) for cell, step, is_covered in touched}
    along = [range(0, layout.edges[axis], slab.edges[axis]) for axis in layout.order]
    for stored in itertools.product(*along):
        corner = [stored[at] for at in layout.stored_at]
        start = sum(map(operator.mul, corner, layout.strides))
        length = math.prod(map(min, slab.edges, map(operator.sub, layout.edges, corner)))
        cell: Edges = tuple(map(operator.floordiv, corner, slab.edges))
        placement, is_covered = written.get(cell, (None, False))
        yield start, length, placement, is_covered


def unless_empty(layout: Layout, slabs: Iterator[Block]) -> Iterator[Block] | None:
    """The same values, or None if all of them are the fill value."""
    blanks = 0
    for values in slabs:
        if not layout.all_fill(values[np.newaxis])[0]:
            blank = np.full(min(blanks, tuning.SLAB_BYTES // values.itemsize + 1), layout.fill)
            before = (blank[: blanks - start] for start in range(0, blanks, len(blank) or 1))
            return itertools.chain(before, [values], slabs)
        blanks += len(values)
    return None


def _in_batches(plans: Iterator[T]) -> Iterator[T]:
    """Make plans a batch at a time, while the interpreter is in the processor's cache."""
    while batch := list(itertools.islice(plans, tuning.STEPS_IN_BATCH)):
        yield from batch
