"""On a store whose every request waits: what is in flight together, and what a failure leaves."""

import collections
import random
import re
import threading

import numpy as np
import pytest

import blazarr
from blazarr.config import current
from blazarr.errors import StorageError
from blazarr.tools import copy, crowds, info, verify
from blazarr.tools.contents import Contents
from tests.support.stores import FarStore, Watched

WELLS = [f"{row}/{column}" for row in "AB" for column in "123"]
formats = pytest.mark.parametrize("zarr_format", [2, 3])


class Together:
    """Answers none of the requests that match until `count` of them are in flight."""

    def __init__(self, pattern, count=None):
        self.pattern, self.barrier = pattern, threading.Barrier(count or len(WELLS), timeout=20)
        self.rounds = 0

    def __call__(self, line):
        if re.fullmatch(self.pattern, line) and not self.barrier.wait():
            self.rounds += 1


def failing(pattern):
    def on_request(line):
        if re.fullmatch(pattern, line):
            raise StorageError(f"failed to {line}")

    return on_request


def plate(zarr_format=3):
    root = blazarr.open_group(objects := {}, zarr_format=zarr_format)
    for number, well in enumerate(WELLS):
        root.create_array(f"{well}/image", data=np.arange(1, 9) + number, chunks=4)
    return objects


def values(store):
    return {name: array.tolist() for name, array in blazarr.load(store).items()}


@formats
@pytest.mark.parametrize(
    "call",
    [
        lambda store: blazarr.open_group(store).members(None),
        lambda store: blazarr.open_group(store).tree(),
        blazarr.consolidate_metadata,
        info,
        verify,
        lambda store: copy(store, {}),
    ],
)
def test_the_groups_of_a_level_are_listed_together(zarr_format, call):
    call(Watched(plate(zarr_format), together := Together(r"list \w/\d")))
    assert together.rounds


@pytest.mark.parametrize("call", [info, verify, lambda store: copy(store, {})])
def test_small_arrays_are_listed_together(call):
    call(Watched(plate(), together := Together(r"list .*/image")))
    assert together.rounds


@pytest.mark.parametrize(
    "call", [blazarr.load, verify, lambda store: copy(store, {}), lambda store: copy(store, {}, chunks=(8,))]
)
def test_small_arrays_are_read_together(call):
    call(Watched(plate(), together := Together(r"read .*/image/c/0")))
    assert together.rounds


@pytest.mark.parametrize("pattern", [r"write .*/image/c/0", r"write \w/\d/zarr.json"])
def test_a_copy_writes_small_arrays_and_the_groups_of_a_level_together(pattern):
    source, reports = plate(), []
    target = Watched({}, together := Together(pattern))
    done = copy(source, target, progress=lambda *report: reports.append((threading.get_ident(), *report)))
    assert together.rounds == 1 and values(target) == values(source)
    assert (done["arrays"], done["groups"], done["tasks"]) == (6, 9, 6)
    assert reports == [(threading.get_ident(), "copying 6 arrays", count, 6) for count in range(7)]


def test_save_group_writes_its_arrays_together():
    arrays = {f"a{number}": np.arange(number + 2) for number in range(6)}
    blazarr.save_group(store := Watched({}, together := Together(r"write a\d/c/0")), **arrays)
    assert together.rounds == 1
    assert values(store) == {name: array.tolist() for name, array in arrays.items()}


def test_the_groups_of_a_datatree_are_listed_together():
    xarray = pytest.importorskip("xarray")
    root = blazarr.open_group(objects := {})
    for well in WELLS:
        root.create_array(f"{well}/v", data=np.arange(3), dimension_names=["x"])
    groups = xarray.open_groups(Watched(objects, together := Together(r"list \w/\d")), engine="blazarr")
    assert together.rounds == 1
    assert [path for path, dataset in groups.items() if "v" in dataset] == [f"/{well}" for well in WELLS]


