"""A shortcut for plain answers to GET: urllib3's own work would set the pace of a read of small chunks.

Whatever is unusual, such as a redirect or an encoded body, is left to urllib3, whose errors this raises too.
"""

from __future__ import annotations

import functools
import os
import re
import socket
import ssl
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from typing import NamedTuple

import urllib3
from urllib3.exceptions import ProtocolError

from blazarr.storage.remote import PIECE

CONNECTIONS = 256
_BUFFER_BYTES = 32 << 10
_LONGEST_LINE = 16 << 10
_MOST_HEADERS = 100
_LONGEST_READ = 1 << 30
_USER_AGENT = f"python-urllib3/{getattr(urllib3, '__version__', 2)}"
_PORTS = {"http": 80, "https": 443}
_TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
# Only those that have a body of their own, and need no second request.
_STATUS = re.compile(r"HTTP/1\.([01]) (200|206|[45]\d\d)(?: (.*))?\r\n")
_EARLY_HINTS = b"HTTP/1.1 103"
_HEADER = re.compile(rf"({_TOKEN}):(.*)\r\n")
_CHUNK_HEAD = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?\r\n")


class _Unusual(Exception):
    """The answer is one for urllib3."""


def _as_urllib3(error: Exception) -> ProtocolError:
    return ProtocolError(f"{type(error).__name__}: {error}")


@functools.cache
def _tls(trusted: tuple[str | None, ...]) -> ssl.SSLContext:
    """Shared, since loading the certificates that are `trusted` takes longer than a handshake."""
    context = ssl.create_default_context()
    context.hostname_checks_common_name = False  # as in urllib3
    return context


def _close_all(sockets: list[socket.socket]) -> None:
    while sockets:
        sockets.pop().close()


