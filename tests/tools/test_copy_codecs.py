"""A copy has its source's values, whatever the codecs, and keeps those that it can."""

import json

import numcodecs
import numpy as np
import pytest
from numcodecs import AsType, Base64, BitRound, Categorize, Delta, FixedScaleOffset, Quantize, Shuffle

import blazarr
from blazarr.codecs import Crc32cCodec, ShardingCodec, ZstdCodec
from blazarr.errors import ZarrUserWarning
from blazarr.storage import MemoryStore
from blazarr.tools import copy, info, verify
from tests.support.samples import sample

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

KELVIN = FixedScaleOffset(offset=273, scale=100, dtype="f4", astype="i2")
# No step from one to the next exceeds a byte, except from the end of a chunk of 4 by 20.
RAMPS = np.tile(np.arange(80).reshape(4, 20) * 3 + 200, (10, 2))
NOISE = np.random.default_rng(0).uniform(100, 500, (40, 40))
CHANGES = [{"chunks": (8, 13)}, {"compressor": "gzip"}, {"zarr_format": 2}, {"zarr_format": 3}]


def copied(folder, values, filters, rows=slice(None), changes=CHANGES[0], **options):
    """Checks the copy against its source, and returns its codecs as text."""
    source = blazarr.create_array(
        folder / "in", shape=values.shape, dtype=values.dtype, chunks=(4, 20), filters=filters, **options
    )
    source[rows] = values[rows]
    copy(folder / "in", folder / "out", **changes)
    np.testing.assert_array_equal(zarr.open_array(folder / "out", mode="r")[...], source[...])
    return json.dumps(info(folder / "out")["codecs"])


@pytest.mark.parametrize("changes", CHANGES)
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("values", "filters"),
    [
        (RAMPS.astype("i4") - 200, [Delta("i4", "i1")]),
        (RAMPS.astype("i4") - 200, [Delta("i4"), AsType("i1", "i4")]),
        (NOISE, [Delta("f8", "f4"), Quantize(3, "f4")]),
        (NOISE.astype("f4") / 3 + 400, [FixedScaleOffset(500, 1e5, "f4", "i4")]),
        (NOISE.astype("i4"), [FixedScaleOffset(0, 0.7, "i4", "i2")]),
    ],
)
def test_filters_that_would_change_the_values(tmp_path, values, filters, zarr_format, changes):
    copied(tmp_path, values, filters, changes=changes, zarr_format=zarr_format)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("codec", "fill"), [(KELVIN, np.nan), (BitRound(7), -9999), (AsType("f2", "f4"), -9999)]
)
def test_the_fill_of_absent_chunks_is_not_rounded(tmp_path, codec, fill, zarr_format):
    values, options = NOISE.astype("f4"), {"fill_value": fill, "zarr_format": zarr_format}
    assert codec.codec_id not in copied(tmp_path / "gaps", values, [codec], slice(4), **options)
    assert codec.codec_id in copied(tmp_path / "full", values, [codec], **options)
    assert codec.codec_id in copied(tmp_path / "same", values, [codec], slice(4), CHANGES[1], **options)


def test_a_fill_that_is_written_out_is_not_rounded(tmp_path):
    options = {"fill_value": -9999, "dimension_names": ["y", "x"], "attributes": {"_FillValue": -1}}
    copied(tmp_path, NOISE.astype("f4"), [BitRound(7)], slice(4), {"zarr_format": 2}, **options)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_filters_that_give_the_values_back_stay(tmp_path, zarr_format):
    filters, options = [KELVIN, Delta("i2")], {"fill_value": 273, "zarr_format": zarr_format}
    codecs = copied(tmp_path, NOISE.astype("f4"), filters, slice(4), **options)
    assert "fixedscaleoffset" in codecs and "delta" in codecs


def test_a_filter_on_single_bytes_does_not_reach_v3(tmp_path):
    copied(tmp_path, RAMPS.astype("i4"), [Delta("u1")], changes={"zarr_format": 3}, zarr_format=2)


def test_codecs_around_the_shards_move_inside(tmp_path):
    around = {"serializer": ShardingCodec(chunk_shape=(2, 10)), "compressors": [ZstdCodec(), Crc32cCodec()]}
    copied(tmp_path, NOISE, None, **around)
    for name in ("in", "out"):
        assert [codec["name"] for codec in info(tmp_path / name)["codecs"]] == ["bytes", "zstd", "crc32c"]


@pytest.mark.parametrize("checksum", ["crc32c", "numcodecs.crc32c", "numcodecs.fletcher32"])
def test_a_checksum_outlasts_the_compressor(tmp_path, checksum):
    codecs = copied(tmp_path, NOISE, None, changes={"compressor": "gzip"}, compressors=["zstd", checksum])
    assert [codec["name"] for codec in json.loads(codecs)] == ["bytes", "gzip", checksum]


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 3), (3, 2), (3, 3)])
def test_a_filter_that_rounds_is_not_applied_again(before, after):
    values, store = np.random.default_rng(0).lognormal(0, 5, 500).astype("f4"), MemoryStore()
    source = blazarr.create_array(
        {}, data=values, chunks=(50,), filters="numcodecs.delta", zarr_format=before
    )
    copy(source, store, chunks=(77,), zarr_format=after)
    np.testing.assert_array_equal(blazarr.open_array(store, mode="r")[:], source[:])


