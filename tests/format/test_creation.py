import json
import random

import numpy as np
import pytest

from blazarr.config import Settings
from blazarr.format import KeyEncoding
from blazarr.nodes.creation import legacy_array_metadata, new_array_metadata

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr", minversion="3.4")


def stored_by(create, **keywords):
    store = {}
    create(store=store, **keywords)
    return json.loads((store.get("zarr.json") or store[".zarray"]).to_bytes())


def document(metadata):
    return next(iter(metadata.documents().values()))


def new(**keywords):
    return new_array_metadata(**{"shape": (10, 20), "dtype": "i2"} | keywords)


@pytest.mark.parametrize(
    ("shape", "dtype", "chunks"),
    [
        ((1000, 1000), "f4", (250, 500)),
        ((10_000,) * 2, "f4", (625, 625)),
        ((1024,) * 3, "u2", (64, 128, 128)),
        ((0, 5), "u1", (1, 5)),
        ((), "f8", ()),
    ],
)
def test_chunk_guesses(shape, dtype, chunks):
    assert new(shape=shape, dtype=dtype).chunk_shape == chunks


@pytest.mark.parametrize(("shards", "target"), [(None, None), ("auto", None), ("auto", 27 << 20)])
def test_guesses_equal_zarr_pythons(zarr, shards, target):
    rng = random.Random(0)
    for _ in range(60):
        shape = tuple(int(10 ** rng.uniform(-0.2, 4)) for _ in range(rng.randrange(1, 5)))
        keywords = {"shape": shape, "dtype": rng.choice(["u1", "f4", "c16", "U9", str]), "shards": shards}
        with zarr.config.set({"array.target_shard_size_bytes": target}):
            expected = stored_by(zarr.create_array, **keywords)
        assert document(new(**keywords, settings=Settings(target_shard_size_bytes=target))) == expected


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "keywords",
    [
        *(
            {"dtype": dtype}
            for dtype in [
                bool,
                "u1",
                ">i2",
                float,
                "f2",
                "c8",
                str,
                "string",
                "T",
                "U3",
                "S3",
                "V4",
                "M8[10s]",
                "m8",
                [("a", ">i2"), ("b", [("c", "U2")]), ("t", "M8[s]")],
            ]
        ),
        {"dtype": "f4", "fill_value": np.nan},
        {"dtype": "f4", "fill_value": 0.1},
        {"dtype": "c16", "fill_value": complex(np.inf, -0.0)},
        {"dtype": "S3", "fill_value": b"a"},
        {"dtype": "M8[D]", "fill_value": np.datetime64("2000-01-01")},
        {"fill_value": None},
        {"shape": 7, "chunks": 3},
        {"shape": [np.int64(4), 5], "chunks": [-1, np.uint8(2)]},
        {"shape": ()},
        {"chunks": False},
        {"compressors": None},
        {"chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ],
    ids=str,
)
def test_metadata_equals_zarr_pythons(zarr, keywords, zarr_format):
    keywords = {"shape": (10, 20), "dtype": "i2", "zarr_format": zarr_format} | keywords
    theirs = stored_by(zarr.create_array, **keywords)
    if theirs.get("dtype") == "<m8[generic]":  # blazarr keeps NumPy's spelling, which every release reads
        theirs["dtype"] = "<m8"
    assert document(new(**keywords)) == theirs


@pytest.mark.parametrize(
    "keywords",
    [
        {"dtype": "bytes"},
        {"chunks": (3, 4), "shards": (-1, 8)},
        {"chunks": 2, "shards": {"shape": (4, 4), "index_location": "start"}},
        {"dimension_names": ("y", None), "attributes": {"a": [1]}},
        {
            "filters": {"name": "transpose", "configuration": {"order": [1, 0]}},
            "compressors": [{"name": "crc32c"}],
        },
        {"zarr_format": 2, "order": "F", "compressors": {"id": "zlib", "level": 2}},
    ],
    ids=str,
)
def test_layouts_equal_zarr_pythons(zarr, keywords):
    keywords = {"shape": (10, 20), "dtype": "i2"} | keywords
    assert document(new(**keywords)) == stored_by(zarr.create_array, **keywords)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"chunks": True},
        {"chunks": (5, 5), "fill_value": 3},
        {"zarr_format": 2, "compressor": None, "dimension_separator": "/"},
    ],
    ids=str,
)
def test_the_older_style_equals_zarr_pythons(zarr, keywords):
    theirs = {name: value for name, value in keywords.items() if value is not True}
    assert document(legacy_array_metadata(shape=(10, 20), **keywords)) == stored_by(
        zarr.create, shape=(10, 20), **theirs
    )


def test_zarr_pythons_objects_are_accepted(zarr):
    from zarr.core.chunk_key_encodings import V2ChunkKeyEncoding

    assert new(dtype=zarr.dtype.Float32()).dtype == "f4"
    assert new(dtype=zarr.dtype.VariableLengthBytes()).dtype == object
    assert new(dtype=zarr.dtype.VariableLengthUTF8()).dtype.kind == "T"
    assert new(chunk_key_encoding=V2ChunkKeyEncoding(separator="/")).key_encoding == KeyEncoding("v2", "/")


