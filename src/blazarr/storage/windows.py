"""Windows refuses to replace or delete a file that is open, and to open one while that is done to it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from blazarr.cancellation import stop_if_cancelled

T = TypeVar("T")

IS_WINDOWS = os.name == "nt"

# A lack of rights gives the same error, and shows only after so many seconds.
READER_SECONDS = 10.0
RENAME_SECONDS = 2.0
_PAUSE = 0.002


def pause() -> None:
    stop_if_cancelled()
    time.sleep(_PAUSE)


def patiently(seconds: float, call: Callable[..., T], *arguments: Any) -> T:
    """On Windows, call again while permission is denied, for so many seconds. Elsewhere, call once."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call(*arguments)
        except PermissionError:
            if not IS_WINDOWS or time.monotonic() > deadline:
                raise
        pause()
