"""From zarr-python's batch, which has an item for each stored object, back to the selection that made it.

The items are the product, in C order, of what is selected in each cell along each axis; or they are the
points of a coordinate selection, grouped by cell.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from blazarr.indexing import Edges, Selection, select_coordinates, select_orthogonal

# The object's StorePath, its ArraySpec, what is selected in it, where that goes, and whether it is all.
Item: TypeAlias = tuple[Any, Any, Any, Any, bool]
Selector: TypeAlias = Callable[[Any, Edges], Selection]


def rebuild(
    batch: Sequence[Item], drop_axes: Sequence[int], edges: Edges, cell_of: Callable[[Item], Edges]
) -> tuple[tuple[Any, ...], Selector]:
    """A key into the whole array, and the function that interprets it."""
    first, last = batch[0], batch[-1]
    if not isinstance(first[3], tuple):
        cells = list(map(cell_of, batch))
        return tuple(
            _indices([(cell[axis] * edge, item[2][axis], item[3]) for cell, item in zip(cells, batch)])  # noqa: B905
            for axis, edge in enumerate(edges)
        ), select_coordinates

    low = cell_of(first)
    high = low if last is first else cell_of(last)
    key: list[Any] = []
    cells, out_axis = [], 0
    for axis, (inside, edge) in enumerate(zip(first[2], edges, strict=True)):
        if isinstance(inside, slice):
            key.append(
                slice(low[axis] * edge + inside.start, high[axis] * edge + last[2][axis].stop, inside.step)
            )
            out_axis += 1
        elif not isinstance(inside, np.ndarray):
            key.append(low[axis] * edge + inside)
        elif axis in drop_axes:
            key.append(low[axis] * edge + inside.item())
        else:
            cells = cells or list(map(cell_of, batch))
            by_cell = {cell[axis]: item for cell, item in zip(cells, batch, strict=True)}
            pieces = [(at * edge, item[2][axis], item[3][out_axis]) for at, item in by_cell.items()]
            key.append(_slice_if_even(_indices(pieces)))
            out_axis += 1
    return tuple(key), select_orthogonal


def _indices(pieces: list[tuple[int, NDArray[Any], Any]]) -> NDArray[np.intp]:
    """One axis's indices in the caller's order, from each cell's origin, its own indices and their places."""
    found = [np.flatnonzero(inside) if inside.dtype == bool else inside.ravel() for _, inside, _ in pieces]
    indices = np.empty(sum(map(len, found)), np.intp)
    for (origin, _, places), inside in zip(pieces, found, strict=True):
        indices[places if isinstance(places, slice) else places.ravel()] = inside + origin
    return indices


def _slice_if_even(indices: NDArray[np.intp]) -> slice | NDArray[np.intp]:
    """zarr-python spells slices out as arrays when they stand beside other arrays or integers."""
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step > 0 and (indices[1:] - indices[:-1] == step).all():
        return slice(int(indices[0]), int(indices[-1]) + 1, step)
    return indices
