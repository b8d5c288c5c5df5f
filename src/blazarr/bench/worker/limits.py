"""The least that a read or write could cost: the bare system calls, or the codec alone, on all cores."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .layout import Layout
from .libraries import Library, stores
from .meters import Sample, cores, timed
from .tasks import FillShards, Task

_BATCH = 1 << 20


def _on_all_cores(function: Callable[[Any], object], items: Sequence[Any]) -> None:
    count = min(cores(), len(items))
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda first: [function(item) for item in items[first::count]], range(count)))


def _timed_filling(result: Any, function: Callable[[Any], object], items: Sequence[Any]) -> Sample:
    """As for a library's read, the result does not count as extra memory."""
    sample = timed(lambda: _on_all_cores(function, items))[1]
    sample["growth"] -= result.nbytes
    return sample


def _write_file(path: str, pieces: Sequence[Any]) -> None:
    with open(path, "wb") as file:  # buffered, which passes large pieces straight through and retries
        for piece in pieces:
            file.write(piece)


@dataclass
class BareRead(Task):
    """Read the stored files into one new buffer."""

    def run(self, library: Library, url: str, expected: object) -> Sample:
        pieces, total = [], 0
        for path in filter(Path.is_file, Path(url, "c").rglob("*")):
            size = path.stat().st_size
            step = max(_BATCH, size // cores() + 1)
            pieces += [(path, at, total + at, min(step, size - at)) for at in range(0, size, step)]
            total += size
        result = np.empty(total, "u1")

        def read(piece: tuple[Path, int, int, int]) -> None:
            path, offset, start, length = piece
            with open(path, "rb") as file:
                file.seek(offset)
                file.readinto(result[start : start + length].data)

        return _timed_filling(result, read, pieces)


@dataclass
class BareWrite(Task):
    """Write the same bytes to as many new files."""

    starts_full = False

    def load(self, part: int) -> None:
        size = math.prod(self.layout.shards or self.layout.chunks) * self.layout.itemsize
        count = -(-self.layout.nbytes // size)
        if self.source == "constant":
            piece = np.ones(min(size, _BATCH), "u1")
            self._files = [[piece[: size - at] for at in range(0, size, _BATCH)]] * count
        else:
            data = self.layout.generate(self.source).reshape(-1).view("u1")
            self._files = [[data[number * size : (number + 1) * size]] for number in range(count)]

    def run(self, library: Library, url: str, expected: object) -> Sample:
        files = [(f"{url}/{number}", pieces) for number, pieces in enumerate(self._files)]
        return timed(lambda: _on_all_cores(lambda file: _write_file(*file), files))[1]


@dataclass
class CodecAlone(Task):
    """Encode the chunks, or decode them into one new buffer: no files, and no rearranging."""

    decode: bool = False

    starts_full = False

    def load(self, part: int) -> None:
        import numcodecs

        numcodecs.blosc.use_threads = False
        self._codec = numcodecs.get_codec(self.layout.compressor())
        chunks = _split(self.layout, self.layout.generate(self.source))
        step = max(1, _BATCH // chunks[0].nbytes) if self.layout.codec == "zstd" else 1
        self._batches = [chunks[at : at + step] for at in range(0, len(chunks), step)]
        if self.decode:  # zstd decodes joined frames in one call
            self._encoded = [(b"".join(self._encode(batch)), batch.nbytes) for batch in self._batches]
            self._batches = []

    def _encode(self, chunks: Any) -> list[Any]:
        if self.layout.codec != "zstd":
            return [self._codec.encode(chunk) for chunk in chunks]
        import zstandard

        frames = zstandard.ZstdCompressor(level=self._codec.level).multi_compress_to_buffer(list(chunks))
        return [frames[index] for index in range(len(frames))]

    def run(self, library: Library, url: str, expected: object) -> Sample:
        if not self.decode:
            return timed(lambda: _on_all_cores(lambda batch: len(self._encode(batch)), self._batches))[1]
        frames, sizes = zip(*self._encoded, strict=True)
        result = np.empty(sum(sizes), "u1")
        parts = np.split(result, list(itertools.accumulate(sizes[:-1])))
        work = list(zip(frames, parts, strict=True))
        return _timed_filling(result, lambda item: self._codec.decode(*item), work)


def _split(layout: Layout, data: Any) -> Any:
    """One chunk to a row; the chunks must divide the array."""
    pairs = [
        n for size, chunk in zip(layout.shape, layout.chunks, strict=True) for n in (size // chunk, chunk)
    ]
    axes = [*range(0, len(pairs), 2), *range(1, len(pairs), 2)]
    return data.reshape(pairs).transpose(axes).reshape(-1, math.prod(layout.chunks))


@dataclass
class PlainShards(FillShards):
    """The same workers, each writing its images uncompressed with one `write` call, or one put."""

    writes = False  # nothing that a library could read back

    def expected(self) -> Any:
        return None

    def run(self, library: Library, url: str, expected: object) -> Sample:
        bucket = stores.obstore_at(url) if url.startswith("s3://") else None

        def write(start: int) -> None:
            data = self._data[: self.layout.shape[0] - start].reshape(-1).view("u1")
            if bucket is None:
                _write_file(os.path.join(url, str(start)), [data])
            else:
                bucket.put(str(start), data.data)

        return timed(lambda: self._each_shard(write))[1]
