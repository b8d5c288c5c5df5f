"""`engine="blazarr"` gives what `engine="zarr"` gives."""

import asyncio
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import blazarr
from tests.support.http import FileServer

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning",
    "ignore::UserWarning:zarr",
    "ignore:Failed to open Zarr:RuntimeWarning",
)

formats = pytest.mark.parametrize("zarr_format", [2, 3])


@pytest.fixture(scope="module")
def stock_engine():
    pytest.importorskip("xarray", minversion="2026.9", reason="older ones record other encodings")


def weather():
    numbers = np.arange(120).reshape(6, 4, 5)
    cube = ("time", "y", "x")
    holes = np.where(numbers % 7, numbers / 4, np.nan)
    packing = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 10.0, "_FillValue": -99}
    return xr.Dataset(
        {
            "plain": (cube, holes.astype("f4"), {"units": "K", "range": [0, 1.5]}, {"chunks": (2, 2, 5)}),
            "packed": (cube, holes, {}, packing),
            "sentinel": (cube, holes, {}, {"_FillValue": -1e30}),
            "count": (cube, numbers.astype("u1") % 3),
            "flag": (("y", "x"), numbers[0] % 2 == 0),
            "wave": ("x", np.arange(5) * (1 + 2j)),
            "lag": ("x", np.arange(5).astype("m8[h]").astype("m8[ns]")),
            "seen": ("y", np.array(["2001-02-03", "NaT", "1960-01-01", "NaT"], "M8[ns]")),
            "label": ("y", np.array(["a", "", "çé", "long one"], object)),
            "text": ("y", np.array(["a", "", "çé", "long one"], np.dtypes.StringDType())),
            "fixed": ("y", np.array(["a", "", "çé", "abc"])),
            "code": ("y", np.array([b"a", b"", b"xy", b"abc"])),
            "height": ((), 2.5),
            "title": ((), "one"),
        },
        coords={
            "time": np.arange("2020-01-01", "2020-01-07", dtype="M8[D]").astype("M8[ns]"),
            "x": np.linspace(0, 1, 5),
            "lat": (("y", "x"), numbers[1] / 2),
        },
        attrs={"history": "made", "nested": {"a": [1, 2]}},
    )


def save(path, zarr_format, consolidated=True):
    encoding = {"plain": {"chunks": (1, 2, 5), "shards": (2, 4, 5)}} if zarr_format == 3 else {}
    weather().to_zarr(path, zarr_format=zarr_format, consolidated=consolidated, encoding=encoding)
    return path


@pytest.fixture(scope="module", params=[2, 3], ids=["v2", "v3"])
def stored(request, tmp_path_factory, stock_engine):
    return save(tmp_path_factory.mktemp("xarray") / "weather.zarr", request.param)


def assert_same(ours, theirs):
    assert {k: v.dtype for k, v in ours.variables.items()} == {
        k: v.dtype for k, v in theirs.variables.items()
    }
    xr.testing.assert_identical(ours.compute(), theirs.compute())
    for name, variable in theirs.variables.items():
        assert ours[name].values.dtype == variable.values.dtype
        mine = ours[name].encoding
        assert mine.keys() == variable.encoding.keys()
        for key in mine.keys() - {"filters", "serializer", "compressors", "preferred_chunks"}:
            np.testing.assert_equal(mine[key], variable.encoding[key], err_msg=f"{name} {key}")


def both(opener, *arguments, **keywords):
    return [opener(*arguments, engine=engine, **keywords) for engine in ("blazarr", "zarr")]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"consolidated": False, "mode": "r"},
        {"decode_cf": False},
        {"mask_and_scale": False, "decode_coords": False, "drop_variables": "flag"},
        {"decode_times": False, "drop_variables": ["wave", "label"]},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_identical_after_decoding(stored, keywords):
    assert_same(*both(xr.open_dataset, stored, **keywords))


@formats
@pytest.mark.parametrize("masks", [None, True, False])
def test_the_fill_value_as_a_mask(tmp_path, zarr_format, masks):
    names = {"dimension_names": ["x"]} if zarr_format == 3 else {"attributes": {"_ARRAY_DIMENSIONS": ["x"]}}
    group = blazarr.create_group(tmp_path, zarr_format=zarr_format)
    group.create_array("a", data=np.array([1, 7]), fill_value=7, **names)
    found = xr.open_dataset(tmp_path, engine="blazarr", use_zarr_fill_value_as_mask=masks)["a"]
    np.testing.assert_array_equal(found, [1, np.nan if masks or (masks, zarr_format) == (None, 2) else 7])


