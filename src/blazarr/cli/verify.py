"""`blazarr verify`."""

from __future__ import annotations

import json

import click

from blazarr.cli.options import json_flag
from blazarr.cli.terminal import progress_bar, say
from blazarr.tools import verify


@click.command("verify")
@click.argument("path")
@json_flag
def command(path: str, as_json: bool) -> None:
    """Decode everything stored, and name what is damaged or left over."""
    with progress_bar() as progress:
        report = verify(path, progress=progress)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        for damage in report["damaged"]:
            say(f"damaged: {damage['key']}: {damage['cause']}", "red")
        for key in report["leftovers"]:
            say(f"leftover temporary file: {key}", "yellow")
        for key in report["skipped"]:
            say(f"not checked, as it is no member of its group: {key}", "yellow")
        counts = f"arrays: {report['arrays']}, objects: {report['objects']}"
        say(f"{counts}, damaged: {len(report['damaged'])}, left over: {len(report['leftovers'])}")
    if not report["ok"]:
        count = len(report["damaged"])
        raise click.ClickException(f"{path} has {count} damaged {'key' if count == 1 else 'keys'}")
