"""A write that can be cancelled, and waits for the lock on a local file."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blazarr
from blazarr.cancellation import Cancellation, Cancelled
from blazarr.config import Settings
from blazarr.storage import file_lock
from tests.guarantees.helpers import before_each, open_descriptors, posix_only, recorded, strays, until

pytestmark = posix_only


@pytest.fixture
def array(tmp_path):
    return blazarr.create_array(tmp_path, data=np.ones(4, "u1"), chunks=(2,), shards=(4,))


def write(array, token):
    with token:
        array[0] = 2


def blocking(calls):
    return [call for call in calls if call[1] == file_lock.fcntl.LOCK_EX]


@pytest.mark.parametrize("cancel", [False, True])
def test_it_waits_in_the_kernel_like_any_other_and_leaves_nothing_behind(array, tmp_path, cancel):
    token, before = Cancellation(), open_descriptors()
    with ThreadPoolExecutor(1) as threads, array.store.begin("c/0", Settings()) as rival:
        rival.lock()
        with recorded(file_lock.fcntl, "flock") as calls:
            outcome = threads.submit(write, array, token)
            until(lambda: blocking(calls))
        if cancel:
            token.cancel()
            assert isinstance(outcome.exception(30), Cancelled)
    until(lambda: "blazarr-lock" not in [thread.name for thread in threading.enumerate()])
    assert array[:].tolist() == [1 if cancel else 2, 1, 1, 1]
    assert (strays(tmp_path), open_descriptors()) == ([], before)


def test_an_error_during_the_wait_reaches_the_caller(array):
    def fail(fd, operation):
        if operation == file_lock.fcntl.LOCK_EX:
            raise OSError(errno.EIO, "the disk has gone")

    with array.store.begin("c/0", Settings()) as rival:
        rival.lock()
        with before_each(file_lock.fcntl, "flock", fail), pytest.raises(OSError, match="the disk has gone"):
            write(array, Cancellation())
    assert array[:].tolist() == [1, 1, 1, 1]
