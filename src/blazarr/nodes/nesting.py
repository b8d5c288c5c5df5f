"""v2 arrays whose chunks are nested (`0/0`) although their metadata names no separator.

zarr-python 2's NestedDirectoryStore and early bioformats2raw wrote these. Taken at their word, they would
read as all fill. A store nearby is looked at on opening. A remote one would pay a round trip for each array,
and may not be able to list, so there the question waits for a chunk that is absent or is to be written.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import Engine
from blazarr.errors import MetadataValidationError, StorageError
from blazarr.format import METADATA_LIMIT, ArrayMetadata, KeyEncoding, NodeMetadata, load_json
from blazarr.storage.base import JointRequest, Missing, Reader, Store, Unlistable, Writer
from blazarr.storage.locks import lock_named
from blazarr.storage.path import StorePath

M = TypeVar("M", bound=NodeMetadata)
T = TypeVar("T")

_FLAT, _NESTED = KeyEncoding("v2", "."), KeyEncoding("v2", "/")


def as_laid_out(at: StorePath, metadata: M) -> M | ArrayMetadata:
    """The metadata, with the separator "/" if it names none and a store nearby has the chunks nested."""
    if at.store.remote or not isinstance(metadata, ArrayMetadata) or not _is_in_doubt(metadata):
        return metadata
    if (_stated_separator(at) or _listed_separator(at, metadata.ndim)) == ".":
        return metadata
    documents = metadata.documents()
    documents[".zarray"] = documents[".zarray"] | {"dimension_separator": "/"}
    return ArrayMetadata(documents, str(at))


def engine_for(at: StorePath, metadata: ArrayMetadata) -> Engine:
    """The engine of an existing array. On a remote store it finds the chunks under either separator."""
    if at.store.remote and _is_in_doubt(metadata):
        at = StorePath(_FlatView(at, metadata.ndim), at.path)
    return Engine(at, metadata)


def _is_in_doubt(metadata: ArrayMetadata) -> bool:
    if metadata.zarr_format != 2 or metadata.ndim < 2:
        return False
    return not metadata.documents()[".zarray"].get("dimension_separator")


def _stated_separator(at: StorePath) -> str | None:
    """The stored document may say more than a consolidated copy, or than zarr-python passes on."""
    with suppress(MetadataValidationError, PermissionError):
        if data := at.store.get(at.key(".zarray"), METADATA_LIMIT):
            stated = load_json(data, str(at)).get("dimension_separator")
            return stated if stated in (".", "/") else None
    return None


def _listed_separator(at: StorePath, ndim: int) -> str:
    """One flat key settles it, so an ordinary array is not listed."""
    folders = []
    # If the first chunk is bad, the listing decides, and a read reports it.
    with (
        suppress(Missing, PermissionError, StorageError),
        at.store.open(at.key(".".join("0" * ndim))) as first,
    ):
        if first.size:  # Some stores would give all of it to a `get`.
            return "."
    try:
        for name in at.store.children(at.path):
            if _FLAT.parse(name, ndim):
                return "."
            if name.isdecimal():
                folders.append(name)
    except (PermissionError, Unlistable):  # Using an array needs no listing.
        return "."
    keys = (f"{name}/{key}" for name in folders for key, _ in at.store.walk(at.key(name)))
    return "/" if any(_NESTED.parse(key, ndim) for key in keys) else "."


class _FlatView(Store):
    """A remote store in which one array's chunks have flat keys, however they are stored.

    Until a chunk has been found, one that is absent under its flat key is asked for under its nested one.
    """

    remote = True

    def __init__(self, at: StorePath, ndim: int) -> None:
        self._at, self._store, self._ndim = at, at.store, ndim
        self.read_only, self.removes_safely = at.store.read_only, at.store.removes_safely
        self._separator: str | None = None
        self._has_asked = False

    def _nested(self, key: str) -> str:
        name = key.rpartition("/")[2]
        return self._at.key(name.replace(".", "/")) if _FLAT.parse(name, self._ndim) else key

    def _stored(self, key: str) -> str:
        return self._nested(key) if self._separator == "/" else key

    def _settle(self, *, by_listing: bool) -> None:
        if self._separator is None:
            with lock_named((_FlatView, id(self))):
                if not self._has_asked:
                    self._separator, self._has_asked = _stated_separator(self._at) or self._separator, True
                if by_listing and self._separator is None:
                    self._separator = _listed_separator(self._at, self._ndim)

    def _find(self, key: str, fetch: Callable[[str], T]) -> T:
        """`fetch` of the key as it is stored. That raises `Missing` for an absent one."""
        if self._separator is not None or self._nested(key) == key:
            return fetch(self._stored(key))
        try:
            found, separator = fetch(key), "."
        except Missing:
            self._settle(by_listing=False)
            if self._separator == ".":
                raise
            found, separator = fetch(self._nested(key)), "/"
        self._separator = self._separator or separator
        return found

    def url(self, key: str = "") -> str:
        return self._store.url(key)

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        if self._separator is not None:
            return self._store.open(self._stored(key), version)
        return _EitherReader(self, key)

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        def fetch(stored: str) -> Buffer:
            if (data := self._store.get(stored, limit)) is None:
                raise Missing(stored)
            return data

        with suppress(Missing):
            return self._find(key, fetch)
        return None

    def joint_requests(self, keys: Sequence[str], limit: int) -> list[JointRequest]:
        return [] if self._separator == "/" else self._store.joint_requests(keys, limit)

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        self._settle(by_listing=True)
        return self._store.begin(self._stored(key), settings, head)

    def put(self, key: str, buffers: Sequence[Buffer], settings: Settings) -> None:
        self._settle(by_listing=True)
        self._store.put(self._stored(key), buffers, settings)

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        sizes = dict(self._store.walk(prefix))
        nested = [key for key in sizes if _NESTED.parse(key, self._ndim)]
        if nested:
            self._settle(by_listing=True)
        if self._separator == "/":
            return ((key.replace("/", "."), sizes[key]) for key in nested)
        return iter(sizes.items())

    def children(self, prefix: str) -> Iterator[str]:
        return self._store.children(prefix)


class _EitherReader(Reader):
    """A reader for each key that a chunk may have. A remote one costs nothing until it is read."""

    def __init__(self, view: _FlatView, key: str) -> None:
        self._view, self._key = view, key
        self._readers = {stored: view._store.open(stored) for stored in (key, view._nested(key))}

    def _use(self, call: Callable[[Reader], T]) -> T:
        return self._view._find(self._key, lambda stored: call(self._readers[stored]))

    @property
    def size(self) -> int:
        return self._use(lambda reader: reader.size)

    def read(self, start: int, stop: int) -> Buffer:
        return self._use(lambda reader: reader.read(start, stop))

    def read_into(self, start: int, out: memoryview) -> int:
        return self._use(lambda reader: reader.read_into(start, out))

    def read_all(self) -> Buffer:
        return self._use(lambda reader: reader.read_all())

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()
