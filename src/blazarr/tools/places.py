"""Where a place that a user names lies, and whether two of them overlap."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from blazarr.config import Settings
from blazarr.nodes.documents import find
from blazarr.storage import LocalStore, StorePath
from blazarr.storage.local_tree import is_link
from blazarr.storage.resolve import resolve

# The folder, in the destination, of a copy that has not finished.
WORK_FOLDER = ".blazarr-copy"
_LOCAL_SCHEME = re.compile("^(file|zip)://")


def locate(place: Any, mode: str, storage_options: Mapping[str, Any] | None) -> StorePath:
    """`place` may be an open array or group, also one of zarr-python."""
    return resolve(getattr(place, "store_path", place), mode=mode, storage_options=storage_options)


def local_path(at: StorePath) -> str | None:
    """The path of a place on this machine's file system; inside a zip file, as if that were a folder."""
    path, count = _LOCAL_SCHEME.subn("", str(at))
    return path or "/" if count else None


def absent_folders(path: str) -> list[Path]:
    """Those that writing below `path` would make, the innermost first."""
    return [each for each in (Path(path), *Path(path).parents) if not os.path.lexists(each)]


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def links_below(folder: str) -> Iterator[str]:
    """The symbolic links below a folder, and below the folders that they lead to."""
    seen: set[str] = set()

    def below(folder: str, real: str) -> Iterator[str]:
        if real not in seen:
            seen.add(real)
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if linked := is_link(entry):
                        yield entry.path
                    if entry.is_dir():
                        its_real = os.path.realpath(entry) if linked else os.path.join(real, entry.name)
                        yield from below(entry.path, its_real)

    return below(folder, os.path.realpath(folder))


def _lies_in(path: str, folder: str) -> bool:
    """Whether a path is the folder, is below it, or leads through it, under any of their names."""
    real, folder = PurePath(os.path.realpath(path)), os.path.realpath(folder)
    for each in (real, *real.parents, *PurePath(path).parents):
        with contextlib.suppress(OSError):
            if str(each) == folder or os.path.samefile(each, folder):
                return True
    return False


def lies_in(place: StorePath, source: StorePath) -> bool:
    """Whether writing at `place` would write into `source`."""
    path, folder = local_path(place), local_path(source)
    if path is None or folder is None:
        return f"{place}/".startswith(f"{str(source).rstrip('/')}/")
    return any(_lies_in(path, each) for each in (folder, *links_below(folder)))


def refuse_overlap(source: StorePath, target: StorePath) -> None:
    if lies_in(target, source):
        raise ValueError(f"will not copy {source} into itself: the destination {target} is part of it")
    path, folder = local_path(source), local_path(target)
    if path is None or folder is None:
        holds = lies_in(source, target)
    else:
        holds = any(_lies_in(each, folder) for each in (path, *links_below(path)))
    if holds:
        raise ValueError(f"will not copy {source} over {target}, which holds the source or a part of it")


def refuse_twins(paths: Iterable[str], target: StorePath) -> None:
    """To the usual filesystems of macOS and Windows, `T` and `t` are one folder."""
    if not isinstance(target.store, LocalStore):
        return
    seen: dict[str, str] = {}
    for path in paths:
        twin = seen.setdefault(unicodedata.normalize("NFD", path).casefold().rstrip(". "), path)
        if twin != path and _are_one_folder(twin, path, target.store.root / target.path):
            raise ValueError(f"cannot copy to {target}: there, {twin!r} and {path!r} are one name")


def _are_one_folder(first: str, second: str, place: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=next(filter(Path.is_dir, (place, *place.parents)))) as folder:
        os.makedirs(f"{folder}/{first}", exist_ok=True)
        return os.path.exists(f"{folder}/{second}")


def _holds_only_unfinished_copies(folder: Path) -> bool:
    """They make the folders above them at once, and turn those into groups only at the end."""
    found = False
    with os.scandir(folder) as entries:
        for entry in entries:
            found = entry.is_dir(follow_symlinks=False) and (
                Path(entry, WORK_FOLDER).exists() or _holds_only_unfinished_copies(Path(entry))
            )
            if not found:
                break
    return found


def from_outermost_group(at: StorePath, settings: Settings) -> StorePath:
    """The same place, in a store that starts at the top of its hierarchy, whose copies must stay true."""
    outermost = at
    while isinstance(at.store, LocalStore) and (root := at.store.root) != root.parent:
        if "\\" in root.name:
            break
        at = StorePath(LocalStore(root.parent), f"{root.name}/{at.path}")
        try:
            if find(StorePath(at.store), settings):
                outermost = at
            elif root.parent.exists() and not _holds_only_unfinished_copies(root.parent):
                break
        except (PermissionError, NotADirectoryError):
            break
    return outermost
