"""Descriptions of nodes for terminals and notebooks. Names and attributes are shown as text, never markup."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

_LONGEST_VALUE = 500


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _html(text: str) -> str:
    import html

    return html.escape(text)


def exact_size_text(count: int) -> str:
    """Such as "4000000 (3.8 MiB)"."""
    power = min((count.bit_length() - 1) // 10, 6)
    return f"{count} ({count / 1024**power:.1f} {' KMGTPE'[power]}iB)" if power > 0 else str(count)


class Report:
    """Labelled values, one to a line."""

    def __init__(self, rows: Mapping[str, Any]) -> None:
        self._rows = [(printable(label), printable(str(value))) for label, value in rows.items()]

    def __repr__(self) -> str:
        width = max((len(label) for label, _ in self._rows), default=0)
        return "\n".join(f"{label:<{width}} : {value}" for label, value in self._rows)

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left"'
        rows = (f"<tr><th {cell}>{_html(a)}</th><td {cell}>{_html(b)}</td></tr>" for a, b in self._rows)
        return f"<table>{''.join(rows)}</table>"


class Tree:
    """A hierarchy drawn with lines, from (path, description) pairs with each parent before its members."""

    def __init__(self, root: str, members: Iterable[tuple[str, str]], note: str = "") -> None:
        members = list(members)
        last_child = {path.rpartition("/")[0]: path for path, _ in members}
        indents, self._lines = {"": ""}, [printable(root)]
        for path, description in members:
            parent, _, name = path.rpartition("/")
            indent, is_last = indents[parent], last_child[parent] == path
            indents[path] = indent + ("    " if is_last else "│   ")
            self._lines.append(f"{indent}{'└──' if is_last else '├──'} {printable(f'{name} {description}')}")
        self._lines = [line.rstrip() for line in (*self._lines, note) if line]

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        return f"<pre>{_html(repr(self))}</pre>"


def node_html(title: str, body: Report | Tree, attributes: Mapping[str, Any]) -> str:
    page = f"<b>{_html(printable(title))}</b>{body._repr_html_()}"
    if attributes:
        cut = {name: shortened(repr(value), _LONGEST_VALUE) for name, value in attributes.items()}
        page += f"<details><summary>Attributes ({len(cut)})</summary>{Report(cut)._repr_html_()}</details>"
    return f"<div>{page}</div>"
