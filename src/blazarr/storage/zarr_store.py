"""Objects in any zarr-python Store, such as icechunk's. Only imported once the user has given one."""

from __future__ import annotations

import asyncio
import io
import os
from collections.abc import Callable, Coroutine, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Self, TypeVar
from weakref import WeakSet

import zarr
import zarr.storage
from zarr.abc.store import RangeByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import cpu
from zarr.core.sync import sync

from blazarr.buffers import NO_ROOM, Buffer
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import forks
from blazarr.storage.adapter import Adapter
from blazarr.storage.base import Store, Unlistable
from blazarr.storage.filesystems import ARCHIVES, protocols_in, turn_at
from blazarr.storage.fsspec_store import FsspecStore
from blazarr.storage.listing import below, join
from blazarr.storage.locks import lock_named
from blazarr.storage.resolve import foreign_directory, from_obstore

T = TypeVar("T")

_SIZES_AT_ONCE = 64
_COMPARED_BY_PLACE = (zarr.storage.LocalStore, zarr.storage.FsspecStore)


def adapt(store: Any) -> Store:
    """blazarr's own store for the same data where there is one, since those are safe between processes."""
    adapted: Store
    if type(store) is zarr.storage.LocalStore:
        adapted = foreign_directory(store.root, read_only=store.read_only)
    elif type(store) is zarr.storage.ObjectStore:
        adapted = from_obstore(store.store).with_read_only(store.read_only)
    elif type(store) is zarr.storage.FsspecStore:
        adapted = FsspecStore(store.fs, store.read_only, store.path, store.allowed_exceptions).safest()
    else:
        adapted = ZarrStoreAdapter(store)
    adapted._origin = store
    return adapted


def _innermost(store: Any) -> Any:
    while isinstance(store, zarr.storage.WrapperStore):
        store = store._store
    return store


def _is_icechunk(store: Any) -> bool:
    return type(store).__module__.partition(".")[0] == "icechunk"


class _Identity:
    """A name for the data behind a store, which its other Store objects share."""

    def __init__(self, store: Any) -> None:
        self.store = store
        self.name = f"{type(store).__name__}://{os.urandom(8).hex()}"

    def covers(self, store: Any) -> bool:
        if type(store) is not type(self.store):
            return False
        # Each of icechunk's `session.store` is a new object.
        if _is_icechunk(store) or type(store) in _COMPARED_BY_PLACE:
            return bool(store == self.store)
        # Memory stores compare by content, so their equality will not do.
        return store is self.store or (
            type(store) is zarr.storage.MemoryStore and store._store_dict is self.store._store_dict
        )


_identities: WeakSet[_Identity] = WeakSet()


def _identity_of(store: Any) -> _Identity:
    with lock_named(_Identity):
        identity = next((known for known in _identities if known.covers(store)), None) or _Identity(store)
        _identities.add(identity)
    return identity


