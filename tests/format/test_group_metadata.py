import pickle

import pytest

from blazarr.errors import MetadataValidationError
from blazarr.format import GroupMetadata, parse_node
from tests.support.metadata import v2_array, v2_document, v3_array, v3_document

both_formats = pytest.mark.parametrize("zarr_format", [2, 3])


def inline(members):
    return {
        "zarr_format": 3,
        "node_type": "group",
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": members},
    }


def with_array(zarr_format, path, **changes):
    """A group whose consolidated copy has one good array, and another at `path`."""
    if zarr_format == 3:
        return parse_node(
            {"zarr.json": inline({"good": v3_document(), path: v3_document(**changes)})}, "root"
        )
    copies = {"good/.zarray": v2_document(), f"{path}/.zarray": v2_document(**changes)}
    return parse_node({".zmetadata": {"zarr_consolidated_format": 1, "metadata": copies}}, "root")


@both_formats
def test_a_consolidated_copy_survives_storage(zarr_format):
    array = (v3_array() if zarr_format == 3 else v2_array()).with_attributes({"unit": "m"})
    members = {"a": GroupMetadata.new(zarr_format, {"n": 1}), "a/x": array, "ab": array}
    root = GroupMetadata.new(zarr_format, {"title": "t"}).with_consolidated(members)
    for group in (parse_node(root.documents(), "root"), pickle.loads(pickle.dumps(root))):
        assert group.attributes == {"title": "t"}
        assert dict(group.consolidated) == members
    assert root.with_consolidated(None) == GroupMetadata.new(zarr_format, {"title": "t"})


@both_formats
def test_a_bad_member_fails_only_when_asked_for_and_is_kept(zarr_format):
    group = with_array(zarr_format, "bad", shape="wide")
    group = group.with_consolidated({**group.consolidated.members, "new": GroupMetadata.new(zarr_format)})
    assert sorted(group.consolidated) == ["bad", "good", "new"]
    assert group.consolidated["good"].shape == (6, 8)
    with pytest.raises(MetadataValidationError, match="'bad' in root.*'wide'"):
        group.consolidated["bad"]


@both_formats
@pytest.mark.parametrize("path", ["../other", "a/../../b", "/other", "..\\other", "a\0"])
def test_consolidated_keys_cannot_lead_outside(zarr_format, path):
    with pytest.raises(MetadataValidationError, match="root.*not a path inside the group"):
        list(with_array(zarr_format, path).consolidated)


def test_nested_copies_are_flattened():
    root = parse_node({"zarr.json": inline({"a": inline({"b": inline({"x": v3_document()})})})}, "root")
    assert list(root.consolidated) == ["a", "a/b", "a/b/x"]


def test_v2_attributes_change_in_the_copy_too():
    root = with_array(2, "x").with_attributes({"a": 1})
    assert parse_node({".zmetadata": root.documents()[".zmetadata"]}, "root").attributes == {"a": 1}


def test_a_groups_own_files_outrank_its_copy():
    stale = {"zarr_consolidated_format": 1, "metadata": {".zgroup": {"zarr_format": 2}, ".zattrs": {"a": 1}}}
    assert parse_node({".zgroup": {}, ".zattrs": {"a": 2}, ".zmetadata": stale}, "x").attributes == {"a": 2}


@pytest.mark.parametrize("copy", [None, {"kind": "external", "must_understand": False}])
def test_a_copy_that_need_not_be_understood_is_passed_over(copy):
    assert (
        parse_node({"zarr.json": {"node_type": "group", "consolidated_metadata": copy}}, "x").consolidated
        is None
    )


def test_unknown_group_fields():
    document = {"zarr_format": 3, "node_type": "group", "note": {"must_understand": False}}
    assert parse_node({"zarr.json": document}, "x").with_attributes({}).to_dict() == document | {
        "attributes": {}
    }
    with pytest.raises(MetadataValidationError, match="unknown field 'note'"):
        parse_node({"zarr.json": document | {"note": 1}}, "x")
