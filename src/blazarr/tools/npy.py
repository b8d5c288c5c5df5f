"""A .npy file, read as an uncompressed array of one chunk. It is not mapped, since that fills the RSS."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from blazarr.buffers import Buffer
from blazarr.errors import ReadOnlyError
from blazarr.format import ArrayMetadata
from blazarr.nodes.creation import new_array_metadata
from blazarr.storage.base import Missing, Reader, Store
from blazarr.storage.path import StorePath

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 16


class _Values(Reader):
    def __init__(self, file: Reader, offset: int, size: int) -> None:
        self._file, self._offset, self._size = file, offset, size

    @property
    def size(self) -> int:
        return self._size

    def read(self, start: int, stop: int) -> Buffer:
        return self._file.read(self._offset + start, self._offset + min(stop, self._size))

    def read_into(self, start: int, out: memoryview) -> int:
        return self._file.read_into(self._offset + start, out[: self._size - start])

    def close(self) -> None:
        self._file.close()


class NpyStore(Store):
    """Its one object is what follows the file's header."""

    read_only = True

    def __init__(self, file: StorePath, offset: int, size: int, chunk_key: str) -> None:
        self.file, self.remote = file, file.store.remote
        self._offset, self._size, self._chunk_key = offset, size, chunk_key

    def url(self, key: str = "") -> str:
        return str(self.file)

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        return _Values(self.file.store.open(self.file.path), self._offset, self._size)

    def begin(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ReadOnlyError(f"{self.file} can only be read")

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        yield self._chunk_key, self._size

    def children(self, prefix: str) -> Iterator[str]:
        yield self._chunk_key


def open_npy(file: StorePath) -> tuple[StorePath, ArrayMetadata] | None:
    """None if there is no such file."""
    try:
        with file.store.open(file.path) as reader:
            head, size = bytes(reader.read(0, _LONGEST_HEADER)), reader.size
    except Missing:
        return None
    try:
        metadata, offset = _parse_header(head)
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError) as cause:
        raise ValueError(f"cannot read {file} as a .npy file: {cause}") from None
    nbytes = math.prod(metadata.shape) * metadata.dtype.itemsize
    if size < offset + nbytes:
        raise ValueError(
            f"{file} is cut short: it has {size} bytes, and its header promises {offset + nbytes}"
        )
    key = metadata.key_encoding.template(metadata.ndim) % ((0,) * metadata.ndim)
    return StorePath(NpyStore(file, offset, nbytes, key)), metadata


def _parse_header(head: bytes) -> tuple[ArrayMetadata, int]:
    if len(head) < 12 or not head.startswith(_MAGIC) or head[6] not in (1, 2, 3):
        raise ValueError("it does not start as one does")
    start = 10 if head[6] == 1 else 12
    end = start + int.from_bytes(head[8:start], "little")
    if end > _LONGEST_HEADER:
        raise ValueError(f"its header has {end} bytes, and the limit is {_LONGEST_HEADER}")
    text = head[start:end].decode("utf-8" if head[6] == 3 else "latin-1").strip()
    try:
        header = ast.literal_eval(text)
    except SyntaxError:  # Python 2 wrote lengths such as 3L
        header = ast.literal_eval(re.sub(r"\b(\d+)L(?=[,)])", r"\1", text))
    dtype = np.lib.format.descr_to_dtype(header["descr"])
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, and loading those runs their author's code")
    metadata = new_array_metadata(
        shape=header["shape"],
        dtype=dtype,
        chunks=-1,
        compressors=None,
        order="F" if header["fortran_order"] else "C",
        zarr_format=2,
    )
    if metadata.dtype != dtype:
        raise ValueError(f"Zarr cannot store the data type {dtype}, whose fields are not packed")
    return metadata, end
