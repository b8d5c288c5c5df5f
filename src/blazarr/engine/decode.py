"""Fills a block with the stored values of some chunks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from blazarr.buffers import ABSENT, Buffer, Packed, lengths_of
from blazarr.codecs.base import DecodeError, Ranges, bytes_of, copy_into
from blazarr.config import Settings
from blazarr.engine import skipping
from blazarr.engine.blocks import Block
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Fetch, Fetcher, open_window, wrong_length
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.base import Missing
from blazarr.storage.chatter import Chatter

_CALLS_A_CHUNK = 4  # open, measure, read, close


class Decoder:
    """Decodes some chunks, a run of them at a time.

    Each method puts the run's chunks in a block, and returns the places there of the absent, which it leaves
    undefined. So may be whatever lies outside each chunk's `wanted` bytes.
    """

    def __init__(self, array: StoredArray, chunks: Sequence[Edges], settings: Settings) -> None:
        self._array, self._chunks, self._settings = array, chunks, settings

    def all(self, fetch: Fetcher, block: Block) -> list[int]:
        return self.together(slice(None), partial(fetch, self._chunks), None, block)

    def together(self, run: slice, fetch: Fetch, wanted: Ranges | None, block: Block) -> list[int]:
        chain, verify = self._array.chain, self._settings.validate_checksums
        if chain.raw:
            return self._raw(run, fetch, bytes_of(block))
        with Scratch() as scratch:
            encoded: Any = fetch(scratch)
            absent, begin = _absent(encoded), 0
            try:
                if not absent:
                    chain.decode_into(encoded, block, verify, wanted)
                    return absent
                for before, end in itertools.pairwise([-1, *absent, len(block)]):
                    if (begin := before + 1) < end:
                        present = slice(begin, end)
                        chain.decode_into(
                            encoded[present], block[present], verify, wanted and wanted[present]
                        )
            except DecodeError as cause:
                raise self._array.damaged(self._chunks[run][begin + cause.position], cause) from None
        return absent

    def _raw(self, run: slice, fetch: Fetch, out: memoryview) -> list[int]:
        """Chunks are fetched end to end into `out` itself, which as a rule is where they belong."""
        nbytes = self._array.chain.nbytes
        with Scratch(out) as scratch:
            found: Any = fetch(scratch)
            if type(found) is Packed and found.whole.obj is out.obj and set(found.lengths) == {nbytes}:
                return []
            for place, data in enumerate(found):
                if data is not None and len(data) != nbytes:
                    raise self._array.damaged(self._chunks[run][place], wrong_length(len(data), nbytes))
            # From the back, so that none lands on one that has yet to move.
            for place, data in reversed(list(enumerate(found))):
                if data is not None:
                    copy_into(out[place * nbytes : (place + 1) * nbytes], data)
            return _absent(found)

    def one_by_one(self, source: ChunkSource, run: slice, wanted: Ranges, block: Block) -> list[int]:
        """Not even fetching more of each chunk than its wanted bytes take."""
        array, out, absent = self._array, bytes_of(block), []
        nbytes = array.chain.nbytes
        # A codec runs long enough between the calls for threads not to fight.
        calls = _CALLS_A_CHUNK * len(wanted) if array.chain.raw else 0
        with Chatter(calls, skipping.length_of(wanted)):
            for place, (chunk, (start, stop)) in enumerate(zip(self._chunks[run], wanted, strict=True)):
                try:
                    encoded = source.open(chunk)
                except Missing:
                    absent.append(place)
                    continue
                try:
                    window = open_window(array, encoded, self._settings)
                    window.read_into(start, out[place * nbytes + start : place * nbytes + stop])
                    window.finish(stop - start == nbytes)
                except DecodeError as cause:
                    raise array.damaged(chunk, cause) from None
                finally:
                    encoded.close()
        return absent


def _absent(encoded: Sequence[Buffer | None]) -> list[int]:
    lengths = lengths_of(encoded)
    return [place for place, n in enumerate(lengths) if n == ABSENT] if ABSENT in lengths else []
