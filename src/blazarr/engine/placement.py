"""Moving values between the caller's array and a block, by a plan that is made before the block exists.

A step of decoding empties the processor's cache, after which Python runs several times more slowly. So the
steps of a batch are planned together, and each is left with little but its copies.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blazarr.engine.blocks import Block, Layout
from blazarr.engine.copying import SMALL_COPY_BYTES, assign, row_type
from blazarr.indexing import Edges, Mask, Points, Region, Span
from blazarr.indexing.parts import Indices, Run

# A view of the caller's array, and the type, offset and strides of its counterpart in a block.
_Move: TypeAlias = tuple[NDArray[Any], np.dtype[Any], int, Edges]
_ALL = slice(None)
_FEW_STEPS = 4
_MOST_CUTS_OF_STEP = 4


class Placement(ABC):
    """Where the values of a block belong in the caller's array."""

    # The caller's own memory as the block, where it is laid out as one.
    in_place: Block | None = None

    @abstractmethod
    def unload(self, block: Block) -> None:
        """Copy what is selected from the block into the caller's array."""

    @abstractmethod
    def unload_fill(self) -> None:
        """Put the fill value wherever `unload` would put a value."""


class TwoWay(Placement):
    """The placement of one region, which may be written as well as read."""

    @abstractmethod
    def load(self, block: Block) -> None:
        """Copy the caller's values into the block."""


def placement_of(layout: Layout, region: Region) -> TwoWay:
    """For the block of all the region's cells."""
    strided = _strided(layout, region, None)
    return strided[0][1] if strided else _scattered(layout, region)


def steps_of(layout: Layout, region: Region, most: int, threads: int = 1) -> list[tuple[slice, TwoWay]]:
    """Runs of about `most` of the region's cells, each with the placement of a block of its own.

    Where too few are left for the last round of the `threads`, those are shorter, so that none stands idle.
    """
    if steps := _strided(layout, region, most, threads):
        return steps
    edges, stop = layout.edges, 0
    boxes = list(region.boxes(edges, most))
    if left := len(boxes) % threads:
        shorter = _length_in_last_round(sum([box.cell_count(edges) for box in boxes[-left:]]), most, threads)
        boxes[-left:] = [piece for box in boxes[-left:] for piece in box.boxes(edges, shorter)]
    for box in boxes:
        start, stop = stop, stop + box.cell_count(edges)
        steps.append((slice(start, stop), _scattered(layout, box)))
    return steps


