"""Failed I/O calls, full disks, killed writers and `durable`."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import blazarr
from blazarr.engine import tuning
from blazarr.storage import file_lock
from blazarr.storage import files as file_calls
from tests.guarantees.helpers import (
    at_io_call,
    before_each,
    exit_code,
    fail,
    files,
    fork,
    kill,
    open_descriptors,
    posix_only,
    strays,
    until,
)

pytestmark = posix_only

OLD = np.arange(1, 61, dtype="u2").reshape(6, 10)
LAYOUTS = {
    "chunks": {"chunks": (4, 5)},
    "v2": {"chunks": (4, 5), "zarr_format": 2},
    "streamed chunks": {"chunks": (4, 10), "compressors": None},
    "shards": {"chunks": (2, 5), "shards": {"shape": (4, 10), "index_location": "start"}},
    "shards one by one": {"chunks": (2, 5), "shards": {"shape": (4, 10), "index_location": "start"}},
    "portable": {"chunks": (2, 5), "shards": (4, 10)},
}


def stream(array):
    with array.writer() as writer:
        writer.append(OLD[:3] + 100)
        writer.append(OLD[3:5] + 100)


OPERATIONS = {
    "write": lambda array: array.__setitem__(..., OLD + 100),
    "partial write": lambda array: array.__setitem__(np.s_[3:5, 1::6], 99),
    "write of fill": lambda array: array.__setitem__(np.s_[:4], 0),
    "shrink": lambda array: array.resize((3, 10)),
    "grow": lambda array: array.resize((9, 10)),
    "append": lambda array: array.append(OLD[:3] + 100),
    "attributes": lambda array: array.update_attributes({"a": 1}),
    "stream": stream,
}


class Scene:
    """An array that can be put back as it was, and what an operation makes of it."""

    def __init__(self, folder, layout, operation, monkeypatch):
        if layout == "portable":
            monkeypatch.setattr(file_lock, "HAS_FLOCK", False)
        if layout == "shards one by one":
            monkeypatch.setattr(tuning, "STEP_BYTES", 40)
        if layout == "streamed chunks":
            monkeypatch.setattr(tuning, "SLAB_BYTES", 40)
            monkeypatch.setattr(tuning, "RAW_SLAB_BYTES", 40)
        self.folder, self.name, self.operate = folder, operation, OPERATIONS[operation]
        blazarr.create_array(folder, data=OLD, **LAYOUTS[layout])
        self.old = self.objects()
        self.operate(self.open())
        self.new, self.values = self.objects(), self.open()[...]

    def open(self):
        return blazarr.open_array(self.folder, mode="r+")

    def objects(self):
        return {
            name: (self.folder / name).read_bytes() for name in files(self.folder) if "partial" not in name
        }

    def restored(self):
        shutil.rmtree(self.folder)
        for name, data in self.old.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
        return self.open()

    def check_interrupted(self):
        array, objects = self.open(), self.objects()
        found = array[...]
        if self.name == "stream":
            np.testing.assert_array_equal(found, self.values[: max(len(found), len(OLD))])
        elif self.name == "append":
            np.testing.assert_array_equal(found[: len(OLD)], OLD)
            assert ((found == self.values[: len(found)]) | (found == 0)).all()
        else:
            for name in {*objects, *self.old}:
                assert objects.get(name) in (self.old.get(name), self.new.get(name)), name
        array.resize((11, 10))[...] = 5
        array.attrs["next"] = True
        assert (self.open()[...] == 5).all()


@pytest.mark.parametrize(
    ("layout", "operation"),
    [
        *itertools.product(["chunks", "shards"], OPERATIONS),
        *itertools.product(
            ["streamed chunks", "shards one by one", "portable"], ["write", "partial write", "write of fill"]
        ),
        *itertools.product(["v2"], ["shrink", "attributes"]),
    ],
)
def test_failing_each_io_call_in_turn(tmp_path, layout, operation, monkeypatch):
    scene, descriptors, failures = Scene(tmp_path, layout, operation, monkeypatch), open_descriptors(), 0
    for number in itertools.count():
        array = scene.restored()
        try:
            with at_io_call(number, fail) as calls:
                scene.operate(array)
        except OSError as error:
            assert error.errno == errno.EIO
            failures += 1
            # A failed close may follow the rename that reserved the range.
            if scene.name == "append" and calls[number] != "close":
                assert len(scene.open()) == len(OLD) or scene.objects() == scene.new, calls[number]
            # Only the calls that remove a temporary file can leave one by failing.
            assert not strays(tmp_path) or calls[number] in ("lstat", "fstat", "unlink"), calls[number]
            scene.check_interrupted()
        else:
            assert scene.objects() == scene.new, f"a failed {calls[number]} was not reported"
        assert open_descriptors() <= descriptors
        if len(calls) <= number:
            break
    assert failures >= 3


@pytest.mark.parametrize(
    ("layout", "operation"),
    [
        *itertools.product(["shards"], ["partial write", "shrink", "append", "stream"]),
        *itertools.product(["chunks"], ["write", "append"]),
        ("shards one by one", "partial write"),
    ],
)
def test_kill_9_at_each_io_call_that_changes_a_file(tmp_path, layout, operation, monkeypatch):
    scene = Scene(tmp_path, layout, operation, monkeypatch)
    array = scene.restored()
    with at_io_call(-1, None) as calls:
        scene.operate(array)

    def die_at(number):
        with at_io_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            scene.operate(array)

    for number, name in enumerate(calls):
        if name in ("write", "writev", "replace", "link", "unlink"):
            array = scene.restored()
            assert exit_code(fork(die_at, number)) == -signal.SIGKILL
            scene.check_interrupted()
            assert set(strays(tmp_path)) <= {".writer.partial"}


@pytest.mark.parametrize("shards", [None, (4, 1 << 16)])
def test_killing_real_writers_at_random_times(tmp_path, shards):
    chunks = (1, 1 << 14) if shards else (4, 1 << 16)
    array = blazarr.create_array(tmp_path, shape=(8, 1 << 16), chunks=chunks, shards=shards, dtype="u4")

    def write_for_ever(rows):
        for number in itertools.count(int(array[0, 0]) + 1):
            array[rows] = number

    for round_ in range(8):
        before = array[0, 0]
        pids = [fork(write_for_ever, rows) for rows in (np.s_[...], np.s_[1::4])]
        until(lambda: array[0, 0] > before)  # noqa: B023
        time.sleep(round_ * 0.0009)
        assert list(map(kill, pids)) == [-signal.SIGKILL] * 2
        found = array[...]
        assert (found == found[:, :1]).all()
        assert found[0, 0] == found[2, 0] == found[3, 0] and found[4, 0] == found[6, 0] == found[7, 0]
    array[...] = 1
    assert strays(tmp_path) == []


@contextlib.contextmanager
def disk_with_room_for(room):
    """Writes are cut short, as on a disk that is filling up, and then refused."""
    real_write = os.write

    def write(fd, data):
        nonlocal room
        if room == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        done = real_write(fd, data[: min(room, 13)])
        room -= done
        return done

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "write", write)
        patch.setattr(file_calls, "writev", lambda fd, buffers: write(fd, b"".join(buffers)))
        yield


@pytest.mark.parametrize("operation", ["write", "partial write", "shrink", "append", "attributes", "stream"])
@pytest.mark.parametrize("layout", ["chunks", "streamed chunks", "shards", "shards one by one"])
def test_a_full_disk_and_short_writes(tmp_path, layout, operation, monkeypatch):
    scene = Scene(tmp_path, layout, operation, monkeypatch)
    for room in itertools.count(0, 79):
        array = scene.restored()
        try:
            with disk_with_room_for(room):
                scene.operate(array)
        except OSError as error:
            assert error.errno == errno.ENOSPC and str(tmp_path) in str(error)
            assert strays(tmp_path) == []
            scene.check_interrupted()
        else:
            break
    assert room > 0 and scene.objects() == scene.new


def test_a_file_size_limit_of_the_kernel(tmp_path):
    import resource

    array = blazarr.create_array(tmp_path, data=np.ones(1 << 21, "u1"), chunks=(1 << 21,), compressors=None)

    def write_past_the_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))
        with pytest.raises(OSError, match="too large"):
            array[...] = 2

    assert exit_code(fork(write_past_the_limit)) == 0
    assert (array[...] == 1).all() and strays(tmp_path) == []


@contextlib.contextmanager
def journal():
    """The syncs, as inodes, and the renames and deletions, in order."""
    events = []
    with (
        before_each(file_calls, "sync", lambda fd: events.append(("sync", os.fstat(fd).st_ino))),
        before_each(
            os, "replace", lambda old, new: events.append(("rename", Path(new), os.stat(old).st_ino))
        ),
        before_each(
            os, "unlink", lambda path: path.endswith(".partial") or events.append(("delete", Path(path)))
        ),
    ):
        yield events


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_durable_syncs_each_file_before_its_rename_and_its_folders_after(
    tmp_path, layout, operation, monkeypatch
):
    scene = Scene(tmp_path, layout, operation, monkeypatch)
    array = scene.restored()
    with journal() as events:
        scene.operate(array)
    assert events and not any(event[0] == "sync" for event in events)

    array = scene.restored().with_config({"durable": True})
    with journal() as events:
        scene.operate(array)
    changes = [place for place, event in enumerate(events) if event[0] != "sync"]
    assert changes
    for place, end in zip(changes, [*changes[1:], None], strict=True):
        kind, path, *inode = events[place]
        folders = [path.parent]
        if kind == "rename":
            assert events[place - 1] == ("sync", *inode)
            folders = [folder for folder in path.parents if folder.is_relative_to(tmp_path)]
        assert {("sync", folder.stat().st_ino) for folder in folders} <= set(events[place:end])
