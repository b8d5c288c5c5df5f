"""Masks, lists and batches that select much, at the sizes that users meet."""

import numpy as np
import pytest

import blazarr
from blazarr.engine import placement, skipping, sparse
from blazarr.indexing import Crops, Points, Span, masks, select
from tests.guarantees.helpers import recorded
from tests.support.memory import traced


def ring(side):
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    return abs(np.hypot(y, x) - 0.75) < 0.15


@pytest.mark.parametrize("layout", [{"chunks": (500, 500)}, {"chunks": (100, 100), "shards": (4000, 4000)}])
def test_the_points_are_never_all_listed(tmp_path, layout):
    model, mask = np.arange(4000**2, dtype="i4").reshape(4000, 4000), ring(4000)
    array = blazarr.create_array(tmp_path, data=model, compressors=None, config={"max_workers": 1}, **layout)
    values = np.empty(mask.sum(), "i4")
    one_list = len(values) * np.dtype(np.intp).itemsize
    with traced() as memory:
        array.read(mask, out=values)
    assert memory.peak < one_list
    np.testing.assert_array_equal(values, model[mask])
    model[mask] = values = -values
    with traced() as memory:
        array.set_mask_selection(mask, values)
    assert memory.peak < one_list
    np.testing.assert_array_equal(array[...], model)


@pytest.mark.parametrize("shards", [None, (100, 100)])
def test_chunks_with_no_point_are_neither_stored_nor_needed(shards):
    mask, config = ring(1000), {"write_empty_chunks": True, "read_missing_chunks": False}
    array = blazarr.create_array(
        {}, shape=mask.shape, dtype="u1", chunks=(50, 50), shards=shards, config=config
    )
    array[mask] = 7
    edge = (shards or array.chunks)[0]
    touched = mask.reshape(1000 // edge, edge, -1, edge).any(axis=(1, 3))
    assert len(list(array._engine.stored_objects())) == touched.sum() < touched.size
    assert (array[mask] == 7).all()
    with pytest.raises(blazarr.errors.ChunkNotFoundError):
        array[~mask]


def test_one_field_under_a_mask():
    model, mask = np.ones((300, 300), [("x", "i2"), ("y", "f4")]), ring(300)
    array = blazarr.create_array({}, data=model, chunks=(256, 256))
    model["y"][mask] = values = np.arange(mask.sum())
    array.set_mask_selection(mask, values, fields="y")
    np.testing.assert_array_equal(array[...], model)


def test_a_thin_mask_takes_only_its_stretches_of_a_large_raw_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "FEW_POINTS", 100)
    model = np.arange(300 * 20_000, dtype="i4").reshape(300, 20_000)
    array = blazarr.create_array(tmp_path, data=model, chunks=model.shape, compressors=None)
    mask = np.arange(300) % 3 > 0
    with recorded(sparse, "steps") as taken:
        np.testing.assert_array_equal(array[mask, 5:9], model[mask, 5:9])
    assert taken


def test_a_mask_of_all_of_a_damaged_chunk_replaces_it():
    store, mask = {}, np.ones((200, 200), bool)
    array = blazarr.create_array(store, shape=mask.shape, dtype="u1", chunks=(256, 256))
    store["c/0/0"] = b"damaged"
    array[mask] = 3
    assert (array[...] == 3).all()
    store["c/0/0"], mask[50, 50] = b"damaged", False
    with pytest.raises(blazarr.errors.CorruptChunkError):
        array[mask] = 3


@pytest.mark.parametrize("accessor", [lambda array: array, lambda array: array.vindex], ids=["[]", "vindex"])
def test_the_combinations_of_an_open_mesh_are_never_listed(accessor):
    model, dice = np.arange(2000**2, dtype="i4").reshape(2000, 2000), np.random.default_rng(0)
    array = blazarr.create_array({}, data=model, chunks=(500, 500), config={"max_workers": 1})
    key = np.ix_(dice.integers(-2000, 2000, 2500), dice.integers(-2000, 2000, 2500))
    one_list = 2500**2 * np.dtype(np.intp).itemsize
    with traced() as memory:
        accessor(array)[key]
    assert memory.peak < one_list
    np.testing.assert_array_equal(accessor(array)[key], model[key])
    model[key] = accessor(array)[key] = dice.integers(0, 99, (2500, 2500))
    np.testing.assert_array_equal(array[...], model)


