"""The names of an array's dimensions: a field in v3, and in v2 a convention of xarray or of netCDF."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from blazarr.format.array import ArrayMetadata

DIMENSIONS = "_ARRAY_DIMENSIONS"


def dimension_names(metadata: ArrayMetadata) -> tuple[Any, ...] | None:
    """None unless there is a name for each dimension."""
    if metadata.zarr_format == 3:
        return metadata.dimension_names
    if (names := metadata.attributes.get(DIMENSIONS)) is None:
        names = _netcdf_names({**metadata.documents()[".zarray"], **metadata.attributes})
    if not isinstance(names, list) or any(isinstance(name, list | dict) for name in names):
        return None
    return tuple(names) if len(names) == metadata.ndim else None


def _netcdf_names(fields: Mapping[str, Any]) -> list[str] | None:
    """Releases of netCDF-C differ in the spelling, and in whether it is in .zarray or .zattrs."""
    for name, value in fields.items():
        if name.lower() == "_nczarr_array" and isinstance(value, Mapping):
            paths = value.get("dimrefs", value.get("dimension_references"))
            if isinstance(paths, list):
                return [str(path).rpartition("/")[2] for path in paths]
    return None
