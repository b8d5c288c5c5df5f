import collections
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blazarr
from blazarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec
from blazarr.codecs.chain import Chain
from blazarr.config import current
from blazarr.engine import Engine
from blazarr.storage import MemoryStore
from blazarr.tools import copy, info, verify
from blazarr.tools.boxes import Box
from blazarr.tools.hierarchy import walk
from blazarr.tools.planning import make_plan
from tests.support.http import FileServer
from tests.support.s3 import s3  # noqa: F401
from tests.support.samples import assert_identical, sample

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def decoded(monkeypatch):
    """Counts the chunks that are decoded, by their shape. Shard indexes are left out."""
    counts, original = collections.Counter(), Chain.decode_into

    def counting(chain, encoded, *arguments):
        if chain.dtype != np.int64:
            counts[chain.shape] += len(encoded)
        original(chain, encoded, *arguments)

    monkeypatch.setattr(Chain, "decode_into", counting)
    return counts


@settings(max_examples=100)
@given(st.data())
def test_any_layout_to_any_other(data):
    shape = data.draw(st.lists(st.integers(1, 30), max_size=3).map(tuple))

    def layout(zarr_format):
        chunks = tuple(data.draw(st.integers(1, length + 2)) for length in shape)
        factors = data.draw(st.none() | st.tuples(*[st.integers(1, 4)] * len(shape)))
        sharded = factors and zarr_format == 3
        return chunks, tuple(map(int.__mul__, chunks, factors)) if sharded else None

    before, after = data.draw(st.tuples(*[st.sampled_from([3, 2])] * 2))
    dtype = data.draw(st.sampled_from(["i4", ">u2", "f8", "U3", "T"]))
    chunks, shards = layout(before)
    source = blazarr.create_array(
        {}, shape=shape, dtype=dtype, chunks=chunks, shards=shards, zarr_format=before
    )
    values = (np.arange(np.prod(shape, dtype=int)) % 251 + 1).astype(dtype).reshape(shape)
    for _ in range(data.draw(st.integers(0, 3))):
        part = (*(data.draw(st.just(slice(None)) | st.slices(length)) for length in shape), ...)
        source[part] = values[part]
    new_chunks, new_shards = layout(after)
    if data.draw(st.booleans()):
        new_shards = new_shards and tuple(
            s // c * k for s, c, k in zip(new_shards, new_chunks, chunks, strict=True)
        )
        new_chunks = chunks
    store, limit = MemoryStore(), data.draw(st.sampled_from([2000, 20_000, "1GB"]))
    copy(source, store, chunks=new_chunks, shards=new_shards, zarr_format=after, max_memory=limit)
    result = blazarr.open_array(store, mode="r")
    assert (result.chunks, result.shards, result.metadata.zarr_format) == (new_chunks, new_shards, after)
    np.testing.assert_array_equal(result[...], source[...])
    assert not any(".blazarr" in key for key, _ in store.walk(""))


