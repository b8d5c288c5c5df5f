"""Arrays under threads, fork and Ctrl-C, and over a long life."""

import gc
import os
import pickle
import sys
import threading

import numpy as np
import pytest

import blazarr
from blazarr.errors import CorruptChunkError
from tests.guarantees.helpers import (
    exit_code,
    files,
    fork,
    in_threads,
    open_descriptors,
    posix_only,
    run_python,
    strays,
)

DATA = np.random.default_rng(0).integers(1, 50, (64, 128, 128), "u2")


@pytest.fixture(params=[None, (32, 128, 128)], ids=["chunks", "shards"])
def array(request, tmp_path):
    config = {"max_workers": 4}
    return blazarr.create_array(tmp_path, data=DATA, chunks=(16, 32, 32), shards=request.param, config=config)


def test_threads_share_one_handle(array):
    def work(number):
        generator = np.random.default_rng(number)
        for step in range(12):
            key = tuple(slice(*sorted(generator.integers(0, n + 1, 2))) for n in DATA.shape)
            if number == 0:
                array.attrs["step"] = step
            elif number == 1:
                array[key] = DATA[key]
            np.testing.assert_array_equal(array[key], DATA[key])
            np.testing.assert_array_equal(array.read_many([step, key])[0], DATA[step])

    in_threads(work, 8)


def test_a_pickle_is_small_however_much_was_read(array):
    cached = array.with_config({"chunk_cache_bytes": 1 << 24})
    cached[...]
    assert len(pickle.dumps(cached)) < 2000
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(cached))[3], DATA[3])


@posix_only
def test_a_child_forked_while_the_pool_is_busy(array):
    stop, cached = threading.Event(), array.with_config({"chunk_cache_bytes": 1 << 24})

    def keep_busy():
        while not stop.is_set():
            array[1:] = cached[1:]
            array.attrs["busy"] = True

    def child():
        array[1:40] = DATA[1:40]
        array.attrs["child"] = True
        np.testing.assert_array_equal(cached[...], DATA)
        assert any(thread.name == "blazarr" for thread in threading.enumerate())

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        assert [exit_code(fork(child)) for _ in range(6)] == [0] * 6
    finally:
        stop.set()
        busy.join()


FORKED_DURING_AN_IMPORT = """
    import os, signal, sys, threading, blazarr, logging

    folder, module = sys.argv[1:]
    importing, forking = threading.Event(), threading.Event()

    class Slow:
        def find_spec(self, name, *rest):
            if name == module:
                importing.set()
                forking.wait()
                logging.getLogger(name)  # as many modules do

    sys.meta_path.insert(0, Slow())
    os.register_at_fork(before=forking.set)
    threading.Thread(target=lambda: blazarr.open_array(folder).compressors).start()
    assert importing.wait(30)
    if not os.fork():
        signal.alarm(20)
        array = blazarr.open_array(folder)
        print(array.compressors[0].level, array[1, 2, 3], flush=True)
        os._exit(0)
    os.wait()
"""


@posix_only
@pytest.mark.parametrize("module", ["numcodecs.registry", "zstandard", "blazarr.codecs.classes"])
def test_a_child_forked_while_a_thread_opens_its_first_array(module, tmp_path):
    blazarr.create_array(tmp_path, data=DATA[:2], compressors=blazarr.codecs.ZstdCodec(level=2))
    done = run_python(FORKED_DURING_AN_IMPORT, tmp_path, module)
    assert done.stdout.split() == ["2", str(DATA[1, 2, 3])], done.stderr


INTERRUPTED = """
    import os, signal, sys, threading, numpy, blazarr
    from blazarr.codecs.chain import Chain

    folder, method, threads = sys.argv[1:]
    array = blazarr.open_array(folder, config={"max_workers": int(threads)})
    original, done, heard = getattr(Chain, method), [], threading.Event()

    def handle(*arguments):
        heard.set()
        signal.default_int_handler(*arguments)

    def counted(self, chunks, *rest):
        done.append(len(chunks))
        if len(done) >= 3 and not heard.is_set():
            if first.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            heard.wait()
        return original(self, chunks, *rest)

    first = threading.Lock()
    signal.signal(signal.SIGINT, handle)
    setattr(Chain, method, counted)
    try:
        array[...] if method == "decode_into" else array.__setitem__(..., numpy.arange(array.shape[1]))
    except KeyboardInterrupt:
        at_return = sum(done)
    setattr(Chain, method, original)
    array[:8] = 3
    assert (array[:8] == 3).all() and sum(done) == at_return
    print(at_return)
"""


@posix_only
@pytest.mark.parametrize(
    ("method", "shards", "threads"),
    [
        ("decode_into", None, 4),
        ("decode_into", 1, 1),
        ("decode_into", 1, 4),
        ("encode", None, 1),
        ("encode", None, 4),
        ("encode", 1, 4),
    ],
)
def test_ctrl_c_stops_a_long_call_and_the_pool_goes_on(tmp_path, method, shards, threads):
    shape = (400, 1 << 19)
    array = blazarr.create_array(
        tmp_path, shape=shape, chunks=(1, shape[1]), shards=shards and shape, dtype="u1"
    )
    array[...] = 1
    result = run_python(INTERRUPTED, tmp_path, method, threads)
    assert result.stderr == ""
    assert int(result.stdout) < 100
    assert strays(tmp_path) == []
    assert (array[200:, 5] == 1).all()


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="cannot count descriptors")
def test_ten_thousand_reads_leak_nothing(tmp_path):
    layouts = [
        {"compressors": None},
        {"shards": (32, 128, 128)},
        {"compressors": blazarr.codecs.BloscCodec()},
    ]
    for name, layout in enumerate(layouts):
        blazarr.create_array(tmp_path, name=str(name), data=DATA, chunks=(8, 16, 16), **layout)
    damaged = blazarr.create_array(tmp_path / "damaged", data=DATA[0], chunks=(16, 16), shards=(128, 128))
    (tmp_path / "damaged" / files(tmp_path / "damaged")[0]).write_bytes(b"?")
    keys = [np.s_[3, 4, 5], np.s_[7:9, 5], np.s_[[1, 60], 2, 3], np.s_[40, 9:20, 3]]

    def read(rounds):
        for _ in range(rounds):
            arrays = [blazarr.open_array(tmp_path / name) for name in "012"]
            for number in range(98):
                arrays[number % 3][keys[number % 4]]
            arrays[1][:16]
            with pytest.raises(CorruptChunkError):
                damaged[...]
        gc.collect()
        return sys.getallocatedblocks(), open_descriptors(), threading.active_count()

    blocks, descriptors, threads = read(5)
    after = read(100)
    assert after[0] - blocks < 1000 and after[1] <= descriptors and after[2] <= threads
