"""`blazarr verify`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from blazarr.codecs.base import DecodeError
from blazarr.config import Settings, current
from blazarr.engine import cores, forget_cached, pool, tuning
from blazarr.engine.decode import Decoder
from blazarr.engine.objects import read_steadily
from blazarr.engine.scratch import Scratch
from blazarr.engine.shard_sources import ShardChunks
from blazarr.engine.sources import ChunkSource, LooseChunks, open_window
from blazarr.errors import BaseZarrError, CorruptChunkError
from blazarr.format import GroupMetadata, NodeMetadata, parse_node
from blazarr.indexing import Edges
from blazarr.nodes.consolidation import name_of_copy
from blazarr.nodes.documents import V2_ATTRIBUTES, Stored, find_all
from blazarr.storage import LocalStore, StorePath, ZipStore
from blazarr.storage.base import Missing
from blazarr.storage.listing import join
from blazarr.tools.boxes import Box
from blazarr.tools.contents import chunks_in_shard
from blazarr.tools.crowds import ROOM_BYTES, Job, footprint, run_jobs
from blazarr.tools.hierarchy import (
    Found,
    Unreadable,
    broken_links,
    can_list,
    is_npy,
    listing,
    non_members,
    walk,
)
from blazarr.tools.options import Progress, no_progress
from blazarr.tools.places import WORK_FOLDER
from blazarr.tools.planning import is_read_in_slabs

_REMOTE_BYTES = 128 << 20


def verify(
    path: Any, *, storage_options: Mapping[str, Any] | None = None, progress: Progress | None = None
) -> dict[str, Any]:
    """Decode everything stored at or below a path, and report each damaged key and leftover file."""
    settings = current()._replace(validate_checksums=True)
    forget_cached()  # shard indexes too must come from the store
    damaged: dict[str, str] = {}
    leftovers: list[str] = []
    checks: list[_ArrayCheck] = []
    nodes = list(walk(path, settings, storage_options))
    for node in nodes:
        if isinstance(node, Unreadable):
            damaged[node.key] = str(node.error)
            continue
        if not node.path and not is_npy(node):
            leftovers = sorted(_leftovers(node.at))
            damaged |= _misnamed_entries(node.at)
        damaged |= {join(node.path, key): cause for key, cause in broken_links(node).items()}
        try:
            if isinstance(node.metadata, GroupMetadata):
                damaged |= _check_consolidated(node, node.metadata, settings)
            else:
                checks.append(_ArrayCheck(node, settings))
        except BaseZarrError as error:
            is_group = isinstance(node.metadata, GroupMetadata)
            name = name_of_copy(node.metadata.zarr_format) if is_group else node.metadata.marker
            damaged[join(node.path, name)] = str(error)
    jobs = [Job(check.run, check.footprint) for check in checks]
    room = ROOM_BYTES if any(check.is_remote for check in checks) else 0
    run_jobs(jobs, room, settings, "verifying", progress or no_progress)
    for check in checks:
        damaged |= check.damaged
    return {
        "ok": not damaged,
        "arrays": len(checks),
        "objects": sum(sum(check.counts) for check in checks),
        "damaged": [{"key": key, "cause": damaged[key]} for key in sorted(damaged)],
        "leftovers": leftovers,
        "skipped": [path for path in non_members(nodes, settings) if path not in leftovers],
    }


def _leftovers(at: StorePath) -> set[str]:
    found = set(at.store.leftovers(at.path)) if isinstance(at.store, LocalStore) else set()
    for key, _ in listing(at, lambda: at.store.walk(at.path)) or ():
        above, folder, _ = f"/{key}".partition(f"/{WORK_FOLDER}/")
        if folder:
            found.add(join(above[1:], WORK_FOLDER))
        elif key.endswith(".partial"):
            found.add(key)
    return found


def _misnamed_entries(at: StorePath) -> dict[str, str]:
    """A chunk whose name is damaged in a zip's directory would pass for absent."""
    names = at.store._misnamed(at.path) if isinstance(at.store, ZipStore) else ()
    cause = "the zip's directory and the entry's own header disagree"
    return dict.fromkeys(names, cause)


def _check_consolidated(node: Found, group: GroupMetadata, settings: Settings) -> dict[str, str]:
    """The copy is what readers go by, and it alone knows of a member that has lost its own document."""
    entries = group.consolidated
    if entries is None or not can_list(node.at):
        return {}
    damaged, cause = {}, "it is absent, though the consolidated metadata lists it"
    copy = join(node.path, name_of_copy(group.zarr_format))
    stored = find_all([node.at / path for path in entries], settings, group.zarr_format)
    for path, found in zip(entries, stored, strict=True):
        try:
            member = entries[path]
        except BaseZarrError as error:
            damaged[copy] = str(error)
            continue
        if not found:
            damaged[join(node.path, f"{path}/{member.marker}")] = cause
        elif group.zarr_format == 2 and member.attributes and V2_ATTRIBUTES not in found.contents:
            damaged[join(node.path, f"{path}/{V2_ATTRIBUTES}")] = cause
        elif (own := _outline_of_stored(found)) not in (None, copied := _outline(member)):
            damaged[copy] = f"its consolidated copy of {path!r} is {copied}, but {own} is stored"
    return damaged


