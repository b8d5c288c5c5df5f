import json

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec
from blazarr.tools import info, verify
from tests.support.memory import traced
from tests.support.s3 import s3_proxy  # noqa: F401


def test_public_names():
    assert blazarr.tools.__all__ == ["copy", "info", "tune", "verify"]


def test_info_of_an_array(tmp_path, run):
    array = blazarr.create_array(
        tmp_path / "a",
        shape=(100, 50),
        dtype="i2",
        chunks=(10, 10),
        shards=(50, 50),
        attributes={"x": np.nan},
    )
    array[:50] = np.arange(50)
    size = (tmp_path / "a/c/0/0").stat().st_size
    found = json.loads(run("info", tmp_path / "a", "--json").stdout, parse_constant=pytest.fail)
    expected = {
        "shape": [100, 50],
        "dtype": "int16",
        "chunks": [10, 10],
        "shards": [50, 50],
        "nbytes": 10_000,
    }
    expected |= {"stored_bytes": size, "stored_objects": 1, "compression_ratio": 5000 / size}
    assert found | expected == found
    assert [codec["name"] for codec in found["codecs"]] == ["bytes", "zstd"]
    text = run("info", tmp_path / "a").stdout
    assert all(part in text for part in ("(100, 50)", "int16", "zstd(level=0", "shards leave out"))
    blazarr.create_array(tmp_path / "empty", shape=(0,), dtype="i1")
    assert run("info", tmp_path / "empty").stdout.count(" 0 B") == 2


