"""From saved runs to sections. Runs of one experiment share their charts and keep their own tables."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Mapping, Sequence

from blazarr.bench.process import BenchError
from blazarr.bench.report.model import Chart, Section, Table, by_case, grid, problems, time_chart
from blazarr.bench.results import Row, Run
from blazarr.bench.units import time_text

# Each has ABOUT, tables(rows) and charts(rows).
_VIEWS = {
    "suite": "blazarr.bench.suite.view",
    "memory": "blazarr.bench.memory",
    "shards": "blazarr.bench.shards",
    "points": "blazarr.bench.points",
    "write": "blazarr.bench.write",
    "tune": "blazarr.bench.tune",
}

ABOUT = ""


def tables(rows: Sequence[Row]) -> list[Table]:
    """The view of any other kind of run, like `charts` below."""
    return [grid("Median time", rows, lambda row: time_text(row["seconds"]))]


def charts(rows: Sequence[Row]) -> list[Chart]:
    return [time_chart(case, found) for case, found in by_case(rows).items()]


def sections(runs: Mapping[str, Run]) -> list[Section]:
    """`runs` maps a short name, shown only where an experiment has several, to each run."""
    result = []
    for experiment in dict.fromkeys(run["experiment"] for run in runs.values()):
        view = importlib.import_module(_VIEWS.get(experiment, __name__))
        own = {name: run["results"] for name, run in runs.items() if run["experiment"] == experiment}
        several = len(own) > 1
        try:
            drawn = view.charts([row | {"run": name * several} for name, rows in own.items() for row in rows])
            listed = [
                dataclasses.replace(table, title=f"{table.title} [{name}]") if several else table
                for name, rows in own.items()
                for table in view.tables(rows) + problems(rows)
            ]
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise BenchError(f"the results in {', '.join(own)} are incomplete: {error!r}") from error
        result.append(Section(experiment, view.ABOUT, drawn, [table for table in listed if table.rows]))
    return result


def find_chart(shown: Sequence[Section], text: str) -> Chart:
    drawn = [chart for section in shown for chart in section.charts]
    for chart in drawn:
        if text.lower() in chart.title.lower():
            return chart
    if not drawn:
        raise BenchError("these results have tables but no chart")
    titles = "; ".join(chart.title for chart in drawn)
    raise BenchError(f"no chart has {text!r} in its title; the titles are: {titles}")
