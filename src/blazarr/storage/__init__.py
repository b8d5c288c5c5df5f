"""Where arrays and groups are kept."""

from importlib import import_module
from typing import TYPE_CHECKING

from blazarr.storage import forks  # noqa: F401  It has to be watching before the first fork.
from blazarr.storage.local import LocalStore
from blazarr.storage.memory import MemoryStore
from blazarr.storage.path import StorePath
from blazarr.storage.zip import ZipStore

__all__ = ["FsspecStore", "LocalStore", "MemoryStore", "ObjectStore", "StorePath", "ZipStore"]

if TYPE_CHECKING:
    from blazarr.storage.fsspec_store import FsspecStore
    from blazarr.storage.object_store import ObjectStore
else:

    def __getattr__(name):
        module = {"FsspecStore": "fsspec_store", "ObjectStore": "object_store"}.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{module}"), name)
