"""Read-only objects on a web server."""

from __future__ import annotations

import functools
import math
import os
import re
import tempfile
import urllib.request
from collections.abc import Hashable, Mapping
from contextlib import nullcontext, suppress
from email.utils import mktime_tz, parsedate_tz
from numbers import Real
from typing import IO, Any, NoReturn, Self, TypeAlias
from urllib.parse import SplitResult, quote, unquote, urlsplit

import urllib3
from urllib3.response import BaseHTTPResponse

from blazarr.buffers import Buffer
from blazarr.cancellation import sleep
from blazarr.config import Settings
from blazarr.errors import ReadOnlyError, StorageError
from blazarr.format.documents import WEB_PAGE_HINT
from blazarr.green import lock_for_io
from blazarr.storage import http_direct, remote
from blazarr.storage.base import Missing, Reader, Store, Unlistable
from blazarr.storage.listing import join
from blazarr.storage.remote import PIECE, WHOLE, Forbidden, RemoteReader, Span, Stamp

_OPTIONS = ("headers", "timeout", "attempts", "forbidden_as_missing")
_CREDENTIALS = ("authorization", "cookie")
_UNENCODED = {"Accept-Encoding": "identity"}
# What servers give as the Content-Encoding of bytes that they have not encoded.
_NO_ENCODING = ("", "identity", "aws-chunked", "binary", "none", "utf-8", "utf8")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")
_KEPT_IN_MEMORY = 16 << 20
_LARGEST_DECODED = 2 << 30
_LONGEST_RETRY_AFTER = 30

Response: TypeAlias = BaseHTTPResponse | http_direct.Response


@functools.cache
def _pool(process: int, proxy: str | None) -> urllib3.PoolManager:
    """One for each process, since a forked child must not speak on its parent's connections."""
    if proxy is None:
        return urllib3.PoolManager(maxsize=http_direct.CONNECTIONS)
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=http_direct.CONNECTIONS)


