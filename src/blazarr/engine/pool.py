"""The thread pool. The caller works too, and a task may run tasks of its own.

A job is an iterator of tasks. Idle workers join any open job that has room; a caller that waits for its
helpers joins the jobs that they have opened. So work that is split unevenly still uses every core.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from blazarr.cancellation import Cancellation, Cancelled, present, stop_if_cancelled
from blazarr.errors import ZarrUserWarning
from blazarr.forking import register_at_fork
from blazarr.green import threads_are_green
from blazarr.locking import Bell, Lock
from blazarr.storage.disk import blocks_read

T = TypeVar("T")
R = TypeVar("R")

_END: Any = object()
# How long Ctrl-C waits for tasks that are stuck on a lock or a slow link.
_GRACE_SECONDS = 0.5
# Without the GIL, threads that slice one memoryview can free it under each other (CPython issue 155606).
# The tasks of a call share views, so they then stay on the caller's thread. Two calls must share none.
_HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
_WITHOUT_GIL = "without the GIL, blazarr runs each call on one thread; set PYTHON_GIL=1 for its full speed"
# Green threads that come later share `_here`, and would all stop at a wait on a `SimpleQueue`.
_LOADED_GREEN = threads_are_green()


class _Job:
    def __init__(self, tasks: Iterator[Any], function: Callable[[Any], object], width: int) -> None:
        self.tasks = tasks
        self.function = function
        self.width = width
        self.context = copy_context()  # a store may go by the caller's variables
        self.draw = Lock()
        self.helpers: dict[int, None] = {}
        self.bell = Bell()  # for the caller: a helper has left, or opened a job
        self.error: BaseException | None = None
        self.parent: _Job | None = _here.job
        # On a root, for all the jobs below it:
        self.seats = 0  # the busy workers
        self.extra = 0  # how many more may join than the widths say
        self.spare = _here.spare  # what `extra` becomes when a task has read from a disk

    @property
    def wants_help(self) -> bool:
        return len(self.helpers) + 1 < self.width + self.root.extra

    @property
    def has_seat(self) -> bool:
        """For one more worker. A waiting caller needs none."""
        root = self.root
        return self.wants_help and root.seats + 1 < root.width + root.extra

    @property
    def root(self) -> _Job:
        # Not stored: a cycle would keep the caller's arrays alive until the next garbage collection.
        return self.parent.root if self.parent else self

    def lineage(self) -> Iterator[_Job]:
        job: _Job | None = self
        while job is not None:
            yield job
            job = job.parent


class _Here(threading.local):
    job: _Job | None = None
    spare = 0


def check() -> None:
    """Raise `Cancelled` if the present task should stop."""
    stop_if_cancelled()
    job = _here.job
    while job is not None:
        if job.error is not None:
            raise Cancelled
        job = job.parent


class _Pool:
    def __init__(self) -> None:
        self.lock = Lock()
        self.invitations: SimpleQueue[None] = SimpleQueue()
        self.open: dict[_Job, Cancellation | None] = {}
        self.workers = 0
        self.idle = 0

    @property
    def is_usable(self) -> bool:
        """Not once Python starts no more threads, nor for green threads that came after this module."""
        return not sys.is_finalizing() and threads_are_green() == _LOADED_GREEN

    def offer(self, job: _Job) -> None:
        """Open the job to idle workers, and to any caller that waits for the job above it."""
        if not _HAS_GIL:
            warnings.warn(_WITHOUT_GIL, ZarrUserWarning, stacklevel=1)
            return
        if not self.is_usable:
            return
        with self.lock:
            self.open[job] = present.token
            self.invite(job)
            for above in job.parent.lineage() if job.parent else ():
                above.bell.ring()

    def invite(self, job: _Job) -> None:
        """Wake or start one worker for the job, if it has room. The lock is held."""
        if not job.has_seat:
            return
        if self.idle:
            self.idle -= 1
            self.invitations.put(None)
        elif self.workers + 1 < job.root.width + job.root.extra:
            try:
                threading.Thread(target=self.serve, name="blazarr", daemon=True).start()
                self.workers += 1
            except RuntimeError:
                pass  # no thread to be had, as when Python exits: the caller does the work

    def widen(self, job: _Job) -> None:
        """Let the spare workers join the job, and any other under its root."""
        with self.lock:
            job.root.extra = job.root.spare
            for each in job.lineage():
                if each in self.open:
                    self.invite(each)

    def serve(self) -> None:
        while True:
            if not self.help(None):
                self.invitations.get()

    def help(self, above: _Job | None) -> bool:
        """Work on an open job until it has no more tasks, if one has room.

        An idle worker takes any. A caller takes one below the job that it waits for.
        """
        job, me, outer = None, threading.get_ident(), present.token
        workers = int(above is None)
        try:
            with self.lock:
                job = self.job_to_join(above)
                if job is None:
                    self.idle += workers
                    return False
                job.helpers[me], present.token = None, self.open[job]
                job.root.seats += workers
                self.invite(job)
            job.context.copy().run(_drain, job)
            return True
        finally:
            if job is not None:
                present.token = outer
                del job.helpers[me]  # first, as Ctrl-C can end the wait for the lock
                with self.lock:
                    self.open.pop(job, None)
                    job.root.seats -= workers
                    job.bell.ring()

    def job_to_join(self, above: _Job | None) -> _Job | None:
        for job in self.open:
            if job.has_seat if above is None else job.wants_help and above in job.lineage():
                return job
        return None

    def finish(self, job: _Job, *, abandon: bool) -> None:
        """Wait for the job's helpers, working meanwhile on the jobs that they opened."""
        deadline = math.inf
        while True:
            try:
                with self.lock:
                    self.open.pop(job, None)
                while job.helpers:
                    if abandon and isinstance(job.error, KeyboardInterrupt):
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
                        if time.monotonic() > deadline:
                            return
                    if not self.help(job):
                        job.bell.wait()
                return
            except KeyboardInterrupt as interrupt:
                job.error = interrupt


