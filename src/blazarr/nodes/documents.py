"""Finding the metadata documents of nodes, in as few round trips as the store allows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import map_requests, update_object
from blazarr.errors import MetadataValidationError
from blazarr.format import (
    METADATA_LIMIT,
    Document,
    NodeMetadata,
    dump_json,
    load_json,
    parse_node,
)
from blazarr.format.group import type_of_node
from blazarr.format.keys import DOCUMENT_NAMES
from blazarr.nodes.nesting import as_laid_out
from blazarr.storage.path import StorePath

Kind: TypeAlias = Literal["array", "group"]

V3, V2_ARRAY, V2_GROUP = "zarr.json", ".zarray", ".zgroup"
V2_ATTRIBUTES, V2_CONSOLIDATED = ".zattrs", ".zmetadata"
# A node exists if one of these does; the first found wins.
_MARKERS = {None: (V3, V2_ARRAY, V2_GROUP), 3: (V3,), 2: (V2_ARRAY, V2_GROUP)}

# Orders the reads and changes of this process.
clock = itertools.count(1)


class Stored(NamedTuple):
    """A node's documents as they were found. They may be invalid."""

    at: StorePath
    contents: dict[str, Buffer]
    # From `clock`, before they were read.
    time: int

    @property
    def zarr_format(self) -> int:
        return 3 if V3 in self.contents else 2

    @property
    def kind(self) -> Kind:
        """An unreadable document counts as an array's: nothing is looked for, or created, below it."""
        if V3 not in self.contents:
            return "array" if V2_ARRAY in self.contents else "group"
        try:
            return "group" if type_of_node(self.documents()[V3]) == "group" else "array"
        except MetadataValidationError:
            return "array"

    def documents(self) -> dict[str, Document]:
        return {name: decode(self.at, name, data) for name, data in self.contents.items()}

    def parse(self) -> NodeMetadata:
        return as_laid_out(self.at, parse_node(self.documents(), str(self.at)))


def decode(at: StorePath, name: str, data: Buffer) -> Document:
    return load_json(data, at.store.url(at.key(name)))


def find(
    at: StorePath, settings: Settings, zarr_format: int | None = None, *, consolidated: bool = False
) -> Stored | None:
    """The node at a path, if any. `consolidated` also fetches a v2 group's consolidated copy."""
    return find_all([at], settings, zarr_format, consolidated=consolidated)[0]


def find_all(
    paths: Sequence[StorePath],
    settings: Settings,
    zarr_format: int | None = None,
    *,
    consolidated: bool = False,
) -> list[Stored | None]:
    """`find` for paths of one store: all requests at once if it is remote, else only those needed."""
    if zarr_format not in _MARKERS:
        raise ValueError(f"zarr_format must be 2, 3 or None, not {zarr_format!r}")
    if not paths:
        return []
    store, markers, time = paths[0].store, _MARKERS[zarr_format], next(clock)
    companions: tuple[str, ...] = ()
    if zarr_format != 3:
        companions = (V2_ATTRIBUTES, V2_CONSOLIDATED) if consolidated else (V2_ATTRIBUTES,)

    def request(key: str) -> Buffer | OSError | None:
        try:
            return store.get(key, METADATA_LIMIT)
        except OSError as error:  # It matters only if this document turns out to be needed.
            return error

    answer: Callable[[str], Buffer | OSError | None] = request
    if store.remote:
        keys = [at.key(name) for at in paths for name in markers + companions]
        answer = dict(zip(keys, map_requests(store, request, keys, settings), strict=True)).__getitem__
    found = ((at, _choose(at, markers, companions, answer)) for at in paths)
    return [Stored(at, contents, time) if contents else None for at, contents in found]


def _choose(
    at: StorePath,
    markers: Sequence[str],
    companions: Sequence[str],
    answer: Callable[[str], Buffer | OSError | None],
) -> dict[str, Buffer]:
    refusals: list[OSError] = []
    contents: dict[str, Buffer] = {}

    def take(name: str) -> bool:
        data = answer(at.key(name))
        # Buckets that may not be listed answer "forbidden" for absent keys.
        if isinstance(data, PermissionError) and at.store.remote:
            refusals.append(data)
        elif isinstance(data, OSError):
            raise data
        elif data is not None:
            contents[name] = data
        return name in contents

    marker = next(filter(take, markers), None)
    if marker in (V2_ARRAY, V2_GROUP):
        take(V2_ATTRIBUTES)
    if marker in (V2_GROUP, None) and V2_CONSOLIDATED in companions:
        take(V2_CONSOLIDATED)
    if not contents and refusals:
        raise refusals[0]
    return contents


def names_below(at: StorePath) -> list[str]:
    """What may be a node directly below a group, sorted."""
    return sorted(name for name in set(at.store.children(at.path)) - DOCUMENT_NAMES if _is_plain(at, name))


def _is_plain(at: StorePath, name: str) -> bool:
    """Whether a listed name, used as a path, leads to itself."""
    try:
        return bool(name) and (at / name).path == at.key(name)
    except ValueError:
        return False


def lineage(at: StorePath) -> list[StorePath]:
    """The store's root, each path down from it, and `at` itself."""
    parts = at.path.split("/") if at.path else []
    return [StorePath(at.store, "/".join(parts[:depth])) for depth in range(len(parts) + 1)]


def update_document(
    at: StorePath,
    name: str,
    settings: Settings,
    change: Callable[[Document | None], Document | None],
    *,
    repeatable: bool = True,
) -> None:
    """Read, change and write one document with no other writer between. `change` may run many times."""

    def change_bytes(data: Buffer | None) -> Buffer | None:
        document = change(None if data is None else decode(at, name, data))
        return None if document is None else dump_json(document)

    update_object(at.store, at.key(name), settings, change_bytes, repeatable=repeatable)
