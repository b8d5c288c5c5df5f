"""Calls that are made within another, as by a signal's handler, or while Python ends."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from blazarr.engine import caches
from blazarr.nodes.publishing import Publisher
from blazarr.storage import ZipStore, files, zip_archive
from blazarr.storage.zip_archive import Archive
from tests.support.processes import fork, output_of, python


@pytest.fixture
def interrupt(monkeypatch):
    """Run a signal's handler just after the next call of a function."""
    before = signal.getsignal(signal.SIGTERM)

    def interrupt(owner, name, handler):
        original = getattr(owner, name)

        def interrupted(*arguments, **options):
            monkeypatch.setattr(owner, name, original)
            result = original(*arguments, **options)
            signal.raise_signal(signal.SIGTERM)
            return result

        signal.signal(signal.SIGTERM, lambda *_: handler())
        monkeypatch.setattr(owner, name, interrupted)

    yield interrupt
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def zipped(tmp_path):
    store = ZipStore(tmp_path / "a.zip", mode="w")
    yield store, blazarr.create_array(store, data=np.array([1, 2, 3]), chunks=(1,), compressors=None)
    store.close()


def saved(store):
    store.close()
    return blazarr.open(ZipStore(store.path.open("rb")), mode="r")[:].tolist()


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("place", [(files, "write"), (zip_archive, "read_directory")])
def test_a_handler_may_write_to_a_zip_within_a_write(zipped, interrupt, place, closes):
    store, z = zipped
    store.flush()

    def handler():
        z[1] = 8
        if closes:
            store.close()

    interrupt(*place, handler)
    z[0] = 7
    assert saved(store) == [7, 8, 3]


def test_a_handler_may_write_to_a_zip_between_a_seek_and_its_write(zipped, monkeypatch):
    store, z = zipped
    write = files.write

    def after_another(*arguments):
        monkeypatch.setattr(files, "write", write)
        z[1] = 8
        write(*arguments)

    monkeypatch.setattr(files, "write", after_another)
    z[0] = 7
    assert saved(store) == [7, 8, 3]


@pytest.mark.parametrize("place", [(files, "write"), (Archive, "_start_changes"), (Archive, "_load")])
def test_a_handler_may_close_a_zip_within_a_write(zipped, interrupt, place):
    store, z = zipped
    seen = []
    interrupt(*place, lambda: seen.append(saved(store)))
    z[0] = 7
    z[1] = 8
    assert seen == [[1, 2, 3]]
    assert saved(store) == [7, 8, 3]


def test_a_write_is_kept_if_another_thread_closes_the_zip_as_it_begins(zipped, monkeypatch):
    store, z = zipped
    set_entry = Archive.set

    def after_closing(*arguments):
        with ThreadPoolExecutor(1) as other:
            other.submit(store.close).result()
        set_entry(*arguments)

    monkeypatch.setattr(Archive, "set", after_closing)
    z[0] = 7
    assert saved(store) == [7, 2, 3]


@pytest.mark.parametrize("closes", [False, True])
def test_a_handler_cannot_cut_into_the_saving_of_a_zip(zipped, interrupt, closes):
    store, z = zipped
    interrupt(Archive, "_copy", store.close if closes else lambda: z.__setitem__(0, 7))
    with pytest.raises(RuntimeError, match=r"cannot (save|write to) .*a\.zip"):
        store.flush()
    assert saved(store) == [1, 2, 3]


def test_a_handler_may_open_a_zip_that_is_being_saved(zipped, interrupt):
    store, _ = zipped
    interrupt(os, "replace", lambda: blazarr.open(store.path, mode="r"))
    assert saved(store) == [1, 2, 3]


def test_a_handler_does_not_wait_for_the_document_that_it_interrupted(tmp_path, interrupt):
    group = blazarr.create_group(tmp_path, attributes={"step": 1})
    interrupt(files, "write", lambda: group.attrs.update(preempted=True))
    with pytest.raises(RuntimeError, match="cannot change file://"):
        group.attrs["step"] = 2
    group.attrs["preempted"] = True
    assert dict(blazarr.open_group(tmp_path).attrs) == {"step": 1, "preempted": True}


