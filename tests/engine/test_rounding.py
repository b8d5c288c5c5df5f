"""`bitround` has nothing to undo, so its arrays take every route. Each must still round what it stores."""

import numcodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blazarr
from blazarr.codecs import BloscCodec, blosc_window
from blazarr.tools import copy
from tests.engine.test_against_numpy import seeds
from tests.guarantees.helpers import recorded
from tests.support.layouts import keys, layouts
from tests.support.stores import STORES

KEEPBITS = 3
BITROUND = {"name": "bitround", "configuration": {"keepbits": KEEPBITS}}


def rounded(values):
    flat = np.array(values, values.dtype.newbyteorder("=")).ravel()
    floats = flat.view(flat.real.dtype)
    return numcodecs.BitRound(KEEPBITS).encode(floats).view(flat.dtype).reshape(values.shape)


@settings(max_examples=40)
@given(layouts(min_dims=1, min_side=1), st.data())
def test_every_write_rounds(route, layout, data):
    dtype, filters = data.draw(st.sampled_from(["f2", "f4", "f8", "c8"])), layout.get("filters", [])
    layout |= {"dtype": dtype, "filters": data.draw(st.permutations([*filters, BITROUND]))}
    store = data.draw(st.sampled_from(STORES))()
    array = blazarr.create_array(store, config={"max_workers": 3}, **layout)
    model = np.full(layout["shape"], layout["fill_value"], dtype)
    for _ in range(3):
        key = data.draw(keys(model.shape) | st.just(...))
        shape = data.draw(st.sampled_from([model[key].shape, ()]))
        value = np.asarray(np.random.default_rng(data.draw(seeds)).random(shape) * 100, dtype)
        kept = value.copy()
        array[key], model[key] = value, rounded(value)
        np.testing.assert_array_equal(value, kept)
        key = data.draw(keys(model.shape))
        np.testing.assert_array_equal(array[key], model[key])
    np.testing.assert_array_equal(array[...], model)


@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_the_stored_bytes_in_v2(route, dtype, order):
    values, store = (np.random.default_rng(0).random((6, 10)) * 100).astype(dtype), {}
    options = {"filters": [numcodecs.BitRound(KEEPBITS)], "compressors": None, "order": order}
    blazarr.create_array(store, data=values, chunks=(6, 10), zarr_format=2, **options)
    assert bytes(store["0.0"]) == rounded(values).astype(dtype).tobytes(order)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_read_of_one_element_decodes_no_whole_chunk(zarr_format):
    values = np.random.default_rng(0).random((1024, 1024), "f4")
    options = {"filters": [numcodecs.BitRound(KEEPBITS)], "compressors": BloscCodec()}
    array = blazarr.create_array({}, data=values, chunks=values.shape, zarr_format=zarr_format, **options)
    with recorded(blosc_window.BloscWindow, "read_into") as reads:
        assert array[700, 5] == rounded(values)[700, 5]
    assert [len(out) for _, _, out in reads] == [4]


def test_a_copy_to_v2_is_not_big_endian(tmp_path):
    values, big = np.linspace(0, 9, 20, dtype="f4"), {"name": "bytes", "configuration": {"endian": "big"}}
    blazarr.create_array(tmp_path / "source", data=values, filters=[BITROUND], serializer=big)
    copy(tmp_path / "source", tmp_path / "copy", zarr_format=2)
    np.testing.assert_array_equal(blazarr.open(tmp_path / "copy")[...], rounded(values), strict=True)
