"""The state of one zip file, shared by all of this process's stores on it.

Changes collect in an unnamed temporary file. `save` writes a whole new zip and renames it over the old one,
which until then stays as it was. From the first change to the save, other processes cannot write to it.
"""

from __future__ import annotations

import os
import re
import tempfile
import time
import weakref
import zipfile
from bisect import bisect_left
from collections.abc import Set
from contextlib import ExitStack, nullcontext, suppress
from typing import IO

from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.forking import at_end_of_worker
from blazarr.format.keys import DOCUMENT_NAMES
from blazarr.locking import Lock, is_mine, not_again
from blazarr.storage import file_lock, files, local_writer, windows
from blazarr.storage.listing import stays_inside
from blazarr.storage.locks import lock_named
from blazarr.storage.zip_entries import PIECE, BorrowedSource, Entry, Source, read_directory

# Replaced entries may take this much temporary space, or as much as the live ones.
_WASTE_BYTES = 256 << 20
_PART_OF_CHUNK_KEY = re.compile(r"c|(c\.)?[\d.]+")


def _may_be_read(key: str) -> bool:
    name = key.rpartition("/")[2]
    return name in DOCUMENT_NAMES or bool(_PART_OF_CHUNK_KEY.fullmatch(name))


class Archive:
    def __init__(self, path: str, file: IO[bytes] | None = None) -> None:
        self.path = path
        self.allow_zip64 = True
        self._entries: dict[str, Entry] | None = None
        self._listed: list[tuple[str, Entry]] = []  # as in the file, with those that do not count
        self._links: set[str] = set()
        self._sorted: tuple[dict[str, Entry], list[str]] | None = None
        self._comment = b""
        self._identity: tuple[int, ...] | None = None
        self._version = 0  # how often the entries have been forgotten
        self._writer: local_writer.FileWriter | None = None
        # While there are changes: the file that holds them, and the one that they are changes to.
        self._staging: Source | None = None
        self._original: Source | None = None
        self._staged_bytes = self._wasted_bytes = 0
        self._writing_process = 0
        self._loss: str | None = None  # of changes, which the next `save` reports
        if file is not None:
            self._read(BorrowedSource(file), None, self._version)

    def _exclusive(self) -> Lock:
        return lock_named((Archive, self.path))

    def _changing(self) -> Lock:
        """A signal's handler or a finalizer may make a change within any call but a save."""
        not_again(self._saving(), f"write to {self.path}")
        return self._exclusive()

    def _saving(self) -> Lock:
        return lock_named((Archive._save, self.path))

    def _identity_on_disk(self) -> tuple[int, ...] | None:
        try:
            return files.identity(os.stat(self.path))[:4]
        except (FileNotFoundError, NotADirectoryError):
            return None

    @property
    def entries(self) -> dict[str, Entry]:
        if (entries := self._entries) is not None:
            return entries
        with self._exclusive():
            return self._load()

    def keys_near(self, prefix: str) -> list[str]:
        """Those below `prefix`, and perhaps others. Bisecting spares a walk a scan for each folder."""
        entries, known = self.entries, self._sorted
        if not prefix or self._writer is not None:
            return list(entries)
        if known is None or known[0] is not entries:
            known = self._sorted = entries, sorted(entries)
        keys = known[1]
        return keys[bisect_left(keys, f"{prefix}/") : bisect_left(keys, f"{prefix}0")]  # "0" follows "/"

    def links(self) -> Set[str]:
        """The symbolic links that stand where a chunk, a folder of chunks or a document may be read."""
        return self._links if self.entries else set()

    def misnamed(self, prefix: str) -> list[str]:
        """The names below `prefix` in the file's directory that the entries' own headers do not bear out."""
        folder = prefix and f"{prefix}/"
        with self._exclusive():
            self._load()
            inside = ((name, entry) for name, entry in self._listed if name.startswith(folder))
            return [name.removeprefix(folder) for name, entry in inside if entry.start() is None]

    def _read(self, source: Source | None, identity: tuple[int, ...] | None, version: int) -> None:
        listed, comment = read_directory(source, self.path) if source else ([], b"")
        # Of two with one name the later counts, as in zarr-python.
        entries = {name: entry for name, entry in listed if stays_inside(name)}
        links = {name for name, entry in entries.items() if entry.is_link and _may_be_read(name)}
        # A signal's handler or a finalizer may have changed the zip meanwhile, and saved it too.
        if self._entries is None and self._version == version:
            self._listed, self._comment, self._links = listed, comment, links
            self._identity, self._entries = identity, entries

    def _load(self) -> dict[str, Entry]:
        while (entries := self._entries) is None:
            version, identity, source = self._version, self._identity_on_disk(), None
            if identity is not None and os.path.getsize(self.path):
                source = Source(open(self.path, "rb"), os.path.dirname(self.path))  # noqa: SIM115
            self._read(source, identity, version)
        return entries

    def refresh(self) -> None:
        """Start from the file again if something else has replaced or deleted it."""
        with self._exclusive():
            if not is_mine(self._saving()):
                self._follow_disk()

    def let_go(self) -> None:
        """Close the file until it is next needed, unless it is being changed."""
        with self._exclusive():
            if self._writer is None:
                self._forget()

    def _follow_disk(self) -> None:
        if (on_disk := self._identity_on_disk()) == self._identity:
            return
        if self._is_changing and self._entries is not None:
            # A deleted zip is not missed: a temporary folder often goes before the stores in it do.
            moved = self._original is not None and os.fstat(self._original.file.fileno()).st_nlink > 0
            if on_disk is not None or moved:
                done = "replaced" if on_disk else "moved"
                self._loss = f"something else {done} {self.path}, so the changes to it were not saved"
        self._forget()

    @property
    def _is_changing(self) -> bool:
        return self._writer is not None and self._writing_process == os.getpid()

    def _forget(self) -> None:
        if self._writer is not None:
            self._writer.abort()
        self._entries = self._sorted = self._writer = self._staging = self._original = None
        self._listed, self._version = [], self._version + 1
        self._staged_bytes = self._wasted_bytes = 0

    def _start_changes(self, settings: Settings) -> None:
        if self._is_changing:
            return
        at_end_of_worker(save_all, priority=0)
        writer = local_writer.begin(self.path, settings)
        try:
            writer.lock(wait=False)
        except BlockingIOError:
            raise StorageError(
                f"another process is writing to {self.path}; a zip file takes one at a time, until it closes "
                "its store"
            ) from None
        if self._writer is not None or self._identity != self._identity_on_disk():
            self._forget()
        self._staging = Source(tempfile.TemporaryFile(dir=os.path.dirname(self.path), buffering=0))  # noqa: SIM115
        with suppress(OSError):
            self._original = Source(open(self.path, "rb"))  # noqa: SIM115
        self._writer, self._writing_process = writer, os.getpid()

    def lock(self, settings: Settings) -> None:
        """Keep other processes out from now on, and see what they have written."""
        with self._changing():
            self._start_changes(settings)

    def clear(self, settings: Settings) -> None:
        with self._changing():
            self._start_changes(settings)
            self._entries, self._listed, self._links, self._comment = {}, [], set(), b""
            self._identity = self._identity_on_disk()

    def set(self, key: str, data: bytes | None, compression: int, settings: Settings) -> None:
        """Replace or delete an entry."""
        with self._changing():
            self._start_changes(settings)
            while not self._stage(key, data, compression):
                self._start_changes(settings)
            # A new zip appears at once, as other new stores do.
            if self._identity is None:
                self._save()
            elif self._wasted_bytes > max(_WASTE_BYTES, self._staged_bytes // 2, self._identity[2]):
                self._save()
                self._report_loss()

    def _stage(self, key: str, data: bytes | None, compression: int) -> bool:
        """False if a signal's handler has saved the zip meanwhile, perhaps without this change."""
        entries, size = self._load(), len(data or b"")
        # One statement, so that a change within this one gets other room.
        staging, start, self._staged_bytes = self._staging, self._staged_bytes, self._staged_bytes + size
        if staging is None:
            return False
        old = entries.get(key)
        if key in self._links:
            self._links = self._links - {key}
        if data is None:
            entries.pop(key, None)
        else:
            files.write_at(staging.file.fileno(), start, data, self.path)
            entries[key] = Entry(staging, start, size, compression=compression)
        if old is not None and old.info is None:
            self._wasted_bytes += old.size
        return self._staging is staging and self._entries is entries

    def save(self) -> None:
        with self._exclusive():
            self._save()
            self._report_loss()

    def require_owner(self) -> None:
        """For a forked child, as a daemon is: only the process that made the changes can save them."""
        inherited = self._staged_bytes and self._writing_process != os.getpid()
        unsaved = inherited and self._identity_on_disk() == self._identity
        if unsaved and not file_lock.is_held(files.partial_of(self.path)):
            self._forget()
            raise StorageError(
                f"the process that changed {self.path} has ended without saving it; flush before a fork"
            )

    def _report_loss(self) -> None:
        if self._loss and self._writing_process == os.getpid():
            loss, self._loss = self._loss, None
            raise StorageError(loss)

    def _save(self) -> None:
        if self._is_changing:
            with not_again(self._saving(), f"save {self.path}"):
                self._rewrite()

    def _rewrite(self) -> None:
        self._follow_disk()
        if self._writer is None or self._entries is None:
            self._forget()
            return
        fd = self._writer.lock()
        os.ftruncate(fd, 0)  # An earlier save may have failed half way.
        os.lseek(fd, 0, os.SEEK_SET)
        if self._identity is not None and os.chmod in os.supports_fd:
            with suppress(OSError):  # A private zip stays private, where the filesystem has permissions.
                os.chmod(fd, os.stat(self.path).st_mode & 0o777 | 0o200)
        try:
            self._write(fd, self._entries)
        except OSError as error:
            if error.errno is not None:
                error.filename = self.path
            raise
        if windows.IS_WINDOWS:
            self._commit_with_file_closed(self._writer)
        else:
            self._writer.commit()
        self._forget()

    def _commit_with_file_closed(self, writer: local_writer.FileWriter) -> None:
        """Dropping the old entries closes it. If it cannot be replaced, the changes await the next save."""
        staging = self._staging
        assert staging is not None
        detached = {key: entry._replace(source=staging) for key, entry in self.entries.items()}
        self._entries, self._sorted, self._original, self._listed = None, None, None, []
        try:
            writer.commit()
        except BaseException:
            writer.abort()
            if self._identity_on_disk() != self._identity:  # Ctrl-C came after the rename.
                self._forget()
                raise
            old = staging if self._identity is None else Source(open(self.path, "rb"))  # noqa: SIM115
            self._entries = {
                key: entry._replace(source=old) if entry.info else entry for key, entry in detached.items()
            }
            raise

    def _write(self, fd: int, entries: dict[str, Entry]) -> None:
        with (
            open(fd, "wb", closefd=False) as file,
            zipfile.ZipFile(file, "w", allowZip64=self.allow_zip64) as target,
        ):
            target.comment = self._comment
            for key, entry in entries.items():
                self._copy(key, entry, target)

    def _copy(self, key: str, entry: Entry, target: zipfile.ZipFile) -> None:
        date = entry.info.date_time if entry.info else time.localtime()[:6]
        # A machine without a clock of its own starts in 1970, which a zip cannot say.
        info = zipfile.ZipInfo(key, date if date[0] >= 1980 else (1980, 1, 1, 0, 0, 0))
        info.compress_type = entry.info.compress_type if entry.info else entry.compression
        info.file_size, info.external_attr = entry.size, 0o644 << 16
        if entry.info:
            info.create_system, info.external_attr = entry.info.create_system, entry.info.external_attr
        with entry.open(f"{self.path}/{key}") as reader, target.open(info, "w") as out:
            for start in range(0, entry.size, PIECE):
                out.write(reader.read(start, start + PIECE))
        if entry.info and info.CRC != entry.info.CRC:
            raise StorageError(
                f"{self.path}/{key}: the zip entry does not match its CRC-32; rewrite or delete it"
            )


class Handle:
    """Stores hold the archive through this: when the last one goes, or the process ends, it is saved."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        # `weakref.finalize` stops working partway through the exit handlers.
        _in_use[weakref.ref(self, lambda gone: _in_use.pop(gone).save())] = archive

    @property
    def is_watched(self) -> bool:
        """Not once the collector has found it in a cycle, whose finalizers may yet write."""
        return weakref.getweakrefcount(self) > 0


_in_use: dict[weakref.ref[Handle], Archive] = {}
_archives: weakref.WeakValueDictionary[str, Archive] = weakref.WeakValueDictionary()
_handles: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()


def save_all() -> None:
    """Each of them, whichever fail."""
    with ExitStack() as stack:
        for reference, archive in _in_use.copy().items():
            # Held meanwhile: were the handle collected, its own save would cut into this one.
            stack.enter_context(nullcontext(reference()))
            stack.callback(archive.save)


def handle_for(path: str) -> Handle:
    path = os.path.realpath(path).replace(os.sep, "/")
    with lock_named(Handle):
        archive = _archives.setdefault(path, Archive(path))
        handle = _handles.get(path) or _handles.setdefault(path, Handle(archive))
    archive.refresh()
    return handle
