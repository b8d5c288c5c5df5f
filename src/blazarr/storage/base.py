"""The store contract: keys to bytes. It is private; users bring their own storage through the adapters.

A key is a `/`-separated path below the store's root. A prefix is a key without a trailing `/`, or "" for
the root. Every method may be called from many threads at once.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from blazarr.buffers import NO_ROOM, Buffer, Pieces, same_bytes
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.format.keys import MARKER_NAMES
from blazarr.storage.listing import join

_COPIED_AT_ONCE = 4 << 20

# What some keys hold, where None is absence.
Contents: TypeAlias = Mapping[str, Buffer | None]


class Missing(Exception):
    """No object has the key."""


class Unlistable(StorageError):
    """The store has no listing. A listing that merely failed must not be taken for this."""


class Conflict(Exception):
    """Another writer replaced the object: the caller starts its read or update again.

    `uncertain` says that the caller's own commit may have been applied before the other writer's.
    """

    def __init__(self, key: str, *, uncertain: bool = False) -> None:
        super().__init__(key)
        self.uncertain = uncertain


class Reader(ABC):
    """One version of one object. Threads may share it. Ranges are cut short at the object's end.

    A remote reader sends nothing until it is read, so any read may raise `Missing`. Its first answer fixes
    the version, and a later read that finds another raises `Conflict`.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def size(self) -> int:
        """The object's length. It costs a request only before the first read."""

    @property
    def version(self) -> Hashable | None:
        """Equal for two readers only if their bytes are. None if unknown (yet); never costs a request."""
        return None

    @abstractmethod
    def read(self, start: int, stop: int) -> Buffer: ...

    def read_into(self, start: int, out: memoryview) -> int:
        """Fill `out` from `start` on; return how many bytes there were."""
        done = 0
        for at in range(0, len(out), _COPIED_AT_ONCE):
            data = self.read(start + at, start + min(at + _COPIED_AT_ONCE, len(out)))
            out[at : at + len(data)] = data
            done += len(data)
        return done

    def read_tail(self, length: int) -> Buffer:
        """The last `length` bytes, in one request where the store can."""
        return self.read(max(self.size - length, 0), self.size)

    def read_all(self) -> Buffer:
        """The whole object, in one request where the store can."""
        return self.read(0, self.size)

    def close(self) -> None:  # noqa: B027
        """Release what the reader holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BufferReader(Reader):
    """An object that is already in memory."""

    __slots__ = ("_data", "_version")

    def __init__(self, data: Buffer, version: Hashable | None = None) -> None:
        self._data = memoryview(data)
        self._version = version

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def version(self) -> Hashable | None:
        return self._version

    def read(self, start: int, stop: int) -> Buffer:
        return self._data[start:stop]


class Writer(ABC):
    """The next version of one object. Nobody sees it before `commit`; leaving the `with` block aborts it.

    Many may be open at once, and one may pass from thread to thread, but calls on it never overlap.
    """

    @abstractmethod
    def previous(self) -> Reader:
        """Open the version being replaced, as `Store.open` would; the caller closes it.

        Called before the first `append`, or never. From here on no other writer comes between: either
        the store keeps them out, or `commit` raises `Conflict`.
        """

    def expect(self, nbytes: int) -> None:  # noqa: B027
        """A hint, before the first `append`: the object will be at most about this long."""

    @abstractmethod
    def append(self, buffers: Sequence[Buffer]) -> None:
        """Add bytes at the end. The caller may reuse the buffers as soon as this returns."""

    @abstractmethod
    def commit(self, head: Buffer = b"") -> None:
        """Replace the object atomically. `head` is its first bytes, of the length given to `Store.begin`."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the object instead. After `previous`, only where `Store.removes_safely`."""

    @abstractmethod
    def abort(self) -> None:
        """Leave the object as it was. Does nothing after `commit`, `remove` or `abort`."""

    def conclude(self, pieces: Pieces | None) -> None:
        """Commit a whole object, or for None remove it."""
        if pieces is None:
            return self.remove()
        self.append(pieces)
        return self.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()


def _read_ranges(readers: Sequence[Reader], starts: list[int], lengths: list[int], room: memoryview) -> bool:
    done = first = 0
    for after, (reader, start, length) in enumerate(zip(readers, starts, lengths, strict=True), 1):
        if after < len(readers) and readers[after] is reader and starts[after] == start + length:
            continue  # One call takes both.
        out = room[done : done + start + length - starts[first]]
        if reader.read_into(starts[first], out) != len(out):
            return False
        done, first = done + len(out), after
    return True


class JointRequest(NamedTuple):
    """One request for several whole objects. `fetch` gives them all, or for any reason none."""

    keys: list[str]
    fetch: Callable[[], Sequence[Buffer]]


