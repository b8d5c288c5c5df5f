"""Reading an element, or a small box inside one chunk, without a plan: that would cost more than the read."""

from __future__ import annotations

from typing import Any

import numpy as np

from blazarr.codecs.base import DecodeError, bytes_of
from blazarr.config import Settings
from blazarr.engine import tuning
from blazarr.engine.copying import assign
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard_sources import ShardChunks
from blazarr.engine.sources import Encoded, open_window
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.base import Conflict, Missing

_ALL = slice(None)


class SmallReader:
    """Gives None for anything out of the ordinary, errors included, and leaves that to the read loop."""

    def __init__(self, array: StoredArray) -> None:
        self._array, chain = array, array.chain
        self._axes = list(zip(array.shape, array.chunk_shape, array.layout.strides, strict=True))
        cheap = chain.in_parts or (chain.flat and chain.nbytes <= tuning.SLAB_BYTES)
        self._order = "C" if list(array.layout.order) == sorted(array.layout.order) else None
        # A record scalar would keep the stored byte order.
        self._suits = cheap and array.dtype.kind != "V" and not array.store.remote
        # Whether the latest object was absent. It is only a guess at the next, so threads may race on it.
        self._missed = False

    def read(self, key: Any, settings: Settings) -> Any:
        axes = self._axes
        if type(key) is not tuple:
            key = (key,)
        if len(key) != len(axes):
            key += (_ALL,) * (len(axes) - len(key))
        if len(key) != len(axes) or not self._suits or settings.chunk_cache_bytes:
            return None
        chunk, shape, strides = [], [], []
        first = spanned = 0
        for item, (length, edge, stride) in zip(key, axes):  # noqa: B905
            if type(item) is int:
                index = item
            elif type(item) is slice:
                index, stop, step = item.indices(length)
                count = (stop - index + step - 1) // step
                if step < 0 or count <= 0 or index % edge + (count - 1) * step >= edge:
                    return None
                shape.append(count)
                strides.append(stride * step if count > 1 else stride)
                spanned += (count - 1) * step * stride
            elif isinstance(item, np.integer) and item.dtype.kind != "m":
                index = int(item)
            else:
                return None
            if not 0 <= index < length:
                return None
            chunk.append(index // edge)
            first += index % edge * stride
        if spanned >= tuning.SLAB_BYTES:
            return None
        try:
            found = self._fetch(tuple(chunk), first, spanned, shape, strides, settings)
        except (Conflict, DecodeError):
            return None
        except Missing:
            found = None
        if found is not None or not settings.read_missing_chunks:
            return found
        fill = self._array.layout.fill
        return np.full(shape, fill, self._array.dtype, settings.order) if shape else fill[()]

    def _fetch(
        self, chunk: Edges, first: int, spanned: int, shape: list[int], strides: list[int], settings: Settings
    ) -> Any:
        """If the chunk is absent, this gives None or raises `Missing`."""
        array = self._array
        chain, stored = array.chain, array.layout.dtype
        nbytes = spanned + stored.itemsize
        name = array.key_template % (array.grid.object_of(chunk) if array.sharding else chunk)
        if self._missed and array.store.known_absent((name,)):
            return None
        self._missed = True
        reader = array.store.open(name)
        self._missed = False
        try:
            if array.sharding:
                encoded = ShardChunks.load(array, name, reader, settings).open(chunk)
            elif not shape and chain.raw and reader.size == chain.nbytes:
                return np.frombuffer(reader.read(first, first + nbytes), stored)[0]
            else:
                encoded = Encoded(reader, False)
            result = np.empty(shape, array.dtype, settings.order)
            in_order = len(shape) < 2 or settings.order == self._order
            direct = in_order and result.nbytes == nbytes and stored == result.dtype
            if direct and shape and nbytes == chain.nbytes and not chain.raw:
                chain.decode_into([encoded.read(0, chain.limit + 1)], result, settings.validate_checksums)
                return result
            window = open_window(array, encoded, settings)
            if direct:
                window.read_into(first, bytes_of(result))
            else:
                with Scratch() as scratch:
                    room = scratch.take(nbytes)
                    window.read_into(first, room)
                    assign(result, np.ndarray(shape, stored, room, 0, strides))
            window.finish(not first and array.stretch(chunk, 0, spanned)[1] == array.layout.nbytes)
            return result if shape else result[()]
        finally:
            reader.close()
