"""The protocol of `file_lock` for many small files, each step taken for all of them before the next.

Next to no Python then runs between the system calls, so threads do not fight for the GIL. No lock is waited
for, so none can deadlock. Whatever is unusual is left to a `FlockWriter`, which waits, or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.storage import descriptors, file_lock, linux


def takes(data: Buffer | None, settings: Settings) -> bool:
    """Whether `replace` does all that a writer would."""
    plain = file_lock.HAS_FLOCK and settings.file_locks and not settings.durable
    return plain and data is not None and len(data) < linux.LEAST_RESERVED_BYTES


def replace(paths: Sequence[str], objects: Sequence[Buffer], may_replace: Callable[[int], bool]) -> int:
    """Replace the first few files, and count them. `may_replace` is asked once that many are locked."""
    fds: list[int] = []
    renamed: list[None] = []
    partials = list(map(file_lock.partial_of, paths[: descriptors.claim(len(paths))]))
    try:
        try:
            file_lock.create(fds, partials)
            if not (file_lock.lock_all(fds, partials) and may_replace(len(fds))):
                return 0
            if list(map(os.write, fds, objects)) != list(map(len, objects[: len(fds)])):
                return 0
        except OSError:
            return 0
        renamed.extend(map(os.replace, partials, paths))
        return len(renamed)
    finally:
        try:
            file_lock.abandon(fds, partials, len(renamed))
        finally:  # again, for whatever Ctrl-C or an error has left
            file_lock.abandon(fds, partials, len(renamed))
            descriptors.give_back()
