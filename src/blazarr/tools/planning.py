"""How one array is copied within a memory limit: the shape of its blocks, and whether they are staged."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from blazarr.config import Settings
from blazarr.engine import Engine, tuning
from blazarr.indexing import Edges
from blazarr.nodes.display import exact_size_text
from blazarr.nodes.properties import unsharded_codecs
from blazarr.nodes.tiling import aligned_block

_MIB = 1 << 20
# Codec libraries that load on first use, the plan, and the allocator's slack.
_RESERVED_BYTES = 20 * _MIB
# What the engine holds for each thread when chunks are small: a step, both encoded and decoded.
_THREAD_BYTES = 2 * max(tuning.STEP_BYTES, tuning.RAW_SLAB_BYTES)
# What a bucket's writer holds of an object that is too large for one put.
_UPLOAD_BYTES = 64 * _MIB
# Larger blocks gain nothing once they hold whole chunks of the source.
_DIRECT_BLOCK_BYTES = 8 * _MIB
# A lane of its own is worth having for a block of this size, however large the array.
_LANE_BYTES = 24 * _MIB
_LARGEST_BLOCK_BYTES = 512 * _MIB
# What a block that is read and one that is written should share, to come from a local file at full speed.
_PIECE_BYTES = _MIB
# Staging costs about as much as reading the source this many times.
_MOST_READS = 2.5


class Plan(NamedTuple):
    # What is in memory when the target is written: whole objects, or whole chunks of one shard.
    write_block: Edges
    # What is in memory when the source is read, if that is a pass of its own.
    read_block: Edges | None
    # How many blocks are in memory at once, and the settings for each.
    lanes: int
    settings: Settings
    # What all its threads need for their codecs.
    coding_bytes: int


def times_read(shape: Edges, unit: Edges, block: Edges) -> float:
    """How often each `unit` is decoded, on average, when the array is read in blocks."""
    times = 1.0
    for length, step, edge in zip(shape, unit, block, strict=True):
        if edge < length:
            times *= min((edge + step - math.gcd(edge, step)) / edge, -(-length // edge))
    return times


def _items(shape: Edges, block: Edges) -> int:
    return math.prod(map(min, shape, block))


def grow(shape: Edges, unit: Edges, other: Edges, items: int, within: Edges | None = None) -> Edges:
    """A block of whole `unit`s that cuts few cells of the `other` grid. It divides `within`, if given."""

    def longer(block: Edges, axis: int) -> Iterator[Edges]:
        edge, step = block[axis], unit[axis]
        fitting = items // (_items(shape, block) // min(edge, shape[axis])) // step
        spanning = -(-shape[axis] // step)
        wanted = {2 * edge // step, -(-other[axis] // step), math.lcm(step, other[axis]) // step, fitting}
        for count in sorted({min(count, spanning) for count in wanted}):
            while within and count > 1 and within[axis] // step % count:
                count = min(count - 1, within[axis] // step)
            if count * step > edge:
                yield (*block[:axis], count * step, *block[axis + 1 :])

    block = unit
    while (times := times_read(shape, other, block)) > 1.05:
        gains = {
            each: math.log(times / times_read(shape, other, each)) / math.log(size / _items(shape, block))
            for axis in reversed(range(len(shape)))
            for each in longer(block, axis)
            if _items(shape, block) < (size := _items(shape, each)) <= items
        }
        best = max(gains, key=lambda each: round(gains[each], 6), default=block)
        if gains.get(best, 0) <= 0:
            break
        block = best
    return block


def is_read_in_slabs(source: Engine) -> bool:
    return tuning.is_large(source.array) and source.array.chain.in_parts


def _read_unit(source: Engine, items: int) -> Edges:
    """The least that is worth reading at once."""
    array = source.array
    if not is_read_in_slabs(source):
        return array.chunk_shape
    if array.chain.raw:
        nbytes = tuning.REMOTE_SLAB_BYTES if array.store.remote else tuning.SLAB_BYTES
        return array.layout.slab(min(nbytes, items * array.dtype.itemsize)).edges
    return array.layout.slab(items * array.dtype.itemsize).edges


def _coding_bytes(source: Engine, target: Engine, itemsize: int) -> int:
    """What a thread needs for its size of chunks, beside the block."""
    old, new = source.array.chain, target.array.chain
    decoding = math.prod(old.shape) * itemsize * (2 if old.flat else 4)
    if is_read_in_slabs(source):
        decoding = 0 if old.raw else 16 * _MIB
    nbytes = math.prod(new.shape) * itemsize
    encoding = nbytes * (3 if new.flat else 5)
    names = {spec.name.rpartition(".")[2]: spec.configuration for spec in unsharded_codecs(target.metadata)}
    if new.streams and tuning.is_large(target.array):
        # Blosc's header comes last, and the chunks of a shard are compressed ahead of their turn.
        held = nbytes if "blosc" in names else min(nbytes, tuning.AHEAD_OF_TURN_BYTES) * bool(target.shards)
        encoding = 0 if new.raw else held + 8 * _MIB
    if "zstd" in names:
        from zstandard import ZstdCompressionParameters

        parameters = ZstdCompressionParameters.from_level(
            int(names["zstd"].get("level", 0)), source_size=nbytes
        )
        encoding += parameters.estimated_compression_context_size()
    return decoding + encoding + 100 * _MIB * ("lzma" in names)


def request_bytes(source: Engine, target: Engine) -> int:
    """What one request in flight may hold, with the client's copy of it."""
    old, new = source.array, target.array
    fetched = min(
        old.object_nbytes, max(tuning.WHOLE_SHARD_BYTES, old.chain.nbytes * (not is_read_in_slabs(source)))
    )
    sent = new.object_nbytes if new.object_nbytes <= tuning.WHOLE_SHARD_BYTES else _UPLOAD_BYTES // 2
    return 2 * max(fetched * old.store.remote, sent * new.store.remote)


