import errno
import itertools
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import LocalStore, files, linux, windows
from blazarr.storage.base import Missing
from tests.support.processes import fork, output_of, python

fcntl = pytest.importorskip("fcntl")
SETTINGS = Settings()


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def increment(store, settings=SETTINGS):
    with store.begin("n", settings) as writer, writer.previous() as reader:
        writer.append([b"%d" % (int(reader.read_all()) + 1)])
        writer.commit()


def test_a_relative_root_survives_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = LocalStore("data")
    monkeypatch.chdir("/")
    store.put("k", [b"1"], SETTINGS)
    assert store.root == tmp_path / "data"
    assert names(tmp_path) == ["data/k"]


def test_folders_and_paths_through_files_are_absent(store):
    store.put("a/b", [b"1"], SETTINGS)
    assert store.get_many(["a", "a/b/zarr.json"]) == [None, None]
    with pytest.raises(Missing):
        store.open("a/b/c")


@pytest.mark.parametrize("settings", [SETTINGS, Settings(durable=True), Settings(file_locks=False)])
def test_a_swap_needs_the_very_bytes_that_were_seen(store, tmp_path, settings):
    assert not store.swap("k", b"", [b"1"], settings)
    assert store.swap("k", None, [b"12"], settings)
    for stale in (None, b"", b"1", b"13", b"123"):
        assert not store.swap("k", stale, [b"x"], settings)
        assert not store.swap("k", stale, None, settings)
    assert store.swap("k", memoryview(b"12"), [b"3"], settings)
    assert (names(tmp_path), store.get("k")) == (["k"], b"3")
    assert store.swap("k", b"3", None, settings)
    assert names(tmp_path) == []


def test_deleting_an_absent_object_makes_no_folder(store, tmp_path):
    store.delete("a/b/c", SETTINGS)
    assert os.listdir(tmp_path) == []


def test_an_io_error_is_not_taken_for_absence(store, monkeypatch):
    def lstat(path):
        raise OSError(errno.EIO, "failed")

    store.put("a/k", [b"1"], SETTINGS)
    for delete, key in ((store.delete, "a/k"), (store.delete_below, "a")):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="failed"):
            patch.setattr(os, "lstat", lstat)
            delete(key, SETTINGS)


def test_processes_lose_no_update(store, tmp_path):
    store.put("n", [b"0"], SETTINGS)

    def work():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(increment, [store] * 60))

    for wait in [fork(work) for _ in range(3)]:
        wait()
    assert store.get("n") == b"180"
    assert names(tmp_path) == ["n"]


def test_a_killed_writer_leaves_the_old_object_and_no_lock(store, tmp_path):
    store.put("n", [b"1"], SETTINGS)
    code = """
        import sys, time, blazarr
        writer = blazarr.storage.LocalStore(sys.argv[1]).begin("n", blazarr.config.current())
        writer.append([b"half of something"])
        print(flush=True)
        time.sleep(60)
    """
    with python(code, tmp_path) as process:
        process.stdout.readline()
        held = list(store.leftovers(""))
        process.kill()
    assert held == []
    assert list(store.leftovers("")) == [".n.partial"]
    assert list(store.walk("")) == [("n", 1)]
    assert list(store.children("")) == ["n"]
    increment(store)
    assert store.get("n") == b"2"
    assert names(tmp_path) == ["n"]


def test_leftovers_of_zarr_python_are_hidden_listed_and_deleted(store, tmp_path):
    (tmp_path / "a/c").mkdir(parents=True)
    stray = [f"c/0.{'ab' * 16}.partial", "c/.1.partial"]
    for name in [*stray, "c/mine.partial"]:
        (tmp_path / "a" / name).write_bytes(b"x")
    assert sorted(store.leftovers("a")) == sorted(stray)
    assert list(store.walk("a")) == [("c/mine.partial", 1)]
    store.delete_below("a", SETTINGS)
    assert os.listdir(tmp_path) == []


