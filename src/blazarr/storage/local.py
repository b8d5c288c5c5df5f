"""Objects as files in a directory."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from blazarr.config import Settings
from blazarr.storage import files, local_writer
from blazarr.storage.base import Buffer, Reader, Store, Writer
from blazarr.storage.listing import METADATA_NAMES
from blazarr.storage.local_writer import open_file

if TYPE_CHECKING:
    from pathlib import Path

_ABSENT = (FileNotFoundError, NotADirectoryError)
# Ours, and zarr-python's.
_TEMPORARY = re.compile(r"(\..+|.*\.[0-9a-f]{32})\.partial")


def absolute(path: str | os.PathLike[str], argument: str) -> str:
    """A path that no later `chdir` changes, with `/` between its parts."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument!r} must be a string or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path))
    # `abspath` would drop "link/.." without following the link.
    return (os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)).replace(os.sep, "/")


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with suppress(*_ABSENT), os.scandir(folder) as entries:
        yield from entries


def _is_temporary(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".partial") and bool(_TEMPORARY.fullmatch(entry.name)) and not entry.is_dir()


def _files_below(folder: str, relative: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    for entry in _entries(folder):
        if not entry.is_dir():
            yield relative + entry.name, entry
        elif not (entry.is_symlink() and _leads_back(entry.path)):
            yield from _files_below(entry.path, f"{relative}{entry.name}/")


def _leads_back(link: str) -> bool:
    """Whether a linked folder contains one of the folders on the way to the link."""
    target = os.path.join(os.path.realpath(link), "")
    while (parent := os.path.dirname(link)) != link:
        if os.path.join(os.path.realpath(parent), "").startswith(target):
            return True
        link = parent
    return False


class LocalStore(Store):
    """Keeps each object as a file below the directory `root`, which is made at the first write."""

    def __init__(self, root: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self._folder = absolute(root, "root").rstrip("/") + "/"
        self.read_only = read_only

    @property
    def root(self) -> Path:
        from pathlib import Path

        return Path(self._folder)

    def url(self, key: str = "") -> str:
        return f"file://{self._folder}{key}".removesuffix("/")

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        return open_file(self._folder + key)

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        return self.get_many((key,), limit)[0]

    def get_many(self, keys: Sequence[str], limit: int | None = None) -> list[Buffer | None]:
        folder, flags, read = self._folder, files.READ_FLAGS, files.read
        found: list[Buffer | None] = []
        for key in keys:
            try:
                fd = os.open(folder + key, flags)
            except _ABSENT:
                found.append(None)
                continue
            try:
                size = os.lseek(fd, 0, os.SEEK_END)
                found.append(read(fd, 0, size if limit is None or size <= limit else limit + 1))
            except (OSError, MemoryError, OverflowError) as error:
                if not os.path.isdir(folder + key):
                    error.add_note(f"while reading {folder}{key}")
                    raise
                found.append(None)
            finally:
                os.close(fd)
        return found

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        return local_writer.begin(self._folder + key, settings, head)

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        for key, entry in _files_below(self._folder + prefix):
            if not _is_temporary(entry):
                try:
                    size = entry.stat().st_size
                except FileNotFoundError:
                    continue
                yield key, size

    def children(self, prefix: str) -> Iterator[str]:
        return (entry.name for entry in _entries(self._folder + prefix) if not _is_temporary(entry))

    def leftovers(self, prefix: str = "") -> Iterator[str]:
        """The temporary files below `prefix` whose writers hold no lock on them, relative to `prefix`."""
        for key, entry in _files_below(self._folder + prefix):
            if _is_temporary(entry) and not local_writer.is_held(entry.path):
                yield key

    def delete_below(self, prefix: str, settings: Settings) -> None:
        folder = self._folder + prefix
        if prefix and stat.S_ISLNK(files.mode_of(folder)):
            self.delete(prefix, settings)
            return
        below = f"{prefix}/" if prefix else ""
        # Metadata goes last, so that what an interruption leaves is still a node, and can be overwritten.
        for entry in sorted(_entries(folder), key=lambda entry: entry.name in METADATA_NAMES):
            if entry.is_dir(follow_symlinks=False):
                self.delete_below(below + entry.name, settings)
            elif not _is_temporary(entry):
                self.delete(below + entry.name, settings)
            else:
                self._delete_temporary(entry.name, below, settings)
        if prefix:
            # A writer may have begun in it meanwhile.
            with suppress(OSError):
                os.rmdir(folder)
            if settings.durable and os.path.isdir(parent := os.path.dirname(folder)):
                files.sync_folder(parent)

    def _delete_temporary(self, name: str, below: str, settings: Settings) -> None:
        owner = name[1:].removesuffix(".partial")
        writer = local_writer.begin(self._folder + below + owner, settings)
        if name.startswith(".") and isinstance(writer, local_writer.FlockWriter):
            # Only the lock's holder may unlink it.
            with writer, suppress(BlockingIOError):
                writer.lock(wait=False)
        else:
            with suppress(FileNotFoundError):
                os.unlink(self._folder + below + name)
