"""A shard's chunks may lie in any order, with bytes between them or in common."""

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BytesCodec, ShardingCodec
from blazarr.engine import shard, tuning
from blazarr.engine.shard_sources import merge_ranges
from blazarr.storage import MemoryStore
from tests.guarantees.helpers import recorded
from tests.support.stores import FarStore


def random_entries(dice, count, room, lengths):
    entries = np.stack([dice.integers(0, room, count), dice.choice(lengths, count)], axis=1)
    entries[dice.random(count) < 0.3] = -1
    return entries


@pytest.mark.parametrize("gap", [0, 3])
def test_merged_ranges_hold_every_chunk_and_no_more_than_the_gaps(gap):
    data = bytes(range(100))
    for seed in range(300):
        dice = np.random.default_rng(seed)
        entries = random_entries(dice, dice.integers(1, 12), 80, [0, 1, 4, 20])
        stretches, moved = merge_ranges(entries, gap)
        laid, last = b"", -gap - 1
        for start, stop, position in stretches:
            assert position == len(laid) and start - last > gap, seed
            laid, last = laid + data[start:stop], stop
        for (offset, length), (position, same) in zip(entries, moved, strict=True):
            assert same == length and (position < 0) == (offset < 0), seed
            assert laid[position : position + length] == data[offset : offset + length], seed
        wanted = {at for offset, length in entries for at in range(offset, offset + length)}
        assert len(laid) <= len(wanted) + gap * len(entries), seed


@pytest.mark.parametrize("store_type", [MemoryStore, FarStore])
@pytest.mark.parametrize("location", ["start", "end"])
def test_reading_and_updating_a_shard_whose_chunks_share_bytes(route, monkeypatch, store_type, location):
    monkeypatch.setattr(tuning, "REMOTE_GAP_BYTES", 5)
    monkeypatch.setattr(tuning, "WHOLE_SHARD_BYTES", 1)
    sharding = ShardingCodec(chunk_shape=(1, 8), index_codecs=[BytesCodec()], index_location=location)
    for seed in range(20):
        dice, objects = np.random.default_rng(seed), {}
        array = blazarr.create(
            (40, 8), chunks=(40, 8), dtype="u1", store=store_type(objects), codecs=[sharding]
        )
        body, index = dice.integers(1, 256, 308, "u1"), random_entries(dice, 40, 300, [8])
        model = np.array([body[at : at + 8] if at >= 0 else [0] * 8 for at, _ in index], "u1")
        if location == "start":
            index[index[:, 0] >= 0, 0] += index.nbytes
        parts = [index.astype("<i8").tobytes(), body.tobytes()]
        objects["c/0/0"] = b"".join(parts if location == "start" else parts[::-1])
        np.testing.assert_array_equal(array[:], model)
        rows = dice.choice(40, 3)
        array[rows, 2:5] = model[rows, 2:5] = 7
        np.testing.assert_array_equal(array[:], model)


def test_kept_chunks_are_not_entered_one_by_one():
    values = np.arange(1, 5001, dtype="u2")
    array = blazarr.create_array({}, data=values, chunks=(2,), shards=(5000,))
    with recorded(shard.ShardWriter, "_enter") as calls:
        array[77] = values[77] = 0
    assert [slots for _, slots, *_ in calls] == [[38]]
    np.testing.assert_array_equal(array[:], values)
