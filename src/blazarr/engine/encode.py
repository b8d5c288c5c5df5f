"""Lays the caller's values over what some chunks held, and encodes the result."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from blazarr.buffers import Buffer
from blazarr.codecs.base import Crew, DecodeError, bytes_of
from blazarr.config import Settings
from blazarr.engine import pool, tuning
from blazarr.engine.blocks import Block
from blazarr.engine.decode import Decoder
from blazarr.engine.placement import TwoWay, placement_of, steps_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, open_window
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region
from blazarr.storage.base import Missing

Step: TypeAlias = Callable[[Scratch], Sequence[Buffer | None]]


class Encoder:
    """Encodes the pieces of one region. A chunk that need not be stored comes out as None."""

    def __init__(self, array: StoredArray, settings: Settings, whole: Region, effort: tuning.Effort) -> None:
        self.array, self.settings, self.layout = array, settings, array.layout
        self.keeps_empty = settings.write_empty_chunks or array.keeps_empty_chunks
        # Whether chunks go through `stream` and not `batch`.
        self.streams = array.chain.streams and effort.in_slabs
        threads_each = max(effort.threads // effort.chunk_count, 1)
        self._crew = Crew(threads_each, partial(pool.run, width=effort.threads))
        # Many threads wait on a remote store, but only `threads` of them may compute.
        self._computing: contextlib.AbstractContextManager[Any] = (
            threading.Semaphore(effort.threads) if array.store.remote else contextlib.nullcontext()
        )
        self._constant: list[Buffer | None] | None = None
        self._is_constant = whole.is_constant

    def keeping_empty(self) -> Encoder:
        """The same encoder, for which no chunk comes out as None."""
        twin = copy.copy(self)
        twin.keeps_empty, twin._constant = True, None
        return twin

    def batch(self, region: Region, old: ChunkSource | None, scratch: Scratch) -> Sequence[Buffer | None]:
        """The region's chunks, encoded. They may point into `scratch` or the caller's array."""
        [(_, step)] = self.plan(region, old, sys.maxsize)
        return step(scratch)

    def plan(self, region: Region, old: ChunkSource | None, most: int) -> list[tuple[slice, Step]]:
        """Runs of about `most` of the region's chunks, each with a function that does `batch` for it."""
        layout, edges = self.layout, self.layout.edges
        placed = steps_of(layout, region, most)
        if region.fills(edges):
            if self._is_constant:
                return [(run, partial(self._repeated, region, run.stop - run.start)) for run, _ in placed]
            return [(run, partial(self._step, run.stop - run.start, to, None, None)) for run, to in placed]
        chunks, filled = region.cells(edges), region.filled(edges)
        probes = [first for first, _ in region.reaches(edges, layout.strides)]
        steps: list[tuple[slice, Step]] = []
        for run, placement in placed:
            kept = [place for place, is_filled in enumerate(filled[run]) if not is_filled]
            load_old = partial(self._load_old, old, chunks, run, kept) if kept else None
            steps.append((run, partial(self._step, run.stop - run.start, placement, load_old, probes[run])))
        return steps

    def _repeated(self, region: Region, count: int, scratch: Scratch) -> list[Buffer | None]:
        if self._constant is None:
            placement = placement_of(self.layout, next(region.boxes(self.layout.edges, 1)))
            self._constant = [data and bytes(data) for data in self._step(1, placement, None, None, scratch)]
        return self._constant * count

    def _step(
        self,
        count: int,
        placement: TwoWay,
        load_old: Callable[[Block], None] | None,
        probes: list[int] | None,
        scratch: Scratch,
    ) -> Sequence[Buffer | None]:
        if (block := placement.in_place) is None:
            block = self.layout.new_block(count, scratch)
            if load_old:
                load_old(block)
            placement.load(block)
        return self._encode(block, probes)

    def _load_old(
        self, old: ChunkSource | None, chunks: Sequence[Edges], run: slice, kept: list[int], block: Block
    ) -> None:
        """Put their present values in the chunks of a run that the write does not fill."""
        layout = self.layout
        if old is None:
            layout.blank(block, kept)
            return
        with Scratch() as scratch:
            found = block if len(kept) == len(block) else layout.new_block(len(kept), scratch)
            wanted = list(map(chunks[run].__getitem__, kept))
            if absent := Decoder(self.array, old, wanted, self.settings).all(found):
                layout.blank(found, absent)
            if found is not block:
                block[kept] = found

    def _encode(self, block: Block, probes: list[int] | None) -> Sequence[Buffer | None]:
        with self._computing:
            empty = [] if self.keeps_empty else self.layout.all_fill(block, probes)
            if not any(empty):
                return self.array.chain.encode(block)
            encoded: list[Buffer | None] = []
            for is_empty, run in itertools.groupby(empty):
                chunks = block[len(encoded) :][: len(list(run))]
                encoded += [None] * len(chunks) if is_empty else self.array.chain.encode(chunks)
            return encoded

    def stream(self, region: Region, old: ChunkSource | None, scratch: Scratch) -> Iterator[Buffer] | None:
        """The region's one large chunk, encoded piece by piece. A piece lasts until the next is drawn."""
        slabs = self._slabs(region, old, scratch)
        if not self.keeps_empty:
            blanks = 0
            for values in slabs:
                if not self.layout.all_fill(values[np.newaxis])[0]:
                    break
                blanks += len(values)
            else:
                return None
            blank = np.full(min(blanks, tuning.SLAB_BYTES // values.itemsize + 1), self.layout.fill)
            before = (blank[: blanks - start] for start in range(0, blanks, len(blank) or 1))
            slabs = itertools.chain(before, [values], slabs)
        return self.array.chain.encode_stream(map(bytes_of, slabs), self._crew)

    def _slabs(self, region: Region, old: ChunkSource | None, scratch: Scratch) -> Iterator[Block]:
        """The chunk's new values in stored order, as flat arrays."""
        layout, chunk = self.layout, region.cells(self.layout.edges)[0]
        in_place = placement_of(layout, region).in_place
        if in_place is not None:
            # Files take writes fastest at offsets that are multiples of a large power of two.
            uncopied = self.array.chain.raw and not self.array.store.remote
            nbytes = tuning.UNCOPIED_BYTES if uncopied else tuning.slab_bytes(self.array)
            values, step = in_place.reshape(-1), max(nbytes // layout.dtype.itemsize, 1)
            for start in range(0, len(values), step):
                pool.check()
                yield values[start : start + step]
            return

        slab = layout.slab(tuning.slab_bytes(self.array))
        pieces = {p.cells(slab.edges)[0]: p for p in region.within(chunk, layout.edges).boxes(slab.edges, 1)}
        block = slab.new_block(1, scratch)
        try:
            with contextlib.ExitStack() as stack:
                window = None
                if old is not None and not region.fills(layout.edges):
                    with contextlib.suppress(Missing):
                        encoded = stack.enter_context(contextlib.closing(old.open(chunk)))
                        window = open_window(self.array, encoded, self.settings)
                for cell, start, length in self._slab_places(slab.edges):
                    pool.check()
                    values, piece = block.reshape(-1)[:length], pieces.get(cell)
                    if (
                        piece is None
                        or piece.size < length
                        or not piece.covers(cell, slab.edges, layout.edges)
                    ):
                        if window is None:
                            values[...] = layout.fill
                        else:
                            window.read_into(start, bytes_of(values))
                    if piece is not None:
                        placement_of(slab, piece).load(block)
                    yield values
                if window is not None:
                    window.finish(True)
        except DecodeError as cause:
            raise self.array.damaged(chunk, cause) from None

    def _slab_places(self, slab_edges: Edges) -> Iterator[tuple[Edges, int, int]]:
        """Each slab of a chunk in stored order: its cell, its byte offset and its number of elements."""
        layout = self.layout
        along = [range(0, layout.edges[axis], slab_edges[axis]) for axis in layout.order]
        for stored in itertools.product(*along):
            corner = [stored[layout.order.index(axis)] for axis in range(len(stored))]
            length = 1
            for at, edge, end in zip(corner, slab_edges, layout.edges, strict=True):
                length *= min(edge, end - at)
            cell = tuple(map(operator.floordiv, corner, slab_edges))
            yield cell, sum(map(operator.mul, corner, layout.strides)), length