def _length_in_last_round(cells: int, most: int, threads: int) -> int:
    return max(-(-cells // threads), most // _MOST_CUTS_OF_STEP)


class _Strided(TwoWay):
    """A few strided assignments."""

    def __init__(self, layout: Layout, moves: list[_Move]) -> None:
        self._layout, self._moves = layout, moves

    def unload(self, block: Block) -> None:
        self._move(block, inward=False)

    def load(self, block: Block) -> None:
        self._move(block, inward=True)

    def _move(self, block: Block, *, inward: bool) -> None:
        for outside, dtype, offset, strides in self._moves:
            inside = np.ndarray(outside.shape, dtype, block, offset, strides)
            target, source = (inside, outside) if inward else (outside, inside)
            if dtype is self._layout.dtype:
                assign(target, source)
            else:  # each row is one item already
                target[...] = source

    def unload_fill(self) -> None:
        layout = self._layout
        for outside, dtype, _, _ in self._moves:
            (outside if dtype is layout.dtype else outside.view(layout.dtype))[...] = layout.fill

    def look_for_block(self, count: int) -> None:
        """Set `in_place`, if the caller's memory is laid out as the block of `count` cells."""
        layout, (outside, _, _, strides) = self._layout, self._moves[0]
        if len(self._moves) == 1 and outside.nbytes == count * layout.nbytes:
            axes = zip(outside.shape, outside.strides, strides, strict=True)
            if all(length == 1 or theirs == ours for length, theirs, ours in axes):
                in_order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
                self.in_place = outside.transpose(in_order).reshape(count, *layout.stored_shape)


def _strided(
    layout: Layout, region: Region, most: int | None, threads: int = 1
) -> list[tuple[slice, TwoWay]]:
    """As `steps_of`, but empty if it would take too many assignments."""
    edges, nbytes, parts = layout.edges, layout.nbytes, region.parts
    if len(parts) != len(edges) or layout.dtype.hasobject:
        return []
    if set(map(type, parts)) - {Span} and _bytes_of_point(layout, region) < SMALL_COPY_BYTES:
        return []
    counts = [part.cell_count(edges) for part in parts]
    run_counts, total = [part.run_count(edges) for part in parts], math.prod(counts)
    if math.prod(run_counts) > 3 ** len(parts) + total * nbytes // SMALL_COPY_BYTES:
        return []
    alike = layout.lies_like(region.array)
    starts = [0] if most is None or total <= most else _step_starts(counts, most, coarse=alike)
    if most and (left := len(starts) % threads):
        starts[-left:] = _last_round(counts, starts[-left], most, threads)
    moves: list[_Move] = [(region.array, layout.dtype, 0, ())]
    unit = 1
    for axis in reversed(range(len(edges))):
        count = counts[axis]
        cuts: set[int] = set()
        if len(starts) > 1 and run_counts[axis] < count:
            # No move may reach into the next step.
            cuts = {start // unit % count for start in starts}
            cuts.update([start // unit % count + 1 for start in starts if start % unit])
        moves = _divided(moves, axis, parts[axis].runs(edges, cuts), unit * nbytes, layout.strides[axis])
        if axis == len(edges) - 1 and not alike:
            moves = list(map(_by_rows, moves))
        unit *= count
    grouped = [moves]
    if len(starts) > 1:
        grouped, firsts = [[] for _ in starts], [start * nbytes for start in starts]
        for outside, dtype, offset, strides in moves:
            step = bisect_right(firsts, offset) - 1
            grouped[step].append((outside, dtype, offset - firsts[step], strides))
    steps: list[tuple[slice, TwoWay]] = []
    for start, stop, group in zip(starts, [*starts[1:], total], grouped, strict=True):
        placement = _Strided(layout, group)
        if alike:
            placement.look_for_block(stop - start)
        steps.append((slice(start, stop), placement))
    return steps


def _bytes_of_point(layout: Layout, region: Region) -> float:
    """How much of a cell is selected, on average, at one listed index."""
    spans = [part for part in region.parts if isinstance(part, Span)]
    return layout.dtype.itemsize * math.prod([span.count / span.cell_count(layout.edges) for span in spans])


def _step_starts(counts: list[int], most: int, *, coarse: bool) -> list[int]:
    """The first cell of each step. Steps are boxes, unless they are so few that their lengths must match."""
    unit = total = math.prod(counts)
    steps = -(-total // most)
    for count in counts:
        rows, unit = total // unit, unit // count
        if coarse or steps > _FEW_STEPS:
            if 2 * unit <= 3 * most:
                steps = rows * -(-count // ((most + unit // 2) // unit))
                break
        elif -(-total // (unit * steps)) * unit * 15 <= most * 16:
            break
    units = total // unit
    return sorted({-(-units * step // steps) * unit for step in range(steps)} - {total})


def _last_round(counts: list[int], first: int, most: int, threads: int) -> list[int]:
    """The first cell of each step from `first` on, along as early an axis as lets them be nearly even."""
    unit = total = math.prod(counts)
    length = _length_in_last_round(total - first, most, threads)
    for count in counts:
        unit //= count
        if -length % unit * 4 <= length:
            break
    return list(range(first, total, length + -length % unit))


def _divided(moves: list[_Move], axis: int, runs: list[Run], cell_stride: int, stride: int) -> list[_Move]:
    """Each move, cut along one more axis into the runs of cells that are selected alike."""
    divided: list[_Move] = []
    before = (_ALL,) * axis
    for ranks, within, destination in runs:
        key, cells = (*before, destination), ranks.stop - ranks.start
        first = ranks.start * cell_stride + within.start * stride
        step = stride * within.step if within.stop - within.start > 1 else stride
        for outside, dtype, offset, strides in moves:
            view = outside[key]
            if cells == 1:
                divided.append((view, dtype, offset + first, (step, *strides)))
            else:
                view = view.reshape(*view.shape[:axis], cells, -1, *view.shape[axis + 1 :])
                divided.append((view, dtype, offset + first, (cell_stride, step, *strides)))
    return divided


def _by_rows(move: _Move) -> _Move:
    outside, dtype, offset, strides = move
    row = row_type(outside, dtype, strides[-1])
    return move if row is None else (outside.view(row), row, offset, strides)


def _scattered(layout: Layout, region: Region) -> TwoWay:
    return (_Masked if Mask in map(type, region.parts) else _Scattered)(layout, region)


class _Masked(TwoWay):
    """Planned in its own step, since a mask's positions take more time and memory than its values."""

    def __init__(self, layout: Layout, region: Region) -> None:
        self._layout, self._region = layout, region

    def unload(self, block: Block) -> None:
        _Scattered(self._layout, self._region).unload(block)

    def load(self, block: Block) -> None:
        _Scattered(self._layout, self._region).load(block)

    def unload_fill(self) -> None:
        self._region.array[places_of(self._region)] = self._layout.fill


class _Scattered(TwoWay):
    """Fancy indexing: `cells[pick].reshape(lengths)[positions]` are the values for `destinations`.

    `cells` views a block with the axes of each part side by side. Picking one part's points first keeps the
    reshape, which may copy, small.
    """

    def __init__(self, layout: Layout, region: Region) -> None:
        parts, edges = region.parts, layout.edges
        counts = [part.cell_count(edges) for part in parts]
        axes: list[int] = []
        pick: list[Any] = []
        lengths, positions, destinations = [], [], []
        for place, part in enumerate(parts):
            position: Any
            destination: Any
            if isinstance(part, Points) and not pick:
                within, destination = part.in_cells(edges)
                pick = [_ALL] * len(axes) + within
                length, position = part.count, slice(0, part.count, 1)
            else:
                length = counts[place] * math.prod([edges[axis] for axis in part.axes])
                position, destination = part.in_tile(edges)
            axes += [place, *[len(parts) + layout.stored_at[axis] for axis in part.axes]]
            lengths.append(length)
            positions.append(position)
            destinations.append(_sliced(destination))
        self._fill, self._region, self._array = layout.fill, region, region.array
        self._row = _short_row(layout, region)
        if self._row is not None:
            self._within_row, self._array = positions[-1], region.array[..., destinations[-1]].view(self._row)
            lengths[-1], positions[-1], destinations[-1] = 1, slice(0, 1, 1), slice(0, 1, 1)
        self._shape, self._axes = (*counts, *layout.stored_shape), axes
        self._pick, self._lengths = (*pick, ...), lengths
        self._positions, self._destinations = outer(positions), outer(destinations)
        # Objects have no strided placement, since NumPy will not view them at an offset.
        if layout.dtype.hasobject and not pick and layout.lies_like(region.array) and region.fills(edges):
            values = region.array[self._destinations]
            self.in_place = values.reshape(-1, *layout.stored_shape) if values.flags.c_contiguous else None

    def _cells(self, block: Block) -> NDArray[Any]:
        cells = block.reshape(self._shape).transpose(self._axes)
        return cells if self._row is None else cells[..., self._within_row].view(self._row)

    def unload(self, block: Block) -> None:
        tile = self._cells(block)[self._pick].reshape(self._lengths)
        self._array[self._destinations] = tile[self._positions]

    def load(self, block: Block) -> None:
        cells = self._cells(block)
        picked = cells[self._pick]
        tile = picked.reshape(self._lengths)
        tile[self._positions] = self._array[self._destinations]
        if not np.may_share_memory(tile, block):
            cells[self._pick] = tile.reshape(picked.shape)

    def unload_fill(self) -> None:
        self._region.array[places_of(self._region)] = self._fill


def _short_row(layout: Layout, region: Region) -> np.dtype[Any] | None:
    """The type that moves the last part as one item: NumPy sets up a loop for each row that it indexes."""
    if len(region.parts) < 2 or layout.dtype.hasobject or not isinstance(last := region.parts[-1], Span):
        return None
    if last.cell_count(layout.edges) > 1:
        return None
    rows = region.array[..., last.destination()]
    return row_type(rows, layout.dtype, last.step * layout.strides[last.axis])


def _sliced(places: slice | Indices) -> slice | Indices:
    """A slice, if they follow each other as those of a sorted list do."""
    if isinstance(places, slice):
        return places
    first, last = places.item(0), places.item(-1)
    unbroken = last - first == len(places) - 1 and (places[1:] > places[:-1]).all()
    return slice(first, last + 1) if unbroken else places


def places_of(region: Region) -> tuple[Any, ...]:
    """The key of the region's elements in the caller's array."""
    return outer([part.destination() for part in region.parts])


def outer(keys: list[Any]) -> tuple[Any, ...]:
    """A NumPy key that applies each slice or array to its own axis."""
    arrays = [place for place, key in enumerate(keys) if not isinstance(key, slice)]
    if len(arrays) > 1:
        first, end = arrays[0], arrays[-1] + 1
        mesh = [np.arange(k.start, k.stop, k.step) if isinstance(k, slice) else k for k in keys[first:end]]
        keys[first:end] = np.ix_(*mesh)
    return (*keys, ...)
