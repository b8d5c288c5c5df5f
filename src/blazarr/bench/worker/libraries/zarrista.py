"""zarrista: its own file store, and obstore and icechunk through its asynchronous API."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ..layout import Selection
from . import stores
from .base import REQUESTS_IN_FLIGHT, BoxArray, Library, OpenArray, Unsupported


class _Array(BoxArray):
    def __init__(self, native: Any, threads: int) -> None:
        super().__init__(native, native.subchunk_shape or native.chunk_shape([0] * native.ndim))
        self.options = {"concurrent_target": threads}

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return method(*arguments, **self.options)

    def read(self, key: Selection) -> Any:
        return self.call(self.native.retrieve_array_subset, key).to_numpy()

    def write_box(self, key: Selection, value: Any) -> None:
        if np.ndim(value):
            self.call(self.native.store_array_subset, key, value)
            return
        # It does not broadcast, so a constant goes to each stored object from one buffer.
        shape, unit = self.native.shape, self.native.chunk_shape([0] * len(key))
        block = np.full(unit, value)
        for corner in itertools.product(*map(range, itertools.repeat(0), shape, unit)):
            box = tuple(slice(at, min(at + n, end)) for at, n, end in zip(corner, unit, shape, strict=True))
            part = block[tuple(slice(item.stop - item.start) for item in box)]
            self.write_box(box, np.ascontiguousarray(part))


class _FileArray(_Array):
    _indexes: Any = None

    def read(self, key: Selection) -> Any:
        return self.native[key].to_numpy()

    def reader(self, key: Selection) -> Callable[[Selection], Any]:
        rows_are_chunks = self.native.subchunk_shape == [1, *self.native.shape[1:]]
        if not (rows_are_chunks and isinstance(key[0], np.ndarray) and isinstance(key[-1], slice)):
            return super().reader(key)
        if self._indexes is None:
            self._indexes = self.native.shard_cache()
        fetch, cache, rest = self.native.retrieve_subchunk, self._indexes, [0] * (len(key) - 1)
        return lambda rows: np.concatenate(
            [fetch([row, *rest], shard_cache=cache).to_numpy() for row in rows[0].tolist()]
        )


_loops = threading.local()


def _wait(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    async def call() -> Any:
        return await method(*arguments, **options)

    if not hasattr(_loops, "loop"):
        _loops.loop = asyncio.new_event_loop()
    return _loops.loop.run_until_complete(call())


class _AsyncArray(_Array):
    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return _wait(method, *arguments, **self.options)


class Zarrista(Library):
    name = "zarrista"
    packages: ClassVar[tuple[str, ...]] = ("zarrista",)
    schemes: ClassVar[tuple[str, ...]] = ("file",)

    def set_up(self) -> None:
        import zarrista

        self.zarrista = zarrista

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        return _FileArray(self.zarrista.Array.open(self.zarrista.store.FilesystemStore(url)), self.threads)


class ZarristaObstore(Zarrista):
    name = "zarrista-obstore"
    packages = ("zarrista", "obstore")
    schemes = ("file", "s3")

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        return self._open(stores.obstore_at(url), url)

    def _open(self, store: Any, url: str) -> OpenArray:
        # Here the target also bounds the requests in flight.
        target = REQUESTS_IN_FLIGHT if "://" in url else self.threads
        return _AsyncArray(_wait(self.zarrista.AsyncArray.open, store), target)


class ZarristaIcechunk(ZarristaObstore):
    name = "zarrista-icechunk"
    packages = ("zarrista", "icechunk>=2")
    shared_modules = ("zarr",)
    can_write = False
    icechunk = True

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        try:
            return self._open(stores.icechunk_session(url, write=False), url)
        except ValueError as error:
            if "reconstruct icechunk Session" not in str(error):
                raise
            # It reads the session's private serialized form, which has since changed.
            raise Unsupported(
                "cannot take sessions of this icechunk release: zarrista 0.1 needs icechunk 2.0 to 2.2.0"
            ) from None
