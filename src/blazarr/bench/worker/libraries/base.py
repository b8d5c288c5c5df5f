"""What an adapter provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..layout import Layout, Selection
from ..meters import cores

REQUESTS_IN_FLIGHT = 64


class Unsupported(Exception):
    """The library cannot do this; the row is skipped, not failed."""


class OpenArray:
    """An array that takes NumPy's indexing."""

    def __init__(self, native: Any) -> None:
        self.native = native

    def read(self, key: Selection) -> Any:
        return self.native[key]

    def reader(self, key: Selection) -> Callable[[Selection], Any]:
        """The best way to read selections of this kind, chosen before the clock starts."""
        return self.read

    def write(self, key: Selection, value: Any) -> None:
        self.native[key] = value

    def finish(self) -> None:
        """Make what was written visible to others."""


class BoxArray(OpenArray):
    """An array that takes only integers and unit-step slices; other reads are done as its users would."""

    def __init__(self, native: Any, read_unit: Sequence[int]) -> None:
        super().__init__(native)
        self.read_unit = read_unit  # what the library decodes to return any part of it

    def reader(self, key: Selection) -> Callable[[Selection], Any]:
        if is_box(key):
            return self.read
        axes = [axis for axis, item in enumerate(key) if isinstance(item, np.ndarray)]
        sparse = len(axes) == 1 and len(key[axes[0]]) * self.read_unit[axes[0]] < self.native.shape[axes[0]]
        return self.read_each if sparse else self.read_around

    def read_around(self, key: Selection) -> Any:
        """Read the box that holds the selection, and pick from it."""
        box, inside = [], list(key)
        for axis, item in enumerate(key):
            if isinstance(item, np.ndarray):
                box.append(slice(int(item.min()), int(item.max()) + 1))
                inside[axis] = item - item.min()
            else:
                box.append(slice(item.start, item.stop))
                inside[axis] = slice(None, None, item.step)
        return np.ascontiguousarray(self.read(tuple(box))[tuple(inside)])

    def read_each(self, key: Selection) -> Any:
        axis = next(axis for axis, item in enumerate(key) if isinstance(item, np.ndarray))
        keys = [(*key[:axis], slice(index, index + 1), *key[axis + 1 :]) for index in key[axis].tolist()]
        return np.concatenate([self.read(one) for one in keys], axis)

    def write(self, key: Selection, value: Any) -> None:
        if not is_box(key):
            raise Unsupported("writes only boxes")
        self.write_box(key, value)

    def write_box(self, key: Selection, value: Any) -> None:
        self.native[key] = value


def is_box(key: Selection) -> bool:
    return all(isinstance(item, int) or (isinstance(item, slice) and item.step is None) for item in key)


class Library:
    """Made in the measuring process, which is when the library is imported."""

    name: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]  # each "name" or "name>=1.2"; the first gives its version
    schemes: ClassVar[tuple[str, ...] | None] = ("file", "s3")  # None is any
    s3_package: ClassVar[str | None] = None  # needed only there
    shared_modules: ClassVar[tuple[str, ...]] = ()  # slow to import, and used by other adapters too
    can_write: ClassVar[bool] = True
    icechunk: ClassVar[bool] = False  # its arrays live in a repository, so it cannot share files

    def __init__(self, threads: int | None, callers: int) -> None:
        self.limited = threads is not None
        self.threads = threads or cores()
        self.pool_size = threads * callers if threads else cores()  # where callers share one pool
        self.set_up()

    def set_up(self) -> None:
        pass

    def create(self, url: str, layout: Layout) -> None:
        """Make an empty array, if the metadata document at `url` is not enough."""

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        raise Unsupported("only appends frames")

    @staticmethod
    def forget() -> None:
        """Drop what the process remembers of the files, apart from open arrays."""

    def stream(self, url: str, layout: Layout) -> Callable[[Any], None]:
        """A function that appends frames one by one and finishes the array."""
        raise Unsupported("has no streaming writer")
