"""Objects as files in a directory."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import filterfalse, repeat
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from blazarr.buffers import ABSENT, NO_ROOM, Buffer, Packed, Pieces, lengths_of, same_bytes
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import disk, files, local_batch, local_writer, new_folders, ranges, ring, spelling
from blazarr.storage.base import Contents, Reader, Store, Writer
from blazarr.storage.chatter import Chatter
from blazarr.storage.local_tree import Deletion, entries, files_below, is_in_use, is_temporary

if TYPE_CHECKING:
    from pathlib import Path

_NOT_THERE = (FileNotFoundError, NotADirectoryError)
# Bounds the room for checking a group of files; a longer one is read on its own.
_LONGEST_SHARE = 128 << 10
# From so many keys on, a sample is looked for first. The stride keeps it small beside a short list.
_FEW_KEYS = 8
_SAMPLE_SIZE = 4
_LEAST_STRIDE = 16


def stands_for_url(path: str | os.PathLike[str]) -> bool:
    """As cloudpathlib's paths do. Their local path is a cache, which is neither complete nor uploaded."""
    return not isinstance(path, str) and bool(re.match(r"(?!file:|local:)\w[\w+.-]+://", str(path)))


def absolute(path: str | os.PathLike[str], argument: str) -> str:
    """A path that no later `chdir` changes, with `/` between its parts."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument!r} must be a string or a Path, not {type(path).__name__}")
    if stands_for_url(path):
        raise TypeError(f"{argument!r} ({type(path).__name__}) is not a local path; give its URL as a string")
    if not isinstance(os, ModuleType):  # Its descriptors would be taken for those of real files.
        raise StorageError(f"cannot use {path} on a faked filesystem; use a dict or a real temporary folder")
    text = os.path.expanduser(os.fsdecode(path))
    # `abspath` would drop "link/.." without following the link.
    return (os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)).replace(os.sep, "/")


class LocalStore(Store):
    """Keeps each object as a file below the directory `root`, which is made at the first write."""

    reads_freely = True
    lists_by_folder = True
    deleted_together = 64

    def __init__(self, root: str | os.PathLike[str], *, read_only: bool = False) -> None:
        self._folder = absolute(root, "root").rstrip("/") + "/"
        self.read_only = read_only

    @property
    def root(self) -> Path:
        from pathlib import Path

        return Path(self._folder)

    def url(self, key: str = "") -> str:
        url = f"file://{self._folder}{key}"
        # On Windows, a drive with no slash means the current folder.
        return url if url[len("file://C") :] == ":/" else url.removesuffix("/")

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        return files.open_file(self._folder + key)

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        return self._get_each((key,), limit, NO_ROOM)[0]

    def get_many(
        self, keys: Sequence[str], limit: int | None = None, room: memoryview = NO_ROOM
    ) -> Sequence[Buffer | None]:
        if not self._seem_absent(keys):
            return self._get_present(keys, limit, room)
        absent = self.known_absent(keys)
        rest = list(filterfalse(absent.__contains__, keys))
        found = self._get_present(rest, limit, room[: len(room) // len(keys) * len(rest)]) if rest else []

        def spread(items: Iterable[Any], gap: Any) -> list[Any]:
            return list(map(dict(zip(rest, items, strict=True)).get, keys, repeat(gap)))

        if isinstance(found, Packed):
            return Packed(room, spread(found.lengths, ABSENT), spread(found.starts, 0))
        return spread(found, None)

    def _seem_absent(self, keys: Sequence[str]) -> bool:
        """Whether half are, by a sample. Opening them is slow, and a ring leaves that to a kernel thread."""
        if len(keys) < _FEW_KEYS:
            return False
        # An odd stride does not keep to one face of the grid.
        sample = keys[:: max(len(keys) // _SAMPLE_SIZE, _LEAST_STRIDE) | 1]
        return 2 * sum(map(os.access, map(self._folder.__add__, sample), repeat(os.F_OK))) <= len(sample)

    def known_absent(self, keys: Sequence[str]) -> set[str]:
        with Chatter(len(keys), 0):
            return files.absent_among(self._folder, keys)

    def _get_present(
        self, keys: Sequence[str], limit: int | None, room: memoryview
    ) -> Sequence[Buffer | None]:
        """`get_many`, for keys of which most are there."""
        by_ring = len(room) >= len(keys) >= ring.LEAST_FILES
        lengths = ring.read_files(self._folder, keys, room) if by_ring else None
        if lengths is None:
            with Chatter(len(keys), len(room)):
                return self._get_each(keys, limit, room)
        share = len(room) // len(keys)
        longest = share if limit is None else min(share, limit)
        found = Packed(room, lengths, range(0, share * len(keys), share))
        if max(lengths) <= longest:
            return found
        return [data if n <= longest else self.get(key, limit) for key, data, n in zip(keys, found, lengths)]  # noqa: B905

    def _plan_ranges_quickly(
        self, readers: Sequence[Reader], starts: list[int], lengths: list[int]
    ) -> Callable[[memoryview], bool]:
        return ranges.plan(self._folder, list(map(attrgetter("fd"), readers)), starts, lengths)

    def _get_each(self, keys: Sequence[str], limit: int | None, room: memoryview) -> Sequence[Buffer | None]:
        folder = self._folder
        found: list[Buffer | None] = []
        used, spare = 0, min(len(room), files.CALL_BYTES)
        series = disk.Series(len(keys), lambda at: disk.ask_for_files(folder, keys[at + 1 :]))
        for place, key in enumerate(keys):
            try:
                fd = files.despite_renames(os.open, folder + key, files.READ_FLAGS)
            except _NOT_THERE:
                found.append(None)
                continue
            try:
                size = os.lseek(fd, 0, os.SEEK_END)
                if limit is not None and size > limit:
                    size = limit + 1
                if 0 < size <= spare and series.read(place, fd, (out := room[used : used + size],), 0, size):
                    found.append(out)
                    used, spare = used + size, spare - size
                else:
                    found.append(files.read(fd, 0, size))
            except (OSError, MemoryError, OverflowError) as error:
                if not os.path.isdir(folder + key):
                    error.add_note(f"while reading {folder}{key}")
                    raise
                found.append(None)
            finally:
                os.close(fd)
        lengths = lengths_of(found) if used else []
        return Packed(room, lengths) if used and used == sum(lengths) + lengths.count(ABSENT) else found

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        return local_writer.begin(self._folder + key, settings, head)

    def stalls(self, key: str, settings: Settings) -> bool:
        # A filesystem flushes a file that replaces another, and frees the other's blocks.
        return settings.durable or os.access(self._folder + key, os.F_OK)

    def is_idle(self, key: str) -> bool:
        return not files.mode_of(files.partial_of(self._folder + key))

    def put_first(self, chunks: Mapping[str, Pieces], settings: Settings) -> list[str]:
        if not (chunks and local_batch.suits(settings) and local_batch.can_link(self._folder)):
            return []
        return new_folders.add(self._folder, chunks)

    def put_together(
        self,
        objects: Mapping[str, Pieces | None],
        settings: Settings,
        expected: Contents,
        may_replace: Callable[[], bool] | None = None,
    ) -> list[str]:
        if not local_batch.suits(settings):
            return []
        small = [key for key, new in objects.items() if new is not None and local_batch.is_small(new)]
        done: list[str] = []

        def unchanged(keys: list[str], count: int) -> bool:
            checked = [key for key in keys[:count] if key in expected]
            return (not may_replace or may_replace()) and (not checked or self._still_hold(checked, expected))

        def in_batches(keys: list[str], store: Callable[..., int]) -> list[str]:
            """Returns the keys that are left."""
            while keys:
                paths, contents = [self._folder + key for key in keys], list(map(objects.get, keys))
                if not (count := store(paths, contents, partial(unchanged, keys))):
                    break
                done.extend(keys[:count])
                keys = keys[count:]
            return keys

        if local_batch.can_link(self._folder):
            emptied = [key for key, new in objects.items() if new is None]
            in_batches(emptied, lambda paths, _, may_remove: local_batch.remove(paths, may_remove))
            if all(expected.get(key) is None for key in small):
                small = in_batches(small, lambda paths, contents, _: local_batch.add(paths, contents))
        in_batches(small, local_batch.replace)
        return done

    def _still_hold(self, keys: list[str], expected: Contents) -> bool:
        contents = [expected[key] for key in keys]
        longest = max(map(len, filter(None, contents)), default=1)
        room = bytearray(min(longest, _LONGEST_SHARE) * len(keys))
        return all(map(same_bytes, self.get_many(keys, longest, memoryview(room)), contents))

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        for key, entry in files_below(self._folder + prefix):
            if not is_temporary(entry):
                try:
                    size = files.despite_renames(os.stat, entry.path).st_size
                except FileNotFoundError:
                    continue
                yield key, size

    def children(self, prefix: str) -> Iterator[str]:
        names = (entry.name for entry in entries(self._folder + prefix) if not is_temporary(entry))
        return map(spelling.as_listed, names)

    def _require_reachable(self, path: str) -> None:
        spelling.require_reachable(self._folder, path)

    def leftovers(self, prefix: str = "") -> Iterator[str]:
        """The temporary files and folders below `prefix` that no writer has locked, relative to `prefix`."""
        for key, entry in files_below(self._folder + prefix):
            if is_temporary(entry) and not is_in_use(entry):
                yield key

    def delete_many(self, keys: Sequence[str], settings: Settings) -> None:
        for start in range(0, len(keys), self.deleted_together):
            some = keys[start : start + self.deleted_together]
            done = set(self.put_together(dict.fromkeys(some), settings, {}))
            super().delete_many([key for key in some if key not in done], settings)

    def delete_below(self, prefix: str, settings: Settings) -> None:
        if prefix and files.is_link(self._folder + prefix):
            self.delete(prefix, settings)
        else:
            Deletion(self, self._folder, settings).run(prefix)
