"""v2 chunks stored as `0/0` under metadata that names no separator, as NestedDirectoryStore left them."""

import json
import shutil

import numpy as np
import pytest

import blazarr
from blazarr import tools
from tests.integrations.conftest import pipeline  # noqa: F401
from tests.support.http import FileServer
from tests.support.s3 import BUCKET, s3  # noqa: F401

# The first chunk is absent.
VALUES = np.array([[0, 0, 1, 2], [3, 4, 5, 6]], "u1")
DOCUMENT = {"zarr_format": 2, "shape": [2, 4], "chunks": [1, 2], "dtype": "|u1", "fill_value": 0}
CHUNKS = {"0/1": b"\1\2", "1/0": b"\3\4", "1/1": b"\5\6"}


def lay_out(root, chunks, /, **fields):
    files = {".zgroup": b'{"zarr_format": 2}', "a/.zarray": json.dumps(DOCUMENT | fields).encode()}
    for key, data in (files | {f"a/{key}": data for key, data in chunks.items()}).items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(data)
    return root


@pytest.fixture
def root(tmp_path):
    return lay_out(tmp_path / "root", CHUNKS)


def test_every_way_of_opening_finds_the_chunks(root, tmp_path):
    arrays = [blazarr.open(root / "a"), blazarr.Array.open_auto(root / "a"), blazarr.open_group(root)["a"]]
    arrays.append(blazarr.consolidate_metadata(root)["a"])
    arrays.append(blazarr.open(shutil.make_archive(tmp_path / "packed", "zip", root), mode="r")["a"])
    for array in arrays:
        np.testing.assert_array_equal(array[:], VALUES)


def test_the_commands_find_the_chunks(root, tmp_path):
    blazarr.consolidate_metadata(root)
    report = tools.verify(root)
    assert (report["ok"], report["objects"]) == (True, 3)
    tools.copy(root, tmp_path / "copy")
    np.testing.assert_array_equal(blazarr.open(tmp_path / "copy")["a"][:], VALUES)


def test_writes_stay_nested_and_a_new_shape_is_stored_with_the_separator(root):
    array = blazarr.open(root / "a")
    array[0, 0] = 9
    assert (root / "a/0/0").read_bytes() == b"\x09\0"
    with array.writer() as writer:
        writer.append([7, 7, 7, 7])
    assert (root / "a/2/1").read_bytes() == b"\7\7"
    assert json.loads((root / "a/.zarray").read_text())["dimension_separator"] == "/"


@pytest.mark.parametrize("others", [{}, {"0": b"stray"}, {"7/notes.txt": b""}, {"1.1": b"\0\0"} | CHUNKS])
def test_other_arrays_keep_flat_keys(tmp_path, others):
    blazarr.open(lay_out(tmp_path, others) / "a")[0, 0] = 9
    assert (tmp_path / "a/0.0").read_bytes() == b"\x09\0"


def test_a_separator_added_by_hand_wins_over_a_stale_consolidated_copy(root):
    blazarr.consolidate_metadata(root)
    lay_out(root, {"1.1": b"\0\0"}, dimension_separator="/")
    np.testing.assert_array_equal(blazarr.open(root)["a"][:], VALUES)


@pytest.mark.parametrize("key", [np.s_[:], np.s_[0, :2], np.s_[1, 1]])
def test_a_web_server_is_asked_for_the_nested_key_of_an_absent_chunk(root, key):
    with FileServer(root) as server:
        array = blazarr.open(f"{server.url}/a")
        np.testing.assert_array_equal(array[key], VALUES[key])
        np.testing.assert_array_equal(array[:], VALUES)
        server.requests.clear()
        array[:]
        assert sorted(request.path for request in server.requests) == ["/a/0/0", "/a/0/1", "/a/1/0", "/a/1/1"]


def test_part_of_a_large_nested_chunk_is_read_by_range(tmp_path):
    values = np.random.default_rng(0).integers(0, 255, (1000, 1000), "u1")
    lay_out(tmp_path, {"0/0": values.tobytes()}, shape=[1000, 1000], chunks=[1000, 1000])
    with FileServer(tmp_path) as server:
        np.testing.assert_array_equal(blazarr.open(f"{server.url}/a")[500], values[500])
        assert server.requests[-1].headers["range"] == "bytes=500000-500999"


def test_flat_chunks_cost_a_web_server_no_more_requests(tmp_path):
    lay_out(tmp_path, {key.replace("/", "."): data for key, data in CHUNKS.items()})
    with FileServer(tmp_path) as server:
        array = blazarr.open(f"{server.url}/a")
        server.requests.clear()
        np.testing.assert_array_equal(array[1], VALUES[1])
        np.testing.assert_array_equal(array[0], VALUES[0])
        assert len(server.requests) == 4


@pytest.fixture
def bucket(root, s3):  # noqa: F811
    for file in filter(lambda path: path.is_file(), root.rglob("*")):
        s3.boto().put_object(
            Bucket=BUCKET, Key=f"{s3.prefix}/{file.relative_to(root)}", Body=file.read_bytes()
        )
    return blazarr.storage.ObjectStore.from_url(s3.url, s3.options)


def test_changes_to_a_bucket_stay_nested(bucket):
    blazarr.open(bucket, path="a")[0, 1:3] = 9
    blazarr.open(bucket, path="a").resize((1, 4))
    blazarr.open(bucket, path="a").append([[5, 5, 7, 7]])
    assert blazarr.open(bucket, path="a")[:].tolist() == [[0, 9, 9, 2], [5, 5, 7, 7]]
    assert blazarr.open(bucket, path="a").nchunks_initialized == 4
    assert sorted(dict(bucket.walk("a"))) == [".zarray", "0/0", "0/1", "1/0", "1/1"]


@pytest.mark.parametrize("chunks", ["keep", (2, 1)])
def test_the_commands_find_remote_chunks(root, bucket, chunks):
    with FileServer(root) as server:
        for source in (blazarr.storage.StorePath(bucket, "a"), f"{server.url}/a"):
            assert tools.verify(source)["objects"] == 3
            tools.copy(source, copied := {}, chunks=chunks)
            np.testing.assert_array_equal(blazarr.open(copied)[:], VALUES)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("stated", [False, True])
def test_the_pipeline_finds_the_chunks_unless_a_separator_is_stated(pipeline, root, remote, stated):  # noqa: F811
    zarr = pytest.importorskip("zarr")
    fields = {"order": "C", "compressor": None, "filters": None}
    lay_out(root, {}, **fields, **{"dimension_separator": "."} if stated else {})
    store = zarr.storage.LocalStore(root)
    store = zarr.storage.WrapperStore(store) if remote else store
    np.testing.assert_array_equal(zarr.open_array(store, path="a")[:], VALUES * (not stated))
    zarr.open_array(store, path="a")[0, 0] = 9
    assert (root / ("a/0.0" if stated else "a/0/0")).read_bytes() == b"\x09\0" and not pipeline
