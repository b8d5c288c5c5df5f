"""What fsspec's filesystems, and those that they wrap, need in order to serve threads and forked children."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from blazarr.errors import StorageError
from blazarr.storage import forks
from blazarr.storage.locks import lock_named

ARCHIVES = {"tar", "zip", "libarchive"}
# They share one file position, one connection or one list of cached files among all callers.
ONE_AT_A_TIME = {*ARCHIVES, "ftp", "sftp", "filecache"}
# The modules of those whose data is on a server.
_CLIENTS = ("fsspec.implementations.http", "s3fs.", "gcsfs.", "adlfs.", "obstore.")
_LOOP_OPTIONS = {"asynchronous", "loop"}
_UNSHARED = {"skip_instance_cache": True}


def _is_cache(fs: Any) -> bool:
    return type(fs).__module__ == "fsspec.implementations.cached"


def protocol_of(fs: Any) -> str:
    # In older releases of fsspec, a cache answers with the protocol of what it caches.
    names = (type(fs) if _is_cache(fs) else fs).protocol
    return str(names if isinstance(names, str) else names[0])


def _is_filesystem(value: Any) -> bool:
    return hasattr(value, "cat_file") and hasattr(value, "storage_options")


def _layers(fs: Any) -> Iterator[Any]:
    """A filesystem, and those behind it if it is a folder, a cache, an async wrapper or references."""
    yield fs
    own = object.__getattribute__(fs, "__dict__")  # `vars` of a cache gives those of another object
    for inner in (own.get("fs"), own.get("sync_fs"), *own.get("fss", {}).values()):
        if _is_filesystem(inner):
            yield from _layers(inner)


def protocols_in(fs: Any) -> set[str]:
    return set(map(protocol_of, _layers(fs)))


def has_references(fs: Any) -> bool:
    """A wrapper may answer with the protocol of what it wraps."""
    return protocol_of(fs) == "reference" and hasattr(fs, "references")


def is_stock(fs: Any) -> bool:
    """Any other class may store other bytes than it is given, or keep them in the object."""
    return type(fs).__module__.startswith(("fsspec.", *_CLIENTS))


def is_plain_local(fs: Any) -> bool:
    """A subclass may store other bytes than it is given."""
    return type(fs).__module__ == "fsspec.implementations.local"


def without_folders(fs: Any, path: str) -> tuple[Any, str]:
    """The same place, on the filesystem that any `DirFileSystem` stands for."""
    while type(fs).__module__ == "fsspec.implementations.dirfs":
        fs, path = fs.fs, fs._join(path)
    return fs, path


def web_behind_cache(fs: Any) -> Any:
    """The HTTP filesystem that a cache stands for, if that is what this is."""
    *caches, last = _layers(fs)
    return last if caches and all(map(_is_cache, caches)) and protocol_of(last) in ("http", "https") else None


def turn_at(fs: Any) -> AbstractContextManager[Any]:
    """Holds whatever in the filesystem serves one thread at a time. Two archives may be on one open file."""
    shared = [getattr(layer, "fo", layer) for layer in _layers(fs) if protocol_of(layer) in ONE_AT_A_TIME]
    locks = [lock_named((turn_at, identity)) for identity in sorted(set(map(id, shared)))]
    if len(locks) == 1:
        return locks[0]  # which Ctrl-C cannot leave held, as it can a stack
    held = ExitStack()
    for lock in locks:
        held.enter_context(lock)
    return held


def for_threads(value: Any) -> Any:
    """A filesystem or its options, without the `asynchronous=True` that zarr-python asks for."""
    if hasattr(value, "sync_fs") and is_stock(value):
        return value.sync_fs
    if getattr(value, "asynchronous", False) and getattr(value, "async_impl", False):
        arguments = [for_threads(item) if _is_filesystem(item) else item for item in value.storage_args]
        options = for_threads(value.storage_options)
        if has_references(value):
            return _with_references_of(value, arguments, options)
        if _may_hold_data(value):
            return _calling(value, arguments, options)
        return type(value)(*arguments, **options)
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if name not in _LOOP_OPTIONS}
        return {name: item if name == "fo" else for_threads(item) for name, item in kept.items()}
    return value


def _has_arguments(fs: Any) -> bool:
    return bool(fs.storage_args or fs.storage_options.keys() - _LOOP_OPTIONS)


def _may_hold_data(fs: Any) -> bool:
    """By `cachable`, a class says that its arguments name the data."""
    is_client = any(kind.__module__.startswith(_CLIENTS) for kind in type(fs).__mro__)
    return not (is_stock(fs) or is_client or (fs.cachable and _has_arguments(fs)))


def own_places(fs: Any) -> list[Any]:
    """The layers whose arguments name no data, so that only the object tells them from others."""

    def began_empty(layer: Any) -> bool:
        if not has_references(layer):
            return _may_hold_data(layer) and not (layer.cachable or _has_arguments(layer))
        given = layer.storage_args[0] if layer.storage_args else layer.storage_options.get("fo")
        return isinstance(given, dict) and not (given.get("refs", given) or given.get("gen"))

    return list(filter(began_empty, _layers(fs)))


def _calling(fs: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    """A twin that leaves the work to `fs`, whose connections belong to zarr-python's loop if to any."""
    from fsspec import asyn

    of_zarr = sys.modules.get("zarr.core.sync")

    def call(method: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
        if of_zarr:
            return of_zarr.sync(method(*given, **keywords))
        return asyn.sync(asyn.get_loop(), method, *given, **keywords)

    twin = type(fs)(*arguments, **options | _UNSHARED)
    twin.invalidate_cache = fs.invalidate_cache
    for name in ("cat_file", "pipe_file", "rm_file", "info", "ls", "find", "makedirs"):
        setattr(twin, name, partial(call, getattr(fs, f"_{name}")))
    return twin


def _with_references_of(fs: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    """What was written to references is held by the object alone, as is their listing."""
    twin = type(fs)(*arguments, **options | _UNSHARED)
    twin.references, twin.ls, twin.find = fs.references, fs.ls, fs.find
    return twin


def recipe_of(fs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that make it again, in any working directory."""
    arguments, options = fs.storage_args, fs.storage_options
    opened = getattr(fs, "of", None) if protocol_of(fs) in ARCHIVES else None
    given = arguments[0] if arguments else options.get("fo")
    is_relative = isinstance(given, str) and not os.path.isabs(given)
    if is_relative and opened is not None and is_plain_local(getattr(opened, "fs", None)):
        return ((opened.path, *arguments[1:]), options) if arguments else ((), options | {"fo": opened.path})
    return arguments, options


def for_pickling(fs: Any) -> Any:
    require_reopenable(fs)
    arguments, options = recipe_of(fs)
    as_made = (arguments, options) == (fs.storage_args, fs.storage_options)
    return fs if as_made else type(fs)(*arguments, **options)


def require_reopenable(fs: Any) -> None:
    """Opening a zip file for writing once more would empty it."""
    if any(protocol_of(layer) == "zip" and getattr(layer, "mode", "r") != "r" for layer in _layers(fs)):
        raise StorageError("a zip file that fsspec has open for writing cannot be used by another process")


def for_this_process(fs: Any) -> Any:
    """Another process's filesystem, made anew to share no connection or file position with it."""
    require_reopenable(fs)
    return _renewed(fs, forked=forks.is_inherited(fs))


def _renewed(value: Any, *, forked: bool) -> Any:
    if type(value) is dict:
        return {name: _renewed(item, forked=forked) for name, item in value.items()}
    if _is_filesystem(value):
        given, options = recipe_of(value)
        arguments = [_renewed(item, forked=forked) for item in given]
        options = _renewed(for_threads(options), forked=forked)
        # References that are loaded lazily come by the parent's connections.
        if has_references(value) and isinstance(value.references, dict):
            return _with_references_of(value, arguments, options)
        return type(value)(*arguments, **options)
    if not hasattr(value, "seek"):
        return value
    # An open file, which the reader of a tar expects at its start.
    if isinstance(value, io.BytesIO):
        return io.BytesIO(value.getvalue())
    if _is_filesystem(getattr(value, "fs", None)) and not getattr(value, "compression", None):
        return _renewed(value.fs, forked=forked).open(value.path, "rb")
    if path := forks.path_of(getattr(value, "file", value)):  # that of a `NamedTemporaryFile`
        return open(path, "rb")
    if forked:
        raise StorageError(
            f"a forked process cannot read an archive through this open {type(value).__name__}, whose "
            "position it shares with its parent; give fsspec the archive's path or URL"
        )
    value.seek(0)
    return value
