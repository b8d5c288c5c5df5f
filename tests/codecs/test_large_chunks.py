"""Windows and streams give what decoding and encoding whole would."""

import contextlib
import functools
import gzip
import itertools
import struct
import zlib

import numcodecs
import numpy as np
import pytest
import zstandard

from blazarr.codecs import blosc_window, zstd, zstd_native, zstd_parts
from blazarr.codecs.base import DecodeError
from tests.guarantees.helpers import recorded
from tests.support.chains import (
    KIB,
    MIB,
    MemorySource,
    chain_of,
    decode,
    encode,
    flip,
    noise,
    read_window,
    skippable_frame,
    stream,
    zstd_frame,
)
from tests.support.memory import traced

COUNT = 2 * MIB + 12_345
VALUES = noise(COUNT)
PLAIN = VALUES.tobytes()
CODECS = {
    "zstd": [("zstd", {"level": 1})],
    "zstd-checksum": [("zstd", {"level": 1, "checksum": True})],
    "zstd-crc32c": [("zstd", {"level": 1}), "crc32c"],
    "blosc": ["blosc"],
    "blosc-bitshuffle": [("blosc", {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle"})],
    "blosc-many-blocks": [("blosc", {"cname": "zstd", "clevel": 1, "blocksize": 2048})],
    "blosc-stored": [("blosc", {"clevel": 0})],
    "blosc-crc32c": ["blosc", "crc32c"],
    "gzip": ["gzip"],
    "zlib": ["numcodecs.zlib"],
    "crc32c": ["crc32c"],
    "crc32c-twice": ["crc32c", "crc32c"],
    "crc32c-zstd": ["crc32c", ("zstd", {"level": 1})],
    "lz4": ["numcodecs.lz4"],
}
CHECKED = ["zstd-checksum", "zstd-crc32c", "blosc-crc32c", "gzip", "zlib", "crc32c", "crc32c-twice"]


@pytest.fixture(params=[0, np.inf], ids=["numcodecs", "zstandard"])
def either_zstd(request, monkeypatch):
    monkeypatch.setattr(zstd, "_NOISY_RATIO", request.param)


@functools.cache
def prepared(name):
    chain = chain_of(["bytes", *CODECS[name]], (COUNT,))
    return chain, encode(chain, VALUES)


def read_all(chain, data, request_bytes=64 * KIB, first=0):
    window = chain.window(MemorySource(data, request_bytes), True)
    decoded = (read_window(window, 0, first) if first else b"") + read_window(
        window, first, chain.nbytes - first
    )
    window.finish(True)
    return decoded


@pytest.mark.parametrize("name", CODECS)
def test_windows_read_any_ranges(name, either_zstd):
    chain, data = prepared(name)
    assert chain.windowed == (name not in ("lz4", "crc32c-zstd"))
    assert read_all(chain, data) == PLAIN
    rng = np.random.default_rng(1)
    for trial in range(4):
        window = chain.window(MemorySource(data, int(rng.integers(KIB, MIB))), trial < 2)
        edges = np.sort([*rng.integers(0, len(PLAIN), 8), len(PLAIN) - 3, len(PLAIN)]).reshape(-1, 2)
        for start, stop in (rng.permutation(edges) if window.seekable else edges)[: 2 + trial].tolist():
            assert read_window(window, start, stop - start) == PLAIN[start:stop]
        window.finish(trial % 2 == 0)


@pytest.mark.parametrize("name", CODECS)
def test_windows_find_cut_and_wrong_sized_chunks(name, either_zstd):
    chain, data = prepared(name)
    others = [
        encode(chain_of(["bytes", *CODECS[name]], (n,)), np.zeros(n, "u2")) for n in (COUNT - 1, COUNT + 1)
    ]
    for damaged in [b"", data[:2], data[:17], data[: len(data) // 2], data[:-1], *others]:
        with pytest.raises(DecodeError):
            window = chain.window(MemorySource(damaged), True)
            read_window(window, 0, 2)
            window.finish(True)
        with pytest.raises(DecodeError):
            read_all(chain, damaged)


@pytest.mark.parametrize(("extra", "cause"), [(-1, "instead of"), (1, "more than"), (MIB, "more than")])
@pytest.mark.parametrize("first", [0, 1], ids=["at once", "in parts"])
def test_a_zstd_frame_that_hides_its_wrong_size_is_refused(extra, cause, first, either_zstd):
    chain, sound = prepared("zstd")
    with pytest.raises(DecodeError, match=cause):
        read_all(chain, zstd_frame((PLAIN * 2)[: len(PLAIN) + extra], sized=False), first=first)
    assert read_all(chain, sound, first=1 - first) == PLAIN


@pytest.mark.parametrize("name", CHECKED)
def test_a_partial_read_verifies_the_checksum_unless_told_not_to(name, either_zstd):
    chain, data = prepared(name)
    damaged = flip(data, -2)
    window = chain.window(MemorySource(damaged), True)
    with pytest.raises(DecodeError):
        read_window(window, 10, 2)
        window.finish(False)
    window = chain.window(source := MemorySource(damaged), False)
    assert read_window(window, 10, 2) == PLAIN[10:12]
    window.finish(False)
    assert source.bytes_read < len(data) / 4


def test_zstd_stops_at_the_last_byte_needed(either_zstd):
    chain, data = prepared("zstd")
    window = chain.window(source := MemorySource(data), True)
    assert read_window(window, MIB, 2) == PLAIN[MIB : MIB + 2]
    window.finish(False)
    assert source.bytes_read < len(data) / 3


def test_a_zstd_context_left_in_mid_frame_serves_the_next_chunk(either_zstd):
    chain, data = prepared("zstd")
    window = chain.window(MemorySource(data), True)
    read_window(window, MIB, 2)
    window.finish(False)
    assert decode(chain, data).tobytes() == PLAIN == read_all(chain, data)


@pytest.mark.parametrize("first", [0, 1], ids=["at once", "in parts"])
def test_zstd_frames_with_the_widest_window(first, either_zstd):
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=30)
    encoder = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    data = encoder.compress(PLAIN) + encoder.flush()
    assert zstandard.get_frame_parameters(data).window_size == 1 << 30
    assert read_all(prepared("zstd")[0], data, first=first) == PLAIN
    assert all(each.memory_size() < 64 * MIB for each in zstd._native_contexts + zstd._decompressors)


@pytest.mark.skipif(not zstd_native.AVAILABLE, reason="this build of numcodecs hides its zstd")
def test_the_context_of_a_failed_zstd_window_is_freed(monkeypatch):
    freed, free = [], zstd_native._free
    monkeypatch.setattr(zstd_native, "_free", lambda handle: freed.append(free(handle)))
    monkeypatch.setattr(zstd, "_native_contexts", [])
    monkeypatch.setattr(zstd, "_NOISY_RATIO", 0)
    chain, data = prepared("zstd-checksum")
    with contextlib.suppress(DecodeError):
        read_all(chain, flip(data, -2))
    assert freed == [0] and not zstd._native_contexts


def test_blosc_reads_the_header_and_one_block():
    chain, data = prepared("blosc")
    window = chain.window(source := MemorySource(data), True)
    for start in (3 * MIB, 3 * MIB + 100):
        assert read_window(window, start, 2) == PLAIN[start : start + 2]
    window.finish(False)
    assert window.seekable and len(source.reads) == 2
    assert source.bytes_read < window.granule < len(PLAIN) / 8


@pytest.mark.parametrize("typesize", [1, 2, 3, 8, 24])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("cname", ["lz4", "zstd", "blosclz"])
def test_a_few_values_come_from_a_blosc_block_that_is_left_shuffled(cname, shuffle, typesize):
    rng = np.random.default_rng(typesize)
    for size in (1_200_000, 1_200_002):  # the last block is short, and may end within a value
        plain = (np.frombuffer(PLAIN, "u1")[:size] % 4).tobytes()
        data = numcodecs.blosc.compress(plain, cname.encode(), 5, shuffle, 0, typesize)
        window = chain_of(["bytes", "blosc"], (size // 2,)).window(MemorySource(data), True)
        with recorded(blosc_window, "decompress") as calls:
            for start in [0, size - 240, *(rng.integers(size // 24 - 400, size=4) * 24).tolist()]:
                for at, length in [(0, 24), (24, 48), (1, 24), (24, 5), (0, 240), (0, 9000)]:
                    wanted = plain[start + at :][:length]
                    assert read_window(window, start + at, len(wanted)) == wanted
        flags = {given[2] & 5 for given, _ in calls}
        assert flags == [{0}, {0, 1}, {4}][shuffle]


def blosc_block_starts(data):
    count = -(-len(PLAIN) // int.from_bytes(data[8:12], "little"))
    return struct.unpack_from(f"<{count}I", data, 16)


@pytest.mark.parametrize("block", [1, 5, -1])
def test_damage_in_a_blosc_block_that_was_not_read_is_found_if_the_chunk_counts_as_whole(block):
    chain, data = prepared("blosc")
    start = blosc_block_starts(data)[block]
    sound, damaged = (
        chain.window(MemorySource(each), True) for each in (data, data[:start] + bytes(4) + data[start + 4 :])
    )
    for window in (sound, damaged):
        assert read_window(window, 0, 2) == PLAIN[:2]
        window.finish(False)
    sound.finish(True)
    with pytest.raises(DecodeError):
        damaged.finish(True)


def test_blosc_blocks_in_any_order():
    chain, data = prepared("blosc")
    starts = [*blosc_block_starts(data), len(data)]
    count = len(starts) - 1
    body, moved = b"", [0] * count
    for block in np.random.default_rng(0).permutation(count):
        moved[block] = starts[0] + len(body)
        body += data[starts[block] : starts[block + 1]]
    shuffled = data[:16] + struct.pack(f"<{count}I", *moved) + body
    assert numcodecs.Blosc().decode(shuffled) == PLAIN
    assert read_all(chain, shuffled) == PLAIN


@pytest.mark.parametrize("request_bytes", [1000, 64 * KIB, 16 * MIB])
@pytest.mark.parametrize("first", [0, 1], ids=["at once", "in parts"])
def test_windows_read_every_form_of_frame(request_bytes, first, either_zstd):
    head, rest = PLAIN[:1001], PLAIN[1001:]
    frames = skippable_frame(bytes(3000)) + zstd_frame(head, checksum=True) + zstd_frame(rest, sized=False)
    frames += zstd_frame(b"", checksum=True) + skippable_frame() + b"junk" * 999
    assert read_all(prepared("zstd")[0], frames, request_bytes, first) == PLAIN
    members = gzip.compress(head) + gzip.compress(rest, 0)
    assert read_all(prepared("gzip")[0], members + bytes(9), request_bytes) == PLAIN


@pytest.mark.parametrize("name", CODECS)
def test_errors_of_the_source_pass_through(name, either_zstd):
    class Failing(MemorySource):
        def read(self, start, stop):
            if stop > self.size // 2:
                raise ConnectionError
            return super().read(start, stop)

    chain, data = prepared(name)
    with pytest.raises(ConnectionError):
        read_window(chain.window(Failing(data), True), 0, len(PLAIN))


@pytest.mark.parametrize("name", ["zstd", "zstd-crc32c", "gzip", "crc32c"])
def test_windows_hold_little(name, either_zstd):
    chain, data = prepared(name)
    out = memoryview(bytearray(len(PLAIN)))
    with traced() as memory:
        window = chain.window(MemorySource(data), True)
        window.read_into(0, out)
        window.finish(True)
    assert memory.peak < len(PLAIN) / 3


@pytest.mark.parametrize("name", sorted(CODECS.keys() - {"blosc-many-blocks", "blosc-stored", "lz4"}))
@pytest.mark.parametrize("threads", [1, 3])
def test_streams_decode_whole(name, threads):
    chain, _ = prepared(name)
    assert decode(chain, stream(chain, PLAIN, threads)).tobytes() == PLAIN


def test_a_zstd_stream_is_one_frame_with_its_size():
    data = stream(prepared("zstd")[0], PLAIN, 2)
    assert zstandard.frame_content_size(data) == len(PLAIN)
    assert zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False) == PLAIN


def repetitive(size, seed):
    """Short repeats at the offsets that a frame begins with, among others, and runs of one byte."""
    rng = np.random.default_rng(seed)
    periods = rng.choice([1, 2, 3, 4, 8, 13, 64, 700], size // 300)
    stretches = [np.resize(rng.integers(0, 256, n, "u1"), rng.integers(300, 3000)) for n in periods]
    return np.concatenate(stretches)[:size].tobytes()


@pytest.mark.parametrize("in_parts", {zstd_parts.AVAILABLE, False})
@pytest.mark.parametrize("level", [-5, *range(10)])
def test_short_repeats_survive_the_joins_of_a_zstd_stream(level, in_parts, monkeypatch):
    monkeypatch.setattr(zstd_parts, "AVAILABLE", in_parts)
    plain = repetitive(200_000, level + 5) + bytes(300_000) + PLAIN[:100_000]
    chain = chain_of(["bytes", ("zstd", {"level": level})], (len(plain),), "u1")
    for step, adjacent in itertools.product((5003, 270_000), (False, True)):
        data = stream(chain, plain, 2, step, adjacent=adjacent)
        assert zstandard.frame_content_size(data) == len(plain) > 4 * len(data)
        assert zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False) == plain
        assert read_all(chain, data) == plain


@pytest.mark.parametrize(("level", "window"), [(1, 512 * KIB), (3, 2 * MIB), (6, 2 * MIB)])
def test_zstd_parts_look_into_each_other_no_further_than_the_header_says(level, window):
    def sizes(plain, step):
        data = stream(chain_of(["bytes", ("zstd", {"level": level})], (len(plain),), "u1"), plain, 2, step)
        if zstd_parts.AVAILABLE:
            assert zstandard.get_frame_parameters(data).window_size == window + window // 8
        # A reader with little room to write to keeps only the declared window.
        assert b"".join(zstandard.ZstdDecompressor().read_to_iter(data, write_size=4096)) == plain
        return len(data)

    unit = np.random.default_rng(0).bytes(window // 16)
    assert sizes(unit * 100, MIB) < 2 * len(unit)
    for gap in (window - len(unit) - 9, window, window + len(unit), 2 * window):
        sizes((bytes(gap) + unit) * 6, gap + len(unit))


def test_zstd_parts_that_look_like_a_dictionary():
    plain = zstandard.train_dictionary(2000, [repetitive(900, seed) for seed in range(200)]).as_bytes()
    chain = chain_of(["bytes", "zstd"], (300 * len(plain),), "u1")
    assert decode(chain, stream(chain, plain * 300, 2, len(plain))).tobytes() == plain * 300


@pytest.mark.parametrize(
    ("name", "decompress"), [("gzip", gzip.decompress), ("numcodecs.zlib", zlib.decompress)]
)
@pytest.mark.parametrize("level", [1, 2])
def test_deflate_streams(name, decompress, level, monkeypatch):
    monkeypatch.setattr("blazarr.codecs.deflate.MIB", 16 * KIB)  # so that this chunk counts as large
    chain = chain_of(["bytes", (name, {"level": level})], (COUNT,))
    assert chain.streams
    assert decompress(stream(chain, PLAIN, 2)) == PLAIN


@pytest.mark.parametrize("config", [{}, {"typesize": 3}, {"cname": "zstd", "clevel": 1, "blocksize": 20_000}])
@pytest.mark.parametrize("random_bytes", [0, 2 * MIB, len(PLAIN)])
def test_blosc_streams_with_incompressible_parts(config, random_bytes):
    plain = np.random.default_rng(0).bytes(random_bytes) + PLAIN[random_bytes:]
    chain = chain_of(["bytes", ("blosc", config)], (COUNT,))
    data = stream(chain, plain, 2)
    assert chain.streams and len(data) <= len(plain) + 16
    assert len(data) < 0.9 * len(plain) or random_bytes == len(plain) or config
    assert numcodecs.Blosc().decode(data) == plain == read_all(chain, data)


@pytest.mark.parametrize("size", [500, 150_000])
@pytest.mark.parametrize("name", ["blosc", "zstd"])
def test_mutated_headers_give_a_value_or_a_clear_error(name, size, either_zstd):
    chain, rng = chain_of(["bytes", name], (size,)), np.random.default_rng(size)
    sound, refused = encode(chain, noise(size)), 0
    for _ in range(400):
        data = bytearray(sound)
        for position in rng.integers(0, 32, rng.integers(1, 4)):
            data[position] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)])
        try:
            chain.decode_values([sound, bytes(data), sound, sound], True)
        except DecodeError as error:
            assert error.position == 1
            refused += 1
        with contextlib.suppress(DecodeError):
            read_all(chain, bytes(data))
    assert refused > 200
