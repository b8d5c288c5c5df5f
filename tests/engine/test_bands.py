"""Steps follow the rows of the result, across chunks and shards."""

import errno
import math
import random

import numpy as np
import pytest

import blazarr
from blazarr.engine import bands, read, tuning
from blazarr.errors import ChunkNotFoundError, CorruptChunkError
from blazarr.storage import files
from tests.guarantees.helpers import before_each, recorded


@pytest.fixture
def tiny_bands(monkeypatch):
    for name, value in {"BAND_SLAB_BYTES": 16, "RAW_SLAB_BYTES": 128, "LEAST_RAW_SHARE_BYTES": 1}.items():
        monkeypatch.setattr(tuning, name, value)


@pytest.fixture
def outcomes(monkeypatch):
    found, original = [], bands.read
    monkeypatch.setattr(bands, "read", lambda *given: found.append(done := original(*given)) or done)
    return found


def test_bands_give_what_numpy_gives(tmp_path, tiny_bands, outcomes):
    for seed in range(400):
        dice = random.Random(seed)
        chunks = (*[dice.choice([1, 2, 5, 9]) for _ in range(dice.randint(1, 3))], dice.choice([1, 2, 3, 4]))
        shape = tuple(dice.randint(edge, 4 * edge) for edge in chunks)
        values = np.arange(1, math.prod(shape) + 1, dtype=dice.choice(["i2", "i4"])).reshape(shape)
        if dice.random() < 0.3:
            values[tuple(map(slice, chunks))] = 0
        array = blazarr.create_array(
            tmp_path / str(seed),
            data=values,
            chunks=chunks,
            shards=dice.choice([None, tuple(edge * dice.randint(1, 3) for edge in chunks)]),
            serializer={"name": "bytes", "configuration": {"endian": dice.choice(["little", "big"])}},
            compressors=None,
            config={"max_workers": dice.choice([1, 3])},
        )
        for _ in range(4):
            ends = [(dice.randrange(n), dice.choice([n, n - 1]), dice.choice([1, 1, 2, 3])) for n in shape]
            key = tuple(dice.choice([slice(None), slice(None), slice(*each), each[0]]) for each in ends)
            np.testing.assert_array_equal(array[key], values[key], str(seed), strict=True)
    assert outcomes.count(True) > 300 and outcomes.count(False) > 20


@pytest.mark.parametrize("shards", [None, (128, 256, 128)])
def test_a_step_of_a_band_fills_one_stretch_and_no_byte_is_read_twice(tmp_path, outcomes, shards):
    values = np.arange(1, (128 * 256 * 256) + 1, dtype="i4").reshape(128, 256, 256)
    array = blazarr.create_array(
        tmp_path, data=values, chunks=(128, 128, 64), shards=shards, compressors=None
    )
    with recorded(files.FileReader, "read_into") as reads:
        assert np.array_equal(array[:], values)
    assert outcomes == [True]
    assert [len(out) for *_, out in reads] == [values[:16, :128, :64].nbytes] * 64


@pytest.fixture
def tiles(tmp_path, tiny_bands):
    values = np.arange(1, 193, dtype="i4").reshape(16, 12)
    return blazarr.create_array(tmp_path, data=values, chunks=(16, 4), compressors=None), values


@pytest.mark.parametrize("length", [0, 255, 257])
def test_a_damaged_chunk_of_a_band_is_named(tmp_path, tiles, outcomes, length):
    (tmp_path / "c/0/1").write_bytes(bytes(length))
    with pytest.raises(CorruptChunkError, match="c/0/1"):
        tiles[0][:]
    assert outcomes == [False]


def test_an_absent_chunk_of_a_band_can_be_refused(tmp_path, tiles, outcomes):
    (tmp_path / "c/0/2").unlink()
    with pytest.raises(ChunkNotFoundError, match="c/0/2"):
        tiles[0].with_config({"read_missing_chunks": False})[:]
    assert outcomes == [False]


def test_a_band_does_without_descriptors_that_it_cannot_have(tiles, outcomes):
    def refuse_the_third(_):
        if len(opened) == 3:
            raise OSError(errno.EMFILE, "too many open files")

    with before_each(files, "open_file", refuse_the_third), recorded(files, "open_file") as opened:
        assert np.array_equal(tiles[0][:], tiles[1])
    assert outcomes == [False]


@pytest.mark.parametrize("per_step", [20, 40, 80])
def test_compressed_steps_take_whole_rows_from_shards_that_lie_side_by_side(tmp_path, monkeypatch, per_step):
    values = np.arange(1, 64 * 80 + 1, dtype="u2").reshape(64, 80)
    values[:16, 20:40] = 0
    options = {"chunks": (2, 2), "shards": (16, 20), "config": {"max_workers": 1}}
    array = blazarr.create_array(tmp_path, data=values, **options)
    monkeypatch.setattr(tuning, "STEP_BYTES", 8 * per_step)
    with recorded(read.Read, "_step") as steps:
        assert np.array_equal(array[:], values)
    assert {run.stop - run.start for _, _, run, *_ in steps} == {max(per_step, 40)}
    assert np.array_equal(array[3:-5, 7:-3], values[3:-5, 7:-3])


def test_a_band_that_comes_out_wider_than_asked_keeps_its_planes_whole(tmp_path, tiny_bands, outcomes):
    values = np.arange(1, 9 * 6 * 6 + 1, dtype="i4").reshape(9, 6, 6)
    array = blazarr.create_array(tmp_path, data=values, chunks=(9, 2, 2), compressors=None)
    assert np.array_equal(array[:], values) and outcomes == [True]


def test_chunks_in_a_zip_are_still_read_whole_and_checked(tmp_path):
    values, path = np.arange(1, (2 << 20) + 1, dtype="u4").reshape(512, -1), tmp_path / "a.zip"
    with blazarr.storage.ZipStore(path, mode="w") as store:
        blazarr.create_array(store, data=values, chunks=(512, 1024), compressors=None)
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    with blazarr.storage.ZipStore(path, mode="r") as store, pytest.raises(CorruptChunkError, match="CRC-32"):
        blazarr.open_array(store, mode="r")[:]


def test_a_plane_through_large_chunks_is_one_band(tmp_path, outcomes):
    values = np.arange(1, 64 * 256 * 256 + 1, dtype="i4").reshape(64, 256, 256)
    array = blazarr.create_array(tmp_path, data=values, chunks=(64, 128, 64), compressors=None)
    with recorded(files.FileReader, "read_into") as reads:
        assert np.array_equal(array[40], values[40])
    assert outcomes == [True] and sum(len(out) for *_, out in reads) == values[40].nbytes
    assert np.array_equal(array[:, 40], values[:, 40]) and outcomes == [True]
