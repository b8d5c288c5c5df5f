"""Filters, serializers and shards, judged by numcodecs and NumPy."""

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.codecs.base import DecodeError
from blazarr.codecs.blosc_window import BloscWindow
from blazarr.codecs.zstd import Zstd
from blazarr.errors import MetadataValidationError, UnknownCodecError
from tests.guarantees.helpers import recorded
from tests.support.chains import chain_of, decode, encode, flip, noise

STRING = np.dtypes.StringDType()
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}
WORDS = np.array([["", "é", "three"], ["\0", "🙂" * 50, "six"]], object)


def v2(*filters):
    return "v2_filters", {"filters": [codec.get_config() for codec in filters]}


def shard(chunk_shape, **config):
    return "sharding_indexed", {"chunk_shape": chunk_shape, **config}


@pytest.mark.parametrize(
    ("codec", "dtype", "stored"),
    [
        (("bytes", {"endian": "big"}), "<i4", ">i4"),
        (("endian", {"endian": "big"}), "<c8", ">c8"),
        (("bytes", {"endian": "little"}), "<M8[s]", "<M8[s]"),
        (("bytes", {"endian": "big"}), "<i2,<f8", ">i2,>f8"),
        (("bytes", {"endian": "big"}), "u1", "u1"),
        ("bytes", ">u2", ">u2"),
    ],
)
def test_byte_order(codec, dtype, stored):
    chain, values = chain_of([codec], (2, 3), dtype), noise((2, 3), dtype)
    assert chain.raw and chain.stored_dtype == stored and chain.limit == values.nbytes
    assert encode(chain, values) == values.astype(stored).tobytes()
    np.testing.assert_array_equal(decode(chain, values.astype(stored).tobytes()), values)


@pytest.mark.parametrize(
    ("orders", "order"),
    [([[1, 2, 0]], (1, 2, 0)), (["F"], (2, 1, 0)), (["C"], (0, 1, 2)), ([[1, 2, 0], [0, 2, 1]], (1, 0, 2))],
)
@pytest.mark.parametrize("rest", [["bytes"], [v2(numcodecs.AsType("<u2", "<u2"))]])
def test_transpose(orders, order, rest):
    values = noise((2, 3, 4))
    chain = chain_of([*[("transpose", {"order": each}) for each in orders], *rest], values.shape)
    assert chain.order == (order if chain.flat else (0, 1, 2))
    assert encode(chain, values) == values.transpose(order).tobytes()
    np.testing.assert_array_equal(decode(chain, values.transpose(order).tobytes()), values)


FILTERS = [
    ("<i4", numcodecs.Delta("<i4")),
    ("<i4", numcodecs.Delta("<i4", "<i2")),
    (">i4", numcodecs.Delta(">i4")),
    ("<f8", numcodecs.FixedScaleOffset(10, 4, "<f8", "<i2")),
    ("<f8", numcodecs.Quantize(1, "<f8", "<f4")),
    ("<u2", numcodecs.AsType("<f8", "<u2")),
    ("<f4", numcodecs.BitRound(3)),
    ("<f2", numcodecs.BitRound(0)),
    ("?", numcodecs.PackBits()),
    ("<U2", numcodecs.Categorize([str(n) for n in range(50)], "<U2")),
]


@pytest.mark.parametrize(("dtype", "codec"), FILTERS, ids=repr)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_filters(dtype, codec, zarr_format):
    values, config = noise((5, 7), dtype), codec.get_config()
    codecs = [v2(codec)] if zarr_format == 2 else [(f"numcodecs.{config.pop('id')}", config), "bytes"]
    chain, stored = chain_of([*codecs, "zstd"], values.shape, dtype), codec.encode(values)
    assert numcodecs.Zstd().decode(encode(chain, values)) == stored.tobytes()
    expected = codec.decode(stored).reshape(values.shape)
    np.testing.assert_array_equal(decode(chain, numcodecs.Zstd().encode(stored)), expected)
    for wrong in (stored.tobytes()[:-2], stored.tobytes() * 2):
        with pytest.raises(DecodeError):
            decode(chain, numcodecs.Zstd().encode(wrong))


