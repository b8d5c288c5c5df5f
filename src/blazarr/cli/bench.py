"""`blazarr bench`, and what its experiments share."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from blazarr.bench.lab import Lab, Options
from blazarr.bench.report.model import Section
from blazarr.bench.report.page import save_page
from blazarr.bench.report.sections import sections
from blazarr.bench.results import Row, Run, is_quick, new_run, save_run
from blazarr.bench.worker.libraries import LIBRARIES
from blazarr.cli import LazyGroup
from blazarr.cli.options import POSITIVE, Command, check_outputs, html_option, json_option, seconds_option
from blazarr.cli.tables import show_table
from blazarr.cli.terminal import exiting_on_signals, progress_bar, say
from blazarr.nodes.display import printable

_EXPERIMENTS = ("suite", "memory", "shards", "points", "write", "report")


@click.group("bench", cls=LazyGroup, modules={name: f"blazarr.cli.bench_{name}" for name in _EXPERIMENTS})
def command() -> None:
    """Measure Zarr libraries on your own disk or bucket."""


def _interpreters(context: click.Context, option: click.Parameter, given: Sequence[str]) -> tuple[str, ...]:
    """Each is a path, or else a command such as python3.12."""
    paths = [os.path.expanduser(path) for path in given]
    paths = [path if os.path.exists(path) else shutil.which(path) or path for path in paths]
    return tuple(str(click.Path(exists=True)(path, option, context)) for path in paths)


def common_options(function: Command) -> Command:
    options = (
        click.option(
            "--library",
            "libraries",
            multiple=True,
            type=click.Choice(list(LIBRARIES)),
            metavar="NAME",
            help=f"Repeatable; default: all that are installed. One of {', '.join(LIBRARIES)}.",
        ),
        click.option(
            "--python",
            "pythons",
            multiple=True,
            callback=_interpreters,
            metavar="PATH",
            help="Also measure the libraries of this interpreter's environment. Repeatable.",
        ),
        click.option(
            "--store-prefix",
            metavar="DIR|URL",
            help="A directory or s3:// URL. Default: the temporary folder.",
        ),
        click.option("--repeats", type=POSITIVE, help="Timed runs of each measurement."),
        seconds_option("--timeout", 600, "The time limit of one run."),
        click.option("--cold", is_flag=True, help="Evict the files from the page cache before each run."),
        click.option("--quick", is_flag=True, help="Small sizes and one repeat, to see that it all works."),
        json_option,
        html_option,
    )
    for option in reversed(options):
        function = option(function)
    return function


def conduct(
    experiment: str, run: Callable[..., list[Row]], arguments: dict[str, Any], usual_repeats: int = 3
) -> None:
    """Run an experiment, then save and show it. The status is 1 if blazarr, or everything, failed.

    `arguments` are the command's; `run` gets those that are not among the `common_options`.
    """
    json_file, html_file = arguments.pop("json_file"), arguments.pop("html_file")
    check_outputs(json_file, html_file)
    arguments["repeats"] = arguments["repeats"] or (1 if arguments["quick"] else usual_repeats)
    options = Options(**{field.name: arguments.pop(field.name) for field in dataclasses.fields(Options)})
    with exiting_on_signals(), progress_bar() as progress, Lab(options, progress, warn) as lab:
        rows = run(lab, **arguments)
    shared = {name: value for name, value in vars(options).items() if name != "pythons"}
    own = {name: value for name, value in arguments.items() if not isinstance(value, Path)}
    result = new_run(experiment, shared | own, rows, lab.environments)
    try:
        if json_file:
            save_run(result, json_file)
    finally:  # Neither a full disk nor a closed pipe may cost the results of a long run.
        shown = sections({experiment: result})
        try:
            if html_file:
                save_page(html_file, f"blazarr bench {experiment}", {experiment: result}, shown)
        finally:
            show(shown, [result])
    for unused in {each.name for each in lab.environments[1:]} - {row["environment"] for row in rows}:
        warn(f"the environment {unused} has none of this experiment's libraries")
    failed = [row for row in rows if row["status"] == "failed"]
    worked = any(row["status"] == "ok" and row["library"] != "limit" for row in rows)
    if any("blazarr" in row["library"] for row in failed) or (failed and not worked):
        raise click.ClickException(f"{len(failed)} of {len(rows)} measurements failed")


def warn(text: str) -> None:
    click.echo(f"blazarr: {printable(text)}", err=True)


def show(shown: Sequence[Section], runs: Iterable[Run]) -> None:
    for section in shown:
        for table in section.tables:
            show_table(table)
    say()
    if any(map(is_quick, runs)):
        say("A quick run: too small to judge by.")
