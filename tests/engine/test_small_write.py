"""A write inside one chunk skips the plan, and stores just what the write loop would."""

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, TransposeCodec
from blazarr.engine import small_write, write
from blazarr.errors import CorruptChunkError
from tests.guarantees.helpers import files, recorded

SHAPE, CHUNKS = (5, 7, 12), (2, 1, 6)
FRAME = np.arange(1, 13, dtype="<i4").reshape(2, 6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None, "fill_value": 3},
        {"compressors": BloscCodec(), "config": {"write_empty_chunks": True}},
        {"filters": [TransposeCodec(order=(2, 0, 1))]},
        {"zarr_format": 2, "order": "F", "dtype": ">i4"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("key", "value", "planned"),
    [
        (np.s_[2:4, 3, 6:], FRAME, False),
        (np.s_[2:4, 3, 6:], np.asfortranarray(FRAME), False),
        (np.s_[2:4, 3, 6:], FRAME.astype("u1")[::-1], False),
        (np.s_[3:1:-1, 3, :5:-1], FRAME[::-1, ::-1], False),
        (np.s_[2:4, None, 3, 6:], FRAME[0], False),
        (np.s_[2:4, 3, 6:], 0, False),
        (np.s_[2:4, 3, 6:, True], 3, False),
        (np.s_[3, 3, 7::2], [4, 5, 6], False),
        (np.s_[3, 3, 11], 0, False),
        (np.s_[4, 3, 1:6], 9, False),
        (np.s_[4, 3, :6], 9, True),  # all of a chunk but its padding
        (np.s_[1:3, 3, 6:], FRAME, True),
        (np.s_[3, 3, [9, 7]], [1, 2], True),
    ],
    ids=str,
)
@pytest.mark.parametrize("written_before", [False, True])
def test_the_same_files_with_or_without_a_plan(
    tmp_path, monkeypatch, options, key, value, planned, written_before
):
    options = {"shape": SHAPE, "chunks": CHUNKS, "dtype": "<i4", "fill_value": 0} | options
    folders = tmp_path / "short", tmp_path / "long"
    short, long = (blazarr.create_array(folder, **options) for folder in folders)
    model = np.full(SHAPE, options["fill_value"], options["dtype"])
    if written_before:
        model[...] = short[...] = long[...] = np.arange(model.size).reshape(SHAPE)
    with recorded(write.Write, "run") as plans:
        model[key] = short[key] = value
    monkeypatch.setattr(small_write, "write", lambda *_: False)
    long[key] = value
    assert len(plans) == planned
    np.testing.assert_array_equal(short[...], model)
    found, expected = ({name: (each / name).read_bytes() for name in files(each)} for each in folders)
    assert found == expected


def test_an_array_with_no_axes(tmp_path):
    array = blazarr.create_array(tmp_path, shape=(), dtype="f8")
    array[...] = 2.5
    assert array[()] == 2.5
    array[()] = 0
    assert files(tmp_path) == ["zarr.json"]


def test_a_damaged_chunk_is_kept_from_a_partial_write_and_mended_by_a_whole_one(tmp_path):
    array = blazarr.create_array(tmp_path, data=FRAME, chunks=(1, 6))
    (tmp_path / "c/1/0").write_bytes(b"damaged")
    with pytest.raises(CorruptChunkError, match="c/1/0"):
        array[1, 2] = 5
    assert (tmp_path / "c/1/0").read_bytes() == b"damaged"
    assert files(tmp_path) == ["c/0/0", "c/1/0", "zarr.json"]
    array[1] = FRAME[1]
    np.testing.assert_array_equal(array[...], FRAME)
