"""Stopping a call from another thread."""

from __future__ import annotations

import threading
import time
from typing import Self

from blazarr.forking import register_at_fork

# How many seconds a wait may last before it looks whether its call was cancelled.
PATIENCE = 0.05


class Cancelled(Exception):
    """The call was cancelled, or another of its tasks failed."""


class Cancellation:
    """Stops the calls made inside `with token:`, at their next step or while they wait for an object."""

    def __init__(self) -> None:
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True

    def __enter__(self) -> Self:
        self._outer, present.token = present.token, self
        return self

    def __exit__(self, *exception: object) -> None:
        present.token = self._outer


class _Present(threading.local):
    token: Cancellation | None = None


present = _Present()


def stop_if_cancelled() -> None:
    if (token := present.token) is not None and token.cancelled:
        raise Cancelled


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while True:
        stop_if_cancelled()
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, PATIENCE))


register_at_fork(after_in_child=lambda: setattr(present, "token", None))