@pytest.mark.parametrize("shards", [None, (120, 30, 35), (120, 60, 70)])
def test_images_to_time_series_decodes_each_chunk_once(images, tmp_path, decoded, shards):
    source, values = images
    done = copy(source, tmp_path / "out", chunks=(120, 5, 5), shards=shards, max_memory="500kB")
    assert done["staged_arrays"] == 1
    assert decoded == {(1, 60, 70): 120}
    result = zarr.open_array(tmp_path / "out", mode="r")
    assert (result.chunks, result.shards, dict(result.attrs)) == ((120, 5, 5), shards, {"unit": "K"})
    np.testing.assert_array_equal(result[:], values)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["c", "zarr.json"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak RSS")
@pytest.mark.parametrize(
    ("chunks", "compressors", "changes"),
    [
        ((1, 400, 400), "auto", "chunks=(256, 10, 10)"),
        ((1, 400, 400), "auto", "chunks=(256, 10, 10), shards=(256, 400, 400), compressor='blosc-lz4'"),
        ((256, 400, 400), "auto", "chunks=(16, 100, 100)"),
        ((8, 64, 64), None, "chunks=(10, 50, 50), shards=(250, 100, 100)"),
    ],
)
def test_memory_stays_within_the_limit(tmp_path, chunks, compressors, changes):
    values = np.broadcast_to(
        np.random.default_rng(0).integers(9, size=(400, 400), dtype="i4"), (256, 400, 400)
    )
    blazarr.create_array(tmp_path / "in", data=values, chunks=chunks, compressors=compressors)
    script = (
        "from blazarr.bench.worker.meters import timed; from blazarr.tools import copy;"
        "import blazarr; blazarr.config.set(max_workers=32);"  # each thread holds batches of its own
        f"print(timed(lambda: copy('in', 'out', max_memory='64MB', {changes}))[1]['growth'])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) < 64e6
    np.testing.assert_array_equal(blazarr.open_array(tmp_path / "out", mode="r")[:, -20:], values[:, -20:])


def test_a_chunk_that_cannot_fit_is_refused_before_anything_is_written(tmp_path):
    source = blazarr.create_array({}, shape=(9000, 9000), dtype="f8", chunks=(10, 10))
    source[0, 0] = 1
    with pytest.raises(ValueError, match="memory limit.*--max-memory"):
        copy(source, tmp_path / "out", chunks=(-1, -1), max_memory="100MB")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("shards", [None, (20_000, 20_000)])
@pytest.mark.parametrize("changes", [{}, {"chunks": (64, 250), "shards": None}, {"shards": (1000, 1000)}])
def test_a_huge_sparse_array_costs_what_is_stored(tmp_path, shards, changes):
    source = blazarr.create_array(
        tmp_path / "in", shape=(10**9, 10**9), dtype="f4", chunks=(100, 100), shards=shards, fill_value=7
    )
    places = [(5, 5), (10**9 - 1, 17), (123_456_789, 10**9 - 1)]
    for number, place in enumerate(places):
        source[place] = number
    assert copy(source, tmp_path / "out", **changes)["tasks"] <= 12
    result = blazarr.open_array(tmp_path / "out", mode="r")
    assert [result[place] for place in [*places, (6, 6), (10**6, 0)]] == [0, 1, 2, 7, 7]
    assert info(result)["stored_objects"] == 3


@pytest.mark.parametrize(
    ("created", "changes"),
    [
        ({}, {}),
        ({}, {"shards": (20, 20)}),
        ({}, {"zarr_format": 2}),
        ({"shards": (20, 20)}, {}),
        ({"shards": (20, 20)}, {"shards": (30, 10)}),
        ({"shards": (20, 20)}, {"shards": None}),
        ({"shards": (20, 20), "compressors": GzipCodec()}, {"zarr_format": 2}),
        ({"zarr_format": 2, "compressors": BloscCodec(cname="lz4")}, {"zarr_format": 3}),
        ({"zarr_format": 2, "order": "F", "dtype": ">i4"}, {"zarr_format": 3, "shards": (20, 20)}),
        ({"zarr_format": 2, "dtype": "T"}, {"zarr_format": 3}),
    ],
)
def test_unchanged_chunks_are_not_decoded(tmp_path, decoded, created, changes):
    values = np.arange(1, 1 + 45 * 33).reshape(45, 33).astype(created.get("dtype", "i4"))
    blazarr.create_array(tmp_path / "in", shape=(45, 33), chunks=(10, 10), **{"dtype": "i4"} | created)[:] = (
        values
    )
    decoded.clear()
    copy(tmp_path / "in", tmp_path / "out", **changes)
    assert not decoded
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out", mode="r")[:], values)


def test_large_chunks_are_passed_along_in_parts(tmp_path, decoded):
    values = np.random.default_rng(0).integers(255, size=(3, 2_500_000), dtype="u1")
    blazarr.create_array(tmp_path / "0", data=values, chunks=(1, 2_500_000))
    for step, shards in enumerate([(2, 2_500_000), "keep", None]):
        copy(tmp_path / str(step), tmp_path / str(step + 1), shards=shards)
    assert not decoded
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "3", mode="r")[:], values)


