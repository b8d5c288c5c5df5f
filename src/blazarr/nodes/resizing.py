"""Changing an array's shape while other handles, threads and processes may be doing the same."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from numpy.lib.array_utils import normalize_axis_index

from blazarr.config import Settings
from blazarr.engine import forget_cached
from blazarr.engine.stream import refuse_own_stream
from blazarr.format import ArrayMetadata, Document, parse_node
from blazarr.indexing import Selection, select_basic
from blazarr.nodes.consolidation import refresh
from blazarr.nodes.documents import update_document
from blazarr.nodes.layout import Shape, parse_shape
from blazarr.nodes.lifecycle import check_writable
from blazarr.nodes.nesting import as_laid_out, engine_for

if TYPE_CHECKING:
    from blazarr.array import Array


def stored_metadata(array: Array, document: Document | None) -> ArrayMetadata:
    """What the array's main document, freshly read, says. v2 attributes are the handle's."""
    documents = array.metadata.documents() | {array.metadata.marker: document or {}}
    stored = document and parse_node(documents, str(array.store_path))
    if not isinstance(stored, ArrayMetadata) or stored.dtype != array.dtype:
        raise array._gone()
    return as_laid_out(array.store_path, stored)


def change_shape(
    array: Array, choose: Callable[[ArrayMetadata, Settings], Shape], *, repeatable: bool = True
) -> ArrayMetadata:
    """Store the shape that `choose` picks from the stored metadata, with no other change between.

    The handle takes the result. The caller refreshes consolidated copies.
    """
    marker, settings, result = array.metadata.marker, array._settings(), array.metadata

    def change(document: Document | None) -> Document | None:
        nonlocal result
        stored = stored_metadata(array, document)
        result = stored.with_shape(choose(stored, settings))
        return None if result.shape == stored.shape else result.documents()[marker]

    with array._changing_metadata():
        update_document(array.store_path, marker, settings, change, repeatable=repeatable)
        array._adopt(result)
    return result


def resize(array: Array, new_shape: Any) -> None:
    shape = parse_shape(new_shape)

    def choose(stored: ArrayMetadata, settings: Settings) -> Shape:
        if len(shape) != len(stored.shape):
            raise ValueError(
                f"cannot resize {array.store_path} from {stored.shape} to {shape}: "
                "the number of dimensions must stay the same"
            )
        engine = engine_for(array.store_path, stored)
        if any(map(operator.gt, shape, stored.shape)):
            engine.clear_overhang(shape, settings)
        if any(map(operator.lt, shape, stored.shape)):
            engine.clear_outside(shape, settings)
        return shape

    change_shape(array, choose)
    forget_cached()
    refresh(array.store_path, array.metadata.zarr_format, array._settings())


def append(array: Array, data: Any, axis: int) -> Shape:
    """Reserve a range by growing the stored shape, then fill it. Return the shape that was reserved."""
    at, settings = array.store_path, array._settings()
    check_writable(at)
    values = array._engine.coerce(data)
    axis = normalize_axis_index(operator.index(axis), array.ndim)

    def reserve(stored: ArrayMetadata, settings: Settings) -> Shape:
        if values.ndim != len(stored.shape) or _along(values.shape, axis, 0) != _along(stored.shape, axis, 0):
            raise ValueError(
                f"cannot append data of shape {values.shape} to {at}, of shape {stored.shape}: "
                f"every axis but {axis} must match"
            )
        refuse_own_stream(array._engine.array)
        return _along(stored.shape, axis, stored.shape[axis] + values.shape[axis])

    grown = change_shape(array, reserve, repeatable=False)
    engine, start = engine_for(at, grown), grown.shape[axis] - values.shape[axis]

    def beyond(first: int) -> Selection:
        return select_basic((slice(None),) * axis + (slice(first, None),), grown.shape)

    def give_back(stored: ArrayMetadata, settings: Settings) -> Shape:
        return _along(stored.shape, axis, start) if stored.shape == grown.shape else stored.shape

    try:
        engine.write(beyond(start), values, settings)
    except BaseException:
        # Whatever stopped the write may stop these too; its error is the one to report.
        with suppress(Exception):
            # Blanking part of a chunk could change its old values too, if its codecs may lose any.
            first = start if engine.array.chain.lossless else start + -start % engine.array.chunk_shape[axis]
            engine.write(beyond(first), grown.fill, settings._replace(write_empty_chunks=False))
        with suppress(Exception):
            change_shape(array, give_back, repeatable=False)
            refresh(at, grown.zarr_format, settings)
        raise
    refresh(at, grown.zarr_format, settings)
    return grown.shape


def _along(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
