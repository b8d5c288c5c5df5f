import gzip
import os
import time
import traceback
from email.utils import formatdate

import numpy as np
import pytest

import blazarr
from blazarr.errors import CorruptChunkError, MetadataValidationError, ReadOnlyError, StorageError
from blazarr.storage import http, http_direct
from blazarr.storage.resolve import resolve
from tests.support.http import FileServer
from tests.support.processes import fork

DATA = bytes(range(256))


@pytest.fixture(autouse=True, params=["direct", "urllib3"])
def asked(request, monkeypatch):
    """Runs each test on both routes, and gives how often the first unusual answer is asked for."""
    http_direct._server.cache_clear()
    if request.param == "direct":
        return 2
    monkeypatch.setattr(http_direct, "route_to", lambda *arguments: None)
    return 1


@pytest.fixture
def server(tmp_path):
    (tmp_path / "k").write_bytes(DATA)
    with FileServer(tmp_path) as server:
        yield server


def store_at(url, **options):
    return resolve(url, mode="r", storage_options=options).store


READS = {
    "all": lambda reader: reader.read_all() == DATA,
    "range": lambda reader: reader.read(10, 90) == DATA[10:90],
    "into": lambda reader: reader.read_into(0, out := memoryview(bytearray(90))) and out == DATA[:90],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "short"])
def test_faults_are_retried_then_raised(server, fault, read):
    store = store_at(server.url)
    server.fail(*[fault] * 5)
    assert READS[read](store.open("k"))
    assert len(server.requests) == 6
    server.fault = lambda request: fault
    with pytest.raises(StorageError, match=f"{server.url}/k: .*8 attempts"):
        READS[read](store.open("k"))


def test_only_not_found_means_absent(server, asked):
    store = store_at(server.url)
    server.fail(404, 410, 403, 401, 400, *[204] * asked, 403, 403)
    assert store.get_many(["k", "k"]) == [None, None]
    with pytest.raises(PermissionError, match="403.*forbidden_as_missing"):
        store.get("k")
    for status in ("401", "400", "204"):
        with pytest.raises(StorageError, match=status):
            store.get("k")
    assert store_at(server.url, forbidden_as_missing=True).get("k") is None
    with pytest.raises(PermissionError):
        store_at(server.url, forbidden_as_missing="false").get("k")


def test_a_server_that_ignores_ranges_is_asked_once(server):
    server.ranges = False
    with store_at(server.url).open("k") as reader:
        assert (reader.read_tail(3), reader.read(1, 3), reader.size) == (DATA[-3:], DATA[1:3], 256)
    assert len(server.requests) == 1


def test_a_wrong_range_is_not_believed(server):
    server.fail((206, {"content-range": "bytes 0-3/256"}, DATA[:4]))
    assert store_at(server.url).open("k").read(8, 12) == DATA[8:12]


def test_content_encodings(server, asked):
    store = store_at(server.url)
    server.fail(*[(200, {"content-encoding": "gzip"}, gzip.compress(bytes(20 << 20), 1))] * asked)
    assert store.get("k", 10) == bytes(11)
    server.fail((200, {"content-encoding": "compress"}, b"?"))
    with pytest.raises(StorageError, match="Content-Encoding 'compress'"):
        store.get("k")


def test_an_old_date_serves_as_a_version(server, tmp_path):
    server.etag, server.last_modified = None, True
    store = store_at(server.url)
    for date, trusted in ((1e9, True), (4e9, False)):
        os.utime(tmp_path / "k", (date, date))
        reader = store.open("k")
        reader.read(0, 1)
        assert (reader.version is not None) == trusted


def test_keys_are_quoted_and_redirects_drop_headers(server, tmp_path, asked):
    (tmp_path / "a b#?%é").write_bytes(b"1")
    assert store_at(server.url).get("a b#?%é") == b"1"
    with FileServer(tmp_path / "nothing") as front:
        front.fail(*[(302, {"location": f"{server.url}/k"}, b"")] * asked)
        assert store_at(front.url, headers={"X-Token": "t"}).open("k").read(1, 3) == DATA[1:3]
    assert front.requests[0].headers["x-token"] == "t"
    assert "x-token" not in server.requests[-1].headers


@pytest.mark.parametrize("fault", [403, 500, "reset", (302, {"location": "/k?sig=hush-query"}, b"")])
def test_secrets_are_sent_but_never_shown(server, fault):
    url = server.url.replace("//", "//me:hush-password@") + "?sig=hush-query"
    store = store_at(url, attempts=2, client_kwargs={"headers": {"X-Key": "hush-header"}})
    server.fault = lambda request: fault
    with pytest.raises(StorageError) as caught:
        store.get("k")
    assert server.requests[0].path == "/k?sig=hush-query"
    assert {"authorization", "x-key"} <= server.requests[0].headers.keys()
    assert caught.value.__context__ is None
    assert "hush" not in repr(store) + "".join(traceback.format_exception(caught.value))


def test_writes_and_unknown_options_are_refused(server):
    with pytest.raises(ReadOnlyError):
        blazarr.create_array(server.url, shape=(1,), dtype="u1")
    with pytest.raises(TypeError, match="'heders'"):
        store_at(server.url, heders={})


