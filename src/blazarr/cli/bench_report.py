"""`blazarr bench report`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click

from blazarr.bench.report.page import save_page
from blazarr.bench.report.sections import find_chart, sections
from blazarr.bench.report.svg import draw
from blazarr.bench.results import is_quick, load_runs, save_text
from blazarr.cli.bench import show
from blazarr.cli.options import check_outputs, html_option, output_option, spare_input


@click.command("report")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@html_option
@output_option("svg", "Save one chart as a file of its own.")
@click.option("--chart", metavar="TEXT", help="For --svg: the first chart with this in its title.")
def command(
    files: tuple[Path, ...], html_file: Path | None, svg_file: Path | None, chart: str | None
) -> None:
    """Show runs saved with --json, side by side."""
    if chart and not svg_file:
        raise click.UsageError("--chart needs --svg")
    check_outputs(html_file, svg_file)
    for file in files:
        spare_input(file, html_file, svg_file)
    runs = load_runs(files)
    shown = sections(runs)
    if svg_file:
        found = find_chart(shown, chart or "")
        if any(map(is_quick, runs.values())):
            found = dataclasses.replace(found, title=f"{found.title} (a quick run)")
        save_text(draw(found) + "\n", svg_file)
    if html_file:
        save_page(html_file, "blazarr bench report", runs, shown)
    show(shown, runs.values())
