"""Operations on whole small objects, and retrying when another writer comes between."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.engine import pool
from blazarr.errors import StorageError
from blazarr.locking import Lock, not_again
from blazarr.storage.base import Conflict, Missing, Store
from blazarr.storage.locks import lock_named

R = TypeVar("R")

_PATIENCE_SECONDS = 600
_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5
# Few, since a store's answers may never agree.
_MOST_READS = 8


def attempts(store: Store, key: str) -> Iterator[None]:
    """One item for each try at an object. Random pauses between them spread the rivals out."""
    yield
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        # Not `random`: forked rivals would draw the same pauses.
        time.sleep(pause * os.urandom(1)[0] / 255)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        pool.check()
        yield
    raise StorageError(f"{store.url(key)}: other writers came first at every try for {_PATIENCE_SECONDS} s")


def read_steadily(store: Store, read: Callable[[], R]) -> R:
    """Repeat a read in parts until no writer replaces an object in the middle of it."""
    key = ""
    for _ in islice(attempts(store, key), _MOST_READS):
        try:
            return read()
        except Conflict as conflict:
            key = str(conflict)
    raise StorageError(f"{store.url(key)} changed its size or version during each of {_MOST_READS} reads")


def update_object(
    store: Store,
    key: str,
    settings: Settings,
    change: Callable[[Buffer | None], Buffer | None],
    *,
    repeatable: bool = True,
) -> None:
    """Replace an object by `change` of it (of None, if absent), with no other writer between.

    `change` may be called again, and returns None to leave the object as it is. Unless applying it twice
    is harmless (`repeatable`), an update that may or may not have landed is an error.
    """
    url = store.url(key)
    turn = lock_named((update_object, url, threading.get_ident()), Lock)  # lest it wait for itself
    for _ in attempts(store, key):
        try:
            with not_again(turn, f"change {url}"), store.begin(key, settings) as writer:
                try:
                    with writer.previous() as reader:
                        old = reader.read_all()
                except Missing:
                    old = None
                new = change(old)
                # Not left to the end of the block, which Ctrl-C can skip.
                return writer.abort() if new is None else writer.conclude([new])
        except Conflict as conflict:
            if conflict.uncertain and not repeatable:
                raise StorageError(
                    f"{url}: the store's answer was lost while another writer was at work, "
                    "so this change may or may not have been made"
                ) from None
