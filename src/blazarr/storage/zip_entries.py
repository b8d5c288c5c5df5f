"""Reading the entries of a zip file by position, so that threads and forked children share nothing."""

from __future__ import annotations

import io
import os
import stat
import struct
import sys
import tempfile
import zipfile
from collections.abc import Callable, Hashable, Sequence
from operator import add, attrgetter, le
from typing import IO, Any, NamedTuple

import deflate

from blazarr.buffers import Buffer
from blazarr.errors import CorruptChunkError, StorageError
from blazarr.locking import Lock
from blazarr.storage import files, ranges
from blazarr.storage.base import Reader
from blazarr.storage.locks import lock_named

# Signature, CRC-32, and the lengths of the name and the extra field, which follow it.
_LOCAL_HEADER = struct.Struct("<4s10xL8xHH")
_SIGNATURE, _DIRECTORY_SIGNATURE = b"PK\x03\x04", b"PK\x01\x02"
ENCRYPTED, _CRC_FOLLOWS, _UTF8_NAME = 0x1, 0x8, 0x800
PIECE = 1 << 20
_INFLATED_IN_MEMORY = 32 << 20
# zipfile bounds the output of deflate alone. The others are fed so little that they cannot make much of it.
_FEED = {zipfile.ZIP_DEFLATED: PIECE, zipfile.ZIP_LZMA: 4096}
_SMALLEST_FEED = 64


class Source:
    """An open file, closed when its last entry is dropped."""

    def __init__(self, file: IO[bytes], folder: str = "") -> None:
        """The `folder` that holds it tells which shortcuts its filesystem has."""
        self.file, self._folder = file, folder
        self.name = os.urandom(8)

    def read(self, start: int, length: int) -> Buffer:
        return files.read(self.file.fileno(), start, length)

    def plan_ranges(self, starts: list[int], lengths: list[int]) -> Callable[[memoryview], bool]:
        """A shortcut that reads them end to end, or gives False."""
        return ranges.plan(self._folder, [self.file.fileno()] * len(starts), starts, lengths)

    def __del__(self) -> None:
        self.file.close()


class BorrowedSource(Source):
    """The user's file object, which may have no descriptor."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        # A forked child shares a file's position. But a wrapper may give other bytes than its descriptor.
        raw: Any = file
        if type(raw) in (io.BufferedReader, io.BufferedRandom):
            raw = raw.raw
        self._by_position = type(raw) is io.FileIO and hasattr(os, "pread")

    def read(self, start: int, length: int) -> Buffer:
        if self._by_position:
            return super().read(start, length)
        with lock_named((BorrowedSource, id(self.file))):
            self.file.seek(start)
            return self.file.read(length)

    def plan_ranges(self, starts: list[int], lengths: list[int]) -> Callable[[memoryview], bool]:
        return super().plan_ranges(starts, lengths) if self._by_position else lambda room: False

    def __del__(self) -> None:
        """The user closes it."""


class Entry(NamedTuple):
    source: Source
    # Of the local header; or of the bytes, for an entry that is not in a zip yet and has no `info`.
    offset: int
    size: int
    info: zipfile.ZipInfo | None = None
    compression: int = zipfile.ZIP_STORED  # that such an entry is to get
    stored_name: bytes = b""

    @property
    def header_size(self) -> int:
        return _LOCAL_HEADER.size + len(self.stored_name)

    @property
    def is_link(self) -> bool:
        return self.info is not None and stat.S_IFMT(self.info.external_attr >> 16 & 0xFFFF) == stat.S_IFLNK

    def start(self) -> int | None:
        """`start_after` the header that is there now."""
        return self.start_after(self.source.read(self.offset, self.header_size)) if self.offset >= 0 else None

    def start_after(self, header: Buffer) -> int | None:
        """Where the bytes begin, which only the entry's own header tells. None if that is not its header."""
        if self.info is None or len(header) < self.header_size:
            return None
        signature, crc, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
        name = bytes(header[_LOCAL_HEADER.size :]).replace(b"\\", b"/")
        # A writer that cannot seek leaves the CRC for after the bytes.
        same_bytes = crc in (self.info.CRC, 0) or self.info.flag_bits & _CRC_FOLLOWS
        if same_bytes and (signature, name_size, name) == (_SIGNATURE, len(name), self.stored_name):
            return self.offset + len(header) + int(extra_size)
        return None

    def open(self, where: str) -> Reader:
        if self.info is None:
            return _StoredReader(self, self.offset, where)
        if self.info.flag_bits & ENCRYPTED:
            raise StorageError(f"{where}: the zip entry is encrypted")
        if (start := self.start()) is None:
            raise CorruptChunkError(
                f"{where}: the zip entry's header is damaged, or the zip was rewritten since it was opened"
            )
        if self.info.compress_type != zipfile.ZIP_STORED:
            return _InflatingReader(self, start, where)
        if self.size != self.info.compress_size or not self.source.read(start + self.size - 1, 1):
            raise CorruptChunkError(f"{where}: the zip entry's length is wrong")
        return _StoredReader(self, start, where)


