"""Small HTTP servers on loopback that record requests and fail on demand."""

import gzip
import hashlib
import http.client
import re
import socket
import struct
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    headers: dict  # names in lower case
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(
            self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0)))
        )
        self.server.requests.append(request._replace(body=b""))
        fault = self.server.fault(request)
        if isinstance(fault, tuple):
            status, headers, body = fault
        elif isinstance(fault, int):
            status, headers, body = fault, {}, b""
        elif fault != "reset":
            status, headers, body = self.server.answer(request)
        if callable(fault):
            fault = fault()
        if fault in ("reset", "lose answer"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = fault == "short"
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "short" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """Use it in a `with` block. `requests` lists what it was asked.

    `fault(request)` may be replaced. It returns None, a status, (status, headers, body), "reset" (before
    acting), "lose answer" (after acting), "short" (half the body), or a function that is called after acting
    and returns None or one of the last two.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda request: None

    def answer(self, request):
        return 404, {}, b""

    def fail(self, *faults, method=None):
        """Give these faults to the next requests (of that method), in turn."""
        waiting = list(faults)
        self.fault = lambda request: waiting.pop(0) if waiting and method in (None, request.method) else None

    def handle_error(self, request, address):
        """Clients may hang up."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class FileServer(Server):
    """Serves a folder. `etag` is "strong", "weak" or None; `ranges` is True, False or "no suffix"."""

    def __init__(self, folder, *, ranges=True, etag="strong", last_modified=False, gzipped=False):
        super().__init__()
        self.folder = Path(folder)
        self.ranges, self.etag, self.last_modified, self.gzipped = ranges, etag, last_modified, gzipped

    def answer(self, request):
        file = self.folder / unquote(urlsplit(request.path).path).lstrip("/")
        if ".." in file.parts or not file.is_file():
            return 404, {}, b"not found"
        body, headers = file.read_bytes(), {}
        if self.gzipped:
            body, headers["content-encoding"] = gzip.compress(body, mtime=0), "gzip"
        if self.etag:
            headers["etag"] = ("W/" if self.etag == "weak" else "") + f'"{hashlib.md5(body).hexdigest()}"'
        if self.last_modified:
            headers["last-modified"] = formatdate(file.stat().st_mtime, usegmt=True)
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
        if not (wanted and self.ranges):
            return 200, headers, body
        first, last = wanted.groups()
        if not first and self.ranges == "no suffix":
            return 400, {}, b"invalid byte range"
        start = int(first) if first else max(len(body) - int(last), 0)
        stop = min(int(last) + 1, len(body)) if first and last else len(body)
        if start >= stop:
            return 416, {"content-range": f"bytes */{len(body)}"}, b""
        return 206, headers | {"content-range": f"bytes {start}-{stop - 1}/{len(body)}"}, body[start:stop]


class Proxy(Server):
    """Passes requests on to another test server, unchanged, so that their signatures hold."""

    def __init__(self, target):
        super().__init__()
        self.target = urlsplit(target).netloc

    def answer(self, request):
        connection = http.client.HTTPConnection(self.target)
        try:
            connection.request(request.method, request.path, request.body, request.headers)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for name in ("transfer-encoding", "connection", "date", "server"):
                headers.pop(name, None)
            return response.status, headers, response.read()
        finally:
            connection.close()
