"""`blazarr bench write`."""

from __future__ import annotations

from typing import Any

import click

from blazarr.bench import write
from blazarr.cli.bench import common_options, conduct
from blazarr.cli.sweeps import SweepCommand, sweep_option


@click.command("write", cls=SweepCommand)
@sweep_option("-n", "--images", help="Images in the stack. Default: 10000.")
@sweep_option("--chunk-size", help="The side of an image, which is one chunk. Default: 256.")
@sweep_option("--shard-size", help="Images to a shard; 1 is unsharded. Default: 1000.")
@sweep_option("--workers", help="Python threads that write. Default: the cores, up to 4.")
@sweep_option("--threads", help="Library threads for each worker. Default: the cores, shared out.")
@click.option("--processes", is_flag=True, help="Workers are processes, not threads.")
@click.option("--compress/--no-compress", default=None, help="With Blosc zstd, or raw. Default: both.")
@sweep_option(
    "--data",
    type=click.Choice(["realistic", "constant"]),
    default=("realistic",),
    metavar="KIND...",
    help="realistic (the default), constant, or both.",
)
@common_options
def command(compress: bool | None, **options: Any) -> None:
    """Measure GB/s when workers fill a stack of images.

    An option that is given several values is swept: --workers 1 2 4.
    """
    options["compress"] = (False, True) if compress is None else (compress,)
    conduct("write", write.run, options)
