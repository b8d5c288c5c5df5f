"""One zstd frame from parts that are compressed side by side, as the library's own threads would make it.

Those copy their input and output, and come on top of ours. This uses the zstd inside numcodecs instead.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from ctypes import Structure, c_int, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from functools import partial

import numcodecs
import numcodecs.zstd

from blazarr.buffers import Buffer
from blazarr.codecs import native
from blazarr.codecs.base import Crew, copy_into, empty
from blazarr.codecs.zstd_frames import MAGIC
from blazarr.codecs.zstd_native import IS_TESTED

# Higher levels look so far back that parts would cost them size.
HIGHEST_LEVEL = 8

# The magic number, flags, the window and the size.
_HEADER = struct.Struct("<IBBQ")
_SIZE_IN_EIGHT_BYTES = 0xC0
_EMPTY_LAST_BLOCK = b"\1\0\0"
_DICTIONARY_MAGIC = b"\x37\xa4\x30\xec"
_UNKNOWN_SIZE = (1 << 64) - 1


class _Parameters(Structure):
    _fields_ = (("window_log", c_uint), ("others", c_uint * 9))


_function = partial(native.function, numcodecs.zstd)
_parameters = _function("ZSTD_getParams", _Parameters, c_int, c_uint64, c_size_t)
_create = _function("ZSTD_createCCtx", c_void_p)
_free = _function("ZSTD_freeCCtx", c_size_t, c_void_p)
_bound = _function("ZSTD_compressBound", c_size_t, c_size_t)
# An error is a negative count.
_begin = _function(
    "ZSTD_compressBegin_advanced", c_ssize_t, c_void_p, c_void_p, c_size_t, _Parameters, c_uint64
)
_continue = _function("ZSTD_compressContinue", c_ssize_t, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)
_forget_offsets = _function("ZSTD_invalidateRepCodes", None, c_void_p)

AVAILABLE = IS_TESTED and all((_parameters, _create, _free, _bound, _begin, _continue, _forget_offsets))


def frame(level: int, size: int, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
    parameters = _parameters(level, size, 0)
    # A part may look into the one before by an eighth of the window, which the header adds to it.
    yield _HEADER.pack(MAGIC, _SIZE_IN_EIGHT_BYTES, parameters.window_log - 10 << 3 | 1, size)
    parts = _overlapping(pieces, 1 << parameters.window_log - 3)
    yield from crew.map(lambda part: _blocks(parameters, *part), parts, crew.share_of(size))
    yield _EMPTY_LAST_BLOCK


def _overlapping(pieces: Iterable[Buffer], overlap: int) -> Iterator[tuple[memoryview, memoryview]]:
    """Each piece, with the end of the one before just in front of it in memory.

    Were they apart, zstd would take a forgotten offset for a match, and write wrong blocks with no error.
    """
    seen = empty(0)
    for piece in pieces:
        data = memoryview(piece)
        if seen[:4] == _DICTIONARY_MAGIC:  # it would be parsed as one
            seen = seen[1:]
        if len(seen) and native.address(seen) + len(seen) != native.address(data):
            both = empty(len(seen) + len(data))
            copy_into(both[: len(seen)], seen)
            copy_into(both[len(seen) :], data)
            seen, data = both[: len(seen)], both[len(seen) :]
        yield seen, data
        seen = data[-overlap:]


def _blocks(parameters: _Parameters, seen: memoryview, data: memoryview) -> Buffer:
    out = empty(_bound(len(data)))
    if not (context := _create()):
        raise MemoryError("no memory for a zstd context")
    try:
        source, target = native.address(data), native.address(out)
        _checked(_begin(context, source - len(seen), len(seen), parameters, _UNKNOWN_SIZE))
        _checked(_continue(context, target, len(out), None, 0))  # a header, which the blocks overwrite
        # A frame begins with three offsets that a block may repeat. Further on, they are others.
        _forget_offsets(context)
        return out[: _checked(_continue(context, target, len(out), source, len(data)))]
    finally:
        _free(context)


def _checked(count: int) -> int:
    if count < 0:
        raise RuntimeError(f"zstd could not compress a chunk (its error {-count})")
    return count
