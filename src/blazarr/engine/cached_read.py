"""Reading through the cache of decoded chunks."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from blazarr.config import Settings
from blazarr.engine import caches
from blazarr.engine.blocks import Block
from blazarr.engine.read import Read
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges, Region


def read(array: StoredArray, settings: Settings, regions: Sequence[Region]) -> None:
    """Fill the regions' arrays, from the cache of decoded chunks as far as that is on and has them."""
    edges, layout, limit = array.chunk_shape, array.layout, settings.chunk_cache_bytes
    # A read that the cache could not hold would only flush it.
    if not limit or max(r.cell_count(edges) for r in regions) * (layout.nbytes + caches.ENTRY_BYTES) > limit:
        return Read(array, settings, regions).run()

    def entry(chunk: Edges) -> tuple[str, tuple[object, ...]]:
        url = array.object_url(array.key_template % array.object_of(chunk))
        return url, (chunk, edges, layout.order, layout.dtype, settings.validate_checksums)

    def remember(chunk: Edges, block: Block | None) -> None:
        nbytes = 0 if block is None else block.nbytes
        if block is not None and block.dtype.hasobject:
            nbytes += sum(map(sys.getsizeof, block.flat))
        caches.decoded.put(*entry(chunk), (None if block is None else np.copy(block),), nbytes, limit, epoch)

    epoch, misses = caches.decoded.epoch, []
    for piece in (piece for region in regions for piece in region.boxes(edges, 1)):
        found = caches.decoded.get(*entry(piece.cells(edges)[0]))
        if found is not None and found[0] is not None:
            layout.unload(found[0], piece)
        elif found is not None and settings.read_missing_chunks:
            layout.unload_fill(piece)
        else:
            misses.append(piece)
    if misses:
        reading = Read(array, settings, misses)
        reading.observer = remember
        reading.run()
    return None
