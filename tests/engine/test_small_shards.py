"""Writes that work out several small shards as one step."""

import numpy as np
import pytest
import zarr

import blazarr
from blazarr.codecs import BytesCodec, ShardingCodec
from blazarr.engine import shard, tuning
from blazarr.engine.encode import Encoder
from blazarr.errors import CorruptChunkError
from tests.guarantees.helpers import before_each, files, recorded

VALUES = np.arange(1, 22 * 30 + 1, dtype="u2").reshape(22, 30)
GRID = {"chunks": (2, 4), "shards": (4, 8)}


def two_raw_shards(objects, location="end"):
    """Of four chunks of two bytes each, with no checksum on the index."""
    sharding = ShardingCodec(chunk_shape=(2,), index_codecs=[BytesCodec()], index_location=location)
    return blazarr.create((16,), chunks=(8,), dtype="u1", store=objects, codecs=[sharding])


def index(*entries):
    return np.array([*entries, *[(-1, -1)] * (4 - len(entries))], "<i8").tobytes()


@pytest.mark.parametrize("key", [np.s_[...], np.s_[1:-2, 3:], np.s_[5], np.s_[[0, 9, 21], [29, 2, 2]]])
@pytest.mark.parametrize("location", ["start", "end"])
def test_one_step_encodes_them_all_and_zarr_python_reads_them(tmp_path, key, location):
    shards = {"shape": (4, 8), "index_location": location}
    array, model = blazarr.create_array(tmp_path, data=VALUES, chunks=(2, 4), shards=shards), VALUES.copy()
    with recorded(Encoder, "encode") as steps, recorded(shard.ShardWriter, "commit") as alone:
        array[key] = model[key] = VALUES[key] + 1000
    assert (len(steps), alone) == (1, [])
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], model)


@pytest.mark.parametrize("compressors", [None, "auto"])
def test_their_bytes_are_those_of_shards_written_one_by_one(monkeypatch, compressors):
    together, alone, values = {}, {}, np.where(VALUES % 90 < 60, VALUES, 0)
    blazarr.create_array(together, data=values, compressors=compressors, **GRID)
    monkeypatch.setattr(tuning, "STEP_BYTES", 16)
    blazarr.create_array(alone, data=values, compressors=compressors, **GRID)
    assert together == alone


def test_a_shard_goes_with_its_last_chunk(tmp_path):
    array = blazarr.create_array(tmp_path, shape=(4, 24), dtype="u2", **GRID)
    array[0] = array[3, :8] = 1
    array[0, :20] = 0
    assert files(tmp_path) == ["c/0/0", "c/0/2", "zarr.json"]
    assert array[...].sum() == 12


@pytest.mark.parametrize("stored", [False, True])
def test_a_write_that_comes_between_is_built_on(tmp_path, stored):
    model = VALUES * stored
    array, rivals = blazarr.create_array(tmp_path, data=model, **GRID), [np.s_[2, 9], np.s_[0, 9]]

    def come_between(*_):
        while rivals:
            key = rivals.pop()
            array[key] = model[key] = 7

    with before_each(type(array.store), "put_together", come_between):
        array[1] = model[1] = 5
    assert not rivals
    np.testing.assert_array_equal(array[...], model)


def test_a_damaged_index_is_named_and_left_unless_it_is_covered(tmp_path):
    array = blazarr.create_array(tmp_path, data=VALUES, **GRID)
    (damaged := tmp_path / "c/0/3").write_bytes(b"short")
    with pytest.raises(CorruptChunkError, match="index of shard .*c/0/3"):
        array[0] = 1
    assert damaged.read_bytes() == b"short"
    array[:4] = 2
    assert (array[:4] == 2).all()


@pytest.mark.parametrize("length", [0, 1])
def test_a_damaged_chunk_that_is_not_touched_passes_along(length):
    array = two_raw_shards(objects := {})
    objects["c/0"] = b"ab" + index((0, length), (-1, -1), (-1, -1), (0, 2))
    array[6:10] = 0
    assert objects["c/0"] == b"a"[:length] + index((0, length))


def test_chunks_that_share_many_bytes_are_not_stored_many_times():
    array = two_raw_shards(objects := {})
    objects["c/0"] = bytes(1000) + index(*[(0, 1000)] * 3)
    array[6:10] = 1
    assert len(objects["c/0"]) == 1002 + len(index()) and array[6:10].tolist() == [1] * 4


@pytest.mark.parametrize("location", ["start", "end"])
def test_a_shard_that_is_mostly_unused_bytes_is_updated(location):
    array, unused = two_raw_shards(objects := {}, location), bytes(4 << 20)
    if location == "start":
        objects["c/0"] = index((len(index()), 2)) + b"\5\6" + unused
    else:  # what is fetched of it ends in zeros, which are a sound index
        objects["c/0"] = b"\5\6" + unused + index((0, 2))
    array[7:9] = 1
    assert array[:10].tolist() == [5, 6, 0, 0, 0, 0, 0, 1, 1, 0]
