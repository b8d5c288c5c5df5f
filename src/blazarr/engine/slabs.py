"""A large chunk passes through in slabs: stretches of its bytes that are also boxes of its values."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from blazarr.codecs.base import DecodeError, Window, bytes_of
from blazarr.config import Settings
from blazarr.engine import pool, tuning
from blazarr.engine.blocks import Block, Layout
from blazarr.engine.placement import TwoWay, placement_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, open_window
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region, split
from blazarr.storage.base import Missing

T = TypeVar("T")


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
            slab = layout.slab(_bytes_to_read(array, inside, usual, width, source.remote))
            starts = tuple(map(operator.mul, slab.edges, layout.strides))
            slabs = {
                sum(map(operator.mul, pieces[0].cells(slab.edges)[0], starts)): pieces
                for pieces in split(inside, slab.edges, 1)
            }
            steps = (_plan_read(layout, slab, window, start, slabs[start]) for start in sorted(slabs))
            pool.run(_in_batches(steps), operator.call, width)
            window.finish(any(region.covers(chunk, layout.edges, array.shape) for region in regions))
    except DecodeError as cause:
        raise array.damaged(chunk, cause) from None


def _bytes_to_read(array: StoredArray, regions: list[Region], usual: int, width: int, remote: bool) -> int:
    if remote and array.chain.raw and array.layout.nbytes <= tuning.REQUEST_BYTES:
        return array.layout.nbytes
    if remote or (in_place := _stretch(array.layout, regions)[2]) is None:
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
    array: StoredArray, settings: Settings, region: Region, old: ChunkSource | None, scratch: Scratch
) -> Iterator[Block]:
    """The region laid over its chunk, in stored order, as flat arrays. A raw one lasts until the next."""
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

    slab = layout.slab(tuning.slab_bytes(array))
    # A codec may still be at work on the slabs before.
    reused = slab.new_block(1, scratch) if array.chain.raw else None
    try:
        with contextlib.ExitStack() as stack:
            window = None
            if old is not None and not region.fills(layout.edges):
                with contextlib.suppress(Missing):
                    encoded = stack.enter_context(contextlib.closing(old.open(chunk)))
                    window = open_window(array, encoded, settings)
            plan = _plan_write(layout, slab, region.within(chunk, layout.edges))
            for start, length, placement, covered in _in_batches(plan):
                pool.check()
                block = np.empty((1, *slab.stored_shape), slab.dtype) if reused is None else reused
                values = block.reshape(-1)[:length]
                if not covered:
                    if window is None:
                        layout.blank(values[np.newaxis], [0])
                    else:
                        window.read_into(start, bytes_of(values))
                if placement is not None:
                    placement.load(block)
                yield values
            if window is not None:
                window.finish(True)
    except DecodeError as cause:
        raise array.damaged(chunk, cause) from None


def _plan_write(
    layout: Layout, slab: Layout, region: Region
) -> Iterator[tuple[int, int, TwoWay | None, bool]]:
    """Each slab's byte offset and number of elements, what is written to it, and whether that covers it."""
    pieces = {piece.cells(slab.edges)[0]: piece for piece in region.boxes(slab.edges, 1)}
    along = [range(0, layout.edges[axis], slab.edges[axis]) for axis in layout.order]
    for stored in itertools.product(*along):
        corner = [stored[at] for at in layout.stored_at]
        start = sum(map(operator.mul, corner, layout.strides))
        length = math.prod(map(min, slab.edges, map(operator.sub, layout.edges, corner)))
        cell: Edges = tuple(map(operator.floordiv, corner, slab.edges))
        if (piece := pieces.get(cell)) is None:
            yield start, length, None, False
        else:
            yield start, length, placement_of(slab, piece), piece.covers(cell, slab.edges, layout.edges)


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
