"""Measuring one case: each library in a fresh process, taking turns, every result checked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blazarr.bench.entrants import Entrant
from blazarr.bench.lab import Lab
from blazarr.bench.machine import available_memory, touch_memory
from blazarr.bench.process import Failure, Process, Skip
from blazarr.bench.results import Row, redact
from blazarr.bench.scratch import evict
from blazarr.bench.worker import calls
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.meters import Sample
from blazarr.bench.worker.tasks import Task
from blazarr.bench.workers import close_all

_PROCESS_BYTES = 150 << 20


@dataclass
class Case:
    name: str
    task: Task
    entrants: Sequence[Entrant]
    parameters: dict[str, Any] = field(default_factory=dict)
    limit: Task | None = None  # measured beside the libraries
    url: str | None = None  # a user's array
    warm_up: bool = True
    prime: bool = False  # for measuring memory: a new process, which has loaded its code on a tiny array
    repeats: int | None = None
    retire: Callable[[Sequence[Trial]], None] | None = None  # may end trials after their first timed run
    afterwards: Callable[[Trial], None] | None = None  # more to do in each process that succeeded


class Trial:
    """One library's part in a case."""

    def __init__(self, lab: Lab, case: Case, entrant: Entrant, task: Task) -> None:
        self.lab, self.case, self.entrant, self.task = lab, case, entrant, task
        self.processes: list[Process] = []
        self.samples: list[Sample] = []  # the warm-up too
        self.found: Row = {}
        self.failure: Failure | None = None
        self.retired = False
        self._primes = case.prime and entrant.library.can_write and task is not case.limit
        self._url = case.url
        self._own_urls: set[str] = set()

    @property
    def times(self) -> list[float]:
        return [sample["stop"] - sample["start"] for sample in self.samples[self.case.warm_up :]]

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.failure = failure
            self.close()
        except BaseException:
            close_all(self.processes)  # which may still be writing where `close` will delete
            raise

    def start(self) -> None:
        """Returns at once, so that processes load side by side; `get_ready` waits."""
        lab, where = self.lab, self.case.url or self.lab.scratch.url
        if reason := self.entrant.refusal(self.task, where, users_array=bool(self.case.url)):
            raise Skip(reason)
        layout = self.entrant.layout_for(self.task.layout)
        if layout != self.task.layout:
            self.task = dataclasses.replace(self.task, layout=layout)
            self.found["zarr_format"] = layout.zarr_format
        self.processes = lab.workers.take(self.entrant, self.task)
        for part, process in enumerate(self.processes):
            process.send(calls.load, self.entrant.library, self.task, part)
        if self._primes:
            tiny = _tiny(self.task.layout)
            self.processes[0].send(calls.prime, self._new_url(tiny), tiny)

    def get_ready(self) -> None:
        task, process = self.task, self.processes[0]
        for loading in self.processes:
            loading.receive()
        if self._primes:
            process.receive()
        if self._url or not task.starts_full:
            return
        if task.writes:
            self._url = self._new_array(task.layout)
            process.call(calls.fill, self._url, task.layout, task.source)
        else:
            self._url, self.found["written_by"] = self.lab.stored(self.entrant, task.layout, task.source)

    def _new_url(self, layout: Layout) -> str:
        url = self.lab.scratch.new_array(layout)
        self._own_urls.add(url)
        return url

    def _new_array(self, layout: Layout) -> str:
        url = self._new_url(layout)
        self.processes[0].call(calls.create, url, layout)
        return url

    @contextlib.contextmanager
    def array(self) -> Iterator[str]:
        """The URL for one run. A new array is deleted at once, before the system writes it to disk."""
        url = self._url or self._new_array(self.task.empty_layout)
        if self.lab.options.cold:
            evict(url)
            for process in self.processes:
                process.call(calls.forget)
        yield url
        if url != self._url:
            self._own_urls.remove(url)
            self.lab.scratch.remove(url)

    def run(self, expected: Any, *, check: bool = False) -> Sample:
        with self.array() as url:
            touch_memory(self.case.task.handled, for_files=self.case.task.writes)
            for process in self.processes:
                process.send(calls.run, url, expected)
            parts = [process.receive() for process in self.processes]
            if check and self.task.writes:
                self.found["checked_by"] = self.lab.check(self.entrant, self.task.layout, url, expected)
        span = {"start": min(part["start"] for part in parts), "stop": max(part["stop"] for part in parts)}
        totals = {name: sum(part[name] for part in parts) for name in ("cpu", "peak", "growth")}
        return dict(parts[0]) | span | totals

    def close(self) -> None:
        # After one process of several fails, the replies of the others are unread.
        if self.failure and not (isinstance(self.failure, Skip) and len(self.processes) == 1):
            close_all(self.processes)
        elif self.processes:
            self.lab.workers.give_back(self.entrant, self.task, self.processes)
            self.processes = []
        while self._own_urls:
            self.lab.scratch.remove(self._own_urls.pop())

    def row(self) -> Row:
        entrant = self.entrant
        row: Row = {
            "case": self.case.name,
            "library": entrant.library.name,
            "version": entrant.version,
            "environment": entrant.environment.name,
            "parameters": self.case.parameters,
        }
        if self.failure:
            return row | {"status": self.failure.status, "reason": redact(str(self.failure))}
        times = self.times
        row |= {"status": "ok", "bytes": self.case.task.nbytes}
        if "calls" in self.samples[0]:  # opening was timed, then each call
            row["open_seconds"] = statistics.median(times)
            times = [call for sample in self.samples[self.case.warm_up :] for call in sample["calls"]]
            row |= {"mean_seconds": statistics.fmean(times), "p99_seconds": float(np.percentile(times, 99))}
        else:
            row["peak_rss_bytes"] = max(sample["peak"] for sample in self.samples)
            row["extra_bytes"] = max(0, *(sample["growth"] for sample in self.samples))
        spread = {"min_seconds": min(times), "max_seconds": max(times), "samples": len(times)}
        return row | {"seconds": statistics.median(times)} | spread | self.found


