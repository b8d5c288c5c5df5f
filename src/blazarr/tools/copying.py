"""`blazarr copy`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from blazarr.config import Settings
from blazarr.engine import Engine
from blazarr.format import ArrayMetadata, NodeMetadata
from blazarr.nodes.nesting import engine_for
from blazarr.storage.path import StorePath
from blazarr.tools.converting import KEEP, Changes, convert_all, is_kept
from blazarr.tools.crowds import Job, footprint, run_jobs
from blazarr.tools.destination import Destination, Marks
from blazarr.tools.hierarchy import Found, Unreadable, broken_links, non_members, walk
from blazarr.tools.npy import NpyStore
from blazarr.tools.options import (
    Progress,
    no_progress,
    options_for,
    parse_compressor,
    parse_size,
    plain_settings,
)
from blazarr.tools.passes import ArrayCopy, Pass
from blazarr.tools.places import (
    WORK_FOLDER,
    from_outermost_group,
    lies_in,
    local_path,
    locate,
    refuse_overlap,
    refuse_twins,
)
from blazarr.tools.planning import usable
from blazarr.tools.runners import Runner, Tasks, runner_for
from blazarr.tools.staging import StageDamaged

Lengths = Sequence[int] | Mapping[str, int] | str


def copy(
    source: Any,
    destination: Any,
    *,
    chunks: Lengths = KEEP,
    shards: Lengths | None = KEEP,
    compressor: Any = KEEP,
    zarr_format: int | None = None,
    max_memory: int | str = "1GB",
    overwrite: bool = False,
    resume: bool = False,
    scheduler: Any = None,
    temp_dir: Any = None,
    source_options: Mapping[str, Any] | None = None,
    destination_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Copy an array, a .npy file or a hierarchy, with any of its layout, compressor and format changed.

    The destination holds no node until the copy is complete. Returns counts of what was done.
    """
    started, limit = time.perf_counter(), parse_size(max_memory)
    if zarr_format not in (None, 2, 3):
        raise ValueError(f"zarr_format must be 2, 3 or None, not {zarr_format!r}")
    for name, lengths in (("chunks", chunks), ("shards", shards)):
        if isinstance(lengths, str) and not is_kept(lengths):
            raise TypeError(f"{name} must be a sequence of lengths, a mapping or 'keep', not {lengths!r}")
    if isinstance(compressor, str) and not is_kept(compressor):
        compressor = parse_compressor(compressor)
    settings = plain_settings()
    nodes = _readable_nodes(source, settings, source_options)
    target = locate(destination, "a", destination_options)
    if str(target).lower().endswith(".npy"):
        raise ValueError(f"cannot copy to {target}: a copy is Zarr, and .npy files are only read")
    if target.store.remote and str(target).lower().endswith(".zip"):
        raise ValueError(f"cannot copy to {target}: zip files are written only on this machine")
    refuse_overlap(nodes[0].at, target)
    refuse_twins((node.path for node in nodes), target)
    target = from_outermost_group(target, settings)
    if temp_dir is not None:
        temp_dir = locate(temp_dir, "r+", options_for(temp_dir, destination_options))
        if lies_in(temp_dir, nodes[0].at) or lies_in(temp_dir, target):
            raise ValueError(
                f"the temporary folder {temp_dir} must be outside the source and the destination"
            )
    skipped = non_members(nodes, settings)
    changes = Changes(chunks, shards, compressor, zarr_format, default_keys=target.store.transactional)
    converted = convert_all(nodes, changes)

    with runner_for(scheduler, target, settings) as runner:
        copies = _plan(nodes, converted, target, settings, limit, runner.threads)
        digest = _digest(nodes, converted, copies.values())
        place = Destination(
            target, converted[""].zarr_format, digest, settings, overwrite=overwrite, resume=resume
        )
        stage = place.stage(temp_dir)
        runner.require_shared(_witness(nodes[0]))
        runner.require_common(target / f"{WORK_FOLDER}/probe", settings)
        if temp_dir is not None:
            _try_out(stage / "probe", settings, writing=any(each.is_staged for each in copies.values()))
            runner.require_common(stage / "probe", settings)
        runs = [
            _ArrayRun(path, each, runner, settings, place.marks(number), stage / f"{place.start}-{number}")
            for number, (path, each) in enumerate(copies.items())
        ]
        waits = scheduler is None and (nodes[0].at.store.remote or target.store.remote)
        jobs = [Job(each.run, each.array.footprint) for each in runs]
        with place.filling(nodes, converted, stage):
            try:
                run_jobs(jobs, usable(limit) if waits else 0, settings, "copying", progress or no_progress)
            except BaseException as error:
                if place.transactional or isinstance(error, StageDamaged):  # nothing could resume from it
                    stage.store.delete_below(stage.path, settings)
                raise
    return {
        "arrays": len(copies),
        "groups": len(nodes) - len(copies),
        "skipped": skipped,
        "staged_arrays": sum(each.staged for each in runs),
        "tasks": sum(each.tasks for each in runs),
        "resumed_tasks": sum(each.resumed for each in runs),
        "seconds": time.perf_counter() - started,
    }


