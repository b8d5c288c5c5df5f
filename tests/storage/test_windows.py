"""The route for Windows, under an imitation of its rules for open files."""

import errno
import ntpath
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import blazarr
from blazarr.bench.results import seen_from
from blazarr.config import Settings
from blazarr.storage import LocalStore, ZipStore, files, windows

pytestmark = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="the imitation needs /proc")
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
    monkeypatch.setattr(windows, "READER_SECONDS", 0.2)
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
    monkeypatch.setattr(windows, "READER_SECONDS", 60)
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


def test_changes_to_a_zip_outlast_another_reader_of_it(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/old", b"1")
    store = ZipStore(path, mode="a")
    assert list(store.children("a")) == ["old"]
    store.put("a/new", [b"2"], SETTINGS)
    with open(path, "rb"), pytest.raises(PermissionError, match="a.zip"):
        store.close()
    assert (store.get("a/old"), store.get("a/new")) == (b"1", b"2")
    store.close()
    with zipfile.ZipFile(path) as archive:
        assert (archive.read("a/old"), archive.read("a/new")) == (b"1", b"2")
    assert os.listdir(tmp_path) == ["a.zip"]


def test_a_result_may_name_a_file_on_another_drive(monkeypatch, tmp_path):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/a", "D:/b"))
    assert seen_from(Path("elsewhere"), str(tmp_path / "a")) == (tmp_path / "a").as_posix()
