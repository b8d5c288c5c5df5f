"""Decoding by the libdeflate inside `deflate`, whose own wrapper makes a new buffer for every chunk."""

from __future__ import annotations

from ctypes import c_int, c_size_t, c_void_p
from functools import partial
from itertools import count, repeat

import deflate
import numpy as np

from blazarr.buffers import Packed
from blazarr.codecs import native

# The compiled module's name differs between releases.
_function = partial(native.function, deflate.gzip_decompress.__self__)
_create = _function("libdeflate_alloc_decompressor", c_void_p)
# The input and its length, the output and its length, and where to tell how much of each was used.
_ARGUMENTS = (c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p, c_void_p)
_decode_gzip = _function("libdeflate_gzip_decompress_ex", c_int, *_ARGUMENTS)
_decode_zlib = _function("libdeflate_zlib_decompress_ex", c_int, *_ARGUMENTS)

AVAILABLE = all((_create, _decode_gzip, _decode_zlib))

# Decompressors, of a few KB each. Popping and appending are atomic, so no lock can be left held by a fork.
_idle: list[int] = []


def fill(out: memoryview, encoded: Packed, size: int, *, gzip: bool) -> bool:
    """Whether each chunk is one stream, with nothing after it, that decodes to its `size` bytes of `out`."""
    if len(out) != size * len(encoded) or min(encoded.lengths, default=0) <= 0:
        return False
    try:
        decompressor = _idle.pop()
    except IndexError:
        if not (decompressor := _create()):
            return False
    used = np.zeros(len(encoded), np.uintp)
    # With no Python between the calls, threads seldom meet at the GIL.
    failures = map(
        _decode_gzip if gzip else _decode_zlib,
        repeat(decompressor),
        map(native.address(encoded.whole).__add__, encoded.starts),
        encoded.lengths,
        count(native.address(out), size),
        repeat(size),
        count(native.address(used.data), used.itemsize),
        repeat(None),
    )
    try:
        return not any(failures) and used.tolist() == encoded.lengths
    finally:
        _idle.append(decompressor)
