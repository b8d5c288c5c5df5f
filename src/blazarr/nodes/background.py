"""A thread that does its work in order. An executor would refuse work once the main thread has ended."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from blazarr.locking import Bell

Work = Callable[[], None]


class Background:
    """For one caller at a time, whom Ctrl-C may stop anywhere. After a `failure`, no more work is done."""

    _thread: threading.Thread | None = None

    def __init__(self) -> None:
        self.takes_work = False
        self.failure: BaseException | None = None
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()  # which gevent may have replaced
        self._bell = Bell()
        self._given = self._done = 0

    def start(self, name: str, release: Work) -> None:
        """The thread calls `release` when work fails, and again when it ends."""
        self._thread = threading.Thread(target=self._serve, args=(release,), name=name, daemon=True)
        self._thread.start()
        self.takes_work = True

    def give(self, work: Work) -> None:
        if self.takes_work:
            self._given += 1
            self._queue.put(work)

    def wait(self) -> None:
        while self._done < self._given:
            self._bell.wait()

    def stop(self) -> None:
        """End the thread, after the work that it was given. That work is not waited for."""
        self.takes_work = False
        self._queue.put(None)
        if self._done == self._given and self._thread and self._thread.is_alive():
            self._thread.join()

    def _serve(self, release: Work) -> None:
        while (work := self._queue.get()) is not None:
            try:
                if self.failure is None:
                    work()
            except BaseException as error:
                with contextlib.suppress(OSError):
                    release()
                self.failure = error
            self._done += 1
            self._bell.ring()
        with contextlib.suppress(OSError):
            release()
