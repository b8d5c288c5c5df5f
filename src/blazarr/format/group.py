"""The metadata of groups, consolidated copies included, and telling an array from a group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from blazarr.format.array import ArrayMetadata
from blazarr.format.documents import (
    Document,
    as_object,
    brief,
    check_format,
    check_understood,
    naming,
    same_json,
    to_attributes,
    to_json,
)
from blazarr.format.keys import V2_FILES, normalize_path

Documents = Mapping[str, Document]

_INLINE = "consolidated_metadata"
_V3_FIELDS = ("attributes", _INLINE, "node_type", "zarr_format")


class Consolidated(Mapping[str, "NodeMetadata"]):
    """A group's descendants by relative path. Each is parsed when asked for, so a bad one harms no other."""

    def __init__(self, members: Mapping[str, Documents], where: str) -> None:
        self.members = members
        self._where = where

    def __getitem__(self, path: str) -> NodeMetadata:
        return parse_node(self.members[path], f"{brief(path)} in {self._where}")

    def __contains__(self, path: object) -> bool:
        return path in self.members

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)


class GroupMetadata:
    """A group's metadata. It keeps the documents that it came from, so unknown fields survive a rewrite."""

    def __init__(self, documents: Documents, where: str = "the group") -> None:
        self.zarr_format: Literal[2, 3] = 3 if "zarr.json" in documents else 2
        self.marker = "zarr.json" if self.zarr_format == 3 else ".zgroup"
        self._where = where
        self._consolidated: Consolidated | None = None
        self._zmetadata = documents.get(".zmetadata") if self.zarr_format == 2 else None
        with naming(where):
            self._document = documents[self.marker]
            check_format(self._document, self.zarr_format)
            if self.zarr_format == 3:
                check_understood(self._document, _V3_FIELDS, "the group")
                attributes = self._document.get("attributes")
            else:
                attributes = documents.get(".zattrs")
            self.attributes: Mapping[str, Any] = as_object(attributes, "attributes")

    @classmethod
    def new(cls, zarr_format: int, attributes: Mapping[str, Any] | None = None) -> GroupMetadata:
        if zarr_format not in (2, 3):
            raise ValueError(f"zarr_format must be 2 or 3, not {brief(zarr_format)}")
        plain = to_attributes(attributes)
        if zarr_format == 2:
            return cls({".zgroup": {"zarr_format": 2}, ".zattrs": plain})
        return cls({"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": plain}})

    @property
    def consolidated(self) -> Consolidated | None:
        """The consolidated copy. It is checked on first use, so that a group with a bad one still opens."""
        if self._consolidated is None:
            with naming(self._where):
                if self.zarr_format == 3:
                    members = _inline_members(self._document)
                else:
                    members = None if self._zmetadata is None else _v2_members(self._zmetadata)
            if members is not None:
                members.pop("", None)
                self._consolidated = Consolidated(members, self._where)
        return self._consolidated

    def documents(self) -> dict[str, Document]:
        """The files that store this metadata, by name. Their contents must not be changed."""
        if self.zarr_format == 3:
            return {"zarr.json": self._document}
        own = {".zgroup": self._document, ".zattrs": dict(self.attributes)}
        if self._zmetadata is None:
            return own
        with naming(self._where):
            copies = as_object(self._zmetadata.get("metadata"), "metadata in .zmetadata")
        return own | {".zmetadata": self._zmetadata | {"metadata": copies | own}}

    def to_dict(self) -> Document:
        """The stored document, with the attributes and consolidated copy inside it in both formats."""
        stated = {"attributes": self.attributes, "zarr_format": self.zarr_format, "node_type": "group"}
        document = self._document | stated
        if self.zarr_format == 2 and self.consolidated is not None:
            document[_INLINE] = _inline(
                {
                    path: {
                        **files.get(".zarray", files.get(".zgroup", {})),
                        "attributes": files.get(".zattrs", {}),
                    }
                    for path, files in self.consolidated.members.items()
                }
            )
        return dict(to_json(document, "the metadata", depth=-4))

    def with_attributes(self, attributes: Document) -> GroupMetadata:
        """They are kept as they are given, so a user's must pass through `to_attributes` first."""
        if self.zarr_format == 3:
            return self._with({"zarr.json": self._document | {"attributes": attributes}})
        return self._with(self.documents() | {".zattrs": attributes})

    def with_consolidated(self, members: Mapping[str, NodeMetadata | Documents] | None) -> GroupMetadata:
        """Replace the consolidated copy. A member may be given as its files, which need not be parsable."""
        bare = _without_copy(self._document)
        own = {self.marker: bare}
        if self.zarr_format == 2:
            own[".zattrs"] = dict(self.attributes)
        if members is None:
            return self._with(own)
        files = {
            path: node if isinstance(node := members[path], Mapping) else node.documents()
            for path in sorted(members, key=lambda path: path.split("/"))
        }
        if self.zarr_format == 3:
            copies = {path: _v3_copy(node["zarr.json"]) for path, node in files.items()}
            return self._with({"zarr.json": bare | {_INLINE: _inline(copies)}})
        copies = {
            f"{path}/{name}": node[name] for path, node in files.items() for name in V2_FILES if name in node
        }
        return self._with(own | {".zmetadata": {"metadata": own | copies, "zarr_consolidated_format": 1}})

    def _with(self, documents: Documents) -> GroupMetadata:
        return GroupMetadata(documents, self._where)

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupMetadata, (self.documents(), self._where)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GroupMetadata) and same_json(self.to_dict(), other.to_dict())

    def __repr__(self) -> str:
        return f"GroupMetadata(zarr_format={self.zarr_format}, attributes={brief(self.attributes)})"


