"""Shortcuts for kerchunk's references, which give each key as a range of another file, or inline.

fsspec tells where a key lies only by a private method. Whatever goes wrong here is left to its public ones.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from blazarr.buffers import Buffer, Packed
from blazarr.storage import ranges
from blazarr.storage.filesystems import for_threads, is_plain_local


def size_of(fs: Any, key: str) -> int | None:
    """None for a key that stands for a whole file. fsspec's own size of inline data is that of its base64."""
    with suppress(Exception):
        _, start, stop = fs._cat_common(key)
        return int(stop - start) if 0 <= start <= stop else None
    return None


def read_local(fs: Any, keys: Iterable[str], longest: int) -> dict[str, Buffer]:
    """Those that are ranges of local files. fsspec would take each through its loop and another thread."""
    by_target: dict[str, dict[str, range]] = defaultdict(dict)
    for key in keys:
        with suppress(Exception):
            target, start, stop = fs._cat_common(key)
            if 0 <= start < stop <= start + longest:
                by_target[target][key] = range(start, stop)
    found: dict[str, Buffer] = {}
    for target, spans in by_target.items():
        with suppress(Exception):
            found.update(zip(spans, _read(fs, target, list(spans.values())), strict=False))
    return found


def _read(fs: Any, target: str, spans: list[range]) -> Iterable[Buffer]:
    from fsspec.core import split_protocol

    local = for_threads(fs.fss[split_protocol(target)[0]])
    if not is_plain_local(local):
        return ()
    path, lengths = local._strip_protocol(target), list(map(len, spans))
    with open(path, "rb", buffering=0) as file:
        fds, starts = [file.fileno()] * len(spans), [span.start for span in spans]
        room = memoryview(bytearray(sum(lengths)))
        return Packed(room, lengths) if ranges.plan(os.path.dirname(path), fds, starts, lengths)(room) else ()
