"""Codec chains and encoded chunks for tests."""

import numpy as np
import zstandard

from blazarr.codecs.base import Crew, Source
from blazarr.codecs.chain import build_chain
from blazarr.engine import pool
from blazarr.format import CodecSpec

KIB, MIB = 1 << 10, 1 << 20


def chain_of(codecs, shape, dtype="<u2", fill=None):
    """Each codec is a name or a (name, configuration) pair, taken as metadata gives it."""
    specs = [CodecSpec(codec, {}) if isinstance(codec, str) else CodecSpec(*codec) for codec in codecs]
    dtype = np.dtype(dtype)
    return build_chain(specs, shape, dtype, np.zeros((), dtype) if fill is None else fill, "here")


def noise(shape, dtype="<u2", seed=0):
    """Values that compress, but not to nothing."""
    return np.random.default_rng(seed).integers(0, 50, shape).astype(dtype)


def decode(chain, data, verify=True):
    return chain.decode_values([data], verify)[0]


def encode(chain, values):
    return bytes(chain.encode_values(np.asarray(values)[np.newaxis])[0])


def stream(chain, data, threads, step=MIB - 7, *, adjacent=False):
    assert chain.streams
    whole = memoryview(data) if adjacent else data
    pieces = (whole[start : start + step] for start in range(0, len(data), step))
    with pool.Lookahead(threads) as lookahead:
        return b"".join(chain.encode_stream(pieces, Crew(threads, lookahead.map)))


def zstd_frame(data, *, sized=True, checksum=False):
    return zstandard.ZstdCompressor(1, write_content_size=sized, write_checksum=checksum).compress(data)


def skippable_frame(content=b"note"):
    return b"\x5a\x2a\x4d\x18" + len(content).to_bytes(4, "little") + content


def flip(data, position, mask=0x40):
    changed = bytearray(data)
    changed[position] ^= mask
    return bytes(changed)


class MemorySource(Source):
    """Records the ranges that a window reads."""

    def __init__(self, data, request_bytes=64 * KIB):
        self.data, self.request_bytes, self.reads = data, request_bytes, []

    @property
    def size(self):
        return len(self.data)

    def read(self, start, stop):
        assert 0 <= start <= stop <= self.size
        self.reads.append((start, stop))
        return self.data[start:stop]

    @property
    def bytes_read(self):
        return sum(stop - start for start, stop in self.reads)


def read_window(window, start, size):
    out = bytearray(size)
    window.read_into(start, memoryview(out))
    return bytes(out)
