"""The fixed rows of the suite, and their targets."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from blazarr.bench.worker.layout import Layout, Selection
from blazarr.bench.worker.limits import BareRead, BareWrite, CodecAlone
from blazarr.bench.worker.tasks import Read, Stream, Task, Write

COPIES_TARGET = 0.15


class Workload(NamedTuple):
    name: str
    layout: Layout
    work: str
    target: float = 1.0
    group: str = "speed"
    source: str = "waves"
    only_blazarr: bool = False
    calls: int | None = None  # fewer than usual

    @property
    def bulk(self) -> bool:
        return self.work in ("read", "write", "stream")

    def task(self) -> Task:
        if self.work == "stream":
            return Stream(self.layout, self.source)
        if self.work in ("write", "overwrite"):
            return Write(self.layout, self.source, overwrite=self.work == "overwrite")
        selections = _selections(self.work, self.layout.shape)[: self.calls]
        return Read(self.layout, self.source, selections=selections, through_numpy=self.work == "np.array")

    def limit(self) -> Task | None:
        if not self.bulk or self.group not in ("speed", "stream"):
            return None
        if self.layout.codec != "none":
            return CodecAlone(self.layout, self.source, decode=self.work == "read")
        return (BareRead if self.work == "read" else BareWrite)(self.layout, self.source)

    def shrunk(self) -> Workload:
        """The same kind of work on a sixty-fourth of the data or less."""

        def shrink(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(max(1, length // 8) for length in shape)

        layout = self.layout
        chunks, shape = shrink(layout.chunks), shrink(layout.shape)
        if math.prod(chunks) < 512:  # keep tiny chunks as they are, and have fewer
            chunks = tuple(map(min, layout.chunks, shape))

        def whole_chunks(lengths: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(max(n - n % chunk, chunk) for n, chunk in zip(lengths, chunks, strict=True))

        shards = layout.shards and whole_chunks(shrink(layout.shards))
        small = dataclasses.replace(layout, shape=whole_chunks(shape), chunks=chunks, shards=shards)
        return self._replace(layout=small, calls=1 if self.work == "rows" else 5)

    def scaled(self, factor: int) -> Workload:
        """Longer along its first real axis. An array of one object stays one object."""
        layout = self.layout
        axis = next(axis for axis, length in enumerate(layout.shape) if length > 1)
        shape = (*layout.shape[:axis], layout.shape[axis] * factor, *layout.shape[axis + 1 :])
        chunks = shape if layout.chunks == layout.shape and not layout.shards else layout.chunks
        return self._replace(layout=dataclasses.replace(layout, shape=shape, chunks=chunks))


def _selections(work: str, shape: tuple[int, ...]) -> tuple[Selection, ...]:
    random = np.random.default_rng(0)
    if work == "points":
        return tuple(tuple(random.integers(shape).tolist()) for _ in range(200))
    if work == "patches":
        box = np.minimum(shape, 64)
        corners = (random.integers(np.subtract(shape, box), endpoint=True) for _ in range(50))
        return tuple(tuple(map(slice, corner.tolist(), (corner + box).tolist())) for corner in corners)
    if work == "rows":
        count = min(256, shape[0] // 256)
        return tuple((random.choice(shape[0], count, replace=False).tolist(), slice(None)) for _ in range(8))
    return ()


def _image(codec: str) -> Layout:
    return Layout((1, 1, 1, 8192, 8192), "u2", (1, 1, 1, 1024, 1024), codec=codec)


def _frames(codec: str) -> Layout:
    return Layout((2000, 512, 512), "u2", (10, 256, 256), (500, 512, 512), codec)


_ONE_CHUNK = Layout((5000, 5000), "f4", (5000, 5000))
_ONE_ZSTD = dataclasses.replace(_ONE_CHUNK, codec="zstd")
_ONE_SHARD = Layout((5000, 5000), "f4", (250, 250), (5000, 5000), "zstd")
_VOLUME = Layout((512, 512, 256), "i4", (128, 128, 64), (256, 256, 128))
_STACK = Layout((2000, 256, 256), "f4", (1, 256, 256), (500, 256, 256))
_BLOSC_STACK = Layout((1000, 256, 256), "f4", (1, 256, 256), (250, 256, 256), "blosc-zstd")
_INNER64 = Layout((256, 512, 512), "u2", (64, 64, 64), (256, 256, 256), "zstd")
_INNER32 = dataclasses.replace(_INNER64, chunks=(32, 32, 32))
_INNER16 = Layout((128, 512, 512), "u2", (16, 16, 16), (128, 256, 256), "zstd")
_FILES16 = Layout((128, 256, 256), "u2", (16, 16, 16), codec="zstd")

SPEED = (
    Workload("one-chunk-read", _ONE_CHUNK, "read", 1.5),
    Workload("one-chunk-zstd-read", _ONE_ZSTD, "read", 1.5),
    Workload("one-chunk-write", _ONE_CHUNK, "write", 1.0),
    Workload("volume-read", _VOLUME, "read", 1.5),
    Workload("volume-write", _VOLUME, "write", 1.3),
    Workload("stack-write", _STACK, "write", 1.3),
    Workload("stack-fill", _STACK, "write", 1.8, source="constant"),
    Workload("stack-blosc-write", _BLOSC_STACK, "write", 1.0),
    Workload("inner64-read", _INNER64, "read", 1.05),
    Workload("inner64-write", _INNER64, "write", 1.0),
    Workload("inner16-read", _INNER16, "read", 1.3),
    Workload("inner16-write", _INNER16, "write", 1.1),
    Workload("files16-read", _FILES16, "read", 1.3),
    Workload("point-raw", _image("none"), "points", 1.0),
    Workload("point-blosc", _image("blosc-lz4"), "points", 4.0),
    Workload("point-zstd", _image("zstd"), "points", 1.8),
    Workload("patches", _INNER32, "patches", 1.0),
    Workload("rows", Layout((65536, 1024), "f4", (1, 1024), (8192, 1024), "zstd"), "rows", 1.5),
)

SPARSE = tuple(
    Workload(f"sparse-{kind}-{work}", layout, work, group="sparse", source="patchy")
    for kind, layout in (("files", _FILES16), ("shards", _INNER16))
    for work in ("read", "patches", "points", "write", "overwrite")
)

STREAM = (
    Workload("stream-raw", _frames("none"), "stream", group="stream"),
    Workload("stream-zstd", _frames("zstd"), "stream", group="stream"),
)

CLOUD = (
    Workload("s3-read", _INNER64, "read", group="cloud"),
    Workload("s3-write", _INNER64, "write", group="cloud"),
    Workload("s3-patches", _INNER32, "patches", group="cloud"),
    Workload("s3-files-read", _FILES16, "read", group="cloud"),
)


def _copies(kind: str, layout: Layout) -> list[Workload]:
    write = Workload(f"copies-{kind}-write", layout, "write", COPIES_TARGET, "copies", "random")
    read = write._replace(name=f"copies-{kind}-read", work="read")
    integers = dataclasses.replace(layout, dtype="i4")
    return [
        write,
        write._replace(name=f"{write.name}-cast", layout=integers, source="cast", only_blazarr=True),
        write._replace(name=f"{write.name}-broadcast", source="broadcast", only_blazarr=True),
        write._replace(name=f"{write.name}-strided", source="strided", only_blazarr=True),
        read,
        read._replace(name=f"{read.name}-np.array", work="np.array", only_blazarr=True),
    ]


COPIES = (*_copies("raw", _ONE_CHUNK), *_copies("zstd", _ONE_ZSTD), *_copies("shard", _ONE_SHARD))
