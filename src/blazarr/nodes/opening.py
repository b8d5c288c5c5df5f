"""The arguments that say which node to open, and how."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from blazarr.config import BOUND_AT_OPEN, ArrayConfig, Settings, current, parse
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
    """For keywords that are accepted only so that other libraries' programs run."""
    for name, value in options.items():
        if value is not None:
            warnings.warn(f"{name!r} does nothing in blazarr", ZarrUserWarning, stacklevel=3)


def array_config(config: Any, **extra: Any) -> ArrayConfig:
    """From a mapping, or the `config` of an array of either library; `extra` wins where it is not None."""
    given = {name: value for name, value in extra.items() if value is not None}
    return laid_over(ArrayConfig(_changes(config, current())), given)


def laid_over(base: ArrayConfig, config: Any) -> ArrayConfig:
    result = ArrayConfig(base)
    if config is not None:
        result.overrides |= parse(_changes(config, base.resolve()))
    return result


def _changes(config: Any, base: Settings) -> Any:
    if isinstance(config, Settings):
        return {name: value for name, value in config._asdict().items() if value != getattr(base, name)}
    if hasattr(config, "to_dict"):
        return {name: getattr(config, name) for name in BOUND_AT_OPEN if hasattr(config, name)}
    return config


def not_found(at: StorePath, kind: str, zarr_format: int | None) -> NodeNotFoundError:
    error = ArrayNotFoundError if kind == "array" else GroupNotFoundError
    is_zip = at.store.remote and str(at).lower().endswith((".zip", ".ozx"))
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
