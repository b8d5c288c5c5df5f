"""What the measurements of one experiment share: the options, the scratch folder and the stored arrays."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from blazarr.bench.entrants import Entrant, Environment, find_environments
from blazarr.bench.machine import available_memory
from blazarr.bench.process import BenchError, Died, Failure, Process, Skip
from blazarr.bench.scratch import open_scratch
from blazarr.bench.units import size_text
from blazarr.bench.worker import calls
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.libraries import LIBRARIES, Limit
from blazarr.bench.worker.tasks import Task
from blazarr.bench.workers import Workers

GENERAL_LIBRARIES = tuple(name for name in LIBRARIES if name != "acquire-zarr")


@dataclass(frozen=True)
class Options:
    libraries: tuple[str, ...] = ()  # none is all that are installed
    pythons: tuple[str, ...] = ()
    store_prefix: str | None = None
    repeats: int = 5
    timeout: float = 600
    cold: bool = False
    quick: bool = False


Progress = Callable[[str, int, int], None]  # what is running, cases done, cases in all


class Lab:
    def __init__(
        self,
        options: Options,
        progress: Progress = lambda *_: None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        if options.cold and not hasattr(os, "posix_fadvise"):
            raise BenchError("--cold needs posix_fadvise, which this system lacks")
        if options.cold and (options.store_prefix or "").startswith("s3://"):
            raise BenchError("--cold evicts local files, so it cannot be used with an s3:// prefix")
        self.options, self.progress = options, progress
        self.checkers: Sequence[str] = ("tensorstore", "zarr-fused", "zarr", "blazarr")
        # Most real files come from zarr-python, so it writes those that everyone reads, if there is time.
        self.writers: Sequence[str] = (
            self.checkers if options.quick else ("zarr-fused", "zarr", "tensorstore", "blazarr")
        )
        self._assistants: dict[Entrant, Process] = {}
        self._stored: dict[tuple[Layout, str, Environment | None], tuple[str, str]] = {}
        with contextlib.ExitStack() as stack:
            self.scratch = open_scratch(options.store_prefix)
            stack.callback(self.scratch.close, warn)
            self.workers = Workers(options.timeout, fork=options.quick)
            stack.callback(self.workers.close)
            self.environments = find_environments(options.pythons)
            self._cleanup = stack.pop_all()
        self.limit = Entrant(Limit, self.environments[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            for process in self._assistants.values():
                process.close()

    def entrants(self, usual: Sequence[str] = GENERAL_LIBRARIES) -> list[Entrant]:
        """The libraries asked for, installed or not, or else those of `usual` that are installed."""
        asked = dict.fromkeys(self.options.libraries)
        entrants = [Entrant(LIBRARIES[name], where) for name in asked or usual for where in self.environments]
        installed = [entrant for entrant in entrants if not entrant.missing()]
        if not asked:
            return installed
        # `--library blazarr --library zarr --python OTHER` should not list blazarr as missing there.
        found = {entrant.library for entrant in installed}
        used = {entrant.environment for entrant in installed}
        return [e for e in entrants if e in installed or e.library not in found or e.environment not in used]

    def shortage(self, memory: int, space: int) -> str | None:
        for what, needed, free in (
            ("memory", memory, available_memory()),
            ("storage", space, self.scratch.free_space()),
        ):
            if free is not None and needed * 1.2 > free:
                return f"needs about {size_text(needed * 1.2)} of {what}, and {size_text(free)} is free"
        return None

    def require(self, memory: int, space: int) -> None:
        if reason := self.shortage(memory, space):
            raise BenchError(f"this experiment {reason}")

    def stored(self, reader: Entrant, layout: Layout, source: str) -> tuple[str, str]:
        """The URL of a full array that readers share, and who wrote it."""
        # One release of icechunk may not read another's repository, so each environment has its own.
        key = (layout, source, reader.environment if reader.library.icechunk else None)
        if key not in self._stored:
            url = self.scratch.new_array(layout)
            names = ("zarr-icechunk",) if reader.library.icechunk else self.writers
            writer, _ = self._assist(reader, names, calls.create_and_fill, url, layout, source)
            self._stored[key] = (url, writer)
        return self._stored[key]

    def discard_stored(self, keep: Layout | None = None) -> None:
        for key in [key for key in self._stored if key[0] != keep]:
            self.scratch.remove(self._stored.pop(key)[0])

    def check(self, writer: Entrant, layout: Layout, url: str, expected: int) -> str:
        """Have another library read what `writer` wrote, and return its name."""
        own = writer.library.name
        names = ("zarrista-icechunk", "zarr-icechunk") if writer.library.icechunk else self.checkers
        # Libraries that share an engine come last: they check only if nothing else is installed.
        names = sorted(names, key=lambda name: not set(name.split("-")).isdisjoint(own.split("-")))
        checker, found = self._assist(writer, names, calls.fingerprint_of, url, layout)
        if found != expected:
            raise Failure(f"WrongResult: {checker} reads back other values than were written")
        return checker

    def _assist(
        self,
        entrant: Entrant,
        names: Sequence[str],
        call: Callable[..., Any],
        url: str,
        layout: Layout,
        *more: Any,
    ) -> tuple[str, Any]:
        """Untimed work for `entrant`, by the first of these libraries that is installed and survives it."""
        environment = entrant.environment if entrant.library.icechunk else self.environments[0]
        reason = f"none of {', '.join(names)} is installed"
        for name in names:
            assistant = Entrant(LIBRARIES[name], environment)
            if assistant.refusal(Task(layout), url):
                continue
            if assistant not in self._assistants:
                self._assistants[assistant] = self.workers.start(assistant, assistant=True)
            process, is_loaded = self._assistants[assistant], False
            try:
                process.call(calls.load, assistant.library, Task(layout))
                is_loaded = True
                return name, process.call(call, url, layout, *more)
            except Failure as error:
                reason = f"{name}, preparing or checking the data: {error}"
                if isinstance(error, Died):
                    del self._assistants[assistant]
                elif is_loaded and not isinstance(error, Skip):
                    break
            finally:
                # Allocators keep memory that the measurements need.
                if layout.nbytes >= 1 << 30 and assistant in self._assistants:
                    self._assistants.pop(assistant).close()
        raise Failure(reason)
