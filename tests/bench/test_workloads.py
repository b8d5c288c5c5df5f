"""The data, the checks, the cases and the adapters, in this process."""

import itertools
import socket
import threading
import time

import numpy as np
import pytest

import blazarr
from blazarr.bench.entrants import Entrant, find_environments
from blazarr.bench.scratch import open_scratch
from blazarr.bench.suite import drawn, gil, proxy, rows
from blazarr.bench.worker.data import fingerprint, generate, waves
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.libraries import LIBRARIES, Unsupported
from blazarr.bench.worker.tasks import Read, Stream, Write

HERE = find_environments()[0]


@pytest.fixture
def scratch(tmp_path):
    return open_scratch(str(tmp_path))


def adapter(name):
    if reason := Entrant(LIBRARIES[name], HERE).missing():
        pytest.skip(reason)
    return LIBRARIES[name](None, 1)


@pytest.mark.parametrize("shape", [(300_000,), (7, 200_000), (40, 70, 90), (2, 1, 3, 50, 60)])
def test_data_is_summed_waves_plus_integers_below_16(shape):
    grid = np.ogrid[tuple(map(slice, shape))]
    noise = waves(shape, "f4") - sum(400 + 400 * np.sin(i / 100 + axis) for axis, i in enumerate(grid))
    assert np.allclose(noise, noise.round(), atol=0.01)
    assert set(np.unique(noise.round())) == set(range(16))


def test_fingerprint_sees_one_value_and_misplaced_chunks():
    data = waves((1001, 700), "u2")
    changed, last, swapped = data.copy(), data.copy(), data.copy()
    changed[3, 3] += 1
    last[-1, -1] += 1
    swapped[:8, :8], swapped[8:16, 8:16] = data[8:16, 8:16], data[:8, :8]
    assert len({fingerprint([x]) for x in (data, changed, last, swapped, data[::-1], data[:-1])}) == 6
    assert fingerprint([np.asfortranarray(data)]) == fingerprint([data])


@pytest.mark.parametrize("name", ["blazarr", "tensorstore", "z5py", "zarrista", "zarrista-obstore"])
def test_adapters_agree_with_numpy_on_random_cases(name, scratch):
    library, done = adapter(name), 0
    for number in range(20):
        task, _ = drawn.draw(3, number, size=1 / 1000)
        layout = task.layout
        url = scratch.new_array(layout)
        array = blazarr.open_array(url, mode="r+")
        if task.starts_full:
            array[...] = layout.generate("waves")
        task.load(0)
        try:
            task.run(library, url, task.expected())  # a read checks itself
        except Unsupported:
            continue
        if task.writes:
            assert fingerprint(array[slab] for slab in layout.slabs()) == task.expected()
        done += 1
    assert done >= 10


@pytest.mark.parametrize("name", ["blazarr", "acquire-zarr"])
@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_streams_store_every_frame(name, codec, scratch):
    task = Stream(Layout((25, 16, 16), "u2", (5, 8, 8), (10, 16, 16), codec))
    url = scratch.new_array(task.empty_layout)
    task.load(0)
    task.run(adapter(name), url, None)
    np.testing.assert_array_equal(blazarr.open_array(url, mode="r")[:], waves((25, 16, 16), "u2", seed=1))


def test_random_cases_cover_what_they_promise():
    cases = [drawn.draw(0, number) for number in range(200)]
    layouts = [task.layout for task, _ in cases]
    assert {len(layout.shape) for layout in layouts} == {1, 2, 3, 4, 5}
    assert {(x.zarr_format, bool(x.shards)) for x in layouts} == {(2, False), (3, False), (3, True)}
    assert {x.order for x in layouts} == {"C", "F"}
    assert len({x.codec for x in layouts}) == 5
    assert len({text.partition(",")[0] for _, text in cases}) == 15
    sizes = [np.prod(x.chunks) * x.itemsize for x in layouts]
    assert 1e3 < min(sizes) < 8e3 and 30e6 < max(sizes) < 80e6
    assert sum(any(np.mod(x.shape, x.chunks)) for x in layouts) > 190
    assert max(x.nbytes for x in layouts) < 400e6
    assert drawn.draw(0, 7) == cases[7] != drawn.draw(1, 7)


@pytest.mark.parametrize("row", rows.SPEED, ids=lambda row: row.name)
def test_rows_stay_valid_when_shrunk_and_scaled(row, scratch):
    for variant in (row, row.scaled(10), row.shrunk().scaled(3)):
        assert blazarr.open_array(scratch.new_array(variant.layout), mode="r").chunks == variant.layout.chunks
    assert row.scaled(10).layout.nbytes == 10 * row.layout.nbytes
    assert isinstance(row.task(), Read | Write)


def test_gil_samples_outside_the_timed_call_do_not_count():
    stacks = (
        "serve (s.py:1);run (t.py:2);timed (m.py:3);write (t.py:4) 5\n"
        "_bootstrap (threading.py:1);_Pool.serve (pool.py:2) 30\n"
        "serve (s.py:1);run (t.py:2);open (b.py:3) 100\n"
        "serve (s.py:1);run (t.py:2);timed (m.py:3);peak_rss (m.py:4) 200\n"
    )
    assert gil.count_samples(stacks, 0) == 35
    assert gil.count_samples(stacks + "cut_short (b.py:5) 300\n", 35) == 70
    for garbled in ("a ()\nb", "a ()\x0bb", "a 9\x1cb", "\n\n"):
        assert gil.count_samples(f"_bootstrap (threading.py:1);{garbled} (x.py:1) 2\n{stacks}", 0) == 37


def test_proxy_relays_bytes_and_delays_each_request():
    with socket.create_server(("127.0.0.1", 0)) as server:

        def echo():
            with server.accept()[0] as peer:
                while data := peer.recv(100):
                    peer.sendall(data)

        threading.Thread(target=echo, daemon=True).start()
        with proxy.delayed(*server.getsockname(), 0.05) as port:
            with socket.create_connection(("127.0.0.1", port)) as client:
                for request in (b"one", b"two"):
                    start = time.monotonic()
                    client.sendall(request)
                    assert client.recv(100) == request
                    assert time.monotonic() - start >= 0.05
            assert port != server.getsockname()[1]


def test_patchy_data_is_waves_in_about_a_fifth_of_its_cubes():
    shape = (130, 256, 250)
    data, whole = generate("patchy", shape, "u2"), waves(shape, "u2")
    corners = itertools.product(*[range(0, length, 32) for length in shape])
    cubes = [tuple(slice(at, at + 32) for at in corner) for corner in corners]
    kept = [cube for cube in cubes if data[cube].any()]
    assert 0.15 < len(kept) / len(cubes) < 0.25 and all((data[cube] == whole[cube]).all() for cube in kept)
    assert ((data == 0) != (generate("patchy", shape, "u2", seed=1) == 0)).any()
