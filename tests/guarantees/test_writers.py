"""Threads and processes that write to the same objects at once."""

import errno
import os
import threading
import time

import numpy as np
import pytest

import blazarr
from blazarr.engine.encode import Encoder
from blazarr.errors import StorageError
from blazarr.storage import disk, file_lock, linux
from blazarr.storage import files as file_calls
from tests.guarantees.helpers import (
    before_each,
    commits_held,
    exit_code,
    files,
    fork,
    in_threads,
    kill,
    posix_only,
    run_python,
    strays,
    until,
)
from tests.support.s3 import s3  # noqa: F401

# One object of four rows; the large ones are read and written in pieces.
LARGE = 1 << 18 | 1 << 15
ONE_OBJECT = {
    "chunk": {"shape": (4, 64), "chunks": (4, 64)},
    "v2 chunk": {"shape": (4, 64), "chunks": (4, 64), "zarr_format": 2},
    "shard": {"shape": (4, 64), "chunks": (2, 16), "shards": (4, 64)},
    "edge shard": {
        "shape": (4, 60),
        "chunks": (3, 16),
        "shards": {"shape": (6, 64), "index_location": "start"},
    },
    "large raw chunk": {"shape": (4, LARGE), "chunks": (4, LARGE), "compressors": None},
    "large zstd chunk": {"shape": (4, LARGE), "chunks": (4, LARGE)},
    "shard of large chunks": {"shape": (4, 2 * LARGE), "chunks": (4, LARGE), "shards": (4, 2 * LARGE)},
}


@pytest.fixture(params=ONE_OBJECT)
def array(request, tmp_path):
    return blazarr.create_array(tmp_path, dtype="u4", **ONE_OBJECT[request.param])


def use_portable_route(monkeypatch):
    monkeypatch.setattr(file_lock, "HAS_FLOCK", False)
    monkeypatch.setattr(disk, "NO_WAIT", 0)
    for name in ("pread", "preadv", "writev"):
        monkeypatch.setattr(file_calls, name, getattr(file_calls, f"portable_{name}"))


def rounds(array):
    return 4 if array.size > LARGE else 25


def count_up(array, row):
    """Nobody else writes this row, so it must hold what was last put there."""
    for number in range(1, rounds(array) + 1):
        array[row] = number
        assert (array[row] == number).all()


