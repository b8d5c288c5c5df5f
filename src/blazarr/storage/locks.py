"""Locks between the threads of one process, and the writer of the stores that rely on them."""

from __future__ import annotations

import io
import os
import threading
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Self
from weakref import WeakValueDictionary

from blazarr.buffers import Buffer
from blazarr.cancellation import PATIENCE, stop_if_cancelled
from blazarr.config import Settings
from blazarr.locking import Lock
from blazarr.storage.base import Reader, Store, Writer


class KeyLock:
    """Holds the process's one lock of that name, until `release` or until this object is dropped."""

    __slots__ = ("_lock",)
    _patience = -1.0  # for ever

    def __init__(self, name: Hashable) -> None:
        self._lock: threading.Lock | None = None
        with _table_lock:
            lock = _table.setdefault(name, threading.Lock())
        while not lock.acquire(True, self._patience):
            stop_if_cancelled()
        self._lock = lock

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class ObjectLock(KeyLock):
    """Keeps other writers from an object. One may hold it for long, so a cancelled call stops waiting."""

    __slots__ = ()
    _patience = PATIENCE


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

    def _lock(self, key: str) -> KeyLock:
        return ObjectLock(self.url(key))

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        return _CollectingWriter(self, key, head)


class _CollectingWriter(Writer):
    def __init__(self, store: WholeObjectStore, key: str, head: int) -> None:
        self._store, self._key = store, key
        self._data = io.BytesIO(bytes(head))
        self._data.seek(head)
        self._held: KeyLock | None = None

    def previous(self) -> Reader:
        self._held = self._held or self._store._lock(self._key)
        return self._store.open(self._key)

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._data.writelines(buffers)

    def commit(self, head: Buffer = b"") -> None:
        self._data.seek(0)
        self._data.write(head)
        with self._held or self._store._lock(self._key):
            self._store._set(self._key, self._data.getvalue())
        self.abort()

    def remove(self) -> None:
        with self._held or self._store._lock(self._key):
            self._store._discard(self._key)
        self.abort()

    def abort(self) -> None:
        self._data.close()
        if self._held:
            self._held.release()
