"""Objects in S3, Google Cloud Storage or Azure Blob Storage.

A read-modify-write ends in a conditional put:

1. Take this process's lock on the key, so that its own threads never conflict.
2. Read the old object, with its ETag and its history: the marks of its latest conditional writes.
3. Put the new one if the ETag is unchanged, with a new random mark added to the history.
4. If the only attempt was refused, another writer came between: the caller starts again.
5. If the outcome is unknown, fetch the history. With our mark in it, the put landed. With the old ETag still
   there, it has not: send it again. With another mark after the one we built on, it never will.
6. Otherwise the history was lost to a plain put, or has moved on, and the outcome stays uncertain.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import IO, Any, Self

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import remote
from blazarr.storage.base import Conflict, Missing, Reader, Store, Writer
from blazarr.storage.bucket import Bucket, Failed
from blazarr.storage.cloud_client import Client, Failure, Upload
from blazarr.storage.cloud_options import store_arguments
from blazarr.storage.listing import below, join
from blazarr.storage.locks import ObjectLock
from blazarr.storage.remote import WHOLE, RemoteReader, Span, Stamp

# More than this is sent in parts, where the write has no condition.
_HELD_BYTES = 8 << 20
# The same for an object known to be no larger: parts cost two more round trips.
_ONE_PUT_BYTES = 64 << 20
_CONDITIONAL_PUT_BYTES = 5000 << 20
_FEED_BYTES = 1 << 20
_HISTORY_LENGTH = 48
_DELETES_IN_FLIGHT, _DELETES_QUEUED = 16, 1000


class ObjectStore(Store):
    """Keeps objects in an obstore `store`, with that store's own timeouts and retries.

    `forbidden_as_missing` takes a 403 for an absent object, as a bucket that may not be listed means it.
    """

    remote = True
    lists_by_folder = keeps_folder_marks = True
    # Below the bucket's own prefix.
    _folder = ""

    def __init__(self, store: Any, *, read_only: bool = False, forbidden_as_missing: bool = False) -> None:
        if not (isinstance(store, Bucket) or hasattr(store, "list_with_delimiter")):
            raise TypeError(f"store must be an obstore store, not {type(store).__name__}")
        self._bucket = store if isinstance(store, Bucket) else Bucket(store)
        self._forbidden_as_missing = forbidden_as_missing
        self.read_only = read_only
        # A delete takes no condition.
        self.removes_safely = not self._bucket.conditional

    @classmethod
    def from_url(
        cls, url: str, storage_options: Mapping[str, Any] | None = None, read_only: bool = False
    ) -> Self:
        """The store at an `s3://`, `gs://` or `az://` URL."""
        options = dict(storage_options or {})
        forbidden_as_missing = remote.is_on(options.pop("forbidden_as_missing", False))
        kind, arguments = store_arguments(url, options)
        # The folders of a bucket share a client, or each would keep its own connections open. Without a
        # prefix, obstore would take that of the credentials.
        folder = None if hasattr(arguments.get("credential_provider"), "prefix") else arguments.pop("prefix")
        bucket = Bucket.shared(kind, arguments)
        store = cls(bucket, read_only=read_only, forbidden_as_missing=forbidden_as_missing)
        store._folder = folder or ""
        return store

    @property
    def store(self) -> Any:
        """The obstore store."""
        return self._bucket.store_at(self._folder)

    def _path(self, key: str) -> str:
        return join(self._folder, key)

    def url(self, key: str = "") -> str:
        return join(self._bucket.name, self._path(key))

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        return _ObjectReader(self, key, version)

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        path = self._path(key)
        try:
            return self._bucket.call(lambda client: client.get_whole(path, limit))
        except Failed as failed:
            failure = failed.failure
        if self._means_absent(failure):
            return None
        raise self._bucket.error("read", path, failure)

    def _means_absent(self, failure: Failure) -> bool:
        return failure.is_absence or (failure.may_hide_absence and self._forbidden_as_missing)

    def begin(self, key: str, settings: Settings, head: int = 0) -> Writer:
        return _ObjectWriter(self, key, head)

    def put(self, key: str, buffers: Sequence[Buffer], settings: Settings) -> None:
        if sum(map(len, buffers)) > _ONE_PUT_BYTES:
            super().put(key, buffers, settings)
            return
        path, lock = self._path(key), ObjectLock(self.url(key))
        try:
            lock.acquire()
            self._bucket.run("write", path, lambda client: client.put(path, buffers))
            lock.release()
        finally:
            lock.release()

    def _delete(self, keys: Sequence[str]) -> None:
        paths = list(map(self._path, keys))
        try:
            self._bucket.call(lambda client: client.delete(paths))
        except Failed as failed:
            if not failed.failure.is_absence:
                raise self._bucket.error("delete", paths[0], failed.failure) from None
            if len(keys) > 1:
                self._delete_singly(keys)

    def _delete_singly(self, keys: Sequence[str]) -> None:
        """A delete of many may stop at an absent key, such as one whose first request did land."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_DELETES_IN_FLIGHT, "blazarr-delete") as threads:
            for start in range(0, len(keys), _DELETES_QUEUED):
                singles = [[key] for key in keys[start : start + _DELETES_QUEUED]]
                try:
                    done = threads.map(self._delete, singles)
                except RuntimeError:  # no thread to be had, as when Python exits
                    done = map(self._delete, singles)
                list(done)

    def _clear(self, keys: Sequence[str], settings: Settings) -> None:
        self._delete(keys)

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        path = self._path(prefix)
        sizes = self._bucket.run("list", path, lambda client: dict(client.walk(path)))
        # Consoles mark a folder with an empty object.
        folders = {key.rpartition("/")[0] for key in sizes}
        objects = (key for key, size in sizes.items() if size or key not in folders)
        return ((name, sizes[join(path, name)]) for name in below(objects, path))

    def children(self, prefix: str) -> Iterator[str]:
        path = self._path(prefix)
        keys = self._bucket.run("list", path, lambda client: client.children(path))
        return below(dict.fromkeys(keys), path)


