"""Stores that lead the engine down each of its routes, with nothing to set up or clear away."""

import tempfile
import zipfile

from blazarr.storage import LocalStore, MemoryStore
from blazarr.storage.adapter import Adapter

ZIP_METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


class FarStore(MemoryStore):
    """Makes the engine plan as it does for an object store."""

    remote = True
    removes_safely = False


class Watched(FarStore):
    """Calls `on_request` with a line such as "list A/1" before each request."""

    def __init__(self, objects=None, on_request=lambda line: None):
        super().__init__(objects)
        self.on_request = on_request

    def open(self, key, version=None):
        self.on_request(f"read {key}")
        return super().open(key, version)

    def begin(self, key, settings, head=0):
        self.on_request(f"write {key}")
        return super().begin(key, settings, head)

    def walk(self, prefix):
        self.on_request(f"list {prefix}")
        return super().walk(prefix)

    def children(self, prefix):
        self.on_request(f"list {prefix}")
        return super().children(prefix)


class TemporaryStore(LocalStore):
    """Its folder lasts as long as it does."""

    def __init__(self):
        self.temporary = tempfile.TemporaryDirectory()
        super().__init__(self.temporary.name)


class FarAdapter(Adapter):
    """As in any other library's store, an object opens whether it is there or not. Only a read tells."""

    def __init__(self):
        self.inner = MemoryStore(objects := {})
        self.objects = objects

    def url(self, key=""):
        return self.inner.url(key)

    _lock_name = url

    def walk(self, prefix):
        return self.inner.walk(prefix)

    def children(self, prefix):
        return self.inner.children(prefix)

    def _read(self, key, span):
        data = self.objects.get(key)
        return data[slice(*span)] if data and span else data

    def _size(self, key):
        return None if (data := self.objects.get(key)) is None else len(data)

    def _write(self, key, data):
        if data is None:
            self.objects.pop(key, None)
        else:
            self.objects[key] = data


class NearAdapter(FarAdapter):
    remote = False


STORES = [TemporaryStore, MemoryStore, FarStore, NearAdapter, FarAdapter]
