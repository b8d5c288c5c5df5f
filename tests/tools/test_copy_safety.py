import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import blazarr
from blazarr.engine import pool
from blazarr.errors import StorageError
from blazarr.storage import MemoryStore
from blazarr.tools import copy, info, verify
from blazarr.tools.runners import Cluster
from tests.support.http import FileServer

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECHUNK = {"chunks": (120, 5, 5), "max_memory": "500kB"}


class Stop(Exception):
    pass


def interrupt(source, target, verb="writing", done=3, **options):
    def progress(what, count, total):
        if what.startswith(verb) and count == done:
            raise Stop

    with pytest.raises(Stop):
        copy(source, target, progress=progress, **RECHUNK | options)


def assert_no_node(path):
    for library in (blazarr, zarr):
        with pytest.raises((FileNotFoundError, ValueError)):
            library.open(path, mode="r")


def test_a_zip_that_cannot_be_saved_is_reported_once(images, tmp_path):
    script = (
        "import errno; from blazarr.cli import main; from blazarr.storage.zip_archive import Archive\n"
        "def full(self, key, *_, copy=Archive._copy):\n"
        "    if key.startswith('c/'): raise OSError(errno.ENOSPC, 'No space left')\n"
        "    copy(self, key, *_)\n"
        "Archive._copy = full; main(['copy', 'images.zarr', 'out.zip'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space left" in done.stderr and "out.zip" in done.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.parametrize("verb", ["staging", "writing"])
def test_resume_after_a_kill(images, tmp_path, verb):
    source, values = images
    script = (
        "import os; from blazarr.tools import copy\n"
        f"kill = lambda what, done, _: what.startswith({verb!r}) and done == 5 and os.kill(os.getpid(), 9)\n"
        f"copy('images.zarr', 'out', progress=kill, **{RECHUNK})"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    assert_no_node(tmp_path / "out")
    with pytest.raises(ValueError, match="unfinished copy"):
        info(tmp_path / "out")
    done = copy(source, tmp_path / "out", resume=True, **RECHUNK)
    assert 5 <= done["resumed_tasks"] < done["tasks"]
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out", mode="r")[:], values)
    assert verify(tmp_path / "out")["leftovers"] == []


@pytest.mark.parametrize("verb", ["staging", "writing"])
@pytest.mark.parametrize("limit", ["300kB", "900kB", "1GB"])
@pytest.mark.parametrize("shards", [None, (120, 10, 35)])
def test_resume_with_another_memory_limit(images, tmp_path, verb, limit, shards):
    interrupt(images[0], tmp_path / "out", verb, shards=shards)
    copy(images[0], tmp_path / "out", chunks=(120, 5, 5), shards=shards, max_memory=limit, resume=True)
    np.testing.assert_array_equal(blazarr.open_array(tmp_path / "out", mode="r")[:], images[1])


def test_resume_refuses_another_copy(images, tmp_path, files):
    source, target = images[0], tmp_path / "out"
    interrupt(source, target)
    before = files(target)
    shutil.copytree(source, tmp_path / "twin")
    with pytest.raises(FileExistsError, match="--resume continues"):
        copy(source, target, **RECHUNK)
    for other, changes in [
        (source, {"chunks": (60, 5, 5)}),
        (source, {"compressor": None}),
        (tmp_path / "twin", {}),
    ]:
        with pytest.raises(FileExistsError, match="other options or another source"):
            copy(other, target, resume=True, **RECHUNK | changes)
    os.utime(source / "c/7/0/0", ns=(1, 1))
    with pytest.raises(FileExistsError, match="source has changed"):
        copy(source, target, resume=True, **RECHUNK)
    assert files(target) == before
    assert copy(source, target, resume=True, overwrite=True, **RECHUNK)["resumed_tasks"] == 0
    with pytest.raises(FileExistsError, match="no unfinished copy"):
        copy(source, target, resume=True, **RECHUNK)


def test_resume_after_someone_opened_the_unfinished_copy_for_writing(images, tmp_path):
    interrupt(images[0], tmp_path / "out", zarr_format=2)
    zarr.open(tmp_path / "out")  # mode "a" makes a v3 group
    copy(images[0], tmp_path / "out", resume=True, zarr_format=2, **RECHUNK)
    np.testing.assert_array_equal(zarr.open(tmp_path / "out", mode="r")[:], images[1])


@pytest.mark.parametrize("shards", [None, (120, 10, 35)])
def test_staged_values_go_as_they_are_written_and_the_rest_can_be_resumed(images, tmp_path, files, shards):
    source, values = images
    options = RECHUNK | {"shards": shards, "temp_dir": tmp_path / "temp"}

    def stop_before_the_last(what, done, total):
        if what.startswith("writing") and done == total - 1:
            raise Stop

    with pytest.raises(Stop):
        copy(source, tmp_path / "out", progress=stop_before_the_last, **options)
    assert 0 < sum(map(len, files(tmp_path / "temp").values())) <= values.nbytes // 8
    done = copy(source, tmp_path / "out", resume=True, **options)
    assert done["resumed_tasks"] == done["tasks"] - 1
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out", mode="r")[:], values)


def test_staging_elsewhere(images, tmp_path, files):
    interrupt(images[0], tmp_path / "out", done=0, temp_dir=tmp_path / "temp")
    assert sum(map(len, files(tmp_path / "temp").values())) == images[1].nbytes
    (tmp_path / "link").symlink_to("temp")
    assert copy(images[0], tmp_path / "out", resume=True, temp_dir=tmp_path / "link", **RECHUNK)[
        "resumed_tasks"
    ]
    assert list((tmp_path / "temp").iterdir()) == []
    with pytest.raises(ValueError, match="outside the source"):
        copy(images[0], tmp_path / "other", temp_dir=images[0] / "temp")


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_a_stage_in_another_folder_than_the_present_one_is_removed(images, tmp_path, option):
    interrupt(images[0], tmp_path / "out", temp_dir=tmp_path / "first")
    interrupt(images[0], tmp_path / "out", done=5, temp_dir=tmp_path / "second", **{option: True})
    copy(images[0], tmp_path / "out", **{option: True}, **RECHUNK)
    assert [*(tmp_path / "first").iterdir(), *(tmp_path / "second").iterdir()] == []
    np.testing.assert_array_equal(blazarr.load(tmp_path / "out"), images[1])


@pytest.mark.parametrize("verb", ["staging", "writing"])
@pytest.mark.parametrize("remote", [False, True])
def test_nothing_staged_before_an_overwrite_is_used_after_it(images, tmp_path, verb, remote):
    values, out = images[1], tmp_path / "out"
    first = {"temp_dir": MemoryStore()} if remote else {}
    # Such a source can change unseen, since its objects have no times and keep their sizes.
    source = blazarr.create_array({}, data=values, chunks=(1, *values.shape[1:]), compressors=None)
    interrupt(source, out, verb, **first)
    source[:] = values + 1
    interrupt(source, out, "staging", overwrite=True, temp_dir=tmp_path / "temp")
    assert not (out / ".blazarr-copy/stage").exists()
    copy(source, out, resume=True, **first, **RECHUNK)
    np.testing.assert_array_equal(blazarr.load(out), values + 1)


def test_a_plan_that_names_no_start_is_resumed_from_its_stage(images, tmp_path):
    interrupt(images[0], tmp_path / "out", done=0)
    work = tmp_path / "out/.blazarr-copy"
    plan = json.loads((work / "plan.json").read_text())
    (work / f"stage/{plan.pop('start')}-0").rename(work / f"stage/{plan['digest'][:16]}-0")
    (work / "plan.json").write_text(json.dumps(plan))
    assert copy(images[0], tmp_path / "out", resume=True, **RECHUNK)["resumed_tasks"]
    np.testing.assert_array_equal(blazarr.load(tmp_path / "out"), images[1])


def test_an_overwrite_removes_the_lock_file_of_a_dead_writer(images, tmp_path):
    blazarr.open_group(tmp_path / "out", mode="w")
    (tmp_path / "out/.a.partial").write_bytes(b"\0")
    copy(images[0], tmp_path / "out", overwrite=True)
    assert verify(tmp_path / "out")["leftovers"] == []


def test_a_copy_that_lost_a_staged_file_can_be_resumed(images, tmp_path):
    options = RECHUNK | {"resume": True, "overwrite": True}
    interrupt(images[0], tmp_path / "out", done=0)
    stage = tmp_path / "out/.blazarr-copy/stage"
    max((file for file in stage.rglob("*") if file.is_file()), key=os.path.getsize).unlink()
    with pytest.raises(StorageError, match="lost or damaged; --resume"):
        copy(images[0], tmp_path / "out", **options)
    copy(images[0], tmp_path / "out", **options)
    np.testing.assert_array_equal(blazarr.load(tmp_path / "out"), images[1])


@pytest.mark.skipif(os.name == "nt", reason="needs flock")
@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
def test_a_second_copy_to_a_directory_is_refused_while_the_first_runs(images, tmp_path, options):
    refused = []

    def start_another(what, done, total):
        if done == 3:
            with pytest.raises(FileExistsError, match="still running"):
                copy(images[0], tmp_path / "out", **RECHUNK | options)
            refused.append(what)

    copy(images[0], tmp_path / "out", progress=start_another, **RECHUNK)
    assert len(refused) == 2
    np.testing.assert_array_equal(blazarr.load(tmp_path / "out"), images[1])
    assert sorted(os.listdir(tmp_path / "out")) == ["c", "zarr.json"]


def test_a_copy_that_another_has_displaced_does_not_pass_for_complete(images):
    target, options = MemoryStore(), {"chunks": (2, 60, 70), "max_memory": "500kB"}

    def start_another(what, done, total):
        if done == total // 2:
            interrupt(images[0], target, "", done=0, overwrite=True, **options)

    with pytest.raises(StorageError, match="such as another copy"):
        copy(images[0], target, progress=start_another, **options)
    assert target.get("zarr.json") is None


def test_no_task_outlives_a_failed_run_on_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")

    def endless():
        (tmp_path / "begun").touch()
        try:
            for _ in range(2000):
                time.sleep(0.01)
                pool.check()
        finally:
            (tmp_path / "ended").touch()

    def tasks():
        yield "endless", endless
        while not (tmp_path / "begun").exists():
            time.sleep(0.01)
        raise Stop

    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        distributed.Client(cluster) as client,
    ):
        with pytest.raises(Stop):
            list(Cluster(client).run(tasks(), 1))
        assert (tmp_path / "ended").exists()


class Dying(dict):
    """Takes `changes` more changes, and then none: as if the process had been killed."""

    changes = 10**9

    def _count(self):
        self.changes -= 1
        if self.changes < 0:
            raise Stop

    def __setitem__(self, key, value):
        self._count()
        super().__setitem__(key, value)

    def pop(self, key, default=None):
        if key in self:
            self._count()
        return super().pop(key, default)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_no_moment_of_overwriting_a_hierarchy_shows_a_half_copy(zarr_format):
    def hierarchy(store, value):
        root = blazarr.create_group(store, zarr_format=zarr_format)
        for name in ("a", "g/b"):
            root.create_array(name, data=np.full((4, 4), value), chunks=(1, 4))
        return blazarr.consolidate_metadata(store)

    def seen(objects, path):
        with contextlib.suppress(FileNotFoundError):
            node = blazarr.open(MemoryStore(dict(objects)), path=path, mode="r")
            arrays = [node[name] for name in {"": ("a", "g/b"), "g": ("b",)}[path]] if path in "g" else [node]
            return set(np.ravel([array[:] for array in arrays]).tolist())

    source, options = hierarchy({}, 2), {"chunks": (4, 1), "max_memory": 128, "overwrite": True}
    for changes in itertools.count():
        objects = Dying()
        hierarchy(objects, 1)
        objects.changes = changes
        with contextlib.suppress(Stop):
            assert copy(source, objects, **options)["staged_arrays"] == 2
            break
        for path in ("", "a", "g/b"):
            assert seen(objects, path) in (None, {1}, {2})
        objects.changes = 10**9
        copy(source, objects, resume=True, **options)
        assert seen(objects, "") == {2}
        assert not any(".blazarr" in key for key in objects)
    assert changes > 40


def test_a_damaged_source_leaves_no_node(images, tmp_path, run):
    (images[0] / "c/99/0/0").write_bytes(b"junk")
    result = run("copy", images[0], tmp_path / "out", "--chunks", "10,10,10")
    assert result.exit_code == 1
    assert "c/99/0/0" in result.stderr
    assert_no_node(tmp_path / "out")


def test_a_link_that_leads_nowhere_is_not_taken_for_fill(images, tmp_path):
    source, _ = images
    (source / "c/7/0/0").rename(tmp_path / "fetched")
    (source / "c/7/0/0").symlink_to(tmp_path / "fetched")
    assert verify(source)["ok"]
    (tmp_path / "fetched").unlink()
    assert [damage["key"] for damage in verify(source)["damaged"]] == ["c/7/0/0"]
    with pytest.raises(FileNotFoundError, match="c/7/0/0 is a link to a file that is absent"):
        copy(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_overwriting_needs_the_flag_and_a_zarr_node(images, tmp_path, files):
    source, target = images[0], tmp_path / "out"
    blazarr.create_array(target, data=np.ones(5), zarr_format=2)
    before = files(target)
    with pytest.raises(FileExistsError, match="--overwrite"):
        copy(source, target)
    with pytest.raises(ValueError, match="dimensions"):
        copy(source, target, overwrite=True, chunks=(1,))
    assert files(target) == before
    copy(source, target, overwrite=True)
    assert files(target) == files(source)
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.txt").write_text("mine")
    for name in ("papers", "papers/thesis.txt"):
        with pytest.raises(FileExistsError, match="will not replace"):
            copy(source, tmp_path / name, overwrite=True)
    assert files(tmp_path / "papers") == {"thesis.txt": b"mine"}


def test_overwriting_leaves_what_links_lead_to(images, tmp_path, files):
    blazarr.create_group(tmp_path / "out")
    blazarr.create_array(tmp_path / "kept", data=np.ones(5))
    (tmp_path / "out/link").symlink_to(tmp_path / "kept")
    before = files(tmp_path / "kept")
    copy(images[0], tmp_path / "out", overwrite=True)
    assert files(tmp_path / "kept") == before
    assert not (tmp_path / "out/link").is_symlink()


def test_the_consolidated_copy_of_an_enclosing_group_stays_true(images, tmp_path):
    blazarr.create_group(tmp_path / "all").create_array("a", data=np.ones(5))
    blazarr.consolidate_metadata(tmp_path / "all")
    interrupt(images[0], tmp_path / "all/a", overwrite=True)
    assert list(zarr.open_consolidated(tmp_path / "all", mode="r")) == []
    assert verify(tmp_path / "all")["leftovers"] == ["a/.blazarr-copy"]
    copy(images[0], tmp_path / "all/a", resume=True, **RECHUNK)
    np.testing.assert_array_equal(zarr.open_consolidated(tmp_path / "all", mode="r")["a"][:], images[1])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("group", "group"),
        ("group", "group/new"),
        ("group", "group/a/../new.zip"),
        ("group/a", "group"),
        ("group", "link"),
        ("link", "group/new"),
        ("group", "link/new"),
        ("link/a", "group"),
        ("group", "outside"),
        ("group", "outside/c/new"),
        ("group/linked", "group"),
        ("group/values.npy", "group"),
    ],
)
def test_never_into_or_over_its_own_source(tmp_path, files, source, target):
    blazarr.create_group(tmp_path / "group").create_array("a", data=np.ones(5))
    blazarr.create_array(tmp_path / "outside", data=np.ones(5))
    np.save(tmp_path / "group/values.npy", np.ones(5))
    (tmp_path / "link").symlink_to(tmp_path / "group")
    (tmp_path / "group/linked").symlink_to(tmp_path / "outside")
    before = files(tmp_path)
    with pytest.raises(ValueError, match="will not copy"):
        copy(tmp_path / source, f"{tmp_path}/{target}", overwrite=True)
    assert files(tmp_path) == before


