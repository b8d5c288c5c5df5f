"""Bytes-to-bytes codecs, judged by numcodecs."""

import gzip
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numcodecs
import numpy as np
import pytest

from blazarr.buffers import Packed
from blazarr.codecs import blosc, blosc_format, deflate, deflate_native, zstd_native
from blazarr.codecs.base import DecodeError
from blazarr.errors import MetadataValidationError
from tests.guarantees.helpers import recorded
from tests.support.chains import (
    MIB,
    chain_of,
    decode,
    encode,
    flip,
    noise,
    skippable_frame,
    stream,
    zstd_frame,
)

COMPRESSORS = [
    numcodecs.Zstd(1),
    numcodecs.Zstd(-3, checksum=True),
    numcodecs.Blosc("lz4", 5, 1),
    numcodecs.Blosc("zstd", 1, 2),
    numcodecs.Blosc("blosclz", 0, -1),
    numcodecs.GZip(5),
    numcodecs.Zlib(1),
    numcodecs.BZ2(1),
    numcodecs.LZMA(preset=0),
    numcodecs.LZMA(format=3, filters=[{"id": 33, "preset": 0}]),
    numcodecs.LZ4(),
]
CHECKSUMS = [
    numcodecs.CRC32C(),
    numcodecs.CRC32C("start"),
    numcodecs.CRC32(),
    numcodecs.Adler32(),
    numcodecs.Fletcher32(),
    numcodecs.JenkinsLookup3(),
]
EVERY = [*COMPRESSORS, *CHECKSUMS, numcodecs.Base64(), numcodecs.Shuffle(2)]


def spec(codec):
    config = codec.get_config()
    return f"numcodecs.{config.pop('id')}", config


@pytest.mark.parametrize("codec", EVERY, ids=repr)
@pytest.mark.parametrize(("count", "size"), [(1, 1), (9, 20), (9, 2000), (2, 70_000)])
def test_agrees_with_numcodecs(codec, count, size):
    chain, values = chain_of(["bytes", spec(codec)], (size,)), noise((count, size))
    values.flags.writeable = False
    for chunk, ours in zip(values, chain.encode(values), strict=True):
        assert bytes(codec.decode(bytes(ours))) == chunk.tobytes()
    theirs = [memoryview(bytes(codec.encode(chunk))) for chunk in values]
    assert max(map(len, theirs)) <= chain.limit
    np.testing.assert_array_equal(chain.decode_values(theirs, True), values)


@pytest.mark.parametrize("outer", COMPRESSORS, ids=repr)
def test_one_compressor_behind_another(outer):
    chain, values = chain_of(["bytes", "gzip", spec(outer), "crc32c"], (3000,)), noise(3000)
    assert gzip.decompress(outer.decode(encode(chain, values)[:-4])) == values.tobytes()
    theirs = numcodecs.CRC32C().encode(outer.encode(gzip.compress(values.tobytes())))
    np.testing.assert_array_equal(decode(chain, bytes(theirs)), values)


@pytest.mark.parametrize("codec", EVERY, ids=repr)
def test_damage_in_a_batch_is_found_and_placed(codec):
    chain, values = chain_of(["bytes", spec(codec)], (1000,)), noise((6, 1000))
    sound = [bytes(codec.encode(chunk)) for chunk in values]
    for position in (0, 3, 5):
        data = sound[position]
        wrong_sizes = [bytes(codec.encode(noise(size))) for size in (999, 1001, 100_000)]
        for damaged in [b"", data[:3], data[:10], data[:-1], data[:-16], *wrong_sizes]:
            with pytest.raises(DecodeError) as caught:
                chain.decode_values([*sound[:position], damaged, *sound[position + 1 :]], True)
            assert caught.value.position == position


