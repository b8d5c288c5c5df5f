"""The laboratory's tables in a terminal."""

from __future__ import annotations

import rich.box
import rich.table
from rich.text import Text

from blazarr.bench.report.model import Cell, Table
from blazarr.cli.terminal import plain_console, say
from blazarr.nodes.display import printable

_STYLES = {"": "", "good": "green", "bad": "bold red", "dim": "dim"}


def show_table(table: Table) -> None:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, name in enumerate(table.columns):
        drawn.add_column(
            _text(name), justify="left" if number < table.text_columns else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(_text, row))
    say()
    say(table.title, "bold")
    console = plain_console()
    for line in console.render_lines(drawn, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
    for note in table.notes:
        say(note)


def _text(cell: str | Cell) -> Text:
    return Text(printable(cell)) if isinstance(cell, str) else Text(printable(cell.text), _STYLES[cell.tone])