class _Server:
    """Keeps idle connections, with no lock: popping and appending are atomic."""

    def __init__(self, scheme: str, host: str, port: int) -> None:
        self._is_secure, self._host, self._port = scheme == "https", host.strip("[]"), port
        # Remembered, since each unusual answer costs a request and a connection.
        self.is_unusual = False
        self._idle: list[socket.socket] = []
        weakref.finalize(self, _close_all, self._idle)

    def take(self, timeout: float) -> socket.socket:
        with suppress(IndexError):
            # An idle one has something to read only if the server has hung up.
            while urllib3.util.wait_for_read(connection := self._idle.pop(), 0):
                connection.close()
            if connection.gettimeout() != timeout:
                connection.settimeout(timeout)
            return connection
        connection = socket.create_connection((self._host, self._port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._is_secure:
            context = _tls((os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")))
            connection = context.wrap_socket(connection, server_hostname=self._host.rstrip("."))
        return connection

    def give_back(self, connection: socket.socket) -> None:
        if len(self._idle) < CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()


@functools.lru_cache(10)
def _server(process: int, scheme: str, host: str, port: int) -> _Server:
    """One for each process, since a forked child must not speak on its parent's connections."""
    return _Server(scheme, host, port)


class Route(NamedTuple):
    """Requests for what lies below one URL, as the text before and after a path."""

    address: tuple[str, str, int]
    timeout: float
    before: str
    after: str

    def get(self, path: str, byte_range: str | None) -> Response | None:
        """`path` is already quoted. The caller must `finish` the response. With None, urllib3 must ask."""
        server = _server(os.getpid(), *self.address)
        if server.is_unusual:
            return None
        last_line = f"Range: {byte_range}\r\n" if byte_range else ""
        try:
            with ExitStack() as unless_answered:
                connection = unless_answered.enter_context(server.take(self.timeout))
                connection.sendall(f"{self.before}{path}{self.after}{last_line}\r\n".encode())
                response = Response(server, connection)
                unless_answered.pop_all()
                return response
        except _Unusual:
            server.is_unusual = True
            return None
        except (OSError, UnicodeError) as error:  # the latter for a host's name
            raise _as_urllib3(error) from None


def route_to(url: str, headers: Mapping[str, str], timeout: float) -> Route | None:
    """None if the URL or a header is unusual."""
    try:
        scheme, _, host, port, path, query, _ = urllib3.util.parse_url(url)
    except ValueError:
        return None
    if not (host and scheme in _PORTS and all(re.fullmatch(_TOKEN, str(name)) for name in headers)):
        return None
    authority = host.rstrip(".") + ("" if port in (None, _PORTS[scheme]) else f":{port}")
    given = {str(name).title() for name in headers}
    defaults = [pair for pair in [("Host", authority), ("User-Agent", _USER_AGENT)] if pair[0] not in given]
    lines = "".join(f"{name}: {value}\r\n" for name, value in [*defaults, *headers.items()])
    before, after = f"GET {(path or '').rstrip('/')}/", f"{'?' + query if query else ''} HTTP/1.1\r\n{lines}"
    return Route((scheme, host, port or _PORTS[scheme]), timeout, before, after) if after.isascii() else None


class Response:
    """What blazarr uses of urllib3's. The names of its headers are in lower case."""

    def __init__(self, server: _Server, connection: socket.socket) -> None:
        self._server, self._connection = server, connection
        self._file = connection.makefile("rb", _BUFFER_BYTES)
        self._has_begun = self._has_ended = False
        try:
            self._read_head()
        except BaseException:
            self._file.close()
            raise

    def _read_head(self) -> None:
        while (line := self._file.readline(_LONGEST_LINE)).startswith(_EARLY_HINTS):
            self._read_headers()
        if not line:
            raise ConnectionError("the server hung up without an answer")
        if not (first := _STATUS.fullmatch(line.decode("latin-1"))):
            raise _Unusual
        self.status, self.reason = int(first[2]), first[3] or ""
        self.headers = headers = self._read_headers()
        self._is_reusable = first[1] == "1" and "close" not in headers.get("connection", "").lower()
        length, coding = headers.get("content-length"), headers.get("transfer-encoding")
        is_counted = coding is None and length is not None and length.isdecimal() and len(length) < 19
        is_chunked = coding == "chunked" and length is None
        if not (is_counted or is_chunked) or headers.get("content-encoding", "identity") != "identity":
            raise _Unusual
        self.length_remaining = None if length is None else int(length)

    def _read_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            if (line := self._file.readline(_LONGEST_LINE)) == b"\r\n":
                return headers
            if not (found := _HEADER.fullmatch(line.decode("latin-1"))):
                break
            name, value = found[1].lower(), found[2].strip(" \t")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        raise _Unusual

    def _chunk_lengths(self) -> Iterator[int]:
        while (found := _CHUNK_HEAD.fullmatch(self._file.readline(_LONGEST_LINE))) and int(found[1], 16):
            yield int(found[1], 16)
            if self._file.read(2) != b"\r\n":
                raise ConnectionError("a piece of the body is not as long as it says")
        if not found:
            raise ConnectionError("the body is cut short")
        self._is_reusable &= self._file.readline(_LONGEST_LINE) == b"\r\n"  # or a trailer follows

    def stream(self, most: int, decode_content: bool = False) -> Iterator[bytes]:
        self._has_begun = True
        try:
            for length in self._chunk_lengths() if self.length_remaining is None else [self.length_remaining]:
                for left in range(length, 0, -most):
                    if len(piece := self._file.read(min(left, most))) < min(left, most):
                        raise ConnectionError("the body is cut short")
                    yield piece
        except OSError as error:
            raise _as_urllib3(error) from None
        self._has_ended = True

    def read(self) -> bytes:
        return b"".join(self.stream(_LONGEST_READ))

    def finish(self) -> None:
        """Keep the connection for the next request, unless much of the body is still to come."""
        try:
            if not self._has_begun and self._is_reusable and (self.length_remaining or 0) <= PIECE:
                with suppress(ProtocolError):
                    list(islice(self.stream(PIECE), 4))
        finally:
            self._file.close()
            if self._has_ended and self._is_reusable:
                self._server.give_back(self._connection)
            else:
                self._connection.close()
