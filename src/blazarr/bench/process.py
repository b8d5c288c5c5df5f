"""A measuring process, seen from its parent."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from blazarr.bench.machine import available_memory
from blazarr.bench.worker.serve import READY

# Loads the worker package by path, so that the environment needs no blazarr.
_START = """
import importlib.util, sys
del sys.path[0]
spec = importlib.util.spec_from_file_location("blazarr_worker", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("blazarr_worker.serve").serve()
"""
_WORKER = Path(__file__).parent / "worker" / "__init__.py"
_LEAST_FREE_MEMORY = 512 << 20


class BenchError(Exception):
    """An experiment cannot start or go on."""


class Failure(Exception):
    """One measurement ended without a result."""

    status = "failed"


class Skip(Failure):
    status = "skipped"


class Died(Failure):
    """The process crashed or was stopped."""


class Child(Protocol):
    """As much of `subprocess.Popen` as is needed."""

    pid: int
    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def kill(self) -> None: ...

    def wait(self, timeout: float | None = None) -> int: ...


Starter = Callable[[IO[bytes]], Child]  # takes the file for its stderr


def interpreter(python: str, variables: Mapping[str, str] | None = None, keep: Sequence[int] = ()) -> Starter:
    """Starts a new interpreter, which inherits the descriptors in `keep`."""
    # Idle BLAS threads spin for a while after NumPy's import.
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **(variables or {})}
    environment.pop("PYTHONSAFEPATH", None)
    command, pipe = [python, "-c", _START, str(_WORKER)], subprocess.PIPE
    return lambda log: subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=log, env=environment, pass_fds=keep
    )


class Process:
    def __init__(self, start: Starter, timeout: float) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = start(self._log)
        self.pid = self._child.pid
        self._replies: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._child.stdout
        with contextlib.suppress(Exception), self._child.stdout as replies:
            next(line for line in replies if line.endswith(READY))
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(None)

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        assert self._child.stdin
        if self._child.stdin.closed:
            raise Died("the process has ended")
        with contextlib.suppress(OSError):  # `receive` says why it died
            pickle.dump((function, arguments), self._child.stdin, protocol=4)
            self._child.stdin.flush()

    def receive(self) -> Any:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                reply = self._replies.get(timeout=min(0.1, self._timeout))
                break
            except queue.Empty:
                if time.monotonic() > deadline:
                    raise self._stopped(f"no result within the time limit of {self._timeout:g} s") from None
                if (available_memory() or _LEAST_FREE_MEMORY) < _LEAST_FREE_MEMORY:
                    raise self._stopped("stopped because the machine ran out of memory") from None
        if reply is None:
            raise self._stopped(self._cause_of_death())
        status, value = reply
        if status != "ok":
            raise Skip(value) if status == "skipped" else Failure(value)
        return value

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.send(function, *arguments)
        return self.receive()

    def _stopped(self, reason: str) -> Died:
        self.close()
        return Died(reason)

    def _cause_of_death(self) -> str:
        try:
            code = self._child.wait(5)
        except subprocess.TimeoutExpired:
            return "the process sent a reply that cannot be read"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return ": ".join([f"the process {how}", *last_words])

    def close(self) -> None:
        assert self._child.stdin
        self._child.kill()
        self._child.wait()
        self._listener.join(1)
        self._log.close()
        with contextlib.suppress(OSError):
            self._child.stdin.close()
