import copy
import gc
import gzip
import io
import os
import pickle
import random
import threading
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import blazarr
from blazarr import tools
from blazarr.config import Settings
from blazarr.errors import BaseZarrError, CorruptChunkError, StorageError
from blazarr.storage import ZipStore, files
from tests.guarantees.helpers import run_python
from tests.support.chains import flip
from tests.support.memory import traced
from tests.support.processes import fork, output_of, python
from tests.support.stores import ZIP_METHODS

SETTINGS = Settings()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.zip"


def make(target, entries, method=zipfile.ZIP_STORED):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(target, "w", method) as archive:
        for name, data in entries:
            archive.writestr(name, data)


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return sorted((name, archive.read(name)) for name in archive.namelist())


@pytest.mark.parametrize("method", ZIP_METHODS)
def test_data_descriptors_duplicates_and_names_that_lead_outside(path, method):
    class Pipe(io.BytesIO):
        def seek(self, *arguments):
            raise OSError

    pipe = Pipe()
    outside = [("../up", b"x"), ("a/../../up", b"x"), ("a\\..\\..\\up", b"x")]
    make(pipe, [("a/", b""), ("a/k", b"old"), ("a/k", b"new" * 999), ("./b", b"1"), *outside], method)
    path.write_bytes(b"a prefix, as of a self-extracting file" + pipe.getvalue())
    assert zipfile.ZipFile(path).getinfo("a/k").flag_bits & 8
    for store in (ZipStore(path), ZipStore(io.BytesIO(pipe.getvalue()))):
        assert dict(store.walk("")) == {"a/k": 2997, "b": 1}
        assert store.get("a/k") == b"new" * 999


def test_a_zip_of_a_folder_opens_with_or_without_the_folder(path):
    objects = {}
    blazarr.open_group(objects).create_array("v", data=np.arange(4))
    make(
        path,
        [
            ("__MACOSX/x", b""),
            ("META-INF/MANIFEST.MF", b""),
            *((f"top.zarr/{key}", data) for key, data in objects.items()),
        ],
    )
    for node in (blazarr.open(path, mode="r")["v"], blazarr.open(path, path="top.zarr/v", mode="r")):
        assert node[:].tolist() == [0, 1, 2, 3]


def test_a_bomb_is_inflated_only_as_far_as_it_is_read(path):
    make(path, [("k", bytes(50 << 20))], zipfile.ZIP_DEFLATED)
    store = ZipStore(path)
    with traced() as memory:
        data = store.get("k", 100)
    assert data == bytes(101) and memory.peak < 4 << 20


@pytest.mark.parametrize("method", ZIP_METHODS[:2])
def test_damage_gives_an_error_or_the_right_bytes(tmp_path, method):
    rng, good = random.Random(0), io.BytesIO()
    data = rng.randbytes(60)
    make(good, [("k", data)], method)
    errors = 0
    for position in range(len(good.getvalue())):
        damaged = bytearray(good.getvalue())
        damaged[position] ^= 1 << rng.randrange(8)
        (tmp_path / f"{position}.zip").write_bytes(damaged)
        try:
            assert ZipStore(tmp_path / f"{position}.zip").get("k", 1000) in (data, None)
        except (CorruptChunkError, StorageError):
            errors += 1
    assert errors > len(data)


def test_rewrites_and_deletes_leave_one_entry_each(path):
    make(path, [("kept", b"0"), ("k", b"1"), ("k", b"2"), ("gone", b"3")])
    with ZipStore(path, mode="a") as store:
        store.put("k", [b"4"], SETTINGS)
        store.put("k", [b"5"], SETTINGS)
        store.delete("gone", SETTINGS)
    assert contents(path) == [("k", b"5"), ("kept", b"0")]
    with ZipStore(path, mode="w") as store:
        store.put("only", [b"6"], SETTINGS)
    assert contents(path) == [("only", b"6")]
    assert os.listdir(path.parent) == ["x.zip"]
    with pytest.raises(FileExistsError):
        ZipStore(path, mode="x")


def test_a_plain_path_needs_no_close(path):
    zarr = pytest.importorskip("zarr")
    z = blazarr.create_array(path, shape=(6,), chunks=(2,), dtype="u1")
    z[:] = 1
    z[1:4] = 0
    assert blazarr.open(path, mode="r")[:].tolist() == [1, 0, 0, 0, 1, 1]
    del z
    gc.collect()
    with zarr.storage.ZipStore(path) as store:
        assert zarr.open_array(store, mode="r")[:].tolist() == [1, 0, 0, 0, 1, 1]


