"""Mappings other than dicts, and filesystems whose data is in the object itself."""

import asyncio
import dbm.dumb
import shelve
import time
from collections import ChainMap, UserDict

import numpy as np
import pytest

import blazarr
from blazarr.errors import StorageError
from blazarr.storage import FsspecStore
from tests.support.http import FileServer
from tests.support.memory import traced

asyn = pytest.importorskip("fsspec.asyn")
reference = pytest.importorskip("fsspec.implementations.reference")

VALUES = np.random.default_rng(0).random((16, 1 << 16))
LAYOUT = {"chunks": (1, 1 << 16), "compressors": None}


class Files(asyn.AsyncFileSystem):
    cachable = False

    def __init__(self, **options):
        super().__init__(**options)
        self.files = {}

    async def _cat_file(self, path, start=None, end=None):
        await self._info(path)
        return self.files[path][start:end]

    async def _pipe_file(self, path, value):
        self.files[path] = value

    async def _info(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(self.files[path])}

    async def _find(self, path, **options):
        return {name: await self._info(name) for name in self.files if name.startswith(path)}

    async def _ls(self, path, **options):
        return list((await self._find(path)).values())


@pytest.mark.parametrize("cachable", [False, True])
def test_an_asynchronous_filesystem_gets_the_writes_and_shows_its_own(cachable):
    fs = type("Mine", (Files,), {"cachable": cachable})(asynchronous=True)
    array = blazarr.create_array(FsspecStore(fs, path="a"), data=np.uint8([1, 2]), compressors=None)
    assert fs.files["a/c/0"] == b"\1\2"
    fs.files["a/c/0"] = b"\3\4"
    assert array[:].tolist() == [3, 4]


@pytest.mark.parametrize("make", [Files, lambda: reference.ReferenceFileSystem({}, skip_instance_cache=True)])
def test_two_that_began_empty_are_two_places(make):
    first, second = make(), make()
    cached = {"chunk_cache_bytes": 1 << 20}
    arrays = [
        blazarr.create_array(FsspecStore(fs, path="a"), data=[n], config=cached)
        for n, fs in enumerate([first, second], 1)
    ]
    assert [array[0] for array in arrays] == [1, 2]
    assert arrays[0].__dask_tokenize__() != arrays[1].__dask_tokenize__()
    blazarr.open_array(FsspecStore(first, path="a"))[0] = 3
    assert arrays[0][0] == 3


def test_a_shelf_serves_one_thread_at_a_time():
    inside, most = [], []

    def alone(method):
        def call(*arguments):
            inside.append(None)
            time.sleep(0.002)
            most.append(len(inside))
            inside.pop()
            return method(*arguments)

        return call

    class Fragile(UserDict):
        __getitem__, __setitem__ = alone(UserDict.__getitem__), alone(UserDict.__setitem__)

    array = blazarr.create_array(shelve.Shelf(Fragile()), data=VALUES, config={"max_workers": 4}, **LAYOUT)
    np.testing.assert_array_equal(array[:], VALUES)
    assert max(most) == 1


def test_a_database_is_listed_and_not_kept_in_memory(tmp_path):
    with dbm.dumb.open(str(tmp_path / "db")) as database:
        group = blazarr.open_group(database)
        array = group.create_array("a", data=VALUES, **LAYOUT)
        assert list(group) == ["a"]
        with traced() as memory:
            for row in range(len(VALUES)):
                assert array[row, 0] == VALUES[row, 0]
        assert memory.peak < VALUES.nbytes / 4


def test_a_shelf_on_one_thread(tmp_path):
    with shelve.open(tmp_path / "shelf") as shelf:
        array = blazarr.create_array(shelf, data=VALUES, config={"max_workers": 1}, **LAYOUT)
        np.testing.assert_array_equal(array[:], VALUES)


def test_a_subclass_of_a_client_is_not_tied_to_another_loop(tmp_path):
    pytest.importorskip("aiohttp")
    from fsspec.implementations.http import HTTPFileSystem

    class Mine(HTTPFileSystem):
        pass

    async def read(url):
        async with await (fs := Mine(asynchronous=True)).set_session():
            values = blazarr.open_array(FsspecStore(fs, path=url), mode="r")[:]
            return values.tolist(), await fs._cat_file(f"{url}/c/0")

    blazarr.create_array(tmp_path, data=np.uint8([1, 2]), compressors=None)
    with FileServer(tmp_path) as server:
        assert asyncio.run(read(server.url)) == ([1, 2], b"\1\2")


def test_a_delete_that_does_not_take_is_an_error():
    blazarr.create_array(base := {}, data=np.arange(1, 5), chunks=(2,))
    with pytest.raises(StorageError, match="c/0: the mapping still holds it"):
        blazarr.open_array(ChainMap({}, base))[:2] = 0


def test_an_hdf5_group_is_not_written_to():
    group = type("Group", (UserDict,), {"create_dataset": None})()
    with pytest.raises(TypeError, match="HDF5"):
        blazarr.open(group)
    assert not group