class Store(ABC):
    """Where the objects of a hierarchy are kept. Callers check `read_only` before they change anything."""

    read_only: bool = False
    # Requests wait on a round trip: keep many in flight, and prefer few large ones.
    remote: bool = False
    # An open object holds no memory, and reading it in parts is as cheap and as safe as reading it whole.
    reads_freely: bool = False
    # `Writer.remove` is as safe against other writers as `Writer.commit`.
    removes_safely: bool = True
    # Listing a folder passes over nothing that lies outside it.
    lists_by_folder: bool = False
    # An empty object may be a console's mark of a folder, which no delete reaches.
    keeps_folder_marks: bool = False
    # How many keys `delete_many` needs to be at its fastest.
    deleted_together: int = 1
    # It shows nothing before a commit of its own, and takes only metadata and chunks inside the stored shape.
    transactional: bool = False
    # Another cause that the store has seen signs of, to end a message that calls an object damaged.
    suspicion: str = ""
    _origin: Any = None

    @abstractmethod
    def url(self, key: str = "") -> str:
        """Names the key in messages and caches: the same for two stores on the same data, and no secrets."""

    @abstractmethod
    def open(self, key: str, version: Hashable | None = None) -> Reader:
        """Open the current version, or raise `Missing` (a remote store or an adapter: at the first read).

        A remote reader given `version` reports it as its own and reads only that, or raises `Conflict`.
        Other stores ignore it, so callers compare `Reader.version`.
        """

    @abstractmethod
    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        """Start a new version, whose first `head` bytes are given last, to `commit`."""

    @abstractmethod
    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        """The key, relative to `prefix`, and the size of each object below it, in any order."""

    @abstractmethod
    def children(self, prefix: str) -> Iterator[str]:
        """The names of the objects and folders directly below `prefix`, in any order."""

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        """A whole object, or None if absent. One longer than `limit` may come cut to `limit + 1` bytes."""
        try:
            with self.open(key) as reader:
                return reader.read_all() if limit is None or self.remote else reader.read(0, limit + 1)
        except Missing:
            return None

    def get_many(
        self, keys: Sequence[str], limit: int | None = None, room: memoryview = NO_ROOM
    ) -> Sequence[Buffer | None]:
        """`get` for each key, on the caller's thread.

        A store may put objects in `room`, in the order of the keys, none later than at its equal share.
        """
        return [self.get(key, limit) for key in keys]

    def joint_requests(self, keys: Sequence[str], limit: int) -> list[JointRequest]:
        """A shortcut for objects, of at most `limit` bytes, that lie close together in one file."""
        return []

    def known_absent(self, keys: Sequence[str]) -> set[str]:
        """Keys that hold no object, where that can be told more quickly than by reading or deleting them."""
        return set()

    def plan_ranges(
        self, readers: Sequence[Reader], starts: list[int], lengths: list[int]
    ) -> Callable[[memoryview], bool]:
        """A function that reads the ranges end to end into their room; False if an object ends too soon."""
        quick = self._plan_ranges_quickly(readers, starts, lengths)
        return lambda room: quick(room) or _read_ranges(readers, starts, lengths, room)

    def _plan_ranges_quickly(
        self, readers: Sequence[Reader], starts: list[int], lengths: list[int]
    ) -> Callable[[memoryview], bool]:
        """A shortcut for `plan_ranges`, which may give False for any reason."""
        return lambda room: False

    def put(self, key: str, buffers: Sequence[Buffer], settings: Settings) -> None:
        """Replace an object, whatever it held."""
        with self.begin(key, settings) as writer:
            writer.append(buffers)
            writer.commit()

    def put_first(self, chunks: Mapping[str, Pieces], settings: Settings) -> list[str]:
        """A shortcut for `swap` from absence, in folders that are absent too. Returns the keys done."""
        return []

    def put_together(
        self,
        objects: Mapping[str, Pieces | None],
        settings: Settings,
        expected: Contents,
        may_replace: Callable[[], bool] | None = None,
    ) -> list[str]:
        """A shortcut for `put` or `delete`, or for `swap` of the keys in `expected`. Returns the keys done.

        It never waits. `may_replace` is asked once objects that may exist are locked.
        """
        return []

    def is_idle(self, key: str) -> bool:
        """Whether it is certain that no writer, in any process, holds the key's lock."""
        return False

    def _require_reachable(self, path: str) -> None:  # noqa: B027
        """For a node's path that goes beyond ASCII."""

    def stalls(self, key: str, settings: Settings) -> bool:
        """Whether a thread that stores this object is likely to spend much of its time waiting for a disk."""
        return False

    def swap(self, key: str, before: Buffer | None, after: Pieces | None, settings: Settings) -> bool:
        """Replace an object if it still holds `before`, where None is absence. Not for remote stores."""
        with self.begin(key, settings) as writer:
            try:
                with writer.previous() as reader:
                    found = reader.read(0, len(before or b"") + 1)
            except Missing:
                found = None
            if not same_bytes(found, before):
                return False
            writer.conclude(after)
        return True

    def delete(self, key: str, settings: Settings) -> None:
        """Remove an object if it is there."""
        with self.begin(key, settings) as writer:
            writer.remove()

    def delete_many(self, keys: Sequence[str], settings: Settings) -> None:
        """`delete` for each key, in any order, on the caller's thread."""
        for key in keys:
            self.delete(key, settings)

    def delete_below(self, prefix: str, settings: Settings) -> None:
        """Remove everything below `prefix`."""
        names = {name for name, _ in self.walk(prefix)}
        # Metadata goes last, so that what an interruption leaves is still a node, and can be overwritten.
        for group in (names - MARKER_NAMES, names & MARKER_NAMES):
            if group:
                self._clear([join(prefix, name) for name in group], settings)

    def _clear(self, keys: Sequence[str], settings: Settings) -> None:
        """`delete_many`, for keys whose writers need not be waited for."""
        self.delete_many(keys, settings)

    @property
    def origin(self) -> Any:
        """What `Array.store` returns: the user's own object, where this store only adapts one."""
        return self if self._origin is None else self._origin

    def safest(self) -> Store:
        """This store, or one on the same data that is also safe between processes."""
        return self

    def with_read_only(self, read_only: bool = False) -> Self:
        """The same data, opened for reading only or for writing too."""
        twin = copy.copy(self)
        twin.read_only = read_only
        return twin

    def close(self) -> None:  # noqa: B027
        """Finish pending work and release what the store holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and type(other) is type(self) and other.url() == self.url()

    def __hash__(self) -> int:
        return hash(self.url())

    def __str__(self) -> str:
        return self.url()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url()!r})"
