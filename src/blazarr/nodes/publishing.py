"""What the streaming writer's background thread does."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from blazarr.config import Settings
from blazarr.engine import caches, edges
from blazarr.engine.stream import ShardStream
from blazarr.errors import StorageError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges, Points, Region, Span
from blazarr.nodes.consolidation import refresh
from blazarr.nodes.documents import decode
from blazarr.nodes.nesting import engine_for
from blazarr.nodes.resizing import change_shape, stored_metadata
from blazarr.storage.base import Missing

if TYPE_CHECKING:
    from blazarr.array import Array


class Publisher:
    """Stores rows of frames and grows the shape behind them.

    A row is one index on `axis`, counted over the whole array. Chunks are one thick on the axes before
    that, so some rows complete a layer of chunks.
    """

    def __init__(self, array: Array) -> None:
        self._array, self._settings, self._at = array, array._settings(), array.store_path
        with contextlib.ExitStack() as stack:
            shared = caches.shared(array._engine.array)
            claim = object()
            stack.callback(shared.give_up_writing, claim)
            with caches.decoded.lock:
                if shared.writer is not None:
                    raise RuntimeError(f"{self._at} already has an open writer: close() that first")
                shared.writer = claim
            if not self._at.store.remote:
                # Two processes' writers would each wait for shards that the other holds.
                lock = stack.enter_context(
                    self._at.store.begin(array._engine.array.stream_key, self._settings)
                )
                with contextlib.suppress(Missing):
                    lock.previous().close()
            self._stored = change_shape(array, lambda stored, _: stored.shape)
            self.engine, self.shape = engine_for(self._at, self._stored), self._stored.shape
            if not self.shape or 0 in self.shape[1:]:
                raise ValueError(f"cannot stream frames to {self._at}, whose shape is {self.shape}")
            # A cycle would keep the store alive, and a zip file unsaved, until the next garbage collection.
            check = functools.partial(Publisher._check, weakref.proxy(self))
            self.stream = shared.stream = ShardStream(self.engine.array, self._settings, check)
            stack.callback(self.stream.abort)
            self.leading, chunks = max(len(self.shape) - 2, 1), self.engine.array.chunk_shape
            self.axis = next((at for at in range(self.leading) if chunks[at] > 1), self.leading - 1)
            self.rows_in_index = math.prod(self.shape[1 : self.axis + 1])
            self.frames_in_row = math.prod(self.shape[self.axis + 1 : self.leading])
            self._frames_done = 0
            self.release = stack.pop_all().close

    def store(self, frames: NDArray[Any], row: int, count: int, *, flush: bool) -> None:
        """Store `count` frames from the start of `row`, and publish the full shards, or with `flush` all.

        After those, `frames` holds fill up to the end of their last row.
        """
        first, end_row = row * self.frames_in_row, row + len(frames) // self.frames_in_row
        complete, unfinished = divmod(end_row, self.rows_in_index)
        begun = complete + bool(unfinished)
        is_new = begun > self.stream.published
        if self._at.store.transactional:
            self._grow(begun)
        # A flush within a row, or Ctrl-C during a hand-over, makes the caller offer frames again.
        # Those, and the rest of a published index, may have been written by others since.
        repeated = max(self._frames_done - first, 0)
        if len(values := frames[repeated : None if is_new else count]):
            self.stream.write(self._region(values, first + repeated))
        self._frames_done = first + count
        if flush:
            self.stream.commit_all()
            if unfinished and is_new:
                self._clear_rest_of_index(self._corner(end_row - 1))
        edge = self.engine.array.object_shape[0]
        # The shape follows the data, so that after a crash every frame inside it is there.
        length = begun if flush else complete // edge * edge
        self._grow(length)
        self.stream.published = max(self.stream.published, length)

    def _region(self, frames: NDArray[Any], first: int) -> Region:
        """Whole rows are a box. Other frames are points along the leading axes."""
        (row, before), (rows, after) = (divmod(each, self.frames_in_row) for each in (first, len(frames)))
        if before or after:
            stop = first + len(frames)
            indices = np.unravel_index(np.arange(first, stop), (stop, *self.shape[1 : self.leading]))
            spans = [Span(at, 0, 1, self.shape[at]) for at in range(self.leading, len(self.shape))]
            return Region((Points(tuple(range(self.leading)), indices), *spans), frames)
        corner, counts = self._corner(row), (*[1] * self.axis, rows, *self.shape[self.axis + 1 :])
        spans = [Span(at, corner[at], 1, count) for at, count in enumerate(counts)]
        return Region(tuple(spans), frames.reshape(counts))

    def _corner(self, row: int) -> Edges:
        first, rest = divmod(row, self.rows_in_index)
        between = np.unravel_index(rest, self.shape[1 : self.axis + 1]) if self.axis else ()
        return (first, *map(int, between), *[0] * len(self.shape[self.axis + 1 :]))

    def _clear_rest_of_index(self, last: Edges) -> None:
        """A writer that died, or another library's shrink, may have left values after the last row."""
        for axis in range(1, self.axis + 1):
            if left := self.shape[axis] - last[axis] - 1:
                corner = (*last[:axis], last[axis] + 1, *[0] * len(last[axis + 1 :]))
                counts = (*[1] * axis, left, *self.shape[axis + 1 :])
                edges.clear_box(self.engine.array, corner, counts, self._settings)

    def _grow(self, length: int) -> None:
        def choose(stored: ArrayMetadata, settings: Settings) -> Edges:
            self._require_unchanged(stored)
            return (length, *self.shape[1:])

        if length > self._stored.shape[0]:
            self._stored = change_shape(self._array, choose, repeatable=False)
            refresh(self._at, self._stored.zarr_format, self._settings)

    def _check(self) -> None:
        marker = self._stored.marker
        data = self._at.store.get(self._at.key(marker))
        document = decode(self._at, marker, data) if data else None
        self._require_unchanged(stored_metadata(self._array, document))

    def _require_unchanged(self, stored: ArrayMetadata) -> None:
        if stored.with_attributes({}) != self._stored.with_attributes({}):
            raise StorageError(
                f"{self._at} was resized or replaced while frames were being streamed to it (its shape was "
                f"{self._stored.shape} and is {stored.shape}); the unpublished frames were not stored"
            )
