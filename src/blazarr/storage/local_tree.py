"""Listing and deleting what lies below a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from blazarr.config import Settings
from blazarr.storage import files, local_writer
from blazarr.storage.base import Store
from blazarr.storage.listing import METADATA_NAMES

# Ours, and zarr-python's.
_TEMPORARY = re.compile(r"(\..+|.*\.[0-9a-f]{32})\.partial")
_MOST_PENDING = 1024


def entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
        yield from found


def is_temporary(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".partial") and bool(_TEMPORARY.fullmatch(entry.name)) and not entry.is_dir()


def files_below(folder: str, relative: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    for entry in entries(folder):
        if not entry.is_dir():
            yield relative + entry.name, entry
        elif not (entry.is_symlink() and _leads_back(entry.path)):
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

    def _visit(self, below: str) -> None:
        documents = []
        for entry in list(entries(self._root + below)):
            if entry.is_dir(follow_symlinks=False):
                self._visit(f"{below}{entry.name}/")
            elif is_temporary(entry):
                self._delete_temporary(self._root + below, entry.name)
            elif entry.name in METADATA_NAMES:
                documents.append(below + entry.name)
            else:
                self._keys.append(below + entry.name)
        if documents or len(self._keys) >= _MOST_PENDING:
            self._flush()
            # Metadata goes last, so that what an interruption leaves is still a node, and can be overwritten.
            self._store.delete_many(documents, self._settings)
        if below:
            self._folders.append(self._root + below[:-1])

    def _flush(self) -> None:
        self._store.delete_many(self._keys, self._settings)
        for folder in self._folders:
            with suppress(OSError):  # a writer may have begun in it meanwhile
                os.rmdir(folder)
            if self._settings.durable and os.path.isdir(parent := os.path.dirname(folder)):
                files.sync_folder(parent)
        self._keys, self._folders = [], []

    def _delete_temporary(self, folder: str, name: str) -> None:
        writer = local_writer.begin(folder + name[1:].removesuffix(".partial"), self._settings)
        if name.startswith(".") and isinstance(writer, local_writer.FlockWriter):
            # Only the lock's holder may unlink it.
            with writer, suppress(BlockingIOError):
                writer.lock(wait=False)
        else:
            with suppress(FileNotFoundError):
                os.unlink(folder + name)
