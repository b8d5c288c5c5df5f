"""Many small files that are added, replaced or deleted together."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from blazarr import locking
from blazarr.cancellation import Cancellation, Cancelled
from blazarr.config import Settings
from blazarr.storage import LocalStore, descriptors, file_lock, local_batch, local_writer
from tests.guarantees.helpers import (
    before_each,
    exit_code,
    files,
    fork,
    in_threads,
    interrupted_at,
    open_descriptors,
    posix_only,
    recorded,
    strays,
    until,
)

pytestmark = posix_only
SETTINGS = Settings()


def batch(value):
    return {f"c/{number // 10}/{number}": b"%d %s" % (number, value) for number in range(30)}


def pieces(value):
    return {key: [data[:1], data[1:]] for key, data in batch(value).items()}


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


@pytest.fixture
def store(tmp_path):
    store = LocalStore(tmp_path)
    assert store.put_together(pieces(b"old"), SETTINGS, dict.fromkeys(batch(b""))) == list(batch(b""))
    return store


@pytest.fixture
def array(tmp_path):
    return blazarr.create_array(
        tmp_path, data=np.ones((30, 2), "u1"), chunks=(1, 2), config={"max_workers": 1}
    )


@pytest.fixture
def blank(tmp_path):
    if not local_batch.can_link(str(tmp_path)):
        pytest.skip("files are added without a lock only on some filesystems")
    for row in range(30):  # or they would be added whole
        (tmp_path / f"c/{row}").mkdir(parents=True)
    return blazarr.create_array(
        tmp_path, shape=(30, 2), dtype="u1", chunks=(1, 2), compressors=None, config={"max_workers": 1}
    )


def test_new_files_are_linked_and_get_the_usual_mode(blank, tmp_path):
    with recorded(os, "link") as links, recorded(os, "replace") as renames:
        blank[:, 0] = 2
    assert (len(links), renames, strays(tmp_path)) == (30, [], [])
    status, usual = (tmp_path / "c/13/0").stat(), (tmp_path / "zarr.json").stat()
    assert (status.st_mode, status.st_nlink) == (usual.st_mode, 1)


@pytest.mark.parametrize(("key", "expected"), [(np.s_[:, 0], [2, 3]), (np.s_[:], [2, 2])])
def test_a_file_that_appears_just_before_the_link_is_built_on(blank, key, expected):
    def overtake(_, path):
        if path.endswith("c/13/0"):
            blank.store.put("c/13/0", [bytes([0, 3])], SETTINGS)

    with before_each(os, "link", overtake):
        blank[key] = 2
    assert blank[13].tolist() == expected and (blank[:, 0] == 2).all()


@pytest.mark.parametrize("ending", ["commit", "remove"])
@pytest.mark.parametrize("moment", ["at the next link", "when it is waited for"])
def test_a_lock_holder_that_found_no_file_does_not_undo_a_link(blank, tmp_path, moment, ending):
    rival, under_way = blank.store.begin("c/13/0", SETTINGS), []

    def finish():
        if under_way:
            getattr(under_way.pop(), ending)()

    def at_link(_, path):
        if path.endswith("c/13/0"):
            rival.append([bytes([0, 3])])
            under_way.append(rival)
        elif moment == "at the next link":
            finish()

    with before_each(os, "link", at_link), before_each(file_lock, "acquire", lambda *_: finish()):
        blank[:, 0] = 2
        finish()
    assert blank[13].tolist() == [2, 3 if ending == "commit" else 0] and strays(tmp_path) == []


def test_no_file_is_added_while_its_lock_is_held(blank):
    with ThreadPoolExecutor(1) as threads, blank.store.begin("c/13/0", SETTINGS) as rival:
        rival.lock()
        outcome = threads.submit(blank.__setitem__, np.s_[:], 2)
        until(lambda: blank[12, 0] == 2)
        assert blank[13, 0] == 0
        rival.abort()
        outcome.result()
    assert (blank[:] == 2).all()


def test_files_are_still_stored_where_they_cannot_be_linked(blank):
    def refuse(source, _):
        raise FileNotFoundError(source)  # as without /proc

    with before_each(os, "link", refuse):
        blank[:] = 2
    assert (blank[:] == 2).all()


def test_writers_that_race_to_make_the_same_files_lose_nothing(tmp_path):
    for number in range(5):
        array = blazarr.create_array(tmp_path / str(number), shape=(100, 6), chunks=(1, 6), dtype="u1")
        # A durable write always takes the lock.
        handles = [array.with_config({"durable": column == 0 and number == 0}) for column in range(6)]
        in_threads(lambda column: handles[column].__setitem__(np.s_[:, column], column + 1), 6)  # noqa: B023
        assert (array[:] == np.arange(1, 7)).all()
    assert strays(tmp_path) == []


@pytest.mark.parametrize("theirs", [None, b"", b"13 odd", b"13 older"])
def test_nothing_is_replaced_if_one_has_changed(store, tmp_path, theirs):
    assert store.swap("c/1/13", b"13 old", None if theirs is None else [theirs], SETTINGS)
    before = contents(tmp_path)
    assert store.put_together(pieces(b"new"), SETTINGS, batch(b"old")) == []
    assert contents(tmp_path) == before


def test_what_a_dead_writer_left_is_not_built_on(array, tmp_path):
    (tmp_path / "c/13/.0.partial").write_bytes(bytes(100))
    array[:] = 2
    assert (tmp_path / "c/13/0").read_bytes() == (tmp_path / "c/14/0").read_bytes()
    assert (array[:] == 2).all() and strays(tmp_path) == []


def test_a_file_that_was_renamed_before_it_was_locked_is_not_written_to(store, tmp_path, monkeypatch):
    lock_all = file_lock.lock_all

    def overtaken(fds, partials):
        store.put("c/1/13", [b""], SETTINGS)
        (tmp_path / "c/1/.13.partial").touch()
        return lock_all(fds, partials)

    monkeypatch.setattr(file_lock, "lock_all", overtaken)
    assert store.put_together(pieces(b"new"), SETTINGS, {}) == []
    assert store.get("c/1/13") == b""


def test_no_other_lock_is_held_while_one_is_waited_for(array, tmp_path):
    with ThreadPoolExecutor(1) as threads, array.store.begin("c/13/0", SETTINGS) as rival:
        rival.lock()
        outcome = threads.submit(array.__setitem__, np.s_[:, 0], 2)
        until(lambda: array[12, 0] == 2)
        array[20, 1] = 3
        assert array[13, 0] == 1
        rival.abort()
        outcome.result()
    assert array[:].tolist() == [[2, 3 if row == 20 else 1] for row in range(30)]


def test_a_cancelled_write_that_was_waiting_stores_no_further_chunk(array):
    token = Cancellation()

    def write():
        with token:
            array[:] = 2

    with ThreadPoolExecutor(1) as threads, array.store.begin("c/13/0", SETTINGS) as rival:
        rival.lock()
        outcome = threads.submit(write)
        until(lambda: array[12, 0] == 2)
        token.cancel()
        rival.abort()
        assert isinstance(outcome.exception(), Cancelled)
    assert (array[14:] == 1).all()


@pytest.mark.parametrize("how", ["fill", "shrink", "overwrite"])
def test_deletes_share_a_lock_file(blank, tmp_path, how):
    options = {"data": np.ones((60, 1), "u1"), "chunks": (1, 1), "config": {"max_workers": 1}}
    array = blazarr.create_array(tmp_path / "a", **options)
    with recorded(os, "open") as opened, recorded(os, "unlink") as unlinked:
        if how == "fill":
            array[:] = 0
        elif how == "shrink":
            array.resize((0, 1))
        else:
            blazarr.create_group(tmp_path / "a", overwrite=True)
    assert files(tmp_path / "a") == ["zarr.json"] and (how != "overwrite" or not (tmp_path / "a/c").exists())
    assert len([path for path, *_ in opened if path.endswith("/.0.partial")]) == 1
    assert len([path for path, *_ in unlinked if path.endswith("/.0.partial")]) == 60


def test_a_group_loses_its_members_one_at_a_time_and_their_metadata_last(tmp_path):
    group = blazarr.create_group(tmp_path)
    for name in ("a", "b", "inner/c"):
        group.create_array(name, data=np.ones((3, 2), "u1"), chunks=(1, 1))

    def check(_):
        left = [name for name in files(tmp_path) if "partial" not in name]
        counts = [sum(name.startswith(f"{array}/") for name in left) for array in ("a", "b", "inner/c")]
        assert len([count for count in counts if 0 < count < 7]) <= 1
        for node in ("", "a/", "b/", "inner/", "inner/c/"):
            assert f"{node}zarr.json" in left or not any(name.startswith(node) for name in left)

    with before_each(os, "unlink", check), recorded(os, "unlink") as unlinked:
        blazarr.create_group(tmp_path, overwrite=True)
    assert len(unlinked) > 21 and os.listdir(tmp_path) == ["zarr.json"]


def test_each_object_is_locked_while_it_is_deleted(store, tmp_path):
    tried = []

    def try_lock(path):
        if not path.endswith(".partial"):
            with (
                store.begin(os.path.relpath(path, tmp_path), SETTINGS) as rival,
                pytest.raises(BlockingIOError),
            ):
                rival.lock(wait=False)
            tried.append(path)

    with before_each(os, "unlink", try_lock):
        store.delete_many(list(batch(b"")), SETTINGS)
    assert len(tried) == 30 and files(tmp_path) == []


def test_a_delete_waits_for_a_writer_that_would_bring_the_object_back(array, tmp_path):
    with ThreadPoolExecutor(1) as threads, array.store.begin("c/13/0", SETTINGS) as rival:
        with rival.previous() as old:
            rival.append([old.read_all()])
        outcome = threads.submit(array.__setitem__, np.s_[:], 0)
        until(lambda: array[12, 0] == 0)
        array[20, 1] = array[20, 1]
        assert array[13, 0] == 1
        rival.commit()
        outcome.result()
    assert files(tmp_path) == ["zarr.json"]


def test_nothing_is_deleted_if_one_has_changed(store, tmp_path):
    store.put("c/1/13", [b"13 odd"], SETTINGS)
    before = contents(tmp_path)
    assert store.put_together(dict.fromkeys(batch(b"")), SETTINGS, batch(b"old")) == []
    assert contents(tmp_path) == before


def test_deleting_absent_objects_makes_no_folder_and_spares_no_other(store, tmp_path):
    store.delete_many(["x/0", *batch(b""), "y/0"], SETTINGS)
    assert files(tmp_path) == [] and os.listdir(tmp_path) == ["c"]
    store.put_together(pieces(b"new"), SETTINGS, {})
    store.delete_many(["c/0/0", "c/0/absent", "y/0", *list(batch(b""))[1:]], SETTINGS)
    assert files(tmp_path) == [] and os.listdir(tmp_path) == ["c"]


def test_the_lock_file_of_a_killed_delete_becomes_no_object(blank, tmp_path):
    (tmp_path / "store").mkdir()
    store = LocalStore(tmp_path / "store")
    store.put_together(pieces(b"old"), SETTINGS, {})

    def delete():
        with before_each(os, "unlink", lambda _: os._exit(7)):
            store.delete_many(list(batch(b"")), SETTINGS)

    assert exit_code(fork(delete)) == 7 and len(list(store.leftovers())) == 30
    store.put("c/0/0", [b""], SETTINGS)
    for key, new in list(pieces(b"new").items())[1:]:
        store.put(key, new, SETTINGS)
    assert contents(tmp_path / "store") == batch(b"new") | {"c/0/0": b""}


def test_writers_that_empty_and_refill_the_same_files_lose_nothing(tmp_path):
    array = blazarr.create_array(tmp_path, shape=(40, 4), chunks=(1, 4), dtype="u1")

    def toggle(column):
        for value in [0, 1, 0, 0, 2, 0] * 3 + [column]:
            array[:, column] = value
            assert (array[:, column] == value).all()

    in_threads(toggle, 4)
    assert (array[:] == np.arange(4)).all() and strays(tmp_path) == []


@pytest.mark.parametrize("expected", ["old", "other", "absent", "anything", "deleted"])
def test_ctrl_c_at_each_call_in_turn_leaves_no_lock(store, tmp_path, expected):
    objects, before = dict(itertools.islice(pieces(b"old").items(), 3)), open_descriptors()
    for number in itertools.count():
        for key in objects if expected == "absent" else ():
            store.delete(key, SETTINGS)
        store.put_together(objects if expected == "deleted" else {}, SETTINGS, {})
        try:
            with interrupted_at(number, [file_lock, local_batch, local_writer, locking]):
                if expected == "anything":
                    store.put("c/0/0", [b"0 old"], SETTINGS)
                elif expected == "deleted":
                    store.delete_many(list(objects), SETTINGS)
                else:
                    seen = {} if expected == "absent" else batch(expected.encode())
                    store.put_together(objects, SETTINGS, seen)
        except KeyboardInterrupt:
            assert not file_lock.registered and open_descriptors() <= before
            assert strays(tmp_path) == [] and not any(part._is_owned() for part in file_lock._mutex)
        else:
            break
    left = {key: data for key, data in batch(b"old").items() if expected != "deleted" or key not in objects}
    assert number > 20 and contents(tmp_path) == left


def test_many_threads_keep_within_a_low_limit_of_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    values = np.arange(1 << 20, dtype="u4")
    options = {"data": values, "chunks": (1 << 10,), "config": {"max_workers": 4}}
    loose = blazarr.create_array(tmp_path / "loose", **options)
    sharded = blazarr.create_array(tmp_path / "sharded", shards=(1 << 13,), **options)

    def work(_):
        loose[::2] = values[::2]
        np.testing.assert_array_equal(sharded[:: 1 << 12], values[:: 1 << 12])

    def limited():
        limit = len(os.listdir("/dev/fd")) + 48
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        assert descriptors.unclaimed() == limit // 8

    assert exit_code(fork(limited)) == 0
