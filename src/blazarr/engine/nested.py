"""Changing part of a chunk that is a shard itself: inside another, or under a compressor."""

from __future__ import annotations

from collections.abc import Sequence

from blazarr.buffers import Buffer
from blazarr.codecs.base import Array, as_decode_error
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges


class InnerShard:
    """Only its chunks at `slots` pass through `values`. The others stay encoded."""

    def __init__(self, array: StoredArray, values: Array, slots: Sequence[int]) -> None:
        assert array.chain.unfiltered_sharding is not None
        self._array, self._sharding = array, array.chain.unfiltered_sharding
        self._values, self._slots = values, slots
        self._held: list[Buffer | None] = [None] * self._sharding.chunk_count

    def load(self, chunk: Edges, stored: Buffer | None, verify: bool) -> None:
        """Start from what the array's `chunk` holds. None is absence."""
        if stored is None:
            self._values[...] = self._array.layout.fill
            return
        try:
            [shard] = self._array.chain.decompress([stored], verify)
            self._sharding.decode_into(shard, self._values, verify, self._slots)
            self._held = self._sharding.take_apart(shard, verify)
        except Exception as error:
            raise self._array.damaged(chunk, as_decode_error(error)) from None

    def encode(self, keeps_empty: bool) -> Buffer | None:
        encoded = self._sharding.encode_slots(self._values, self._slots)
        for slot, data in zip(self._slots, encoded, strict=True):
            self._held[slot] = data
        if not keeps_empty and all(data is None for data in self._held):
            return None
        return self._array.chain.compress(self._sharding.join(self._held))
