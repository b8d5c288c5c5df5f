"""The harness, with real processes and libraries that misbehave on purpose."""

import importlib.util
import itertools
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import blazarr
from blazarr.bench import harness, machine, process
from blazarr.bench.entrants import Entrant, Environment
from blazarr.bench.harness import Case, Trial, measure, measure_all
from blazarr.bench.lab import Lab, Options
from blazarr.bench.process import BenchError
from blazarr.bench.scratch import evict
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.libraries import LIBRARIES
from blazarr.bench.worker.tasks import FillShards, Read, Write

LAYOUT = Layout((20, 30), "i4", (5, 10), (10, 30), "zstd")

FAULTY = """
import os, signal, time
from blazarr.bench.worker.libraries.base import OpenArray
from blazarr.bench.worker.libraries.blazarr import Blazarr

class Faulty(Blazarr):
    def open(self, url, zarr_format, *, write):
        array = super().open(url, zarr_format, write=write)
        read, store = array.read, array.write
        array.read = lambda key: self.spoil(read(key), key)
        array.write = lambda key, value: store(key, self.spoil(value.copy(), key))
        return array

class Crashes(Faulty):
    name = "crashes"
    def spoil(self, value, key):
        os.write(2, b"last words")
        os.kill(os.getpid(), signal.SIGKILL)

class Hangs(Faulty):
    name = "hangs"
    def spoil(self, value, key):
        time.sleep(600)

class Lies(Faulty):
    name = "lies"
    def spoil(self, value, key):
        print("noise on stdout")
        value[-1, -1] += 1
        return value

class Tells(Blazarr):
    name = "tells"
    def open(self, url, zarr_format, *, write):
        with open(__file__ + ".log", "a") as log:
            print(os.getpid(), os.getppid(), self.threads, os.environ.get("MARK"), file=log)
        return super().open(url, zarr_format, write=write)

class SecondShardFails(Faulty):
    name = "second-shard-fails"
    def spoil(self, value, key):
        if key[0].start:
            raise OSError("disk full at s3://me:hunter2@bucket/a " + os.environ["MY_SECRET"])
        return value
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Adapters in a module that measuring processes can import."""
    path = tmp_path / "faulty.py"
    path.write_text(FAULTY)
    spec = importlib.util.spec_from_file_location("faulty", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "faulty", module)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return module


def open_lab(tmp_path, **options):
    lab = Lab(Options(store_prefix=str(tmp_path / "prefix"), **{"repeats": 2} | options))
    lab.writers = lab.checkers = ("blazarr",)
    return lab


def run(lab, task, *libraries):
    entrants = [Entrant(library, lab.environments[0]) for library in libraries]
    return {row["library"]: row for row in measure(lab, Case("case", task, entrants))}


forked_or_not = pytest.mark.parametrize("quick", [False, True], ids=["new", "forked"])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@forked_or_not
def test_a_crash_and_a_wrong_read_are_one_row_each(tmp_path, faulty, quick):
    with open_lab(tmp_path, quick=quick) as lab:
        rows = run(lab, Read(LAYOUT), faulty.Crashes, faulty.Lies, LIBRARIES["blazarr"])
    assert [row["status"] for row in rows.values()] == ["failed", "failed", "ok"]
    assert rows["crashes"]["reason"] == "the process crashed (Killed): last words"
    assert "WrongResult" in rows["lies"]["reason"]
    assert "seconds" not in rows["lies"]
    good = rows["blazarr"]
    assert good["min_seconds"] <= good["seconds"] <= good["max_seconds"]
    assert (good["samples"], good["bytes"]) == (2, 2400)
    assert not (tmp_path / "prefix").exists()


@forked_or_not
def test_a_hang_is_stopped_at_the_time_limit(tmp_path, faulty, quick):
    with open_lab(tmp_path, timeout=2, quick=quick) as lab:
        row = run(lab, Write(LAYOUT), faulty.Hangs)["hangs"]
    assert row["status"] == "failed"
    assert "time limit of 2 s" in row["reason"]


