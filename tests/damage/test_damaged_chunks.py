"""Damage is reported with its key by every way of reading, and a covering write repairs it."""

import gzip
import re
import struct

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec
from blazarr.errors import CorruptChunkError
from tests.support.chains import flip, noise, skippable_frame, zstd_frame

ZSTD, BLOSC = ZstdCodec(level=1), BloscCodec(cname="lz4")
CODECS = {
    "raw": ([], bytes),
    "zstd": ([ZSTD], zstd_frame),
    "blosc": ([BLOSC], numcodecs.Blosc().encode),
    "gzip": ([GzipCodec(level=1)], lambda values: gzip.compress(values.tobytes(), 0)),
    "crc32c": ([Crc32cCodec()], numcodecs.CRC32C().encode),
    "zstd-crc32c": ([ZSTD, Crc32cCodec()], lambda values: numcodecs.CRC32C().encode(zstd_frame(values))),
    "lz4": ([numcodecs.LZ4()], numcodecs.LZ4().encode),
}
# Chunk shape and count: many in a batch, one read through a window, and one read in slabs.
SIZES = {"small": ((8, 64), 6), "medium": ((300, 512), 3), "large": ((2100, 1024), 2)}


class Damaged:
    """An array whose second chunk can be replaced."""

    def __init__(self, folder, compressors, size, **options):
        chunks, count = SIZES[size]
        self.folder, self.path, self.rows = folder, folder / "c/1/0", slice(chunks[0], 2 * chunks[0])
        self.values = np.resize(noise(100_003), (count * chunks[0], chunks[1]))
        blazarr.create_array(folder, data=self.values, chunks=chunks, compressors=compressors, **options)
        self.chunk, self.sound = self.values[self.rows], self.path.read_bytes()

    def holding(self, data, **config):
        self.path.unlink()
        self.path.write_bytes(bytes(data))
        return blazarr.open_array(self.folder, mode="r+", config=config)

    def reads(self, row):
        """Ways of reading that all need this row of the chunk."""
        row += self.rows.start
        return [
            lambda z: z[...],
            lambda z: z[self.rows],
            lambda z: z[row, 63],
            lambda z: z[row - 2 : row + 1, 5:64],
            lambda z: z[[0, row], [1, 63]],
            lambda z: z.oindex[[row, 0], [63, 1]],
            lambda z: z.read_many([np.s_[0:2, :], np.s_[row - 1 : row + 1, :]])[1],
        ]

    def assert_refused(self, data, reads):
        array = self.holding(data)
        for read in reads:
            with pytest.raises(CorruptChunkError, match=re.escape("c/1/0")):
                read(array)


@pytest.mark.parametrize(
    ("name", "size"), [(name, size) for name in CODECS for size in SIZES if (name, size) != ("lz4", "large")]
)
def test_cut_and_wrong_sized_chunks(tmp_path, name, size):
    compressors, encode = CODECS[name]
    case = Damaged(tmp_path, compressors, size)
    reads = case.reads(len(case.chunk) - 1)
    for data in (b"", case.sound[:9], case.sound[:-16], encode(case.chunk[:-1])):
        case.assert_refused(data, reads)
    # A stream that is read in part is not followed to its end.
    longer = encode(np.concatenate([case.chunk, case.chunk[:1]]))
    for data in (case.sound[:-1], longer):
        case.assert_refused(data, reads[:2] if name == "zstd" and size != "small" else reads)
    np.testing.assert_array_equal(case.holding(b"")[: case.rows.start], case.values[: case.rows.start])


@pytest.mark.parametrize("size", SIZES)
def test_a_partial_read_checks_the_size_that_zstd_declares(tmp_path, size):
    case = Damaged(tmp_path, [ZSTD], size)
    case.assert_refused(zstd_frame(np.concatenate([case.chunk, case.chunk])), case.reads(2))
    case.assert_refused(zstd_frame(case.chunk[:4]), case.reads(2))


