"""Small tools for watching what blazarr does to its files, and for running it in threads and processes."""

import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and flock")


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def strays(folder):
    return [name for name in files(folder) if name.endswith(".partial")]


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
