"""Has another thread fetch the pages of a read's result, while the caller is at other work.

Fresh memory costs a fault for each page, which can take a tenth of a read.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from typing import Any

from numpy.typing import NDArray

from blazarr.engine import pool
from blazarr.storage.linux import is_unfiltered, libc

# Less does not pay for waking a thread.
_LEAST_BYTES = 256 << 10
# From this size NumPy asks for huge pages, and they take longer to fetch than a read takes to plan.
_PIECE_BYTES = 4 << 20
_POPULATE_FOR_WRITING = 23  # which changes no byte


def while_planning(result: NDArray[Any]) -> contextlib.AbstractContextManager[None]:
    """For a read that will soon have work for every thread."""
    return _ahead(result) if result.nbytes < _PIECE_BYTES else contextlib.nullcontext()


def while_decoding(result: NDArray[Any]) -> contextlib.AbstractContextManager[None]:
    """For a read that leaves threads idle."""
    return _ahead(result) if result.nbytes >= _PIECE_BYTES else contextlib.nullcontext()


def _ahead(result: NDArray[Any]) -> contextlib.AbstractContextManager[None]:
    library = libc()
    if library is None or not (result.nbytes >= _LEAST_BYTES and result.flags.forc and is_unfiltered()):
        return contextlib.nullcontext()
    start, resident = result.ctypes.data, ctypes.create_string_buffer(1)
    library.mincore((start + result.nbytes // 2) & -mmap.PAGESIZE, 1, resident)
    if resident.raw[0] & 1:
        return contextlib.nullcontext()
    end = start + result.nbytes
    pieces = range(start & -mmap.PAGESIZE, end, _PIECE_BYTES)
    return pool.meanwhile(
        pieces, lambda at: library.madvise(at, min(end - at, _PIECE_BYTES), _POPULATE_FOR_WRITING)
    )
