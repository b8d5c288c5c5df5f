"""Storing the first small files of some folders: each is filled under a hidden name, and then renamed.

That takes three system calls a file where `local_batch.add` takes seven, and threads share no folder.
It is safe beside writers that take the lock, since no file in an absent folder can be locked:

1. Take a shared `flock` on the parent of the absent folder `NAME`, without waiting.
2. Make the folder `.NAME.partial` there, which fails if that exists, and write the files in it.
3. Rename it to `NAME`, in a way that fails if that exists. If so, remove it.
4. Unlock.

Two more rules are kept in `folders`. Whoever writes in `NAME` in the usual way removes `.NAME.partial`, whose
writer is dead or bound to fail. And a folder of chunks is deleted only under an exclusive lock on its
parent, or step 3 might rename the unfinished folder of a later writer.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import NamedTuple, TypeAlias

from blazarr.buffers import Pieces
from blazarr.storage import descriptors, file_lock, folders, linux, local_batch

_MOST_OPEN = 64

# What some folders are to hold: by path, the files by name.
_Contents: TypeAlias = Mapping[str, Mapping[str, Pieces]]


class _Folder(NamedTuple):
    parent: int  # a descriptor, so that every step is taken in the one that was locked
    hidden: str
    name: str
    path: str


def add(root: str, chunks: Mapping[str, Pieces]) -> list[str]:
    """Store the small chunks whose folders are absent, and return their keys. Only where `can_link`."""
    keys = list(chunks)
    first, last = keys[0].rpartition("/")[0], keys[-1].rpartition("/")[0]
    # The rest of a lone folder may be another thread's. And writes go forward, so the last is made last.
    if first == last or not linux.can_rename_to_new() or os.access(root + last, os.F_OK):
        return []
    contents: dict[str, dict[str, Pieces]] = {}
    for key, pieces in chunks.items():
        if local_batch.is_small(pieces):
            folder, _, name = (root + key).rpartition("/")
            contents.setdefault(folder, {})[name] = pieces
    made = _add_all([folder for folder in contents if not os.access(folder, os.F_OK)], contents)
    return [f"{folder[len(root) :]}/{name}" for folder in made for name in contents[folder]]


def _add_all(absent: list[str], contents: _Contents) -> list[str]:
    """Returns the folders that were made. Any error is left for a writer to meet."""
    done: list[str] = []
    parents: list[int] = []
    try:
        most = max(descriptors.claim(2 * _MOST_OPEN) // 2, 1)
        with suppress(OSError):
            for start in range(0, len(absent), most):
                done += _add_some(_lock_parents(parents, absent[start : start + most]), contents, most)
                file_lock.release(parents)
        return done
    finally:
        try:
            file_lock.release(parents)
        finally:  # again, for whatever Ctrl-C has left
            file_lock.release(parents)
            descriptors.give_back()


def _lock_parents(fds: list[int], paths: list[str]) -> list[_Folder]:
    """Step 1."""
    places = [path.rpartition("/") for path in paths]
    parents = list(dict.fromkeys([parent for parent, _, _ in places]))
    file_lock.create(fds, [parent + "/" for parent in parents], folders.OPEN)
    file_lock.share_all(fds)
    opened = dict(zip(parents, fds, strict=True))
    return [_Folder(opened[at], f".{name}.partial", name, f"{at}/{name}") for at, _, name in places]


def _add_some(wanted: list[_Folder], contents: _Contents, most_open: int) -> list[str]:
    """Steps 2 and 3. As in `file_lock`, what was done is noted within calls to C, out of Ctrl-C's reach."""
    made: list[None] = []
    fds: list[int] = []
    failures: list[int] = []
    try:
        with suppress(FileExistsError):
            made.extend(map(operator.call, [partial(os.mkdir, f.hidden, dir_fd=f.parent) for f in wanted]))
        wanted = wanted[: len(made)]
        if not _fill(fds, wanted, contents, most_open):
            return []
        failures.extend(linux.rename_to_new([(f.parent, f.hidden, f.name) for f in wanted]))
        return [folder.path for folder, failed in zip(wanted, failures, strict=True) if not failed]
    finally:
        try:
            _tidy(fds, wanted[: len(made)], failures)
        except KeyboardInterrupt:
            _tidy(fds, wanted[: len(made)], failures)
            raise


def _fill(fds: list[int], made: list[_Folder], contents: _Contents, most_open: int) -> bool:
    """False if a write fell short."""
    openers: list[partial[int]] = []
    names: list[str] = []
    objects: list[Pieces] = []
    for parent, hidden, _, path in made:
        openers += [partial(os.open, dir_fd=parent)] * len(contents[path])
        names += [f"{hidden}/{name}" for name in contents[path]]
        objects += contents[path].values()
    for start in range(0, len(names), most_open):
        some = slice(start, start + most_open)
        fds.extend(
            map(operator.call, openers[some], names[some], repeat(file_lock.CREATE_NEW), repeat(0o666))
        )
        if not local_batch.write_all(fds, objects[some]):
            return False
        file_lock.drain(os.close, fds)
    return True


def _tidy(fds: list[int], made: list[_Folder], failures: list[int]) -> None:
    with suppress(OSError):
        file_lock.drain(os.close, fds)
    for place, folder in enumerate(made):
        if place >= len(failures) or failures[place]:
            folders.discard(folder.hidden, folder.parent)
