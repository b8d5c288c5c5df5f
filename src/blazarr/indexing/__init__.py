"""Selections, and how they fall on a grid of cells (shards, chunks or slabs of a chunk)."""

from blazarr.indexing.crops import Crops, cropped
from blazarr.indexing.masks import Mask
from blazarr.indexing.parts import Edges, Points, Span
from blazarr.indexing.regions import Cells, Part, Region, split
from blazarr.indexing.selection import (
    Selection,
    select,
    select_basic,
    select_blocks,
    select_coordinates,
    select_orthogonal,
)
from blazarr.indexing.stacking import stacked

__all__ = [
    "Cells",
    "Crops",
    "Edges",
    "Mask",
    "Part",
    "Points",
    "Region",
    "Selection",
    "Span",
    "cropped",
    "select",
    "select_basic",
    "select_blocks",
    "select_coordinates",
    "select_orthogonal",
    "split",
    "stacked",
]