@pytest.mark.parametrize("changes", [{}, {"chunks": (7, 9)}, {"zarr_format": 2}, {"compressor": "gzip:1"}])
@pytest.mark.parametrize(
    "codecs",
    [
        [TransposeCodec(order=(1, 0)), BytesCodec(endian="big"), BloscCodec(), Crc32cCodec()],
        [TransposeCodec(order=(1, 0)), ShardingCodec(chunk_shape=(5, 10))],
        [
            ShardingCodec(
                chunk_shape=(10, 10), codecs=[ShardingCodec(chunk_shape=(5, 5))], index_location="start"
            )
        ],
        [{"name": "numcodecs.delta"}, BytesCodec(), {"name": "numcodecs.zlib"}],
    ],
)
def test_unusual_codecs(tmp_path, codecs, changes):
    values = sample("i4", (45, 33))
    blazarr.array(values, store=tmp_path / "in", chunks=(20, 10), codecs=codecs)
    copy(tmp_path / "in", tmp_path / "out", **changes)
    np.testing.assert_array_equal(blazarr.open_array(tmp_path / "out", mode="r")[:], values)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("f4", (90, 70, 200)), (">i2", (30, 7)), ("i4,f8", (9, 4)), ("M8[s]", (5,)), ("u1", ()), ("f8", (0, 3))],
)
def test_npy(tmp_path, order, dtype, shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype, order=order)
    np.save(tmp_path / "in.npy", values)
    copy(tmp_path / "in.npy", tmp_path / "out", max_memory="2MB")
    reader = blazarr if values.dtype.names else zarr  # zarr-python 3.1 lacks the struct type
    result = reader.open_array(tmp_path / "out", mode="r")
    assert result.metadata.zarr_format == 3
    np.testing.assert_array_equal(result[...], values)


def test_bad_npy_files(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "short.npy", np.arange(99))
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:-1])
    (tmp_path / "text.npy").write_text("not an array at all")
    for name, cause in [("objects", "pickled"), ("short", "cut short"), ("text", "does not start")]:
        with pytest.raises(ValueError, match=cause):
            copy(tmp_path / f"{name}.npy", tmp_path / "out")


