"""The pipeline's stores, its concurrent writers, and its manners on zarr-python's event loop."""

import asyncio
import contextvars
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from blazarr.engine import cores
from blazarr.nodes import offloading
from blazarr.storage import LocalStore
from tests.support.http import FileServer
from tests.support.s3 import s3, s3_proxy  # noqa: F401

zarr = pytest.importorskip("zarr")

LAYOUT = {"shape": (8, 6), "chunks": (2, 3), "shards": (8, 6), "dtype": "i4"}
EXPECTED = np.arange(1, 49).reshape(8, 6)


def write_row(z, row):
    for column in range(6):
        z[row, column] = EXPECTED[row, column]


def race(z):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda row: write_row(z, row), range(8)))
    np.testing.assert_array_equal(z[:], EXPECTED)


@pytest.mark.parametrize("kind", ["local", "memory", "wrapped", "obstore-local", "obstore-memory", "fsspec"])
def test_threads_in_one_shard_lose_nothing(pipeline, tmp_path, kind):
    if kind.startswith("obstore"):
        stores = pytest.importorskip("obstore.store")
        inner = stores.LocalStore(tmp_path) if kind == "obstore-local" else stores.MemoryStore()
        store = zarr.storage.ObjectStore(inner)
    elif kind == "fsspec":
        pytest.importorskip("fsspec")
        store = zarr.storage.FsspecStore.from_url(f"memory://{tmp_path.name}")
    else:
        wrapped = zarr.storage.WrapperStore(zarr.storage.LocalStore(tmp_path))
        store = {"local": tmp_path, "memory": {}, "wrapped": wrapped}[kind]
    race(zarr.create_array(store, name="a/b", **LAYOUT))
    assert not pipeline


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_processes_in_one_shard_lose_nothing(pipeline, tmp_path):
    z = zarr.create_array(tmp_path, **LAYOUT)
    z[:] = -1  # so that the parent has threads for its children to lack
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=write_row, args=(z, row), daemon=True) for row in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * 8
    np.testing.assert_array_equal(z[:], EXPECTED)


@pytest.mark.parametrize("client", ["s3fs", "obstore"])
def test_updates_on_s3_are_conditional(pipeline, s3_proxy, client):  # noqa: F811
    place = s3_proxy.s3
    if client == "s3fs":
        pytest.importorskip("s3fs")
        z = zarr.create_array(place.url, storage_options=place.options, **LAYOUT)
    else:
        z = zarr.create_array(zarr.storage.ObjectStore(place.obstore()), **LAYOUT)
    z[:] = EXPECTED
    s3_proxy.requests.clear()
    z[0, 0] = -1
    [put] = [request for request in s3_proxy.requests if request.method == "PUT"]
    assert "if-match" in map(str.lower, put.headers)
    assert z[0, :2].tolist() == [-1, 2] and not pipeline


def test_s3fs_is_kept_for_an_option_that_only_it_has(pipeline, s3):  # noqa: F811
    pytest.importorskip("s3fs")
    options = s3.options | {"s3_additional_kwargs": {"CacheControl": "no-store"}}
    zarr.create_array(s3.url, storage_options=options, **LAYOUT)[:] = EXPECTED
    stored = s3.boto().head_object(Bucket=s3.url.split("/")[2], Key=f"{s3.prefix}/c/0/0")
    assert stored["CacheControl"] == "no-store" and not pipeline


def test_http(pipeline, tmp_path):
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    zarr.create_array(tmp_path, **LAYOUT | {"shape": (16, 6)})[:8] = EXPECTED
    with FileServer(tmp_path) as server:
        z = zarr.open_array(server.url, mode="r")
        assert z[7, 5] == 48 and z[6:10, 0].tolist() == [37, 43, 0, 0] and not pipeline


def test_zip(pipeline, tmp_path):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, shape=(8, 6), chunks=(3, 4), dtype="i4")[:] = EXPECTED
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="r") as store:
        np.testing.assert_array_equal(zarr.open_array(store, mode="r")[:], EXPECTED)
    assert not pipeline


def test_icechunk(pipeline):
    icechunk = pytest.importorskip("icechunk")
    repository = icechunk.Repository.create(icechunk.in_memory_storage())
    session = repository.writable_session("main")
    z = zarr.create_array(session.store, name="a", **LAYOUT)
    race(z)
    first = session.commit("fill")
    session = repository.writable_session("main")
    zarr.open_array(session.store, path="a").append(EXPECTED[:3])
    second = session.commit("append")
    for snapshot, expected in (first, EXPECTED), (second, np.vstack([EXPECTED, EXPECTED[:3]])):
        store = repository.readonly_session(snapshot_id=snapshot).store
        np.testing.assert_array_equal(zarr.open_array(store, path="a", mode="r")[:], expected)
    assert not pipeline


def test_the_loop_runs_while_a_write_waits_for_a_lock(pipeline, tmp_path):
    from blazarr.config import current

    z = zarr.create_array(tmp_path, data=EXPECTED, chunks=(8, 3))
    with ThreadPoolExecutor(1) as thread:
        with LocalStore(tmp_path).begin("c/0/0", current()) as rival:
            rival.previous().close()
            waiting = thread.submit(z.__setitem__, (0, 0), -1)
            for row in range(8):
                z[row, 4] = 0
                assert z[row, 0] == EXPECTED[row, 0]
            assert not waiting.done()
        waiting.result(30)
    assert z[0].tolist() == [-1, 2, 3, 4, 0, 6]


