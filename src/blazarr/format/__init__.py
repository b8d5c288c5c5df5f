"""Zarr metadata of both formats as immutable values. Nothing here does I/O."""

from blazarr.format.array import ArrayMetadata, CodecSpec
from blazarr.format.documents import METADATA_LIMIT, NESTING_LIMIT, Document, dump_json, load_json, to_json
from blazarr.format.group import GroupMetadata, NodeMetadata, node_from_dict, parse_node
from blazarr.format.keys import KeyEncoding, check_node_name, normalize_path

__all__ = [
    "METADATA_LIMIT",
    "NESTING_LIMIT",
    "ArrayMetadata",
    "CodecSpec",
    "Document",
    "GroupMetadata",
    "KeyEncoding",
    "NodeMetadata",
    "check_node_name",
    "dump_json",
    "load_json",
    "node_from_dict",
    "normalize_path",
    "parse_node",
    "to_json",
]
