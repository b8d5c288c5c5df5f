"""The Group class."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from blazarr.array import Array
from blazarr.config import Settings, current
from blazarr.errors import ContainsArrayError, ContainsGroupError
from blazarr.format import ArrayMetadata, GroupMetadata, dump_json, normalize_path
from blazarr.imports import _restore
from blazarr.nodes import factories
from blazarr.nodes.consolidation import refresh
from blazarr.nodes.creation import parse_dtype
from blazarr.nodes.display import Report, Tree, node_html, printable
from blazarr.nodes.documents import Stored, find
from blazarr.nodes.filling import dtype_of, rehearse
from blazarr.nodes.layout import parse_shape
from blazarr.nodes.lifecycle import Creation, Policy, check_writable, delete
from blazarr.nodes.members import Member, Members
from blazarr.nodes.node import Node
from blazarr.nodes.opening import check_keywords, not_found, parse_as, warn_unused
from blazarr.storage.path import StorePath
from blazarr.storage.resolve import resolve

# What zarr-python gives the v2 arrays that it makes through a group.
_V2_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0}


class Group(Node):
    """A folder of arrays and groups, used as a dict is. Make one with `open_group` or `create_group`.

    A key is a name, a path such as "a/b", or an integer, which stands for its digits.
    """

    def __init__(self, store_path: StorePath, metadata: GroupMetadata, members: Members) -> None:
        super().__init__(store_path)
        self._metadata = metadata
        self._members = members

    @classmethod
    def from_store(
        cls,
        store: Any,
        *,
        attributes: Mapping[str, Any] | None = None,
        zarr_format: int = 3,
        overwrite: bool = False,
    ) -> Self:
        """Create a group."""
        return cls._create(resolve(store, mode="a"), zarr_format, attributes, "w" if overwrite else "new")

    @classmethod
    def open(cls, store: Any, zarr_format: int | None = 3) -> Self:
        """Open an existing group, writable unless the store is read-only."""
        at = resolve(store, mode=None)
        if (stored := find(at, current(), zarr_format, consolidated=True)) is None:
            raise not_found(at, "group", zarr_format)
        return cls._opened(stored, use_consolidated=True)

    @classmethod
    def _create(
        cls, at: StorePath, zarr_format: int, attributes: Any, policy: Policy, use_consolidated: bool = True
    ) -> Self:
        metadata = GroupMetadata.new(zarr_format, attributes)
        if existing := Creation(at, metadata, current(), policy).commit():
            return cls._opened(existing, use_consolidated)
        return cls(at, metadata, Members(at, zarr_format, None, use_consolidated))

    @classmethod
    def _opened(cls, stored: Stored, use_consolidated: bool) -> Self:
        metadata = parse_as(stored, GroupMetadata)
        return cls(stored.at, metadata, Members.of(stored, metadata, use_consolidated))

    @property
    def metadata(self) -> GroupMetadata:
        """Only its `zarr_format` and `to_dict()` are public."""
        return self._metadata

    def __getitem__(self, path: str | int) -> Any:
        if (member := self._members.find(_as_path(path))) is None:
            raise KeyError(path)
        return self._handle(member)

    def __contains__(self, path: object) -> bool:
        try:
            relative = _as_path(path)
        except (TypeError, ValueError):
            return False
        return self._members.find(relative) is not None

    def __setitem__(self, path: str | int, value: Any) -> None:
        """Store `value` as an array, replacing what is there."""
        factories.array(value, store=self._below(path), zarr_format=self._format, overwrite=True)

    def __delitem__(self, path: str | int) -> None:
        at = self._below(path)
        check_writable(at)
        if stored := find(at, current(), self._format):
            delete(stored, current())
        elif path in self:  # Its files were removed by other means, and a consolidated copy still lists it.
            refresh(at, self._format, current(), deep=True)
        else:
            raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        return self.keys()

    def __len__(self) -> int:
        return self.nmembers()

    def get(self, path: str | int, default: Any = None) -> Any:
        member = self._members.find(_as_path(path))
        return default if member is None else self._handle(member)

    def get_array(self, path: str | int) -> Array:
        node = self.get(path)
        if isinstance(node, Group):
            raise ContainsGroupError(f"{node.store_path} is a group, not an array")
        if not isinstance(node, Array):
            raise not_found(self.store_path / _as_path(path), "array", self._format)
        return node

    def get_group(self, path: str | int) -> Group:
        node = self.get(path)
        if isinstance(node, Array):
            raise ContainsArrayError(f"{node.store_path} is an array, not a group")
        if not isinstance(node, Group):
            raise not_found(self.store_path / _as_path(path), "group", self._format)
        return node

    def keys(self) -> Iterator[str]:
        """The names of the direct members, sorted."""
        return (path for path, _ in self._members.walk(0))

    def members(
        self, max_depth: int | None = 0, *, use_consolidated_for_children: bool = True
    ) -> tuple[tuple[str, Array | Group], ...]:
        """The path and node of each member down to `max_depth` levels below the first; None for all."""
        walk = self._members.walk(max_depth, trust_children=use_consolidated_for_children)
        return tuple((path, self._handle(member)) for path, member in walk)

    def nmembers(self, max_depth: int | None = 0) -> int:
        return sum(1 for _ in self._members.walk(max_depth))

    def array_keys(self) -> Iterator[str]:
        return (path for path, member in self._members.walk(0) if not member.is_group)

    def group_keys(self) -> Iterator[str]:
        return (path for path, member in self._members.walk(0) if member.is_group)

    def arrays(self) -> Iterator[tuple[str, Array]]:
        return ((path, self._handle(m)) for path, m in self._members.walk(0) if not m.is_group)

    def groups(self) -> Iterator[tuple[str, Group]]:
        return ((path, self._handle(m)) for path, m in self._members.walk(0) if m.is_group)

    def array_values(self) -> Iterator[Array]:
        return (array for _, array in self.arrays())

    def group_values(self) -> Iterator[Group]:
        return (group for _, group in self.groups())

    def create_group(
        self, name: str | int, *, overwrite: bool = False, attributes: Mapping[str, Any] | None = None
    ) -> Group:
        return self._create(self._below(name), self._format, attributes, "w" if overwrite else "new")

    def require_group(self, name: str | int, *, overwrite: bool = False) -> Group:
        """The group at `name`, created if it is absent."""
        node = None if overwrite else self.get(name)
        if node is None:
            try:
                return self._create(self._below(name), self._format, None, "w" if overwrite else "a")
            except ContainsArrayError as error:
                raise TypeError(str(error)) from None
        if not isinstance(node, Group):
            raise TypeError(f"{node.store_path} is an array, not a group")
        return node

    def require_groups(self, *names: str | int) -> tuple[Group, ...]:
        return tuple(map(self.require_group, names))

    def create_array(self, name: str | int, *, compressor: Any = "auto", **keywords: Any) -> Array:
        """`blazarr.create_array` below this group, in its format. `compressor` is one of `compressors`."""
        if compressor != "auto":
            if keywords.get("compressors", "auto") != "auto":
                raise ValueError("give `compressor` or `compressors`, not both")
            keywords["compressors"] = compressor
        elif self._format == 2 and keywords.get("compressors", "auto") == "auto":
            keywords["compressors"] = _V2_COMPRESSOR
        return factories.create_array(**self._member_keywords(name, keywords))

    create = create_array

    def require_array(
        self, name: str | int, *, shape: Any, dtype: Any = None, exact: bool = False, **keywords: Any
    ) -> Array:
        """The array at `name`, created if it is absent.

        One that exists must have this shape, and a type that is `dtype` or, unless `exact`, casts to it.
        """
        check_keywords("require_array", keywords, factories.create_array, self.create_array)
        dtype = "float64" if dtype is None else dtype
        if (node := self.get(name)) is None:
            try:
                return self.create_array(name, shape=shape, dtype=dtype, **keywords)
            except (ContainsArrayError, ContainsGroupError):
                # Another creator came first.
                if (stored := find(self._below(name), current(), self._format)) is None:
                    raise
                node = self._handle(self._members.from_stored(stored))
        if not isinstance(node, Array):
            raise TypeError(f"{node.store_path} is a group, not an array")
        if node.shape != (shape := parse_shape(shape)):
            raise TypeError(f"Incompatible shape: {node.store_path} has {node.shape}, not {shape}")
        wanted = parse_dtype(dtype)
        if not np.can_cast(node.dtype, wanted, "equiv" if exact else "safe"):
            raise TypeError(f"Incompatible dtype: {node.store_path} has {node.dtype}, not {wanted}")
        return node.with_config(keywords.get("config"))

    require_dataset = require_array

    def create_dataset(
        self, name: str | int, *, shape: Any = None, dtype: Any = None, data: Any = None, **keywords: Any
    ) -> Array:
        """`create_array` as h5py spells it: `shape` and `dtype` may accompany `data`, or be left out."""
        if data is None:
            return self.create_array(
                name, shape=shape, dtype="float64" if dtype is None else dtype, **keywords
            )
        if shape is None and dtype is None:
            return self.create_array(name, data=data, **keywords)
        dtype = dtype_of(np.asarray(data)) if dtype is None else dtype
        values = factories.checked_values(data, dtype, self._format)
        values = values if shape is None else np.broadcast_to(values, parse_shape(shape))
        keywords |= {"shape": values.shape, "dtype": dtype}
        writes = keywords.get("write_data", True)
        if writes and keywords.get("overwrite"):
            trial = Group.from_store({}, zarr_format=self._format).create_array("trial", **keywords)
            rehearse(trial._engine, values, trial._settings())
        array = self.create_array(name, **keywords)
        if writes:
            array[...] = values
        return array

    def empty(self, *, name: str | int, shape: Any, **keywords: Any) -> Array:
        return factories.empty(shape, **self._member_keywords(name, keywords))

    def zeros(self, *, name: str | int, shape: Any, **keywords: Any) -> Array:
        return factories.zeros(shape, **self._member_keywords(name, keywords))

    def ones(self, *, name: str | int, shape: Any, **keywords: Any) -> Array:
        return factories.ones(shape, **self._member_keywords(name, keywords))

    def full(self, *, name: str | int, shape: Any, **keywords: Any) -> Array:
        return factories.full(shape, **self._member_keywords(name, keywords))

    def empty_like(self, *, name: str | int, data: Any, **keywords: Any) -> Array:
        return factories.empty_like(data, **self._member_keywords(name, keywords))

    def zeros_like(self, *, name: str | int, data: Any, **keywords: Any) -> Array:
        return factories.zeros_like(data, **self._member_keywords(name, keywords))

    def ones_like(self, *, name: str | int, data: Any, **keywords: Any) -> Array:
        return factories.ones_like(data, **self._member_keywords(name, keywords))

    def full_like(self, *, name: str | int, data: Any, **keywords: Any) -> Array:
        return factories.full_like(data, **self._member_keywords(name, keywords))

    def tree(
        self,
        expand: bool | None = None,
        level: int | None = None,
        *,
        max_nodes: int = 500,
        plain: bool = True,
    ) -> Tree:
        """The hierarchy as plain text, down to `level` levels below the first, cut short at `max_nodes`."""
        warn_unused(expand=expand, plain=None if plain else plain)
        members = list(itertools.islice(self._members.walk(level), max_nodes + 1))
        note = f"… only the first {max_nodes} members are shown" if len(members) > max_nodes else ""
        return Tree(self.name, ((path, member.describe()) for path, member in members[:max_nodes]), note)

    @property
    def info(self) -> Report:
        """A summary, to print. It reads nothing."""
        return Report(self._summary())

    def info_complete(self) -> Report:
        """`info`, with counts of the members at every depth."""
        are_groups = [member.is_group for _, member in self._members.walk(None)]
        total, groups = len(are_groups), sum(are_groups)
        counts = {"No. members": total, "No. arrays": total - groups, "No. groups": groups}
        return Report(self._summary() | counts)

    def __repr__(self) -> str:
        return f"<Group {printable(str(self.store_path))}>"

    def _repr_html_(self) -> str:
        try:
            body: Tree | Report = self.tree(max_nodes=100)
        except OSError:  # Such as a web server, which cannot list.
            body = self.info
        return node_html(f"Group {self.store_path}", body, self.attrs)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.store_path, self._metadata.with_consolidated(None), self._members)

    @property
    def _format(self) -> int:
        return self._metadata.zarr_format

    def _summary(self) -> dict[str, Any]:
        return {
            "Name": self.path,
            "Type": "Group",
            "Zarr format": self._format,
            "Read-only": self.read_only,
            "Store type": type(self.store).__name__,
        }

    def _below(self, name: object) -> StorePath:
        if not (path := _as_path(name)):
            raise ValueError(f"{name!r} names the group {self.store_path} itself, not a member")
        return self.store_path / path

    def _member_keywords(self, name: object, keywords: dict[str, Any]) -> dict[str, Any]:
        """`keywords` for a function that creates an array, with a member's place and this group's format."""
        if keywords.get("zarr_format") not in (None, self._format):
            raise ValueError(f"{self.store_path} is a v{self._format} group, so its members must be too")
        return dict(store=self._below(name), **keywords | {"zarr_format": self._format})

    def _handle(self, member: Member) -> Any:
        if isinstance(member.metadata, Exception):
            raise member.metadata
        if isinstance(member.metadata, ArrayMetadata):
            return Array(member.at, member.metadata)
        assert member.below is not None
        return Group(member.at, member.metadata, member.below)

    def _settings(self) -> Settings:
        return current()

    def _adopt_attributes(self, attributes: dict[str, Any]) -> None:
        self._metadata = self._metadata.with_attributes(attributes)

    def _identity(self) -> tuple[str, bytes]:
        return str(self.store_path), dump_json(self._metadata.with_consolidated(None).documents())


def _as_path(key: Any) -> str:
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return str(key)
    if isinstance(key, os.PathLike):
        key = os.fspath(key)
    if not isinstance(key, str):
        raise TypeError(f"a member's name must be a string, a path or an integer, not {key!r}")
    return normalize_path(key)
