"""Arrays of which many chunks are absent, as those of labels and masks are."""

import itertools
import os

import numpy as np
import pytest
import zarr

import blazarr
from blazarr.codecs.chain import Chain
from blazarr.engine import core, gaps, tuning
from blazarr.engine.blocks import Layout
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from tests.guarantees.helpers import before_each, files, posix_only, recorded
from tests.support.memory import traced
from tests.support.stores import STORES

FILL = 7
CODECS = {
    "raw": {"compressors": None},
    "zstd": {},
    "blosc": {"compressors": blazarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")},
    "swapped": {"compressors": None, "serializer": blazarr.codecs.BytesCodec(endian="big")},
    "filtered": {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "<u2"}}]},
}
each_layout = pytest.mark.parametrize("shards", [None, (32, 64)], ids=["chunks", "shards"])


def patchy(share, seed=0):
    """Values for 8 by 8 chunks of 8 by 8, and which of the chunks hold any."""
    random = np.random.default_rng(seed)
    present = random.random((8, 8)) < share
    values = random.integers(100, 104, (64, 64), "u2")
    return np.where(present.repeat(8, 0).repeat(8, 1), values, np.uint16(FILL)), present


def create(store, values, **options):
    return blazarr.create_array(store, data=values, chunks=(8, 8), fill_value=FILL, **options)


@pytest.mark.parametrize("nbytes", [1, tuning.RUN_COST_BYTES // 2, tuning.RUN_COST_BYTES])
def test_groups_hold_each_other_place_once(nbytes):
    for skipped in map(list, itertools.product([False, True], repeat=7)):
        groups = gaps.around(skipped, nbytes)
        picked = [place for group in groups for place in np.arange(7)[gaps.key_of(group)]]
        assert picked == np.flatnonzero(np.logical_not(skipped)).tolist() and all(groups)
        assert nbytes < tuning.RUN_COST_BYTES or all(isinstance(group, range) for group in groups)


@each_layout
@pytest.mark.parametrize("codecs", CODECS)
def test_values_between_gaps(route, tmp_path, codecs, shards):
    array = create(tmp_path, patchy(0)[0], shards=shards, **CODECS[codecs])
    for seed, share in enumerate([0.1, 0.9, 0.5, 0]):
        values, present = patchy(share, seed)
        array[...] = values
        assert shards or len(files(tmp_path)) == 1 + present.sum()
        array[3:60, 9] = values[3:60, 9] = [FILL, 1][seed % 2]
        for key in [np.s_[...], np.s_[5], np.s_[3:61, 2:], np.s_[2::8, ::3], np.s_[[60, 3, 20]]]:
            np.testing.assert_array_equal(array[key], values[key])
        if share == 0.5 and codecs != "filtered":  # on which the oldest zarr-python allowed fails
            np.testing.assert_array_equal(zarr.open_array(tmp_path, mode="r")[...], values)


@each_layout
def test_gaps_cost_no_further_calls_of_the_codec(tmp_path, shards):
    counts = []
    for share in (1, 0.5):
        with recorded(Chain, "encode") as encodes, recorded(Chain, "decode_into") as decodes:
            create(tmp_path / str(share), patchy(share)[0], shards=shards, config={"max_workers": 1})[...]
        counts.append((len(encodes), len(decodes)))
    assert counts[0] == counts[1]


def test_raw_chunks_between_gaps_are_written_without_a_copy(tmp_path):
    values = np.ones((512, 32 << 10), "u1")
    values[::2] = 0
    options = {"chunks": (1, 32 << 10), "shards": values.shape, "compressors": None}
    array = blazarr.create_array(tmp_path, shape=values.shape, dtype="u1", **options)
    with traced() as memory, blazarr.config.set({"threading.max_workers": 1}):
        array[...] = values
    assert memory.peak < values.nbytes // 4
    np.testing.assert_array_equal(array[...], values)


@pytest.mark.parametrize("codecs", ["raw", "zstd", "blosc"])
def test_a_damaged_chunk_between_gaps_is_named(route, tmp_path, codecs):
    values, present = patchy(0.3)
    array = create(tmp_path, values, **CODECS[codecs])
    name = "c/{}/{}".format(*np.argwhere(present)[5])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    with pytest.raises(CorruptChunkError, match=name):
        array[...]


@each_layout
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("key", [np.s_[1, 2], np.s_[1, :3], np.s_[:2, 1:4], np.s_[40, 2]], ids=str)
def test_a_few_values_of_an_absent_chunk_need_no_plan(tmp_path, shards, order, key):
    values = patchy(0)[0]
    values[10, 10] = 1
    array = create(tmp_path, values, shards=shards, config={"order": order})
    with recorded(core, "select") as plans:
        found = array[key]
    assert not plans and type(found) is type(values[key]) and found.dtype == values.dtype
    np.testing.assert_array_equal(found, values[key], strict=True)
    assert found.flags[order] and (found.ndim == 0 or found.flags.writeable)
    with pytest.raises(ChunkNotFoundError):
        array.with_config({"read_missing_chunks": False})[key]


def test_only_the_wanted_part_of_an_absent_chunk_is_filled(tmp_path):
    options = {"shape": (64, 64, 512), "chunks": (64, 64, 64), "dtype": "u2", "fill_value": FILL}
    array = blazarr.create_array(tmp_path, **options, **CODECS["blosc"], config={"max_workers": 1})
    array[5, :, :64] = 1
    blocks = []

    def spoil(layout, block, places, wanted):
        block[places] = 0
        blocks.append(block)

    with before_each(Layout, "blank", spoil):
        plane = array[5]
    assert (plane[:, :64] == 1).all() and (plane[:, 64:] == FILL).all()
    assert len(blocks) == 1 and not blocks[0][1:, :5].any() and not blocks[0][1:, 6:].any()


def test_empty_chunks_that_are_absent_are_passed_over_together(tmp_path):
    array = create(tmp_path, patchy(0)[0])
    with recorded(type(array.store), "begin") as writers, recorded(os, "open") as opened:
        array[...] = patchy(0)[0]
    assert not writers and not opened and os.listdir(tmp_path) == ["zarr.json"]


@posix_only
def test_writing_fill_removes_a_link_that_leads_nowhere(tmp_path):
    array = create(tmp_path / "a", patchy(1)[0])
    (tmp_path / "a/c/3/3").unlink()
    (tmp_path / "a/c/3/3").symlink_to(tmp_path / "not fetched")
    array[...] = FILL
    assert not os.path.lexists(tmp_path / "a/c/3/3")


@pytest.mark.parametrize("store_type", STORES)
@pytest.mark.parametrize("compressors", [None, {"name": "zstd"}], ids=["raw", "zstd"])
def test_a_thin_read_of_large_chunks_of_which_some_are_absent(store_type, compressors):
    model = np.full((3, 500, 500), 7, "f4")
    layout = {"chunks": (1, 500, 500), "compressors": compressors, "fill_value": 7}
    array = blazarr.create_array(store_type(), shape=model.shape, dtype="f4", **layout)
    array[1] = model[1] = np.random.default_rng(0).random((500, 500), "f4")
    np.testing.assert_array_equal(array[:, 3], model[:, 3])
    with pytest.raises(ChunkNotFoundError, match="c/0/0/0"):
        array.with_config({"read_missing_chunks": False})[:2, 3]
