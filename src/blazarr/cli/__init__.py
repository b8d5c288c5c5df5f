"""The `blazarr` command. Each subcommand is `command` in a module of its own, imported when it is used."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import click

from blazarr import __version__
from blazarr.nodes.display import printable

COMMANDS = {
    "info": "blazarr.cli.info",
    "copy": "blazarr.cli.copy",
    "verify": "blazarr.cli.verify",
    "tune": "blazarr.cli.tune",
    "bench": "blazarr.cli.bench",
    "demo": "blazarr.cli.demo",
}


class LazyGroup(click.Group):
    def __init__(self, *args: Any, modules: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(self.modules[cmd_name]).command if cmd_name in self.modules else None


class _Main(LazyGroup):
    """Ends every error with one line on stderr: status 2 for wrong usage, else 1."""

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        kwargs["standalone_mode"] = False
        usual, warnings.formatwarning = warnings.formatwarning, _as_warning
        try:
            status = super().main(*args, **kwargs)
        except click.UsageError as error:
            if type(error).__name__ == "NoArgsIsHelpError":  # click 8.2 and later
                error.show()
                sys.exit(2)
            command = error.ctx.command_path if error.ctx else "blazarr"
            _fail(f"{error.format_message()} (see {command} --help)", 2)
        except click.ClickException as error:
            _fail(error.format_message(), error.exit_code)
        except click.Abort:
            _fail("interrupted", 1)
        except Exception as error:
            if os.environ.get("BLAZARR_TRACEBACK", "") not in ("", "0"):
                raise
            _hide_repeats_of(str(error))
            expected = isinstance(error, ValueError | OSError) or type(error).__module__.startswith("blazarr")
            _fail(str(error) if expected else f"{type(error).__name__}: {error}", 1)
        finally:
            warnings.formatwarning = usual
        sys.exit(status if isinstance(status, int) else 0)


def _hide_repeats_of(message: str) -> None:
    """A zip file that could not be saved is tried again as Python exits."""
    show = sys.unraisablehook
    sys.unraisablehook = lambda failure: None if str(failure.exc_value) == message else show(failure)


def _line(message: str) -> str:
    return f"blazarr: {printable(' '.join(message.split()))}"


def _as_warning(message: Warning | str, *origin: Any, **more: Any) -> str:
    return f"{_line(f'warning: {message}')}\n"


def _fail(message: str, status: int) -> NoReturn:
    click.echo(_line(message), err=True)
    sys.exit(status)


@click.group(cls=_Main, modules=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="blazarr")
def main() -> None:
    """Inspect, copy and measure Zarr arrays."""
