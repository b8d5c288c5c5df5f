import copy
import functools
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import blazarr
from blazarr import errors
from blazarr.codecs import GzipCodec, ShardingCodec, TransposeCodec
from blazarr.nodes import filling
from tests.support.memory import traced

DATA = np.arange(120, dtype="i4").reshape(10, 12)
RECORDS = np.array([(i, i / 2, b"x" * (i % 3)) for i in range(7)], [("n", "i4"), ("f", "f8"), ("s", "S2")])


@pytest.fixture
def z(tmp_path):
    return blazarr.create_array(tmp_path / "z", data=DATA, chunks=(2, 3), shards=(4, 6))


def test_length_iteration_and_truth(z):
    assert len(z) == 10
    np.testing.assert_array_equal(list(z), DATA)
    assert blazarr.zeros(0)
    scalar = blazarr.array(5)
    assert scalar[()] == 5 and np.asarray(scalar).shape == ()
    for call in (len, iter):
        with pytest.raises(TypeError, match="0-d"):
            call(scalar)


def test_numpy_conversion_makes_no_second_copy(tmp_path):
    z = blazarr.create_array(tmp_path, data=np.ones((1000, 1000)), chunks=(1000, 1000), compressors=None)
    with traced() as memory:
        result = np.array(z)
    assert result.sum() == 1e6 and memory.peak < 1.5 * result.nbytes
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(z, copy=False)


def test_reading_into_the_callers_arrays(z):
    out = np.empty((2, 12), "i4")
    assert z.read(np.s_[3:5], out=out) is out
    np.testing.assert_array_equal(out, DATA[3:5])
    assert z.get_orthogonal_selection(([7, 1], slice(None)), out=out) is out
    np.testing.assert_array_equal(out, DATA[[7, 1]])
    crops, batch = [np.s_[:2, :2], np.s_[5:7, 8:10]], np.empty((2, 2, 2), "i4")
    assert z.read_many(iter(crops), out=batch) is batch
    np.testing.assert_array_equal(batch, [DATA[crop] for crop in crops])
    np.testing.assert_array_equal(z.read_many(crops), batch)


def test_each_selection_method_takes_only_its_kind(z):
    for call in (
        lambda: z.get_mask_selection(([1], [2])),
        lambda: z.get_coordinate_selection(DATA > 3),
        lambda: z.get_basic_selection([1, 2]),
        lambda: z.get_basic_selection(fields="x"),
    ):
        with pytest.raises(IndexError):
            call()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_fields_of_records(zarr_format):
    z, model = blazarr.array(RECORDS, chunks=3, zarr_format=zarr_format), RECORDS.copy()
    z["f"] = model["f"] = -1
    z["n", 2:4] = model["n"][2:4] = [20, 30]
    z.oindex["s", [0, 6]] = model["s"][[0, 6]] = b"ab"
    z.set_basic_selection(1, (9, 9.5), fields=["n", "f"])
    model[["n", "f"]][1] = (9, 9.5)
    np.testing.assert_array_equal(z[:], model)
    np.testing.assert_array_equal(z["n"], model["n"])
    assert z[["s", "n"]].tolist() == z["s", "n"].tolist() == model[["s", "n"]].tolist()
    assert z["n", 3] == 30
    out = np.empty(2, "f8")
    assert z.get_coordinate_selection([1, 2], fields="f", out=out).tolist() == out.tolist() == [9.5, -1]
    with pytest.raises(IndexError, match="no field 'q'"):
        z["q"]
    with pytest.raises(ValueError, match="does not fit"):
        z["s"] = b"too long"


def test_chunk_sizes_show_where_shards_end(z):
    assert z.read_chunk_sizes == ((2,) * 5, (3,) * 4)
    assert z.write_chunk_sizes == ((4, 4, 2), (6, 6))


def test_stored_size_is_that_of_the_files(z, tmp_path):
    size = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert z.nbytes_stored() == size
    assert f"No. bytes stored   : {size}" in str(z.info_complete())
    assert "Shard shape : (4, 6)" in str(z.info)
    assert "shape=(10, 12) dtype=int32" in repr(z)


