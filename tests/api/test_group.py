import json
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import blazarr
from blazarr import errors
from blazarr.storage import MemoryStore

formats = pytest.mark.parametrize("zarr_format", [2, 3])


def build(store, zarr_format):
    root = blazarr.open_group(store, zarr_format=zarr_format)
    root.create_array("g/h/x", data=np.array([1, 2]), chunks=3)
    root.create_array(0, shape=(4, 4), dtype="u1")
    return root


def snapshot(root):
    nodes = [("", root), *root.members(None)]
    return {path: (getattr(node, "shape", None), node.attrs.asdict()) for path, node in nodes}


@formats
def test_integer_keys_and_tree(tmp_path, zarr_format):
    root = build(tmp_path, zarr_format)
    (tmp_path / "README").write_text("not a member")
    (tmp_path / "folder").mkdir()
    assert root[0] == root["0"] == root[np.int64(0)] and 0 in root and None not in root and ".." not in root
    assert str(root.tree()) == "/\n├── 0 (4, 4) uint8\n└── g\n    └── h\n        └── x (2,) int64"
    assert str(root.tree(level=0)) == "/\n├── 0 (4, 4) uint8\n└── g"
    assert "first 1 members" in str(root.tree(max_nodes=1))
    assert "No. arrays  : 2" in str(root.info_complete())
    assert blazarr.load(tmp_path).keys() == {"0", "g/h/x"}
    with pytest.raises(KeyError):
        del root["folder"]


def test_a_group_written_by_hand_without_its_node_type(tmp_path):
    (tmp_path / "zarr.json").write_text('{"zarr_format": 3}')
    blazarr.open(tmp_path).create_group("g")
    assert list(blazarr.consolidate_metadata(tmp_path)) == ["g"]


def test_members_by_kind():
    root = build({}, 3)
    assert list(root.array_values()) == [root.get_array(0)]
    assert list(root.group_values()) == [root.get_group("g")]
    for error, call in [
        (errors.ContainsGroupError, lambda: root.get_array("g")),
        (errors.ContainsArrayError, lambda: root.get_group(0)),
        (errors.ArrayNotFoundError, lambda: root.get_array("absent")),
        (errors.NodeTypeValidationError, lambda: blazarr.open_array(root.store)),
        (errors.ContainsArrayError, lambda: blazarr.open_group(root.store, path="0")),
    ]:
        with pytest.raises(error):
            call()


@formats
def test_datasets_and_creators(zarr_format):
    root = blazarr.group(zarr_format=zarr_format)
    cast = root.create_dataset("a", data=[1, 2], shape=(2,), dtype="f4", compressor=None)
    assert cast[:].tolist() == [1, 2] and cast.dtype == "f4" and cast.compressors == ()
    assert root.create_dataset("b", shape=3).dtype == root.require_dataset("b", shape=3).dtype == "f8"
    assert root.full(name="c", shape=2, fill_value=4)[:].tolist() == [4, 4]
    assert root.ones_like(name="d", data=blazarr.zeros(2))[:].tolist() == [1, 1]
    assert list(root) == ["a", "b", "c", "d"]


@formats
def test_an_array_opens_where_its_parents_have_no_metadata(tmp_path, zarr_format):
    root = blazarr.open_group(tmp_path, zarr_format=zarr_format)
    blazarr.array([7], store=tmp_path / "a" / "b", zarr_format=zarr_format)
    assert blazarr.open(tmp_path, path="a/b", mode="r")[0] == root["a/b"][0] == 7


@pytest.mark.parametrize("consolidated", [False, True])
def test_an_unreadable_member_harms_no_other(tmp_path, consolidated):
    root = build(tmp_path, 3)
    file = tmp_path / "0" / "zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data_type": "quaternion"}))
    root = blazarr.consolidate_metadata(tmp_path) if consolidated else root
    root["g"].attrs["k"] = 1
    assert list(root) == ["0", "g"] and "unreadable" in str(root.tree()) and root["g/h/x"][0] == 1
    with pytest.raises(errors.MetadataValidationError, match="quaternion"):
        root[0]


