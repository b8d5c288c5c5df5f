"""How the results of `blazarr tune` are saved and shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from blazarr.bench.report.model import Bar, BarChart, Cell, Chart, Table, with_run
from blazarr.bench.results import Row, Run, new_run, without_secrets
from blazarr.bench.units import number_text, shape_text, size_text, time_text

ABOUT = (
    "Each layout was written and read as a sample of the array. Times and sizes are scaled to the whole "
    "array; the gain is the geometric mean over the reads."
)


def to_run(advice: Mapping[str, Any], options: Mapping[str, Any]) -> Run:
    command = {"command": _shareable(advice["command"])}
    rows = [
        {"library": "blazarr", "status": "ok", "case": _name(row), "reads": advice["reads"]}
        | row
        | (command if row["best"] else {})
        for row in advice["results"]
    ]
    facts = {name: value for name, value in advice.items() if name != "results"}
    return new_run("tune", options, rows) | facts | command


def _shareable(command: str) -> str:
    """A saved run is meant to be shared, and a URL may hold a login or a signature."""
    return " ".join(_redacted(word) if "://" in word else word for word in command.split(" "))


def _redacted(word: str) -> str:
    return without_secrets(word.removesuffix("'")) + "'" * word.endswith("'")


def verdict(rows: Sequence[Row]) -> str:
    """What to say before the command. A mean gain must not hide a read that loses."""
    present, best = (next(row for row in rows if row[role]) for role in ("present", "best"))
    if best is present:
        return "No layout that was tried is clearly better than the present one. To copy it as it is:"
    times = zip(best["reads"], present["read_seconds"], best["read_seconds"], strict=True)
    slower = [shape_text(read) for read, before, after in times if after > before]
    caveat = f" on average, but slower for {' and '.join(slower)}" if slower else ""
    return f"For reads about {number_text(best['gain'])} times as fast{caveat}:"


def _name(row: Row) -> str:
    shards = f" in {shape_text(row['shards'])}" if row["shards"] else ""
    return f"{shape_text(row['chunks'])}{shards}, {row['compressor']}"


def _role(row: Row) -> str:
    return ", ".join(name for name in ("present", "best") if row[name])


def _ordered(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (not row["present"], row["seconds"]))


def tables(rows: Sequence[Row]) -> list[Table]:
    reads = [f"read {shape_text(read)}" for read in rows[0]["reads"]]
    columns = ["", "chunks", "shards", "compressor", *reads, "gain", "write", "stored", "objects"]
    lines = []
    for row in _ordered(rows):
        texts = [
            _role(row),
            shape_text(row["chunks"]),
            shape_text(row["shards"]) if row["shards"] else "none",
            row["compressor"],
        ]
        texts += [*map(time_text, row["read_seconds"]), f"{number_text(row['gain'])}×"]
        texts += [time_text(row["write_seconds"]) if row["write_seconds"] else "n/a"]
        texts += [size_text(row["stored_bytes"]), f"{row['objects']:,}"]
        lines.append([Cell(text, "good" if row["best"] else "") for text in texts])
    note = (
        "The best is the fastest that does not take much more room, or many more objects, than the present."
    )
    advice = [
        Table("Advice", [verdict(rows)], [[row["command"]]], leads=True) for row in rows if "command" in row
    ]
    return [*advice, Table("Estimates for the whole array", columns, lines, [note], text_columns=4)]


def charts(rows: Sequence[Row]) -> list[Chart]:
    def chart(title: str, subtitle: str, values: list[float | None], text: Any) -> BarChart:
        bars = [
            Bar(
                with_run(_label(row), row),
                value,
                "n/a" if value is None else text(value),
                highlight=row["best"],
            )
            for row, value in zip(ordered, values, strict=True)
        ]
        return BarChart(title, subtitle, bars)

    ordered = sorted(_ordered(rows), key=lambda row: row.get("run", ""))
    present = {row.get("run"): row["read_seconds"] for row in rows if row["present"]}
    gains = [
        chart(
            f"Read {shape_text(read)}",
            "Times as fast as the present layout; more is better",
            [present[row.get("run")][place] / row["read_seconds"][place] for row in ordered],
            lambda gain: f"{number_text(gain)}×",
        )
        for place, read in enumerate(rows[0]["reads"])
        if all(row["reads"] == rows[0]["reads"] for row in rows)
    ]
    return [
        *gains,
        chart("Stored size", "Less is better", [row["stored_bytes"] for row in ordered], size_text),
        chart(
            "Writing the whole array", "Less is better", [row["write_seconds"] for row in ordered], time_text
        ),
    ]


def _label(row: Row) -> str:
    if row["present"]:
        return "present"
    compressor = "raw" if row["compressor"] == "none" else row["compressor"]
    return f"{shape_text(row['chunks'])} {compressor}" + ", no shards" * (not row["shards"])
