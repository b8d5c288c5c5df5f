"""Finding which of an array's chunks or shards are stored."""

from __future__ import annotations

from collections.abc import Iterator

from blazarr.config import Settings
from blazarr.engine.requests import map_requests
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.listing import join


def objects(array: StoredArray, folder: str = "") -> Iterator[tuple[Edges, str, int]]:
    """The grid coordinates, key and size of each object, or of each in one of the array's folders."""
    encoding, ndim = array.key_encoding, len(array.shape)
    for name, size in array.store.walk(join(array.path, folder)):
        if (cell := encoding.parse(key := join(folder, name), ndim)) is not None:
            yield cell, key, size


def cells_from(array: StoredArray, first: int, settings: Settings) -> Iterator[Edges]:
    """The objects from an index on along the first axis. Where keys are nested, no others are listed."""
    store = array.store
    above, _, below = array.key_encoding.template(len(array.shape)).partition("%d")
    if not (first and below.startswith("/") and store.lists_by_folder):
        return (cell for cell, _, _ in objects(array) if cell[0] >= first)
    names = store.children(join(array.path, above.rstrip("/")))
    folders = [above + name for name in names if name.isdecimal() and int(name) >= first]
    listed = map_requests(store, lambda folder: list(objects(array, folder)), folders, settings)
    return (cell for found in listed for cell, _, _ in found)
