"""The work that is timed. The parent makes a task and asks what is `expected`; a process runs it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .data import fingerprint, generate
from .layout import Layout, Selection
from .libraries import Library, OpenArray
from .meters import Sample, timed


class WrongResult(Exception):
    """A library returned values other than those stored."""


@dataclass
class Task:
    layout: Layout
    source: str = "waves"
    threads: int | None = None  # of the library, per caller; None is all cores

    writes = False
    starts_full = True  # or else each run gets an empty array
    callers = 1  # Python threads
    processes = 1

    @property
    def concurrency(self) -> tuple[int | None, int, int]:
        return self.threads, self.callers, self.processes

    @property
    def packages(self) -> tuple[str, ...]:
        """What it needs beside the library."""
        return ()

    @property
    def nbytes(self) -> int:
        """The decoded bytes that one run moves."""
        return self.layout.nbytes

    @property
    def handled(self) -> int:
        """`nbytes`, with any that a write must store beside them."""
        return self.nbytes

    @property
    def memory(self) -> int:
        """The least memory that the task needs."""
        return self.layout.nbytes

    @property
    def empty_layout(self) -> Layout:
        return self.layout

    def expected(self) -> Any:
        """For a read, what `run` checks against; for a write, the fingerprint of the slabs after it."""
        return None

    def load(self, part: int) -> None:
        """Get ready, untimed, to be process number `part`."""

    def close(self) -> None:
        """Let go of an array that was kept open from run to run."""

    def run(self, library: Library, url: str, expected: Any) -> Sample:
        raise NotImplementedError


@dataclass
class _Selecting(Task):
    selections: tuple[Selection, ...] = ()  # one call each; none is the whole array

    @property
    def nbytes(self) -> int:
        return sum(math.prod(self.layout.shape_of(key)) for key in self.keys()) * self.layout.itemsize

    def keys(self) -> list[Selection]:
        return [
            tuple(np.array(item) if isinstance(item, list) else item for item in selection)
            for selection in self.selections or [self.layout.whole]
        ]


@dataclass
class Read(_Selecting):
    through_numpy: bool = False  # np.array(z), for libraries that allow it

    def expected(self) -> int:
        data = self.layout.generate(self.source)
        return fingerprint(data[key] for key in self.keys())

    def load(self, part: int) -> None:
        self.close()

    def close(self) -> None:
        self._array: OpenArray | None = None

    def run(self, library: Library, url: str, expected: int | None) -> Sample:
        array = self._array = self._array or library.open(url, self.layout.zarr_format, write=False)
        keys = self.keys()
        read = array.reader(keys[0])
        results, sample = timed(
            lambda: [np.array(array.native)] if self.through_numpy else [read(key) for key in keys]
        )
        if expected is not None and fingerprint(results) != expected:
            raise WrongResult("the values read are not those stored")
        sample["growth"] -= self.nbytes
        return sample


@dataclass
class Write(_Selecting):
    overwrite: bool = False

    writes = True

    def __post_init__(self) -> None:
        self.starts_full = self.overwrite

    @property
    def handled(self) -> int:
        return sum(map(self.layout.stored_by, self.keys()))

    def _values(self) -> list[Any]:
        shapes = map(self.layout.shape_of, self.keys())
        return [generate(self.source, shape, self.layout.dtype, seed=1) for shape in shapes]

    def expected(self) -> int:
        layout, values = self.layout, self._values()
        if self.selections:
            data = layout.generate(self.source) if self.overwrite else np.zeros(layout.shape, layout.dtype)
            for key, value in zip(self.keys(), values, strict=True):
                data[key] = value
        else:
            data = np.broadcast_to(values[0], layout.shape)
        return fingerprint(np.asarray(data[slab], layout.dtype) for slab in layout.slabs())

    def load(self, part: int) -> None:
        self._work = list(zip(self.keys(), self._values(), strict=True))

    def run(self, library: Library, url: str, expected: object) -> Sample:
        array = library.open(url, self.layout.zarr_format, write=True)

        def write() -> None:
            for key, value in self._work:
                array.write(key, value)
            array.finish()

        return timed(write)[1]


@dataclass
class Stream(Write):
    """Append one frame at a time to an array that starts with none."""

    @property
    def empty_layout(self) -> Layout:
        return replace(self.layout, shape=(0, *self.layout.shape[1:]))

    def run(self, library: Library, url: str, expected: object) -> Sample:
        append_all, frames = library.stream(url, self.layout), self._work[0][1]
        return timed(lambda: append_all(frames))[1]


@dataclass
class FillShards(Task):
    """Workers take whole shards of a stack in turn, and write the same images to each."""

    workers: int = 1
    in_processes: bool = False

    writes = True
    starts_full = False

    def __post_init__(self) -> None:
        self.callers, self.processes = (1, self.workers) if self.in_processes else (self.workers, 1)
        self._shard = self.layout.shards or self.layout.chunks

    @property
    def memory(self) -> int:
        return math.prod(self._shard) * self.layout.itemsize * self.workers

    def _images(self) -> Any:
        if self.source == "constant":
            return np.ones(self._shard, self.layout.dtype)
        return generate(self.source, self._shard, self.layout.dtype)

    def expected(self) -> int:
        images, numbers = self._images(), np.arange(self.layout.shape[0])
        return fingerprint(images[numbers[slab[0]] % len(images)] for slab in self.layout.slabs())

    def load(self, part: int) -> None:
        self._data = self._images()
        self._starts = range(0, self.layout.shape[0], self._shard[0])[part :: self.processes]

    def _each_shard(self, write: Callable[[int], None]) -> None:
        with ThreadPoolExecutor(self.callers) as pool:
            list(pool.map(write, self._starts))

    def run(self, library: Library, url: str, expected: object) -> Sample:
        array = library.open(url, self.layout.zarr_format, write=True)

        def write(start: int) -> None:
            images = self._data[: self.layout.shape[0] - start]
            array.write((slice(start, start + len(images)), *self.layout.whole[1:]), images)

        def write_all() -> None:
            self._each_shard(write)
            array.finish()

        return timed(write_all)[1]


@dataclass
class Pixels(Task):
    """Open the array, then read single elements, timing each."""

    points: tuple[tuple[int, ...], ...] = ()
    values: tuple[Any, ...] = ()  # plain Python values
    dask_chunk_bytes: int | None = None
    time_budget: float = math.inf  # stop early after this long, with at least three elements read

    @property
    def nbytes(self) -> int:
        return self.layout.itemsize

    @property
    def memory(self) -> int:
        return math.prod(self.layout.chunks) * self.layout.itemsize

    @property
    def packages(self) -> tuple[str, ...]:
        return ("dask",) if self.dask_chunk_bytes else ()

    def load(self, part: int) -> None:
        if self.dask_chunk_bytes:
            import dask.array  # noqa: F401

    def _open(self, library: Library, url: str) -> Callable[[Selection], Any]:
        array = library.open(url, self.layout.zarr_format, write=False)
        if self.dask_chunk_bytes is None:
            return array.read
        import dask
        import dask.array as da

        with dask.config.set({"array.chunk-size": self.dask_chunk_bytes}):
            lazy = da.from_array(_ForDask(array, self.layout), chunks="auto", name=False)
        return lambda point: lazy[point].compute()

    def run(self, library: Library, url: str, expected: object) -> Sample:
        read, sample = timed(lambda: self._open(library, url))
        sample["calls"] = calls = []
        for point, value in zip(self.points, self.values, strict=True):
            start = time.perf_counter()
            result = read(point)
            calls.append(time.perf_counter() - start)
            if repr(np.asarray(result).item()) != repr(value):  # by repr, so that NaN equals NaN
                raise WrongResult(f"the value read at {point} is not the one stored")
            if len(calls) >= 3 and start - sample["stop"] > self.time_budget:
                break
        return sample


class _ForDask:
    """The same thin face for every library's array."""

    def __init__(self, array: OpenArray, layout: Layout) -> None:
        self._array, self._layout = array, layout
        self.shape, self.chunks, self.ndim = layout.shape, layout.chunks, len(layout.shape)
        self.dtype = np.dtype(layout.dtype)

    def __getitem__(self, key: Selection) -> Any:
        shape = self._layout.shape_of(key)
        return np.empty(shape, self.dtype) if 0 in shape else np.asarray(self._array.read(key)).reshape(shape)
