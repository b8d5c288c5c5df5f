"""The C functions inside codec packages, whose own wrappers hold the GIL for longer, or copy."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from blazarr.buffers import Buffer


def function(module: ModuleType, name: str, result_type: Any, *argument_types: Any) -> Any:
    """None if this build of the module hides it."""
    found = None
    with suppress(OSError, AttributeError):
        found = getattr(ctypes.CDLL(module.__file__), name)
        found.restype, found.argtypes = result_type, argument_types
    return found


def address(data: Buffer) -> int:
    """Where the bytes are, for as long as the caller holds `data`."""
    if type(data) is bytes:
        return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(data))
    except (TypeError, ValueError):  # it is read-only, or empty
        return int(np.frombuffer(data, np.uint8).ctypes.data)
