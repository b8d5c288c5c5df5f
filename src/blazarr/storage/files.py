"""Reading and writing file descriptors in full, with a portable route where the vector calls are missing."""

from __future__ import annotations

import errno
import io
import os
import stat
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from blazarr.buffers import Buffer
from blazarr.storage import windows
from blazarr.storage.base import Missing, Reader
from blazarr.storage.locks import lock_named

T = TypeVar("T")

BINARY: int = getattr(os, "O_BINARY", 0)
READ_FLAGS = os.O_RDONLY | BINARY

IOV_MAX = 1024
# macOS and Windows refuse 2 GiB in one call.
CALL_BYTES = 1 << 30
# Opens only the name, without asking the filesystem for the file.
_LOOK_UP: int = getattr(os, "O_PATH", 0)
_GONE = (errno.ENOENT, errno.ESTALE)
_MOST_RETRIES = 200
# What ext4 gives as the end of a folder.
_NO_FILE_SIZE = (1 << 63) - 1

# File times come from a clock that ticks every 10 ms at worst, or in whole seconds (two on FAT).
_FINE_CLOCK_NS = 20_000_000
_COARSE_CLOCK_NS = 2_020_000_000


def portable_pread(fd: int, length: int, start: int, /) -> bytes:
    with lock_named(fd):
        os.lseek(fd, start, os.SEEK_SET)
        return os.read(fd, length)


def portable_preadv(fd: int, buffers: Sequence[memoryview], start: int, /) -> int:
    with lock_named(fd), io.FileIO(fd, closefd=False) as file:
        file.seek(start)
        return file.readinto(buffers[0])


def portable_writev(fd: int, buffers: Sequence[Buffer], /) -> int:
    return os.write(fd, buffers[0])


pread = getattr(os, "pread", portable_pread)
preadv: Callable[..., int] = getattr(os, "preadv", portable_preadv)
writev = getattr(os, "writev", portable_writev)


def read_into(fd: int, start: int, out: memoryview) -> int:
    """Fill `out`, or as much of it as the file has."""
    done = 0
    while done < len(out) and (count := preadv(fd, (out[done : done + CALL_BYTES],), start + done)):
        done += count
    return done


def read(fd: int, start: int, length: int) -> Buffer:
    if length <= CALL_BYTES:
        data: bytes = pread(fd, length, start)
        if len(data) == length:
            return data
    out = memoryview(bytearray(length))
    return out[: read_into(fd, start, out)]


def write(fd: int, buffers: Sequence[Buffer], path: str) -> None:
    """Write all of `buffers` at the descriptor's position. An error names `path`."""
    try:
        for first in range(0, len(buffers), IOV_MAX):
            group = buffers[first : first + IOV_MAX]
            total = sum(map(len, group))
            done = writev(fd, group) if total <= CALL_BYTES else 0
            if done < total:
                for buffer in group:
                    rest = memoryview(buffer)[done:]
                    done = max(done - len(buffer), 0)
                    while rest:
                        rest = rest[os.write(fd, rest[:CALL_BYTES]) :]
    except OSError as error:
        if error.errno is not None:
            error.filename = path
        raise


def write_at(fd: int, start: int, data: Buffer, path: str) -> None:
    """The position is put back, since a signal's handler may be doing this within another such call."""
    with lock_named(fd):  # The portable route reads by seeking.
        position = os.lseek(fd, 0, os.SEEK_CUR)
        try:
            os.lseek(fd, start, os.SEEK_SET)
            write(fd, (data,), path)
        finally:
            os.lseek(fd, position, os.SEEK_SET)


