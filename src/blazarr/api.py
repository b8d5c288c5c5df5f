"""The functions that open, save and consolidate. Those that create arrays are in `nodes.factories`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from blazarr.array import Array
from blazarr.config import current
from blazarr.engine import map_changes, map_requests
from blazarr.errors import ContainsArrayError, ContainsGroupError
from blazarr.format import ArrayMetadata
from blazarr.group import Group
from blazarr.nodes import factories
from blazarr.nodes.consolidation import consolidate
from blazarr.nodes.documents import Stored, find
from blazarr.nodes.opening import Mode, array_config, check_keywords, not_found, parse_as, warn_unused
from blazarr.storage.path import StorePath
from blazarr.storage.resolve import resolve

Options = Mapping[str, Any] | None


def open(
    store: Any = None,
    *,
    mode: Mode | None = None,
    zarr_format: int | None = None,
    path: str | None = None,
    storage_options: Options = None,
    config: Any = None,
    **keywords: Any,
) -> Any:
    """Open an array or a group. Where the mode creates, `shape` makes an array and its absence a group.

    Modes: "r" reads; "r+" also writes; "a" (the default) also creates; "w" replaces; "w-" only creates.
    """
    mode = mode or "a"
    at = resolve(store, path, mode=mode, storage_options=storage_options)
    if "shape" in keywords:
        return open_array(at, mode=mode, zarr_format=zarr_format, config=config, **keywords)
    check_keywords("open", keywords, factories.create, open_group)
    stored = _look(at, mode, zarr_format, consolidated=keywords.get("use_consolidated") is not False)
    if stored and stored.kind == "array":
        return _existing_array(stored, config, keywords)
    if stored is None and not _creates(at, mode):
        raise not_found(at, "array or group", zarr_format)
    if stray := sorted(keywords.keys() - set(open_group.__kwdefaults__ or ())):
        raise TypeError(
            f"{stray[0]!r} is for arrays, but {at} would be opened as a group, as `shape` is absent"
        )
    warn_unused(config=config)
    attributes, use_consolidated = keywords.pop("attributes", None), keywords.pop("use_consolidated", None)
    warn_unused(**keywords)
    return _group(at, stored, mode, zarr_format, attributes, use_consolidated)


def open_array(
    store: Any = None,
    *,
    mode: Mode | None = None,
    zarr_format: int | None = None,
    path: str | None = None,
    storage_options: Options = None,
    config: Any = None,
    **keywords: Any,
) -> Array:
    """Open an array, or with mode "a", "w" or "w-" create it from `create`'s keywords.

    With no mode it must exist, and is writable unless the store is read-only.
    """
    at = resolve(store, path, mode=mode, storage_options=storage_options)
    check_keywords("open_array", keywords.keys() - {"shape"}, factories.create)
    if stored := _look(at, mode, zarr_format):
        return _existing_array(stored, config, keywords)
    if not _creates(at, mode):
        raise not_found(at, "array", zarr_format)
    if "shape" not in keywords:
        raise TypeError(f"creating an array at {at} needs a `shape`")
    try:
        return factories.create(store=at, mode=mode, zarr_format=zarr_format, config=config, **keywords)
    except ContainsArrayError:
        if stored := _look(at, mode, zarr_format):  # Another creator came first.
            return _existing_array(stored, config, keywords)
        raise


def open_like(a: Any, path: Any, *, mode: Mode = "a", **keywords: Any) -> Array:
    """`open_array`, which if it creates takes the shape, type, chunks and codecs of `a`.

    `path` is a path in `store` if that is given, and else the store itself.
    """
    like = factories.like_keywords(a, keywords)
    place = {"path": path} if "store" in like else {"store": path}
    return open_array(mode=mode, **place | like)


def open_group(
    store: Any = None,
    *,
    mode: Mode = "a",
    path: str | None = None,
    zarr_format: int | None = None,
    attributes: Mapping[str, Any] | None = None,
    use_consolidated: bool | None = None,
    storage_options: Options = None,
    cache_attrs: bool | None = None,
    synchronizer: Any = None,
    chunk_store: Any = None,
    meta_array: Any = None,
) -> Group:
    """Open a group, or create it with `attributes`; the modes are those of `open`.

    Consolidated metadata is used if it is there; `use_consolidated=True` demands it and False ignores it.
    """
    warn_unused(
        cache_attrs=cache_attrs, synchronizer=synchronizer, chunk_store=chunk_store, meta_array=meta_array
    )
    at = resolve(store, path, mode=mode, storage_options=storage_options)
    stored = _look(at, mode, zarr_format, consolidated=use_consolidated is not False)
    return _group(at, stored, mode, zarr_format, attributes, use_consolidated)


def open_consolidated(store: Any = None, *, use_consolidated: bool = True, **keywords: Any) -> Group:
    """`open_group` for a group that must have consolidated metadata."""
    if use_consolidated is not True:
        raise TypeError("open_consolidated always uses consolidated metadata: use open_group instead")
    return open_group(store, use_consolidated=True, **keywords)


def group(store: Any = None, *, overwrite: bool = False, **keywords: Any) -> Group:
    """`open_group` with mode "a", or "w" if `overwrite`; in memory by default."""
    return open_group(store, mode="w" if overwrite else "a", **keywords)


def create_group(
    store: Any,
    *,
    path: str | None = None,
    zarr_format: int | None = None,
    overwrite: bool = False,
    attributes: Mapping[str, Any] | None = None,
    storage_options: Options = None,
) -> Group:
    """Create a group, and any of its parents that are absent."""
    at = resolve(store, path, mode="a", storage_options=storage_options)
    return Group.from_store(
        at, attributes=attributes, zarr_format=_or_default(zarr_format), overwrite=overwrite
    )


def consolidate_metadata(store: Any, path: str | None = None, zarr_format: int | None = None) -> Group:
    """Copy the metadata of everything below a group into one document, and return the group."""
    group = open_group(
        resolve(store, path, mode="r+"), mode="r+", zarr_format=zarr_format, use_consolidated=False
    )
    if not getattr(group.store, "supports_consolidated_metadata", True):
        raise TypeError(f"{type(group.store).__name__} does not support consolidated metadata")
    consolidate(group.store_path, group.metadata.zarr_format, current())
    return Group.open(group.store_path, group.metadata.zarr_format)


def save_array(store: Any, arr: Any, **keywords: Any) -> None:
    """Store an array, with `create`'s keywords."""
    factories.array(_checked("arr", arr), store=store, **keywords)


