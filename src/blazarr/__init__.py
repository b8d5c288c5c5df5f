"""Fast, safe Zarr arrays in pure Python, with zarr-python's API."""

import sys
from types import FunctionType
from typing import TYPE_CHECKING

from blazarr import codecs, config, errors, storage
from blazarr.api import (
    consolidate_metadata,
    create_group,
    group,
    load,
    open,
    open_array,
    open_consolidated,
    open_group,
    open_like,
    save,
    save_array,
    save_group,
)
from blazarr.array import Array
from blazarr.async_array import AsyncArray
from blazarr.group import Group
from blazarr.imports import _restore

# As in zarr-python, `blazarr.array` and `blazarr.group` are functions; they hide the modules of those names.
from blazarr.nodes.factories import (
    array,
    create,
    create_array,
    empty,
    empty_like,
    from_array,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)

__version__ = "0.1.0"

__all__ = [
    "Array",
    "AsyncArray",
    "Group",
    "array",
    "codecs",
    "config",
    "consolidate_metadata",
    "create",
    "create_array",
    "create_group",
    "empty",
    "empty_like",
    "errors",
    "from_array",
    "full",
    "full_like",
    "group",
    "load",
    "ones",
    "ones_like",
    "open",
    "open_array",
    "open_consolidated",
    "open_group",
    "open_like",
    "save",
    "save_array",
    "save_group",
    "storage",
    "zeros",
    "zeros_like",
]

# A pickle then names the package first, as it must where threads may be the first to load it: see `imports`.
for _public in (_restore, *map(globals().__getitem__, __all__)):
    if isinstance(_public, FunctionType):
        _public.__module__ = __name__

if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.

    def __getattr__(name):
        """`blazarr.tools` loads on first use."""
        if name == "tools":
            import blazarr.tools  # noqa: F401  A statement, which PyInstaller can follow.

            return sys.modules["blazarr.tools"]
        raise AttributeError(f"module 'blazarr' has no attribute {name!r}")