def test_a_forked_child_reads_beside_its_parent(server, tmp_path):
    values = np.arange(64).reshape(8, 8)
    blazarr.create_array(tmp_path / "a", data=values, chunks=(2, 2), shards=(4, 4))
    z = blazarr.open(f"{server.url}/a")

    def read():
        for _ in range(5):
            assert np.array_equal(z[1:], values[1:])

    read()
    wait = fork(read)
    read()
    wait()


@pytest.mark.parametrize(
    ("options", "proxied"),
    [
        ({}, True),
        ({"trust_env": True}, True),
        ({"trust_env": False}, False),
        ({"client_kwargs": {"trust_env": False}}, False),
    ],
)
def test_trust_env_says_whether_the_environment_names_the_proxy(server, monkeypatch, options, proxied):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    store = store_at("http://data.invalid/a.zarr", **options)  # Making one sends nothing.
    assert store._proxy == (server.url if proxied else None)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("status", "extra"), [(200, {}), (None, {"content-encoding": "binary"})])
def test_answers_that_bend_the_standard(server, read, status, extra):
    def bent(request):
        usual, headers, body = server.answer(request)
        return status or usual, headers | extra, body

    server.fault = bent
    assert READS[read](store_at(server.url).open("k"))


def test_headers_that_may_choose_the_data_tell_stores_apart(server):
    one, two = (store_at(server.url, headers={"X-Version": version}).url() for version in "12")
    assert one != two
    assert store_at(server.url, headers={"Authorization": "Bearer token"}).url() == server.url


def test_a_short_header_does_not_garble_errors(server):
    server.fault = lambda request: 503
    with pytest.raises(StorageError, match="answered 503"):
        store_at(server.url, attempts=1, headers={"X-Version": "3", "X-Empty": ""}).get("k")


PAGE = (200, {"content-type": "text/html; charset=utf-8"}, b"\n<!DOCTYPE html><p>Please log in." * 9)


@pytest.mark.parametrize("selection", [np.s_[:], 3], ids=["all", "one"])
@pytest.mark.parametrize("layout", [{}, {"compressors": None}, {"shards": (8,)}], ids=str)
def test_a_web_page_in_place_of_data_is_named(server, tmp_path, layout, selection):
    blazarr.create_array(tmp_path / "a", data=np.arange(8), chunks=(4,), **layout)
    z = blazarr.open(f"{server.url}/a")
    server.fault = lambda request: (200, {}, PAGE[2])
    with pytest.raises(CorruptChunkError) as unmarked:
        z[selection]
    assert "web page" not in str(unmarked.value)
    server.fault = lambda request: PAGE
    with pytest.raises(CorruptChunkError, match="/a/c/.*web pages.*login"):
        z[selection]
    with pytest.raises(MetadataValidationError, match="/a/.*web page.*login"):
        blazarr.open(f"{server.url}/a")


def test_data_that_is_marked_as_a_web_page_is_read(server, tmp_path):
    def marked(request):
        status, headers, body = server.answer(request)
        return status, headers | PAGE[1], body

    blazarr.create_array(tmp_path / "a", data=np.arange(8), chunks=(4,))
    server.fault = marked
    assert blazarr.open(f"{server.url}/a")[:].tolist() == list(range(8))


def test_a_stray_percent_sign_in_the_url_leaves_keys_quoted_once(server, tmp_path):
    (tmp_path / "top5%").mkdir()
    for name in ("a b", "a%20b"):
        (tmp_path / "top5%" / name).write_text(name)
    store = store_at(f"{server.url}/top5%")
    assert [store.get("a b"), store.get("a%20b")] == [b"a b", b"a%20b"]


@pytest.mark.parametrize(
    ("spared", "proxied"), [("data.invalid:81", False), ("data.invalid", False), ("data.invalid:82", True)]
)
def test_no_proxy_may_name_a_port(server, monkeypatch, spared, proxied):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", spared)
    assert bool(store_at("http://me@data.invalid:81/a.zarr")._proxy) == proxied  # Making one sends nothing.


def test_a_query_without_a_name_is_not_shown(server):
    server.fault = lambda request: (302, {"location": request.path}, b"")
    with pytest.raises(StorageError, match="redirects") as caught:
        store_at(server.url + "?hush-query", attempts=1).get("k")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("location", ["http://[127.0.0.1/k", "http://127.0.0.1:port/k", "ftp://127.0.0.1/k"])
def test_a_malformed_redirect_names_the_key_and_is_not_retried(server, asked, location):
    server.fault = lambda request: (302, {"location": location}, b"")
    with pytest.raises(StorageError, match=f"cannot read {server.url}/k: "):
        store_at(server.url).get("k")
    assert len(server.requests) == asked


def test_retry_after_may_be_a_date(server, monkeypatch, asked):
    monkeypatch.setattr(http, "sleep", (pauses := []).append)
    server.fail(*[(503, {"retry-after": formatdate(time.time() + 3600, usegmt=True)}, b"")] * asked)
    assert store_at(server.url).get("k") == DATA
    assert set(pauses) == {30}


def test_a_header_that_cannot_be_sent_is_refused(server):
    with pytest.raises(ValueError, match="'X-Price'"):
        store_at(server.url, headers={"X-Price": "5 €"})
