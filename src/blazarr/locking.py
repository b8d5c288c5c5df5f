"""A lock that Ctrl-C cannot leave held by a `with` statement, and a wait that it cannot spoil."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable

from blazarr.cancellation import PATIENCE

if sys.version_info[:2] == (3, 14):

    class Lock(_thread.RLock):  # type: ignore[misc]
        """This release looks for signals after a built-in `__enter__`, before the block is guarded."""

        _recursion_count: Callable[[], int]

        def __enter__(self) -> bool:  # type: ignore[override]
            depth = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise

else:
    Lock = _thread.RLock


def is_mine(lock: Lock) -> bool:
    """Whether this thread holds it already, as it may when it runs a signal's handler or a finalizer."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def not_again(lock: Lock, action: str) -> Lock:
    """The lock, for a `with` block that must not begin within another."""
    if is_mine(lock):
        raise RuntimeError(f"a signal's handler or a finalizer cannot {action} within another call on it")
    return lock


class Bell:
    """Wakes a thread, now or when it next waits. The waiter must look again for what it waits for.

    Ctrl-C can stop `threading`'s conditions halfway, so that a lock stays held or a thread is never woken.
    """

    __slots__ = ("_silence",)

    def __init__(self) -> None:
        self._silence = _thread.allocate_lock()
        self._silence.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105
            self._silence.release()
        except RuntimeError:  # it is ringing already
            pass

    def wait(self) -> None:
        """Also returns after a short while."""
        self._silence.acquire(timeout=PATIENCE)
