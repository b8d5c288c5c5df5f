"""Small files that claim a lot are refused in a process that could not hold what they claim."""

import bz2
import gzip
import json
import lzma
import struct
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress

import numcodecs
import pytest
import zstandard

import blazarr
from blazarr.errors import CorruptChunkError, MetadataValidationError
from tests.support.chains import MIB, zstd_frame
from tests.support.memory import traced

ROOM = 256 * MIB
BOMB = 2048 * MIB
READ_UNDER_A_CAP = f"""
import gc, json, pathlib, resource, sys
import numcodecs, blazarr

blazarr.config.set(max_workers=1)
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + {ROOM},) * 2)
outcomes = {{}}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    outcomes[folder.name] = []
    for key in (..., -1):
        gc.collect()
        try:
            blazarr.open_array(folder, mode="r")[key]
            outcomes[folder.name].append("read")
        except Exception as error:
            outcomes[folder.name].append(f"{{type(error).__name__}}: {{error}}")
print(json.dumps(outcomes))
"""


def zstd_bomb(sized):
    """One frame of run-length blocks."""
    header = b"\x28\xb5\x2f\xfd" + (b"\xc0\x38" + struct.pack("<Q", BOMB) if sized else b"\x00\x38")
    return header + b"\x02\x00\x10\x00" * (BOMB // (128 << 10) - 1) + b"\x03\x00\x10\x00"


def deflate_bomb(header):
    stream = zlib.compressobj(9, wbits=-15)
    return header + (stream.compress(bytes(MIB)) + stream.flush(zlib.Z_FULL_FLUSH)) * 512


def blosc_bomb():
    """Every block of the table points at the same bytes."""
    chunk, count = numcodecs.Blosc("zstd", blocksize=MIB).encode(bytes(MIB)), 2000
    lead = 16 + 4 * count
    body = chunk[20:] + bytes(4 * count)
    return (
        chunk[:4] + struct.pack(f"<{3 + count}I", count * MIB, MIB, lead + len(body), *[lead] * count) + body
    )


def v2(compressor, chunk, *, dtype="|u1", size=4096, filters=None):
    document = {"zarr_format": 2, "shape": [size], "chunks": [size], "dtype": dtype, "fill_value": None}
    document |= {"order": "C", "filters": filters, "compressor": compressor and {"id": compressor}}
    return {".zarray": json.dumps(document).encode(), "0": chunk}


def v3(codecs, chunk, *, size=4096):
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [size],
        "data_type": "uint8",
        "fill_value": 0,
    }
    document["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": [size]}}
    document |= {"chunk_key_encoding": {"name": "default"}, "codecs": codecs}
    return {"zarr.json": json.dumps(document).encode(), "c/0": chunk}


def shard(chunk_shape, *compressors):
    config = {"chunk_shape": chunk_shape, "codecs": ["bytes", *compressors]}
    return {"name": "sharding_indexed", "configuration": config | {"index_codecs": ["bytes"]}}


