"""The route for Blosc chunks of small zstd blocks, judged by the Blosc library."""

from unittest import mock

import numcodecs.blosc
import numpy as np
import pytest

from blazarr.codecs import blosc_format, native, zstd, zstd_native
from blazarr.codecs.base import DecodeError
from tests.support.chains import MIB, chain_of, crew, flip

SHUFFLES = ["noshuffle", "shuffle", "bitshuffle"]
# Whole blocks; a short last one, also too short to shrink or to hold two items; one block; part of an item.
SIZES = [4096, 5000, 4296, 4104, 1024, 200, 4099]


@pytest.fixture(autouse=True)
def virtual(monkeypatch):
    monkeypatch.setattr(native, "is_virtual", lambda: True)


def chain_for(size, shuffle=1, typesize=4, blocksize=1024, level=1):
    options = {"cname": "zstd", "clevel": level, "typesize": typesize, "blocksize": blocksize}
    return chain_of(["bytes", ("blosc", options | {"shuffle": SHUFFLES[shuffle]})], (size,), "u1")


def sample(size, count=6):
    """Chunks that compress, but for the second block of one."""
    dice = np.random.default_rng(size)
    values = dice.integers(0, 4, (count, size), "u1")
    values[1, 1024:2048] = dice.integers(0, 256, values[1, 1024:2048].shape)
    return values


def by_library(values, shuffle=1, typesize=4, blocksize=1024):
    return [numcodecs.blosc.compress(chunk, b"zstd", 1, shuffle, blocksize, typesize) for chunk in values]


@pytest.mark.parametrize("typesize", [1, 2, 3, 8])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("size", SIZES)
def test_reads_what_the_library_writes(size, shuffle, typesize):
    values, chain = sample(size), chain_for(size)
    encoded = by_library(values, shuffle, typesize)
    np.testing.assert_array_equal(chain.decode_values(encoded, True), values)
    np.testing.assert_array_equal(chain.decode_values(encoded[1:2], True), values[1:2])

    dice = np.random.default_rng(size)
    wanted = [(0, 1), (size - 1, size), *(sorted(dice.choice(size, 2, False).tolist()) for _ in range(4))]
    out = np.full_like(values, 255)
    chain.decode_into(encoded, out, True, wanted)
    for found, expected, (low, high) in zip(out, values, wanted, strict=True):
        np.testing.assert_array_equal(found[low:high], expected[low:high])


@pytest.mark.parametrize("size", [4096, 5000])
def test_a_batch_takes_one_call_of_zstd(size, monkeypatch):
    values, chain = sample(size), chain_for(size)
    monkeypatch.setattr(zstd, "fill", fill := mock.Mock(wraps=zstd.fill))
    monkeypatch.setattr("blazarr.codecs.blosc.decode_each", each := mock.Mock(return_value=False))
    np.testing.assert_array_equal(chain.decode_values(chain.encode(values), True), values)
    assert (fill.call_count, each.call_count) == (1, 0)


@pytest.mark.parametrize("size", [5 * MIB, 5 * MIB + 8, 5 * MIB + 40_001])
def test_a_streamed_chunk(size):
    values, chain = sample(size, 2)[1], chain_for(size, blocksize=0)
    values[2 * MIB : 3 * MIB] = np.random.default_rng(0).integers(0, 256, MIB)
    stored = b"".join(chain.encode_stream([values.data], crew(2)))
    assert numcodecs.blosc.decompress(stored) == values.tobytes()
    np.testing.assert_array_equal(chain.decode_values([stored], True)[0], values)


@pytest.mark.parametrize("typesize", [1, 4])
def test_damage_gives_what_the_library_gives(typesize, monkeypatch):
    values, chain = sample(2500, 3), chain_for(2500)
    encoded = by_library(values, 1, typesize)

    def outcomes():
        for place in range(len(encoded[1])):
            try:
                yield chain.decode_values([encoded[0], flip(encoded[1], place), encoded[2]], True).tobytes()
            except DecodeError as error:
                yield error.position

    ours = list(outcomes())
    monkeypatch.setattr(native, "is_virtual", lambda: False)
    assert ours == list(outcomes())
    assert 1 in ours


def test_without_the_c_functions(monkeypatch):
    monkeypatch.setattr(blosc_format, "_c_decompress", None)
    monkeypatch.setattr(zstd_native, "AVAILABLE", False)
    values = sample(5000)
    for typesize in 1, 4:
        np.testing.assert_array_equal(
            chain_for(5000).decode_values(by_library(values, 1, typesize), True), values
        )
