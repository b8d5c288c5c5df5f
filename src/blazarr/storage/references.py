"""Shortcuts for kerchunk's references, which give each key as a range of another file, or inline.

fsspec tells where a key lies only by a private method. Whatever goes wrong here is left to its public ones.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from blazarr.buffers import Buffer, Packed
from blazarr.storage import ranges
from blazarr.storage.base import JointRequest
from blazarr.storage.filesystems import for_threads, is_plain_local, turn_at

# HDF5 puts its tree's nodes and other variables' chunks between those of one variable.
_GAP_BYTES = 32 << 10
_REQUEST_BYTES = 4 << 20


def forget_listing(fs: Any) -> None:
    """fsspec keeps it after a write. It belongs to the filesystem whose references these are."""
    fs.ls.__self__.dircache.clear()


def size_of(fs: Any, key: str) -> int | None:
    """None for a key that stands for a whole file. fsspec's own size of inline data is that of its base64."""
    with suppress(Exception):
        _, start, stop = fs._cat_common(key)
        return int(stop - start) if 0 <= start <= stop else None
    return None


def cut(fs: Any, key: str, data: Buffer, span: tuple[int, int] | None) -> Buffer:
    """The answer for a key or a span of it, out of the whole file that a server with no ranges sends."""
    with suppress(Exception):
        _, start, stop = fs._cat_common(key)
        low, high = map(int, (start + span[0], start + span[1]) if span else (start, stop))
        if 0 <= low < high and len(data) > high - low:
            return data[low:high]
    return data


def _by_target(fs: Any, paths: Mapping[str, str], longest: int) -> dict[str, dict[str, range]]:
    """The keys that are ranges of files, given the path in `fs` of each."""
    by_target: dict[str, dict[str, range]] = defaultdict(dict)
    for key, path in paths.items():
        with suppress(Exception):
            target, start, stop = fs._cat_common(path)
            if 0 <= start < stop <= start + longest:
                by_target[target][key] = range(int(start), int(stop))
    return by_target


def _filesystem_of(fs: Any, target: str) -> Any:
    from fsspec import core

    return fs.fss[core.split_protocol(target)[0]]


def read_local(fs: Any, paths: Mapping[str, str], longest: int) -> dict[str, Buffer]:
    """Those that are ranges of local files. fsspec would take each through its loop and another thread."""
    found: dict[str, Buffer] = {}
    for target, spans in _by_target(fs, paths, longest).items():
        with suppress(Exception):
            found.update(zip(spans, _read(fs, target, list(spans.values())), strict=False))
    return found


def _read(fs: Any, target: str, spans: list[range]) -> Iterable[Buffer]:
    local = for_threads(_filesystem_of(fs, target))
    if not is_plain_local(local):
        return ()
    path, lengths = local._strip_protocol(target), list(map(len, spans))
    with open(path, "rb", buffering=0) as file:
        fds, starts = [file.fileno()] * len(spans), [span.start for span in spans]
        room = memoryview(bytearray(sum(lengths)))
        return Packed(room, lengths) if ranges.plan(os.path.dirname(path), fds, starts, lengths)(room) else ()


def joint_requests(fs: Any, paths: Mapping[str, str], longest: int) -> list[JointRequest]:
    return [
        JointRequest(list(run), partial(_fetch, fs, target, list(run.values())))
        for target, spans in _by_target(fs, paths, longest).items()
        for run in _neighbours(spans)
        if len(run) > 1
    ]


def _neighbours(spans: Mapping[str, range]) -> Iterator[dict[str, range]]:
    """Runs of ranges that lie close together, each in the order of its file."""
    run: dict[str, range] = {}
    start = stop = 0
    for key, span in sorted(spans.items(), key=lambda item: item[1].start):
        if not run or span.start - stop > _GAP_BYTES or span.stop - start > _REQUEST_BYTES:
            yield run
            run, start, stop = {}, span.start, span.stop
        run[key], stop = span, max(stop, span.stop)
    yield run


def _fetch(fs: Any, target: str, spans: list[range]) -> list[Buffer]:
    start, stop = spans[0].start, max(span.stop for span in spans)
    with suppress(Exception), turn_at(fs):
        data = _filesystem_of(fs, target).cat_file(target, start=start, end=stop)
        if len(data) == stop - start:
            # Copies, since views would keep the gaps in memory.
            return [data[span.start - start : span.stop - start] for span in spans]
    return []