class _ObjectReader(RemoteReader):
    def __init__(self, store: ObjectStore, key: str, version: Hashable | None) -> None:
        super().__init__(key, version)
        self._store, self._path = store, store._path(key)
        self.history: str | None = None
        self.absent = False

    def _probe(self) -> None:
        self._request(None, None)

    def _fetch(self, span: Span, out: memoryview | None) -> Buffer:
        if span[0] < 0 and self._store._bucket.kind == "AzureStore":  # It has no suffix ranges.
            return self._request(self._bounds(span), out) if self.size else b""
        return self._request(span, out)

    def _request(self, span: Span | None, out: memoryview | None) -> Buffer:
        def receive(client: Client) -> Buffer:
            answer = client.get(
                self._path, span, self.stamp.tag[0] if self.stamp and self.stamp.trusted else None
            )
            self._pin(answer.stamp)
            self.history = answer.history
            if span is None:
                return b""
            return answer.read() if out is None else remote.fill(out, answer.pieces())

        if self.absent:
            raise Missing(self.key)
        try:
            return self._store._bucket.call(receive)
        except Failed as failed:
            failure = failed.failure
        if self._store._means_absent(failure):
            self.absent = self.stamp is None
            raise self._absent()
        if failure.status == 412:
            raise Conflict(self.key)
        # Each backend has its own error for a range that starts past the end.
        if span not in (None, WHOLE) and (failure.status == 416 or "range" in failure.text.lower()):
            self._probe()
            if span and len(range(*self._bounds(span))) == 0:
                return b""
        raise self._store._bucket.error("read", self._path, failure)


class _PartsDropped(Conflict, StorageError):
    """Azure drops an object's uploaded parts when any writer stores it. Not every caller can start again."""