@formats
@pytest.mark.parametrize("pickled", [False, True])
def test_changes_keep_every_consolidated_copy_true(tmp_path, zarr_format, pickled):
    build(tmp_path, zarr_format)
    blazarr.consolidate_metadata(tmp_path, "g")
    root = blazarr.consolidate_metadata(tmp_path)

    def via(node):
        return pickle.loads(pickle.dumps(node)) if pickled else node

    for change in (
        lambda: via(root["g/h/x"]).append([3, 4]),
        lambda: via(root["g"]["h"]["x"]).resize(3),
        lambda: via(root["g/h/x"]).attrs.put({"a": 1}),
        lambda: via(root["g"]).attrs.put({"b": 2}),
        lambda: root.attrs.put({"c": 3}),
        lambda: via(root["g"]).create_array("new/deep/y", shape=5, dtype="i1"),
        lambda: via(root["g/new"]).require_group("more"),
        lambda: via(root["g"]).create_array("new", shape=1, dtype="i1", overwrite=True),
        lambda: via(root["g"]).__delitem__("h"),
    ):
        before = snapshot(root)
        change()
        truth = snapshot(blazarr.open_group(tmp_path, use_consolidated=False))
        assert before != truth == snapshot(root) == snapshot(blazarr.open_consolidated(tmp_path))
        inner = blazarr.open_consolidated(tmp_path / "g")
        assert snapshot(inner) == snapshot(blazarr.open_group(tmp_path / "g", use_consolidated=False))
    if zarr_format == 2:
        assert json.loads((tmp_path / ".zmetadata").read_text())["metadata"][".zattrs"] == {"c": 3}


@formats
def test_appending_through_reopened_groups(tmp_path, zarr_format):
    build(tmp_path, zarr_format)
    blazarr.consolidate_metadata(tmp_path)
    for more in ([3, 4], [5, 6]):
        blazarr.open_group(tmp_path)["g/h/x"].append(more)
    assert blazarr.open_consolidated(tmp_path)["g/h/x"][:].tolist() == [1, 2, 3, 4, 5, 6]


def test_consolidating_replaces_a_damaged_copy(tmp_path):
    build(tmp_path, 2)
    (tmp_path / ".zmetadata").write_text("{")
    with pytest.raises(errors.MetadataValidationError, match="zmetadata"):
        blazarr.open_group(tmp_path)
    assert list(blazarr.consolidate_metadata(tmp_path)) == ["0", "g"]


def remote(objects, together=1, absent=None):
    """A store that records requests, and answers none until `together` of them are in flight."""
    barrier = threading.Barrier(together, timeout=20)

    class Remote(MemoryStore):
        remote, requests = True, []

        def get(self, key, limit=None):
            self.requests.append(key)
            barrier.wait()
            data = super().get(key, limit)
            if data is None and absent:
                raise absent(key)
            return data

    return Remote(objects)


@formats
@pytest.mark.parametrize("opener", [blazarr.open, blazarr.open_group, blazarr.open_consolidated])
def test_a_consolidated_hierarchy_opens_in_one_round_trip(zarr_format, opener):
    objects = {}
    build(objects, zarr_format)
    expected = snapshot(blazarr.consolidate_metadata(objects))
    store = remote(objects, together=5)
    root = opener(store, mode="r")
    assert snapshot(root) == expected and root["g"]["h/x"].shape == (2,) and "absent" not in root
    assert len(store.requests) == 5


@formats
def test_forbidden_probes_do_not_stop_an_open_but_other_failures_do(zarr_format):
    objects = {}
    build(objects, zarr_format)
    store = remote(objects, absent=PermissionError)
    assert blazarr.open(store, path="0", mode="r").shape == (4, 4)
    assert blazarr.open(store, mode="r")["g/h/x"].shape == (2,)
    with pytest.raises(PermissionError):
        blazarr.open(store, path="absent", mode="r")
    if zarr_format == 2:
        with pytest.raises(errors.StorageError):
            blazarr.open(remote(objects, absent=errors.StorageError), path="0", mode="r")


def test_create_array_takes_only_the_groups_own_format():
    root = blazarr.group(zarr_format=2)
    assert root.create_array("a", shape=1, dtype="u1", zarr_format=2).metadata.zarr_format == 2
    with pytest.raises(ValueError, match="is a v2 group"):
        root.create_array("b", shape=1, dtype="u1", zarr_format=3)


