"""Kerchunk's references: chunks as ranges of other files."""

import base64
import threading

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr.errors import CorruptChunkError, StorageError
from tests.guarantees.helpers import recorded
from tests.support.http import FileServer
from tests.support.processes import fork

reference = pytest.importorskip("fsspec.implementations.reference")

VALUES = np.arange(64, dtype="<i4").reshape(8, 8)
HDF5 = {"filters": [numcodecs.Shuffle(4), numcodecs.Zlib()], "compressors": None}


def references_to(folder, values, *, url=None, files=1, **layout):
    """The chunks take turns at some files, last first, with bytes between them."""
    objects, refs = {}, {}
    group = blazarr.open_group(objects, zarr_format=2)
    group.create_array("v", data=values, fill_value=-1, **{"compressors": None, **layout})
    for place, (key, data) in enumerate(sorted(objects.items(), reverse=True)):
        if ".z" in key:
            refs[key] = data.decode().replace('"dimension_separator": "."', '"dimension_separator": null')
            continue
        with open(folder / (name := f"{place % files}.bin"), "ab") as file:
            file.write(b"header")
            refs[key] = [f"{url or folder}/{name}", file.tell(), file.write(data)]
    return refs


def opened(refs, protocol="file", **options):
    options |= {"fo": {"version": 1, "refs": refs}, "remote_protocol": protocol}
    return blazarr.open_group("reference://", mode="r", storage_options=options)


def fetches():
    return recorded(reference.ReferenceFileSystem, "cat_file")


