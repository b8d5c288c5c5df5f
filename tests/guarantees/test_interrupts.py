"""Ctrl-C in an interactive session, which keeps the traceback and all that it refers to."""

import contextlib
import itertools
import threading
import time

import numpy as np
import obstore.store
import pytest
import zarr

import blazarr
from blazarr import locking
from blazarr.config import Settings
from blazarr.engine import caches, objects, pool, turns
from blazarr.nodes import background, node, streaming
from blazarr.storage import adapter, base, chatter, file_lock, filesystems, local_writer, locks, object_store
from tests.guarantees.helpers import before_each, interrupted_at, posix_only, recorded, until

pytestmark = posix_only
LOCKING = [adapter, base, contextlib, file_lock, filesystems, local_writer, locking, locks, node, objects]
STORES = {
    "directory": lambda folder: folder,
    "without file locks": lambda folder: folder,
    "memory": lambda folder: blazarr.storage.MemoryStore(),
    "zip": lambda folder: blazarr.storage.ZipStore(folder / "a.zip", mode="w"),
    "fsspec": lambda folder: f"memory://{folder.name}",
    "zarr-python": lambda folder: zarr.storage.MemoryStore(),
}
CHANGES = {
    "part of a chunk": lambda array: array.__setitem__((0, 0), 3),
    "whole chunks": lambda array: array.__setitem__(..., [1, 2, 3, 4]),
    "attributes": lambda array: array.attrs.update(a=1),
    "no change of shape": lambda array: array.resize(array.shape),
}


def interruptions(call, modules):
    """Stop `call` at each place in turn, and yield while its traceback is alive."""
    for number in itertools.count():
        try:
            with interrupted_at(number, modules):
                call()
        except KeyboardInterrupt:
            yield
        else:
            break
    assert number > 3


