"""The shortcuts that read many files, or many ranges of one, by few calls."""

import contextlib
import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from blazarr.buffers import Packed
from blazarr.errors import CorruptChunkError
from blazarr.storage import LocalStore, files, ring
from tests.guarantees.helpers import before_each, recorded
from tests.support.processes import fork

SHARE = 100


@pytest.fixture
def with_ring(tmp_path, monkeypatch):
    # The thread keeps its ring, since it may register only sixteen.
    monkeypatch.setattr(ring._here, "usable", True)
    monkeypatch.setattr(ring, "_suits", lambda folder: ring._allowed())
    if ring.read_files(f"{tmp_path}/", ["absent"], memoryview(bytearray(1))) is None:
        pytest.skip("this system offers no io_uring")


@pytest.fixture(params=["ring", "plain"])
def store(request, tmp_path, monkeypatch):
    if request.param == "ring":
        request.getfixturevalue("with_ring")
    else:
        monkeypatch.setattr(ring, "_suits", lambda folder: False)
    return LocalStore(tmp_path)


def some_files(folder, count, lengths=(0, 1, SHARE - 1, SHARE, SHARE + 1, 5 * SHARE, None)):
    dice, contents = random.Random(count), {}
    for number in range(count):
        length, name = dice.choice(lengths), f"é{number}"
        contents[name] = None if length is None else dice.randbytes(length)
        if length is not None:
            (folder / name).write_bytes(contents[name])
    return contents


def get_all(store, keys, limit=None, share=SHARE):
    room = memoryview(bytearray(share * len(keys)))
    found = store.get_many(list(keys), limit, room)
    return {key: None if data is None else bytes(data) for key, data in zip(keys, found, strict=True)}


@pytest.mark.parametrize("count", [ring.LEAST_FILES, 256, 700])
def test_files_of_every_length(store, tmp_path, count):
    contents = some_files(tmp_path, count)
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    contents |= {"folder": None, "file/below": None, "no/folder": None}
    for _ in range(4):  # until the ring's queues have gone round
        assert get_all(store, contents) == contents
    assert get_all(store, contents, limit=50) == {key: data and data[:51] for key, data in contents.items()}


@pytest.mark.parametrize("count", [8, 256, 700])
@pytest.mark.parametrize("present", [[], [SHARE - 1], [0, 1, SHARE, 5 * SHARE]], ids=str)
def test_files_of_which_most_are_absent(store, tmp_path, count, present):
    contents = {"first": None} | some_files(tmp_path, count, [*present, *[None] * (6 * len(present) + 1)])
    (tmp_path / "link").symlink_to("nowhere")
    (tmp_path / "file").touch()
    with recorded(os, "open") as opened:
        assert get_all(store, contents) == contents
    assert all(os.path.exists(path) for path, *_ in opened)
    odd = {"link": None, "file/below": None}
    assert get_all(store, contents | odd) == contents | odd


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_a_failed_search_is_not_taken_for_absence(store, tmp_path, number):
    contents = {"first": None} | some_files(tmp_path, 100, [10, *[None] * 9])

    def fail(path):
        raise OSError(number, os.strerror(number), path)

    with before_each(os, "readlink", fail):
        assert get_all(store, contents) == contents


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="files cannot be evicted here")
def test_files_that_are_partly_in_the_page_cache(store, tmp_path):
    contents = some_files(tmp_path, 30, [1 << 18])
    for name in contents:
        with open(tmp_path / name, "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            os.pread(file.fileno(), 4096, 0)
    assert get_all(store, contents, share=1 << 18) == contents


def test_an_error_is_not_taken_for_absence(store, tmp_path):
    contents = some_files(tmp_path, 40)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="loop") as caught:
        get_all(store, [*contents, "loop"])
    assert caught.value.errno == errno.ELOOP


def test_threads_and_forked_children_have_their_own_rings(store, tmp_path):
    contents = some_files(tmp_path, 60)

    def check(_=None):
        for _ in range(30):
            assert get_all(store, contents) == contents

    check()
    wait = fork(check)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(4)))
    check()
    wait()


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + b"\0", lambda data: b""])
def test_a_raw_chunk_of_the_wrong_length_is_named(store, tmp_path, change):
    array = blazarr.create_array(store, data=np.arange(1, 401), chunks=(4,), compressors=None)
    (tmp_path / "c/7").unlink()
    assert array[:].tolist() == [0 if 28 < n <= 32 else n for n in range(1, 401)]
    (tmp_path / "c/50").write_bytes(change((tmp_path / "c/50").read_bytes()))
    with pytest.raises(CorruptChunkError, match="c/50"):
        array[:]