def partial_of(path: str) -> str:
    """The hidden name under which a file or a folder is written."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{name}.partial"


def sync(fd: int) -> None:
    """Wait until the file is on the disk."""
    if os.name == "posix" and os.uname().sysname == "Darwin":
        # There, fsync stops at the drive's cache. Not every filesystem has the stronger call.
        import fcntl

        try:
            fcntl.fcntl(fd, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009
            return
        except OSError as error:
            if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise
    os.fsync(fd)


def sync_folder(folder: str) -> None:
    if not windows.IS_WINDOWS:  # It cannot open a folder.
        fd = os.open(folder, os.O_RDONLY)
        try:
            sync(fd)
        finally:
            os.close(fd)


def despite_renames(call: Callable[..., T], path: str, *arguments: int) -> T:
    """FUSE filesystems may call a file gone while another is renamed over it, though its name stays.

    Taken for absent, it would read as the fill value, or be spared by a delete. Windows denies access.
    """
    if windows.awaited:
        windows.give_way(path)
    tries = _MOST_RETRIES if _LOOK_UP else 0
    while True:
        try:
            return call(path, *arguments)
        except OSError as error:
            if windows.IS_WINDOWS and error.errno == errno.EACCES:
                if call is os.open and os.path.isdir(path):
                    raise FileNotFoundError(errno.ENOENT, "it is a folder", path) from None
                return windows.past_writers(call, path, *arguments)
            if error.errno not in _GONE or not tries:
                raise
        os.close(os.open(path, _LOOK_UP))  # which raises if it is really absent
        tries -= 1


def absent_among(folder: str, names: Iterable[str]) -> set[str]:
    """Those that are certainly not there, at a third of the cost of finding that out by opening them.

    `readlink` only looks the name up, so no rename misleads it. Any other error is left for a read to meet.
    """
    absent = set()
    for name in names:
        try:
            os.readlink(folder + name)
        except FileNotFoundError:
            absent.add(name)
        except (OSError, ValueError):
            pass
    return absent


def mode_of(path: str) -> int:
    """`st_mode`, or 0 if nothing is there. The tests of `os.path` would take an I/O error for absence."""
    try:
        return despite_renames(os.lstat, path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def is_link(path: str) -> bool:
    return stat.S_ISLNK(mode_of(path)) or windows.is_junction(path)


def identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_dev, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileReader(Reader):
    """An open file, which stays the same version whatever is renamed over it."""

    __slots__ = ("_size", "fd")

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self._size = size

    @property
    def size(self) -> int:
        return self._size

    @property
    def version(self) -> Hashable | None:
        # Inode numbers are reused, so within one tick of the clock two files can look alike.
        try:
            status = os.fstat(self.fd)
        except OSError as error:
            if error.errno not in _GONE:  # as FUSE may say of a file that has been replaced
                raise
            return None
        changed = status.st_mtime_ns if windows.IS_WINDOWS else status.st_ctime_ns  # there, that of creation
        if time.time_ns() - changed < (_FINE_CLOCK_NS if changed % 1_000_000_000 else _COARSE_CLOCK_NS):
            return None
        return identity(status)

    def read(self, start: int, stop: int) -> Buffer:
        length = (stop if stop < self._size else self._size) - start
        if length <= 0:
            return b""
        # The usual case is spelt out, since a call costs a one-element read a noticeable part of its time.
        data: bytes = pread(self.fd, length, start) if length <= CALL_BYTES else b""
        return data if len(data) == length else read(self.fd, start, length)

    def read_into(self, start: int, out: memoryview) -> int:
        length = len(out)
        done: int = preadv(self.fd, (out,), start) if length <= CALL_BYTES else 0
        return done if done == length else done + read_into(self.fd, start + done, out[done:])

    def close(self, *exception: object) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __exit__ = close


def open_file(path: str) -> Reader:
    try:
        fd = despite_renames(os.open, path, READ_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        raise Missing(path) from None
    try:
        size = os.lseek(fd, 0, os.SEEK_END)
        if size == _NO_FILE_SIZE:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    except BaseException:
        os.close(fd)
        if os.path.isdir(path):
            raise Missing(path) from None
        raise
    return FileReader(fd, size)