def test_hierarchy_with_arrays_of_other_ranks(tmp_path):
    root = blazarr.create_group(tmp_path / "in", attributes={"title": "é"})
    cube, names = sample("f4", (12, 8, 8)), ("time", "y", "x")
    root.create_array("a/b/cube", data=cube, chunks=(1, 8, 8), dimension_names=names, attributes={"k": [1]})
    root.create_array("time", data=np.arange(12), chunks=(5,), dimension_names=["time"])
    root.create_group("empty")
    blazarr.consolidate_metadata(tmp_path / "in")
    root.store.put("late/zarr.json", [b'{"zarr_format": 3, "node_type": "group"}'], blazarr.config.current())
    copy(tmp_path / "in", tmp_path / "out", chunks=(12, 2, 2), shards=(12, 4, 4))
    result = zarr.open_consolidated(tmp_path / "out", mode="r")
    assert (dict(result.attrs), sorted(result)) == ({"title": "é"}, ["a", "empty", "late", "time"])
    found = result["a/b/cube"]
    assert (found.chunks, found.shards, found.metadata.dimension_names) == ((12, 2, 2), (12, 4, 4), names)
    assert (result["time"].chunks, result["time"].shards, found.attrs["k"]) == ((5,), None, [1])
    assert_identical(found[:], cube)
    copy(tmp_path / "in", tmp_path / "named", chunks={"time": -1, "x": 3})
    result = zarr.open_group(tmp_path / "named", mode="r")
    assert (result["a/b/cube"].chunks, result["time"].chunks) == ((12, 8, 3), (12,))
    for chunks, cause in [
        ((2, 2), "2 dimensions.*only with .*3"),
        ({"z": 1}, "no dimension named 'z'; only 'time', 'x'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            copy(tmp_path / "in", tmp_path / "wrong", chunks=chunks)


@pytest.mark.parametrize("first", [2, 3])
def test_xarray_dataset_opens_identically_after_converting_there_and_back(tmp_path, first):
    xr = pytest.importorskip("xarray")
    grid = np.arange(24.0).reshape(6, 4)
    gappy = np.where(grid > 11, np.nan, grid)
    variables = {
        "float": (("time", "x"), gappy, {"units": "K"}),
        "sentinel": (("time", "x"), gappy),
        "packed": (("time", "x"), gappy),
        "zeros": (("time", "x"), (grid > 11).astype("i4")),
        "complex": ("x", np.array([1j, 0, 2, np.nan])),
        "flag": ("x", np.array([True, False, False, True])),
        "text": ("x", np.array(["a", "", "ç", "dd"], object)),
        "fixed": ("x", np.array(["a", "", "ç", "dd"])),
        "scalar": ((), 0),
    }
    times = np.arange("2020-01-01", "2020-01-07", dtype="M8[D]").astype("M8[ns]")
    encoding = {
        "sentinel": {"_FillValue": -9999.0, "chunks": (3, 4)},
        "packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": (3, 4)},
        "zeros": {"chunks": (3, 4)},
    }
    dataset = xr.Dataset(variables, {"time": times, "x": np.arange(4)}, {"title": "t"})
    dataset.to_zarr(tmp_path / "0", zarr_format=first, encoding=encoding)
    for name in ("sentinel", "packed"):  # absent chunks read as the fill value, which is not the mask in v3
        (tmp_path / "0" / name / ("0.0" if first == 2 else "c/0/0")).unlink()
    expected = xr.open_dataset(tmp_path / "0", engine="zarr").load()
    for step, zarr_format in enumerate([5 - first, first]):
        copy(tmp_path / str(step), tmp_path / str(step + 1), zarr_format=zarr_format)
        assert info(tmp_path / str(step + 1))["zarr_format"] == zarr_format
        for consolidated in (True, False):
            found = xr.open_dataset(tmp_path / str(step + 1), engine="zarr", consolidated=consolidated)
            xr.testing.assert_identical(found, expected)
            assert found.dtypes == expected.dtypes


def test_a_lone_array_keeps_its_fill_value_in_v2(tmp_path):
    source = blazarr.create_array({}, shape=(4,), dtype="i2", fill_value=7, dimension_names=["x"])
    copy(source, tmp_path / "out", zarr_format=2)
    result = zarr.open_array(tmp_path / "out", mode="r")
    assert (result.fill_value, dict(result.attrs)) == (7, {"_ARRAY_DIMENSIONS": ["x"]})


def test_zip_files_and_http(images, tmp_path):
    source, values = images
    copy(source, tmp_path / "out.zip", chunks=(120, 5, 5), max_memory="500kB")
    with zarr.storage.ZipStore(tmp_path / "out.zip", mode="r") as store:
        np.testing.assert_array_equal(zarr.open_array(store, mode="r")[:], values)
    root = blazarr.create_group(tmp_path / "site")
    root.create_array("a/b", shape=(9,), dtype="i1", chunks=(2,))[:3] = 1
    blazarr.consolidate_metadata(tmp_path / "site")
    np.save(tmp_path / "served here.npy", values)
    with FileServer(tmp_path) as server:
        for name, changes in [("same", {}), ("packed", {"shards": (4,)}), ("other", {"chunks": (5,)})]:
            copy(f"{server.url}/site", tmp_path / name, **changes)
            assert zarr.open_group(tmp_path / name, mode="r")["a/b"][:].tolist() == [1] * 3 + [0] * 6
        copy(f"{server.url}/served%20here.npy", tmp_path / "fetched")
        with pytest.raises(ValueError, match="zip files are written only on this machine"):
            copy(source, f"{server.url}/out.zip")
        assert verify(f"{server.url}/site")["objects"] == 2
        assert info(f"{server.url}/site/a/b")["stored_bytes"] is None
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "fetched", mode="r")[:], values)