class _ObjectWriter(Writer):
    def __init__(self, store: ObjectStore, key: str, head: int) -> None:
        self._store, self._bucket, self._key, self._head = store, store._bucket, key, head
        self._path = store._path(key)
        self._held: list[Buffer] = []
        self._size, self._most_held = head, _HELD_BYTES
        self._old: _ObjectReader | None = None
        self._lock = ObjectLock(store.url(key))
        self._upload: Upload | None = None
        self._spool: IO[bytes] | None = None

    @property
    def _is_conditional(self) -> bool:
        return self._old is not None and self._bucket.conditional

    def previous(self) -> Reader:
        self._lock.acquire()
        self._old = _ObjectReader(self._store, self._key, None)
        return self._old

    def expect(self, nbytes: int) -> None:
        if nbytes <= _ONE_PUT_BYTES:
            self._most_held = 2 * _ONE_PUT_BYTES

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._size += sum(map(len, buffers))
        if self._is_conditional and self._size > _CONDITIONAL_PUT_BYTES:
            raise StorageError(
                f"cannot update part of {self._store.url(self._key)}: a conditional put holds at most "
                "5,000 MiB. Write all of the chunk or shard at once, or use smaller ones"
            )
        if self._is_conditional or self._size <= self._most_held:
            # Only `bytes` cannot change after this call.
            as_they_are = all(type(data) is bytes and len(data) >= remote.PIECE for data in buffers)
            self._held += buffers if as_they_are else [b"".join(buffers)]
            return
        while self._held:
            self._pass_on(self._held.pop(0))
        for buffer in buffers:
            self._pass_on(buffer)

    def _pass_on(self, data: Buffer) -> None:
        if not self._head:
            self._send(data)
            return
        # Parts go in order, and the first bytes come last.
        if self._spool is None:
            import tempfile

            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._spool.write(data)

    def _send(self, data: Buffer) -> None:
        def send(client: Client) -> None:
            self._upload = self._upload or client.upload(self._path)
            for start in range(0, len(data), _FEED_BYTES):
                self._upload.write(bytes(memoryview(data)[start : start + _FEED_BYTES]))

        self._bucket.run("write", self._path, send)

    def commit(self, head: Buffer = b"") -> None:
        if self._spool is not None:
            self._send(head)
            self._spool.seek(0)
            while piece := self._spool.read(_FEED_BYTES):
                self._send(piece)
        self._lock.acquire()
        buffers = [head, *self._held] if len(head) else self._held
        if (upload := self._upload) is not None:
            self._complete(upload)
        elif self._old is not None and self._is_conditional:
            self._put_over(self._old, buffers)
        else:
            self._bucket.run("write", self._path, lambda client: client.put(self._path, buffers))
        self.abort()

    def _complete(self, upload: Upload) -> None:
        try:
            self._bucket.call(lambda client: upload.close())
            self._upload = None
            return
        except Failed as failed:
            failure = failed.failure
        if failure.code == "InvalidBlockList":
            url = self._store.url(self._key)
            raise _PartsDropped(f"cannot write {url}: another writer replaced it during the upload")
        raise self._bucket.error("write", self._path, failure)

    def _look(self, reader: _ObjectReader) -> tuple[Stamp | None, list[str]]:
        """The reader's version, and its history. An object without one is marked by its ETag."""
        try:
            if reader.history is None:
                reader._probe()
        except Missing:
            return None, ["none"]
        return reader.stamp, (reader.history or remote.fingerprint(reader.stamp)).split(".")

    def _put_over(self, old: _ObjectReader, buffers: Sequence[Buffer]) -> None:
        key, mark = self._key, os.urandom(6).hex()
        base, earlier = self._look(old)
        history = ".".join([*earlier, mark][-_HISTORY_LENGTH:])
        for attempt in remote.attempts():
            try:
                self._bucket.call(lambda client: client.put(self._path, buffers, base, history))  # Step 3.
                return
            except Failed as failed:
                failure = failed.failure
            refused = failure.status == 412 or failure.is_absence or failure.code == "BlobAlreadyExists"
            if not (refused or failure.may_pass):
                break
            if refused and failure.sent_once and not attempt:  # Step 4.
                raise Conflict(key)
            now, marks = self._look(_ObjectReader(self._store, key, None))  # Step 5.
            if mark in marks:
                return
            if now != base:
                raise Conflict(key, uncertain=earlier[-1] not in marks[:-1])  # Step 6.
        raise self._bucket.error("update", self._path, failure)

    def remove(self) -> None:
        self._lock.acquire()
        self._store._delete([self._key])
        self.abort()

    def abort(self) -> None:
        upload, self._upload, self._held = self._upload, None, []
        try:
            if upload is not None:
                upload.abort()
            if self._spool is not None:
                self._spool.close()
        finally:
            self._lock.release()
