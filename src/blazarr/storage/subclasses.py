"""With `import blazarr as zarr`, a subclass that was written for zarr-python's store extends blazarr's."""

from __future__ import annotations

import inspect
import warnings

from blazarr.errors import ZarrUserWarning
from blazarr.storage.base import Store

_ZARR_METHODS = (
    *("open", "_open", "get", "get_partial_values", "exists", "getsize", "getsize_prefix", "is_empty"),
    *("set", "_set_many", "set_if_not_exists", "delete", "delete_dir", "clear"),
    *("list", "list_dir", "list_prefix"),
)
_ADVICE = "Derive it from zarr-python's store instead, which blazarr takes too"


def check_overrides(kind: type[Store]) -> None:
    """Refuse coroutines that hide a store's own methods, and warn of those that will never run."""
    if kind.__module__.startswith("blazarr."):
        return
    written = [name for name in _ZARR_METHODS if _is_async(getattr(kind, name, None))]
    if hiding := [name for name in written if hasattr(Store, name)]:
        raise TypeError(
            f"the store {kind.__name__} replaces blazarr's private {', '.join(hiding)} with zarr-python's. "
            + _ADVICE
        )
    if written:
        message = f"blazarr never calls {', '.join(written)} of the store {kind.__name__}. {_ADVICE}"
        warnings.warn(message, ZarrUserWarning, stacklevel=1)


def _is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
