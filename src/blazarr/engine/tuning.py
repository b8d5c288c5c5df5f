"""The sizes that work is cut to. None of them changes a result.

A batch of chunks is planned as one, and done in steps, which are what the threads share.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from blazarr.buffers import ABSENT
from blazarr.config import Settings
from blazarr.engine import pool
from blazarr.engine.placement import placement_of
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Region
from blazarr.storage import descriptors

# Decoded bytes in a step: it stays in the processor's cache, yet dwarfs the Python that drives it.
STEP_BYTES = 2 << 20
# For reading a codec that decodes several GB a second.
QUICK_STEP_BYTES = 3 << 20
# Strings are slow enough to need no more, and a step of one chunk spares them a copy.
STRING_STEP_BYTES = 64 << 10
# The least work that pays for waking a thread.
LEAST_SHARE_BYTES = 128 << 10
LEAST_QUICK_SHARE_BYTES = 512 << 10
LEAST_RAW_SHARE_BYTES = 1 << 20
LEAST_ABSENT_SHARE_BYTES = 4 << 20
LEAST_KEPT_SHARE_BYTES = 2 << 20
# Chunks that shrink by more are mostly repeats.
MOST_USUAL_RATIO = 8
WEIGHT_OF_LATEST = 1 / 4
# Opening a file costs about as much as decoding this much.
OBJECT_COST_BYTES = 8 << 10
MOST_CHUNKS_IN_STEP = 1024
STEPS_IN_BATCH = 32
MOST_CHUNKS_IN_BATCH = 4096
# So many are opened one after another to share a plan. More would wait too long on a slow disk.
FEW_SHARDS = 8
# The indexes of several shards are read and checked together, up to this size in all.
INDEXES_AT_ONCE_BYTES = 512 << 10
# Separate results up to this size in all may be read as one, and then copied apart.
LARGEST_STACK_BYTES = 4 << 20

# A large chunk passes through in slabs.
SLAB_BYTES = 1 << 20
LARGE_CHUNK_BYTES = 4 << 20
# Codecs are faster on whole chunks, and among many that costs little memory.
LARGEST_WHOLE_BYTES = 8 << 20
MANY_CHUNKS_A_THREAD = 8
# Uncompressed bytes move so fast that their steps and slabs must be longer.
RAW_SLAB_BYTES = 4 << 20
# The least that is read from each chunk of a band at a time.
BAND_SLAB_BYTES = 256 << 10
# Bytes that go straight from or to the caller's array take no memory either.
UNCOPIED_BYTES = 32 << 20
AHEAD_OF_TURN_BYTES = 64 << 20
# How much of each chunk must go unwanted for it to pay to take chunks one by one, or to skip within a batch.
WORTH_SKIPPING_BYTES = 192 << 10
WORTH_SKIPPING_LOCAL_RAW_BYTES = 96 << 10
WORTH_SKIPPING_IN_BATCH_BYTES = 32 << 10
# What other work costs, as if in bytes read: planning stretches, one more of them, a raw chunk that is read
# in part without them, and holding a file open for them.
WORTH_STRETCHES_BYTES = 1 << 20
STRETCH_COST_BYTES = 8 << 10
PART_COST_BYTES = 256 << 10
OPENING_COST_BYTES = 64 << 10
# One more call of a codec, as if in bytes copied.
RUN_COST_BYTES = 128 << 10
# Small objects that are stored between two looks for Ctrl-C.
OBJECTS_AT_ONCE = 64
# Threads beyond the cores, which keep those busy while others wait for the disk.
SPARE_THREADS = 4

# Unwanted bytes that are cheaper to fetch than to step over.
REMOTE_GAP_BYTES = 512 << 10
REMOTE_SLAB_BYTES = 8 << 20
REMOTE_SLABS_IN_FLIGHT = 3
REQUEST_BYTES = 16 << 20
# A shard up to this size, most of which is wanted, is fetched by one request.
WHOLE_SHARD_BYTES = 64 << 20
IN_FLIGHT_BYTES = 512 << 20


def slab_bytes(array: StoredArray) -> int:
    return RAW_SLAB_BYTES if array.chain.raw else SLAB_BYTES


def is_large(array: StoredArray, *, among_many: bool = True) -> bool:
    """Whether chunks pass through in slabs, where their codecs allow it."""
    roomy = among_many and not array.chain.raw
    return array.layout.nbytes > (LARGEST_WHOLE_BYTES if roomy else LARGE_CHUNK_BYTES)


def spare_readers(array: StoredArray, settings: Settings, threads: int, *, thin: bool = False) -> int:
    """How many threads a read may add if it waits for a disk. A `thin` one fetches little of its chunks.

    Any other read of large chunks keeps the disk busy by itself, and may hold one whole on each thread.
    """
    fixed = threads == 1 or settings.max_workers or array.store.remote
    return 0 if fixed or (array.layout.nbytes > LARGEST_WHOLE_BYTES and not thin) else SPARE_THREADS


def open_at_once(array: StoredArray, wanted: int, threads: int) -> int:
    """How many of the wanted chunks each thread may hold open: without shards, each takes a descriptor."""
    return max(wanted if array.sharding else min(wanted, descriptors.unclaimed() // threads), 1)


def _copies(array: StoredArray, region: Region) -> bool:
    """Whether any step of an uncompressed write may need memory of its own."""
    if array.store.remote or not region.fills(array.chunk_shape):
        return True
    stacked = array.sharding is None or all(map(operator.ge, array.object_shape[1:], array.shape[1:]))
    return not (region.is_constant or (stacked and placement_of(array.layout, region).in_place is not None))


def _stalls(array: StoredArray, settings: Settings, region: Region) -> bool:
    """Whether the write replaces objects or is durable, by its first object."""
    first = next(region.boxes(array.object_shape, 1)).cells(array.object_shape)[0]
    return array.store.stalls(array.key_template % first, settings)


def _takes_spare_writers(array: StoredArray, settings: Settings, region: Region) -> bool:
    """Large chunks would take too much memory, and compressed shards wait little."""
    if settings.max_workers or array.layout.nbytes > STEP_BYTES or (array.sharding and not array.chain.raw):
        return False
    return _stalls(array, settings, region)


def _row_within_reach(array: StoredArray, region: Region) -> int:
    """The chunks along a row of the result, which fills faster whole; 0 if no step may be so long."""
    count = region.parts[-1].cell_count(array.chunk_shape) if region.parts else 0
    return count if count * array.layout.nbytes <= 2 * STEP_BYTES else 0


def _cost(array: StoredArray, nbytes: float) -> float:
    """Of a chunk that has so much to encode or decode."""
    return nbytes if array.sharding else nbytes + OBJECT_COST_BYTES


def _share_of_chunk(array: StoredArray, *, quick: bool) -> float:
    """What part one chunk is of the least work that pays for a thread."""
    least = LEAST_QUICK_SHARE_BYTES if quick else LEAST_SHARE_BYTES
    return _cost(array, array.layout.nbytes) / (LEAST_RAW_SHARE_BYTES if array.chain.raw else least)


def note_fetched(array: StoredArray, lengths: list[int]) -> None:
    """Keep a running mean of what a chunk costs to read: 1 as a rule, and 0 if it is absent."""
    absent, nbytes, density = lengths.count(ABSENT), array.layout.nbytes, 0.0
    if present := len(lengths) - absent:
        stored = (sum(lengths) - absent * ABSENT) / present
        decoded = min(stored * MOST_USUAL_RATIO, nbytes) if array.chain.repeats_quickly else nbytes
        density = present * _cost(array, decoded) / (len(lengths) * _cost(array, nbytes))
    array.density += (density - array.density) * WEIGHT_OF_LATEST


def _reading_shares(array: StoredArray, chunk_count: int) -> int:
    """For how many threads a read has work, if its chunks are like the latest."""
    density = array.density
    # The less the codec does, the more of a step holds the GIL. Each thread then needs up to twice the work.
    decoding = density * _share_of_chunk(array, quick=array.chain.quick) / (2 - density)
    filling = (1 - density) * array.layout.nbytes / LEAST_ABSENT_SHARE_BYTES
    return int(chunk_count * (decoding + filling))


def _writing_shares(array: StoredArray, settings: Settings, region: Region, chunk_count: int) -> int:
    """For how many threads a write has work: encoding its chunks, or passing along those that shards keep."""
    encoding = int(chunk_count * _share_of_chunk(array, quick=array.chain.encodes_quickly))
    shards = region.cell_count(array.object_shape) if array.sharding else 0
    keeping = min(shards * array.object_nbytes // LEAST_KEPT_SHARE_BYTES, shards)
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
        self.threads = 1 if alone else min(pool.thread_count(settings), shares)
        self.in_slabs = is_large(array, among_many=chunk_count > MANY_CHUNKS_A_THREAD * self.threads)
        if array.dtype.hasobject:
            most = STRING_STEP_BYTES // nbytes
        elif not array.chain.raw:
            most = round((QUICK_STEP_BYTES if reading and array.chain.quick else STEP_BYTES) / nbytes)
            if reading and chunk_count > most:
                most = max(most, _row_within_reach(array, regions[0]))
        elif reading or self.in_slabs or chunk_count * nbytes <= RAW_SLAB_BYTES or _copies(array, *regions):
            most = round(RAW_SLAB_BYTES / nbytes)
        else:
            most = UNCOPIED_BYTES // nbytes
        self.per_step = min(max(most, 1), MOST_CHUNKS_IN_STEP)
        # Shards are read together until they give this many chunks: all of them, if the read is short.
        short = chunk_count <= 2 * self.per_step and nbytes <= STEP_BYTES
        self.from_several = chunk_count if short else self.per_step
        self.width = self.threads
        if self.threads > 1:
            if not reading and chunk_count > self.threads and _takes_spare_writers(array, settings, *regions):
                self.width = min(self.threads + SPARE_THREADS, shares)
            # Several steps a thread even out the load, as long as each is worth its calls.
            steps = min(max(shares // (24 * self.width), 1), 6) * self.width
            self.per_step = min(self.per_step, -(-chunk_count // steps))
        self.per_batch = min(self.per_step * STEPS_IN_BATCH, MOST_CHUNKS_IN_BATCH)
        if array.store.remote:
            held = min(array.object_nbytes, WHOLE_SHARD_BYTES, chunk_count * nbytes)
            self.width = min(settings.concurrency, max(IN_FLIGHT_BYTES // held, 1))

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
        fitting = min(STEP_BYTES // array.object_nbytes, MOST_CHUNKS_IN_STEP // array.sharding.chunk_count)
        return min(fitting, self.per_step * count // self.chunk_count)
