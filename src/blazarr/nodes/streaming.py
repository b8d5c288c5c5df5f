"""The streaming writer: gathers frames into layers of chunks, and hands those to a background thread."""

from __future__ import annotations

import math
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from blazarr.config import Settings
from blazarr.engine import Engine
from blazarr.engine.stream import ShardStream
from blazarr.errors import StorageError
from blazarr.format import ArrayMetadata, load_json
from blazarr.indexing import Region, Span
from blazarr.nodes.consolidation import refresh
from blazarr.nodes.documents import marker_of
from blazarr.nodes.resizing import change_shape

if TYPE_CHECKING:
    from blazarr.array import Array

# Thin layers are gathered up to this size, so that handing them over costs little.
_LEAST_BUFFER_BYTES = 4 << 20


class ArrayWriter:
    """Appends frames along an array's first axis. Use it in a `with` block, from one thread at a time.

    A frame is the array's last two axes (the last one of a 2-D array, an element of a 1-D one). Frames fill
    the axes before those in C order.
    """

    def __init__(self, array: Array) -> None:
        array._engine.require_writable()
        if array.ndim == 0 or 0 in array.shape[1:]:
            raise ValueError(f"cannot stream frames to {array.store_path}, whose shape is {array.shape}")
        self._array, self._settings, self._pid = array, array._settings(), os.getpid()
        self._engine = Engine(array.store_path, change_shape(array, lambda stored, _: stored.shape))
        self._stream = ShardStream(self._engine.array, self._settings, self._require_same_shape)
        self._shape = self._stored_shape = shape = self._engine.metadata.shape
        leading, chunks = max(len(shape) - 2, 1), self._engine.array.chunk_shape
        self._frame_shape = shape[leading:]
        # A row is one index on this axis. Chunks are one thick on the axes before it, so some rows
        # complete a layer of chunks.
        self._axis = axis = next((at for at in range(leading) if chunks[at] > 1), leading - 1)
        self._frames_in_row = math.prod(shape[axis + 1 : leading])
        self._rows_in_index = math.prod(shape[1 : axis + 1])
        layer_bytes = chunks[axis] * math.prod(shape[axis + 1 :]) * array.dtype.itemsize
        self._capacity = chunks[axis] * max(_LEAST_BUFFER_BYTES // layer_bytes, 1)
        rows = min(self._capacity, shape[axis]) if axis else self._capacity
        self._buffer, self._spare = (
            np.empty((rows * self._frames_in_row, *self._frame_shape), array.dtype) for _ in range(2)
        )
        # The row that the buffer starts at, counted over the whole array; and the frames in the buffer.
        self._row, self._held = shape[0] * self._rows_in_index, 0
        self._background = ThreadPoolExecutor(1, "blazarr-writer")
        self._pending: Future[None] | None = None
        self._closed = False

    def append(self, frames: Any) -> None:
        """Add one frame, or several along leading axes. They are copied, and wait if storage is behind."""
        self._require_open()
        values = self._engine.coerce(frames)
        per_frame = len(self._frame_shape)
        matched = values.shape if values.ndim <= per_frame else values.shape[1:]
        if (
            not per_frame <= values.ndim <= len(self._shape)
            or matched != self._shape[len(self._shape) - len(matched) :]
        ):
            raise ValueError(
                f"cannot append data of shape {values.shape} to {self._array.store_path}, whose frames have "
                f"shape {self._frame_shape} and fill the axes of {self._shape}"
            )
        values = values.reshape(-1, *self._frame_shape)
        while len(values):
            self._stream.feeder = threading.get_ident()
            rows = self._rows_wanted()
            taken = values[: rows * self._frames_in_row - self._held]
            self._buffer[self._held : self._held + len(taken)] = taken
            self._held, values = self._held + len(taken), values[len(taken) :]
            if self._held == rows * self._frames_in_row:
                self._wait()
                self._pending = self._background.submit(self._store, self._buffer, self._row, rows, False)
                self._buffer, self._spare = self._spare, self._buffer
                self._row, self._held = self._row + rows, 0

    def flush(self) -> None:
        """Publish every frame so far. The rest of an unfinished index on the first axis reads as fill."""
        self._require_open()
        self._wait()
        if self._stream.feeder is None:
            return
        whole, extra = divmod(self._held, self._frames_in_row)
        rows = whole + bool(extra)
        self._buffer[self._held : rows * self._frames_in_row] = self._engine.metadata.fill
        self._pending = self._background.submit(self._store, self._buffer, self._row, rows, True)
        self._wait()
        # An unfinished row stays, and is written again with its other frames.
        self._buffer[:extra] = self._buffer[self._held - extra : self._held]
        self._row, self._held, self._stream.feeder = self._row + whole, extra, None

    def close(self) -> None:
        """Publish every frame so far, and stop."""
        if not self._closed and self._pid == os.getpid():
            try:
                self.flush()
            finally:
                self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Also after an error in the block: the frames already taken may not be had again.
        self.close()

    def _rows_wanted(self) -> int:
        """How many rows the buffer takes, so that it ends on a boundary between chunks."""
        if self._axis == 0:
            return self._capacity - self._row % self._capacity
        length = self._shape[self._axis]
        at = self._row % length
        return min(self._capacity - at % self._capacity, length - at)

    def _require_open(self) -> None:
        if self._closed or self._pid != os.getpid():
            state = "is closed" if self._closed else "belongs to the process that opened it"
            raise ValueError(f"the writer of {self._array.store_path} {state}")

    def _wait(self) -> None:
        """Wait for the background thread. Its failure ends the writer, and is raised here."""
        if self._pending is not None and (failure := self._pending.exception()) is not None:
            self._stop()
            raise failure
        self._pending = None

    def _stop(self) -> None:
        self._closed, self._stream.feeder = True, None
        self._background.shutdown()
        self._stream.abort()

    def _store(self, buffer: NDArray[Any], row: int, rows: int, flush: bool) -> None:
        shape, axis, end = self._shape, self._axis, row + rows
        begun = -(-end // self._rows_in_index)
        if self._array.store_path.store.checks_bounds:
            self._grow(begun)
        if rows:
            first, rest = divmod(row, self._rows_in_index)
            corner = [first, *map(int, np.unravel_index(rest, shape[1 : axis + 1]))] + [0] * len(
                shape[axis + 1 :]
            )
            counts = (*[1] * axis, rows, *shape[axis + 1 :])
            spans = tuple(Span(at, corner[at], 1, count) for at, count in enumerate(counts))
            self._stream.write(Region(spans, buffer[: rows * self._frames_in_row].reshape(counts)))
        if flush:
            self._stream.commit_all()
        edge = self._engine.array.object_shape[0]
        # The shape follows the data, so that after a crash every frame inside it is there.
        length = begun if flush else end // self._rows_in_index // edge * edge
        self._grow(length)
        self._stream.published = max(self._stream.published, length)

    def _grow(self, length: int) -> None:
        def choose(stored: ArrayMetadata, settings: Settings) -> tuple[int, ...]:
            self._require_same_shape(stored.shape)
            return grown

        if length > self._stored_shape[0]:
            grown = (length, *self._shape[1:])
            change_shape(self._array, choose, repeatable=False)
            self._stored_shape = grown
            refresh(self._array.store_path, self._engine.metadata.zarr_format, self._settings)

    def _require_same_shape(self, found: tuple[int, ...] | None = None) -> None:
        at = self._array.store_path
        if found is None:
            document = at.store.get(at.key(marker_of(self._engine.metadata)))
            if document is None:
                raise self._array._gone()
            found = tuple(load_json(document, str(at)).get("shape", ()))
        if found != self._stored_shape:
            raise StorageError(
                f"{at} went from shape {self._stored_shape} to {found} through another handle while frames "
                "were being streamed to it; the unpublished frames were not stored"
            )
