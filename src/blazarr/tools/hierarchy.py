"""Finding the nodes below a path."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

from blazarr.config import Settings
from blazarr.engine import map_requests
from blazarr.errors import BaseZarrError, MetadataValidationError
from blazarr.format import ArrayMetadata, GroupMetadata, NodeMetadata
from blazarr.format.keys import DOCUMENT_NAMES
from blazarr.nodes.consolidation import name_of_copy
from blazarr.nodes.documents import Stored, decode, find, names_below
from blazarr.nodes.opening import not_found
from blazarr.nodes.walking import Stretch, unfold
from blazarr.storage.base import Unlistable
from blazarr.storage.listing import METADATA_NAMES, join
from blazarr.storage.local import LocalStore
from blazarr.storage.path import StorePath
from blazarr.storage.resolve import resolve
from blazarr.tools.npy import NpyStore, open_npy

T = TypeVar("T")

# The folder, in the destination, of a copy that has not finished.
WORK_FOLDER = ".blazarr-copy"
PLAN_KEY = f"{WORK_FOLDER}/plan.json"

_NPY = re.compile(r"(?:([^?]*)/)?([^/?]+\.npy)(\?.*)?", re.IGNORECASE)
_QUOTED = re.compile("(https?|file)://", re.IGNORECASE)
_LOCAL_SCHEME = re.compile("^(file|zip)://")


class Found(NamedTuple):
    """A node. Its path is relative to the one that the user named."""

    path: str
    at: StorePath
    metadata: NodeMetadata


class Unreadable(NamedTuple):
    """A node whose metadata cannot be used; `key` is the document at fault."""

    path: str
    key: str
    error: BaseZarrError


_Stretches: TypeAlias = list[Stretch[Found | Unreadable]]


def locate(place: Any, mode: str, storage_options: Mapping[str, Any] | None) -> StorePath:
    """`place` may be an open array or group, also one of zarr-python."""
    return resolve(getattr(place, "store_path", place), mode=mode, storage_options=storage_options)


def local_path(at: StorePath) -> str | None:
    """The path of a place on this machine's file system; inside a zip file, as if that were a folder."""
    path, count = _LOCAL_SCHEME.subn("", str(at))
    return path or "/" if count else None


def links_below(folder: str) -> Iterator[str]:
    """The symbolic links below a folder, and below the folders that they lead to."""
    seen: set[str] = set()

    def below(folder: str, real: str) -> Iterator[str]:
        if real not in seen:
            seen.add(real)
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if is_link := entry.is_symlink():
                        yield entry.path
                    if entry.is_dir():
                        its_real = os.path.realpath(entry) if is_link else os.path.join(real, entry.name)
                        yield from below(entry.path, its_real)

    return below(folder, os.path.realpath(folder))


def broken_links(node: Found) -> dict[str, str]:
    """By key, what is wrong with a node's links that lead nowhere, as git-annex leaves unfetched files.

    They read as absent: chunks as fill, and attributes as none.
    """
    if not isinstance(node.at.store, LocalStore):
        return {}
    folder = os.path.join(node.at.store.root, node.at.path)
    # Without its document, a member is not even found.
    members = () if isinstance(node.metadata, ArrayMetadata) else node.at.store.children(node.at.path)
    of_members = (f"{member}/{name}" for member in members for name in METADATA_NAMES)
    names = itertools.chain(DOCUMENT_NAMES, of_members)
    documents = filter(os.path.islink, (os.path.join(folder, name) for name in names))
    return {
        os.path.relpath(link, folder).replace(os.sep, "/"): f"{link} is a link to a file that is absent"
        for link in (links_below(folder) if isinstance(node.metadata, ArrayMetadata) else documents)
        if not os.path.exists(link)
    }