@pytest.mark.parametrize("codec", [*CHECKSUMS, *COMPRESSORS[1:2], *COMPRESSORS[5:9]], ids=repr)
def test_checksums_are_checked(codec):
    chain, data = chain_of(["bytes", spec(codec)], (1000,)), bytes(codec.encode(noise(1000)))
    with pytest.raises(DecodeError):
        decode(chain, flip(data, len(data) // 2))


def test_crc32c_can_be_skipped():
    chain, values = chain_of(["bytes", "crc32c"], (10,)), noise(10)
    np.testing.assert_array_equal(decode(chain, flip(encode(chain, values), -1), verify=False), values)


@pytest.mark.parametrize("codec", COMPRESSORS[:-1], ids=repr)
@pytest.mark.parametrize("tail", [b"\0", b"\0" * 100, b"left over from a longer chunk"])
def test_bytes_after_a_frame_are_ignored(codec, tail):
    chain, values = chain_of(["bytes", spec(codec)], (1000,)), noise((5, 1000))
    encoded = [bytes(codec.encode(chunk)) + tail for chunk in values]
    np.testing.assert_array_equal(chain.decode_values(encoded, True), values)


@pytest.mark.parametrize("codec", [COMPRESSORS[0], *COMPRESSORS[5:6], *COMPRESSORS[7:9]], ids=repr)
def test_several_frames_make_one_chunk(codec):
    values = noise((3, 1000))
    encoded = [codec.encode(chunk[:300]) + codec.encode(chunk[300:]) for chunk in values]
    np.testing.assert_array_equal(
        chain_of(["bytes", spec(codec)], (1000,)).decode_values(encoded, True), values
    )


def test_zstd_frames_without_a_size_or_with_skippable_ones():
    values = noise((4, 1000))
    encoded = [
        zstd_frame(values[0], sized=False),
        skippable_frame() + zstd_frame(values[1]),
        zstd_frame(values[2]) + skippable_frame(),
        zstd_frame(values[3][:1], sized=False) + zstd_frame(b"") + zstd_frame(values[3][1:], checksum=True),
    ]
    np.testing.assert_array_equal(chain_of(["bytes", "zstd"], (1000,)).decode_values(encoded, True), values)


@pytest.mark.parametrize("direct", [zstd_native.AVAILABLE, False], ids=["direct", "wrapper"])
def test_a_cut_zstd_frame_cannot_swallow_its_neighbour(direct, monkeypatch):
    monkeypatch.setattr(zstd_native, "AVAILABLE", direct)
    neighbour = zstd_frame(bytes(2000))
    cut = zstd_frame(np.random.default_rng(0).bytes(2000))[: -len(neighbour)]
    with pytest.raises(DecodeError, match="cut short") as caught:
        chain_of(["bytes", "zstd"], (1000,)).decode_values([neighbour, cut, neighbour, neighbour], True)
    assert caught.value.position == 1


@pytest.mark.parametrize("codec", [COMPRESSORS[0], COMPRESSORS[2], *COMPRESSORS[5:7]], ids=repr)
def test_sizes_that_add_up_are_still_wrong(codec):
    encoded = [codec.encode(noise(size)) for size in (999, 1001)]
    with pytest.raises(DecodeError, match="1998 bytes instead of 2000"):
        chain_of(["bytes", spec(codec)], (1000,)).decode_values(encoded, True)


@pytest.mark.parametrize("codec", COMPRESSORS[:7], ids=repr)
@pytest.mark.parametrize("size", [1000, 100_000])
def test_without_the_libraries_own_entry_points(codec, size, monkeypatch):
    monkeypatch.setattr(blosc_format, "_c_decompress", None)
    monkeypatch.setattr(zstd_native, "AVAILABLE", False)
    monkeypatch.setattr(deflate_native, "AVAILABLE", False)
    chain, values = chain_of(["bytes", spec(codec)], (size,)), noise((4, size))
    encoded = [codec.encode(chunk) for chunk in values]
    np.testing.assert_array_equal(chain.decode_values(encoded, True), values)
    with pytest.raises(DecodeError):
        chain.decode_values([*encoded, encoded[0][:-16]], True)


@pytest.mark.skipif(not deflate_native.AVAILABLE, reason="this build of deflate hides libdeflate")
@pytest.mark.parametrize("codec", COMPRESSORS[5:7], ids=repr)
@pytest.mark.parametrize(("count", "size"), [(1, 1), (7, 1000), (2, 300_000)])
def test_deflate_chunks_decode_straight_into_their_places(codec, count, size):
    chain, values = chain_of(["bytes", spec(codec)], (size,)), noise((count, size))
    with recorded(deflate.Deflate, "decode") as copied:
        found = chain.decode_values([codec.encode(chunk) for chunk in values], True)
    np.testing.assert_array_equal(found, values)
    assert not copied


@pytest.mark.parametrize("codec", COMPRESSORS[5:7], ids=repr)
@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-1], lambda data: flip(data, -1)])
def test_a_bad_deflate_chunk_is_found_among_good_ones(codec, spoil):
    good = bytes(codec.encode(noise(1000)))
    with pytest.raises(DecodeError) as caught:
        chain_of(["bytes", spec(codec)], (1000,)).decode_values([good, spoil(good), good], True)
    assert caught.value.position == 1


