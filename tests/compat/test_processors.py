"""What is stored must mean the same on every processor."""

import sys

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.codecs import ShardingCodec
from blazarr.errors import MetadataValidationError
from blazarr.format import ArrayMetadata

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("fill", "stored", "may_omit"),
    [(np.nan, "i4", False), (-9999.0, "u2", False), (1e20, "i4", False), (7.5, "u2", True)],
)
def test_a_fill_with_no_defined_cast_stands_for_no_inner_chunk(tmp_path, fill, stored, may_omit, nested):
    with np.errstate(all="ignore"):
        here = float(np.array(fill).astype(stored))
    sharding = ShardingCodec(chunk_shape=(2,))
    z = blazarr.create_array(
        tmp_path,
        shape=4,
        chunks=4,
        dtype="f8",
        fill_value=fill,
        filters=[numcodecs.FixedScaleOffset(0, 1, "f8", stored)],
        serializer=ShardingCodec(chunk_shape=(4,), codecs=[sharding]) if nested else sharding,
        compressors=None,
    )
    z[:] = [1, 2, here, here]
    absent_entry = b"\xff" * 16
    assert (absent_entry in (tmp_path / "c/0").read_bytes()) == may_omit
    assert z[:].tolist() == [1, 2, here, here]


def test_a_32_bit_python_refuses_what_its_indices_cannot_reach(monkeypatch):
    monkeypatch.setattr(sys, "maxsize", 2**31 - 1)
    assert blazarr.create_array(None, shape=(2**20, 2**20), chunks=(4, 4), dtype="u1").size == 2**40
    with pytest.raises(MetadataValidationError, match="too long for a 32-bit Python"):
        blazarr.create_array(None, shape=2**31, chunks=4, dtype="u1")
    with pytest.raises(MetadataValidationError, match="too large to address"):
        blazarr.create_array(None, shape=2**30, chunks=2**30, dtype="u2")


def test_v3_bytes_with_no_endian_are_little_on_a_big_endian_machine(monkeypatch):
    document = blazarr.create_array(None, shape=4, dtype="i4").metadata.to_dict() | {"codecs": ["bytes"]}
    monkeypatch.setattr(sys, "byteorder", "big")
    [codec] = ArrayMetadata({"zarr.json": document}).codecs
    assert codec.configuration == {"endian": "little"}
