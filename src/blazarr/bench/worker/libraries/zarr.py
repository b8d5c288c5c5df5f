"""zarr-python, with each of its pipelines and stores."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, ClassVar

from ..layout import Layout
from . import stores
from .base import REQUESTS_IN_FLIGHT, Library, OpenArray
from .blazarr import Blazarr


def _place(url: str) -> str | Path:
    """zarr-python takes text for a URL, and would cut a path at its "#"."""
    return url if "://" in url else Path(url)


class Zarr(Library):
    name = "zarr"
    packages: ClassVar[tuple[str, ...]] = ("zarr>=2",)
    schemes: ClassVar[tuple[str, ...] | None] = None
    s3_package: ClassVar[str | None] = "s3fs"
    shared_modules = ("zarr",)
    pipeline: ClassVar[str | None] = None

    def set_up(self) -> None:
        import zarr

        self.is_version_2 = zarr.__version__.startswith("2.")
        if self.is_version_2:
            from numcodecs import blosc

            blosc.set_nthreads(self.threads)
            return
        workers = self.pool_size if self.limited else None  # its own default leaves room for waiting on I/O
        zarr.config.set({"threading.max_workers": workers, "async.concurrency": max(10, 2 * self.pool_size)})
        if self.pipeline:
            zarr.config.set({"codec_pipeline.path": self.pipeline})

    def store(self, url: str, *, write: bool) -> Any:
        import zarr.storage

        if not url.startswith("s3://"):
            return _place(url)
        options = {
            "client_kwargs": {"endpoint_url": stores.endpoint(), "region_name": stores.region()},
            "config_kwargs": {
                "max_pool_connections": REQUESTS_IN_FLIGHT,
                "request_checksum_calculation": "when_required",
                "s3": {"payload_signing_enabled": False},
            },
        }
        if self.is_version_2:
            return zarr.storage.FSStore(url, mode="a" if write else "r", **options)
        return zarr.storage.FsspecStore.from_url(url, storage_options=options, read_only=not write)

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        import zarr

        store, mode = self.store(url, write=write), "r+" if write else "r"
        if self.is_version_2:
            return OpenArray(zarr.open_array(store, mode=mode))
        if "://" in url:
            zarr.config.set({"async.concurrency": max(REQUESTS_IN_FLIGHT, 2 * self.pool_size)})
        return OpenArray(zarr.open_array(store, mode=mode, zarr_format=zarr_format))


class ZarrFused(Zarr):
    name = "zarr-fused"
    packages = ("zarr>=3.3",)
    pipeline = "zarr.core.codec_pipeline.FusedCodecPipeline"

    def set_up(self) -> None:
        import zarr

        super().set_up()
        zarr.config.set({"codec_pipeline.max_workers": self.pool_size})


class ZarrObstore(Zarr):
    name = "zarr-obstore"
    packages = ("zarr>=3.0.7", "obstore")
    schemes = ("file", "s3")
    s3_package = "obstore"

    def store(self, url: str, *, write: bool) -> Any:
        from zarr.storage import ObjectStore

        return ObjectStore(stores.obstore_at(url), read_only=not write)


class Zarrs(ZarrObstore):
    name = "zarrs"
    packages = ("zarrs", "zarr>=3")
    pipeline = "zarrs.ZarrsCodecPipeline"

    def store(self, url: str, *, write: bool) -> Any:
        # With s3fs this pipeline would hand all the work back to zarr-python's own.
        return super().store(url, write=write) if url.startswith("s3://") else _place(url)


class ZarrBlazarr(Zarrs):
    name = "zarr-blazarr"
    packages = ("blazarr", "zarr>=3.1")
    pipeline = "blazarr.integrations.zarr.Pipeline"
    forget = staticmethod(Blazarr.forget)


class _Transaction(OpenArray):
    def finish(self) -> None:
        self.native.store.session.commit("write")


class ZarrIcechunk(Zarr):
    name = "zarr-icechunk"
    packages = ("zarr>=3.1", "icechunk>=1")
    schemes = ("file", "s3")
    s3_package = None
    icechunk = True

    def create(self, url: str, layout: Layout) -> None:
        import icechunk
        from zarr.core.buffer import cpu
        from zarr.core.sync import sync

        session = icechunk.Repository.create(stores.icechunk_at(url)).writable_session("main")
        sync(session.store.set("zarr.json", cpu.Buffer.from_bytes(json.dumps(layout.metadata()).encode())))
        session.commit("create")

    def store(self, url: str, *, write: bool) -> Any:
        return stores.icechunk_session(url, write=write).store

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        return _Transaction(super().open(url, zarr_format, write=write).native)
