"""What threads do beside the work itself."""

import mmap
import platform
import threading

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, GzipCodec, ZstdCodec
from blazarr.codecs.blosc import Blosc
from blazarr.engine import cores, paging, pool, read, tuning, write
from blazarr.locking import Bell
from blazarr.storage import chatter
from blazarr.storage.linux import is_unfiltered
from tests.guarantees.helpers import before_each, recorded, until
from tests.support.processes import output_of, python


@pytest.mark.parametrize(
    ("options", "spares"),
    [
        ({}, [False, True]),
        ({"config": {"durable": True}}, [True, True]),
        ({"config": {"max_workers": 2}}, [False, False]),
        ({"chunks": (5, 1 << 17)}, [False, False]),
        ({"shards": (2, 1 << 17)}, [False, False]),
        ({"shards": (2, 1 << 17), "compressors": None}, [False, True]),
    ],
    ids=str,
)
def test_only_a_write_that_will_wait_for_the_disk_takes_spare_threads(tmp_path, monkeypatch, options, spares):
    monkeypatch.setattr(cores, "thread_count", lambda settings: 2)
    options = {"chunks": (1, 1 << 17)} | options
    array = blazarr.create_array(tmp_path, shape=(16, 1 << 17), dtype="u4", **options)
    with recorded(write.Write, "run") as writes:
        array[:] = 1
        array[:] = 2
    assert [each.effort.width for (each,) in writes] == [2 + tuning.SPARE_THREADS * on for on in spares]
    assert (array[:] == 2).all()


def test_tasks_on_the_side_run_on_a_worker_and_end_with_the_block():
    begun, ended, go_on = [], [], threading.Event()

    def task(_):
        begun.append(threading.current_thread())
        ended.append(go_on.wait(30))

    # The task is let go only by the caller's waiting for it.
    with before_each(Bell, "wait", lambda *_: go_on.set()), pool.meanwhile(range(9), task):
        until(lambda: begun)
    assert begun != [threading.current_thread()] and ended == [True]


@pytest.mark.parametrize("width", [1, 3])
def test_a_lookahead_keeps_the_order_and_its_bounds(width):
    drawn, threads = [], set()

    def double(number):
        threads.add(threading.get_ident())
        return 2 * number

    with pool.Lookahead(width) as lookahead:
        for place, result in enumerate(lookahead.map(double, (drawn.append(n) or n for n in range(200)), 4)):
            assert result == 2 * place and len(drawn) <= place + 5
    assert place == 199 and (width > 1 or threads == {threading.get_ident()})


def test_a_failed_lookahead_waits_for_its_workers_and_raises_the_cause():
    caller, begun, ended, go_on = threading.current_thread(), [], [], threading.Event()

    def task(number):
        if threading.current_thread() is caller:
            until(lambda: begun)
            raise OSError("no room")
        begun.append(number)
        ended.append(go_on.wait(30))

    with (
        pytest.raises(OSError, match="no room"),
        before_each(Bell, "wait", lambda *_: go_on.set()),
        pool.Lookahead(2) as lookahead,
    ):
        list(lookahead.map(task, range(50), 3))
    assert ended == [True] and len(begun) == 1


@pytest.mark.skipif(not is_unfiltered(), reason="needs Linux, with no filter of system calls")
@pytest.mark.parametrize(("size", "pieces"), [(1 << 20, 1), (9 << 20, 3)])
def test_only_fresh_memory_is_paged_in_and_no_byte_changes(size, pieces):
    result = np.frombuffer(mmap.mmap(-1, size), "u1")[100:]
    result[:5000] = 7
    with recorded(pool, "meanwhile") as offers:
        for _ in range(2):
            paging.while_planning(result)
            paging.while_decoding(result)
            if any(map(offers[0][1], offers[0][0])):
                pytest.skip("needs Linux 5.14")
    assert [len(tasks) for tasks, _ in offers] == [pieces]
    assert (result[:5000] == 7).all() and not result[5000:].any()


@pytest.mark.parametrize(
    ("compressors", "workers", "offers"), [("auto", 2, 1), ("auto", 1, 0), (None, 2, 0)], ids=str
)
def test_only_a_thread_that_a_stream_leaves_idle_pages_for_it(tmp_path, compressors, workers, offers):
    values = np.arange(3 << 20, dtype="u4")
    options = {"chunks": values.shape, "compressors": compressors, "config": {"max_workers": workers}}
    array = blazarr.create_array(tmp_path, data=values, **options)
    with recorded(paging, "while_decoding") as calls:
        assert np.array_equal(array[:], values)
    assert len(calls) == offers


@pytest.mark.parametrize(("shard_rows", "ahead"), [(4096, True), (2048, False)])
def test_slabs_are_copied_ahead_only_where_objects_are_fewer_than_threads(tmp_path, shard_rows, ahead):
    values = np.arange(1, (16 << 20) + 1, dtype="u4").reshape(4096, -1)
    options = {"chunks": (2048, 2048), "shards": (shard_rows, 4096), "config": {"max_workers": 2}}
    with recorded(pool.Lookahead, "map") as calls:
        array = blazarr.create_array(tmp_path, data=values, compressors=None, **options)
    array[5:-5, ::3] = values[5:-5, ::3] = 7
    assert np.array_equal(array[:], values) and len(calls) == 4 * ahead


