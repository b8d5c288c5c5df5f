"""Time and memory of one call."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Sample = dict[str, Any]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_rss() -> int:
    """The most memory that this process has had resident since `reset_peak`, in bytes."""
    if sys.platform == "linux":
        found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found else 0
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak() -> None:
    """Only Linux can do this; elsewhere the peak is that of the process's whole, short life."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_bytes(b"5")


def timed(call: Callable[[], Any]) -> tuple[Any, Sample]:
    """The call's result, and when it ran (on a clock that processes share), its CPU time and peak memory."""
    gc.collect(1)
    reset_peak()
    before, cpu, start = peak_rss(), time.process_time(), time.perf_counter()
    result = call()
    stop = time.perf_counter()
    cpu, peak = time.process_time() - cpu, peak_rss()
    return result, {"start": start, "stop": stop, "cpu": cpu, "peak": peak, "growth": peak - before}
