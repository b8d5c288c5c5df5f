"""Locks between the threads of one process."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from blazarr.cancellation import PATIENCE, stop_if_cancelled
from blazarr.forking import register_at_fork
from blazarr.green import let_others_run, lock_for_io, threads_are_green
from blazarr.locking import Lock


def lock_named(name: Hashable, make: Callable[[], Lock] = lock_for_io) -> Lock:
    """The process's one lock of that name, for a `with` block. A wrapper would let Ctrl-C leave it held."""
    with _table_lock:
        lock: Lock = _table.setdefault(name, make())
        return lock


class ObjectLock:
    """Keeps other writers from an object, until `release` or until this is dropped. Any thread may end it.

    Its owner must be ready to release it before taking it, and must do so again if Ctrl-C comes between:
    an interactive session keeps the traceback, and with it the lock.
    """

    _taken: Sequence[bool] = ()

    def __init__(self, name: Hashable) -> None:
        with _table_lock:
            self._lock: threading.Lock = _table.setdefault((ObjectLock, name), threading.Lock())

    def acquire(self) -> None:
        """Does nothing if it is held already. A rival may keep it for long, so a cancelled call gives up."""
        polls = threads_are_green()
        while not self._taken:
            taken = self._taken = []
            # The lock and the note of it change within one call to C, here and below.
            taken.extend(filter(None, map(self._lock.acquire, [not polls], [-1 if polls else PATIENCE])))
            if not taken:
                stop_if_cancelled()
                if polls:
                    let_others_run()

    def release(self) -> None:
        if self._taken:
            steps: list[Any] = [partial(setattr, self, "_taken", ()), self._lock.release]
            list(map(operator.call, steps))

    def __del__(self) -> None:
        if self._taken:
            self._lock.release()


_table: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_table_lock = Lock()


def _forget_locks() -> None:
    # Their holders are threads that the child does not have.
    global _table, _table_lock
    _table, _table_lock = WeakValueDictionary(), Lock()


register_at_fork(after_in_child=_forget_locks)
