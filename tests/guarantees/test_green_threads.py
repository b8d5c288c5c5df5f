"""Under gevent, where any wait that it cannot see stops the whole process."""

import textwrap

import pytest

from tests.support.processes import output_of, python

pytest.importorskip("gevent")

PATCH = "from gevent import monkey; monkey.patch_all()"
LOAD = "import blazarr, blazarr.nodes.streaming"
SETTING = """
import faulthandler, sys, time
import gevent, numpy as np
faulthandler.dump_traceback_later(60, exit=True)
values = np.random.default_rng(0).integers(1, 1000, (8, 512, 512), dtype="i4")
store = None if sys.argv[1].endswith("memory") else sys.argv[1]
def on_each_plane(function, spawn=gevent.spawn):
    return [task.get() for task in [spawn(function, plane) for plane in range(8)]]
"""


@pytest.fixture(params=[(PATCH, LOAD), (LOAD, PATCH)], ids=["patched first", "loaded first"])
def run(request, tmp_path):
    def run(code, name="a.zarr"):
        return output_of(python("\n".join([*request.param, SETTING, textwrap.dedent(code)]), tmp_path / name))

    return run


@pytest.mark.parametrize("name", ["a.zarr", "a.zip", "memory"])
def test_green_and_real_threads_share_a_shard(run, name):
    code = """
        for spawn in (gevent.spawn, gevent.get_hub().threadpool.spawn):
            layout = {"chunks": (1, 128, 128), "shards": values.shape, "overwrite": True}
            z = blazarr.create_array(store, shape=values.shape, dtype="i4", **layout)
            on_each_plane(lambda plane: z.__setitem__(plane, values[plane]), spawn)
            print(all(on_each_plane(lambda _: np.array_equal(z[:], values), spawn)))
    """
    assert run(code, name).split() == ["True", "True"]


def test_a_write_lets_the_holder_of_its_lock_run(run):
    code = """
        z = blazarr.create_array(store, shape=4, dtype="u1", compressors=None)
        with z.store.begin("c/0", blazarr.config.current()) as holder:
            holder.append([bytes([1, 2, 3, 4])])
            rival = gevent.spawn(z.__setitem__, 0, 9)
            time.sleep(0.05)
            holder.commit()
        rival.get()
        print(z[:].tolist())
    """
    assert run(code) == "[9, 2, 3, 4]"


def test_green_threads_share_a_streaming_writer(run):
    code = """
        z = blazarr.create_array(store, shape=(0, 512, 512), dtype="i4", chunks=(2, 128, 128))
        with z.writer() as writer:
            on_each_plane(lambda plane: (writer.append(values[plane]), writer.flush()))
        print(sorted(map(bytes, z[:])) == sorted(map(bytes, values)))
    """
    assert run(code) == "True"


def test_green_threads_read_over_http(run):
    code = """
        import functools, http.server, threading
        blazarr.create_array(store, data=values, chunks=(1, 256, 256))
        files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=store)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), files, bind_and_activate=False)
        server.request_queue_size = 64
        server.server_bind(), server.server_activate()
        gevent.spawn(server.serve_forever)
        z = blazarr.open_array(f"http://127.0.0.1:{server.server_port}", mode="r")
        print(np.array_equal(on_each_plane(z.__getitem__), values))
    """
    assert run(code) == "True"
