"""`bench shards`: write and read a whole volume, cut into different numbers of chunks and shards."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from blazarr.bench.harness import Case, measure_all
from blazarr.bench.lab import Lab
from blazarr.bench.process import BenchError
from blazarr.bench.report.model import Chart, Table, by_case, grid, speed_chart, speed_text
from blazarr.bench.results import Row
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.tasks import Read, Write

ABOUT = (
    "Writing and reading a whole uncompressed int32 volume, for each number of chunks and shards per axis."
)


def run(
    lab: Lab,
    *,
    volume_size: Sequence[int] | None,
    chunks_per_dim: Sequence[int],
    shards_per_dim: Sequence[int],
    write: bool,
    read: bool,
) -> list[Row]:
    shape = tuple(volume_size or ((128, 128, 64) if lab.options.quick else (2048, 2048, 512)))
    pairs = [(c, s) for c, s in itertools.product(chunks_per_dim, shards_per_dim) if c >= s]
    if not pairs:
        raise BenchError("no pairing has at least as many chunks as shards")
    halves = [("write", Write)] * (write or not read) + [("read", Read)] * (read or not write)
    large = 4 * math.prod(shape) >= 1 << 30
    warm_up = not (large or lab.options.quick)  # at full size it costs much and changes little
    cases = []
    for chunks, shards in pairs:
        layout = _layout(shape, chunks, shards)
        for work, task in halves:
            parameters = {"work": work, "chunks_per_dim": chunks, "shards_per_dim": shards, **vars(layout)}
            name = f"{work}, {chunks}³ chunks in {shards}³ shards"
            cases.append(Case(name, task(layout), lab.entrants(), parameters, warm_up=warm_up))
    nbytes = cases[0].task.nbytes
    lab.require(memory=nbytes, space=2 * nbytes)
    if large:  # the others may need several times the volume in memory
        lab.writers, lab.checkers = ("blazarr",), ("blazarr", "zarrista", "zarr", "tensorstore")
    return measure_all(lab, cases)


def _layout(shape: tuple[int, ...], chunks_per_dim: int, shards_per_dim: int) -> Layout:
    chunks = tuple(-(-length // chunks_per_dim) for length in shape)
    for length, chunk in zip(shape, chunks, strict=True):
        if chunk * (chunks_per_dim - 1) >= length:
            raise BenchError(f"an axis of {length} cannot be cut into {chunks_per_dim} chunks of one size")
    per_shard = -(-chunks_per_dim // shards_per_dim)
    if per_shard * (shards_per_dim - 1) >= chunks_per_dim:
        raise BenchError(f"{chunks_per_dim} chunks per axis cannot make {shards_per_dim} shards of one size")
    # A shard of one chunk is stored as a plain chunk, as users would.
    return Layout(shape, "i4", chunks, tuple(n * per_shard for n in chunks) if per_shard > 1 else None)


def tables(rows: Sequence[Row]) -> list[Table]:
    halves: dict[str, list[Row]] = {}
    for row in rows:
        work, _, pairing = row["case"].partition(", ")
        halves.setdefault(work, []).append(
            row | {"case": pairing.replace(" chunks", "").replace(" shards", "")}
        )
    title = "{} speed in GB/s, by chunks in shards: median (least–greatest)"
    return [
        grid(title.format(work.title()), found, speed_text, across="case") for work, found in halves.items()
    ]


def charts(rows: Sequence[Row]) -> list[Chart]:
    return [speed_chart(case, found) for case, found in by_case(rows).items()]