UTF8, DELTA = [{"id": "vlen-utf8"}], [{"id": "delta", "dtype": "|u1"}]
TOO_LONG = "CorruptChunkError", "more than the"
WRONG_SIZE = "CorruptChunkError", "bytes instead of"
CORRUPT = "CorruptChunkError", ""
OVER_A_LIMIT = "MetadataValidationError", "limit"
# A file given as a number is that many zero bytes, and sparse.
CASES = {
    "zstd": (lambda: v2("zstd", zstd_bomb(True)), TOO_LONG),
    "zstd-unsized": (lambda: v2("zstd", zstd_bomb(False)), TOO_LONG),
    "zstd-large": (lambda: v2("zstd", zstd_bomb(False), size=8 * MIB), TOO_LONG),
    "gzip": (lambda: v2("gzip", deflate_bomb(gzip.compress(b"")[:10])), TOO_LONG),
    "zlib": (lambda: v2("zlib", deflate_bomb(b"\x78\x9c")), TOO_LONG),
    "zlib-large": (lambda: v2("zlib", deflate_bomb(b"\x78\x9c"), size=8 * MIB), TOO_LONG),
    "bz2": (lambda: v2("bz2", bz2.compress(bytes(MIB)) * 2048), TOO_LONG),
    "lzma": (lambda: v2("lzma", lzma.compress(bytes(MIB), preset=0) * 2048), TOO_LONG),
    "lz4": (lambda: v2("lz4", struct.pack("<I", BOMB - 1) + bytes(100)), TOO_LONG),
    "blosc": (lambda: v2("blosc", blosc_bomb()), WRONG_SIZE),
    "behind-a-filter": (lambda: v2("zstd", zstd_bomb(False), filters=DELTA), TOO_LONG),
    "blosc-behind-a-filter": (lambda: v2("blosc", blosc_bomb(), filters=DELTA), WRONG_SIZE),
    "as-a-filter": (lambda: v2(None, bz2.compress(bytes(8 * MIB)) * 100, filters=[{"id": "bz2"}]), TOO_LONG),
    "outer-compressor": (lambda: v3(["bytes", "gzip", "zstd"], zstd_bomb(False)), TOO_LONG),
    "inner-compressor": (lambda: v3(["bytes", "zstd", "gzip"], gzip.compress(zstd_bomb(False))), TOO_LONG),
    "in-a-shard": (
        lambda: v3([shard([4096], "zstd")], zstd_bomb(False) + struct.pack("<QQ", 0, len(zstd_bomb(False)))),
        TOO_LONG,
    ),
    "around-a-shard": (lambda: v3([shard([64]), "zstd"], zstd_bomb(False)), TOO_LONG),
    "strings": (lambda: v2("zstd", zstd_bomb(True), dtype="|O", filters=UTF8), TOO_LONG),
    "strings-unsized": (lambda: v2("zstd", zstd_bomb(False), dtype="|O", filters=UTF8), TOO_LONG),
    "string-count": (
        lambda: v2(None, struct.pack("<II", BOMB - 1, 0), dtype="|O", size=1, filters=UTF8),
        ("CorruptChunkError", "items instead of 1"),
    ),
    "string-length": (
        lambda: v2(None, struct.pack("<II", 1, BOMB - 1), dtype="|O", size=1, filters=UTF8),
        CORRUPT,
    ),
    "json-nesting": (
        lambda: v2(None, b"[" * 200_000, dtype="|O", size=1, filters=[{"id": "json2"}]),
        ("CorruptChunkError", "nested too deeply"),
    ),
    "huge-raw-file": (lambda: v2(None, BOMB), CORRUPT),
    "huge-compressed-file": (lambda: v2("zstd", BOMB), CORRUPT),
    "huge-shard-file": (lambda: v3([shard([64], "zstd")], BOMB), CORRUPT),
    "shard-index": (lambda: v3([shard([1])], b"", size=1 << 40), OVER_A_LIMIT),
    "metadata-size": (lambda: {"zarr.json": BOMB}, OVER_A_LIMIT),
    "metadata-nesting": (lambda: {"zarr.json": b"[" * 100_000}, ("MetadataValidationError", "nested")),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the memory cap needs Linux")
    root = tmp_path_factory.mktemp("limits")
    for name, (files, _) in CASES.items():
        for key, content in files().items():
            (root / name / key).parent.mkdir(parents=True, exist_ok=True)
            with (root / name / key).open("wb") as file:
                file.truncate(content) if isinstance(content, int) else file.write(content)
    child = subprocess.run(
        [sys.executable, "-c", READ_UNDER_A_CAP, root], capture_output=True, text=True, timeout=120
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize("name", CASES)
def test_refused_under_a_memory_cap(outcomes, name):
    error, cause = CASES[name][1]
    for outcome in outcomes[name]:
        assert outcome.startswith(error) and cause in outcome and name in outcome
        assert "MemoryError" not in outcome and "alloc" not in outcome


@pytest.mark.parametrize("compressor", ["zstd", "gzip", "crc32c"])
def test_one_element_does_not_fetch_all_of_an_oversized_file(tmp_path, compressor):
    array = blazarr.create_array(tmp_path, shape=(100,), chunks=(100,), dtype="i4", compressors=compressor)
    array[:] = 1
    with (tmp_path / "c/0").open("ab") as file:
        file.write(b"junk")
        file.truncate(64 * MIB)
    with traced() as memory, suppress(CorruptChunkError):  # a compressed stream ends by itself
        assert array[0] == 1
    assert memory.peak < 16 * MIB


def test_the_zstd_bomb_is_a_sound_frame():
    assert zstandard.frame_content_size(zstd_bomb(True)) == BOMB
    assert zstandard.ZstdDecompressor().stream_reader(zstd_bomb(False)).read(8 * MIB) == bytes(8 * MIB)


def test_a_long_chunk_of_strings_within_the_limit_is_read(tmp_path):
    chunk = zstd_frame(struct.pack("<II", 1, 65 * MIB) + b"x" * (65 * MIB), sized=False)
    for key, content in v2("zstd", chunk, dtype="|O", size=1, filters=UTF8).items():
        (tmp_path / key).write_bytes(content)
    assert len(blazarr.open_array(tmp_path)[0]) == 65 * MIB


def test_a_chunk_of_strings_over_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("blazarr.codecs.foreign.VARIABLE_LIMIT", 100)
    array = blazarr.create_array(tmp_path, shape=(1,), dtype=str)
    array[0] = "short"
    with pytest.raises(ValueError, match="over the limit"):
        array[0] = "long" * 25
    assert array[0] == "short"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chunks": (1 << 31,), "compressors": numcodecs.Blosc()}, "2 GiB"),
        ({"chunks": (1 << 31,), "compressors": numcodecs.Blosc(), "zarr_format": 2}, "2 GiB"),
        ({"chunks": (1,), "shards": (1 << 25,)}, "over the limit"),
    ],
)
def test_impossible_layouts_are_refused_before_anything_is_deleted(tmp_path, options, cause):
    blazarr.create_array(tmp_path, data=[1, 2])
    with pytest.raises(MetadataValidationError, match=cause):
        blazarr.create_array(tmp_path, shape=(1 << 32,), dtype="u1", overwrite=True, **options)
    assert blazarr.open_array(tmp_path)[...].tolist() == [1, 2]