def walk(
    place: Any, settings: Settings, storage_options: Mapping[str, Any] | None
) -> Iterator[Found | Unreadable]:
    """The node at a place, or a .npy file, and then all below it, each before its members."""
    text = os.fspath(place).replace(os.sep, "/") if isinstance(place, str | os.PathLike) else ""
    if parts := _NPY.fullmatch(text):
        folder = "." if parts[1] is None else parts[1] or "/"
        parent = locate(folder + (parts[3] or ""), "r", storage_options)
        # Web and file URLs are often quoted, and not always.
        for name in dict.fromkeys([parts[2], unquote(parts[2]) if _QUOTED.match(text) else parts[2]]):
            if opened := open_npy(parent / name):
                return iter([Found("", *opened)])
    at = locate(place, "r", storage_options)
    if stored := find(at, settings, consolidated=True):
        return unfold(at.store, partial(_node, "", stored, settings), settings)
    with contextlib.suppress(OSError):
        if at.store.get(at.key(PLAN_KEY)) is not None:
            raise BaseZarrError(f"{at} holds an unfinished copy; run that copy again with --resume")
    raise not_found(at, "array or group", None)


def non_members(nodes: Sequence[Found | Unreadable], settings: Settings) -> list[str]:
    """What lies in the groups and was not walked: plain files and folders, and nodes of the other format."""

    def inside(group: Found) -> list[str]:
        names = set(listing(group.at, partial(group.at.store.children, group.at.path)) or ())
        return [join(group.path, name) for name in names - DOCUMENT_NAMES - {WORK_FOLDER}]

    groups = [node for node in nodes if isinstance(node, Found) and isinstance(node.metadata, GroupMetadata)]
    listed = map_requests(groups[0].at.store, inside, groups, settings) if groups else []
    return sorted(set(itertools.chain(*listed)) - {node.path for node in nodes})


def is_npy(node: Found) -> bool:
    return isinstance(node.at.store, NpyStore)


def _node(path: str, stored: Stored, settings: Settings) -> _Stretches:
    try:
        metadata = stored.parse()
    except BaseZarrError as error:
        unreadable = Unreadable(path, join(path, _document_at_fault(stored)), error)
        return [[unreadable], partial(_members, path, stored, None, settings)]
    found = Found(path, stored.at, metadata)
    if isinstance(metadata, GroupMetadata):
        return [[found], partial(_members, path, stored, metadata, settings)]
    return [[found]]


def _members(path: str, stored: Stored, group: GroupMetadata | None, settings: Settings) -> _Stretches:
    """Their own documents are the truth: a consolidated copy may be out of date."""

    def visit(name: str) -> _Stretches:
        member = find(stored.at / name, settings, stored.zarr_format, consolidated=True)
        return [] if member is None else _node(join(path, name), member, settings)

    try:
        names = names_below(stored.at)
    except (Unlistable, PermissionError):
        if group is not None and (group.consolidated is None or not stored.at.store.remote):
            raise
        names = []
    if not names and group is not None and group.consolidated and not can_list(stored.at):
        return [_consolidated_members(Found(path, stored.at, group))]
    return [partial(visit, name) for name in names]


def can_list(at: StorePath) -> bool:
    """For a node's place. Some stores that cannot list show nothing, not even the node's document."""
    return any(listing(at, partial(at.store.children, at.path)) or ())


def _consolidated_members(group: Found) -> Iterator[Found | Unreadable]:
    assert isinstance(group.metadata, GroupMetadata)
    entries: Mapping[str, NodeMetadata] = group.metadata.consolidated or {}
    for name in sorted(entries, key=lambda name: name.split("/")):
        path = join(group.path, name)
        try:
            yield Found(path, group.at / name, entries[name])
        except BaseZarrError as error:
            yield Unreadable(path, join(group.path, name_of_copy(group.metadata.zarr_format)), error)


def _document_at_fault(stored: Stored) -> str:
    for name, data in stored.contents.items():
        try:
            decode(stored.at, name, data)
        except MetadataValidationError:
            return name
    return next(iter(stored.contents))


def listing(at: StorePath, items: Callable[[], Iterable[T]]) -> Iterator[T] | None:
    """What `items` lists, or None if the place cannot: HTTP has no listing, and a bucket may forbid it."""
    try:
        rest = iter(items())
        return itertools.chain(list(itertools.islice(rest, 1)), rest)
    except (Unlistable, PermissionError):
        if at.store.remote:
            return None
        raise