def test_config_of_one_array(z):
    fortran = z.with_config({"order": "F"})
    both = fortran.with_config({"write_empty_chunks": True})
    assert both[:].flags.f_contiguous and both.config.write_empty_chunks
    assert z[:].flags.c_contiguous and not fortran.config.write_empty_chunks
    assert blazarr.zeros((2, 2), config=both.config).order == blazarr.zeros((2, 2), order="F").order == "F"
    eager = blazarr.open(z.store, write_empty_chunks=True)
    eager[:] = 0
    assert eager.nchunks_initialized > 0


def test_an_async_array_of_zarr_python_is_a_source():
    theirs = pytest.importorskip("zarr").create_array({}, data=np.arange(4), chunks=(2,)).async_array
    assert blazarr.from_array({}, data=theirs)[:].tolist() == [0, 1, 2, 3]
    assert blazarr.zeros_like(theirs).chunks == (2,)


def test_read_many_says_that_it_takes_no_fields():
    records = blazarr.create_array({}, data=np.array([(1, 2.0)] * 3, [("a", "i2"), ("b", "f4")]))
    assert records.read_many(iter([0, slice(2)]))[1]["a"].tolist() == [1, 1]
    with pytest.raises(IndexError, match="no field names"):
        records.read_many([0, ("b", 1)])


def test_the_config_of_either_library_carries_over(z):
    given = {"order": "F", "write_empty_chunks": True, "read_missing_chunks": False}
    zarr = pytest.importorskip("zarr", minversion="3.5")
    theirs = zarr.create_array({}, shape=(2,), dtype="i4", config=given).config
    for config in (theirs, z.with_config(given).config.to_dict()):
        assert z.with_config(config).config.to_dict().items() >= given.items()
        assert blazarr.zeros(2, config=config).config.to_dict().items() >= given.items()


def test_with_config_changes_what_it_is_given_and_no_more(z):
    lenient = z.with_config({"read_missing_chunks": True, "max_workers": 1})
    with blazarr.config.set({"array.read_missing_chunks": False}):
        assert lenient.with_config({"order": "F"}).config == lenient.config._replace(order="F")
    assert lenient.with_config({"max_workers": None}).config.max_workers is None
    assert z.with_config({"write_empty_chunks": True}).with_config(z.config).config == z.config


@pytest.mark.parametrize(
    ("items", "dtype"),
    [([b"a\0", b"\0\0"], bytes), (["a\0"], str), ([2**53 + 1, 0.0], "i8"), ([(1, 2.5)], "i4,f8")],
)
def test_a_list_goes_straight_to_the_given_type(items, dtype):
    assert blazarr.array(items, dtype=dtype)[:].tolist() == items


def test_a_list_of_floats_may_count_time():
    assert blazarr.array([1.0], dtype="m8[s]")[0] == np.timedelta64(1, "s")


@pytest.mark.parametrize(
    ("layout", "chunks", "shards"),
    [
        ({}, (2, 3), (4, 6)),
        ({"chunks": (4, 4), "shards": None}, (4, 4), None),
        ({"chunks": (2, 2)}, (2, 2), (4, 6)),
    ],
)
def test_from_array_with_codecs_around_the_shards(layout, chunks, shards):
    codecs = [TransposeCodec(order=(1, 0)), ShardingCodec(chunk_shape=(3, 2)), GzipCodec()]
    copied = blazarr.from_array(None, data=blazarr.array(DATA, chunks=(4, 6), codecs=codecs), **layout)
    text = json.dumps(copied.metadata.to_dict())
    assert (copied.chunks, copied.shards) == (chunks, shards)
    assert (text.count("sharding"), text.count("gzip")) == (bool(shards), 1)
    np.testing.assert_array_equal(copied[...], DATA)


def test_compressor_outlives_its_removal_from_zarr_python():
    assert blazarr.create_array(None, data=DATA, zarr_format=2).compressor.codec_id == "zstd"


def test_from_array_keeps_the_stored_order():
    source = blazarr.array(DATA, zarr_format=2).with_config({"order": "F"})
    assert blazarr.from_array(None, data=source).metadata.to_dict()["order"] == "C"


