"""Many calls that do nothing but wait on a store."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from blazarr.config import Settings
from blazarr.engine import pool, tuning
from blazarr.storage.base import Store

T = TypeVar("T")
R = TypeVar("R")


def map_changes(store: Store, change: Callable[[T], object], items: Iterable[T], settings: Settings) -> None:
    """`map_requests` for changes to nodes, which a transactional store must get in order."""
    width = 1 if store.transactional else tuning.requests_at_once(store, settings)
    pool.run(items, change, width, abandon=True)


def map_requests(store: Store, function: Callable[[T], R], items: Iterable[T], settings: Settings) -> list[R]:
    """`function` of each item: all at once on a remote store, otherwise in turn."""
    results: dict[int, R] = {}

    def call(numbered: tuple[int, T]) -> None:
        results[numbered[0]] = function(numbered[1])

    pool.run(enumerate(items), call, tuning.requests_at_once(store, settings), abandon=True)
    return [results[number] for number in range(len(results))]
