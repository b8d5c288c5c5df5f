"""One self-contained HTML page: no scripts, and nothing fetched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from blazarr.bench.report.model import Cell, Section, Table
from blazarr.bench.report.svg import draw, escape
from blazarr.bench.results import Run, is_quick, save_text, seen_from
from blazarr.bench.units import size_text

_STYLE = """
body { margin: 0; background: #f5f6f8; color: #1f2430;
  font: 15px/1.5 system-ui, Helvetica, Arial, sans-serif }
main { max-width: 1180px; margin: auto; padding: 28px 20px 60px }
h1 { font-size: 28px; margin: 0 0 4px }
h2 { font-size: 21px; margin: 36px 0 4px; padding-left: 10px; border-left: 4px solid #e8590c }
h3 { font-size: 15px; margin: 0 0 8px }
p { color: #566074; margin: 4px 0; max-width: 60em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 460px), 1fr)); gap: 16px;
  margin-top: 16px }
figure, .card { background: #fff; border: 1px solid #e4e7ec; border-radius: 10px; margin: 0 }
svg { display: block; width: 100%; height: auto }
.card { margin-top: 16px; padding: 14px 18px; overflow-x: auto }
.card p { font-size: 13px; margin-top: 8px }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 8px; text-align: right; border-bottom: 1px solid #eef0f3 }
th { color: #566074; font-weight: 600; vertical-align: bottom; border-color: #cfd4dc }
td { white-space: nowrap }
tbody tr:hover { background: #f8f9fb }
.text { text-align: left }
td.text:last-child { white-space: normal; overflow-wrap: anywhere }
.good { color: #237a36; font-weight: 600 }
.bad { color: #c92a2a; font-weight: 600 }
.dim { color: #8a93a3 }
a { color: #1c64c4 }
summary { cursor: pointer; font-weight: 600 }
"""


def save_page(path: str | Path, title: str, runs: Mapping[str, Run], sections: Sequence[Section]) -> None:
    folder = Path(path).absolute().parent
    body = [f"<h1>{escape(title)}</h1>"]
    body += [f"<p>{escape(_summary(name if len(runs) > 1 else '', run))}</p>" for name, run in runs.items()]
    for section in sections:
        body.append(f"<h2>{escape(section.title)}</h2><p>{escape(section.text)}</p>")
        figures = "\n".join(f"<figure>{draw(chart)}</figure>" for chart in section.charts)
        tables = [_table(table, folder) for table in section.tables]
        # Many charts would bury the table that sums them up.
        lead = 1 if len(section.charts) > 12 or any(table.leads for table in section.tables[:1]) else 0
        body += [*tables[:lead], f'<div class="charts">{figures}</div>', *tables[lead:]]
    body += ["<h2>Set-up</h2>", *(_set_up(name, run) for name, run in runs.items())]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    content = "\n".join(["<body><main>", *body, "</main></body>"])
    page = f'<!doctype html>\n<html lang="en"><head>{head}</head>\n{content}</html>\n'
    save_text(page, path)


def _summary(name: str, run: Run) -> str:
    machine = run["machine"]
    memory = machine.get("memory_bytes")
    facts = [name, machine.get("cpu"), f"{machine.get('cores')} cores", memory and size_text(memory)]
    facts += [machine.get("system"), run["created"][:10]]
    if is_quick(run):
        facts.append("a quick run, too small to judge by")
    return " · ".join(map(str, filter(None, facts)))


def _cell(tag: str, cell: str | Cell, is_text: bool, folder: Path) -> str:
    cell = cell if isinstance(cell, Cell) else Cell(cell)
    content = escape(cell.text)
    if cell.link:  # quoted whole, so that it can only be a path
        content = f'<a href="{quote(seen_from(folder, cell.link))}">{content}</a>'
    classes = " ".join(filter(None, ["text" * is_text, cell.tone]))
    return f'<{tag} class="{classes}">{content}</{tag}>' if classes else f"<{tag}>{content}</{tag}>"


def _table(table: Table, folder: Path) -> str:
    def line(tag: str, cells: Sequence[str | Cell]) -> str:
        drawn = (_cell(tag, cell, number < table.text_columns, folder) for number, cell in enumerate(cells))
        return f"<tr>{''.join(drawn)}</tr>\n"

    head, body = line("th", table.columns), "".join(line("td", row) for row in table.rows)
    notes = "".join(f"<p>{escape(note)}</p>" for note in table.notes)
    return (
        f'<div class="card"><h3>{escape(table.title)}</h3>'
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{notes}</div>"
    )


def _set_up(name: str, run: Run) -> str:
    lines = ["Options: " + ", ".join(f"{key}={value}" for key, value in run["options"].items())]
    for environment in run["environments"]:
        packages = ", ".join(f"{package} {version}" for package, version in environment["packages"].items())
        lines.append(
            f"{environment['name'] or 'Main environment'}, Python {environment['python']}: {packages}"
        )
    paragraphs = "".join(f"<p>{escape(line)}</p>" for line in lines)
    return (
        f'<details class="card"><summary>{escape(name)}: options and packages</summary>{paragraphs}</details>'
    )
