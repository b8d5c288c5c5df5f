"""blazarr, with its default settings except where a peer must do more."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from ..layout import Layout
from . import stores
from .base import Library, OpenArray


class Blazarr(Library):
    name = "blazarr"
    packages = ("blazarr",)
    schemes = None
    s3_package = "obstore"

    def set_up(self) -> None:
        self.blazarr = importlib.import_module("blazarr")
        self.blazarr.config.set({"threading.max_workers": self.threads if self.limited else None})

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        mode, options = "r+" if write else "r", storage_options(url)
        return OpenArray(
            self.blazarr.open_array(url, mode=mode, zarr_format=zarr_format, storage_options=options)
        )

    @staticmethod
    def forget() -> None:
        importlib.import_module("blazarr.engine").forget_cached()

    def stream(self, url: str, layout: Layout) -> Callable[[Any], None]:
        # acquire-zarr syncs its files and has no setting to stop that, so blazarr does the same work.
        array = self.open(url, layout.zarr_format, write=True).native.with_config({"durable": True})

        def append_all(frames: Any) -> None:
            with array.writer() as writer:
                for frame in frames:
                    writer.append(frame)

        return append_all


def storage_options(url: str) -> dict[str, Any] | None:
    if not url.startswith("s3://"):
        return None
    address = stores.endpoint()
    return {"region": stores.region(), "unsigned_payload": True} | (
        {"endpoint_url": address} if address else {}
    )
