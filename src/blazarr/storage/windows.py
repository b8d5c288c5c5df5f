"""Windows refuses to replace or delete a file that is open, and to open one while that is done to it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from blazarr.cancellation import sleep

T = TypeVar("T")

IS_WINDOWS = os.name == "nt"

# A lack of rights gives the same error, and so shows only after the first two of these.
_WRITER_SECONDS = 10.0
_OPENING_SECONDS = 2.0
# Short, since a reader that gives way may itself hold a file that a writer waits for.
_GIVING_WAY_SECONDS = 1.0
_PAUSE = 0.002
_JUNCTION_TAG = 0xA0000003

# The files whose readers a writer in this process is waiting out.
awaited: set[str] = set()


def pause() -> None:
    sleep(_PAUSE)


def _retried(seconds: float, call: Callable[..., T], *arguments: Any) -> T:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call(*arguments)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        pause()


def past_writers(call: Callable[..., T], *arguments: Any) -> T:
    """For a call that opens a file."""
    return _retried(_OPENING_SECONDS, call, *arguments)


def past_readers(call: Callable[..., None], *paths: str) -> None:
    """Replace or delete the last of the paths, whose lock is held."""
    if not IS_WINDOWS:
        return call(*paths)
    try:
        awaited.add(paths[-1])
        return _retried(_WRITER_SECONDS, call, *paths)
    except PermissionError as error:
        error.add_note("Windows also says so while any program has the file open")
        raise
    finally:
        awaited.discard(paths[-1])


def give_way(path: str) -> None:
    """Readers that overlap would never leave a writer its moment."""
    deadline = time.monotonic() + _GIVING_WAY_SECONDS
    while path in awaited and time.monotonic() < deadline:
        pause()


def is_junction(path: str) -> bool:
    """Windows' usual link to a folder, which Python takes for the folder itself."""
    if IS_WINDOWS:
        with suppress(FileNotFoundError, NotADirectoryError):
            return getattr(os.lstat(path), "st_reparse_tag", 0) == _JUNCTION_TAG
    return False
