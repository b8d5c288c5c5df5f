"""A read of one whole small chunk skips the plan and any window, but none of the checks."""

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from blazarr.engine import read, small_read
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from blazarr.storage import LocalStore
from tests.guarantees.helpers import recorded

codecs = pytest.mark.parametrize(
    "compressors", [[ZstdCodec()], [BloscCodec()], [GzipCodec()], [ZstdCodec(), Crc32cCodec()]], ids=str
)
sides = pytest.mark.parametrize("side", [9, 400])


def frames(side):
    return np.random.default_rng(0).integers(1, 99, (3, side, side + 1), "<i4")


@codecs
@sides
@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({}, 0),
        ({"sharded": True}, 0),
        ({"config": {"order": "F"}}, 1),
        ({"filters": [TransposeCodec(order=(0, 2, 1))]}, 1),
        ({"filters": [TransposeCodec(order=(0, 2, 1))], "config": {"order": "F"}}, 1),
    ],
    ids=str,
)
def test_a_frame_is_decoded_into_the_result_where_they_lie_alike(compressors, side, options, windows):
    values, options = frames(side), dict(options)
    shards = values.shape if options.pop("sharded", False) else None
    array = blazarr.create_array(
        {}, data=values, chunks=values[:1].shape, shards=shards, compressors=compressors, **options
    )
    with recorded(read.Read, "run") as plans, recorded(small_read, "open_window") as opened:
        np.testing.assert_array_equal(array[1], values[1], strict=True)
    assert (len(plans), len(opened)) == (0, windows)


@codecs
@sides
@pytest.mark.parametrize("fault", ["cut", "empty", "shorter", "longer"])
def test_a_frame_of_the_wrong_length_is_refused(tmp_path, compressors, side, fault):
    def stored(name, values):
        return blazarr.create_array(
            tmp_path / name, data=values, chunks=values[:1].shape, compressors=compressors
        )

    array = stored("good", frames(side))
    stored("other", frames(side + {"shorter": -1, "longer": 1}.get(fault, 0)))
    data = (tmp_path / "other/c/1/0/0").read_bytes()
    (tmp_path / "good/c/1/0/0").write_bytes({"cut": data[:-1], "empty": b""}.get(fault, data))
    with pytest.raises(CorruptChunkError, match="c/1/0/0"):
        array[1]


@pytest.mark.parametrize("dtype", ["<i4", ">f8", "U3"])
@pytest.mark.parametrize("shards", [None, (4, 2)])
def test_after_an_absent_object_only_those_that_are_there_are_opened(tmp_path, shards, dtype):
    model = np.full((24, 2), 7, dtype)
    layout = {"chunks": (2, 2) if shards else (4, 2), "shards": shards, "fill_value": model[0, 0]}
    array = blazarr.create_array(tmp_path, shape=model.shape, dtype=dtype, **layout)
    array[12:20] = model[12:20] = np.full((), 1, dtype)
    with recorded(LocalStore, "open") as opened:
        found = [array[row, 0] for row in range(0, 24, 4)]
    assert [key for _, key in opened] == ["c/0/0", "c/3/0", "c/4/0", "c/5/0"]
    assert [(each, type(each)) for each in found] == [(each, type(each)) for each in model[::4, 0]]
    np.testing.assert_array_equal(array[1], model[1].astype(array.dtype), strict=True)
    blazarr.open_array(tmp_path)[1] = model[12]
    np.testing.assert_array_equal(array[1], model[12])


def test_absent_chunks_in_a_row_are_each_refused_on_request(tmp_path):
    array = blazarr.create_array(
        tmp_path, shape=4, chunks=1, dtype="i4", config={"read_missing_chunks": False}
    )
    for index in range(4):
        with pytest.raises(ChunkNotFoundError, match=f"c/{index}"):
            array[index]
