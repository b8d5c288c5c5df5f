import pickle
import warnings

import fsspec
import numpy as np
import pytest

import blazarr
from blazarr.config import Settings
from blazarr.errors import ReadOnlyError, ZarrUserWarning
from blazarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, StorePath, ZipStore
from blazarr.storage.locks import lock_named
from blazarr.storage.resolve import resolve
from tests.support.processes import fork

SETTINGS = Settings()


def test_spellings_of_a_directory(tmp_path):
    folder = tmp_path / "a b"
    for spelling in (
        folder,
        str(folder),
        f"{folder}/",
        folder.as_uri(),
        f"file://{folder}",
        LocalStore(folder),
    ):
        assert resolve(spelling, "/x/y/", mode="a") == StorePath(LocalStore(folder), "x/y")
    assert not folder.exists()


def test_zip_paths(tmp_path):
    (tmp_path / "folder.zip").mkdir()
    assert type(resolve(tmp_path / "folder.zip", mode="a").store) is LocalStore
    with resolve(tmp_path / "x.ZIP", mode="w").store as store:
        store.put("a/b", [b"1"], SETTINGS)
    assert resolve(f"{tmp_path}/x.ZIP/a", "b", mode="r") == StorePath(ZipStore(tmp_path / "x.ZIP"), "a/b")


def test_an_ozx_file_is_a_zip_but_a_new_one_is_a_folder(tmp_path):
    blazarr.create_array(tmp_path / "a.zip", name="image", data=[1, 2]).store.close()
    path = (tmp_path / "a.zip").rename(tmp_path / "a.ozx")
    assert blazarr.open(path, mode="r")["image"][:].tolist() == [1, 2]
    assert blazarr.load(path / "image").tolist() == [1, 2]
    assert type(resolve(tmp_path / "b.ozx", mode="a").store) is LocalStore


def test_store_paths_join_and_pickle(tmp_path):
    place = resolve(StorePath(LocalStore(tmp_path), "a"), "b", mode="r") / "c"
    assert place.read_only and place.key("zarr.json") == "a/b/c/zarr.json"
    assert str(place) == f"file://{tmp_path}/a/b/c"
    assert pickle.loads(pickle.dumps(place)) == place
    with pytest.raises(ValueError, match=r"\.\."):
        place / "../x"


def test_refusals(tmp_path):
    for wrong in (3, b"path", ["a"], object()):
        with pytest.raises(TypeError, match="a store must be"):
            resolve(wrong, mode="r")
    with pytest.raises(TypeError, match="storage_options"):
        resolve(tmp_path, mode="r", storage_options={"anon": True})
    with pytest.raises(ValueError, match="mode"):
        resolve(tmp_path, mode="rw")
    with pytest.raises(ReadOnlyError):
        resolve(LocalStore(tmp_path, read_only=True), mode="w")
    for kind in (LocalStore, MemoryStore, ZipStore, ObjectStore, FsspecStore):
        with pytest.raises(TypeError, match="int"):
            kind(3)


def test_other_libraries_local_stores_get_the_lock_protocol(tmp_path):
    zarr, fsspec, obstore = map(pytest.importorskip, ("zarr", "fsspec", "obstore.store"))
    theirs = zarr.storage.LocalStore(tmp_path)
    for source in (theirs, fsspec.get_mapper(str(tmp_path)), obstore.LocalStore(tmp_path)):
        assert resolve(source, mode="a").store == LocalStore(tmp_path)
    place = resolve(zarr.storage.StorePath(theirs, "a"), "b", mode="r")
    assert place.path == "a/b" and place.store.origin is theirs


def test_a_upath():
    path = pytest.importorskip("upath").UPath("memory://upath/x")
    resolve(path, mode="a").store.put("k", [b"1"], SETTINGS)
    assert (path / "k").read_bytes() == b"1"


def test_memory_stores_on_one_dict_are_one_store():
    objects = {}
    first, second = MemoryStore(objects), resolve(objects, mode="a").store
    assert first.url() == second.url() != MemoryStore().url()
    assert pickle.loads(pickle.dumps(first)).url() != first.url()
    first.put("k", [b"1"], SETTINGS)
    versions = [first.open("k").version, second.open("k").version]
    objects["k"] = b"2"
    assert versions[0] == versions[1] != first.open("k").version


def test_thread_locks_are_free_in_a_forked_child():
    store = MemoryStore({"k": b"1"})
    with store.begin("k", SETTINGS) as writer, writer.previous(), lock_named(MemoryStore):
        fork(lambda: store.with_read_only(False).put("k", [b"2"], SETTINGS))()


@pytest.mark.parametrize(
    ("path", "cause"), [("a//b", "two slashes"), ("a/../b", "'..'"), ("a\tb", "control")]
)
def test_a_path_that_a_bucket_cannot_have_is_named(path, cause):
    options = {"key": "testing", "secret": "testing123", "endpoint_url": "http://127.0.0.1:9"}
    with pytest.raises(ValueError, match=f"'a.*b' in the bucket 'data' has .*{cause}"):
        resolve(f"s3://data/{path}", mode="r", storage_options=options)


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": None, "client_kwargs": {"verify": None}},
        {"timeout": np.float32(3), "retries": 2, "max_concurrency": 4},
        {"config_kwargs": {"request_checksum_calculation": "when_required", "tcp_keepalive": True}},
    ],
)
def test_options_that_s3fs_users_pass(options):
    keys = {"key": "testing", "secret": "testing123", "endpoint_url": "http://127.0.0.1:9"}
    assert isinstance(resolve("s3://data", mode="r", storage_options=keys | options).store, ObjectStore)