@pytest.fixture
def inside(tmp_path):
    """A group, with an array beside its store."""
    blazarr.create_array(tmp_path / "outside", data=[1, 2], zarr_format=2)
    yield blazarr.create_group(tmp_path / "inside", zarr_format=2)
    assert sorted(path.name for path in (tmp_path / "outside").iterdir() if path.name != ".zattrs") == [
        ".zarray",
        "0",
    ]


@pytest.mark.parametrize("path", ["../outside", "a/../../outside", "..\\outside"])
def test_no_node_path_leaves_the_store(inside, path):
    for attempt in (
        lambda: inside[path],
        lambda: inside.__delitem__(path),
        lambda: inside.create_group(path, overwrite=True),
        lambda: blazarr.open_array(inside.store, path=path),
    ):
        with pytest.raises((ValueError, KeyError), match=r"\.\."):
            attempt()


def test_no_consolidated_key_or_zip_entry_leaves_the_store(tmp_path, inside):
    zarray = (tmp_path / "outside/.zarray").read_text()
    metadata = {".zgroup": {"zarr_format": 2}, "../outside/.zarray": json.loads(zarray)}
    (tmp_path / "inside/.zmetadata").write_text(
        json.dumps({"zarr_consolidated_format": 1, "metadata": metadata})
    )
    with zipfile.ZipFile(tmp_path / "inside.zip", "w") as archive:
        for key, document in metadata.items():
            archive.writestr(key, json.dumps(document))
    for store in ("inside", "inside.zip"):
        try:
            members = list(blazarr.open_group(tmp_path / store, mode="r").members(max_depth=None))
        except (ValueError, OSError) as error:
            assert ".." in str(error)
        else:
            assert members == []
