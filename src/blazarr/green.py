"""Waiting among the green threads of gevent and eventlet, which all stop at a wait that those cannot see.

Their own locks can hang when real threads share them, as in gevent's thread pool. So waits poll.
"""

from __future__ import annotations

import threading
import time
from types import BuiltinFunctionType
from typing import cast

from blazarr.locking import Lock

_POLL_SECONDS = 0.001


def threads_are_green() -> bool:
    return not isinstance(threading.get_ident, BuiltinFunctionType)


def let_others_run() -> None:
    time.sleep(_POLL_SECONDS)


def lock_for_io() -> Lock:
    """One that may be held during a wait. To `Lock` itself, all green threads are one owner."""
    return cast(Lock, _PolledLock()) if threads_are_green() else Lock()


class _PolledLock:
    def __init__(self) -> None:
        self._held: dict[str, int] = {}
        self._depth = 0

    def _is_owned(self) -> bool:
        return self._held.get("by") == threading.get_ident()

    def __enter__(self) -> None:
        me = threading.get_ident()
        while self._held.setdefault("by", me) != me:
            let_others_run()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._held.clear()
