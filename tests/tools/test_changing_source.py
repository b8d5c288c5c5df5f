"""`copy` and `verify` on a store without versions, while a writer replaces what they are reading."""

import numpy as np
import pytest

import blazarr
from blazarr.engine import objects, tuning
from blazarr.errors import StorageError
from blazarr.tools import contents, copy, verify
from tests.support.stores import FarAdapter, NearAdapter

OLD = np.arange(1, 65, dtype="i4").reshape(8, 8)
stores = pytest.mark.parametrize("store_type", [NearAdapter, FarAdapter])


@pytest.fixture(autouse=True)
def _small_pieces_and_no_pauses(monkeypatch):
    for name in ("SLAB_BYTES", "REMOTE_SLAB_BYTES"):
        monkeypatch.setattr(tuning, name, 64)
    monkeypatch.setattr(objects, "_FIRST_PAUSE_SECONDS", 0)


def rivalled(store_type, monkeypatch, times, shards):
    """An array whose one object becomes `-OLD` just after each of so many answers to a first request."""
    layout = {"chunks": (4, 8) if shards else OLD.shape, "shards": shards, "compressors": None}
    array, new = blazarr.create_array(store := store_type(), data=OLD, **layout), {}
    blazarr.create_array(new, data=-OLD, **layout)
    left, open_object = iter(range(times)), store.open

    def open_and_replace(key, version=None):
        reader = open_object(key, version)
        if key == "c/0/0" and reader.size and next(left, None) is not None:
            store._set(key, new[key])
        return reader

    monkeypatch.setattr(store, "open", open_and_replace)
    return array


@stores
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("shards", "new_shards"), [(None, None), ((8, 8), (8, 8)), ((8, 8), None), ((8, 8), (16, 8))], ids=str
)
def test_a_copy_reads_the_object_again(store_type, monkeypatch, shards, new_shards, large):
    if large:
        monkeypatch.setattr(contents, "_LARGE_SHARD_BYTES", 1)
    copy(rivalled(store_type, monkeypatch, 3, shards), target := {}, shards=new_shards)
    np.testing.assert_array_equal(blazarr.open_array(target)[...], -OLD)


@stores
def test_verify_reads_the_object_again(store_type, monkeypatch):
    report = verify(rivalled(store_type, monkeypatch, 3, (8, 8)))
    assert (report["ok"], report["objects"]) == (True, 1)


@pytest.mark.parametrize("tool", [verify, lambda array: copy(array, {})], ids=["verify", "copy"])
def test_an_object_that_keeps_changing_is_named(monkeypatch, tool):
    with pytest.raises(StorageError, match="c/0/0 changed its size or version during each of 8 reads"):
        tool(rivalled(FarAdapter, monkeypatch, 99, (8, 8)))


@stores
def test_the_size_of_an_object_is_one_answer(store_type, monkeypatch):
    """Where only reading tells the size, a write between the two questions must not fail the caller."""
    store, held = store_type(), []
    store._set("key", b"abc")
    monkeypatch.setattr(store, "_size", lambda key: None)
    monkeypatch.setattr(store, "_changing", lambda key: Held(held))
    monkeypatch.setattr(store, "_read", lambda key, span: held.append("read") or b"abc")
    assert store.open("key").size == 3
    assert held == ["locked", "read", "unlocked"]


class Held:
    def __init__(self, events):
        self.events = events

    def __enter__(self):
        self.events.append("locked")

    def __exit__(self, *exception):
        self.events.append("unlocked")
