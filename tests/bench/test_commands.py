"""Each command, end to end, at a tiny size."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import blazarr
from blazarr.bench.entrants import find_environments
from blazarr.bench.scratch import _Directory
from blazarr.cli import main
from tests.support.s3 import s3  # noqa: F401


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


def invoke(*words):
    return CliRunner().invoke(main, [str(word) for word in words])


@pytest.fixture
def bench(tmp_path):
    def run(line, *more):
        files = ["--json", tmp_path / "run.json", "--html", tmp_path / "run.html"]
        result = invoke("bench", *line.split(), *more, "--quick", *files)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "run.json").read_text())["results"], result.stdout

    return run


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


@needs("tensorstore")
def test_suite_gives_ratios_limits_and_a_cross_check(bench):
    rows, text = bench("suite --row inner64-* --row volume-* --library blazarr --library tensorstore")
    assert {row["status"] for row in rows} == {"ok"}
    assert len(rows) == 12
    ours, peer, limit = rows[-3:]
    assert ours["ratio"] == peer["seconds"] / ours["seconds"]
    assert (ours["checked_by"], limit["library"]) == ("tensorstore", "limit")
    assert peer["checked_by"] != "tensorstore"
    assert "Geometric mean" in text


def test_suite_judges_sparse_rows_apart(bench):
    rows, text = bench("suite --row sparse-*-overwrite --row rows --library blazarr --library tensorstore")
    assert [row["status"] for row in rows] == ["ok"] * 6
    assert "(1 of 1 rows)" in text and "(2 of 2 rows)" in text


def test_suite_reruns_one_random_case(bench):
    rows, _ = bench("suite --random 9 --seed 2 --row random-4 --library blazarr")
    assert [(row["case"], row["status"]) for row in rows] == [("random-4", "ok")]


def test_suite_scales_a_row(bench):
    rows, text = bench("suite --scale 3 --row stack-fill --library blazarr")
    found = [(row["library"], row["bytes"] / rows[0]["bytes"]) for row in rows]
    assert found == [("blazarr", 1), ("limit", 1), ("blazarr", 3), ("limit", 3)]
    assert "time per byte" in text


@needs("obstore")
def test_suite_on_a_bucket_cleans_up_and_keeps_no_secret(bench, s3, monkeypatch, tmp_path):  # noqa: F811
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.environment["AWS_ENDPOINT_URL"] + "/")
    rows, _ = bench("suite --library blazarr --latency-ms 30 --row s3-write --store-prefix", s3.url)
    assert [(row["case"], row["status"]) for row in rows] == [("s3-write", "ok"), ("s3-write+30ms", "ok")]
    assert rows[1]["seconds"] >= 0.03
    assert not list(s3.obstore().list())
    for name in ("run.json", "run.html"):
        assert s3.environment["AWS_SECRET_ACCESS_KEY"] not in (tmp_path / name).read_text()


@needs("memray")
def test_memory_links_its_flame_graphs(bench, tmp_path):
    rows, _ = bench("memory --library blazarr --no-compress --size 300")
    assert [row["case"] for row in rows] == ["raw write", "raw read"]
    for row in rows:
        assert row["peak_rss_bytes"] > row["extra_bytes"] == pytest.approx(row["extra_copies"] * 360_000)
        assert (tmp_path / row["flame_graph"]).is_file() and (tmp_path / row["profile"]).is_file()
        assert f'href="{row["flame_graph"]}"' in (tmp_path / "run.html").read_text()


@needs("memray")
@needs("tensorstore")
def test_a_quick_run_profiles_blazarr_or_the_libraries_named(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("blazarr.bench.memory._draw", lambda row, _: row.update(flame_graph=row["profile"]))
    for line, profiled in (("", "blazarr"), ("--library tensorstore", "tensorstore")):
        rows, _ = bench(f"memory --size 30 {line}")
        assert "tensorstore" in [row["library"] for row in rows if "extra_copies" in row]
        drawn = [row for row in rows if "flame_graph" in row]
        assert [row["library"] for row in drawn] == [profiled] * 2
        assert all((tmp_path / row["profile"]).is_file() for row in drawn)


def test_shards_runs_each_valid_pairing(bench):
    rows, _ = bench(
        "shards --library blazarr --read --volume-size 9 8 8 --chunks-per-dim 1 2 --shards-per-dim 1,2"
    )
    found = [[row["parameters"][name] for name in ("work", "chunks", "shards")] for row in rows]
    assert found == [["read", [9, 8, 8], None], ["read", [5, 4, 4], [10, 8, 8]], ["read", [5, 4, 4], None]]
    assert {row["status"] for row in rows} == {"ok"}


def test_the_last_shard_may_hold_fewer_chunks(bench):
    (row,), text = bench(
        "shards --library blazarr --write --volume-size 9 9 9 --chunks-per-dim 3 --shards-per-dim 2"
    )
    assert (row["status"], row["parameters"]["shards"]) == ("ok", [6, 6, 6])
    assert not re.search(r"0\.00\b", text)  # a slow speed keeps its digits


def test_no_time_limit_can_be_saved_and_an_idle_option_warns(tmp_path):
    line = "bench points --quick --library blazarr --timeout inf --no-dask --dask-power 12 --json"
    result = invoke(*line.split(), tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["options"]["timeout"] is None
    assert "--dask-power does nothing" in result.stderr


def test_write_sweeps_and_shows_the_ceiling(bench):
    line = "write --library blazarr -n 7 --chunk-size 8 --shard-size 3 --workers 2 --compress"
    rows, _ = bench(line, "--data", "constant", "realistic")
    assert [(row["library"], row["parameters"]["data"], row["bytes"]) for row in rows] == [
        (library, data, 7 * 8 * 8 * 4)
        for data in ("constant", "realistic")
        for library in ("blazarr", "limit")
    ]


@needs("dask")
def test_points_only_reads_the_users_pyramid(bench, tmp_path):
    levels = [{"datasets": [{"path": "full"}, {"path": "half"}]}]
    group = blazarr.create_group(tmp_path / "image.zarr", attributes={"ome": {"multiscales": levels}})
    group.create_array("full", data=waves_of(32))
    group.create_array("half", data=waves_of(16))
    before = snapshot(tmp_path / "image.zarr")
    rows, _ = bench("points --library blazarr --dask-power 10 --level 1", tmp_path / "image.zarr")
    assert [row["case"] for row in rows] == ["level 1, direct", "level 1, dask 1 KiB"]
    for row in rows:
        assert row["parameters"]["shape"] == [1, 1, 1, 16, 16]
        assert row["seconds"] <= row["p99_seconds"] and row["open_seconds"] > 0 < row["mean_seconds"]
    assert snapshot(tmp_path / "image.zarr") == before


def test_points_numbers_levels_by_their_names(bench, tmp_path):
    image = blazarr.group(tmp_path / "image.zarr")
    for level in (1, 2):
        image.ones(name=level, shape=8 >> level)
    rows, _ = bench("points --library blazarr --no-dask --level 2", tmp_path / "image.zarr")
    assert [(row["parameters"]["level"], row["parameters"]["shape"]) for row in rows] == [(2, [2])]
    image.attrs["multiscales"] = [{"datasets": [{"path": "1"}, {"path": "lost"}]}]
    assert "image.zarr/lost" in invoke("bench", "points", str(tmp_path / "image.zarr")).stderr


@needs("tensorstore")
def test_points_takes_file_urls_and_skips_peers_on_zip_files(bench, tmp_path):
    blazarr.create_array(tmp_path / "a", data=waves_of(8))
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a")
    for path, status in ((f"file://{tmp_path}/a", "ok"), (archive, "skipped")):
        rows, _ = bench("points --no-dask --library blazarr --library tensorstore", path)
        assert [row["status"] for row in rows] == ["ok", status]


@needs("zarrista")
@needs("icechunk")
def test_zarrista_reads_icechunk_or_names_the_releases_that_it_can(bench):
    rows, _ = bench("shards --read --chunks-per-dim 2 --library zarrista-icechunk")
    for row in rows:
        if find_environments()[0].release("icechunk") <= (2, 2, 0):
            assert (row["status"], row["written_by"]) == ("ok", "zarr-icechunk")
        else:
            assert row["status"] == "skipped" and "2.0 to 2.2.0" in row["reason"]


def waves_of(side):
    return np.sin(np.arange(side * side, dtype="f4")).reshape(1, 1, 1, side, side)


@needs("tensorstore")
def test_another_environment_needs_no_blazarr(bench, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    packages = next((tmp_path / "other").glob("lib/*/site-packages"))
    for name in ("numpy", "tensorstore", "ml_dtypes"):
        for path in Path(np.__file__).parents[1].glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    (packages / "greeting.pth").write_text("import os; os.write(1, b'Welcome\\nto the cluster')")
    line = "points --no-dask --library tensorstore --library blazarr --python"
    rows, _ = bench(line, tmp_path / "other" / "bin" / "python")
    assert [(row["library"], row["environment"], row["status"]) for row in rows] == [
        ("tensorstore", "", "ok"),
        ("tensorstore", "other", "ok"),
        ("blazarr", "", "ok"),
    ]
    assert "blazarr" not in json.loads((tmp_path / "run.json").read_text())["environments"][1]["packages"]


@pytest.mark.parametrize("prefix", ["~/disk", "file://{}/disk"])
def test_places_may_be_spelled_as_elsewhere(tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    (tmp_path / "disk").touch()
    python, prefix = os.path.basename(sys.executable), prefix.format(tmp_path)
    result = invoke("bench", "write", "--cold", "--python", python, "--store-prefix", prefix)
    assert f"{tmp_path / 'disk'}: it is not a directory" in result.stderr


def test_one_image_to_a_shard_is_unsharded(monkeypatch):
    cases = []
    monkeypatch.setattr("blazarr.bench.write.measure_all", lambda lab, given: cases.extend(given) or [])
    invoke("bench", "write", "--quick", "--compress", "--shard-size", "1", "2")
    assert [case.task.layout.shards for case in cases] == [None, (2, 256, 256)]


@pytest.mark.skipif(os.name == "nt", reason="needs SIGHUP")
@pytest.mark.parametrize(
    ("name", "handling", "status"),
    [("SIGTERM", "SIG_DFL", 1), ("SIGHUP", "SIG_DFL", 1), ("SIGHUP", "SIG_IGN", 0)],
)
def test_a_signal_leaves_no_folder(tmp_path, name, handling, status):
    script = (
        "import signal; from blazarr.bench import write; from blazarr.cli import main\n"
        f"signal.signal(signal.{name}, signal.{handling}); measure = write.measure_all\n"
        f"write.measure_all = lambda *given: signal.raise_signal(signal.{name}) or measure(*given)\n"
        "main('bench write --quick --compress --library blazarr --store-prefix disk'.split())"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == status
    assert not os.listdir(tmp_path)


def test_a_missing_library_is_a_row(bench, monkeypatch):
    monkeypatch.setattr("blazarr.bench.worker.calls.inventory", lambda _: {"python": "3", "packages": {}})
    (row,), text = bench("shards --library z5py --write --chunks-per-dim 1")
    assert (row["status"], row["reason"]) == ("skipped", "z5py is not installed")
    assert "z5py is not installed" in text


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("nothing", 2, "No such command"),
        ("bench write --library nope", 2, "nope"),
        ("bench write --workers 1 0", 2, "--workers"),
        ("bench write --json no/such/folder.json", 2, "does not exist"),
        ("bench suite --latency-ms 20", 2, "s3://"),
        ("bench suite --latency-ms nan", 2, "not a number"),
        ("bench write --timeout nan", 2, "not a number"),
        ("bench suite --row nope", 1, "one-chunk-read"),
        ("bench shards --volume-size 999999 999999 999999", 1, "needs about"),
        ("bench shards --chunks-per-dim 1 --shards-per-dim 2", 1, "no pairing"),
        ("bench shards --store-prefix gs://bucket", 1, "directory or an s3:// URL"),
        ("bench shards --volume-size 9 9 3", 1, "cannot be cut into 4"),
        ("bench shards --chunks-per-dim 4 --shards-per-dim 3", 1, "cannot make 3 shards"),
        ("bench shards --store-prefix s3://", 1, "no bucket"),
        ("bench write --workers ,", 2, "empty"),
        ("bench write --workers=1 0", 2, "'--workers': 0"),
        ("bench write --json a --html ./a", 2, "same file"),
        ("bench report b --svg a --html a", 2, "same file"),
        ("tune b --read 1 --json a --html a", 2, "same file"),
        ("bench points a --store-prefix ./a/b", 2, "only ever read"),
        ("bench points --quick --level 7", 1, "no level 7"),
        ("bench suite --quick --row copies-*-cast --library z5py", 1, "only blazarr"),
        ("bench report missing.json", 1, "missing.json"),
        ("demo missing\x1b[31m.zarr", 1, "missing\\x1b[31m.zarr"),
    ],
)
def test_errors_are_one_line(line, status, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke(*line.split(" "))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert words in result.stderr
    assert not os.listdir()


@pytest.mark.parametrize(
    "data",
    [
        np.array(3.5),
        np.zeros((0, 4), "u1"),
        np.array([np.nan, -0.0, 1], ">f4"),
        np.asfortranarray(np.arange(700_000).reshape(700, 1000)),
        np.array(["a", "bcd"]),
        np.array(["2020-01-01", "NaT"], "M8[D]"),
        np.array([(1, [2.0, 3.0])], [("a", ">i2"), ("b", "f4", (2,))]),
    ],
    ids=lambda data: str(data.dtype),
)
def test_demo_takes_npy_files(data, tmp_path):
    np.save(tmp_path / "data.npy", data)
    result = invoke("demo", tmp_path / "data.npy")
    assert result.exit_code == 0, result.output
    assert "every element read back matches" in result.stdout


def test_demo_only_reads_and_takes_a_corner_of_a_huge_array(tmp_path, monkeypatch):
    monkeypatch.setattr("blazarr.bench.demo._MOST_BYTES", 1 << 20)
    blazarr.create_array(tmp_path / "g" / "a", shape=(10**9, 10**9), dtype="u1", chunks=(512, 512))[0, 0] = 1
    before = snapshot(tmp_path)
    assert "a corner of" in invoke("demo", tmp_path / "g" / "a").stdout
    assert snapshot(tmp_path) == before


def test_demo_fails_when_the_values_differ(tmp_path, monkeypatch):
    np.save(tmp_path / "data.npy", np.arange(10))
    monkeypatch.setattr(blazarr.Array, "__setitem__", lambda *_: None)
    result = invoke("demo", tmp_path / "data.npy")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "differs" in result.stderr


def test_demo_runs_as_a_module_on_a_generated_volume():
    result = subprocess.run([sys.executable, "-m", "blazarr", "demo"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "MB/s" in result.stdout and "peak" in result.stdout


@needs("zarr")
def test_a_prefix_is_not_cut_at_a_hash(bench, tmp_path):
    blazarr.create_array(tmp_path / "mine", data=np.full((8, 8, 8), 7, "i4"))
    line = "shards --volume-size 8 8 8 --chunks-per-dim 1 --write --library zarr --store-prefix"
    assert [row["status"] for row in bench(line, tmp_path / "mine#2")[0]] == ["ok"]
    assert (blazarr.load(tmp_path / "mine") == 7).all()


@pytest.mark.parametrize("command", ["bench points --quick", "tune --read 1"])
@pytest.mark.parametrize("inside", ["", "/a"])
def test_no_output_replaces_the_array(tmp_path, command, inside):
    blazarr.save(path := tmp_path / "mine.zip", np.arange(5), path=inside)
    result = invoke(*command.split(), f"{path}{inside}", "--json", path)
    assert result.exit_code == 2 and "would be overwritten" in result.output
    assert blazarr.load(f"{path}{inside}").tolist() == list(range(5))


@needs("zarr")
def test_a_broken_checker_is_passed_over(bench, tmp_path, monkeypatch):
    (tmp_path / "tensorstore.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    rows, _ = bench("suite --row inner64-write --library blazarr")
    assert rows[0]["checked_by"] in ("zarr-fused", "zarr")  # older releases have no fused pipeline


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a file that is always full")
def test_results_that_cannot_be_saved_are_still_shown(tmp_path):
    files = ["--json", "/dev/full", "--html", tmp_path / "run.html"]
    result = invoke("bench", "suite", "--quick", "--row", "point-raw", "--library", "blazarr", *files)
    assert result.exit_code == 1 and "cannot save /dev/full" in result.stderr
    assert "point-raw" in result.stdout and "point-raw" in (tmp_path / "run.html").read_text()


def test_a_volume_that_has_no_such_count_of_chunks_is_refused():
    result = invoke("bench", "shards", "--quick", "--volume-size", 10, 10, 10, "--chunks-per-dim", 6)
    assert "cannot be cut into 6 chunks" in result.output


@needs("tensorstore")
def test_what_comes_of_a_quick_run_says_so(bench, tmp_path):
    bench("suite --random 1 --library blazarr --library tensorstore")
    text = invoke("bench", "report", tmp_path / "run.json", "--svg", tmp_path / "run.svg").output
    assert "A quick run" in text and "random-1 --quick" in " ".join(text.split())
    assert "quick run" in (tmp_path / "run.svg").read_text()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_no_library_fails_a_cold_run(bench):
    rows, _ = bench("suite --row inner16-read --cold")
    assert rows and not [row["library"] for row in rows if row["status"] == "failed"]


@needs("tensorstore")
def test_a_store_that_fails_costs_only_its_rows_and_names_what_is_left(tmp_path, monkeypatch):
    put = _Directory._put

    def failing_put(self, key, data):
        if b"zstd" in data:
            raise OSError("the store is down")
        put(self, key, data)

    def failing_delete(self, folder):
        raise OSError("the store is down")

    monkeypatch.setattr(_Directory, "_put", failing_put)
    monkeypatch.setattr(_Directory, "_delete", failing_delete)
    line = "bench suite --quick --row volume-w* --row inner64-w* --library blazarr --library tensorstore"
    result = invoke(*line.split(), "--store-prefix", tmp_path / "prefix", "--json", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["results"]
    assert {(row["case"], row["status"]) for row in rows} == {
        ("volume-write", "ok"),
        ("inner64-write", "failed"),
    }
    (left,) = (tmp_path / "prefix").iterdir()
    assert result.exit_code == 1 and f"{left} is left behind" in result.stderr
    assert "Not judged, for want of blazarr's time or a peer's: inner64-write." in result.stdout


@needs("obstore")
@pytest.mark.parametrize(
    ("prefix", "endpoint", "words"),
    [
        ("s3://bucket", "127.0.0.1:1", "must start with http://"),
        ("s3://me:hush-hush@bucket/p", "http://127.0.0.1:1", "holds a login"),
        ("s3://a bucket", "http://127.0.0.1:1", "cannot write under"),
    ],
)
def test_a_malformed_bucket_or_endpoint_is_named(monkeypatch, prefix, endpoint, words):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing123")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    result = invoke("bench", "suite", "--quick", "--store-prefix", prefix)
    assert result.exit_code == 1 and words in result.stderr and "hush" not in result.output


def test_an_environment_that_takes_no_part_or_is_too_old_is_named(tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    packages = next((tmp_path / "bare").glob("lib/*/site-packages"))
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    line = ["bench", "suite", "--quick", "--row", "point-raw", "--python", tmp_path / "bare"]
    assert "the environment bare has none" in invoke(*line).stderr
    (packages / "old.pth").write_text("import platform; platform.python_version = lambda: '3.9.18'")
    assert "is Python 3.9.18, and 3.10 or later" in invoke(*line).stderr
