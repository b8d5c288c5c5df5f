"""From what users pass as `store` to a store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

from blazarr import storage
from blazarr.errors import ReadOnlyError
from blazarr.format import normalize_path
from blazarr.storage import descriptors, windows
from blazarr.storage.base import Store
from blazarr.storage.listing import join
from blazarr.storage.local import LocalStore, absolute, stands_for_url
from blazarr.storage.memory import MemoryStore
from blazarr.storage.path import StorePath
from blazarr.storage.subclasses import check_overrides
from blazarr.storage.zip import ZipStore

_MODES = (None, "r", "r+", "a", "w", "w-")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+)(?:://|::(?=.*://))")
# fsspec lets a chain end in a plain path, and a file URL may leave out its host.
_SHORT_URL = re.compile(r"((?:zip|tar|simplecache|filecache|blockcache)(?=::)|file(?=:/))")
# Of a share, unless a relative path starts so.
_HOST = re.compile(r"file://(?!localhost/)(\w[^/:]+)/.")
# Any other "::" is part of a name.
_CHAIN = re.compile(r"^[\w+.-]+::|::\w+://")


def resolve(
    store_like: Any,
    path: str | None = None,
    *,
    mode: str | None,
    storage_options: Mapping[str, Any] | None = None,
) -> StorePath:
    """The place that `store_like` and `path` name. Nothing is created or deleted.

    Mode "r" gives a read-only store, and None leaves a store as it is. The others need a writable one,
    except "a", which may still find something to read.
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be 'r', 'r+', 'a', 'w' or 'w-', not {mode!r}")
    descriptors.occupy_standard()
    path = normalize_path(path)
    url = (_URL.match(store_like) or _SHORT_URL.match(store_like)) if isinstance(store_like, str) else None
    if url and (url[1].lower() != "file" or _CHAIN.search(store_like)):
        store, root = _from_url(store_like, url[1].lower(), dict(storage_options or {})), ""
    elif storage_options:
        raise TypeError("'storage_options' was given, but it applies only to a store given as a remote URL")
    else:
        store, root = _from_object(file_path(store_like) if url else store_like)
    check_overrides(type(store))
    store, path = store.safest(), join(root, path)
    if isinstance(store, ZipStore):
        path = store._locate(path)
    if mode == "r" and not store.read_only:
        store = store.with_read_only(True)
    elif store.read_only and mode in ("r+", "w", "w-"):
        raise ReadOnlyError(f"{store.url()} is read-only, but mode is {mode!r}")
    return StorePath(store, path)


def file_path(url: str) -> str:
    from urllib.parse import unquote

    path = url[len("file:") :].removeprefix("//")
    if path.startswith("localhost/"):
        path = path.removeprefix("localhost")
    if windows.IS_WINDOWS and re.match("/[A-Za-z]:", path):
        path = path[1:]
    elif windows.IS_WINDOWS and (host := _HOST.match(url)) and not os.path.exists(host[1]):
        path = f"//{path}"
    # `Path.as_uri` quotes, and an f-string does not.
    if os.path.exists(unquote(path)) and not os.path.exists(path):
        return unquote(path)
    to_last_escape = re.match(r".*%[^/]*", path)
    return path if to_last_escape and os.path.exists(to_last_escape[0]) else unquote(path)


def _from_path(path: str | os.PathLike[str]) -> tuple[Store, str]:
    if stands_for_url(path) and os.path.isfile(path):
        return ZipStore(path), ""
    text = absolute(path, "store")
    for suffix in re.finditer(r"\.(?:(zip)|ozx)(?=/|$)", text, re.IGNORECASE):
        archive, inside = text[: suffix.end()], text[suffix.end() + 1 :]
        # OME-Zarr's zip files have rules of their own, so none is begun here.
        if not os.path.isdir(archive) if suffix[1] and not inside else os.path.isfile(archive):
            return ZipStore(archive, mode="a"), inside
    return LocalStore(text), ""


def _from_object(source: Any) -> tuple[Store, str]:
    if isinstance(source, Store):
        return source, ""
    if isinstance(source, StorePath):
        return source.store, source.path
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "zarr" in packages and hasattr(source, "supports_listing"):
        from blazarr.storage.zarr_store import adapt

        return adapt(source), ""
    if "zarr" in packages and type(source).__name__ == "StorePath":
        return _from_object(source.store)[0], source.path
    if "obstore" in packages and hasattr(source, "list_with_delimiter"):
        return from_obstore(source), ""
    if "fsspec" in packages and hasattr(source, "root"):
        return _from_filesystem(source.fs, source.root)
    if "upath" in packages:
        return _from_filesystem(source.fs, source.path)
    if isinstance(source, str | os.PathLike):
        return _from_path(source)
    if source is None or isinstance(source, MutableMapping):
        return MemoryStore(source), ""
    raise TypeError(
        f"a store must be a path, a URL, a dict, None, a Store or a StorePath, not {type(source).__name__}"
    )


def foreign_directory(path: str | os.PathLike[str], *, read_only: bool = False) -> Store:
    """zarr-python and obstore take "~" for an ordinary folder, so data of theirs may be in one."""
    return LocalStore(os.path.join(os.curdir, path) if os.path.exists(path) else path, read_only=read_only)


def from_obstore(source: Any) -> Store:
    # Its local store has no conditional puts, and blazarr's has locks.
    is_local = type(source).__name__ == "LocalStore"
    return foreign_directory(source.prefix or "/") if is_local else storage.ObjectStore(source)


def _from_filesystem(fs: Any, root: str) -> tuple[Store, str]:
    from blazarr.storage.filesystems import is_plain_local

    return _from_path(root) if is_plain_local(fs) else (storage.FsspecStore(fs, path=root), "")


def _from_url(url: str, scheme: str, options: dict[str, Any]) -> Store:
    from blazarr.storage.cloud_options import KINDS

    chained = _CHAIN.search(url)
    if scheme in ("http", "https") and not chained:
        from blazarr.storage.http import HTTPStore

        return HTTPStore(url, options)
    if scheme in KINDS and not chained:
        return storage.ObjectStore.from_url(url, options)
    return storage.FsspecStore.from_url(url, options)
