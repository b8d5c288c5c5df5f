"""`blazarr demo`."""

from __future__ import annotations

import click

from blazarr.bench import demo
from blazarr.bench.units import number_text, shape_text, size_text, time_text
from blazarr.cli.terminal import exiting_on_signals, say


@click.command("demo")
@click.argument("path", required=False)
def command(path: str | None) -> None:
    """Store an array in shards, read it back and check it.

    PATH is a Zarr array or a .npy file, which is only read. Without it, a volume is generated.
    """
    with exiting_on_signals():
        outcome = demo.run(path)
    source = path or "a generated volume"
    if outcome.shape != outcome.full_shape:
        source = f"a corner of {source}, which is {shape_text(outcome.full_shape)}"
    shards = f"in shards of {shape_text(outcome.shards)}" if outcome.shards else "unsharded"
    say(f"Array    {shape_text(outcome.shape)} {outcome.dtype}, {size_text(outcome.nbytes)}, from {source}")
    say(
        f"Stored   chunks of {shape_text(outcome.chunks)} {shards}, {size_text(outcome.stored_bytes)} on disk"
    )
    for name, sample in (("Write", outcome.write), ("Read", outcome.read)):
        seconds = sample["stop"] - sample["start"]
        speed = f"{number_text(outcome.nbytes / seconds / 1e6)} MB/s"
        say(f"{name:8} {time_text(seconds)}, {speed}, {size_text(max(0, sample['growth']))} of extra memory")
    peak = max(outcome.write["peak"], outcome.read["peak"])
    say(f"Memory   peak {size_text(peak)}, which includes Python, the array and the copy read back")
    say("Checked  OK: every element read back matches", "green")
