"""Tables and charts as plain values. All text is literal; whoever draws it escapes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from blazarr.bench.results import Row
from blazarr.bench.units import time_text


class Cell(NamedTuple):
    text: str
    tone: Literal["", "good", "bad", "dim"] = ""
    link: str | None = None  # the path of a file


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    notes: Sequence[str] = ()
    text_columns: int = 1  # the first few are aligned left; the rest hold numbers
    leads: bool = False  # on a page, it comes before the charts


class Bar(NamedTuple):
    label: str
    value: float | None  # None draws `text` alone
    text: str
    spread: tuple[float, float] | None = None
    highlight: bool = False


@dataclass
class BarChart:
    title: str
    subtitle: str
    bars: Sequence[Bar]
    reference: float | None = None  # a dashed line


@dataclass
class LineChart:
    """Both axes are logarithmic."""

    title: str
    subtitle: str
    series: dict[str, list[tuple[float, float]]]
    x_text: Callable[[float], str]
    y_text: Callable[[float], str]


Chart = BarChart | LineChart


@dataclass
class Section:
    title: str
    text: str = ""
    charts: Sequence[Chart] = field(default_factory=list)
    tables: Sequence[Table] = field(default_factory=list)


def label(row: Row) -> str:
    """A library's name, with whatever tells it apart from the same library elsewhere."""
    name = str(row["library"])
    if row.get("environment"):
        name += f" {row.get('version') or ''}".rstrip() + f" ({row['environment']})"
    return with_run(name, row)


def with_run(name: str, row: Row) -> str:
    """The name, and the row's run where a chart shows several."""
    return f"{name} [{row['run']}]" if row.get("run") else name


def by_case(rows: Iterable[Row]) -> dict[str, list[Row]]:
    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(str(row.get("case", "")), []).append(row)
    return cases


def succeeded(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["status"] == "ok"]


def status_cell(row: Row) -> Cell:
    return Cell(row["status"], "bad" if row["status"] == "failed" else "dim")


def problems(rows: Iterable[Row]) -> list[Table]:
    """A table of what was skipped or failed, one line for each library and reason."""
    cases: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        if row["status"] != "ok":
            key = (label(row), row["status"], row.get("reason", ""))
            cases.setdefault(key, []).append(str(row.get("case", "")))
    lines: list[list[str | Cell]] = [
        [
            name,
            status_cell({"status": status}),
            names[0] + f" and {len(names) - 1} more" * (len(names) > 1),
            why,
        ]
        for (name, status, why), names in cases.items()
    ]
    return (
        [Table("Not measured", ["library", "status", "case", "reason"], lines, text_columns=4)]
        if lines
        else []
    )


def grid(
    title: str,
    rows: Sequence[Row],
    text: Callable[[Row], str],
    *,
    across: Literal["library", "case"] = "library",
    notes: Sequence[str] = (),
    corner: str = "",
) -> Table:
    """Cases by libraries; the least time of each case stands out."""
    cells: dict[str, dict[str, Cell]] = {}
    for case, found in by_case(rows).items():
        best = min((row["seconds"] for row in succeeded(found) if row["library"] != "limit"), default=0)
        for row in found:
            line, column = (case, label(row)) if across == "library" else (label(row), case)
            cell = (
                Cell(text(row), "good" if row["seconds"] == best else "") if row["status"] == "ok" else None
            )
            cells.setdefault(line, {})[column] = cell or status_cell(row)
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    lines: list[list[str | Cell]] = [
        [name, *(line.get(column, "") for column in columns)] for name, line in cells.items()
    ]
    return Table(title, [corner, *columns], lines, notes)


def speed_text(row: Row) -> str:
    middle, least, most = (
        row["bytes"] / row[time] / 1e9 for time in ("seconds", "max_seconds", "min_seconds")
    )
    return _rate(middle) + (f" ({_rate(least)}–{_rate(most)})" if most > least else "")


def _rate(value: float) -> str:
    """Two decimals, or as many as show two digits: a distant bucket takes megabytes a second."""
    return f"{value:.{max(2, 1 - math.floor(math.log10(value)))}f}"


def speed_chart(title: str, rows: Sequence[Row]) -> BarChart:
    return bar_chart(
        title,
        "Median speed, with the least and greatest; more is better",
        rows,
        lambda row, seconds: row["bytes"] / seconds / 1e9,
        lambda rate: f"{_rate(rate)} GB/s",
        more_is_better=True,
    )


def time_chart(title: str, rows: Sequence[Row], subtitle: str = "Time; less is better") -> BarChart:
    return bar_chart(title, subtitle, rows, lambda _, seconds: seconds, time_text)


def copies_chart(title: str, rows: Sequence[Row]) -> BarChart:
    subtitle = "Extra copies of the array, by peak RSS; less is better"
    return bar_chart(title, subtitle, rows, lambda row, _: row["extra_copies"], "{:.2f}".format)


def bar_chart(
    title: str,
    subtitle: str,
    rows: Sequence[Row],
    value: Callable[[Row, float], float],
    text: Callable[[float], str],
    *,
    more_is_better: bool = False,
) -> BarChart:
    """One bar a library, best first. `value` gets the row and its median, least or greatest time."""
    bars = []
    for row in succeeded(rows):
        middle = value(row, row["seconds"])
        low, high = sorted(
            value(row, row.get(end) or row["seconds"]) for end in ("min_seconds", "max_seconds")
        )
        spread = (low, high) if high > low else None
        bars.append(Bar(label(row), middle, text(middle), spread, "blazarr" in row["library"]))
    bars.sort(key=lambda bar: bar.value or 0, reverse=more_is_better)
    bars += [Bar(label(row), None, row["status"]) for row in rows if row["status"] != "ok"]
    return BarChart(title, subtitle, bars)
