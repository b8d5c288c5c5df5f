"""blazarr's engine under zarr-python.

    zarr.config.set({"codec_pipeline.path": "blazarr.integrations.zarr.Pipeline"})

zarr-python imports this module whether or not that is set, so the rest is imported on first use.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import zarr  # noqa: F401
from zarr.core.array import create_codec_pipeline
from zarr.core.codec_pipeline import BatchedCodecPipeline

from blazarr.nodes.offloading import off_loop

if TYPE_CHECKING:
    from blazarr.integrations.zarr.bridge import Bridge

__all__ = ["Pipeline"]


class Pipeline(BatchedCodecPipeline):  # type: ignore[misc]
    """zarr-python's default pipeline, but with blazarr doing each read and write that it can."""

    # None in a pipeline made from codecs alone, as for the inside of a shard that blazarr did not take.
    _metadata: Any = None
    _bridge_made: Bridge | None = None

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Any:
        # Given no store, zarr-python builds the configured class from the codecs.
        pipeline = create_codec_pipeline(array_metadata)
        object.__setattr__(pipeline, "_metadata", array_metadata)
        return pipeline

    async def read(self, batch_info: Iterable[Any], out: Any, drop_axes: tuple[int, ...] = ()) -> Any:
        batch = list(batch_info)
        if self._may_take(batch) and await off_loop(
            partial(self._bridge.read, batch, out.as_ndarray_like(), drop_axes)
        ):
            # zarr-python looks at these only if absent chunks are an error, and then none was absent.
            return ({"status": "present"},) * len(batch)
        return await super().read(batch, out, drop_axes)

    async def write(self, batch_info: Iterable[Any], value: Any, drop_axes: tuple[int, ...] = ()) -> None:
        batch = list(batch_info)
        if self._may_take(batch) and await off_loop(
            partial(self._bridge.write, batch, value.as_ndarray_like(), drop_axes)
        ):
            return
        await super().write(batch, value, drop_axes)

    def _may_take(self, batch: list[Any]) -> bool:
        return bool(batch) and self._metadata is not None and self._bridge.reaches(batch[0][0].store)

    @property
    def _bridge(self) -> Bridge:
        if self._bridge_made is None:
            from blazarr.integrations.zarr.bridge import Bridge

            object.__setattr__(self, "_bridge_made", Bridge(self._metadata))
        return cast("Bridge", self._bridge_made)

    def __getstate__(self) -> dict[str, Any]:
        # dask names an array by its pickle, which therefore must not change with use.
        return {name: value for name, value in vars(self).items() if name != "_bridge_made"}
