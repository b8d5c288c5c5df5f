"""Objects as the files of an fsspec filesystem."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Self, TypeVar

from blazarr.buffers import NO_ROOM, Buffer
from blazarr.cancellation import stop_if_cancelled
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.format.keys import DOCUMENT_NAMES
from blazarr.storage import forks, references, remote
from blazarr.storage.adapter import Adapter
from blazarr.storage.base import JointRequest, Store, Unlistable
from blazarr.storage.filesystems import (
    ONE_AT_A_TIME,
    for_pickling,
    for_this_process,
    for_threads,
    has_references,
    is_plain_local,
    own_places,
    protocol_of,
    protocols_in,
    recipe_of,
    turn_at,
    web_behind_cache,
    without_folders,
)
from blazarr.storage.identity import identity_of
from blazarr.storage.listing import below, join, stays_inside
from blazarr.storage.local import LocalStore
from blazarr.storage.locks import lock_named

T = TypeVar("T")
Exceptions = tuple[type[Exception], ...]

_ABSENT: Exceptions = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_DELETES_QUEUED = 1024


def _under(root: str, key: str) -> str:
    """A filesystem's own root, such as "/" or "memory://", already ends in a slash."""
    return root + key if root.endswith("/") else join(root, key)


def _remove_empty_folders(top: str, fs: Any) -> None:
    """`rm` would take the name for a pattern, and delete what that matches."""
    fs.invalidate_cache()
    if fs.info(top).get("islink"):
        fs.rm_file(top)
        return
    for folder in sorted(fs.find(top, withdirs=True), reverse=True):
        fs.rmdir(folder)


def _cached_copy(fs: Any, file: str) -> str | None:
    """Where a cache of whole files keeps this one."""
    found = fs._check_file(file) if protocol_of(fs) in ("simplecache", "filecache") else None
    return found[1] if isinstance(found, tuple) else found or None


def _drop_cached_copy(fs: Any, file: str) -> None:
    """fsspec's caches would go on serving a file that was deleted or replaced."""
    if has_references(fs):
        references.forget_listing(fs)
    if hasattr(fs, "pop_from_cache"):
        fs.pop_from_cache(file)
        if copy := _cached_copy(fs, file):  # simplecache keeps no list to pop from
            with suppress(FileNotFoundError):
                os.remove(copy)


