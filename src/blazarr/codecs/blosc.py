"""The Blosc codec, with shortcuts for batches of small chunks and for streams of large ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numcodecs import blosc

from blazarr.buffers import Buffer, Packed
from blazarr.codecs.base import (
    KIB,
    MIB,
    ByteCodec,
    Config,
    Crew,
    DecodeError,
    Payload,
    Ranges,
    Source,
    Window,
    copy_into,
    empty,
    integer,
    too_long,
    wrong_size,
)
from blazarr.codecs.blosc_format import (
    HEADER,
    LEAD,
    RUN,
    SMALL,
    STORED,
    Header,
    as_one_chunk,
    copy_stored,
    decode_each,
    decompress,
    parse_header,
    table,
)
from blazarr.codecs.blosc_window import BloscWindow

_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
# Blosc's choice for zstd at level 3. At 1 and 2 its blocks are so short that setting zstd up for each of them
# can take a third of the time.
_LEAST_ZSTD_BLOCK = 128 * KIB
# The fastest compressors take under 10 µs for this much.
_BRIEF = 8 * KIB


def _regroup(pieces: Iterable[Buffer], size: int) -> Iterator[memoryview]:
    """A stream as buffers of `size` bytes, the last maybe shorter."""
    group, filled = empty(size), 0
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest):
            part, rest = rest[: size - filled], rest[size - filled :]
            if len(part) == size:
                yield part
                continue
            copy_into(group[filled : filled + len(part)], part)
            if (filled := filled + len(part)) == size:
                yield group
                group, filled = empty(size), 0
    if filled:
        yield group[:filled]


class Blosc(ByteCodec):
    quick = repeats_quickly = skips_in_batch = True
    headroom = LEAD.itemsize

    def __init__(self, config: Config, payload: Payload) -> None:
        super().__init__(payload)
        if payload.exact and payload.size > blosc.MAX_BUFFERSIZE:
            raise ValueError(f"Blosc holds at most 2 GiB, and a chunk has {payload.size} bytes")
        name, shuffle = config.get("cname", "lz4"), config.get("shuffle", 1)
        if name not in blosc.list_compressors():
            raise ValueError(f"cname must be one of {', '.join(blosc.list_compressors())}, not {name!r}")
        shuffle = _SHUFFLES[shuffle] if shuffle in _SHUFFLES else integer(config, "shuffle", 1)
        level, blocksize = integer(config, "clevel", 5), integer(config, "blocksize", 0)
        typesize = integer(config, "typesize", 0) or payload.dtype.itemsize
        if not (-1 <= shuffle <= 2 and 0 <= level <= 9 and 0 <= blocksize < 1 << 31 and typesize > 0):
            raise ValueError(f"shuffle, clevel, blocksize or typesize is out of range in {dict(config)}")
        if name == "zstd" and level in (1, 2) and not blocksize:
            blocksize = _LEAST_ZSTD_BLOCK
        self._options = (name.encode(), level, shuffle, blocksize, typesize if typesize < 256 else 1)
        self.windowed = self.size > 2 * SMALL
        self.encodes_quickly = name in ("lz4", "blosclz")
        self.chatters = self.encodes_quickly and self.size < _BRIEF
        # Runs of blocks can be joined only if a block of zeros saves more than a run's table costs.
        joinable = level > 0 and (blocksize == 0 or 16 * KIB <= blocksize <= MIB)
        self.streams = payload.exact and joinable and self.size > 4 * MIB
        self._model: Header | None = None  # of a long, compressible chunk

    def encode(self, data: Buffer) -> Buffer:
        encoded: bytes = blosc.compress(data, *self._options)
        return encoded

    def encode_stream(self, pieces: Iterable[Buffer], crew: Crew) -> Iterator[Buffer]:
        """Compress runs of blocks side by side. The table comes first, so all are held until the end."""
        model = self._model = self._model or Header._make(HEADER.unpack_from(self.encode(bytes(2 * RUN))))
        groups = _regroup(pieces, max(1, RUN // model.blocksize) * model.blocksize)
        runs = list(crew.map(self.encode, groups, crew.threads))
        starts: list[int] = []
        bodies, total = [], 0
        if sum(map(len, runs)) < self.size:
            for run in runs:
                run_starts, body = self._blocks_like(model, run)
                starts += [total + start for start in run_starts]
                bodies.append(body)
                total += len(body)
        if bodies and 4 * len(starts) + total <= self.size:
            yield model.pack(self.size, starts, total)
            yield from bodies
        else:
            yield HEADER.pack(
                *model._replace(
                    flags=model.flags | STORED, size=self.size, stored_size=HEADER.size + self.size
                )
            )
            yield from map(blosc.decompress, runs)

    def _blocks_like(self, model: Header, run: Buffer) -> tuple[list[int], memoryview]:
        """The offsets and bytes of a run's blocks, in the form that `model` declares."""
        header, padding = parse_header(run, len(run)), 0
        if (header.flags, header.blocksize) != (model.flags, model.blocksize):
            # The run is short or incompressible. Behind a block of zeros it is neither.
            run, padding = self.encode(bytes(model.blocksize) + blosc.decompress(run)), 1
            header = parse_header(run, len(run))
        starts = table(run, header)[padding:]
        low = min(starts)
        return [start - low for start in starts], memoryview(run)[low:]

    def decode(self, data: Buffer, verify: bool) -> Buffer:
        size = parse_header(data, len(data)).size
        if size > self.size:
            raise too_long(self.size)
        out = empty(size)
        decompress(data, out)
        return out

    def decode_one(self, data: Buffer, out: memoryview, verify: bool) -> None:
        header = parse_header(data, len(data))
        if header.size != self.size:
            raise wrong_size(header.size, self.size)
        if header.flags & STORED:
            copy_into(out, memoryview(data)[HEADER.size : header.stored_size])
        else:
            decompress(data, out)

    def decode_batch(
        self, encoded: Sequence[Buffer], out: memoryview, verify: bool, wanted: Ranges | None = None
    ) -> None:
        with suppress(DecodeError):  # the plain route says which chunk, and why
            if (wanted or len(encoded) > 1) and self._decode_together(Packed.of(encoded), out, wanted):
                return
        super().decode_batch(encoded, out, verify)

    def _decode_together(self, encoded: Packed, out: memoryview, wanted: Ranges | None) -> bool:
        """Check each kind of header once. False if anything is unusual."""
        size, count = self.size, len(encoded)
        if min(encoded.lengths) < LEAD.itemsize or len(out) != count * size:
            return False
        leads = np.frombuffer(encoded.leads(LEAD.itemsize), LEAD)
        kinds, stored_sizes = leads["kind"].tolist(), leads["stored_size"].tolist()
        if stored_sizes != encoded.lengths:
            return False
        # Of a kind, only the shortest can have too little room for its table.
        if kinds.count(kinds[0]) == count:
            shortest = {kinds[0]: stored_sizes.index(min(stored_sizes))}
        else:
            by_length = sorted(range(count), key=stored_sizes.__getitem__, reverse=True)
            shortest = dict(zip(map(kinds.__getitem__, by_length), by_length, strict=True))
        headers = {kind: parse_header(encoded[at], stored_sizes[at]) for kind, at in shortest.items()}
        if any(header.size != size for header in headers.values()):
            return False
        header = headers[kinds[0]]
        if len(headers) == 1 and header.flags & STORED and not wanted and copy_stored(encoded, out):
            return True
        first_blocks = set(leads["first_block"].tolist())
        alike = len(headers) == 1 and not header.flags & STORED and first_blocks == {LEAD.itemsize}
        if alike and header.blocksize == size and (joined := as_one_chunk(encoded, header)):
            decompress(joined, out)
            return True
        return decode_each(encoded, map(headers.__getitem__, kinds), wanted or [(0, size)] * count, out)

    def window(self, source: Source, verify: bool) -> Window:
        return BloscWindow(source, self.size)
