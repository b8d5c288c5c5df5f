"""The process's descriptors. The shortcuts may hold an eighth of its limit, for all threads together."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress

from blazarr.forking import register_at_fork

if sys.platform != "win32":
    import resource

_MOST = 1024
# By thread, so that what an interruption leaves is put right by that thread's next claim.
_claims: dict[int, int] = {}


def unclaimed() -> int:
    limit = 512 if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    allowed = min(limit // 8, _MOST) if limit > 0 else _MOST
    return max(allowed - sum(_claims.copy().values()), 1)


def claim(wanted: int) -> int:
    """How many files this thread may open, at least one, until it calls `give_back`."""
    give_back()
    granted = _claims[threading.get_ident()] = min(wanted, unclaimed())
    return granted


def give_back() -> None:
    _claims.pop(threading.get_ident(), None)


def occupy_standard() -> None:
    """A file that took the number of a closed stdout or stderr would get other code's messages as data."""
    try:
        os.get_inheritable(1)  # which, unlike `fstat`, keeps the GIL
        os.get_inheritable(2)
    except OSError:
        with suppress(OSError):
            while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
                pass
            os.close(fd)


register_at_fork(after_in_child=_claims.clear)
