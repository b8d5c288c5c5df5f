"""xarray's conventions, which differ between the formats.

In v2 the dimensions are an attribute, and the fill value marks missing data. In v3 the dimensions are
a field, the fill value marks nothing, and the mark is the attribute `_FillValue`.
"""

from __future__ import annotations

import base64
import struct
from typing import Any, NamedTuple

import numpy as np

from blazarr.format import ArrayMetadata
from blazarr.format.dimensions import DIMENSIONS, dimension_names
from blazarr.format.fill import cast_fill

MASK = "_FillValue"
_NETCDF = ("_nczarr", "_ncproperties")


class Labels(NamedTuple):
    attributes: dict[str, Any]
    dimension_names: tuple[str | None, ...] | None
    fill_value: Any


def labels_for_v3(source: ArrayMetadata) -> Labels:
    names, attributes = dimension_names(source), dict(source.attributes)
    if names is None or not all(isinstance(name, str | None) for name in names):
        return Labels(attributes, None, source.fill)
    # These describe the v2 layout, and xarray hides them only there.
    attributes = {name: value for name, value in attributes.items() if not name.lower().startswith(_NETCDF)}
    attributes.pop(DIMENSIONS, None)
    mask = attributes.get(MASK) if source.fill_value is None else source.fill_value
    if mask is not None and None not in names and (spelled := _spell(mask, source.dtype)) is not None:
        attributes[MASK] = spelled
    return Labels(attributes, names, source.fill)


def labels_for_v2(source: ArrayMetadata, in_dataset: bool) -> Labels:
    """`in_dataset` says that the array is in a group whose arrays name their dimensions."""
    names, attributes, fill = source.dimension_names, dict(source.attributes), source.fill
    if names is None and in_dataset and not source.ndim:
        names = ()
    if names is None:
        return Labels(attributes, None, fill)
    attributes[DIMENSIONS] = list(names)
    if (mask := _read(attributes.get(MASK), source.dtype)) is not None:
        del attributes[MASK]
        return Labels(attributes, None, mask)
    masks_nothing = source.dtype.kind in "fcmM" and bool(np.isnan(fill))
    return Labels(attributes, None, None if in_dataset and None not in names and not masks_nothing else fill)


def _spell(value: Any, dtype: np.dtype[Any]) -> Any:
    """None where xarray has no way to write the value."""
    try:
        match dtype.kind:
            case "f":
                return base64.standard_b64encode(struct.pack("<d", float(value))).decode()
            case "c":
                return [_spell(part, np.dtype(float)) for part in (complex(value).real, complex(value).imag)]
            case "b" | "i" | "u":
                return bool(value) if dtype.kind == "b" else int(value)
            case "S" | "U" | "T":
                return value.decode("ascii") if isinstance(value, bytes) else str(value)
    except (TypeError, ValueError):
        pass
    return None


def _read(value: Any, dtype: np.dtype[Any]) -> Any:
    """None unless it is a value of the type."""
    try:
        if dtype.kind == "f" and isinstance(value, str):
            (value,) = struct.unpack("<d", base64.standard_b64decode(value))
        elif dtype.kind == "c" and isinstance(value, list):
            value = complex(*(_read(part, np.dtype(float)) for part in value))
        return None if value is None else cast_fill(value, dtype)
    except (TypeError, ValueError, OverflowError, struct.error):
        return None
