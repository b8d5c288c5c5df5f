"""`blazarr bench memory`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from blazarr.bench import memory
from blazarr.cli.bench import common_options, conduct
from blazarr.cli.options import POSITIVE


@click.command("memory")
@click.option("--compress/--no-compress", default=None, help="With zstd, or raw. Default: both.")
@click.option("--size", type=POSITIVE, metavar="N", help="The array is N × N. Default: 5000.")
@click.option(
    "--profiles",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep memray profiles and flame graphs here. Default: beside the --html or --json file.",
)
@common_options
def command(**options: Any) -> None:
    """Count the extra copies that one write and one read cost."""
    if options["profiles"] is None and (output := options["html_file"] or options["json_file"]):
        options["profiles"] = output.with_name(f"{output.stem}-profiles")
    conduct("memory", memory.run, options)