def test_info_of_a_group_shows_names_as_text(tmp_path, run):
    root = blazarr.create_group(tmp_path, zarr_format=2)
    root.create_array("[red]g/\x1b[2Ja", data=np.ones((3, 4)), attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    root.create_array("bad", data=np.ones(1))
    (tmp_path / "bad/.zarray").write_text("{")
    members = info(tmp_path)["members"]
    assert members["[red]g"]["members"]["\x1b[2Ja"]["dimension_names"] == ["y", "x"]
    assert members["bad"]["node_type"] == "unreadable"
    text = run("info", tmp_path).stdout
    assert "├── [red]g\n│   └── \\x1b[2Ja  3×4 float64" in text
    assert "Attributes" not in text
    root.attrs["[b]title"] = "\x9b2J"
    assert run("info", tmp_path).stdout.endswith('\nAttributes: {"[b]title": "\\x9b2J"}\n')


@pytest.mark.parametrize("command", ["info", "verify"])
def test_nothing_there(tmp_path, run, command):
    result = run(command, tmp_path / "absent")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert not (tmp_path / "absent").exists()
    assert run(command).exit_code == 2


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_verify_names_every_damaged_key(tmp_path, run):
    root, values = blazarr.create_group(tmp_path), np.arange(1, 401).reshape(20, 20)
    root.create_array("plain", data=values, chunks=(5, 5))
    root.create_array("g/sharded", data=values, chunks=(5, 5), shards=(10, 10), compressors=Crc32cCodec())
    root.create_array("raw", data=values, chunks=(10, 20), compressors=None)
    for name in ("broken", "gone", "foreign"):
        root.create_array(name, data=values)
    blazarr.consolidate_metadata(tmp_path)
    nothing = {"damaged": [], "leftovers": [], "skipped": []}
    assert verify(tmp_path) == {"ok": True, "arrays": 6, "objects": 25, **nothing}

    (tmp_path / "plain/c/0/1").write_bytes(b"")
    (tmp_path / "plain/c/0/2").write_bytes((tmp_path / "plain/c/0/2").read_bytes()[:-3])
    (tmp_path / "plain/c/3/3").unlink()
    (tmp_path / "raw/c/1/0").write_bytes(bytes(1601))
    flip(tmp_path / "g/sharded/c/0/0", 300)
    flip(tmp_path / "g/sharded/c/1/1", -1)
    (tmp_path / "g/zarr.json").write_text("[")
    (tmp_path / "broken/zarr.json").write_text("{}{")
    (tmp_path / "gone/zarr.json").unlink()
    document = tmp_path / "foreign/zarr.json"
    document.write_text(document.read_text().replace("zstd", "unheard-of"))
    expected = "broken/zarr.json foreign/zarr.json g/sharded/c/0/0 g/sharded/c/1/1 g/zarr.json gone/zarr.json"
    expected = [*expected.split(), "plain/c/0/1", "plain/c/0/2", "raw/c/1/0"]
    with blazarr.config.set({"codec_pipeline.validate_checksums": False}):
        result = run("verify", tmp_path, "--json")
    assert result.exit_code == 1
    assert [each["key"] for each in json.loads(result.stdout)["damaged"]] == expected
    text = run("verify", tmp_path).stdout
    assert all(f"damaged: {key}: " in text for key in expected)


def test_leftovers_are_named_and_are_no_failure(images, run):
    names = ["c/0/0/.0.partial", f"c/1/0/0.{'a' * 32}.partial"]
    for name in names:
        (images[0] / name).write_bytes(b"half")
    result = run("verify", images[0])
    assert result.exit_code == 0
    assert all(f"leftover temporary file: {name}" in result.stdout for name in names)


@pytest.mark.parametrize("shards", [None, (48 << 20,)])
@pytest.mark.parametrize(
    "compressors", [None, ZstdCodec(checksum=True), (BloscCodec(cname="lz4"), Crc32cCodec())]
)
def test_a_large_chunk_is_verified_to_its_end_in_little_memory(tmp_path, compressors, shards):
    values = np.tile(np.arange(256, dtype="u1"), 48 << 12)
    blazarr.create_array(tmp_path, data=values, chunks=values.shape, shards=shards, compressors=compressors)
    with traced() as memory:
        assert verify(tmp_path)["ok"]
    assert memory.peak < values.nbytes / 2
    if compressors:
        flip(tmp_path / "c/0", -22 if shards else -2)
    else:
        (tmp_path / "c/0").write_bytes(b"short")
    assert [each["key"] for each in verify(tmp_path)["damaged"]] == ["c/0"]


def test_info_lists_a_bucket_once(s3_proxy):  # noqa: F811
    s3 = s3_proxy.s3
    blazarr.create_array(s3.url, data=np.arange(1, 9), chunks=(2,), storage_options=s3.options)
    s3_proxy.requests.clear()
    assert info(s3.url, storage_options=s3.options)["stored_objects"] == 4
    assert sum("list-type" in request.path for request in s3_proxy.requests) == 1


@pytest.mark.parametrize(
    ("size", "layout"), [(4096, {"chunks": (1024,), "shards": (4096,)}), (5 << 20, {"chunks": -1})]
)
def test_the_crc_of_a_zip_entry_that_is_read_in_parts(tmp_path, size, layout):
    path, values = tmp_path / "a.zip", np.random.default_rng(0).integers(0, 256, size, dtype="u1")
    with blazarr.storage.ZipStore(path, mode="w") as store:
        blazarr.create_array(store, data=values, compressors=None, **layout)
    assert verify(path)["ok"]
    data = bytearray(path.read_bytes())
    data[data.index(values[:16].tobytes())] ^= 1
    (damaged := tmp_path / "b.zip").write_bytes(data)
    [found] = verify(damaged)["damaged"]
    assert found["key"] == "c/0" and "CRC-32" in found["cause"]
    with pytest.raises(blazarr.errors.CorruptChunkError, match="CRC-32"):
        blazarr.tools.copy(damaged, tmp_path / "out")


@pytest.mark.parametrize(("zarr_format", "name"), [(2, ".zmetadata"), (3, "zarr.json")])
def test_an_unreadable_consolidated_entry(tmp_path, zarr_format, name):
    blazarr.group(tmp_path, zarr_format=zarr_format).zeros(name="x", shape=77, chunks=7)
    blazarr.consolidate_metadata(tmp_path)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("77", '"bad"'))
    assert [each["key"] for each in verify(tmp_path)["damaged"]] == [name]


def test_lost_attributes_that_the_consolidated_copy_lists(tmp_path):
    blazarr.group(tmp_path, zarr_format=2).zeros(name="x", shape=3, attributes={"units": "m"})
    blazarr.consolidate_metadata(tmp_path)
    (tmp_path / "x/.zattrs").unlink()
    assert [each["key"] for each in verify(tmp_path)["damaged"]] == ["x/.zattrs"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("zarr_format", "name"), [(2, ".zmetadata"), (3, "zarr.json")])
@pytest.mark.parametrize("change", [{"shape": 9}, {"dtype": "f4"}, {"chunks": 2}, None])
def test_a_consolidated_copy_that_another_library_left_behind(tmp_path, zarr_format, name, change):
    zarr = pytest.importorskip("zarr")
    layout = {"shape": 6, "dtype": "i4", "chunks": 3}
    root = zarr.group(tmp_path, zarr_format=zarr_format)
    root.create_array("x", **layout)
    zarr.consolidate_metadata(tmp_path)
    assert verify(tmp_path)["ok"]
    if change:
        root.create_array("x", **layout | change, overwrite=True)
    else:
        root.create_group("x", overwrite=True)
    (damage,) = verify(tmp_path)["damaged"]
    assert damage["key"] == name
    assert "'x' is a (6,) int32 array in objects of (3,), but" in damage["cause"]
    blazarr.consolidate_metadata(tmp_path)
    assert verify(tmp_path)["ok"]
