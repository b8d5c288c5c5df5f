"""Fills a block with the stored values of some chunks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from blazarr.codecs.base import DecodeError
from blazarr.config import Settings
from blazarr.engine import pool, tuning
from blazarr.engine.blocks import Block, bytes_of
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource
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
) -> list[int]:
    """Decode each chunk into its place in the block. Return the places of the absent, left as they were."""
    chain = array.chain
    if chain.raw and chain.nbytes >= tuning.DIRECT_RAW_BYTES and source.opens and not source.remote:
        return _read_raw(array, source, chunks, bytes_of(block))
    with Scratch() as scratch:
        encoded = source.fetch(chunks, scratch)
        absent = [place for place, data in enumerate(encoded) if data is None]

        def decode(run: slice) -> None:
            present: Any = encoded[run]
            try:
                chain.decode_into(present, block[run], settings.validate_checksums)
            except DecodeError as cause:
                raise array.damaged(chunks[run][cause.position], cause) from None

        # The caller starts first and takes a little more, so that it need not sleep at the end.
        share = -(-((len(chunks) - len(absent)) * 11 // 10) // threads) or 1
        runs = (
            slice(begin, min(begin + share, end))
            for before, end in itertools.pairwise([-1, *absent, len(chunks)])
            for begin in range(before + 1, end, share)
        )
        pool.run(runs, decode, threads)
    return absent


def _read_raw(array: StoredArray, source: ChunkSource, chunks: Sequence[Edges], out: memoryview) -> list[int]:
    nbytes, absent = array.chain.nbytes, []
    for place, chunk in enumerate(chunks):
        try:
            encoded = source.open(chunk)
        except Missing:
            absent.append(place)
            continue
        try:
            encoded.read_raw(0, out[place * nbytes : (place + 1) * nbytes], nbytes)
        except DecodeError as cause:
            raise array.damaged(chunk, cause) from None
        finally:
            encoded.close()
    return absent
