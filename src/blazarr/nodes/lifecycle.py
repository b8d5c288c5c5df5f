"""Creating, replacing and deleting nodes without losing what the caller did not ask to lose."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Literal, TypeAlias

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import forget_cached, map_changes, update_object
from blazarr.errors import ContainsArrayError, ContainsGroupError, ReadOnlyError, ZarrUserWarning
from blazarr.format import GroupMetadata, NodeMetadata, check_node_name, dump_json
from blazarr.format.documents import warn_unless_json
from blazarr.nodes.consolidation import forget_copies, refresh
from blazarr.nodes.documents import V2_ATTRIBUTES, Stored, find, find_all, lineage, update_document
from blazarr.storage.listing import DESKTOP_LITTER
from blazarr.storage.path import StorePath
from blazarr.storage.zip import ZipStore

# What creating a node does about one that is there, the first three as in the modes of `open`:
# keep and return it, replace it, refuse anything stored at the path, or refuse only a node.
Policy: TypeAlias = Literal["a", "w", "w-", "new"]


def check_writable(at: StorePath) -> None:
    if at.read_only:
        raise ReadOnlyError(f"cannot change {at}: it is open read-only")


def survey(at: StorePath, settings: Settings, zarr_format: int) -> tuple[list[StorePath], Stored | None]:
    """Check that a node can go at a path. Return the parents that are absent, and the node that is there."""
    check_writable(at)
    paths = lineage(at)
    if isinstance(at.store, ZipStore) and len(paths) > 1 and paths[1].path == at.store._top_folder():
        del paths[0]  # A group above that folder would become what the zip opens as.
    *parents, existing = find_all(paths, settings)
    for parent in parents:
        if parent and parent.kind == "array":
            raise ContainsArrayError(f"cannot create {at}: {parent.at} is an array, not a group")
    nearest = next(filter(None, reversed(parents)), None)
    if nearest and zarr_format != nearest.zarr_format:
        warnings.warn(
            f"{at} is created as v{zarr_format}, so the v{nearest.zarr_format} group {nearest.at} will not "
            f"list it; pass zarr_format={nearest.zarr_format} to make it a member",
            ZarrUserWarning,
            stacklevel=1,
        )
    absent = [path for path, parent in zip(paths, parents, strict=False) if not parent]
    for path in (*absent, at):
        if path.path:
            check_node_name(path.path.rpartition("/")[2], zarr_format)
    return absent, existing


def occupied(at: StorePath, key: str) -> FileExistsError:
    return FileExistsError(
        f"will not replace {at}: it is not empty (it holds {key!r}) and is not a Zarr array or group; "
        "choose another path, or delete it yourself"
    )


class Creation:
    """Making one checks everything and changes nothing; `commit` then stores the node."""

    def __init__(self, at: StorePath, metadata: NodeMetadata, settings: Settings, policy: Policy) -> None:
        self._at, self._metadata, self._settings, self._policy = at, metadata, settings, policy
        warn_unless_json(metadata.documents()[metadata.marker])
        self._absent_parents, self.existing = survey(at, settings, metadata.zarr_format)
        if self.existing:
            self._refuse_unless_allowed(self.existing)
        elif policy in ("w", "w-") and (key := next(_objects_below(at), None)):
            # A racing creator may have made the node since it was looked for.
            self.existing = find(at, settings)
            if policy == "w-" or not self.existing:
                raise occupied(at, key)

    def commit(self) -> Stored | None:
        """Store the node and its absent parents. Return None, or with policy "a" a node that was there."""
        at, settings, zarr_format = self._at, self._settings, self._metadata.zarr_format
        if self.existing and self._policy == "a":
            return self.existing
        if self.existing:
            delete(self.existing, settings)
        self._store_parents()
        if self._policy == "w":
            store_documents(at, self._metadata, settings)
            _announce(at, zarr_format, settings)
            return None
        while True:
            stored = _store_if_absent(at, self._metadata, settings, repeatable=self._policy == "a")
            _announce(at, zarr_format, settings)
            if stored:
                return None
            if winner := find(at, settings):
                self._refuse_unless_allowed(winner)
                return winner

    def _store_parents(self) -> None:
        settings, zarr_format = self._settings, self._metadata.zarr_format

        def store(parent: StorePath) -> None:
            _store_if_absent(parent, GroupMetadata.new(zarr_format), settings, repeatable=True)

        map_changes(self._at.store, store, self._absent_parents, settings)
        # From the top down, so that no consolidated copy ever skips a level.
        for parent in self._absent_parents:
            _announce(parent, zarr_format, settings)

    def _refuse_unless_allowed(self, existing: Stored) -> None:
        if self._policy == "w-":
            raise FileExistsError(f"{self._at} already holds a Zarr {existing.kind}, and the mode is 'w-'")
        if self._policy == "new":
            error = ContainsArrayError if existing.kind == "array" else ContainsGroupError
            raise error(f"{self._at} already holds a Zarr {existing.kind}")


def delete(stored: Stored, settings: Settings) -> None:
    """Remove a node and everything below it."""
    check_writable(stored.at)
    try:
        stored.at.store.delete_below(stored.at.path, settings)
    finally:
        forget_cached()
    if stored.kind == "group":
        forget_copies(stored.at)
    refresh(stored.at, stored.zarr_format, settings, deep=True)


def _objects_below(at: StorePath) -> Iterator[str]:
    # Attributes alone are what an interrupted creation leaves.
    ignored = DESKTOP_LITTER | {V2_ATTRIBUTES}
    objects = ((key, size) for key, size in at.store.walk(at.path) if key not in ignored)
    return (key for key, size in objects if size or not at.store.keeps_folder_marks)


def store_documents(at: StorePath, metadata: NodeMetadata, settings: Settings) -> None:
    """Replace whatever is there. The document that makes the node exist goes last."""
    documents = metadata.documents()
    for name in sorted(documents, key=lambda name: name == metadata.marker):
        at.store.put(at.key(name), [dump_json(documents[name])], settings)


def _store_if_absent(at: StorePath, metadata: NodeMetadata, settings: Settings, *, repeatable: bool) -> bool:
    documents, marker = metadata.documents(), metadata.marker
    stored = False

    def change(present: Buffer | None) -> Buffer | None:
        nonlocal stored
        stored = present is None
        if stored and V2_ATTRIBUTES in documents:
            # Written first, so that nobody sees the node without them; merged, as a rival may yet win.
            update_document(at, V2_ATTRIBUTES, settings, lambda old: (old or {}) | documents[V2_ATTRIBUTES])
        return dump_json(documents[marker]) if stored else None

    update_object(at.store, at.key(marker), settings, change, repeatable=repeatable)
    return stored


def _announce(at: StorePath, zarr_format: int, settings: Settings) -> None:
    forget_cached()
    # A new group may stand above nodes that had no parent.
    refresh(at, zarr_format, settings, deep=True)
