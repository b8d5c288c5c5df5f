"""Making and removing folders, in ways that are safe beside the writers of `new_folders`."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby

from blazarr.storage.files import partial_of

OPEN = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0)
_UNFINISHED = re.compile(r".*/\.[0-9]+\.partial", re.DOTALL)


def make(folder: str) -> None:
    try:
        os.mkdir(folder)
    except FileNotFoundError:
        if (parent := os.path.dirname(folder)) == folder:
            raise
        make(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
    except FileExistsError:
        if os.path.isfile(folder):
            raise file_in_the_way(folder) from None
        os.makedirs(folder, exist_ok=True)  # which refuses a link that leads nowhere


def file_in_the_way(folder: str) -> NotADirectoryError:
    return NotADirectoryError(errno.ENOTDIR, "a file is where a folder must be", folder)


def sweep(folder: str) -> None:
    """Remove the unfinished twin of a folder that exists. Its writer is dead, or bound to fail."""
    parent, _, name = folder.rpartition("/")
    if name.isdecimal() and os.access(twin := partial_of(folder), os.F_OK) and is_unfinished(twin):
        with locked(parent, shared=True) as is_free:
            if is_free and os.path.lexists(folder):
                discard(twin)


def is_unfinished(path: str) -> bool:
    """Whether it is a hidden folder of chunks, and not a node that another library has named like one."""
    if _UNFINISHED.fullmatch(path) and not os.path.islink(path):
        with suppress(OSError), os.scandir(path) as entries:
            return all(entry.name.isdecimal() and entry.is_file(follow_symlinks=False) for entry in entries)
    return False


def discard(unfinished: str, parent: int | None = None) -> None:
    import shutil

    shutil.rmtree(unfinished, ignore_errors=True, dir_fd=parent)


def remove(empty: Sequence[str]) -> None:
    """Remove each folder in turn, unless a writer has begun in it or is adding folders beside it."""
    for parent, siblings in groupby(empty, os.path.dirname):
        with locked(parent) as is_free:
            for folder in siblings if is_free else ():
                with suppress(OSError):
                    os.rmdir(folder)


@contextmanager
def locked(folder: str, *, shared: bool = False) -> Iterator[bool]:
    """Lock a folder if that can be done at all, without waiting. Tells whether it was free."""
    with ExitStack() as stack:
        is_free = True
        try:
            import fcntl

            stack.callback(os.close, fd := os.open(folder, OPEN))
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # or a forked child would keep it
        except (ImportError, OSError) as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
