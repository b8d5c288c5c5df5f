"""Where measuring processes come from: a new interpreter, a fork of the template, or an earlier case."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator

from blazarr.bench.entrants import Entrant
from blazarr.bench.process import Process, interpreter
from blazarr.bench.template import Template
from blazarr.bench.worker.tasks import Task


class Workers:
    def __init__(self, timeout: float, *, fork: bool) -> None:
        self.variables: dict[str, str] = {}  # for the environment of those that measure
        self._timeout = timeout
        self._template = Template() if fork and sys.platform == "linux" else None
        self._idle: dict[Entrant, tuple[object, list[Process]]] | None = None

    def preload(self, *modules: str) -> None:
        """Import once what many of the coming processes need, if they are forks."""
        if self._template:
            self._template.preload(modules)

    def start(self, entrant: Entrant, *, assistant: bool = False) -> Process:
        variables = {} if assistant else self.variables
        if self._template is None or entrant.environment.name:
            return Process(interpreter(entrant.environment.executable, variables), self._timeout)
        self._template.preload(entrant.library.shared_modules)
        return Process(functools.partial(self._template.fork, variables), self._timeout)

    @contextlib.contextmanager
    def reused(self) -> Iterator[None]:
        """Within this, a library keeps its processes from case to case."""
        self._idle = {}
        try:
            yield
        finally:
            idle, self._idle = self._idle, None
            for _, processes in idle.values():
                close_all(processes)

    def take(self, entrant: Entrant, task: Task) -> list[Process]:
        # A library sizes its thread pools once in a process.
        concurrency, processes = (self._idle or {}).pop(entrant, (None, []))
        if concurrency == task.concurrency:
            return processes
        close_all(processes)
        return [self.start(entrant) for _ in range(task.processes)]

    def give_back(self, entrant: Entrant, task: Task, processes: list[Process]) -> None:
        if self._idle is None:
            close_all(processes)
        else:
            self._idle[entrant] = (task.concurrency, processes)

    def close(self) -> None:
        if self._template:
            self._template.close()


def close_all(processes: list[Process]) -> None:
    while processes:
        processes.pop().close()