@pytest.mark.parametrize("opener", [blazarr.open, blazarr.open_array])
def test_options_that_do_nothing_warn_and_unknown_ones_raise(z, opener):
    with pytest.warns(errors.ZarrUserWarning, match="synchronizer"):
        opener(z.store, synchronizer=object())
    with pytest.raises(TypeError, match="colour"):
        opener(z.store, colour="red")
    with pytest.raises(ValueError, match="mode"):
        opener(z.store, mode="x")
    with pytest.raises(ValueError, match="zarr_format"):
        opener(z.store, zarr_format=4)


def test_read_only_arrays_refuse_every_change(z):
    frozen = blazarr.open(z.store, mode="r")
    for change in (
        lambda: frozen.__setitem__(0, 1),
        lambda: frozen.resize((1, 1)),
        lambda: frozen.append(DATA),
        lambda: frozen.attrs.put({}),
        lambda: blazarr.create_array(frozen.store, data=DATA, overwrite=True),
    ):
        with pytest.raises(errors.ReadOnlyError):
            change()
    np.testing.assert_array_equal(blazarr.load(z.store), DATA)


def test_pickles_are_small_and_load_without_the_store(z, tmp_path):
    z = z.with_config({"order": "F"})
    before = pickle.dumps(z)
    z[:]
    assert pickle.dumps(z) == before and len(before) < 1500
    (tmp_path / "z").rename(tmp_path / "away")
    twin = pickle.loads(before)
    (tmp_path / "away").rename(tmp_path / "z")
    assert twin == z == copy.deepcopy(z) and twin.order == "F"
    np.testing.assert_array_equal(twin[:], DATA)


def test_class_constructors(tmp_path):
    options = {"shape": (4,), "dtype": "i2", "chunk_shape": (2,)}
    z = blazarr.Array.create(tmp_path / "a", **options, chunk_key_encoding=("v2", "."))
    z[:] = [1, 2, 3, 4]
    assert (tmp_path / "a" / "1").read_bytes() == b"\3\0\4\0"
    assert blazarr.Array.open(tmp_path / "a") == z
    with pytest.raises(errors.ContainsArrayError):
        blazarr.Array.create(tmp_path / "a", **options)
    assert blazarr.Array.create(tmp_path / "a", **options, exists_ok=True, fill_value=7)[0] == 7

    old = blazarr.array([5, 6], store=tmp_path / "b", zarr_format=2, attributes={"k": 1})
    with pytest.raises(errors.ArrayNotFoundError):
        blazarr.Array.open(tmp_path / "b")
    assert blazarr.Array.open_auto(tmp_path / "b") == old
    assert blazarr.Array.from_dict(old.store_path, old.metadata.to_dict()) == old


def test_from_dict_stores_its_metadata_at_the_first_change(z, tmp_path):
    unsaved = blazarr.Array.from_dict(tmp_path / "new", z.metadata.to_dict())
    assert not (tmp_path / "new").exists()
    assert unsaved.resize((3, 3)) is unsaved
    assert blazarr.open(tmp_path / "new").shape == (3, 3)


def test_with_a_sharding_codec_chunks_is_the_shard():
    codecs = [ShardingCodec(chunk_shape=(2, 2))]
    z = blazarr.open({}, mode="w", shape=[8, 8], chunks=[4, 4], dtype="u1", codecs=codecs)
    for each in (z, blazarr.zeros_like(z), blazarr.array(z), blazarr.zeros_like(z, dtype="f4")):
        assert (each.chunks, each.shards) == ((2, 2), (4, 4))


@pytest.mark.parametrize("items", [["a", "é"], [b"a", b"\xff"]])
def test_python_objects_are_stored_as_strings_or_bytes(items):
    z = blazarr.create_array({}, data=np.array(items, object))
    assert z[:].tolist() == blazarr.from_array({}, data=z)[:].tolist() == items


def test_an_empty_array_of_bytes_is_copied_as_bytes():
    assert blazarr.array(blazarr.create_array({}, shape=0, dtype=bytes)).append([b"\xff"]) == (1,)


