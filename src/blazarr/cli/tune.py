"""`blazarr tune`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from blazarr.bench import tune as view
from blazarr.bench.report.model import Section
from blazarr.bench.report.page import save_page
from blazarr.bench.results import save_run
from blazarr.cli.options import check_outputs, html_option, json_option, seconds_option, spare_input
from blazarr.cli.tables import show_table
from blazarr.cli.terminal import exiting_on_signals, progress_bar, say
from blazarr.storage.windows import IS_WINDOWS
from blazarr.tools import tune
from blazarr.tools.options import parse_lengths


def _read(text: str) -> tuple[int, ...]:
    lengths = parse_lengths(text)
    if isinstance(lengths, dict):
        raise ValueError(f"{text!r} must give one length for each axis, such as 64,1,1")
    return lengths


def _for_pasting(letter: str) -> str:
    """One that cannot be shown stands within single quotes, and becomes the shell's own escape."""
    if letter.isprintable() or IS_WINDOWS:
        return letter
    return "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(letter)) + "''"


@click.command("tune")
@click.argument("path")
@click.option(
    "--read",
    "reads",
    type=_read,
    multiple=True,
    required=True,
    metavar="N,N,...",
    help="The shape of a typical read; -1 spans an axis. Repeatable.",
)
@click.option(
    "--store-prefix", metavar="DIR|URL", help="The storage to tune for. Default: the temporary folder."
)
@seconds_option("--budget", 30, "The most time to take.")
@json_option
@html_option
def command(
    path: str,
    reads: list[tuple[int, ...]],
    store_prefix: str | None,
    budget: float,
    json_file: Path | None,
    html_file: Path | None,
) -> None:
    """Find the chunks, shards and compressor that suit an array and its reads."""
    check_outputs(json_file, html_file)
    spare_input(path, json_file, html_file)
    with exiting_on_signals(), progress_bar() as progress:
        advice = tune(path, reads, store_prefix=store_prefix, budget=budget, progress=progress)
    run = view.to_run(advice, {"store_prefix": store_prefix, "budget": budget})
    tables = view.tables(run["results"])
    try:
        if json_file:
            save_run(run, json_file)
        if html_file:
            section = Section(advice["url"], view.ABOUT, view.charts(run["results"]), tables)
            save_page(html_file, "blazarr tune", {"tune": run}, [section])
    finally:  # Neither a full disk nor a closed pipe may cost the advice.
        show_table(tables[-1])
        say()
        say(view.verdict(run["results"]))
        say("".join(map(_for_pasting, advice["command"])), "bold")
