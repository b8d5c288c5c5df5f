"""Decoding by the zstd inside numcodecs, which is up to a fifth faster than zstandard's on noisy values."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_void_p
from functools import partial

import numcodecs
import numcodecs.zstd

from blazarr.buffers import Buffer
from blazarr.codecs import native
from blazarr.codecs.base import DecodeError, too_long

_RESET_SESSION, _WINDOW_LOG_MAX, _STABLE_OUTPUT = 1, 100, 1001
_NO_ROOM = -70


class _Cursor(Structure):
    _fields_ = (("address", c_void_p), ("size", c_size_t), ("position", c_size_t))


_function = partial(native.function, numcodecs.zstd)
_create = _function("ZSTD_createDCtx", c_void_p)
_free = _function("ZSTD_freeDCtx", c_size_t, c_void_p)
_size_of = _function("ZSTD_sizeof_DCtx", c_size_t, c_void_p)
_set = _function("ZSTD_DCtx_setParameter", c_size_t, c_void_p, c_int, c_int)
_reset = _function("ZSTD_DCtx_reset", c_size_t, c_void_p, c_int)
_decode = _function("ZSTD_decompressDCtx", c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)
# An error is a negative count.
_advance = _function("ZSTD_decompressStream", c_ssize_t, c_void_p, POINTER(_Cursor), POINTER(_Cursor))
_error_name = _function("ZSTD_getErrorName", c_char_p, c_ssize_t)
_version = _function("ZSTD_versionNumber", c_uint)

AVAILABLE = all((_create, _free, _size_of, _set, _reset, _decode, _advance, _error_name, _version))
# A change to what zstd calls experimental could spoil data unseen. Add a release once it is tested.
IS_TESTED = AVAILABLE and _version() in {10506, 10600}


class Context:
    """For one thread at a time."""

    def __init__(self, window_log: int) -> None:
        self._free, self.handle = _free, _create()  # the module may be gone before its last context
        if not self.handle:
            raise MemoryError("no memory for a zstd context")
        _set(self.handle, _WINDOW_LOG_MAX, window_log)

    def __del__(self) -> None:
        if handle := getattr(self, "handle", None):
            self._free(handle)

    def memory_size(self) -> int:
        return int(_size_of(self.handle))

    def fill(self, out: memoryview, frames: Buffer) -> bool:
        count = _decode(self.handle, native.address(out), len(out), native.address(frames), len(frames))
        return bool(count == len(out))


class Stream:
    """Decodes the frames that `more` gives piece by piece, until a piece is empty."""

    def __init__(self, context: Context, more: Callable[[], Buffer]) -> None:
        _reset(context.handle, _RESET_SESSION)
        self._context, self._more, self._source, self._hungry = context, more, _Cursor(), True

    def readinto(self, out: memoryview) -> int:
        target = _Cursor(native.address(out), len(out))
        while target.position < len(out) and self._advance(target):
            self._hungry = target.position < len(out) and self._source.position == self._source.size
        return int(target.position)

    def read_all(self, out: memoryview) -> int:
        """Decode with `out` as zstd's history, which spares a copy of every byte. Needs `IS_TESTED`."""
        target, handle = _Cursor(native.address(out), len(out)), self._context.handle
        _set(handle, _STABLE_OUTPUT, 1)
        try:
            while self._advance(target):
                self._hungry = self._source.position == self._source.size
        finally:
            _reset(handle, _RESET_SESSION)
            _set(handle, _STABLE_OUTPUT, 0)
        return int(target.position)

    def _advance(self, target: _Cursor) -> bool:
        """False at the end of the input."""
        if self._hungry:
            self._piece = piece = self._more()  # held, for the cursor has only its address
            if not len(piece):
                return False
            self._source = _Cursor(native.address(piece), len(piece))
        if (code := _advance(self._context.handle, target, self._source)) < 0:
            if code == _NO_ROOM:
                raise too_long(target.size)
            raise DecodeError(f"zstd decompress error: {_error_name(code).decode()}")
        return True