def test_resize_keeps_the_number_of_dimensions(z):
    with pytest.raises(ValueError, match="number of dimensions"):
        z.resize(3)
    np.testing.assert_array_equal(blazarr.load(z.store), DATA)


def test_attributes_take_numpy_values_and_refuse_what_json_cannot_hold(z, tmp_path):
    z.attrs.update(n=np.int64(3), v=np.arange(2))
    with pytest.raises(TypeError, match="bad"):
        z.attrs["bad"] = object()
    assert (
        z.attrs == json.loads((tmp_path / "z/zarr.json").read_text())["attributes"] == {"n": 3, "v": [0, 1]}
    )


class Lazy:
    def __init__(self, data):
        self.data, self.shape, self.dtype, self.sizes = data, data.shape, data.dtype, []

    def __getitem__(self, key):
        self.sizes.append(self.data[key].size)
        return self.data[key]


@pytest.mark.parametrize("shape", [(50, 30), (1000,), (0, 3), ()])
def test_lazy_sources_are_read_once_in_blocks(monkeypatch, shape):
    monkeypatch.setattr(filling, "BLOCK_BYTES", 8 * 200)
    source = Lazy(np.random.default_rng(0).random(shape))
    z = blazarr.from_array({}, data=source, chunks=(7,) * len(shape))
    np.testing.assert_array_equal(z[...], source.data)
    blocks = source.sizes[1:]  # after one element, which shows the type
    assert sum(blocks) == source.data.size and max(source.sizes, default=0) <= 200


def test_users_text_stays_text(tmp_path):
    root = blazarr.open_group(tmp_path, attributes={"<i>": "<script>"})
    z = root.create_array("<img>\x1b", shape=1, dtype=str, fill_value="<u>", dimension_names=["<s>"])
    z.attrs["<i>"] = "<script>"
    for shown in (root, z, root.tree(), z.info):
        page = shown._repr_html_()
        assert "&lt;" in page and "\x1b" not in page + repr(shown)
        assert not any(tag in page for tag in ("<img>", "<i>", "<script>", "<u>", "<s>"))


def test_dask_blocks_are_whole_shards(z):
    dask = pytest.importorskip("dask")
    with dask.config.set({"array.chunk-size": "200B"}):
        lazy = z.to_dask()
    assert lazy.chunks == ((4, 4, 2), (12,))
    assert z.to_dask((5, 5)).chunks == ((5, 5), (5, 5, 2))
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), DATA)
    for odd in (np.array(3), np.zeros((0, 2)), np.array(["a", "b"], "T")):
        np.testing.assert_array_equal(blazarr.array(odd).to_dask().compute(scheduler="sync"), odd)


def test_dask_tokens(z, tmp_path):
    tokenize = pytest.importorskip("dask.base").tokenize
    code = "import sys, blazarr, dask.base; print(dask.base.tokenize(blazarr.open(sys.argv[1])))"
    elsewhere = subprocess.check_output([sys.executable, "-c", code, tmp_path / "z"], text=True).strip()
    assert tokenize(z) == tokenize(blazarr.open(tmp_path / "z", mode="r")) == elsewhere
    assert z.to_dask().name == blazarr.open(tmp_path / "z").to_dask().name
    assert len({tokenize(blazarr.zeros(3)) for _ in range(20)}) == 20
    assert tokenize(z.resize((3, 3))) != elsewhere


def test_a_field_is_not_cut_to_fit_out():
    z = blazarr.array(np.array([(b"abc", 1.5)], [("s", "S3"), ("f", "f4")]))
    for field, dtype in (("s", "S2"), ("f", "i4")):
        with pytest.raises(TypeError):
            z.get_basic_selection(fields=field, out=np.empty(1, dtype))


def test_setting_the_shape_resizes(z, tmp_path):
    z.shape = (3, 2)
    np.testing.assert_array_equal(blazarr.open(tmp_path / "z"), DATA[:3, :2])


