import os

import numpy as np
import pytest

import blazarr
from blazarr.engine import caches
from blazarr.engine.read import Read
from blazarr.errors import ChunkNotFoundError
from blazarr.storage import file_lock
from tests.guarantees.helpers import before_each, in_threads, posix_only, recorded

DATA = np.arange(1, 16 * 16 + 1, dtype="i4").reshape(16, 16)
CACHE = {"chunk_cache_bytes": 1 << 20}


@pytest.fixture(params=[None, (8, 16)], ids=["chunks", "shards"])
def plain(request, tmp_path):
    return blazarr.create_array(tmp_path / "a", data=DATA, chunks=(4, 4), shards=request.param)


@pytest.fixture
def cached(plain, tmp_path):
    return blazarr.open_array(tmp_path / "a", mode="r", config=CACHE)


def requests(array, key):
    with recorded(os, "open") as calls:
        array[key]
    return len(calls)


def test_it_is_off_by_default(plain):
    assert requests(plain, ...) == requests(plain, ...) > 0


def test_hits_cost_no_request(plain, cached):
    plain[8:] = 0
    assert requests(cached, np.s_[1:, 1:]) > 0
    for key in [..., (0, 0), np.s_[::-3, 2], np.s_[[15, 1], [2, 3]], DATA % 3 == 0]:
        assert requests(cached, key) == 0
        np.testing.assert_array_equal(cached[key], plain[key])
    with pytest.raises(ChunkNotFoundError):
        cached.with_config({"read_missing_chunks": False})[15]


def test_a_write_elsewhere_keeps_the_hits(plain, cached):
    cached[...]
    plain[15, 15] = 6
    assert requests(cached, np.s_[:8]) == 0


def test_changing_a_result_does_not_change_the_cache(cached):
    for _ in range(3):
        result = cached[:4, :4]
        np.testing.assert_array_equal(result, DATA[:4, :4])
        result[...] = -1


@pytest.mark.parametrize("item", [1.5, "x" * 3000], ids=["numbers", "strings"])
def test_it_is_bounded_and_drops_the_least_recently_used(tmp_path, item):
    width = 1 if isinstance(item, str) else 400
    array = blazarr.create_array(tmp_path, shape=(50, width), chunks=(1, width), dtype=type(item))
    array[...] = item
    array = array.with_config({"chunk_cache_bytes": 20_000})
    for row in range(50):
        array[0], array[row]
        assert caches.decoded.nbytes <= 20_000
    assert [requests(array, row) for row in (0, 49, 40)] == [0, 0, 1]


def stream_over_the_end(array):
    array.resize((14, 16))
    with array.writer() as writer:
        writer.append(-DATA[:2])


CHANGES = {
    "write": lambda a: a.__setitem__(..., -DATA),
    "one element": lambda a: a.__setitem__((5, 5), -1),
    "fill": lambda a: a.__setitem__(np.s_[:8], 0),
    "shrink and grow": lambda a: a.resize((5, 7)).resize((16, 16)),
    "append": lambda a: a.resize((13, 16)).append(-DATA[:3]),
    "stream": stream_over_the_end,
    "overwrite": lambda a: blazarr.create_array(
        a.store, shape=a.shape, dtype=a.dtype, chunks=a.chunks, shards=a.shards, overwrite=True
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("handle", ["same place", "from the parent", pytest.param("link", marks=posix_only)])
def test_never_stale_after_a_change_through_any_handle(plain, cached, tmp_path, change, handle):
    other = plain
    if handle == "link":
        (tmp_path / "link").symlink_to(tmp_path / "a")
        other = blazarr.open_array(tmp_path / "link")
    elif handle == "from the parent" and change != "overwrite":
        other = blazarr.open_array(tmp_path, path="a")
    cached[...]
    CHANGES[change](other)
    assert (plain[...] != DATA).any()
    np.testing.assert_array_equal(cached[...], plain[...])


def test_a_write_through_a_link_to_a_zip(tmp_path):
    cached = blazarr.create_array(tmp_path / "a.zip", data=DATA, config=CACHE)
    (tmp_path / "link.zip").symlink_to(tmp_path / "a.zip")
    cached[...]
    blazarr.open_array(tmp_path / "link.zip")[...] = 9
    assert (cached[...] == 9).all()


def test_cached_absence_ends_with_a_streamed_frame(tmp_path):
    array = blazarr.create_array(
        tmp_path, shape=(0, 2), chunks=(4, 2), shards=(8, 2), dtype="u1", config=CACHE
    )
    with array.writer() as writer:
        for number in range(9):
            writer.append([number, number])
            writer.flush()
            assert array[:, 0].tolist() == list(range(number + 1))


def test_a_write_between_hits_and_misses_gives_no_mixture(plain, cached):
    cached[:4, :4]
    writes = [-DATA]
    with before_each(Read, "run", lambda _: writes and plain.__setitem__(..., writes.pop())):
        np.testing.assert_array_equal(cached[:8], -DATA[:8])


def test_a_read_just_after_the_rename_gives_no_mixture(plain, cached):
    cached[:4, :4]
    seen = []
    with before_each(file_lock, "release", lambda *_: seen.append(cached[:4, :8])):
        plain[:4, :8] = -1
    assert (seen[-1] == -1).all()


def test_a_thread_always_reads_its_own_write(plain, cached):
    def work(row):
        for number in range(30):
            plain[row] = number
            assert (cached[...][row] == number).all()

    in_threads(work, 4)


def test_cached_padding_does_not_hide_what_another_library_appended(tmp_path):
    zarr = pytest.importorskip("zarr")
    cached = {"chunk_cache_bytes": 1 << 20}
    assert blazarr.create_array(tmp_path, data=[1, 2, 3], chunks=10, config=cached)[:].tolist() == [1, 2, 3]
    zarr.open_array(tmp_path).append(np.array([4, 5]))
    assert blazarr.open_array(tmp_path, config=cached)[:].tolist() == [1, 2, 3, 4, 5]


def test_a_link_that_is_pointed_elsewhere(tmp_path):
    first, second = (blazarr.create_array(tmp_path / str(n), data=[n], config=CACHE) for n in (1, 2))
    (link := tmp_path / "latest").symlink_to("1")
    latest = blazarr.open_array(link).with_config(CACHE)
    assert latest[0] == 1
    link.unlink()
    link.symlink_to("2")
    assert (latest[0], first[0], second[0]) == (2, 1, 2)
    latest[0] = 9
    assert (first[0], second[0]) == (1, 9)