@pytest.mark.parametrize(
    ("cname", "nbytes", "in_turns"), [("lz4", 4096, True), ("lz4", 16384, False), ("zstd", 4096, False)]
)
def test_threads_take_turns_at_brief_calls_of_a_codec(cname, nbytes, in_turns):
    values, held = np.arange(32 * nbytes, dtype="u2").view("u1"), []
    options = {"chunks": (nbytes,), "compressors": BloscCodec(cname=cname), "config": {"max_workers": 1}}
    with before_each(Blosc, "encode", lambda *_: held.append(chatter._floor._is_owned())):
        array = blazarr.create_array({}, data=values, **options)
    assert held == [in_turns] * 64
    assert np.array_equal(array[:], values)


@pytest.mark.parametrize(("cname", "chunks", "threads"), [("lz4", 4, 1), ("lz4", 8, 2), ("zstd", 4, 2)])
def test_a_quick_encoder_needs_more_work_before_it_wakes_a_thread(cname, chunks, threads):
    values = np.arange(chunks << 15, dtype="u4")
    options = {"chunks": (1 << 15,), "compressors": BloscCodec(cname=cname), "config": {"max_workers": 2}}
    with recorded(write.Write, "run") as writes:
        array = blazarr.create_array({}, data=values, **options)
    assert [each.effort.threads for (each,) in writes] == [threads]
    assert np.array_equal(array[:], values)


def test_without_the_gil_tasks_stay_on_the_callers_thread(monkeypatch):
    monkeypatch.setattr(pool, "_HAS_GIL", False)
    seen = []

    def task(_):
        seen.append((threading.get_ident(), len(pool._pool.open)))

    with pytest.warns(UserWarning, match="PYTHON_GIL=1"):
        pool.run(range(9), task, 4)
    assert seen == [(threading.get_ident(), 0)] * 9


@pytest.mark.parametrize(
    ("codec", "background", "threads"),
    [(ZstdCodec(), 0, 1), (GzipCodec(), 0, 1), (ZstdCodec(), 1, 1), (GzipCodec(), 1, 2)],
    ids=str,
)
def test_short_reads_stay_on_one_thread_while_there_is_little_to_decode(codec, background, threads):
    values = np.random.default_rng(0).integers(1 << 32, size=(1024, 4096), dtype="u4")
    values[32:-32] = background
    options = {"chunks": (1, 4096), "shards": (64, 4096), "compressors": codec, "config": {"max_workers": 2}}
    array = blazarr.create_array({}, data=values, **options)

    def threads_of(rows, calls=1):
        with recorded(read.Read, "run") as reads:
            for _ in range(calls):
                assert np.array_equal(array[rows], values[rows])
        return [each.effort.threads for (each,) in reads]

    sparse, dense = slice(32, 64), slice(32)
    assert threads_of(sparse, 8)[::7] == [2, threads]
    assert threads_of(slice(None)) == [2]
    assert threads_of(dense, 8)[::7] == [threads, 2]


@pytest.mark.parametrize(("key", "threads"), [(np.s_[:, 0], [1, 2]), (np.s_[0, :4096], [1, 1])], ids=str)
def test_a_small_change_to_several_large_shards_is_shared_among_threads(tmp_path, key, threads):
    expected = np.zeros((2, 1 << 19), "u4")
    options = {"chunks": (1, 1024), "shards": (1, 1 << 19), "config": {"max_workers": 2}}
    array = blazarr.create_array(tmp_path, data=expected, **options)
    with recorded(write.Write, "run") as writes:
        array[key] = 1
        array[key] = expected[key] = 2
    assert [each.effort.threads for (each,) in writes] == threads
    assert np.array_equal(array[:], expected)


@pytest.mark.parametrize("compressors", [None, ZstdCodec()], ids=str)
@pytest.mark.parametrize("chunk_rows", [32, 128])
def test_reads_of_parts_of_chunks_get_their_threads_back_after_absent_ones(tmp_path, chunk_rows, compressors):
    options = {"chunks": (chunk_rows, 4096), "compressors": compressors, "config": {"max_workers": 8}}
    array = blazarr.create_array(tmp_path, shape=(1024, 4096), dtype="u4", **options)
    fresh = blazarr.open_array(tmp_path, mode="r").with_config({"max_workers": 8})
    for _ in range(8):
        assert not array[:].any()
    array[:] = values = np.random.default_rng(0).integers(1 << 32, size=array.shape, dtype="u4")
    key = np.s_[: 6 * chunk_rows : chunk_rows]
    with recorded(read.Read, "run") as reads:
        for handle in [*[array] * 16, fresh]:
            assert np.array_equal(handle[key], values[key])
    assert reads[-2][0].effort.threads == reads[-1][0].effort.threads


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets glibc's default size of a thread's stack")
def test_large_chunks_are_written_when_no_thread_can_start(tmp_path):
    code = """
        import ctypes, sys, threading
        import numpy as np, blazarr
        from blazarr.codecs import BloscCodec, GzipCodec, ZstdCodec

        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
        libc.pthread_setattr_default_np(attributes)
        try:
            threading.Thread().start()
        except RuntimeError:
            print("no threads")
        values, config = np.arange(3 << 20, dtype="i4"), {"max_workers": 4}
        zstd = [ZstdCodec(), ZstdCodec(checksum=True), ZstdCodec(level=9)]
        for name, codec in enumerate([*zstd, BloscCodec(), GzipCodec(level=1), None]):
            options = {"name": str(name), "chunks": values.shape, "compressors": codec, "config": config}
            print(np.array_equal(blazarr.create_array(sys.argv[1], data=values, **options)[:], values))
    """
    assert output_of(python(code, tmp_path)).splitlines() == ["no threads", *["True"] * 6]
