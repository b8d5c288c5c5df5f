"""How many files the shortcuts may hold open: an eighth of the process's limit, for all threads together."""

from __future__ import annotations

import sys
import threading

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


register_at_fork(after_in_child=_claims.clear)
