"""Reading through the cache of decoded chunks."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from blazarr.config import Settings
from blazarr.engine import caches, pool
from blazarr.engine.blocks import Block
from blazarr.engine.placement import placement_of
from blazarr.engine.read import Read
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region


def read(array: StoredArray, settings: Settings, regions: Sequence[Region]) -> None:
    """Fill the regions' arrays, from the cache of decoded chunks as far as that is on and has them."""
    edges, layout, limit = array.chunk_shape, array.layout, settings.chunk_cache_bytes
    # A read that the cache could not hold would only flush it.
    if not limit or max(r.cell_count(edges) for r in regions) * (layout.nbytes + caches.ENTRY_BYTES) > limit:
        return Read(array, settings, regions).run()

    shared, cache = caches.shared(array, afresh=True), caches.decoded
    with cache.lock:
        undisturbed = None if shared.changes_under_way else shared.changes_begun

    def entry(chunk: Edges) -> tuple[str, tuple[object, ...]]:
        url = shared.object_url(array, array.key_template % array.grid.object_of(chunk))
        # Once another process has appended to an edge chunk, its old padding must not pass for values.
        ends = tuple(min((at + 1) * edge, n) for at, edge, n in zip(chunk, edges, array.shape, strict=True))
        return url, (chunk, ends, edges, layout.order, layout.dtype, settings.validate_checksums)

    def remember(chunk: Edges, block: Block | None) -> None:
        nbytes = 0 if block is None else block.nbytes
        if block is not None and block.dtype.hasobject:
            nbytes += sum(map(sys.getsizeof, block.flat))
        value = (None if block is None else np.copy(block),)
        with cache.lock:
            if shared.changes_begun == undisturbed:
                url, name = entry(chunk)
                cache.put(url, name, value, nbytes, limit)
                if shared.changes_begun != undisturbed:  # The lock does not stop a signal's handler.
                    cache.forget(url)

    hits, misses = [], []
    for piece in (piece for region in regions for piece in region.boxes(edges, 1)):
        pool.check()
        name = entry(piece.cells(edges)[0])
        found = cache.get(*name)
        if found is None or (found[0] is None and not settings.read_missing_chunks):
            misses.append(piece)
            continue
        hits.append((name, found))
        if found[0] is None:
            placement_of(layout, piece).unload_fill()
        else:
            placement_of(layout, piece).unload(found[0])
    if misses:
        Read(array, settings, misses, remember).run()
    # If a write has dropped one of the hits, the later pieces of that object may be of another version.
    if shared.changes_begun != undisturbed and any(cache.get(*name) is not found for name, found in hits):
        Read(array, settings, regions).run()
    return None
