"""Names in a store: the paths of nodes and the keys of chunks."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from blazarr.format.documents import as_extension, brief, check_understood

V2_FILES = (".zarray", ".zgroup", ".zattrs")
# A node exists where one of these does.
MARKER_NAMES = frozenset({"zarr.json", ".zarray", ".zgroup"})
DOCUMENT_NAMES = MARKER_NAMES | {".zattrs", ".zmetadata"}

# xarray stores an unnamed DataArray under this name in v3 too, and looks for no other.
_UNNAMED_VARIABLE = "__xarray_dataarray_variable__"


class KeyEncoding(NamedTuple):
    """How a chunk's grid coordinates become its key."""

    name: str
    separator: str

    @classmethod
    def from_json(cls, value: Any) -> KeyEncoding:
        name, configuration = as_extension(value, "chunk_key_encoding")
        if name not in ("default", "v2"):
            raise ValueError(f"chunk_key_encoding {brief(name)} is not supported; 'default' and 'v2' are")
        check_understood(configuration, ("separator",), "chunk_key_encoding")
        separator = configuration.get("separator") or ("/" if name == "default" else ".")
        if separator not in ("/", "."):
            raise ValueError(f"the separator of chunk keys must be '/' or '.', not {brief(separator)}")
        return cls(name, separator)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "configuration": {"separator": self.separator}}

    def template(self, ndim: int) -> str:
        """A %-format that takes the tuple of coordinates."""
        prefix = ["c"] if self.name == "default" else []
        return self.separator.join(prefix + ["%d"] * ndim) or "0"

    def parse(self, key: str, ndim: int) -> tuple[int, ...] | None:
        """The coordinates in a key, or None if it is not a chunk's key."""
        parts = key.split(self.separator)[-ndim:] if ndim else []
        if len(parts) != ndim or not all(part.isdecimal() and len(part) < 20 for part in parts):
            return None
        coordinates = tuple(map(int, parts))
        return coordinates if self.template(ndim) % coordinates == key else None


def normalize_path(path: str | bytes | os.PathLike[str] | None) -> str:
    """A node's path with single forward slashes and none at either end. It cannot lead outside the store."""
    if path is None:
        return ""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"a path must be a string, not {type(path).__name__}")
    text = os.fsdecode(path)
    parts = [part for part in text.replace("\\", "/").split("/") if part]
    if "." in parts or ".." in parts:
        raise ValueError(f"the path {brief(text)} is invalid: it contains '.' or '..' segments")
    if "\0" in text:
        raise ValueError(f"the path {brief(text)} is invalid: it contains a NUL character")
    return "/".join(parts)


def check_node_name(name: str, zarr_format: int) -> None:
    """Refuse a name (one segment of a path) that a new array or group may not have."""
    if not name.strip("."):
        cause = "it is empty or all dots"
    elif any(character in name for character in "/\\\0"):
        cause = "it contains a slash or a NUL character"
    elif name in DOCUMENT_NAMES:
        cause = "it is the name of a metadata file"
    elif name.startswith(".") and name.endswith(".partial"):
        cause = "names of that form are kept for unfinished writes"
    elif zarr_format == 3 and name.startswith("__") and name != _UNNAMED_VARIABLE:
        cause = "Zarr v3 reserves names that start with '__'"
    else:
        return
    raise ValueError(f"{brief(name)} cannot name an array or group: {cause}")
