"""Working out the new bytes of several small objects at once: chunks without shards, or whole shards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import add
from typing import NamedTuple, TypeAlias

from blazarr.buffers import Buffer, Pieces
from blazarr.codecs.base import DecodeError
from blazarr.engine.encode import Encoder, Step
from blazarr.engine.scratch import Scratch
from blazarr.indexing import Edges, Region

# Some objects as they were fetched, and as they are to be stored. None is absence.
_Old: TypeAlias = Sequence[Buffer | None]
_New: TypeAlias = Sequence[Pieces | None]


class ObjectStep(NamedTuple):
    """A run of the objects of a batch."""

    run: slice
    # The objects that the write does not fill, by their places in the run.
    unfilled: list[int]
    # From the old bytes of those, the new bytes of all. It may refuse old ones with `DecodeError`.
    encode: Callable[[_Old, Scratch], _New]


def plan(encoder: Encoder, batch: Region, most: int) -> Iterator[ObjectStep]:
    """Steps of about `most` objects each."""
    if encoder.array.sharding is None:
        for step in encoder.plan(batch, most):
            yield ObjectStep(step.run, list(step.partial), partial(_new_chunks, encoder, step))
        return
    edges, stop = encoder.array.object_shape, 0
    for box in batch.boxes(edges, most):
        unfilled = [place for place, is_filled in enumerate(box.filled(edges)) if not is_filled]
        start, stop = stop, stop + box.cell_count(edges)
        yield ObjectStep(slice(start, stop), unfilled, partial(_new_shards, encoder, box, unfilled))


def _new_chunks(encoder: Encoder, step: Step, old: _Old, scratch: Scratch) -> _New:
    return [None if data is None else (data,) for data in encoder.encode(step, lambda *_: old, scratch)]


def _new_shards(encoder: Encoder, box: Region, unfilled: list[int], old: _Old, scratch: Scratch) -> _New:
    """The touched chunks of all the shards are encoded as one step, and the others pass along encoded."""
    array, sharding = encoder.array, encoder.array.sharding
    assert sharding is not None
    count, chunks = sharding.chunk_count, box.cells(array.chunk_shape)
    firsts = dict(zip(box.cells(array.object_shape), itertools.count(0, count)))
    held: list[Buffer | None] = [None] * (len(firsts) * count)
    for place, data in zip(unfilled, old, strict=True):
        if data is not None:
            found = sharding.take_apart(data, encoder.settings.validate_checksums)
            if len(data) > array.whole_chain.limit or sum(map(len, filter(None, found))) > len(data):
                raise DecodeError("it was not fetched whole, or its chunks share bytes")
            held[place * count : (place + 1) * count] = found

    def places(some: Sequence[Edges]) -> Iterator[int]:
        return map(add, map(firsts.__getitem__, array.grid.objects_of(some)), array.grid.slots(some))

    [step] = encoder.plan(box, len(chunks))
    encoded = encoder.encode(step, lambda some, _: list(map(held.__getitem__, places(some))), scratch)
    for place, data in zip(places(chunks), encoded, strict=True):
        held[place] = data
    return [pieces if len(pieces) > 1 else None for pieces in sharding.assemble(held)]
