"""Bytes as they pass between stores and codecs."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import add
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

# Flat and of single bytes, so that `len` is the size.
Buffer: TypeAlias = bytes | bytearray | memoryview
# The bytes of one object, in order.
Pieces: TypeAlias = Sequence[Buffer]
NO_ROOM = memoryview(bytearray())
ABSENT = -1
# For up to this many, a loop is faster than NumPy.
FEW_CHUNKS = 48


class Packed(Sequence[Any]):
    """Chunks that lie in order in one buffer. An absent one has the length `ABSENT`, and reads as None.

    A view of each small chunk would cost a twentieth as much as decoding it, so none is made until asked for.
    """

    __slots__ = ("lengths", "starts", "whole", "wider")

    def __init__(
        self,
        whole: memoryview,
        lengths: list[int],
        starts: Sequence[int] | None = None,
        wider: memoryview = NO_ROOM,
    ) -> None:
        """Without `starts`, they lie end to end. `wider` is `whole` behind some bytes that anyone may use."""
        self.whole, self.lengths, self.wider = whole, lengths, wider
        if starts is None:
            taken = [max(length, 0) for length in lengths] if ABSENT in lengths else lengths
            starts = list(accumulate(taken[:-1], initial=0))
        self.starts = starts

    @classmethod
    def of(cls, chunks: Sequence[Buffer]) -> Packed:
        if isinstance(chunks, Packed):
            return chunks
        return cls(memoryview(chunks[0] if len(chunks) == 1 else b"".join(chunks)), list(map(len, chunks)))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, key: Any) -> Any:
        length, start = self.lengths[key], self.starts[key]
        if isinstance(key, slice):
            return Packed(self.whole, length, start, self.wider)
        return None if length == ABSENT else self.whole[start : start + length]

    def __iter__(self) -> Iterator[Any]:
        if ABSENT in self.lengths:
            return map(self.__getitem__, range(len(self)))
        return map(self.whole.__getitem__, map(slice, self.starts, map(add, self.starts, self.lengths)))

    def some(self, places: Sequence[int]) -> Packed:
        """Those at some rising places."""
        lengths, starts = (list(map(column.__getitem__, places)) for column in (self.lengths, self.starts))
        return Packed(self.whole, lengths, starts, self.wider)

    def span(self) -> memoryview:
        """From the first chunk to the last, with any gaps. None may be absent."""
        return self.whole[self.starts[0] : self.starts[-1] + self.lengths[-1]]

    def leads(self, length: int) -> bytes:
        """The first `length` bytes of every chunk, end to end. Each must have that many."""
        whole, starts = self.whole, self.starts
        if len(starts) <= FEW_CHUNKS:
            return b"".join([whole[start : start + length] for start in starts])
        at_every_byte = np.ndarray(len(whole) - length + 1, f"V{length}", whole, 0, 1)
        return cast(bytes, at_every_byte[table_of(starts)[0]].tobytes())

    def joined(self) -> Buffer:
        span = self.span()
        return span if len(span) == sum(self.lengths) else b"".join(self)


def lengths_of(chunks: Sequence[Buffer | None]) -> list[int]:
    if isinstance(chunks, Packed):
        return chunks.lengths
    return [ABSENT if data is None else len(data) for data in chunks]


def table_of(*rows: Sequence[int]) -> NDArray[np.int64]:
    """A read-only array of rows of one length. NumPy itself converts lists three times more slowly."""
    row_format = struct.Struct(f"{len(rows[0])}q")
    data = b"".join([row_format.pack(*row) for row in rows])
    return np.ndarray((len(rows), len(rows[0])), np.int64, data)


def same_bytes(one: Buffer | None, other: Buffer | None) -> bool:
    if one is None or other is None:
        return one is other
    # Memoryviews are compared item by item, many times more slowly.
    return len(one) == len(other) and bytes(one).startswith(other)