def test_a_handlers_write_or_read_leaves_nothing_stale_in_the_chunk_cache(tmp_path, interrupt):
    with blazarr.config.set({"chunk_cache_bytes": 1 << 20}):
        z = blazarr.create_array(tmp_path, data=[1, 2])
        interrupt(caches.decoded, "_drop", lambda: z.__setitem__(0, 7))
        assert [z[0], z[0]] == [1, 7]
        interrupt(caches.decoded, "forget", lambda: z[0])
        z[0] = 8
        assert z[0] == 8


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_a_streaming_writer_in_a_reference_cycle_keeps_its_frames(tmp_path, name):
    cycle = [blazarr.create_array(tmp_path / name, shape=(0, 2), chunks=(8, 2), dtype="i4").writer()]
    cycle[0].append([[1, 2], [3, 4]])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert blazarr.open(tmp_path / name, mode="r")[:].tolist() == [[1, 2], [3, 4]]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # a timeout in the collector
@pytest.mark.parametrize("collector", ["its thread", "its thread, as it is held", "a lock's holder"])
def test_a_generator_that_is_collected_within_with_keeps_its_frames(tmp_path, monkeypatch, collector):
    z = blazarr.create_array(tmp_path / "a", shape=(0, 1 << 20), chunks=(16, 1 << 20), dtype="u1")
    abandoned, before = threading.Event(), set(threading.enumerate())

    def collecting(call):
        def collect_first(*arguments, **options):
            abandoned.wait(10)
            gc.collect()
            return call(*arguments, **options)

        return collect_first

    def record():
        with z.writer() as writer:
            writer.append(np.ones((16, 1 << 20), "u1"))
            writer.append(np.ones(1 << 20, "u1"))
            yield writer if collector.endswith("held") else None

    if collector.startswith("its thread"):
        monkeypatch.setattr(Publisher, "store", collecting(Publisher.store))
    cycle = [record()]
    _held = next(cycle[0])
    cycle.append(cycle)
    del cycle
    abandoned.set()
    if collector == "a lock's holder":
        monkeypatch.setattr(caches.decoded, "forget", collecting(caches.decoded.forget))
        caches.forget_cached()
    for thread in set(threading.enumerate()) - before:
        thread.join(5 if thread.name == "blazarr-writer" else 0)
    assert blazarr.open(tmp_path / "a").shape == (17, 1 << 20)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_saves_a_zip_that_its_parent_has_open(tmp_path):
    path = tmp_path / "a.zip"
    blazarr.save_array(path, np.array([1, 2]))
    held = blazarr.open(path, mode="r")
    worker = multiprocessing.get_context("fork").Process(target=lambda: blazarr.open(path).__setitem__(0, 7))
    worker.start()
    worker.join(60)
    assert blazarr.open(held.store.path, mode="r")[:].tolist() == [7, 2]


def test_a_finalizer_in_a_reference_cycle_may_write_to_a_zip(tmp_path):
    class Log:
        def __init__(self):
            self.z, self.cycle = blazarr.create_array(tmp_path / "a.zip", data=[1, 2]), self

        def __del__(self):
            self.z[0] = 7

    Log()
    gc.collect()
    assert blazarr.open(tmp_path / "a.zip", mode="r")[:].tolist() == [7, 2]


def test_a_child_may_close_a_zip_that_its_parent_is_changing(zipped):
    store, _ = zipped
    fork(store.close)()
    assert saved(store) == [1, 2, 3]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.parametrize("saves", [False, True])
def test_a_daemon_is_told_of_the_changes_that_its_parent_left_unsaved(tmp_path, saves):
    code = f"""
        import os, sys, time, blazarr
        store = blazarr.storage.ZipStore(sys.argv[1], mode="w")
        blazarr.create_array(store, data=[1, 2, 3])
        parent = os.getpid()
        if os.fork():
            {"store.close()" if saves else "pass"}
            os._exit(0)
        while os.getppid() == parent:
            time.sleep(0.01)
        try:
            store.close()
        except blazarr.errors.StorageError as error:
            print(error)
    """
    assert ("has ended without saving it" in output_of(python(code, tmp_path / "a.zip"))) != saves


def test_a_write_as_python_ends_starts_no_thread(tmp_path):
    code = """
        import functools, os, sys, threading, numpy as np, blazarr
        class Saver:
            def __init__(self):
                self.values = np.arange(1 << 21) + 1
                with blazarr.config.set({"threading.max_workers": 1}):
                    self.z = blazarr.create_array(sys.argv[1], data=self.values + 1, chunks=1 << 18)
            def __del__(self):
                self.z[:] = self.values
        saver = Saver()
        threading.Thread.start = functools.partial(os.write, 1, b"started")
    """
    assert output_of(python(code, tmp_path, environment={"BLAZARR_THREADING__MAX_WORKERS": "4"})) == ""
    assert np.array_equal(blazarr.open(tmp_path)[:], np.arange(1 << 21) + 1)
