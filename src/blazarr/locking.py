"""A lock that Ctrl-C cannot leave held by a `with` statement."""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable

if sys.version_info[:2] == (3, 14):

    class Lock(_thread.RLock):  # type: ignore[misc]
        """This release looks for signals after a built-in `__enter__`, before the block is guarded."""

        _recursion_count: Callable[[], int]

        def __enter__(self) -> bool:  # type: ignore[override]
            depth = self._recursion_count()
            try:
                return self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise

else:
    Lock = _thread.RLock