def usable(limit: int) -> int:
    return int(0.95 * limit) - _RESERVED_BYTES


def make_plan(
    source: Engine,
    target: Engine,
    settings: Settings,
    *,
    limit: int,
    threads: int,
    itemsize: int,
    dense: bool,
) -> Plan:
    shape, objects, chunks = target.array.shape, target.array.object_shape, target.array.chunk_shape
    coding, request = _coding_bytes(source, target, itemsize), request_bytes(source, target)
    least = _items(shape, chunks) * itemsize
    if least + coding > (ceiling := max(limit, _THREAD_BYTES)):
        raise ValueError(
            f"cannot copy {source.store_path} within the memory limit: going from chunks of "
            f"{source.array.chunk_shape} to chunks of {chunks} needs {exact_size_text(least + coding)} "
            "bytes at the least. Raise the limit (--max-memory), or choose smaller chunks"
        )
    room = usable(limit)
    in_flight = max(room // 3, request) if request else 0
    room -= in_flight
    threads = max(min(threads, (room - least) // 2 // (coding + _THREAD_BYTES)), 1)
    room = max(room - threads * (coding + _THREAD_BYTES), min(limit // 4, ceiling - coding), least)
    requests = in_flight // request if request else threads
    # Staged blocks of n bytes share pieces of about n² over the array's size. Larger ones than need be
    # are fewer, which leaves cores idle at the end of each pass.
    ample = max(math.isqrt(math.prod(shape) * itemsize * _PIECE_BYTES), _DIRECT_BLOCK_BYTES)
    if request:  # each piece may be a round trip
        ample = room
    lanes = max(min(threads, requests, room // max(least, min(ample, _LANE_BYTES))), 1)
    items = max(min(room // lanes, max(_LARGEST_BLOCK_BYTES, least)) // itemsize, 1)
    concurrency = max(min(settings.concurrency, requests // lanes), 1)
    workers = threads - lanes + 1  # the lanes share the pool's threads
    settings = settings._replace(max_workers=workers, concurrency=concurrency)

    unit, within = (objects, None) if _items(shape, objects) <= items else (chunks, objects)
    read_unit = _read_unit(source, items)
    block = grow(shape, unit, read_unit, items, within)
    if times_read(shape, read_unit, block) > _MOST_READS and _items(shape, read_unit) <= items:
        items = min(items, max(ample // itemsize, 1))
        block = grow(shape, unit, read_unit, items, within) if within else aligned_block(shape, unit, items)
        read_block = aligned_block(shape, read_unit, items) if dense else grow(shape, read_unit, block, items)
        return Plan(block, read_block, lanes, settings, threads * coding)
    wanted = min(items, max(_DIRECT_BLOCK_BYTES * workers // itemsize, 1))
    if within:
        if _items(shape, block) < wanted and dense:
            block = grow(shape, block, within, wanted, within)
    elif dense:
        block = aligned_block(shape, block, items if request else wanted)
    return Plan(block, None, lanes, settings, threads * coding)
