"""What macOS and Windows do to folders."""

import errno
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import blazarr
from blazarr.storage import files
from blazarr.tools import copy, verify


def litter(folder, *more):
    folder.mkdir(exist_ok=True)
    for name in (".DS_Store", "Thumbs.db", *more):
        (folder / name).write_bytes(b"1")
    return folder


def test_a_file_managers_litter_is_passed_over(tmp_path):
    group = blazarr.open_group(litter(tmp_path / "outer", "._g") / "g", mode="w")
    group["a"] = np.arange(3)
    source = litter(tmp_path / "outer/g", "._a", "._zarr.json")
    assert copy(source, litter(tmp_path / "copy"))["skipped"] == verify(source)["skipped"] == []
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "outer")
    assert blazarr.open(zipped, mode="r")["a"][:].tolist() == [0, 1, 2]
    assert list(blazarr.open_group(litter(tmp_path / "new"), mode="w")) == []


@pytest.mark.parametrize("key", ["._a/notes", "._notes", "photos/.DS_Store"])
def test_what_only_looks_like_litter_is_spared_and_named(tmp_path, key):
    (tmp_path / key).parent.mkdir(exist_ok=True)
    (tmp_path / key).write_text("mine")
    with pytest.raises(FileExistsError, match=key):
        copy(blazarr.array([1]), tmp_path, overwrite=True)
    blazarr.create_group(tmp_path)
    assert verify(tmp_path)["skipped"] == [key.partition("/")[0]]


def test_a_copy_never_stores_two_nodes_in_one_folder(tmp_path, monkeypatch):
    source = blazarr.group()
    source["g/T"], source["g/t"] = np.array([280]), np.array([7])
    blazarr.array([1], store=tmp_path / "out")
    with monkeypatch.context() as folding:
        exists = os.path.exists
        folding.setattr(os.path, "exists", lambda path: exists(str(path).replace("/g/t", "/g/T")))
        with pytest.raises(ValueError, match="'g/T' and 'g/t' are one name"):
            copy(source, tmp_path / "out", overwrite=True)
    assert (blazarr.open(tmp_path / "out")[0], sorted(os.listdir(tmp_path / "out"))) == (
        1,
        ["c", "zarr.json"],
    )
    if not (tmp_path / "OUT").exists():
        copy(source, tmp_path / "out", overwrite=True)
        assert [blazarr.open(tmp_path / "out/g")[name][0] for name in "Tt"] == [280, 7]


def test_a_full_sync_gives_way_only_where_it_is_not_supported(monkeypatch):
    fcntl, numbers, synced = pytest.importorskip("fcntl"), [errno.EIO, errno.ENOTSUP], []

    def fail(*arguments):
        raise OSError(numbers.pop(), "failed")

    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(sysname="Darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fail)
    monkeypatch.setattr(os, "fsync", synced.append)
    files.sync(7)
    with pytest.raises(OSError, match="failed"):
        files.sync(8)
    assert synced == [7]
