"""A block: some cells' values, stacked as they are stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import add
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from blazarr.codecs.base import Ranges, bytes_of
from blazarr.engine.scratch import Scratch
from blazarr.indexing import Edges, Region, Span

Block: TypeAlias = NDArray[Any]

_SCAN_ITEMS = 1 << 16
_FEW_CELLS = 32


class Layout:
    """Cells of one shape, type and axis order. A block of n of them has the shape (n, *stored_shape)."""

    def __init__(self, edges: Edges, order: Edges, dtype: np.dtype[Any], fill: NDArray[Any]) -> None:
        self.edges = edges
        self.order = order
        self.dtype = dtype
        self.fill = fill.astype(dtype)
        self._fill_bytes = b"" if dtype.hasobject else self.fill.tobytes()
        self.stored_shape = tuple(edges[axis] for axis in order)
        self.nbytes = math.prod(edges) * dtype.itemsize
        self.stored_at = tuple(map(order.index, range(len(edges))))
        self.strides = tuple(math.prod(self.stored_shape[at + 1 :]) * dtype.itemsize for at in self.stored_at)
        self._long_axes = [axis for axis, edge in enumerate(edges) if edge > 1]
        self._slabs: dict[int, Layout] = {}

    def slab(self, nbytes: int) -> Layout:
        """The layout of the stretches, of at most about `nbytes`, that a cell's bytes divide into."""
        if nbytes not in self._slabs:
            edges, room = [1] * len(self.edges), max(nbytes // self.dtype.itemsize, 1)
            for axis in reversed(self.order):
                cuts = -(-self.edges[axis] // room)
                edges[axis] = -(-self.edges[axis] // cuts)
                room = room // edges[axis] if cuts == 1 else 1
            self._slabs[nbytes] = Layout(tuple(edges), self.order, self.dtype, self.fill)
        return self._slabs[nbytes]

    def new_block(self, count: int, scratch: Scratch) -> Block:
        if self.dtype.hasobject:
            return np.empty((count, *self.stored_shape), self.dtype)
        return np.ndarray((count, *self.stored_shape), self.dtype, scratch.take(count * self.nbytes))

    def lies_like(self, array: NDArray[Any]) -> bool:
        """Whether a cell's worth of the array is laid out as a cell is."""
        if array.dtype != self.dtype:
            return False
        strides = array.strides
        return all(strides[axis] == self.strides[axis] for axis in self._long_axes)

    def stretch_in_place(self, region: Region, nbytes: int) -> memoryview | None:
        """The caller's own memory, where it is laid out as the `nbytes` of a cell that the region spans."""
        if region.array.dtype != self.dtype or region.size * self.dtype.itemsize != nbytes:
            return None
        where: list[Any] = [part.destination() for part in region.parts if isinstance(part, Span)]
        if len(where) != len(self.edges):
            return None
        stretch = region.array[(*where, ...)].transpose(self.order)
        return bytes_of(stretch) if stretch.flags.c_contiguous else None

    def blank(self, block: Block, places: list[int], wanted: Ranges | None = None) -> None:
        """Put the fill value in some cells of the block, or only in the bytes of each that are `wanted`."""
        if wanted:
            cells, size = block.reshape(len(block), -1), self.dtype.itemsize
            for place in places:
                start, stop = wanted[place]
                cells[place, start // size : stop // size] = self.fill
            return
        where = ... if len(places) == len(block) else places
        if self.dtype.hasobject or any(self._fill_bytes):
            block[where] = self.fill
        else:  # NumPy sets single bytes fastest
            block.reshape(len(block), -1).view(np.uint8)[where] = 0

    def all_fill(self, block: Block, probes: Sequence[int] | None = None) -> list[bool]:
        """For each cell of the block, whether it is the fill value bit for bit.

        As a rule each differs in its first item, or in the one at its offset in `probes`.
        """
        if self.dtype.hasobject:
            rows = block.reshape(len(block), -1)
            telling = rows if (rows[:, :1] == self.fill).any() else rows[:, :1]
            return cast(list[bool], (telling == self.fill).all(axis=1).tolist())
        data, fill = bytes_of(block), self._fill_bytes
        nbytes = len(data) // len(block)
        if probes is None and len(block) > _FEW_CELLS:
            # NumPy fetches them from memory side by side.
            items = np.ndarray(len(block), f"V{len(fill)}", data, 0, nbytes).copy().tolist()
            alike = list(map(fill.__eq__, items))
        else:
            firsts: Iterable[int] = range(0, len(data), nbytes)
            firsts = firsts if probes is None else map(add, firsts, probes)
            alike = [data[at : at + len(fill)] == fill for at in firsts]
        if not any(alike):
            return alike
        # Narrow items are compared several at a time, in the widest word that divides a cell.
        fill *= math.gcd(nbytes // len(fill), 8 // math.gcd(len(fill), 8))
        pattern = np.frombuffer(fill, f"u{math.gcd(len(fill), 8)}")
        items = np.frombuffer(data, pattern.dtype).reshape(len(block), -1, len(pattern))
        # Most others differ within a small sample, so that only the rest are looked at whole.
        verdicts = (items[:, :: items.shape[1] // 8 | 1] == pattern).all(axis=(1, 2)) & alike
        for start in range(1, items.shape[1], _SCAN_ITEMS):
            if not len(left := verdicts.nonzero()[0]):
                break
            cells = slice(left[0], left[-1] + 1)
            scanned = items[cells, start - 1 : start + _SCAN_ITEMS]
            # NumPy is slow to repeat a pattern of several words. The first item is in the sample, so it is
            # enough that each equals the one before.
            same = scanned == pattern[0] if len(pattern) == 1 else scanned[:, 1:] == scanned[:, :-1]
            verdicts[cells] &= same.all(axis=(1, 2))
        return cast(list[bool], verdicts.tolist())
