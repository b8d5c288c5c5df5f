"""Working on several small arrays at once, where each would spend its time waiting for a remote store."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from blazarr.config import Settings
from blazarr.format import ArrayMetadata
from blazarr.nodes.tiling import grid_shape
from blazarr.tools.options import Progress, no_progress
from blazarr.tools.runners import Threads

R = TypeVar("R")

_LISTED_OBJECT_BYTES = 512
_THREAD_BYTES = 1 << 20
# For jobs whose caller has no limit of its own.
ROOM_BYTES = 256 << 20


class Job(NamedTuple, Generic[R]):
    """Work on one array."""

    # It is given None if it runs beside others, and then reports no progress.
    run: Callable[[Progress | None], R]
    # The most memory that it can take.
    nbytes: float


def footprint(metadata: ArrayMetadata, copies: int = 0) -> float:
    """Of a listing of all the objects that an array can have, with so many copies of each one's values."""
    if metadata.dtype.hasobject:
        return math.inf
    values = copies * math.prod(metadata.chunk_shape) * metadata.dtype.itemsize
    return math.prod(grid_shape(metadata.shape, metadata.chunk_shape)) * (_LISTED_OBJECT_BYTES + values)


def run_jobs(
    jobs: Sequence[Job[R]], room: int, settings: Settings, verb: str = "", progress: Progress = no_progress
) -> list[R]:
    """Their results, in order. As many run at once as fit in `room`."""
    crowds: dict[int, list[int]] = {}
    for number, job in enumerate(jobs):
        fitting = int(room // (job.nbytes + _THREAD_BYTES)) if job.nbytes + _THREAD_BYTES < room else 1
        # Powers of two make few crowds, each of which waits for its slowest job.
        crowds.setdefault(min(1 << fitting.bit_length() - 1, settings.concurrency), []).append(number)
    results: dict[int, R] = {}

    def run(number: int, report: Progress | None) -> None:
        results[number] = jobs[number].run(report)

    for lanes, numbers in crowds.items():
        if min(lanes, len(numbers)) == 1:
            for number in numbers:
                run(number, progress)
            continue
        what = f"{verb} {len(numbers)} arrays"
        progress(what, 0, len(numbers))
        tasks = ((str(number), partial(run, number, None)) for number in numbers)
        with contextlib.closing(Threads(settings).run(tasks, lanes)) as finished:
            for done, _ in enumerate(finished, 1):
                progress(what, done, len(numbers))
    return [results[number] for number in range(len(jobs))]
