"""`blazarr bench points`."""

from __future__ import annotations

from typing import Any

import click

from blazarr.bench import points
from blazarr.bench.scratch import locate
from blazarr.cli.bench import common_options, conduct, warn
from blazarr.cli.options import POSITIVE, spare_input
from blazarr.cli.sweeps import SweepCommand, sweep_option


@click.command("points", cls=SweepCommand)
@click.argument("path", required=False)
@sweep_option("--level", "levels", type=click.IntRange(min=0), help="Pyramid levels. Default: all.")
@click.option("--pixels", type=POSITIVE, metavar="N", help="Random pixels in each run. Default: 100.")
@sweep_option(
    "--dask-power",
    "dask_powers",
    type=click.IntRange(4, 40),
    help="dask's chunk sizes in bytes, as powers of two. Default: 10 to 32.",
)
@click.option("--dask/--no-dask", default=True, help="Also read through dask, which is the default.")
@common_options
def command(**options: Any) -> None:
    """Time opening a pyramid and reading one pixel.

    PATH is your pyramid or array, which is only read. Without it, one is generated.
    """
    if options["path"]:
        url, prefix = locate(options["path"]), options["store_prefix"]
        if options["cold"] and "://" in url:
            raise click.UsageError("--cold evicts local files, so it cannot be used with a URL")
        if prefix and f"{locate(prefix)}/".startswith(f"{url}/"):
            raise click.UsageError("the store prefix is inside PATH, which is only ever read")
        spare_input(options["path"], options["json_file"], options["html_file"])
    if options["dask_powers"] and not options["dask"]:
        warn("--dask-power does nothing with --no-dask")
    conduct("points", points.run, options)
