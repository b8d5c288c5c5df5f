"""`bench write`: GB/s when workers fill a stack of images, given whole shards each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from blazarr.bench.harness import Case, measure_all
from blazarr.bench.lab import Lab
from blazarr.bench.report.model import Chart, Table, by_case, grid, speed_chart, speed_text
from blazarr.bench.results import Row
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.limits import PlainShards
from blazarr.bench.worker.meters import cores
from blazarr.bench.worker.tasks import FillShards

ABOUT = (
    "Filling a stack of float32 images, one to a chunk, from workers that are given whole shards each. "
    "The limit is the same workers making one plain write call for each shard, with no compression."
)
_SIZES = ("images", "chunk_size", "shard_size")


def run(
    lab: Lab,
    *,
    images: Sequence[int],
    chunk_size: Sequence[int],
    shard_size: Sequence[int],
    workers: Sequence[int],
    threads: Sequence[int],
    compress: Sequence[bool],
    data: Sequence[str],
    processes: bool,
) -> list[Row]:
    quick = lab.options.quick
    sweep: dict[str, Sequence[Any]] = {
        "images": images or [32 if quick else 10_000],
        "chunk_size": chunk_size or [256],
        "shard_size": shard_size or [8 if quick else 1000],
        "workers": workers or [min(cores(), 4)],
        "threads": threads or [None],
        "compress": compress,
        "data": data,
    }
    swept = [name for name, values in sweep.items() if len(values) > 1]
    cases = [
        _case(lab, dict(zip(sweep, values, strict=True)), swept, processes)
        for values in itertools.product(*sweep.values())
    ]
    lab.require(max(case.task.memory for case in cases), max(case.task.nbytes for case in cases))
    return measure_all(lab, cases)


def _case(lab: Lab, values: dict[str, Any], swept: Sequence[str], processes: bool) -> Case:
    values["threads"] = values["threads"] or max(1, cores() // values["workers"])
    image, codec = (values["chunk_size"],) * 2, "blosc-zstd" if values["compress"] else "none"
    shards = (values["shard_size"], *image) if values["shard_size"] > 1 else None
    layout = Layout((values["images"], *image), "f4", (1, *image), shards, codec)
    source = "constant" if values["data"] == "constant" else "waves"
    task, limit = (
        kind(layout, source, values["threads"], values["workers"], processes)
        for kind in (FillShards, PlainShards)
    )
    words = [f"{values['workers']} {'proc' if processes else 'thr'} × {values['threads']}"]
    words += ["Blosc zstd" if values["compress"] else "raw"] + [values["data"]] * ("data" in swept)
    words += [f"{name.replace('_', ' ')} {values[name]}" for name in swept if name in _SIZES]
    return Case(", ".join(words), task, lab.entrants(), values | {"processes": processes}, limit=limit)


def tables(rows: Sequence[Row]) -> list[Table]:
    notes = [
        "Cases are named by worker threads (or processes) × library threads each. limit: plain write calls."
    ]
    return [grid("Speed in GB/s: median (least–greatest)", rows, speed_text, across="case", notes=notes)]


def charts(rows: Sequence[Row]) -> list[Chart]:
    return [speed_chart(case, found) for case, found in by_case(rows).items()]
