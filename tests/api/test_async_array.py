import asyncio
import os
import threading

import numpy as np
import pytest

import blazarr
from blazarr import AsyncArray
from blazarr.nodes import offloading
from blazarr.storage import MemoryStore
from tests.support.http import FileServer
from tests.support.s3 import s3  # noqa: F401

DATA = np.arange(1000)


def test_the_whole_interface(tmp_path):
    async def main():
        z = await AsyncArray.create(tmp_path, shape=(4,), dtype="i4", chunk_shape=(2,))
        await z.setitem(slice(None), [1, 2, 3, 4])
        assert await z.append([5]) == (5,)
        assert await z.resize(6) is z and await z.update_attributes({"a": 1}) is z
        copy = AsyncArray.from_dict(z.store_path, z.metadata.to_dict())
        for each in (z, await AsyncArray.open(tmp_path), await AsyncArray.open_auto(tmp_path), copy):
            assert (each.shape, each.chunks, each.dtype, each.attrs) == ((6,), (2,), "i4", {"a": 1})
            assert (await each.getitem(...)).tolist() == [1, 2, 3, 4, 5, 0]
        assert {z} == {await AsyncArray.open(tmp_path)}
        assert await z.read_many([0, 4]) == [1, 5]
        assert (await z.get_orthogonal_selection([3, 0])).tolist() == [4, 1]
        assert await z.nchunks_initialized() == 3
        assert blazarr.open(tmp_path)[1] == 2  # The blocking API works inside a loop too.

    asyncio.run(main())


def test_a_thousand_reads_share_a_few_threads():
    z = blazarr.array(DATA, chunks=10).async_array

    async def main():
        return await asyncio.gather(*(z.getitem(i) for i in range(1000)))

    before = threading.active_count()
    assert asyncio.run(main()) == DATA.tolist()
    assert threading.active_count() - before <= offloading.MOST_THREADS


class Gated(MemoryStore):
    """Once `closed`, holds each write of a chunk until the gate opens."""

    closed = False

    def begin(self, key, *arguments, **keywords):
        self._wait()
        return super().begin(key, *arguments, **keywords)

    def put(self, key, *arguments):
        self._wait()
        return super().put(key, *arguments)

    def _wait(self):
        if self.closed:
            self.entered.set()
            assert self.gate.wait(20)


def test_the_loop_runs_during_a_write_and_cancelling_stops_it():
    store = Gated()
    z = blazarr.create_array(store, shape=(200, 2**18), dtype="u1", chunks=(1, 2**18))
    store.entered, store.gate, store.closed = threading.Event(), threading.Event(), True

    async def main():
        task = asyncio.create_task(z.async_array.setitem(..., 1))
        while not store.entered.is_set():
            await asyncio.sleep(0.001)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.01)
        still_waiting = not task.done()
        store.gate.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert still_waiting
        return z.nchunks_initialized

    assert asyncio.run(main()) == z.nchunks_initialized < 200


@pytest.mark.parametrize("place", ["folder", "folder without locks", "memory", "zip", "fsspec", "s3"])
def test_a_write_that_waits_for_another_writer_can_be_cancelled(tmp_path, place, request):
    keywords = {"config": {"file_locks": place != "folder without locks"}}
    if place == "s3":
        server = request.getfixturevalue("s3")
        store, keywords["storage_options"] = server.url, server.options
    else:
        others = {"memory": {}, "zip": tmp_path / "a.zip", "fsspec": f"simplecache::file://{tmp_path}"}
        store = others.get(place, tmp_path)
    z = blazarr.create_array(store, data=np.arange(8), chunks=(2,), shards=(8,), **keywords)

    async def main():
        with z.store_path.store.begin("c/0", z._config.resolve()) as rival:
            rival.previous().close()
            cancelled, patient = (asyncio.create_task(z.async_array.setitem(i, -1)) for i in (0, 1))
            await asyncio.wait([cancelled, patient], timeout=0.1)
            cancelled.cancel()
            await asyncio.wait([cancelled], timeout=20)
            states = cancelled.cancelled(), patient.done()
        await patient
        return states

    assert asyncio.run(main()) == (True, False)
    assert z[:3].tolist() == [0, -1, 2]
    z.store.close()
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_works_in_a_forked_child(tmp_path):
    z = blazarr.array(DATA, store=tmp_path).async_array
    assert asyncio.run(z.getitem(5)) == 5
    if (child := os.fork()) == 0:
        try:
            os._exit(int(asyncio.run(asyncio.wait_for(z.getitem(7), 20))))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_cancelled_call_that_has_not_begun_never_does():
    gate, ran = threading.Event(), []

    async def main():
        busy = [asyncio.create_task(offloading.off_loop(gate.wait)) for _ in range(offloading.MOST_THREADS)]
        queued = asyncio.create_task(offloading.off_loop(lambda: ran.append("queued")))
        await asyncio.sleep(0)
        queued.cancel()
        await asyncio.gather(queued, return_exceptions=True)
        gate.set()
        await asyncio.gather(*busy, offloading.off_loop(lambda: ran.append("later")))

    asyncio.run(main())
    assert ran == ["later"]


def test_a_cancelled_read_does_not_wait_to_try_again(tmp_path):
    blazarr.create_array(tmp_path, data=DATA)

    async def main(server):
        array, asked = await AsyncArray.open(server.url), threading.Event()
        server.requests.clear()
        server.fault = lambda request: asked.set() or (503, {"retry-after": 30}, b"")
        task = asyncio.create_task(array.getitem(..., out=np.empty_like(DATA)))
        await asyncio.to_thread(asked.wait)
        task.cancel()
        await asyncio.wait([task])

    with FileServer(tmp_path) as server:
        asyncio.run(main(server))
    assert len(server.requests) == 1


def test_calls_go_on_when_threads_cannot_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async def main():
        with monkeypatch.context() as scarce:
            scarce.setattr(threading.Thread, "start", refuse)
            for _ in range(offloading.MOST_THREADS + 1):
                with pytest.raises(RuntimeError, match="new thread"):
                    await asyncio.wait_for(offloading.off_loop(int), 30)
        assert await asyncio.wait_for(offloading.off_loop(int), 30) == 0
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert await asyncio.gather(*(offloading.off_loop(int) for _ in range(9))) == [0] * 9

    monkeypatch.setattr(offloading, "_threads", {})
    asyncio.run(main())