def test_compressors_and_checksums_among_v2_filters():
    filters = [numcodecs.Delta("<u2"), numcodecs.Shuffle(2), numcodecs.Zlib(), numcodecs.Fletcher32()]
    chain, values = chain_of([v2(*filters)], (40,)), noise(40)
    theirs, ours = values, encode(chain, values)
    for forward, backward in zip(filters, reversed(filters), strict=True):
        theirs, ours = forward.encode(theirs), backward.decode(ours)
    np.testing.assert_array_equal(ours, values)
    np.testing.assert_array_equal(decode(chain, bytes(theirs)), values)


def test_a_compressor_that_is_a_v2_filter_is_read_in_parts():
    values, store = noise((1024, 1024)), {}
    options = {"filters": [numcodecs.Blosc()], "compressors": None, "zarr_format": 2}
    array = blazarr.create_array(store, data=values, chunks=values.shape, **options)
    assert numcodecs.Blosc().decode(store["0.0"]) == values.tobytes()
    with recorded(BloscWindow, "read_into") as reads:
        assert array[700, 5] == values[700, 5]
    assert [len(out) for _, _, out in reads] == [2]


@pytest.mark.parametrize("width", [1, 2, 3, 8, 16, 17, 48, 816])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_batch_is_shuffled_as_numcodecs_does_each(width, count):
    chain = chain_of(["bytes", ("numcodecs.shuffle", {"elementsize": width})], (408,))
    values = noise((count, 408))
    stored = [numcodecs.Shuffle(width).encode(chunk).tobytes() for chunk in values]
    assert list(map(bytes, chain.encode_values(values))) == stored
    np.testing.assert_array_equal(chain.decode_values(stored, True), values)


@pytest.mark.parametrize("lengths", [(8, 6, 10), (8, 0, 8), (8, 10, 6)])
def test_a_shuffled_chunk_of_the_wrong_length_is_named(lengths):
    with pytest.raises(DecodeError) as caught:
        chain_of(["bytes", "numcodecs.shuffle"], (4,)).decode_values(list(map(bytes, lengths)), True)
    assert caught.value.position == 1


def test_shuffle_leaves_a_checksum_after_the_last_element_in_place():
    chain, values = chain_of([v2(numcodecs.Fletcher32(), numcodecs.Shuffle(8))], (3,), "<f8"), noise(3, "<f8")
    stored = values.view("u1").reshape(3, 8).T.tobytes() + bytes(numcodecs.Fletcher32().encode(values))[-4:]
    assert encode(chain, values) == stored
    np.testing.assert_array_equal(decode(chain, stored), values)


def test_bitround_keeps_what_is_not_a_number():
    chain = chain_of([("bitround", {"keepbits": 2}), "bytes"], (4,), "<f4")
    bits = np.array([0x7FFFFFFF, 0x7F800001, 0xFF800000, 0x3F9FFFFF], "<u4")
    assert np.frombuffer(encode(chain, bits.view("<f4")), "<u4").tolist() == [*bits[:3], 0x3FA00000]


@pytest.mark.parametrize("dtype", [">f4", "<c8"])
def test_bitround_of_other_floats(dtype):
    chain = chain_of([("bitround", {"keepbits": 2}), "bytes"], (2,), dtype)
    assert decode(chain, encode(chain, np.array([1.3, -9.1], dtype))).tolist() == [1.25, -10]


RAGGED = np.empty((2, 3), object)
RAGGED.flat = [np.arange(n, dtype="<i4") for n in range(6)]


@pytest.mark.parametrize(
    ("serializer", "codec", "dtype", "values"),
    [
        ("vlen-utf8", numcodecs.VLenUTF8(), STRING, WORDS),
        ("vlen-bytes", numcodecs.VLenBytes(), object, np.frompyfunc(str.encode, 1, 1)(WORDS)),
        (None, numcodecs.VLenUTF8(), STRING, WORDS),
        (None, numcodecs.JSON(), object, np.array([[1, "a", None], [{"b": [2]}, 1.5, True]], object)),
        (None, numcodecs.VLenArray("<i4"), object, RAGGED),
        (None, numcodecs.Categorize(WORDS.ravel()[1:].tolist(), object), object, WORDS[::-1, ::-1].copy()),
    ],
)
def test_objects(serializer, codec, dtype, values):
    chain, stored = chain_of([serializer or v2(codec)], (2, 3), dtype), bytes(codec.encode(values))
    assert encode(chain, values.astype(dtype)) == stored
    decoded = decode(chain, stored)
    assert decoded.dtype == dtype
    assert repr(decoded.tolist()) == repr(codec.decode(stored).reshape(2, 3).tolist())
    for damaged in (b"", stored[:-1], bytes(codec.encode(values[:1]))):
        with pytest.raises(DecodeError):
            decode(chain, damaged)


