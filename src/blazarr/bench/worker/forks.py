"""What the parent can ask of a template: a process that is forked for each that measures."""

from __future__ import annotations

import gc
import importlib
import os
import socket
import time

from .libraries import Unsupported
from .serve import serve


def preload(state: object, module: str) -> None:
    importlib.import_module(module)


def fork(state: object, channel: int, variables: dict[str, str]) -> int:
    """Start a measuring process, whose standard streams have been sent through the socket `channel`."""
    with socket.socket(fileno=os.dup(channel)) as receiver:
        streams = socket.recv_fds(receiver, 1, 3)[1]
    if len(os.listdir("/proc/self/task")) > 1:
        raise Unsupported("a process with threads cannot be forked safely")
    gc.freeze()  # or a collection in the fork would copy every page that holds an object
    pid = os.fork()
    for number, stream in enumerate(streams):
        if not pid:
            os.dup2(stream, number)
        os.close(stream)
    if not pid:
        os.environ.update(variables)
        serve()
    return pid


def wait(state: object, pid: int, timeout: float | None) -> int | None:
    """A fork's exit status, or None if it is still running."""
    deadline = time.monotonic() + (timeout or 0)
    while not (ended := os.waitpid(pid, os.WNOHANG if timeout else 0))[0]:
        if time.monotonic() > deadline:
            return None
        time.sleep(0.001)
    return os.waitstatus_to_exitcode(ended[1])
