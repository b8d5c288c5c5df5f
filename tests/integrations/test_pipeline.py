"""blazarr's pipeline gives what zarr-python's own gives."""

import pickle
import warnings

import numcodecs
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

zarr = pytest.importorskip("zarr")
zarr_dtype = pytest.importorskip("zarr.dtype")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:zarr")

STOCK = {"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}
TYPES = ["u1", "<i4", ">i2", "f8", ">f4", "c8", "?", "M8[s]", "U3", "S3", "T", [("a", "<i2"), ("b", "<f4")]]
needs_missing_option = pytest.mark.skipif(
    "read_missing_chunks" not in zarr.config.get("array"), reason="this zarr-python has no such option"
)


def values(shape, dtype, seed):
    numbers = np.random.default_rng(seed).integers(0, 3, shape) * (seed % 4)
    return np.asarray(numbers).astype(dtype)


def pair(**keywords):
    """The same new array twice: under blazarr's pipeline, and under the default."""
    ours = zarr.create_array({}, **keywords)
    with zarr.config.set(STOCK):
        return ours, zarr.create_array({}, **keywords)


def reopened_by_stock(array):
    with zarr.config.set(STOCK):
        return zarr.open_array(array.store, path=array.path)


@st.composite
def layouts(draw):
    ndim = draw(st.integers(1, 3))
    chunks = tuple(draw(st.integers(1, 4)) for _ in range(ndim))
    layout = {
        "shape": tuple(draw(st.integers(1, 9)) for _ in range(ndim)),
        "chunks": chunks,
        "dtype": np.dtype(draw(st.sampled_from(TYPES))),
        "name": draw(st.sampled_from([None, "c/0"])),
        "compressors": draw(st.sampled_from([None, "auto"])),
        "config": {"write_empty_chunks": draw(st.booleans())},
    }
    separator, order = draw(st.sampled_from("./")), draw(st.sampled_from("CF"))
    if layout["dtype"].kind == "T":
        order = "C"  # the default pipeline of zarr-python 3.1 scrambles strings in F order
    if draw(st.integers(0, 2)) == 0:
        encoding = {"name": "v2", "separator": separator}
        return layout | {"zarr_format": 2, "order": order, "chunk_key_encoding": encoding}
    layout["config"]["order"] = order
    layout["chunk_key_encoding"] = {"name": draw(st.sampled_from(["default", "v2"])), "separator": separator}
    if draw(st.booleans()) and layout["dtype"].kind != "V":
        layout["shards"] = tuple(edge * draw(st.integers(1, 2)) for edge in chunks)
    if layout["dtype"].kind in "iuf":
        layout["fill_value"] = draw(st.sampled_from([0, 2]))
    return layout


@st.composite
def selections(draw, shape):
    """The name of an accessor, a key for it, and the same elements as a NumPy key."""

    def index(n):
        return st.integers(-n, n - 1)

    def span(n):
        return st.builds(slice, st.none() | index(n), st.none() | st.integers(0, n + 1), st.integers(1, 5))

    def mask(shape):
        return st.integers(0, 99).map(lambda seed: np.random.default_rng(seed).random(shape) < 0.5)

    def listed(n):
        return st.lists(st.integers(0, n - 1), min_size=1, unique=True).map(np.array)

    kind = draw(st.sampled_from(["basic", "outer", "outer", "points", "mask"]))
    if kind == "basic":
        return None, tuple(draw(index(n) | span(n) | st.just(slice(None))) for n in shape)
    if kind == "outer":
        return "oindex", tuple(draw(index(n) | span(n) | listed(n) | mask(n)) for n in shape)
    if kind == "mask":
        return "vindex", draw(mask(shape))
    return "vindex", np.unravel_index(draw(listed(int(np.prod(shape)))), shape)


def through(array, accessor):
    return getattr(array, accessor) if accessor else array


def same(ours, theirs):
    assert type(ours) is type(theirs)
    np.testing.assert_array_equal(ours, theirs, strict=True)
    if isinstance(ours, np.ndarray):
        assert ours.strides == theirs.strides


@settings(max_examples=100, phases=[Phase.generate])  # shrinking takes minutes
@given(layouts(), st.data())
def test_same_as_the_default_pipeline(pipeline, layout, data):
    ours, theirs = pair(**layout)
    shape, dtype = layout["shape"], layout["dtype"]
    # The default fails on some selections of sharded arrays, so those are judged by an unsharded twin.
    if "shards" in layout:
        theirs = pair(**layout | {"shards": None, "chunks": layout["shards"]})[1]
    places = np.arange(np.prod(shape)).reshape(shape)
    with zarr.config.set(STOCK):
        numbered = zarr.array(places)
    for _ in range(3):
        accessor, key = data.draw(selections(shape))
        scalar = dtype.kind in "iufc" and data.draw(st.booleans())
        seed = data.draw(st.integers(0, 99))
        value = seed % 3 if scalar else values(np.shape(through(numbered, accessor)[key]), dtype, seed)
        through(theirs, accessor)[key] = value
        through(ours, accessor)[key] = value
        accessor, key = data.draw(selections(shape))
        same(through(ours, accessor)[key], through(theirs, accessor)[key])
    np.testing.assert_array_equal(reopened_by_stock(ours)[...], theirs[...])
    if "shards" not in layout:
        assert set(ours.store._store_dict) == set(theirs.store._store_dict)
    assert not pipeline


@pytest.mark.parametrize("shards", [None, (4, 6)])
def test_blocks_repeats_and_out(pipeline, tmp_path, shards):
    expected = np.arange(99).reshape(9, 11)
    z = zarr.create_array(tmp_path, data=expected, chunks=(2, 3), shards=shards)
    rows, columns = shards or (2, 3)
    z.blocks[1, :] = expected[rows : 2 * rows] = -1
    same(z.blocks[1:, 1], expected[rows:, columns : 2 * columns].copy())
    same(z[[8, 0, 8, 3], 1:5], expected[[8, 0, 8, 3], 1:5])
    same(z.vindex[[[1], [8]], [0, 10, 0]], expected[[[1], [8]], [0, 10, 0]])
    held = np.zeros((9, 22), expected.dtype)
    out = zarr.core.buffer.cpu.NDBuffer.from_numpy_array(held[:, ::2])
    z.get_basic_selection(..., out=out)
    assert (held[:, ::2] == expected).all() and not held[:, 1::2].any()
    assert not pipeline


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("value", [np.float32(1.5), "text"])
def test_no_axes(pipeline, zarr_format, value):
    ours, theirs = pair(shape=(), dtype=type(value), zarr_format=zarr_format, name="a")
    same(ours[...], theirs[...])
    ours[...] = theirs[...] = value
    same(ours[()], theirs[()])
    assert reopened_by_stock(ours)[()] == value and not pipeline


@pytest.mark.parametrize(
    "keywords",
    [
        {"zarr_format": 2, "fill_value": None},
        {"zarr_format": 2, "fill_value": None, "dtype": "M8[s]"},
        {"zarr_format": 2, "filters": [numcodecs.Delta("<i4")], "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "dtype": zarr_dtype.VariableLengthBytes()},
        {"dtype": zarr_dtype.VariableLengthBytes()},
        {"dtype": "f4", "fill_value": np.uint32(0x7FC00123).view("f4")},
        {"filters": zarr.codecs.TransposeCodec(order=(1, 0)), "compressors": zarr.codecs.GzipCodec()},
        {"serializer": zarr.codecs.BytesCodec(endian="big"), "compressors": zarr.codecs.BloscCodec()},
        {
            "serializer": zarr.codecs.ShardingCodec(chunk_shape=(1, 2)),
            "compressors": zarr.codecs.Crc32cCodec(),
        },
        {"compressors": {"name": "numcodecs.zlib", "configuration": {"level": 1}}},
    ],
)
def test_fills_and_codecs(pipeline, keywords):
    if isinstance(keywords.get("serializer"), zarr.codecs.ShardingCodec):
        pytest.importorskip("zarr", minversion="3.1.6", reason="older ones take no codec after a shard")
    ours, theirs = pair(**{"shape": (6, 5), "chunks": (2, 4), "dtype": "<i4"} | keywords)
    value = np.arange(15).reshape(3, 5) // 10 * 7
    value = value.astype("S").astype(object) if ours.dtype == object else value.astype(ours.dtype)
    ours[:3] = theirs[:3] = value
    same(ours[1, 1], theirs[1, 1])
    same(ours[...], theirs[...])
    same(reopened_by_stock(ours)[:3], theirs[:3])
    assert ours.dtype == object or ours[...].tobytes() == theirs[...].tobytes()
    assert set(ours.store._store_dict) == set(theirs.store._store_dict) and not pipeline


def test_strings_in_f_order(pipeline):
    text = np.arange(45).reshape(9, 5).astype("T")
    z = zarr.create_array({}, data=text, chunks=(2, 4), config={"order": "F"})
    assert z[:].tolist() == text.tolist() and z[:].flags.f_contiguous and not pipeline


def test_adds_no_warning(pipeline):
    z = reopened_by_stock(zarr.create_array({}, shape=4, dtype="U2"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        z = zarr.open_array(z.store)
        z[1] = "ab"
        assert z[:].tolist() == ["", "ab", "", ""] and not pipeline


@needs_missing_option
@pytest.mark.parametrize("shards", [None, (4,)])
def test_missing_chunks_as_errors(pipeline, shards):
    ours, theirs = pair(
        shape=12, chunks=(2,), shards=shards, dtype="i4", config={"read_missing_chunks": False}
    )
    ours[:6] = theirs[:6] = 1
    assert ours[:6].tolist() == [1] * 6 and ours[5] == 1 and not pipeline
    for key in (slice(None), 9):
        messages = []
        for z in ours, theirs:
            with pytest.raises(zarr.errors.ChunkNotFoundError) as raised:
                z[key]
            messages.append(str(raised.value).partition("\n")[2])
        assert messages[0] == messages[1]
    if shards:
        same(ours[:8], theirs[:8])


class Reverse(zarr.abc.codec.BytesBytesCodec):
    is_fixed_size = True

    def to_dict(self):
        return {"name": "test.reverse"}

    @classmethod
    def from_dict(cls, data):
        return cls()

    def compute_encoded_size(self, length, spec):
        return length

    async def _decode_single(self, data, spec):
        return spec.prototype.buffer.from_bytes(data.to_bytes()[::-1])

    _encode_single = _decode_single


@pytest.mark.parametrize("shards", [None, (4,)])
def test_a_plug_in_codec_falls_back(pipeline, shards):
    zarr.registry.register_codec("test.reverse", Reverse)
    ours, theirs = pair(shape=7, chunks=(2,), shards=shards, dtype="i2", compressors=Reverse())
    ours[1:] = theirs[1:] = np.arange(6)
    same(ours[:], theirs[:])
    assert ours.store == theirs.store and pipeline == ["write", "read"]


class BackwardGzip(zarr.codecs.GzipCodec):
    def _encode_sync(self, data, spec):
        return spec.prototype.buffer.from_bytes(data.to_bytes()[::-1])

    async def _encode_single(self, data, spec):
        return self._encode_sync(data, spec)

    _decode_sync, _decode_single = _encode_sync, _encode_single


class BackwardZlib(numcodecs.Zlib):
    def encode(self, buf, out=None):
        return bytes(buf)[::-1]

    decode = encode


class PaddedKeys(zarr.core.chunk_key_encodings.DefaultChunkKeyEncoding):
    def encode_chunk_key(self, chunk_coords):
        return f"c/{chunk_coords[0]:03}"


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": BackwardGzip()},
        {"compressors": BackwardGzip(), "shards": (4,)},
        {"compressors": BackwardZlib(), "zarr_format": 2},
        {"compressors": None, "chunk_key_encoding": PaddedKeys()},
    ],
)
def test_a_replacement_under_a_usual_name_falls_back(pipeline, options):
    ours, theirs = pair(shape=7, chunks=(2,), dtype="i2", **options)
    ours[1:] = theirs[1:] = np.arange(6)
    same(ours[:], theirs[:])
    assert ours.store == theirs.store and pipeline == ["write", "read"]


@pytest.mark.skipif("max_decompressed_nbytes" not in zarr.config.get("codec_pipeline"), reason="no limit")
@pytest.mark.parametrize("shards", [None, (200,)])
def test_the_limit_on_decompressing_holds(pipeline, shards):
    numbers = zarr.create_array({}, data=np.arange(400, dtype="i4"), chunks=(100,), shards=shards)
    words = zarr.create_array({}, data=np.array(["long" * 200, ""], "T"), chunks=(2,), shards=shards)
    with zarr.config.set({"codec_pipeline.max_decompressed_nbytes": 400}):
        assert numbers[150] == 150 and not pipeline
        with pytest.raises(ValueError, match="max_decompressed_nbytes"):
            words[:]
    with zarr.config.set({"codec_pipeline.max_decompressed_nbytes": 399}):
        numbers[0] = 1
        with pytest.raises(ValueError, match="max_decompressed_nbytes"):
            numbers[150]
    assert pipeline == ["read", "read"]


@pytest.mark.skipif("rectilinear_chunks" not in zarr.config.get("array"), reason="no rectilinear grids")
def test_a_rectilinear_grid_falls_back(pipeline):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        z = zarr.create_array({}, shape=(6,), chunks=[[1, 3, 2]], dtype="i2")
        z[:] = np.arange(6)
        assert z[1:].tolist() == [1, 2, 3, 4, 5] and pipeline == ["write", "read"]


def test_unusual_values_and_outputs_fall_back(pipeline):
    ours, theirs = pair(shape=6, chunks=(2,), dtype="i2")
    ours[:4] = theirs[:4] = np.arange(1, 7)  # zarr-python takes as much as it needs
    out = zarr.core.buffer.cpu.NDBuffer.from_numpy_array(np.empty(6, "U2"))
    assert ours.get_basic_selection(..., out=out).tolist() == list("123400")
    assert pipeline == ["write", "read"]
    same(ours[:], theirs[:])
    with pytest.raises(ValueError):
        ours[:] = np.arange(3).reshape(3, 1) * [1, 2]


@pytest.mark.parametrize("shards", [None, (4, 4)])
def test_resize_append_and_pickle(pipeline, tmp_path, shards):
    z = zarr.create_array(tmp_path, shape=(0, 3), chunks=(2, 2), shards=shards, dtype="i4")
    expected = np.arange(33).reshape(11, 3)
    for start in range(0, 11, 3):
        z.append(expected[start : start + 3])
        assert (z[:] == expected[: start + 3]).all() and z[-1, -1] == expected[: start + 3][-1, -1]
    assert b"Engine" not in pickle.dumps(z)
    twin = pickle.loads(pickle.dumps(z))
    assert twin == z
    twin.resize((5, 9))
    twin.oindex[[4, 0], 8] = 7
    assert twin[:, 8].tolist() == [7, 0, 0, 0, 7] and (reopened_by_stock(twin)[:, :3] == expected[:5]).all()
    assert not pipeline


def test_errors_name_their_cause(pipeline, tmp_path):
    z = zarr.create_array(tmp_path, data=np.arange(1, 6), chunks=(3,))
    with pytest.raises(ValueError, match="read-only"):
        zarr.open_array(tmp_path, mode="r")[0] = 1
    (tmp_path / "c" / "1").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="c/1 is damaged"):
        z[:]
    z[3:] = 9
    assert z[:].tolist() == [1, 2, 3, 9, 9]


@pytest.mark.parametrize("shards", [None, (2, 4)])
def test_broadcasts_and_repeats_follow_numpy(pipeline, shards):
    z, expected = (
        zarr.create_array({}, shape=(5, 40), chunks=(2, 2), shards=shards, dtype="i4"),
        np.zeros((5, 40)),
    )
    z[:] = expected[:] = np.arange(40)
    for columns in np.array([9, 9, 3, 3]), np.arange(200) * 7 % 11:
        z.oindex[1, columns] = expected[1, columns] = np.arange(len(columns))
        assert (z[:] == expected).all() and not pipeline


def test_an_edge_write_spares_what_another_handle_appended(pipeline):
    stale = zarr.create_array({}, shape=3, chunks=(4,), dtype="i4")
    grown = zarr.open_array(stale.store)
    grown.append(np.array([7]))
    stale[:] = 1
    assert grown[:].tolist() == [1, 1, 1, 7]


def test_fields_are_as_in_the_default(pipeline):
    pytest.importorskip("zarr", minversion="3.1.6", reason="older ones fail before they reach a pipeline")
    ours, theirs = pair(data=np.arange(5).astype([("a", "<i2"), ("b", "<f4")]), chunks=(2,))
    outcomes = []
    for z in ours, theirs:
        try:
            outcomes.append(z.get_basic_selection(slice(1, 4), fields="a").tolist())
        except TypeError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1] and pipeline == ["read"]


def test_the_reason_for_falling_back_is_logged(pipeline, caplog):
    zarr.registry.register_codec("test.reverse", Reverse)
    with caplog.at_level("DEBUG", "blazarr"):
        zarr.create_array({}, shape=2, dtype="i2", compressors=Reverse())[:]
    assert "test.reverse" in caplog.text