def test_to_a_bucket_and_back(images, tmp_path, s3):  # noqa: F811
    source, values = images
    for _ in range(2):
        copy(
            source,
            s3.url,
            chunks=(120, 20, 10),
            max_memory="1MB",
            overwrite=True,
            destination_options=s3.options,
        )
    report = verify(s3.url, storage_options=s3.options)
    assert (report["ok"], report["objects"], report["leftovers"]) == (True, 21, [])
    with pytest.raises(ValueError, match="into itself"):
        copy(s3.url, f"{s3.url}/inner", source_options=s3.options, destination_options=s3.options)
    copy(s3.url, tmp_path / "back", shards=(120, 40, 70), source_options=s3.options)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "back", mode="r")[:], values)


def test_into_an_icechunk_transaction(images):
    icechunk = pytest.importorskip("icechunk")
    session = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main")
    copy(images[0], blazarr.storage.StorePath(session.store, "a/b"), chunks=(120, 20, 10), max_memory="1MB")
    np.testing.assert_array_equal(zarr.open_group(session.store, mode="r")["a/b"][:], images[1])


def test_icechunk_gets_only_what_it_can_hold():
    icechunk = pytest.importorskip("icechunk")
    store = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    values = np.arange(12).reshape(3, 4)
    copy(blazarr.create_array({}, data=values, chunks=(2, 2), chunk_key_encoding={"name": "v2"}), store)
    with pytest.raises(ValueError, match="only Zarr v3"):
        copy(blazarr.create_array({}, data=values + 1, zarr_format=2), store, overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(store, mode="r")[:], values)


@pytest.mark.parametrize("address", ["nonsense://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port"])
def test_a_malformed_scheduler_address_is_refused_without_connecting(images, tmp_path, monkeypatch, address):
    monkeypatch.setattr(pytest.importorskip("distributed").Client, "__init__", None)
    with pytest.raises(ValueError, match="not a scheduler's address"):
        copy(images[0], tmp_path / "out", scheduler=address)


@pytest.mark.parametrize("limit", [256e6, 1e9])
def test_staged_blocks_are_many_enough_to_keep_every_core_busy(limit):
    shape = (2000, 500, 500)
    nodes = (
        next(walk(blazarr.create_array({}, shape=shape, dtype="f4", chunks=chunks), current(), None))
        for chunks in [(1, 500, 500), (2000, 10, 10)]
    )
    source, target = (Engine(node.at, node.metadata) for node in nodes)
    plan = make_plan(source, target, current(), limit=int(limit), threads=4, itemsize=4, dense=True)
    for block in (plan.read_block, plan.write_block):
        assert Box.whole(shape).in_cells(block).size >= 10 * plan.lanes >= 40


def test_named_shards_fit_a_datasets_coordinates_and_its_other_axes(tmp_path):
    dataset, values = blazarr.group(), np.arange(960).reshape(48, 20)
    dataset.create_array("t", data=values[:, 0], chunks=48, dimension_names=["t"])
    dataset.create_array("v", data=values, chunks=(1, 10), shards=(4, 20), dimension_names=["t", "x"])
    copy(dataset, tmp_path, chunks={"x": 3}, shards={"t": 24})
    new = blazarr.open_group(tmp_path)
    assert (new["t"].shards, new["v"].shards, new["v"][...].tolist()) == ((48,), (24, 21), values.tolist())


def test_a_npy_header_that_is_too_long_is_called_so(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, np.zeros(1, [(f"field{n}", "u1") for n in range(5000)]), (2, 0))
    with pytest.raises(ValueError, match=r"its header has \d+ bytes"):
        copy(tmp_path / "a.npy", tmp_path / "out")


