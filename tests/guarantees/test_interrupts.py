"""Ctrl-C in an interactive session, which keeps the traceback and all that it refers to."""

import contextlib
import itertools
import threading

import numpy as np
import obstore.store
import pytest
import zarr

import blazarr
from blazarr import locking
from blazarr.config import Settings
from blazarr.engine import objects
from blazarr.nodes import node
from blazarr.storage import adapter, base, file_lock, filesystems, local_writer, locks, object_store
from tests.guarantees.helpers import interrupted_at, posix_only

pytestmark = posix_only
LOCKING = [adapter, base, contextlib, file_lock, filesystems, local_writer, locking, locks, node, objects]
STORES = {
    "directory": lambda folder: folder,
    "without file locks": lambda folder: folder,
    "memory": lambda folder: blazarr.storage.MemoryStore(),
    "zip": lambda folder: blazarr.storage.ZipStore(folder / "a.zip", mode="w"),
    "fsspec": lambda folder: f"memory://{folder.name}",
    "zarr-python": lambda folder: zarr.storage.MemoryStore(),
}
CHANGES = {
    "part of a chunk": lambda array: array.__setitem__((0, 0), 3),
    "whole chunks": lambda array: array.__setitem__(..., [1, 2, 3, 4]),
    "attributes": lambda array: array.attrs.update(a=1),
    "no change of shape": lambda array: array.resize(array.shape),
}


def assert_no_interruption_blocks_another_thread(change, modules):
    for number in itertools.count():
        try:
            with interrupted_at(number, modules):
                change()
        except KeyboardInterrupt:
            done = threading.Event()
            threading.Thread(target=lambda: (change(), done.set()), daemon=True).start()  # noqa: B023
            assert done.wait(20), "a lock is still held"
        else:
            break
    assert number > 10


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("store", STORES)
def test_no_lock_stays_held(tmp_path, store, change):
    options = {"chunks": (2, 4), "config": {"file_locks": store != "without file locks"}}
    array = blazarr.create_array(STORES[store](tmp_path), data=np.ones((4, 4), "u1"), **options)
    assert_no_interruption_blocks_another_thread(lambda: CHANGES[change](array), LOCKING)


@pytest.mark.parametrize("how", ["put", "update"])
def test_no_lock_on_an_object_in_a_bucket_stays_held(how):
    bucket = blazarr.storage.ObjectStore(obstore.store.MemoryStore())

    def change():
        if how == "put":
            bucket.put("key", [b"new"], Settings())
        else:
            objects.update_object(bucket, "key", Settings(), lambda _: b"new")

    assert_no_interruption_blocks_another_thread(change, [locking, locks, object_store])
