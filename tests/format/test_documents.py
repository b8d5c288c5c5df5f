import enum
import json
import math
import random

import numpy as np
import pytest

from blazarr.errors import MetadataValidationError
from blazarr.format import METADATA_LIMIT, NESTING_LIMIT, GroupMetadata, documents, dump_json, load_json
from tests.support.metadata import v3_array

TEXT = '{\n  "unit": "µm",\n  "n": [1, 2]\n}'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode() + b"\0",
        memoryview(TEXT.encode()),
        np.frombuffer(TEXT.encode(), "u1"),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "nul", "memoryview", "ndarray"],
)
def test_edited_files_read_the_same(data):
    assert load_json(data, "x") == {"unit": "µm", "n": [1, 2]}


def test_bare_nan_and_raw_control_characters_are_read():
    document = load_json(b'{"a": NaN, "b": -Infinity, "history": "one\ntwo"}', "x")
    assert math.isnan(document.pop("a"))
    assert document == {"b": -math.inf, "history": "one\ntwo"}


@pytest.mark.parametrize("data", [b"[]", b"null"])
def test_other_spellings_of_an_empty_object(data):
    assert load_json(data, "x") == {}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1', "not valid JSON"),
        (b'{"a": "\xb5m"}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"a": ' + b"9" * 10_000 + b"}", "not valid JSON"),
        (b"[" * 1_000_000, "nested more than 100"),
    ],
    ids=["empty", "cut", "latin-1", "list", "huge number", "deep"],
)
def test_bad_files_are_refused_with_their_name(data, cause):
    with pytest.raises(MetadataValidationError, match=f"a/zarr.json.*{cause}"):
        load_json(data, "a/zarr.json")


def nested(levels):
    return json.loads('{"a":' * levels + "0" + "}" * levels)


def test_the_nesting_limit_is_the_same_for_reading_and_writing():
    assert load_json(dump_json(nested(NESTING_LIMIT)), "x") == nested(NESTING_LIMIT)
    with pytest.raises(MetadataValidationError, match="nested"):
        dump_json(nested(NESTING_LIMIT + 1))
    with pytest.raises(MetadataValidationError, match="nested"):
        load_json(json.dumps(nested(NESTING_LIMIT + 1)).encode(), "x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
@pytest.mark.parametrize("levels", [NESTING_LIMIT, NESTING_LIMIT + 1, 128, 256, 300])
def test_only_brackets_outside_strings_count_as_nesting(encoding, levels):
    dice = random.Random(levels)

    def text():
        # In UTF-16 the last three hold the bytes of a bracket, a quote and a backslash.
        return "".join(dice.choices('[[{{]}"\\ \u5b5b\u2222\u5c5c', k=dice.choice([0, 1, 2, 150])))

    for _ in range(10):
        value = text()
        for _ in range(levels - 1):
            value = dice.choice([[text(), value, text()], {text(): value}])
        document = {"wide": [[], {}] * 100, "deep": value}
        data = json.dumps(document, ensure_ascii=False).encode(encoding)
        if levels <= NESTING_LIMIT:
            assert load_json(data, "x") == document == load_json(dump_json(document), "x")
        else:
            with pytest.raises(MetadataValidationError, match="nested"):
                load_json(data, "x")
            with pytest.raises(MetadataValidationError, match="nested"):
                dump_json(document)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_deepest_attributes_that_can_be_read_can_be_copied(zarr_format):
    if zarr_format == 3:
        files = {"zarr.json": {"attributes": nested(NESTING_LIMIT - 1)}}
    else:
        files = {".zgroup": {}, ".zattrs": nested(NESTING_LIMIT)}
    group = GroupMetadata(files)
    assert group.to_dict()["attributes"] == group.attributes
    assert group.with_attributes(group.attributes) == group


def test_an_oversized_file_is_refused_before_parsing():
    with pytest.raises(MetadataValidationError, match="limit of 128 MiB"):
        load_json(np.zeros(METADATA_LIMIT + 1, "u1"), "x")


def test_what_could_not_be_read_back_is_not_written(monkeypatch):
    monkeypatch.setattr(documents, "METADATA_LIMIT", 100)
    with pytest.raises(MetadataValidationError, match="larger than the limit"):
        dump_json({"a": "x" * 100})


def test_numpy_values_become_plain_attributes():
    colour = enum.StrEnum("Colour", ["red"])
    given = {
        "scalars": (np.int64(3), np.float32(0.5), np.longdouble(2), np.True_, np.str_("a"), colour.red),
        "matrix": np.eye(2, dtype="u1"),
        np.int8(1): {2.5: None},
    }
    stored = dump_json(GroupMetadata.new(3, given).attributes)
    assert "".join(stored.decode().split()) == (
        '{"scalars":[3,0.5,2.0,true,"a","red"],"matrix":[[1,0],[0,1]],"1":{"2.5":null}}'
    )


@pytest.mark.parametrize(
    "value", [b"x", {1}, 1j, object(), np.datetime64(0, "ns"), np.array([1j]), np.clongdouble(1), {(1,): 2}]
)
def test_an_attribute_that_json_cannot_store_is_named(value):
    with pytest.raises(TypeError, match="attribute 'odd'.*JSON"):
        GroupMetadata.new(3, {"fine": 1, "odd": [value]})


def test_an_attribute_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="attribute 'loop'.*contains itself"):
        GroupMetadata.new(3, {"loop": loop})


def test_attributes_are_copied_in_and_out():
    given = {"a": [1]}
    group = GroupMetadata.new(3, given)
    given["a"].append(2)
    group.to_dict()["attributes"]["a"].append(3)
    assert group.attributes == {"a": [1]}


def test_a_nan_attribute_is_kept():
    stored = dump_json(v3_array().with_attributes({"limit": np.nan}).documents()["zarr.json"])
    assert math.isnan(load_json(stored, "x")["attributes"]["limit"])
