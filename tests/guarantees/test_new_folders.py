"""Folders of small chunks that are filled under a hidden name, and then renamed."""

import itertools
import os
import shutil
import signal

import numpy as np
import pytest
import zarr

import blazarr
from blazarr import locking
from blazarr.config import Settings
from blazarr.storage import descriptors, file_lock, folders, linux, local_batch, new_folders
from tests.guarantees.helpers import (
    at_io_call,
    before_each,
    exit_code,
    fail,
    files,
    fork,
    interrupted_at,
    open_descriptors,
    posix_only,
    recorded,
    strays,
)

pytestmark = posix_only
VALUES = np.arange(1, 49, dtype="u1").reshape(2, 3, 8)
LAYOUTS = {
    "v3": {},
    "v2": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "shards": {"shards": (1, 1, 4)},
}


@pytest.fixture(autouse=True)
def _supported(tmp_path):
    if not (local_batch.can_link(str(tmp_path)) and linux.can_rename_to_new()):
        pytest.skip("folders are added whole only on some filesystems")


def new_array(path, **options):
    options = {"compressors": None, "overwrite": True, "config": {"max_workers": 1}} | options
    return blazarr.create_array(path, shape=VALUES.shape, dtype="u1", chunks=(1, 1, 2), **options)


def once_filled(event):
    """Call `event` when the hidden folders are first about to be renamed."""
    events = [event]
    return before_each(linux, "rename_to_new", lambda _: events and events.pop()())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_while_writing(array):
    def write():
        with once_filled(die):
            array[...] = VALUES

    assert exit_code(fork(write)) == -signal.SIGKILL


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_file_in_a_new_folder_is_linked_or_renamed(tmp_path, layout):
    array = new_array(tmp_path, **LAYOUTS[layout])
    with recorded(os, "link") as links, recorded(os, "replace") as renames:
        array[..., 1:] = VALUES[..., 1:]
    assert (links, renames, strays(tmp_path)) == ([], [], [])
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], VALUES * (np.arange(8) > 0))


@pytest.mark.parametrize("key", [np.s_[..., :4], np.s_[0, 0]])
def test_folders_that_others_are_likely_to_share_are_made_in_the_open(tmp_path, key):
    array = new_array(tmp_path)
    with recorded(linux, "rename_to_new") as renames:
        array[key] = VALUES[key]
    assert renames == [] and (array[key] == VALUES[key]).all()


def test_files_and_folders_get_the_usual_modes(tmp_path):
    new_array(tmp_path)[...] = VALUES
    for added, usual in [("c/1/2/3", "zarr.json"), ("c/1/2", "c")]:
        assert (tmp_path / added).stat().st_mode == (tmp_path / usual).stat().st_mode


def test_folders_that_exist_keep_what_they_hold(tmp_path):
    array = new_array(tmp_path)
    array[0, 1, 7] = VALUES[0, 1, 7]
    with recorded(os, "link") as links:
        array[..., :6] = VALUES[..., :6]
    assert len(links) == 3 and array[0, 1].tolist() == [9, 10, 11, 12, 13, 14, 0, 16]
    np.testing.assert_array_equal(array[..., :6], VALUES[..., :6])


def test_a_write_that_comes_just_before_the_rename_is_built_on(tmp_path):
    array = new_array(tmp_path)
    with once_filled(lambda: array.__setitem__((1, 1, 0), VALUES[1, 1, 0])):
        array[..., 1:] = VALUES[..., 1:]
    assert array[1, 1].tolist() == VALUES[1, 1].tolist() and strays(tmp_path) == []
    np.testing.assert_array_equal(array[..., 1:], VALUES[..., 1:])


