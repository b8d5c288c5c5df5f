import ftplib
import gc
import gzip
import io
import os
import pickle
import shutil
import tempfile
import threading
import time
import traceback
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import blazarr
from blazarr.errors import ReadOnlyError, StorageError
from blazarr.storage import FsspecStore, ObjectStore, StorePath, forks
from blazarr.storage.adapter import _AdapterReader
from blazarr.storage.resolve import resolve
from tests.guarantees.helpers import recorded
from tests.support.http import FileServer
from tests.support.processes import fork, output_of, python

fsspec = pytest.importorskip("fsspec")
zarr = pytest.importorskip("zarr")

VALUES = np.arange(64, dtype="<i4").reshape(8, 8)
LAYOUT = {"chunks": (2, 2), "shards": (4, 8)}


def test_a_nearby_store_of_zarr_python_gives_a_step_of_chunks_at_once(monkeypatch):
    store = zarr.storage.MemoryStore()
    array = blazarr.create_array(store, data=VALUES * (VALUES > 7), chunks=(1, 2), config={"max_workers": 1})
    with recorded(type(array._engine.array.store), "_run") as visits:
        assert np.array_equal(array[...], VALUES * (VALUES > 7))
    assert len(visits) == 1

    async def get(key, *arguments):
        if key == "c/5/1":
            raise OSError("no luck")

    monkeypatch.setattr(store, "get", get)
    with pytest.raises(StorageError, match="c/5/1: OSError: no luck"):
        array[...]


def test_urls_and_mappers():
    url = f"memory://{uuid.uuid4().hex}"
    blazarr.create_array(url, data=VALUES, **LAYOUT)
    for source in (url, fsspec.get_mapper(url), FsspecStore.from_mapper(fsspec.get_mapper(url))):
        assert np.array_equal(blazarr.open(source)[1:3, 2:], VALUES[1:3, 2:])


def test_a_chained_url(tmp_path):
    with blazarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as store:
        blazarr.open_group(store).create_array("v", data=VALUES, **LAYOUT)
    group = blazarr.open(f"zip::file://{tmp_path}/x.zip", mode="r")
    assert list(group) == ["v"] and group["v"][5, 5] == 45


def test_zarr_pythons_remote_stores_become_ours(s3):
    pytest.importorskip("s3fs")
    blazarr.create_array(s3.url, data=VALUES, storage_options=s3.options, **LAYOUT)
    for theirs, ours in (
        (zarr.storage.ObjectStore(s3.obstore()), ObjectStore),
        (zarr.storage.FsspecStore.from_url(s3.url, s3.options), FsspecStore),
    ):
        z = blazarr.open(theirs)
        assert z.store is theirs and type(z.store_path.store) is ours

        def read(z=z):
            assert z[5, 5] == 45
            gc.collect()

        read()
        fork(read)()
        read()  # The child must have left the parent's connections alone.


def test_fsspec_errors_hold_no_secrets():
    class Refusing(fsspec.AbstractFileSystem):
        def cat_file(self, path, **options):
            raise PermissionError(f"bad password {self.storage_options['password']}")

    store = FsspecStore(Refusing(password="hush-hush"), path="x")
    with pytest.raises(PermissionError, match="x/k.*bad password") as caught:
        store.get("k")
    assert "hush" not in repr(store) + "".join(traceback.format_exception(caught.value))


def test_a_store_that_cannot_list_says_so():
    class Unlisted(zarr.storage.MemoryStore):
        supports_listing = False

    with pytest.raises(StorageError, match="cannot list"):
        resolve(Unlisted(), mode="r").store.walk("")


def test_zarr_stores_are_named_by_their_data():
    objects = {}
    sources = [
        zarr.storage.MemoryStore(objects),
        zarr.storage.MemoryStore(objects),
        zarr.storage.MemoryStore(),
    ]
    first, same, other = (resolve(source, mode="a").store for source in sources)
    assert first.url() == same.url() != other.url()


@pytest.fixture
def repo(tmp_path):
    icechunk = pytest.importorskip("icechunk")
    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "repo")))


