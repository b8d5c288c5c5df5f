"""Types x codecs x formats x sharding, in both directions against other libraries.

Each array has edge chunks, a partly written chunk and absent chunks, so its fill value is read too.
"""

from itertools import product

import numcodecs
import numpy as np
import pytest

import blazarr
from tests.support.samples import assert_identical, sample

pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore:::numcodecs")

SHAPE, CHUNKS, SHARDS = (7, 5), (2, 4), (4, 8)
WRITTEN = np.s_[:3]

NUMBERS = ["?", "i1", "<i2", ">i4", "<i8", "u1", ">u2", "<u4", "<u8", "<f2", "<f4", ">f8", "<c8", ">c16"]
RECORD = [("a", ">i2"), ("b", [("c", "<f4"), ("d", "S2")]), ("e", "<U3")]
OTHERS = [str, bytes, "<U3", ">U3", "S3", "V3", "<M8[10s]", ">m8[ns]", RECORD]
ML_TYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int4"]


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


TRANSPOSE = codec("transpose", order=[1, 0])
V3_CODECS = {
    "raw": {"compressors": None},
    "zstd": {"compressors": codec("zstd", level=3, checksum=True)},
    "blosc": {"compressors": blazarr.codecs.BloscCodec(cname="lz4")},
    "transpose+gzip+crc32c": {
        "filters": [TRANSPOSE],
        "compressors": [codec("gzip", level=1), codec("crc32c")],
    },
}
LAYOUTS = {
    **{f"v3-{name}": keywords for name, keywords in V3_CODECS.items()},
    **{f"sharded-{name}": keywords | {"shards": SHARDS} for name, keywords in V3_CODECS.items()},
    "index-first": {"shards": {"shape": SHARDS, "index_location": "start"}},
    "v3-dotted-keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v2-raw": {"zarr_format": 2, "compressors": None},
    "v2-zstd": {"zarr_format": 2},
    "v2-blosc-F": {"zarr_format": 2, "compressors": numcodecs.Blosc(), "order": "F"},
    "v2-zlib-nested-keys": {
        "zarr_format": 2,
        "compressors": numcodecs.Zlib(),
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
}
V2_COMPRESSORS = [
    numcodecs.GZip(),
    numcodecs.BZ2(),
    numcodecs.LZ4(),
    numcodecs.LZMA(),
    numcodecs.Blosc("zstd", shuffle=2),
]
V2_CHECKSUMS = [numcodecs.CRC32(), numcodecs.Adler32(), numcodecs.Fletcher32(), numcodecs.JenkinsLookup3()]
FILTERS = [
    ("<i4", numcodecs.Delta("<i4")),
    ("<f8", numcodecs.AsType("<f4", "<f8")),
    ("<f8", numcodecs.FixedScaleOffset(-10, 4, "<f8", "u1")),
    ("<f8", numcodecs.Quantize(3, "<f8")),
    ("<f4", numcodecs.BitRound(8)),
    ("?", numcodecs.PackBits()),
]


def pairs(dtypes, half):
    """Half of types x layouts: zarr-python takes one half of the table, and tensorstore the other."""
    return [
        (dtype, layout)
        for (row, dtype), (column, layout) in product(enumerate(dtypes), enumerate(LAYOUTS))
        if (row + column) % 2 == half
    ]


def label(value):
    return "record" if isinstance(value, list) else getattr(value, "codec_id", None)


def write(library, path, dtype, **keywords):
    """Create an array, write its first rows, and return what it should hold."""
    expected = sample(dtype, SHAPE)
    fill = sample(dtype, (1,), seed=1)
    expected[3:] = fill
    if dtype is bytes and library is not blazarr:
        dtype = library.dtype.VariableLengthBytes()
    keywords = {"chunks": CHUNKS, "fill_value": fill[0]} | keywords
    if isinstance(keywords.get("compressors"), blazarr.codecs.BloscCodec) and library is not blazarr:
        keywords["compressors"] = library.codecs.BloscCodec(cname="lz4")
    library.create_array(str(path), shape=SHAPE, dtype=dtype, **keywords)[WRITTEN] = expected[WRITTEN]
    return expected


def read(library, path):
    return library.open_array(str(path), mode="r")[...]


def assert_both_ways(zarr, folder, dtype, **keywords):
    for writer, reader in ((blazarr, zarr), (zarr, blazarr)):
        expected = write(writer, folder / writer.__name__, dtype, **keywords)
        assert_identical(read(reader, folder / writer.__name__), expected)


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr")


@pytest.fixture
def open_tensorstore():
    tensorstore = pytest.importorskip("tensorstore")

    def open_(path, zarr_format, metadata=None):
        spec = {
            "driver": "zarr3" if zarr_format == 3 else "zarr",
            "kvstore": {"driver": "file", "path": str(path)},
        }
        context = tensorstore.Context({"file_io_sync": False})
        if metadata:
            return tensorstore.open(spec | {"metadata": metadata}, create=True, context=context).result()
        return tensorstore.open(spec, context=context).result()

    return open_


@pytest.mark.parametrize(("dtype", "layout"), pairs(NUMBERS, 0) + list(product(OTHERS, LAYOUTS)), ids=label)
def test_zarr_python(zarr, tmp_path, dtype, layout):
    # Version 3.1 lacks the struct type, cannot shard raw bytes, and misreads its own transposed strings.
    sharded, transposed = "shards" in LAYOUTS[layout], "transpose" in layout
    if dtype is RECORD or (dtype == "V3" and sharded) or (dtype in (str, bytes) and transposed):
        pytest.importorskip("zarr", minversion="3.4")
    assert_both_ways(zarr, tmp_path, dtype, **LAYOUTS[layout])


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressor", [*V2_COMPRESSORS, *V2_CHECKSUMS, numcodecs.Shuffle(4)], ids=label)
def test_numcodecs_compressors(zarr, tmp_path, compressor, zarr_format):
    given = compressor if zarr_format == 2 else in_v3(compressor)
    assert_both_ways(zarr, tmp_path, "<i4", zarr_format=zarr_format, compressors=[given])


@pytest.mark.parametrize("layout", ["v2-zstd", "v2-blosc-F", "v3-zstd", "sharded-zstd"])
@pytest.mark.parametrize(("dtype", "filter_"), FILTERS, ids=label)
def test_numcodecs_filters(zarr, tmp_path, dtype, filter_, layout):
    given = filter_ if layout.startswith("v2") else in_v3(filter_)
    if (filter_.codec_id, layout) == ("bitround", "v2-blosc-F"):
        # zarr-python writes this pair in C order, and cannot read it back itself.
        expected = write(blazarr, tmp_path, dtype, filters=[given], **LAYOUTS[layout])
        assert_identical(read(zarr, tmp_path), expected)
        return
    assert_both_ways(zarr, tmp_path, dtype, filters=[given], **LAYOUTS[layout])


def in_v3(numcodec):
    configuration = numcodec.get_config()
    return codec("numcodecs." + configuration.pop("id"), **configuration)


@pytest.mark.parametrize("dtype", ["<i4", ">f8", "<c8", "<U3", "<M8[s]"])
def test_big_endian_bytes_in_nested_shards(zarr, tmp_path, dtype):
    inner = codec("sharding_indexed", chunk_shape=[1, 2], codecs=[codec("bytes", endian="big")])
    inner["configuration"]["index_codecs"] = [codec("bytes", endian="little")]
    assert_both_ways(zarr, tmp_path, dtype, serializer=inner, compressors=None, shards=SHARDS)


@pytest.mark.parametrize(("dtype", "layout"), pairs(NUMBERS, 1) + list(product(ML_TYPES, LAYOUTS)))
def test_tensorstore(open_tensorstore, tmp_path, dtype, layout):
    if dtype in ML_TYPES:
        dtype = getattr(pytest.importorskip("ml_dtypes"), dtype)
    zarr_format = LAYOUTS[layout].get("zarr_format", 3)
    expected = write(blazarr, tmp_path / "ours", dtype, **LAYOUTS[layout])
    opened = open_tensorstore(tmp_path / "ours", zarr_format)
    assert_identical(opened.read().result(), expected)

    # tensorstore writes metadata of its own spelling for the same layout.
    theirs = open_tensorstore(tmp_path / "theirs", zarr_format, opened.spec().to_json()["metadata"])
    theirs[WRITTEN] = expected[WRITTEN].astype(opened.dtype.numpy_dtype)
    assert_identical(read(blazarr, tmp_path / "theirs"), expected)


def test_records_with_array_fields(open_tensorstore, tmp_path):
    dtype = [("id", "<u2"), ("matrix", ">f4", (2, 3))]
    expected = write(blazarr, tmp_path, dtype, zarr_format=2)
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(tmp_path)}, "field": "matrix"}
    field = tensorstore.open(spec).result()
    assert_identical(field.read().result(), expected["matrix"])
    field[5, 1] = expected["matrix"][5, 1] = np.eye(2, 3, dtype="f4")
    assert_identical(read(blazarr, tmp_path), expected)


