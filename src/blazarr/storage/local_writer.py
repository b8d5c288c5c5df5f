"""Replacing and deleting local files. Releases of blazarr rely on each other to follow this protocol.

1. Under a process-wide mutex, open `.NAME.partial` beside the object (create, no truncation, no symlinks)
   and register the descriptor.
2. `flock` it exclusively.
3. If the path is gone or is now another inode, release and start again.
4. If the file is not empty, a writer died: unlink it, release and start again.
5. Read the old object if it is needed, and write the new one to the descriptor.
6. Rename it over the object. To delete, unlink the object and then the partial file. On an error, unlink
   the partial file.
7. Unlock; unregister and close under the mutex.
8. Hold the mutex across `fork`, and close the registered descriptors in the child.

`PortableWriter` serves where there is no `flock`, or where the user has turned it off.
"""

from __future__ import annotations

import errno
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import ext4, files
from blazarr.storage.base import Buffer, Missing, Reader, Writer
from blazarr.storage.locks import KeyLock

try:
    import fcntl
except ImportError:
    HAS_FLOCK = False
else:
    HAS_FLOCK = hasattr(fcntl, "flock")

WINDOWS = os.name == "nt"

_CREATE = os.O_WRONLY | os.O_CREAT | files.BINARY | getattr(os, "O_NOFOLLOW", 0)
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524}  # 524: ENOTSUPP
_PAUSE = 0.002
_WINDOWS_PATIENCE = 10.0
# What ext4 gives as the end of a folder.
_NO_FILE_SIZE = (1 << 63) - 1

# Reentrant, since the garbage collector may abort a writer at any point.
_mutex = threading.RLock()
_registered: set[int] = set()


def _close_inherited() -> None:
    global _mutex, _registered
    for fd in _registered:
        with suppress(OSError):
            os.close(fd)
    _mutex, _registered = threading.RLock(), set()


if hasattr(os, "register_at_fork"):  # Step 8.
    os.register_at_fork(
        before=lambda: _mutex.acquire(),
        after_in_parent=lambda: _mutex.release(),
        after_in_child=_close_inherited,
    )


def open_file(path: str) -> Reader:
    try:
        fd = os.open(path, files.READ_FLAGS)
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
    return files.FileReader(fd, size)


def begin(path: str, settings: Settings, head: int = 0) -> FileWriter:
    kind = FlockWriter if HAS_FLOCK and settings.file_locks else PortableWriter
    return kind(path, settings, head)


def is_held(partial: str) -> bool:
    """Whether a live writer has this temporary file, or has just finished with it."""
    try:
        with open(partial, "rb") as file:
            if HAS_FLOCK:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return not os.path.samestat(os.fstat(file.fileno()), os.stat(partial))
    except OSError as error:
        return isinstance(error, BlockingIOError | FileNotFoundError)


class FileWriter(Writer):
    """Steps 5 and 6. The lock is taken at the first call that needs it."""

    _reserves: bool | None = None

    def __init__(self, path: str, settings: Settings, head: int) -> None:
        self._fd = -1
        self._path, self._settings, self._head = path, settings, head
        folder, _, self._name = path.rpartition("/")
        self._folder = folder + "/"
        self._partial = f"{folder}/.{self._name}.partial"
        self._registry = _registered

    @abstractmethod
    def _acquire(self, wait: bool) -> None:
        """Keep other writers out, and open an empty temporary file."""

    @abstractmethod
    def _rename(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    def lock(self, *, wait: bool = True) -> int:
        """The temporary file's descriptor. Without `wait`, raise `BlockingIOError` if it is locked."""
        if self._registry is not _registered:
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

    def _create(self, path: str, flags: int) -> int:
        """Step 1."""
        while True:
            try:
                with _mutex:
                    fd = os.open(path, flags, 0o666)
                    _registered.add(fd)
                    return fd
            except FileNotFoundError:
                os.makedirs(self._folder, exist_ok=True)

    @staticmethod
    def _close(fd: int) -> None:
        with _mutex:
            _registered.discard(fd)
            os.close(fd)

    def previous(self) -> Reader:
        self.lock()
        return open_file(self._path)

    def _reserve(self, length: int) -> None:
        if self._reserves is None:
            # Not over an old object: ext4 flushes a file that replaces another, unless it has its blocks.
            self._reserves = ext4.holds(self._fd) and not os.path.lexists(self._path)
        if self._reserves:
            ext4.reserve(self._fd, os.lseek(self._fd, 0, os.SEEK_CUR), length)

    def append(self, buffers: Sequence[Buffer]) -> None:
        fd = self.lock()
        try:
            if (length := sum(map(len, buffers))) >= ext4.LEAST_BYTES:
                self._reserve(length)
            files.write(fd, buffers)
        except OSError as error:
            if error.errno is not None:
                error.filename = self._path
            raise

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
    _locked = False

    def _acquire(self, wait: bool) -> None:
        while True:
            self._fd = fd = self._create(self._partial, _CREATE)
            try:  # Step 2.
                fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                with suppress(OSError):
                    if os.fstat(fd).st_size == 0:
                        os.unlink(self._partial)
                raise StorageError(
                    f"cannot lock {self._path}: its filesystem has no file locks ({error.strerror}). Set the "
                    "config key 'file_locks' to False to go on without them; two processes must then not "
                    "write to the same chunk or shard at once"
                ) from error
            self._locked = True
            status = self._status_if_current()  # Step 3.
            if status is not None:
                if status.st_size == 0:
                    return
                os.unlink(self._partial)  # Step 4.
            self._release()

    def _status_if_current(self) -> os.stat_result | None:
        try:
            named, opened = os.lstat(self._partial), os.fstat(self._fd)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return None
            raise
        return opened if named.st_ino == opened.st_ino else None

    def _rename(self) -> None:
        os.replace(self._partial, self._path)

    def _release(self) -> None:
        """Step 7."""
        fd, self._fd, self._locked = self._fd, -1, False
        try:
            # Closing alone would not do: a child between fork and exec shares the lock.
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)
        finally:
            self._close(fd)

    def abort(self) -> None:
        if self._fd < 0 or self._registry is not _registered:
            return
        try:
            with suppress(OSError):
                if not self._locked:
                    fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # After an interrupted commit, the name may be the next writer's.
                if self._status_if_current():
                    os.unlink(self._partial)
        finally:
            self._release()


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
        self._fd = self._create(self._temporary, _CREATE | os.O_EXCL)

    def _take_guard(self, wait: bool) -> None:
        while self._guard < 0:
            try:
                self._guard = self._create(self._partial, _CREATE | os.O_EXCL)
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
            self._close(fd)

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
                self._close(guard)
                with suppress(OSError):
                    os.unlink(self._partial)
        finally:
            if self._thread_lock:
                self._thread_lock.release()

    def abort(self) -> None:
        if self._registry is not _registered:
            return
        with suppress(OSError):
            self._close_temporary()
        temporary, self._temporary = self._temporary, ""
        if temporary:
            with suppress(OSError):
                os.unlink(temporary)
        self._release()
