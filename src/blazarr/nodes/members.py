"""A group's members, from a consolidated copy where there is one and otherwise from the store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from blazarr.config import current
from blazarr.errors import BaseZarrError
from blazarr.format import ArrayMetadata, GroupMetadata, NodeMetadata
from blazarr.nodes.consolidation import Catalogue, Copy, relative_path
from blazarr.nodes.documents import Stored, find, names_below
from blazarr.nodes.nesting import as_laid_out
from blazarr.nodes.walking import Stretch, unfold
from blazarr.storage.path import StorePath


class Member(NamedTuple):
    at: StorePath
    # An unreadable member is listed like the others, and fails when it is opened.
    metadata: NodeMetadata | BaseZarrError
    # The members of a group; None for an array.
    below: Members | None = None

    @property
    def is_group(self) -> bool:
        """An unreadable member counts as an array."""
        return self.below is not None

    def describe(self) -> str:
        if isinstance(self.metadata, ArrayMetadata):
            return f"{self.metadata.shape} {self.metadata.dtype}"
        return "" if self.is_group else "(unreadable metadata)"


class Members(NamedTuple):
    at: StorePath
    zarr_format: int
    catalogue: Catalogue | None
    use_consolidated: bool

    @classmethod
    def of(cls, stored: Stored, metadata: GroupMetadata, use_consolidated: bool) -> Members:
        catalogue = None
        if use_consolidated and metadata.consolidated is not None:
            catalogue = Catalogue(stored.at, metadata.zarr_format, stored.time, metadata.consolidated)
        return cls(stored.at, metadata.zarr_format, catalogue, use_consolidated)

    def find(self, path: str) -> Member | None:
        at = self.at / path
        if self.catalogue and path and (copy := self.catalogue.latest()):
            key = relative_path(at, self.catalogue.at)
            return self._from_entry(at, copy.entries, key) if key in copy.entries else None
        stored = find(at, current(), self.zarr_format, consolidated=self.use_consolidated)
        return None if stored is None else self.from_stored(stored)

    def walk(self, max_depth: int | None, *, trust_children: bool = True) -> Iterator[tuple[str, Member]]:
        """Each member before its own, with siblings sorted by name."""
        if max_depth is not None and max_depth < 0:
            raise ValueError(f"max_depth must be None or at least 0, not {max_depth}")
        top = self._replace(use_consolidated=self.use_consolidated and trust_children)
        return unfold(self.at.store, partial(top._list, "", max_depth), current())

    def from_stored(self, stored: Stored) -> Member:
        try:
            metadata = stored.parse()
            if isinstance(metadata, ArrayMetadata):
                return Member(stored.at, metadata)
            return Member(stored.at, metadata, Members.of(stored, metadata, self.use_consolidated))
        except BaseZarrError as error:
            return Member(stored.at, error)

    def _from_entry(self, at: StorePath, entries: Mapping[str, NodeMetadata], key: str) -> Member:
        try:
            metadata = as_laid_out(at, entries[key])
        except BaseZarrError as error:
            return Member(at, error)
        return Member(at, metadata, self._replace(at=at) if isinstance(metadata, GroupMetadata) else None)

    def _list(self, above: str, depth: int | None) -> list[Stretch[tuple[str, Member]]]:
        if self.catalogue and (copy := self.catalogue.latest()):
            return [self._walk_copy(copy, relative_path(self.at, self.catalogue.at), above, depth)]
        return [partial(self._visit, above, name, depth) for name in names_below(self.at)]

    def _visit(self, above: str, name: str, depth: int | None) -> list[Stretch[tuple[str, Member]]]:
        stored = find(self.at / name, current(), self.zarr_format, consolidated=self.use_consolidated)
        if stored is None:
            return []
        member = self.from_stored(stored)
        if member.below is None or depth == 0:
            return [[(above + name, member)]]
        return [[(above + name, member)], partial(member.below._list, f"{above}{name}/", depth and depth - 1)]

    def _walk_copy(self, copy: Copy, own: str, above: str, depth: int | None) -> Iterator[tuple[str, Member]]:
        for key in copy.children.get(own, ()):
            name = key.rpartition("/")[2]
            yield above + name, (member := self._from_entry(self.at / name, copy.entries, key))
            if member.below is not None and depth != 0:
                yield from member.below._walk_copy(copy, key, f"{above}{name}/", depth and depth - 1)