def test_on_a_dask_cluster(images, tmp_path, run, monkeypatch):
    distributed = pytest.importorskip("distributed")
    source, values = images
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(
        **options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as cluster:
        words = ["--chunks", "120,10,10", "--max-memory", "1MB", "--scheduler", cluster.scheduler_address]
        with monkeypatch.context() as patch:
            patch.setattr(Chain, "decode_into", None)  # only the workers can decode
            result = run("copy", source, tmp_path / "out", *words)
        assert result.exit_code == 0, result.output
        with pytest.raises(ValueError, match="dask workers cannot write"):
            copy(source, tmp_path / "out.zip", scheduler=cluster.scheduler_address)
        for target, temp_dir in ((zarr.storage.MemoryStore(), None), (tmp_path / "out", {})):
            with pytest.raises(OSError, match="is not seen here"):
                copy(source, target, temp_dir=temp_dir, overwrite=True, scheduler=cluster.scheduler_address)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out", mode="r")[:], values)


def test_every_array_of_the_corpus_survives_a_change_of_format(corpus, tmp_path):
    documents = [*corpus.rglob(".zarray"), *corpus.rglob("zarr.json")]
    copied = 0
    for folder in sorted({path.parent for path in documents}):
        try:
            source = blazarr.open_array(folder, mode="r")
            expected = source[...] if source.nbytes < 2e6 and source.nchunks < 100 else None
        except (ValueError, OSError):
            continue
        if expected is not None and source.dtype.kind != "O":
            copy(source, store := MemoryStore(), zarr_format=5 - source.metadata.zarr_format)
            np.testing.assert_array_equal(blazarr.open_array(store, mode="r")[...], expected, str(folder))
            copied += 1
    assert copied > 50


def test_command_line(images, tmp_path, run):
    source, values = images
    words = "--chunks 24,10,10 --shards 24,30,-1 --compressor blosc-lz4:3:bitshuffle --max-memory 1GiB"
    result = run("copy", source, tmp_path / "out", *words.split())
    assert (result.exit_code, result.stderr) == (0, "")
    found = zarr.open_array(tmp_path / "out", mode="r")
    assert (found.chunks, found.shards) == ((24, 10, 10), (24, 30, 70))
    assert (found.compressors[0].clevel, found.compressors[0].to_dict()["configuration"]["cname"]) == (
        3,
        "lz4",
    )
    np.testing.assert_array_equal(found[:], values)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("--chunks 1,x", 2, "whole numbers"),
        ("--chunks 0,1,1", 2, "positive"),
        ("--compressor rar", 2, "not a compressor"),
        ("--compressor zstd:99", 2, "level"),
        ("--max-memory lots", 2, "not a size"),
        ("--zarr-format 4", 2, "range"),
        ("--chunks 5,5", 1, "2 dimensions"),
        ("--chunks 5,5,5 --shards 7,5,5", 1, "divisible"),
        ("--shards 2,60,70 --zarr-format 2", 1, "no shards"),
    ],
)
def test_bad_options_give_one_line(images, tmp_path, run, words, status, cause):
    result = run("copy", images[0], tmp_path / "out", *words.split())
    assert (result.exit_code, result.stderr.count("\n")) == (status, 1)
    assert cause in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_strings_go_into_shards(zarr_format):
    source = blazarr.create_array({}, data=np.array(["a", "", "ccc"], "T"), zarr_format=zarr_format)
    copy(source, store := {}, chunks=(1,), shards=(2,), zarr_format=3)
    assert (blazarr.open(store).shards, blazarr.open(store)[:].tolist()) == ((2,), ["a", "", "ccc"])


