"""Numbers as people read them."""

from __future__ import annotations

from collections.abc import Iterable


def number_text(value: float) -> str:
    """Three significant digits, with no exponent."""
    return (
        f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"
    )


def time_text(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{number_text(seconds / size)} {unit}"
    return f"{number_text(seconds * 1e6)} µs"


def size_text(nbytes: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.0f} {unit}" if nbytes % size == 0 else f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "()"
