"""Objects in a dict."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from blazarr.storage.base import BufferReader, Missing, Reader
from blazarr.storage.listing import below, first_names, join
from blazarr.storage.locks import lock_named
from blazarr.storage.whole import WholeObjectStore


class _Shared:
    """What all the stores on one dict have in common."""

    def __init__(self) -> None:
        self.name = os.urandom(8).hex()
        # A version is a serial number and not the value, so that caches keep no replaced data alive.
        self.versions: dict[str, tuple[bytes, int]] = {}


_shared_by_id: WeakValueDictionary[int, _Shared] = WeakValueDictionary()
_serials = itertools.count()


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
        self._objects = {} if store_dict is None else store_dict
        self.read_only = read_only
        with lock_named(MemoryStore):
            self._shared = _shared_by_id.setdefault(id(self._objects), _Shared())

    def __getstate__(self) -> tuple[MutableMapping[str, Any], bool]:
        return self._objects, self.read_only

    def __setstate__(self, state: tuple[MutableMapping[str, Any], bool]) -> None:
        MemoryStore.__init__(self, state[0], read_only=state[1])

    def url(self, key: str = "") -> str:
        return join(f"memory://{self._shared.name}", key)

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        value = self._objects.get(key)
        if value is None:
            raise Missing(key)
        if type(value) is not bytes:
            return BufferReader(_view(value))
        known = self._shared.versions.get(key)
        if known is None or known[0] is not value:
            known = self._shared.versions[key] = (value, next(_serials))
        return BufferReader(value, known[1])

    def _set(self, key: str, data: bytes | None) -> None:
        if data is None:
            self._objects.pop(key, None)
        else:
            self._objects[key] = data
        self._shared.versions.pop(key, None)

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        for name in below(list(self._objects), prefix):
            if (value := self._objects.get(join(prefix, name))) is not None:
                yield name, len(_view(value))

    def children(self, prefix: str) -> Iterator[str]:
        return first_names(below(list(self._objects), prefix))