def test_changes_are_saved_at_exit(path):
    code = "import sys, blazarr; z = blazarr.zeros(4, store=sys.argv[1], dtype='u1'); z[:] = 7"
    output_of(python(code, path))
    assert blazarr.open(path, mode="r")[:].tolist() == [7] * 4


def test_failed_calls_destroy_nothing(path, monkeypatch):
    make(path, [("k", b"1")])
    with suppress(ValueError, TypeError), ZipStore(path, mode="w") as store:
        blazarr.create_array(store, shape=(-1,), dtype="u1")
    assert contents(path) == [("k", b"1")]

    def full_disk(fd):
        raise OSError("no space")

    store = ZipStore(path, mode="a")
    store.put("k", [b"2"], Settings(durable=True))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(files, "sync", full_disk)
        store.close()
    assert contents(path) == [("k", b"1")]
    store.close()
    assert contents(path) == [("k", b"2")]


def test_a_file_that_is_not_a_zip_is_named_and_kept(path):
    path.write_bytes(b"something else")
    with pytest.raises(StorageError, match="x.zip is not a readable zip"):
        blazarr.open(path, mode="w", shape=(1,), dtype="u1")
    assert path.read_bytes() == b"something else"


def test_a_deleted_zip_stays_deleted(path):
    old = blazarr.array([1, 2], store=path)
    path.unlink()
    assert blazarr.array([3], store=path)[:].tolist() == [3]
    path.unlink()
    old.store.close()
    assert os.listdir(path.parent) == []


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be moved there")
def test_changes_to_a_zip_that_was_moved_are_not_lost_in_silence(path):
    array = blazarr.array([1, 2], store=path)
    path.rename(path.with_name("y.zip"))
    with pytest.raises(StorageError, match=r"moved .*x\.zip, so the changes"):
        array.store.close()


def test_what_exit_handlers_write_is_saved(tmp_path):
    program = """
        import atexit, os, sys
        os.chdir(sys.argv[1])
        atexit.register(lambda: blazarr.array([1, 2], store="late.zip") and None)
        import blazarr
        options = {"shape": (0,), "dtype": "i1", "chunks": (9,)}
        blazarr.create_array({}, **options).writer().close()
        writer = blazarr.create_array("open.zip", **options).writer()
        writer.append([1, 2])
    """
    output_of(python(program, tmp_path))
    assert (
        blazarr.load(tmp_path / "late.zip").tolist() == blazarr.load(tmp_path / "open.zip").tolist() == [1, 2]
    )


def test_a_closed_writer_does_not_keep_a_zip_unsaved(path):
    gc.disable()
    try:
        with blazarr.create_array(path, shape=(0,), dtype="i1", chunks=(9,)).writer() as writer:
            writer.append([1, 2])
        del writer
        with zipfile.ZipFile(path) as saved:
            assert "c/0" in saved.namelist()
    finally:
        gc.enable()


def test_other_processes_may_read_but_not_write(path):
    make(path, [("k", b"1")])
    with ZipStore(path, mode="a") as store:
        store.put("k", [b"2"], SETTINGS)

        def child():
            assert store.get("k") == b"2"
            with pytest.raises(StorageError, match="only by the process that opened it"):
                store.put("k", [b"3"], SETTINGS)
            with pytest.raises(StorageError, match="another process is writing"):
                ZipStore(path, mode="a").put("k", [b"3"], SETTINGS)
            store.close()

        fork(child)()
    assert contents(path) == [("k", b"2")]


@pytest.mark.skipif(not hasattr(os, "pread"), reason="there is no pread here, and no fork")
@pytest.mark.parametrize(("mode", "buffering"), [("rb", 0), ("rb", -1), ("r+b", -1)])
def test_an_open_file_is_read_without_the_position_that_forks_share(path, mode, buffering):
    data = random.Random(0).randbytes(100_000)
    make(path, [("k", data)])
    with open(path, mode, buffering) as file:
        store = ZipStore(file)
        position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        assert store.open("k").read(50_000, 60_000) == data[50_000:60_000]
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == position


def test_a_wrapper_is_not_read_through_its_descriptor(path):
    make(plain := io.BytesIO(), [("k", b"value")])
    path.write_bytes(gzip.compress(plain.getvalue()))
    with gzip.open(path) as file:
        assert ZipStore(file).get("k") == b"value"


