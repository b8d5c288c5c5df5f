"""Timing a layout on a sample of an array, and scaling the result to the whole of it."""

from __future__ import annotations

import contextlib
import math
import statistics
import threading
import time
from collections.abc import Iterator, Sequence

import numpy as np

from blazarr.cancellation import Cancellation, Cancelled
from blazarr.config import Settings
from blazarr.engine import Engine
from blazarr.indexing import Edges
from blazarr.nodes.filling import BLOCK_BYTES
from blazarr.nodes.tiling import aligned_block
from blazarr.tools.boxes import Box
from blazarr.tools.candidates import chunks_touched
from blazarr.tools.coverage import Coverage
from blazarr.tools.staging import Values

_READS_IN_ROUND = 64


def box_around(centre: Edges, shape: Edges, unit: Edges, whole: Edges) -> Box:
    """A box of that shape inside `whole`, near the centre, that starts on the grid of `unit`."""
    axes = zip(centre, shape, unit, whole, strict=True)
    low = tuple(max(min(at - span // 2, length - span), 0) // step * step for at, span, step, length in axes)
    return Box.at(low, shape).clipped(Box.whole(whole))


def read_sample(source: Engine, box: Box, settings: Settings, deadline: float) -> Values:
    """The box's values, cut short along the axis that costs most if the deadline comes first."""
    array, values = source.array, np.empty(box.shape, source.array.dtype)
    counts = box.in_cells(array.chunk_shape).shape
    axis = counts.index(max(counts))
    per_layer = math.prod(counts) // counts[axis] * max(array.chain.nbytes, 1)
    step = array.chunk_shape[axis] * max(BLOCK_BYTES // 2 // per_layer, 1)
    for piece in box.pieces((*array.shape[:axis], step, *array.shape[axis + 1 :])):
        inside = piece.inside(box)
        source.read(piece.selection(array.shape), settings, values[inside.slices])
        if time.perf_counter() > deadline:
            return values[(*[slice(None)] * axis, slice(inside.high[axis]))]
    return values


def whole_chunks(values: Values, chunks: Edges) -> Values:
    """Without the ragged edge, whose padding would count for far more in a sample than in the array."""
    return values[tuple(slice(n // edge * edge or n) for n, edge in zip(values.shape, chunks, strict=True))]


class Trial:
    """One layout. `engine` holds a sample in that layout, or else is the array itself."""

    def __init__(self, engine: Engine, shape: Edges, reads: Sequence[Edges], settings: Settings) -> None:
        self.engine, self._shape, self._reads, self._settings = engine, shape, reads, settings
        self._random = np.random.default_rng(0)
        self._rounds: list[list[float]] = [[] for _ in reads]
        # All for the whole array, which is taken to be full and uncompressed until a sample is written.
        self.write_seconds: float | None = None
        self.stored_bytes = math.prod(shape) * engine.array.dtype.itemsize
        self.objects = Box.whole(shape).in_cells(engine.array.object_shape).size

    def write(self, values: Values, corner: Edges, coverage: Coverage) -> None:
        """Store the values that the array has from `corner` on, and scale what that takes."""
        engine, shape = self.engine, values.shape
        block = aligned_block(shape, engine.array.object_shape, BLOCK_BYTES // values.itemsize)
        started = time.perf_counter()
        for piece in Box.whole(shape).pieces(block):
            engine.write(piece.selection(shape), values[piece.slices], self._settings)
        self._scale(time.perf_counter() - started, Box.at(corner, shape), coverage)

    def _scale(self, seconds: float, sample: Box, coverage: Coverage) -> None:
        array, whole = self.engine.array, Box.whole(self._shape)
        index = array.sharding.index_nbytes if array.sharding else 0
        nbytes = sum(size - index for _, _, size in self.engine.stored_objects())
        # Padding and fill values compress to nearly nothing. Uncompressed, a chunk takes its full size.
        unit = array.chunk_shape if array.chain.encoded.exact else (1,) * len(self._shape)
        in_all, in_sample = coverage.cells(whole, unit), coverage.cells(sample, unit)
        each = nbytes / in_sample if in_sample else math.prod(unit) * array.dtype.itemsize
        self.objects = coverage.cells(whole, array.object_shape)
        self.stored_bytes = round(each * in_all) + self.objects * index
        self.write_seconds = seconds * in_all / in_sample if in_sample else None

    def time_reads(self, seconds: float) -> None:
        """One more round of each read, at random places, after a read that is not timed."""
        sample, chunks = self.engine.array.shape, self.engine.chunks
        for read, rounds in zip(self._reads, self._rounds, strict=True):
            span = tuple(map(min, read, sample))
            lows = self._random.integers(np.subtract(sample, span) + 1, size=(_READS_IN_ROUND + 1, len(span)))
            boxes = [Box.at(tuple(low), span) for low in lows.tolist()]
            spent, touched, deadline = 0.0, 0, time.perf_counter() + seconds / len(self._reads)
            self.engine.get(boxes.pop().slices, self._settings)
            for box in boxes:
                key, started = box.slices, time.perf_counter()
                self.engine.get(key, self._settings)
                spent += (now := time.perf_counter()) - started
                touched += box.in_cells(chunks).size
                if now > deadline:
                    break
            rounds.append(spent / touched * chunks_touched(self._shape, chunks, read))

    @property
    def read_seconds(self) -> list[float]:
        """What each read would take on the whole array."""
        return [statistics.median(rounds) for rounds in self._rounds]

    @property
    def seconds(self) -> float:
        """The geometric mean, so that halving the time of any one read counts the same."""
        return statistics.geometric_mean(self.read_seconds)


@contextlib.contextmanager
def stopping_at(deadline: float) -> Iterator[None]:
    """Ends the block, quietly, at the engine's first batch after the deadline."""
    token = Cancellation()
    timer = threading.Timer(min(max(deadline - time.perf_counter(), 0), threading.TIMEOUT_MAX), token.cancel)
    timer.start()
    try:
        with contextlib.suppress(Cancelled), token:
            yield
    finally:
        timer.cancel()