class FsspecStore(Adapter):
    """Keeps objects below `path` in the fsspec filesystem `fs`. `allowed_exceptions` mean "absent"."""

    def __init__(
        self, fs: Any, read_only: bool = False, path: str = "/", allowed_exceptions: Exceptions = _ABSENT
    ) -> None:
        if not hasattr(fs, "cat_file"):
            raise TypeError(f"fs must be an fsspec filesystem, not {type(fs).__name__}")
        self._fs, self._process = for_threads(fs), os.getpid()
        forks.keep_in_children(self._fs)
        self.read_only = read_only
        self.allowed_exceptions = tuple(allowed_exceptions)
        self._protocol = protocol = protocol_of(self._fs)
        self.path: str = self._fs._strip_protocol(os.fspath(path)).rstrip("/") or self._fs.root_marker
        layers = protocols_in(self._fs)
        is_nearby = protocol in ("memory", "file") or layers == {"reference", "file"}
        self.remote = not is_nearby and ONE_AT_A_TIME.isdisjoint(layers)
        self._isolated = protocol in ("memory", "reference", "tar", "zip")
        self._secrets = tuple(remote.secrets_in(self._fs.storage_options))
        self._name = remote.scrub(url := self.path if "://" in self.path else f"{protocol}://{self.path}")
        # The options can choose the data, as a server's address or a file of references does.
        if (options := recipe_of(self._fs)) != ((), {}):
            self._name = f"{remote.fingerprint(options)}::{self._name}"
        if remote.scrub(url) != url:  # So can a query, which is not shown.
            self._name = f"{remote.fingerprint(url)}::{self._name}"
        self._identities = list(map(identity_of, own_places(fs)))
        self._name = "::".join([*(identity.name for identity in self._identities), self._name])

    @classmethod
    def from_url(
        cls,
        url: str,
        storage_options: Mapping[str, Any] | None = None,
        read_only: bool = False,
        allowed_exceptions: Exceptions = _ABSENT,
    ) -> Self:
        """The store at any URL that fsspec knows."""
        try:
            from fsspec import core
        except ImportError:
            raise ImportError(f"{remote.scrub(url)} needs fsspec: pip install 'blazarr[fsspec]'") from None
        try:
            fs, path = core.url_to_fs(url, **for_threads(dict(storage_options or {})))
        except Exception as error:  # An archive is opened here, and fsspec names it with all its secrets.
            cause = remote.scrub(str(error), remote.secrets_in(storage_options))
            if isinstance(error, FileNotFoundError):
                raise FileNotFoundError(f"cannot open {remote.scrub(url)}: {cause} was not found") from None
            if cause != str(error):
                raise StorageError(f"cannot open {remote.scrub(url)}: {cause}") from None
            raise
        return cls(fs, read_only, path, allowed_exceptions)

    @classmethod
    def from_mapper(
        cls, fs_map: Any, read_only: bool = False, allowed_exceptions: Exceptions = _ABSENT
    ) -> Self:
        """The store behind an `FSMap`."""
        return cls(fs_map.fs, read_only, fs_map.root, allowed_exceptions)

    @classmethod
    def from_upath(
        cls, upath: Any, read_only: bool = False, allowed_exceptions: Exceptions = _ABSENT
    ) -> Self:
        """The store at a `UPath`."""
        return cls(upath.fs, read_only, upath.path, allowed_exceptions)

    @property
    def fs(self) -> Any:
        """The filesystem. A forked child gets its own, since it cannot share connections."""
        if self._process == os.getpid():
            return self._fs
        with lock_named((FsspecStore, id(self))):  # One thread makes it for all.
            if self._process != os.getpid():
                self._fs, self._process = for_this_process(self._fs), os.getpid()
                forks.keep_in_children(self._fs)
        return self._fs

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fs": for_pickling(self._fs), "_identities": []}

    def safest(self) -> Store:
        fs, path = without_folders(self._fs, self.path)
        if type(self) is not FsspecStore or not is_plain_local(fs):
            return self
        directory = LocalStore(path or "/", read_only=self.read_only)
        directory._origin = self.origin
        return directory

    def url(self, key: str = "") -> str:
        return _under(self._name, key)

    def _file(self, key: str) -> str:
        return _under(self.path, key)

    def _lock_name(self, key: str) -> Hashable:
        fs, file = without_folders(self._fs, self._file(key))
        return protocol_of(fs), file

    def _unless_absent(self, call: Callable[[Any], T]) -> T | None:
        with turn_at(self.fs), suppress(*self.allowed_exceptions):
            try:
                return call(self.fs)
            except KeyError:
                # Their word for an absent entry.
                if {"zip", "tar"}.isdisjoint(protocols_in(self.fs)):
                    raise
        return None

    def _read(self, key: str, span: tuple[int, int] | None) -> Buffer | None:
        bounds = {"start": span[0], "end": span[1]} if span else {}
        data = self._unless_absent(lambda fs: fs.cat_file(self._file(key), **bounds))
        if data is None:
            return self._read_past_cache(key, bounds)
        return references.cut(self.fs, self._file(key), data, span) if self._protocol == "reference" else data

    def _read_past_cache(self, key: str, bounds: dict[str, int]) -> Buffer | None:
        """A cache reports every failure of a web server as absence."""
        fs, file = without_folders(self.fs, self._file(key))
        if (web := web_behind_cache(fs)) is None:
            return None
        try:
            return self._unless_absent(lambda _: web.cat_file(file, **bounds))
        except Exception as error:
            # A bucket that may not be listed answers 403 for an absent key. And what is cached must still
            # open offline, though most documents that are looked for are absent.
            status = getattr(error, "status", None)
            if status == 403 or (status is None and key.rpartition("/")[2] in DOCUMENT_NAMES):
                return None
            raise

    def get_many(
        self, keys: Sequence[str], limit: int | None = None, room: memoryview = NO_ROOM
    ) -> Sequence[Buffer | None]:
        if self._protocol != "reference" or self.remote or limit is None:
            return super().get_many(keys, limit, room)
        with turn_at(self.fs):
            found = references.read_local(self.fs, {key: self._file(key) for key in keys}, limit)
        return [found.get(key) or self.get(key, limit) for key in keys]

    def joint_requests(self, keys: Sequence[str], limit: int) -> list[JointRequest]:
        if self._protocol != "reference":
            return []
        with turn_at(self.fs):
            return references.joint_requests(self.fs, {key: self._file(key) for key in keys}, limit)

    def _size(self, key: str) -> int | None:
        if self._protocol == "reference":
            with turn_at(self.fs):
                return references.size_of(self.fs, self._file(key))
        with turn_at(self.fs):
            if copy := _cached_copy(*without_folders(self.fs, self._file(key))):  # It may be out of date.
                return os.path.getsize(copy)
        self.fs.invalidate_cache(self._file(key))
        info = self._unless_absent(lambda fs: fs.info(self._file(key)))
        return info["size"] if info and info["type"] == "file" and not info.get("islink") else None

    def _write(self, key: str, data: bytes | None) -> None:
        file = self._file(key)
        with self._turn_at_names(), turn_at(self.fs):
            if data is None:
                self._unless_absent(lambda fs: fs.rm_file(file))
            else:
                self._put(file, data)
            _drop_cached_copy(*without_folders(self.fs, file))

    def _turn_at_names(self) -> AbstractContextManager[Any]:
        """The first to list references makes a listing of all, which others would see unfinished."""
        return lock_named(references) if "reference" in protocols_in(self.fs) else nullcontext()

    def _put(self, file: str, data: bytes) -> None:
        try:
            self.fs.pipe_file(file, data)
        except Exception as error:
            # FTP has one error for every refusal.
            if not (isinstance(error, FileNotFoundError) or "ftp" in protocols_in(self.fs)):
                raise
            self.fs.makedirs(file.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(file, data)

    def _list(self, prefix: str, call: Callable[[Any, str], list[dict[str, Any]]]) -> dict[str, int]:
        folder = self._file(prefix)
        if self._protocol in ("http", "https"):
            raise Unlistable(f"cannot list {self.url(prefix)}: HTTP has no listing")
        self.fs.invalidate_cache()
        with self._turn_at_names():
            infos = self._attempt("list", prefix, lambda: self._unless_absent(lambda fs: call(fs, folder)))
        sizes = {info["name"].strip("/"): info.get("size") or 0 for info in infos or ()}
        folder = folder.strip("/")
        return {name: sizes[join(folder, name)] for name in below(sizes, folder) if stays_inside(name)}

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        def files(fs: Any, folder: str) -> list[dict[str, Any]]:
            return [info for info in fs.find(folder, detail=True).values() if info["type"] != "directory"]

        return iter(self._list(prefix, files).items())

    def children(self, prefix: str) -> Iterator[str]:
        return iter(self._list(prefix, lambda fs, folder: list(fs.ls(folder, detail=True))))

    def _clear(self, keys: Sequence[str], settings: Settings) -> None:
        """On threads, since fsspec's own bulk delete takes names for patterns."""
        width = min(settings.concurrency, len(keys))
        if not self.remote or width == 1:
            super()._clear(keys, settings)
            return
        delete = partial(self.delete, settings=settings)
        with ThreadPoolExecutor(width, "blazarr-delete") as threads:
            for start in range(0, len(keys), _DELETES_QUEUED):
                stop_if_cancelled()
                list(threads.map(delete, keys[start : start + _DELETES_QUEUED]))

    def delete_below(self, prefix: str, settings: Settings) -> None:
        super().delete_below(prefix, settings)
        if prefix and self._protocol in ("file", "sftp", "ftp", "hdfs", "smb"):  # They have real folders.
            remove = partial(_remove_empty_folders, self._file(prefix))
            self._attempt("delete", prefix, lambda: self._unless_absent(remove))
