"""The entries of a zip are read many at a time, with the checks that each would get alone."""

import io
import itertools
import random
import zipfile

import numpy as np
import pytest

import blazarr
from blazarr.errors import CorruptChunkError, StorageError
from blazarr.storage import ZipStore, zip_entries
from tests.guarantees.helpers import recorded
from tests.support.memory import traced

STORED, DEFLATED = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
VALUES = np.arange(20 * 24, dtype="u2").reshape(20, 24) * (np.arange(24) > 3).astype("u2")
mixes = pytest.mark.parametrize("methods", [[STORED], [DEFLATED], [STORED, DEFLATED]], ids=str)


def zipped(objects, methods):
    """In no order, and with extra fields of several lengths."""
    dice, file = random.Random(0), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for key, method in zip(dice.sample(sorted(objects), len(objects)), itertools.cycle(methods)):
            info = zipfile.ZipInfo(key)
            info.extra = b"xy\0\0" * dice.randrange(3)
            archive.writestr(info, objects[key], method)
    return file.getvalue()


def zip_of_values(path, methods, **layout):
    blazarr.create_array(objects := {}, data=VALUES, chunks=(2, 4), **layout)
    path.write_bytes(zipped(objects, methods))
    return path


@mixes
@pytest.mark.parametrize("compressors", ["auto", None])
def test_chunks_are_not_opened_one_by_one(tmp_path, methods, compressors):
    array = blazarr.open(zip_of_values(tmp_path / "x.zip", methods, compressors=compressors), mode="r")
    with recorded(zip_entries.Entry, "open") as opened:
        np.testing.assert_array_equal(array[...], VALUES)
    assert not opened


@pytest.mark.parametrize("method", [STORED, DEFLATED])
def test_the_chunks_of_a_shard_are_not_read_one_by_one(tmp_path, method):
    array = blazarr.open(zip_of_values(tmp_path / "x.zip", [method], shards=(20, 24)), mode="r")
    reader = zip_entries._StoredReader if method == STORED else zip_entries._InflatingReader
    with recorded(reader, "read_into") as reads:
        np.testing.assert_array_equal(array[...], VALUES)
    assert len(reads) <= 1


@mixes
@pytest.mark.parametrize("shards", [None, (4, 12)])
def test_without_shortcuts(tmp_path, portable, methods, shards):
    path = zip_of_values(tmp_path / "x.zip", methods, shards=shards)
    for source in path, io.BytesIO(path.read_bytes()):
        np.testing.assert_array_equal(blazarr.open(ZipStore(source), mode="r")[1:, ::3], VALUES[1:, ::3])


@pytest.mark.parametrize("shards", [None, (4, 12)])
def test_saved_entries_among_changed_ones(tmp_path, shards):
    expected = VALUES.copy()
    with ZipStore(zip_of_values(tmp_path / "x.zip", [STORED], shards=shards), mode="a") as store:
        array = blazarr.open_array(store)
        array[5:9, 3:14] = expected[5:9, 3:14] = 7
        np.testing.assert_array_equal(array[...], expected)


@mixes
def test_damage_is_met_as_by_a_read_of_each_entry(tmp_path, methods):
    dice = random.Random(0)
    objects = {key: dice.randbytes(10) * 3 for key in "abc"}
    sound, errors = zipped(objects, methods), 0

    def outcome(read):
        try:
            return [data and bytes(data) for data in read(ZipStore(path))]
        except (CorruptChunkError, StorageError) as error:
            return str(error)

    for position in range(len(sound)):
        damaged = bytearray(sound)
        damaged[position] ^= 1 << dice.randrange(8)
        (path := tmp_path / f"{position}.zip").write_bytes(damaged)
        together = outcome(lambda store: store.get_many(list(objects), 50, memoryview(bytearray(150))))
        assert together == outcome(lambda store: [store.get(key, 50) for key in objects]), position
        errors += isinstance(together, str)
    assert errors > 60


def test_a_bomb_among_chunks_is_named_and_not_inflated(tmp_path):
    blazarr.create_array(objects := {}, data=VALUES, chunks=(2, 4), compressors=None)
    (path := tmp_path / "x.zip").write_bytes(zipped(objects | {"c/3/3": bytes(50 << 20)}, [DEFLATED]))
    array = blazarr.open(path, mode="r")
    with traced() as memory, pytest.raises(CorruptChunkError, match=r"c/3/3 .* longer"):
        array[...]
    assert memory.peak < 4 << 20
