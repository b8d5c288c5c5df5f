"""Fill values, bit for bit: every spelling in JSON, and what users pass."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from blazarr.format.documents import brief
from blazarr.format.dtypes import DType, kind_of

Fill = np.ndarray[Any, Any]

_NOT_A_TIME = -(2**63)


def default_fill(dtype: DType) -> Fill:
    """What an array has when its fill value is not given, or is null."""
    return _time(_NOT_A_TIME, dtype) if dtype.kind in "mM" else blank(dtype)


def blank(dtype: DType) -> Fill:
    return boxed(b"") if dtype.kind == "O" else np.zeros((), dtype)


def boxed(value: object) -> Fill:
    fill = np.empty((), object)
    fill[()] = value
    return fill


def parse_fill(value: Any, dtype: DType) -> Fill:
    """The 0-d array that a JSON fill value stands for."""
    try:
        with np.errstate(all="ignore"):
            return _parse(value, dtype)
    except (ValueError, TypeError, OverflowError) as cause:
        raise _unfit(value, dtype, cause) from None


def cast_fill(value: Any, dtype: DType) -> Fill:
    """The 0-d array for a user's fill value, which the type must be able to hold."""
    try:
        with np.errstate(all="ignore", over="raise"):
            return _cast(value, dtype)
    except (ValueError, TypeError, ArithmeticError) as cause:
        raise _unfit(value, dtype, cause) from None


def _unfit(value: object, dtype: DType, cause: Exception) -> ValueError:
    return ValueError(f"fill_value {brief(value)} does not suit the data type {dtype}: {cause}")


def _cast(value: Any, dtype: DType) -> Fill:
    if isinstance(value, str):
        value = str.__str__(value)  # an enum's value, not its name
    if dtype.kind in "mM" and hasattr(value, "to_numpy"):
        value = value.to_numpy()[()]  # NumPy would drop the nanoseconds of pandas' times
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        if value.dtype.kind == dtype.kind in "fcmMV" and (dtype.names or value.dtype == dtype):
            return np.array(value, dtype)
        if value.dtype.kind not in "mM":
            value = value.item()
    if dtype.kind in "mM" and not isinstance(value, int | float):
        return _exact_time(value, dtype)
    if dtype.names is not None and isinstance(value, tuple | list):
        if len(value) != len(dtype.names):
            raise ValueError(f"the type has {len(dtype.names)} fields")
        return _record(dict(zip(dtype.names, value, strict=True)), dtype, _cast_field)
    if dtype.names is not None and isinstance(value, int | float):
        return _record(dict.fromkeys(dtype.names if value else (), value), dtype, _spread)
    if dtype.names is not None and isinstance(value, dict):
        return _record(value, dtype, _named_field)
    if dtype.kind in "OS" and isinstance(value, int | float) and value:
        value = str(value)
    if dtype.kind in "OS" and isinstance(value, str):
        value = value.encode()
    if dtype.kind in "TU" and isinstance(value, bytes):
        value = value.decode()
    if dtype.kind in "OSV" and isinstance(value, bytes):
        return _from_bytes(value, dtype)
    if dtype.kind == "c" and isinstance(value, str) and value.rstrip(" )").lower().endswith("j"):
        value = complex(value)
    if dtype.kind == "c" and isinstance(value, complex | tuple):
        value = [value.real, value.imag] if isinstance(value, complex) else list(value)
    fill = _parse(value, dtype)
    # The small floats have no way to signal an overflow, and some have no NaN.
    if kind_of(dtype) == "f" and isinstance(value, int | float) and not _is_near(float(fill), value):
        raise ValueError(f"it would become {float(fill)}")
    return fill


def _is_near(held: float, given: float) -> bool:
    return math.isnan(held) if math.isnan(given) else math.isclose(held, given, rel_tol=0.5, abs_tol=1)


def _exact_time(value: Any, dtype: DType) -> Fill:
    """NumPy would cut what is finer than the unit, and wrap what is out of range."""
    fill = np.array(value, dtype).reshape(())
    if np.isnat(fill) or (dtype.kind == "m" and isinstance(value, str)):  # These have no unit of their own.
        return fill
    if fill.astype((given := np.array(value, f"{dtype.kind}8")).dtype) != given:
        raise ValueError(f"it would become {fill}")
    return fill


def _cast_field(value: Any, dtype: DType) -> Any:
    if dtype.shape and not np.isscalar(value):
        # Of records, only NumPy can tell the fields from the axes.
        is_nested = isinstance(value, list | tuple) and not dtype.base.names
        return [_cast_field(item, dtype) for item in value] if is_nested else value
    return _cast(value, dtype.base)


def _spread(number: float, dtype: DType) -> Fill:
    """One number for every field means what it does in NumPy, but no integer may be wrapped or cut."""
    base = dtype.base
    return _cast(number, base) if base.names or base.kind in "iu" else np.full((), number, base)


def _named_field(value: Any, dtype: DType) -> Any:
    """A dict may come from metadata, where text spells bytes in base64."""
    return _parse(value, dtype.base) if isinstance(value, str) else _cast_field(value, dtype)


def _record(fields: dict[str, Any], dtype: DType, convert: Callable[[Any, DType], Any]) -> Fill:
    if unknown := fields.keys() - set(dtype.names or ()):
        raise ValueError(f"there is no field {brief(min(unknown))}")
    fill = blank(dtype)
    for name, item in fields.items():
        fill[name] = convert(item, dtype[name])
    return fill