def test_forms_that_zarr_python_lacks():
    assert document(new(dtype="r16", fill_value=b"\1\2"))["fill_value"] == [1, 2]
    assert new(dtype=bytes, zarr_format=2).codecs[0].configuration == {"filters": [{"id": "vlen-bytes"}]}
    assert new(dtype=np.dtype("u1,f8", align=True)).dtype.itemsize == 9
    assert new(dtype=[("a", "i2", (2, 3))], zarr_format=2).dtype["a"].shape == (2, 3)
    assert new(chunks=(None, 3), chunk_key_encoding=("v2", ".")).chunk_shape == (10, 3)
    assert [codec.name for codec in legacy_array_metadata(shape=3, codecs=()).codecs] == ["bytes"]


def test_settings_give_the_defaults():
    metadata = new(settings=Settings(default_zarr_format=2, order="F"))
    assert (metadata.zarr_format, metadata.order) == (2, "F")


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"shape": None}, TypeError, "shape must be an integer or a sequence"),
        ({"shape": (1.5,)}, TypeError, "shape must be an integer or a sequence"),
        ({"shape": (-1,)}, ValueError, "each length in shape"),
        ({"shape": (1,) * 33}, ValueError, "the limit is 32"),
        ({"dtype": None}, ValueError, "dtype must be given"),
        ({"dtype": "int7"}, TypeError, "dtype 'int7' is not a data type"),
        ({"dtype": object}, ValueError, "use dtype=str"),
        ({"dtype": "U"}, ValueError, "from 1 byte"),
        ({"dtype": "(2,)i4"}, ValueError, "put its lengths in the shape"),
        ({"dtype": np.dtypes.StringDType(na_object=None)}, ValueError, "no missing strings"),
        ({"dtype": [("a", "i2", (2,))]}, ValueError, "array field.*zarr_format=2"),
        ({"chunks": (0, 1)}, ValueError, "chunks must be positive or -1"),
        ({"chunks": (1,)}, ValueError, "chunks has 1 dimensions but shape has 2"),
        ({"chunks": "big"}, TypeError, "chunks must be an integer or a sequence"),
        ({"chunks": [[4, 6], 5]}, ValueError, "rectilinear"),
        ({"chunks": (3, 3), "shards": (6, 7)}, ValueError, "divisible by chunks"),
        ({"shards": {"size": 1}}, ValueError, "shards takes the keys"),
        ({"shards": {"shape": -1, "index_location": "middle"}}, ValueError, "index_location"),
        ({"fill_value": 1 << 20}, ValueError, "fill_value 1048576 does not suit"),
        ({"order": "A"}, ValueError, "order must be"),
        ({"zarr_format": 1}, ValueError, "zarr_format must be 2 or 3"),
        ({"attributes": [1]}, TypeError, "attributes must be a mapping"),
        ({"dimension_names": "yx"}, TypeError, "dimension_names must be a sequence"),
        ({"dimension_names": []}, ValueError, "dimension_names has 0 names"),
        ({"dimension_names": [1, 2]}, ValueError, "dimension_names must be 2 strings"),
        ({"chunk_key_encoding": ("default", "-")}, ValueError, "separator"),
        ({"filters": "zstd"}, TypeError, "cannot go in filters="),
        ({"compressors": {"name": "nonesuch"}}, ValueError, "nonesuch"),
        ({"shape": 1 << 31, "chunks": -1, "compressors": "blosc"}, ValueError, "(?i)blosc"),
        ({"zarr_format": 2, "shards": "auto"}, ValueError, "shards cannot be used"),
        ({"zarr_format": 2, "serializer": "bytes"}, ValueError, "serializer cannot be used"),
        ({"zarr_format": 2, "dimension_names": ["y", "x"]}, ValueError, "dimension_names cannot be used"),
        ({"zarr_format": 2, "compressors": ["zstd", "gzip"]}, TypeError, "one compressor"),
        ({"zarr_format": 2, "chunk_key_encoding": {"name": "default"}}, ValueError, "must be named 'v2'"),
    ],
)
def test_each_bad_argument_is_named(keywords, error, cause):
    with pytest.raises(error, match=cause):
        new(**keywords)


@pytest.mark.parametrize(
    "keywords",
    [
        {"compressor": "zstd"},
        {"filters": ["delta"]},
        {"dimension_separator": "/"},
        {"codecs": ["bytes"], "zarr_format": 2},
    ],
)
def test_older_keywords_belong_to_one_format(keywords):
    with pytest.raises(
        ValueError, match=f"{next(iter(keywords))} cannot be used for arrays with zarr_format"
    ):
        legacy_array_metadata(shape=3, **keywords)
