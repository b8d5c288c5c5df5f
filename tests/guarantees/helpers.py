"""Small tools for watching what blazarr does to its files, and for running it in threads and processes."""

import contextlib
import errno
import inspect
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from blazarr.storage import file_lock
from blazarr.storage import files as file_calls

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and flock")


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def strays(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.partial"))


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def in_threads(function, count):
    """`function(i)` for each i below `count`, all started at once."""
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def fork(function, *arguments):
    """Run `function` in a forked child; return its pid."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads, which is the point
        pid = os.fork()
    if pid == 0:
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return pid


def exit_code(pid):
    """Wait for a forked child, which is killed if it hangs."""
    deadline = time.monotonic() + 60
    while (status := os.waitpid(pid, os.WNOHANG))[0] == 0:
        if time.monotonic() > deadline:
            kill(pid)
            pytest.fail("the child hung")
        time.sleep(0.002)
    return os.waitstatus_to_exitcode(status[1])


def kill(pid):
    os.kill(pid, 9)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60)


@contextlib.contextmanager
def before_each(owner, name, hook):
    """Call `hook` with the arguments of each call of `owner.name`, before that runs."""
    original = getattr(owner, name)

    def hooked(*arguments, **keywords):
        hook(*arguments)
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, hooked)
        yield


@contextlib.contextmanager
def recorded(owner, name):
    calls = []
    with before_each(owner, name, lambda *arguments: calls.append(arguments)):
        yield calls


@contextlib.contextmanager
def commits_held(suffix=""):
    """Stop renames onto names that end so until the block is left. Yields an event: one is waiting."""
    waiting, released, parent = threading.Event(), threading.Event(), os.getpid()

    def hold(_, target):
        if target.endswith(suffix) and os.getpid() == parent:
            waiting.set()
            assert released.wait(60)

    with before_each(os, "replace", hold):
        try:
            yield waiting
        finally:
            released.set()


def io_calls():
    names = ["open", "close", "lseek", "fstat", "lstat", "mkdir", "replace", "unlink", "scandir", "fsync"]
    names += ["write", "link", "ftruncate", "readlink"]
    vectors = [(file_calls, name) for name in ("pread", "preadv", "writev")]
    return [*((os, name) for name in names), *vectors, (file_lock.fcntl, "flock")]


@contextlib.contextmanager
def at_io_call(number, event):
    """Call `event` at the I/O call of that number, which is skipped if it raises. Yields the calls made."""
    calls = []

    def wrap(name, original):
        def call(*arguments, **keywords):
            calls.append(name)
            due = len(calls) == number + 1
            if name == "close":  # which frees the descriptor even when it fails
                original(*arguments)
                return event() if due else None
            if due:
                event()
            return original(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in io_calls():
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield calls


def fail():
    raise OSError(errno.EIO, "Input/output error")


@contextlib.contextmanager
def interrupted_at(number, modules, handler=partial(signal.default_int_handler, signal.SIGINT, None)):  # noqa: B008
    """Call a signal's handler at that one of the places in these modules where Python looks for signals."""
    countdown, watched = itertools.count(number, -1), {module.__file__ for module in modules}

    def interrupt(frame, event, callee):
        # It looks as a function begins, and after a call to C: from 3.15, not a `with`'s.
        if sys.version_info >= (3, 15) and event == "c_return" and callee.__name__ == "__enter__":
            return
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # it may be closing, which swallows errors
        due = event in ("call", "c_return") and frame.f_code.co_filename in watched
        if due and frame.f_code.co_name != "__del__" and next(countdown) == 0:
            handler()

    sys.setprofile(interrupt)
    try:
        yield
    finally:
        sys.setprofile(None)
