"""Not a library: stands in a table for the bare calls or the codec, which no library can beat by much."""

from .base import Library


class Limit(Library):
    name = "limit"
    packages = ()
