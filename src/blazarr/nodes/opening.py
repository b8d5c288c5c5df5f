"""The arguments that say which node to open, and how."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from blazarr.config import ArrayConfig, Settings, current
from blazarr.errors import (
    ArrayNotFoundError,
    ContainsArrayError,
    GroupNotFoundError,
    NodeNotFoundError,
    NodeTypeValidationError,
    ZarrUserWarning,
)
from blazarr.format import ArrayMetadata, GroupMetadata
from blazarr.nodes.documents import Stored
from blazarr.storage.path import StorePath

Mode = Literal["r", "r+", "a", "w", "w-"]
M = TypeVar("M", ArrayMetadata, GroupMetadata)


def warn_unused(**options: Any) -> None:
    """For zarr-python's keywords that have no effect there either."""
    for name, value in options.items():
        if value is not None:
            warnings.warn(f"{name!r} does nothing in blazarr", ZarrUserWarning, stacklevel=3)


def array_config(config: Any, **extra: Any) -> ArrayConfig:
    """From a mapping, or the `config` of an array of either library; `extra` wins where it is not None."""
    if isinstance(config, Settings):
        process = current()._asdict()
        config = {name: value for name, value in config._asdict().items() if value != process[name]}
    elif hasattr(config, "to_dict"):
        config = {name: getattr(config, name) for name in ("order", "write_empty_chunks")}
    result = ArrayConfig(config)
    given = {name: value for name, value in extra.items() if value is not None}
    checked = ArrayConfig(given).overrides
    result.overrides |= {name: checked[name] for name in given}
    return result


def not_found(at: StorePath, kind: str, zarr_format: int | None) -> NodeNotFoundError:
    error = ArrayNotFoundError if kind == "array" else GroupNotFoundError
    is_zip = at.store.remote and str(at).lower().endswith(".zip")
    hint = "; to read a remote zip file, put 'zip::' before its URL" if is_zip else ""
    return error(f"no Zarr {f'v{zarr_format} ' if zarr_format else ''}{kind} is at {at}{hint}")


def parse_as(stored: Stored, kind: type[M]) -> M:
    metadata = stored.parse()
    if isinstance(metadata, kind):
        return metadata
    if kind is GroupMetadata:
        raise ContainsArrayError(f"{stored.at} is an array, not a group: use open_array")
    raise NodeTypeValidationError(f"{stored.at} is a group, not an array: use open_group")


def check_keywords(caller: str, keywords: Iterable[str], *takers: Callable[..., Any]) -> None:
    """Refuse unknown keywords even when the node exists and none of `takers` will be called."""
    for name in keywords:
        if not any(name in (taker.__kwdefaults__ or ()) for taker in takers):
            raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}")
