"""Groups, attributes and consolidated copies shared with other libraries."""

import numpy as np
import pytest

import blazarr
from tests.support.samples import assert_identical, sample

pytestmark = pytest.mark.filterwarnings(
    "ignore:::zarr", "ignore:Consolidated metadata", "ignore:JSON has no NaN"
)

both_formats = pytest.mark.parametrize("zarr_format", [2, 3])
ATTRIBUTES = {"unit": "µm", "scale": [1, 0.5], "nested": {"none": None}}


@both_formats
@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("we_write", [False, True])
def test_a_tree_with_zarr_python(tmp_path, zarr_format, consolidated, we_write):
    zarr = pytest.importorskip("zarr")
    writer, reader = (blazarr, zarr) if we_write else (zarr, blazarr)
    values = sample("i4", (3, 4))
    root = writer.create_group(str(tmp_path), zarr_format=zarr_format, attributes=ATTRIBUTES)
    root.create_group("empty")
    root.create_array("a/b/x", data=values, attributes=ATTRIBUTES)
    root.create_array("a b", data=values)
    root.create_array("a/y", data=values)
    if consolidated:
        writer.consolidate_metadata(str(tmp_path))
        for name in (".zarray", "zarr.json"):  # only the copy can tell of this array now
            (tmp_path / "a/b/x" / name).unlink(missing_ok=True)

    found = reader.open_group(str(tmp_path), mode="r", use_consolidated=consolidated)
    assert sorted(name for name, _ in found.members(max_depth=None)) == [
        "a",
        "a b",
        "a/b",
        "a/b/x",
        "a/y",
        "empty",
    ]
    assert dict(found.attrs) == dict(found["a/b/x"].attrs) == ATTRIBUTES
    assert_identical(found["a"]["b/x"][...], values)


@both_formats
def test_a_dataset_from_xarray_can_be_changed_and_handed_back(tmp_path, zarr_format):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("zarr")
    heat = np.array([[1.5, np.nan], [3, 4]], "f4")
    dataset = xarray.Dataset(
        {"heat": (("place", "t"), heat, {"limit": np.nan}), "n": 3}, {"place": ["é", "far"]}
    )
    dataset.to_zarr(tmp_path, zarr_format=zarr_format)

    group = blazarr.open_group(tmp_path, mode="r+")
    assert_identical(group["heat"][...], heat)
    assert (group["place"][...].tolist(), group["n"][()]) == (["é", "far"], 3)
    group["heat"][1, 1] = dataset["heat"][1, 1] = 9
    group["heat"].attrs["unit"] = dataset["heat"].attrs["unit"] = "K"
    xarray.testing.assert_identical(xarray.open_zarr(tmp_path, chunks=None), dataset)


@pytest.mark.parametrize("compression", ["raw", "gzip", "zlib", "blosc", "bzip2"])
def test_z5py_both_ways(tmp_path, compression):
    z5py = pytest.importorskip("z5py")
    path, values = str(tmp_path / "z5.zarr"), sample("i2", (7, 5))
    z5py.File(path, "w").create_dataset("x", data=values, chunks=(2, 4), compression=compression)
    array = blazarr.open_array(path, path="x", mode="r+")
    assert_identical(array[...], values)
    array[1:4] = values[1:4] = 7
    assert_identical(z5py.File(path, "r")["x"][:], values)


@pytest.mark.parametrize("codec", [None, "BLOSC_LZ4", "BLOSC_ZSTD"])
def test_a_stream_from_acquire_zarr(tmp_path, codec):
    acquire = pytest.importorskip("acquire_zarr")
    frames = sample("u2", (5, 20, 24))
    kinds = acquire.DimensionType
    axes = [("t", kinds.TIME, 0, 2), ("y", kinds.SPACE, 20, 8), ("x", kinds.SPACE, 24, 8)]
    dimensions = [
        acquire.Dimension(name=name, kind=kind, array_size_px=size, chunk_size_px=chunk, shard_size_chunks=2)
        for name, kind, size, chunk in axes
    ]
    settings = acquire.ArraySettings(data_type=np.uint16, dimensions=dimensions, output_key="frames")
    if codec:
        settings.compression = acquire.CompressionSettings(
            compressor=acquire.Compressor.BLOSC1,
            codec=getattr(acquire.CompressionCodec, codec),
            level=1,
            shuffle=1,
        )
    path = str(tmp_path / "camera.zarr")
    stream = acquire.ZarrStream(acquire.StreamSettings(store_path=path, arrays=[settings]))
    stream.append(frames)
    stream.close()
    assert_identical(blazarr.open_group(path, mode="r")["frames"][...], frames)