def _outline(node: NodeMetadata) -> str:
    """What no writer spells differently in a copy."""
    if isinstance(node, GroupMetadata):
        return "a group"
    return f"a {node.shape} {node.dtype} array in objects of {node.chunk_shape}"


def _outline_of_stored(stored: Stored) -> str | None:
    """None if it cannot be read, which the walk reports."""
    try:
        return _outline(parse_node(stored.documents(), str(stored.at)))
    except BaseZarrError:
        return None


class _ArrayCheck:
    def __init__(self, node: Found, settings: Settings) -> None:
        self._engine = node.engine()
        metadata = self._engine.metadata
        self._node, self._array, self._settings = node, self._engine.array, settings
        self.footprint, self.is_remote = footprint(metadata, copies=3), node.at.store.remote
        self._template = metadata.key_encoding.template(metadata.ndim)
        self._in_slabs = is_read_in_slabs(self._engine)
        fitting = tuning.STEP_BYTES // max(self._array.chain.nbytes, 1)
        self._per_batch = min(max(fitting, 1), tuning.MOST_CHUNKS_IN_STEP)
        self._threads = cores.thread_count(settings)
        self.damaged: dict[str, str] = {}
        # How many objects each task found: appending is safe between threads, and adding is not.
        self.counts: list[int] = []

    def run(self, progress: Progress | None) -> None:
        array = self._array
        cells: Iterator[Edges]
        if (objects := listing(self._node.at, self._engine.stored_objects)) is not None:
            total = sum(1 for _ in objects)
            cells = (cell for cell, _, _ in self._engine.stored_objects())
        else:
            whole = Box.whole(array.shape)
            total, cells = whole.in_cells(array.object_shape).size, whole.cells(array.object_shape)
        width, most = self._threads, 1 if array.sharding else self._per_batch
        if array.store.remote:
            held = min(max(array.object_nbytes, 1), max(array.chain.nbytes, tuning.REQUEST_BYTES))
            width, most = min(self._settings.concurrency, max(_REMOTE_BYTES // held, 1)), 1

        def batches() -> Iterator[list[Edges]]:
            done = 0
            while batch := list(itertools.islice(cells, most)):
                (progress or no_progress)(f"verifying /{self._node.path}", done, total)
                done += len(batch)
                yield batch

        with pool.with_spare(tuning.spare_readers(array, self._settings, self._threads)):
            pool.run(batches(), self._check, width)

    def _check(self, cells: list[Edges]) -> None:
        try:
            if isinstance(self._array.store, ZipStore) and (self._array.sharding or self._in_slabs):
                self._read_through(cells)
            self.counts.append(read_steadily(self._array.store, partial(self._count_sound, cells)))
        except (CorruptChunkError, OSError) as error:
            if isinstance(error, OSError) and self._array.store.remote:
                raise  # a failed request says nothing about the data
            if len(cells) > 1:
                for cell in cells:
                    self._check([cell])
                return
            self.damaged[join(self._node.path, self._template % cells[0])] = str(error)
            self.counts.append(1)

    def _count_sound(self, cells: list[Edges]) -> int:
        array = self._array
        return self._check_shard(cells[0]) if array.sharding else self._decode(LooseChunks(array), cells)

    def _read_through(self, cells: list[Edges]) -> None:
        """Only a read of all of a zip entry, in order, checks its CRC-32."""
        for cell in cells:
            with (
                contextlib.suppress(Missing),
                self._array.store.open(self._array.key_template % cell) as reader,
            ):
                for start in range(0, reader.size, tuning.SLAB_BYTES):
                    pool.check()
                    reader.read(start, start + tuning.SLAB_BYTES)

    def _check_shard(self, cell: Edges) -> int:
        array = self._array
        key = array.key_template % cell
        try:
            with array.store.open(key) as reader:
                shard = ShardChunks.load(array, key, reader, self._settings)
                present = chunks_in_shard(array, shard, cell)
                step = self._per_batch * (tuning.REQUEST_BYTES // tuning.STEP_BYTES if shard.remote else 1)
                step = min(step, max(tuning.REQUEST_BYTES // max(array.chain.nbytes, 1), 1))
                batches = (present[at : at + step].tolist() for at in range(0, len(present), step))
                pool.run(batches, lambda chunks: self._decode(shard, list(map(tuple, chunks))), self._threads)
        except Missing:
            return 0
        return 1

    def _decode(self, source: ChunkSource, chunks: Sequence[Edges]) -> int:
        """Return how many of the chunks are stored."""
        if self._in_slabs:
            return sum(self._decode_in_slabs(source, chunk) for chunk in chunks)
        with Scratch() as scratch:
            block = self._array.layout.new_block(len(chunks), scratch)
            return len(chunks) - len(Decoder(self._array, chunks, self._settings).all(source.fetch, block))

    def _decode_in_slabs(self, source: ChunkSource, chunk: Edges) -> bool:
        nbytes = self._array.chain.nbytes
        try:
            with contextlib.closing(source.open(chunk)) as encoded, Scratch() as scratch:
                window = open_window(self._array, encoded, self._settings)
                slab = scratch.take(max(encoded.request_bytes // window.granule, 1) * window.granule)
                for start in range(0, nbytes, len(slab)):
                    pool.check()
                    window.read_into(start, slab[: nbytes - start])
                window.finish(True)
        except Missing:
            return False
        except DecodeError as cause:
            raise self._array.damaged(chunk, cause) from None
        return True