def _parse(value: Any, dtype: DType) -> Fill:
    kind = kind_of(dtype)
    if value is None:
        return default_fill(dtype)
    if kind in "biuf" and isinstance(value, list) and len(value) == 1:  # R and netCDF wrap scalars
        value = value[0]
    if kind in "biu":
        number = _integer(value)
        if not -(2**63) <= number < 2**64 or int(fill := np.array(number).astype(dtype)) != number:
            raise ValueError("it is out of range")
        return fill
    if kind == "f":
        return _float(value, dtype)
    if kind == "c":
        return _complex(value, dtype)
    if kind in "mM":
        return _time(value, dtype)
    if isinstance(value, int | float) and value == 0:  # zarr-python 2's default for every type
        return blank(dtype)
    if kind in "TU":
        if not isinstance(value, str | int | float):  # zarr-python 2 took a number, such as NaN, for objects
            raise ValueError("it is not a string")
        if kind == "U" and len(str(value).rstrip("\0")) > dtype.itemsize // 4:
            raise ValueError("it is too long")
        return np.array(str(value), dtype)
    if dtype.names is not None and isinstance(value, dict):
        return _record(value, dtype, lambda item, field: _parse(item, field.base))
    return _from_bytes(_bytes(value, text_allowed=kind != "V"), dtype)


def _integer(value: Any) -> int:
    if isinstance(value, str):  # netCDF-C and GDAL quote numbers
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        value = int(value) if re.fullmatch(r"[-+]?[0-9]+", value) else float(value)
    with suppress(TypeError, ValueError, ArithmeticError):
        if int(value) == value:
            return int(value)
    raise ValueError("it is not a whole number")


def _float(value: Any, dtype: DType) -> Fill:
    if isinstance(value, str) and value[:2].lower() == "0x":
        if len(value) != 2 + 2 * dtype.itemsize:
            raise ValueError(f"a bit pattern needs {2 * dtype.itemsize} hexadecimal digits")
        return np.array(int(value, 16), _bits(dtype)).view(dtype)
    if isinstance(value, list | dict):
        raise ValueError("it is not a number")
    return np.array(float(value)).astype(dtype)


def _bits(dtype: DType) -> DType:
    return np.dtype(f"{dtype.str[0]}u{dtype.itemsize}")


def _part(dtype: DType) -> DType:
    return np.dtype(f"{dtype.str[0]}f{dtype.itemsize // 2}")


def _complex(value: Any, dtype: DType) -> Fill:
    match value:
        case [real, imaginary] | {"re": real, "im": imaginary}:  # the latter is Julia's
            parts = real, imaginary
        case _:
            parts = value, 0
    return _from_bytes(b"".join(_float(part, _part(dtype)).tobytes() for part in parts), dtype)


def _time(value: Any, dtype: DType) -> Fill:
    if isinstance(value, str) and not re.fullmatch(r"[-+]?[0-9]+", value):
        return np.array(value, dtype)
    ticks = _integer(value)
    # Early zarr-python wrote NaT as an unsigned number.
    return np.array(_NOT_A_TIME if ticks == 2**63 else ticks, f"{dtype.str[0]}i8").view(dtype)


def _bytes(value: Any, text_allowed: bool) -> bytes:
    if isinstance(value, list):
        return bytes(value)
    if not isinstance(value, str):
        raise ValueError("it is neither base64 nor a list of bytes")
    try:
        return base64.b64decode(value, validate=True)
    except ValueError:
        if text_allowed:  # from before the specification asked for base64
            return value.encode()
        raise ValueError("it is not base64") from None


def _from_bytes(data: bytes, dtype: DType) -> Fill:
    if dtype.kind == "O":
        return boxed(data)
    if dtype.kind == "S" or not any(data):
        data = data.rstrip(b"\0").ljust(dtype.itemsize, b"\0")
    if len(data) != dtype.itemsize:
        raise ValueError(f"it has {len(data)} bytes and the type has {dtype.itemsize}")
    return np.frombuffer(data, dtype).reshape(())


def spell_fill(fill: Fill, zarr_format: int) -> Any:
    """The JSON for a fill value. v2 has one spelling for every NaN."""
    dtype, kind = fill.dtype, kind_of(fill.dtype)
    if kind in "bTU":
        return fill.item()
    if kind in "iu":
        return int(fill)
    if kind in "mM":
        return int(fill.view(f"{dtype.str[0]}i8"))
    if kind == "c":
        return [spell_fill(part, zarr_format) for part in (fill.real, fill.imag)]
    if kind == "f":
        with np.errstate(all="ignore"):
            number = float(fill)
            if math.isfinite(number):
                return number
            if math.isinf(number):
                return "Infinity" if number > 0 else "-Infinity"
            if zarr_format == 2 or fill.tobytes() == _float("NaN", dtype).tobytes():
                return "NaN"
        return f"0x{int(fill.view(_bits(dtype))):0{2 * dtype.itemsize}x}"
    if dtype.names is not None and zarr_format == 3:
        return {name: spell_fill(fill[name], zarr_format) for name in dtype.names}
    return base64.b64encode(fill.item() if kind in "OS" else fill.tobytes()).decode()