def test_icechunk_transactions_and_snapshots(repo):
    with repo.transaction("main", message="first") as store:
        z = blazarr.open_group(store).create_array("deep/v", data=VALUES, **LAYOUT)
        assert z.store is store
    first = repo.lookup_branch("main")
    with repo.transaction("main", message="second") as store:
        z = blazarr.open_group(store)["deep/v"]
        z[0, 0] = 100
        z.append(VALUES[:3])
        z.resize((6, 8))
        z.resize((9, 8))
        z.attrs["unit"] = "m"
    expected = np.vstack([VALUES[:6], np.zeros((3, 8), int)])
    expected[0, 0] = 100
    latest = repo.readonly_session("main").store
    assert np.array_equal(zarr.open_array(latest, path="deep/v", mode="r")[:], expected)
    z = blazarr.open_array(latest, path="deep/v")
    assert np.array_equal(z[:], expected) and z.attrs["unit"] == "m" and z.nchunks_initialized
    old = blazarr.open_array(repo.readonly_session(snapshot_id=first).store, path="deep/v")
    assert (old[0, 0], z[0, 0], old[7, 7], z[8, 7]) == (0, 100, 63, 0)
    assert pickle.loads(pickle.dumps(old))[7, 7] == 63
    with pytest.raises(ReadOnlyError):
        old[0, 0] = 1


def test_icechunk_overwrite_and_delete(repo):
    store = repo.writable_session("main").store
    group = blazarr.open_group(store)
    for name in ("a", "b", "a"):
        group.create_array(name, data=VALUES, overwrite=True)
    del group["b"]
    assert list(group) == ["a"]
    assert list(blazarr.open_group(store, mode="w")) == []


def test_icechunk_fork_and_merge_across_processes(repo, tmp_path):
    with repo.transaction("main", message="create") as store:
        blazarr.create_array(store, name="v", shape=(8, 8), dtype="i4", **LAYOUT)
    session = repo.writable_session("main")
    code = """
        import os, pathlib, pickle, sys
        file, half = pathlib.Path(sys.argv[1]), int(sys.argv[2])
        z = pickle.loads(file.read_bytes())
        z[4 * half : 4 * half + 4] = half + 1
        file.write_bytes(pickle.dumps(z.store.session))
        os._exit(0)  # icechunk at times crashes as Python shuts down, under zarr-python too
    """
    files = [tmp_path / "0", tmp_path / "1"]
    for file in files:
        file.write_bytes(pickle.dumps(blazarr.open_array(session.fork().store, path="v")))
    for process in [python(code, file, file.name) for file in files]:
        output_of(process)
    session.merge(*(pickle.loads(file.read_bytes()) for file in files))
    session.commit("merged")
    assert blazarr.open(repo.readonly_session("main").store, path="v")[:, 0].tolist() == [1] * 4 + [2] * 4


def test_icechunk_raises_at_once_in_a_forked_child(repo):
    z = blazarr.create_array(repo.writable_session("main").store, data=VALUES)

    def child():
        with pytest.raises(StorageError, match="'spawn' or 'forkserver'"):
            z[0]

    fork(child)()


def test_readers_beside_a_writer_see_no_index_of_another_version(repo):
    session = repo.writable_session("main")
    layout = {"shape": (16,), "chunks": (1,), "shards": (16,), "dtype": "u1", "compressors": None}
    z = blazarr.create_array(session.store, **layout)
    z[9] = 9
    other, done = blazarr.open_array(session.store), threading.Event()

    def read():
        seen = {int(other[9])}
        while not done.is_set():
            seen.add(int(other[9]))
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for turn in range(60):
                # The same size each time, with the chunk that is being read first or last.
                z[:] = np.bincount([9, 15 * (turn % 2)], [9, 1], 16)
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [{9}, {9}]


def test_local_files_behind_two_wrappers_get_file_locks(tmp_path):
    theirs = zarr.storage.ObjectStore(
        pytest.importorskip("obstore.store").LocalStore(tmp_path), read_only=True
    )
    store = resolve(theirs, mode=None).store
    assert store == blazarr.storage.LocalStore(tmp_path) and store.read_only and store.origin is theirs


def test_a_zip_file_on_a_web_server_says_how_to_open_it(tmp_path):
    blazarr.save(tmp_path / "a.zip", VALUES)
    with FileServer(tmp_path) as server:
        with pytest.raises(FileNotFoundError, match="'zip::'"):
            blazarr.open(f"{server.url}/a.zip")
        assert np.array_equal(blazarr.load(f"zip::{server.url}/a.zip"), VALUES)


class Ftp(fsspec.get_filesystem_class("file")):
    """Local files, with the patterns and the errors of fsspec's FTP."""

    protocol = "ftp"
    rm = fsspec.AbstractFileSystem.rm

    def rm_file(self, path):
        (os.rmdir if os.path.isdir(path) else os.remove)(path)

    def pipe_file(self, path, value):
        if not os.path.isdir(os.path.dirname(path)):
            raise ftplib.error_perm("550 No such file or directory")
        super().pipe_file(path, value)


