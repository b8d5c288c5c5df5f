"""A thin selection takes only its own stretches of the chunks."""

import errno
import math
import os
import random

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, blosc_window
from blazarr.engine import sparse, tuning
from blazarr.engine.scratch import Scratch
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from blazarr.storage import LocalStore, ring
from tests.guarantees.helpers import recorded

VALUES = np.random.default_rng(0).integers(1, 999, (48, 512, 256), "u2")


def random_item(dice, length):
    start, step = dice.randrange(length), dice.choice([1, 2, 5, -3])
    picks = dice.choices(range(length), k=3)
    return dice.choice([slice(None), start, slice(start, None, step), slice(start, start + 2), picks])


@pytest.mark.parametrize("least_ranges", [2, 10**9], ids=["a ring", "plain calls"])
def test_stretches_give_what_numpy_gives(tmp_path, monkeypatch, least_ranges):
    sizes = {
        "LARGE_CHUNK_BYTES": 8,
        "RAW_SLAB_BYTES": 1024,
        "STRETCH_COST_BYTES": 4,
        "WORTH_STRETCHES_BYTES": 1,
        "OPENING_COST_BYTES": 0,
    }
    for name, value in sizes.items():
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(ring, "LEAST_RANGES", least_ranges)
    with recorded(sparse, "steps") as taken:
        for seed in range(120):
            dice = random.Random(seed)
            chunks = tuple(dice.choice([3, 8, 21]) for _ in range(dice.randint(1, 3)))
            shape = tuple(dice.randint(edge, 3 * edge) for edge in chunks)
            values = np.arange(1, math.prod(shape) + 1, dtype="i4").reshape(shape)
            values[tuple(slice(0, dice.choice([0, edge, 2 * edge])) for edge in chunks)] = -7
            order = dice.sample(range(len(shape)), len(shape))
            array = blazarr.create_array(
                tmp_path / str(seed),
                data=values,
                fill_value=-7,
                chunks=chunks,
                shards=dice.choice([None, tuple(2 * edge for edge in chunks)]),
                filters=[{"name": "transpose", "configuration": {"order": order}}],
                serializer={"name": "bytes", "configuration": {"endian": dice.choice(["little", "big"])}},
                compressors=None,
            )
            for _ in range(8):
                key = tuple(random_item(dice, length) for length in shape)
                np.testing.assert_array_equal(array[key], values[key], str(seed), strict=True)
                mesh = np.ix_(
                    *[np.atleast_1d(np.arange(n)[item]) for n, item in zip(shape, key, strict=True)]
                )
                np.testing.assert_array_equal(
                    array.oindex[key], values[mesh].reshape(array.oindex[key].shape)
                )
                points = tuple(dice.choices(range(length), k=9) for length in shape)
                np.testing.assert_array_equal(array.vindex[points], values[points])
    assert len(taken) > 1000


@pytest.mark.parametrize("shards", [None, (96, 512, 256)])
@pytest.mark.parametrize("key", [np.s_[:, 7], np.s_[:, 7, 9], np.s_[3:, [400, 5, 5], 10:20]], ids=str)
def test_a_raw_chunk_gives_only_the_wanted_bytes(tmp_path, shards, key):
    array = blazarr.create_array(tmp_path, data=VALUES, chunks=VALUES.shape, shards=shards, compressors=None)
    with recorded(LocalStore, "plan_ranges") as reads:
        assert np.array_equal(array[key], VALUES[key])
    assert sum(sum(lengths) for *_, lengths in reads) == VALUES[key].nbytes


@pytest.mark.parametrize("change", [-2, 2])
def test_a_raw_chunk_of_the_wrong_length_is_named(tmp_path, change):
    array = blazarr.create_array(tmp_path, data=VALUES, chunks=VALUES.shape, compressors=None)
    (tmp_path / "c/0/0/0").write_bytes(bytes(VALUES.nbytes + change))
    with pytest.raises(CorruptChunkError, match="c/0/0/0"):
        array[:, 7]


def test_long_stretches_go_straight_to_the_result(tmp_path):
    values = VALUES.reshape(6, -1)
    array = blazarr.create_array(tmp_path, data=values, chunks=values.shape, compressors=None)
    with recorded(Scratch, "take") as taken:
        assert np.array_equal(array[::5], values[::5])
    assert sum(nbytes for _, nbytes in taken) == 0


def images(tmp_path, shards=None):
    return blazarr.create_array(tmp_path, data=VALUES, chunks=(1, 512, 256), shards=shards, compressors=None)


@pytest.mark.parametrize("shards", [None, (1, 512, 256), (16, 512, 256), (48, 512, 256)], ids=str)
def test_a_time_series_through_many_chunks_is_one_read_of_its_own_bytes(tmp_path, shards):
    array = images(tmp_path, shards)
    with recorded(LocalStore, "plan_ranges") as reads, recorded(LocalStore, "open") as opened:
        assert np.array_equal(array[:, 7, 9], VALUES[:, 7, 9])
    *of_indexes, of_values = [lengths for *_, lengths in reads]
    assert of_values == [2] * len(VALUES) and len(of_indexes) <= bool(shards)
    assert len(opened) == len(VALUES) // (shards[0] if shards else 1)


def test_an_absent_chunk_among_many_is_filled_or_named(tmp_path):
    array, expected = images(tmp_path), VALUES[:, 7, 9].copy()
    (tmp_path / "c/5/0/0").unlink()
    expected[5] = 0
    with recorded(LocalStore, "plan_ranges") as reads:
        assert np.array_equal(array[:, 7, 9], expected)
    assert len(reads) == 1
    with pytest.raises(ChunkNotFoundError, match="c/5/0/0"):
        array.with_config({"read_missing_chunks": False})[:, 7, 9]


def test_a_chunk_among_many_that_is_cut_short_while_open_is_named(tmp_path, monkeypatch):
    array, plan_ranges = images(tmp_path), LocalStore.plan_ranges

    def cut_and_plan(*arguments):
        os.truncate(tmp_path / "c/5/0/0", 10)
        return plan_ranges(*arguments)

    monkeypatch.setattr(LocalStore, "plan_ranges", cut_and_plan)
    with pytest.raises(CorruptChunkError, match="c/5/0/0"):
        array[:, 7, 9]


def test_too_few_descriptors_leave_the_chunks_to_the_read_loop(tmp_path, monkeypatch):
    array, open_object, readers = images(tmp_path), LocalStore.open, []

    def open_a_few(store, key, version=None):
        if sum(reader.fd >= 0 for reader in readers) >= 10:
            raise OSError(errno.EMFILE, "Too many open files")
        readers.append(reader := open_object(store, key, version))
        return reader

    monkeypatch.setattr(LocalStore, "open", open_a_few)
    assert np.array_equal(array[:, 7, 9], VALUES[:, 7, 9])
    assert readers
    assert all(reader.fd < 0 for reader in readers)


def test_a_blosc_chunk_decodes_only_the_wanted_blocks(tmp_path):
    codec = BloscCodec(cname="zstd", clevel=1, blocksize=32 << 10)
    array = blazarr.create_array(tmp_path, data=VALUES, chunks=VALUES.shape, compressors=codec)
    with recorded(blosc_window, "decompress") as calls:
        assert np.array_equal(array[:, 7], VALUES[:, 7])
    assert [len(out) for _, out in calls] == [32 << 10] * len(VALUES)