@pytest.mark.parametrize(
    ("task", "nbytes"),
    [
        (Read(LAYOUT, selections=((3, slice(None)),)), 120),
        (Write(LAYOUT), 2400),
        (Write(LAYOUT, selections=((3, slice(None)),)), 1200),
        (Write(LAYOUT, selections=((slice(0, 20, 15), [4, 5]),)), 2400),
        (Write(Layout((20, 30), "i4", (6, 4)), selections=((slice(17, 19), slice(0, 30, 10)),)), 576),
    ],
)
def test_memory_is_touched_for_all_that_a_run_stores(tmp_path, monkeypatch, task, nbytes):
    touched = []
    monkeypatch.setattr(harness, "touch_memory", lambda size, for_files: touched.append((size, for_files)))
    with open_lab(tmp_path) as lab:
        assert run(lab, task, LIBRARIES["blazarr"])["blazarr"]["status"] == "ok"
    assert touched == [(nbytes, task.writes)] * 3


def test_a_write_is_measured_without_a_temporary_folder(tmp_path, monkeypatch):
    nowhere = partial(tempfile.TemporaryFile, dir=tmp_path / "absent")
    monkeypatch.setattr(machine, "tempfile", SimpleNamespace(TemporaryFile=nowhere))
    with open_lab(tmp_path) as lab:
        assert run(lab, Write(LAYOUT), LIBRARIES["blazarr"])["blazarr"]["status"] == "ok"


def told(lab, faulty, *tasks):
    """Of each task's process: its number, its parent's, its threads and a variable."""
    entrants = [Entrant(faulty.Tells, lab.environments[0])]
    rows = measure_all(lab, [Case("case", task, entrants, warm_up=False, repeats=1) for task in tasks])
    assert {row["status"] for row in rows} == {"ok"}
    return [line.split() for line in Path(f"{faulty.__file__}.log").read_text().splitlines()]


def test_a_full_run_starts_an_interpreter_for_each_case(tmp_path, faulty):
    with open_lab(tmp_path) as lab:
        first, second = told(lab, faulty, Write(LAYOUT), Write(LAYOUT))
    assert first[0] != second[0]
    assert first[1] == second[1] == str(os.getpid())


@linux_only
def test_a_quick_run_forks_and_keeps_a_process_until_its_threads_change(tmp_path, faulty):
    with open_lab(tmp_path, quick=True) as lab:
        lab.workers.variables = {"MARK": "set"}
        first, second, third = told(lab, faulty, *(Write(LAYOUT, threads=n) for n in (1, 1, 3)))
    assert first == second
    assert first[0] != third[0] and third[2:] == ["3", "set"]
    assert first[1] == third[1] != str(os.getpid())
    assert not [pid for pid in (*first[:2], third[0]) if Path("/proc", pid).exists()]


@linux_only
@pytest.mark.parametrize(
    "code", ["import os; os._exit(3)", "import threading as t; t.Thread(target=t.Event().wait).start()"]
)
def test_a_template_that_dies_or_has_threads_is_not_forked(tmp_path, faulty, code):
    (tmp_path / "awkward.py").write_text(code)
    with open_lab(tmp_path, quick=True) as lab:
        lab.workers.preload("awkward")
        rows = told(lab, faulty, Write(LAYOUT, threads=1), Write(LAYOUT, threads=2))
    assert [row[1] for row in rows] == [str(os.getpid())] * 2


def test_a_wrong_write_is_caught_by_the_library_that_reads_it(tmp_path, faulty):
    with open_lab(tmp_path) as lab:
        row = run(lab, Write(LAYOUT), faulty.Lies)["lies"]
    assert row["status"] == "failed"
    assert "blazarr reads back other values" in row["reason"]


@pytest.mark.parametrize("in_processes", [False, True])
def test_one_workers_failure_fails_the_row_and_leaks_no_secret(tmp_path, faulty, monkeypatch, in_processes):
    monkeypatch.setenv("MY_SECRET", "open-sesame")
    with open_lab(tmp_path) as lab:
        task = FillShards(LAYOUT, workers=2, in_processes=in_processes)
        row = run(lab, task, faulty.SecondShardFails)["second-shard-fails"]
    assert (row["status"], row["reason"]) == ("failed", "OSError: disk full at s3://bucket/a ***")