def test_links_are_followed_to_list_but_not_to_delete(tmp_path):
    store = LocalStore(tmp_path / "store")
    LocalStore(tmp_path / "outside").put("k", [b"1"], SETTINGS)
    store.put("a/own", [b"1"], SETTINGS)
    (store.root / "a/link").symlink_to(tmp_path / "outside")
    (store.root / "a/loop").symlink_to(store.root)
    assert dict(store.walk("")) == {"a/own": 1, "a/link/k": 1}
    store.delete_below("", SETTINGS)
    assert names(tmp_path) == ["outside/k"]


def test_a_link_in_place_of_the_partial_file_is_not_written_through(store, tmp_path):
    (tmp_path / "other").write_bytes(b"")
    (tmp_path / ".k.partial").symlink_to(tmp_path / "other")
    with pytest.raises(OSError, match="k.partial"):
        store.put("k", [b"1"], SETTINGS)
    assert store.get("other") == b""


def test_a_forked_child_inherits_no_lock(store):
    store.put("n", [b"0"], SETTINGS)
    with store.begin("n", SETTINGS) as writer:
        writer.append([b"10"])

        def child():
            with pytest.raises(StorageError, match="fork"):
                writer.commit()
            writer.abort()
            increment(store)

        wait = fork(child)
        time.sleep(0.05)
        writer.commit()
    wait()
    assert store.get("n") == b"11"


