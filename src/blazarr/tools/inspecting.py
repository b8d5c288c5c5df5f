"""`blazarr info`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from blazarr.config import current
from blazarr.errors import BaseZarrError
from blazarr.format import ArrayMetadata, GroupMetadata
from blazarr.format.dimensions import dimension_names
from blazarr.nodes.properties import unsharded_codecs
from blazarr.tools.boxes import Box
from blazarr.tools.crowds import ROOM_BYTES, Job, footprint, run_jobs
from blazarr.tools.hierarchy import Found, Unreadable, listing, walk
from blazarr.tools.options import Progress


def info(path: Any, *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Describe an array, or a group and all below it, as a dict that can be stored as JSON."""
    settings = current()
    nodes = list(walk(path, settings, storage_options))
    jobs = [Job(partial(_describe, node), _footprint(node)) for node in nodes]
    room = ROOM_BYTES if any(isinstance(node, Found) and node.at.store.remote for node in nodes) else 0
    described: dict[str, dict[str, Any]] = {}
    for node, entry in zip(nodes, run_jobs(jobs, room, settings), strict=True):
        described[node.path] = entry
        if node.path:
            parent, _, name = node.path.rpartition("/")
            while parent not in described:  # a consolidated copy may skip a level
                parent, _, above = parent.rpartition("/")
                name = f"{above}/{name}"
            described[parent].setdefault("members", {})[name] = entry
    return described[""]


def _footprint(node: Found | Unreadable) -> float:
    if isinstance(node, Found) and isinstance(node.metadata, ArrayMetadata):
        return footprint(node.metadata)
    return 0


def _describe(node: Found | Unreadable, _: Progress | None) -> dict[str, Any]:
    try:
        if isinstance(node, Unreadable):
            raise node.error
        return _group(node) if isinstance(node.metadata, GroupMetadata) else _array(node)
    except BaseZarrError as error:
        if not node.path:
            raise
        return {"node_type": "unreadable", "error": str(error)}


def _group(node: Found) -> dict[str, Any]:
    return {
        "node_type": "group",
        "url": str(node.at),
        "zarr_format": node.metadata.zarr_format,
        "attributes": dict(node.metadata.attributes),
        "members": {},
    }


def _array(node: Found) -> dict[str, Any]:
    metadata = (engine := node.engine()).metadata
    document, names = metadata.to_dict(), dimension_names(metadata)
    itemsize = None if metadata.dtype.hasobject else metadata.dtype.itemsize
    count = size = ratio = None
    if (objects := listing(node.at, engine.stored_objects)) is not None:
        count = size = covered = 0
        whole = Box.whole(metadata.shape)
        for cell, _, nbytes in objects:
            count, size = count + 1, size + nbytes
            covered += whole.piece(cell, metadata.chunk_shape).size
        ratio = covered * itemsize / size if size and itemsize else None
    return {
        "node_type": "array",
        "url": str(node.at),
        "zarr_format": metadata.zarr_format,
        "shape": list(metadata.shape),
        "dtype": "string" if metadata.dtype.kind == "T" else str(metadata.dtype),
        "chunks": list(engine.chunks),
        "shards": None if engine.shards is None else list(engine.shards),
        "dimension_names": None if names is None else list(names),
        "fill_value": document.get("fill_value"),
        "codecs": [codec.to_dict() for codec in unsharded_codecs(metadata)],
        "attributes": document["attributes"],
        "nbytes": itemsize and math.prod(metadata.shape) * itemsize,
        "stored_bytes": size,
        "stored_objects": count,
        "compression_ratio": ratio,
    }
