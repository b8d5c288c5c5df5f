"""The loop of a measuring process: call what the parent sends, and reply with plain values."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any

from .libraries import Unsupported

# Comes before the first reply, and after whatever the environment printed as it started.
READY = b"blazarr's worker replies from here on\n"
_NAME_IN_PARENT = "blazarr.bench.worker"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module.replace(_NAME_IN_PARENT, str(__package__)), name)


def serve() -> None:
    # Libraries print, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # a fork that kept it open would hide this process's death
        os.register_at_fork(after_in_child=replies.close)
    replies.write(READY)
    replies.flush()
    state: dict[str, Any] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            function, arguments = _Unpickler(sys.stdin.buffer).load()
            reply = ("ok", function(state, *arguments))
        except Unsupported as error:
            reply = ("skipped", str(error))
        except BaseException as error:  # a Rust panic is not an Exception
            reply = ("failed", f"{type(error).__name__}: {error}")
        pickle.dump(reply, replies, protocol=4)
        replies.flush()
    os._exit(0)
