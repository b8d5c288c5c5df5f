"""Reading one element without making a plan, which would cost more than the read."""

from __future__ import annotations

from typing import Any

import numpy as np

from blazarr.codecs.base import DecodeError
from blazarr.config import Settings
from blazarr.engine.shard_sources import ShardChunks
from blazarr.engine.sources import Encoded, open_window
from blazarr.engine.stored import StoredArray
from blazarr.storage.base import Missing


class ElementReader:
    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self._axes = list(zip(array.shape, array.chunk_shape, array.layout.strides, strict=True))
        # A record scalar would keep the stored byte order.
        plain = array.dtype.kind != "V" and not array.store.remote
        self._suits = plain and (array.chain.raw or array.chain.windowed)

    def read(self, key: Any, settings: Settings) -> Any:
        """The element, or None for anything out of the ordinary, which is left to the read loop."""
        if type(key) is not tuple:
            key = (key,)
        if len(key) != len(self._axes) or not self._suits or settings.chunk_cache_bytes:
            return None
        chunk, offset = [], 0
        for index, (length, edge, stride) in zip(key, self._axes):  # noqa: B905
            if type(index) is not int:
                if not isinstance(index, np.integer):
                    return None
                index = int(index)
            if not 0 <= index < length:
                return None
            chunk.append(index // edge)
            offset += index % edge * stride

        array, dtype, place = self._array, self._array.layout.dtype, tuple(chunk)
        name = array.key_template % (array.object_of(place) if array.sharding else place)
        try:
            reader = array.store.open(name)
        except Missing:
            return None
        try:
            if array.sharding:
                encoded = ShardChunks.load(array, name, reader, settings).open(place)
            elif array.chain.raw and reader.size == array.chain.nbytes:
                return np.frombuffer(reader.read(offset, offset + dtype.itemsize), dtype)[0]
            else:
                encoded = Encoded(reader, False)
            window, value = open_window(array, encoded, settings), bytearray(dtype.itemsize)
            window.read_into(offset, memoryview(value))
            window.finish(False)
            return np.frombuffer(value, dtype)[0]
        except (Missing, DecodeError):
            return None
        finally:
            reader.close()
