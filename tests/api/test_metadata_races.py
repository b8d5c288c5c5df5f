"""Changes of metadata from several handles, threads and processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from blazarr.engine import Engine

formats = pytest.mark.parametrize("zarr_format", [2, 3])
WORKERS, ROUNDS = 4, 12


def race(work):
    start = threading.Barrier(WORKERS)

    def run(worker):
        start.wait()
        return work(worker)

    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(run, range(WORKERS)))


def hierarchy(store, zarr_format):
    root = blazarr.open_group(store, zarr_format=zarr_format)
    root.create_array("g/log", shape=0, dtype="i4", chunks=5, shards=10 if zarr_format == 3 else None)
    return blazarr.consolidate_metadata(root.store)


def check(store):
    names = {f"{worker}-{i}" for worker in range(WORKERS) for i in range(ROUNDS)}
    for use_consolidated in (True, False):
        root = blazarr.open_group(store, use_consolidated=use_consolidated)
        log = root["g/log"]
        assert set(log.attrs) == set(root.attrs) == names == set(root["g"].group_keys())
        triples = log[:].reshape(-1, 3)
        assert (triples == triples[:, :1]).all()
        assert sorted(triples[:, 0]) == list(range(1, WORKERS * ROUNDS + 1))


WORK = """
for i in range(rounds):
    log.append([1 + worker * rounds + i] * 3)
    log.attrs[f"{worker}-{i}"] = root.attrs[f"{worker}-{i}"] = i
    root["g"].create_group(f"{worker}-{i}")
"""


@formats
@pytest.mark.parametrize("shared_handle", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
def test_threads_lose_nothing(tmp_path, zarr_format, shared_handle, in_memory):
    root = hierarchy({} if in_memory else tmp_path, zarr_format)
    shared = root["g/log"]

    def work(worker):
        log = shared if shared_handle else root["g/log"]
        exec(WORK, {"root": root, "log": log, "worker": worker, "rounds": ROUNDS})

    race(work)
    check(root.store)
    assert root["g/log"].shape == (3 * WORKERS * ROUNDS,)
    assert not shared_handle or shared == root["g/log"]


@formats
def test_processes_lose_nothing(tmp_path, zarr_format):
    hierarchy(tmp_path, zarr_format)
    code = f"""
import sys, blazarr
root, worker, rounds = blazarr.open_group(sys.argv[1]), int(sys.argv[2]), {ROUNDS}
log = root["g/log"]
print(flush=True)
input()
{WORK}"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [
        subprocess.Popen([sys.executable, "-c", code, tmp_path, str(n)], **pipes) for n in range(WORKERS)
    ]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
        child.stdin.flush()
    for child in children:
        child.communicate()
    assert [child.returncode for child in children] == [0] * WORKERS
    check(tmp_path)


@formats
def test_racing_creators_end_with_the_same_node(tmp_path, zarr_format):
    root = blazarr.open_group(tmp_path, zarr_format=zarr_format)

    def work(worker):
        for i in range(ROUNDS):
            layout = {"shape": WORKERS, "dtype": "i4", "chunks": worker + 1}
            root.require_array(f"{i}/required", **layout)[worker] = 1
            blazarr.open(tmp_path, path=f"{i}/opened", zarr_format=zarr_format, **layout)[worker] = 1
            root.require_group(f"{i}/group").attrs[str(worker)] = 1
            blazarr.open_group(tmp_path / f"{i}/alone", zarr_format=zarr_format).attrs[str(worker)] = 1

    race(work)
    for group in root.group_values():
        assert group["required"][:].all() and group["opened"][:].all()
        assert len(group["group"].attrs) == len(group["alone"].attrs) == WORKERS


@formats
def test_exclusive_creation_has_one_winner(tmp_path, zarr_format):
    def wins(path):
        try:
            return bool(blazarr.open(path, mode="w-", shape=1, zarr_format=zarr_format))
        except FileExistsError:
            return False

    results = race(lambda worker: [wins(tmp_path / str(i)) for i in range(ROUNDS)])
    assert np.sum(results, axis=0).tolist() == [1] * ROUNDS


@formats
def test_stale_handles_build_on_what_is_stored(tmp_path, zarr_format):
    first = blazarr.array([1, 2], store=tmp_path, chunks=8, zarr_format=zarr_format, attributes={"gone": 0})
    second, third = blazarr.open(tmp_path), blazarr.open(tmp_path)
    first.append([3, 4])
    first.attrs["a"] = 1
    del second.attrs["gone"]
    assert second.attrs.setdefault("a", 2) == 1
    third.resize(5)
    final = blazarr.open(tmp_path)
    assert final[:].tolist() == [1, 2, 3, 4, 0] and final.attrs == {"a": 1}


@pytest.mark.parametrize(("chunks", "shards"), [(8, None), (2, 8), (3, 9)])
def test_a_stale_handle_does_not_write_over_what_was_appended(chunks, shards):
    stale = blazarr.create_array({}, data=np.array([1, 2]), chunks=chunks, shards=shards)
    blazarr.open(stale.store).append([3, 4])
    stale[:] = 0
    assert blazarr.load(stale.store).tolist() == [0, 0, 3, 4]


@pytest.mark.parametrize("shards", [None, (4, 4)])
def test_shrinking_then_growing_shows_fill(shards):
    z = blazarr.create_array({}, data=np.ones((7, 7)), chunks=(2, 2), shards=shards, fill_value=9)
    expected = np.full((8, 8), 9.0)
    expected[:3, :5] = 1
    np.testing.assert_array_equal(z.resize((3, 8)).resize((4, 5)).resize((8, 8))[:], expected)


def test_resizing_a_huge_sparse_array():
    z = blazarr.create_array({}, shape=(2 * 10**9, 2 * 10**9), dtype="u1", chunks=(2, 2))
    z[0, 0] = z[-1, -1] = 1
    z.resize((10**9 + 1, 10**9 + 1)).resize((2 * 10**9, 2 * 10**9))
    assert (z[0, 0], z[-1, -1], z.nchunks_initialized) == (1, 0, 1)


@pytest.mark.parametrize("data", [["x"], [[1]], 5, [2**40]])
def test_appending_bad_data_changes_nothing(tmp_path, data):
    z = blazarr.array([1, 2], dtype="i4", store=tmp_path)
    with pytest.raises((ValueError, OverflowError)):
        z.append(data)
    assert z.shape == blazarr.open(tmp_path).shape == (2,)


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_failed_append_gives_its_range_back_unless_overtaken(tmp_path, monkeypatch, overtaken):
    z = blazarr.array([1, 2], store=tmp_path, chunks=3)

    def write_then_fail(*arguments):
        monkeypatch.undo()
        Engine.write(*arguments)
        if overtaken:
            blazarr.open(tmp_path).append([7])
        raise OSError("disk full")

    monkeypatch.setattr(Engine, "write", write_then_fail)
    with pytest.raises(OSError, match="disk full"):
        z.append([3, 4, 5])
    reopened = blazarr.open(tmp_path)
    assert reopened[:].tolist() == ([1, 2, 0, 0, 0, 7] if overtaken else [1, 2])
    assert reopened.resize(5)[:].tolist() == [1, 2, 0, 0, 0]
