"""What keeps a fork from hanging or misleading a client: its threads, connections and open files."""

from __future__ import annotations

import io
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from blazarr.errors import StorageError
from blazarr.forking import register_at_fork

_PACKAGES = ("obstore", "icechunk")

_used: set[str] = set()
_running_at_fork: set[str] = set()
_used_by_parent: set[str] = set()
# The parent had such threads, started without blazarr. They may have been another package's.
_suspected: set[str] = set()
_connected: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_kept_alive: list[list[object]] = []


def keep_in_children(client: object) -> None:
    """A child that collected its copy would take the sockets off the event loop that the parent waits on."""
    _connected[id(client)] = client


def is_inherited(client: object) -> bool:
    """Whether a kept client came by a fork, and not by a pickle."""
    return any(kept is client for clients in _kept_alive for kept in clients)


def path_of(file: Any) -> str | None:
    """A path that opens this very file again, with a position of its own, even if it was moved or deleted."""
    if type(file) in (io.FileIO, io.BufferedReader, io.BufferedRandom):
        for path in (str(file.name), f"/proc/self/fd/{file.fileno()}"):
            with suppress(OSError):
                if os.path.samestat(os.stat(path), os.fstat(file.fileno())):
                    return path
    return None


def _has_workers() -> bool:
    with suppress(OSError):
        for task in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{task}/comm", "rb") as name:
                if name.read().startswith(b"tokio"):
                    return True
    return False


def _before_fork() -> None:
    _kept_alive.append([ref() for ref in _connected.valuerefs()])
    loaded = {package for package in _PACKAGES if package in sys.modules}
    if loaded - _used and _has_workers():
        _running_at_fork.update(loaded)


def _in_child() -> None:
    _used_by_parent.update(_used)
    _suspected.update(_running_at_fork)
    # Older releases of fsspec would wait for ever on the parent's event loop, whose thread is gone.
    asyn: Any = sys.modules.get("fsspec.asyn")
    if hasattr(asyn, "reset_lock") and not hasattr(asyn, "reset_after_fork"):
        asyn.reset_lock()


register_at_fork(before=_before_fork, after_in_parent=_kept_alive.pop, after_in_child=_in_child)


def claim(package: str) -> bool:
    """Whether `package` works in this process. If so, it is taken to be in use from now on."""
    if package in _used_by_parent:
        return False
    if package in _suspected:
        # Opening an icechunk repository here would have started workers, unless the parent's were icechunk's.
        if package == "obstore" or not _has_workers():
            return False
        _suspected.discard(package)
    _used.add(package)
    return True


def refusal(package: str, where: str) -> StorageError:
    return StorageError(
        f"cannot use {where}: {package} would hang, since this process was forked from one that had used it. "
        "Start workers with the 'spawn' or 'forkserver' start method, for instance "
        "multiprocessing.get_context('spawn'), or DataLoader(multiprocessing_context='forkserver')"
    )