@formats
def test_a_tree_that_blazarr_wrote(tmp_path, zarr_format):
    values = np.arange(12.0).reshape(3, 4)
    key, attributes = ["y", "x"], {"scale_factor": 0.5}
    names = {"dimension_names": key} if zarr_format == 3 else {}
    attributes |= {} if zarr_format == 3 else {"_ARRAY_DIMENSIONS": key}
    group = blazarr.create_group(tmp_path, zarr_format=zarr_format).create_group("inner")
    group.create_array("a", data=values, chunks=(2, 2), fill_value=-1, attributes=attributes, **names)
    found = xr.open_datatree(tmp_path, engine="blazarr")["inner/a"]
    np.testing.assert_array_equal(found.isel(y=[2, 0], x=slice(1, None)), values[[2, 0], 1:] / 2)


def test_lazy_selections(stored):
    ours, theirs = both(xr.open_dataset, stored, cache=False)
    points = xr.DataArray([[3, 0], [1, 3]], dims=("p", "q"))
    for key in (
        {"time": -1, "y": 2, "x": 0},
        {"time": slice(None, None, -2), "x": slice(3, 1)},
        {"time": [5, 0, 0], "y": 1, "x": [4, 1]},
        {"y": points, "x": points, "time": slice(1, 4)},
    ):
        assert_same(ours.isel(key), theirs.isel(key))
    assert_same(ours.transpose(), theirs.transpose())
    xr.testing.assert_identical(asyncio.run(ours.isel(y=[2, 0]).load_async()), theirs.isel(y=[2, 0]))
    xr.testing.assert_identical(pickle.loads(pickle.dumps(ours)), theirs)


def test_reads_only_what_is_asked_for(stored):
    with FileServer(stored) as server:
        dataset = xr.open_dataset(server.url, engine="blazarr")
        assert not [request for request in server.requests if "plain" in request.path]
        server.requests.clear()
        assert dataset["plain"][3, 0, 0] == 15
        assert {request.path for request in server.requests} in ({"/plain/1.0.0"}, {"/plain/c/1/0/0"})


def test_dask_blocks_are_stored_objects(stored):
    pytest.importorskip("dask")
    dataset = xr.open_dataset(stored, engine="blazarr", chunks={})
    assert dataset["plain"].chunks == blazarr.open_array(stored / "plain").write_chunk_sizes
    xr.testing.assert_identical(dataset.compute(), xr.open_dataset(stored, engine="zarr"))


@pytest.mark.parametrize("chunks", [None, {}])
def test_stock_to_zarr_keeps_the_layout(stored, tmp_path, chunks):
    if chunks is not None:
        pytest.importorskip("dask")
    source = zarr.open_group(stored, mode="r")
    opened = xr.open_dataset(stored, engine="blazarr", chunks=chunks)
    opened.to_zarr(tmp_path, zarr_format=source.metadata.zarr_format)
    for copy in both(xr.open_dataset, tmp_path):
        xr.testing.assert_identical(copy, opened.compute())
    for name, copy in zarr.open_group(tmp_path, mode="r").arrays():
        if name != "label":  # xarray chooses a type for strings afresh
            for field in "chunks", "shards", "filters", "serializer", "compressors":
                assert getattr(copy, field) == getattr(source[name], field)


def test_codecs_around_a_shard_can_be_saved(tmp_path, stock_engine):
    zarr.open_group(tmp_path / "in").create_array(
        "a",
        data=np.arange(24).reshape(4, 6),
        chunks=(4, 6),
        filters=zarr.codecs.TransposeCodec(order=(1, 0)),
        serializer=zarr.codecs.ShardingCodec(chunk_shape=(2, 2)),
        dimension_names=("y", "x"),
    )
    xr.open_dataset(tmp_path / "in", engine="blazarr").to_zarr(tmp_path / "out")
    assert_same(*both(xr.open_dataset, tmp_path / "out"))


@formats
@pytest.mark.parametrize("consolidated", [True, False])
def test_trees_and_groups(tmp_path, zarr_format, consolidated, stock_engine):
    data = weather()[["packed", "label"]]
    tree = xr.DataTree.from_dict(
        {"/": data.coords.to_dataset(), "a": data, "a/b/c": data[["label"]], "d": None}
    )
    tree.to_zarr(tmp_path, zarr_format=zarr_format, consolidated=consolidated)
    for group in None, "a", "/a/b", "/":
        xr.testing.assert_identical(*both(xr.open_datatree, tmp_path, group=group))
        assert_same(*both(xr.open_dataset, tmp_path, group=group))
        ours, theirs = both(xr.open_groups, tmp_path, group=group)
        assert ours.keys() == theirs.keys()
        for path in ours:
            xr.testing.assert_identical(ours[path], theirs[path])
    with pytest.raises(FileNotFoundError, match="nowhere"):
        xr.open_dataset(tmp_path, engine="blazarr", group="nowhere")
    if not consolidated:
        with pytest.raises(ValueError, match="onsolidated"):
            xr.open_dataset(tmp_path, engine="blazarr", consolidated=True)


