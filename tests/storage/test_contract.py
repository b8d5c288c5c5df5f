"""One suite for every store."""

import pickle
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import pytest

import blazarr
from blazarr.config import Settings
from blazarr.errors import StorageError
from blazarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, ZipStore, forks
from blazarr.storage.base import Conflict, Missing, Store
from blazarr.storage.resolve import resolve
from tests.support.http import FileServer
from tests.support.s3 import new_folder

SETTINGS = Settings()
KEY = "a/c/0"
DATA = bytes(range(256)) * 4

WRITABLE = [
    "local", "local-portable", "memory", "zip", "zip-saved", "zip-deflated", "s3", "s3-botocore",
    "s3-unconditional", "obstore-memory", "obstore-local", "fsspec-memory", "fsspec-local", "fsspec-s3",
    "zarr-memory", "zarr-wrapper", "icechunk",
]  # fmt: skip
HTTP = {
    "http": {},
    "http-no-ranges": {"ranges": False},
    "http-no-suffix": {"ranges": "no suffix"},
    "http-no-etag": {"etag": None},
    "http-weak-etag": {"etag": "weak", "last_modified": True},
    "http-gzip": {"gzipped": True},
}


class Subject(NamedTuple):
    name: str
    store: Store
    # Changes what `store` shows.
    source: Store

    def put(self, key, data):
        self.source.put(key, [data], SETTINGS)
        if self.name in ("zip-saved", "zip-deflated"):
            self.source.flush()


def build(name, request, folder):
    need = pytest.importorskip
    if name == "local-portable":
        request.getfixturevalue("portable")
    if name == "s3-botocore":
        request.getfixturevalue("monkeypatch").setattr(forks, "_used_by_parent", {"obstore"})
    match name.split("-"):
        case ["local", *_]:
            return LocalStore(folder)
        case ["memory"]:
            return MemoryStore()
        case ["zip", *how]:
            return ZipStore(folder / "x.zip", mode="w", compression=8 if how == ["deflated"] else 0)
        case ["s3", *how]:
            s3 = new_folder()
            extra = {"conditional_put": "disabled"} if how == ["unconditional"] else {}
            return ObjectStore.from_url(s3.url, s3.options | extra)
        case ["obstore", "memory"]:
            return ObjectStore(store=need("obstore.store").MemoryStore())
        case ["obstore", "local"]:
            return ObjectStore(store=need("obstore.store").LocalStore(folder))
        case ["fsspec", "memory"]:
            return FsspecStore(need("fsspec").filesystem("memory"), path=uuid.uuid4().hex)
        case ["fsspec", "local"]:
            return FsspecStore(need("fsspec").filesystem("file"), path=str(folder))
        case ["fsspec", "s3"]:
            need("s3fs")
            s3 = new_folder()
            return FsspecStore.from_url(s3.url, s3.options)
        case ["zarr", "memory"]:
            return resolve(need("zarr.storage").MemoryStore(), mode="a").store
        case ["zarr", "wrapper"]:
            stores = need("zarr.storage")
            return resolve(stores.WrapperStore(stores.LocalStore(folder)), mode="a").store
        case ["icechunk"]:
            icechunk = need("icechunk")
            session = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main")
            for path in ("a", "ab"):  # It takes no other keys than those of an array.
                blazarr.create_array(session.store, name=path, shape=(9,), chunks=(1,), dtype="u1")
            return resolve(session.store, mode="a").store


@pytest.fixture(params=WRITABLE + list(HTTP))
def subject(request, tmp_path):
    name = request.param
    if name in HTTP:
        with FileServer(tmp_path, **HTTP[name]) as server:
            yield Subject(name, resolve(server.url, mode="r").store, LocalStore(tmp_path))
    else:
        with build(name, request, tmp_path) as store:
            yield Subject(name, store, store)


writable = pytest.mark.parametrize("subject", WRITABLE, indirect=True)


def chunks_below(store, prefix):
    return {key: size for key, size in store.walk(prefix) if not key.endswith("zarr.json")}


