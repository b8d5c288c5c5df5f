"""How much Python and NumPy allocate during a block."""

import contextlib
import tracemalloc
from types import SimpleNamespace


@contextlib.contextmanager
def traced():
    """Gives an object whose `peak`, in bytes, is set when the block ends."""
    memory = SimpleNamespace()
    tracemalloc.start()
    try:
        yield memory
        memory.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
