"""Fills a block with the stored values of some chunks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from blazarr.buffers import ABSENT, NO_ROOM, Buffer, Packed, lengths_of
from blazarr.codecs.base import DecodeError, Ranges, Slots, bytes_of, copy_into
from blazarr.config import Settings
from blazarr.engine import gaps, skipping
from blazarr.engine.blocks import Block
from blazarr.engine.effort import note_fetched
from blazarr.engine.scratch import Scratch
from blazarr.engine.sources import ChunkSource, Fetch, Fetcher, open_window, wrong_length
from blazarr.engine.stored import StoredArray
from blazarr.indexing import Edges
from blazarr.storage.base import Missing
from blazarr.storage.chatter import Chatter

T = TypeVar("T")

_CALLS_A_CHUNK = 4  # open, measure, read, close


class Decoder:
    """Decodes some chunks, a run of them at a time.

    Each method puts the run's chunks in a block, and returns the places there of the absent, which it leaves
    undefined. So may be whatever lies outside each chunk's `wanted` bytes, or its `slots`.
    """

    def __init__(
        self, array: StoredArray, chunks: Sequence[Edges], settings: Settings, slots: Slots | None = None
    ) -> None:
        self._array, self._chunks, self._settings, self._slots = array, chunks, settings, slots

    def all(self, fetch: Fetcher, block: Block) -> list[int]:
        return self.together(slice(None), partial(fetch, self._chunks), None, block)

    def together(self, run: slice, fetch: Fetch, wanted: Ranges | None, block: Block) -> list[int]:
        chain = self._array.chain
        # Raw chunks are fetched end to end into the block itself, which as a rule is where they belong.
        with Scratch(bytes_of(block) if chain.raw else NO_ROOM) as scratch:
            encoded: Any = fetch(scratch)
            lengths, places = lengths_of(encoded), range(len(block))
            note_fetched(self._array, lengths)
            if chain.raw and (wrong := set(lengths) - {chain.nbytes, ABSENT}):
                place = min(map(lengths.index, wrong))
                cause = wrong_length(lengths[place], chain.nbytes)
                raise self._array.damaged(self._chunks[run][place], cause)
            if ABSENT not in lengths:
                self._decode(run, places, encoded, wanted, block)
                return []
            is_absent = [length == ABSENT for length in lengths]
            # From the back, so that no raw chunk lands on one that has yet to move.
            for group in reversed(gaps.around(is_absent, chain.nbytes)):
                some = run, group, _some(encoded, group), wanted and _some(wanted, group)
                if isinstance(key := gaps.key_of(group), slice):
                    self._decode(*some, block[key])
                    continue
                with Scratch() as spare:
                    self._decode(*some, joined := self._array.layout.new_block(len(group), spare))
                    block[key] = joined
        return list(itertools.compress(places, is_absent))

    def _decode(
        self, run: slice, places: Sequence[int], encoded: Sequence[Buffer], wanted: Ranges | None, out: Block
    ) -> None:
        chain = self._array.chain
        if chain.raw:
            return _move(encoded, bytes_of(out))
        slots = self._slots and _some(self._slots[run], places)
        try:
            return chain.decode_into(encoded, out, self._settings.validate_checksums, wanted, slots)
        except DecodeError as cause:
            raise self._array.damaged(self._chunks[run][places[cause.position]], cause) from None

    def one_by_one(self, source: ChunkSource, run: slice, wanted: Ranges, block: Block) -> list[int]:
        """Not even fetching more of each chunk than its wanted bytes take."""
        array, out, lengths = self._array, bytes_of(block), []
        nbytes = array.chain.nbytes
        # A codec runs long enough between the calls for threads not to fight.
        calls = _CALLS_A_CHUNK * len(wanted) if array.chain.raw else 0
        with Chatter(calls, skipping.length_of(wanted)):
            for place, (chunk, (start, stop)) in enumerate(zip(self._chunks[run], wanted, strict=True)):
                try:
                    with closing(source.open(chunk)) as encoded:
                        window = open_window(array, encoded, self._settings)
                        window.read_into(start, out[place * nbytes + start : place * nbytes + stop])
                        window.finish(stop - start == nbytes)
                        lengths.append(encoded.size)
                except Missing:
                    lengths.append(ABSENT)
                except DecodeError as cause:
                    raise array.damaged(chunk, cause) from None
        note_fetched(array, lengths)
        return [place for place, length in enumerate(lengths) if length == ABSENT]


def _some(items: Sequence[T], places: Sequence[int]) -> Sequence[T]:
    return items.some(places) if isinstance(items, Packed) else list(map(items.__getitem__, places))


def _move(chunks: Sequence[Buffer], out: memoryview) -> None:
    """Lay raw chunks end to end in `out`. They may lie in it already, each no later than where it belongs."""
    if isinstance(chunks, Packed) and len(span := chunks.span()) == len(out):
        copy_into(out, span)  # which costs nothing if they are in place
        return
    nbytes = len(out) // len(chunks)
    for place, data in reversed(list(enumerate(chunks))):
        copy_into(out[place * nbytes : (place + 1) * nbytes], data)
