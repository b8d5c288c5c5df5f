"""What the parent can ask of a measuring process. `state` lasts as long as the process."""

from __future__ import annotations

import importlib.metadata
import platform
from typing import Any

from .data import fingerprint
from .layout import Layout
from .libraries import Library
from .meters import Sample
from .tasks import Task

State = dict[str, Any]


def inventory(state: State) -> dict[str, Any]:
    documents = [found.metadata for found in importlib.metadata.distributions()]
    packages = {
        name.lower().replace("_", "-"): document["Version"]
        for document in reversed(documents)  # the first on the path is the one imported
        if (name := document["Name"])
    }
    return {"python": platform.python_version(), "packages": dict(sorted(packages.items()))}


def load(state: State, library: type[Library], task: Task, part: int = 0) -> None:
    state.clear()
    state.update(library=library(task.threads, task.callers), task=task)
    task.load(part)


def create(state: State, url: str, layout: Layout) -> None:
    state["library"].create(url, layout)


def prime(state: State, url: str, layout: Layout) -> None:
    """Use a tiny array, so that loading code does not count as a copy of the data."""
    create_and_fill(state, url, layout, "waves")
    state["library"].open(url, layout.zarr_format, write=False).read(layout.whole)


def fill(state: State, url: str, layout: Layout, source: str) -> None:
    array = state["library"].open(url, layout.zarr_format, write=True)
    array.write(layout.whole, layout.generate(source))
    array.finish()


def forget(state: State) -> None:
    state["library"].forget()
    state["task"].close()


def run(state: State, url: str, expected: Any) -> Sample:
    sample: Sample = state["task"].run(state["library"], url, expected)
    return sample


def profile(state: State, url: str, capture: str) -> int:
    """Run once under memray; return the peak of what it saw allocated."""
    import memray

    with memray.Tracker(capture, native_traces=True):
        run(state, url, None)
    return int(memray.FileReader(capture).metadata.peak_memory)


def fingerprint_of(state: State, url: str, layout: Layout) -> int:
    array = state["library"].open(url, layout.zarr_format, write=False)
    return fingerprint(array.read(slab) for slab in layout.slabs())


def create_and_fill(state: State, url: str, layout: Layout, source: str) -> None:
    create(state, url, layout)
    fill(state, url, layout, source)
