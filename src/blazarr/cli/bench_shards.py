"""`blazarr bench shards`."""

from __future__ import annotations

from typing import Any

import click

from blazarr.bench import shards
from blazarr.cli.bench import common_options, conduct
from blazarr.cli.options import POSITIVE
from blazarr.cli.sweeps import SweepCommand, sweep_option


@click.command("shards", cls=SweepCommand)
@click.option(
    "--volume-size", type=POSITIVE, nargs=3, metavar="X Y Z", help="Default: 2048 2048 512 (8 GiB)."
)
@sweep_option("--chunks-per-dim", default=(1, 2, 4), help="Chunks along each axis. Default: 1 2 4.")
@sweep_option("--shards-per-dim", default=(1, 2), help="Shards along each axis. Default: 1 2.")
@click.option("--write", is_flag=True, help="Only the writes.")
@click.option("--read", is_flag=True, help="Only the reads.")
@common_options
def command(**options: Any) -> None:
    """Write and read a volume in different chunks and shards."""
    conduct("shards", shards.run, options)
