"""FUSE, imitated: a file that is being replaced may be called gone, by name or once it is open."""

import errno
import os

import numpy as np
import pytest

import blazarr
from blazarr.config import current
from blazarr.storage import LocalStore, ring
from tests.guarantees.helpers import before_each

pytestmark = pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="a name cannot be opened alone here")
VALUES = np.arange(1, 65).reshape(8, 8)
each_layout = pytest.mark.parametrize("shards", [None, (4, 4)], ids=str)
each_error = pytest.mark.parametrize("number", [errno.ENOENT, errno.ESTALE])


@pytest.fixture(autouse=True)
def no_ring(monkeypatch):
    monkeypatch.setattr(ring, "_suits", lambda folder: False)


def openings_fail(number, fails):
    """Each opening of a file for reading fails if `fails` says so of its number, counted from 0."""
    counts = {}

    def fail(path, flags, *_):
        if flags == os.O_RDONLY:
            counts[path] = counts.get(path, -1) + 1
            if fails(counts[path]):
                raise OSError(number, os.strerror(number), path)

    return before_each(os, "open", fail)


@each_layout
@each_error
@pytest.mark.parametrize("key", [np.s_[...], np.s_[1, 1], np.s_[:2, :2], np.s_[[7, 0]]], ids=str)
def test_a_file_that_is_being_replaced_is_not_taken_for_absent(tmp_path, shards, number, key):
    blazarr.create_array(tmp_path, data=VALUES, chunks=(2, 2), shards=shards)
    with openings_fail(number, lambda count: count % 4 < 3):
        np.testing.assert_array_equal(blazarr.open_array(tmp_path, mode="r")[key], VALUES[key])


def test_a_name_that_outlasts_its_file_is_given_up_on(tmp_path):
    array = blazarr.create_array(tmp_path, data=VALUES, chunks=(8, 8))
    with openings_fail(errno.ENOENT, lambda count: True):
        assert not array[...].any()
    with openings_fail(errno.ESTALE, lambda count: True), pytest.raises(OSError, match="c/0/0"):
        array[...]


@each_error
def test_an_open_shard_that_has_lost_its_name_is_still_read(tmp_path, number):
    array = blazarr.create_array(tmp_path, data=VALUES, chunks=(2, 2), shards=(4, 4))

    def fail(fd):
        raise OSError(number, os.strerror(number))

    with before_each(os, "fstat", fail):
        found = array[...], array[1, 1]
    np.testing.assert_array_equal(found[0], VALUES)
    assert found[1] == VALUES[1, 1]


@each_error
@pytest.mark.parametrize("call", ["lstat", "stat"])
def test_a_file_that_is_being_replaced_is_still_listed_and_deleted(tmp_path, number, call):
    store, failures = LocalStore(tmp_path), [OSError(number, os.strerror(number))] * 3
    (tmp_path / "k").write_bytes(b"old")

    def fail(path, *_):
        if failures and str(path).endswith("/k"):
            raise failures.pop()

    with before_each(os, call, fail):
        assert list(store.walk("")) == [("k", 3)]
        store.delete("k", current())
    assert not failures and not os.listdir(tmp_path)