def test_absent_objects(subject):
    subject.put(KEY, DATA)
    assert subject.store.get("a/c/1") is None
    assert subject.store.get("nowhere/zarr.json") is None
    reads = [lambda r: r.size, lambda r: r.read(0, 4), lambda r: r.read_tail(4), lambda r: r.read_all()]
    for read in reads:
        with pytest.raises(Missing), subject.store.open("a/c/1") as reader:
            read(reader)


@pytest.mark.parametrize("data", [DATA, b""], ids=["full", "empty"])
def test_ranges_are_cut_at_the_end(subject, data):
    if subject.name == "icechunk" and not data:
        pytest.skip("icechunk refuses an empty chunk")
    subject.put(KEY, data)
    spans = [(0, 10), (1000, 1024), (1000, 5000), (1024, 1030), (3000, 3001), (7, 7)]
    with subject.store.open(KEY) as shared:
        for start, stop in spans:
            with subject.store.open(KEY) as fresh:
                assert fresh.read(start, stop) == data[start:stop]
                assert fresh.size == len(data)
            out = memoryview(bytearray(stop - start))
            assert out[: shared.read_into(start, out)] == data[start:stop]
    for length in (5, 5000):
        with subject.store.open(KEY) as reader:
            assert reader.read_tail(length) == data[-length:]
            assert reader.read_all() == data


def test_get_many_and_limits(subject):
    subject.put(KEY, DATA)
    assert subject.store.get_many([KEY, "a/c/1", KEY], len(DATA)) == [DATA, None, DATA]
    assert subject.store.get(KEY, 10) in (DATA, DATA[:11])


@pytest.mark.parametrize("saved", [False, True])
def test_many_objects_and_ranges_given_room(subject, saved):
    dice = random.Random(0)
    objects = {f"a/c/{number}": dice.randbytes(40 + number) for number in range(8) if number % 4}
    for key, data in objects.items():
        subject.put(key, data)
    if saved:
        subject.store.close()
    keys = [f"a/c/{number}" for number in dice.sample(range(8), 8)]
    assert list(subject.store.get_many(keys, 60, memoryview(bytearray(480)))) == list(map(objects.get, keys))
    ranges = [(0, 3, 5), (0, 8, 2), (0, 10, 0), (0, 10, 7), (1, 17, 4), (1, 0, 9), (1, 12, 30), (0, 17, 1)]
    which, starts, lengths = map(list, zip(*ranges, strict=True))
    with subject.store.open("a/c/1") as first, subject.store.open("a/c/2") as second:
        room = memoryview(bytearray(sum(lengths)))
        assert subject.store.plan_ranges([(first, second)[each] for each in which], starts, lengths)(room)
        assert room == b"".join(objects[f"a/c/{each + 1}"][at : at + n] for each, at, n in ranges)
        assert not subject.store.plan_ranges([first, first], [30, 35], [5, 7])(room[:12])


def test_a_reader_never_mixes_versions(subject):
    subject.put(KEY, b"a" * 100)
    with subject.store.open(KEY) as reader:
        assert reader.read_tail(4) == b"aaaa"
        version = reader.version
        subject.put(KEY, b"b" * 100)
        with suppress(Conflict):
            assert reader.read(0, 4) == b"aaaa"
    with suppress(Conflict), subject.store.open(KEY, version) as reader:
        assert reader.read(0, 4) == b"bbbb"
        assert version is None or reader.version != version


def test_a_remembered_version_reads_any_range(subject):
    subject.put(KEY, DATA)
    with subject.store.open(KEY) as first:
        first.read_all()
        version = first.version
    with subject.store.open(KEY, version) as reader:
        assert reader.read(900, 1000) == DATA[900:1000]


def test_threads_share_a_reader(subject):
    subject.put(KEY, DATA)
    with subject.store.open(KEY) as reader, ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(lambda start: reader.read(start, start + 128), range(0, 1024, 128))) == DATA


