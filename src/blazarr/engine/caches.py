"""What is remembered between calls, for the whole process: shard indexes, and decoded chunks if asked for."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

INDEX_CACHE_BYTES = 64 << 20
# Charged for each entry, so that tiny ones are bounded too.
ENTRY_BYTES = 512


class ObjectCache:
    """Values derived from stored objects, bounded in bytes; the least recently used go first."""

    def __init__(self) -> None:
        # Counts changes to any object. A value fetched before the latest may be stale, and is not kept.
        self.epoch = 0
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, Hashable], tuple[Any, int]] = OrderedDict()
        self._names: dict[str, set[Hashable]] = {}
        self.nbytes = 0

    def get(self, url: str, name: Hashable) -> Any:
        with self._lock:
            entry = self._entries.get((url, name))
            if entry is None:
                return None
            self._entries.move_to_end((url, name))
            return entry[0]

    def put(
        self, url: str, name: Hashable, value: Any, nbytes: int, limit: int, epoch: int | None = None
    ) -> None:
        with self._lock:
            if epoch not in (None, self.epoch):
                return
            self._drop(url, name)
            self._entries[url, name] = value, nbytes + ENTRY_BYTES
            self._names.setdefault(url, set()).add(name)
            self.nbytes += nbytes + ENTRY_BYTES
            while self._entries and self.nbytes > limit:
                self._drop(*next(iter(self._entries)))

    def forget(self, url: str | None = None) -> None:
        """Drop what came from one object, or everything."""
        with self._lock:
            self.epoch += 1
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


def forget_cached(url: str | None = None) -> None:
    """Call after changing one object, or (with no argument) after deleting or replacing a node."""
    indexes.forget(url)
    decoded.forget(url)


if hasattr(os, "register_at_fork"):
    # Another thread may have been halfway through a change.
    os.register_at_fork(after_in_child=indexes.start_afresh)
    os.register_at_fork(after_in_child=decoded.start_afresh)