def assert_no_interruption_blocks_another_thread(change, modules):
    for _ in interruptions(change, modules):
        thread = threading.Thread(target=change, daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive(), "a lock is still held"


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("store", STORES)
def test_no_lock_stays_held(tmp_path, store, change):
    options = {"chunks": (2, 4), "config": {"file_locks": store != "without file locks"}}
    array = blazarr.create_array(STORES[store](tmp_path), data=np.ones((4, 4), "u1"), **options)
    assert_no_interruption_blocks_another_thread(lambda: CHANGES[change](array), LOCKING)


@pytest.mark.parametrize("how", ["put", "update"])
def test_no_lock_on_an_object_in_a_bucket_stays_held(how):
    bucket = blazarr.storage.ObjectStore(obstore.store.MemoryStore())

    def change():
        if how == "put":
            bucket.put("key", [b"new"], Settings())
        else:
            objects.update_object(bucket, "key", Settings(), lambda _: b"new")

    assert_no_interruption_blocks_another_thread(change, [locking, locks, object_store])


@pytest.fixture
def one_worker(monkeypatch):
    monkeypatch.setattr(pool, "_pool", pool._Pool())
    assert_the_worker_helps()


def assert_the_worker_helps():
    both = threading.Barrier(2, timeout=20)
    pool.run(range(2), lambda _: both.wait(), 2)
    until(lambda: pool._pool.idle == 1)


@pytest.mark.parametrize("work", ["flat", "nested", "in turns", "on one seat"])
def test_the_pool_keeps_its_worker_and_no_task_outlasts_the_call(one_worker, work):
    caller, running = threading.get_ident(), []

    def step(_):
        if threading.get_ident() == caller:
            time.sleep(0.001)
        else:
            running.append(True)
            time.sleep(0.003)
            running.pop()

    def call():
        order, seats = turns.Turns(), turns.Seats(1)

        def seated(number):
            with seats:
                step(number)

        tasks = {
            "flat": step,
            "nested": lambda number: pool.run(range(2), step, 2),
            "in turns": lambda number: (step(number), order.wait(number), order.advance()),
            "on one seat": seated,
        }
        pool.run(range(3), tasks[work], 2)

    for _ in interruptions(call, [pool, threading, turns]):
        assert not running
        assert_the_worker_helps()


def test_a_turn_at_short_calls_that_was_never_ended_delays_only_the_next():
    def call():
        with chatter.Chatter(100, 0):
            return chatter._floor._is_owned()

    for _ in interruptions(call, [chatter]):
        had_turns = []
        thread = threading.Thread(target=lambda: had_turns.extend([call(), call()]))  # noqa: B023
        thread.start()
        thread.join()
        assert had_turns[1]


def test_chunks_are_cached_again_after_a_write_that_was_stopped_as_it_began():
    array = blazarr.create_array({}, data=np.ones(4, "u1"), config={"chunk_cache_bytes": 1 << 20})
    change = caches.changing(array._engine.array, ["c/0"])
    for _ in interruptions(change.__enter__, [caches]):
        with recorded(caches.decoded, "put") as kept:
            caches.forget_cached()
            assert array[0] == 1
        assert len(kept) == 1
    change.__exit__()


@pytest.mark.parametrize("shards", [None, (4, 3)])
@pytest.mark.parametrize("stopped", ["append", "flush", "close"])
def test_a_streaming_writer_keeps_the_frames_that_it_took(monkeypatch, shards, stopped):
    monkeypatch.setattr(streaming, "_LEAST_BUFFER_BYTES", 1)
    monkeypatch.setattr(streaming, "_SPARE_BYTES", 1)
    frames, state = np.arange(1, 28, dtype="u1").reshape(9, 3), {}

    def begin():
        array = blazarr.create_array({}, shape=(0, 3), dtype="u1", chunks=(2, 3), shards=shards)
        state.update(array=array, writer=array.writer())
        state["writer"].append(frames[:3])

    def call():
        getattr(state["writer"], stopped)(*[frames[3]] * (stopped == "append"))

    # A slow store, so that the frames are read after the caller has gone on.
    with before_each(streaming.Publisher, "store", lambda *_: time.sleep(0.001)):
        begin()
        for _ in interruptions(call, [background, streaming]):
            later = frames[:0] if stopped == "close" else frames[4:]
            if len(later):
                state["writer"].append(later)
            state["writer"].close()
            expected = [[*frames[:3], *later]] + [frames] * (stopped == "append")
            assert any(np.array_equal(state["array"][...], each) for each in expected)
            begin()
        state["writer"].close()


@pytest.mark.parametrize("shards", [None, (1, 4, 1, 3), (2, 4, 2, 3)])
@pytest.mark.parametrize("inner", ["flush", "close"])
@pytest.mark.parametrize("outer", ["append", "flush", "close"])
def test_a_signals_handler_may_flush_or_close_a_writer_at_any_point(monkeypatch, shards, inner, outer):
    monkeypatch.setattr(streaming, "_LEAST_BUFFER_BYTES", 1)
    monkeypatch.setattr(streaming, "_SPARE_BYTES", 1)
    monkeypatch.setattr(locking, "PATIENCE", 0.001)
    frames = np.arange(1, 37, dtype="u1").reshape(12, 1, 3)
    options = {"shape": (0, 6, 1, 3), "dtype": "u1", "chunks": (1, 2, 1, 3), "shards": shards}
    for number in itertools.count():
        array, seen = blazarr.create_array({}, **options), []
        writer = array.writer()
        writer.append(frames[:3])

        def handle():
            if not writer._closed:  # noqa: B023
                getattr(writer, inner)()  # noqa: B023
            seen.append(array[...].reshape(-1, 1, 3))  # noqa: B023

        with contextlib.suppress(*[ValueError] * (inner == "close")):  # the writer is closed
            with interrupted_at(number, [background, streaming], handle):
                getattr(writer, outer)(*[frames[3:8]] * (outer == "append"))
            if outer != "close":
                writer.append(frames[8 if outer == "append" else 3 :])
        writer.close()
        if not seen:
            break
        stored = array[...].reshape(-1, 1, 3)
        for found in (*seen, stored):
            count = found.any(axis=(1, 2)).sum()
            assert count >= 3 and np.array_equal(found[:count], frames[:count])
        assert count == 12 or "close" in (inner, outer)
    assert number > 3


def test_a_second_interruption_does_not_wait_for_a_stuck_store():
    go_on, writer = threading.Event(), blazarr.create_array({}, shape=(0, 3), dtype="u1").writer()
    writer.append([1, 2, 3])

    def interrupt(_):
        raise KeyboardInterrupt

    with before_each(streaming.Publisher, "store", lambda *_: go_on.wait(20)):
        with before_each(locking.Bell, "wait", interrupt), pytest.raises(KeyboardInterrupt):
            writer.close()
        assert writer._background._thread.is_alive()
        go_on.set()