def test_names_and_twins(subject):
    store = subject.store
    subject.put(KEY, DATA)
    twin = store.with_read_only(True)
    assert twin.read_only and twin.get(KEY) == DATA
    assert twin.url(KEY) == store.url(KEY) == f"{store.url()}/{KEY}"
    assert subject.source.read_only is False
    if subject.name not in ("obstore-memory", "icechunk"):  # Their libraries refuse.
        copy = pickle.loads(pickle.dumps(twin))
        assert copy.read_only and copy.get(KEY) == DATA


def test_listing(subject):
    for key in (KEY, "a/c/1", "ab/c/2"):
        subject.put(key, DATA[: len(key)])
    store = subject.store
    if subject.name in HTTP:
        for listing in (store.walk, store.children):
            with pytest.raises(StorageError, match="cannot list"):
                list(listing("a"))
        return
    assert chunks_below(store, "") == {KEY: 5, "a/c/1": 5, "ab/c/2": 6}
    assert chunks_below(store, "a") == {"c/0": 5, "c/1": 5}
    assert chunks_below(store, "a/c") == {"0": 5, "1": 5}
    assert set(store.children("")) - {"zarr.json"} == {"a", "ab"}
    assert list(store.walk("nowhere")) == list(store.children("nowhere")) == []


@writable
def test_deleting(subject):
    store = subject.store
    for key in (KEY, "a/c/1", "ab/c/2"):
        subject.put(key, DATA)
    for _ in range(2):
        store.delete(KEY, SETTINGS)
    assert chunks_below(store, "").keys() == {"a/c/1", "ab/c/2"}
    store.delete_below("a", SETTINGS)
    store.delete_below("nowhere", SETTINGS)
    assert chunks_below(store, "").keys() == {"ab/c/2"}
    assert "a" not in set(store.children("")) or subject.name == "obstore-local"
    store.delete_below("", SETTINGS)
    assert list(store.walk("")) == []


@writable
def test_nothing_shows_before_commit(subject):
    store = subject.store
    subject.put(KEY, b"old")
    buffer = bytearray(b"12")
    with ExitStack() as stack:
        writer, aborted = (stack.enter_context(store.begin(key, SETTINGS, 2)) for key in (KEY, "a/c/1"))
        aborted.append([b"never"])
        writer.append([memoryview(buffer), b"", b"3"])
        buffer[:] = b"45"
        writer.append([buffer])
        buffer[:] = b"xx"
        assert store.get(KEY) == b"old"
        assert chunks_below(store, "") == {KEY: 3}
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(writer.commit, b"hd").result()
    assert store.get_many([KEY, "a/c/1"]) == [b"hd12345", None]
    store.put(KEY, [buffer], SETTINGS)
    buffer[:] = b"yy"
    assert store.get(KEY) == b"xx"


@pytest.mark.parametrize("subject", ["local", "zip-deflated", "s3", "s3-botocore"], indirect=True)
@pytest.mark.parametrize("head", [b"", b"index"])
def test_large_objects(subject, head):
    block = random.Random(0).randbytes(1000) * 3000
    with subject.store.begin(KEY, SETTINGS, len(head)) as writer:
        for number in range(6):
            writer.append([bytes([number]), block])
        writer.commit(head)
    subject.store.close()
    expected = head + b"".join(bytes([number]) + block for number in range(6))
    with subject.store.open(KEY) as reader:
        out = memoryview(bytearray(len(expected)))
        assert reader.read_tail(9) == expected[-9:]
        assert reader.read_into(0, out) == len(expected)
        assert out.obj == expected


@writable
def test_no_update_is_lost(subject):
    def add(letter):
        for _ in range(4):
            with subject.store.begin(KEY, SETTINGS) as writer:
                old = b""
                with suppress(Missing), writer.previous() as reader:
                    old = reader.read_all()
                writer.append([old, letter])
                writer.commit()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, [b"a", b"b", b"c"]))
    assert sorted(bytes(subject.store.get(KEY))) == sorted(b"abc" * 4)