@pytest.mark.parametrize("order", "CF")
def test_v2_filters_in_v3(tmp_path, order):
    values, filters = sample("i4", (25, 13)), [Delta("i4"), Shuffle(4)]
    blazarr.create_array(
        tmp_path / "in", data=values, chunks=(9, 5), filters=filters, order=order, zarr_format=2
    )
    copy(tmp_path / "in", tmp_path / "out", zarr_format=3)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out", mode="r")[:], values)


def test_a_shuffle_goes_with_the_filter_that_it_was_set_for(tmp_path):
    filters, changes = [FixedScaleOffset(0, 10, "i2", "i4"), Shuffle(4)], {"chunks": (3, 3)}
    copied(tmp_path, RAMPS.astype("i2"), filters, changes=changes, zarr_format=2)


@pytest.mark.parametrize(
    ("zarr_format", "old", "new"),
    [(2, {"id": "zstd", "checksum": True}, "zstd:3"), (3, ZstdCodec(checksum=True), "zstd:3")]
    + [(2, {"id": "fletcher32"}, new) for new in ("none", "blosc-lz4:0")],
)
def test_a_new_compressor_keeps_the_checksum(tmp_path, zarr_format, old, new):
    copied(tmp_path, NOISE, None, changes={"compressor": new}, compressors=old, zarr_format=zarr_format)
    chunk = tmp_path / "out" / ("0.0" if zarr_format == 2 else "c/0/0")
    damaged = bytearray(chunk.read_bytes())
    damaged[100] ^= 1
    chunk.write_bytes(damaged)
    assert len(verify(tmp_path / "out")["damaged"]) == 1


@pytest.mark.parametrize(
    ("values", "codecs"),
    [
        (NOISE, [Quantize(2, "f8", "f4")]),
        (NOISE, [Base64()]),
        (RAMPS.astype("u1"), [Base64(), Shuffle(3)]),
        (RAMPS.astype("i4"), [Delta("i4"), Delta("i2")]),
        (np.where(NOISE > 300, "hot", "cold"), [Categorize(["hot", "cold"], "U4")]),
    ],
    ids=["quantize", "base64", "shuffled base64", "two deltas", "categorize"],
)
def test_codecs_that_zarr_python_reads_only_in_v2_stay_out_of_v3(tmp_path, values, codecs):
    assert codecs[0].codec_id not in copied(
        tmp_path, values, codecs, changes={"zarr_format": 3}, zarr_format=2
    )


class Tile(numcodecs.abc.Codec):
    """As another package's filter for images, which may be told their shape."""

    codec_id = "test_tile"

    def __init__(self, shape=None):
        self.shape = shape

    def encode(self, values):
        if values.shape != (4, 20):
            raise ValueError("not a tile")
        return values

    def decode(self, data, out=None):
        return numcodecs.compat.ndarray_copy(data, out)


@pytest.fixture
def tiles(monkeypatch):
    monkeypatch.setitem(numcodecs.registry.codec_registry, Tile.codec_id, Tile)


def test_a_filter_that_is_set_for_the_old_chunks_is_dropped(tmp_path, tiles):
    assert "tile" not in copied(tmp_path / "other", NOISE, [Tile([4, 20])], zarr_format=2)
    assert "tile" in copied(tmp_path / "same", NOISE, [Tile([4, 20])], changes=CHANGES[1], zarr_format=2)


def test_a_codec_that_refuses_the_new_chunks_costs_nothing_of_the_destination(tmp_path, tiles):
    blazarr.create_array(tmp_path / "in", data=NOISE, chunks=(4, 20), filters=[Tile()], zarr_format=2)
    blazarr.create_array(tmp_path / "out", data=[1, 2])
    with pytest.raises(ValueError, match=r"in: test_tile cannot encode chunks of shape \(8, 13\): not a"):
        copy(tmp_path / "in", tmp_path / "out", chunks=(8, 13), overwrite=True)
    assert blazarr.load(tmp_path / "out").tolist() == [1, 2]


def test_a_codec_that_refuses_zeros_still_copies(tmp_path, tiles, monkeypatch):
    monkeypatch.setattr(Tile, "encode", lambda self, values: values if values.all() else 1 / 0)
    assert "tile" in copied(tmp_path, NOISE, [Tile()], changes={"chunks": (8, 8)}, zarr_format=2)


def test_another_packages_codec_goes_to_v3_with_a_warning(tmp_path, tiles):
    blazarr.create_array(tmp_path / "in", data=NOISE, chunks=(4, 20), compressors=Tile(), zarr_format=2)
    with pytest.warns(ZarrUserWarning, match="zarr-python may not know 'test_tile'"):
        copy(tmp_path / "in", tmp_path / "kept", zarr_format=3)
    np.testing.assert_array_equal(blazarr.load(tmp_path / "kept"), NOISE)
    copy(tmp_path / "in", tmp_path / "replaced", zarr_format=3, compressor="zstd")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "replaced")[:], NOISE)
