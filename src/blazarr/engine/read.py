"""The read loop: which chunks, which part of them, and where it goes."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from blazarr.codecs.base import Ranges
from blazarr.config import Settings
from blazarr.engine import bands, gathering, indexes, paging, pool, skipping, slabs, sparse, tuning
from blazarr.engine.blocks import Block
from blazarr.engine.decode import Decoder
from blazarr.engine.effort import Effort
from blazarr.engine.placement import Placement, places_of, steps_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard_sources import SeveralShards, ShardChunks, in_memory
from blazarr.engine.sharing import Cropped, Overlapping
from blazarr.engine.sources import ChunkSource, HeldChunks, LooseChunks
from blazarr.engine.stored import StoredArray
from blazarr.engine.turns import Seats
from blazarr.indexing import Edges, Region, cropped, split
from blazarr.storage import descriptors
from blazarr.storage.base import Conflict, Missing

# An object that keeps being replaced during a read in parts is then fetched by a single request.
_TRIES_IN_PARTS = 3
# Told of each chunk, with its values or None. Chunks are then decoded whole.
Observer: TypeAlias = Callable[[Edges, Block | None], None]
# Reads a box of chunks on some threads, or says that it could not.
_Shortcut: TypeAlias = Callable[[StoredArray, ChunkSource, Region, int], bool]


def _may_cut_chunks(array: StoredArray) -> bool:
    """Into slabs or inner chunks, which would cut the pieces of crops too."""
    in_slabs = array.store.remote or tuning.is_large(array, among_many=False)
    return in_slabs or array.chain.unfiltered_sharding is not None


class Read:
    """One call's reading. Regions go by object, then by request if remote, then by batch and step."""

    def __init__(
        self,
        array: StoredArray,
        settings: Settings,
        regions: Sequence[Region],
        observer: Observer | None = None,
    ) -> None:
        self.array, self.settings, self._given = array, settings, regions
        may_join = len(regions) > 1 and not _may_cut_chunks(array)
        self._crops = cropped(regions, array.chunk_shape) if may_join else None
        self.regions = [self._crops] if self._crops else regions
        self.layout, self.edges = array.layout, array.chunk_shape
        self.effort = Effort(array, settings, self.regions, reading=True)
        # Many threads wait on a remote store, but only `threads` of them may compute.
        self._computing = Seats(self.effort.threads) if array.store.remote else None
        self.observer = observer
        shared = observer or len(regions) > 1
        self._sparse = None if shared else sparse.of_raw_chunks(array, regions[0], self.effort)

    def run(self) -> None:
        try:
            if self.effort.threads == 1:
                return self._read_objects()
            result = self.regions[0].array
            paged = paging.while_planning(result) if len(self._given) == 1 else contextlib.nullcontext()
            with paged, pool.with_spare(self._spare_threads()):
                return self._read_objects()
        except Conflict:
            if self.observer:
                raise
        # A chunk was replaced while it was read in parts. For an observer, each comes by one request.
        return Read(self.array, self.settings, self._given, lambda chunk, block: None).run()

    def _spare_threads(self) -> int:
        if self._sparse:
            return 0  # each thread holds many files open, and keeps the disk busy by itself
        wanted = sum([region.size for region in self._given])
        thin = self._in_parts and 4 * wanted <= self.effort.chunk_count * math.prod(self.edges)
        return tuning.spare_readers(self.array, self.settings, self.effort.threads, thin=thin)

    def _read_objects(self) -> None:
        if self.array.sharding is None:
            self._read_chunks(LooseChunks(self.array), self.regions, abandon=True)
            return
        most = 1 if self.array.store.remote else self._shards_together()
        task = self._read_shard if most == 1 else self._read_shards
        pool.run(split(self.regions, self.array.object_shape, most), task, self.effort.width, abandon=True)

    def _shards_together(self) -> int:
        """Enough for a step that follows the rows of the result, and for a batch if a few shards fill it."""
        effort, regions, shard_edges = self.effort, self.regions, self.array.object_shape
        if (shards := sum([region.cell_count(shard_edges) for region in regions])) == 1:
            return 1
        chunks = effort.from_several
        if self._sparse:
            chunks = sparse.chunks_at_once(self.array, self._sparse, effort)
        fitting = chunks * shards // effort.chunk_count
        if fitting < shards and not self._sparse and len(regions) == 1 and self.array.store.reads_freely:
            band = self._chunks_in_band(regions)
            first = next(regions[0].boxes(self.edges, max(effort.per_step, band)))
            abreast = (first if band > 1 else first.parts[-1]).cell_count(shard_edges)
            in_batch = min(effort.per_batch * shards // effort.chunk_count, tuning.FEW_SHARDS)
            fitting = max(fitting, abreast, in_batch)
        groups_at_once = 1 if fitting >= shards else 2 * effort.threads
        return max(min(fitting, shards, descriptors.unclaimed() // groups_at_once), 1)

    def _read_shards(self, regions: list[Region]) -> None:
        edges = self.array.object_shape
        with (
            contextlib.suppress(Conflict),
            contextlib.closing(SeveralShards(self.array, self.settings)) as shards,
        ):
            shards.load({cell for region in regions for cell in region.cells(edges)})
            return self._read_chunks(shards, regions)
        return pool.run(split(regions, edges, 1), self._read_shard, 1)

    def _read_shard(self, regions: list[Region]) -> None:
        array, settings, store = self.array, self.settings, self.array.store
        key = array.key_template % regions[0].cells(array.object_shape)[0]
        whole, version = store.remote and self._wants_most_of_shard(regions), None
        if store.remote and not whole:
            version, _ = indexes.remembered(array, array.object_url(key), settings)
        for failures in range(_TRIES_IN_PARTS + 1):
            try:
                with store.open(key, version) as reader:
                    at_once = whole or failures == _TRIES_IN_PARTS
                    shard = ShardChunks.load(array, key, in_memory(reader) if at_once else reader, settings)
                    if version is not None and not self._any_present(shard, regions):
                        raise Conflict(key)  # no request would show that the remembered index still holds
                    return self._read_chunks(shard, regions)
            except Conflict:
                if failures == _TRIES_IN_PARTS:
                    raise
                version = None
            except Missing:
                return self._read_absent(regions)

    def _wants_most_of_shard(self, regions: list[Region]) -> bool:
        array = self.array
        corner = regions[0].cells(array.object_shape)[0]
        sizes = zip(corner, array.object_shape, array.shape, self.edges, strict=True)
        inside = math.prod(-(-min(edge, n - at * edge) // chunk) for at, edge, n, chunk in sizes)
        wanted = sum(region.cell_count(self.edges) for region in regions)
        small = inside * self.layout.nbytes <= tuning.WHOLE_SHARD_BYTES
        return small and 2 * wanted > inside and not self._wants_little_of_each(regions)

    def _wants_little_of_each(self, regions: list[Region]) -> bool:
        chunks = self._chunks(regions)
        reaches = skipping.reaches(self.array, chunks, regions)
        return bool(reaches and skipping.one_by_one(self.array, chunks, reaches))

    def _any_present(self, shard: ShardChunks, regions: list[Region]) -> bool:
        batches = split(regions, self.edges, tuning.MOST_CHUNKS_IN_STEP)
        return any(shard.any_present(self._chunks(batch)) for batch in batches)

    def _read_chunks(self, source: ChunkSource, regions: Sequence[Region], *, abandon: bool = False) -> None:
        effort = self.effort
        if source.remote:
            pool.run(self._requests(source, regions), operator.call, effort.width, abandon=abandon)
            return
        shortcut: _Shortcut
        if self._sparse:
            most = sparse.chunks_at_once(self.array, self._sparse, effort)
            shortcut = partial(sparse.read_raw, self._sparse, self.settings)
        else:
            most, shortcut = self._chunks_in_band(regions), bands.read
        if self._sparse or most > 1:
            boxes = regions[0].boxes(self.edges, most)
            pool.run(boxes, partial(self._read_box, shortcut, source), effort.threads, abandon=abandon)
            return
        pool.run(self._steps(source, regions), self._compute, effort.threads, abandon=abandon)

    def _chunks_in_band(self, regions: Sequence[Region]) -> int:
        if self.observer or len(regions) > 1:
            return 1
        return bands.chunks_at_once(self.array, regions[0], self.effort)

    def _read_box(self, shortcut: _Shortcut, source: ChunkSource, box: Region) -> None:
        if not shortcut(self.array, source, box, self.effort.threads):
            pool.run(self._steps(source, [box]), operator.call, self.effort.threads)

    def _steps(self, source: ChunkSource, regions: Sequence[Region]) -> Iterator[Callable[[], None]]:
        if self.effort.in_slabs and self._in_parts:
            for pieces in split(regions, self.edges, 1):
                yield partial(self._read_slabs, source, pieces)
            return
        most = self.effort.per_batch if len(regions) == 1 and not self._crops else self.effort.per_step
        for batch in split(regions, self.edges, most, compact=self.array.sharding is not None):
            yield from self._plan(source, batch)

    def _compute(self, step: Callable[[], None]) -> None:
        if self._computing is None:
            return step()
        with self._computing:
            return step()

    def _requests(self, source: ChunkSource, regions: Sequence[Region]) -> Iterator[Callable[[], None]]:
        array = self.array
        if array.sharding:
            most = max(tuning.REQUEST_BYTES // self.layout.nbytes, 1)
        else:
            most = gathering.chunks_at_once(array, self.effort)
        for batch in split(regions, self.edges, most, compact=array.sharding is not None):
            if array.sharding or most == 1:
                yield partial(self._read_request, source, batch)
            else:
                decode = partial(self._read_chunks, regions=batch)
                yield from gathering.requests(array, self._chunks(batch), decode)

    def _read_request(self, source: ChunkSource, regions: list[Region]) -> None:
        chunks = self._chunks(regions)
        large = self.layout.nbytes > tuning.REQUEST_BYTES
        skips = self.array.chain.raw and self._wants_little_of_each(regions)
        if len(chunks) == 1 and self._in_parts and (large or skips):
            for _ in range(_TRIES_IN_PARTS):
                try:
                    return self._read_slabs(source, regions)
                except Conflict:
                    if self.array.sharding:
                        raise
        with Scratch() as scratch:
            held = HeldChunks(dict(zip(chunks, source.fetch(chunks, scratch), strict=True)))
            return self._read_chunks(held, regions)

    def _chunks(self, regions: list[Region]) -> Sequence[Edges]:
        if len(regions) == 1:
            return regions[0].cells(self.edges)
        return sorted({chunk for region in regions for chunk in region.cells(self.edges)})

    def _plan(self, source: ChunkSource, regions: list[Region]) -> list[Callable[[], None]]:
        """The steps of a batch."""
        array, chunks = self.array, self._chunks(regions)
        placed: Sequence[tuple[slice, Placement]]
        if self._crops:
            placed = [(slice(0, len(chunks)), Cropped(self.layout, regions[0]))]
        elif len(regions) == 1:
            # With other batches to come, no thread would stand idle after this one.
            threads = self.effort.threads if len(chunks) == self.effort.chunk_count else 1
            placed = steps_of(self.layout, regions[0], self.effort.per_step, threads)
        else:
            placed = [(slice(0, len(chunks)), Overlapping(self.layout, regions, chunks))]
        slots = None if self.observer else skipping.inner_chunks(array, chunks, regions)
        decoder = Decoder(array, chunks, self.settings, slots)
        reaches = None if self.observer else skipping.reaches(array, chunks, regions)
        runs = [run for run, _ in placed]
        apart = [reaches and skipping.one_by_one(array, chunks[run], reaches[run]) for run in runs]
        fetches = [] if all(apart) else source.plan(chunks, runs)
        steps: list[Callable[[], None]] = []
        for (run, placement), wanted, fetch in itertools.zip_longest(placed, apart, fetches):
            if wanted:
                decode = partial(decoder.one_by_one, source, run, wanted)
            else:
                wanted = reaches and skipping.in_batch(array, chunks[run], reaches[run])
                decode = partial(decoder.together, run, fetch, wanted)
            steps.append(partial(self._step, chunks, run, decode, wanted, placement))
        return steps

    def _step(
        self,
        chunks: Sequence[Edges],
        run: slice,
        decode: Callable[[Block], list[int]],
        wanted: Ranges | None,
        placement: Placement,
    ) -> None:
        """Decode a run of chunks, and hand out their values."""
        count, in_place = run.stop - run.start, placement.in_place
        with Scratch() as scratch:
            block = self.layout.new_block(count, scratch) if in_place is None else in_place
            absent = decode(block)
            if absent and not self.settings.read_missing_chunks:
                raise self.array.absent(chunks[run][absent[0]])
            if self.observer:
                missing = set(absent)
                for place, chunk in enumerate(chunks[run]):
                    self.observer(chunk, None if place in missing else block[place : place + 1])
            if len(absent) == count:
                return placement.unload_fill()
            if absent:
                self.layout.blank(block, absent, wanted)
            if in_place is None:
                placement.unload(block)
        return None

    def _read_absent(self, regions: list[Region]) -> None:
        for region in regions:
            if not self.settings.read_missing_chunks:
                raise self.array.absent(region.first_cell(self.edges))
            for box in region.boxes(self.edges, 64 * self.effort.per_step):
                pool.check()
                if self._crops:
                    Cropped(self.layout, box).unload_fill()
                else:
                    box.array[places_of(box)] = self.layout.fill
            if self.observer:
                for chunk in region.cells(self.edges):
                    self.observer(chunk, None)

    @property
    def _in_parts(self) -> bool:
        return not self.observer and self.array.chain.in_parts

    def _read_slabs(self, source: ChunkSource, regions: list[Region]) -> None:
        try:
            slabs.read(self.array, self.settings, source, regions, self.effort.threads)
        except Missing:
            if isinstance(source, ShardChunks) and source.any_present(self._chunks(regions)):
                raise  # the whole shard has gone
            self._read_absent(regions)