def test_a_ring_opens_no_file_from_python_and_keeps_no_descriptor(with_ring, tmp_path, monkeypatch):
    contents, before = some_files(tmp_path, 50, [SHARE, None]), len(os.listdir("/proc/self/fd"))
    (tmp_path / "é0").write_bytes(b"present")
    contents["é0"] = b"present"
    monkeypatch.setattr(ring, "_here", ring._Here())
    with monkeypatch.context() as patch:
        patch.delattr(os, "open")
        assert get_all(LocalStore(tmp_path), contents) == contents
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("refused", [ring._SETUP, ring._REGISTER, ring._ENTER])
def test_a_refused_call_leaves_the_work_to_the_plain_ones(with_ring, tmp_path, monkeypatch, refused):
    contents, call = some_files(tmp_path, 50), ring._call

    def refusing(number, *arguments):
        if number == refused:
            raise OSError(errno.EPERM, "refused")
        return call(number, *arguments)

    monkeypatch.setattr(ring, "_here", ring._Here())
    monkeypatch.setattr(ring, "_call", refusing)
    assert get_all(LocalStore(tmp_path), contents) == get_all(LocalStore(tmp_path), contents) == contents


def test_ctrl_c_waits_until_the_kernel_is_done_with_the_memory(with_ring, tmp_path, monkeypatch):
    contents, call, interruptions = some_files(tmp_path, 50, [SHARE]), ring._call, [KeyboardInterrupt]

    def interrupted(number, *arguments):
        if interruptions:
            raise interruptions.pop()
        return call(number, *arguments)

    monkeypatch.setattr(ring, "_call", interrupted)
    room = memoryview(bytearray(50 * SHARE))
    with pytest.raises(KeyboardInterrupt):
        ring.read_files(f"{tmp_path}/", list(contents), room)
    assert room == b"".join(contents.values())
    assert get_all(LocalStore(tmp_path), contents) == contents


def read_ranges(store, readers, starts, lengths):
    outs = Packed(memoryview(bytearray(sum(lengths))), lengths)
    return list(outs) if store.plan_ranges(readers, starts, lengths)(outs.whole) else None


@pytest.mark.parametrize("route", ["native", "portable"])
@pytest.mark.parametrize(("count", "size"), [(1, 100), (40, 3000), (3000, 100_000), (5, 2_000_000)])
def test_scattered_ranges_of_two_files(request, store, tmp_path, route, count, size):
    if route == "portable":
        request.getfixturevalue("portable")
    dice = random.Random(count)
    for name in "ab":
        (tmp_path / name).write_bytes(dice.randbytes(size))
    lengths, starts = [dice.randrange(30) for _ in range(count)], [0]
    for length in lengths[:-1]:
        following = starts[-1] + length
        starts.append(
            following if following < size - 30 and dice.random() < 0.5 else dice.randrange(size - 30)
        )
    with store.open("a") as one, store.open("b") as other:
        readers = dice.choices([one, other], k=count)
        expected = [r.read(at, at + n) for r, at, n in zip(readers, starts, lengths, strict=True)]
        assert read_ranges(store, readers, starts, lengths) == expected
        assert read_ranges(store, [*readers, one], [*starts, size - 1], [*lengths, 2]) is None


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="there are no vector calls here")
def test_neighbouring_ranges_in_any_order_take_one_call(store, tmp_path, monkeypatch):
    (tmp_path / "k").write_bytes(bytes(range(256)))
    calls = []
    monkeypatch.setattr(files, "preadv", lambda *arguments: calls.append(1) or os.preadv(*arguments))
    with store.open("k") as reader:
        found = read_ranges(store, [reader] * 3, [200, 7, 9], [2] * 3)
    assert (b"".join(found), len(calls)) == (bytes([200, 201, 7, 8, 9, 10]), 1)


def test_rows_of_many_shards_take_one_call_on_a_ring(with_ring, tmp_path, monkeypatch):
    values, rows = np.arange(4000).reshape(1000, 4), np.arange(999, 0, -7)
    values[300:400] = values[19] = 0
    array = blazarr.create_array(tmp_path, data=values, chunks=(1, 4), shards=(100, 4))
    calls, call = [], ring._call
    monkeypatch.setattr(ring, "_call", lambda *arguments: calls.append(1) or call(*arguments))
    with recorded(files, "preadv") as plain:
        np.testing.assert_array_equal(array[rows], values[rows])
    assert len(calls) == 1
    assert {sum(map(len, vector)) for _, vector, *_ in plain} == {100 * 16 + 4}  # the indexes


def test_a_shard_that_is_cut_while_it_is_read_is_named(store, tmp_path, monkeypatch):
    array = blazarr.create_array(store, data=np.arange(1, 401), chunks=(1,), shards=(100,))
    read = LocalStore.plan_ranges
    monkeypatch.setattr(
        LocalStore, "plan_ranges", lambda *all: os.truncate(tmp_path / "c/2", 10) or read(*all)
    )
    with pytest.raises(CorruptChunkError, match="c/2"):
        array[::3]


def test_shards_are_read_one_by_one_when_descriptors_run_out(tmp_path):
    resource = pytest.importorskip("resource")
    array = blazarr.create_array(tmp_path, data=np.arange(1, 401), chunks=(2,), shards=(4,))

    def read():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with contextlib.suppress(OSError):
            while True:
                last = os.open(os.devnull, os.O_RDONLY)
        os.close(last)
        assert array[::4].tolist() == list(range(1, 401, 4))

    fork(read)()