@pytest.mark.parametrize("size", SIZES)
def test_a_blosc_chunk_of_random_bytes_missing_its_end(tmp_path, size):
    case = Damaged(tmp_path, [BLOSC], size)
    case.assert_refused(
        numcodecs.Blosc().encode(np.random.default_rng(0).bytes(case.chunk.nbytes))[:-16], case.reads(2)
    )


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "compressors",
    [[Crc32cCodec()], [BLOSC, Crc32cCodec()], [ZstdCodec(level=1, checksum=True)], [GzipCodec(level=1)]],
    ids=["crc32c", "blosc-crc32c", "zstd-checksum", "gzip"],
)
def test_a_checksum_is_verified_by_a_read_of_any_part(tmp_path, compressors, size):
    case = Damaged(tmp_path, compressors, size)
    case.assert_refused(flip(case.sound, len(case.sound) * 3 // 4), case.reads(2))


@pytest.mark.parametrize("size", SIZES)
def test_checksums_can_be_turned_off(tmp_path, size):
    case = Damaged(tmp_path, [ZSTD, Crc32cCodec()], size)
    array = case.holding(flip(case.sound, -1), validate_checksums=False)
    np.testing.assert_array_equal(array[...], case.values)
    assert array[case.rows.start, 1] == case.chunk[0, 1]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["zstd", "blosc", "gzip"])
def test_unusual_but_sound_chunks(tmp_path, name, size):
    compressors, encode = CODECS[name]
    case = Damaged(tmp_path, compressors, size)
    forms = [case.sound + bytes(1000), case.sound + b"the end of an older, longer chunk"]
    if name != "blosc":
        forms.append(encode(case.chunk[:3]) + encode(case.chunk[3:]))
    if name == "zstd":
        forms += [zstd_frame(case.chunk, sized=False), skippable_frame() + case.sound + skippable_frame()]
    reads = case.reads(5)
    expected = [read(case.holding(case.sound)) for read in reads]
    np.testing.assert_array_equal(expected[0], case.values)
    for data in forms:
        array = case.holding(data)
        for read, values in zip(reads, expected, strict=True):
            assert np.array_equal(read(array), values)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["raw", "zstd", "blosc"])
def test_only_a_covering_write_repairs(tmp_path, name, size):
    case = Damaged(tmp_path, CODECS[name][0], size)
    array = case.holding(damaged := case.sound[:-16])
    for key in (np.s_[case.rows.start, 0], np.s_[case.rows, 1:], np.s_[case.rows.start + 1 : case.rows.stop]):
        with pytest.raises(CorruptChunkError, match="c/1/0"):
            array[key] = 7
        assert case.path.read_bytes() == damaged
    array[case.rows] = case.values[case.rows] = 9
    np.testing.assert_array_equal(array[...], case.values)
    assert [path.name for path in case.path.parent.iterdir()] == ["0"]


@pytest.mark.parametrize("key", [np.s_[8:, 4:], np.s_[:7:-1, :3:-1], np.ix_([9, 8], [4, 5])], ids=str)
@pytest.mark.parametrize("options", [{"chunks": (4, 4)}, {"chunks": (2, 2), "shards": (4, 4)}], ids=str)
def test_the_in_bounds_part_of_an_edge_object_covers_it(tmp_path, options, key):
    values = noise((10, 6))
    array = blazarr.create_array(tmp_path, data=values, **options)
    (tmp_path / "c/2/1").write_bytes(b"damaged")
    array[key] = values[key] = 77
    np.testing.assert_array_equal(array[...], values)


@pytest.mark.parametrize(
    "options",
    [
        {"data": np.array(["a", "bb", "", "é"] * 2, np.dtypes.StringDType()), "compressors": None},
        {"data": noise(8), "zarr_format": 2, "filters": [numcodecs.Delta("<u2")], "compressors": None},
        {"data": noise(8), "zarr_format": 2, "compressors": numcodecs.BZ2()},
    ],
    ids=["strings", "v2-filter", "v2-bz2"],
)
def test_other_kinds_of_chunk(tmp_path, options):
    array = blazarr.create_array(tmp_path, chunks=(4,), **options)
    path = tmp_path / ("1" if "zarr_format" in options else "c/1")
    path.write_bytes(path.read_bytes()[:-2])
    for key in (..., 5):
        with pytest.raises(CorruptChunkError, match=re.escape(str(path))):
            array[key]


def test_a_blosc_block_that_its_streams_do_not_fill(tmp_path):
    """Three streams of 341 bytes, each stored as it is, for a block of 1,024."""
    array = blazarr.create_array(tmp_path, data=np.ones(1024, "u1"), compressors=BLOSC)
    streams = (struct.pack("<I", 341) + bytes(341)) * 3
    (tmp_path / "c/0").write_bytes(
        struct.pack("<4B4I", 2, 1, 0x20, 3, 1024, 1024, 20 + len(streams), 20) + streams
    )
    with pytest.raises(CorruptChunkError, match="contradict each other"):
        array[:]
