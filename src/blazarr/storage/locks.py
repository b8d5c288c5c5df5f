"""Locks between the threads of one process, and the writer of the stores that rely on them."""

from __future__ import annotations

import io
import operator
import os
import threading
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from blazarr.buffers import Buffer
from blazarr.cancellation import PATIENCE, stop_if_cancelled
from blazarr.config import Settings
from blazarr.locking import Lock
from blazarr.storage.base import Reader, Store, Writer


def lock_named(name: Hashable) -> Lock:
    """The process's one lock of that name, for a `with` block. A wrapper would let Ctrl-C leave it held."""
    with _table_lock:
        lock: Lock = _table.setdefault(name, Lock())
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
        while not self._taken:
            taken = self._taken = []
            # The lock and the note of it change within one call to C, here and below.
            taken.extend(filter(None, map(self._lock.acquire, [True], [PATIENCE])))
            if not taken:
                stop_if_cancelled()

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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)


class WholeObjectStore(Store):
    """A store that takes each object in one piece, and keeps this process's writers apart with a lock."""

    @abstractmethod
    def _set(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def _discard(self, key: str) -> None:
        """Remove the object if it is there."""

    def __copy__(self) -> Self:
        """Not by `__getstate__`, which readies a store for another process, or refuses to."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _lock(self, key: str) -> ObjectLock:
        return ObjectLock(self.url(key))

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        return _CollectingWriter(self, key, head)


class _CollectingWriter(Writer):
    def __init__(self, store: WholeObjectStore, key: str, head: int) -> None:
        self._store, self._key = store, key
        self._data = io.BytesIO(bytes(head))
        self._data.seek(head)
        self._lock: ObjectLock | None = None

    def _take_lock(self) -> None:
        self._lock = self._lock or self._store._lock(self._key)
        self._lock.acquire()

    def previous(self) -> Reader:
        self._take_lock()
        return self._store.open(self._key)

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._data.writelines(buffers)

    def commit(self, head: Buffer = b"") -> None:
        self._data.seek(0)
        self._data.write(head)
        self._take_lock()
        self._store._set(self._key, self._data.getvalue())
        self.abort()

    def remove(self) -> None:
        self._take_lock()
        self._store._discard(self._key)
        self.abort()

    def abort(self) -> None:
        self._data.close()
        if self._lock:
            self._lock.release()
