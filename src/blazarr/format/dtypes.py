"""Data types: their spellings in both formats, to and from NumPy."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from blazarr.format.documents import Document, as_count, as_extension, as_list, brief

DType = np.dtype[Any]

STRING: DType = np.dtypes.StringDType()
OBJECT: DType = np.dtype(object)
ITEM_LIMIT = 64 << 20

_NUMBERS = {dtype.name: dtype for dtype in map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())}  # noqa: SIM905
_NAMED: dict[str, DType] = {
    **_NUMBERS,
    "complex_float32": np.dtype("c8"),
    "complex_float64": np.dtype("c16"),
    "string": STRING,
    "bytes": OBJECT,
    "variable_length_bytes": OBJECT,
}
_SIZED = {"U": "fixed_length_utf32", "S": "null_terminated_bytes", "V": "raw_bytes"}
_TIMES = {"M": "numpy.datetime64", "m": "numpy.timedelta64"}
_KIND_OF_NAME = {name: kind for kind, name in (_SIZED | _TIMES).items()}
_UNITS = ("Y", "M", "W", "D", "h", "m", "s", "ms", "us", "μs", "ns", "ps", "fs", "as", "generic")
_ML_NAME = r"bfloat16|float[468]_e[0-9]m[0-9][a-z0-9]*|u?int[24]"
_V2_TIME = r"[Mm]8(\[[0-9]{0,9}([A-Za-zμ]{1,2}|generic)\])?"
_V2_NAME = rf"[<>|=]?(b1|[iu][1248]|f[248]|c8|c16|[SUV][0-9]{{1,9}}|O[48]?|{_V2_TIME})"


def is_ml(dtype: DType) -> bool:
    """Whether the type comes from the ml_dtypes package."""
    return str(dtype.type.__module__).startswith("ml_dtypes")


def kind_of(dtype: DType) -> str:
    """NumPy's kind, but 'f' or 'i' for the types of ml_dtypes, which mostly call themselves 'V'."""
    if is_ml(dtype):
        return "i" if "int" in dtype.name else "f"
    return dtype.kind


def named(name: str) -> DType | None:
    """The type with this v3 name, if it is one that needs no configuration."""
    if name in _NAMED:
        return _NAMED[name]
    if re.fullmatch("r[0-9]{1,10}", name) and int(name[1:]) % 8 == 0:
        return _numpy(f"V{int(name[1:]) // 8}")
    if re.fullmatch(_ML_NAME, name):
        try:
            import ml_dtypes
        except ImportError:
            raise ValueError(f"the data type {name!r} needs ml_dtypes: install blazarr[ml-dtypes]") from None
        if hasattr(ml_dtypes, name):
            return _numpy(getattr(ml_dtypes, name))
    return None


def _numpy(description: Any) -> DType:
    try:
        dtype: DType = np.dtype(description)
    except (TypeError, ValueError, OverflowError) as cause:
        raise ValueError(f"the data type {brief(description)} is invalid ({cause})") from None
    if not 0 < dtype.itemsize <= ITEM_LIMIT:
        raise ValueError(
            f"the data type {brief(description)} must take from 1 byte to {ITEM_LIMIT >> 20} MiB"
        )
    return dtype


def _record(fields: Any, parse: Callable[[Any], DType]) -> DType:
    described = []
    size = 0
    shape: list[Any]
    for field in as_list(fields, "the fields of a record type"):
        match field:
            case {"name": str(name), "data_type": inner} if len(field) == 2:
                shape = []
            case [str(name), inner]:
                shape = []
            case [str(name), inner, lengths]:
                shape = lengths if isinstance(lengths, list) else [lengths]
            case _:
                raise ValueError(f"a record's field must have a name and a type, not {brief(field)}")
        dtype = parse(inner)
        if dtype.kind in "OT":
            raise ValueError(f"the record field {brief(name)} must have a fixed size")
        if shape:
            dtype = _numpy((dtype, tuple(as_count(length, "a field's length") for length in shape)))
        if (size := size + dtype.itemsize) > ITEM_LIMIT:
            raise ValueError(f"a record may take at most {ITEM_LIMIT >> 20} MiB")
        described.append((name, dtype))
    return _numpy(described)


def from_v3(value: Any) -> DType:
    name, configuration = as_extension(value, "data_type")
    if name in ("struct", "structured"):
        return _record(configuration.get("fields"), from_v3)
    kind = _KIND_OF_NAME.get(name)
    if kind in _SIZED:
        size = as_count(configuration.get("length_bytes"), f"length_bytes of {name}")
        if kind == "U" and size % 4:
            raise ValueError(f"length_bytes of {name} must be a multiple of 4, not {size}")
        return _numpy(f"{kind}{size // 4 if kind == 'U' else size}")
    if kind in _TIMES:
        unit = configuration.get("unit")
        scale = as_count(configuration.get("scale_factor", 1), f"scale_factor of {name}")
        if unit not in _UNITS or not 0 < scale < 2**31:
            raise ValueError(f"{name} has an invalid unit or scale_factor: {brief(configuration)}")
        return _numpy(f"{kind}8" if unit == "generic" else f"{kind}8[{scale}{unit}]")
    dtype = named(name)
    if dtype is None or configuration:
        raise ValueError(f"the data type {brief(value if configuration else name)} is not supported")
    return dtype


def from_v2(value: Any) -> DType:
    if isinstance(value, list):
        return _record(value, from_v2)
    if isinstance(value, str):
        if re.fullmatch(_V2_NAME, value) and "[0" not in value:
            return OBJECT if "O" in value else _numpy(value)
        # tensorstore gives the types of ml_dtypes their v3 names.
        if (dtype := named(value)) is not None and dtype.kind not in "OT":
            return dtype
    raise ValueError(f"the data type {brief(value)} is not supported")


def to_v3(dtype: DType) -> str | Document:
    configuration: Document
    if dtype.kind in "OT":
        return "string" if dtype.kind == "T" else "variable_length_bytes"
    if dtype.subdtype is not None:
        raise ValueError(f"Zarr v3 has no spelling for the array field {dtype}; use zarr_format=2")
    if is_ml(dtype) or dtype.name in _NUMBERS:
        return dtype.name
    if dtype.names is not None:
        name = "struct"
        configuration = {
            "fields": [{"name": field, "data_type": to_v3(dtype[field])} for field in dtype.names]
        }
    elif dtype.kind in _SIZED:
        name, configuration = _SIZED[dtype.kind], {"length_bytes": dtype.itemsize}
    elif dtype.kind in _TIMES:
        unit, scale = np.datetime_data(dtype)
        name, configuration = _TIMES[dtype.kind], {"unit": unit, "scale_factor": scale}
    else:
        raise ValueError(f"the data type {dtype} is not supported")
    return {"name": name, "configuration": configuration}


def to_v2(dtype: DType) -> str | list[Any]:
    if dtype.names is not None:
        return [
            [name, to_v2(dtype[name].base), *([list(dtype[name].shape)] if dtype[name].shape else [])]
            for name in dtype.names
        ]
    if dtype.kind in "OT":
        return "|O"
    return dtype.name if is_ml(dtype) else dtype.str


def little_endian(dtype: DType) -> DType:
    """A v3 type has no byte order. Where the bytes of its values matter, they are taken in this one."""
    swaps = sys.byteorder == "big" and dtype.isnative and (dtype.names or dtype.kind in "iufcmMU")
    return dtype.newbyteorder("<") if swaps else dtype
