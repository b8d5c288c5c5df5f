"""Objects in a dict."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from blazarr.errors import StorageError
from blazarr.storage.base import BufferReader, Missing, Reader
from blazarr.storage.identity import identity_of
from blazarr.storage.listing import below, first_names, join
from blazarr.storage.locks import lock_named
from blazarr.storage.whole import WholeObjectStore

_serials = itertools.count()
# The modules of the mappings that threads would corrupt.
_ONE_AT_A_TIME = ("shelve", "dbm.dumb")


def _view(value: Any) -> memoryview:
    # A dict that zarr-python filled holds its Buffer objects.
    return memoryview(value.as_numpy_array() if hasattr(value, "as_numpy_array") else value).cast("B")


class MemoryStore(WholeObjectStore):
    """Keeps objects as `bytes` in `store_dict`, or in a dict of its own. A pickle holds a copy of them."""

    def __init__(
        self, store_dict: MutableMapping[str, Any] | None = None, *, read_only: bool = False
    ) -> None:
        if store_dict is not None and not isinstance(store_dict, MutableMapping):
            raise TypeError(f"store_dict must be a mutable mapping, not {type(store_dict).__name__}")
        if hasattr(type(store_dict), "create_dataset"):
            raise TypeError("an HDF5 file or group is not a store; from_array copies one of its datasets")
        self._objects = {} if store_dict is None else store_dict
        self.read_only = read_only
        self._shared, self._is_dict = identity_of(self._objects), isinstance(self._objects, dict)
        self._takes_turns = any(kind.__module__ in _ONE_AT_A_TIME for kind in type(self._objects).__mro__)

    def __getstate__(self) -> tuple[MutableMapping[str, Any], bool]:
        return self._objects, self.read_only

    def __setstate__(self, state: tuple[MutableMapping[str, Any], bool]) -> None:
        MemoryStore.__init__(self, state[0], read_only=state[1])

    def url(self, key: str = "") -> str:
        return join(f"memory://{self._shared.name}", key)

    def _turn(self) -> AbstractContextManager[Any]:
        return lock_named(self._shared.name) if self._takes_turns else nullcontext()

    def _value(self, key: str) -> Any:
        with self._turn():
            return self._objects.get(key)

    def _keys(self) -> list[str]:
        with self._turn():
            keys = list(self._objects)
        return keys if self._is_dict else [key.decode() if isinstance(key, bytes) else key for key in keys]

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        value = self._objects.get(key) if self._is_dict else self._value(key)
        if value is None:
            raise Missing(key)
        # Another mapping may make its values anew, and a version would keep each in memory.
        if type(value) is not bytes or not self._is_dict:
            return BufferReader(_view(value))
        known = self._shared.versions.get(key)
        if known is None or known[0] is not value:
            known = self._shared.versions[key] = (value, next(_serials))
        return BufferReader(value, known[1])

    def _set(self, key: str, data: bytes | None) -> None:
        with self._turn():
            if data is None:
                self._objects.pop(key, None)
                if key in self._objects:  # as in a `ChainMap`, where the old values would show again
                    raise StorageError(f"cannot delete {self.url(key)}: the mapping still holds it")
            else:
                self._objects[key] = data
        self._shared.versions.pop(key, None)

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        for name in below(self._keys(), prefix):
            if (value := self._value(join(prefix, name))) is not None:
                yield name, len(_view(value))

    def children(self, prefix: str) -> Iterator[str]:
        return first_names(below(self._keys(), prefix))
