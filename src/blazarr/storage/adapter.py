"""The base of the stores that adapt another library's, which has no versions and no conditional writes."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

from blazarr.buffers import Buffer
from blazarr.errors import StorageError
from blazarr.locking import Lock
from blazarr.storage import remote
from blazarr.storage.base import Conflict, Reader, Unlistable
from blazarr.storage.locks import ObjectLock, lock_named
from blazarr.storage.remote import WHOLE, RemoteReader, Span, Stamp
from blazarr.storage.whole import WholeObjectStore

T = TypeVar("T")


class _Changes:
    """Counts this process's changes to one object, for as long as anyone reads or writes it."""

    count = 0


_changes: WeakValueDictionary[Hashable, _Changes] = WeakValueDictionary()


def _kind_of(error: Exception, action: str) -> type[StorageError]:
    status = getattr(error, "status", None)
    if isinstance(error, PermissionError) or status in (401, 403):
        return remote.Forbidden
    unsupported = isinstance(error, NotImplementedError) or status in (400, 404, 405, 501)
    return Unlistable if unsupported and action == "list" else StorageError


class Adapter(WholeObjectStore):
    remote = True
    # No other process can change what this store shows.
    _isolated = False
    # Nothing can, so shard indexes may be cached.
    _immutable = False
    _secrets: tuple[str, ...] = ()

    @abstractmethod
    def _read(self, key: str, span: tuple[int, int] | None) -> Buffer | None:
        """The whole object, or a range that lies within it. None if it is absent."""

    @abstractmethod
    def _size(self, key: str) -> int | None:
        """None if the object is absent, or if only reading it will tell."""

    @abstractmethod
    def _write(self, key: str, data: bytes | None) -> None:
        """Replace the object, or delete it if it is there."""

    @abstractmethod
    def _lock_name(self, key: str) -> Hashable:
        """The same in any two stores that may share the object."""

    def _attempt(self, action: str, key: str, call: Callable[[], T]) -> T:
        """Run `call`, and name the key in its error, which stays the cause unless it may hold secrets."""
        try:
            return call()
        except (MemoryError, StorageError):
            raise
        except Exception as error:
            cause = remote.scrub(f"{type(error).__name__}: {error}", self._secrets)
            failure = _kind_of(error, action)(f"cannot {action} {self.url(key)}: {cause}")
            if not self._secrets and "://" not in repr(error):
                raise failure from error
        raise failure

    def _lock(self, key: str) -> ObjectLock:
        return ObjectLock(self._lock_name(key))

    def _changing(self, key: str) -> Lock:
        """Held only while the object is being replaced, which need not be atomic."""
        return lock_named((self._lock_name(key), _Changes))

    def _changes_to(self, key: str) -> _Changes:
        return _changes.setdefault((self._lock_name(key), os.getpid()), _Changes())

    def _set(self, key: str, data: bytes | None) -> None:
        with self._changing(key):
            self._changes_to(key).count += 1
            self._attempt("write" if data is not None else "delete", key, lambda: self._write(key, data))

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        return _AdapterReader(self, key, version if self._immutable else None)

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        """By one request, which no write can come between."""
        return super().get(key)


class _AdapterReader(RemoteReader):
    """An answer counts only if this process has not begun to change the object since the first one."""

    def __init__(self, store: Adapter, key: str, version: Hashable | None) -> None:
        super().__init__(key, version)
        self._store = store
        self._since: tuple[_Changes, int] | None = None
        self._whole: memoryview | None = None

    def _needs_witness(self) -> bool:
        return self._whole is None and not self._store._isolated

    def _ask(self, call: Callable[[], T]) -> T:
        store = self._store
        if store._immutable:
            return store._attempt("read", self.key, call)
        if self._since is None:
            # Writers wait for the first answer, so a read in one request never has to start again.
            with store._changing(self.key):
                changes = store._changes_to(self.key)
                self._since = self._since or (changes, changes.count)
                return self._ask(call)
        changes, count = self._since
        try:
            return store._attempt("read", self.key, call)
        finally:
            if changes.count != count:
                raise Conflict(self.key)

    def _probe(self) -> None:
        def measure() -> tuple[int | None, Buffer | None]:
            size = self._store._size(self.key)
            return size, self._store._read(self.key, None) if size is None else None

        size, whole = self._ask(measure)  # As one answer, which no write can come between.
        if size is None:
            self._hold(whole)
        else:
            self._pin(Stamp(size, None, self._store._immutable))

    def _fetch(self, span: Span, out: memoryview | None) -> Buffer:
        # Ranges are clamped here, since some stores refuse one that passes the end.
        bounds = None if span == WHOLE else self._bounds(span)
        if self._whole is not None:
            return self._whole[slice(*span)]
        if bounds and bounds[0] == bounds[1]:
            return b""
        data = self._ask(lambda: self._store._read(self.key, bounds))
        if data is not None and bounds and len(data) == bounds[1] - bounds[0]:
            return data
        # All of it, whether that was asked for or not; any other length is another version's.
        return self._hold(data)[slice(*span)]

    def _hold(self, whole: Buffer | None) -> memoryview:
        if whole is None:
            raise self._absent()
        self._pin(Stamp(len(whole), None, self._store._immutable))
        self._whole = memoryview(whole)
        return self._whole
