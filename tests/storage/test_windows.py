"""The route for Windows, under an imitation of its rules for open files."""

import errno
import ntpath
import os
import shutil
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import blazarr
from blazarr.bench.results import seen_from
from blazarr.config import Settings
from blazarr.storage import LocalStore, ZipStore, files, resolve, windows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitation needs /proc")
SETTINGS = Settings()


def is_open(path):
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}") == os.path.realpath(path):
                return True
    return False


def deny(path):
    raise PermissionError(errno.EACCES, "Access is denied", path)


@pytest.fixture(autouse=True)
def sharing_rules(portable, monkeypatch):
    def unless_open(call):
        return lambda *paths, **how: deny(paths[-1]) if any(map(is_open, paths)) else call(*paths, **how)

    monkeypatch.setattr(windows, "IS_WINDOWS", True)
    monkeypatch.setattr(windows, "_WRITER_SECONDS", 0.2)
    monkeypatch.setattr(files, "_LOOK_UP", 0)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))


@pytest.fixture
def fail_opening(monkeypatch):
    """Makes `os.open` call `fail(path)` first, for the paths that end so."""
    real = os.open

    def install(end, fail):
        def opened(path, *more, **how):
            if str(path).endswith(end):
                fail(path)
            return real(path, *more, **how)

        monkeypatch.setattr(os, "open", opened)

    return install


@pytest.mark.parametrize("value", [5, 0])
def test_a_write_or_delete_waits_for_a_reader(tmp_path, monkeypatch, value):
    z = blazarr.create_array(tmp_path, data=np.ones(4), chunks=(2,))
    monkeypatch.setattr(windows, "_WRITER_SECONDS", 60)
    with open(tmp_path / "c/0", "rb") as reader:
        monkeypatch.setattr(windows, "pause", reader.close)
        z[:2] = value
        assert reader.closed
    assert z[:].tolist() == [value, value, 1, 1]


def test_a_reader_that_stays_is_an_error_and_the_chunk_is_kept(tmp_path):
    z = blazarr.create_array(tmp_path, data=np.ones(2))
    with open(tmp_path / "c/0", "rb"), pytest.raises(PermissionError, match="c/0"):
        z[:] = 5
    assert (z[:].tolist(), os.listdir(tmp_path / "c")) == ([1, 1], ["0"])


@pytest.mark.parametrize("shards", [None, (4,)])
@pytest.mark.parametrize("name", ["c/0", "zarr.json", ".0.partial"])
def test_a_file_that_is_being_renamed_or_deleted_is_opened_again(tmp_path, fail_opening, shards, name):
    blazarr.create_array(tmp_path, data=np.ones(4), chunks=(2,), shards=shards)
    denials = [deny] * 3
    fail_opening(name, lambda path: denials and denials.pop()(path))
    z = blazarr.open_array(tmp_path)
    z[0] = z[1] + 1
    assert (z[:].tolist(), denials) == ([2, 1, 1, 1], [])


def test_a_folder_is_no_object(tmp_path, fail_opening):
    (tmp_path / "folder").mkdir()
    fail_opening("folder", deny)
    assert LocalStore(tmp_path).get("folder") is None


@pytest.mark.parametrize(("key", "error"), [("file/k", NotADirectoryError), ("too long", FileNotFoundError)])
def test_a_path_that_is_never_found_is_an_error(tmp_path, fail_opening, key, error):
    def absent(path):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)

    (tmp_path / "file").touch()
    fail_opening(".partial", absent)
    with pytest.raises(error):
        LocalStore(tmp_path).put(key, [b"1"], SETTINGS)


