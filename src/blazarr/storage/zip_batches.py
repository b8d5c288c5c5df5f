"""Reading many entries of a zip file by a few calls. Anything unusual is left to `Entry.open`, to name."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import deflate

from blazarr.buffers import ABSENT, Buffer, Packed
from blazarr.storage.zip_entries import ENCRYPTED, Entry, Source

_BEYOND_ANY_FILE = 1 << 62
# Deflating seldom adds more to what does not shrink.
_MOST_GROWTH = 2


def read_whole(
    entries: Sequence[Entry | None], longest: int, room: memoryview
) -> Sequence[Buffer | None] | None:
    """Entries of up to `longest` bytes, with None for None. Uncompressed ones come end to end in `room`."""
    present = list(filter(None, entries))
    if not present or not all(_is_usual(entry, present[0].source, longest) for entry in present):
        return None
    infos: list[Any] = [entry.info for entry in present]
    lengths = list(map(attrgetter("compress_size"), infos))
    is_deflated = [info.compress_type == zipfile.ZIP_DEFLATED for info in infos]
    nbytes = sum(lengths)
    stored = Packed(memoryview(bytearray(nbytes)) if any(is_deflated) else room[:nbytes], lengths)
    if not _fetch(present, stored):
        return None
    found: Sequence[Buffer] = stored
    if any(is_deflated):
        try:
            found = [
                deflate.deflate_decompress(data, entry.size) if inflate else data
                for data, entry, inflate in zip(stored, present, is_deflated, strict=True)
            ]
        except (deflate.DeflateError, ValueError):
            return None
    expected = [(info.file_size, info.CRC) for info in infos]
    if [(len(data), deflate.crc32(data)) for data in found] != expected:
        return None
    if found is stored:
        return Packed(room, [entry.size if entry else ABSENT for entry in entries])
    in_turn = iter(found)
    return [next(in_turn) if entry else None for entry in entries]


def _is_usual(entry: Entry, source: Source, longest: int) -> bool:
    info = entry.info
    if info is None or info.flag_bits & ENCRYPTED or entry.source is not source:
        return False
    if not (0 < entry.size <= longest and 0 <= entry.offset < _BEYOND_ANY_FILE):
        return False
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return 0 < info.compress_size <= _MOST_GROWTH * longest
    return info.compress_type == zipfile.ZIP_STORED and info.compress_size == entry.size


def _fetch(entries: list[Entry], out: Packed) -> bool:
    source, sizes = entries[0].source, [entry.header_size for entry in entries]
    headers = Packed(memoryview(bytearray(sum(sizes))), sizes)
    if not source.plan_ranges([entry.offset for entry in entries], sizes)(headers.whole):
        return False
    starts: list[Any] = list(map(Entry.start_after, entries, headers))
    return None not in starts and source.plan_ranges(starts, out.lengths)(out.whole)
