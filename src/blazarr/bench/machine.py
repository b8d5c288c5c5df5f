"""What the machine is, and what it has to spare."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from blazarr.bench.worker.meters import cores

_PIECE_BYTES = 1 << 20
_LARGEST_FILE_BYTES = 512 << 20


def _find(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text("utf-8", "replace"), re.MULTILINE)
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


def touch_memory(nbytes: int, *, for_files: bool) -> None:
    """Use and free what a run that handles `nbytes` may need.

    Virtual machines hand idle memory back to their host, and it is many times slower when next touched.
    Without this, that cost would fall on whichever library came next.
    """
    spare = max(0, (available_memory() or 0) - nbytes)  # the files must stay in the page cache
    size = min(3 * nbytes + (16 << 20), spare // 2)
    with contextlib.ExitStack() as held:
        # Linux keeps the huge pages of a freed array for other huge pages. Files take smaller ones too.
        if for_files:
            with contextlib.suppress(OSError):
                file, piece = held.enter_context(tempfile.TemporaryFile(buffering=0)), bytes(_PIECE_BYTES)
                for _ in range(min(size, spare // 4, _LARGEST_FILE_BYTES) // _PIECE_BYTES):
                    file.write(piece)
        np.empty(size, "u1")[::4096] = 0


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
