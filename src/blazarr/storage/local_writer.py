"""Replacing and deleting local files: steps 5 and 6 of the protocol in `file_lock`.

`PortableWriter` serves where there is no `flock`, or where the user has turned it off.
"""

from __future__ import annotations

import errno
import os
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import file_lock, files, linux
from blazarr.storage.base import Reader, Writer
from blazarr.storage.locks import KeyLock

WINDOWS = os.name == "nt"

# A file that will be synced is sent to the disk in pieces of this size, while the rest is still being made.
_FLUSH_BYTES = 8 << 20
_PAUSE = 0.002
_WINDOWS_PATIENCE = 10.0


def begin(path: str, settings: Settings, head: int = 0) -> FileWriter:
    kind = FlockWriter if file_lock.HAS_FLOCK and settings.file_locks else PortableWriter
    return kind(path, settings, head)


class FileWriter(Writer):
    """The lock is taken at the first call that needs it."""

    _fd = -1
    _unflushed = 0
    _reserves: bool | None = None

    def __init__(self, path: str, settings: Settings, head: int) -> None:
        self._path, self._settings, self._head = path, settings, head
        folder, _, self._name = path.rpartition("/")
        self._folder = folder + "/"
        self._partial = file_lock.partial_of(path)
        self._registry = file_lock.registered

    @abstractmethod
    def _acquire(self, wait: bool) -> None:
        """Keep other writers out, and open an empty temporary file."""

    @abstractmethod
    def _rename(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    def lock(self, *, wait: bool = True) -> int:
        """The temporary file's descriptor. Without `wait`, raise `BlockingIOError` if it is locked."""
        if self._registry is not file_lock.registered:
            raise StorageError(f"{self._path}: a write that began before a fork cannot go on in the child")
        if self._fd < 0:
            try:
                self._acquire(wait)
                if self._head:
                    os.lseek(self._fd, self._head, os.SEEK_SET)
            except BaseException:
                self.abort()
                raise
        return self._fd

    def previous(self) -> Reader:
        self.lock()
        return files.open_file(self._path)

    def _reserve(self, length: int) -> None:
        if self._reserves is None:
            # Not over an old object: ext4 flushes a file that replaces another, unless it has its blocks.
            self._reserves = linux.is_ext4(self._fd) and not os.path.lexists(self._path)
        if self._reserves:
            linux.reserve(self._fd, os.lseek(self._fd, 0, os.SEEK_CUR), length)

    def append(self, buffers: Sequence[Buffer]) -> None:
        fd = self.lock()
        if (length := sum(map(len, buffers))) >= linux.LEAST_RESERVED_BYTES:
            self._reserve(length)
        files.write(fd, buffers, self._path)
        self._unflushed += length
        if self._settings.durable and self._unflushed >= _FLUSH_BYTES:
            self._unflushed = 0
            linux.start_flush(fd)

    def commit(self, head: Buffer = b"") -> None:
        fd = self.lock()
        if len(head):
            os.lseek(fd, 0, os.SEEK_SET)
            self.append((head,))
        if self._settings.durable:
            files.sync(fd)
        self._rename()
        self._release()
        if self._settings.durable:
            self._sync_folders()

    def _sync_folders(self) -> None:
        # All the way up: another writer may have made any of them a moment ago, and not synced it yet.
        folder = os.path.dirname(self._folder)
        files.sync_folder(folder)
        while not os.path.ismount(folder):
            folder = os.path.dirname(folder)
            with suppress(PermissionError):
                files.sync_folder(folder)

    def remove(self) -> None:
        if self._fd < 0 and not files.mode_of(self._path):
            return
        self.lock()
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        self.abort()
        if self._settings.durable:
            files.sync_folder(self._folder)

    def __del__(self) -> None:
        if self._fd >= 0:
            self.abort()


class FlockWriter(FileWriter):
    def _acquire(self, wait: bool) -> None:
        self._fd = file_lock.acquire(self._partial, wait=wait)

    def _rename(self) -> None:
        os.replace(self._partial, self._path)

    def _release(self) -> None:
        fd, self._fd = self._fd, -1
        file_lock.release([fd])

    def abort(self) -> None:
        if self._fd >= 0 and self._registry is file_lock.registered:
            fd, self._fd = self._fd, -1
            file_lock.abandon([fd], [self._partial])


def _create_new(path: str) -> int:
    fds: list[int] = []
    file_lock.create(fds, [path], file_lock.CREATE | os.O_EXCL)
    return fds[0]


class PortableWriter(FileWriter):
    """Writes to a file with a name of its own, under a lock between the threads of this process.

    Windows cannot delete an open file, so there processes take turns as well:

    1. Create `.NAME.partial` exclusively and keep it open.
    2. If it exists, try to delete it, which succeeds only if its holder is gone, and start again.
    3. After the rename, close it and try to delete it.
    """

    _thread_lock: KeyLock | None = None
    _guard = -1
    _temporary = ""

    def _acquire(self, wait: bool) -> None:
        self._thread_lock = KeyLock(os.path.realpath(self._folder) + "/" + self._name)
        if WINDOWS and self._settings.file_locks:
            self._take_guard(wait)
        self._temporary = f"{self._folder}.{self._name}.{os.urandom(16).hex()}.partial"
        self._fd = _create_new(self._temporary)

    def _take_guard(self, wait: bool) -> None:
        while self._guard < 0:
            try:
                self._guard = _create_new(self._partial)
            except FileExistsError:
                try:
                    os.unlink(self._partial)
                except FileNotFoundError:
                    pass
                except PermissionError:
                    if not wait:
                        raise BlockingIOError(errno.EAGAIN, "locked", self._path) from None
                    time.sleep(_PAUSE)

    def _close_temporary(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            file_lock.close([fd])

    def _rename(self) -> None:
        self._close_temporary()
        deadline = time.monotonic() + _WINDOWS_PATIENCE
        while self._temporary:
            try:
                os.replace(self._temporary, self._path)
                self._temporary = ""
            except PermissionError:
                # Windows refuses while a reader has the old file open.
                if not WINDOWS or time.monotonic() > deadline:
                    raise
                time.sleep(_PAUSE)

    def _release(self) -> None:
        guard, self._guard = self._guard, -1
        try:
            if guard >= 0:
                file_lock.close([guard])
                with suppress(OSError):
                    os.unlink(self._partial)
        finally:
            if self._thread_lock:
                self._thread_lock.release()

    def abort(self) -> None:
        if self._registry is not file_lock.registered:
            return
        with suppress(OSError):
            self._close_temporary()
        temporary, self._temporary = self._temporary, ""
        if temporary:
            with suppress(OSError):
                os.unlink(temporary)
        self._release()
