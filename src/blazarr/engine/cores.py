"""How many threads this process has room for."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from blazarr.config import Settings
from blazarr.green import threads_are_green

if sys.platform != "win32":
    import resource

_MEMBERSHIPS = "/proc/self/cgroup"
_CGROUPS = "/sys/fs/cgroup"
# A thread reserves a stack and one of glibc's arenas, and may hold a lock file and an old shard open.
# These leave three quarters of the address space, and half of the descriptors, to everything else.
_ADDRESSES_PER_THREAD = 4 * (72 << 20)
_DESCRIPTORS_PER_THREAD = 2 * 2


def _text_of(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _quota_files() -> Iterator[list[str]]:
    """Those of this process's cgroup and of each above it, in either version. Most do not exist."""
    yield [f"{_CGROUPS}/cpu.max"]
    for line in _text_of(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        names = path.split("/")
        for folder in ("/".join(names[:depth]) for depth in range(1, len(names) + 1)):
            if not controllers:
                yield [f"{_CGROUPS}{folder}/cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [f"{_CGROUPS}/cpu{folder}/cpu.cfs_{name}_us" for name in ("quota", "period")]


@functools.cache
def _cpu_quota() -> float:
    """The cores that the limit of a container, a service or a batch job allows."""
    cores = math.inf
    with suppress(OSError, ValueError):
        for paths in _quota_files():
            with suppress(OSError, ValueError):  # "max" is no limit, and nor is -1
                quota, period = map(int, " ".join(map(_text_of, paths)).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _within_ulimits(count: int) -> int:
    if sys.platform != "win32":
        for kind, each in (
            (resource.RLIMIT_AS, _ADDRESSES_PER_THREAD),
            (resource.RLIMIT_NOFILE, _DESCRIPTORS_PER_THREAD),
        ):
            if (limit := resource.getrlimit(kind)[0]) > 0:
                count = min(count, max(limit // each, 1))
    return count


def thread_count(settings: Settings) -> int:
    """How many threads one call may compute on."""
    if settings.max_workers is not None:
        return settings.max_workers
    if threads_are_green() or sys.is_finalizing():
        return 1
    # A dask worker already runs a task on each core.
    thread_state = getattr(sys.modules.get("distributed.utils"), "thread_state", None)
    if hasattr(thread_state, "execution_state"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _within_ulimits(int(min(cores, _cpu_quota())))