@pytest.mark.parametrize("at", [0, 4])
@pytest.mark.parametrize("number", [0x7FFFFFFF, 0xFFFFFFFF])
def test_vlen_counts_and_lengths_are_checked(at, number):
    stored = bytearray(numcodecs.VLenUTF8().encode(WORDS))
    stored[at : at + 4] = number.to_bytes(4, "little")
    with pytest.raises(DecodeError):
        decode(chain_of(["vlen-utf8"], (2, 3), STRING), stored)


def test_json_shape_is_checked_before_allocating():
    with pytest.raises(DecodeError, match="more than the 48 bytes"):
        decode(chain_of([v2(numcodecs.JSON())], (2, 3), object), b'[1,"|O",[1,100000000000]]')


@pytest.mark.parametrize("codecs", [["bytes", "zstd"], [shard([])], [("numcodecs.delta", {}), "bytes"]])
def test_no_dimensions(codecs):
    chain = chain_of(codecs, ())
    assert decode(chain, encode(chain, np.array(7, "u2"))) == 7


@pytest.mark.parametrize("location", ["start", "end"])
def test_shards_skip_chunks_that_are_fill_bit_for_bit(location):
    chain = chain_of([shard([1, 2], index_location=location)], (2, 4), "<f4")
    values = np.array([[0, 0, 1, 2], [0, -0.0, 0, 0]], "<f4")
    data, low = encode(chain, values), 68 if location == "start" else 0
    index = chain.sharding.decode_index(data[:68] if low else data[-68:], len(data), True)
    assert index.tolist() == [[-1, -1], [low, 8], [low + 8, 8], [-1, -1]]
    assert decode(chain, data).tobytes() == values.tobytes()
    assert len(encode(chain, values * 0 + 0)) == 68


def test_shards_of_strings():
    fill = np.array("six", STRING)
    chain = chain_of([shard([1, 1], codecs=["vlen-utf8"]), "gzip"], (2, 3), STRING, fill)
    data = encode(chain, WORDS.astype(STRING))
    assert b"six" not in numcodecs.GZip().decode(data)
    assert decode(chain, data).tolist() == WORDS.tolist()


def test_a_batch_behind_a_filter_is_decompressed_at_once():
    chain, values = chain_of([("numcodecs.delta", {}), "bytes", "zstd"], (99,)), noise((5, 99))
    encoded = list(map(bytes, chain.encode_values(values)))
    with recorded(Zstd, "decode") as alone, recorded(Zstd, "decode_batch") as together:
        np.testing.assert_array_equal(chain.decode_values(encoded, True), values)
    assert (len(alone), len(together)) == (0, 1)
    with pytest.raises(DecodeError) as caught:
        chain.decode_values([*encoded[:3], encoded[3][:-1], encoded[4]], True)
    assert caught.value.position == 3


def test_chunks_of_unknown_size_are_not_decompressed_ahead():
    chain, bomb = chain_of(["vlen-utf8", "zstd"], (2,), STRING), numcodecs.Zstd().encode(bytes(1 << 20))
    with recorded(Zstd, "decode") as calls, pytest.raises(DecodeError, match="declares 0 items"):
        chain.decode_values([bomb] * 9, True)
    assert len(calls) == 1


def test_inner_chunks_are_reported_in_array_order():
    transpose, rounding = ("transpose", {"order": [1, 2, 0]}), ("bitround", {"keepbits": 3})
    for filters in [transpose], [transpose, rounding]:
        assert chain_of([*filters, shard([3, 4, 2])], (4, 6, 8)).chunks_inside == (2, 3, 4)


