"""Objects as the entries of a zip file."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from itertools import accumulate
from typing import IO, TYPE_CHECKING, Any, Literal, Self
from weakref import WeakValueDictionary

from blazarr import config
from blazarr.buffers import NO_ROOM, Buffer
from blazarr.config import Settings
from blazarr.errors import ReadOnlyError, StorageError
from blazarr.format.keys import DOCUMENT_NAMES, MARKER_NAMES
from blazarr.storage import files, windows
from blazarr.storage.base import Missing, Reader, Writer
from blazarr.storage.listing import below, first_names, join, without_litter
from blazarr.storage.local import absolute, stands_for_url
from blazarr.storage.locks import ObjectLock, lock_named
from blazarr.storage.whole import WholeObjectStore

if TYPE_CHECKING:
    from pathlib import Path

    from blazarr.storage.zip_archive import Archive, Handle
    from blazarr.storage.zip_entries import Entry

_RUN = os.urandom(8)
_ADDED_BY_ARCHIVERS = {"__MACOSX", "META-INF"}


@atexit.register
def _save_at_exit() -> None:
    """Registered as blazarr loads, so that it runs after the handlers that may still write."""
    if archives := sys.modules.get(f"{__package__}.zip_archive"):
        archives.save_all()


def _this_process() -> tuple[bytes, int]:
    return _RUN, os.getpid()


class _Emptying(list[str]):
    """Holds a store's mode until its old entries have gone. Its copies in this process share that."""

    def __init__(self, mode: str) -> None:
        super().__init__([mode])
        self._name = os.urandom(8)
        _emptyings[_this_process(), self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return (_emptying_named, (self._name,)) if self else (list, ())


_emptyings: WeakValueDictionary[Hashable, list[str]] = WeakValueDictionary()


def _emptying_named(name: bytes) -> list[str]:
    return _emptyings.get((_this_process(), name), [])


class ZipStore(WholeObjectStore):
    """Keeps objects in the zip file at `path`, or reads them from an open binary file.

    `mode` is "r" to read, "a" to change, "w" to start empty and "x" to start a new file. Changes reach the
    file, all at once, on `flush` or `close`, when the last store on it is dropped, or when Python exits.
    """

    _had_entries = False

    def __init__(
        self,
        path: str | os.PathLike[str] | IO[bytes],
        *,
        mode: Literal["r", "w", "a", "x"] = "r",
        read_only: bool | None = None,
        compression: int = 0,
        allowZip64: bool = True,
    ) -> None:
        import io
        import zipfile

        from blazarr.storage.zip_archive import Archive, Handle

        if mode not in ("r", "w", "a", "x"):
            raise ValueError(f"mode must be 'r', 'w', 'a' or 'x', not {mode!r}")
        try:
            zipfile.ZipFile(io.BytesIO(), "w", compression).close()
        except NotImplementedError:
            raise ValueError(f"compression must be one of zipfile's constants, not {compression!r}") from None
        self.read_only = mode == "r" if read_only is None else read_only
        self._options = compression, allowZip64
        self._owner = _this_process()
        self._settings: Settings | None = None
        self._handle: Handle | None = None
        self._is_file_object = hasattr(path, "read")
        source: Any = path
        if self._is_file_object:
            if not self.read_only:
                raise ValueError("a ZipStore on a file object can only be read; give a path to write")
            self._path = f"<file {os.urandom(8).hex()}>"
            self._handle = Handle(Archive(self._path, source))
        else:
            is_download = self.read_only and stands_for_url(source)
            self._path = absolute(os.fspath(source) if is_download else source, "path")
            if mode == "x":
                self._require_absent()
        # The old entries go with the first write, so that a call that fails before it destroys nothing.
        self._to_be_emptied = _Emptying(mode) if mode in ("w", "x") and not self.read_only else []

    def _require_absent(self) -> None:
        if files.mode_of(self._path):
            raise FileExistsError(f"{self._path} exists, and mode is 'x'")

    @property
    def path(self) -> Path | None:
        from pathlib import Path

        return None if self._is_file_object else Path(self._path)

    @property
    def _archive(self) -> Archive:
        return self._open_handle().archive

    def _open_handle(self) -> Handle:
        if (handle := self._handle) is None or not (self._is_file_object or handle.is_watched):
            from blazarr.storage.zip_archive import handle_for

            handle = self._handle = handle_for(self._path)
        return handle

    @property
    def _entries(self) -> dict[str, Entry]:
        if entries := {} if self._to_be_emptied else self._archive.entries:
            self._had_entries = True
        return entries

    def _require_file(self, key: str) -> None:
        """For an absent entry: a chunk must not read as the fill value because the whole zip has gone."""
        if self._entries or not self._had_entries or key.rpartition("/")[2] in DOCUMENT_NAMES:
            return
        may_make_anew = not self.read_only and self._owner == _this_process()
        if not (may_make_anew or files.mode_of(self._path)):
            raise FileNotFoundError(f"{self._path} is not there any more, or this process cannot see it")

    @property
    def _links(self) -> Set[str]:
        return set() if self._to_be_emptied else self._archive.links()

    def _misnamed(self, prefix: str) -> list[str]:
        return [] if self._to_be_emptied else self._archive.misnamed(prefix)

    def _refuse_links(self, keys: Iterable[str]) -> None:
        """A link's text must not pass for a chunk, nor a linked folder's chunks for absent."""
        links = self._links
        for key in keys if links else ():
            # A linked node is merely not found.
            is_document = key.rpartition("/")[2] in DOCUMENT_NAMES
            if found := links & {key, *(() if is_document else accumulate(key.split("/"), join))}:
                raise StorageError(
                    f"{self.url(min(found))} is a symbolic link; zip what it points to instead"
                )

    def __getstate__(self) -> dict[str, Any]:
        if self._is_file_object:
            raise TypeError("a ZipStore on a file object cannot be pickled; open it by its path")
        self.flush()
        return self.__dict__ | {"_handle": None, "_settings": None}

    def with_read_only(self, read_only: bool = False) -> Self:
        if self._is_file_object and not read_only:
            raise ReadOnlyError("a ZipStore on a file object can only be read")
        return super().with_read_only(read_only)

    def url(self, key: str = "") -> str:
        return join(f"zip://{self._path}", key)

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        self._refuse_links((key,))
        entry = self._entries.get(key)
        if entry is None:
            self._require_file(key)
            raise Missing(key)
        return entry.open(self.url(key))

    def get_many(
        self, keys: Sequence[str], limit: int | None = None, room: memoryview = NO_ROOM
    ) -> Sequence[Buffer | None]:
        from blazarr.storage.zip_batches import read_whole

        self._refuse_links(keys)
        if keys:
            self._require_file(keys[0])
        share = len(room) // max(len(keys), 1)
        found = read_whole(list(map(self._entries.get, keys)), min(share, limit or share), room)
        return super().get_many(keys, limit, room) if found is None else found

    def _plan_ranges_quickly(
        self, readers: Sequence[Reader], starts: list[int], lengths: list[int]
    ) -> Callable[[memoryview], bool]:
        from blazarr.storage.zip_entries import plan_ranges

        return plan_ranges(readers, starts, lengths)

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        if self._owner != _this_process():
            raise StorageError(
                f"{self.url()} can be written only by the process that opened it; write to a directory from "
                "several processes, and copy that to a zip afterwards"
            )
        if not key.isascii() and any("\ud800" <= letter <= "\udfff" for letter in key):
            raise ValueError(f"the names in {self.url()} are UTF-8, which cannot hold {key!r}")
        self._settings = settings
        return super().begin(key, settings, head)

    def _lock(self, key: str) -> ObjectLock:
        self._archive.lock(self._settings or config.current())
        return ObjectLock((self._archive.path, key))

    def _set(self, key: str, data: bytes | None) -> None:
        if data is not None or key in self._entries:
            self._change(key, data)

    def _change(self, key: str, data: bytes | None) -> None:
        handle = self._open_handle()  # If the store is closed meanwhile, dropping this saves the change.
        archive, settings = handle.archive, self._settings or config.current()
        compression, archive.allow_zip64 = self._options
        if self._to_be_emptied:
            with lock_named((ZipStore, self._path)):
                if self._to_be_emptied:
                    if self._to_be_emptied == ["x"]:
                        self._require_absent()
                    archive.clear(settings)
                    self._to_be_emptied.clear()
        archive.set(key, data, compression, settings)

    def delete_below(self, prefix: str, settings: Settings) -> None:
        if not self._is_file_object:
            self._archive.refresh()  # Another process may have added entries.
        super().delete_below(prefix, settings)

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        entries, names = self._entries, self._below(prefix)
        return ((name, entry.size) for name in names if (entry := entries.get(join(prefix, name))))

    def children(self, prefix: str) -> Iterator[str]:
        return first_names(self._below(prefix))

    def _below(self, prefix: str) -> Iterator[str]:
        return below([] if self._to_be_emptied else self._archive.keys_near(prefix), prefix)

    def _is_node(self, folder: str) -> bool:
        return any(join(folder, name) in self._entries for name in MARKER_NAMES)

    def _top_folder(self) -> str:
        """The only top folder, where the zip was made from outside the store; else ""."""
        tops = set() if self._is_node("") else set(self.children(""))
        tops = without_litter(tops) - _ADDED_BY_ARCHIVERS or tops
        return tops.pop() if len(tops) == 1 else ""

    def _locate(self, path: str) -> str:
        """`path`, or the same below the top folder."""
        if self._is_node(path) or (top := self._top_folder()) == path.partition("/")[0]:
            return path
        inside = join(top, path)
        return inside if self._is_node(inside) or self._is_node(top) else path

    def flush(self) -> None:
        """Write the changes so far to the zip file. This rewrites all of it."""
        if self._to_be_emptied and not files.mode_of(self._path) and self._owner == _this_process():
            self._change("", None)
        if not self._is_file_object:
            self._archive.save()
        if not self.read_only:
            self._archive.require_owner()

    def close(self) -> None:
        """Flush, and let go of the file. The store opens it again if it is used after this."""
        if not self.read_only:
            self.flush()
        if not self._is_file_object:
            if windows.IS_WINDOWS and self._handle:  # Other stores on it would keep it from being deleted.
                self._handle.archive.let_go()
            self._handle = None
