"""The share of a task's CPU time that is spent holding the GIL, sampled by py-spy."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from blazarr.bench.harness import Trial
from blazarr.bench.process import BenchError, Failure

_RATE = 500
_CPU_SECONDS = 4.0  # a share of 5% is then about 100 samples
_TIMED = re.compile(r";timed \([^;]*\);(?!reset_peak|peak_rss)")
# A name that is read as it changes may hold any character, even a line break.
_RECORD = re.compile(r"(.*?) ([0-9]+)\n", re.DOTALL)


def find_py_spy() -> str:
    found = shutil.which(
        "py-spy", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    if found is None:
        raise BenchError("--gil needs py-spy: pip install py-spy")
    return found


def sample_gil(trial: Trial) -> None:
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        command = [
            find_py_spy(),
            "record",
            "--gil",
            "--idle",
            "--nonblocking",
            "--format=raw",
            f"--rate={_RATE}",
        ]
        command += [f"--pid={trial.processes[0].pid}", f"--output={stacks}"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="locale"
        ) as spy:
            assert spy.stdout
            try:
                output, cpu = spy.stdout.readline(), 0.0  # it speaks once it has attached
                wanted = _CPU_SECONDS / (16 if trial.lab.options.quick else 1)
                deadline = time.monotonic() + 10 * wanted
                while cpu < wanted and time.monotonic() < deadline and spy.poll() is None:
                    cpu += trial.run(None)["cpu"]
            finally:
                spy.send_signal(signal.SIGINT)
            output += spy.stdout.read()
        errors = re.search(r"Errors: (\d+)", output)
        if not errors or not cpu:
            raise Failure(f"py-spy did not record: {output}")
        held = count_samples(stacks.read_text("utf-8", "replace"), int(errors[1]))
    trial.found |= {"gil_share": held / _RATE / cpu, "gil_samples": held}


def count_samples(stacks: str, failed: int) -> int:
    """Those inside the timed call or on other threads, but not those of opening and bookkeeping.

    A stack that changes as it is read fails or comes cut short. Such samples are shared out like the others.
    """
    timed = untimed = 0
    for stack, count in _RECORD.findall(stacks):
        if "_bootstrap (" in stack or _TIMED.search(stack):
            timed += int(count)
        elif "serve (" in stack:
            untimed += int(count)
        else:
            failed += int(count)
    return timed + round(failed * timed / max(1, timed + untimed))