def test_a_deleted_name_is_not_a_pattern(tmp_path):
    root = blazarr.group(FsspecStore(Ftp(), path=str(tmp_path)))
    root["ch1"] = root["ch[1]"] = VALUES
    del root["ch[1]"]
    assert sorted(os.listdir(tmp_path)) == ["ch1", "zarr.json"]
    np.testing.assert_array_equal(root["ch1"], VALUES)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_does_not_bring_back_what_was_deleted_or_replaced(tmp_path, cache):
    options = {cache: {"cache_storage": str(tmp_path)}}
    url = f"memory://{uuid.uuid4().hex}"
    array = blazarr.create_array(f"{cache}::{url}", data=np.ones(4, "i4"), storage_options=options)
    for value in (2, 0):
        assert array[0] != value
        array[:] = value
        assert array[:].tolist() == [value] * 4
    array[0] = 5
    assert blazarr.load(url).tolist() == [5, 0, 0, 0]


@pytest.mark.parametrize(("start", "name"), [("zip::", "x.zip"), ("simplecache::", "x"), ("file:", "x")])
def test_a_url_may_end_in_a_plain_path(tmp_path, start, name):
    blazarr.save(tmp_path / name, VALUES)
    np.testing.assert_array_equal(blazarr.open(f"{start}{tmp_path / name}", mode="r"), VALUES)


@pytest.mark.parametrize(("fault", "kind"), [(404, FileNotFoundError), (500, OSError)])
def test_a_remote_zip_that_fails_to_open_shows_no_secret(tmp_path, fault, kind):
    with FileServer(tmp_path) as server:
        server.fault = lambda request: fault
        with pytest.raises(kind, match="cannot open zip::http://127.0.0.1") as raised:
            blazarr.open(f"zip::{server.url.replace('//', '//me:hunter2@')}/a.zip?sig=hunter2", mode="r")
    assert "hunter2" not in str(raised.value) and raised.value.__suppress_context__


ROWS = np.arange(1, 65, dtype="<i4").repeat(4096).reshape(64, 4096)


def archive(folder, kind):
    """`ROWS` as the array "rows" in a tar or zip file. They are uncompressed, so a misread raises nothing."""
    blazarr.create_array(folder / "rows", data=ROWS, chunks=(1, 4096), compressors=None)
    return shutil.make_archive(folder / "rows", kind, folder, "rows")


def temporary_copy(path):
    file = tempfile.NamedTemporaryFile(dir=Path(path).parent)  # noqa: SIM115
    file.write(Path(path).read_bytes())
    file.seek(0)
    return file


def check_rows(z):
    for _ in range(10):
        np.testing.assert_array_equal(z[...], ROWS)


def check_rows_in_children(z):
    children = [fork(lambda: check_rows(z)) for _ in range(2)]
    check_rows(z)
    for wait in children:
        wait()


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("wrapper", ["dir", "simplecache", "filecache"])
def test_an_archive_behind_a_wrapper_is_read_by_one_thread_at_a_time(tmp_path, kind, wrapper):
    inner = fsspec.filesystem(kind, fo=archive(tmp_path, kind))
    if wrapper == "dir":
        store = fsspec.filesystem("dir", path="rows", fs=inner).get_mapper("")
    else:
        store = fsspec.filesystem(wrapper, fs=inner, cache_storage=str(tmp_path / "cache")).get_mapper("rows")
    z = blazarr.open_array(store, mode="r", config={"max_workers": 4})
    check_rows(z)
    check_rows_in_children(z)


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize(
    "opener",
    [
        lambda path: open(path, "rb"),  # noqa: SIM115
        lambda path: io.BytesIO(Path(path).read_bytes()),
        lambda path: fsspec.filesystem("file").open(path),
        temporary_copy,
    ],
    ids=["open", "BytesIO", "fsspec", "temporary"],
)
def test_forked_children_read_an_archive_on_an_open_file(tmp_path, kind, opener):
    with opener(archive(tmp_path, kind)) as file:
        check_rows_in_children(blazarr.open(fsspec.filesystem(kind, fo=file).get_mapper("rows"), mode="r"))


def test_forked_children_read_an_open_file_in_nested_options(tmp_path):
    with open(archive(tmp_path, "tar"), "rb") as file:
        inner = {"target_protocol": "tar", "target_options": {"fo": file}}
        check_rows_in_children(
            blazarr.open(fsspec.filesystem("dir", path="rows", **inner).get_mapper(""), mode="r")
        )


