"""A request that fails is an error, or changes nothing in the outcome. It never passes for an absence."""

import collections
import json
import threading

import numpy as np
import pytest

import blazarr
from blazarr import tools
from blazarr.errors import StorageError
from tests.support.http import FileServer
from tests.support.s3 import s3, s3_proxy  # noqa: F401
from tests.support.stores import FarAdapter, Watched

VALUES = np.arange(1, 9).reshape(2, 4)


def hierarchy(kind):
    """In a "nested" one, the array's metadata does not say that its keys are `0/0`."""
    root = blazarr.open_group(objects := {}, zarr_format=3 if "v3" in kind else 2)
    layout = {"chunk_key_encoding": {"name": "v2", "separator": "/"}} if "nested" in kind else {}
    root.create_array("g/a", data=VALUES, chunks=(2, 2), attributes={"unit": "K"}, **layout)
    if "nested" in kind:
        document = json.loads(objects["g/a/.zarray"])
        del document["dimension_separator"]
        objects["g/a/.zarray"] = json.dumps(document).encode()
    if "consolidated" in kind:
        blazarr.consolidate_metadata(objects)
    return objects


def copied(source, **changes):
    skipped = tools.copy(source, objects := {}, **changes)["skipped"]
    return skipped, objects


def array(store):
    return blazarr.open_group(store, mode="r+")["g/a"]


CALLS = {
    "load": lambda store: blazarr.load(store)["g/a"].tolist(),
    "count": lambda store: array(store).nchunks_initialized,
    "info": lambda store: tools.info(store)["members"]["g"]["members"]["a"]["stored_objects"],
    "verify": tools.verify,
    "copy": copied,
    "rechunk": lambda store: copied(store, chunks=(1, 4)),
    "consolidate": lambda store: list(blazarr.consolidate_metadata(store)),
    "create": lambda store: blazarr.open_group(store).create_array("g/new/b", data=VALUES).shape,
    "write": lambda store: array(store).__setitem__(np.s_[1, 1:], 0),
    "append": lambda store: array(store).append(VALUES),
    "resize": lambda store: array(store).resize((1, 3)).resize((2, 4)).shape,
    "delete": lambda store: blazarr.open_group(store).__delitem__("g"),
}


@pytest.mark.parametrize("kind", ["v3", "v3 consolidated", "v2 consolidated", "v2 nested"])
@pytest.mark.parametrize("call", CALLS)
def test_each_request_fails_in_turn(kind, call):
    def run(fault=None):
        objects, counts, lock = hierarchy(kind), collections.Counter(), threading.Lock()

        def on_request(line):
            with lock:
                counts[line] += 1
                if (line, counts[line]) == fault:
                    raise StorageError("the request failed")

        return (CALLS[call](Watched(objects, on_request)), objects), counts

    expected, counts = run()
    raised = 0
    for fault in [(line, number + 1) for line, count in counts.items() for number in range(count)]:
        try:
            assert run(fault)[0] == expected, fault
        except StorageError:
            raised += 1
    assert raised


@pytest.mark.parametrize(("status", "is_listless"), [(400, False), (403, True), (501, True)])
def test_only_some_answers_mean_that_a_bucket_has_no_listing(s3_proxy, status, is_listless):  # noqa: F811
    url, options = s3_proxy.s3.url, s3_proxy.s3.options | {"retry_config": {"max_retries": 0}}
    blazarr.create_array(url, data=VALUES, storage_options=options)
    s3_proxy.fault = lambda request: status if "list-type" in request.path else None
    if is_listless:
        assert tools.info(url, storage_options=options)["stored_objects"] is None
    else:
        with pytest.raises(StorageError, match="cannot list"):
            tools.info(url, storage_options=options)


@pytest.mark.parametrize("error", [NotImplementedError, ConnectionResetError])
def test_only_some_errors_mean_that_an_adapted_store_has_no_listing(error):
    class Listless(FarAdapter):
        def walk(self, prefix):
            def fail():
                raise error

            return self._attempt("list", prefix, fail)

    blazarr.create_array(store := Listless(), data=VALUES)
    if error is NotImplementedError:
        assert tools.verify(store)["objects"] == 1
    else:
        with pytest.raises(StorageError, match="cannot list"):
            tools.verify(store)


def test_a_web_server_behind_obstore_has_no_listing(tmp_path):
    obstore = pytest.importorskip("obstore")
    tools.copy(hierarchy("v3 consolidated"), tmp_path / "site")
    with FileServer(tmp_path / "site") as server:
        source = obstore.store.HTTPStore(
            server.url, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )
        np.testing.assert_array_equal(blazarr.load(copied(source)[1])["g/a"], VALUES)


def test_a_failed_probe_does_not_let_a_copy_delete_its_source_under_another_name():
    objects = hierarchy("v3")

    def on_request(line):
        if line.startswith("read") and "probe" in line:
            raise StorageError("the request failed")

    class Alias(Watched):
        def url(self, key=""):
            return f"alias://{key}"

    with pytest.raises(StorageError, match="the request failed"):
        tools.copy(Alias(objects, on_request), objects, overwrite=True)
    assert objects == hierarchy("v3")
