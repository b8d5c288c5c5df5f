"""Reads of what is not in the page cache keep the disk busy, and other reads pay nothing for that."""

import errno
import itertools
import os
import threading

import numpy as np
import pytest

import blazarr
from blazarr.bench.scratch import evict
from blazarr.engine import caches, cores, pool, sparse
from blazarr.errors import CorruptChunkError
from blazarr.storage import LocalStore, disk, files, linux, ring
from tests.guarantees.helpers import before_each, recorded

VALUES = np.random.default_rng(0).integers(1, 1 << 16, (8, 64, 512), "u2")
# A layout, a key, and how many reads it takes.
SERIES = {
    "files": ({"chunks": (1, 64, 512)}, np.s_[:], 8),
    "ranges": ({"chunks": (1, 8, 512), "shards": (8, 64, 512)}, np.s_[:, 3], 8),
    "short ranges": ({"chunks": (1, 1, 64), "shards": (8, 64, 512)}, np.s_[:, :, 3], 512),
}
can_ask = pytest.mark.skipif(not disk.NO_WAIT, reason="this system cannot tell what is cached")


@pytest.fixture
def cache(monkeypatch):
    """Reads that may not wait meet each of `cache`'s outcomes in turn, and then succeed."""
    outcomes = []

    def preadv(fd, vector, start, flags=0):
        outcome = outcomes.pop(0) if flags and outcomes else "all"
        if outcome is NotImplementedError:
            raise outcome
        if isinstance(outcome, int):
            raise OSError(outcome, os.strerror(outcome))
        return os.preadv(fd, vector if outcome == "all" else [vector[0][:1]], start)

    monkeypatch.setattr(files, "preadv", preadv)
    monkeypatch.setattr(ring, "_suits", lambda folder: False)
    return outcomes


def asked_for(folder, series):
    layout, key, _ = SERIES[series]
    array = blazarr.create_array(folder, data=VALUES, config={"max_workers": 1}, **layout)
    with recorded(os, "posix_fadvise") as asked:
        np.testing.assert_array_equal(array[key], VALUES[key])
    return len(asked)


@can_ask
@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("miss", [errno.EAGAIN, "a part"])
def test_a_read_that_would_wait_asks_for_all_the_others(tmp_path, cache, series, miss):
    cache.append(miss)
    assert SERIES[series][2] - asked_for(tmp_path, series) in (0, 1)


@can_ask
@pytest.mark.parametrize("series", ["files", "ranges"])
def test_only_what_is_left_is_asked_for_and_only_once(tmp_path, cache, series):
    cache += ["all"] * 5 + [errno.EAGAIN] * 3
    assert asked_for(tmp_path, series) in (2, 3)


@can_ask
@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("outcome", ["all", errno.EOPNOTSUPP, errno.EINVAL, NotImplementedError])
def test_nothing_is_asked_for_if_it_is_cached_or_may_be(tmp_path, cache, series, outcome):
    cache.append(outcome)
    assert asked_for(tmp_path, series) == 0


@can_ask
@pytest.mark.parametrize("series", SERIES)
def test_long_reads_are_left_to_the_system(tmp_path, cache, series, monkeypatch):
    monkeypatch.setattr(disk, "LONG_READ_BYTES", 100)
    cache.append(errno.EAGAIN)
    assert asked_for(tmp_path, series) == 0


@can_ask
@pytest.mark.parametrize("series", SERIES)
def test_a_failed_read_is_raised(tmp_path, cache, series):
    cache.append(errno.EIO)
    with pytest.raises(OSError, match="Input/output"):
        asked_for(tmp_path, series)


@can_ask
def test_asking_passes_over_what_it_cannot_have_and_leaves_nothing_open(tmp_path, cache):
    array, expected = blazarr.create_array(tmp_path, data=VALUES, chunks=(1, 64, 512)), VALUES.copy()
    array[3] = expected[3] = 0
    cache.append(errno.EAGAIN)

    def refuse(*_):
        raise OSError(errno.ESPIPE, "Illegal seek")

    before = len(os.listdir("/proc/self/fd"))
    with before_each(os, "posix_fadvise", refuse):
        np.testing.assert_array_equal(array.with_config({"max_workers": 1})[:], expected)
    assert not cache and len(os.listdir("/proc/self/fd")) == before


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="files cannot be evicted here")
@pytest.mark.parametrize("series", SERIES)
def test_evicted_files_are_read_right(tmp_path, route, series):
    layout, key, _ = SERIES[series]
    array = blazarr.create_array(tmp_path, data=VALUES, **layout)
    evict(str(tmp_path))
    np.testing.assert_array_equal(array[key], VALUES[key])


def test_the_count_of_blocks_grows_only_with_reads_from_the_disk(tmp_path):
    if linux.filesystem(str(tmp_path)) not in ("ext4", "xfs", "btrfs"):
        pytest.skip("other filesystems may have no disk, or count nothing")
    (path := tmp_path / "file").write_bytes(VALUES.tobytes())
    evict(str(path))
    counts = [disk.blocks_read()] + [path.read_bytes() and disk.blocks_read() for _ in range(2)]
    assert counts[0] < counts[1] == counts[2]


