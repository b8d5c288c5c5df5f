"""Masks that select much, at the sizes that users meet."""

import tracemalloc

import numpy as np
import pytest

import blazarr


def ring(side):
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    return abs(np.hypot(y, x) - 0.75) < 0.15


def peak_during(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layout", [{"chunks": (500, 500)}, {"chunks": (100, 100), "shards": (4000, 4000)}])
def test_the_points_are_never_all_listed(tmp_path, layout):
    model, mask = np.arange(4000**2, dtype="i4").reshape(4000, 4000), ring(4000)
    array = blazarr.create_array(tmp_path, data=model, compressors=None, config={"max_workers": 1}, **layout)
    values = np.empty(mask.sum(), "i4")
    one_list = len(values) * np.dtype(np.intp).itemsize
    assert peak_during(lambda: array.read(mask, out=values)) < one_list
    np.testing.assert_array_equal(values, model[mask])
    model[mask] = values = -values
    assert peak_during(lambda: array.set_mask_selection(mask, values)) < one_list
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
