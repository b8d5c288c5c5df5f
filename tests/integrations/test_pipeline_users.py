"""Libraries that write through zarr-python, with blazarr's pipeline under them."""

import numpy as np
import pytest

import blazarr

zarr = pytest.importorskip("zarr")


def dataset():
    xr = pytest.importorskip("xarray")
    values = np.arange(1.0, 61).reshape(10, 6)
    return xr.Dataset({"a": (("t", "x"), values), "s": ("t", np.array(list("abcdefghij"), object))})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_to_zarr_with_append_and_region(pipeline, tmp_path, zarr_format):
    xr = pytest.importorskip("xarray", minversion="2025.7", reason="older ones cannot write by zarr 3.1")
    pytest.importorskip("dask")
    data, options = dataset(), {"consolidated": False}
    layout = {"chunks": (2, 3), "shards": (4, 6)} if zarr_format == 3 else {"chunks": (4, 6)}
    data.isel(t=slice(3)).to_zarr(tmp_path, zarr_format=zarr_format, encoding={"a": layout}, **options)
    data.isel(t=slice(3, None)).to_zarr(tmp_path, append_dim="t", **options)
    data["a"][1:9] *= -1
    # Blocks that share an object, which only safe writes allow.
    rows = data[["a"]].isel(t=slice(1, 9)).chunk(t=1, x=2)
    rows.to_zarr(tmp_path, region={"t": slice(1, 9)}, safe_chunks=False, **options)
    for engine in "zarr", "blazarr":
        xr.testing.assert_equal(xr.open_dataset(tmp_path, engine=engine, **options), data)
    assert not pipeline


def test_to_icechunk(pipeline):
    xr = pytest.importorskip("xarray")
    icechunk = pytest.importorskip("icechunk", "2")  # version 1 does not work with today's xarray
    pytest.importorskip("dask")
    from icechunk.xarray import to_icechunk

    repository = icechunk.Repository.create(icechunk.in_memory_storage())
    session = repository.writable_session("main")
    to_icechunk(dataset().chunk(t=3), session)
    session.commit("write")
    stored = xr.open_zarr(repository.readonly_session("main").store, consolidated=False)
    xr.testing.assert_equal(stored.compute(), dataset())
    assert not pipeline


@pytest.mark.filterwarnings("ignore")
def test_ome_zarr(pipeline, tmp_path, monkeypatch):
    writer = pytest.importorskip("ome_zarr.writer")
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader

    from blazarr.engine import Engine

    written, write = set(), Engine.write

    def watched(engine, *arguments):
        written.add(engine.store_path.path)
        write(engine, *arguments)

    monkeypatch.setattr(Engine, "write", watched)
    image = np.random.default_rng(0).integers(1, 999, (64, 80), "u2")
    writer.write_image(image, zarr.open_group(tmp_path), axes="yx", storage_options={"chunks": (32, 32)})
    levels = next(Reader(parse_url(tmp_path))()).data
    np.testing.assert_array_equal(levels[0].compute(), image)
    assert written == set(blazarr.open_group(tmp_path).array_keys()) and len(written) == len(levels) > 1
    assert not pipeline
