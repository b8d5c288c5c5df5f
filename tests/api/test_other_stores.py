"""The same API over real servers, zip files and icechunk."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from tests.support.http import FileServer
from tests.support.s3 import s3  # noqa: F401

formats = pytest.mark.parametrize("zarr_format", [2, 3])


def exercise(root):
    z = root.create_array("g/a", data=np.array([1, 2]), chunks=3)
    z.append([3, 4, 5])
    z.resize(4).resize(5).attrs["k"] = 1
    root["b"] = root["c"] = z
    root["b"] = root["b"]
    del root["c"]


def check(root):
    assert sorted(path for path, _ in root.members(None)) == ["b", "g", "g/a"]
    for path in ("b", "g/a"):
        assert root[path][:].tolist() == [1, 2, 3, 4, 0] and root[path].attrs == {"k": 1}


@formats
def test_a_web_server_is_asked_once_for_a_consolidated_hierarchy(tmp_path, zarr_format):
    exercise(blazarr.open_group(tmp_path, zarr_format=zarr_format))
    blazarr.consolidate_metadata(tmp_path)
    with FileServer(tmp_path) as server:
        root = blazarr.open(server.url)
        assert root.read_only and "(5,) int64" in root._repr_html_() and root["g"]["a"].attrs == {"k": 1}
        assert len(server.requests) == 5
        check(root)
        with pytest.raises(FileNotFoundError):
            blazarr.open(server.url, path="absent")


@formats
def test_zip(tmp_path, zarr_format):
    for _ in range(2):
        root = blazarr.open_group(tmp_path / "data.zip", mode="w", zarr_format=zarr_format)
        exercise(root)
        root.store.close()
    check(blazarr.open(tmp_path / "data.zip", mode="r"))


def test_icechunk():
    icechunk = pytest.importorskip("icechunk")
    repository = icechunk.Repository.create(icechunk.in_memory_storage())
    with repository.transaction("main", message="fill") as store:
        exercise(blazarr.open_group(store))
        with pytest.raises(TypeError, match="consolidated"):
            blazarr.consolidate_metadata(store)
    check(blazarr.open(repository.readonly_session("main").store))


@formats
def test_s3(s3, zarr_format):  # noqa: F811
    root = blazarr.open_group(s3.url, zarr_format=zarr_format, storage_options=s3.options)
    exercise(blazarr.consolidate_metadata(root.store_path))
    for use_consolidated in (True, False):
        check(blazarr.open_group(root.store_path, use_consolidated=use_consolidated))


def test_racing_changes_on_s3(s3):  # noqa: F811
    if not s3.atomic:
        pytest.skip("this S3 server's conditional puts are not atomic")
    root = blazarr.open_group(s3.url, storage_options=s3.options)
    root = blazarr.consolidate_metadata(root.store_path)

    def work(worker):
        log = root.require_group("g").require_array("log", shape=1, dtype="i4")
        for i in range(3):
            log.attrs[f"{worker}-{i}"] = i

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert len(blazarr.open_consolidated(root.store_path)["g/log"].attrs) == 9
