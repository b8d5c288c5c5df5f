"""Settings for the process (`set`, `get`, `reset`) and for one array (its `config=` argument)."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from blazarr.errors import ZarrUserWarning

__all__ = ["get", "pprint", "reset", "set"]


class Settings(NamedTuple):
    """Every setting, each named by the last part of its key."""

    max_workers: int | None = None
    concurrency: int = 64
    order: Literal["C", "F"] = "C"
    write_empty_chunks: bool = False
    read_missing_chunks: bool = True
    target_shard_size_bytes: int | None = None
    validate_checksums: bool = True
    default_zarr_format: Literal[2, 3] = 3
    durable: bool = False
    file_locks: bool = True
    chunk_cache_bytes: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The settings as `config=` takes them."""
        return self._asdict()


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def _count(least: int, *, optional: bool = False) -> Callable[[Any], int | None]:
    def check(value: Any) -> int | None:
        if value is None and optional:
            return None
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"an integer of at least {least}" + (", or None" if optional else ""))
        return operator.index(value)

    return check


def _one_of(*choices: object) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if value not in choices:
            raise ValueError(" or ".join(map(repr, choices)))
        return value

    return check


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "threading.max_workers": _count(1, optional=True),
    "async.concurrency": lambda value: _count(1, optional=True)(value) or Settings().concurrency,
    "array.order": _one_of("C", "F"),
    "array.write_empty_chunks": _flag,
    "array.read_missing_chunks": _flag,
    "array.target_shard_size_bytes": _count(1, optional=True),
    "codec_pipeline.validate_checksums": _flag,
    "default_zarr_format": _one_of(2, 3),
    "durable": _flag,
    "file_locks": _flag,
    "chunk_cache_bytes": _count(0),
}
_KEY_OF_FIELD = {key.rpartition(".")[2]: key for key in _CHECKS}

# zarr-python's other keys: programs set them, so they are accepted.
_INERT_GROUPS = ("codec_pipeline.", "codecs.")
_INERT_KEYS = (
    "array.allow_unsafe_pickle_decode",
    "array.max_decompressed_nbytes",
    "array.rectilinear_chunks",
    "array.sharding_coalesce_max_bytes",
    "array.sharding_coalesce_max_gap_bytes",
    "async.timeout",
    "buffer",
    "json_indent",
    "ndbuffer",
)

# zarr-python binds these to an array when it is opened.
BOUND_AT_OPEN = ("order", "write_empty_chunks", "read_missing_chunks")

_NO_DEFAULT = object()

_current: Settings | None = None  # until the environment has been read without an error


def _unknown(key: str) -> str:
    return f"unknown config key {key!r}; the keys are {', '.join(_CHECKS)}"


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def parse(values: Mapping[str, Any]) -> dict[str, Any]:
    """Check keys (dotted, nested, or the last part alone) and values; return them by `Settings` field."""
    if not isinstance(values, Mapping):
        raise TypeError(f"config must be a mapping of keys to values, not {type(values).__name__}")
    fields = {}
    for name, value in _flatten(values):
        key = _KEY_OF_FIELD.get(name, name)
        if key in _CHECKS:
            try:
                fields[key.rpartition(".")[2]] = _CHECKS[key](value)
            except ValueError as expected:
                raise ValueError(f"config key {name!r} must be {expected}, not {value!r}") from None
        elif key in _INERT_KEYS or f"array.{key}" in _INERT_KEYS or key.startswith(_INERT_GROUPS):
            warnings.warn(f"config key {name!r} does nothing in blazarr", ZarrUserWarning, stacklevel=3)
        else:
            raise ValueError(_unknown(name))
    return fields


def current() -> Settings:
    global _current
    if _current is None:
        _current = _from_environment()
    return _current


class ArrayConfig:
    """One array's own settings, laid over those of the process at each call."""

    def __init__(self, values: ArrayConfig | Mapping[str, Any] | None = None) -> None:
        self.overrides: dict[str, Any]
        if isinstance(values, ArrayConfig):
            self.overrides = dict(values.overrides)
            return
        now, defaults = current()._asdict(), Settings._field_defaults
        bound = {name: now[name] for name in BOUND_AT_OPEN if now[name] != defaults[name]}
        self.overrides = bound | parse({} if values is None else values)

    def resolve(self) -> Settings:
        now = _current or current()
        return now._replace(**self.overrides) if self.overrides else now


class set:
    """Change settings for every thread of the process, for good or for the length of a `with` block."""

    def __init__(self, values: Mapping[str, Any] | None = None, /, **keywords: Any) -> None:
        global _current
        changes = parse({} if values is None else values)
        changes |= parse({name.replace("__", "."): value for name, value in keywords.items()})
        self._previous = {name: getattr(current(), name) for name in changes}
        _current = current()._replace(**changes)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        global _current
        _current = current()._replace(**self._previous)


def get(key: str, default: Any = _NO_DEFAULT) -> Any:
    """The present value of a key, or a dict of those of a group of keys such as "array"."""
    values = {name: getattr(current(), field) for field, name in _KEY_OF_FIELD.items()}
    if (name := _KEY_OF_FIELD.get(key, key)) in values:
        return values[name]
    if group := {name.removeprefix(f"{key}."): values[name] for name in values if name.startswith(f"{key}.")}:
        return group
    if default is _NO_DEFAULT:
        raise KeyError(_unknown(key))
    return default


def pprint() -> None:
    """Print each key and its present value."""
    print(*(f"{key}: {get(key)!r}" for key in _CHECKS), sep="\n")


def reset() -> None:
    """Return to the defaults and the environment's values, such as `BLAZARR_THREADING__MAX_WORKERS=4`."""
    global _current
    _current = _from_environment()


def _from_environment() -> Settings:
    words = {"true": True, "false": False, "none": None}
    values: dict[str, Any] = {}
    for key in _CHECKS:
        if text := os.environ.get(variable := "BLAZARR_" + key.upper().replace(".", "__")):
            try:
                values |= parse({key: int(text) if text.isdecimal() else words.get(text.lower(), text)})
            except ValueError as cause:
                raise ValueError(f"the environment variable {variable}: {cause}") from None
    return Settings(**values)


# A bad value is reported at first use: zarr-python and xarray import blazarr in programs that never use it.
with suppress(ValueError):
    reset()
