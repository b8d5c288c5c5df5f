"""How the tasks of a job wait for each other. A wait ends too when the job fails, whatever that left held."""

from __future__ import annotations

from queue import Empty, SimpleQueue

from blazarr.cancellation import PATIENCE
from blazarr.engine import pool
from blazarr.locking import Bell


class Turns:
    """Lets the numbered tasks of a job take one step in the order of their numbers."""

    def __init__(self) -> None:
        self.now = 0
        self._bells: dict[int, Bell] = {}

    def wait(self, number: int) -> None:
        if self.now != number:
            bell = self._bells[number] = Bell()
            while self.now != number:
                pool.check()
                bell.wait()
            del self._bells[number]

    def advance(self) -> None:
        """Called by the task whose turn it is."""
        self.now += 1
        if (bell := self._bells.get(self.now)) is not None:
            bell.ring()


class Seats:
    """A `with` block that only so many tasks are in at once."""

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def __enter__(self) -> None:
        while True:
            try:
                return self._free.get(timeout=PATIENCE)
            except Empty:
                pool.check()

    def __exit__(self, *exception: object) -> None:
        self._free.put(None)