@pytest.mark.parametrize("wrap", [lambda store: store, zarr.storage.WrapperStore], ids=["bare", "wrapped"])
def test_forked_children_read_the_zip_that_zarr_python_has_open(tmp_path, wrap):
    with zarr.storage.ZipStore(path := archive(tmp_path, "zip"), mode="r") as store:
        z = blazarr.open(wrap(store), path="rows", mode="r")
        if os.path.isdir("/proc/self/fd"):
            zipfile.ZipFile(tmp_path / "other.zip", "w").close()
            os.replace(tmp_path / "other.zip", path)
        check_rows_in_children(z)


def test_the_threads_of_a_child_reopen_zarr_pythons_zip_only_once(tmp_path, monkeypatch):
    path_of, reopened = forks.path_of, []

    def slowly(file):
        reopened.append(file)
        time.sleep(0.1)  # so that the other threads queue up
        return path_of(file)

    def read():
        check_rows(z)
        assert len(reopened) == 1

    with zarr.storage.ZipStore(archive(tmp_path, "zip"), mode="r") as store:
        z = blazarr.open(zarr.storage.WrapperStore(store), path="rows", mode="r")
        monkeypatch.setattr(forks, "path_of", slowly)
        fork(read)()


def test_a_tar_behind_zarr_pythons_wrapper_serves_threads_and_refuses_children(tmp_path):
    mapper = fsspec.filesystem("tar", fo=archive(tmp_path, "tar")).get_mapper("rows")
    asynchronous = pytest.importorskip("fsspec.implementations.asyn_wrapper").AsyncFileSystemWrapper
    theirs = zarr.storage.FsspecStore(asynchronous(mapper.fs, asynchronous=True), read_only=True, path="rows")
    z = blazarr.open(zarr.storage.WrapperStore(theirs), mode="r", zarr_format=3)
    check_rows(z)
    refused_in_a_child(z, "shares with its parent")


def test_a_forked_child_only_reads_a_zip_that_zarr_python_is_writing(tmp_path):
    def write():
        with pytest.raises(StorageError, match="only by the process that opened it"):
            z[0] = 0

    with zarr.storage.ZipStore(tmp_path / "new.zip", mode="w") as store:
        check_rows_in_children(z := blazarr.create_array(store, data=ROWS, chunks=(1, 4096)))
        fork(write)()
    np.testing.assert_array_equal(blazarr.open(tmp_path / "new.zip", mode="r")[...], ROWS)


def refused_in_a_child(z, cause):
    def read():
        with pytest.raises(StorageError, match=cause):
            z[0]

    fork(read)()


def test_a_forked_child_refuses_a_file_that_it_cannot_open_again(tmp_path):
    with gzip.open(archive(tmp_path, "gztar")) as file:
        file.name = "rows"  # from which fsspec infers no further compression
        z = blazarr.open(fsspec.filesystem("tar", fo=file).get_mapper("rows"), mode="r")
        refused_in_a_child(z, "whose position it shares")
        np.testing.assert_array_equal(z[3], ROWS[3])


def test_no_other_process_empties_a_zip_file_that_fsspec_is_writing(tmp_path):
    fs = fsspec.filesystem("zip", fo=str(tmp_path / "new.zip"), mode="w")
    refused_in_a_child(z := blazarr.create_array(fs.get_mapper("rows"), data=ROWS), "open for writing")
    with pytest.raises(StorageError, match="open for writing"):
        pickle.dumps(z)
    assert z.store.with_read_only(True).fs is fs
    fs.close()
    fs.fo.flush()
    np.testing.assert_array_equal(blazarr.open(tmp_path / "new.zip", path="rows", mode="r")[...], ROWS)


def test_local_files_behind_fsspec_get_file_locks(tmp_path):
    wrapped = FsspecStore.from_mapper(fsspec.get_mapper(str(tmp_path)), read_only=True)
    folder = fsspec.filesystem("dir", path=str(tmp_path.parent), fs=fsspec.filesystem("file"))
    for source in (wrapped, StorePath(wrapped), f"local://{tmp_path}", folder.get_mapper(tmp_path.name)):
        assert resolve(source, mode=None).store == blazarr.storage.LocalStore(tmp_path)
    store = resolve(wrapped, mode=None).store
    assert store.read_only and store.origin is wrapped


def test_a_subclass_of_the_local_filesystem_is_not_bypassed(tmp_path):
    class Reversing(type(fsspec.filesystem("file"))):
        def pipe_file(self, path, value):
            super().pipe_file(path, value[::-1])

        def cat_file(self, path, start=None, end=None):
            return super().cat_file(path)[::-1][start:end]

    for name, wrap in (("mapper", lambda mapper: mapper), ("store", FsspecStore.from_mapper)):
        z = blazarr.create_array(
            wrap(Reversing().get_mapper(str(tmp_path / name))), data=VALUES, compressors=None
        )
        assert (tmp_path / name / "c/0/0").read_bytes() == VALUES.tobytes()[::-1]
        np.testing.assert_array_equal(z[...], VALUES)