def test_http_options_are_numbers_or_none():
    resolve("http://127.0.0.1:9", mode="r", storage_options={"timeout": None, "client_kwargs": None})
    with pytest.raises(ValueError, match="'timeout' must be a positive number, not '5s'"):
        resolve("http://127.0.0.1:9", mode="r", storage_options={"timeout": "5s"})


def test_a_new_place_in_a_folder_whose_name_looks_quoted(tmp_path):
    (tmp_path / "run%201").mkdir()
    assert resolve(f"file://{tmp_path}/run%201/a", mode="a").store.root == tmp_path / "run%201/a"
    (tmp_path / "run 1/a").mkdir(parents=True)
    assert resolve(f"file://{tmp_path}/run%201/a", mode="a").store.root == tmp_path / "run 1/a"


def test_two_colons_in_a_file_url_are_part_of_the_name(tmp_path):
    blazarr.create_array(tmp_path / "run", data=[1])
    blazarr.create_array(f"file://{tmp_path}/run::2", data=[2], overwrite=True)
    assert [blazarr.load(tmp_path / name)[0] for name in ("run", "run::2")] == [1, 2]


def test_urls_that_differ_only_in_their_queries_are_two_arrays(tmp_path):
    urls, config = [f"memory://{tmp_path.name}/a?t={n}" for n in (1, 2)], {"chunk_cache_bytes": 1 << 20}
    first, second = (blazarr.create_array(url, data=[int(url[-1])], config=config) for url in urls)
    assert (first[0], second[0]) == (1, 2) and first != second and "t=1" not in repr(first)


def test_an_archive_of_fsspec_stays_the_same_file_after_chdir(tmp_path, monkeypatch):
    opened = []
    for number in (1, 2):
        blazarr.create_array(tmp_path / str(number) / "a.zip", data=[number]).store.close()
        monkeypatch.chdir(tmp_path / str(number))
        opened.append(blazarr.open(fsspec.filesystem("zip", fo="a.zip").get_mapper(""), mode="r"))
    assert [pickle.loads(pickle.dumps(each))[0] for each in opened] == [1, 2] and opened[0] != opened[1]


def test_a_zip_that_has_gone_does_not_read_as_the_fill_value(tmp_path):
    blazarr.create_array(path := tmp_path / "a.zip", data=[1] * 40, chunks=(1,)).store.close()
    pickled = pickle.dumps(blazarr.open(path, mode="r"))
    path.unlink()
    for key in (0, ...):
        with pytest.raises(FileNotFoundError, match=r"a\.zip is not there"):
            pickle.loads(pickled)[key]
    with pytest.raises(blazarr.errors.NodeNotFoundError):
        blazarr.open_array(pickle.loads(pickled).store, mode="r")


class CloudPath:
    """As cloudpathlib's, whose local path is only a cache."""

    def __init__(self, cache):
        self.cache = cache

    def __str__(self):
        return f"s3://bucket/{self.cache.name}"

    def __fspath__(self):
        return str(self.cache)


@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_the_cache_of_a_cloud_path_is_not_written_to(tmp_path, name):
    for use in (blazarr.open_group, LocalStore, lambda path: ZipStore(path, mode="w")):
        with pytest.raises(TypeError, match="CloudPath. is not a local path"):
            use(CloudPath(tmp_path / name))
    assert not any(tmp_path.iterdir())


def test_a_zip_that_a_cloud_path_downloads_is_only_read(tmp_path):
    blazarr.save(tmp_path / "a.zip", np.arange(3))
    array = blazarr.open(CloudPath(tmp_path / "a.zip"))
    assert array[:].tolist() == [0, 1, 2] and array.read_only


@pytest.mark.parametrize("place", [lambda store: store, StorePath], ids=["store", "path"])
def test_methods_written_for_zarr_pythons_store_are_not_passed_over_in_silence(tmp_path, place):
    class Logged(MemoryStore):
        async def set(self, key, value): ...

        async def list_dir(self, prefix):
            yield prefix

    class Guarded(LocalStore):
        async def delete(self, key): ...

    class Helpful(MemoryStore):
        async def upload(self): ...

    with pytest.warns(ZarrUserWarning, match="never calls set, list_dir of the store Logged"):
        assert blazarr.create_array(place(Logged()), data=np.arange(3))[2] == 2
    with pytest.raises(TypeError, match="Guarded replaces blazarr's private delete"):
        blazarr.create_array(place(Guarded(tmp_path)), data=np.arange(3))
    assert not any(tmp_path.iterdir())
    with warnings.catch_warnings(action="error"):
        assert blazarr.create_array(place(Helpful()), data=np.arange(3))[2] == 2
