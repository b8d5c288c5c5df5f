"""Going through a hierarchy in order, while a remote store is asked for what comes next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from blazarr.config import Settings
from blazarr.engine import map_requests
from blazarr.storage.base import Store

T = TypeVar("T")

# A stretch of a walk: its items, or a function that asks the store and gives the stretches that replace it.
Stretch: TypeAlias = Iterable[T] | Callable[[], "list[Stretch[T]]"]

# Functions called in one round, for each request in flight. A walk that is cut short wastes a few rounds.
_AHEAD = 4


def unfold(store: Store, first: Stretch[T], settings: Settings) -> Iterator[T]:
    """All the items. An error is raised when the walk reaches the place where it arose."""
    stack = [first]  # the next stretch is last
    most = _AHEAD * settings.concurrency if store.remote else 1
    while stack:
        if not callable(upcoming := stack[-1]):
            del stack[-1]
            yield from upcoming
            continue
        waiting = (place for place in reversed(range(len(stack))) if callable(stack[place]))
        places = list(itertools.islice(waiting, most))
        answers = _ask(store, [stack[place] for place in places], settings)
        for place, answer in zip(places, answers, strict=True):
            stack[place : place + 1] = reversed(answer)


def _ask(store: Store, stretches: list[Stretch[T]], settings: Settings) -> list[list[Stretch[T]]]:
    failed = False

    def ask(stretch: Stretch[T]) -> list[Stretch[T]]:
        nonlocal failed
        if failed or not callable(stretch):  # The store may be down, and each request would wait in vain.
            return [stretch]
        try:
            return stretch()
        except Exception as error:
            failed = True
            return [_raising(error)]

    return map_requests(store, ask, stretches, settings)


def _raising(error: Exception) -> Iterator[T]:
    yield from ()
    raise error
