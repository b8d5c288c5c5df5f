"""Replacing and deleting local files: steps 5 and 6 of the protocol in `file_lock`.

`PortableWriter` serves where there is no `flock`, or where the user has turned it off.
"""

from __future__ import annotations

import errno
import os
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import file_lock, files, linux, windows
from blazarr.storage.base import Reader, Writer
from blazarr.storage.locks import ObjectLock

# A file that must go to the disk at its commit is sent in pieces of this size, while the rest is being made.
_FLUSH_BYTES = 2 << 20


def begin(path: str, settings: Settings, head: int = 0) -> FileWriter:
    kind = FlockWriter if file_lock.HAS_FLOCK and settings.file_locks else PortableWriter
    return kind(path, settings, head)


class FileWriter(Writer):
    """The lock is taken at the first call that needs it."""

    _unflushed = 0
    _ext4_kind: Literal["new", "replacement", "neither"] | None = None

    def __init__(self, path: str, settings: Settings, head: int) -> None:
        self._path, self._settings, self._head = path, settings, head
        folder, _, self._name = path.rpartition("/")
        self._folder = folder + "/"
        self._partial = files.partial_of(path)
        self._registry = file_lock.registered
        self._fds: list[int] = []  # the temporary file, while it is open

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
        if not self._fds:
            try:
                self._acquire(wait)
                if self._head:
                    os.lseek(self._fds[0], self._head, os.SEEK_SET)
            except BaseException:
                self.abort()
                raise
        return self._fds[0]

    def previous(self) -> Reader:
        self.lock()
        return files.open_file(self._path)

    @property
    def _ext4_role(self) -> str:
        """ext4 flushes a replacement as it is renamed, unless it already has its blocks."""
        if self._ext4_kind is None:
            if linux.filesystem(self._fds[0]) != "ext4":
                self._ext4_kind = "neither"
            else:
                self._ext4_kind = "replacement" if os.path.lexists(self._path) else "new"
        return self._ext4_kind

    def append(self, buffers: Sequence[Buffer]) -> None:
        fd, length = self.lock(), sum(map(len, buffers))
        if length >= linux.LEAST_RESERVED_BYTES and self._ext4_role == "new":
            linux.reserve(fd, os.lseek(fd, 0, os.SEEK_CUR), length)
        files.write(fd, buffers, self._path)
        self._unflushed += length
        if self._unflushed >= _FLUSH_BYTES and (self._settings.durable or self._ext4_role == "replacement"):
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
        if not self._fds and not files.mode_of(self._path):
            return
        self.lock()
        with suppress(FileNotFoundError):
            windows.past_readers(os.unlink, self._path)
        self.abort()
        if self._settings.durable:
            files.sync_folder(self._folder)

    def __del__(self) -> None:
        if getattr(self, "_fds", None):
            self.abort()


class FlockWriter(FileWriter):
    def _acquire(self, wait: bool) -> None:
        file_lock.acquire(self._fds, self._partial, wait=wait)

    def _rename(self) -> None:
        os.replace(self._partial, self._path)

    def _release(self) -> None:
        file_lock.release(self._fds)

    def abort(self) -> None:
        if self._fds and self._registry is file_lock.registered:
            file_lock.abandon(self._fds, [self._partial])


class PortableWriter(FileWriter):
    """Writes to a file with a name of its own, under a lock between the threads of this process.

    Windows cannot delete an open file, so there processes take turns as well:

    1. Create `.NAME.partial` exclusively and keep it open.
    2. If it exists, try to delete it, which succeeds only if its holder is gone, and start again.
    3. After the rename, close it and try to delete it.
    """

    _thread_lock: ObjectLock | None = None
    _temporary = ""

    def __init__(self, path: str, settings: Settings, head: int) -> None:
        self._guard: list[int] = []
        super().__init__(path, settings, head)

    def _acquire(self, wait: bool) -> None:
        self._thread_lock = ObjectLock(os.path.realpath(self._folder) + "/" + self._name)
        self._thread_lock.acquire()
        token, flags = os.urandom(16), file_lock.CREATE_NEW
        if windows.IS_WINDOWS and self._settings.file_locks:
            self._take_guard(wait)
            # Always the same name, so that a killed writer's file is used again.
            token, flags = bytes(16), file_lock.CREATE | os.O_TRUNC
        self._temporary = f"{self._folder}.{self._name}.{token.hex()}.partial"
        file_lock.create(self._fds, [self._temporary], flags)

    def _take_guard(self, wait: bool) -> None:
        while not self._guard:
            try:
                windows.past_writers(file_lock.create, self._guard, [self._partial], file_lock.CREATE_NEW)
            except FileExistsError as error:
                if error.filename != self._partial:  # A link that leads nowhere stands for its folder.
                    raise
                try:
                    os.unlink(self._partial)
                except FileNotFoundError:
                    pass
                except PermissionError:
                    if not wait:
                        raise BlockingIOError(errno.EAGAIN, "locked", self._path) from None
                    windows.pause()

    def _rename(self) -> None:
        file_lock.close(self._fds)
        windows.past_readers(os.replace, self._temporary, self._path)
        self._temporary = ""

    def _release(self) -> None:
        try:
            if self._guard:
                file_lock.close(self._guard)
                with suppress(OSError):
                    os.unlink(self._partial)
        finally:
            if self._thread_lock:
                self._thread_lock.release()

    def abort(self) -> None:
        if self._registry is not file_lock.registered:
            return
        with suppress(OSError):
            file_lock.close(self._fds)
        temporary, self._temporary = self._temporary, ""
        if temporary:
            with suppress(OSError):
                os.unlink(temporary)
        self._release()
