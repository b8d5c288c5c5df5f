"""Runs reads and writes: plans become batches, and batches run on the thread pool."""

from blazarr.engine.caches import forget_cached
from blazarr.engine.core import Engine
from blazarr.engine.objects import update_object
from blazarr.engine.requests import map_changes, map_requests

__all__ = ["Engine", "forget_cached", "map_changes", "map_requests", "update_object"]