def test_values_for_points_may_be_flat(z):
    points = np.array([[0, 1], [2, 3]]), np.array([[4], [5]])
    for value in ([1, 2, 3, 4], [[4, 3], [2, 1]]):
        z.vindex[points] = value
        assert z.vindex[points].ravel().tolist() == np.ravel(value).tolist()
    z.set_coordinate_selection(points, [7, 8])
    assert z.vindex[points].tolist() == [[7, 8], [7, 8]]


def test_a_zarr_array_as_data_passes_on_its_labels():
    source = blazarr.full(3, 7, attributes={"unit": "K"}, dimension_names=["x"])
    made = blazarr.create_array(None, data=source).metadata.to_dict()
    assert (made["fill_value"], made["attributes"], made["dimension_names"]) == (7, {"unit": "K"}, ["x"])
    made = blazarr.create_array(None, data=source, fill_value=1, attributes={}, zarr_format=2)
    assert (made.fill_value, made.attrs, made[:].tolist()) == (1, {}, [7, 7, 7])


@pytest.mark.parametrize("name", [0, False, (), 1])
def test_a_name_that_is_no_string_is_not_taken_for_the_root(tmp_path, name):
    blazarr.group(tmp_path)["keep"] = [1]
    with pytest.raises(TypeError, match="must be a string"):
        blazarr.create_array(tmp_path, name=name, data=[2], overwrite=True)
    for create in (blazarr.open_group, functools.partial(blazarr.open, shape=1)):
        with pytest.raises(TypeError, match="must be a string"):
            create(tmp_path, path=name, mode="w")
    assert blazarr.open(tmp_path)["keep"][0] == 1


def test_many_reads_of_a_sharded_array_of_no_dimensions():
    array = blazarr.create_array({}, data=np.array(7), shards=())
    assert array.read_many([..., ()]) == [7, 7]


@pytest.mark.parametrize("key", [0, slice(None)])
def test_raw_bytes_are_not_cut_to_fit(key):
    array = blazarr.zeros(1, dtype="V2")
    array[key] = b"ab"
    for value in (b"abc", np.void(b"abc")):
        with pytest.raises(ValueError, match="3 bytes do not fit"):
            array[key] = value
    assert array[:].tobytes() == b"ab"


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_file_in_the_place_of_an_array_is_named_and_kept(tmp_path, mode):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match=r"a file is where a folder must be: '.*notes'"):
        blazarr.open(tmp_path / "notes", mode=mode, shape=1)
    assert (tmp_path / "notes").read_text() == "mine"


def test_copies_keep_dimension_names_and_the_place_of_the_index():
    shards = {"shape": (4,), "index_location": "start"}
    source = blazarr.create_array({}, data=np.arange(8), chunks=(2,), shards=shards, dimension_names=["x"])
    blazarr.save(saved := {}, source)
    for copied in (blazarr.open(saved), blazarr.from_array({}, data=source)):
        assert copied.metadata.to_dict() == source.metadata.to_dict()


def test_keywords_are_not_ignored_in_silence():
    root = blazarr.group()
    assert not root.create_dataset("a", data=[1, 2], dtype="i8", write_data=False)[:].any()
    with pytest.warns(UserWarning, match="'cache_attrs' does nothing"):
        blazarr.open_array(root.store, path="a", cache_attrs=False)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_field_of_points_may_be_given_flat(shape):
    z = blazarr.zeros((3, 3), dtype=[("a", "i4"), ("b", "f4")])
    z.set_coordinate_selection(
        ([[0, 1], [1, 2]], [[0, 0], [1, 1]]), np.reshape([1, 2, 3, 4], shape), fields="a"
    )
    assert z["a"].tolist() == [[1, 0, 0], [2, 3, 0], [0, 4, 0]]


def test_an_async_array_serves_as_a_model_or_a_source():
    source = blazarr.create_array({}, data=[1, 2, 3], chunks=(2,), fill_value=9).async_array
    assert blazarr.zeros_like(source)[...].tolist() == [0, 0, 0]
    for made in (blazarr.from_array({}, data=source), blazarr.create_array({}, data=source)):
        assert made[...].tolist() == [1, 2, 3] and made.fill_value == 9