def test_what_is_no_member_is_named(tmp_path, run):
    root = tmp_path / "in"
    blazarr.create_array(root, name="kept/a", data=np.arange(3))
    blazarr.create_array(root / "no-group/b", data=np.arange(3))
    blazarr.create_array(root / "kept/other-format", data=np.arange(3), zarr_format=2)
    (root / "notes.txt").write_text("")
    skipped = ["kept/other-format", "no-group", "notes.txt"]
    assert copy(root, {})["skipped"] == verify(root)["skipped"] == skipped
    for words in (["copy", root, tmp_path / "out"], ["verify", root]):
        result = run(*words)
        assert result.exit_code == 0 and all(name in result.output for name in skipped)
    assert verify(tmp_path / "out")["skipped"] == []


@pytest.mark.parametrize("value", [np.array(7), np.array(b"ab", object)])
@pytest.mark.parametrize("changes", [{"shards": None}, {"compressor": "gzip"}])
def test_a_sharded_array_of_no_dimensions(value, changes):
    source = blazarr.create_array({}, data=value, shards=())
    assert verify(source)["objects"] == 1
    copy(source, store := {}, **changes)
    assert blazarr.open(store)[()] == blazarr.from_array({}, data=source)[()] == value.item()


def test_absent_times_keep_their_value_under_a_null_fill(tmp_path):
    layout = {"shape": 2, "chunks": (1,), "dtype": "M8[s]"}
    blazarr.create_array(store := {}, name="t", fill_value=0, dimension_names=["x"], **layout)[0] = 5
    copy(store, tmp_path, zarr_format=2)
    assert zarr.open(tmp_path)["t"][:].astype(int).tolist() == [5, 0]
    blazarr.create_array(tmp_path, name="null", fill_value=None, zarr_format=2, **layout)
    assert all(np.isnat(library.open(tmp_path)["null"][:]).all() for library in (blazarr, zarr))


def test_a_dataset_of_scalars_opens_in_v2(tmp_path):
    xr = pytest.importorskip("xarray")
    dataset = xr.Dataset({"count": 0, "mean": 2.5})
    dataset.to_zarr(tmp_path / "in", zarr_format=3, consolidated=False)
    copy(tmp_path / "in", tmp_path / "out", zarr_format=2)
    xr.testing.assert_identical(xr.open_dataset(tmp_path / "out", engine="zarr", consolidated=False), dataset)


@pytest.mark.parametrize(
    "codec",
    [
        {"name": "transpose", "configuration": {"order": "F"}},
        {"name": "bitround", "configuration": {"keepbits": 7}},
    ],
)
def test_a_new_compressor_after_a_filter_that_only_other_writers_make(codec):
    source, target = {}, {}
    blazarr.create_array(source, data=np.arange(6, dtype="u1").reshape(2, 3))
    document = json.loads(source["zarr.json"])
    source["zarr.json"] = json.dumps(document | {"codecs": [codec, *document["codecs"]]}).encode()
    copy(source, target, compressor="blosc-lz4")
    np.testing.assert_array_equal(blazarr.open_array(target)[:], blazarr.open_array(source)[:])


def test_the_source_may_be_an_array_of_zarr_python(tmp_path):
    copy(zarr.create_array({}, name="a/b", data=np.arange(3)), tmp_path / "out")
    assert blazarr.open_array(tmp_path / "out")[:].tolist() == [0, 1, 2]


def test_npy_from_python_2(tmp_path):
    np.save(tmp_path / "in.npy", np.arange(6).reshape(2, 3))
    (tmp_path / "in.npy").write_bytes(
        (tmp_path / "in.npy").read_bytes().replace(b"(2, 3), }  ", b"(2L, 3L), }")
    )
    copy(tmp_path / "in.npy", tmp_path / "out")
    assert blazarr.load(tmp_path / "out").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_only_netcdfs_own_attributes_stay_behind(tmp_path):
    attributes = {"_ARRAY_DIMENSIONS": ["x"], "_ncells": 3, "_nczarr_attr": {}, "_NCProperties": ""}
    source = blazarr.zeros(3, zarr_format=2, attributes=attributes, dtype="M8[s]")
    copy(source, tmp_path / "out", zarr_format=3)
    assert blazarr.open(tmp_path / "out").attrs == {"_ncells": 3}
