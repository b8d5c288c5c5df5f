"""The sizes that work is cut to. None of them changes a result.

A batch of chunks is planned as one, and done in steps, which are what the threads share.
"""

from __future__ import annotations

from blazarr.config import Settings
from blazarr.engine.stored import StoredArray
from blazarr.storage import descriptors
from blazarr.storage.base import Store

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
# Small objects that all the threads together may hold between their requests and the codec.
GATHERED_BYTES = 64 << 20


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


def requests_at_once(store: Store, settings: Settings) -> int:
    """For calls that do nothing but wait on the store."""
    return settings.concurrency if store.remote else 1


def open_at_once(array: StoredArray, wanted: int, threads: int) -> int:
    """How many of the wanted chunks each thread may hold open: without shards, each takes a descriptor."""
    return max(wanted if array.sharding else min(wanted, descriptors.unclaimed() // threads), 1)