def read_directory(source: Source, where: str) -> tuple[list[tuple[str, Entry]], bytes]:
    """A zip's entries with their names, and its comment."""
    earlier = sys.exception()
    try:
        with zipfile.ZipFile(source.file) as archive:
            infos, comment = archive.infolist(), archive.comment
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        # zipfile answers a failed read with "File is not a zip file".
        failed = isinstance(error.__context__, OSError) and error.__context__ is not earlier
        cause = repr(error.__context__) if failed else error
        raise StorageError(f"{where} is not a readable zip file: {cause}") from None
    listed = []
    for info in infos:
        stored_name = _stored_name(info)
        # With a damaged length, one record swallows those after it, and zipfile does not count them.
        if _DIRECTORY_SIGNATURE in stored_name or info.comment.startswith(_DIRECTORY_SIGNATURE):
            raise StorageError(f"{where} is not a readable zip file: its central directory is damaged")
        name = info.filename.replace("\\", "/").removeprefix("./").lstrip("/")
        if not name.isascii() and not info.flag_bits & _UTF8_NAME:
            name = _as_utf8(name)
        entry = Entry(source, info.header_offset, info.file_size, info, stored_name=stored_name)
        listed.append((name, entry))
    return listed, comment


def _stored_name(info: zipfile.ZipInfo) -> bytes:
    name = info.orig_filename
    encoding = "utf-8" if name.isascii() or info.flag_bits & _UTF8_NAME else "cp437"
    return name.encode(encoding).replace(b"\\", b"/")


def _as_utf8(name: str) -> str:
    # The zip commands of macOS and Linux write UTF-8 without saying so.
    try:
        return name.encode("cp437").decode()
    except UnicodeError:
        return name


class _EntryReader(Reader):
    def __init__(self, entry: Entry, start: int, where: str) -> None:
        self.entry, self.start, self._where = entry, start, where

    @property
    def size(self) -> int:
        return self.entry.size

    @property
    def version(self) -> Hashable:
        return self.entry.source.name, self.entry.offset, self.entry.size


class _StoredReader(_EntryReader):
    # How far the entry has been read in order, and the CRC-32 of that much. Threads swap both at once.
    _checked = 0, 0

    def read(self, start: int, stop: int) -> Buffer:
        length = min(stop, self.size) - start
        if length <= 0:
            return b""
        self._check(start, data := self.entry.source.read(self.start + start, length))
        return data

    def read_into(self, start: int, out: memoryview) -> int:
        inside = 0 < len(out) <= self.size - start
        if not (inside and self.entry.source.plan_ranges([self.start + start], [len(out)])(out)):
            return super().read_into(start, out)
        self._check(start, out)
        return len(out)

    def _check(self, start: int, data: Buffer) -> None:
        info, (reached, crc) = self.entry.info, self._checked if start else (0, 0)
        if info is not None and start == reached:
            crc = deflate.crc32(data, crc)
            if start + len(data) == self.size and crc != info.CRC:
                raise CorruptChunkError(f"{self._where}: the zip entry does not match its CRC-32")
            self._checked = start + len(data), crc


def plan_ranges(
    readers: Sequence[Any], starts: list[int], lengths: list[int]
) -> Callable[[memoryview], bool]:
    """`Source.plan_ranges` for open entries, if they lie uncompressed in one file."""
    distinct = set(readers)
    sources: set[Source] = {reader.entry.source for reader in distinct}
    inside = all(map(le, map(add, starts, lengths), map(attrgetter("entry.size"), readers)))
    if not inside or len(sources) != 1 or set(map(type, distinct)) != {_StoredReader}:
        return lambda room: False
    return sources.pop().plan_ranges([r.start + at for r, at in zip(readers, starts, strict=True)], lengths)


class _Feed(io.RawIOBase):
    def __init__(self, source: Source, start: int, most: int) -> None:
        self._source, self._position, self._most = source, start, most
        # Its type does not tell a failed read from damage, for which bz2 raises OSError too.
        self.has_failed = False

    def read(self, size: int = -1) -> bytes:
        try:
            data = bytes(self._source.read(self._position, min(size, self._most)))
        except Exception:
            self.has_failed = True
            raise
        self._position += len(data)
        return data


class _InflatingReader(_EntryReader):
    """Inflates only as far as it is read, and keeps that in a temporary file once it is large."""

    def __init__(self, entry: Entry, start: int, where: str) -> None:
        super().__init__(entry, start, where)
        assert entry.info is not None
        method = entry.info.compress_type
        self._feed: Any = _Feed(entry.source, start, _FEED.get(method, _SMALLEST_FEED))
        try:
            self._stream = zipfile.ZipExtFile(self._feed, "r", entry.info)
        except RecursionError:
            raise
        except RuntimeError:
            raise StorageError(f"{where}: zip compression method {method} is not supported") from None
        self._inflated = tempfile.SpooledTemporaryFile(_INFLATED_IN_MEMORY)  # noqa: SIM115
        self._lock = Lock()
        self._failure: Exception | None = None

    def read(self, start: int, stop: int) -> Buffer:
        stop = min(stop, self.size)
        if stop <= start:
            return b""
        with self._lock:
            self._inflated.seek(0, os.SEEK_END)
            while (lacking := stop - self._inflated.tell()) > 0:
                if self._failure is not None:  # A piece may be lost, and later ones would take its place.
                    raise self._failure
                try:
                    self._inflated.write(self._inflate(min(lacking, PIECE)))
                except Exception as error:
                    self._failure = error
                    raise
            self._inflated.seek(start)
            return self._inflated.read(stop - start)

    def _inflate(self, most: int) -> bytes:
        try:
            if piece := self._stream.read1(most):
                return piece
            cause = "it ends early"
        except Exception as error:  # Each method has errors of its own.
            if self._feed.has_failed or isinstance(error, MemoryError | RecursionError):
                raise
            cause = str(error) or "it ends early"
        raise CorruptChunkError(f"{self._where}: the zip entry is damaged: {cause}")

    def close(self) -> None:
        self._failure = None  # Its traceback holds this reader, and so the file.
        self._inflated.close()
