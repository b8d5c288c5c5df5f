"""Requests to a bucket through obstore, with its answers and errors in plain forms."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from blazarr.buffers import Buffer
from blazarr.storage.cloud_options import arguments_of, bucket_of
from blazarr.storage.remote import PIECE, WHOLE, Span, Stamp, fill

PART_BYTES = 8 << 20
_PARTS_IN_FLIGHT = 3
# The key of an object's user metadata that lists its latest conditional writes.
HISTORY = "blazarrwrites"

_STATUS_OF_ERROR = {
    "FileNotFoundError": 404, "PreconditionError": 412, "AlreadyExistsError": 412,
    "PermissionDeniedError": 403, "UnauthenticatedError": 401, "NotImplementedError": 501,
}  # fmt: skip
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
# Any other code tells of bad credentials or of an object that is there. An answer to HEAD has none.
_PLAIN_REFUSALS = ("", "403", "Forbidden", "AccessDenied", "AuthorizationPermissionMismatch")
_CUT_BODY = re.compile(r"Generic \w+ error: HTTP error: request or response body error")


class Failure(NamedTuple):
    """Why a request failed. Its text may hold secrets."""

    status: int | None
    code: str
    text: str
    # The request was certainly sent only once.
    sent_once: bool
    region: str | None
    # The answer to a read or a listing broke off, and the client does not ask again by itself.
    broke_off: bool
    # Otherwise it may be that of a request for credentials, whose 404 says nothing of the object.
    is_of_object: bool

    @property
    def is_absence(self) -> bool:
        return self.is_of_object and self.status == 404 and self.code not in _NO_BUCKET

    @property
    def may_hide_absence(self) -> bool:
        """A bucket that may not be listed answers so for an absent key."""
        return self.is_of_object and self.status == 403 and self.code in _PLAIN_REFUSALS

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status in (408, 409, 429, 500, 502, 503, 504)


class Answer(NamedTuple):
    # Its tag is (ETag, version id).
    stamp: Stamp
    history: str
    read: Callable[[], Buffer]
    pieces: Callable[[], Iterable[Buffer]]


class Upload(Protocol):
    def write(self, data: bytes) -> object: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...


class Client(Protocol):
    def get(self, key: str, span: Span | None, etag: str | None) -> Answer:
        """Without a span, only the stamp and the history."""

    def get_whole(self, key: str, limit: int | None) -> Buffer:
        """As `Store.get`. One request sees one version, so it needs no stamp, which is slow to make."""

    def put(self, key: str, buffers: Sequence[Buffer], over: Stamp | None = None, history: str = "") -> None:
        """With a history, only if the object is still `over`, or still absent."""

    def upload(self, key: str) -> Upload: ...
    def delete(self, keys: Sequence[str]) -> None: ...
    def walk(self, prefix: str) -> Iterator[tuple[str, int]]: ...
    def children(self, prefix: str) -> list[str]: ...
    def explain(self, error: Exception) -> Failure: ...


def cloud_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}


class ObstoreClient:
    def __init__(self, store: Any, *, ours: bool) -> None:
        self.store = store
        self.kind = type(store).__name__
        self._environment = cloud_environment() if ours else None
        self._patient: Any = None

    def _uploader(self, size: int) -> Any:
        """obstore's read timeout runs from the start of an upload, so large ones go without it."""
        if size <= PIECE or self._environment is None:
            return self.store
        if self._patient is None:
            arguments = arguments_of(self.store)
            options = arguments["client_options"]
            # A new store reads the environment again, and must not end up at another server.
            if options.get("timeout") == "1d" and self._environment == cloud_environment():
                options.pop("read_timeout", None)
                options["timeout"] = "6h"
                self._patient = type(self.store)(**arguments)
            else:
                self._patient = self.store
        return self._patient

    def get(self, key: str, span: Span | None, etag: str | None) -> Answer:
        options: dict[str, Any] = {"if_match": etag} if etag else {}
        if span is None:
            options["head"] = True
        elif span != WHOLE:
            options["range"] = {"suffix": -span[0]} if span[0] < 0 else span
        result = self.store.get(key, options=options)
        meta = result.meta
        tag = meta["e_tag"], meta["version"] if self.kind == "GCSStore" else None
        stamp = Stamp(meta["size"], tag, bool(tag[0]) and not tag[0].startswith("W/"))
        history = result.attributes.get(HISTORY, "")
        return Answer(stamp, history, lambda: memoryview(result.bytes()), lambda: result.stream(PIECE))

    def get_whole(self, key: str, limit: int | None) -> Buffer:
        result = self.store.get(key)
        if limit is not None and result.range[1] > limit:
            return fill(memoryview(bytearray(limit + 1)), result.stream(PIECE))
        return memoryview(result.bytes())

    def put(self, key: str, buffers: Sequence[Buffer], over: Stamp | None = None, history: str = "") -> None:
        size = sum(map(len, buffers))
        # A memory store would keep the caller's buffers; and each buffer costs a system call to send.
        if self.kind == "MemoryStore" or size < len(buffers) * 16384:
            buffers = [b"".join(buffers)]
        options: dict[str, Any] = {}
        if history:
            names = zip(("e_tag", "version"), over.tag, strict=True) if over else ()
            options["mode"] = {name: value for name, value in names if value} if over else "create"
            options["attributes"] = {HISTORY: history}
        self._uploader(size).put(key, list(buffers), use_multipart=False, **options)

    def upload(self, key: str) -> Upload:
        return _Multipart(self._uploader(PART_BYTES), key)

    def delete(self, keys: Sequence[str]) -> None:
        self.store.delete(list(keys))

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        for batch in self.store.list(prefix or None, chunk_size=1000):
            yield from ((meta["path"], meta["size"]) for meta in batch)

    def children(self, prefix: str) -> list[str]:
        level = self.store.list_with_delimiter(prefix or None)
        return [*level["common_prefixes"], *(meta["path"] for meta in level["objects"])]

    def explain(self, error: Exception) -> Failure:
        text = str(error).partition("\n\nDebug source")[0]

        def find(pattern: str) -> str | None:
            return found[1] if (found := re.search(pattern, text, re.DOTALL)) else None

        usual = _STATUS_OF_ERROR.get(type(error).__name__)
        number = "301" if "redirect without LOCATION" in text else find(r"non-2xx status code: (\d{3})")
        status = int(number) if number else usual
        code = find("<Code>(.*?)</Code>") or ""
        # After a retry, the count stands between the time and the dash.
        sent_once = self.kind == "MemoryStore" or bool(find(r" in ([\d.]+\S?s) - "))
        region = find("<Region>(.*?)</Region>")
        # obstore gives up on a cut object if it has been replaced since. A stall has had its time already.
        is_cut = bool(_CUT_BODY.fullmatch(text)) and "kind: Timeout" not in str(error)
        broke_off = is_cut or "Error getting list response body" in text
        is_of_object = usual not in (None, 401)
        if number:
            url = None if is_of_object else find(r"Error performing [A-Z]+ (https?://\S+)")
            server = url if url and self._is_elsewhere(url) else "the server"
            # The rest of the body can quote the request's keys.
            text = f"{server} answered {status} {code} {find('<Message>(.*?)</Message>') or ''}".strip()
        return Failure(status, code, text, sent_once, region, broke_off, is_of_object)

    def _is_elsewhere(self, url: str) -> bool:
        """Whether the URL is not the bucket's, but one for credentials."""
        return bucket_of(getattr(self.store, "config", {})) not in unquote(url)


class _Multipart:
    def __init__(self, store: Any, key: str) -> None:
        self._file = sys.modules["obstore"].open_writer(
            store, key, buffer_size=PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT
        )
        self.write, self.close = self._file.write, self._file.close
        self._process = os.getpid()

    def abort(self) -> None:
        if self._process == os.getpid():
            # Only an exception makes it abort. The error that brought us here is the one to report.
            with suppress(Exception):
                self._file.__exit__(InterruptedError, InterruptedError(), None)
