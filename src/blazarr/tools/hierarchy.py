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
from blazarr.engine import Engine, map_requests
from blazarr.errors import BaseZarrError, MetadataValidationError
from blazarr.format import ArrayMetadata, GroupMetadata, NodeMetadata
from blazarr.format.keys import DOCUMENT_NAMES, MARKER_NAMES
from blazarr.nodes.consolidation import name_of_copy
from blazarr.nodes.documents import Stored, decode, find, names_below
from blazarr.nodes.nesting import engine_for
from blazarr.nodes.opening import not_found
from blazarr.nodes.walking import Stretch, unfold
from blazarr.storage.base import Unlistable
from blazarr.storage.listing import below, join, without_litter
from blazarr.storage.local import LocalStore
from blazarr.storage.path import StorePath
from blazarr.storage.zip import ZipStore
from blazarr.tools.npy import NpyStore, open_npy
from blazarr.tools.places import WORK_FOLDER, links_below, locate

T = TypeVar("T")

PLAN_KEY = f"{WORK_FOLDER}/plan.json"

_NPY = re.compile(r"(?:([^?]*)/)?([^/?]+\.npy)(\?.*)?", re.IGNORECASE)
_QUOTED = re.compile("(https?|file)://", re.IGNORECASE)


class Found(NamedTuple):
    """A node. Its path is relative to the one that the user named."""

    path: str
    at: StorePath
    metadata: NodeMetadata

    def engine(self) -> Engine:
        """Only an array has one."""
        assert isinstance(self.metadata, ArrayMetadata)
        return engine_for(self.at, self.metadata)


class Unreadable(NamedTuple):
    """A node whose metadata cannot be used; `key` is the document at fault."""

    path: str
    key: str
    error: BaseZarrError


_Stretches: TypeAlias = list[Stretch[Found | Unreadable]]


def broken_links(node: Found) -> dict[str, str]:
    """By key, what is wrong with a node's links that lead nowhere, as git-annex leaves unfetched files.

    They read as absent: chunks as fill, and attributes as none. In a zip, no link is followed.
    """
    if isinstance(node.at.store, ZipStore) and isinstance(node.metadata, ArrayMetadata):
        keys = below(node.at.store._links, node.at.path)
        return {key: f"{node.at / key} is a symbolic link inside a zip file" for key in keys}
    if not isinstance(node.at.store, LocalStore):
        return {}
    folder = str(node.at.store.root / node.at.path)
    # Without its document, a member is not even found.
    members = () if isinstance(node.metadata, ArrayMetadata) else node.at.store.children(node.at.path)
    of_members = (f"{member}/{name}" for member in members for name in MARKER_NAMES)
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
        return [join(group.path, name) for name in without_litter(names) - DOCUMENT_NAMES - {WORK_FOLDER}]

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