NodeMetadata = ArrayMetadata | GroupMetadata


def parse_node(documents: Documents, where: str) -> NodeMetadata:
    """The array or group that these files, given by name, describe. v3 comes before v2."""
    with naming(where):
        if "zarr.json" in documents:
            node_type = type_of_node(documents["zarr.json"])
            if node_type not in ("array", "group"):
                raise ValueError(f"node_type must be 'array' or 'group', not {brief(node_type)}")
        else:
            if ".zarray" not in documents and ".zgroup" not in documents:
                if ".zmetadata" not in documents:
                    raise ValueError("there is no zarr.json, .zarray or .zgroup")
                root = _v2_members(documents[".zmetadata"]).get("", {})
                documents = {".zgroup": {"zarr_format": 2}, **root, **documents}
            node_type = "array" if ".zarray" in documents else "group"
    return ArrayMetadata(documents, where) if node_type == "array" else GroupMetadata(documents, where)


def node_from_dict(data: Mapping[str, Any], where: str) -> NodeMetadata:
    """The reverse of `to_dict`, ours or zarr-python's, less the consolidated copies of a v2 group."""
    if not isinstance(data, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(data).__name__}")
    document = to_json(data, "the metadata")
    if document.get("zarr_format") != 2:
        return parse_node({"zarr.json": document}, where)
    attributes = document.pop("attributes", {})
    if "shape" in document:
        return parse_node({".zarray": document, ".zattrs": attributes}, where)
    return parse_node({".zgroup": {"zarr_format": 2}, ".zattrs": attributes}, where)


def type_of_node(document: Document) -> Any:
    """The node_type of a v3 document, or the obvious one if it has none."""
    return document.get("node_type", "array" if "shape" in document else "group")


def _inline(copies: Document) -> Document:
    return {"kind": "inline", "must_understand": False, "metadata": copies}


def _without_copy(document: Document) -> Document:
    bare = dict(document)
    bare.pop(_INLINE, None)
    return bare


def _v3_copy(document: Document) -> Document:
    # Without an empty copy of its own, zarr-python lists the store to find an empty group's members.
    return document | {_INLINE: _inline({})} if type_of_node(document) == "group" else document


def _member_path(key: str) -> str:
    try:
        if not key.startswith(("/", "\\")):
            return normalize_path(key)
    except ValueError:
        pass
    raise ValueError(f"the consolidated key {brief(key)} is not a path inside the group")


def _entry(key: str, value: Any) -> Document:
    return value if isinstance(value, dict) else as_object(value, f"the consolidated entry {brief(key)}")


def _inline_members(document: Document) -> dict[str, Documents] | None:
    if document.get(_INLINE) is None:
        return None
    copy = as_object(document[_INLINE], _INLINE)
    if copy.get("kind", "inline") != "inline" or "metadata" not in copy:
        if copy.get("must_understand"):
            raise ValueError(f"consolidated metadata of kind {brief(copy.get('kind'))} is not supported")
        return None
    members: dict[str, Documents] = {}
    for key, value in as_object(copy["metadata"], f"metadata in {_INLINE}").items():
        path, child = _member_path(key), _entry(key, value)
        members[path] = {"zarr.json": _without_copy(child)}
        # Early zarr-python 3 nested the copies rather than flattening them.
        for inner, files in (_inline_members(child) or {}).items():
            members.setdefault(normalize_path(f"{path}/{inner}"), files)
    return members


def _v2_members(zmetadata: Document) -> dict[str, Documents]:
    version = zmetadata.get("zarr_consolidated_format", 1)
    if version != 1:
        raise ValueError(f"zarr_consolidated_format must be 1, not {brief(version)}")
    if "metadata" not in zmetadata:
        raise ValueError("the field 'metadata' is missing from .zmetadata")
    members: dict[str, dict[str, Document]] = {}
    for key, value in as_object(zmetadata["metadata"], "metadata in .zmetadata").items():
        path, _, name = _member_path(key).rpartition("/")
        if name in V2_FILES:
            copy = _entry(key, value)
            members.setdefault(path, {})[name] = _without_copy(copy) if name == ".zgroup" else copy
    return {path: files for path, files in members.items() if not path or files.keys() != {".zattrs"}}
