"""Which chunks count as all fill, and so are not stored."""

import numpy as np
import pytest

import blazarr
from blazarr.engine import blocks
from blazarr.engine.blocks import Layout

FILLS = [
    np.array(0, "u1"),
    np.array(7, "u1"),
    np.array(-2, ">i2"),
    np.array(-0.0, "f4"),
    np.array(np.nan, "f8"),
    np.array(1j, "c16"),
    np.array(b"ab", "S3"),
    np.array((1, 2.0), [("a", "u2"), ("b", "f4")]),
]


@pytest.mark.parametrize("fill", FILLS, ids=repr)
@pytest.mark.parametrize("length", [1, 6, 37, 64])
def test_any_one_bit_makes_a_chunk_differ(fill, length, monkeypatch):
    monkeypatch.setattr(blocks, "_SCAN_ITEMS", 3)
    layout = Layout((length,), (0,), fill.dtype, fill)
    block = np.full((2 * layout.nbytes + 1, length), fill)
    places = np.arange(layout.nbytes)
    block.view("u1")[2 * places + 1, places] ^= (1 << places % 8).astype("u1")
    assert layout.all_fill(block) == [place % 2 == 0 for place in range(len(block))]


@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("blank", [0, 1, 100, 399])
def test_a_chunk_that_begins_with_fill(route, compressors, blank):
    values = np.arange(1200, dtype="u2").reshape(3, 400)
    values[0, :blank] = values[1] = 9
    array = blazarr.create_array({}, data=values, chunks=(1, 400), fill_value=9, compressors=compressors)
    assert array.nchunks_initialized == 2
    np.testing.assert_array_equal(array[:], values)


@pytest.mark.parametrize("key", [np.s_[:, 3::2], np.s_[[1, 2, 5], 3]], ids=["slices", "points"])
def test_writing_fill_into_part_of_a_chunk_keeps_the_rest(key):
    array = blazarr.create_array({}, shape=(6, 8), chunks=(2, 8), dtype="u2")
    array[0, 0] = array[5, 7] = array[2, 3] = 1
    expected = array[:]
    array[key] = expected[key] = 0
    np.testing.assert_array_equal(array[:], expected)
    assert array.nchunks_initialized == expected.reshape(3, -1).any(axis=1).sum()
