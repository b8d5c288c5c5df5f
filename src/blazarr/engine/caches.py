"""What is remembered between calls, for the whole process: shard indexes, and decoded chunks if asked for.

An index is kept with its shard's version, so it cannot mislead. A decoded chunk is used without asking the
store, so writes announce themselves: they drop an object's chunks before touching it, and nothing fetched
while a write to the array was under way is kept.
"""

from __future__ import annotations

import os
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from blazarr.forking import register_at_fork
from blazarr.locking import Lock

if TYPE_CHECKING:
    from blazarr.engine.stored import StoredArray
    from blazarr.engine.stream import ShardStream

INDEX_CACHE_BYTES = 64 << 20
# Charged for each entry, so that tiny ones are bounded too.
ENTRY_BYTES = 512


class ObjectCache:
    """Values derived from stored objects, bounded in bytes; the least recently used go first."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.lock = Lock()
        self._entries: OrderedDict[tuple[str, Hashable], tuple[Any, int]] = OrderedDict()
        self._names: dict[str, set[Hashable]] = {}
        self.nbytes = 0

    def get(self, url: str, name: Hashable) -> Any:
        with self.lock:
            entry = self._entries.get((url, name))
            if entry is None:
                return None
            self._entries.move_to_end((url, name))
            return entry[0]

    def put(self, url: str, name: Hashable, value: Any, nbytes: int, limit: int) -> None:
        with self.lock:
            self._drop(url, name)
            self._names.setdefault(url, set()).add(name)
            self._entries[url, name] = value, nbytes + ENTRY_BYTES
            self.nbytes += nbytes + ENTRY_BYTES
            while self._entries and self.nbytes > limit:
                self._drop(*next(iter(self._entries)))

    def forget(self, url: str | None = None) -> None:
        """Drop what came from one object, or everything."""
        with self.lock:
            for each in list(self._names) if url is None else [url]:
                for name in list(self._names.get(each, ())):
                    self._drop(each, name)

    def _drop(self, url: str, name: Hashable) -> None:
        entry = self._entries.pop((url, name), None)
        if entry is not None:
            self.nbytes -= entry[1]
            self._names[url].discard(name)
            if not self._names[url]:
                del self._names[url]


indexes = ObjectCache()
decoded = ObjectCache()


class Shared:
    """What this process's handles on one array have in common. `decoded.lock` guards the counts."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.changes_under_way: set[int] = set()
        self.changes_begun = 0
        self.writer: object = None  # the claim of the one streaming writer
        self.stream: ShardStream | None = None

    def give_up_writing(self, claim: object) -> None:
        if self.writer is claim:
            self.stream, self.writer = None, None

    def object_url(self, array: StoredArray, key: str) -> str:
        return self.url + array.object_url(key).removeprefix(array.url.rstrip("/"))


_shared_by_url: weakref.WeakValueDictionary[str, Shared] = weakref.WeakValueDictionary()
_shared_by_handle: weakref.WeakKeyDictionary[StoredArray, Shared] = weakref.WeakKeyDictionary()


def shared(array: StoredArray, *, afresh: bool = False) -> Shared:
    """`afresh` follows any links again, since they may have been pointed elsewhere."""
    found = _shared_by_handle.get(array)
    if found is None or (afresh and found.url != array.url):
        url = array.url
        scheme, _, path = url.partition("://")
        if scheme in ("file", "zip"):  # Links give a place several names.
            url = f"{scheme}://{os.path.realpath(path)}"
        with decoded.lock:
            found = _shared_by_handle[array] = _shared_by_url.setdefault(url, Shared(url))
    return found


class changing:
    """A `with` block in which some of an array's objects may be replaced or deleted."""

    __slots__ = ("_array", "_keys", "_shared")

    def __init__(self, array: StoredArray, keys: Sequence[str]) -> None:
        self._array, self._keys, self._shared = array, keys, shared(array, afresh=decoded.nbytes > 0)

    def __enter__(self) -> None:
        try:
            with decoded.lock:
                self._shared.changes_under_way.add(id(self))
                self._shared.changes_begun += 1
                for key in self._keys if decoded.nbytes else ():
                    decoded.forget(self._shared.object_url(self._array, key))
        except BaseException:  # Ctrl-C, after which nothing of the array would be cached again
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._shared.changes_under_way.discard(id(self))
        for key in self._keys if indexes.nbytes and self._array.sharding else ():
            indexes.forget(self._array.object_url(key))


def forget_cached() -> None:
    """Call after deleting or replacing a node."""
    indexes.forget()
    with decoded.lock:
        decoded.forget()
        for each in list(_shared_by_url.values()):
            each.changes_begun += 1


def _start_afresh() -> None:
    # Another thread may have been halfway through a change.
    indexes.start_afresh()
    decoded.start_afresh()
    _shared_by_url.clear()
    _shared_by_handle.clear()


register_at_fork(after_in_child=_start_afresh)
