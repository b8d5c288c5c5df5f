"""What the machine is, and what it has to spare."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any

from blazarr.bench.worker.meters import cores


def _find(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def available_memory() -> int | None:
    """Bytes that could be used without swapping, within a container's limit; None if unknown."""
    if kibibytes := _find("/proc/meminfo", r"^MemAvailable:\s*(\d+)"):
        available = int(kibibytes) * 1024
        if limit := _find("/sys/fs/cgroup/memory.max", r"^(\d+)"):
            used = _find("/sys/fs/cgroup/memory.stat", r"^anon (\d+)")
            available = min(available, int(limit) - int(used or 0))
        return available
    with contextlib.suppress(ImportError):
        import psutil

        return int(psutil.virtual_memory().available)
    return None


def describe_machine() -> dict[str, Any]:
    """No host or user name: results are meant to be shared."""
    memory = None
    with contextlib.suppress(AttributeError, ValueError, OSError):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "cpu": _find("/proc/cpuinfo", r"^model name\s*: (.*)") or platform.processor() or platform.machine(),
        "cores": cores(),
        "memory_bytes": memory,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
