"""The demonstration: store an array in shards, read it back and check it."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import blazarr
from blazarr.bench.machine import available_memory
from blazarr.bench.process import BenchError
from blazarr.bench.worker.data import waves
from blazarr.bench.worker.meters import Sample, timed

_GENERATED_SHAPE = (256, 512, 512)
_MOST_BYTES = 512 << 20  # of a larger array, a corner of this size is used
_CHUNK_BYTES = 512 << 10
_SHARD_BYTES = 32 << 20
_NPY_MAGIC = b"\x93NUMPY"


@dataclasses.dataclass
class Outcome:
    full_shape: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    nbytes: int
    stored_bytes: int
    write: Sample
    read: Sample


def run(path: str | None) -> Outcome:
    source: Any = _open(path) if path else waves(_GENERATED_SHAPE, "u2")
    room = min(_MOST_BYTES, (available_memory() or 8 * _MOST_BYTES) // 8)
    itemsize = max(source.dtype.itemsize, 64 if source.dtype.kind in "OT" else 1)
    corner = _halved(source.shape, room // itemsize)
    data = np.array(
        source[(*map(slice, corner), ...)], source.dtype, copy=isinstance(source, np.memmap) or None
    )
    chunks = tuple(max(1, n) for n in _halved(data.shape, _CHUNK_BYTES // itemsize))
    counts = tuple(max(1, -(-n // chunk)) for n, chunk in zip(data.shape, chunks, strict=True))
    per_shard = _halved(counts, _SHARD_BYTES // _CHUNK_BYTES)
    shards = tuple(chunk * n for chunk, n in zip(chunks, per_shard, strict=True))
    with tempfile.TemporaryDirectory(prefix="blazarr-demo-") as folder:
        array = _create(folder, source, data, chunks, shards)
        _, write = timed(lambda: array.__setitem__(..., data))
        back, read = timed(lambda: np.asarray(blazarr.open_array(folder, mode="r")[...], array.dtype))
        if not _same(data, back):
            raise BenchError("the array read back differs from the one written")
        read["growth"] -= back.nbytes
        sizes = (data.nbytes, array.nbytes_stored())
        return Outcome(source.shape, data.shape, data.dtype, array.chunks, array.shards, *sizes, write, read)


def _open(path: str) -> Any:
    if Path(path).is_file():
        with open(path, "rb") as file:
            is_npy = file.read(len(_NPY_MAGIC)) == _NPY_MAGIC
        if is_npy or path.endswith(".npy"):
            try:
                return np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call,unused-ignore]
            except (ValueError, EOFError) as error:
                raise BenchError(f"cannot read {path} as a .npy file: {error}") from None
    node = blazarr.open(path, mode="r")
    if isinstance(node, blazarr.Array):
        return node
    arrays = (name for name, member in node.members(max_depth=None) if isinstance(member, blazarr.Array))
    example = next(arrays, None)
    raise BenchError(
        f"{path} is a group, not an array" + (f": try {path.rstrip('/')}/{example}" if example else "")
    )


def _halved(shape: tuple[int, ...], most: int) -> tuple[int, ...]:
    """The shape with its longest axis halved until it has at most so many elements."""
    lengths = list(shape)
    while math.prod(max(1, n) for n in lengths) > max(1, most):
        longest = lengths.index(max(lengths))
        lengths[longest] = -(-lengths[longest] // 2)
    return tuple(lengths)


def _create(folder: str, source: Any, data: Any, chunks: tuple[int, ...], shards: tuple[int, ...]) -> Any:
    if data.dtype.kind == "O" and not all(isinstance(item, bytes) for item in data.flat):
        return blazarr.from_array(folder, data=source, write_data=False, chunks=chunks).resize(data.shape)
    options: dict[str, Any] = {"shape": data.shape, "chunks": chunks}
    options["dtype"] = bytes if data.dtype.kind == "O" else data.dtype
    try:
        return blazarr.create_array(folder, shards=shards or None, **options)
    except (TypeError, ValueError):  # a type that only Zarr v2, which has no shards, can hold
        return blazarr.create_array(folder, zarr_format=2, **options)


def _same(written: Any, read: Any) -> bool:
    if written.shape != read.shape:
        return False
    if written.dtype.names:
        return all(_same(written[name], read[name]) for name in written.dtype.names)
    if written.dtype.kind in "OT":
        return all(repr(a) == repr(b) for a, b in zip(written.flat, read.flat, strict=True))
    # By bits, so that NaN equals NaN; a piece at a time, so that the check does not set the peak of memory.
    a, b, step = written.reshape(-1), read.reshape(-1), 1 << 18
    return all(
        a[at : at + step].astype(b.dtype).tobytes() == b[at : at + step].tobytes()
        for at in range(0, a.size, step)
    )