@formats
def test_deleting_a_member_that_only_the_consolidated_copy_has(tmp_path, zarr_format):
    build(tmp_path, zarr_format)
    root = blazarr.consolidate_metadata(tmp_path)
    shutil.rmtree(tmp_path / "g")
    del root["g"]
    assert list(snapshot(root)) == list(snapshot(blazarr.open(tmp_path))) == ["", "0"]


@formats
@pytest.mark.parametrize("gone", ["p", ""])
def test_a_consolidated_copy_goes_with_any_group_above_it(tmp_path, zarr_format, gone):
    blazarr.open_group(tmp_path, zarr_format=zarr_format)["p/q/x"] = np.arange(4)
    blazarr.consolidate_metadata(tmp_path, "p/q")
    handles = [blazarr.open_group(tmp_path)["p/q"], blazarr.open_group(tmp_path / "p" / "q")]
    blazarr.open_group(tmp_path, path=gone, mode="w", zarr_format=zarr_format)
    blazarr.open_group(tmp_path)["p/q/x"] = np.arange(4.0) / 2
    assert [each["x"][:].tolist() for each in handles] == [[0, 0.5, 1, 1.5]] * 2


@formats
def test_a_node_that_its_group_will_not_list_is_warned_of(tmp_path, zarr_format):
    build(tmp_path, zarr_format)
    with pytest.warns(errors.ZarrUserWarning, match=f"pass zarr_format={zarr_format}"):
        blazarr.zeros(1, store=tmp_path, path="g/new/x", zarr_format=5 - zarr_format)


def test_a_damaged_consolidated_copy_does_not_fail_a_change_that_was_stored(tmp_path):
    array = build(tmp_path, 2)["g/h/x"]
    (tmp_path / ".zmetadata").write_text("{")
    with pytest.warns(errors.ZarrUserWarning, match="copy was not updated"):
        array.append([3])
    assert blazarr.consolidate_metadata(tmp_path)["g/h/x"][:].tolist() == [1, 2, 3]


def test_no_format_means_the_groups():
    assert blazarr.group(zarr_format=2).zeros(name="a", shape=3, zarr_format=None).metadata.zarr_format == 2


@formats
@pytest.mark.parametrize(
    "change",
    [
        lambda store: blazarr.open_array(store, path="new/deep/y").append([1]),
        lambda store: blazarr.open_group(store, path="new").attrs.put({"a": 1}),
        lambda store: blazarr.open_group(store, path="new/deep").create_group("more/still"),
        lambda store: blazarr.open_group(store, path="new/deep").__delitem__("y"),
    ],
)
def test_a_change_below_a_group_that_the_consolidated_copy_lacks_brings_it_in_whole(
    tmp_path, zarr_format, change
):
    zarr = pytest.importorskip("zarr")
    build(tmp_path, zarr_format)
    blazarr.consolidate_metadata(tmp_path)
    for path in ("new/deep/y", "new/z"):
        zarr.open_group(tmp_path, use_consolidated=False).create_array(path, shape=(1,), dtype="u1")
    change(tmp_path)
    truth = snapshot(blazarr.open_group(tmp_path, use_consolidated=False))
    assert snapshot(blazarr.open_consolidated(tmp_path)) == truth
    assert {"", *dict(zarr.open_consolidated(tmp_path, mode="r").members(None))} == set(truth)


@formats
def test_an_array_below_a_plain_folder_stays_out_of_the_consolidated_copy(tmp_path, zarr_format):
    build(tmp_path, zarr_format)
    before = snapshot(blazarr.consolidate_metadata(tmp_path))
    blazarr.zeros(1, store=tmp_path / "folder/x", zarr_format=zarr_format)
    blazarr.open_array(tmp_path, path="folder/x").append([1])
    root = blazarr.open_consolidated(tmp_path)
    assert snapshot(root) == before and "folder/x" not in root


def test_an_attribute_is_found_by_the_number_that_it_was_set_by():
    attrs = blazarr.create_group({}).attrs
    attrs[1] = "one"
    assert (attrs[1], attrs[np.int8(1)], attrs.setdefault(2, "two")) == ("one", "one", "two")
    del attrs[1]
    assert 1 not in attrs and (1,) not in attrs and attrs.asdict() == {"2": "two"}


def test_a_path_names_a_member():
    root = blazarr.create_group({})
    assert root.create_group(Path("a", "b")) == root[Path("a/b")] == root["a/b"]
