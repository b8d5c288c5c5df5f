"""`bench memory`: how many extra copies one write, and one read, of a single large chunk cost."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blazarr.bench.entrants import Environment
from blazarr.bench.harness import Case, Trial, measure_all
from blazarr.bench.lab import Lab
from blazarr.bench.process import Failure
from blazarr.bench.report.model import Cell, Chart, Table, by_case, copies_chart, label, succeeded
from blazarr.bench.results import Row, redact
from blazarr.bench.units import size_text, time_text
from blazarr.bench.worker import calls
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.meters import cores
from blazarr.bench.worker.tasks import Read, Write

ABOUT = (
    "Extra copies made by one write, and one read, of random float32 values in a single chunk: "
    "the growth of peak memory during the call, less the result, over the array's size."
)


def run(lab: Lab, *, size: int | None, compress: bool | None, profiles: Path | None) -> list[Row]:
    """`compress` None is both ways. Profiles and flame graphs are kept only if there is a folder for them."""
    quick = lab.options.quick
    shape = (size or (1500 if quick else 5000),) * 2
    if compress is None:
        codecs = ["zstd"] if quick else ["none", "zstd"]
    else:
        codecs = ["zstd" if compress else "none"]
    layouts = [Layout(shape, "f4", shape, codec=codec) for codec in codecs]
    lab.require(memory=4 * layouts[0].nbytes, space=3 * layouts[0].nbytes)
    if profiles:
        profiles.mkdir(parents=True, exist_ok=True)
    cases = [
        Case(
            f"{'raw' if layout.codec == 'none' else layout.codec} {work}",
            task(layout, "random"),
            lab.entrants(),
            {"work": work, **vars(layout)},
            warm_up=False,
            prime=True,
            afterwards=lambda trial: _profile(trial, profiles),
        )
        for layout in layouts
        for work, task in (("write", Write), ("read", Read))
    ]
    rows = measure_all(lab, cases)
    for row in succeeded(rows):
        row["extra_copies"] = row["extra_bytes"] / row["bytes"]
    lab.progress("flame graphs", len(cases), len(cases) + 1)
    environments = {environment.name: environment for environment in lab.environments}
    with ThreadPoolExecutor(cores()) as pool:
        recorded = [row for row in rows if "profile" in row]
        list(pool.map(lambda row: _draw(row, environments[row["environment"]]), recorded))
    return rows


def _profile(trial: Trial, folder: Path | None) -> None:
    """One more run, under memray, which would have disturbed the others. A fault costs only the profile."""
    entrant, options = trial.entrant, trial.lab.options
    if options.quick and entrant.library.name not in (options.libraries or ["blazarr"]):
        trial.found["profile_note"] = "with --quick, only if named"
        return
    if "memray" not in entrant.environment.packages:
        trial.found["profile_note"] = "memray is not installed"
        return
    name = re.sub(r"[^\w.]+", "-", f"{entrant.library.name} {entrant.environment.name} {trial.case.name}")
    with tempfile.TemporaryDirectory() as temporary:
        capture = (folder or Path(temporary)).absolute() / f"{name}.bin"
        capture.unlink(missing_ok=True)
        try:
            with trial.array() as url:
                peak = trial.processes[0].call(calls.profile, url, str(capture))
        except Failure as error:
            trial.found["profile_note"] = redact(f"memray failed: {error}")
            return
    copies = max(0, peak / trial.task.nbytes - (not trial.task.writes))
    trial.found |= {"heap_peak_bytes": peak, "heap_copies": copies}
    if folder:
        trial.found["profile"] = str(capture)


def _draw(row: Row, environment: Environment) -> None:
    graph = str(Path(row["profile"]).with_suffix(".html"))
    command = [environment.executable, "-m", "memray", "flamegraph", "--force", "-o", graph, row["profile"]]
    if environment.release("memray") >= (1, 19):
        command.append("--no-web")
    drawing = subprocess.run(command, capture_output=True, encoding="locale")
    if drawing.returncode:
        row["profile_note"] = redact(f"memray drew no flame graph: {drawing.stderr[-200:]}")
    else:
        row["flame_graph"] = graph


def _time_and_spread(row: Row) -> str:
    least, middle, most = (time_text(row[name]) for name in ("min_seconds", "seconds", "max_seconds"))
    return middle if least == most else f"{middle} ({least}–{most})"


def tables(rows: Sequence[Row]) -> list[Table]:
    lines: list[list[str | Cell]] = [
        [
            row["case"],
            label(row),
            f"{row['extra_copies']:.2f}",
            f"{row['heap_copies']:.2f}" if "heap_copies" in row else "",
            size_text(row["peak_rss_bytes"]),
            _time_and_spread(row),
            Cell("flame graph", link=row["flame_graph"])
            if "flame_graph" in row
            else Cell(row.get("profile_note", "not kept"), "dim"),
        ]
        for row in succeeded(rows)
    ]
    columns = ["case", "library", "copies (RSS)", "copies (memray)", "peak RSS", "time", "profile"]
    note = (
        "memray does not see every allocator, and counts pages that are never touched; RSS is what was used."
    )
    return [Table("Extra copies", columns, lines, [note], text_columns=2)]


def charts(rows: Sequence[Row]) -> list[Chart]:
    return [copies_chart(case, found) for case, found in by_case(rows).items()]
