"""Nothing is deleted that the caller did not mean to lose."""

import numpy as np
import pytest
from numcodecs import Delta

import blazarr
from blazarr import errors

DATA = np.arange(12, dtype="i4")
REPLACERS = [
    lambda path: blazarr.open(path, mode="w"),
    lambda path: blazarr.open(path, mode="w", shape=3),
    lambda path: blazarr.group(path, overwrite=True),
    lambda path: blazarr.create_array(path, data=DATA, overwrite=True),
    lambda path: blazarr.Array.create(path, shape=3, dtype="i4", chunk_shape=3, exists_ok=True),
    lambda path: blazarr.save(path, a=DATA),
]


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("replace", REPLACERS)
@pytest.mark.parametrize("holding", ["a file", "only Zarr nodes"])
def test_a_folder_that_is_not_a_node_is_refused(tmp_path, replace, holding):
    if holding == "a file":
        (tmp_path / "thesis.tex").write_text("years of work")
    else:
        blazarr.array(DATA, store=tmp_path / "results.zarr")
    before = files(tmp_path)
    with pytest.raises(FileExistsError, match="not a Zarr"):
        replace(tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("replace", REPLACERS)
def test_empty_folders_and_nodes_of_any_kind_are_replaced(tmp_path, replace):
    (tmp_path / "empty" / "inside").mkdir(parents=True)
    blazarr.array(DATA, store=tmp_path / "old", path="deep/a", zarr_format=2)
    blazarr.array(DATA, store=tmp_path / "broken")
    (tmp_path / "broken" / "zarr.json").write_text("{")
    for name in ("empty", "old", "broken"):
        replace(tmp_path / name)
        assert blazarr.open(tmp_path / name, mode="r").metadata.zarr_format == 3
    assert not (tmp_path / "old" / "deep").exists() and not (tmp_path / "old" / ".zgroup").exists()


class Failing:
    shape, dtype = DATA.shape, DATA.dtype

    def __getitem__(self, key):
        raise ValueError("the source is damaged")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda path: blazarr.open(path, mode="w", shape=3, dtype="nonsense"),
        lambda path: blazarr.open(path, mode="w", shape=3, chunks=(1, 1)),
        lambda path: blazarr.open(path, mode="w", shape=3, colour="red"),
        lambda path: blazarr.open(path, mode="w", dtype="i4"),
        lambda path: blazarr.open(path, mode="w", attributes={"a": object()}),
        lambda path: blazarr.open_array(path, mode="w"),
        lambda path: blazarr.open_group(path, mode="w", zarr_format=7),
        lambda path: blazarr.open_consolidated(path, mode="w"),
        lambda path: blazarr.create_array(path, data=DATA, overwrite=True, config={"order": "X"}),
        lambda path: blazarr.create_array(path, data=DATA, overwrite=True, compressors="nonsense"),
        lambda path: blazarr.create_array(path, data=Failing(), overwrite=True),
        lambda path: blazarr.create_array(path, name="inside", data=DATA, overwrite=True),
        lambda path: blazarr.create(3, store=path, overwrite=True, data=DATA),
        lambda path: blazarr.array(["x"], store=path, overwrite=True, dtype="i4"),
        lambda path: blazarr.array(["long"], store=path, overwrite=True, dtype="U1"),
        lambda path: blazarr.save(path, a=DATA, mode="w"),
        lambda path: blazarr.save(path, a=DATA, __b=DATA),
        lambda path: blazarr.save(path, a=DATA, b=np.array([{}])),
        lambda path: blazarr.save(path, **{"a": DATA, "a/b": DATA}),
    ],
)
def test_a_mistake_is_found_before_anything_is_deleted(tmp_path, mistake):
    blazarr.array(DATA, store=tmp_path)
    before = files(tmp_path)
    with pytest.raises((TypeError, ValueError)):
        mistake(tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_array_can_be_replaced_by_a_lazy_view_of_itself(tmp_path, zarr_format):
    root = blazarr.open_group(tmp_path, zarr_format=zarr_format)
    old = root.create_array("a", data=DATA, chunks=5)
    new = blazarr.from_array(tmp_path, name="a", data=old, chunks=2, overwrite=True)
    assert new.chunks == (2,) and new[:].tolist() == DATA.tolist()
    root["a"] = root["a"]
    assert root["a"][:].tolist() == DATA.tolist()
    pytest.importorskip("dask.array")
    root["a"] = root["a"].to_dask() + 1
    assert root["a"][:].tolist() == (DATA + 1).tolist()


@pytest.mark.parametrize("name", ["..", "../outside", "a/../../outside", "a\\..\\..\\outside", ".", "", "/"])
def test_no_name_leads_outside_its_group(tmp_path, name):
    blazarr.array(DATA, store=tmp_path / "outside")
    root = blazarr.open_group(tmp_path / "root")
    before = files(tmp_path)
    for call in (
        lambda: root.create_group(name, overwrite=True),
        lambda: root.create_array(name, data=DATA, overwrite=True),
        lambda: root.__delitem__(name),
    ):
        with pytest.raises(ValueError):
            call()
    assert files(tmp_path) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_handle_does_not_bring_a_deleted_node_back(tmp_path, zarr_format):
    root = blazarr.open_group(tmp_path, zarr_format=zarr_format)
    z = root.create_array("a", data=DATA)
    del root["a"]
    before = files(tmp_path)
    for change in (lambda: z.attrs.put({"a": 1}), lambda: z.resize(3), lambda: z.append([1])):
        with pytest.raises(errors.ArrayNotFoundError):
            change()
    assert files(tmp_path) == before


def test_a_node_of_the_other_format_is_not_hidden(tmp_path):
    blazarr.open_group(tmp_path, zarr_format=2)
    with pytest.raises(errors.ContainsGroupError):
        blazarr.open_group(tmp_path, zarr_format=3)
    assert not (tmp_path / "zarr.json").exists()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("codec", [{"id": "bz2", "level": 99}, {"id": "lzma", "preset": 77}])
def test_settings_that_a_codec_refuses_only_in_use_delete_nothing(tmp_path, codec, zarr_format):
    blazarr.array(DATA, store=tmp_path)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=f"codec '{codec['id']}' cannot encode"):
        blazarr.create_array(tmp_path, data=DATA, compressors=codec, zarr_format=zarr_format, overwrite=True)
    assert files(tmp_path) == before


