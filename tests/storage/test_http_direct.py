"""The shortcut for plain HTTP answers, byte by byte, with urllib3 as the judge."""

import datetime
import ipaddress
import random
import socketserver
import ssl
import threading

import pytest

from blazarr.errors import StorageError
from blazarr.storage import http, http_direct
from blazarr.storage.http import HTTPStore
from tests.guarantees.helpers import recorded
from tests.support.http import FileServer

OK = b"HTTP/1.1 200 OK\r\n"
COUNTED = OK + b"Content-Length: 11\r\nETag: x\r\n\r\nhello world"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n6;name=1\r\n world\r\n0\r\n\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
ABSENT = CHUNKED.replace(b"200 OK", b"404 Not Found")


class _Replay(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections += 1
        for line in self.rfile:
            self.server.heard += line
            if line == b"\r\n":
                self.wfile.write(self.server.answer)
                if self.server.hangs_up:
                    return


class Replayer(socketserver.ThreadingTCPServer):
    """Answers every request with the same bytes."""

    daemon_threads = True
    answer, heard, connections, hangs_up = COUNTED, b"", 0, False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Replay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.hung_up = threading.Semaphore(0)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.hung_up.release()

    def handle_error(self, request, address):
        """Clients may hang up."""


@pytest.fixture
def server():
    http_direct._server.cache_clear()
    with Replayer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def store_at(url, *, direct=True, **options):
    store = HTTPStore(url, {"attempts": 1, **options})
    store._route = store._route if direct else None
    return store


@pytest.mark.parametrize(
    ("answer", "connections"),
    [
        (COUNTED, 1),
        (CHUNKED, 1),
        (ABSENT, 1),
        (COUNTED.replace(b" OK", b""), 1),
        (COUNTED + b"stray", 1),
        (HINTS + HINTS + COUNTED, 1),
        (COUNTED.replace(b"1.1", b"1.0"), 3),
        (COUNTED.replace(b"ETag: x", b"Connection: Close"), 3),
        (CHUNKED.replace(b"0\r\n\r\n", b"0\r\nTrailing: 1\r\n\r\n"), 3),
    ],
    ids=["counted", "chunked", "absent", "no reason", "stray bytes", "hints", "1.0", "close", "trailer"],
)
def test_a_plain_answer_needs_no_urllib3_and_keeps_its_connection(server, answer, connections):
    server.answer = answer
    with recorded(http, "_pool") as calls:
        found = [store_at(server.url).get("k") for _ in range(3)]
    assert found == [None if answer == ABSENT else b"hello world"] * 3
    assert (calls, server.connections) == ([], connections)


@pytest.mark.parametrize(
    "answer",
    [
        OK + b"\r\nhello world",
        b"HTTP/1.1 100 Continue\r\n\r\n" + COUNTED,
        COUNTED.replace(b"\r\n", b"\n"),
        COUNTED.replace(b"ETag: x", b"ETag: x\r\n folded"),
        COUNTED.replace(b"ETag: x", b"Content-Length: 11"),
        CHUNKED.replace(OK, OK + b"Content-Length: 3\r\n"),
    ],
    ids=["no length", "interim", "bare newlines", "folded", "two lengths", "length and chunks"],
)
def test_an_unusual_server_costs_one_more_request_in_all(server, answer):
    server.answer, server.hangs_up = answer, True
    for _ in range(3):
        assert store_at(server.url, attempts=8).get("k") == b"hello world"
    assert server.heard.count(b"GET") == 1 + 3


def test_urllib3_does_not_keep_a_connection_on_which_the_real_answer_is_still_to_come(server):
    store, server.answer = store_at(server.url, direct=False), HINTS
    with pytest.raises(StorageError, match="103"):
        store.get("k")
    server.answer = COUNTED
    assert (store.get("k"), server.connections) == (b"hello world", 2)


def outcome(store):
    http_direct._server.cache_clear()
    http._pool.cache_clear()
    try:
        return store.get("k")
    except StorageError:
        return StorageError


@pytest.mark.parametrize("answer", [COUNTED, CHUNKED], ids=["counted", "chunked"])
def test_a_damaged_answer_is_refused_or_read_as_urllib3_reads_it(server, answer):
    dice, server.hangs_up, refused = random.Random(1), True, 0
    for at in range(len(answer)):
        other = bytes([dice.choice(b"019af -:;\r\n\xb2")])
        for server.answer in answer[:at], answer[:at] + other + answer[at + dice.randrange(2) :]:
            ours = outcome(store_at(server.url))
            assert ours in (StorageError, outcome(store_at(server.url, direct=False))), server.answer
            refused += ours is StorageError
    assert len(answer) // 2 < refused < 2 * len(answer)


def test_a_connection_that_the_server_has_closed_costs_no_attempt(server):
    server.hangs_up = True
    for _ in range(3):
        assert store_at(server.url).get("k") == b"hello world"
        server.hung_up.acquire()


def test_a_silent_server_times_out(server):
    assert store_at(server.url).get("k") == b"hello world"
    server.answer = COUNTED[:-1]
    with pytest.raises(StorageError, match="/k: .*timed out"):
        store_at(server.url, timeout=0.05).get("k")


@pytest.mark.parametrize(
    "headers", [{}, {"host": "other", "user-agent": "mine"}, {"X-Name": "é"}, {"Host": "h"}]
)
@pytest.mark.parametrize("below", ["", "/a b/./é%41/", "/a?sig=x y&z=%2F"])
def test_both_routes_send_the_same(server, below, headers):
    heard = []
    for direct in True, False:
        server.heard = b""
        store_at(server.url + below, direct=direct, headers=headers).open("c/0 1").read(2, 4)
        heard.append(sorted(server.heard.splitlines()))
    assert heard[0] == heard[1]


def certificate_for(address, path):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    signed = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + secret)


@pytest.mark.parametrize(
    ("address", "trusted"), [("127.0.0.1", True), ("127.0.0.1", False), ("127.0.0.2", True)]
)
def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, monkeypatch, address, trusted):
    certificate_for(address, pem := tmp_path / "server.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(pem if trusted else tmp_path / "none.pem"))
    (tmp_path / "k").write_bytes(data := random.Random(0).randbytes(100_000))
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), FileServer(tmp_path)
    context.load_cert_chain(pem)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server, recorded(http, "_pool") as calls:
        store = store_at(server.url.replace("http", "https"), attempts=8)
        if trusted and address == "127.0.0.1":
            assert (store.get("k"), store.open("k").read(5, 70_000)) == (data, data[5:70_000])
        else:
            with pytest.raises(StorageError, match="/k: .*CERTIFICATE_VERIFY_FAILED(?!.*attempts)"):
                store.get("k")
    assert calls == []
