"""Storing or deleting many small files, with each step taken for all of them before the next.

Next to no Python then runs between the system calls, so threads do not fight for the GIL. No lock is waited
for, so none can deadlock. Whatever is unusual is left to a `FlockWriter`, which waits, or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter

from blazarr.buffers import Pieces
from blazarr.config import Settings
from blazarr.storage import descriptors, file_lock, files, linux

_NAMELESS = os.O_WRONLY | getattr(os, "O_TMPFILE", 0)
# Other filesystems may lack nameless files, tell of links from a cache, or lock each link apart.
_LINKING = ("ext4", "xfs", "btrfs", "tmpfs")


def suits(settings: Settings) -> bool:
    """Whether these functions do all that a writer would."""
    return file_lock.HAS_FLOCK and settings.file_locks and not settings.durable


def is_small(pieces: Pieces) -> bool:
    return sum(map(len, pieces)) < linux.LEAST_RESERVED_BYTES


def can_link(folder: str) -> bool:
    return linux.filesystem_of(folder) in _LINKING


def add(paths: Sequence[str], objects: Sequence[Pieces]) -> int:
    """Make the first few files, if they are absent, and count them. Only where `can_link`.

    This changes a folder once for each file, where `replace` does so three times. It takes no lock, yet is
    safe beside writers that do:

    1. Write the object to a file that has no name.
    2. If `.NAME.partial` exists, give up.
    3. Link the file as `NAME`, which fails if that exists.
    4. A writer that holds the lock may have found `NAME` absent just before, and would replace it unread. So
       give up if `.NAME.partial` exists now, or after that if the file has lost its name.

    Whoever gives up writes the object again, under the lock.
    """
    fds: list[int] = []
    linked: list[None] = []
    try:
        if _any_exists(paths[:1]):
            return 0
        paths = paths[: descriptors.claim(len(paths))]
        partials = list(map(files.partial_of, paths))
        file_lock.create(fds, [path[: path.rindex("/") + 1] for path in paths], _NAMELESS)
        if not write_all(fds, objects) or _any_exists(partials):
            return 0
        # Python follows the link in /proc only if it is given a folder, which an absolute path then ignores.
        link = partial(os.link, src_dir_fd=fds[0], follow_symlinks=True)
        with suppress(FileExistsError):
            linked.extend(map(link, map("/proc/self/fd/%d".__mod__, fds), paths))
        return len(linked) if _undisturbed(fds[: len(linked)], partials[: len(linked)], paths[0]) else 0
    except OSError:
        return 0
    finally:
        try:
            file_lock.close(fds)
        finally:  # again, for whatever Ctrl-C has left
            file_lock.close(fds)
            descriptors.give_back()


def _undisturbed(fds: list[int], partials: list[str], present: str) -> bool:
    """Step 4. A set-uid process may be blind to the folder through `access`, so that must see `present`."""
    if _any_exists(partials) or not _any_exists([present]):
        return False
    return all(map(attrgetter("st_nlink"), map(os.fstat, fds)))


def write_all(fds: list[int], objects: Sequence[Pieces]) -> bool:
    return list(map(files.writev, fds, objects)) == [sum(map(len, pieces)) for pieces in objects[: len(fds)]]


def _any_exists(paths: Sequence[str]) -> bool:
    return any(map(os.access, paths, repeat(os.F_OK)))


def replace(paths: Sequence[str], objects: Sequence[Pieces], may_replace: Callable[[int], bool]) -> int:
    """Replace the first few files, and count them. `may_replace` is asked once that many are locked."""
    fds: list[int] = []
    renamed: list[None] = []
    partials = list(map(files.partial_of, paths[: descriptors.claim(len(paths))]))
    try:
        try:
            file_lock.create(fds, partials)
            if not (file_lock.lock_all(fds, partials) and may_replace(len(fds)) and write_all(fds, objects)):
                return 0
        except OSError:
            return 0
        renamed.extend(map(os.replace, partials, paths))
        return len(renamed)
    finally:
        try:
            file_lock.abandon(fds, partials, len(renamed))
        finally:  # again, for whatever Ctrl-C or an error has left
            file_lock.abandon(fds, partials, len(renamed))
            descriptors.give_back()


def remove(paths: Sequence[str], may_remove: Callable[[int], bool]) -> int:
    """Delete the first few files, and count them. `may_remove` is asked once that many are locked.

    Making a lock file costs more than the delete, so one serves for all, where `can_link`:

    1. Lock the first file as usual.
    2. Make its partial file one byte long. If this process dies, no writer will then build on any link to it.
    3. Link it as `.NAME.partial` for each of the others, which fails if that exists. That locks them too.
    4. Unlink the objects, and then the partial files.
    """
    fds: list[int] = []
    links: list[str] = []
    removed: list[None] = []
    first, *others = map(files.partial_of, paths)
    try:
        try:
            os.lstat(paths[0])  # or locking might make its folder
            file_lock.acquire(fds, first, wait=False)
            os.ftruncate(fds[0], 1)
        except OSError:
            return 0
        if linux.filesystem(fds[0]) in _LINKING:  # a link or a mount may lead off the store's own
            with suppress(OSError):
                made = map(os.link, repeat(first), others)
                links.extend(map(itemgetter(1), zip(made, others, strict=True)))
        if may_remove(count := 1 + len(links)):
            with suppress(FileNotFoundError):
                removed.extend(map(os.unlink, paths[:count]))
        return len(removed)
    finally:
        try:
            _unlock(fds, first, links)
        finally:  # again, for whatever Ctrl-C has left
            _unlock(fds, first, links)


def _unlock(fds: list[int], first: str, links: list[str]) -> None:
    # Each name is unlinked only once, since it may then be the next writer's.
    with suppress(OSError):
        file_lock.drain(os.unlink, links)
    file_lock.abandon(fds, [first])
