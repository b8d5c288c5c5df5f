"""Shards as other writers lay them out, and damaged ones."""

import itertools

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.codecs import BytesCodec, Crc32cCodec, ShardingCodec, TransposeCodec, ZstdCodec
from blazarr.errors import CorruptChunkError
from tests.support.chains import flip, noise, zstd_frame

ABSENT = 2**64 - 1
READS = [
    lambda z: z[...],
    lambda z: z[5, 1],
    lambda z: z[4:6, 1:3],
    lambda z: z[[0, 5], [1, 1]],
    lambda z: z.read_many([np.s_[0:2, :], np.s_[4:6, :]]),
]
each_location = pytest.mark.parametrize("location", ["start", "end"])
each_codec = pytest.mark.parametrize("compressed", [False, True], ids=["raw", "zstd"])


class Shards:
    """Two shards of four chunks, the second of which is written by hand."""

    def __init__(self, folder, location, compressed, checked=True, width=4):
        self.location, self.checked, self.folder, self.path = location, checked, folder, folder / "c/1/0"
        codec = ShardingCodec(
            chunk_shape=(1, width),
            codecs=[BytesCodec(), *[ZstdCodec()] * compressed],
            index_codecs=[BytesCodec(), *[Crc32cCodec()] * checked],
            index_location=location,
        )
        self.values = noise((8, width)) + 1
        blazarr.create(store=folder, shape=(8, width), chunks=(4, width), dtype="u2", codecs=[codec])[...] = (
            self.values
        )
        self.chunks = [zstd_frame(row) if compressed else row.tobytes() for row in self.values[4:]]

    def lay_out(self, order=range(4), junk=b""):
        body, index = junk, [[ABSENT, ABSENT]] * 4
        for slot in order:
            index[slot] = [
                len(body) + (64 + 4 * self.checked) * (self.location == "start"),
                len(self.chunks[slot]),
            ]
            body += self.chunks[slot] + junk
        return body, index

    def pack(self, body, index):
        table = np.array(index, "<u8").tobytes()
        table = bytes(numcodecs.CRC32C().encode(table)) if self.checked else table
        return table + body if self.location == "start" else body + table

    def holding(self, data):
        self.path.unlink(missing_ok=True)
        self.path.write_bytes(data)
        return blazarr.open_array(self.folder, mode="r+")

    def assert_refused(self, data, cause="", reads=READS):
        array = self.holding(data)
        for read in reads:
            with pytest.raises(CorruptChunkError, match=f"c/1/0.*{cause}"):
                read(array)
        return array


@each_location
@each_codec
@pytest.mark.parametrize("junk", [b"", b"unused!"])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 0, 3, 1], [3, 1], []], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_any_layout_is_read_and_updated(tmp_path, location, compressed, junk, order, shared):
    case = Shards(tmp_path, location, compressed)
    (body, index), values = case.lay_out(order, junk), case.values
    values[[4 + slot for slot in range(4) if slot not in order]] = 0
    if shared:
        index[2], values[6] = index[1], values[5]
    array = case.holding(case.pack(body, index))
    for key in (..., np.s_[5, 1], np.s_[5:7, 1:3]):
        np.testing.assert_array_equal(array[key], values[key])
    for key in (np.s_[7, 0], np.s_[5, 2]):
        array[key] = values[key] = 99
        np.testing.assert_array_equal(array[...], values)


@each_location
@each_codec
def test_a_damaged_index(tmp_path, location, compressed):
    case = Shards(tmp_path, location, compressed)
    body, index = case.lay_out()
    sound = case.pack(body, index)
    case.assert_refused(flip(sound, 3 if location == "start" else -9), "checksum")
    for data in (b"", sound[:30], sound[:-1]):
        case.assert_refused(data)
    for entry in ([index[1][0], len(sound)], [2**63, 8], [ABSENT, 8], [index[1][0], ABSENT], [ABSENT - 3, 8]):
        case.assert_refused(case.pack(body, [index[0], entry, *index[2:]]), "inner chunk 1")


@each_location
@each_codec
@pytest.mark.parametrize("width", [4, 20_000, 200_000])
def test_an_inner_chunk_of_the_wrong_length(tmp_path, location, compressed, width):
    case = Shards(tmp_path, location, compressed, width=width)
    body, index = case.lay_out()
    offset, length = index[1]
    for wrong in (0, 7, *[length + 2] * (not compressed)):
        array = case.assert_refused(case.pack(body, [index[0], [offset, wrong], *index[2:]]))
        np.testing.assert_array_equal(array[6:], case.values[6:])


@each_location
@each_codec
def test_writes_to_a_shard_with_a_damaged_index(tmp_path, location, compressed):
    case = Shards(tmp_path, location, compressed)
    array = case.holding(damaged := case.pack(*case.lay_out())[:-1])
    for key in (np.s_[5, 1], np.s_[4:7]):
        with pytest.raises(CorruptChunkError, match="c/1/0"):
            array[key] = 7
        assert case.path.read_bytes() == damaged
    array[4:] = case.values[4:] = 7
    np.testing.assert_array_equal(array[...], case.values)


@each_location
def test_writes_to_a_shard_with_a_damaged_chunk(tmp_path, location):
    case = Shards(tmp_path, location, compressed=True)
    case.chunks[1] = case.chunks[1][:-1]
    array = case.holding(damaged := case.pack(*case.lay_out()))
    with pytest.raises(CorruptChunkError, match="c/1/0"):
        array[5:7, 1] = 7
    assert case.path.read_bytes() == damaged
    array[6, 1] = case.values[6, 1] = 8
    with pytest.raises(CorruptChunkError):
        array[5]
    array[5] = case.values[5] = 9
    np.testing.assert_array_equal(array[...], case.values)


@each_location
@each_codec
def test_a_mutated_index_without_a_checksum_gives_a_value_or_a_clear_error(tmp_path, location, compressed):
    case, rng = Shards(tmp_path, location, compressed, checked=False), np.random.default_rng(0)
    sound, refused = case.pack(*case.lay_out()), 0
    for _ in range(150):
        position = rng.integers(64) - 64 * (location == "end")
        array = case.holding(flip(sound, position, rng.choice([1, 8, 0x80, 0xFF])))
        try:
            assert array[...].shape == case.values.shape
        except CorruptChunkError:
            refused += 1
    assert refused > 100


INNER = ShardingCodec(chunk_shape=(2, 2), codecs=[BytesCodec(), Crc32cCodec()])


@pytest.mark.parametrize(
    "codecs",
    [
        [ShardingCodec(chunk_shape=(4, 2), codecs=[INNER])],
        [TransposeCodec(order=(1, 0)), INNER],
        [INNER, ZstdCodec(checksum=True)],
    ],
    ids=["nested", "transposed", "compressed"],
)
def test_damage_to_a_shard_among_other_codecs(tmp_path, codecs):
    array = blazarr.create(store=tmp_path, shape=(8, 4), chunks=(4, 4), dtype="u2", codecs=codecs)
    array[...] = values = noise((8, 4))
    path = tmp_path / "c/1/0"
    sound = path.read_bytes()
    for data, read in itertools.product([sound[:-1], flip(sound, 1), flip(sound, -6)], READS[::4]):
        path.write_bytes(data)
        with pytest.raises(CorruptChunkError, match="c/1/0"):
            read(array)
    array[4:] = values[4:]
    np.testing.assert_array_equal(array[...], values)
