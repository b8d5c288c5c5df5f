"""The copy of one array, as one or two passes of tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from blazarr.config import Settings
from blazarr.engine import Engine, tuning
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.path import StorePath
from blazarr.tools.boxes import Box
from blazarr.tools.contents import Contents
from blazarr.tools.converting import same_chunks, same_fill
from blazarr.tools.crowds import footprint
from blazarr.tools.filters import foreign_codecs
from blazarr.tools.planning import Plan, make_plan, request_bytes
from blazarr.tools.staging import Stage, band_of
from blazarr.tools.transfer import Transfer

# What a task of passing chunks along takes on, going by their decoded size.
_TASK_BYTES = 32 << 20
_TASK_OBJECTS = 256


class Pass(NamedTuple):
    verb: str
    # Each task has a name that stands for its result, in any run of the same copy.
    tasks: Iterable[tuple[str, Callable[[], None]]]
    total: int
    lanes: int
    # Where its results go, if that is not the destination.
    staged_at: StorePath | None = None
    # By their names, the folders of staged values that tasks read.
    reads: Mapping[str, StorePath] = {}


def _refusal_of_zeros(array: StoredArray) -> Exception | None:
    try:
        array.chain.encode_values(np.zeros((1, *array.chunk_shape), array.dtype))
    except Exception as error:  # Each library has errors of its own.
        return error
    return None


class ArrayCopy:
    """Making one plans the copy, and refuses one that cannot keep to the limit. It changes nothing."""

    def __init__(self, source: Engine, target: Engine, settings: Settings, limit: int, threads: int) -> None:
        self._source, self._target, self._settings = source, target, settings
        self._limit, self._threads = limit, threads
        self.contents = Contents(source)
        # With another fill value, what is absent in the source must be written out.
        self._fills_in = not same_fill(source.metadata, target.metadata)
        has_gaps = not self.contents.is_known_full or source.shards is not None
        self._plan: Plan | None = None
        if not self.contents.whole.size or not (self.contents.count or self._fills_in):
            return
        if not same_chunks(source, target) or (self._fills_in and has_gaps):
            stored = sum(box.size for box in self._stored_boxes())
            self._plan = make_plan(
                source,
                target,
                settings,
                limit=limit,
                threads=threads,
                itemsize=self.contents.itemsize(settings),
                dense=2 * stored > self.contents.whole.size,
            )
            self._try_foreign_codecs()

    def _try_foreign_codecs(self) -> None:
        """One that refuses the new chunks must not show that only once the old destination is deleted."""
        old, new, names = self._source.array, self._target.array, foreign_codecs(self._target.metadata)
        # If the old chunks fail too, the cause may be the zeros.
        if names and (error := _refusal_of_zeros(new)) and not _refusal_of_zeros(old):
            raise ValueError(
                f"cannot copy {old.url}: {' or '.join(names)} cannot encode chunks of shape "
                f"{new.chunk_shape}: {error}"
            ) from error

    @property
    def is_staged(self) -> bool:
        return self._plan is not None and self._plan.read_block is not None

    @property
    def footprint(self) -> float:
        """The memory that it would take with all of the array in flight."""
        if self.is_staged:
            return math.inf
        held = footprint(self._source.metadata, copies=3) + footprint(self._target.metadata, copies=3)
        return held + (self._plan.coding_bytes if self._plan else 0)

    def passes(self, stage_at: StorePath) -> Iterator[Pass]:
        plan = self._plan
        if plan is None:
            yield self._unchanged_chunks()
            return
        chunks, whole = self._target.array.chunk_shape, self.contents.whole
        stage, staged = None, None
        if plan.read_block is None:
            blocks = _covering(self._stored_boxes(), plan.write_block)
        else:
            # Another plan's files are laid out otherwise.
            folder = stage_at / "x".join(map(str, plan.write_block))
            band = band_of(whole.shape, plan.write_block, self._target.array.object_shape, folder)
            stage = Stage(folder, self._source.metadata, plan.write_block, band)
            staged = list(_covering(self.contents.boxes(self._settings), plan.read_block).values())
            stage_block = self._transfer(plan.settings, stage).stage_block
            tasks = ((box.name, partial(stage_block, box)) for box in staged)
            yield Pass("staging", tasks, len(staged), plan.lanes, folder)
            del stage_block, tasks  # and with them their blocks' memory
            blocks = _covering([whole] if self._fills_in else staged, plan.write_block)
        boxes = [box.rounded(chunks).clipped(whole) for _, box in sorted(blocks.items())]
        yield self._writing(plan, boxes, stage, staged)

    def _stored_boxes(self) -> Iterable[Box]:
        return [self.contents.whole] if self._fills_in else self.contents.boxes(self._settings)

    def _transfer(self, settings: Settings, stage: Stage | None = None) -> Transfer:
        source, target = ((engine.store_path, engine.metadata) for engine in (self._source, self._target))
        return Transfer(source, target, settings, self.contents.listed, stage)

    def _writing(self, plan: Plan, boxes: list[Box], stage: Stage | None, staged: list[Box] | None) -> Pass:
        objects, transfer = self._target.array.object_shape, self._transfer(plan.settings, stage)
        corners = np.array(staged or [], np.int64)

        def with_staged(box: Box) -> tuple[Box, list[Box] | None]:
            if not staged:
                return box, staged
            meets = ((corners[:, 0] < box.high) & (corners[:, 1] > box.low)).all(axis=1)
            return box, [staged[place] for place in np.flatnonzero(meets)]

        # A shard is written once, from all the blocks inside it. Other blocks hold whole objects.
        groups: dict[str, tuple[Edges | None, list[Box]]] = {}
        for box in boxes:
            cells = box.in_cells(objects)
            shard = cells.low if self._target.array.sharding and cells.size == 1 else None
            groups.setdefault(cells.name, (shard, []))[1].append(box)
        tasks = (
            (name, partial(transfer.write_blocks, list(map(with_staged, own)), shard))
            for name, (shard, own) in groups.items()
        )
        bands = {name: stage.folder_of(own[0]) for name, (_, own) in groups.items()} if stage else {}
        return Pass("writing", tasks, len(groups), plan.lanes, reads=bands)

    def _unchanged_chunks(self) -> Pass:
        old, new, contents = self._source.array, self._target.array, self.contents
        before, after = self._source.metadata, self._target.metadata
        packs = new.sharding and (before.chunk_shape, before.codecs) != (after.chunk_shape, after.codecs)
        unpacks = old.sharding and not new.sharding
        step = min(max(_TASK_BYTES // max((new if packs else old).object_nbytes, 1), 1), _TASK_OBJECTS)
        request = min(request_bytes(self._source, self._target), 8 * tuning.REMOTE_SLAB_BYTES)
        seats = max(self._limit // 2 // (request or 4 * tuning.SLAB_BYTES), 1)
        # A task of large, whole objects makes only a few requests, and they need no core.
        waiting = self._settings.concurrency // step if request and not (packs or unpacks) else 1
        lanes = min(max(self._threads, waiting), seats)
        concurrency = max(min(self._settings.concurrency, seats // lanes), 1)
        transfer = self._transfer(self._settings._replace(concurrency=concurrency))
        # A shard in progress holds its chunks as they were fetched, and as they are to be sent.
        together = max(self._limit // 4 // lanes // (2 * max(old.object_nbytes, new.object_nbytes, 1)), 1)
        items: Iterable[Any] = contents.cells()
        method: Callable[[Sequence[Any]], None] = transfer.copy_objects
        count = contents.count
        if packs:
            shards = _sources_by_shard(contents.boxes(self._settings), old.object_shape, new.object_shape)
            items = ((shard, list(cells)) for shard, cells in shards.items())
            method, count = partial(transfer.pack_shards, together=together), len(shards)
        elif unpacks:
            method = partial(transfer.unpack_shards, together=together)
        remaining = iter(items)
        batches = iter(lambda: list(itertools.islice(remaining, step)), [])
        tasks = ((f"batch-{number}", partial(method, batch)) for number, batch in enumerate(batches))
        return Pass("copying", tasks, math.ceil(count / step), lanes)


def _sources_by_shard(boxes: Iterable[Box], old: Edges, new: Edges) -> dict[Edges, dict[Edges, None]]:
    """For each cell of the new grid that the boxes touch, the cells of the old one that feed it, in order."""
    shards: dict[Edges, dict[Edges, None]] = {}
    for box in boxes:
        for cell in box.cells(old):
            for shard in box.piece(cell, old).cells(new):
                shards.setdefault(shard, {})[cell] = None
    return shards


def _covering(boxes: Iterable[Box], edges: Edges) -> dict[Edges, Box]:
    """For each cell of a grid that the boxes touch, the least box around what they hold of it."""
    found: dict[Edges, Box] = {}
    for box in boxes:
        for cell in box.cells(edges):
            piece = box.piece(cell, edges)
            found[cell] = found[cell].joined(piece) if cell in found else piece
    return found
