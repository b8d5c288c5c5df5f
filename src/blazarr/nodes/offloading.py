"""Awaiting a blocking call on a thread, so that the event loop never waits.

The threads are not the loop's own, which a store may need in order to answer the call. Nor are they a
ThreadPoolExecutor's, whose two futures for each call cost more than reading one element.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from blazarr.cancellation import Cancellation

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Calls beyond this many wait their turn, without a thread.
MOST_THREADS = 32
# How many calls wait for the present one, as when a store answers from another array.
_depth = ContextVar("blazarr_depth", default=0)
# A store's own tasks inherit that count too, and may start one another without end.
_MOST_DEPTH = 3


class _Job:
    def __init__(self, call: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> None:
        self.call, self.loop, self.context = call, loop, copy_context()
        self.token = Cancellation()
        # Goes to the thread that begins the call, or to the task that gives it up.
        self.claim = threading.Lock()
        self.result: Any = None
        self.error: BaseException | None = None
        self.ended, self.waiter = False, loop.create_future()

    def run(self) -> None:
        if self.claim.acquire(blocking=False):
            try:
                _depth.set(min(_depth.get() + 1, _MOST_DEPTH))
                with self.token:
                    self.result = self.call()
            except BaseException as error:
                self.error = error

    def end(self) -> None:
        self.ended = True
        if not self.waiter.done():
            self.waiter.set_result(None)


class _Threads:
    def __init__(self) -> None:
        from queue import SimpleQueue

        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._idle: list[None] = []
        self._started: list[threading.Thread] = []

    def submit(self, job: _Job) -> None:
        try:
            self._idle.pop()
        except IndexError:
            if len(self._started) < MOST_THREADS:
                self._start_one()
        self._jobs.put(job)

    def _start_one(self) -> None:
        thread = threading.Thread(target=self._serve, name="blazarr-async", daemon=True)
        try:
            thread.start()
            self._started.append(thread)
        except RuntimeError:
            if not self._started:  # Otherwise the call can wait its turn.
                raise

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            job.context.run(job.run)
            if len(self._idle) < MOST_THREADS:
                self._idle.append(None)
            with suppress(RuntimeError):  # the loop has closed
                job.loop.call_soon_threadsafe(job.end)
            del job


# By process and depth: a forked child has none of its parent's threads, and outer calls may hold all theirs.
_threads: dict[tuple[int, int], _Threads] = {}


async def off_loop(call: Callable[[], T], *, interrupt: bool = True, wait: bool = True) -> T:
    """Run `call` on a thread. If the task is cancelled, a call that has not begun never does.

    One that has begun is stopped if `interrupt`, and with `wait` has ended before the task does.
    """
    import asyncio

    job, key = _Job(call, asyncio.get_running_loop()), (os.getpid(), _depth.get())
    (_threads.get(key) or _threads.setdefault(key, _Threads())).submit(job)
    try:
        await job.waiter
    except asyncio.CancelledError:
        if not job.claim.acquire(blocking=False):
            if interrupt:
                job.token.cancel()
            while wait and not job.ended:
                job.waiter = job.loop.create_future()
                with suppress(asyncio.CancelledError):  # a task may be cancelled again and again
                    await job.waiter
        raise
    if job.error is not None:
        raise job.error
    result: T = job.result
    return result
