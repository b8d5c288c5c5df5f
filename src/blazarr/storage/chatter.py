"""Keeps threads from fighting over the GIL.

Every call to the system or to a codec hands the GIL over. Threads that make many short ones at once spend
their time waking each other. So one makes them while the others do longer work, unless it is so slow that it
must be waiting for a disk.
"""

from __future__ import annotations

import threading

_FEW_CALLS = 16
_SHORT_CALL_BYTES = 64 << 10
_SLOW_CALL_SECONDS = 50e-6

_floor = threading.RLock()


class Chatter:
    """A `with` block that makes `calls` calls to move `nbytes` in all."""

    __slots__ = ("_held", "_patience")

    def __init__(self, calls: int, nbytes: int) -> None:
        many_short = calls > _FEW_CALLS and nbytes < calls * _SHORT_CALL_BYTES
        self._patience = calls * _SLOW_CALL_SECONDS if many_short else 0

    def __enter__(self) -> None:
        global _floor
        floor, self._held = _floor, None
        if self._patience and floor.acquire(timeout=self._patience):
            self._held = floor
        elif self._patience:
            _floor = threading.RLock()  # its holder may be gone for good, after Ctrl-C or a fork

    def __exit__(self, *exception: object) -> None:
        if self._held:
            self._held.release()
