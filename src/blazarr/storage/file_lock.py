"""The lock on a local file. Releases of blazarr rely on each other to follow this protocol.

1. Under a mutex, open `.NAME.partial` beside the object (create, no truncation, no symlinks) and register
   the descriptor.
2. `flock` it exclusively.
3. If the path is gone or is now another inode, release and start again.
4. If the file is not empty, a writer died: unlink it, release and start again. Do the same with another
   user's file, which can be opened only for reading.
5. Read the old object if it is needed, and write the new one to the descriptor.
6. Rename it over the object. To delete, unlink the object and then the partial file. On an error, unlink
   the partial file.
7. Unlock; unregister and close under the mutex.
8. Hold the mutex across `fork`, and close the registered descriptors in the child.

Steps 5 and 6 are in `local_writer` and `local_batch`, which also adds new files without the lock. Descriptors
pass in lists, which are filled and emptied within single calls to C, where Ctrl-C cannot come between.
"""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import TypeVar

from blazarr.cancellation import PATIENCE, present, stop_if_cancelled
from blazarr.errors import StorageError
from blazarr.forking import register_at_fork
from blazarr.green import let_others_run, threads_are_green
from blazarr.locking import Lock
from blazarr.storage import descriptors, files, folders

try:
    import fcntl
except ImportError:
    HAS_FLOCK = False
else:
    HAS_FLOCK = hasattr(fcntl, "flock")

T = TypeVar("T")

CREATE = os.O_WRONLY | os.O_CREAT | files.BINARY | getattr(os, "O_NOFOLLOW", 0)
CREATE_NEW = CREATE | os.O_EXCL
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524}  # 524: ENOTSUPP
_MOST_VANISHED_FOLDERS = 1000

# The mutex comes in parts, so that threads create files side by side. Each is reentrant, since the garbage
# collector may abort a writer at any point.
_MUTEX_PARTS = 61
_mutex = [Lock() for _ in range(_MUTEX_PARTS)]
# A forked child gets a new set.
registered: set[int] = set()


def _before_fork() -> None:
    for part in _mutex:
        part.acquire()


def _in_parent() -> None:
    for part in _mutex:
        part.release()


def _in_child() -> None:
    global _mutex, registered
    for fd in registered:
        with suppress(OSError):
            os.close(fd)
    _mutex, registered = [Lock() for _ in range(_MUTEX_PARTS)], set()


register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)  # Step 8.


def create(fds: list[int], paths: Sequence[str], flags: int = CREATE) -> None:
    """Step 1, for each path. `fds` begins empty."""
    descriptors.occupy_standard()
    # Folders may be deleted as they are made. But to Windows, a path that is too long is always absent.
    tries = len(paths) + _MOST_VANISHED_FOLDERS
    while len(fds) < len(paths):
        try:
            with _mutex[threading.get_ident() % _MUTEX_PARTS]:
                try:
                    fds.extend(map(os.open, paths[len(fds) :], repeat(flags), repeat(0o666)))
                finally:
                    registered.update(fds)
        except FileNotFoundError:
            if (tries := tries - 1) < 0:
                raise
            missing, *later = _folders_of(paths[len(fds) :])
            folders.make(missing)
            # As a rule the next are missing too, and this spares a failed open for each.
            with suppress(OSError):
                list(map(os.mkdir, later))
        except NotADirectoryError:
            raise folders.file_in_the_way(paths[len(fds)].rpartition("/")[0]) from None
    for folder in _folders_of(paths):
        folders.sweep(folder)


def _folders_of(paths: Sequence[str]) -> dict[str, None]:
    return dict.fromkeys([path.rpartition("/")[0] for path in paths])


def close(fds: list[int]) -> None:
    with _mutex[threading.get_ident() % _MUTEX_PARTS]:
        registered.difference_update(fds)
        drain(os.close, fds)


def drain(call: Callable[[T], None], items: list[T]) -> None:
    """Take each item off the list and pass it to a C function, with no Ctrl-C between the two."""
    _call_all(map(call, map(list.pop, repeat(items, len(items)))))


def _call_all(calls: Iterator[None]) -> None:
    """Make every call, whichever of them fail."""
    try:
        list(calls)
    except BaseException:
        _call_all(calls)
        raise


def acquire(fds: list[int], partial: str, *, wait: bool = True) -> None:
    """Put the locked, empty file in `fds`. Without `wait`, raise `BlockingIOError` if a writer has it."""
    while wait and threads_are_green():
        with suppress(BlockingIOError):
            return acquire(fds, partial, wait=False)
        stop_if_cancelled()
        let_others_run()
    if wait and present.token is not None:
        with suppress(BlockingIOError):
            return acquire(fds, partial, wait=False)
        return _acquire_aside(fds, partial)
    while not _attempt(fds, partial, wait):
        pass
    return None


