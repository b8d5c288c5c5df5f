"""Makes a fork wait while another thread loads something that blazarr imports on first use.

The child would inherit half a module and its lock, and hang at its own import of it.

Threads need care too: a package must be imported before any module in it. `import a.b` alone locks `a.b` and
then `a`, while `a` on another thread may lock them the other way round, and one then gets half a module.
"""

from __future__ import annotations

# Its hook takes a lock that many imports need. Registered before ours, it runs after ours.
import logging  # noqa: F401
import sys
import threading
import time
from types import FrameType

from blazarr.forking import register_at_fork

# The import may itself be waiting for the thread that forks.
_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.002


def _restore(kind: type, *arguments: object) -> object:
    """What the pickle of a handle names first. The package passes it off as its own."""
    return kind(*arguments)


def _imports_for_blazarr(frame: FrameType | None) -> bool:
    importing = False
    while frame is not None:
        importing = importing or frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "blazarr":
            return True
        frame = frame.f_back
    return False


def _wait_for_imports() -> None:
    deadline, own = time.monotonic() + _PATIENCE_SECONDS, threading.get_ident()
    while time.monotonic() < deadline and any(
        _imports_for_blazarr(frame) for thread, frame in sys._current_frames().items() if thread != own
    ):
        time.sleep(_POLL_SECONDS)


register_at_fork(before=_wait_for_imports)
