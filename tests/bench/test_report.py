"""The results file and what is drawn from it. `saved-v1` was written by release 0.1 and must always load."""

import json
import re
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
from click.testing import CliRunner

from blazarr.bench import points
from blazarr.bench.results import new_run, redact
from blazarr.bench.suite import view
from blazarr.cli import main

SAVED = sorted((Path(__file__).parent / "saved-v1").glob("*.json"))
HOSTILE = '<script>alert(1)</script>"[bold]\x1b[2J&'


def report(*words):
    return CliRunner().invoke(main, ["bench", "report", *map(str, words)])


def saved(name):
    return json.loads(SAVED[0].with_stem(name).read_text())


def test_saved_runs_of_every_experiment_are_drawn(tmp_path):
    result = report(*SAVED, "--html", tmp_path / "page.html")
    assert result.exit_code == 0, result.output
    page = (tmp_path / "page.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == ["memory", "points", "shards", "suite", "write", "Set-up"]
    assert not re.search(r"<script|src=|@import|href=\"(https?:|//)", page)
    charts = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert len(charts) >= 6
    assert all(ElementTree.fromstring(chart).get("aria-label") for chart in charts)


def test_new_files_keep_every_saved_field():
    assert saved("write").keys() == new_run("write", {}, []).keys()
    assert saved("write")["machine"].keys() == new_run("write", {}, [])["machine"].keys()


def test_runs_share_a_chart_whose_bars_are_to_scale(tmp_path):
    run = saved("write")
    row = run["results"][0]
    for name, seconds in (("old", 2), ("new", 1)):
        times = dict.fromkeys(("seconds", "min_seconds", "max_seconds"), seconds)
        (tmp_path / f"{name}.json").write_text(json.dumps(run | {"results": [row | times | {"bytes": 4e9}]}))
    assert report(tmp_path / "old.json", tmp_path / "new.json", "--svg", tmp_path / "a.svg").exit_code == 0
    chart = ElementTree.parse(tmp_path / "a.svg").getroot()
    texts = [text.text for text in chart.findall("{*}text")]
    assert texts[2:] == ["blazarr [new]", "4.00 GB/s", "blazarr [old]", "2.00 GB/s"]
    fast, slow = (float(bar.get("width")) for bar in chart.findall("{*}rect")[1:])
    assert fast == pytest.approx(2 * slow, abs=0.2)


def test_text_from_a_file_stays_text(tmp_path):
    run = saved("memory")
    run["machine"]["cpu"] = run["options"]["store_prefix"] = HOSTILE
    run["results"][0] |= {"library": HOSTILE, "case": HOSTILE, "flame_graph": 'javascript:alert("1")'}
    run["results"][1] |= {"status": "failed", "reason": HOSTILE}
    (tmp_path / "run.json").write_text(json.dumps(run))
    result = report(tmp_path / "run.json", "--html", tmp_path / "a.html", "--svg", tmp_path / "a.svg")
    page = (tmp_path / "a.html").read_text()
    assert "[bold]\\x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout + page
    assert "<script" not in page and "javascript:" not in page
    assert ElementTree.parse(tmp_path / "a.svg").getroot().get("aria-label").startswith("<script>")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "not a blazarr results file"),
        ({"machine": None}, "'machine'"),
        ({"results": [{"library": "zarr", "status": "ok"}]}, "result 0"),
        ({"results": [{"library": "zarr", "status": "ok", "seconds": 1}]}, "incomplete"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, words, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(saved("write") | change))
    result = report(tmp_path / "run.json")
    assert result.exit_code == 1
    assert words in result.stderr


def test_each_table_marks_the_least_of_its_own_times():
    row = next(row for row in saved("points")["results"] if row["parameters"]["dask_chunk_bytes"])
    rows = [row | {"library": name, "seconds": n, "open_seconds": 3 - n} for name, n in (("a", 1), ("b", 2))]
    tones = [[cell.tone for cell in table.rows[0][1:]] for table in points.tables(rows)[1:]]
    assert tones == [["good", ""], ["", "good"]]


def test_urls_lose_their_login_and_query():
    assert redact("GET https://me:pw@host/a?X-Amz-Signature=abc\nfailed") == "GET https://host/a failed"


def test_our_own_libraries_and_the_limit_are_never_the_peer():
    times = {"blazarr": 2, "zarr-blazarr": 1, "limit": 0.5, "zarrs": 8, "tensorstore": 6}
    shared = {"case": "a", "status": "ok", "environment": "", "parameters": {"group": "speed", "target": 4}}
    rows = view.add_ratios([shared | {"library": name, "seconds": time} for name, time in times.items()])
    assert [(row["ratio"], row["fastest_peer"]) for row in rows[:2]] == [(3, "tensorstore"), (8, "zarrs")]
    assert "Targets missed: a." in view.tables(rows)[0].notes