class ZarrStoreAdapter(Adapter):
    def __init__(self, store: Any) -> None:
        inner = _innermost(store)
        self._store = self._origin = store
        self.read_only = store.read_only
        self.transactional = is_icechunk = _is_icechunk(inner)
        is_obstore = isinstance(inner, zarr.storage.ObjectStore)
        is_nearby = isinstance(inner, zarr.storage.MemoryStore | zarr.storage.ZipStore)
        self._package = "icechunk" if is_icechunk else "obstore" if is_obstore else None
        self._name = type(store).__name__
        self._fs = inner.fs if isinstance(inner, zarr.storage.FsspecStore) else None
        self._process, self._parents_file = os.getpid(), None
        self._check_fork()
        self._identities = _identity_of(store), _identity_of(inner)
        self._name, self._scope = (identity.name for identity in self._identities)
        self.remote = not (is_nearby and store is inner)  # A wrapper may add any delay.
        self.removes_safely = store.supports_deletes
        self._isolated = is_icechunk or is_nearby
        if _is_icechunk(store) and store.session.read_only:
            self._name, self._immutable = f"icechunk://{store.session.snapshot_id}", True

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrStoreAdapter, (self._store,), {"read_only": self.read_only}

    def with_read_only(self, read_only: bool = False) -> Self:
        needs_rights = self._store.read_only and not read_only
        twin = type(self)(self._store.with_read_only(False) if needs_rights else self._store)
        twin.read_only = read_only
        return twin

    def url(self, key: str = "") -> str:
        return join(self._name, key)

    def _lock_name(self, key: str) -> Hashable:
        return self._scope, key

    def _check_fork(self) -> None:
        if self._package and not forks.claim(self._package):
            raise forks.refusal(self._package, self._name)
        if self._process != os.getpid():
            with lock_named(ZarrStoreAdapter):  # One thread does it for all.
                if self._process != os.getpid():
                    self._leave_parents_file()
                    self._process = os.getpid()

    def _leave_parents_file(self) -> None:
        """An archive's position is shared with the parent, and what a child adds to a zip is never listed."""
        archive = getattr(_innermost(self._store), "_zf", None)
        if archive is not None and archive.fp is not None and not isinstance(archive.fp, io.BytesIO):
            if path := forks.path_of(archive.fp):
                self._parents_file = archive.fp  # Closing it could move the position.
                archive.fp, archive.mode = open(path, "rb"), "r"  # noqa: SIM115
                return
        elif self._fs is None or ARCHIVES.isdisjoint(protocols_in(self._fs)):
            return
        raise StorageError(
            f"a forked process cannot use {self._name}, whose open archive it shares with its parent; "
            "let it open the archive itself"
        )

    def _run(self, call: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        async def opened() -> T:
            if not getattr(self._store, "_is_open", True):
                await self._store._ensure_open()
            return await call(self._store)

        self._check_fork()
        with nullcontext() if self._fs is None else turn_at(self._fs):
            # On zarr-python's loop, since a store's connections belong to the loop that first used them.
            result: T = sync(opened())
        return result

    def _read(self, key: str, span: tuple[int, int] | None) -> Buffer | None:
        wanted = RangeByteRequest(*span) if span else None
        return _bytes_in(self._run(lambda store: store.get(key, cpu.buffer_prototype, wanted)))

    def get_many(
        self, keys: Sequence[str], limit: int | None = None, room: memoryview = NO_ROOM
    ) -> Sequence[Buffer | None]:
        """By one visit to zarr-python's loop, which takes far longer than a nearby store does."""

        async def each(store: Any) -> list[Buffer | None]:
            return [_bytes_in(await store.get(key, cpu.buffer_prototype)) for key in keys]

        if not self.remote:  # Such a store replaces an object at once.
            with suppress(Exception):  # `get` meets it again, and names the key.
                return self._run(each)
        return super().get_many(keys, limit, room)

    def _size(self, key: str) -> int | None:
        if type(self._store).getsize is ZarrStore.getsize:  # That reads all of the object.
            return None
        return self._run(lambda store: _size_of(store, key))

    def _write(self, key: str, data: bytes | None) -> None:
        self._check_fork()
        if self._parents_file is not None:
            raise StorageError(f"{self._name} can be written only by the process that opened it")
        if data is not None:
            self._run(lambda store: store.set(key, cpu.Buffer.from_bytes(data)))
        elif self._store.supports_deletes:
            self._run(lambda store: store.delete(key))
        elif self._run(lambda store: store.exists(key)):
            raise StorageError(f"cannot delete {self.url(key)}: the store does not support deleting")

    def _list(self, prefix: str, call: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        if not self._store.supports_listing:
            raise Unlistable(f"cannot list {self.url(prefix)}: the store does not support listing")
        return self._attempt("list", prefix, lambda: self._run(call))

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        async def sized(store: Any) -> list[tuple[str, int]]:
            names = list(dict.fromkeys(below(await self._keys(store, prefix), prefix)))
            sizes: list[int | None] = []
            for first in range(0, len(names), _SIZES_AT_ONCE):
                group = names[first : first + _SIZES_AT_ONCE]
                sizes += await asyncio.gather(*(_size_of(store, join(prefix, name)) for name in group))
            return [(name, size) for name, size in zip(names, sizes, strict=True) if size is not None]

        return iter(self._list(prefix, sized))

    async def _keys(self, store: Any, prefix: str) -> list[str]:
        if self._package == "icechunk":
            # It lists only from a node.
            while prefix and not await store.exists(f"{prefix}/zarr.json"):
                prefix = prefix.rpartition("/")[0]
        return [key async for key in store.list_prefix(prefix and f"{prefix}/")]

    def children(self, prefix: str) -> Iterator[str]:
        async def names(store: Any) -> list[str]:
            return [name.rstrip("/") async for name in store.list_dir(prefix)]

        return iter(dict.fromkeys(self._list(prefix, names)))

    def delete_below(self, prefix: str, settings: Settings) -> None:
        self._attempt("delete", prefix, lambda: self._run(lambda store: store.delete_dir(prefix)))


def _bytes_in(found: Any) -> Buffer | None:
    return None if found is None else memoryview(found.as_numpy_array()).cast("B")


async def _size_of(store: Any, key: str) -> int | None:
    try:
        size: int = await store.getsize(key)
    except (FileNotFoundError, KeyError):
        return None
    # icechunk gives 0 for an absent chunk.
    return size if size or await store.exists(key) else None
