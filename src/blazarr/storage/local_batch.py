"""The protocol of `file_lock` for many small files, each step taken for all of them before the next.

Next to no Python then runs between the system calls, so threads do not fight for the GIL. No lock is waited
for, so none can deadlock. Whatever is unusual is left to a `FlockWriter`, which waits, or names the fault.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from blazarr.buffers import Buffer
from blazarr.config import Settings
from blazarr.storage import file_lock, linux

# Past this many locks in the process, each thread takes one at a time, since descriptors are limited.
_MOST_LOCKS = 128


def takes(data: Buffer | None, settings: Settings) -> bool:
    """Whether `replace` does all that a writer would."""
    plain = file_lock.HAS_FLOCK and settings.file_locks and not settings.durable
    return plain and data is not None and len(data) < linux.LEAST_RESERVED_BYTES


def replace(paths: Sequence[str], objects: Sequence[Buffer], may_replace: Callable[[int], bool]) -> int:
    """Replace the first few files, and count them. `may_replace` is asked once that many are locked."""
    partials = list(map(file_lock.partial_of, paths))
    fds: list[int] = []
    renamed: list[None] = []
    try:
        try:
            for partial in partials:
                fds.append(file_lock.create(partial, file_lock.CREATE))
                if len(file_lock.registered) >= _MOST_LOCKS:
                    break
            if not (file_lock.lock_all(fds, partials) and may_replace(len(fds))):
                return 0
            if list(map(os.write, fds, objects)) != list(map(len, objects[: len(fds)])):
                return 0
        except OSError:
            return 0
        renamed.extend(map(os.replace, partials[: len(fds)], paths))
        return len(renamed)
    finally:
        try:
            file_lock.release(*fds[: len(renamed)])
        finally:
            for fd, partial in zip(fds[len(renamed) :], partials[len(renamed) :], strict=False):
                file_lock.abandon(fd, partial)
