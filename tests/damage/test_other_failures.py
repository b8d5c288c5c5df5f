"""A read that fails for another cause must not call sound data damaged: its owner might delete it."""

import io
import itertools
import sys
import tempfile
import zipfile
from unittest import mock

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.errors import StorageError
from blazarr.storage import ZipStore, zip_entries
from tests.support.stores import ZIP_METHODS

DATA = np.arange(256, dtype="i4").reshape(16, 16)
LAYOUTS = {
    "chunks": {},
    "shards": {"shards": (16, 16)},
    "filters": {"zarr_format": 2, "filters": [numcodecs.Delta("i4")], "compressors": numcodecs.BZ2()},
}


def zipped(folder, method=zipfile.ZIP_DEFLATED, **layout):
    with ZipStore(folder / "x.zip", mode="w", compression=method) as store:
        blazarr.create_array(store, data=DATA, chunks=(8, 8), **layout)
    return folder / "x.zip"


def read(source):
    return blazarr.open_array(ZipStore(source), mode="r")[:]


class FailsOnce(io.BytesIO):
    def __init__(self, data, good_reads):
        super().__init__(data)
        self.good_reads = good_reads

    def read(self, size=-1):
        self.good_reads -= 1
        if self.good_reads == -1:
            raise ConnectionResetError("the link dropped")
        return super().read(size)


@pytest.mark.parametrize("method", ZIP_METHODS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_read_of_a_zip_fails_in_turn(tmp_path, method, layout):
    data = zipped(tmp_path, method, **LAYOUTS[layout]).read_bytes()
    counter = FailsOnce(data, -1)
    assert np.array_equal(read(counter), DATA)
    for good_reads in range(-1 - counter.good_reads):
        with pytest.raises(OSError, match="the link dropped"):
            read(FailsOnce(data, good_reads))


def test_the_callers_own_error_is_not_blamed_for_a_file_that_is_no_zip():
    try:
        raise FileNotFoundError("unrelated")
    except FileNotFoundError:
        with pytest.raises(StorageError, match="not a zip file"):
            ZipStore(io.BytesIO(bytes(100)))


def test_an_entry_gives_nothing_more_once_a_piece_of_it_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(zip_entries, "PIECE", 16)
    full = mock.patch.object(tempfile.SpooledTemporaryFile, "write", side_effect=OSError("the disk is full"))
    with ZipStore(zipped(tmp_path, compressors=None)).open("c/0/0") as reader:
        with full, pytest.raises(OSError, match="is full"):
            reader.read(0, 16)
        with pytest.raises(OSError, match="is full"):
            reader.read(0, 16)


def test_want_of_memory_in_a_zip(tmp_path):
    path = zipped(tmp_path)
    with mock.patch.object(zipfile.ZipExtFile, "read1", side_effect=MemoryError), pytest.raises(MemoryError):
        read(path)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_want_of_stack(tmp_path, layout):
    store = ZipStore(zipped(tmp_path, **LAYOUTS[layout]))

    def read_below(frames):
        return read_below(frames - 1) if frames else blazarr.open_array(store, mode="r")[:]

    assert np.array_equal(read_below(0), DATA)
    for frames in itertools.count(sys.getrecursionlimit(), -1):
        try:
            found = read_below(frames)
        except RecursionError:
            continue
        assert np.array_equal(found, DATA)
        break
