"""Small remote objects each take a request, yet are decoded a step at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from blazarr.buffers import Buffer
from blazarr.engine import tuning
from blazarr.engine.effort import Effort
from blazarr.engine.sources import ChunkSource, HeldChunks
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.base import JointRequest


def chunks_at_once(array: StoredArray, effort: Effort) -> int:
    """How many chunks are gathered. Each thread may hold so many while it waits for its turn to decode."""
    nbytes = array.layout.nbytes
    if array.chain.raw and nbytes > tuning.WORTH_SKIPPING_BYTES:
        return 1  # so that it may be fetched in part
    return max(min(effort.per_step, tuning.GATHERED_BYTES // (effort.width * nbytes)), 1)


def requests(
    array: StoredArray, chunks: Sequence[Edges], then: Callable[[ChunkSource], None]
) -> list[Callable[[], None]]:
    """Tasks that fetch the chunks of an array without shards. The last to end hands them all to `then`."""
    store, limit = array.store, array.chain.limit
    by_key = {array.key_template % chunk: chunk for chunk in chunks}
    planned = store.joint_requests(list(by_key), limit)
    joined = {key for request in planned for key in request.keys}
    planned += [JointRequest([key], list) for key in by_key if key not in joined]
    held: dict[Edges, Buffer | None] = {}
    ended = itertools.count(1)

    def make(request: JointRequest) -> None:
        objects = request.fetch() or store.get_many(request.keys, limit)
        held.update(zip(map(by_key.__getitem__, request.keys), objects, strict=True))
        if next(ended) == len(planned):
            then(HeldChunks(held))

    return [partial(make, request) for request in planned]
