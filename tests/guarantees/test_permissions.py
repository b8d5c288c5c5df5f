"""Files and folders that the user may not write."""

import ctypes
import errno
import os
import sys
import warnings
from contextlib import contextmanager

import pytest

import blazarr
from blazarr.errors import ZarrUserWarning
from blazarr.nodes import consolidation
from blazarr.storage import LocalStore, ZipStore, file_lock
from tests.support.processes import fork

fcntl = pytest.importorskip("fcntl")

_CAPABILITIES_VERSION = 0x20080522


def unprivileged(function):
    """Call it in a child for which file modes count, as they do not for root."""
    if os.geteuid() == 0 and sys.platform != "linux":
        pytest.skip("root may write anything")

    def child():
        if os.geteuid() == 0:
            header, none = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, none) == 0
        function()

    fork(child)()


@contextmanager
def protected(folder):
    folder.chmod(0o555)
    try:
        yield
    finally:
        folder.chmod(0o755)


def consolidated_array(root, zarr_format=3):
    array = blazarr.open_group(root, mode="w", zarr_format=zarr_format).ones(name="a", shape=2, dtype="u1")
    with warnings.catch_warnings(action="ignore"):
        blazarr.consolidate_metadata(root)
    return array


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_append_below_a_protected_consolidated_group_succeeds_with_a_warning(tmp_path, zarr_format):
    array = consolidated_array(tmp_path, zarr_format)

    def append():
        with pytest.warns(ZarrUserWarning, match="consolidated copy was not updated.*Permission denied"):
            assert array.append([7]) == (3,)

    with protected(tmp_path):
        unprivileged(append)
    assert blazarr.open_array(tmp_path / "a")[:].tolist() == [1, 1, 7]


def test_an_overwrite_below_a_protected_consolidated_group_is_an_error(tmp_path):
    inner = blazarr.open_group(tmp_path, mode="w").create_group("inner")
    inner.ones(name="a", shape=2, dtype="i4")
    with warnings.catch_warnings(action="ignore"):
        blazarr.consolidate_metadata(tmp_path)

    def overwrite():
        with pytest.raises(PermissionError, match="consolidated copy was not updated"):
            inner.create_array("a", shape=2, dtype="f4", overwrite=True)

    with protected(tmp_path):
        unprivileged(overwrite)


def test_any_other_failure_of_the_copy_says_that_the_change_is_stored(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    array = consolidated_array(tmp_path)
    monkeypatch.setattr(consolidation, "update_object", full)
    with pytest.raises(OSError, match="The change is stored"):
        array.append([7])
    assert blazarr.open_array(tmp_path / "a")[:].tolist() == [1, 1, 7]


@pytest.mark.parametrize("left", [b"", b"half a chunk"])
@pytest.mark.parametrize("change", ["write", "empty", "overwrite"])
def test_what_another_user_left_does_not_block_a_writer(tmp_path, left, change):
    array = blazarr.ones(8, chunks=2, dtype="u1", store=tmp_path)
    array[:] = 2
    for name in "02":
        (partial := tmp_path / f"c/.{name}.partial").write_bytes(left)
        partial.chmod(0o444)
    value = 1 if change == "empty" else 3

    def write():
        if change == "overwrite":
            blazarr.full(8, 3, chunks=2, dtype="u1", store=tmp_path, overwrite=True)
        else:
            array[:] = value

    unprivileged(write)
    assert blazarr.open_array(tmp_path)[:].tolist() == [value] * 8
    assert not list(LocalStore(tmp_path).leftovers(""))


def test_the_lock_of_another_user_holds(tmp_path):
    partial = tmp_path / ".0.partial"
    partial.touch(0o444)

    def try_to_lock():
        with pytest.raises(BlockingIOError):
            file_lock.acquire([], str(partial), wait=False)

    with partial.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        unprivileged(try_to_lock)
    assert partial.exists()


def test_a_sandbox_that_forbids_writing_is_an_error(tmp_path, monkeypatch):
    real_open, attempts = os.open, []

    def open_in_sandbox(path, flags, *rest):
        attempts.append(path)
        assert len(attempts) < 10
        if flags & os.O_WRONLY:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real_open(path, flags, *rest)

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="partial"):
        patch.setattr(os, "open", open_in_sandbox)
        file_lock.acquire([], str(tmp_path / ".0.partial"))
    assert not list(tmp_path.iterdir())


def test_a_zip_that_cannot_be_saved_is_named_and_can_be_saved_later(tmp_path):
    resource = pytest.importorskip("resource")

    def save():
        with ZipStore(tmp_path / "a.zip", mode="w") as store:
            blazarr.create_array(store, shape=9000, dtype="u1", compressors=None)[:] = 5
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
            with pytest.raises(OSError, match=r"too large.*a\.zip"):
                store.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    fork(save)()
    assert (blazarr.open(tmp_path / "a.zip")[:] == 5).all()
