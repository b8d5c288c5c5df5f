"""Writing a box inside one small, local chunk without a plan: that would cost as much as the write."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from blazarr.config import Settings
from blazarr.engine import caches, pool, tuning
from blazarr.engine.blocks import Block
from blazarr.engine.copying import assign
from blazarr.engine.decode import Decoder
from blazarr.engine.placement import places_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import OneChunk
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region, Span
from blazarr.storage.base import Conflict, Missing, Writer


def write(array: StoredArray, settings: Settings, region: Region) -> bool:
    """False, with nothing changed, for anything out of the ordinary: that is left to the write loop."""
    layout, store = array.layout, array.store
    if array.sharding or store.remote or not array.chain.flat or layout.nbytes > tuning.LARGE_CHUNK_BYTES:
        return False
    chunk, strides, first, inside = [], [], 0, 1
    for span, length, edge, stride in zip(region.parts, array.shape, layout.edges, layout.strides):  # noqa: B905
        if type(span) is not Span or span.start // edge != span.last // edge:
            return False
        index, within = divmod(span.start, edge)
        chunk.append(index)
        strides.append(stride * span.step)
        first += within * stride
        inside *= min(edge, length - index * edge)
    values = region.array[places_of(region)]
    fills = values.size * layout.dtype.itemsize == layout.nbytes
    if not fills and (values.size == inside or not store.removes_safely):
        return False  # the loop can tell whether padding need be read, and whether an empty chunk may go
    key = array.key_template % tuple(chunk)
    with (
        suppress(Conflict),
        caches.changing(array, [key]),
        Scratch() as scratch,
        store.begin(key, settings) as writer,
    ):
        if fills and layout.lies_like(values):
            block = values.transpose(layout.order)[np.newaxis]
        else:
            block = layout.new_block(1, scratch)
            if not fills:
                _load_old(array, settings, tuple(chunk), writer, block)
            assign(np.ndarray(values.shape, layout.dtype, block, first, strides), values)
        kept = array.keeps_empty_chunks(settings) or not layout.all_fill(block, [first])[0]
        pieces = [array.chain.encode(block)[0]] if kept else None
        pool.check()
        writer.conclude(pieces)
        return True
    return False


def _load_old(array: StoredArray, settings: Settings, chunk: Edges, writer: Writer, block: Block) -> None:
    with suppress(Missing), writer.previous() as reader:
        if not Decoder(array, [chunk], settings).all(OneChunk(array, reader).fetch, block):
            return
    array.layout.blank(block, [0])