def _attempt(fds: list[int], partial: str, wait: bool) -> bool:
    """Steps 1 to 4. False to start again."""
    try:
        is_writable = _open_to_lock(fds, partial)
        [fd] = fds
        try:  # Step 2.
            fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise _without_locks(fd, partial, error) from error
        size = _size_if_current(fd, partial)  # Step 3.
        if size == 0 and is_writable:
            return True
        if size is not None:
            if not is_writable and os.access(partial, os.W_OK):
                os.close(os.open(partial, CREATE))  # A sandbox that forbids this would refuse every new file.
            os.unlink(partial)  # Step 4.
    except BaseException:
        abandon(fds, [partial])
        raise
    release(fds)
    return False


def _open_to_lock(fds: list[int], partial: str) -> bool:
    """Step 1. Tells whether the file could be opened for writing."""
    with suppress(PermissionError):
        create(fds, [partial])
        return True
    create(fds, [partial], CREATE & ~os.O_WRONLY)
    return False


def _acquire_aside(fds: list[int], partial: str) -> None:
    """Nothing ends a wait in the kernel, so a call that may be cancelled leaves that to another thread.

    Asking again and again would not do: a busy writer takes the lock back before the next look.
    """
    taken: list[int] = []
    errors: list[Exception] = []
    # The claim goes to the thread when it has finished, or to the caller when that gives up.
    claim, finished = threading.Lock(), threading.Event()

    def wait() -> None:
        try:
            while not (claim.locked() or _attempt(taken, partial, wait=True)):
                pass
        except Exception as error:
            errors.append(error)
        if not claim.acquire(blocking=False):
            abandon(taken, [partial])
        finished.set()

    try:
        threading.Thread(target=wait, name="blazarr-lock", daemon=True).start()
        while not finished.wait(PATIENCE):
            stop_if_cancelled()
        if errors:
            raise errors[0]
        fds.extend(map(list.pop, [taken]))
    finally:
        if not claim.acquire(blocking=False):
            abandon(taken, [partial])


def lock_all(fds: Sequence[int], partials: Sequence[str]) -> bool:
    """Steps 2 to 4 without waiting or starting again: whether all files are locked, current and empty."""
    list(map(fcntl.flock, fds, repeat(fcntl.LOCK_EX | fcntl.LOCK_NB)))
    return set(map(_size_if_current, fds, partials)) == {0}


def share_all(fds: Sequence[int]) -> None:
    """Take a shared lock on each, or raise `BlockingIOError`."""
    list(map(fcntl.flock, fds, repeat(fcntl.LOCK_SH | fcntl.LOCK_NB)))


def _without_locks(fd: int, partial: str, cause: OSError) -> StorageError:
    with suppress(OSError):
        if os.fstat(fd).st_size == 0:
            os.unlink(partial)
    folder, _, name = partial.rpartition("/.")
    return StorageError(
        f"cannot lock {folder}/{name.removesuffix('.partial')}: its filesystem has no file locks "
        f"({cause.strerror}). Set the config key 'file_locks' to False to go on without them; two processes "
        "must then not write to the same chunk or shard at once"
    )


def _size_if_current(fd: int, partial: str) -> int | None:
    try:
        named, opened = os.lstat(partial), os.fstat(fd)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise
    return opened.st_size if named.st_ino == opened.st_ino else None


def release(fds: list[int]) -> None:
    """Step 7."""
    try:
        # Closing alone would not do: a child between fork and exec shares the lock.
        _call_all(map(fcntl.flock, fds, repeat(fcntl.LOCK_UN)))
    except OSError:
        pass
    finally:
        close(fds)


def abandon(fds: list[int], partials: Sequence[str], renamed: int = 0) -> None:
    """Release, and unlink the partial files after the first `renamed` that are still this writer's."""
    try:
        _unlink_current(fds[renamed:], partials[renamed:])
    except KeyboardInterrupt:
        _unlink_current(fds[renamed:], partials[renamed:])
        raise
    finally:
        release(fds)


def _unlink_current(fds: Sequence[int], partials: Sequence[str]) -> None:
    for fd, partial in zip(fds, partials, strict=False):
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # After an interrupted commit, the name may be the next writer's.
            if _size_if_current(fd, partial) is not None:
                os.unlink(partial)


def is_held(partial: str) -> bool:
    """Whether a live writer has this temporary file, or has just finished with it."""
    try:
        with open(partial, "rb") as file:
            if HAS_FLOCK:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return not os.path.samestat(os.fstat(file.fileno()), os.stat(partial))
    except OSError as error:
        return isinstance(error, BlockingIOError | FileNotFoundError)
