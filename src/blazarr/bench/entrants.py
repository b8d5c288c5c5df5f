"""Who takes part: a library in a Python environment."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blazarr.bench.process import BenchError, Failure, Process, interpreter
from blazarr.bench.worker import calls
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.libraries import Library
from blazarr.bench.worker.libraries.blazarr import Blazarr
from blazarr.bench.worker.tasks import Task


@dataclass(frozen=True, eq=False)
class Environment:
    name: str  # empty for the one that runs the command
    executable: str
    python: str
    packages: dict[str, str]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "python": self.python, "packages": self.packages}

    def release(self, package: str) -> tuple[int, ...]:
        return _release(self.packages[package])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def find_environments(pythons: Iterable[str] = ()) -> list[Environment]:
    """This environment, then those of the given interpreters (or folders), each named by its folder."""
    environments = [Environment("", sys.executable, **calls.inventory({}))]
    for given in pythons:
        # Not resolved: a virtual environment's interpreter is a link out of it.
        path = Path(os.path.abspath(given))
        if path.is_dir():
            path /= "Scripts/python.exe" if os.name == "nt" else "bin/python"
        try:
            with contextlib.closing(Process(interpreter(str(path)), timeout=60)) as process:
                found = process.call(calls.inventory)
        except (OSError, Failure) as error:
            raise BenchError(f"{given} is not a Python of 3.10 or later with NumPy: {error}") from None
        if _release(found["python"]) < (3, 10):
            raise BenchError(f"{given} is Python {found['python']}, and 3.10 or later is needed")
        name = path.parent.parent.name or "other"
        if any(other.name == name for other in environments):
            name += f"-{len(environments)}"
        environments.append(Environment(name, str(path), **found))
    return environments


@dataclass(frozen=True)
class Entrant:
    library: type[Library]
    environment: Environment

    @property
    def version(self) -> str | None:
        packages = self.library.packages
        return self.environment.packages.get(packages[0].partition(">=")[0]) if packages else None

    def missing(self, also: Sequence[str] = ()) -> str | None:
        """What its environment lacks."""
        for requirement in (*self.library.packages, *also):
            package, _, least = requirement.partition(">=")
            if package not in self.environment.packages:
                return f"{package} is not installed"
            if self.environment.release(package) < _release(least):
                return f"needs {package} {least} or later"
        return None

    @property
    def _is_zarr_2(self) -> bool:
        return self.library.name == "zarr" and self.environment.release("zarr") < (3,)

    def layout_for(self, layout: Layout) -> Layout:
        """zarr-python 2 gets the same chunks and codec under Zarr v2 metadata."""
        return replace(layout, zarr_format=2) if self._is_zarr_2 else layout

    def refusal(self, task: Task, url: str, *, users_array: bool = False) -> str | None:
        """Why it cannot do the task, where that is known without starting it."""
        library, layout = self.library, task.layout
        scheme = url.partition("://")[0] if "://" in url else "file"
        if reason := self.missing(task.packages):
            return reason
        if library.schemes is not None and scheme not in library.schemes:
            return f"has no {scheme}:// store"
        if users_array and scheme == "file" and not os.path.isdir(url) and library is not Blazarr:
            return "is not set up to read zip files"
        if scheme == "s3" and library.s3_package and (reason := self.missing([library.s3_package])):
            return reason
        if self._is_zarr_2 and (layout.shards or (users_array and layout.zarr_format == 3)):
            return "zarr-python 2 has no sharding" if layout.shards else "zarr-python 2 cannot read Zarr v3"
        if task.writes and not library.can_write:
            return "reads icechunk but cannot write to it"
        if library.icechunk and users_array:
            return "the array is not in an icechunk repository"
        if library.icechunk and layout.zarr_format == 2:
            return "icechunk holds only Zarr v3"
        if library.icechunk and task.processes > 1:
            return "separate processes cannot share an icechunk session"
        return None
