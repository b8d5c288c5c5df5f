"""`blazarr bench report`."""

from __future__ import annotations

from pathlib import Path

import click

from blazarr.bench.report.page import save_page
from blazarr.bench.report.sections import find_chart, sections
from blazarr.bench.report.svg import draw
from blazarr.bench.results import load_runs
from blazarr.cli.bench import show
from blazarr.cli.options import check_outputs, html_option, output_option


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
    for output in filter(None, (html_file, svg_file)):
        if output.resolve() in [file.resolve() for file in files]:
            raise click.UsageError(f"{output} is one of the results files, and would be overwritten")
    runs = load_runs(files)
    shown = sections(runs)
    if svg_file:
        svg_file.write_text(draw(find_chart(shown, chart or "")) + "\n", encoding="utf-8")
    if html_file:
        save_page(html_file, "blazarr bench report", runs, shown)
    show(shown)
