"""How an array is stored. Every library gets the same metadata document, made here."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .data import generate

# Integers and slices; or slices and one list of indexes; or one list of coordinates per axis.
Selection = tuple[Any, ...]

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
CODECS: dict[str, tuple[str, dict[str, Any]]] = {
    "zstd": ("zstd", {"level": 1}),
    "gzip": ("gzip", {"level": 1}),
    "blosc-lz4": ("blosc", {"cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}),
    "blosc-zstd": ("blosc", {"cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0}),
}


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None = None
    codec: str = "none"
    zarr_format: int = 3
    order: str = "C"

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def whole(self) -> Selection:
        return (slice(None),) * len(self.shape)

    def slabs(self) -> list[Selection]:
        """The array in runs of whole chunks along its first axis, of about 256 MiB where chunks allow."""
        layer = self.nbytes // self.shape[0] * self.chunks[0]
        step = self.chunks[0] * max(1, (256 << 20) // layer)
        return [
            (slice(start, min(start + step, self.shape[0])), *self.whole[1:])
            for start in range(0, self.shape[0], step)
        ]

    def shape_of(self, selection: Selection) -> tuple[int, ...]:
        return tuple(np.broadcast_to(False, self.shape)[selection].shape)

    def stored_by(self, selection: Selection) -> int:
        """The decoded bytes of the chunks or shards that a write replaces; for points, an upper bound."""
        nbytes = self.itemsize
        for item, length, edge in zip(selection, self.shape, self.shards or self.chunks, strict=True):
            if isinstance(item, slice):
                along = range(length)[item]
                nbytes *= edge * min(len(along), along[-1] // edge - along[0] // edge + 1)
            else:
                nbytes *= edge * len(np.unique(np.floor_divide(item, edge)))
        return nbytes

    def generate(self, source: str) -> Any:
        return generate(source, self.shape, self.dtype)

    def compressor(self) -> dict[str, Any] | None:
        """The codec as numcodecs spells it."""
        if self.codec == "none":
            return None
        name, configuration = CODECS[self.codec]
        return {"id": name, **configuration}

    def metadata(self) -> dict[str, Any]:
        return self._metadata_v3() if self.zarr_format == 3 else self._metadata_v2()

    def _metadata_v2(self) -> dict[str, Any]:
        return {
            "zarr_format": 2,
            "shape": list(self.shape),
            "chunks": list(self.chunks),
            "dtype": np.dtype(self.dtype).str,
            "compressor": self.compressor(),
            "filters": None,
            "fill_value": 0,
            "order": self.order,
            "dimension_separator": ".",
        }

    def _metadata_v3(self) -> dict[str, Any]:
        codecs: list[dict[str, Any]] = [_BYTES]
        if self.order == "F":
            order = list(reversed(range(len(self.shape))))
            codecs.insert(0, {"name": "transpose", "configuration": {"order": order}})
        if self.codec != "none":
            name, configuration = CODECS[self.codec]
            extra: dict[str, dict[str, Any]] = {
                "zstd": {"checksum": False},
                "blosc": {"shuffle": "shuffle", "typesize": self.itemsize},
            }
            codecs.append({"name": name, "configuration": configuration | extra.get(name, {})})
        if self.shards:
            sharding = {
                "chunk_shape": list(self.chunks),
                "codecs": codecs,
                "index_codecs": [_BYTES, {"name": "crc32c"}],
                "index_location": "end",
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        grid = {"chunk_shape": list(self.shards or self.chunks)}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": np.dtype(self.dtype).name,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": 0,
            "codecs": codecs,
            "attributes": {},
        }
