"""Where arrays and groups are kept."""

from blazarr.storage.local import LocalStore
from blazarr.storage.memory import MemoryStore
from blazarr.storage.path import StorePath
from blazarr.storage.zip import ZipStore

__all__ = ["LocalStore", "MemoryStore", "StorePath", "ZipStore"]
