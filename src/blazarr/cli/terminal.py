"""Printing for every command. Text is always literal: no markup, and no control characters."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console
from rich.text import Text

from blazarr.nodes.display import printable

_UNLIMITED_WIDTH = 1000


def say(text: str = "", style: str = "") -> None:
    plain_console().print(Text(printable(text), style), soft_wrap=True)


def plain_console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    if hasattr(console.file, "reconfigure"):
        console.file.reconfigure(errors="replace")  # a narrow encoding must not end a command
    return console


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """So that a command's scratch folder is removed, as on Ctrl-C. What nohup ignores stays ignored."""

    def stop(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a closing terminal sends its signal twice
        sys.exit(1)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
            if number and signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, float], None]]:
    """Gives `update(what, done, total)`. The bar is on stderr, and only where that is a terminal."""
    console = Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    bar = rich.progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    task = bar.add_task("", total=None)
    with bar if console.is_terminal else contextlib.nullcontext():
        yield lambda what, done, total: bar.update(
            task, description=printable(what), completed=done, total=total
        )