def test_a_process_is_stopped_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr(process, "available_memory", lambda: 1)
    with pytest.raises(process.Died, match="out of memory"):
        process.Process(process.interpreter(sys.executable), timeout=30).receive()


def test_a_case_that_cannot_fit_is_skipped(tmp_path):
    with open_lab(tmp_path) as lab:
        row = run(lab, Write(Layout((10**8, 10**8), "i4", (10, 10))), LIBRARIES["blazarr"])["blazarr"]
    assert row["status"] == "skipped"
    assert "needs about" in row["reason"]


def test_an_interrupted_experiment_removes_only_its_own_folder(tmp_path):
    (tmp_path / "prefix").mkdir()
    (tmp_path / "prefix" / "mine").write_text("kept")
    with pytest.raises(KeyboardInterrupt), open_lab(tmp_path) as lab:
        assert Path(lab.scratch.new_array(LAYOUT), "zarr.json").is_file()
        raise KeyboardInterrupt
    assert [path.name for path in (tmp_path / "prefix").iterdir()] == ["mine"]


def test_an_interrupted_clean_up_names_the_folder(tmp_path, monkeypatch):
    def interrupt(folder):
        raise KeyboardInterrupt

    with (
        pytest.warns(UserWarning, match="blazarr-bench-.* is left behind"),
        pytest.raises(KeyboardInterrupt),
        open_lab(tmp_path) as lab,
    ):
        monkeypatch.setattr(lab.scratch, "_delete", interrupt)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_cold_evicts_every_file_before_every_run(tmp_path, monkeypatch):
    advice = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: advice.append(arguments[-1]))
    with open_lab(tmp_path, cold=True) as lab:
        assert run(lab, Read(LAYOUT), LIBRARIES["blazarr"])["blazarr"]["status"] == "ok"
    assert advice == [os.POSIX_FADV_DONTNEED] * 3 * 3  # metadata and two shards; a warm-up and two runs
    (tmp_path / "a.zip").touch()
    advice.clear()
    evict(str(tmp_path / "a.zip/inside"))
    assert len(advice) == 1


def test_no_library_always_follows_the_same_one(tmp_path, monkeypatch):
    order, real = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda trial, *a, **k: order.append(trial) or real(trial, *a, **k))
    with open_lab(tmp_path, quick=True, repeats=9) as lab:
        run(lab, Read(LAYOUT), *[LIBRARIES["blazarr"]] * 4)
    assert max(Counter(itertools.pairwise(order)).values()) < 7


@pytest.mark.parametrize(
    ("library", "packages", "task", "url", "reason"),
    [
        ("z5py", {}, Read(LAYOUT), "/a", "z5py is not installed"),
        ("zarr-fused", {"zarr": "3.1.6"}, Read(LAYOUT), "/a", "needs zarr 3.3 or later"),
        ("zarr-fused", {"zarr": "3.10.0.dev4+g1"}, Read(LAYOUT), "/a", None),
        ("zarr", {"zarr": "2.18.7"}, Read(LAYOUT), "/a", "zarr-python 2 has no sharding"),
        ("zarr", {"zarr": "3.1.6"}, Read(LAYOUT), "s3://b/a", "s3fs is not installed"),
        ("z5py", {"z5py": "3.0"}, Read(LAYOUT), "s3://b/a", "has no s3:// store"),
        ("zarrista-icechunk", {"zarrista": "0.1", "icechunk": "2"}, Write(LAYOUT), "/a", "cannot write"),
    ],
)
def test_refusals_give_their_reason(library, packages, task, url, reason):
    found = Entrant(LIBRARIES[library], Environment("", "", "", packages)).refusal(task, url)
    assert found is None if reason is None else reason in found


def test_a_bucket_without_keys_is_refused_before_any_request(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with pytest.raises(BenchError, match="AWS_ACCESS_KEY_ID"):
        Lab(Options(store_prefix="s3://bucket"))


@pytest.mark.parametrize("threads", [None, 3])
def test_blazarr_has_its_default_threads_unless_they_are_limited(threads):
    with blazarr.config.set({"threading.max_workers": 7}):
        LIBRARIES["blazarr"](threads, 1)
        assert blazarr.config.get("threading.max_workers") == threads
