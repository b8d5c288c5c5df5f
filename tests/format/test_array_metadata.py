import pickle

import pytest

from blazarr.errors import MetadataValidationError
from blazarr.format import CodecSpec, KeyEncoding, node_from_dict, parse_node
from tests.support.metadata import ABSENT, BYTES, grid, v2_array, v2_document, v3_array, v3_document


def model(metadata):
    fields = ("zarr_format", "shape", "dtype", "chunk_shape", "codecs", "key_encoding", "attributes")
    return [getattr(metadata, name) for name in fields], metadata.fill.tobytes(), metadata.dimension_names


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {name: ABSENT}
            for name in (
                "zarr_format",
                "node_type",
                "chunk_key_encoding",
                "fill_value",
                "codecs",
                "attributes",
            )
        ),
        {"chunk_key_encoding": "default"},
        {"chunk_key_encoding": {"name": "default", "configuration": []}},
        {"attributes": None},
        {"attributes": []},
        {"fill_value": None},
        {"dimension_names": None},
        {"dimension_names": []},
        {"storage_transformers": []},
        {"chunk_grid": grid(2.0, 4.0)},
        {"chunk_grid": {"configuration": {"chunk_shape": [2, 4]}}},
        {"codecs": [BYTES | {"must_understand": True}]},
        {"note": {"must_understand": False}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_v3_variants_mean_the_same(changes):
    assert model(v3_array(**changes)) == model(v3_array())


@pytest.mark.parametrize(
    "changes",
    [
        *({name: ABSENT} for name in ("zarr_format", "order", "filters", "compressor", "fill_value")),
        {"filters": []},
        {"filters": {}, "compressor": {}, "fill_value": {}},
        {"dimension_separator": None},
        {"fill_value": "0"},
        {"_nczarr_array": {"dimrefs": ["/y", "/x"]}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_v2_variants_mean_the_same(changes):
    assert model(v2_array(**changes)) == model(v2_array())


def test_v2_is_translated_into_codecs():
    delta = {"id": "delta", "dtype": "<i2"}
    metadata = v2_array(
        order="F", filters=[delta], compressor={"id": "zlib", "level": 1}, dimension_separator="/"
    )
    assert metadata.codecs == (
        CodecSpec("transpose", {"order": [1, 0]}),
        CodecSpec("v2_filters", {"filters": [delta]}),
        CodecSpec("numcodecs.zlib", {"level": 1}),
    )
    assert metadata.key_encoding == KeyEncoding("v2", "/")


def test_bare_codec_names_and_dimension_names():
    metadata = v3_array(codecs=[BYTES, "crc32c"], dimension_names=["y", None])
    assert metadata.codecs[1] == CodecSpec("crc32c", {})
    assert metadata.dimension_names == ("y", None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"offset": [1, 1]}, "unknown field 'offset'"),
        ({"offset": {"must_understand": True}}, "unknown field 'offset'"),
        ({"storage_transformers": [{"name": "concat"}]}, "storage transformer 'concat'"),
        ({"chunk_grid": {"name": "rectilinear", "configuration": {"kind": "inline"}}}, "grid 'rectilinear'"),
        ({"chunk_grid": grid([2, 4], 4)}, "grid 'rectilinear'"),
        ({"chunk_grid": grid(2)}, "must have 2 dimensions"),
        ({"chunk_grid": grid(2**40, 2**40)}, "too large"),
        ({"chunk_key_encoding": {"name": "fanout", "must_understand": False}}, "'fanout' is not supported"),
        ({"chunk_key_encoding": {"name": "default", "separator": "."}}, "unknown field 'separator'"),
        ({"chunk_key_encoding": {"name": "v2", "configuration": {"separator": "/../"}}}, "separator"),
        ({"codecs": [{"name": "bytes", "endian": "big"}]}, "unknown field 'endian'"),
        ({"shape": ABSENT}, "'shape' is missing"),
        ({"shape": [6, -8]}, "shape must be a whole number"),
        ({"shape": [6, 8.5]}, "shape must be a whole number"),
        ({"shape": [1] * 33}, "the limit is 32"),
        ({"data_type": ABSENT}, "'data_type' is missing"),
        ({"dimension_names": ["x"]}, "dimension_names must be 2"),
        ({"zarr_format": 4}, "zarr_format must be 3"),
        ({"node_type": "table"}, "node_type must be"),
        ({"attributes": "none"}, "attributes must be a JSON object"),
    ],
)
def test_v3_refusals_name_the_array_and_the_cause(changes, cause):
    with pytest.raises(MetadataValidationError, match=f"data/x: .*{cause}"):
        v3_array(**changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"order": "K"}, "order must be"),
        ({"compressor": {"level": 1}}, "compressor must be an object with an 'id'"),
        ({"chunks": ABSENT}, "'chunks' is missing"),
        ({"zarr_format": 1}, "zarr_format must be 2"),
    ],
)
def test_v2_refusals_name_the_array_and_the_cause(changes, cause):
    with pytest.raises(MetadataValidationError, match=f"data/x: .*{cause}"):
        v2_array(**changes)


def test_old_invalid_chunk_sizes_are_repaired_for_good():
    grown = v2_array(shape=[0, 8], chunks=[0, True]).with_shape((5, 8))
    assert repr(grown.to_dict()["chunks"]) == "[1, 1]"
    assert repr(v2_array(chunks=[2.0, True]).to_dict()["chunks"]) == "[2, 1]"
    sharding = {"name": "sharding_indexed", "configuration": {"chunk_shape": [3, 2.0], "codecs": [BYTES]}}
    sharded = v3_array(shape=[0, 8], chunk_grid=grid(0, 4), codecs=[sharding])
    assert sharded.chunk_shape == (3, 4)
    assert sharded.to_dict()["chunk_grid"] == grid(3, 4)


def test_untouched_fields_are_written_back_as_read():
    document = v3_document(
        data_type="float32",
        fill_value="0x7fc00001",
        codecs=[BYTES, "crc32c"],
        note={"must_understand": False},
    )
    changed = parse_node({"zarr.json": document}, "x").with_shape((7, 8)).with_attributes({"a": 1})
    assert changed.documents() == {"zarr.json": document | {"shape": [7, 8], "attributes": {"a": 1}}}
    assert list(changed.documents()["zarr.json"]) == list(document)
    assert document["shape"] == [6, 8]

    document = v2_document(dtype="<u1", fill_value="0", filters=[], _nczarr_array={"storage": "chunked"})
    changed = parse_node({".zarray": document, ".zattrs": {"a": 1}}, "x").with_shape((7, 8))
    assert changed.documents() == {".zarray": document | {"shape": [7, 8]}, ".zattrs": {"a": 1}}


@pytest.mark.parametrize("make", [v2_array, v3_array])
def test_metadata_is_a_value(make):
    metadata = make().with_attributes({"missing": float("nan")})
    assert pickle.loads(pickle.dumps(metadata)) == metadata
    assert node_from_dict(metadata.to_dict(), "x").documents().keys() == metadata.documents().keys()
    assert node_from_dict(metadata.to_dict(), "x") == metadata
    assert metadata != make()
    assert not metadata.fill.flags.writeable
    with pytest.raises(ValueError, match="must have 2 dimensions"):
        metadata.with_shape((1,))
