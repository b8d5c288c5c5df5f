"""Measuring processes as forks of one that has imported what they share, which is most of a quick run."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import IO

from blazarr.bench.process import Child, Failure, Process, interpreter
from blazarr.bench.worker import forks


class Template:
    """Linux only: elsewhere system libraries do not survive a fork."""

    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._their_end = theirs.fileno()
            self.process = Process(interpreter(sys.executable, keep=[self._their_end]), timeout=60)

    def preload(self, modules: Iterable[str]) -> None:
        for module in modules:
            with contextlib.suppress(Failure):  # a process that needs it will meet the fault, and report it
                self.process.call(forks.preload, module)

    def fork(self, variables: Mapping[str, str], log: IO[bytes]) -> Child:
        """A fork, or else a new interpreter."""
        (requests, stdin), (stdout, replies) = os.pipe(), os.pipe()
        try:
            socket.send_fds(self._channel, [b"."], [requests, replies, log.fileno()])
            pid = self.process.call(forks.fork, self._their_end, dict(variables))
        except (OSError, Failure):
            os.close(stdin)
            os.close(stdout)
            self.close()
            return interpreter(sys.executable, variables)(log)
        finally:
            os.close(requests)
            os.close(replies)
        return _Fork(self.process, pid, os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb"))

    def close(self) -> None:
        self.process.close()
        self._channel.close()


class _Fork:
    """Only its parent, the template, can learn how it ended. Until then its number stays its own."""

    def __init__(self, template: Process, pid: int, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self._template, self.pid = template, pid
        self.stdin: IO[bytes] | None = stdin
        self.stdout: IO[bytes] | None = stdout
        self._status: int | None = None

    def kill(self) -> None:
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> int:
        if self._status is None:
            try:
                self._status = self._template.call(forks.wait, self.pid, timeout)
            except Failure:  # the template has gone, as on Ctrl-C
                self.kill()
                self._status = -signal.SIGKILL
        if self._status is None:
            raise subprocess.TimeoutExpired("a measuring process", timeout or 0)
        return self._status
