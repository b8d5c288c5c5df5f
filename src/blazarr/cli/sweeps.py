"""Options that take a list, spelled `--workers 1 2 4`, `--workers 1,2,4` or by repeating them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import click

from blazarr.cli.options import POSITIVE, Command


class _Sweep(click.Option):
    def continues_with(self, word: str) -> bool:
        """Whether a word after its first value is another, rather than an argument such as a path."""
        if isinstance(self.type, click.Choice):
            return all(part in self.type.choices for part in word.split(","))
        return bool(re.fullmatch(r"[\d,]+", word))

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        parts = [part for item in value or () for part in str(item).split(",") if part]
        if value and not parts:
            raise click.BadParameter("the list is empty", ctx, self)
        return tuple(dict.fromkeys(super().type_cast_value(ctx, parts)))


def sweep_option(*names: str, **attributes: Any) -> Callable[[Command], Command]:
    usual = {"type": POSITIVE, "metavar": "N...", "default": ()}
    return click.option(*names, cls=_Sweep, multiple=True, **usual | attributes)


class SweepCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        sweeps = {
            flag: option for option in self.params if isinstance(option, _Sweep) for flag in option.opts
        }
        spelled_out: list[str] = []
        for word in args:
            flag = spelled_out[-2] if len(spelled_out) > 1 else ""
            if flag in sweeps and sweeps[flag].continues_with(word):
                spelled_out.append(flag)
            spelled_out += word.split("=", 1) if word.partition("=")[0] in sweeps else [word]
        return super().parse_args(ctx, spelled_out)