@pytest.mark.parametrize("route", ["flock", "portable"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "failed"), KeyboardInterrupt()], ids=["EIO", "Ctrl-C"])
def test_each_call_failing_in_turn(store, tmp_path, monkeypatch, request, route, error):
    if route == "portable":
        request.getfixturevalue("portable")
    calls = [(os, name) for name in ("open", "lseek", "lstat", "fstat", "replace", "fsync")]
    calls += [(files, "writev"), (files, "pread"), (fcntl, "flock")]
    for turn in itertools.count():
        store.put("n", [b"1"], SETTINGS)
        counter = itertools.count()

        def failing(real, counter=counter, turn=turn):
            def call(*arguments, **keywords):
                if next(counter) == turn:
                    raise error
                return real(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for module, name in calls:
                patch.setattr(module, name, failing(getattr(module, name)))
            try:
                increment(store, Settings(durable=True))
                allowed = [b"2"]
            except type(error):
                allowed = [b"1", b"2"]
        assert store.get("n") in allowed
        assert names(tmp_path) == ["n"]
        if next(counter) <= turn:
            break
    assert turn > 8


def test_short_reads_and_writes_and_many_buffers(store, monkeypatch):
    monkeypatch.setattr(files, "writev", lambda fd, buffers: os.write(fd, b"".join(buffers)[:100]))
    monkeypatch.setattr(files, "pread", lambda fd, length, start: os.pread(fd, min(length, 7), start))
    monkeypatch.setattr(files, "preadv", lambda fd, out, start: os.preadv(fd, [out[0][:7]], start))
    pieces = [b"%d," % number for number in range(3000)]
    store.put("k", pieces, SETTINGS)
    out = memoryview(bytearray(50))
    with store.open("k") as reader:
        assert reader.read_into(3, out) == 50
    assert out == b"".join(pieces)[3:53]
    assert store.get("k") == b"".join(pieces)


def test_more_than_one_call_can_take(store, monkeypatch):
    monkeypatch.setattr(files, "CALL_BYTES", 1000)
    data = bytes(range(256)) * 20
    store.put("k", [data, *[b"x"] * 3000], SETTINGS)
    out = memoryview(bytearray(len(data)))
    with store.open("k") as reader:
        assert reader.read_into(0, out) == len(data)
    assert out == data
    assert store.get("k") == data + b"x" * 3000


def test_a_young_file_has_no_version(store, monkeypatch):
    store.put("k", [b"1"], SETTINGS)
    changed = (store.root / "k").stat().st_ctime_ns
    with store.open("k") as first, store.open("k") as second:
        monkeypatch.setattr(time, "time_ns", lambda: changed + 10**6)
        assert first.version is None
        monkeypatch.setattr(time, "time_ns", lambda: changed + 10**10)
        assert first.version == second.version is not None


def test_durable_syncs_the_file_then_its_folders(store, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(files, "sync", lambda fd: synced.append((os.fstat(fd).st_ino, store.get("a/b/k"))))
    store.put("x", [b"1"], SETTINGS)
    assert synced == []
    store.put("a/b/k", [b"1"], Settings(durable=True))
    inodes = [(tmp_path / name).stat().st_ino for name in ("a/b/k", "a/b", "a", ".")]
    assert synced[:4] == list(zip(inodes, [None, b"1", b"1", b"1"], strict=True))
    store.delete("a/b/k", Settings(durable=True))
    assert synced[-1] == (inodes[1], None)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("ext4", [False, True])
def test_a_file_that_its_commit_flushes_goes_to_the_disk_while_it_is_written(
    store, monkeypatch, durable, replaces, ext4
):
    started, start = [], linux.start_flush
    monkeypatch.setattr(linux, "start_flush", lambda fd: started.append(os.fstat(fd).st_size) or start(fd))
    monkeypatch.setattr(linux, "filesystem", lambda fd: "ext4" if ext4 else "xfs")
    if replaces:
        store.put("k", [b"old"], SETTINGS)
    with store.begin("k", Settings(durable=durable)) as writer:
        for _ in range(5):
            writer.append([bytes(1 << 20)])
        writer.commit()
    assert started == ([2 << 20, 4 << 20] if durable or (replaces and ext4) else [])
    assert store.get("k") == bytes(5 << 20)


def test_a_filesystem_without_locks(store, tmp_path, monkeypatch):
    def flock(fd, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(StorageError, match="no file locks.*'file_locks'"):
        store.put("n", [b"0"], SETTINGS)
    assert names(tmp_path) == []
    unlocked = Settings(file_locks=False)
    store.put("n", [b"0"], unlocked)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: increment(store, unlocked), range(40)))
    assert store.get("n") == b"40"
    assert names(tmp_path) == ["n"]


def test_the_windows_guard_waits_for_a_live_holder_only(store, tmp_path, monkeypatch, portable):
    holder_alive, refused, unlink = True, threading.Event(), os.unlink

    def unlink_unless_open(path):
        if holder_alive:
            refused.set()
            raise PermissionError(errno.EACCES, "in use")
        unlink(path)

    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(os, "unlink", unlink_unless_open)
    (tmp_path / ".k.partial").touch()
    with ThreadPoolExecutor(1) as pool:
        written = pool.submit(store.put, "k", [b"1"], SETTINGS)
        waited = refused.wait(10) and store.get("k") is None
        holder_alive = False
        written.result()
    assert waited
    assert names(tmp_path) == ["k"]


def test_arrays_work_without_fcntl_and_the_vector_calls(tmp_path):
    code = """
        import os, sys
        sys.modules["fcntl"] = None
        del os.pread, os.preadv, os.writev, os.pwrite, os.pwritev
        import blazarr
        layout = {"chunks": (2,), "shards": (4,), "compressors": None}
        z = blazarr.create_array(sys.argv[1], shape=(8,), dtype="u1", **layout)
        z[:] = 1
        z[3:5] = 2
        print(z[:].tolist())
    """
    assert output_of(python(code, tmp_path)) == "[1, 1, 1, 2, 2, 1, 1, 1]"


def test_the_filesystem_is_told_as_the_mount_table_tells_it(tmp_path):
    if linux.libc() is None or not shutil.which("findmnt"):
        pytest.skip("there is no mount table to compare with")
    for folder in filter(os.path.isdir, (str(tmp_path), "/dev/shm", "/proc")):
        command = ["findmnt", "--noheadings", "--output", "FSTYPE", "--target", folder]
        name = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]
        name = "ext4" if name in ("ext2", "ext3") else name
        expected = name if name in ("ext4", "xfs", "btrfs", "tmpfs") else None
        fd = os.open(folder, os.O_RDONLY)
        try:
            assert linux.filesystem(folder) == linux.filesystem(fd) == expected
        finally:
            os.close(fd)
    assert linux.filesystem(str(tmp_path / "absent")) is None
