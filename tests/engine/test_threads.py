"""What threads do beside the work itself."""

import mmap
import threading

import numpy as np
import pytest

import blazarr
from blazarr.engine import paging, pool, tuning, write
from blazarr.storage.linux import is_unfiltered
from tests.guarantees.helpers import before_each, recorded, until


@pytest.mark.parametrize(
    ("options", "spares"),
    [
        ({}, [False, True]),
        ({"config": {"durable": True}}, [True, True]),
        ({"config": {"max_workers": 2}}, [False, False]),
        ({"chunks": (5, 1 << 17)}, [False, False]),
        ({"shards": (2, 1 << 17)}, [False, False]),
        ({"shards": (2, 1 << 17), "compressors": None}, [False, True]),
    ],
    ids=str,
)
def test_only_a_write_that_will_wait_for_the_disk_takes_spare_threads(tmp_path, monkeypatch, options, spares):
    monkeypatch.setattr(pool, "thread_count", lambda settings: 2)
    options = {"chunks": (1, 1 << 17)} | options
    array = blazarr.create_array(tmp_path, shape=(16, 1 << 17), dtype="u4", **options)
    with recorded(write.Write, "run") as writes:
        array[:] = 1
        array[:] = 2
    assert [each.effort.width for (each,) in writes] == [2 + tuning.SPARE_THREADS * on for on in spares]
    assert (array[:] == 2).all()


def test_a_task_on_the_side_runs_on_a_worker_and_ends_with_the_block():
    begun, ended, go_on = [], [], threading.Event()

    def task():
        begun.append(threading.current_thread())
        ended.append(go_on.wait(30))

    # The task is let go only by the caller's waiting for it.
    with before_each(pool._pool.job_changed, "wait", lambda *_: go_on.set()), pool.meanwhile(task):
        until(lambda: begun)
    assert begun != [threading.current_thread()] and ended == [True]


@pytest.mark.parametrize("width", [1, 3])
def test_a_lookahead_keeps_the_order_and_its_bounds(width):
    drawn, threads = [], set()

    def double(number):
        threads.add(threading.get_ident())
        return 2 * number

    with pool.Lookahead(width) as lookahead:
        for place, result in enumerate(lookahead.map(double, (drawn.append(n) or n for n in range(200)), 4)):
            assert result == 2 * place and len(drawn) <= place + 5
    assert place == 199 and (width > 1 or threads == {threading.get_ident()})


def test_a_failed_lookahead_waits_for_its_workers_and_raises_the_cause():
    caller, begun, ended, go_on = threading.current_thread(), [], [], threading.Event()

    def task(number):
        if threading.current_thread() is caller:
            until(lambda: begun)
            raise OSError("no room")
        begun.append(number)
        ended.append(go_on.wait(30))

    with (
        pytest.raises(OSError, match="no room"),
        before_each(pool._pool.job_changed, "wait", lambda *_: go_on.set()),
        pool.Lookahead(2) as lookahead,
    ):
        list(lookahead.map(task, range(50), 3))
    assert ended == [True] and len(begun) == 1


@pytest.mark.skipif(not is_unfiltered(), reason="needs Linux, with no filter of system calls")
def test_only_fresh_memory_is_paged_in_and_no_byte_changes():
    result = np.frombuffer(mmap.mmap(-1, 1 << 20), "u1")[100:]
    result[:5000] = 7
    with recorded(pool, "meanwhile") as offers:
        paging.ahead(result)
        [(task,)] = offers
        if task() != 0:
            pytest.skip("needs Linux 5.14")
        paging.ahead(result)
    assert len(offers) == 1
    assert (result[:5000] == 7).all() and not result[5000:].any()
