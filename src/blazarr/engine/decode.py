"""Fills a block with the stored values of some chunks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from blazarr.buffers import ABSENT, Buffer, Packed, lengths_of
from blazarr.codecs.base import DecodeError, bytes_of, copy_into
from blazarr.config import Settings
from blazarr.engine import pool
from blazarr.engine.blocks import Block
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, open_window, wrong_length
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.base import Missing


def decode_chunks(
    array: StoredArray,
    source: ChunkSource,
    chunks: Sequence[Edges],
    block: Block,
    settings: Settings,
    threads: int = 1,
    reaches: Sequence[tuple[int, int]] | None = None,
) -> list[int]:
    """Decode each chunk into its place in the block. Return the places of the absent, which are undefined.

    So may be whatever lies outside `reaches`, the offsets of each chunk's first and last wanted element.
    """
    if array.chain.raw and not source.remote:
        return _read_raw(array, source, chunks, bytes_of(block))
    with Scratch() as scratch:
        encoded = source.fetch(chunks, scratch)
        absent = _absent(encoded)

        def wanted_bytes(chunk: Edges, reach: tuple[int, int]) -> tuple[int, int]:
            whole = not reach[0] and reach[1] == array.last_inside(chunk)
            return reach[0], array.chain.nbytes if whole else reach[1] + block.itemsize

        def decode(run: slice) -> None:
            present: Any = encoded[run]
            try:
                wanted = reaches and list(map(wanted_bytes, chunks[run], reaches[run]))
                array.chain.decode_into(present, block[run], settings.validate_checksums, wanted)
            except DecodeError as cause:
                raise array.damaged(chunks[run][cause.position], cause) from None

        if threads == 1 and not absent:
            decode(slice(None))
            return absent
        # The caller starts first and takes a little more, so that it need not sleep at the end.
        share = -(-((len(chunks) - len(absent)) * 6 // 5) // threads) or 1
        runs = (
            slice(begin, min(begin + share, end))
            for before, end in itertools.pairwise([-1, *absent, len(chunks)])
            for begin in range(before + 1, end, share)
        )
        pool.run(runs, decode, threads)
    return absent


def _absent(encoded: Sequence[Buffer | None]) -> list[int]:
    lengths = lengths_of(encoded)
    return [place for place, n in enumerate(lengths) if n == ABSENT] if ABSENT in lengths else []


def _read_raw(array: StoredArray, source: ChunkSource, chunks: Sequence[Edges], out: memoryview) -> list[int]:
    """Chunks are fetched end to end into `out` itself, which as a rule is where they belong."""
    nbytes = array.chain.nbytes
    with Scratch(out) as scratch:
        found: Any = source.fetch(chunks, scratch)
        absent = _absent(found)
        if isinstance(found, Packed) and found.whole.obj is out.obj and set(found.lengths) == {nbytes}:
            return absent
        for chunk, data in zip(chunks, found, strict=True):
            if data is not None and len(data) != nbytes:
                raise array.damaged(chunk, wrong_length(len(data), nbytes))
        # From the back, so that none lands on one that has yet to move.
        for place, data in reversed(list(enumerate(found))):
            if data is not None:
                copy_into(out[place * nbytes : (place + 1) * nbytes], data)
    return absent


def decode_stretches(
    array: StoredArray,
    source: ChunkSource,
    chunks: Sequence[Edges],
    reaches: Sequence[tuple[int, int]],
    block: Block,
    settings: Settings,
    threads: int,
) -> list[int]:
    """Like `decode_chunks`, but of each chunk only from one element to another, given by their offsets."""
    out, nbytes, absent = bytes_of(block), array.chain.nbytes, []

    def decode(place: int) -> None:
        chunk, (first, last) = chunks[place], reaches[place]
        try:
            encoded = source.open(chunk)
        except Missing:
            absent.append(place)
            return
        try:
            window = open_window(array, encoded, settings)
            window.read_into(first, out[place * nbytes + first : place * nbytes + last + block.itemsize])
            window.finish(not first and last == array.last_inside(chunk))
        except DecodeError as cause:
            raise array.damaged(chunk, cause) from None
        finally:
            encoded.close()

    pool.run(range(len(chunks)), decode, threads)
    return sorted(absent)
