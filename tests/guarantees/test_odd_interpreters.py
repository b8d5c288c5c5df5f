"""Warnings as errors, closed standard streams, a clock that was never set, and a faked filesystem."""

import math
import os
import subprocess
import sys
import time
import types
import warnings

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.errors import StorageError, ZarrUserWarning
from blazarr.storage import ZipStore, local
from blazarr.tools import copy


def with_nan(store):
    with pytest.warns(ZarrUserWarning, match="JSON has no NaN"):
        return blazarr.create_array(store, data=np.arange(1, 9), chunks=(4,), attributes={"low": math.nan})


@pytest.mark.filterwarnings("error")
def test_a_stored_nan_does_not_stop_a_change_of_shape(tmp_path):
    array = with_nan(tmp_path)
    array.resize(3)
    array.append([7])
    with array.writer() as writer:
        writer.append(9)
    assert blazarr.load(tmp_path).tolist() == [1, 2, 3, 7, 9]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change",
    [
        lambda source, path: copy(source, path, overwrite=True),
        lambda source, path: blazarr.from_array(path, data=source, overwrite=True),
        lambda source, path: blazarr.open_array(path).attrs.update(source.attrs),
    ],
)
def test_a_new_nan_is_warned_of_before_anything_changes(tmp_path, change):
    source = with_nan(tmp_path / "source")
    blazarr.create_array(tmp_path / "old", data=np.arange(2))
    with pytest.raises(ZarrUserWarning, match="JSON has no NaN"):
        change(source, tmp_path / "old")
    old = blazarr.open_array(tmp_path / "old")
    assert (old[:].tolist(), dict(old.attrs)) == ([0, 1], {})


def test_a_damaged_consolidated_copy_is_never_an_error_halfway(tmp_path):
    group = blazarr.open_group(tmp_path, zarr_format=2)
    group["x"] = np.arange(2)
    (tmp_path / ".zmetadata").write_text("{")
    with warnings.catch_warnings(record=True, action="error") as shown:
        group.create_array("x", data=np.arange(3), overwrite=True).append([9])
    assert "copy was not updated" in str(shown[0].message)
    assert blazarr.load(tmp_path / "x").tolist() == [0, 1, 2, 9]


def test_a_codecs_warning_is_not_damage(monkeypatch):
    array = blazarr.create_array({}, data=np.arange(3), zarr_format=2, compressors=numcodecs.Base64())
    monkeypatch.setattr(numcodecs.Base64, "decode", lambda *_, **__: warnings.warn("old", stacklevel=1))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="old"):
        array[:]


CHATTY = """
import contextlib, os, sys, numpy as np, blazarr
path, closing = sys.argv[1:]
if closing == "before opening":
    os.closerange(0, 3)
array = blazarr.open_array(path, mode="r+")
if closing == "after opening":
    os.closerange(0, 3)
with array.writer() as writer:
    for number in range(1, 41):
        writer.append(np.full((512, 512), number))
        for fd in (1, 2):
            with contextlib.suppress(OSError):
                os.write(fd, b"a driver's message")
        if path.endswith(".zip"):
            writer.flush()
array.store.close()
os._exit(0)
"""


@pytest.mark.parametrize("closing", ["before opening", "after opening"])
@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_messages_to_closed_streams_do_not_land_in_the_data(tmp_path, name, closing):
    layout = {"chunks": (1, 512, 512), "shards": (1 if name == "a.zip" else 40, 512, 512), "dtype": "i4"}
    blazarr.create_array(tmp_path / name, shape=(0, 512, 512), compressors=None, **layout).store.close()
    subprocess.run([sys.executable, "-c", CHATTY, tmp_path / name, closing], check=True)
    expected = np.broadcast_to(np.arange(1, 41)[:, None, None], (40, 512, 512))
    assert np.array_equal(blazarr.load(tmp_path / name), expected)


def test_a_zip_is_saved_in_1970(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "localtime", lambda *_: time.gmtime(0))
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        blazarr.create_array(store, data=np.arange(3))
    assert blazarr.load(tmp_path / "a.zip").tolist() == [0, 1, 2]


def test_a_faked_filesystem_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "os", types.SimpleNamespace(**vars(os)))  # as pyfakefs replaces it
    with pytest.raises(StorageError, match="faked filesystem"):
        blazarr.create_array(tmp_path, data=np.arange(3))