def test_a_write_through_a_block_cache_is_seen_by_the_next(s3, tmp_path):
    pytest.importorskip("s3fs")
    blazarr.create_array(s3.url, storage_options=s3.options, data=np.ones(4, "u1"), compressors=None)
    options = {"s3": s3.options, "blockcache": {"cache_storage": str(tmp_path)}}
    z = blazarr.open_array(f"blockcache::{s3.url}", storage_options=options, mode="r+")
    z[0], z[1] = 2, 3
    assert z[...].tolist() == blazarr.open(s3.url, storage_options=s3.options)[...].tolist() == [2, 3, 1, 1]


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cached_shard_stays_whole_when_its_origin_changes(tmp_path, cache):
    url, values = f"memory://{uuid.uuid4().hex}", np.random.default_rng(0).random((8, 8))
    origin = blazarr.create_array(url, data=values, **LAYOUT)
    z = blazarr.open(f"{cache}::{url}", storage_options={cache: {"cache_storage": str(tmp_path)}}, mode="r")
    np.testing.assert_array_equal(z[...], values)
    origin[...] = 1
    assert z[1, 1] == values[1, 1]


def test_two_routes_to_one_place_share_their_locks(tmp_path):
    def wrapped():
        return zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path))

    folder = fsspec.filesystem("dir", path="/top", fs=fsspec.filesystem("memory"))
    for pair in ((wrapped(), wrapped()), ("memory://top/a", folder.get_mapper("a"))):
        first, second = (resolve(source, mode=None).store for source in pair)
        assert first._lock_name("c/0") == second._lock_name("c/0") != second._lock_name("c/1")


def test_references_into_a_zip_survive_pickling_and_forking(tmp_path):
    path = archive(tmp_path, "zip")
    with zipfile.ZipFile(path) as packed:
        refs = {
            name.removeprefix("rows/"): [f"zip://{name}"] for name in packed.namelist() if name[-1] != "/"
        }
    options = {"fo": refs, "remote_protocol": "zip", "remote_options": {"fo": path}}
    z = blazarr.open("reference://", mode="r", storage_options=options)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(z))[...], ROWS)
    check_rows_in_children(z)


@pytest.mark.parametrize("key", [5, np.s_[5:9], np.s_[::50_000], ...], ids=str)
@pytest.mark.parametrize("length", [100, 2_000_000])
def test_a_read_outlasts_a_write_between_its_requests(monkeypatch, key, length):
    z = blazarr.create_array(
        zarr.storage.MemoryStore(), data=np.ones(length, "i4"), chunks=length, compressors=None
    )
    store, twos = z.store_path.store, np.full(length, 2, "i4")
    fetch = _AdapterReader._fetch

    def write_then_fetch(reader, span, out):
        if reader._since is not None:  # it has had an answer
            old = store._read(reader.key, None)
            store._set(reader.key, twos.tobytes() if reader.key == "c/0" else bytes(old))
        return fetch(reader, span, out)

    monkeypatch.setattr(_AdapterReader, "_fetch", write_then_fetch)
    assert np.unique(blazarr.open_array(z.store)[key]).tolist() in ([1], [2])


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_web_server_that_fails_behind_a_cache_does_not_give_the_fill_value(tmp_path, cache):
    blazarr.create_array(tmp_path / "a", data=np.array([1, 2, 0, 0, 5, 6]), chunks=2, zarr_format=2)
    options = {"mode": "r", "storage_options": {cache: {"cache_storage": str(tmp_path / "cache")}}}
    with FileServer(tmp_path) as server:
        array = blazarr.open_array(url := f"{cache}::{server.url}/a", **options)
        assert array[:4].tolist() == [1, 2, 0, 0]
        for fault in 503, 401, "reset":
            server.fault = lambda request, fault=fault: fault
            with pytest.raises(StorageError, match="a/2"):
                array[4:]
        server.fault = lambda request: 403 if server.answer(request)[0] == 404 else None
        with pytest.raises(Exception) as told:
            array.store.fs.cat_file(f"{server.url}/absent")
        if told.type is FileNotFoundError:  # Older releases of fsspec raise the real error themselves.
            assert blazarr.open_array(url, **options)[:4].tolist() == [1, 2, 0, 0]
            server.fault = lambda request: "reset"
            assert blazarr.open_array(url, **options)[:2].tolist() == [1, 2]
