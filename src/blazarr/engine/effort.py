"""How many threads a call takes, and how long its batches and steps are. None of that changes a result."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from blazarr.buffers import ABSENT
from blazarr.config import Settings
from blazarr.engine import cores, tuning
from blazarr.engine.placement import placement_of
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Region

# Chunks that shrink by more are mostly repeats.
_MOST_USUAL_RATIO = 8
_WEIGHT_OF_LATEST = 1 / 4


def _copies(array: StoredArray, region: Region) -> bool:
    """Whether any step of an uncompressed write may need memory of its own."""
    if array.store.remote or not region.fills(array.chunk_shape):
        return True
    stacked = array.sharding is None or all(map(operator.ge, array.object_shape[1:], array.shape[1:]))
    return not (region.is_constant or (stacked and placement_of(array.layout, region).in_place is not None))


def _stalls(array: StoredArray, settings: Settings, region: Region) -> bool:
    """Whether the write replaces objects or is durable, by its first object."""
    return array.store.stalls(array.key_template % region.first_cell(array.object_shape), settings)


def _takes_spare_writers(array: StoredArray, settings: Settings, region: Region) -> bool:
    """Large chunks would take too much memory, and compressed shards wait little."""
    suits = array.layout.nbytes <= tuning.STEP_BYTES and (array.chain.raw or not array.sharding)
    return suits and not settings.max_workers and _stalls(array, settings, region)


def _row_within_reach(array: StoredArray, region: Region) -> int:
    """The chunks along a row of the result, which fills faster whole; 0 if no step may be so long."""
    count = region.parts[-1].cell_count(array.chunk_shape) if region.parts else 0
    return count if count * array.layout.nbytes <= 2 * tuning.STEP_BYTES else 0


def _cost(array: StoredArray, nbytes: float) -> float:
    """Of a chunk that has so much to encode or decode."""
    return nbytes if array.sharding else nbytes + tuning.OBJECT_COST_BYTES


def _share_of_chunk(array: StoredArray, *, quick: bool) -> float:
    """What part one chunk is of the least work that pays for a thread."""
    least = tuning.LEAST_QUICK_SHARE_BYTES if quick else tuning.LEAST_SHARE_BYTES
    return _cost(array, array.layout.nbytes) / (tuning.LEAST_RAW_SHARE_BYTES if array.chain.raw else least)


def note_fetched(array: StoredArray, lengths: list[int]) -> None:
    """Keep a running mean of what a chunk costs to read: 1 as a rule, and 0 if it is absent."""
    if array.chain.raw or tuning.is_large(array, among_many=False):
        return  # reads by stretches, bands or slabs would never correct the mean
    absent, nbytes, density = lengths.count(ABSENT), array.layout.nbytes, 0.0
    if present := len(lengths) - absent:
        stored = (sum(lengths) - absent * ABSENT) / present
        decoded = min(stored * _MOST_USUAL_RATIO, nbytes) if array.chain.repeats_quickly else nbytes
        density = present * _cost(array, decoded) / (len(lengths) * _cost(array, nbytes))
    array.density += (density - array.density) * _WEIGHT_OF_LATEST


def _reading_shares(array: StoredArray, chunk_count: int) -> int:
    """For how many threads a read has work, if its chunks are like the latest."""
    density = array.density
    # The less the codec does, the more of a step holds the GIL. Each thread then needs up to twice the work.
    decoding = density * _share_of_chunk(array, quick=array.chain.quick) / (2 - density)
    filling = (1 - density) * array.layout.nbytes / tuning.LEAST_ABSENT_SHARE_BYTES
    return int(chunk_count * (decoding + filling))


def _writing_shares(array: StoredArray, settings: Settings, region: Region, chunk_count: int) -> int:
    """For how many threads a write has work: encoding its chunks, or passing along those that shards keep."""
    encoding = int(chunk_count * _share_of_chunk(array, quick=array.chain.encodes_quickly))
    shards = region.cell_count(array.object_shape) if array.sharding else 0
    keeping = min(shards * array.object_nbytes // tuning.LEAST_KEPT_SHARE_BYTES, shards)
    return keeping if keeping > max(encoding, 1) and _stalls(array, settings, region) else encoding


class Effort:
    """How one call's work on some regions is spread over threads, batches and steps."""

    def __init__(
        self, array: StoredArray, settings: Settings, regions: Sequence[Region], *, reading: bool = False
    ) -> None:
        self.chunk_count = chunk_count = sum([region.cell_count(array.chunk_shape) for region in regions])
        nbytes = array.layout.nbytes
        if reading:
            shares = _reading_shares(array, chunk_count)
        else:
            shares = _writing_shares(array, settings, regions[0], chunk_count)
        # Python objects and strings cannot be made without the GIL.
        alone = shares < 2 or array.dtype.hasobject
        self.threads = 1 if alone else min(cores.thread_count(settings), shares)
        among_many = chunk_count > tuning.MANY_CHUNKS_A_THREAD * self.threads
        self.in_slabs = tuning.is_large(array, among_many=among_many)
        most = self._fitting_a_step(array, regions[0], reading=reading)
        self.per_step = min(max(most, 1), tuning.MOST_CHUNKS_IN_STEP)
        # Shards are read together until they give this many chunks: all of them, if the read is short.
        short = chunk_count <= 2 * self.per_step and nbytes <= tuning.STEP_BYTES
        self.from_several = chunk_count if short else self.per_step
        self.width = self.threads
        if self.threads > 1:
            if not reading and chunk_count > self.threads and _takes_spare_writers(array, settings, *regions):
                self.width = min(self.threads + tuning.SPARE_THREADS, shares)
            # Several steps a thread even out the load, as long as each is worth its calls.
            steps = min(max(shares // (24 * self.width), 1), 6) * self.width
            self.per_step = min(self.per_step, -(-chunk_count // steps))
        self.per_batch = min(self.per_step * tuning.STEPS_IN_BATCH, tuning.MOST_CHUNKS_IN_BATCH)
        if array.store.remote:
            held = min(array.object_nbytes, tuning.WHOLE_SHARD_BYTES, chunk_count * nbytes)
            self.width = min(settings.concurrency, max(tuning.IN_FLIGHT_BYTES // held, 1))

    def _fitting_a_step(self, array: StoredArray, region: Region, *, reading: bool) -> int:
        nbytes = array.layout.nbytes
        if array.dtype.hasobject:
            return tuning.STRING_STEP_BYTES // nbytes
        if not array.chain.raw:
            step = tuning.QUICK_STEP_BYTES if reading and array.chain.quick else tuning.STEP_BYTES
            most = round(step / nbytes)
            by_rows = reading and self.chunk_count > most
            return max(most, _row_within_reach(array, region)) if by_rows else most
        short = self.chunk_count * nbytes <= tuning.RAW_SLAB_BYTES
        if reading or self.in_slabs or short or _copies(array, region):
            return round(tuning.RAW_SLAB_BYTES / nbytes)
        return tuning.UNCOPIED_BYTES // nbytes

    def objects_in_step(self, array: StoredArray, region: Region) -> int:
        """How many objects a write works out together in memory; 0 if it takes each under its lock."""
        if array.store.remote:
            return 0
        if array.sharding is None:
            alone = min(self.per_step, self.chunk_count) == 1
            return 0 if alone and not region.fills(array.object_shape) else self.per_step
        count = region.cell_count(array.object_shape)
        if count == 1 or array.dtype.hasobject or not array.store.removes_safely:
            return 0
        # Chunks that are kept take memory and Python too.
        by_bytes = tuning.STEP_BYTES // array.object_nbytes
        by_chunks = tuning.MOST_CHUNKS_IN_STEP // array.sharding.chunk_count
        return min(by_bytes, by_chunks, self.per_step * count // self.chunk_count)
