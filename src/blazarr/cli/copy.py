"""`blazarr copy`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from blazarr.bench.units import time_text
from blazarr.cli.options import Command
from blazarr.cli.terminal import exiting_on_signals, progress_bar, say
from blazarr.tools import copy
from blazarr.tools.converting import KEEP
from blazarr.tools.options import parse_compressor, parse_lengths, parse_size


def _layout(text: str) -> Any:
    return text if text == KEEP else parse_lengths(text)


def _shards(text: str) -> Any:
    return None if text == "none" else _layout(text)


def _compressor(text: str) -> Any:
    return text if text == KEEP else parse_compressor(text)


def _parsed(
    flag: str, parse: Callable[[str], Any], default: str, metavar: str, help: str
) -> Callable[[Command], Command]:
    """click turns the parser's ValueError into a usage error."""
    return click.option(flag, type=parse, default=default, show_default=True, metavar=metavar, help=help)


@click.command("copy")
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@_parsed("--chunks", _layout, KEEP, "N,N,...", "Such as 24,10,10 or time=24,lat=10; -1 spans an axis.")
@_parsed("--shards", _shards, KEEP, "N,N,...", "Like --chunks, and a multiple of it; or none.")
@_parsed("--compressor", _compressor, KEEP, "NAME", "none, zstd:3, gzip:5, blosc-lz4:5:shuffle and the like.")
@click.option("--zarr-format", type=click.IntRange(2, 3), metavar="2|3", help="Default: the source's.")
@_parsed("--max-memory", parse_size, "1GB", "SIZE", "The memory that the copy may add to the process.")
@click.option("--overwrite", is_flag=True, help="Replace the array, group or unfinished copy at DST.")
@click.option("--resume", is_flag=True, help="Continue the unfinished copy at DST, if there is one.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster.")
@click.option("--temp-dir", metavar="DIR|URL", help="Where a rechunk is staged. Default: inside DST.")
def command(source: str, destination: str, **options: Any) -> None:
    """Copy, rechunk or convert an array, a .npy file or a hierarchy."""
    with exiting_on_signals(), progress_bar() as progress:
        done = copy(source, destination, progress=progress, **options)
    for path in done["skipped"]:
        say(f"not copied, as it is no member of its group: {path}", "yellow")
    earlier = done["resumed_tasks"]
    resumed = f" ({earlier} of {done['tasks']} tasks were done before)" if earlier else ""
    arrays = f"{done['arrays']} {'array' if done['arrays'] == 1 else 'arrays'}"
    say(f"Copied {arrays} to {destination} in {time_text(done['seconds'])}{resumed}")