def test_a_neighbour_with_a_longer_name_is_not_the_source(images):
    assert copy(images[0], f"{images[0]}2")["arrays"] == 1


@pytest.mark.parametrize("route", ["http", "cache", "wrapper"])
@pytest.mark.parametrize(("source", "target"), [("g", "g"), ("g", "g/a"), ("g/a", "g"), ("g/a", "g/b")])
def test_the_source_under_another_name_is_not_overwritten(tmp_path, files, route, source, target):
    pytest.importorskip("fsspec")
    root = blazarr.create_group(tmp_path / "g")
    root.create_array("a", data=np.arange(4))
    root.create_array("b", data=np.ones(4))
    blazarr.consolidate_metadata(tmp_path / "g")
    before = files(tmp_path)
    with FileServer(tmp_path) as server:
        alias = {
            "http": f"{server.url}/{source}",
            "cache": f"simplecache::file://{tmp_path}/{source}",
            "wrapper": zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path / source)),
        }[route]
        if target == "g/b":
            copy(alias, tmp_path / target, overwrite=True)
            assert blazarr.open_array(tmp_path / target)[:].tolist() == [0, 1, 2, 3]
            return
        with pytest.raises(ValueError, match="holds the source"):
            copy(alias, tmp_path / target, overwrite=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_members_that_only_a_consolidated_copy_lists_are_not_invented(tmp_path, zarr_format):
    blazarr.group(tmp_path / "in", zarr_format=zarr_format)["x"] = np.arange(4)
    blazarr.consolidate_metadata(tmp_path / "in")
    shutil.rmtree(tmp_path / "in/x")
    assert copy(tmp_path / "in", tmp_path / "out")["arrays"] == 0


def test_a_groups_attributes_behind_a_broken_link(tmp_path):
    blazarr.group(tmp_path / "in", zarr_format=2, attributes={"a": 1})
    (tmp_path / "in/.zattrs").unlink()
    (tmp_path / "in/.zattrs").symlink_to("unfetched")
    assert [each["key"] for each in verify(tmp_path / "in")["damaged"]] == [".zattrs"]
    with pytest.raises(FileNotFoundError, match="link to a file that is absent"):
        copy(tmp_path / "in", tmp_path / "out")


def test_the_destination_is_checked_as_any_new_member_is(tmp_path):
    source = blazarr.zeros(3, zarr_format=2)
    blazarr.group(tmp_path)
    with pytest.raises(ValueError, match="name of a metadata file"):
        copy(source, tmp_path / ".zarray", zarr_format=3)
    with pytest.warns(UserWarning, match="will not list it"):
        copy(source, tmp_path / "x")


def test_absent_folders_between_a_group_and_a_copy_become_groups(images, tmp_path):
    blazarr.create_group(tmp_path / "all")
    blazarr.consolidate_metadata(tmp_path / "all")
    (tmp_path / "all/plain").mkdir()
    for name in ("all/p/q/a", "all/plain/a", "elsewhere/p/a"):
        copy(images[0], tmp_path / name)
    assert sorted(dict(zarr.open_consolidated(tmp_path / "all").members(None))) == ["p", "p/q", "p/q/a"]
    assert not list(tmp_path.glob("elsewhere/*/zarr.json"))


@pytest.mark.parametrize("resumed_first", [True, False])
def test_the_groups_above_an_interrupted_copy_are_made(images, tmp_path, resumed_first):
    blazarr.consolidate_metadata(blazarr.create_group(tmp_path / "g").store)
    interrupt(images[0], tmp_path / "g/sub/a")
    assert_no_node(tmp_path / "g/sub/a")
    for name in "ab" if resumed_first else "ba":
        copy(images[0], tmp_path / "g/sub" / name, resume=True, **RECHUNK)
    for consolidated in (True, False):
        group = zarr.open_group(tmp_path / "g", mode="r", use_consolidated=consolidated)
        assert sorted(dict(group.members(None))) == ["sub", "sub/a", "sub/b"]


def test_an_unusable_temporary_folder_is_found_before_anything_is_deleted(images, tmp_path, files):
    blazarr.save(tmp_path / "out", np.arange(3))
    (tmp_path / "file").touch()
    before = files(tmp_path / "out")
    with pytest.raises(OSError, match="file"):
        copy(images[0], tmp_path / "out", overwrite=True, temp_dir=tmp_path / "file", **RECHUNK)
    assert files(tmp_path / "out") == before


def test_a_finished_array_needs_no_stage_of_an_earlier_run(images, tmp_path, monkeypatch):
    def lose_the_staged_values(store, prefix, settings):
        for path in (store.root / prefix).rglob("*"):
            if path.is_file() and path.parent.name != "done":
                path.unlink()
        raise Stop

    interrupt(images[0], tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(blazarr.storage.LocalStore, "delete_below", lose_the_staged_values)
        copy(images[0], tmp_path / "out", resume=True, **RECHUNK | {"max_memory": "1GB"})
    copy(images[0], tmp_path / "out", resume=True, **RECHUNK)
    np.testing.assert_array_equal(blazarr.load(tmp_path / "out"), images[1])


def test_a_member_named_as_the_record_of_progress_is_refused(tmp_path):
    blazarr.open_group(tmp_path / "in")[".blazarr-copy"] = np.arange(5)
    with pytest.raises(ValueError, match="records its progress under that name"):
        copy(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_resuming_is_refused_after_the_zip_that_holds_the_source_has_changed(tmp_path):
    def make(value):
        with blazarr.storage.ZipStore(tmp_path / "in.zip", mode="w") as store:
            values = np.full((8, 64), value, "u1")
            blazarr.create_array(store, name="a", data=values, chunks=(1, 64), compressors=None)
        os.utime(tmp_path / "in.zip", (value, value))

    def stop(what, done, total):
        if done:
            raise RuntimeError("stopped")

    make(1)
    with pytest.raises(RuntimeError, match="stopped"):
        copy(tmp_path / "in.zip" / "a", tmp_path / "out", progress=stop)
    make(2)
    with pytest.raises(Exception, match="changed since"):
        copy(tmp_path / "in.zip" / "a", tmp_path / "out", resume=True)


@pytest.mark.parametrize(("zarr_format", "document"), [(3, "zarr.json"), (2, ".zarray")])
def test_a_member_whose_document_is_a_link_to_nothing_is_not_passed_over(tmp_path, zarr_format, document):
    blazarr.open_group(tmp_path / "in", zarr_format=zarr_format)["a"] = np.arange(3)
    (link := tmp_path / "in" / "a" / document).unlink()
    link.symlink_to("unfetched")
    assert [each["key"] for each in verify(tmp_path / "in")["damaged"]] == [f"a/{document}"]
    with pytest.raises(Exception, match="a link to a file that is absent"):
        copy(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("refusal", [KeyError, ValueError, ConnectionError])
def test_overwriting_from_a_view_that_refuses_unknown_keys(tmp_path, refusal):
    class View(zarr.storage.MemoryStore):
        async def get(self, key, *arguments, **options):
            if "probe" in key:
                raise refusal(key)
            return await super().get(key, *arguments, **options)

    blazarr.create_array(view := View(), data=[1, 2])
    blazarr.create_array(tmp_path, data=[3])
    may_be_alias = refusal is ConnectionError
    with pytest.raises(StorageError, match="cannot read") if may_be_alias else contextlib.nullcontext():
        copy(view, tmp_path, overwrite=True)
    assert blazarr.load(tmp_path).tolist() == ([3] if may_be_alias else [1, 2])