@pytest.mark.parametrize(("before", "after"), [(None, (4,)), ((4,), None), ((2,), (4,))])
def test_small_shards_are_packed_and_unpacked_together(before, after):
    source = blazarr.create_array({}, data=np.arange(1, 25), chunks=(1,), shards=before)
    pattern = r"write c/\d" if after else r"write c/(0|4|8|12|16|20)"
    copy(source, target := Watched({}, together := Together(pattern)), shards=after)
    assert together.rounds == 1 and blazarr.load(target).tolist() == list(range(1, 25))


def large_and_sparse(store, **layout):
    array = blazarr.create_array(store, shape=(6, 20 << 20), dtype="u1", **layout)
    array[:, 0] = 1
    return array


def test_large_objects_are_passed_along_together_on_few_cores():
    source = large_and_sparse({}, chunks=(1, 20 << 20))
    with blazarr.config.set({"threading.max_workers": 1}):
        copy(source, target := Watched({}, together := Together(r"write c/\d/0")))
    assert together.rounds == 1 and blazarr.open(target)[:, :2].tolist() == [[1, 0]] * 6


def test_the_indexes_of_large_shards_are_read_together():
    source = large_and_sparse(store := Watched(), chunks=(1, 1 << 16), shards=(1, 20 << 20))
    store.on_request = together = Together(r"read c/\d/0")
    boxes = list(Contents(source._engine).boxes(current()))
    assert together.rounds == 1 and [box.low for box in boxes] == [(row, 0) for row in range(6)]


def test_an_array_that_replaces_another_is_sent_together():
    source = blazarr.create_array({}, data=np.arange(1, 7), chunks=1)
    blazarr.zeros(1, store=(store := Watched({}, together := Together(r"write c/\d"))))
    assert blazarr.from_array(store, data=source, overwrite=True)[:].tolist() == [1, 2, 3, 4, 5, 6]
    assert together.rounds == 1


def test_a_remote_filesystem_deletes_chunks_together_and_then_the_metadata(monkeypatch, tmp_path):
    fsspec = pytest.importorskip("fsspec")
    filesystem, together, deleted = fsspec.filesystem("memory"), Together(r".*/c/\d"), []
    store = blazarr.storage.FsspecStore(filesystem, path=str(tmp_path))
    store.remote, remove = True, filesystem.rm_file
    blazarr.create_array(store, name="a", data=np.arange(1, 7), chunks=1)
    monkeypatch.setattr(
        filesystem, "rm_file", lambda path: (together(path), deleted.append(path), remove(path))
    )
    del blazarr.open_group(store)["a"]
    assert together.rounds == 1 and deleted[6:] == [f"{tmp_path}/a/zarr.json"]
    assert list(dict(store.walk(""))) == ["zarr.json"]


def test_a_change_looks_for_consolidated_copies_in_one_round_trip():
    array = blazarr.open_array(store := Watched(plate()), path="A/1/image")
    store.on_request = together = Together(r"read (A/|A/1/)?zarr.json", 3)
    array.attrs["stain"] = "DAPI"
    assert together.rounds == 1


def test_absent_parents_are_made_together():
    store = Watched(plate(), together := Together(r"write (C/|C/1/|C/1/0/)zarr.json", 3))
    root = blazarr.consolidate_metadata(store)
    root.create_array("C/1/0/image", shape=1, dtype="u1")
    assert together.rounds == 1
    assert [path for path, _ in root["C"].members(None)] == ["1", "1/0", "1/0/image"]


@pytest.mark.parametrize("concurrency", [1, 2, 64])
@pytest.mark.parametrize("seed", range(4))
def test_members_come_each_before_its_own_and_sorted(concurrency, seed):
    dice, root = random.Random(seed), blazarr.open_group(objects := {}, zarr_format=2 + seed % 2)
    paths = {tuple(dice.choices(["a", "a b", "a.1", "b"], k=dice.randint(1, 4))) for _ in range(40)}
    for path in sorted(paths):
        root.create_array("/".join([*path, "x"]), shape=1, dtype="u1")
    nodes = sorted({(*path, "x")[:length] for path in paths for length in range(1, 6)})
    for consolidated in (False, True):
        if consolidated:
            blazarr.consolidate_metadata(FarStore(objects))
        with blazarr.config.set({"async.concurrency": concurrency}):
            for depth in (0, 1, None):
                found = [path for path, _ in blazarr.open_group(FarStore(objects)).members(depth)]
                assert found == ["/".join(node) for node in nodes if depth is None or len(node) <= depth + 1]