@pytest.mark.parametrize("target", ["file", "http"])
def test_ranges_whole_files_inline_data_and_absent_chunks(tmp_path, target):
    with FileServer(tmp_path) as server:
        url = server.url if target == "http" else tmp_path
        refs = references_to(tmp_path, VALUES, url=url, chunks=(1, 8))
        (tmp_path / "whole.bin").write_bytes(VALUES[4].tobytes())
        refs["v/4.0"] = [f"{url}/whole.bin"]
        refs["v/5.0"] = "base64:" + base64.b64encode(VALUES[5].tobytes()).decode()
        del refs["v/6.0"]
        # As zarr-python needs them.
        options = {"asynchronous": True, "remote_options": {"asynchronous": True}} if target == "http" else {}
        group = opened(refs, target, **options)
        assert list(group) == ["v"]
        expected = np.where(VALUES // 8 == 6, -1, VALUES)
        np.testing.assert_array_equal(group["v"][:], expected)
        assert [group["v"][row, 1] for row in range(8)] == expected[:, 1].tolist()
        (tmp_path / "0.bin").unlink()
        for key in (0, slice(None)):
            with pytest.raises(StorageError, match=r"v/\d\.0"):
                group["v"][key]


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("codecs", [{}, HDF5], ids=["raw", "hdf5"])
def test_ranges_of_local_files_are_read_together(tmp_path, codecs, files, prefix):
    refs = references_to(tmp_path, VALUES, url=f"{prefix}{tmp_path}", files=files, chunks=(1, 1), **codecs)
    array = opened(refs)["v"]
    with fetches() as calls:
        np.testing.assert_array_equal(array[1:, ::-2], VALUES[1:, ::-2])
    assert calls == []


@pytest.fixture
def server(tmp_path):
    with FileServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("separator", ["null", '"."'])
@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("codecs", [{}, HDF5], ids=["raw", "hdf5"])
def test_neighbours_in_a_remote_file_share_a_request(tmp_path, server, codecs, files, separator):
    refs = references_to(tmp_path, VALUES, url=server.url, files=files, chunks=(1, 1), **codecs)
    refs["v/.zarray"] = refs["v/.zarray"].replace('separator": null', f'separator": {separator}')
    refs["v/7.7"], expected = refs["v/1.1"], np.where(VALUES == 63, 9, VALUES)
    np.testing.assert_array_equal(opened(refs, "http")["v"][1:, ::-2], expected[1:, ::-2])
    assert len(server.requests) == files


def test_long_gaps_are_not_fetched(tmp_path, server):
    values = np.arange(1 << 16, dtype="<i4").reshape(4, -1)
    array = opened(references_to(tmp_path, values, url=server.url, chunks=(1, 1024)), "http")["v"]
    np.testing.assert_array_equal(array[:, :2048], values[:, :2048])
    spans = [request.headers["range"].removeprefix("bytes=").split("-") for request in server.requests]
    assert [int(last) + 1 - int(first) for first, last in spans] == [2 * 4096 + len(b"header")] * 4


def test_chunks_of_different_remote_files_are_fetched_side_by_side(tmp_path, server):
    array = opened(references_to(tmp_path, VALUES, url=server.url, files=99, chunks=(1, 8)), "http")["v"]
    together = threading.Barrier(4, timeout=30)

    def meet(request):
        together.wait()

    server.fault = meet
    with blazarr.config.set({"async.concurrency": 4}):
        np.testing.assert_array_equal(array[...], VALUES)
    assert len(server.requests) == 8


@pytest.mark.parametrize("fault", [500, "short"])
def test_after_a_shared_request_fails_each_chunk_is_asked_for(tmp_path, server, fault):
    array = opened(references_to(tmp_path, VALUES, url=server.url, chunks=(2, 8)), "http")["v"]
    server.fail(fault)
    np.testing.assert_array_equal(array[...], VALUES)
    assert len(server.requests) == 1 + 4


@pytest.mark.parametrize("target", ["file", "http"])
@pytest.mark.parametrize("codecs", [{}, HDF5], ids=["raw", "hdf5"])
def test_a_file_that_was_cut_short_is_not_misread(tmp_path, server, codecs, target):
    url = server.url if target == "http" else tmp_path
    array = opened(references_to(tmp_path, VALUES, url=url, chunks=(2, 8), **codecs), target)["v"]
    (tmp_path / "0.bin").write_bytes((tmp_path / "0.bin").read_bytes()[:-5])
    for key in (slice(None), (1, 7)):
        with pytest.raises(CorruptChunkError, match=r"v/0\.0"):
            array[key]
    np.testing.assert_array_equal(array[2:], VALUES[2:])


@pytest.mark.parametrize("target", ["file", "http"])
def test_a_part_of_a_contiguous_variable_is_fetched_alone(tmp_path, monkeypatch, target):
    values, lengths = np.arange(1 << 20, dtype="<i4").reshape(1024, 1024), []
    fetch = reference.ReferenceFileSystem.cat_file

    def measured(fs, path, **bounds):
        data = fetch(fs, path, **bounds)
        lengths.extend([len(data)] * path.endswith("0.0"))
        return data

    monkeypatch.setattr(reference.ReferenceFileSystem, "cat_file", measured)
    with FileServer(tmp_path) as server:
        url = server.url if target == "http" else tmp_path
        array = opened(references_to(tmp_path, values, url=url, chunks=values.shape), target)["v"]
        np.testing.assert_array_equal(array[700], values[700])
        assert lengths == [4096]
        np.testing.assert_array_equal(array[...], values)


@pytest.mark.parametrize("layout", [HDF5, {}])
def test_a_server_that_ignores_ranges(tmp_path, layout):
    with FileServer(tmp_path, ranges=False) as server:
        array = opened(references_to(tmp_path, VALUES, url=server.url, chunks=(2, 8), **layout), "http")["v"]
        for key in np.s_[...], np.s_[2:4], np.s_[5, 1:3]:
            np.testing.assert_array_equal(array[key], VALUES[key])
        with array.store_path.store.open("v/1.0") as reader:
            assert bytes(reader.read(3, 7)) == bytes(array.store_path.store.get("v/1.0"))[3:7]


def live_references(asynchronous):
    fo = {"version": 1, "refs": {}}
    return reference.ReferenceFileSystem(
        fo, remote_protocol="file", asynchronous=asynchronous, skip_instance_cache=True
    )


@pytest.mark.parametrize("asynchronous", [False, True])
def test_writes_reach_the_given_references_their_listing_and_a_forked_child(asynchronous):
    fs = live_references(asynchronous)
    group = blazarr.open_group(blazarr.storage.FsspecStore(fs, path=""), zarr_format=2)
    for count, name in enumerate("ab", 1):
        group.create_array(name, data=VALUES, compressors=None)
        assert sorted(group) == list("ab"[:count])
        assert name in fs.ls("", detail=False)
    assert fs.references["a/0.0"] == VALUES.tobytes()
    fs.references["b/0.0"] = (-VALUES).tobytes()
    array = group["b"]
    np.testing.assert_array_equal(array[:], -VALUES)
    fork(lambda: np.testing.assert_array_equal(array[:], -VALUES))()
    del group["a"]
    assert (list(group), "a/0.0" in fs.references) == (["b"], False)


def test_the_pipeline_and_zarr_python_see_each_others_references():
    zarr = pytest.importorskip("zarr")
    store = zarr.storage.FsspecStore(live_references(True), path="")
    stock = zarr.create_array(store, name="a", shape=4, chunks=(2,), dtype="i4", zarr_format=2)
    with zarr.config.set({"codec_pipeline.path": "blazarr.integrations.zarr.Pipeline"}):
        piped = zarr.open_array(store, path="a")
    piped[:2] = 1
    stock[2:] = 2
    assert stock[:].tolist() == piped[:].tolist() == [1, 1, 2, 2]


def test_a_folder_of_asynchronous_references_given_by_position():
    from fsspec.implementations.dirfs import DirFileSystem

    folder = DirFileSystem("a", fs := live_references(True), asynchronous=True)
    store = blazarr.storage.FsspecStore(folder, path="")
    blazarr.create_array(store, data=VALUES, compressors=None, zarr_format=2)
    assert fs.references["a/0.0"] == VALUES.tobytes()


def test_opening_asynchronous_references_leaves_a_like_filesystem_alone(tmp_path):
    refs = references_to(tmp_path, VALUES)
    mine = reference.ReferenceFileSystem(dict(refs), remote_protocol="file")
    mine.pipe_file("v/0.0", b"mine")
    other = reference.ReferenceFileSystem(dict(refs), remote_protocol="file", asynchronous=True)
    np.testing.assert_array_equal(blazarr.open(blazarr.storage.FsspecStore(other, path=""))["v"][:], VALUES)
    assert mine.references["v/0.0"] == b"mine"
