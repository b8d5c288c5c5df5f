"""Assembling the next version of a shard."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import ABSENT, Buffer, Packed, lengths_of, table_of
from blazarr.engine import pool, tuning
from blazarr.engine.effort import Effort
from blazarr.engine.encode import Encoder, Step
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard_sources import ShardChunks, Stretch, merge_ranges
from blazarr.engine.stored import StoredArray
from blazarr.engine.turns import Turns
from blazarr.indexing import Region
from blazarr.storage.base import Writer


def head_length(array: StoredArray) -> int:
    """How many of an object's first bytes are known only at the end."""
    return array.sharding.index_nbytes if array.sharding and array.sharding.index_at_start else 0


def _loads(stretches: Iterable[Stretch], most: int) -> Iterator[tuple[list[int], list[int]]]:
    """The starts and lengths of some stretches, cut and grouped into loads of `most` bytes."""
    starts, lengths, room = [], [], most
    for start, stop, _ in stretches:
        while start < stop:
            starts.append(start)
            lengths.append(length := min(stop - start, room))
            start, room = start + length, room - length
            if not room:
                yield starts, lengths
                starts, lengths, room = [], [], most
    if starts:
        yield starts, lengths


class ShardWriter:
    """Appends chunks to a writer, and then their index."""

    def __init__(self, array: StoredArray, writer: Writer) -> None:
        assert array.sharding is not None
        self._array, self._sharding, self.writer = array, array.sharding, writer
        self._end = head_length(array)
        # The index of the chunks that were kept, if any were; and the entries of those that were appended.
        self._kept: NDArray[np.int64] | None = None
        self._slots: list[int] = []
        self._offsets: list[int] = []
        self._lengths: list[int] = []

    @property
    def is_empty(self) -> bool:
        return not self._slots and self._kept is None

    def keep(self, old: ShardChunks, replaced: Iterable[Region]) -> None:
        """Pass along, still encoded, the old chunks that the regions do not touch."""
        index, edges = old.index.copy(), self._array.chunk_shape
        for region in replaced:
            for box in region.boxes(edges, 1 << 16):
                index[self._array.grid.slots(box.cells(edges))] = ABSENT
        stretches, index = merge_ranges(index, 0)
        if not stretches:
            return
        index[index[:, 0] >= 0, 0] += self._end
        self._kept = index
        step = tuning.REMOTE_SLAB_BYTES if old.remote else tuning.SLAB_BYTES
        with Scratch() as scratch:
            room = scratch.take(step)
            for starts, sizes in _loads(stretches, step):
                pool.check()
                load = room[: sum(sizes)]
                if not self._array.store.plan_ranges([old.reader] * len(starts), starts, sizes)(load):
                    raise old.too_short()
                self.writer.append([load])
                self._end += len(load)

    def write(self, region: Region, encoder: Encoder, old: ShardChunks | None, effort: Effort) -> None:
        """Encode the region's chunks on many threads. Appending in order makes the bytes repeatable."""
        array, edges, turns = self._array, self._array.chunk_shape, Turns()

        def steps() -> Iterator[tuple[list[int], Step]]:
            for batch in encoder.batches(region, edges, effort.per_batch):
                slots = array.grid.slots(batch.cells(edges))
                yield from [(slots[step.run], step) for step in encoder.plan(batch, effort.per_step)]

        def write_step(task: tuple[int, tuple[list[int], Step]]) -> None:
            number, (slots, step) = task
            with Scratch() as scratch:
                encoded = encoder.encode(step, old.fetch if old else None, scratch)
                turns.wait(number)
                self.append(slots, encoded)
            turns.advance()

        def write_large(task: tuple[int, Region]) -> None:
            number, box = task
            with encoder.stream(box, old) as pieces:
                early: list[Buffer] = []
                # Compress ahead of its turn as far as memory allows.
                room = tuning.AHEAD_OF_TURN_BYTES
                while (
                    pieces and turns.now != number and room > 0 and (piece := next(pieces, None)) is not None
                ):
                    early.append(bytes(piece))
                    room -= len(piece)
                turns.wait(number)
                if pieces is not None:
                    self.append_pieces(array.grid.slot(box.cells(edges)[0]), itertools.chain(early, pieces))
            turns.advance()

        if encoder.streams:
            pool.run(enumerate(region.boxes(edges, 1)), write_large, 1 if array.chain.raw else effort.threads)
        else:
            pool.run(enumerate(steps()), write_step, effort.threads)

    def append(self, slots: list[int], encoded: Sequence[Buffer | None]) -> None:
        lengths = lengths_of(encoded)
        stored: list[Any] = [encoded.joined()] if isinstance(encoded, Packed) else list(encoded)
        if ABSENT in lengths:
            present = [length != ABSENT for length in lengths]
            slots, stored, lengths = (
                list(itertools.compress(each, present)) for each in (slots, stored, lengths)
            )
        if lengths:
            *offsets, end = itertools.accumulate(lengths, initial=self._end)
            self.writer.append(stored)
            self._enter(slots, offsets, lengths)
            self._end = end

    def append_pieces(self, slot: int, pieces: Iterable[Buffer]) -> None:
        start = self._end
        for piece in pieces:
            self.writer.append([piece])
            self._end += len(piece)
        self._enter([slot], [start], [self._end - start])

    def _enter(self, slots: list[int], offsets: list[int], lengths: list[int]) -> None:
        self._slots += slots
        self._offsets += offsets
        self._lengths += lengths

    def commit(self) -> None:
        entries = self._kept
        if entries is None:
            entries = np.empty((self._sharding.chunk_count, 2), np.int64)
            entries.fill(ABSENT)
        present = table_of(self._slots, self._offsets, self._lengths)
        entries[present[0]] = present[1:].T
        index = self._sharding.encode_index(entries)
        if self._sharding.index_at_start:
            self.writer.commit(index)
        else:
            self.writer.append([index])
            self.writer.commit()
