"""The base of the stores that take each object in one piece, and rely on this process's locks."""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.storage.base import Reader, Store, Writer
from blazarr.storage.locks import ObjectLock


class WholeObjectStore(Store):
    @abstractmethod
    def _set(self, key: str, data: bytes | None) -> None:
        """Replace the object, or remove it if it is there."""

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
        self._store._set(self._key, None)
        self.abort()

    def abort(self) -> None:
        self._data.close()
        if self._lock:
            self._lock.release()
