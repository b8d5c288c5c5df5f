"""v2 arrays whose chunks are nested (`0/0`) although their metadata names no separator.

zarr-python 2's NestedDirectoryStore and early bioformats2raw wrote these. Taken at their word, they would
read as all fill.
"""

from __future__ import annotations

from typing import TypeVar

from blazarr.format import ArrayMetadata, NodeMetadata
from blazarr.storage.path import StorePath

M = TypeVar("M", bound=NodeMetadata)


def as_laid_out(at: StorePath, metadata: M) -> M | ArrayMetadata:
    """The metadata, with the separator "/" if it names none and the chunks at `at` are nested."""
    # A remote store would pay a round trip for each array, and may not be able to list.
    if not isinstance(metadata, ArrayMetadata) or metadata.zarr_format != 2 or at.store.remote:
        return metadata
    documents = metadata.documents()
    if metadata.ndim < 2 or documents[".zarray"].get("dimension_separator") or not _is_nested(at, metadata):
        return metadata
    documents[".zarray"] = documents[".zarray"] | {"dimension_separator": "/"}
    return ArrayMetadata(documents, str(at))


def _is_nested(at: StorePath, metadata: ArrayMetadata) -> bool:
    """One flat key settles it, so an ordinary array is not listed."""
    flat, nested = metadata.key_encoding, metadata.key_encoding._replace(separator="/")
    folders = []
    try:
        if at.store.get(at.key(".".join("0" * metadata.ndim)), limit=0) is not None:
            return False
        for name in at.store.children(at.path):
            if flat.parse(name, metadata.ndim):
                return False
            if name.isdecimal():
                folders.append(name)
    except PermissionError:  # Opening needs no right to list; a read reports a forbidden chunk.
        return False
    keys = (f"{name}/{key}" for name in folders for key, _ in at.store.walk(at.key(name)))
    return any(nested.parse(key, metadata.ndim) for key in keys)
