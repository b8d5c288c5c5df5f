"""Listing and deleting what lies below a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from blazarr.config import Settings
from blazarr.format.keys import MARKER_NAMES
from blazarr.storage import file_lock, files, folders, local_writer, windows
from blazarr.storage.base import Store

# Ours, and zarr-python's.
_TEMPORARY = re.compile(r"(\..+|.*\.[0-9a-f]{32})\.partial")
_MOST_PENDING = 1024


def entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
        yield from found


def is_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() or (entry.is_dir() and windows.is_junction(entry.path))


def is_temporary(entry: os.DirEntry[str]) -> bool:
    if not entry.name.endswith(".partial"):
        return False
    return folders.is_unfinished(entry.path) if entry.is_dir() else bool(_TEMPORARY.fullmatch(entry.name))


def is_in_use(temporary: os.DirEntry[str]) -> bool:
    """Whether a live writer may have it, or has just finished with it."""
    if not temporary.is_dir():
        return file_lock.is_held(temporary.path)
    with folders.locked(os.path.dirname(temporary.path)) as is_free:
        return not (is_free and os.path.lexists(temporary.path))


def files_below(folder: str, relative: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """A temporary folder counts as a file."""
    for entry in entries(folder):
        if not entry.is_dir() or is_temporary(entry):
            yield relative + entry.name, entry
        elif not (is_link(entry) and _leads_back(entry.path)):
            yield from files_below(entry.path, f"{relative}{entry.name}/")


def _leads_back(link: str) -> bool:
    """Whether a linked folder contains one of the folders on the way to the link."""
    target = os.path.join(os.path.realpath(link), "")
    while (parent := os.path.dirname(link)) != link:
        if os.path.join(os.path.realpath(parent), "").startswith(target):
            return True
        link = parent
    return False


class Deletion:
    """Deletes files together across folders, since each may hold only one."""

    def __init__(self, store: Store, root: str, settings: Settings) -> None:
        self._store, self._root, self._settings = store, root, settings
        self._keys: list[str] = []
        self._folders: list[str] = []

    def run(self, prefix: str) -> None:
        self._visit(f"{prefix}/" if prefix else "")
        self._flush()
        if prefix:
            with suppress(OSError):  # a writer may have begun in it meanwhile
                os.rmdir(self._root + prefix)
            self._sync_parents([self._root + prefix])

    def _visit(self, below: str) -> None:
        documents = []
        for entry in list(entries(self._root + below)):
            if is_temporary(entry):
                self._delete_temporary(self._root + below, entry)
            elif entry.is_dir(follow_symlinks=False) and not is_link(entry):
                self._visit(f"{below}{entry.name}/")
                self._folders.append(entry.path)
            elif entry.name in MARKER_NAMES:
                documents.append(below + entry.name)
            else:
                self._keys.append(below + entry.name)
        if documents or len(self._keys) >= _MOST_PENDING:
            self._flush()
            # Metadata goes last, so that what an interruption leaves is still a node, and can be overwritten.
            self._store.delete_many(documents, self._settings)

    def _flush(self) -> None:
        self._store.delete_many(self._keys, self._settings)
        folders.remove(self._folders)
        self._sync_parents(self._folders)
        self._keys, self._folders = [], []

    def _sync_parents(self, removed: list[str]) -> None:
        if self._settings.durable:
            for parent in filter(os.path.isdir, dict.fromkeys(map(os.path.dirname, removed))):
                files.sync_folder(parent)

    def _delete_temporary(self, folder: str, entry: os.DirEntry[str]) -> None:
        if entry.is_dir():
            with folders.locked(folder) as is_free:
                if is_free:
                    folders.discard(entry.path)
            return
        name = entry.name
        writer = local_writer.begin(folder + name[1:].removesuffix(".partial"), self._settings)
        if name.startswith(".") and isinstance(writer, local_writer.FlockWriter):
            # Only the lock's holder may unlink it.
            with writer, suppress(BlockingIOError):
                writer.lock(wait=False)
        else:
            spared = PermissionError if windows.IS_WINDOWS else FileNotFoundError  # a live writer's
            with suppress(FileNotFoundError, spared):
                os.unlink(folder + name)
