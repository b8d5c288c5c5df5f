"""`bench points`: opening an image pyramid and reading one pixel, directly and through dask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import blazarr
from blazarr.bench.harness import Case, measure_all
from blazarr.bench.lab import Lab
from blazarr.bench.process import BenchError
from blazarr.bench.report.model import Chart, LineChart, Table, grid, label, succeeded, time_chart
from blazarr.bench.results import Row
from blazarr.bench.scratch import locate
from blazarr.bench.units import size_text, time_text
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.libraries.blazarr import storage_options
from blazarr.bench.worker.tasks import Pixels

ABOUT = "Opening one level of an image pyramid and reading single random pixels, directly and through dask."
DASK_POWERS = tuple(range(10, 33))
_SECONDS_PER_RUN = 0.15  # after this a run stops, however few of its pixels it has read


class _Level(NamedTuple):
    number: int
    layout: Layout
    url: str | None = None  # a user's array


def run(
    lab: Lab,
    *,
    path: str | None,
    levels: Sequence[int],
    pixels: int | None,
    dask_powers: Sequence[int],
    dask: bool,
) -> list[Row]:
    quick = lab.options.quick
    found = _find_levels(path) if path else _generate_levels(256 if quick else 4096)
    numbered = {level.number: level for level in found}
    for number in levels:
        if number not in numbered:
            raise BenchError(f"there is no level {number}: the levels are {', '.join(map(str, numbered))}")
    chosen = [numbered[number] for number in levels] or (found[:1] if quick else found)
    sizes = [2**power for power in dask_powers or ((14, 26) if quick else DASK_POWERS)] * dask
    if dask:  # which looks for a cluster on its first compute
        lab.workers.preload("dask.array", "distributed")
    rows: list[Row] = []
    for done, level in enumerate(chosen):
        points, values = _pick(level, pixels or (5 if quick else 100))
        cases = [
            Case(
                f"level {level.number}, " + (f"dask {size_text(size)}" if size else "direct"),
                Pixels(level.layout, "waves", None, points, values, size, _SECONDS_PER_RUN if size else 10),
                lab.entrants(),
                {"level": level.number, "dask_chunk_bytes": size, "shape": level.layout.shape},
                url=level.url,
                warm_up=size in (None, *sizes[:1]),
            )
            for size in (None, *sizes)
        ]
        # A library's sweep of one level is one measurement.
        rows += measure_all(lab, cases, done * len(cases), len(chosen) * len(cases), reuse=True)
    return rows


def _generate_levels(side: int) -> list[_Level]:
    chunks = (1, 1, 1, side // 4, side // 4)
    return [
        _Level(n, Layout((1, 2, 2, side >> n, side >> n), "u2", chunks, codec="blosc-lz4")) for n in range(3)
    ]


def _open(url: str) -> Any:
    return blazarr.open(url, mode="r", storage_options=storage_options(url))


def _find_levels(path: str) -> list[_Level]:
    """An array is one level; a group lists its levels in OME-Zarr's way, or names them 0, 1 and so on."""
    url = locate(path)
    node = _open(url)
    if isinstance(node, blazarr.Array):
        return [_describe(0, url, node)]
    try:
        attributes: Any = node.attrs.get("ome", node.attrs)
        names = list(enumerate(dataset["path"] for dataset in attributes["multiscales"][0]["datasets"]))
    except (LookupError, TypeError):
        names = sorted((int(name), name) for name in node.array_keys() if name.isdecimal())
    if not names:
        raise BenchError(f"{path} is a group with no pyramid levels: give an array, or the image's own group")
    return [_describe(number, f"{url}/{name}", node.get_array(name)) for number, name in names]


def _describe(number: int, url: str, array: Any) -> _Level:
    if array.dtype.kind not in "biufc" or not array.size or not array.ndim:
        raise BenchError(f"{url} holds no numeric pixels: it has shape {array.shape} and type {array.dtype}")
    layout = Layout(
        array.shape, array.dtype.str, array.chunks, array.shards, zarr_format=array.metadata.zarr_format
    )
    return _Level(number, layout, url)


def _pick(level: _Level, count: int) -> tuple[tuple[tuple[int, ...], ...], tuple[Any, ...]]:
    """Random pixels and their values; those of a user's array are what blazarr reads."""
    random = np.random.default_rng(level.number)
    points = tuple(tuple(random.integers(level.layout.shape).tolist()) for _ in range(count))
    data = _open(level.url) if level.url else level.layout.generate("waves")
    return points, tuple(data[point].item() for point in points)


def _through_dask(rows: Sequence[Row], wanted: bool) -> dict[int, list[Row]]:
    levels: dict[int, list[Row]] = {}
    for row in rows:
        if bool(row["parameters"]["dask_chunk_bytes"]) == wanted:
            levels.setdefault(row["parameters"]["level"], []).append(row)
    return levels


def tables(rows: Sequence[Row]) -> list[Table]:
    fields = ("open_seconds", "mean_seconds", "seconds", "p99_seconds")
    direct = [
        [str(level), label(row), *(time_text(row[field]) for field in fields)]
        for level, found in _through_dask(rows, False).items()
        for row in succeeded(found)
    ]
    columns = ["level", "library", "open", "mean", "median", "99th percentile"]
    result = [Table("One pixel, directly", columns, direct, text_columns=2)]
    lazy = [row for found in _through_dask(rows, True).values() for row in found]
    if succeeded(lazy):
        title = "One pixel through dask, in ms: median / mean / 99th percentile"
        result.append(grid(title, lazy, _three_times, corner="dask's chunk size"))
        title = "Opening and da.from_array, in ms"
        opening = [row | {"seconds": row.get("open_seconds")} for row in lazy]  # the least stands out
        result.append(
            grid(title, opening, lambda row: f"{row['seconds'] * 1e3:.1f}", corner="dask's chunk size")
        )
    return result


def _three_times(row: Row) -> str:
    return "/".join(f"{row[field] * 1e3:.1f}" for field in ("seconds", "mean_seconds", "p99_seconds"))


def charts(rows: Sequence[Row]) -> list[Chart]:
    result: list[Chart] = []
    lazy = _through_dask(succeeded(rows), True)
    for level, found in _through_dask(rows, False).items():
        plain = [
            {key: value for key, value in row.items() if not key.startswith(("min", "max"))} for row in found
        ]
        subtitle = "Median time of one pixel; less is better"
        result.append(time_chart(f"Level {level}, directly", plain, subtitle))
        series: dict[str, list[tuple[float, float]]] = {}
        for row in lazy.get(level, []):
            series.setdefault(label(row), []).append((row["parameters"]["dask_chunk_bytes"], row["seconds"]))
        if series:
            subtitle = "Median time of one pixel, by dask's chunk size"
            result.append(LineChart(f"Level {level}, through dask", subtitle, series, size_text, time_text))
    return result
