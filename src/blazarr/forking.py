"""Hooks around a fork, on systems with or without one, and for the end of a worker."""

import functools
import os
import sys
from collections.abc import Callable

register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)


def at_end_of_worker(function: Callable[[], None], priority: int) -> None:
    """The workers of multiprocessing may skip `atexit`. The highest priority goes first."""
    _register_once(os.getpid(), function, priority)


@functools.cache
def _register_once(pid: int, function: Callable[[], None], priority: int) -> None:
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        util.Finalize(None, function, exitpriority=priority)
