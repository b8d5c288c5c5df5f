import itertools
import json
import shlex
import types
import zipfile

import numpy as np
import pytest

import blazarr
from blazarr.bench.tune import _shareable, charts, verdict
from blazarr.tools import candidates, trials, tune, tuning
from blazarr.tools.boxes import Box
from blazarr.tools.coverage import Coverage
from tests.support.s3 import s3  # noqa: F401


def test_chunks_touched_is_the_mean_over_all_places():
    for length, edge, span in itertools.product((7, 12), range(1, 14), range(1, 8)):
        counts = [(at + span - 1) // edge - at // edge + 1 for at in range(length - span + 1)]
        assert candidates.chunks_touched((length,), (edge,), (span,)) == pytest.approx(np.mean(counts))


def test_candidates_follow_the_reads():
    shape, ones = (4000, 512, 512), (1, 1, 1)
    assert candidates.block_for(shape, [(4000, 1, 1)], ones, 16384, shape) == (4000, 2, 2)
    assert candidates.block_for(shape, [(1, 256, 256)], ones, 16384, shape) == (1, 128, 128)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_printed_command_works_and_the_array_is_only_read(images, tmp_path, run, files, zarr_format):
    values, source = images[1], tmp_path / "it's a <b>$name"
    blazarr.create_array(source, data=values, chunks=(1, 60, 70), zarr_format=zarr_format)
    before, outputs = files(source), ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    reads = ["--read", "-1,1,1", "--read", "64,2,2"]
    result = run("tune", source, *reads, "--budget", 3, "--store-prefix", tmp_path / "trials", *outputs)
    assert result.exit_code == 0, result.output
    assert files(source) == before
    assert not (tmp_path / "trials").exists()
    assert all(
        word in result.stdout for word in ("present", "best", "read 120×1×1", "write", "stored", "objects")
    )

    saved = json.loads((tmp_path / "r.json").read_text())
    [present], [best] = ([row for row in saved["results"] if row[role]] for role in ("present", "best"))
    assert present["stored_bytes"] == sum(len(data) for key, data in before.items() if key[-1].isdigit())
    assert (present["chunks"], present["objects"], len(best["read_seconds"])) == ([1, 60, 70], 120, 2)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<svg" in page
    assert "<b>$name" not in page
    assert page.index("blazarr copy ") < page.index("<svg")
    report = run("bench", "report", tmp_path / "r.json")
    assert (report.exit_code, saved["command"] in report.stdout) == (0, True)

    words = shlex.split(result.stdout.splitlines()[-1])
    assert words[:3] == ["blazarr", "copy", str(source)]
    assert run(*words[1:]).exit_code == 0
    tuned = blazarr.open_array(words[3], mode="r")
    assert [list(tuned.chunks), tuned.shards and list(tuned.shards)] == [best["chunks"], best["shards"]]
    np.testing.assert_array_equal(tuned[:], values)


def test_fewer_layouts_are_tried_when_the_budget_runs_out(images, monkeypatch):
    def tried(tick):
        ticks = itertools.count(0, tick)
        clock = types.SimpleNamespace(perf_counter=lambda: next(ticks))
        monkeypatch.setattr(tuning, "time", clock)
        monkeypatch.setattr(trials, "time", clock)
        return len(tune(images[0], [(120, 1, 1)], budget=100)["results"])

    assert 2 <= tried(3) < tried(0.05)


def test_no_layout_is_tried_twice():
    values = np.arange(4000).reshape(40, 100)
    array = blazarr.create_array({}, data=values, compressors=blazarr.codecs.ZstdCodec(level=3))
    rows = tune(array, [(40, 1)], budget=3)["results"]
    tried = [str([row[name] for name in ("present", "chunks", "shards", "compressor")]) for row in rows]
    assert len(set(tried)) == len(tried) > 3


def test_the_verdict_names_a_read_that_gets_slower():
    present = {"present": True, "best": False, "read_seconds": [8, 1]}
    best = {"present": False, "best": True, "read_seconds": [1, 2], "reads": [[9, 1], [1, 9]], "gain": 2}
    assert verdict([present, best]) == "For reads about 2.00 times as fast on average, but slower for 1×9:"


def test_a_budget_too_small_for_anything_is_an_error(images):
    with pytest.raises(ValueError, match="too small"):
        tune(images[0], [(120, 1, 1)], budget=1e-6)


def test_a_npy_file_and_a_sparse_array(images, tmp_path):
    np.save(tmp_path / "a.npy", images[1])
    assert tune(tmp_path / "a.npy", [(1, 8, 8)], budget=2)["results"][0]["write_seconds"] is None
    sparse = blazarr.create_array(tmp_path / "sparse", shape=(10**6, 10**6), dtype="f4", chunks=(1000, 1000))
    sparse[:2000, :2000] = np.random.default_rng(0).random((2000, 2000))
    sizes = [row["stored_bytes"] for row in tune(sparse, [(64, 64)], budget=2)["results"]]
    assert all(sizes[0] / 2 < size < 2 * sizes[0] for size in sizes)


def test_records_that_only_v2_can_hold(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((40, 300), [("a", "i4", (2,))]))
    blazarr.tools.copy(tmp_path / "a.npy", tmp_path / "a.zarr")
    for name in ("a.npy", "a.zarr"):
        assert {row["shards"] for row in tune(tmp_path / name, [(40, 1)], budget=1)["results"]} == {None}


def test_trials_in_a_bucket_are_removed(images, s3, run, monkeypatch):  # noqa: F811
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    blazarr.create_array(images[0], data=images[1][:4, :9, :9], chunks=(1, 9, 9), overwrite=True)
    monkeypatch.setattr(trials, "_READS_IN_ROUND", 1)
    result = run("tune", images[0], "--read", "4,1,1", "--store-prefix", s3.url)
    assert result.exit_code == 0, result.output
    assert f" {s3.url}/images-tuned.zarr " in result.stdout
    assert list(s3.obstore().list().collect()) == []


def test_bad_input(images, tmp_path, run):
    blazarr.create_group(tmp_path / "group")
    for words, status, cause in [
        ([images[0]], 2, "--read"),
        ([images[0], "--read", "a,b"], 2, "whole numbers"),
        ([images[0], "--read", "1,1,1", "--budget", "nan"], 2, "not a number"),
        ([images[0], "--read", "1,1"], 1, "2 dimensions"),
        ([images[0], "--read", "1,1,1", "--store-prefix", images[0] / "x"], 1, "only ever read"),
        ([images[0], "--read", "1,1,1", "--json", images[0] / "zarr.json"], 2, "would be overwritten"),
        ([images[0], "--read", "1,1,1", "--html", images[0] / "c/0/0/0"], 2, "would be overwritten"),
        ([f"zip::file://{tmp_path}/a.zip", "--read", "1", "--json", tmp_path / "a.zip"], 2, "overwritten"),
        ([images[0], "--read", "x=1,x=2"], 2, "twice"),
        ([tmp_path / "group", "--read", "1"], 1, "is a group"),
    ]:
        result = run("tune", *words)
        assert (result.exit_code, cause in result.stderr) == (status, True), result.stderr


def test_coverage_counts_the_cells_of_another_grid():
    random = np.random.default_rng(0)
    for _ in range(200):
        shape, edges, grid = (tuple(random.integers(1, high, 3).tolist()) for high in (14, 7, 7))
        stored = random.random(Box.whole(shape).in_cells(edges).shape) < random.random()
        covered = np.kron(stored, np.ones(edges))[Box.whole(shape).slices]
        box = Box(tuple(random.integers(shape).tolist()), shape)
        inside = covered[box.slices]
        expected = sum(inside[piece.slices].any() for piece in Box.whole(box.shape).pieces(grid))
        assert Coverage(map(tuple, np.argwhere(stored).tolist()), edges).cells(box, grid) == expected


@pytest.mark.parametrize(
    ("shape", "chunks", "written", "read"),
    [
        ((1500, 1500), (30, 30), [np.s_[n : n + 30, n : n + 30] for n in range(0, 1500, 150)], (1, -1)),
        ((1500, 1500), (100, 100), [np.s_[:400, :400]], (1, -1)),
        ((70, 70, 70), (1, 70, 70), [...], (32, 32, 32)),
    ],
)
def test_sizes_hold_for_partly_filled_and_ragged_arrays(tmp_path, shape, chunks, written, read):
    array = blazarr.create_array(tmp_path / "a", shape=shape, dtype="u4", chunks=chunks)
    for key in written:
        array[key] = np.random.default_rng(0).integers(1, 2**32, array[key].shape)
    for row in tune(array, [read], budget=3)["results"]:
        layout = {"chunks": row["chunks"], "shards": row["shards"], "compressor": row["compressor"]}
        blazarr.tools.copy(array, tmp_path / "b", **layout, overwrite=True)
        actual = blazarr.tools.info(tmp_path / "b")
        assert row["objects"] == actual["stored_objects"]
        assert row["stored_bytes"] == pytest.approx(actual["stored_bytes"], rel=0.3), row


@pytest.mark.parametrize("prefix", ["", "new/folders/deep", "new/trials.zip"])
@pytest.mark.parametrize("form", ["zip::a.zip", "zip::file://{}/a.zip"])
def test_a_chained_url_gets_a_command_that_works_and_no_trial_is_left(
    tmp_path, run, monkeypatch, form, prefix
):
    pytest.importorskip("fsspec")
    monkeypatch.chdir(tmp_path)
    objects = {}
    blazarr.create_array(objects, data=np.arange(1, 41), chunks=4)
    with zipfile.ZipFile("a.zip", "w") as archive:
        for key, value in objects.items():
            archive.writestr(key, value)
    monkeypatch.setattr(trials, "_READS_IN_ROUND", 1)
    advice = tune(form.format(tmp_path), [(9,)], store_prefix=prefix, budget=1e12)
    assert [each.name for each in tmp_path.iterdir()] == ["a.zip"]
    words = shlex.split(advice["command"])
    assert words[3] == str(tmp_path / prefix / "a-tuned.zarr")
    if not prefix:
        assert run(*words[1:]).exit_code == 0
        np.testing.assert_array_equal(blazarr.load(words[3]), np.arange(1, 41))


def test_each_run_in_a_chart_is_measured_against_its_own_present_layout():
    common = {"reads": [[9]], "chunks": [3], "shards": None, "compressor": "none"}
    common |= {"stored_bytes": 1, "write_seconds": 1, "best": False}
    rows = [
        common | {"run": run, "present": seconds > 2, "seconds": seconds, "read_seconds": [seconds]}
        for run, seconds in [("a", 100), ("a", 2), ("b", 3), ("b", 1)]
    ]
    bars = {bar.label: bar.value for bar in charts(rows)[0].bars}
    assert bars == {"present [a]": 1, "3 raw, no shards [a]": 50, "present [b]": 1, "3 raw, no shards [b]": 3}


def test_a_saved_command_loses_its_secrets_and_nothing_else():
    place = "server/" + "long/" * 80
    command = f"blazarr copy 'https://me:hidden@{place}a.zarr?sig=hidden' out"
    assert _shareable(command) == f"blazarr copy 'https://{place}a.zarr' out"
