"""The suite's ratios, tables and charts."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from blazarr.bench.report.model import (
    Bar,
    BarChart,
    Cell,
    Chart,
    Table,
    by_case,
    copies_chart,
    grid,
    label,
    status_cell,
    succeeded,
    time_chart,
    with_run,
)
from blazarr.bench.results import Row
from blazarr.bench.units import number_text, shape_text, size_text

ABOUT = "blazarr beside the fastest other library on each row. A ratio is that peer's time over blazarr's."
NOT_PEERS = ("blazarr", "zarr-blazarr", "limit")
LEVEL = 0.95  # runs differ by about 5%


def add_ratios(rows: list[Row]) -> list[Row]:
    """blazarr is judged against the fastest peer, and its pipeline for zarr-python against zarrs."""
    for found in by_case(succeeded(rows)).values():
        peers = [row for row in found if row["library"] not in NOT_PEERS]
        rivals = {"blazarr": peers, "zarr-blazarr": [row for row in peers if row["library"] == "zarrs"]}
        for row in found:
            if rivals.get(row["library"]) and _group(row) not in ("copies", "gil"):
                best = min(rivals[row["library"]], key=lambda peer: peer["seconds"])
                row |= {"ratio": best["seconds"] / row["seconds"], "fastest_peer": label(best)}
            if _group(row) == "copies":
                row["extra_copies"] = row["extra_bytes"] / row["bytes"]
    return rows


def _group(row: Row) -> str:
    return str(row["parameters"]["group"])


def _is_judged(row: Row, library: str = "blazarr") -> bool:
    return row["library"] == library and not row["environment"] and "ratio" in row


def _own(rows: Sequence[Row], library: str = "blazarr") -> dict[str, Row]:
    return {row["case"]: row for row in rows if _is_judged(row, library)}


def _ratio_cell(row: Row | None, target: float) -> str | Cell:
    if row is None:
        return ""
    met = row["ratio"] >= (LEVEL if target == 1 else target)
    return Cell(f"{row['ratio']:.2f}", "good") if met else Cell(f"{row['ratio']:.2f} miss", "bad")


def _milliseconds(row: Row) -> str:
    return number_text(row["seconds"] * 1e3)


def _speed(title: str, rows: Sequence[Row]) -> Table:
    table = grid(f"{title}: median time in ms", rows, _milliseconds, corner="row")
    own, plugged = _own(rows), _own(rows, "zarr-blazarr")
    columns, lines, missed = list(table.columns), [], []
    for line, (case, found) in zip(table.rows, by_case(rows).items(), strict=True):
        target = found[0]["parameters"]["target"]
        ratio = _ratio_cell(own.get(case), target)
        missed += [case] * (isinstance(ratio, Cell) and ratio.tone == "bad")
        lines.append([*line, ratio, f"{target:g}", *[_ratio_cell(plugged.get(case), 1)] * bool(plugged)])
    notes = []
    if own:
        mean = statistics.geometric_mean(row["ratio"] for row in own.values())
        notes.append(f"Geometric mean of the ratios: {mean:.2f} ({len(own)} of {len(lines)} rows).")
        notes.append(f"Targets missed: {', '.join(missed) or 'none'}.")
        if unjudged := [case for case in by_case(rows) if case not in own]:
            notes[-1] += f" Not judged, for want of blazarr's time or a peer's: {', '.join(unjudged)}."
    if "limit" in columns:
        notes.append("limit: the bare read or write calls, or the codec alone, on all cores.")
    if plugged:
        notes.append("plug-in: the time of zarrs over that of zarr-blazarr, both under zarr-python.")
    return Table(table.title, [*columns, "ratio", "target", *["plug-in"] * bool(plugged)], lines, notes)


def _copies(rows: Sequence[Row]) -> Table:
    cells: dict[str, dict[str, Cell]] = {}
    for row in rows:
        _, kind, work, *variant = row["case"].split("-")
        cell = status_cell(row)
        if row["status"] == "ok":
            cell = Cell(f"{row['extra_copies']:.2f}")
            if row["library"] == "blazarr":
                met = row["extra_copies"] <= row["parameters"]["target"]
                cell = Cell(cell.text, "good") if met else Cell(f"{cell.text} miss", "bad")
        cells.setdefault(", ".join([label(row), *variant]), {})[f"{kind} {work}"] = cell
    columns = list(dict.fromkeys(" ".join(row["case"].split("-")[1:3]) for row in rows))
    lines: list[list[str | Cell]] = [
        [name, *(cells[name].get(column, "") for column in columns)]
        for name in sorted(cells, key=lambda name: not name.startswith("blazarr"))
    ]
    target = rows[0]["parameters"]["target"]
    note = f"Growth of peak memory, less the result, over the array's size. Target: at most {target}."
    return Table("Extra copies", ["library", *columns], lines, [note])


def _random(rows: Sequence[Row]) -> Table:
    own, lines = _own(rows), []
    for case, found in by_case(rows).items():
        line: list[str | Cell] = [case, found[0]["parameters"]["description"]]
        if row := own.get(case):
            peer = number_text(row["seconds"] * row["ratio"] * 1e3)
            line += [row["fastest_peer"], peer, _milliseconds(row), _ratio_cell(row, 1)]
        else:
            ours = next((row for row in found if row["library"] == "blazarr"), None)
            line += [
                "",
                "",
                "" if not ours else _milliseconds(ours) if "seconds" in ours else status_cell(ours),
                "",
            ]
        lines.append(line)
    notes = []
    if own:
        ratios = [row["ratio"] for row in own.values()]
        level, worst = (
            sum(ratio >= LEVEL for ratio in ratios),
            min(own.values(), key=lambda row: row["ratio"]),
        )
        seed, number = worst["parameters"]["seed"], worst["case"].rpartition("-")[2]
        notes = [
            f"At least level in {level} of {len(lines)} cases ({level / len(lines):.0%}). "
            f"Geometric mean {statistics.geometric_mean(ratios):.2f}. "
            f"Worst: {worst['ratio']:.2f}, {worst['case']}.",
            f"To run it alone: blazarr bench suite --random {number} --seed {seed} --row {worst['case']}"
            + " --quick" * bool(worst["parameters"].get("quick")),
        ]
    columns = ["case", "work, array, chunks, codec", "fastest peer", "peer, ms", "blazarr, ms", "ratio"]
    return Table("Random cases", columns, lines, notes, text_columns=3)


def _scale(rows: Sequence[Row]) -> Table:
    factor = max(row["parameters"]["scale"] for row in rows)
    pairs: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        pairs.setdefault((row["parameters"]["row"], label(row)), []).append(row)
    lines = []
    for names, (small, large) in pairs.items():
        line: list[str | Cell] = [*names]
        line += [_milliseconds(row) if "seconds" in row else status_cell(row) for row in (small, large)]
        if len(succeeded([small, large])) == 2:
            growth = large["seconds"] / large["bytes"] / (small["seconds"] / small["bytes"])
            line += [Cell(f"{growth:.2f}", "good" if growth <= 1.3 else "bad")]
            line += [size_text(row["extra_bytes"]) for row in (small, large)]
        lines.append(line + [""] * (7 - len(line)))
    columns = ["row", "library", "×1, ms", f"×{factor}, ms", "time per byte", "extra ×1", f"extra ×{factor}"]
    note = f"Time per byte: at ×{factor} over at ×1. Extra: the growth of peak memory, less the result."
    return Table("Scale", columns, lines, [note], text_columns=2)


def _gil(rows: Sequence[Row]) -> Table:
    lines: list[list[str | Cell]] = []
    for row in succeeded(rows):
        share, layout = row["gil_share"], row["parameters"]
        ceiling = "machine too busy" if share > 1 else f"{1 / share:.0f}" if share else "none seen"
        line = [row["case"], label(row), f"{shape_text(layout['chunks'])} {layout['dtype']}"]
        lines.append([*line, f"{share:.1%}", str(row["gil_samples"]), ceiling])
    note = (
        "The ceiling is one over the share: the cores that could be kept busy before the GIL is never free. "
        "Other work on the machine inflates the share."
    )
    columns = ["row", "library", "chunk", "GIL share", "samples", "ceiling, cores"]
    return Table("CPU time spent holding the GIL", columns, lines, [note], text_columns=3)


_TABLES: dict[str, Callable[[Sequence[Row]], Table]] = {
    "speed": lambda rows: _speed("Speed", rows),
    "sparse": lambda rows: _speed("Arrays that are mostly the fill value", rows),
    "stream": lambda rows: _speed("Appending frames, synced to disk (except the limit)", rows),
    "cloud": lambda rows: _speed("Object storage", rows),
    "copies": _copies,
    "random": _random,
    "scale": _scale,
    "gil": _gil,
}


def tables(rows: Sequence[Row]) -> list[Table]:
    groups = {group: [row for row in rows if _group(row) == group] for group in _TABLES}
    return [_TABLES[group](found) for group, found in groups.items() if found]


def charts(rows: Sequence[Row]) -> list[Chart]:
    result: list[Chart] = []
    ratios = [
        Bar(
            with_run(row["case"], row),
            row["ratio"],
            f"{row['ratio']:.2f}× {row['fastest_peer']}",
            highlight=row["ratio"] >= LEVEL,
        )
        for found in by_case(rows).values()
        for row in found
        if _is_judged(row)
    ]
    if ratios:
        subtitle = "That library's time over blazarr's: right of the dashed line, blazarr is faster"
        result.append(
            BarChart("blazarr's speed beside the fastest other library", subtitle, ratios, reference=1)
        )
    for case, found in by_case(rows).items():
        if _group(found[0]) in ("speed", "sparse", "stream", "cloud"):
            result.append(time_chart(case, found))
        elif _group(found[0]) == "copies" and len(found) > 1:
            result.append(copies_chart(case, found))
    return result