def test_the_streaming_writer_fills_a_shard_that_it_has_flushed(tmp_path):
    z = blazarr.create_array(tmp_path, shape=(0, 2), dtype="u1", chunks=(1, 2), shards=(3, 2))
    with z.writer() as writer:
        for value in (1, 2, 3):
            writer.append(np.full((1, 2), value))
            writer.flush()
    assert blazarr.open_array(tmp_path)[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("error", [PermissionError, KeyboardInterrupt])
def test_changes_to_a_zip_outlast_another_reader_of_it(tmp_path, monkeypatch, error):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/old", b"1")
    store = ZipStore(path, mode="a")
    assert list(store.children("a")) == ["old"]
    store.put("a/new", [b"2"], SETTINGS)
    monkeypatch.setattr(windows, "pause", Mock(side_effect=error))
    with open(path, "rb"), pytest.raises(error):
        store.close()
    assert (store.get("a/old"), store.get("a/new")) == (b"1", b"2")
    store.close()
    with zipfile.ZipFile(path) as archive:
        assert (archive.read("a/old"), archive.read("a/new")) == (b"1", b"2")
    assert os.listdir(tmp_path) == ["a.zip"]


def test_a_result_may_name_a_file_on_another_drive(monkeypatch, tmp_path):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/a", "D:/b"))
    assert seen_from(Path("elsewhere"), str(tmp_path / "a")) == (tmp_path / "a").as_posix()


def test_a_new_reader_lets_a_waiting_writer_go_first(tmp_path, monkeypatch):
    store, pause, paused = LocalStore(tmp_path), windows.pause, threading.Event()
    store.put("k", [b"old"], SETTINGS)
    caller = threading.get_ident()
    for name in ("_WRITER_SECONDS", "_GIVING_WAY_SECONDS"):
        monkeypatch.setattr(windows, name, 60)
    with ThreadPoolExecutor(1) as pool, open(tmp_path / "k", "rb") as reader:

        def step():
            reader.close() if threading.get_ident() == caller else paused.set()
            pause()

        monkeypatch.setattr(windows, "pause", step)
        pool.submit(store.put, "k", [b"new"], SETTINGS)
        assert paused.wait(60)
        assert store.get("k") == b"new"


def test_the_next_write_removes_what_a_killed_writer_left(tmp_path):
    store = LocalStore(tmp_path / "a")
    with store.begin("k", SETTINGS) as writer:
        writer.append([b"a longer one"])
        shutil.copytree(tmp_path / "a", tmp_path / "killed")
    LocalStore(tmp_path / "killed").put("k", [b"1"], SETTINGS)
    assert [(path.name, path.read_bytes()) for path in (tmp_path / "killed").iterdir()] == [("k", b"1")]


def test_a_closed_zip_can_be_deleted_while_its_arrays_live(tmp_path):
    blazarr.array([1], store=tmp_path / "a.zip").store.close()
    with ZipStore(tmp_path / "a.zip", mode="a") as store:
        z = blazarr.open_array(store, mode="r")
    assert not is_open(tmp_path / "a.zip")
    assert z[0] == 1


@pytest.mark.parametrize("deleted", ["g", "g/junction"])
def test_deleting_spares_what_a_junction_leads_to(tmp_path, monkeypatch, deleted):
    root = blazarr.group(tmp_path / "root")
    root["g/junction/a"] = np.ones(2)
    lstat, unlink = os.lstat, os.unlink

    def tagged(path, **how):
        status = lstat(path, **how)
        is_it = str(path).endswith("/junction")
        return SimpleNamespace(st_mode=status.st_mode, st_reparse_tag=0xA0000003) if is_it else status

    def unlink_or_detach(path):
        os.rename(path, tmp_path / "target") if path.endswith("/junction") else unlink(path)

    monkeypatch.setattr(os, "lstat", tagged)
    monkeypatch.setattr(os, "unlink", unlink_or_detach)
    del root[deleted]
    assert deleted not in root
    assert blazarr.open_array(tmp_path / "target/a")[:].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///C:/a", "C:/a"),
        ("file://C:/a", "C:/a"),
        ("file://localhost/C:/a", "C:/a"),
        ("file://localhost/a", "/a"),
        ("file://a.zarr", "a.zarr"),
        ("file://here/a", "here/a"),
        ("file://server/share/a", "//server/share/a"),
    ],
)
def test_a_file_url_may_name_a_drive_or_a_share(tmp_path, monkeypatch, url, path):
    monkeypatch.chdir(tmp_path)
    os.mkdir("here")
    assert resolve.file_path(url) == path
