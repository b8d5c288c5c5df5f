"""What fsspec's filesystems, and those that they wrap, need in order to serve threads and forked children."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from blazarr.errors import StorageError

# They share one connection or one file position among all callers.
_ONE_AT_A_TIME = ("ftp", "sftp", "tar", "zip", "libarchive")


def protocol_of(fs: Any) -> str:
    return str(fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0])


def _is_filesystem(value: Any) -> bool:
    return hasattr(value, "cat_file") and hasattr(value, "storage_options")


def _layers(fs: Any) -> Iterator[Any]:
    """A filesystem, and those behind it if it is a folder, a cache, an async wrapper or references."""
    yield fs
    own = object.__getattribute__(fs, "__dict__")  # `vars` of a cache gives those of another object
    for inner in (own.get("fs"), own.get("sync_fs"), *own.get("fss", {}).values()):
        if _is_filesystem(inner):
            yield from _layers(inner)


def one_at_a_time(fs: Any) -> list[Any]:
    """The layers that serve only one thread at a time."""
    return [layer for layer in _layers(fs) if protocol_of(layer) in _ONE_AT_A_TIME]


def for_threads(value: Any) -> Any:
    """A filesystem or its options, without the `asynchronous=True` that zarr-python asks for."""
    if hasattr(value, "sync_fs"):
        return value.sync_fs
    if getattr(value, "asynchronous", False) and getattr(value, "async_impl", False):
        return type(value)(*value.storage_args, **for_threads(value.storage_options))
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if name not in ("asynchronous", "loop")}
        return {name: item if name == "fo" else for_threads(item) for name, item in kept.items()}
    return value


def for_this_process(value: Any) -> Any:
    """A filesystem or one of its arguments, sharing no connection or file position with another process."""
    if isinstance(value, io.IOBase):
        return _reopened(value)
    if not _is_filesystem(value):
        return value
    if protocol_of(value) == "zip" and value.mode != "r":  # Opening it again could empty it.
        raise StorageError("a zip file that fsspec has open for writing cannot be used by another process")
    options = {name: for_this_process(item) for name, item in for_threads(value.storage_options).items()}
    return type(value)(*map(for_this_process, value.storage_args), **options)


def _reopened(file: Any) -> Any:
    """At its start, where the reader of a tar file expects it."""
    if isinstance(file, io.BytesIO):
        return io.BytesIO(file.getvalue())
    if _is_filesystem(getattr(file, "fs", None)) and not getattr(file, "compression", None):
        return for_this_process(file.fs).open(file.path, "rb")
    try:
        descriptor = file.fileno()
    except OSError:  # so its position is this process's own
        file.seek(0)
        return file
    if type(file) in (io.FileIO, io.BufferedReader) and not isinstance(file.name, int):
        with suppress(OSError):
            if os.path.samestat(os.stat(file.name), os.fstat(descriptor)):
                return open(file.name, "rb")
    raise StorageError(
        f"a forked process cannot read an archive through this open {type(file).__name__}, whose position "
        "it shares with its parent; give fsspec the archive's path or URL"
    )
