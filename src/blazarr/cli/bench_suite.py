"""`blazarr bench suite`."""

from __future__ import annotations

from typing import Any

import click

from blazarr.bench import suite
from blazarr.cli.bench import common_options, conduct, warn
from blazarr.cli.options import POSITIVE, NumberRange


@click.command("suite")
@click.option(
    "--row", "rows", multiple=True, metavar="NAME", help="Only these rows; repeatable, with * and ?."
)
@click.option(
    "--scale", type=click.IntRange(min=2), metavar="N", help="Compare each row with N times its size."
)
@click.option(
    "--random", type=POSITIVE, metavar="N", help="Draw N realistic cases instead of the fixed rows."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Which random cases.")
@click.option("--gil", "sample_gil", is_flag=True, help="The share of CPU time holding the GIL, by py-spy.")
@click.option(
    "--latency-ms",
    type=NumberRange(min=0, max=10_000),
    metavar="MS",
    help="With an s3:// prefix: also run each row with this delay added to every request.",
)
@common_options
def command(**options: Any) -> None:
    """Compare blazarr with the fastest other library, row by row."""
    cloud = (options["store_prefix"] or "").startswith("s3://")
    if sum(map(bool, (options["scale"], options["random"], options["sample_gil"]))) > 1:
        raise click.UsageError("choose one of --scale, --random and --gil")
    if cloud and (options["scale"] or options["sample_gil"]):
        raise click.UsageError("--scale and --gil need a directory as the store prefix")
    if options["latency_ms"] and (not cloud or options["random"]):
        raise click.UsageError("--latency-ms is for the fixed rows on an s3:// store prefix")
    if options["seed"] and not options["random"]:
        warn("--seed does nothing without --random")
    conduct("suite", suite.run, options, usual_repeats=5)