def test_index_codecs():
    codecs = [
        {"name": "transpose", "configuration": {"order": [1, 0]}},
        LITTLE | {"configuration": {"endian": "big"}},
    ]
    sharding, index = chain_of([shard([1], index_codecs=codecs)], (2,)).sharding, np.array([[0, 2], [-1, -1]])
    assert bytes(sharding.encode_index(index)) == index.T.astype(">i8").tobytes()
    assert sharding.decode_index(index.T.astype(">i8").tobytes(), 34, True).tolist() == index.tolist()


@pytest.mark.parametrize("location", ["start", "end"])
def test_mutated_indexes_are_judged_as_by_plain_arithmetic(location):
    sharding = chain_of([shard([1], index_codecs=[LITTLE], index_location=location)], (3,)).sharding
    low, absent = 48 if location == "start" else 0, 2**64 - 1
    numbers = [0, 1, 47, 48, 52, 53, 100, 101, 148, 149, 2**63 - 1, 2**63, 2**64 - 2, absent]
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(2000):
        index = np.array([[low, 50], [absent, absent], [low + 50, 50]], "<u8")
        for position in rng.integers(0, 6, 2):
            index.flat[position] = numbers[rng.integers(len(numbers))]
        sound = all(a == b == absent or (a >= low and a + b <= low + 100) for a, b in index.tolist())
        outcomes.add(sound)
        if sound:
            assert sharding.decode_index(index.tobytes(), 148, True).tobytes() == index.tobytes()
        else:
            with pytest.raises(DecodeError, match="shard index puts inner chunk"):
                sharding.decode_index(index.tobytes(), 148, True)
    assert outcomes == {True, False}


def test_every_changed_byte_of_a_checked_shard_is_found():
    chain = chain_of([shard([2], codecs=[LITTLE, "crc32c"])], (6,))
    data = encode(chain, noise(6))
    for position in range(len(data)):
        for damaged in (flip(data, position), data[:position]):
            with pytest.raises(DecodeError):
                decode(chain, damaged)


@pytest.mark.parametrize(
    ("codecs", "message"),
    [
        ([], "one array-to-bytes"),
        (["zstd", "bytes"], "must come after"),
        (["bytes", "bytes"], "cannot come after"),
        (["bytes", ("transpose", {"order": [0]})], "cannot come after"),
        ([("bytes", {"endian": "middle"})], "middle"),
        ([("bytes", {"bits": 4})], "unknown setting 'bits'"),
        ([("transpose", {"order": [1]}), "bytes"], "permutation"),
        (["vlen-utf8"], "cannot store items of type uint16"),
        (["bytes", ("zstd", {"level": []})], "level must be an integer"),
        (["bytes", ("blosc", {"cname": "rar"})], "rar"),
        (["bytes", ("numcodecs.bz2", {"speed": 1})], "speed"),
        ([v2(numcodecs.Shuffle(3))], "does not divide"),
        ([shard([3])], "must divide"),
        ([shard([0])], "must divide"),
        ([shard([1])], "over the limit"),
        ([shard([1 << 24], index_codecs=[LITTLE, "zstd"])], "fixed size"),
        ([shard([1 << 24], codecs=[3])], "must be a name or an object"),
        ([shard([1 << 24], codecs=[{"name": "bytes", "endian": "big"}])], "unknown field 'endian'"),
        ([shard([1 << 24], index_codecs=[LITTLE | {"offset": 8}])], "index_codecs.*unknown field 'offset'"),
        ([v2(numcodecs.Pickle())], "runs whatever code"),
        (["bytes", "numcodecs.pickle"], "runs whatever code"),
        (["numcodecs.pickle"], "runs whatever code"),
        ([shard([1 << 24], codecs=[LITTLE, "numcodecs.pickle"])], "runs whatever code"),
        (["bytes", ("numcodecs.wrapper", {"inner": [{"id": "pickle"}]})], "runs whatever code"),
    ],
)
def test_invalid_chains(codecs, message):
    with pytest.raises(MetadataValidationError, match=f"^here: .*{message}"):
        chain_of(codecs, (1 << 25,))


@pytest.mark.parametrize("name", ["zfp", "packbits", "scale_offset", "numcodecs.absent"])
def test_unknown_codecs_are_refused_by_name(name):
    for codecs in (["bytes", name], [name], [shard([1], codecs=[name, LITTLE])]):
        with pytest.raises(UnknownCodecError, match=f"^here: .*'{name.removeprefix('numcodecs.')}'"):
            chain_of(codecs, (4,))
