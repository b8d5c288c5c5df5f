"""`blazarr tune`."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from blazarr.codecs.registry import split_codecs
from blazarr.config import Settings
from blazarr.engine import Engine, forget_cached, pool
from blazarr.errors import NodeTypeValidationError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges
from blazarr.nodes.layout import parse_block_shape
from blazarr.nodes.properties import live_objects, unsharded_codecs
from blazarr.storage import LocalStore, StorePath, ZipStore
from blazarr.storage.windows import IS_WINDOWS
from blazarr.tools.boxes import Box
from blazarr.tools.candidates import CHUNK_BYTES, COMPRESSORS, Layout, block_for, shards_for
from blazarr.tools.converting import KEEP, convert_array, needs_v2
from blazarr.tools.coverage import Coverage
from blazarr.tools.hierarchy import Found, Unreadable, is_npy, listing, walk
from blazarr.tools.options import Progress, no_progress, options_for, plain_settings
from blazarr.tools.places import (
    absent_folders,
    from_outermost_group,
    lies_in,
    local_path,
    locate,
    remove_if_empty,
)
from blazarr.tools.staging import Values
from blazarr.tools.trials import Trial, box_around, read_sample, stopping_at, whole_chunks

_SAMPLE_BYTES_A_SECOND = 4 << 20
_LARGEST_SAMPLE_BYTES = 64 << 20
# Shares of the budget by which each step ends.
_LISTED, _SAMPLED, _SEARCHED, _FINISHED = 0.1, 0.4, 0.8, 0.95
# A layout may take this much more room than the present one, or than the smallest if that is larger.
_ROOM = 1.25
# It may have more objects than the present one only up to this many.
_OBJECTS = 10_000
# Times this close count as equal, and the fewest objects, then the least room, decide.
_TIE = 1.1
_FINALISTS, _FINAL_ROUNDS = 4, 6


def tune(
    path: Any,
    reads: Sequence[Sequence[int]],
    *,
    store_prefix: Any = None,
    budget: float = 30,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Try layouts on a sample of an array, for reads of the given shapes, within `budget` seconds.

    Returns the estimates for the whole array, and the `blazarr copy` command for the best.
    """
    started = time.perf_counter()
    if not 0 < budget < math.inf:
        raise ValueError(f"budget must be a positive number of seconds, not {budget!r}")
    settings = plain_settings()
    node = next(walk(path, settings, storage_options))
    if isinstance(node, Unreadable):
        raise node.error
    if not isinstance(node.metadata, ArrayMetadata):
        raise NodeTypeValidationError(f"{node.at} is a group; give the path of one of its arrays")
    shape = node.metadata.shape
    if not shape or 0 in shape:
        raise ValueError(f"{node.at} has the shape {shape}, so there is no layout to choose")
    if not reads or not all(isinstance(read, Sequence) and not isinstance(read, str) for read in reads):
        raise ValueError(f"reads must be a list of shapes, such as [(64, 1, 1)], not {reads!r}")
    spans = [tuple(map(min, parse_block_shape(read, shape, "read"), shape)) for read in reads]
    store_prefix = None if store_prefix == "" else store_prefix
    options = options_for(store_prefix, storage_options)
    prefix = locate(tempfile.gettempdir() if store_prefix is None else store_prefix, "r+", options)
    if lies_in(prefix, node.at):
        raise ValueError(f"the store prefix {prefix} is inside the array, which is only ever read")

    with _own_folder(prefix, settings) as folder:
        search = _Search(node, spans, folder, settings, started, budget, progress or no_progress)
        with stopping_at(search.deadline(_FINISHED)):
            search.run()
        if len(search.trials) < 2:
            raise ValueError(f"a budget of {budget:g} s is too small to try any layout on {node.at}")
        rows = search.rows()
    best = search.best()
    for layout, row in rows.items():
        row["best"] = layout == best
    source = _as_typed(path, node.at)
    under = None if store_prefix is None else _as_typed(store_prefix, prefix)
    target = _new_name(node.at, _stem(local_path(node.at) or source), under, settings)
    return {
        "url": str(node.at),
        "shape": list(shape),
        "reads": [list(span) for span in spans],
        "sample_shape": list(search.sample_shape),
        "results": list(rows.values()),
        "gain": rows[best]["gain"],
        "command": _command(source, target, best or search.present, search.source),
    }


@contextlib.contextmanager
def _own_folder(prefix: StorePath, settings: Settings) -> Iterator[StorePath]:
    folder, path = prefix / f"blazarr-tune-{secrets.token_hex(4)}", local_path(prefix)
    absent = absent_folders(path) if path else []
    try:
        yield folder
    finally:
        folder.store.delete_below(folder.path, settings)
        forget_cached()
        if isinstance(zipped := prefix.store, ZipStore) and zipped.path in absent:
            zipped.close()
            if next(zipped.walk(""), None) is None:
                zipped.path.unlink(missing_ok=True)
        remove_if_empty(absent)


