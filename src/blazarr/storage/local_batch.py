"""Storing many small files, with each step taken for all of them before the next.

Next to no Python then runs between the system calls, so threads do not fight for the GIL. No lock is waited
for, so none can deadlock. Whatever is unusual is left to a `FlockWriter`, which waits, or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import attrgetter

from blazarr.buffers import Pieces
from blazarr.config import Settings
from blazarr.storage import descriptors, file_lock, files, linux

_NAMELESS = os.O_WRONLY | getattr(os, "O_TMPFILE", 0)


def takes(pieces: Pieces | None, settings: Settings) -> bool:
    """Whether `add` or `replace` does all that a writer would."""
    plain = file_lock.HAS_FLOCK and settings.file_locks and not settings.durable
    return plain and pieces is not None and sum(map(len, pieces)) < linux.LEAST_RESERVED_BYTES


def can_add(folder: str) -> bool:
    """Other filesystems may lack nameless files, or tell of a file's links from a cache."""
    return linux.filesystem_of(folder) in ("ext4", "xfs", "btrfs", "tmpfs")


def add(paths: Sequence[str], objects: Sequence[Pieces]) -> int:
    """Make the first few files, if they are absent, and count them. Only where `can_add`.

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
        partials = list(map(file_lock.partial_of, paths))
        file_lock.create(fds, [path[: path.rindex("/") + 1] for path in paths], _NAMELESS)
        if not _write_all(fds, objects) or _any_exists(partials):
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


def _write_all(fds: list[int], objects: Sequence[Pieces]) -> bool:
    return list(map(files.writev, fds, objects)) == [sum(map(len, pieces)) for pieces in objects[: len(fds)]]


def _any_exists(paths: Sequence[str]) -> bool:
    return any(map(os.access, paths, repeat(os.F_OK)))


def replace(paths: Sequence[str], objects: Sequence[Pieces], may_replace: Callable[[int], bool]) -> int:
    """Replace the first few files, and count them. `may_replace` is asked once that many are locked."""
    fds: list[int] = []
    renamed: list[None] = []
    partials = list(map(file_lock.partial_of, paths[: descriptors.claim(len(paths))]))
    try:
        try:
            file_lock.create(fds, partials)
            if not (file_lock.lock_all(fds, partials) and may_replace(len(fds)) and _write_all(fds, objects)):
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
