"""The streaming writer: gathers frames into layers of chunks, and hands those to a background thread."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import traceback
import warnings
import weakref
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from blazarr.forking import at_end_of_worker
from blazarr.green import lock_for_io
from blazarr.locking import is_mine
from blazarr.nodes.background import Background
from blazarr.nodes.publishing import Publisher

if TYPE_CHECKING:
    from blazarr.array import Array

# Thin layers are gathered up to this size, so that handing them over costs little.
_LEAST_BUFFER_BYTES = 16 << 20
# Room for the frames that arrive while a layer is stored: this much, or a quarter of a larger layer.
_SPARE_BYTES = 32 << 20
_FINALIZER_PATIENCE_SECONDS = 10


class ArrayWriter:
    """Appends frames along an array's first axis. Use it in a `with` block.

    A frame is the array's last two axes (the last one of a 2-D array, an element of a 1-D one). Frames fill
    the axes before those in C order.
    """

    _closer: threading.Thread | None = None

    def __init__(self, array: Array) -> None:
        self._background = Background()
        array._engine.require_writable()
        self._where, self._pid, self._lock = array.store_path, os.getpid(), lock_for_io()
        self._publisher = publisher = Publisher(array)
        try:
            shape, axis, stored = publisher.shape, publisher.axis, publisher.engine.array
            self._frame_shape = shape[publisher.leading :]
            self._frames_in_row = publisher.frames_in_row
            row_bytes = math.prod(shape[axis + 1 :]) * stored.dtype.itemsize
            thickness = stored.chunk_shape[axis]
            self._capacity = thickness * max(_LEAST_BUFFER_BYTES // (thickness * row_bytes), 1)
            frames = (min(self._capacity, shape[axis]) if axis else self._capacity) * self._frames_in_row
            spare = max(_SPARE_BYTES * self._frames_in_row // row_bytes, frames // 4, 1)
            self._buffer = np.empty((frames, *self._frame_shape), stored.dtype)
            self._spare = np.empty((min(frames, spare), *self._frame_shape), stored.dtype)
            # The row that the buffer starts at, and the frames in the buffer.
            self._row, self._held = shape[0] * publisher.rows_in_index, 0
            # The buffer that the background thread may be reading.
            self._lent: NDArray[Any] | None = None
            # The thread holds the publisher, which the collector would take apart before `__del__` runs.
            self._background.start("blazarr-writer", lambda: publisher.release())
            _open_writers.add(self)
            at_end_of_worker(_end_worker, priority=1)  # before zip files are saved
        except BaseException:
            self._stop()
            publisher.release()
            raise

    @property
    def _closed(self) -> bool:
        return not self._background.takes_work

    @property
    def _is_left_open(self) -> bool:
        return not (self._closed or self._closer) and self._pid == os.getpid()

    def append(self, frames: Any) -> None:
        """Add one frame, or several along leading axes. They are copied, and wait if storage is behind."""
        self._require_open()
        values = self._as_frames(frames)
        if is_mine(self._lock):
            raise RuntimeError(f"a signal's handler cannot append to {self._where} within another call")
        with self._lock:
            self._require_open()
            if self._background.failure is not None or self._lent is self._buffer:  # as after Ctrl-C
                self._wait()
            while len(values):
                self._require_open()
                self._publisher.stream.feeder = threading.get_ident()
                rows = self._rows_wanted((self._held + len(values)) // self._frames_in_row)
                wanted = rows * self._frames_in_row
                if self._held == len(self._buffer):
                    self._move_to_large_buffer()
                taken = values[: min(wanted, len(self._buffer)) - self._held]
                self._buffer[self._held : self._held + len(taken)] = taken
                self._held, values = self._held + len(taken), values[len(taken) :]
                if self._held == wanted:
                    self._hand_over(self._buffer, wanted, flush=False)
                    # One statement, so that Ctrl-C cannot leave the buffers and the position at odds.
                    self._buffer, self._spare, self._row, self._held = (
                        self._spare,
                        self._buffer,
                        self._row + rows,
                        0,
                    )

    def flush(self) -> None:
        """Publish every frame so far. The rest of an unfinished index on the first axis reads as fill."""
        self._require_open()
        flush = self._flush_aside if is_mine(self._lock) else self._flush
        with self._lock:
            self._require_open()
            flush()

    def close(self) -> None:
        """Publish every frame so far, and stop."""
        # The collector calls this for a generator that was left within `with`, and may do so on any thread.
        if self not in _open_writers or threading.current_thread().name in ("blazarr", "blazarr-writer"):
            self._close_aside()
        else:
            self._close()

    def _close_aside(self) -> None:
        """The collector may have stopped a thread that closing needs, or one that holds a lock."""
        if self._is_left_open:
            if sys.is_finalizing():  # Python 3.11 would wait for ever for the thread to start.
                raise RuntimeError(f"the writer of {self._where} was not closed in time, and may lose frames")
            self._closer = threading.Thread(target=self._close, name="blazarr-writer", daemon=False)
            self._closer.start()
            self._closer.join(0 if _is_within_call() else _FINALIZER_PATIENCE_SECONDS)

    def _close(self) -> None:
        if self._pid == os.getpid():
            flush = self._flush_aside if is_mine(self._lock) else self._flush
            with self._lock:
                if not self._closed:
                    try:
                        flush()
                    except KeyboardInterrupt:
                        # The frames may not be had again, so only a second one gives them up.
                        if not self._closed:
                            flush()
                        raise
                    finally:
                        self._stop()

    def _flush(self) -> None:
        self._move_to_large_buffer()
        stream = self._publisher.stream
        if stream.feeder is None:
            return
        whole, extra = divmod(self._held, self._frames_in_row)
        padded = (whole + bool(extra)) * self._frames_in_row
        self._buffer[self._held : padded] = self._publisher.engine.metadata.fill
        self._hand_over(self._buffer, padded, flush=True)
        self._wait()
        # The buffer always begins with a row, so an unfinished one stays.
        self._buffer[:extra] = self._buffer[self._held - extra : self._held]
        self._row, self._held, stream.feeder = self._row + whole, extra, None

    def _flush_aside(self) -> None:
        """From a copy, so that the interrupted call finds the buffers and the position as it left them."""
        padded = self._held + -self._held % self._frames_in_row
        frames = np.empty((padded, *self._frame_shape), self._buffer.dtype)
        frames[: self._held] = self._buffer[: self._held]
        frames[self._held :] = self._publisher.engine.metadata.fill
        lent = self._lent
        self._hand_over(frames, padded, flush=True)
        self._wait()
        self._lent = lent

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Also after an error in the block: the frames already taken may not be had again.
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"the writer of {self._where} cannot be pickled: send the array instead")

    def __del__(self) -> None:
        if hasattr(self, "_background") and self._is_left_open:
            self._close_aside()
            warnings.warn(f"the writer of {self._where} was not closed", ResourceWarning, stacklevel=1)

    def _as_frames(self, frames: Any) -> NDArray[Any]:
        values, shape = self._publisher.engine.coerce(frames), self._publisher.shape
        per_frame = len(self._frame_shape)
        matched = values.shape if values.ndim <= per_frame else values.shape[1:]
        if not per_frame <= values.ndim <= len(shape) or matched != shape[len(shape) - len(matched) :]:
            raise ValueError(
                f"cannot append data of shape {values.shape} to {self._where}, whose frames have "
                f"shape {self._frame_shape} and fill the axes of {shape}"
            )
        return values.reshape(-1, *self._frame_shape)

    def _rows_wanted(self, at_hand: int) -> int:
        """How many rows to gather: whole layers of chunks, and no more than it takes to fill an object."""
        shape, axis, stored = self._publisher.shape, self._publisher.axis, self._publisher.engine.array
        at, edge = self._row % shape[axis] if axis else self._row, stored.object_shape[axis]
        least = max(-(-self._held // self._frames_in_row), 1)
        boundary = max((at + at_hand) // edge, -(-(at + least) // edge)) * edge
        if axis:
            boundary = min(boundary, shape[axis])
        return min(self._capacity - at % stored.chunk_shape[axis], boundary - at)

    def _move_to_large_buffer(self) -> None:
        self._wait()
        if len(self._buffer) < len(self._spare):
            self._spare[: self._held] = self._buffer[: self._held]
            self._buffer, self._spare = self._spare, self._buffer

    def _hand_over(self, buffer: NDArray[Any], padded: int, *, flush: bool) -> None:
        self._wait()
        frames, self._lent = buffer[:padded], buffer
        self._background.give(
            functools.partial(self._publisher.store, frames, self._row, self._held, flush=flush)
        )

    def _require_open(self) -> None:
        """Also called before the lock is taken, since a forked child may have inherited it held."""
        if self._closed or self._pid != os.getpid():
            state = "is closed" if self._closed else "belongs to the process that opened it"
            raise ValueError(f"the writer of {self._where} {state}")

    def _wait(self) -> None:
        """Wait for the background thread. Its failure ends the writer, and is raised here."""
        self._background.wait()
        self._lent = None
        if (failure := self._background.failure) is not None:
            self._stop()
            raise failure

    def _stop(self) -> None:
        self._background.stop()
        self._buffer = self._spare = self._lent = np.empty(0)


_open_writers: weakref.WeakSet[ArrayWriter] = weakref.WeakSet()


@atexit.register
def _close_open_writers() -> None:
    with contextlib.ExitStack() as stack:
        for writer in list(_open_writers):
            stack.callback(writer.close)


def _is_within_call() -> bool:
    """Whether the collector has interrupted other work of blazarr's on this thread."""
    modules = {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())}
    return any(name.startswith("blazarr.") for name in modules - {__name__})


def _end_worker() -> None:
    if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
        _close_open_writers()
        return
    # Python has yet to wait for the other threads, and they may have more frames.
    with contextlib.ExitStack() as stack:
        for writer in list(_open_writers):
            if not writer._closed and writer._pid == os.getpid():
                stack.callback(writer.flush)