def _tiny(layout: Layout) -> Layout:
    shape, chunks = (8,) * len(layout.shape), (4,) * len(layout.shape)
    return dataclasses.replace(layout, shape=shape, chunks=chunks, shards=layout.shards and shape)


def measure(lab: Lab, case: Case) -> list[Row]:
    trials = [Trial(lab, case, entrant, case.task) for entrant in case.entrants]
    if case.limit:
        trials.append(Trial(lab, case, lab.limit, case.limit))
    lab.discard_stored(keep=case.task.layout)
    if reason := lab.shortage(case.task.memory, 0 if case.url else case.task.layout.nbytes):
        for trial in trials:
            trial.failure = Skip(reason)
        return [trial.row() for trial in trials]
    # As many take turns as fit in memory together.
    room = (available_memory() or 4 << 30) - 3 * case.task.memory
    together = max(1, int(room // (1.5 * case.task.memory + case.task.processes * _PROCESS_BYTES)))
    expected = functools.cache(case.task.expected)  # worked out while the first processes load
    if together == 1:  # unless there is no room for both
        expected()
    for first in range(0, len(trials), together):
        with contextlib.ExitStack() as stack:
            group = trials[first : first + together]
            for trial in group:
                stack.callback(trial.close)
                with trial.guard():
                    trial.start()
            if _going(group):
                _take_turns(case, group, case.repeats or lab.options.repeats, expected())
    return [trial.row() for trial in trials]


def _going(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if not trial.failure and not trial.retired]


def _take_turns(case: Case, trials: Sequence[Trial], repeats: int, expected: Any) -> None:
    for trial in _going(trials):
        with trial.guard():
            trial.get_ready()
    for turn in range(-case.warm_up, repeats):
        going = _going(trials)
        random.Random(f"{case.name}/{turn}").shuffle(going)  # nobody always follows the same library
        for trial in going:
            with trial.guard():
                trial.samples.append(trial.run(expected, check=turn == 0))
        if turn == 0 and case.retire:
            case.retire(_going(trials))
    for trial in _going(trials):
        if case.afterwards:
            with trial.guard():
                case.afterwards(trial)


def measure_all(
    lab: Lab, cases: Sequence[Case], done: int = 0, total: int | None = None, *, reuse: bool = False
) -> list[Row]:
    """With `reuse`, and in a quick run that does not measure memory, a library keeps its process."""
    reuse = reuse or (lab.options.quick and not any(case.prime for case in cases))
    rows = []
    with lab.workers.reused() if reuse else contextlib.nullcontext():
        for number, case in enumerate(cases, done):
            lab.progress(case.name, number, total or len(cases))
            rows += measure(lab, case)
    return rows