def mix(array, role):
    """Role 0 writes whole versions, 1 and 2 write a row each, and 3 reads."""
    for number in range(1, rounds(array) + 1):
        if role == 0:
            array[...] = number % 3 * number  # at times the fill value, which deletes the object
        elif role < 3:
            array[role] = 1000 * role + number
        found = array[...]
        assert (found == found[:, :1]).all(), "a mixture within a row"
        whole = found[0, 0]
        assert found[3, 0] == whole
        assert all(found[row, 0] == whole or found[row, 0] // 1000 == row for row in (1, 2))
        if role == 0:
            assert whole == number % 3 * number, "a partial write brought back an older version"


@pytest.mark.parametrize("portable", [False, True], ids=["flock", "portable"])
def test_threads_lose_nothing_and_see_one_version(array, tmp_path, portable, monkeypatch):
    if portable:
        use_portable_route(monkeypatch)
    in_threads(lambda row: count_up(array, row), 4)
    assert (array[...] == rounds(array)).all()
    in_threads(lambda role: mix(array, role), 4)
    assert strays(tmp_path) == []


@posix_only
def test_processes_lose_nothing_and_see_one_version(array, tmp_path):
    def two_threads(function, first):
        in_threads(lambda number: function(array, first + 2 * number), 2)

    assert list(map(exit_code, [fork(two_threads, count_up, first) for first in (0, 1)])) == [0, 0]
    assert (array[...] == rounds(array)).all()
    assert list(map(exit_code, [fork(two_threads, mix, first) for first in (0, 1)])) == [0, 0]
    assert strays(tmp_path) == []


@pytest.mark.parametrize("layout", ["chunk", "shard"])
def test_threads_in_memory(layout):
    store = {}
    blazarr.create_array(store, dtype="u4", **ONE_OBJECT[layout])
    in_threads(lambda row: count_up(blazarr.open_array(store), row), 4)
    in_threads(lambda role: mix(blazarr.open_array(store), role), 4)


@pytest.mark.parametrize("layout", [{"chunks": (3, 1)}, {"chunks": (1, 2), "shards": (2, 2)}])
@pytest.mark.parametrize("key", [..., (1, 1), np.s_[::-1, [1, 0, 1]]])
def test_threads_may_set_different_fields_of_the_same_records(tmp_path, layout, key):
    dtype = np.dtype([("a", "u1"), ("b", "i4"), ("c", "f8")])
    array, model = (
        blazarr.create_array(tmp_path, shape=(4, 2), dtype=dtype, **layout),
        np.zeros((4, 2), dtype),
    )

    def count_up_field(number):
        name = dtype.names[number]
        for value in range(1, 11):
            array[(name, *np.index_exp[key])] = model[name][key] = value + number
            np.testing.assert_array_equal(array[name], model[name])

    in_threads(count_up_field, 3)
    np.testing.assert_array_equal(array[...], model)


@pytest.mark.parametrize("stored", [False, True])
def test_a_field_write_on_s3_keeps_a_field_that_came_between(s3, stored):  # noqa: F811
    array = blazarr.create_array(s3.url, shape=(1,), dtype="u1,u1", storage_options=s3.options)
    if stored:
        array[0] = (9, 9)
    rivals = ["import sys, blazarr; blazarr.open_array(sys.argv[1])['f1'] = 2"]

    def come_between(*_):
        if rivals:
            run_python(rivals.pop(), s3.url, **s3.environment).check_returncode()

    with before_each(Encoder, "encode", come_between):
        array["f0"] = 1
    assert array[...].tolist() == [(1, 2)]


@posix_only
@pytest.mark.parametrize("compressors", [None, "auto"])
@pytest.mark.parametrize("grid", [{"chunks": (4, 4)}, {"chunks": (2, 2), "shards": (4, 4)}])
def test_writes_that_each_cross_many_objects_lose_nothing(tmp_path, compressors, grid):
    array = blazarr.create_array(tmp_path, shape=(4, 24), dtype="u4", compressors=compressors, **grid)

    def alternate(row):
        """Every other value is the fill value, so objects come and go."""
        for number in range(20):
            array[row] = number % 2 * number
            assert (array[row] == number % 2 * number).all()

    pids = [fork(in_threads, lambda number, at=first: alternate(at + number), 2) for first in (0, 2)]
    assert list(map(exit_code, pids)) == [0, 0]
    assert (array[...] == 19).all() and strays(tmp_path) == []


def test_sixty_four_rows_of_one_shard_from_four_threads(tmp_path):
    array = blazarr.create_array(tmp_path, shape=(64, 8), chunks=(1, 8), shards=(64, 8), dtype="i4")
    in_threads(lambda first: [array.__setitem__(row, row + 1) for row in range(first, 64, 4)], 4)
    assert array[:, 0].tolist() == list(range(1, 65))


def test_overlapping_writes_of_many_shards_do_not_deadlock(tmp_path):
    array = blazarr.create_array(
        tmp_path,
        shape=(8, 1 << 17),
        chunks=(8, 1 << 12),
        shards=(8, 1 << 14),
        dtype="i4",
        config={"max_workers": 4},
    )
    in_threads(lambda row: array.__setitem__((row, slice(None, None, (-1) ** row)), row + 1), 8)
    assert (array[...] == np.arange(1, 9)[:, None]).all()


@posix_only
def test_no_lock_outlives_its_holder(tmp_path):
    array = blazarr.create_array(tmp_path / "a", data=np.ones((4, 64), "u4"), chunks=(2, 16), shards=(4, 64))

    def stop_before_the_rename():
        with before_each(os, "replace", lambda *_: ((tmp_path / "held").touch(), time.sleep(60))):
            array[0] = 7

    pid = fork(stop_before_the_rename)
    until((tmp_path / "held").exists)
    rival = threading.Thread(target=array.__setitem__, args=(1, 2))
    rival.start()
    rival.join(0.05)
    assert rival.is_alive()
    kill(pid)
    rival.join()
    assert array[:, 0].tolist() == [1, 2, 1, 1]
    assert strays(tmp_path) == []


@posix_only
def test_a_forked_child_does_not_keep_its_dead_parents_lock(tmp_path):
    array = blazarr.create_array(tmp_path / "a", shape=(4,), chunks=(4,), dtype="u1")

    def grandchild():
        array[1] = 2
        (tmp_path / "done").touch()

    def die_holding_the_lock():
        with before_each(os, "replace", lambda *_: os.getpid() == holder and (fork(grandchild), os._exit(0))):
            holder = os.getpid()
            array[0] = 1

    assert exit_code(fork(die_holding_the_lock)) == 0
    until((tmp_path / "done").exists)
    assert array[...].tolist() == [0, 2, 0, 0]


@posix_only
def test_a_child_forked_during_a_write_takes_its_turn(tmp_path):
    array = blazarr.create_array(tmp_path, shape=(4,), chunks=(4,), dtype="u1")
    writing = threading.Thread(target=array.__setitem__, args=(0, 1))
    with commits_held() as waiting:
        writing.start()
        assert waiting.wait(30)
        pid = fork(array.__setitem__, 1, 2)
    writing.join()
    assert exit_code(pid) == 0
    assert array[...].tolist() == [1, 2, 0, 0]


@posix_only
def test_a_child_forked_while_a_large_file_is_begun(tmp_path):
    array = blazarr.create_array(
        tmp_path, shape=(2, 5 << 20), chunks=(1, 5 << 20), dtype="u1", compressors=None
    )
    asking, forked, parent = threading.Event(), threading.Event(), os.getpid()

    def hold(_):
        if os.getpid() == parent:
            asking.set()
            assert forked.wait(60)

    writing = threading.Thread(target=array.__setitem__, args=(0, 1))
    with before_each(linux, "filesystem", hold):
        writing.start()
        assert asking.wait(30)
        pid = fork(array.__setitem__, 1, 2)
        forked.set()
        writing.join()
    assert exit_code(pid) == 0
    assert array[:, -1].tolist() == [1, 2]


@posix_only
def test_a_filesystem_without_locks_says_so_and_the_setting_goes_on(tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    array = blazarr.create_array(tmp_path, dtype="u4", **ONE_OBJECT["shard"])
    with before_each(file_lock.fcntl, "flock", refuse):
        with pytest.raises(StorageError, match="no file locks.*'file_locks'"):
            array[0] = 1
        assert files(tmp_path) == ["zarr.json"]
        unlocked = array.with_config({"file_locks": False})
        in_threads(lambda row: count_up(unlocked, row), 4)
        with unlocked.writer() as writer:
            writer.append(np.ones(64))
    assert array.shape == (4, 64) and unlocked[:, 0].tolist() == [25] * 4 + [1]
    assert strays(tmp_path) == []