def save_group(
    store: Any,
    *args: Any,
    zarr_format: int | None = None,
    path: str | None = None,
    storage_options: Options = None,
    **arrays: Any,
) -> None:
    """Replace a group with one of the given arrays. Those without a name become arr_0, arr_1 and so on."""
    zarr_format, numbered = _or_default(zarr_format), {f"arr_{i}": data for i, data in enumerate(args)}
    if clashes := numbered.keys() & arrays.keys():
        raise ValueError(f"two arrays would be named {min(clashes)!r}")
    # Read now, since they may be stored in the group that is about to be replaced.
    values = {name: np.asarray(_checked(name, data)) for name, data in (numbered | arrays).items()}
    rehearsal = create_group(None, zarr_format=zarr_format)
    for name, data in values.items():
        # Names, types and values are refused before anything is deleted.
        values[name] = rehearsal.empty_like(name=name, data=data)._engine.coerce(data)
    if not values:
        raise ValueError("give at least one array to save")
    root = open_group(store, mode="w", path=path, zarr_format=zarr_format, storage_options=storage_options)
    map_changes(root.store_path.store, lambda item: root.__setitem__(*item), values.items(), current())


def save(
    store: Any,
    *args: Any,
    zarr_format: int | None = None,
    path: str | None = None,
    storage_options: Options = None,
    **arrays: Any,
) -> None:
    """`save_array` for one array without a name, else `save_group`."""
    function: Any = save_array if len(args) == 1 and not arrays else save_group
    function(store, *args, zarr_format=zarr_format, path=path, storage_options=storage_options, **arrays)


def load(store: Any, path: str | None = None, zarr_format: int | None = None) -> Any:
    """Read a whole array; or a group, as a dict of the arrays at every depth by path."""
    node = open(store, mode="r", path=path, zarr_format=zarr_format)
    if isinstance(node, Array):
        return node[...]
    arrays = {name: member for name, member in node.members(None) if isinstance(member, Array)}
    values = map_requests(node.store_path.store, Array.read, arrays.values(), current())
    return dict(zip(arrays, values, strict=True))


def _checked(name: str, data: Any) -> Any:
    # A misplaced option, such as mode="w", must not be saved as an array of text.
    if not hasattr(data, "shape") or not hasattr(data, "dtype"):
        raise TypeError(f"{name!r} must be an array, not {type(data).__name__}")
    return data


def _or_default(zarr_format: int | None) -> int:
    return current().default_zarr_format if zarr_format is None else zarr_format


def _creates(at: StorePath, mode: Mode | None) -> bool:
    return mode in ("a", "w", "w-") and not at.read_only


def _look(
    at: StorePath, mode: Mode | None, zarr_format: int | None, consolidated: bool = False
) -> Stored | None:
    return None if mode in ("w", "w-") else find(at, current(), zarr_format, consolidated=consolidated)


def _existing_array(stored: Stored, config: Any, keywords: Mapping[str, Any]) -> Array:
    unused = "synchronizer chunk_store cache_metadata cache_attrs read_only object_codec meta_array"
    warn_unused(**{name: keywords.get(name) for name in unused.split()})
    config = array_config(config, write_empty_chunks=keywords.get("write_empty_chunks"))
    return Array(stored.at, parse_as(stored, ArrayMetadata), config)


def _group(
    at: StorePath,
    stored: Stored | None,
    mode: Mode,
    zarr_format: int | None,
    attributes: Mapping[str, Any] | None,
    use_consolidated: bool | None,
) -> Group:
    if not isinstance(use_consolidated, bool | None):
        raise TypeError(f"use_consolidated must be True, False or None, not {use_consolidated!r}")
    if stored:
        group = Group._opened(stored, use_consolidated is not False)
        if use_consolidated and group.metadata.consolidated is None:
            raise ValueError(f"{at} has no consolidated metadata: make it with consolidate_metadata")
        return group
    if not _creates(at, mode) or use_consolidated:
        raise not_found(at, "group", zarr_format)
    assert mode != "r" and mode != "r+"
    group = Group._create(at, _or_default(zarr_format), attributes, mode, use_consolidated is not False)
    if zarr_format not in (None, group.metadata.zarr_format):
        raise ContainsGroupError(f"a v{group.metadata.zarr_format} group is already at {at}")
    return group
