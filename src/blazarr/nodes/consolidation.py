"""Consolidated copies of a hierarchy's metadata: making them, reading them, and keeping them true.

Members are copied as documents, so those that blazarr cannot parse are carried along unchanged.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from blazarr.buffers import Buffer
from blazarr.config import Settings, current
from blazarr.engine import map_requests, update_object
from blazarr.errors import GroupNotFoundError, MetadataValidationError, ZarrUserWarning
from blazarr.format import METADATA_LIMIT, Document, GroupMetadata, NodeMetadata, dump_json, parse_node
from blazarr.nodes.documents import V2_CONSOLIDATED, V3, Stored, clock, decode, find, lineage, names_below
from blazarr.nodes.walking import Stretch, unfold
from blazarr.storage.path import StorePath

# Each member's documents by file name, by the member's path.
Entries: TypeAlias = Mapping[str, Mapping[str, Document]]

# When this process last changed the copy of the group at each URL; after a slash, all the copies below it.
_changed: dict[str, int] = {}


class Copy:
    """One version of a consolidated copy. Paths are relative to its group."""

    def __init__(self, entries: Mapping[str, NodeMetadata]) -> None:
        self.entries = entries
        self.children: dict[str, list[str]] = {}
        for path in sorted(entries):
            self.children.setdefault(path.rpartition("/")[0], []).append(path)


class Catalogue:
    """A copy in memory, shared by the groups opened through it. It follows this process's own changes."""

    def __init__(
        self,
        at: StorePath,
        zarr_format: int,
        time: int = -1,
        entries: Mapping[str, NodeMetadata] | None = None,
    ) -> None:
        self.at = at
        self._zarr_format = zarr_format
        self._urls = [url := str(at), *(url[: end + 1] for end, char in enumerate(url) if char == "/")]
        self._keep(time, entries)

    def latest(self) -> Copy | None:
        """None if the group no longer has a copy."""
        if self._kept[0] < max(map(_changed.get, self._urls, itertools.repeat(0))):
            time, stored = next(clock), find(self.at, current(), self._zarr_format, consolidated=True)
            metadata = stored and stored.parse()
            self._keep(time, metadata.consolidated if isinstance(metadata, GroupMetadata) else None)
        return self._kept[1]

    def _keep(self, time: int, entries: Mapping[str, NodeMetadata] | None) -> None:
        self._kept = time, None if entries is None else Copy(entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalogue, (self.at, self._zarr_format)  # It loads itself on first use.


def relative_path(at: StorePath, root: StorePath) -> str:
    return at.path[len(root.path) :].lstrip("/")


def consolidate(root: StorePath, zarr_format: int, settings: Settings) -> None:
    """Write a new copy of everything below the group at `root`."""

    def change(_: Buffer | None) -> Buffer:
        entries = dict(_read_entries(root, root, zarr_format, settings, deep=True))
        group = parse_node(entries.pop(""), str(root)) if "" in entries else None
        if not isinstance(group, GroupMetadata):
            raise GroupNotFoundError(f"no Zarr group is at {root}")
        return _encode(group, entries)

    _update(root, zarr_format, settings, change)


def refresh(at: StorePath, zarr_format: int, settings: Settings, *, deep: bool = False) -> None:
    """Bring the entry for `at` (if `deep`, those below it too) up to date in the store's copies.

    The node is read inside the update of the copy, so of several racing changes the last to get there
    records the node as it then is, whichever came first.
    """
    not_updated = f"the consolidated copy was not updated after {at} changed"

    def warn(cause: Exception) -> None:
        try:
            warnings.warn(f"{not_updated}: {cause}", ZarrUserWarning, stacklevel=1)
        except ZarrUserWarning as warning:
            # As an error, it would end an overwrite after its delete, or invite a second `append`.
            warnings.showwarning(warning, ZarrUserWarning, __file__, 0)

    def change(root: StorePath, data: Buffer | None) -> Buffer | None:
        if data is None:
            return None
        # A v2 copy is a file of its own, which repeats the group's documents too.
        own = find(root, settings, 2) if zarr_format == 2 else None
        name = name_of_copy(zarr_format)
        try:
            group = parse_node((own.documents() if own else {}) | {name: decode(root, name, data)}, str(root))
            if not isinstance(group, GroupMetadata) or group.consolidated is None:
                return None
            entries = _refreshed(group.consolidated.members, at, root, zarr_format, settings, deep=deep)
        except MetadataValidationError as error:
            warn(error)
            return None
        return _encode(group, entries)

    roots = lineage(at)
    if zarr_format != 2 or deep:
        roots.pop()  # The node's own copy matters only in v2, when its documents were edited in place.
    likely = map_requests(at.store, partial(_may_hold_copy, zarr_format=zarr_format), roots, settings)
    for root in itertools.compress(roots, likely):
        try:
            _update(root, zarr_format, settings, partial(change, root))
        except OSError as error:
            # A node that was made or deleted would be misread by its old entry.
            if deep or not isinstance(error, PermissionError):
                error.add_note(f"The change is stored, but {not_updated}.")
                raise
            warn(error)


def forget_copies(at: StorePath) -> None:
    """Make this process's handles read the copies of the group at `at`, and of those below it, again."""
    _changed[str(at)] = _changed[str(at).removesuffix("/") + "/"] = next(clock)


def name_of_copy(zarr_format: int) -> str:
    return V3 if zarr_format == 3 else V2_CONSOLIDATED


def _update(
    root: StorePath, zarr_format: int, settings: Settings, change: Callable[[Buffer | None], Buffer | None]
) -> None:
    update_object(root.store, root.key(name_of_copy(zarr_format)), settings, change)
    _changed[str(root)] = next(clock)


def _encode(group: GroupMetadata, entries: Entries) -> Buffer:
    return dump_json(group.with_consolidated(entries).documents()[name_of_copy(group.zarr_format)])


def _may_hold_copy(root: StorePath, zarr_format: int) -> bool:
    try:
        data = root.store.get(root.key(name_of_copy(zarr_format)), METADATA_LIMIT)
    except PermissionError:  # Rights to a node need not reach the folders above it.
        return False
    return data is not None and (zarr_format == 2 or b"consolidated_metadata" in bytes(data))


def _refreshed(
    old: Entries, at: StorePath, root: StorePath, zarr_format: int, settings: Settings, *, deep: bool
) -> Entries:
    """No entry is added without its parent's: zarr-python cannot open a copy that skips a level."""
    if not (path := relative_path(at, root)):
        return old
    entries, parents = dict(old), lineage(at)[len(lineage(root)) : -1]
    # A group that the copy lacks, as other libraries leave it, comes in with all its members.
    deep = deep or path not in old
    if unlisted := [parent for parent in parents if relative_path(parent, root) not in old]:
        entries.update(_read_entries(unlisted[0], root, zarr_format, settings, deep=True))
    is_member = not parents or path in entries or path.rpartition("/")[0] in entries
    for key in [key for key in entries if key == path or (deep and key.startswith(f"{path}/"))]:
        del entries[key]
    if is_member:
        entries.update(_read_entries(at, root, zarr_format, settings, deep=deep))
    return entries


def _read_entries(
    at: StorePath, root: StorePath, zarr_format: int, settings: Settings, *, deep: bool
) -> Iterator[tuple[str, dict[str, Document]]]:
    """What a copy at `root` should say of the node at `at`."""

    def visit(node: StorePath) -> list[Stretch[Stored]]:
        if (stored := find(node, settings, zarr_format)) is None:
            return []
        return [[stored], partial(members, node)] if deep and stored.kind == "group" else [[stored]]

    def members(group: StorePath) -> list[Stretch[Stored]]:
        return [partial(visit, group / name) for name in names_below(group)]

    for stored in unfold(at.store, partial(visit, at), settings):
        yield relative_path(stored.at, root), stored.documents()
