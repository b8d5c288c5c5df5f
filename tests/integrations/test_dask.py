"""Arrays as dask's sources and targets, on threads and on a cluster of processes."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import blazarr

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

EXPECTED = np.arange(1, 601, dtype="i4").reshape(30, 20)
LAYOUT = {"shape": (30, 20), "dtype": "i4", "chunks": (4, 4), "shards": (16, 12)}
STRADDLING = (7, 5)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 2, "dashboard_address": None, "scheduler_port": 0}
    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    chosen = "threads" if request.param == "threads" else request.getfixturevalue("client")
    with dask.config.set(scheduler=chosen, num_workers=8):
        yield


@pytest.mark.parametrize("layout", [LAYOUT, LAYOUT | {"chunks": (16, 12), "shards": None, "zarr_format": 2}])
def test_blocks_that_straddle_objects(scheduler, tmp_path, layout):
    z = blazarr.create_array(tmp_path, **layout)
    da.store(da.from_array(EXPECTED, STRADDLING), z, lock=False)
    np.testing.assert_array_equal(z[:], EXPECTED)
    np.testing.assert_array_equal(da.from_array(z).compute(), EXPECTED, strict=True)
    for lazy in da.from_array(z, STRADDLING), z.to_dask():
        np.testing.assert_array_equal(lazy[::-3, [9, 2]].compute(), EXPECTED[::-3, [9, 2]])
    da.store(da.zeros((20, 9), chunks=6, dtype="i4"), z, regions=np.s_[5:25, 8:17], lock=False)
    expected = EXPECTED.copy()
    expected[5:25, 8:17] = 0
    np.testing.assert_array_equal(z[:], expected)


def test_blocks_are_whole_stored_objects():
    z = blazarr.create_array({}, shape=(1000, 900), dtype="f8", chunks=(10, 10), shards=(70, 60))
    for limit in 1, 200_000, 1_000_000:
        with dask.config.set({"array.chunk-size": limit}):
            blocks = z.to_dask().chunks
            assert not any(n % edge for axis, edge in zip(blocks, z.shards, strict=True) for n in axis[:-1])
            assert limit / 4 < blocks[0][0] * blocks[1][0] * 8 <= max(limit, 70 * 60 * 8)
    assert z.to_dask(chunks=(5, -1)).chunksize == (5, 900)


@pytest.mark.parametrize(
    "data", [np.array(3.5), np.zeros((0, 4), "u1"), np.array(["a", "bc"], np.dtypes.StringDType())]
)
def test_unusual_arrays(data):
    np.testing.assert_array_equal(blazarr.create_array({}, data=data).to_dask().compute(), data, strict=True)


def test_tokens(tmp_path):
    z = blazarr.create_array(tmp_path / "a", **LAYOUT)
    name = z.to_dask().name
    z[:] = EXPECTED
    assert z.to_dask().name == pickle.loads(pickle.dumps(z)).to_dask().name == name
    program = "import blazarr, sys; print(blazarr.open_array(sys.argv[1]).to_dask().name)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a"], text=True) == f"{name}\n"
    others = [blazarr.create_array(store, **LAYOUT) for store in (tmp_path / "b", {}, {}, None, None)]
    assert len({name, *(other.to_dask().name for other in [*others, z.resize((31, 20))])}) == 7


def test_workers_start_no_threads_of_their_own(client, tmp_path):
    zarr = pytest.importorskip("zarr")
    data = np.ones((32, 256, 256), "f4")
    z = blazarr.create_array(tmp_path, data=data, chunks=(1, 256, 256))
    with zarr.config.set({"codec_pipeline.path": "blazarr.integrations.zarr.Pipeline"}):
        piped = zarr.open_array(tmp_path)

    def helpers():
        return sum(thread.name == "blazarr" for thread in threading.enumerate())

    def copy_in_place(array):
        array[:] = array[:]
        return helpers()

    assert client.submit(copy_in_place, z).result() == 0
    assert client.submit(copy_in_place, piped).result() == 0
    # The same work does use threads where the user asks for them.
    assert client.submit(copy_in_place, z.with_config({"threading.max_workers": 2})).result() == 1


def test_zarr_python_arrays_under_the_pipeline(pipeline, scheduler, tmp_path):
    import zarr

    z = zarr.create_array(tmp_path / "a", **LAYOUT)
    da.store(da.from_array(EXPECTED, STRADDLING), z, lock=False)
    da.to_zarr(da.from_zarr(tmp_path / "a") + 1, tmp_path / "b")
    np.testing.assert_array_equal(blazarr.open_array(tmp_path / "b")[:], EXPECTED + 1)
    assert not pipeline


def test_xarray_on_the_cluster(client, tmp_path):
    xr = pytest.importorskip("xarray")
    blazarr.create_group(tmp_path).create_array("a", dimension_names=("y", "x"), **LAYOUT)[:] = EXPECTED
    lazy = xr.open_dataset(tmp_path, engine="blazarr", chunks={})["a"]
    np.testing.assert_array_equal(lazy.sum("x").compute(scheduler=client), EXPECTED.sum(1))
