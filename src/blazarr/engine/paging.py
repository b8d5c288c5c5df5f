"""Has another thread fetch the pages of a short read's result, while the caller is still planning.

Fresh memory costs a fault for each page, which can take a tenth of such a read.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from typing import Any

from numpy.typing import NDArray

from blazarr.engine import pool
from blazarr.storage.linux import is_unfiltered, libc

# Less does not pay for waking a thread, and for more NumPy asks for huge pages.
_WORTH_PAGING = range(256 << 10, 4 << 20)
_POPULATE_FOR_WRITING = 23  # which changes no byte


def ahead(result: NDArray[Any]) -> contextlib.AbstractContextManager[None]:
    library = libc()
    if library is None or not (result.nbytes in _WORTH_PAGING and result.flags.forc and is_unfiltered()):
        return contextlib.nullcontext()
    start, resident = result.ctypes.data, ctypes.create_string_buffer(1)
    library.mincore((start + result.nbytes // 2) & -mmap.PAGESIZE, 1, resident)
    if resident.raw[0] & 1:
        return contextlib.nullcontext()
    first_page = start & -mmap.PAGESIZE
    return pool.meanwhile(lambda: library.madvise(first_page, result.nbytes, _POPULATE_FOR_WRITING))
