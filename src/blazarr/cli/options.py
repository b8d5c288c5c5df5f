"""Options that several commands share."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from blazarr.format.keys import DOCUMENT_NAMES
from blazarr.storage.resolve import file_path

Command = TypeVar("Command", bound=Callable[..., Any])
POSITIVE = click.IntRange(min=1)


class NumberRange(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def seconds_option(flag: str, default: float, help: str) -> Callable[[Command], Command]:
    kind = NumberRange(min=0, min_open=True)
    return click.option(flag, type=kind, default=default, show_default=True, metavar="SECONDS", help=help)


def output_option(flag: str, help: str) -> Callable[[Command], Command]:
    """A file to write, as `<flag>_file`. Its folder is checked now, not after the work."""

    def check(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
        if path and not path.absolute().parent.is_dir():
            raise click.BadParameter(f"the folder {path.parent} does not exist")
        return path

    kind = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(f"--{flag}", f"{flag}_file", type=kind, callback=check, help=help)


json_option = output_option("json", "Save the results.")
html_option = output_option("html", "Write a self-contained page with charts.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def check_outputs(*files: Path | None) -> None:
    paths = [file.resolve() for file in files if file]
    if len(set(paths)) < len(paths):
        raise click.UsageError("two outputs are the same file")


def spare_input(place: str | Path, *files: Path | None) -> None:
    """No output may replace what is read or an archive that holds it, or pass for an object inside it."""
    names = {str(place), *str(place).split("::")}
    inputs = [Path(file_path(name) if name.startswith("file:") else name).expanduser() for name in names]
    for file in filter(None, files):
        target = file.resolve()
        is_key = target.name in DOCUMENT_NAMES or re.fullmatch(r"[c.\d]+", target.name)
        for each in map(Path.resolve, inputs):
            if each.is_relative_to(target) or (target.is_relative_to(each) and is_key):
                raise click.UsageError(f"{file} is an input or a part of one, and would be overwritten")
