"""Lays the caller's values over what some chunks held, and encodes the result."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from blazarr.buffers import Buffer
from blazarr.codecs.base import Crew, Slots, bytes_of
from blazarr.config import Settings
from blazarr.engine import gaps, pool, skipping, slabs, tuning
from blazarr.engine.blocks import Block
from blazarr.engine.decode import Decoder
from blazarr.engine.effort import Effort
from blazarr.engine.nested import InnerShard
from blazarr.engine.placement import TwoWay, steps_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Fetcher
from blazarr.engine.stored import StoredArray
from blazarr.engine.turns import Seats
from blazarr.indexing import Edges, Region
from blazarr.storage.chatter import Chatter


class Step(NamedTuple):
    """A run of the chunks of a batch."""

    run: slice
    placement: TwoWay
    # The chunks that the write does not fill, by their places in the run.
    partial: dict[int, Edges]
    # Where in each chunk the write begins, unless it fills them all.
    probes: list[int] | None
    # The inner chunks that the write touches, if each chunk is a shard itself.
    slots: Slots | None = None


class Encoder:
    """Encodes the pieces of one region. A chunk that need not be stored comes out as None."""

    def __init__(self, array: StoredArray, settings: Settings, whole: Region, effort: Effort) -> None:
        self.array, self.settings, self.layout = array, settings, array.layout
        self.keeps_empty = array.keeps_empty_chunks(settings)
        # Whether chunks go through `stream` and not `encode`.
        self.streams = array.chain.streams and effort.in_slabs
        # Twice a chunk's share of the threads, since a few large chunks seldom take equally long.
        self._threads_each = max(min(2 * effort.threads // effort.chunk_count, effort.threads), 1)
        self._threads = effort.threads
        # An object takes its bytes from one thread at a time, which may leave another free to copy.
        local_raw = self.streams and array.chain.raw and not array.store.remote
        self._copies_ahead = local_raw and whole.cell_count(array.object_shape) < effort.threads
        # Many threads wait on a remote store, but only `threads` of them may compute.
        self._computing: contextlib.AbstractContextManager[Any] = (
            Seats(effort.threads) if array.store.remote else contextlib.nullcontext()
        )
        # A constant is encoded only once.
        corner: tuple[Any, ...] = (*[slice(1)] * whole.array.ndim, ...)
        self._value = whole.array[corner] if whole.is_constant else None
        self._constant: list[Buffer | None] | None = None

    def keeping_empty(self) -> Encoder:
        """The same encoder, for which no chunk comes out as None."""
        twin = copy.copy(self)
        twin.keeps_empty, twin._constant = True, None
        return twin

    def batches(self, region: Region, edges: Edges, most: int) -> Iterator[Region]:
        """`Region.boxes`, with a large constant's faces apart: only filled steps use its one encoding."""
        interior, *faces = [region] if self._value is None else region.peeled(edges)
        # Each face costs a plan and a step.
        pays = interior.size * self.layout.dtype.itemsize >= len(faces) * tuning.STEP_BYTES // 2
        for part in [interior, *faces] if pays else [region]:
            yield from part.boxes(edges, most)

    def plan(self, batch: Region, most: int) -> list[Step]:
        """Steps of about `most` chunks each."""
        layout, edges = self.layout, self.layout.edges
        placed = steps_of(layout, batch, most)
        if batch.fills(edges):
            return [Step(run, placement, {}, None) for run, placement in placed]
        chunks, filled, steps = batch.cells(edges), batch.filled(edges), []
        probes = [first for first, _ in batch.reaches(edges, layout.strides)]
        slots = skipping.inner_chunks(self.array, chunks, [batch])
        for run, placement in placed:
            pairs = enumerate(zip(chunks[run], filled[run], strict=True))
            partial = {place: chunk for place, (chunk, is_filled) in pairs if not is_filled}
            steps.append(Step(run, placement, partial, probes[run], slots and slots[run]))
        return steps

    def encode(self, step: Step, old: Fetcher | None, scratch: Scratch) -> Sequence[Buffer | None]:
        """The step's chunks. They may point into `scratch` or the caller's array."""
        run, placement, partial, probes, slots = step
        count: int = run.stop - run.start
        if self._value is not None and not partial:
            if self._constant is None:
                block = self.layout.new_block(1, scratch)
                block[...] = self._value
                self._constant = [data and bytes(data) for data in self._encode(block, None)]
            return self._constant * count
        if placement.in_place is not None:
            return self._encode(placement.in_place, probes)
        block = self.layout.new_block(count, scratch)
        if partial and slots:
            return self._encode_inner(step, slots, old, block, scratch)
        if partial:
            self._load_old(partial, old, block)
        placement.load(block)
        return self._encode(block, probes)

    def _encode_inner(
        self, step: Step, slots: Slots, old: Fetcher | None, block: Block, scratch: Scratch
    ) -> list[Buffer | None]:
        shards = [InnerShard(self.array, block[place, ...], each) for place, each in enumerate(slots)]
        stored = old(list(step.partial.values()), scratch) if old else [None] * len(step.partial)
        for (place, chunk), data in zip(step.partial.items(), stored, strict=True):
            shards[place].load(chunk, data, self.settings.validate_checksums)
        step.placement.load(block)
        with self._computing:
            return [shard.encode(self.keeps_empty) for shard in shards]

    def _load_old(self, chunks: dict[int, Edges], old: Fetcher | None, block: Block) -> None:
        """Put their present values in some places of the block."""
        layout, places = self.layout, list(chunks)
        absent = places
        if old is not None:
            with Scratch() as scratch:
                spanned = block[places[0] : places[-1] + 1]
                found = spanned if len(spanned) == len(places) else layout.new_block(len(places), scratch)
                absent = Decoder(self.array, list(chunks.values()), self.settings).all(old, found)
                if found is not spanned and len(absent) < len(places):
                    block[places] = found
            absent = [places[each] for each in absent]
        if absent:
            layout.blank(block, absent)

    def _encode(self, block: Block, probes: list[int] | None) -> Sequence[Buffer | None]:
        chain = self.array.chain
        with self._computing, Chatter(len(block) if chain.chatters else 0, 0):
            empty = [] if self.keeps_empty else self.layout.all_fill(block, probes)
            if not any(empty):
                return chain.encode(block)
            if chain.raw:  # for which encoding is free, and a step may be too long to copy
                return [None if skip else data for skip, data in zip(empty, chain.encode(block), strict=True)]
            kept: dict[int, Buffer] = {}
            for group in gaps.around(empty, self.layout.nbytes):
                kept.update(zip(group, chain.encode(block[gaps.key_of(group)]), strict=True))
            return list(map(kept.get, range(len(block))))

    @contextlib.contextmanager
    def whole(self, region: Region, old: ChunkSource | None) -> Iterator[Iterator[Buffer] | None]:
        """The region's one chunk, as a stream of one piece."""
        with Scratch() as scratch:
            [data] = self.encode(self.plan(region, 1)[0], old.fetch if old else None, scratch)
            yield None if data is None else iter([data])

    @contextlib.contextmanager
    def stream(self, region: Region, old: ChunkSource | None) -> Iterator[Iterator[Buffer] | None]:
        """The region's one large chunk, encoded piece by piece. A raw piece lasts until the next is drawn."""
        with Scratch() as scratch, pool.Lookahead(self._threads) as lookahead:
            ahead = lookahead if self._copies_ahead else None
            values = slabs.new_values(self.array, self.settings, region, old, scratch, ahead)
            kept = values if self.keeps_empty else slabs.unless_empty(self.layout, values)
            crew = Crew(self._threads_each, lookahead.map)
            yield self.array.chain.encode_stream(map(bytes_of, kept), crew) if kept else None