def _proxy_for(url: SplitResult) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    is_local = url.hostname in ("localhost", "127.0.0.1", "::1")
    # `no_proxy` may name a host with its port or without.
    names = url.hostname or "", url.netloc.rpartition("@")[2]
    if not proxy or is_local or any(map(urllib.request.proxy_bypass, names)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


class HTTPStore(Store):
    read_only = True
    remote = True

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        options = dict(options or {})
        options |= options.pop("client_kwargs", None) or {}  # As fsspec spells it.
        options = {name: value for name, value in options.items() if value is not None}
        if unknown := options.keys() - {*_OPTIONS, "asynchronous", "trust_env"}:
            raise TypeError(
                f"unknown storage option {min(unknown)!r} for HTTP; they are {', '.join(_OPTIONS)}"
            )
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if not host:
            raise ValueError(f"the URL {remote.scrub(url)!r} names no host")
        self._base = f"{parts.scheme}://{host}{parts.path}".rstrip("/")
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = dict(options.get("headers") or {})
        if login:
            self._headers |= urllib3.make_headers(basic_auth=unquote(login))
        for name, value in self._headers.items():
            if not isinstance(value, str) or re.search(r"[\r\n\0\u0100-\U0010ffff]", value):
                raise ValueError(f"the value of the header {name!r} must be a string on one line, in Latin-1")
        for name in options.keys() & {"attempts", "timeout"}:
            if not (isinstance(number := options[name], Real) and float(number) > 0):
                raise ValueError(f"the storage option {name!r} must be a positive number, not {number!r}")
        self._timeout = float(options.get("timeout", 60))
        self._attempts = math.ceil(options.get("attempts", remote.ATTEMPTS))
        self._forbidden_as_missing = remote.is_on(options.get("forbidden_as_missing"))
        trusts_environment = remote.is_on(options.get("trust_env", True))
        self._proxy = _proxy_for(parts) if trusts_environment else None
        # Either can choose the data. Credentials are left out, since they change while a copy is unfinished.
        chosen_by = parts.query + "".join(
            f"\n{name}: {value}"
            for name, value in sorted(self._headers.items())
            if name.lower() not in _CREDENTIALS
        )
        self._name = f"{remote.fingerprint(chosen_by)}::{self._base}" if chosen_by else self._base
        # One stray "%" would make urllib3 quote every other, those of the key included.
        with suppress(ValueError):
            self._base = urllib3.util.parse_url(self._base).url
        self._redirects = urllib3.Retry(
            total=None, connect=False, read=False, other=0, redirect=10, respect_retry_after_header=False,
            remove_headers_on_redirect=list(self._headers),
        )  # fmt: skip
        route = http_direct.route_to(self._base + self._query, self._headers | _UNENCODED, self._timeout)
        self._route = None if self._proxy else route
        # Learnt from the server's answers.
        self._serves_ranges = self._serves_suffixes = True

    def url(self, key: str = "") -> str:
        return join(self._name, key)

    def _request(self, key: str, span: Span) -> Response:
        byte_range = None if span == WHOLE else remote.range_header(span)
        if self._route and (response := self._route.get(quote(key), byte_range)):
            return response
        try:
            return _pool(os.getpid(), self._proxy).urlopen(
                "GET",
                f"{self._base}/{quote(key)}{self._query}",
                headers=self._headers | _UNENCODED | ({"Range": byte_range} if byte_range else {}),
                retries=self._redirects,
                timeout=self._timeout,  # Of silence: a slow body may take as long as it needs.
                preload_content=False,
            )
        except ValueError as error:  # urllib3 lets that of a malformed redirect through.
            raise urllib3.exceptions.LocationValueError(str(error)) from None

    def open(self, key: str, version: Hashable | None = None) -> Reader:
        return _HTTPReader(self, key, version)

    def get(self, key: str, limit: int | None = None) -> Buffer | None:
        try:
            with _HTTPReader(self, key, None, limit) as reader:
                return reader.read_all()
        except Missing:
            return None

    def with_read_only(self, read_only: bool = False) -> Self:
        if not read_only:
            self._refuse_write()
        return self

    def begin(self, key: str, settings: Settings, head: int = 0) -> NoReturn:
        self._refuse_write()

    def _refuse_write(self) -> NoReturn:
        raise ReadOnlyError(f"{self.url()} is read-only, as every HTTP store is")

    def walk(self, prefix: str) -> NoReturn:
        raise Unlistable(
            f"cannot list {self.url(prefix)}: HTTP has no listing. Open members by name, or consolidate the "
            "group's metadata"
        )

    children = walk


class _Again(Exception):
    """A failure that may pass."""


class _OtherWay(Exception):
    """The server cannot answer this kind of range."""


def _seconds(date: str | None) -> float:
    parsed = parsedate_tz(date)
    return mktime_tz(parsed) if parsed else float("nan")


def _retry_after(response: Response) -> float:
    """In seconds. A date is by the server's clock."""
    asked = response.headers.get("retry-after", "")
    return int(asked) if asked.isdecimal() else _seconds(asked) - _seconds(response.headers.get("date"))


def _stamp(response: Response, size: int) -> Stamp:
    etag, modified = response.headers.get("etag"), response.headers.get("last-modified")
    if etag and not etag.startswith("W/"):
        return Stamp(size, etag, True)
    # A date names one version only once its second has passed.
    return Stamp(size, (etag, modified), _seconds(response.headers.get("date")) - _seconds(modified) >= 2)


def _is_part(response: Response) -> bool:
    """Some servers send a range with the status 200."""
    found = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    return found is not None and int(found[2]) + 1 - int(found[1]) < int(found[3])


def _encoding(response: Response) -> str:
    names = (name.strip() for name in response.headers.get("content-encoding", "").lower().split(","))
    return ",".join(name for name in names if name not in _NO_ENCODING)


class _HTTPReader(RemoteReader):
    def __init__(
        self, store: HTTPStore, key: str, version: Hashable | None, limit: int | None = None
    ) -> None:
        super().__init__(key, version)
        self._store, self._limit = store, limit
        # All of the object, where the server sent that for a range.
        self._copy: IO[bytes] | None = None
        self._copying = lock_for_io()

    def _needs_witness(self) -> bool:
        return self._copy is None and self.version is None

    def _probe(self) -> None:
        self._fetch((0, 1), None)  # Not HEAD, which signed URLs and some servers refuse.

    def _fetch(self, span: Span, out: memoryview | None) -> Buffer:
        store = self._store
        if span[0] < 0 and not store._serves_suffixes:
            return self._fetch(self._bounds(span), out) if self.size else b""
        # One download serves all the threads, if it will be of the whole object.
        with nullcontext() if store._serves_ranges else self._copying:
            if self._copy is not None:
                return self._from_copy(span)
            try:
                return self._retried(span, span, out)
            except _OtherWay:
                if span[0] >= 0:
                    return self._retried(WHOLE, span, out)
        store._serves_suffixes = False
        return self._fetch(span, out)

    def _retried(self, asked: Span, wanted: Span, out: memoryview | None) -> Buffer:
        store = self._store
        for _ in remote.attempts(store._attempts):
            response = None
            try:
                response = store._request(self.key, asked)
                return self._receive(response, asked, wanted, out)
            except (_Again, urllib3.exceptions.HTTPError) as error:
                secrets = remote.secrets_in({"headers": store._headers, "token": store._query})
                cause = remote.scrub(str(error), secrets)
                if "CERTIFICATE_VERIFY" in cause:
                    cause += ". To trust another authority, name its certificate's file in SSL_CERT_FILE"
                    break
                if isinstance(error, urllib3.exceptions.LocationValueError):
                    break
            finally:
                if response is not None:
                    _finish(response)
        else:
            cause += f" ({store._attempts} attempts)"
        # Out here, so that the error does not carry the URL with its query as its context.
        raise self._error(cause)

    def _receive(self, response: Response, asked: Span, wanted: Span, out: memoryview | None) -> Buffer:
        status = response.status
        if status == 200 and not _is_part(response):
            return self._receive_whole(response, wanted)
        if status in (200, 206):
            return self._receive_range(response, asked, out)
        if status in (404, 410) or (status == 403 and self._store._forbidden_as_missing):
            raise self._absent()
        if status == 416 and self.stamp is None and asked[0] > 0 and asked[0] >= self.size:
            return b""  # The range starts past the end.
        # Otherwise the object has changed, or the range was taken from its encoding: all of it tells which.
        if status in (400, 416, 501) and asked != WHOLE:
            raise _OtherWay
        answer = remote.scrub(f"the server answered {status} {response.reason}")
        if status in (408, 429) or status >= 500:
            if (pause := _retry_after(response)) > 0:
                sleep(min(pause, _LONGEST_RETRY_AFTER))
            raise _Again(answer)
        hint = f". {remote.FORBIDDEN_HINT}" if status == 403 else ""
        raise self._error(answer + hint, Forbidden if status in (401, 403) else StorageError)

    def _receive_range(self, response: Response, span: Span, out: memoryview | None) -> Buffer:
        found = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
        # A range of an encoded object is a range of the encoding.
        if not found or _encoding(response):
            raise self._wrong_part(span)
        first, last, size = map(int, found.groups())
        if (first, last + 1) != slice(*span).indices(size)[:2]:
            raise self._wrong_part(span)
        self._pin(_stamp(response, size))
        data = response.read() if out is None else remote.fill(out, response.stream(PIECE))
        if len(data) != last + 1 - first:
            raise _Again(f"the server sent {len(data)} bytes of {last + 1 - first}")
        return data

    def _wrong_part(self, span: Span) -> Exception:
        return self._error("the server sent a part when asked for all") if span == WHOLE else _OtherWay()

    def _error(self, cause: str, kind: type[StorageError] = StorageError) -> StorageError:
        return kind(f"cannot read {self._store.url(self.key)}: {cause}")

    def _receive_whole(self, response: Response, span: Span) -> Buffer:
        encoding, length = _encoding(response), getattr(response, "length_remaining", None)
        if encoding and not set(encoding.split(",")) <= set(BaseHTTPResponse.CONTENT_DECODERS):
            raise self._error(f"its Content-Encoding {encoding!r} is not supported")
        # Not refused, since some servers mark every file so.
        if response.headers.get("content-type", "").lower().startswith("text/html"):
            self._store.suspicion = f". The server has marked answers as web pages. {WEB_PAGE_HINT}"
        most = math.inf if self._limit is None else self._limit
        if span == WHOLE and not encoding and length is not None and length <= most:
            self._pin(_stamp(response, length))
            return response.read()
        copy = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        try:
            for piece in response.stream(PIECE, decode_content=bool(encoding)):
                copy.write(piece)
                if copy.tell() > most:
                    break
                if encoding and copy.tell() > _LARGEST_DECODED:
                    raise self._error(f"its {encoding} encoding holds over 2 GiB")
            self._pin(_stamp(response, copy.tell()))
        except BaseException:
            copy.close()
            raise
        if span != WHOLE:
            self._store._serves_ranges = False
        with self._copying:
            self.close()
            self._copy = copy
            return self._from_copy(span if self._limit is None else (0, self._limit + 1))

    def _from_copy(self, span: Span) -> bytes:
        start, stop = self._bounds(span)
        with self._copying:
            assert self._copy is not None
            self._copy.seek(start)
            return self._copy.read(stop - start)

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()


def _finish(response: Response) -> None:
    """Keep the connection for the next request, unless much of the body is still to come."""
    if isinstance(response, http_direct.Response):
        response.finish()
        return
    left = getattr(response, "length_remaining", None)
    # After a provisional answer, such as 103, the real one would pass for that of the next request.
    if response.status >= 200 and left is not None and left <= PIECE and not _encoding(response):
        response.drain_conn()
    else:
        response.close()
    response.release_conn()