def test_vindex_takes_flat_values_for_an_open_mesh():
    array = blazarr.zeros((3, 4), dtype="i4", chunks=(2, 2))
    array.vindex[np.ix_([2, 0], [3, 0, 1])] = np.arange(1, 7)
    assert array[...].tolist() == [[5, 6, 0, 4], [0, 0, 0, 0], [2, 3, 0, 1]]


@pytest.mark.parametrize(
    ("indices", "is_range"),
    [
        ([4], True),
        ([1, 4, 7], True),
        ([-3, -2, -1], True),
        ([0, 2, 3, 6], False),
        ([2, 2], False),
        ([-1, 0], False),
    ],
)
def test_a_list_that_is_a_range_is_taken_as_a_slice(indices, is_range):
    assert isinstance(select(indices, (9,)).parts[0], Span) == is_range
    assert blazarr.array(np.arange(9), chunks=(2,))[indices].tolist() == np.arange(9)[indices].tolist()


@pytest.mark.parametrize("given", [False, True], ids=["new results", "into a batch"])
def test_a_batch_of_rows_takes_no_plan_for_each(given):
    model, rows = np.arange(1000 * 64).reshape(1000, 64), np.random.default_rng(0).integers(0, 1000, 300)
    array = blazarr.create_array({}, data=model, chunks=(1, 64), shards=(500, 64))
    with recorded(placement, "_strided") as planned:
        found = array.read_many(rows, out=np.empty((300, 64), model.dtype) if given else None)
    np.testing.assert_array_equal(found, model[rows])
    assert 0 < len(planned) < 10


@pytest.mark.parametrize("dtype", ["i4", str])
def test_a_batch_of_crops_takes_no_plan_for_each(dtype):
    model = np.arange(90 * 100).reshape(90, 100).astype(np.dtypes.StringDType() if dtype is str else dtype)
    array = blazarr.create_array({}, data=model, chunks=(8, 8), shards=(32, 64))
    crops = [np.s_[y : y + 12, x : x + 12] for y, x in np.random.default_rng(0).integers(0, 90, (100, 2))]
    with recorded(placement, "_strided") as planned:
        found = array.read_many(crops)
    assert [each.tolist() for each in found] == [model[crop].tolist() for crop in crops] and not planned


@pytest.mark.parametrize("compressors", [None, blazarr.codecs.BloscCodec(blocksize=4096)])
def test_crops_of_chunks_that_are_decoded_in_part(tmp_path, compressors):
    model = np.arange(1000 * 900, dtype="i4").reshape(1000, 900)
    array = blazarr.create_array(tmp_path, data=model, chunks=(400, 400), compressors=compressors)
    crops = [
        np.s_[y : y + 30, x : x + 50] for y, x in [(390, 380), (380, 0), (795, 790), (410, 850), (0, 420)]
    ]
    with recorded(skipping, "reaches") as asked:
        for found, crop in zip(array.read_many(crops), crops, strict=True):
            np.testing.assert_array_equal(found, model[crop])
    assert {type(regions[0].parts[0]) for *_, regions in asked} == {Crops}


def test_crops_far_out_in_a_huge_array():
    array = blazarr.create_array({}, shape=(2**63 - 1, 2**40), dtype="u1", chunks=(5, 3), fill_value=9)
    array[-3:, -2:] = 1
    found = array.read_many([np.s_[-4:, -3:], np.s_[:2, :2], np.s_[-2:, :1], np.s_[-1, -2:]])
    assert [int(each.sum()) for each in found] == [6 * 9 + 6, 36, 18, 2]


def test_a_write_through_a_permutation_finds_once_that_it_fills_its_chunks():
    order = np.random.default_rng(0).permutation(4000)
    array = blazarr.create_array({}, shape=order.shape, dtype=order.dtype, chunks=(500,))
    with recorded(Points, "filled") as asked:
        array[order] = order
    assert len(asked) == 1
    np.testing.assert_array_equal(array[...], np.arange(4000))
