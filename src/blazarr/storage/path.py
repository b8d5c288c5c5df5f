"""A place in a store."""

from __future__ import annotations

from typing import Any

from blazarr.format import normalize_path
from blazarr.storage.base import Store
from blazarr.storage.listing import join


class StorePath:
    """A store and the path of a node in it."""

    __slots__ = ("path", "store")

    def __init__(self, store: Any, path: str = "") -> None:
        self.path: str = normalize_path(path)
        if not isinstance(store, Store):
            from blazarr.storage.resolve import resolve

            found = resolve(store, self.path, mode=None)
            store, self.path = found.store, found.path
        self.store: Store = store
        if not self.path.isascii():
            store._require_reachable(self.path)

    @property
    def read_only(self) -> bool:
        return self.store.read_only

    def key(self, name: str) -> str:
        """The store's key for `name` below this path."""
        return join(self.path, name)

    def __truediv__(self, other: str) -> StorePath:
        return StorePath(self.store, self.key(normalize_path(other)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorePath) and self.path == other.path and self.store == other.store

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return StorePath, (self.store, self.path)

    def __str__(self) -> str:
        return self.store.url(self.path)

    def __repr__(self) -> str:
        return f"StorePath({type(self.store).__name__}, {str(self)!r})"
