"""Running a piece of a test in another process."""

import os
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings

import pytest


def python(code, *arguments, environment=None, **options):
    """Start a new interpreter on `code`, with its output on a pipe."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    env = os.environ | (environment or {})
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env, **options)


def output_of(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()


def fork(function):
    """Call `function` in a forked child. The result waits for it, and fails if it failed or hung."""
    if not hasattr(os, "fork"):
        pytest.skip("there is no fork here")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def wait():
        assert os.waitpid(child, 0)[1] == 0

    return wait