def _try_out(folder: StorePath, settings: Settings, *, writing: bool) -> None:
    """An unusable temporary folder must not show only once the old destination has been deleted."""
    if writing:
        folder.store.put(folder.key("empty"), [b""], settings)
    folder.store.delete_below(folder.path, settings)


def _readable_nodes(source: Any, settings: Settings, options: Mapping[str, Any] | None) -> list[Found]:
    nodes = []
    for node in walk(source, settings, options):
        if isinstance(node, Unreadable):
            raise node.error
        if broken := broken_links(node):
            raise FileNotFoundError(f"cannot copy {node.at}: {min(broken.values())}")
        nodes.append(node)
    return nodes


def _plan(
    nodes: Sequence[Found],
    converted: Mapping[str, NodeMetadata],
    target: StorePath,
    settings: Settings,
    limit: int,
    threads: int,
) -> dict[str, ArrayCopy]:
    def plan(source: Engine, new: Engine, _: Progress | None) -> ArrayCopy:
        return ArrayCopy(source, new, settings, limit, threads)

    jobs = {
        path: Job(partial(plan, engine_for(at, old), Engine(target / path, new)), footprint(old))
        for path, at, old in nodes
        if isinstance(old, ArrayMetadata) and isinstance(new := converted[path], ArrayMetadata)
    }
    room = usable(limit) if nodes[0].at.store.remote else 0
    return dict(zip(jobs, run_jobs(list(jobs.values()), room, settings), strict=True))


def _witness(root: Found) -> StorePath:
    """An object that shows whether another process sees the source."""
    if isinstance(root.at.store, NpyStore):
        return root.at.store.file
    return root.at / root.metadata.marker


def _digest(
    nodes: Sequence[Found], converted: Mapping[str, NodeMetadata], copies: Iterable[ArrayCopy]
) -> str:
    """Equal for two runs only if they make the same copy of the same data."""
    path = local_path(nodes[0].at)
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path) if path else str(nodes[0].at)))
    for file in filter(os.path.isfile, (Path(path), *Path(path).parents) if path else ()):  # zip or .npy
        digest.update(str(os.stat(file).st_mtime_ns).encode())
    for node in nodes:
        digest.update(
            json.dumps([node.path, node.metadata.documents(), converted[node.path].documents()]).encode()
        )
    digest.update(str([each.contents.digest for each in copies]).encode())
    return digest.hexdigest()


class _ArrayRun:
    """Runs, and counts, those tasks of one array that no earlier run has finished."""

    def __init__(
        self, path: str, array: ArrayCopy, runner: Runner, settings: Settings, marks: Marks, stage: StorePath
    ) -> None:
        self._path, self.array, self._runner, self._settings = path, array, runner, settings
        self._marks, self._stage = marks, stage
        self.tasks = self.resumed = 0
        self.staged = False

    def run(self, progress: Progress | None) -> None:
        if "array" in (earlier := self._marks.earlier()):
            self.tasks = self.resumed = len(earlier) - 1
            return
        runner = Runner() if progress is None else self._runner
        for each in self.array.passes(self._stage):
            self.staged |= each.staged_at is not None
            marks = (
                self._marks if each.staged_at is None else self._marks._replace(at=each.staged_at / "done")
            )
            self._run(each, marks, runner, progress or no_progress)
            del each  # and with it the memory of its blocks
        self._marks.add("array")  # Even an earlier run's stage may now go.
        if self.staged:
            self._stage.store.delete_below(self._stage.path, self._settings)

    def _run(self, each: Pass, marks: Marks, runner: Runner, progress: Progress) -> None:
        what, earlier, done = f"{each.verb} /{self._path}", marks.earlier(), 0
        readers = Counter(each.reads.values())

        def count(name: str) -> None:
            """The task is on record, so not even a resumed copy will need what it read."""
            nonlocal done
            done += 1
            if folder := each.reads.get(name):
                readers[folder] -= 1
                if not readers[folder]:  # Deleting the whole stage meets any error again.
                    cleaner.submit(folder.store.delete_below, folder.path, self._settings)

        def remaining() -> Tasks:
            for name, task in each.tasks:
                if _mark_of(name) in earlier:
                    self.resumed += 1
                    count(name)
                else:
                    yield name, task

        self.tasks += each.total
        progress(what, 0, each.total)
        with (
            ThreadPoolExecutor(1, "blazarr-clean") as cleaner,
            contextlib.closing(runner.run(remaining(), each.lanes)) as finished,
        ):
            for name in finished:
                marks.add(_mark_of(name))
                count(name)
                progress(what, done, each.total)


def _mark_of(task_name: str) -> str:
    """A task's name grows with the array's rank, and a file's name cannot."""
    return hashlib.blake2b(task_name.encode(), digest_size=16).hexdigest()
