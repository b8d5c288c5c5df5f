"""A read of one whole small chunk skips the plan and any window, but none of the checks."""

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from blazarr.engine import read, small_read
from blazarr.errors import CorruptChunkError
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