@pytest.mark.parametrize("name", [None, "named"])
def test_a_data_array(tmp_path, name, stock_engine):
    xr.DataArray([1, 2], dims="x", name=name).to_zarr(tmp_path)
    xr.testing.assert_identical(*both(xr.open_dataarray, tmp_path))


def test_icechunk(stock_engine):
    icechunk = pytest.importorskip("icechunk")
    session = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main")
    assert_same(*both(xr.open_dataset, save(session.store, 3, consolidated=False)))


@pytest.mark.parametrize("old", [True, False])
def test_nczarr(tmp_path, old):
    group = blazarr.create_group(tmp_path, zarr_format=2, attributes={"_NCProperties": "v", "kept": 1})
    array = group.create_array("a", data=np.arange(6).reshape(2, 3), fill_value=4)
    array.attrs.update({"_NCZARR_ATTR": {"types": {}}, "units": "m"})
    if old:
        document = json.loads((tmp_path / "a" / ".zarray").read_text())
        document["_NCZARR_ARRAY"] = {"dimrefs": ["/y", "/sub/x"], "storage": "chunked"}
        (tmp_path / "a" / ".zarray").write_text(json.dumps(document))
    else:
        array.attrs["_nczarr_array"] = {"dimension_references": ["/y", "/sub/x"], "storage": "chunked"}
    expected = xr.Dataset({"a": (("y", "x"), [[0, 1, 2], [3, np.nan, 5]], {"units": "m"})}, attrs={"kept": 1})
    xr.testing.assert_identical(xr.open_dataset(tmp_path, engine="blazarr", cache_members=True), expected)
    blazarr.tools.copy(tmp_path, converted := {}, zarr_format=3)
    assert blazarr.open(converted)["a"].metadata.to_dict()["dimension_names"] == ["y", "x"]


def test_the_corpus(corpus, stock_engine):
    """Every group with variables that xarray's own backend opens."""
    compared = 0
    markers = [path for name in (".zgroup", "zarr.json") for path in corpus.rglob(name)]
    for folder in sorted({marker.parent for marker in markers}):
        below = [path for name in (".zattrs", ".zarray", "zarr.json") for path in folder.glob(f"*/{name}")]
        if not any(
            word in path.read_bytes()
            for path in below
            for word in (b"DIMENSIONS", b"dimension_n", b"dimrefs")
        ):
            continue
        try:
            theirs = xr.open_dataset(folder, engine="zarr").load()
        except Exception:
            continue
        assert_same(xr.open_dataset(folder, engine="blazarr"), theirs)
        compared += bool(theirs.variables)
    assert compared >= 3


@formats
def test_clear_errors(tmp_path, zarr_format, stock_engine):
    xr.Dataset({"good": ("x", [1])}).to_zarr(tmp_path, zarr_format=zarr_format, consolidated=False)
    blazarr.open_group(tmp_path).create_array("bare", shape=(2,), dtype="i1")
    with pytest.raises(KeyError, match="bare does not name its 1 dimensions"):
        xr.open_dataset(tmp_path, engine="blazarr")
    assert list(xr.open_dataset(tmp_path, engine="blazarr", drop_variables="bare")) == ["good"]
    with pytest.raises(ValueError, match="only reads"):
        xr.open_dataset(tmp_path, engine="blazarr", mode="w")
    with pytest.raises(TypeError, match="grupp"):
        xr.open_dataset(tmp_path, engine="blazarr", grupp="a")


def test_is_never_guessed(stored):
    assert "blazarr" in xr.backends.list_engines()
    assert xr.backends.plugins.guess_engine(stored) == "zarr"
    assert xr.backends.plugins.guess_engine(stored, must_support_groups=True) == "zarr"


def test_needs_no_zarr_python(stored):
    program = (
        "import sys; sys.modules['zarr'] = None; import xarray\n"
        "print(float(xarray.open_datatree(sys.argv[1], engine='blazarr').load()['packed'].sum()))"
    )
    printed = subprocess.run([sys.executable, "-c", program, stored], capture_output=True, text=True)
    assert printed.stdout == f"{float(weather()['packed'].sum())}\n", printed.stderr
