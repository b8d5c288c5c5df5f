"""sharding_indexed: the index, whole shards in memory, and the plain route where the engine has no other."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from blazarr.buffers import ABSENT, Buffer, Pieces, lengths_of, table_of
from blazarr.codecs.base import MIB, VARIABLE_LIMIT, Array, Config, DecodeError, Payload, Serializer
from blazarr.codecs.stages import check_keys
from blazarr.format import CodecSpec
from blazarr.format.array import v3_codec
from blazarr.format.documents import as_extension

if TYPE_CHECKING:
    from blazarr.codecs.chain import Chain

# Inner chunks in one shard: an index of 256 MiB.
INDEX_LIMIT = 1 << 24

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_DEFAULTS = {"codecs": [_BYTES], "index_codecs": [_BYTES, {"name": "crc32c"}]}


def nested_specs(config: Config, key: str) -> list[CodecSpec]:
    entries = config.get(key, _DEFAULTS[key])
    if not isinstance(entries, list | tuple):
        raise ValueError(f"{key} must be a list, not {entries!r}")
    return [v3_codec(*as_extension(entry, f"in a shard's {key}, the codec")) for entry in entries]


def _transposing(order: tuple[int, ...]) -> list[CodecSpec]:
    return [] if list(order) == sorted(order) else [CodecSpec("transpose", {"order": list(order)})]


def _inner_shape(config: Config, shape: tuple[int, ...]) -> tuple[int, ...]:
    inner = config.get("chunk_shape")
    if not (
        isinstance(inner, list | tuple)
        and len(inner) == len(shape)
        and all(type(n) is int and n > 0 and size % n == 0 for n, size in zip(inner, shape, strict=True))
    ):
        raise ValueError(f"the inner chunk shape {inner!r} must divide the shard shape {shape}")
    return tuple(inner)


class Sharding(Serializer):
    """Takes shards of `shape` that are stored as if transposed by `order` first.

    That is the same as transposing each chunk and the index, so everything here keeps the axes of `shape`.
    """

    def __init__(
        self,
        config: Config,
        shape: tuple[int, ...],
        order: tuple[int, ...],
        fill: Array,
        build: Callable[[Sequence[CodecSpec], tuple[int, ...], Array], Chain],
        keeps_empty: bool,
    ) -> None:
        check_keys(config, "chunk_shape", "codecs", "index_codecs", "index_location")
        stored_inner = _inner_shape(config, tuple(shape[axis] for axis in order))
        inner = tuple(stored_inner[order.index(axis)] for axis in range(len(order)))
        location = config.get("index_location", "end")
        if location not in ("start", "end"):
            raise ValueError(f"index_location must be 'start' or 'end', not {location!r}")
        self._shape, self.index_at_start, self._keeps_empty = shape, location == "start", keeps_empty
        self.counts = tuple(size // n for n, size in zip(inner, shape, strict=True))
        self.chunk_count = count = math.prod(self.counts)
        if count > INDEX_LIMIT:
            raise ValueError(f"a shard of {count} inner chunks is over the limit of {INDEX_LIMIT}")

        self.inner = build(_transposing(order) + nested_specs(config, "codecs"), inner, fill)
        index_specs = _transposing((*order, len(order))) + nested_specs(config, "index_codecs")
        # Read as signed, the marker of an absent chunk is -1.
        self._index = build(index_specs, (*self.counts, 2), np.array(-1, np.int64))
        if not self._index.encoded.exact:
            raise ValueError("index_codecs must give a fixed size, so they cannot compress")
        self.index_nbytes = self._index.encoded.size

        # Shards may have unused bytes.
        chunks_size = 2 * count * self.inner.encoded.size + MIB
        if fill.dtype.hasobject:
            chunks_size = min(chunks_size, VARIABLE_LIMIT)
        self.payload = Payload(self.index_nbytes + chunks_size, False)

    def index_start(self, object_size: int) -> int:
        return 0 if self.index_at_start else max(object_size - self.index_nbytes, 0)

    def decode_index(self, data: Buffer, object_size: int, verify: bool) -> Array:
        """The (offset, length) of each inner chunk in C order, with (-1, -1) for those that are absent."""
        if len(data) != self.index_nbytes or object_size < self.index_nbytes:
            raise DecodeError(f"{object_size} bytes are too few for a shard index of {self.index_nbytes}")
        index: Array = self.decode_indexes([data], [object_size], verify)[0]
        return index

    def decode_indexes(self, stored: Sequence[Buffer], object_sizes: list[int], verify: bool) -> Array:
        """A stack of `decode_index` for several shards, each of which is long enough to hold one."""
        try:
            entries = self._index.decode_values(stored, verify).reshape(len(stored), -1, 2)
        except DecodeError as error:
            raise DecodeError(f"in the shard index, {error}") from error
        low = self.index_nbytes if self.index_at_start else 0
        rooms = np.array([[size - self.index_nbytes] for size in object_sizes], np.uint64)
        # As unsigned numbers, those below the range are far above it.
        offsets, lengths = (entries[..., 0] - low).view(np.uint64), entries[..., 1].view(np.uint64)
        outside = np.maximum(np.maximum(offsets, lengths), offsets + lengths) > rooms
        if outside.any():
            outside &= (entries[..., 0] & entries[..., 1]) != -1
            if outside.any():
                shard, position = divmod(int(outside.argmax()), self.chunk_count)
                offset, length = entries[shard, position].astype(np.uint64).tolist()
                raise DecodeError(
                    f"the shard index puts inner chunk {position} at bytes {offset} to {offset + length}, "
                    f"but the shard's data is at {low} to {low + rooms.item(shard)}"
                )
        return entries

    def encode_index(self, index: Array) -> Buffer:
        return self._index.encode_values(index.reshape(1, *self.counts, 2))[0]

    def _index_in(self, shard: memoryview, verify: bool) -> Array:
        stored = shard[self.index_start(len(shard)) :][: self.index_nbytes]
        return self.decode_index(stored, len(shard), verify)

    def take_apart(self, data: Buffer, verify: bool) -> list[Buffer | None]:
        """The encoded chunks of a whole shard, in C order. An absent one is None."""
        entries = self._index_in(view := memoryview(data), verify).tolist()
        return [None if offset < 0 else view[offset : offset + length] for offset, length in entries]

    def assemble(self, chunks: Sequence[Buffer | None]) -> list[Pieces]:
        """Each shard as its index and the chunks that are present, given those of one shard after another."""
        count = self.chunk_count
        lengths = table_of(lengths_of(chunks)).reshape(-1, count)
        taken = np.maximum(lengths, 0)
        offsets = taken.cumsum(axis=1) - taken + (self.index_nbytes if self.index_at_start else 0)
        entries = np.stack([np.where(lengths == ABSENT, ABSENT, offsets), lengths], axis=-1)
        shards: list[Pieces] = []
        for place, index in enumerate(self._index.encode_values(entries.reshape(-1, *self.counts, 2))):
            present = [chunk for chunk in chunks[place * count : (place + 1) * count] if chunk is not None]
            shards.append((index, *present) if self.index_at_start else (*present, index))
        return shards

    def _by_chunk(self, shard: Array) -> Array:
        """A view of shape `(*counts, *inner.shape)`."""
        ndim = len(self.counts)
        split = shard.reshape([n for pair in zip(self.counts, self.inner.shape, strict=True) for n in pair])
        return split.transpose(*range(0, 2 * ndim, 2), *range(1, 2 * ndim, 2)) if ndim else split

    def encode(self, chunk: Array) -> Buffer:
        chunks = np.ascontiguousarray(self._by_chunk(chunk)).reshape(-1, *self.inner.shape)
        return self.join(self._encode_chunks(chunks))

    def encode_slots(self, shard: Array, slots: Sequence[int]) -> list[Buffer | None]:
        """The chunks at some places in the index."""
        cells, counts = self._by_chunk(shard)[np.newaxis], (1, *self.counts)
        return self._encode_chunks(np.ascontiguousarray(cells[np.unravel_index(slots, counts)]))

    def _encode_chunks(self, chunks: Array) -> list[Buffer | None]:
        """One that is all fill comes out as None, unless those are kept."""
        if self._keeps_empty:
            return list(self.inner.encode_values(chunks))
        rows: Array = chunks.reshape(len(chunks), -1)
        fill: Array = self.inner.fill.reshape(1)
        if not rows.dtype.hasobject:  # compare bits: -0.0 is not 0.0
            rows, fill = rows.view(np.uint8).reshape(*rows.shape, -1), fill.view(np.uint8)
        present = (rows != fill).reshape(len(chunks), -1).any(axis=1)
        encoded = iter(self.inner.encode_values(chunks if present.all() else chunks[present]))
        return [next(encoded) if is_present else None for is_present in present.tolist()]

    def join(self, chunks: Sequence[Buffer | None]) -> Buffer:
        """The reverse of `take_apart`."""
        [pieces] = self.assemble(chunks)
        if (size := sum(map(len, pieces))) > self.payload.size:
            raise ValueError(f"a shard of {size} bytes is over the limit of {self.payload.size}")
        return b"".join(pieces)

    def decode(self, data: Buffer, verify: bool) -> Array:
        self.decode_into(data, shard := np.empty(self._shape, self.inner.dtype), verify)
        return shard

    def decode_into(self, data: Buffer, out: Array, verify: bool, slots: Sequence[int] | None = None) -> None:
        """Decode the chunks at some places in the index, or all, and leave the rest of `out` alone."""
        wanted = np.arange(self.chunk_count) if slots is None else np.array(slots)
        entries = self._index_in(view := memoryview(data), verify)[wanted]
        present, absent = wanted[is_present := entries[:, 0] >= 0], wanted[~is_present]
        encoded = [view[offset : offset + length] for offset, length in entries[is_present].tolist()]
        try:
            chunks = self.inner.decode_values(encoded, verify)
        except DecodeError as error:
            raise DecodeError(f"in inner chunk {present[error.position]}, {error}") from error
        cells, counts = self._by_chunk(out)[np.newaxis], (1, *self.counts)
        cells[np.unravel_index(present, counts)] = chunks
        if len(absent):
            cells[np.unravel_index(absent, counts)] = self.inner.fill