def test_want_of_memory_is_not_damage(monkeypatch):
    monkeypatch.setattr(blosc.Blosc, "decode_one", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        decode(chain_of(["bytes", "blosc"], (10,)), b"")


@pytest.mark.parametrize("cname", ["lz4", "zstd", "blosclz"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("size", [64, 1001, 4096])
def test_small_blosc_chunks_decode_in_one_call(cname, shuffle, size, monkeypatch):
    values = noise((8, size), "<u4") // 20
    encoded = [numcodecs.Blosc(cname, 5, shuffle).encode(chunk) for chunk in values]
    calls, decompress = [], blosc.decompress
    monkeypatch.setattr(blosc, "decompress", lambda *args: calls.append(decompress(*args)))
    chain = chain_of(["bytes", "blosc"], (size,), "<u4")
    np.testing.assert_array_equal(chain.decode_values(encoded, True), values)
    assert len(calls) == 1 or any(data[2] & 2 for data in encoded)

    encoded[5] = numcodecs.Blosc(cname, 5, (shuffle + 1) % 3).encode(values[5])
    np.testing.assert_array_equal(chain.decode_values(encoded, True), values)


@pytest.mark.parametrize("typesize", [1, 2, 3, 8])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
def test_a_batch_of_blosc_chunks_gives_the_wanted_ranges(shuffle, typesize):
    dice, values = np.random.default_rng(typesize), noise((12, 5004))
    values[3] = dice.integers(0, 1 << 16, 5004)  # which is stored as it is
    encoded = [numcodecs.blosc.compress(chunk, b"zstd", 1, shuffle, 1024, typesize) for chunk in values]
    wanted = [
        (0, 1),
        (10_007, 10_008),
        (0, 10_008),
        *np.sort(dice.choice(10_008, (9, 2), replace=False)).tolist(),
    ]
    out = np.full_like(values, 0xFFFF)
    chain_of(["bytes", "blosc"], (5004,)).decode_into(encoded, out, True, wanted)
    for found, expected, (low, high) in zip(out, values, wanted, strict=True):
        assert found.tobytes()[low:high] == expected.tobytes()[low:high]
    assert (out[0, 8:] == 0xFFFF).all() and (out[1, :-8] == 0xFFFF).all()


@pytest.mark.parametrize(("gaps", "at_once"), [((0, 0, 0), True), ((9, 9, 9), True), ((9, 0, 9), False)])
def test_blosc_chunks_that_did_not_shrink_are_copied_together(gaps, at_once):
    values = np.random.default_rng(0).integers(0, 1 << 16, (4, 500), "u2")
    whole, starts = bytearray(5), []
    for chunk, gap in zip(values, (*gaps, 0), strict=True):
        starts.append(len(whole))
        whole += numcodecs.Blosc("lz4").encode(chunk) + bytes(gap)
    with recorded(blosc, "decode_each") as one_by_one:
        encoded = Packed(memoryview(whole), [1016] * 4, starts)
        found = chain_of(["bytes", "blosc"], (500,)).decode_values(encoded, True)
    np.testing.assert_array_equal(found, values)
    assert bool(one_by_one) != at_once


def test_only_the_wanted_bytes_of_a_blosc_chunk_that_did_not_shrink_are_copied():
    values = np.random.default_rng(0).integers(1, 1 << 16, (2, 50_000), "u2")
    encoded, out = list(map(numcodecs.Blosc("lz4").encode, values)), np.zeros_like(values)
    chain_of(["bytes", "blosc"], (50_000,)).decode_into(encoded, out, True, [(20, 40)] * 2)
    np.testing.assert_array_equal(out[:, 10:20], values[:, 10:20])
    assert np.count_nonzero(out) == 20


def test_a_damaged_blosc_block_among_the_wanted_is_named():
    encoded = [numcodecs.blosc.compress(chunk, b"zstd", 1, 1, 1024) for chunk in noise((3, 5000))]
    encoded[1] = flip(encoded[1], 19)  # the offset of its first block
    with pytest.raises(DecodeError) as caught:
        chain_of(["bytes", "blosc"], (5000,)).decode_into(encoded, noise((3, 5000)), True, [(0, 9)] * 3)
    assert caught.value.position == 1


@pytest.mark.parametrize("name", ["blosc", "numcodecs.lz4"])
def test_a_chunk_too_large_for_its_codec_is_refused(name):
    with pytest.raises(MetadataValidationError, match="2 GiB"):
        chain_of(["bytes", name], (1024 * MIB,))


def test_numbers_written_as_strings():
    chain = chain_of(
        ["bytes", ("numcodecs.shuffle", {"elementsize": "2"}), ("numcodecs.zlib", {"level": "4"})], (9,)
    )
    stored = numcodecs.Zlib().encode(numcodecs.Shuffle(2).encode(noise(9)))
    np.testing.assert_array_equal(decode(chain, stored), noise(9))


@pytest.mark.parametrize("name", ["zstd", "blosc", "gzip"])
@pytest.mark.parametrize("size", [500, 50_000])
def test_threads_share_a_chain(name, size):
    chain = chain_of(["bytes", name], (size,))
    batches = [noise((4, size), seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        decoded = pool.map(lambda batch: chain.decode_values(chain.encode(batch), True), batches)
    assert all(map(np.array_equal, decoded, batches))


def _round_trips():
    for name in ("zstd", "blosc", "gzip"):
        chain, values = chain_of(["bytes", name], (3 * MIB,)), np.resize(noise(1000), 3 * MIB)
        stored = stream(chain, values.tobytes(), 2)
        np.testing.assert_array_equal(decode(chain, stored), values)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_works_in_a_forked_child():
    _round_trips()
    child = multiprocessing.get_context("fork").Process(target=_round_trips, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_libraries_load_when_a_chain_needs_them():
    script = """
import sys, numpy as np, blazarr.codecs.specs
from blazarr.codecs.chain import build_chain
loaded = lambda: sorted({"numcodecs", "zstandard", "deflate", "google_crc32c"} & set(sys.modules))
print(loaded())
dtype = np.dtype("u1")
build_chain(blazarr.codecs.specs.to_specs(["bytes", "gzip"], dtype), (1 << 20,), dtype, 0, "")
print(loaded())
build_chain(blazarr.codecs.specs.to_specs(["bytes", "zstd"], dtype), (1 << 20,), dtype, 0, "")
print({"numcodecs", "zstandard"} <= set(loaded()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[]", "['deflate']", "True"]


@pytest.mark.parametrize(
    ("config", "kib"),
    [({"clevel": 1}, 128), ({"clevel": 2}, 128), ({"clevel": 5}, 256), ({"clevel": 1, "blocksize": 8192}, 8)],
)
def test_blosc_zstd_blocks_are_short_only_on_request(config, kib):
    values = noise(500_000)
    data = encode(chain_of(["bytes", ("blosc", {"cname": "zstd"} | config)], values.shape), values)
    assert int.from_bytes(data[8:12], "little") == kib << 10
    assert numcodecs.Blosc().decode(data) == values.tobytes()
