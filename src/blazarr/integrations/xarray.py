"""`engine="blazarr"` for xarray's `open_dataset`, `open_datatree` and `open_groups`.

It needs no zarr-python. xarray does the CF decoding, on variables made as its own Zarr backend makes them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from xarray import DataTree, Variable
from xarray.backends import AbstractDataStore, BackendArray, BackendEntrypoint, StoreBackendEntrypoint
from xarray.backends.zarr import FillValueCoder
from xarray.core import indexing

from blazarr.api import open_group
from blazarr.array import Array
from blazarr.codecs.registry import split_codecs
from blazarr.errors import BaseZarrError, GroupNotFoundError
from blazarr.format import normalize_path
from blazarr.format.dimensions import DIMENSIONS, dimension_names
from blazarr.group import Group
from blazarr.nodes.members import Member
from blazarr.nodes.offloading import off_loop
from blazarr.nodes.opening import warn_unused
from blazarr.nodes.properties import chunk_codecs, has_codecs_around_shards
from blazarr.storage.resolve import resolve

__all__ = ["Backend"]


class Backend(BackendEntrypoint):  # type: ignore[misc]
    """Takes the keywords of `engine="zarr"`. It guesses nothing, so it is used only when it is named."""

    description = "Open Zarr v2 and v3 groups with blazarr"
    supports_groups = True
    open_dataset_parameters = (
        "filename_or_obj",
        "concat_characters",
        "decode_coords",
        "decode_timedelta",
        "decode_times",
        "drop_variables",
        "mask_and_scale",
        "use_cftime",
    )

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        return False

    def open_dataset(self, filename_or_obj: Any, **keywords: Any) -> Any:
        return next(_datasets(filename_or_obj, 0, **keywords))[1]

    def open_groups_as_dict(self, filename_or_obj: Any, **keywords: Any) -> dict[str, Any]:
        # As in xarray's own backends, paths are relative only if a group was named.
        root = "" if keywords.get("group") else "/"
        return {root + path or ".": dataset for path, dataset in _datasets(filename_or_obj, None, **keywords)}

    def open_datatree(self, filename_or_obj: Any, **keywords: Any) -> Any:
        return DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **keywords))


def _datasets(
    store: Any,
    max_depth: int | None,
    /,
    *,
    group: str | None = None,
    mode: str = "r",
    consolidated: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    zarr_format: int | None = None,
    use_zarr_fill_value_as_mask: bool | None = None,
    cache_members: bool = True,
    drop_variables: str | Iterable[str] | None = None,
    **decoders: Any,
) -> Iterator[tuple[str, Any]]:
    """The relative path and dataset of the group, then of those below it, each opened as it is asked for."""
    if mode != "r":
        raise ValueError(f"engine='blazarr' only reads, so mode must be 'r', not {mode!r}")
    if unknown := decoders.keys() - set(Backend.open_dataset_parameters):
        raise TypeError(f"engine='blazarr' got an unexpected keyword argument {min(unknown)!r}")
    warn_unused(cache_members=None if cache_members else False)
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    if not getattr(store, "supports_consolidated_metadata", True):
        consolidated = False
    root = resolve(store, mode="r", storage_options=storage_options)
    top = _find_group(root, normalize_path(group), consolidated, zarr_format)
    sources = {"": _GroupSource(top, use_zarr_fill_value_as_mask, dropped)}
    # Not `members()`, which fails for an unreadable array even if that is to be dropped.
    for path, member in top._members.walk(max_depth):
        if member.is_group:
            sources[path] = _GroupSource(top._handle(member), use_zarr_fill_value_as_mask, dropped)
        else:
            parent, _, name = path.rpartition("/")
            sources[parent].arrays[name] = member
    for path, source in sources.items():
        yield path, StoreBackendEntrypoint().open_dataset(source, drop_variables=dropped, **decoders)


def _find_group(root: Any, path: str, consolidated: bool | None, zarr_format: int | None) -> Group:
    opener = partial(open_group, mode="r", zarr_format=zarr_format, use_consolidated=consolidated)
    if path and consolidated:
        return opener(root).get_group(path)
    if path and consolidated is None:
        # xarray consolidates at the root. A group may be newer than that copy, or have no root above it.
        with suppress(GroupNotFoundError):
            return opener(root).get_group(path)
    return opener(root / path)


class _GroupSource(AbstractDataStore):  # type: ignore[misc]
    def __init__(self, group: Group, fill_masks: bool | None, dropped: set[str]) -> None:
        self._group, self._dropped = group, dropped
        self._fill_masks = group.metadata.zarr_format == 2 if fill_masks is None else fill_masks
        self.arrays: dict[str, Member] = {}

    def get_attrs(self) -> dict[str, Any]:
        return _without_netcdf(self._group.attrs.asdict())

    def get_variables(self) -> dict[str, Any]:
        variables = {}
        for name, member in self.arrays.items():
            try:
                variables[name] = _variable(self._group._handle(member), self._fill_masks)
            except (BaseZarrError, KeyError):
                if name not in self._dropped:
                    raise
        return variables


def _variable(array: Array, fill_masks: bool) -> Any:
    dimensions, attributes = _dimensions(array), array.attrs.asdict()
    encoding = _layout(array)
    encoding["preferred_chunks"] = dict(zip(dimensions, array.metadata.chunk_shape, strict=True))
    if array.dtype.kind == "T":
        encoding["dtype"] = array.dtype
    if array.metadata.zarr_format == 2:
        attributes = _without_netcdf(attributes)
        attributes.pop(DIMENSIONS, None)
    if fill_masks:
        if array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    else:
        if array.metadata.zarr_format == 3:
            encoding["fill_value"] = array.fill_value
        if "_FillValue" in attributes:
            attributes["_FillValue"] = FillValueCoder.decode(attributes["_FillValue"], array.dtype)
    return Variable(dimensions, indexing.LazilyIndexedArray(_LazyArray(array)), attributes, encoding)


def _without_netcdf(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Without what xarray's own engine takes for netCDF's attributes."""
    return {name: value for name, value in attributes.items() if not name.lower().startswith("_nc")}