def test_a_lock_holder_that_found_no_file_is_waited_for(tmp_path):
    array = new_array(tmp_path)
    rival, under_way = array.store.begin("c/1/1/0", Settings()), []

    def begin():
        rival.append([bytes([99, 0])])
        under_way.append(rival)

    with (
        once_filled(begin),
        before_each(file_lock, "acquire", lambda *_: under_way and under_way.pop().commit()),
    ):
        array[..., 1:] = VALUES[..., 1:]
    assert array[1, 1, :2].tolist() == [99, VALUES[1, 1, 1]] and strays(tmp_path) == []


def test_the_empty_folder_that_another_library_has_just_made_is_not_replaced(tmp_path):
    array, theirs, made = new_array(tmp_path), tmp_path / "c/1/1", []
    with once_filled(lambda: (theirs.mkdir(), made.append(theirs.stat()))):
        array[...] = VALUES
    assert os.path.samestat(theirs.stat(), made[0]) and strays(tmp_path) == []
    np.testing.assert_array_equal(array[...], VALUES)


@pytest.mark.parametrize("name_taken", [False, True])
def test_a_delete_meanwhile_makes_no_way_for_the_unfinished_folder_of_a_later_writer(tmp_path, name_taken):
    array = new_array(tmp_path)

    def keep_parents(path):
        if path.endswith(("c/0", "c/1")):
            fail()  # as if another writer had begun in them

    def write_empty_files():
        with before_each(local_batch, "write_all", lambda *_: die()):
            array[...] = VALUES

    def delete_and_write_again():
        if name_taken:
            array[0, 0, 0] = 1
        with before_each(os, "rmdir", keep_parents):
            new_array(tmp_path)
        assert exit_code(fork(write_empty_files)) == -signal.SIGKILL

    with once_filled(delete_and_write_again):
        array[...] = VALUES
    np.testing.assert_array_equal(array[...], VALUES)


def test_a_parent_that_someone_has_locked_is_not_waited_for(tmp_path):
    array = new_array(tmp_path)
    (tmp_path / "c/0").mkdir(parents=True)
    with folders.locked(str(tmp_path / "c/0")):
        array[...] = VALUES
    np.testing.assert_array_equal(array[...], VALUES)


def test_what_a_killed_writer_left_is_named_but_not_listed_or_read(tmp_path):
    array = new_array(tmp_path)
    killed_while_writing(array)
    hidden = [f"c/{plane}/.{row}.partial" for plane in range(2) for row in range(3)]
    assert strays(tmp_path) == hidden == blazarr.tools.verify(tmp_path)["leftovers"]
    assert [key for key, _ in array.store.walk("")] == ["zarr.json"] and not list(array.store.children("c/0"))
    assert not array[...].any() and not zarr.open_array(tmp_path)[...].any()


def test_the_folders_of_a_live_writer_are_no_leftovers(tmp_path):
    array, found = new_array(tmp_path), []
    with once_filled(lambda: found.append((len(strays(tmp_path)), list(array.store.leftovers())))):
        array[...] = VALUES
    assert found == [(6, [])]


@pytest.mark.parametrize("name_taken", [False, True])
@pytest.mark.parametrize("how", ["together", "one by one", "durable", "without locks", "overwrite"])
def test_the_next_write_removes_what_a_killed_writer_left(tmp_path, how, name_taken):
    array = new_array(tmp_path)
    killed_while_writing(array)
    if name_taken:
        (tmp_path / "c/1/1").mkdir()
    if how == "overwrite":
        new_array(tmp_path)
        assert os.listdir(tmp_path) == ["zarr.json"]
    array = array.with_config({"durable": how == "durable", "file_locks": how != "without locks"})
    for key in np.ndindex(2, 3, 6) if how == "one by one" else [np.s_[..., :6]]:
        array[key] = 7
    assert strays(tmp_path) == [] and (array[...] == [7] * 6 + [0, 0]).all()


def test_a_copy_that_was_killed_with_hidden_folders_resumes(tmp_path):
    new_array(tmp_path / "source")[...] = VALUES

    def copy():
        blazarr.tools.copy(tmp_path / "source", tmp_path / "copy", chunks=(1, 1, 4), resume=True)

    def copy_until_killed():
        with once_filled(die):
            copy()

    assert exit_code(fork(copy_until_killed)) == -signal.SIGKILL and strays(tmp_path / "copy")
    copy()
    assert strays(tmp_path) == []
    np.testing.assert_array_equal(blazarr.open_array(tmp_path / "copy")[...], VALUES)