def test_a_tree_that_is_cut_short_asks_for_little_more():
    root, requests = blazarr.open_group(objects := {}), []
    for number in range(400):
        root.create_group(f"{number // 200}/{number}")
    root = blazarr.open_group(Watched(objects, requests.append))
    with blazarr.config.set({"async.concurrency": 2}):
        assert "first 5 members" in str(root.tree(max_nodes=5))
    assert len(requests) < 50


def test_a_failed_request_is_raised_only_where_the_walk_reaches_it():
    root = blazarr.open_group(Watched(plate(), failing("list B")))
    assert "image" in str(root.tree(max_nodes=4))
    with pytest.raises(StorageError, match="failed to list B"):
        root.members(None)


@formats
def test_a_copy_of_small_arrays_resumes_with_those_that_are_left(zarr_format):
    source, written = plate(zarr_format), []
    target = Watched({}, failing(r"write B/2/image/(c/)?1"))
    with pytest.raises(StorageError):
        copy(source, target)
    with pytest.raises(blazarr.errors.NodeNotFoundError):
        blazarr.open(target, mode="r")
    finished = sum(key.endswith("/array") for key, _ in target.walk(".blazarr-copy"))
    target.on_request = written.append
    done = copy(source, target, resume=True)
    arrays = {line.partition("/image")[0] for line in written if re.fullmatch(r"write .*/(c/)?[01]", line)}
    assert done["tasks"] == 6 and finished <= done["resumed_tasks"] == 6 - len(arrays) < 6
    assert values(target) == values(source)


def test_documents_are_removed_from_the_top_down_and_written_from_the_bottom_up():
    target, lines = Watched(plate()), []
    target.on_request = lines.append
    copy(plate(), target, overwrite=True)
    depths = [line.count("/") for line in lines if re.fullmatch("write .*zarr.json", line)]
    assert depths[:15] == depths[:-16:-1] == [0] + [1] * 2 + [2] * 6 + [3] * 6


def test_verify_names_the_damage_in_each_of_the_arrays_that_it_checks_together():
    objects = plate()
    objects["A/2/image/c/1"] = objects["B/3/image/c/0"] = b"junk"
    report = verify(FarStore(objects))
    assert [each["key"] for each in report["damaged"]] == ["A/2/image/c/1", "B/3/image/c/0"]
    assert (report["arrays"], report["objects"]) == (6, 12)


@pytest.mark.parametrize(("max_memory", "lanes"), [("1GB", 16), ("100MB", 2), ("60MB", None), ("5MB", None)])
def test_the_memory_limit_bounds_how_many_arrays_are_copied_at_once(monkeypatch, max_memory, lanes):
    root, seen, run = blazarr.open_group({}), collections.Counter(), crowds.Threads.run
    for name in "abc":
        root.create_array(name, shape=5_000_000, dtype="u1", chunks=10**6)[:10] = 1
    root.create_array("vast", shape=10**12, dtype="u1", chunks=10**6)[:10] = 1
    root.create_array("text", data=np.array(["a"], "T"))

    class Counted(crowds.Threads):
        def run(self, tasks, lanes):
            seen[lanes] += len(tasks := list(tasks))
            return run(self, tasks, lanes)

    monkeypatch.setattr(crowds, "Threads", Counted)
    copy(root, target := FarStore(), max_memory=max_memory)
    assert seen == ({lanes: 3} if lanes else {})
    assert blazarr.open(target)["c"][8:12].tolist() == [1, 1, 0, 0]