def test_a_nan_payload_and_negative_zero_as_fill(open_tensorstore, tmp_path):
    fill = np.array([0x7FC00ABC, 0x80000000], "u4").view("c8")
    blazarr.create_array(tmp_path, shape=1, dtype="c8", fill_value=fill[0])
    assert_identical(open_tensorstore(tmp_path, 3).read().result(), fill)


@pytest.mark.parametrize("shards", [None, SHARDS])
def test_raw_bits_and_bitround_with_zarrista(tmp_path, shards):
    zarrista = pytest.importorskip("zarrista")

    def stored_bytes(path):
        return bytes(zarrista.Array.open(zarrista.store.FilesystemStore(str(path)))[...].buffer())

    expected = sample("V3", SHAPE)
    expected[3:] = b"abc"
    bits = blazarr.create_array(
        tmp_path / "bits", shape=SHAPE, dtype="r24", chunks=CHUNKS, shards=shards, fill_value=b"abc"
    )
    bits[WRITTEN] = expected[WRITTEN]
    assert stored_bytes(tmp_path / "bits") == expected.tobytes()

    blazarr.create_array(
        tmp_path / "rounded",
        data=np.full(SHAPE, np.pi, "f4"),
        chunks=CHUNKS,
        shards=shards,
        filters=codec("bitround", keepbits=3),
    )
    assert stored_bytes(tmp_path / "rounded") == np.full(SHAPE, 3.25, "f4").tobytes()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 1, 1, 2, 1)], ids=str)
@pytest.mark.parametrize("dtype", ["<f4", str])
def test_degenerate_shapes(zarr, tmp_path, dtype, shape, zarr_format):
    expected = sample(dtype, shape, seed=2)
    for writer, reader in ((blazarr, zarr), (zarr, blazarr)):
        path = tmp_path / writer.__name__
        writer.create_array(str(path), shape=shape, dtype=dtype, zarr_format=zarr_format)[...] = expected
        assert_identical(read(reader, path), expected)
