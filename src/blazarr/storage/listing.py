"""Folders, for stores that have only a flat set of keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

# What Finder and Explorer leave in any folder.
DESKTOP_LITTER = frozenset({".DS_Store", "._.DS_Store", "Thumbs.db", "desktop.ini"})


def join(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix and name else prefix or name


def below(keys: Iterable[str], prefix: str) -> Iterator[str]:
    """Those of `keys` that are below `prefix`, relative to it."""
    folder = f"{prefix}/" if prefix else ""
    return (key[len(folder) :] for key in keys if key.startswith(folder) and key != folder)


def first_names(keys: Iterable[str]) -> Iterator[str]:
    """The distinct first parts of `keys`."""
    return iter({key.partition("/")[0]: None for key in keys})


def without_litter(names: set[str]) -> set[str]:
    """Of one folder's names. macOS may keep each file's extended attributes in `._NAME`."""
    return names - DESKTOP_LITTER - {f"._{name}" for name in names}


def stays_inside(key: str) -> bool:
    """Whether a name that came from outside can be joined to a folder without leading out of it."""
    return not {"", ".", ".."}.intersection(key.replace("\\", "/").split("/"))