def small_shards(folder, location="end"):
    shards = {"shape": (1, 64, 512), "index_location": location}
    return blazarr.create_array(folder, data=VALUES, chunks=(1, 16, 512), shards=shards)


@pytest.mark.parametrize("location", ["start", "end"])
def test_unknown_indexes_are_read_together_and_remembered_apart(tmp_path, monkeypatch, location):
    array = small_shards(tmp_path, location)
    monkeypatch.setattr(files.FileReader, "version", property(lambda reader: os.fstat(reader.fd).st_ino))
    array[2, 0]
    with recorded(LocalStore, "plan_ranges") as reads, recorded(caches.indexes, "put") as kept:
        np.testing.assert_array_equal(array[:, 20], VALUES[:, 20])
        np.testing.assert_array_equal(array[:, 40], VALUES[:, 40])
    assert [lengths for *_, lengths in reads if lengths[0] == 68] == [[68] * 7]
    assert [index.base for _, _, (_, index), *_ in kept] == [None] * 7


@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize("damage", ["emptied", "checksum", "chunks lost"])
def test_a_damaged_index_among_several_is_named(tmp_path, location, damage):
    array, path = small_shards(tmp_path, location), tmp_path / "c/5/0/0"
    data = path.read_bytes()
    shortened = data[:-9] if location == "start" else data[9:]
    path.write_bytes({"emptied": b"", "checksum": data[::-1], "chunks lost": shortened}[damage])
    with pytest.raises(CorruptChunkError, match="index of shard .*c/5/0/0"):
        array[:, 0]


@pytest.fixture
def from_disk(monkeypatch):
    monkeypatch.setattr(pool, "blocks_read", itertools.count().__next__)


@pytest.mark.parametrize("nested", [False, True])
def test_spare_workers_join_a_job_that_has_read_from_a_disk(from_disk, nested):
    all_at_once, threads = threading.Barrier(5, timeout=60), set()

    def task(number):
        threads.add(threading.get_ident())
        if 2 <= number < 7:
            all_at_once.wait()

    def inner(count):
        pool.run(range(count), task, 2)

    with pool.with_spare(3):
        pool.run([40, 0], inner, 2) if nested else inner(40)
    assert len(threads) >= 5


@pytest.mark.parametrize("why", ["cached", "no spare", "no spare in the job above"])
def test_no_other_job_is_widened(monkeypatch, from_disk, why):
    if why == "cached":
        monkeypatch.setattr(pool, "blocks_read", lambda: 7)

    def job(spare):
        with pool.with_spare(spare):
            pool.run(range(40), id, 2)

    with recorded(pool._pool, "widen") as widened:
        pool.run([3, 3], job, 2) if why.endswith("above") else job(3 * (why == "cached"))
    assert not widened


@pytest.mark.parametrize(
    ("options", "key", "widens"),
    [
        ({}, np.s_[:], True),
        ({"shards": (4, 1 << 17)}, np.s_[:], True),
        ({"compressors": None, "chunks": (4, 1 << 16)}, np.s_[:], True),
        ({"compressors": None}, np.s_[:, 5], False),
        ({"config": {"max_workers": 2}}, np.s_[:], False),
        ({"chunks": (17, 1 << 17)}, np.s_[:], False),
        ({"chunks": (17, 1 << 17)}, np.s_[::8], True),
        (
            {"chunks": (17, 1 << 17), "compressors": {"name": "numcodecs.lz4", "configuration": {}}},
            np.s_[::8],
            False,
        ),
        ({}, np.s_[0, :5], False),
    ],
    ids=str,
)
def test_which_reads_take_spare_threads(tmp_path, monkeypatch, from_disk, options, key, widens):
    monkeypatch.setattr(cores, "thread_count", lambda settings: 2)
    values = np.arange(34 << 17, dtype="u4").reshape(34, -1)
    array = blazarr.create_array(tmp_path, data=values, **{"chunks": (1, 1 << 17)} | options)
    with recorded(pool._pool, "widen") as widened:
        np.testing.assert_array_equal(array[key], values[key])
    assert bool(widened) == widens


def test_blosc_blocks_of_one_large_chunk_are_shared_among_threads(tmp_path, monkeypatch, from_disk):
    monkeypatch.setattr(cores, "thread_count", lambda settings: 2)
    values = np.arange(24 << 19, dtype="u4").reshape(24, -1)
    blosc = blazarr.codecs.BloscCodec(cname="zstd", clevel=1, blocksize=1 << 18)
    array = blazarr.create_array(tmp_path, data=values, chunks=values.shape, compressors=blosc)
    with recorded(pool._pool, "widen") as widened, recorded(sparse, "_read") as steps:
        np.testing.assert_array_equal(array[:, 1000:1010], values[:, 1000:1010])
    assert len(steps) == 4 and widened