class ThreadedStore(zarr.storage.WrapperStore):
    """Needs a thread of the loop's own executor for each read, and notes the loops that await it."""

    loops = None

    async def get(self, key, prototype, byte_range=None):
        if self.loops is not None:
            self.loops.add(asyncio.get_running_loop())
        await asyncio.to_thread(int)
        return await super().get(key, prototype, byte_range)


def test_more_calls_than_threads_do_not_deadlock(pipeline):
    z = zarr.create_array(ThreadedStore(zarr.storage.MemoryStore()), **LAYOUT)._async_array

    async def many():
        await asyncio.gather(*(z.setitem(at, value) for at, value in np.ndenumerate(EXPECTED)))
        return await asyncio.gather(*(z.getitem(row % 8) for row in range(80)))

    np.testing.assert_array_equal(zarr.core.sync.sync(many(), timeout=60), np.tile(EXPECTED, (10, 1)))
    assert not pipeline


def test_on_the_callers_loop(pipeline, tmp_path):
    local = zarr.create_array(tmp_path, data=EXPECTED, chunks=(3, 3))
    bound = zarr.open_array(ThreadedStore(local.store))

    async def main():
        np.testing.assert_array_equal(await local._async_array.getitem(...), EXPECTED)
        assert not pipeline
        bound.store.loops = set()
        np.testing.assert_array_equal(await bound._async_array.getitem(...), EXPECTED)
        assert bound.store.loops == {asyncio.get_running_loop()}

    asyncio.run(main())


def test_a_batch_is_one_call_within_zarrs_thread_limit(pipeline, tmp_path, monkeypatch):
    from blazarr.engine import cached_read

    pytest.importorskip("zarr", minversion="3.1.6", reason="older ones await only basic selections")
    z = zarr.create_array(tmp_path, data=np.ones((64, 64, 64)), chunks=(16, 16, 16))
    calls = []

    class Watched(cached_read.Read):
        def run(self):
            calls.append(
                (len(self.regions), cores.thread_count(self.settings), threading.current_thread().name)
            )
            super().run()

    monkeypatch.setattr(cached_read, "Read", Watched)
    # Set without `sync`, which would shrink the loop's executor for the other tests.
    with zarr.config.set({"threading.max_workers": 1}):
        for key in ..., (slice(3, 60, 5), [40, 1, 20], 7):
            assert asyncio.run(z.async_array.get_orthogonal_selection(key)).all()
    assert [call[:2] for call in calls] == [(1, 1)] * 2
    assert threading.current_thread().name not in [call[2] for call in calls]


def test_a_tilde_is_a_folder_as_it_is_to_zarr_python(pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    zarr.create_array(zarr.storage.LocalStore("~/a"), **LAYOUT)[:] = EXPECTED
    (folder,) = (found.parent for found in tmp_path.rglob("zarr.json"))
    assert list(tmp_path.rglob("0/0")) == [folder / "c/0/0"] and not pipeline


def test_chunks_that_lie_alone_under_the_home_folder_are_found(pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    zarr.create_array(tmp_path / "home/a", **LAYOUT)[:] = EXPECTED
    assert not zarr.create_array(zarr.storage.LocalStore("~/a"), **LAYOUT)[:].any()  # those are another's
    (tmp_path / "home/a/zarr.json").unlink()
    np.testing.assert_array_equal(zarr.open_array(zarr.storage.LocalStore("~/a"))[:], EXPECTED)


def test_a_subclass_of_s3fs_sees_every_chunk(pipeline, s3):  # noqa: F811
    s3fs = pytest.importorskip("s3fs")

    class Reversing(s3fs.S3FileSystem):
        async def _pipe_file(self, path, data, **options):
            return await super()._pipe_file(path, bytes(data)[::-1], **options)

        async def _cat_file(self, path, **options):
            return (await super()._cat_file(path, **options))[::-1]

    bucket = s3.url.split("/")[2]
    store = zarr.storage.FsspecStore(Reversing(asynchronous=True, **s3.options), path=f"{bucket}/{s3.prefix}")
    z = zarr.create_array(store, data=np.uint8([1, 2, 3]), compressors=None)
    assert s3.boto().get_object(Bucket=bucket, Key=f"{s3.prefix}/c/0")["Body"].read() == b"\3\2\1"
    assert z[:].tolist() == [1, 2, 3] and not pipeline


def test_a_store_sees_the_callers_context_variables(pipeline):
    tenant, seen = contextvars.ContextVar("tenant", default=None), set()

    class ByTenant(zarr.storage.WrapperStore):
        async def set(self, key, value):
            await asyncio.sleep(0.002)  # so that other threads join in
            seen.add(tenant.get())
            await super().set(key, value)

    tenant.set("first")
    zarr.create_array(ByTenant(zarr.storage.MemoryStore()), data=EXPECTED, chunks=(1, 1))
    assert seen == {"first"} and not pipeline


def test_a_store_may_answer_from_another_array_when_every_thread_is_taken(pipeline, monkeypatch):
    monkeypatch.setattr(offloading, "_threads", {})
    monkeypatch.setattr(offloading, "MOST_THREADS", 1)
    source = zarr.create_array({}, data=np.uint8([1, 2]))

    class Doubled(zarr.storage.WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            if key != "c/0":
                return await super().get(key, prototype, byte_range)
            values = await asyncio.wait_for(source._async_array.getitem(...), 30)
            return prototype.buffer.from_bytes((2 * values).tobytes())

    z = zarr.create_array(Doubled(zarr.storage.MemoryStore()), shape=2, dtype="u1", compressors=None)
    assert z[:].tolist() == [2, 4] and not pipeline