def _drain(job: _Job) -> None:
    outer, _here.job = _here.job, job
    try:
        root = job.root
        before = blocks_read() if root.extra < root.spare else 0
        while True:
            check()
            with job.draw:
                task = next(job.tasks, _END)
            if task is _END:
                return
            job.function(task)
            if root.extra < root.spare and blocks_read() > before:
                _pool.widen(job)
    except BaseException as error:
        if job.error is None or isinstance(error, KeyboardInterrupt):
            job.error = error
    finally:
        _here.job = outer


def run(tasks: Iterable[T], function: Callable[[T], object], width: int, *, abandon: bool = False) -> None:
    """Call `function` on each task, started in order, on at most `width` threads; raise the first error.

    `abandon` says that tasks use nothing that the caller will close, so Ctrl-C need not wait for them.
    """
    iterator = iter(tasks)
    if width > 1:
        ahead = list(itertools.islice(iterator, 2))
        iterator = itertools.chain(ahead, iterator)
        width = width if len(ahead) > 1 and _pool.is_usable else 1
    if width <= 1:
        for task in iterator:
            check()
            function(task)
        return
    pool, job = _pool, _Job(iterator, function, width)
    try:
        pool.offer(job)
        _drain(job)
        pool.finish(job, abandon=abandon)
    except BaseException as error:
        job.error = error
        pool.finish(job, abandon=abandon)
    _conclude(job)


@contextlib.contextmanager
def with_spare(count: int) -> Iterator[None]:
    """A job that the block starts takes `count` more workers once it is seen to wait for a disk.

    They keep the cores busy meanwhile, but would only slow a job that the page cache serves.
    """
    outer, _here.spare = _here.spare, count
    try:
        yield
    finally:
        _here.spare = outer


def _conclude(job: _Job) -> None:
    """Be done with a job, and raise its error if it has one."""
    # A worker may hold on to the job for a moment longer, but not to the caller's arrays.
    job.tasks, job.function = iter(()), id
    if job.error is not None:
        try:
            raise job.error
        finally:
            job.error = Cancelled()  # the real one's traceback would form a cycle


@contextlib.contextmanager
def meanwhile(tasks: Iterable[T], function: Callable[[T], object]) -> Iterator[None]:
    """Offer tasks to one worker for as long as the block runs. They may fail unseen, or never be begun."""
    pool, job = _pool, _Job(iter(tasks), function, 2)
    try:
        pool.offer(job)
        yield
    finally:
        job.error = job.error or Cancelled()
        # A task may hold memory that the caller is about to unmap.
        pool.finish(job, abandon=True)
        if isinstance(job.error, KeyboardInterrupt):
            raise KeyboardInterrupt


class Lookahead:
    """`map`, on which idle workers run a few items ahead. None of them outlasts the `with` block."""

    def __init__(self, width: int) -> None:
        self._root = _Job(iter(()), id, width)  # which counts the seats, if no job is above it
        self._unfinished: dict[_Job, None] = {}

    def map(self, function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
        offered: deque[tuple[_Job, list[R]]] = deque()
        for item in items:
            offered.append(self._offer(function, item))
            if len(offered) > ahead:
                yield self._take(offered)
        while offered:
            yield self._take(offered)

    def _offer(self, function: Callable[[T], R], item: T) -> tuple[_Job, list[R]]:
        results: list[R] = []
        job = _Job(iter([item]), lambda item: results.append(function(item)), 2)
        job.parent, self._unfinished[job] = self._root, None
        _pool.offer(job)
        return job, results

    def _take(self, offered: deque[tuple[_Job, list[R]]]) -> R:
        """The first result. Until that is there, the caller does whatever nobody has begun."""
        first, results = offered[0]
        for job, _ in offered:
            if not results:
                _drain(job)
            if job.error is not None:
                _conclude(job)
        _pool.finish(first, abandon=False)
        del self._unfinished[first], offered[0]
        _conclude(first)
        return results[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._root.error = Cancelled()
        for job in self._unfinished:
            _pool.finish(job, abandon=False)


def _start_afresh() -> None:
    global _pool, _here
    _pool, _here = _Pool(), _Here()


_pool, _here = _Pool(), _Here()
register_at_fork(after_in_child=_start_afresh)