class _Search:
    """Tries sizes of chunks, then compressors on the best, then that without shards. None is the present."""

    def __init__(
        self,
        node: Found,
        reads: list[Edges],
        folder: StorePath,
        settings: Settings,
        started: float,
        budget: float,
        progress: Progress,
    ) -> None:
        self.source = node.engine()
        self.present = Layout(self.source.chunks, self.source.shards)
        self.trials: dict[Layout | None, Trial] = {}
        self.sample_shape: Edges = ()
        self._node, self._reads, self._folder, self._settings = node, reads, folder, settings
        self._started, self._budget, self._progress = started, budget, progress
        self._shape, self._itemsize = self.source.array.shape, self.source.array.dtype.itemsize
        self._round_seconds = min(budget / 100, 0.25)
        self._centre = tuple(length // 2 for length in self._shape)
        self._coverage = Coverage.full(self._shape)
        self._stored: tuple[int, int] | None = None

    def deadline(self, share: float) -> float:
        return self._started + share * self._budget

    def run(self) -> None:
        shape, reads = self._shape, self._reads
        self._look_at_store()
        items = int(min(self._budget * _SAMPLE_BYTES_A_SECOND, _LARGEST_SAMPLE_BYTES)) // self._itemsize
        self._try_present(max(items // 2, 1))
        self._report("reading a sample")
        ones = (1,) * len(shape)
        box = box_around(self._centre, block_for(shape, reads, ones, items, shape), ones, shape)
        sample = read_sample(self.source, box, self._settings, self.deadline(_SAMPLED))
        self.sample_shape = sample.shape
        attempt = partial(self._try, sample=sample, corner=box.low)
        can_shard = self._node.metadata.zarr_format == 3 or not needs_v2(self.source.array.dtype)
        for nbytes in CHUNK_BYTES:
            chunks = block_for(shape, reads, ones, nbytes // self._itemsize, sample.shape)
            shards = shards_for(shape, reads, chunks, self._itemsize) if can_shard else None
            attempt(Layout(chunks, shards))
        sizes, leader = list(filter(None, self.trials)), self._leader()
        for compressor in COMPRESSORS:
            attempt(leader._replace(compressor=compressor))
        # Another compressor may favour another size.
        for layout in sizes:
            attempt(layout._replace(compressor=self._leader().compressor))
        attempt(self._leader()._replace(shards=None))
        self._report("timing the best again")
        finalists = dict.fromkeys([None, *self._leaders()[:_FINALISTS]])
        for _, layout in itertools.product(range(_FINAL_ROUNDS), finalists):
            self.trials[layout].time_reads(self._round_seconds)

    def _report(self, what: str) -> None:
        self._progress(what, time.perf_counter() - self._started, self._budget)

    def _look_at_store(self) -> None:
        """Learn the true size, and centre the sample on a stored object if many are absent."""
        if (objects := listing(self._node.at, lambda: live_objects(self.source))) is None:
            return
        edges, whole = self.source.array.object_shape, Box.whole(self._shape)
        sizes: dict[Edges, int] = {}
        for cell, _, size in objects:
            sizes[cell] = size
            if len(sizes) % 256 == 0 and time.perf_counter() > self.deadline(_LISTED):
                return
        if not sizes:
            raise ValueError(f"{self._node.at} has no stored chunks, so there is nothing to take a sample of")
        self._stored = sum(sizes.values()), len(sizes)
        if len(sizes) < whole.in_cells(edges).size:
            self._coverage = Coverage(sizes, edges)
            box = whole.piece(max(sizes, key=sizes.__getitem__), edges)
            self._centre = tuple((low + high) // 2 for low, high in zip(*box, strict=True))

    def _try_present(self, items: int) -> None:
        """On the same storage as the others, in a sample of its own whole chunks if one fits."""
        self._report("timing the present layout")
        source, chunks = self.source, self.source.chunks
        trial = Trial(source, self._shape, self._reads, self._settings)
        if math.prod(chunks) <= items and not is_npy(self._node):
            span = block_for(self._shape, self._reads, chunks, items, self._shape)
            box = box_around(self._centre, span, chunks, self._shape)
            values = read_sample(source, box, self._settings, self.deadline(_SAMPLED / 2))
            trial = self._written(source.metadata, values, box.low)
        trial.time_reads(self._round_seconds)
        self.trials[None] = trial

    def _try(self, layout: Layout, sample: Values, corner: Edges) -> None:
        late = time.perf_counter() > self.deadline(_SEARCHED) and len(self.trials) > 1
        metadata = convert_array(self._node, layout.changes())
        # A compressor by name may be the present one, which was tried as kept.
        tried = [trial.engine.metadata for each, trial in self.trials.items() if each]
        if late or any(
            (each.chunk_shape, each.codecs) == (metadata.chunk_shape, metadata.codecs) for each in tried
        ):
            return
        self._report(f"trying chunks of {layout.chunks}")
        pool.check()
        trial = self._written(metadata, whole_chunks(sample, layout.chunks), corner)
        trial.time_reads(self._round_seconds)
        self.trials[layout] = trial

    def _written(self, metadata: ArrayMetadata, values: Values, corner: Edges) -> Trial:
        engine = Engine(self._folder / str(len(self.trials)), metadata.with_shape(values.shape))
        trial = Trial(engine, self._shape, self._reads, self._settings)
        trial.write(values, corner, self._coverage)
        return trial

    def _size(self, layout: Layout | None) -> tuple[int, int]:
        """The bytes and the objects that the whole array would have."""
        if layout is None and self._stored:
            return self._stored
        return self.trials[layout].stored_bytes, self.trials[layout].objects

    def _leaders(self) -> list[Layout | None]:
        """The layouts that do not take too much room, fastest first."""
        sizes = {layout: self._size(layout) for layout in self.trials}
        smallest = min((size for layout, (size, _) in sizes.items() if layout), default=0)
        room, objects = _ROOM * max(sizes[None][0], smallest), max(sizes[None][1], _OBJECTS)
        fitting = [
            each
            for each, (size, count) in sizes.items()
            if size <= room and (count <= objects or (each and each.shards))
        ]
        return sorted(fitting, key=lambda layout: self.trials[layout].seconds)

    def _leader(self) -> Layout:
        """The best so far, apart from the present layout."""
        return next(filter(None, [*self._leaders(), *self.trials]))

    def best(self) -> Layout | None:
        leaders = self._leaders()
        close = [
            each for each in leaders if self.trials[each].seconds <= _TIE * self.trials[leaders[0]].seconds
        ]
        return None if None in close else min(close, key=lambda layout: self._size(layout)[::-1])

    def rows(self) -> dict[Layout | None, dict[str, Any]]:
        rows = {}
        for layout, trial in self.trials.items():
            (nbytes, objects), engine = self._size(layout), trial.engine
            rows[layout] = {
                "present": layout is None,
                "chunks": list(engine.chunks),
                "shards": engine.shards and list(engine.shards),
                "compressor": _compressor_name(engine.metadata),
                "seconds": trial.seconds,
                "read_seconds": trial.read_seconds,
                "gain": self.trials[None].seconds / trial.seconds,
                "write_seconds": trial.write_seconds,
                "stored_bytes": nbytes,
                "objects": objects,
            }
        return rows


def _compressor_name(metadata: ArrayMetadata) -> str:
    names = []
    for spec in split_codecs(unsharded_codecs(metadata))[2]:
        config = spec.configuration
        name = "-".join(filter(None, [spec.name.rpartition(".")[2], config.get("cname")]))
        level = config.get("level", config.get("clevel"))
        names.append(name if level is None else f"{name}:{level}")
    return "+".join(names) or "none"


def _as_typed(given: Any, at: StorePath) -> str:
    """A URL as the user gave it, since a store's own leaves out the login and names the endpoint."""
    path = local_path(at)
    return given if isinstance(given, str) and ("://" in given or not path) else path or str(at)


def _stem(place: str) -> str:
    """Of a path, or of the last URL in a chain, without its login and query."""
    if "://" in (place := place.rpartition("::")[2]):
        url = urlsplit(place)
        place = f"{url.hostname or 'array'}/{url.path}"
    return re.sub(r"\.(zarr|zip|npy)$", "", place.rstrip("/").rpartition("/")[2])


def _new_name(source: StorePath, stem: str, prefix: str | None, settings: Settings) -> str:
    """An unused place: under the prefix, else beside the source's hierarchy, else in the current folder."""
    folder = prefix
    if prefix is None and isinstance(source.store, LocalStore):
        top = from_outermost_group(source, settings).store
        if isinstance(top, LocalStore) and os.access(top.root.parent, os.W_OK):
            folder = str(top.root.parent)
    folder = os.getcwd() if folder is None else folder
    names = (f"{folder.rstrip('/')}/{stem}-tuned{f'-{n}' * (n > 1)}.zarr" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _command(source: str, target: str, layout: Layout, present: Engine) -> str:
    words = ["blazarr", "copy", source, target, "--chunks", ",".join(map(str, layout.chunks))]
    if layout.shards or present.shards:
        words += ["--shards", ",".join(map(str, layout.shards or ["none"]))]
    if layout.compressor != KEEP:
        words += ["--compressor", layout.compressor]
    if layout.shards and present.metadata.zarr_format == 2:
        words += ["--zarr-format", "3"]
    if IS_WINDOWS:  # Its prompt knows only double quotes, which no path there can hold.
        return " ".join(word if shlex.quote(word) == word else f'"{word}"' for word in words)
    return shlex.join(words)
