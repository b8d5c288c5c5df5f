"""HDF5's shuffle: the first bytes of all elements, then their second bytes, and so on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from blazarr.buffers import Buffer, Packed, lengths_of
from blazarr.codecs.base import Array, ByteCodec, Config, Payload, Ranges, empty, integer, too_long
from blazarr.codecs.stages import check_keys

# NumPy would run its inner loop along an element. Up to this width, a call for each byte of one is faster.
_NARROW = 16


class Shuffle(ByteCodec):
    """Bytes after the last whole element stay in place: netCDF shuffles behind a checksum."""

    overhead = 0

    def __init__(self, config: Config, payload: Payload) -> None:
        super().__init__(payload)
        check_keys(config, "id", "elementsize")
        self._width = max(1, integer(config, "elementsize", payload.dtype.itemsize))
        # Bare values that do not divide are a mistake, and zarr-python could not read them.
        if payload.shape != (-1,) and payload.size % self._width:
            raise ValueError(f"elementsize {self._width} does not divide {payload.size} bytes")

    def _move(self, data: Buffer, out: memoryview, count: int, *, undo: bool) -> None:
        """`data` is `count` chunks of one length."""
        if not len(data):
            return
        source: Array = np.frombuffer(data, np.uint8).reshape(count, -1)
        target: Array = np.frombuffer(out, np.uint8).reshape(count, -1)
        width = self._width
        elements = source.shape[1] // width
        if (whole := elements * width) < source.shape[1]:
            target[:, whole:] = source[:, whole:]
        plain, shuffled = (target, source) if undo else (source, target)
        plain = plain[:, :whole].reshape(count, elements, width).transpose(2, 0, 1)
        shuffled = shuffled[:, :whole].reshape(count, width, elements).transpose(1, 0, 2)
        source, target = (shuffled, plain) if undo else (plain, shuffled)
        for byte in range(width) if width <= _NARROW else [...]:
            target[byte] = source[byte]

    def encode(self, data: Buffer) -> Buffer:
        self._move(data, out := empty(len(data)), 1, undo=False)
        return out

    def encode_batch(self, data: memoryview) -> Sequence[Buffer]:
        self._move(data, out := empty(len(data)), count := len(data) // self.size, undo=False)
        return Packed(out, [self.size] * count)

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        if len(data) > self.size:
            raise too_long(self.size)
        self._move(data, out := empty(len(data)), 1, undo=True)
        return out

    def decode_batch(
        self, encoded: Sequence[Buffer], out: memoryview, verify: bool, wanted: Ranges | None = None
    ) -> None:
        if set(lengths_of(encoded)) == {self.size}:
            self._move(Packed.of(encoded).joined(), out, len(encoded), undo=True)
        else:
            super().decode_batch(encoded, out, verify)
