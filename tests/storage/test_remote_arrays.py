"""What arrays cost and promise over a network."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from blazarr.codecs.chain import Chain
from blazarr.engine import caches
from blazarr.errors import CorruptChunkError, StorageError
from tests.guarantees.helpers import recorded
from tests.support.http import FileServer
from tests.support.processes import output_of, python

VALUES = np.random.default_rng(0).integers(1, 255, (64, 64), dtype="u1")
LAYOUT = {"chunks": (8, 8), "shards": (64, 64)}


@pytest.fixture(params=["http", "s3"])
def site(request, tmp_path):
    """A recording server, the arguments to read through it, and those to write behind its back."""
    if request.param == "http":
        with FileServer(tmp_path) as server:
            yield server, {"store": server.url}, {"store": tmp_path}
    else:
        proxy = request.getfixturevalue("s3_proxy")
        yield proxy, *({"store": s3.url, "storage_options": s3.options} for s3 in (proxy.s3, proxy.direct))


def cost(server, z, key):
    server.requests.clear()
    assert np.array_equal(z[key], VALUES[key])
    return len(server.requests)


@pytest.mark.parametrize("location", ["start", "end"])
def test_request_counts(site, location):
    server, through, behind = site
    shards = {"shape": (64, 64), "index_location": location}
    blazarr.create_array(**behind, data=VALUES, chunks=(8, 8), shards=shards)
    z = blazarr.open_array(**through, mode="r")
    assert cost(server, z, np.s_[:8, :8]) == 2
    assert cost(server, z, np.s_[8:16, :8]) == 1
    assert cost(server, z, np.s_[:8, :24]) == 1
    assert cost(server, z, np.s_[:]) == 1


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_consolidated_hierarchy_opens_in_one_round_trip(site, zarr_format):
    server, through, behind = site
    group = blazarr.open_group(**behind, zarr_format=zarr_format)
    for name in ("a", "sub/b"):
        group.create_array(name, shape=(4,), dtype="u1")
    blazarr.consolidate_metadata(group.store_path)
    # No answer goes out until the requests stop coming, so any that waits for an answer is a second round.
    answered, late = threading.Event(), []

    def hold(request):
        if answered.is_set():
            late.append(request.path)
        answered.wait(0.3)
        answered.set()

    server.fault = hold
    opened = blazarr.open_group(**through, mode="r")
    assert opened["sub/b"].shape == (4,)
    assert [name for name, _ in opened.members(max_depth=None)] == ["a", "sub", "sub/b"]
    assert late == []


def test_many_requests_are_in_flight(site):
    server, through, behind = site
    blazarr.create_array(**behind, data=VALUES, chunks=(16, 8))
    z = blazarr.open_array(**through, mode="r")
    together = threading.Barrier(32, timeout=30)

    def meet(request):
        together.wait()

    server.fault = meet
    assert cost(server, z, np.s_[:]) == 32


def test_small_objects_take_a_request_each_and_are_decoded_together(site):
    server, through, behind = site
    blazarr.create_array(**behind, data=VALUES, chunks=(8, 8))
    z = blazarr.open_array(**through, mode="r")
    with recorded(Chain, "decode_into") as calls, blazarr.config.set({"threading.max_workers": 1}):
        assert cost(server, z, np.s_[3:, 9:]) == 8 * 7
    assert len(calls) == 1


def test_among_small_objects_the_one_at_fault_is_named(tmp_path):
    blazarr.create_array(tmp_path, data=VALUES, chunks=(8, 8))
    (tmp_path / "c/0/1").unlink()
    (tmp_path / "c/5/2").write_bytes(b"damaged")
    expected = VALUES[:40].copy()
    expected[:8, 8:16] = 0
    with FileServer(tmp_path) as server:
        z = blazarr.open_array(server.url)
        np.testing.assert_array_equal(z[:40], expected)
        with pytest.raises(CorruptChunkError, match="c/5/2"):
            z[...]
        server.fault = lambda request: 400 if request.path == "/c/3/4" else None
        with pytest.raises(StorageError, match="c/3/4"):
            z[:40]


def test_a_cached_index_is_not_used_for_a_new_version(site):
    _, through, behind = site
    source = blazarr.create_array(**behind, shape=(64, 64), dtype="u1", compressors=None, **LAYOUT)
    source[8:16] = 1
    z = blazarr.open_array(**through, mode="r")
    assert z[8, 0] == 1
    source[:8], source[8:16] = 2, 0  # The same size, with other chunks at the same offsets.
    assert (z[8, 0], z[0, 0]) == (0, 2)
    source[8:16] = 3
    assert z[8, 0] == 3


@pytest.mark.parametrize(
    "headers", [{}, {"etag": "weak"}, {"etag": None, "last_modified": True}, {"etag": None}]
)
def test_a_shard_replaced_between_its_index_and_its_data(tmp_path, headers):
    source = blazarr.create_array(tmp_path, shape=(64, 64), dtype="u1", compressors=None, **LAYOUT)
    source[8:16] = 1

    def replace():
        source[:8], source[8:16] = 2, 0

    with FileServer(tmp_path, **headers) as server:
        z = blazarr.open_array(server.url)
        server.fail(replace)
        assert z[8, 0] == 0


def test_a_partial_write_that_ends_all_fill_stores_an_object(s3):
    z = blazarr.create_array(s3.url, shape=(64, 64), dtype="u1", storage_options=s3.options, **LAYOUT)
    z[0, 0] = 1
    z[0, 0] = 0
    assert z.store.get("c/0/0") is not None and not z[:].any()
    z[:] = 0
    assert z.store.get("c/0/0") is None


def test_a_thin_read_of_a_shard_of_large_compressed_chunks_takes_it_in_parts(site):
    server, through, behind = site
    values = np.random.default_rng(0).integers(0, 255, (1024, 2048), dtype="u1")
    blazarr.create_array(**behind, data=values, chunks=(1024, 1024), shards=values.shape)
    for key, requests in [(np.s_[:], 1), (np.s_[3], 2)]:
        caches.forget_cached()
        z = blazarr.open_array(**through, mode="r")
        server.requests.clear()
        np.testing.assert_array_equal(z[key], values[key])
        assert len(server.requests) == requests


def test_many_writers_lose_nothing(s3):
    if not s3.atomic:
        pytest.skip("moto's conditional puts are not atomic: put MinIO on PATH")
    z = blazarr.create_array(
        s3.url, shape=(48, 8), chunks=(4, 8), shards=(48, 8), dtype="u1", storage_options=s3.options
    )
    code = """
        import sys, blazarr
        from concurrent.futures import ThreadPoolExecutor
        z, me = blazarr.open_array(sys.argv[1], mode="r+"), int(sys.argv[2])
        print(flush=True)
        sys.stdin.read()
        def write(row):
            z[row] = row + 1
            z.update_attributes({str(row): row})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(me, 48, 4)))
    """
    others = [python(code, s3.url, me, environment=s3.environment, stdin=-1) for me in (1, 2, 3)]
    for process in others:
        process.stdout.readline()
    with ThreadPoolExecutor(8) as pool:
        finished = pool.map(output_of, others)
        list(pool.map(lambda row: z.__setitem__(row, row + 1), range(0, 48, 4)))
        list(finished)
    assert np.array_equal(z[:], np.arange(1, 49).repeat(8).reshape(48, 8))
    assert len(blazarr.open(s3.url, storage_options=s3.options).attrs) == 36
