"""Selections, and how they fall on a grid of cells (shards, chunks or slabs of a chunk)."""

from blazarr.indexing.parts import Edges, Part, Points, Span
from blazarr.indexing.regions import Cells, Region, split
from blazarr.indexing.selection import (
    Selection,
    select,
    select_basic,
    select_blocks,
    select_coordinates,
    select_orthogonal,
)

__all__ = [
    "Cells",
    "Edges",
    "Part",
    "Points",
    "Region",
    "Selection",
    "Span",
    "select",
    "select_basic",
    "select_blocks",
    "select_coordinates",
    "select_orthogonal",
    "split",
]
