"""What arrays and groups have in common: a place in a store, and attributes."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from blazarr.config import Settings
from blazarr.errors import ArrayNotFoundError, GroupNotFoundError, NodeNotFoundError
from blazarr.format import ArrayMetadata, Document, NodeMetadata, dump_json
from blazarr.format.documents import to_attributes, warn_unless_json
from blazarr.format.group import type_of_node
from blazarr.green import lock_for_io
from blazarr.locking import Lock
from blazarr.nodes.attributes import Attributes, Edit
from blazarr.nodes.consolidation import refresh
from blazarr.nodes.documents import V2_ARRAY, V2_ATTRIBUTES, V2_GROUP, V3, Kind, update_document
from blazarr.nodes.lifecycle import check_writable
from blazarr.storage.path import StorePath


class Node(ABC):
    def __init__(self, store_path: StorePath) -> None:
        self._store_path = store_path
        # By process: a forked child must not wait for a lock that one of the parent's threads held.
        self._locks: dict[int, Lock] = {}

    @property
    @abstractmethod
    def metadata(self) -> NodeMetadata: ...

    @abstractmethod
    def _settings(self) -> Settings: ...

    @abstractmethod
    def _adopt_attributes(self, attributes: dict[str, Any]) -> None: ...

    @property
    def store_path(self) -> StorePath:
        return self._store_path

    @property
    def store(self) -> Any:
        return self._store_path.store.origin

    @property
    def path(self) -> str:
        """The path from the store's root; "" for the root itself."""
        return self._store_path.path

    @property
    def name(self) -> str:
        """The path with a leading slash."""
        return f"/{self.path}"

    @property
    def basename(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def read_only(self) -> bool:
        return self._store_path.read_only

    @property
    def attrs(self) -> Attributes:
        return Attributes(self)

    def update_attributes(self, new_attributes: Mapping[str, Any]) -> Self:
        """Merge attributes into the stored ones, and return this node."""
        new = to_attributes(new_attributes)
        self._edit_attributes(lambda stored: stored | new)
        return self

    def _changing_metadata(self) -> Lock:
        """One change at a time through a handle, so that it ends up holding the latest."""
        check_writable(self._store_path)
        return self._locks.setdefault(os.getpid(), lock_for_io())

    def _edit_attributes(self, edit: Edit) -> None:
        at, settings, attributes = self._store_path, self._settings(), {}

        def stored(name: str) -> bool:
            return at.store.get(at.key(name)) is not None

        def change_v3(document: Document | None) -> Document:
            nonlocal attributes
            if document is None or type_of_node(document) != self._kind:
                raise self._gone()
            attributes = edit(document.get("attributes") or {})
            warn_unless_json(changed := document | {"attributes": attributes})
            return changed

        def change_v2(document: Document | None) -> Document:
            nonlocal attributes
            # A group may be known only from consolidated metadata.
            rival = V2_GROUP if self._kind == "array" else V2_ARRAY
            if not stored(self.metadata.marker) and (document is None or stored(rival)):
                raise self._gone()
            attributes = edit(document or {})
            return attributes

        with self._changing_metadata():
            if self.metadata.zarr_format == 3:
                update_document(at, V3, settings, change_v3)
            else:
                update_document(at, V2_ATTRIBUTES, settings, change_v2)
            self._adopt_attributes(attributes)
        refresh(at, self.metadata.zarr_format, settings)

    @property
    def _kind(self) -> Kind:
        return "array" if isinstance(self.metadata, ArrayMetadata) else "group"

    def _gone(self) -> NodeNotFoundError:
        error = ArrayNotFoundError if self._kind == "array" else GroupNotFoundError
        return error(f"cannot change {self._store_path}: it was deleted or replaced after it was opened")

    def _identity(self) -> tuple[str, bytes]:
        return str(self._store_path), dump_json(self.metadata.documents())

    def __eq__(self, other: object) -> bool:
        """Two handles are equal if they have the same place and metadata."""
        return self._identity() == other._identity() if isinstance(other, Node) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self._store_path))

    def __bool__(self) -> bool:
        """Always true: `if group.get(name):` asks whether a node exists, not whether it is empty."""
        return True