def test_a_node_that_another_library_named_like_a_hidden_folder_is_kept_and_listed(tmp_path):
    zarr.create_group(tmp_path, zarr_format=2).create_array(".0.partial", data=np.arange(1, 5), chunks=(2,))
    group = blazarr.open_group(tmp_path)
    group.create_array("0", data=VALUES)
    assert sorted(group) == [".0.partial", "0"] and group[".0.partial"][:].tolist() == [1, 2, 3, 4]


def test_a_hidden_folder_that_holds_more_than_chunks_is_kept(tmp_path):
    (tmp_path / ".7.partial/0").mkdir(parents=True)
    (tmp_path / ".7.partial/0/notes").touch()
    new_array(tmp_path / "7")[...] = VALUES
    assert files(tmp_path / ".7.partial") == ["0/notes"]


@pytest.mark.parametrize("event", [fail, die])
def test_each_io_call_in_turn_leaves_every_chunk_absent_or_whole(tmp_path, event):
    def write(number):
        before = open_descriptors()
        with at_io_call(number, event):
            array[0, :2, :6] = VALUES[0, :2, :6]
        assert open_descriptors() == before and (array[0, :2, :6] == VALUES[0, :2, :6]).all()

    array = new_array(tmp_path)
    with at_io_call(-1, None) as calls:
        array[0, :2, :6] = VALUES[0, :2, :6]
    assert len(calls) > 15
    for number in range(len(calls)):
        shutil.rmtree(tmp_path / "c")
        assert exit_code(fork(write, number)) == (0 if event is fail else -signal.SIGKILL)
        found = array[...]
        assert ((found == VALUES) | (found == 0)).all() and (event is not fail or strays(tmp_path) == [])
        array[0, :2] = 7
        assert strays(tmp_path) == []


def test_ctrl_c_at_each_call_in_turn_leaves_no_lock_and_no_hidden_folder(tmp_path):
    array, before = new_array(tmp_path), open_descriptors()
    for number in itertools.count():
        shutil.rmtree(tmp_path / "c", ignore_errors=True)
        try:
            with interrupted_at(number, [new_folders, folders, file_lock, local_batch, linux, locking]):
                array[0, :2, :6] = VALUES[0, :2, :6]
        except KeyboardInterrupt:
            assert not file_lock.registered and open_descriptors() <= before and strays(tmp_path) == []
            assert ((array[...] == VALUES) | (array[...] == 0)).all()
        else:
            break
    assert number > 20 and len(files(tmp_path)) == 7


def test_many_folders_keep_within_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(descriptors, "unclaimed", lambda: 6)
    values = np.arange(1, 241, dtype="u1").reshape(20, 1, 12)
    array = blazarr.create_array(tmp_path, shape=values.shape, dtype="u1", chunks=(1, 1, 1))
    before, counts = open_descriptors(), []
    with before_each(local_batch, "write_all", lambda *_: counts.append(open_descriptors())):
        array.with_config({"max_workers": 1})[...] = values
    assert max(counts) == before + 6
    np.testing.assert_array_equal(array[...], values)


def test_processes_that_race_to_make_the_same_folders_lose_nothing(tmp_path):
    def write(column):
        for array in arrays:
            array[..., column::4] = column + 1

    options = {"shape": (6, 5, 16), "chunks": (1, 1, 4), "dtype": "u1"}
    arrays = [blazarr.create_array(tmp_path / str(number), **options) for number in range(10)]
    assert list(map(exit_code, [fork(write, column) for column in range(4)])) == [0] * 4
    assert all((array[...] == [1, 2, 3, 4] * 4).all() for array in arrays) and strays(tmp_path) == []