def test_a_child_forked_while_a_thread_reads_a_file_object():
    reading, forked = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def read(self, *size):
            if threading.current_thread() is reader:
                reading.set()
                forked.wait(60)
            return super().read(*size)

    def child():
        assert store.get("k") == b"value"

    reader = threading.Thread(target=lambda: store.get("k"))
    make(file := Slow(), [("k", b"value")])
    store = ZipStore(file)
    reader.start()
    try:
        assert reading.wait(30)
        fork(child)()
    finally:
        forked.set()
        reader.join()


def test_a_zip_of_a_folder_keeps_its_root_when_nodes_are_added(path):
    objects = {}
    blazarr.open_group(objects).create_array("a", data=[1])
    make(path, [(f"top.zarr/{key}", data) for key, data in objects.items()])
    blazarr.open(path).create_array("b", data=[2])
    blazarr.create_array(path, name="c", data=[3])
    blazarr.create_array(path, name="top.zarr/d", data=[4]).store.close()
    assert list(blazarr.open(path, mode="r")) == ["a", "b", "c", "d"]
    assert all(name.startswith("top.zarr/") for name in zipfile.ZipFile(path).namelist())


def test_a_change_keeps_the_comment_and_the_permissions(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = b"by whom, and when"
    path.chmod(0o600)
    blazarr.open_group(path).store.close()
    assert zipfile.ZipFile(path).comment == b"by whom, and when"
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_large_uncompressed_chunk_is_read_a_little_at_a_time(path):
    values = np.arange(16 << 20, dtype="u4")
    with ZipStore(path, mode="w") as store:
        blazarr.create_array(store, data=values, chunks=values.shape, compressors=None)
    with ZipStore(path, mode="r") as store:
        array = blazarr.open_array(store, mode="r").with_config({"max_workers": 1})
        with traced() as memory:
            found = array[:]
    assert np.array_equal(found, values) and memory.peak < 1.15 * values.nbytes


def test_opening_a_replaced_zip_does_not_hide_that_changes_were_lost(path):
    store = ZipStore(path, mode="w")
    z = blazarr.create_array(store, shape=8, chunks=4, dtype="i4")
    z[:4] = 7
    os.utime(path, (1, 1))
    blazarr.open(path, mode="r")
    z[4:] = 7
    with pytest.raises(StorageError, match="the changes to it were not saved"):
        store.close()
    assert blazarr.open(path, mode="r")[:].tolist() == [0] * 4 + [7] * 4


def test_each_entry_keeps_the_compression_of_the_store_that_wrote_it(path):
    with ZipStore(path, mode="w", compression=zipfile.ZIP_DEFLATED) as store:
        blazarr.create_array(store, data=np.ones(1000), compressors=None)
        blazarr.open(path).attrs["x"] = 1
    with zipfile.ZipFile(path) as saved:
        methods = {info.filename: info.compress_type for info in saved.infolist()}
    assert methods == {"c/0": zipfile.ZIP_DEFLATED, "zarr.json": zipfile.ZIP_STORED}


def test_listing_a_folder_looks_only_at_its_own_entries_and_follows_changes(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ["a0/x", "a/b/y", "a.1/x", "a/x", "a", "b/x", "a/\u00e9", "a b/x"]:
            archive.writestr(name, name)
    store = ZipStore(tmp_path / "a.zip", mode="a")
    assert store._archive.keys_near("a") == ["a/b/y", "a/x", "a/\u00e9"]
    assert dict(store.walk("a")) == {"b/y": 5, "x": 3, "\u00e9": 4}
    store.put("a/new", [b"1"], SETTINGS)
    store.delete("a/x", SETTINGS)
    assert sorted(store.children("a")) == ["b", "new", "\u00e9"]
    store.flush()
    assert sorted(store.children("a")) == ["b", "new", "\u00e9"]


def test_collecting_a_dropped_store_does_not_cut_into_the_save_at_exit(tmp_path):
    code = """
        import gc, sys, numpy, blazarr
        from blazarr.storage.zip_archive import Archive

        gc.disable()
        cycle = [blazarr.storage.ZipStore(sys.argv[1], mode="w")]
        cycle.append(cycle)
        blazarr.create_array(cycle[0], data=numpy.arange(6), chunks=(2,))
        del cycle
        copy = Archive._copy
        Archive._copy = lambda *arguments: (gc.collect(), copy(*arguments))
    """
    done = run_python(code, tmp_path / "a.zip")
    assert (done.returncode, done.stderr) == (0, "")
    assert blazarr.open(tmp_path / "a.zip")[:].tolist() == list(range(6))


def objects_of(data, **layout):
    objects = {}
    blazarr.create_array(objects, data=data, compressors=None, **layout)
    return objects


def test_an_overwrite_drops_what_another_process_wrote(path):
    group = blazarr.open_group(path)
    group.create_array("a", shape=(8,), chunks=(2,), dtype="i1")
    group.store.flush()
    assert not group["a"][:].any()
    run_python(f"import blazarr; blazarr.open({str(path)!r})['a'][:] = 7")
    assert not group.create_array("a", shape=(8,), chunks=(2,), dtype="i1", overwrite=True)[:].any()


def test_mode_x_spares_a_zip_that_appears_later(path):
    store = ZipStore(path, mode="x")
    make(path, [("theirs", b"1")])
    with pytest.raises(FileExistsError, match="mode is 'x'"):
        blazarr.create_array(store, data=np.arange(4))
    store.close()
    assert contents(path) == [("theirs", b"1")]


@pytest.mark.parametrize("shards", [None, (8,)])
def test_a_zip_that_is_rewritten_in_place_is_not_misread(path, shards):
    make(path, objects_of(np.arange(8), chunks=(2,), shards=shards).items())
    array = blazarr.open(path, mode="r")
    assert array[:].tolist() == list(range(8))
    make(path, objects_of(np.arange(8) + 100, chunks=(2,), shards=shards).items())
    for key in (0, ...):
        with pytest.raises(CorruptChunkError, match="rewritten since it was opened"):
            array[key]


def test_damage_to_the_central_directory_is_found(tmp_path):
    data, good = np.arange(1, 7, dtype="u1"), io.BytesIO()
    make(good, sorted(objects_of(data, chunks=(2,)).items(), reverse=True))
    whole = good.getvalue()
    harmless = 0
    for position in range(whole.index(b"PK\x01\x02"), len(whole)):
        for mask in (0x01, 0x40, 0x80):
            (path := tmp_path / f"{position}-{mask}.zip").write_bytes(flip(whole, position, mask))
            with suppress(BaseZarrError, OSError):
                if tools.verify(path)["ok"]:
                    assert blazarr.open(path, mode="r")[:].tolist() == data.tolist(), (position, mask)
                    harmless += 1
    assert harmless


@pytest.mark.parametrize("key", ["c/1", "c"])
def test_a_link_is_refused_and_kept(path, key):
    link = zipfile.ZipInfo(key)
    link.external_attr = 0o120777 << 16
    objects = objects_of(np.ones(3, "u1"), chunks=(1,))
    make(path, [*(item for item in objects.items() if not item[0].startswith(key)), (link, b"0")])
    array = blazarr.open(path)
    array.attrs["saved"] = True
    array.store.flush()
    for selection in (1, ...):
        with pytest.raises(StorageError, match=f"{key} is a symbolic link"):
            array[selection]
    assert not tools.verify(path)["ok"]
    array.store.delete(key, SETTINGS)
    assert array[1] == 0


def test_a_name_that_no_zip_can_hold_is_refused_at_once(path):
    with ZipStore(path, mode="w") as store:
        store.put("k", [b"1"], SETTINGS)
        with pytest.raises(ValueError, match="UTF-8"):
            store.put("bad\udcff", [b"2"], SETTINGS)
    assert contents(path) == [("k", b"1")]


def test_other_links_are_in_nobodys_way(path):
    objects = {}
    blazarr.open_group(objects).create_array("a", data=np.arange(3))
    links = [zipfile.ZipInfo(name) for name in ("a/README", "latest")]
    for link in links:
        link.external_attr = 0o120777 << 16
    make(path, [*objects.items(), *((link, b"a") for link in links)])
    assert tools.verify(path)["ok"]
    assert blazarr.open(path).create_array("latest", shape=(2,), dtype="i1", overwrite=True)[0] == 0


def test_verify_of_one_node_passes_over_the_entries_of_others(path):
    with ZipStore(path, mode="w") as store:
        for name in ("good", "bad"):
            blazarr.create_array(store, name=name, data=np.arange(3))
    path.write_bytes(path.read_bytes().replace(b"bad/c/0", b"bad/c/1", 1))
    assert tools.verify(path / "good")["ok"]
    assert [each["key"] for each in tools.verify(path / "bad")["damaged"]] == ["c/0"]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda store: pickle.loads(pickle.dumps(store))])
def test_a_store_and_its_copy_empty_the_zip_only_once(path, clone):
    make(path, [("old", b"0")])
    store = ZipStore(path, mode="w")
    with store, clone(store) as twin:
        twin.put("first", [b"1"], SETTINGS)
        store.put("second", [b"2"], SETTINGS)
    assert contents(path) == [("first", b"1"), ("second", b"2")]