def test_a_handle_does_not_append_to_an_array_of_another_type_that_replaced_its_own(tmp_path):
    old = blazarr.array(DATA, store=tmp_path)
    blazarr.array([1.5], store=tmp_path, overwrite=True)
    with pytest.raises(errors.ArrayNotFoundError, match="replaced"):
        old.append([2.5])
    assert blazarr.open(tmp_path)[:].tolist() == [1.5]


@pytest.mark.parametrize(
    "store",
    [
        lambda root, group: root.__setitem__("names", group),
        lambda root, group: root["names"].__setitem__(..., group),
        lambda root, group: root.create_array("names", data=group, overwrite=True),
        lambda root, group: root.create_dataset("names", data=group, dtype=str, overwrite=True),
        lambda root, group: blazarr.from_array(root.store, name="names", data=group, overwrite=True),
    ],
)
def test_a_group_is_not_taken_for_its_members_names(tmp_path, store):
    root, group = blazarr.group(tmp_path), blazarr.group()
    root["names"], group["x"] = ["kept"], DATA
    before = files(tmp_path)
    with pytest.raises(TypeError, match="must be an array, not a Group"):
        store(root, group)
    assert files(tmp_path) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_stale_handle_leaves_the_attributes_of_another_kind_of_node(zarr_format):
    root = blazarr.group(zarr_format=zarr_format)
    array = root.create_array("x", data=DATA)
    group = root.create_group("x", overwrite=True, attributes={"a": 1})
    with pytest.raises(errors.ArrayNotFoundError, match="replaced"):
        array.attrs.clear()
    assert root["x"].attrs == {"a": 1}
    root.create_array("x", data=DATA, overwrite=True, attributes={"b": 2})
    with pytest.raises(errors.GroupNotFoundError, match="replaced"):
        group.attrs.clear()
    assert root["x"].attrs == {"b": 2}


def test_save_group_refuses_values_before_it_deletes(tmp_path):
    blazarr.save_group(tmp_path, x=DATA)
    with pytest.raises(UnicodeEncodeError):
        blazarr.save_group(tmp_path, y=np.array(["caf\udce9"], object))
    np.testing.assert_array_equal(blazarr.load(tmp_path)["x"], DATA)


@pytest.mark.parametrize("missing", [None, np.nan, b"b"])
def test_a_lazy_source_of_strings_with_anything_else_is_refused(tmp_path, missing):
    source = pytest.importorskip("dask.array").from_array(np.array(["a", "b", missing], object), chunks=2)
    blazarr.create_array(tmp_path, data=DATA)
    for make in (blazarr.create_array, blazarr.array):
        with pytest.raises(ValueError, match="only strings, or only bytes"):
            make(store=tmp_path, data=source, overwrite=True)
    np.testing.assert_array_equal(blazarr.load(tmp_path), DATA)
    assert (
        blazarr.array(source[:2])[...].tolist() == blazarr.array(source, dtype=str)[:2].tolist() == ["a", "b"]
    )


def test_values_that_a_filter_refuses_leave_the_old_array(tmp_path):
    group = blazarr.open_group(tmp_path)
    group["a"], tmp_path = DATA, tmp_path / "a"
    options = {"filters": [Delta("i4", "i2")], "overwrite": True}
    with pytest.raises(OverflowError):
        group.create_dataset("a", data=DATA + 100_000, dtype="i4", **options)
    with pytest.raises(OverflowError):
        blazarr.create_array(tmp_path, data=DATA + 100_000, **options)
    np.testing.assert_array_equal(blazarr.load(tmp_path), DATA)
    np.testing.assert_array_equal(blazarr.create_array(tmp_path, data=DATA + 1, **options)[...], DATA + 1)
