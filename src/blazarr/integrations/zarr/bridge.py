"""Runs the batches of one zarr-python array on the engine."""

from __future__ import annotations

import asyncio
import logging
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr
import zarr.storage
from zarr.core.sync import loop as zarr_loop

from blazarr.engine import Engine, values
from blazarr.errors import ChunkNotFoundError
from blazarr.indexing import Edges, Selection
from blazarr.integrations.zarr.batches import Item, Selector, rebuild
from blazarr.integrations.zarr.translation import may_pass_limit, metadata_of, settings_of, store_of
from blazarr.nodes.nesting import as_laid_out, engine_for
from blazarr.storage.path import StorePath

_log = logging.getLogger("blazarr")

# blazarr reaches their data by itself, or they do not mind which loop awaits them.
_FREE_OF_LOOPS = (
    zarr.storage.LocalStore,
    zarr.storage.MemoryStore,
    zarr.storage.ZipStore,
    zarr.storage.ObjectStore,
    zarr.storage.FsspecStore,
)


class _Declined(Exception):
    """The call is left to zarr-python's own pipeline. Nothing has been written."""


class Bridge:
    """`read` and `write` block, so they run off the event loop. They return False for what they decline."""

    def __init__(self, metadata: Any) -> None:
        self._their_metadata = metadata
        self._target: _Target | None = None
        self._unsupported = False

    def reaches(self, store: Any) -> bool:
        """Other stores are awaited on zarr-python's loop, which is wrong if the caller has its own."""
        return not self._unsupported and (
            type(store) in _FREE_OF_LOOPS
            or type(store).__module__.startswith("icechunk.")
            or asyncio.get_running_loop() is zarr_loop[0]
        )

    def read(self, batch: Sequence[Item], out: Any, drop_axes: Sequence[int]) -> bool:
        settings = settings_of(batch[0][1].config)
        try:
            target = self._target_of(batch[0])
            if not isinstance(out, np.ndarray) or not target.has_type_of(out):
                raise _Declined("the output is not a NumPy array of the stored type")
            engine, key, selector = target.locate(batch, drop_axes)
            if may_pass_limit(engine):
                raise _Declined("a chunk may decode to more than max_decompressed_nbytes")
            if out.ndim == 0 and not out.dtype.hasobject:
                out[()] = engine.get(key, settings)
            else:
                engine.read(_select(engine, key, selector, batch), settings, np.asarray(out))
        except (_Declined, ChunkNotFoundError) as reason:
            # zarr-python has its own rule for which absences are errors, and wants each one named.
            return _decline(batch, reason)
        return True

    def write(self, batch: Sequence[Item], value: Any, drop_axes: Sequence[int]) -> bool:
        try:
            target = self._target_of(batch[0])
            if not isinstance(value, np.ndarray):
                raise _Declined("the value is not a NumPy array")
            engine, key, selector = target.locate(batch, drop_axes)
            selection = _select(engine, key, selector, batch)._replace(scalar=False)
            try:
                value = values.fit(value, selection, engine.metadata.dtype)
            except ValueError as cause:
                raise _Declined(cause) from None
        except _Declined as reason:
            return _decline(batch, reason)
        engine.write(selection, value, settings_of(batch[0][1].config))
        return True

    def _target_of(self, item: Item) -> _Target:
        target = self._target
        if target is None or not target.holds(item[0]):
            try:
                target = self._target = _Target(self._their_metadata, item[0])
            except Exception as cause:
                # zarr-python's plug-ins can add any codec, data type, grid or key encoding.
                self._unsupported = True
                raise _Declined(cause) from None
        return target


class _Target:
    """The array that an object's path belongs to: zarr-python tells a pipeline no path of its own."""

    def __init__(self, their_metadata: Any, object_path: Any) -> None:
        self._their_store = object_path.store
        metadata = metadata_of(their_metadata, str(object_path))
        template = metadata.key_encoding.template(metadata.ndim)
        path = "/".join(object_path.path.split("/")[: -1 - template.count("/")])
        self._prefix = f"{path}/" if path else ""
        self._skip = len(self._prefix) + len(template.partition("%")[0])
        self._separator = metadata.key_encoding.separator
        self._edges = metadata.chunk_shape
        at = StorePath(store_of(self._their_store, path), path)
        self._engine = engine_for(at, as_laid_out(at, metadata))

    def holds(self, object_path: Any) -> bool:
        return object_path.store is self._their_store and bool(object_path.path.startswith(self._prefix))

    def has_type_of(self, array: Any) -> bool:
        return bool(np.can_cast(self._engine.metadata.dtype, array.dtype, "equiv"))

    def locate(
        self, batch: Sequence[Item], drop_axes: Sequence[int]
    ) -> tuple[Engine, tuple[Any, ...], Selector]:
        """The batch as one key, and an engine whose shape has room for it."""
        key, selector = rebuild(batch, drop_axes, self._edges, self._cell_of)
        engine, ends = self._engine, list(map(_end, key))
        if any(map(operator.gt, ends, engine.metadata.shape)):
            # zarr-python keeps the pipeline when it resizes, and has checked the bounds itself.
            axes = zip(engine.metadata.shape, ends, self._edges, strict=True)
            shape = [length if end <= length else end + -end % edge for length, end, edge in axes]
            engine = self._engine = Engine(engine.store_path, engine.metadata.with_shape(shape))
        return engine, key, selector

    def _cell_of(self, item: Item) -> Edges:
        return tuple(map(int, item[0].path[self._skip :].split(self._separator))) if self._edges else ()


def _end(index: Any) -> int:
    if isinstance(index, slice):
        return int(index.stop)
    return int(index.max() if isinstance(index, np.ndarray) else index) + 1


def _select(engine: Engine, key: tuple[Any, ...], selector: Selector, batch: Sequence[Item]) -> Selection:
    selection, edges = selector(key, engine.metadata.shape), engine.metadata.chunk_shape
    if len(batch) > 1 and math.prod([part.cell_count(edges) for part in selection.parts]) != len(batch):
        raise _Declined("the batch is not one selection")
    return selection


def _decline(batch: Sequence[Item], reason: Exception) -> bool:
    _log.debug("leaving %s to zarr-python's pipeline: %s", batch[0][0].path, reason)
    return False
