"""`blazarr info`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import click

from blazarr.bench.units import number_text, shape_text, size_text
from blazarr.cli.options import json_flag
from blazarr.cli.terminal import say
from blazarr.nodes.display import Report, Tree, shortened
from blazarr.tools import info

_LONGEST_ATTRIBUTES = 300
_OF_SHARDS = ", counting the chunks that stored shards leave out"


@click.command("info")
@click.argument("path")
@json_flag
def command(path: str, as_json: bool) -> None:
    """Describe an array, or show a group's tree."""
    found = info(path)
    if as_json:
        click.echo(json.dumps(_strict(found), indent=2))
        return
    is_group = found["node_type"] == "group"
    for line in repr(_tree(found) if is_group else _report(found)).split("\n"):
        say(line)
    if is_group and found["attributes"]:
        say(f"Attributes: {_attributes_text(found)}")


def _strict(value: Any) -> Any:
    """Attributes may hold NaN and infinities, which JSON has only as strings."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _tree(group: dict[str, Any]) -> Tree:
    return Tree(f"{group['url']} (Zarr v{group['zarr_format']})", _members(group))


def _members(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, member in group.get("members", {}).items():
        path, facts = prefix + name.replace("/", "∕"), [member.get("error", "")]
        if member["node_type"] == "array":
            facts = [f"{shape_text(member['shape'])} {member['dtype']}"]
            facts += [f"{key} {shape_text(member[key])}" for key in ("chunks", "shards") if member[key]]
            facts += [f"{size_text(member['stored_bytes'])} stored"] if member["stored_bytes"] else []
        yield path, f" {', '.join(facts)}"
        yield from _members(member, f"{path}/")


def _attributes_text(node: dict[str, Any]) -> str:
    return shortened(json.dumps(node["attributes"], ensure_ascii=False), _LONGEST_ATTRIBUTES)


def _codec_text(codec: dict[str, Any]) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in codec.get("configuration", {}).items())
    return f"{codec['name']}({settings})" if settings else str(codec["name"])


def _report(array: dict[str, Any]) -> Report:
    stored, ratio = array["stored_bytes"], array["compression_ratio"]
    rows = {
        "Array": array["url"],
        "Zarr format": array["zarr_format"],
        "Shape": tuple(array["shape"]),
        "Dimensions": array["dimension_names"] and tuple(array["dimension_names"]),
        "Data type": array["dtype"],
        "Fill value": json.dumps(array["fill_value"]),
        "Chunks": tuple(array["chunks"]),
        "Shards": array["shards"] and tuple(array["shards"]),
        "Codecs": " → ".join(map(_codec_text, array["codecs"])),
        "Size": None if array["nbytes"] is None else size_text(array["nbytes"]),
        "Stored size": "unknown: the store cannot be listed" if stored is None else size_text(stored),
        "Stored objects": array["stored_objects"],
        "Compression ratio": ratio and number_text(ratio) + _OF_SHARDS * bool(array["shards"]),
        "Attributes": _attributes_text(array),
    }
    return Report({label: value for label, value in rows.items() if value not in (None, "{}", [])})
