"""The place that a copy goes to, which must never look complete before it is.

1. Store `.blazarr-copy/plan.json`, which says that the place is being cleared.
2. Delete what was there, the metadata documents first and from the top down.
3. Store the plan again, with a digest of the source and of the new metadata.
4. Write the chunks. After each task, store an empty object that names it.
5. Write the metadata documents, from the bottom up. Until the last, no reader finds a node at the top.
6. Delete `.blazarr-copy`, the plan last.

A second copy would delete or spoil the work of the first. So a local `.blazarr-copy` is locked throughout,
and everywhere step 5 is taken only if the plan is still this copy's.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath, PurePosixPath
from typing import Any, NamedTuple

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import forget_cached, map_changes, map_requests
from blazarr.errors import StorageError
from blazarr.format import GroupMetadata, NodeMetadata, dump_json
from blazarr.format.keys import MARKER_NAMES
from blazarr.nodes.consolidation import forget_copies, refresh
from blazarr.nodes.documents import V2_CONSOLIDATED
from blazarr.nodes.lifecycle import Creation, occupied, store_documents, survey
from blazarr.storage import LocalStore, StorePath, ZipStore
from blazarr.storage.files import is_link
from blazarr.storage.folders import locked, make
from blazarr.storage.listing import DESKTOP_LITTER, join
from blazarr.tools.hierarchy import PLAN_KEY, Found
from blazarr.tools.places import WORK_FOLDER, local_path

_SIGNS_OF_NODE = (V2_CONSOLIDATED, *sorted(MARKER_NAMES))
_MARKS, _STAGE = f"{WORK_FOLDER}/done", f"{WORK_FOLDER}/stage"


class Destination:
    """Making one checks the place and changes nothing."""

    def __init__(
        self,
        at: StorePath,
        zarr_format: int,
        digest: str,
        settings: Settings,
        *,
        overwrite: bool,
        resume: bool,
    ) -> None:
        self.at, self._digest, self._settings = at, digest, settings
        self.transactional = at.store.transactional
        if isinstance(at.store, LocalStore) and os.path.isfile(local_path(at) or ""):
            raise FileExistsError(f"will not replace {at}: it is a file")
        self._absent_parents, existing = survey(at, settings, zarr_format)
        with self._alone():
            plan = None if self.transactional else at.store.get(at.key(PLAN_KEY))
        earlier = _parse_plan(plan)
        self.resumed = resume and earlier.get("digest") == digest
        self._token = earlier.get("token") or secrets.token_hex(8)
        self._stage_name = f"blazarr-copy-{self._token}"
        self._earlier_stage = str(earlier.get("stage"))
        # Names this start's folders in a stage, where an earlier start may have left its own.
        start = str(earlier.get("start", digest[:16]))
        self.start = start if self.resumed and start.isalnum() else secrets.token_hex(8)
        if plan is None and not existing:
            strays = (key for key, _ in at.store.walk(at.path) if not key.startswith(WORK_FOLDER))
            if key := next((key for key in strays if key not in DESKTOP_LITTER), None):
                raise occupied(at, key)
        elif overwrite or self.resumed:
            pass
        elif existing and plan is None:
            nothing = ", and no unfinished copy to resume" if resume else ""
            raise FileExistsError(
                f"{at} already holds a Zarr {existing.kind}{nothing}; --overwrite replaces it"
            )
        elif not resume:
            raise FileExistsError(
                f"{at} holds an unfinished copy; --resume continues it, --overwrite starts again"
            )
        elif earlier.get("digest"):
            raise FileExistsError(
                f"cannot resume at {at}: its unfinished copy has other options or another source, or the "
                "source has changed since; --overwrite starts again"
            )

    def stage(self, temp_dir: StorePath | None) -> StorePath:
        """The folder for temporary files. A zip file would have to hold on to them."""
        if temp_dir is None and (self.transactional or isinstance(self.at.store, ZipStore)):
            temp_dir = StorePath(tempfile.gettempdir())
        if temp_dir is None:
            return self.at / _STAGE
        return temp_dir / self._stage_name

    def marks(self, number: int) -> Marks:
        """Of the array with that number."""
        at = None if self.transactional else self.at / f"{_MARKS}/{number}"
        return Marks(at, self._settings, self.resumed)

    @contextlib.contextmanager
    def filling(
        self, source: Sequence[Found], nodes: Mapping[str, NodeMetadata], stage: StorePath
    ) -> Iterator[None]:
        """The block is step 4."""
        documents = [] if self.resumed else self._documents_to_delete(source)
        if self._local_work_folder:
            make(self._local_work_folder)
        with self._alone():
            self._remove_stage_other_than(stage)
            if not self.resumed:
                self._clear(documents, nodes, stage)
            self._remove_leftovers()
            self._store_plan(self._digest, stage)
            yield
            self._require_own_plan()
            stage.store.delete_below(stage.path, self._settings)
            self._finish(nodes)

    @property
    def _local_work_folder(self) -> str | None:
        return f"{local_path(self.at)}/{WORK_FOLDER}" if isinstance(self.at.store, LocalStore) else None

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        folder = self._local_work_folder
        with locked(folder) if folder else contextlib.nullcontext(True) as is_free:
            if not is_free:
                raise FileExistsError(f"another copy to {self.at} is still running")
            yield

    def _require_own_plan(self) -> None:
        at = self.at
        if not self.transactional and _parse_plan(at.store.get(at.key(PLAN_KEY))).get("start") != self.start:
            raise StorageError(
                f"something else has changed {at} during this copy, such as another copy; "
                "once that has ended, start again with --overwrite"
            )

    def _documents_to_delete(self, source: Sequence[Found]) -> list[str]:
        """Raises if any is the source's."""
        keys = (key for key, _ in self.at.store.walk(self.at.path))
        signs = (key for key in keys if key.rpartition("/")[2] in _SIGNS_OF_NODE)
        documents = [key for key in signs if not self._is_behind_link(key)]
        self._refuse_alias(source, {key.rpartition("/")[0] for key in documents})
        return documents

    def _clear(self, documents: list[str], nodes: Mapping[str, NodeMetadata], stage: StorePath) -> None:
        at, store, settings = self.at, self.at.store, self._settings
        self._store_plan(None, stage)
        for level in _levels(documents, lambda key: (key.count("/"), not key.endswith(V2_CONSOLIDATED))):
            self._delete(level)
        self._announce()
        if self.transactional:
            store.delete_below(at.path, settings)
            self._write_documents(nodes)
            return
        names = [*set(store.children(at.path)) - {WORK_FOLDER}, _MARKS, _STAGE]
        is_local = isinstance(store, LocalStore)
        folders = [name for name in names if not (is_local and os.path.isfile(f"{local_path(at)}/{name}"))]
        map_changes(store, lambda name: store.delete_below(at.key(name), settings), folders, settings)
        self._delete(names)
        stage.store.delete_below(stage.path, settings)

    def _finish(self, nodes: Mapping[str, NodeMetadata]) -> None:
        at, settings = self.at, self._settings
        if self.transactional:  # `_clear` wrote its documents.
            self._announce()
            return
        if self.resumed:
            # Opening the unfinished copy in mode "a" creates a group, perhaps of the other format.
            for name in _SIGNS_OF_NODE:
                at.store.delete(at.key(name), settings)
        self._write_documents(nodes)
        self._announce()
        for folder in (_MARKS, _STAGE, WORK_FOLDER):
            at.store.delete_below(at.key(folder), settings)
        if isinstance(at.store, ZipStore):
            at.store.flush()

    def _remove_leftovers(self) -> None:
        at = self.at
        for key in list(at.store.leftovers(at.path)) if isinstance(at.store, LocalStore) else ():
            path = f"{local_path(at)}/{key}"
            (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)

    def _remove_stage_other_than(self, stage: StorePath) -> None:
        if not os.path.isabs(self._earlier_stage):
            return
        earlier, present = os.path.realpath(self._earlier_stage), local_path(stage)
        is_present = present is not None and os.path.realpath(present) == earlier
        if not is_present and os.path.basename(earlier) == self._stage_name:
            shutil.rmtree(earlier, ignore_errors=True)

    def _refuse_alias(self, source: Sequence[Found], folders: Iterable[str]) -> None:
        """Through a cache, a web server or another client, names do not show that two places are one.

        So put an object in each node that is about to be deleted, and look for it in those of the source.
        """
        at, settings, root = self.at, self._settings, source[0].at
        # One takes no other keys, and the other shows no change until it is saved.
        if self.transactional or isinstance(at.store, ZipStore) or (local_path(at) and local_path(root)):
            return
        name, token = f"blazarr-probe-{secrets.token_hex(8)}", secrets.token_bytes(8)
        keys = [at.key(join(folder, name)) for folder in folders]

        def shows(node: Found) -> bool:
            try:
                return bytes(node.at.store.get(node.at.key(name), len(token)) or b"") == token
            except OSError as error:
                # A server may forbid what is absent, and a view of another format knows no such key.
                if isinstance(error, PermissionError) or isinstance(error.__cause__, KeyError | ValueError):
                    return False
                raise

        try:
            map_requests(at.store, lambda key: at.store.put(key, [token], settings), keys, settings)
            if keys and any(map_requests(root.store, shows, source, settings)):
                raise ValueError(f"will not copy {root} over {at}, which holds the source or a part of it")
        finally:
            map_requests(at.store, lambda key: at.store.delete(key, settings), keys, settings)

    def _is_behind_link(self, key: str) -> bool:
        """What a link leads to is not the destination's to delete."""
        folders = PurePath(key).parents[:-1] if isinstance(self.at.store, LocalStore) else ()
        return any(is_link(f"{local_path(self.at)}/{folder}") for folder in folders)

    def _store_plan(self, digest: str | None, stage: StorePath) -> None:
        if not self.transactional:
            plan = {"digest": digest, "token": self._token, "start": self.start, "stage": local_path(stage)}
            self.at.store.put(self.at.key(PLAN_KEY), [dump_json(plan)], self._settings)

    def _write_documents(self, nodes: Mapping[str, NodeMetadata]) -> None:
        for parent in self._absent_parents:
            Creation(parent, GroupMetadata.new(nodes[""].zarr_format), self._settings, "a").commit()

        def write(path: str) -> None:
            store_documents(self.at / path, nodes[path], self._settings)

        # A group's document must wait for its members', but a transactional store needs parents first.
        direction = 1 if self.transactional else -1
        for level in _levels(nodes, lambda path: direction * len(PurePosixPath(path).parts)):
            map_changes(self.at.store, write, level, self._settings)

    def _delete(self, names: Iterable[str]) -> None:
        store, keys = self.at.store, list(map(self.at.key, names))
        batches = (
            keys[at : at + store.deleted_together] for at in range(0, len(keys), store.deleted_together)
        )
        map_changes(store, lambda some: store.delete_many(some, self._settings), batches, self._settings)

    def _announce(self) -> None:
        forget_cached()
        forget_copies(self.at)
        for zarr_format in (3,) if self.transactional else (2, 3):
            refresh(self.at, zarr_format, self._settings, deep=True)


def _levels(names: Iterable[str], rank: Callable[[str], Any]) -> Iterator[Iterable[str]]:
    return (level for _, level in itertools.groupby(sorted(names, key=rank), rank))


def _parse_plan(data: Buffer | None) -> dict[str, str]:
    """A damaged plan counts as one that never got past clearing."""
    with contextlib.suppress(ValueError):
        plan = json.loads(bytes(data or b""))
        if isinstance(plan, dict) and str(plan.get("token")).isalnum():
            return plan
    return {}


class Marks(NamedTuple):
    """The names of finished tasks, kept in a folder."""

    at: StorePath | None
    settings: Settings
    resumed: bool

    def earlier(self) -> set[str]:
        return set(self.at.store.children(self.at.path)) if self.at and self.resumed else set()

    def add(self, name: str) -> None:
        if self.at is not None:
            self.at.store.put(self.at.key(name), [b""], self.settings)
