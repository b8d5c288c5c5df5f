"""`bench suite`: blazarr beside the fastest other library, on fixed rows or random cases."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from blazarr.bench.harness import Case, Trial, measure_all
from blazarr.bench.lab import Lab
from blazarr.bench.process import BenchError
from blazarr.bench.results import Row
from blazarr.bench.suite import drawn, gil, proxy
from blazarr.bench.suite.rows import CLOUD, COPIES, SPARSE, SPEED, STREAM, Workload
from blazarr.bench.suite.view import NOT_PEERS, add_ratios
from blazarr.bench.worker.libraries import stores

_LOCAL = ("blazarr", "zarr-blazarr", "zarr", "zarr-fused", "zarrs", "tensorstore", "z5py", "zarrista")
_USUAL = {"stream": ("blazarr", "acquire-zarr"), "cloud": ("blazarr", "zarr", "zarr-obstore", "tensorstore")}
_QUICK_SIZE = 1 / 128


def run(
    lab: Lab,
    *,
    rows: Sequence[str],
    scale: int | None,
    random: int | None,
    seed: int,
    sample_gil: bool,
    latency_ms: float | None,
) -> list[Row]:
    if random:
        cases = _random_cases(lab, random, seed, rows)
    elif lab.scratch.url.startswith("s3://"):
        return add_ratios(_measure_cloud(lab, rows, latency_ms))
    elif sample_gil:
        gil.find_py_spy()
        bulk = [row for row in SPEED + STREAM if row.bulk]
        cases = [_gil_case(lab, row) for row in _chosen(bulk, rows)]
    elif scale:
        cases = [_case(lab, row, factor) for row in _chosen(SPEED, rows) for factor in (1, scale)]
    else:
        cases = [_case(lab, row) for row in _chosen(SPEED + SPARSE + STREAM + COPIES, rows)]
    if lab.options.libraries and not any(case.entrants for case in cases):
        raise BenchError("these rows measure only blazarr, which --library leaves out")
    if lab.options.quick:
        if not rows:  # these mean little on a tiny array
            cases = [case for case in cases if case.parameters["group"] not in ("copies", "sparse")]
        for case in cases[1:]:  # processes are kept, so the first case warms them for the rest
            case.warm_up = False
    return add_ratios(measure_all(lab, cases))


def _matching(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise BenchError(f"no row matches {pattern!r}; the rows are {', '.join(names)}")
    return {name for pattern in patterns or ["*"] for name in fnmatch.filter(names, pattern)}


def _chosen(workloads: Sequence[Workload], patterns: Sequence[str]) -> list[Workload]:
    names = _matching([workload.name for workload in workloads], patterns)
    return [workload for workload in workloads if workload.name in names]


def _case(lab: Lab, row: Workload, scale: int | None = None) -> Case:
    row = (row.shrunk() if lab.options.quick else row).scaled(scale or 1)
    entrants = lab.entrants(_USUAL.get(row.group, _LOCAL))
    if row.only_blazarr:
        entrants = [entrant for entrant in entrants if entrant.library.name == "blazarr"]
    parameters: dict[str, Any] = {
        "group": row.group,
        "target": row.target,
        "work": row.work,
        **vars(row.layout),
    }
    if scale:
        parameters |= {"group": "scale", "row": row.name, "scale": scale}
        name = f"{row.name} ×{scale}"
        return Case(name, row.task(), entrants, parameters, row.limit(), prime=True, retire=_retire_slow)
    if row.group == "copies":
        return Case(row.name, row.task(), entrants, parameters, warm_up=False, prime=True, repeats=1)
    return Case(row.name, row.task(), entrants, parameters, limit=row.limit(), retire=_retire_slow)


def _gil_case(lab: Lab, row: Workload) -> Case:
    case = _case(lab, row._replace(group="gil"))
    case.entrants, case.afterwards, case.repeats = lab.entrants(("blazarr",)), gil.sample_gil, 1
    return case


def _random_cases(lab: Lab, count: int, seed: int, patterns: Sequence[str]) -> list[Case]:
    names = [f"random-{number}" for number in range(1, count + 1)]
    chosen, cases = _matching(names, patterns), []
    entrants = lab.entrants([name for name in _LOCAL if name != "zarr-blazarr"])
    for number, name in enumerate(names, 1):
        if name in chosen:
            task, description = drawn.draw(seed, number, _QUICK_SIZE if lab.options.quick else 1)
            parameters = {"group": "random", "seed": seed, "description": description, **vars(task.layout)}
            parameters["quick"] = lab.options.quick
            cases.append(Case(name, task, entrants, parameters, retire=_retire_slow))
    return cases


def _measure_cloud(lab: Lab, patterns: Sequence[str], latency_ms: float | None) -> list[Row]:
    distant = [row._replace(name=f"{row.name}+{latency_ms:g}ms") for row in CLOUD] if latency_ms else []
    chosen = _chosen([*CLOUD, *distant], patterns)
    if distant and not any(row in distant for row in chosen):
        chosen += [twin for row, twin in zip(CLOUD, distant, strict=True) if row in chosen]
    near, far = (
        [_case(lab, row) for row in chosen if (row in distant) == wanted] for wanted in (False, True)
    )
    server = urlsplit(stores.endpoint() or "")
    if far and (server.scheme != "http" or not server.hostname):
        raise BenchError("--latency-ms needs an http:// server, such as MinIO, in AWS_ENDPOINT_URL")
    results = measure_all(lab, near, total=len(chosen))
    if latency_ms and far:
        with proxy.delayed(str(server.hostname), server.port or 80, latency_ms / 1000) as port:
            lab.workers.variables = dict.fromkeys(stores.ENDPOINT_VARIABLES, f"http://127.0.0.1:{port}")
            results += measure_all(lab, far, len(near), len(chosen))
    return results


def _retire_slow(trials: Sequence[Trial]) -> None:
    """A peer far behind in both its runs cannot change the ratio, and would take most of the wait."""
    best = {
        trial: min(sample["stop"] - sample["start"] for sample in trial.samples)
        for trial in trials
        if trial.entrant.library.name not in NOT_PEERS
    }
    for trial, seconds in best.items():
        trial.retired = seconds > max(0.15, 1.75 * min(best.values()))
    if any(trial.entrant.library.name == "zarr-blazarr" for trial in trials):  # which is judged against zarrs
        for trial in best:
            trial.retired &= trial.entrant.library.name != "zarrs" or best[trial] > 1
