"""Where the tasks of a copy run: on threads here, or on a dask.distributed cluster."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from typing import Any
from weakref import WeakValueDictionary

from blazarr.cancellation import PATIENCE, Cancellation
from blazarr.config import Settings
from blazarr.engine import cores, pool
from blazarr.errors import StorageError, ZarrUserWarning
from blazarr.storage import MemoryStore, StorePath, ZipStore
from blazarr.storage.base import Missing
from blazarr.storage.locks import lock_named

Tasks = Iterable[tuple[str, Callable[[], None]]]

_CONNECT_SECONDS = 15
_WORKER_SECONDS = 60
_ANSWER_SECONDS = 10


class Runner:
    """Runs the tasks in turn, for a caller that is itself one of many."""

    threads = 1

    def require_shared(self, at: StorePath) -> None:
        """Make sure that the tasks see the same storage as the caller, by an object in it."""

    def require_common(self, folder: StorePath, settings: Settings) -> None:
        """Make sure that the caller sees what the tasks write, in a folder that is then removed."""

    def run(self, tasks: Tasks, lanes: int) -> Generator[str, None, None]:
        """Yield the name of each task that has finished. None still runs when this ends."""
        for name, task in tasks:
            pool.check()
            task()
            yield name


class Threads(Runner):
    def __init__(self, settings: Settings) -> None:
        self.threads = cores.thread_count(settings)

    def run(self, tasks: Tasks, lanes: int) -> Generator[str, None, None]:
        token = Cancellation()

        def call(task: Callable[[], None]) -> None:
            # A token remembers one thread's outer token, and a lane never has one.
            with token:
                pool.check()
                task()

        with futures.ThreadPoolExecutor(lanes, "blazarr-copy") as executor:
            try:
                yield from _completed(
                    tasks, lambda task: executor.submit(call, task), futures.wait, 2 * lanes
                )
            finally:
                token.cancel()


class Cluster(Runner):
    """The memory limit holds for each worker process."""

    def __init__(self, client: Any) -> None:
        self._client = client
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        self.threads = max(client.nthreads().values())

    def require_shared(self, at: StorePath) -> None:
        if not all(self._client.run(_exists, at).values()):
            raise StorageError(f"not every dask worker can see {at}; they need storage that they share")

    def require_common(self, folder: StorePath, settings: Settings) -> None:
        # Reading would prove nothing: each worker gets a copy of a store that is held in memory.
        try:
            seen = all(_exists(folder / name) for name in self._client.run(_sign, folder, settings).values())
        finally:
            folder.store.delete_below(folder.path, settings)
        if not seen:
            raise StorageError(
                f"what dask workers write in {folder} is not seen here; they need storage that they share"
            )

    def run(self, tasks: Tasks, lanes: int) -> Generator[str, None, None]:
        import distributed

        name, pending = uuid.uuid4().hex, set()

        def submit(task: Callable[[], None]) -> Any:
            key = f"blazarr-copy-{uuid.uuid4().hex}"
            pending.add(future := self._client.submit(_in_lane, name, lanes, task, key=key))
            pending.difference_update([each for each in pending if each.done()])
            return future

        try:
            yield from _completed(tasks, submit, distributed.wait, 2 * sum(self._client.nthreads().values()))
        except BaseException:
            self._end(name, lanes, list(pending))
            raise

    def _end(self, name: str, lanes: int, pending: list[Any]) -> None:
        """dask cannot cancel a task that has begun, and one would write into whatever replaces this copy."""
        options = {"on_error": "ignore", "callback_timeout": _ANSWER_SECONDS}
        try:
            self._client.cancel(pending)
            while any(self._client.run(_stop, name, lanes, **options).values()):
                time.sleep(PATIENCE)
        except Exception:  # the cluster itself may be what failed
            message = "the dask cluster does not answer, so tasks of this copy may still be running"
            warnings.warn(message, ZarrUserWarning, stacklevel=1)


def _completed(
    tasks: Tasks, submit: Callable[[Callable[[], None]], Any], wait: Callable[..., Any], ahead: int
) -> Iterator[str]:
    names: dict[Any, str] = {}

    def collect() -> Iterator[str]:
        for future in wait(list(names), return_when=futures.FIRST_COMPLETED).done:
            future.result()
            yield names.pop(future)

    for name, task in tasks:
        names[submit(task)] = name
        if len(names) >= ahead:
            yield from collect()
    while names:
        yield from collect()


def _exists(at: StorePath) -> bool:
    try:
        with at.store.open(at.path) as reader:
            return reader.size >= 0
    except Missing:
        return False


def _sign(folder: StorePath, settings: Settings) -> str:
    folder.store.put(folder.key(name := uuid.uuid4().hex), [b""], settings)
    return name


class _Lanes:
    """One run's tasks on a worker, which may have more threads than the limit has room for blocks."""

    def __init__(self, count: int) -> None:
        self.seats, self.token = threading.Semaphore(count), Cancellation()
        self.running: set[int] = set()


_lanes: WeakValueDictionary[str, _Lanes] = WeakValueDictionary()
# Kept, since a task may still be on its way to the worker.
_stopped: set[_Lanes] = set()


def _lanes_named(name: str, count: int) -> _Lanes:
    with lock_named(_lanes_named):
        return _lanes.setdefault(name, _Lanes(count))


def _in_lane(name: str, count: int, task: Callable[[], None]) -> None:
    lanes = _lanes_named(name, count)
    lanes.running.add(thread := threading.get_ident())
    try:
        with lanes.seats, lanes.token:
            pool.check()
            task()
    finally:
        lanes.running.remove(thread)


def _stop(name: str, count: int) -> bool:
    """Returns whether any task of the run has yet to end."""
    _stopped.add(lanes := _lanes_named(name, count))
    lanes.token.cancel()
    return bool(lanes.running)


@contextlib.contextmanager
def runner_for(scheduler: Any, target: StorePath, settings: Settings) -> Iterator[Runner]:
    if scheduler is None:
        yield Threads(settings)
        return
    if isinstance(target.store, MemoryStore | ZipStore) or target.store.transactional:
        raise ValueError(
            f"dask workers cannot write to {target}; give a directory or a bucket that they share"
        )
    try:
        from distributed import Client
        from distributed.comm import get_address_host
    except ImportError:
        raise ValueError("a scheduler needs dask.distributed: pip install 'blazarr[dask]'") from None
    if isinstance(scheduler, Client):
        yield Cluster(scheduler)
        return
    if isinstance(scheduler, str):
        try:  # A client would take twice its timeout to say so, and then print a traceback.
            get_address_host(scheduler)
        except ValueError as cause:
            raise ValueError(f"{scheduler!r} is not a scheduler's address: {cause}") from None
    with Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False) as client, client.as_current():
        yield Cluster(client)