def _dimensions(array: Array) -> tuple[Any, ...]:
    names, is_v3 = dimension_names(array.metadata), array.metadata.zarr_format == 3
    if names is None and (array.ndim or not is_v3):
        source = "dimension_names" if is_v3 else f"the attribute {DIMENSIONS} or NCZarr metadata"
        raise KeyError(
            f"{array.store_path} does not name its {array.ndim} dimensions in {source}, which xarray needs; "
            "drop_variables leaves it out"
        )
    return names or ()


def _layout(array: Array) -> dict[str, Any]:
    """Chunks and codecs as zarr-python takes them, since `to_zarr` hands them to it."""
    chunks, shards = array.chunks, array.shards
    if array.metadata.zarr_format == 2:
        # In v2 xarray saves strings at a fixed width, and a vlen-utf8 filter would make them unreadable.
        kept = "auto" if array.dtype.kind == "T" else array.filters
        return {"chunks": chunks, "shards": None, "filters": kept, "compressors": array.compressors}
    if has_codecs_around_shards(array):
        chunks, shards = array.metadata.chunk_shape, None
    filters, serializer, compressors = split_codecs(chunk_codecs(array.metadata))
    return {
        "chunks": chunks,
        "shards": shards,
        "filters": tuple(spec.to_dict() for spec in filters),
        "serializer": serializer.to_dict(),
        "compressors": tuple(spec.to_dict() for spec in compressors),
    }


class _LazyArray(BackendArray):  # type: ignore[misc]
    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        read = self._read_outer if isinstance(key, indexing.OuterIndexer) else self._read
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.VECTORIZED, read)

    async def async_getitem(self, key: Any) -> Any:
        return await off_loop(partial(self.__getitem__, key), wait=False)

    # With the Ellipsis, one element comes as an array, which keeps the type of a string.
    def _read(self, key: tuple[Any, ...]) -> Any:
        return self._array[(*key, ...)]

    def _read_outer(self, key: tuple[Any, ...]) -> Any:
        return self._array.oindex[(*key, ...)]
