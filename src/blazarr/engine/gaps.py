"""Going around the chunks of a block that are absent, or that need not be stored."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import ne

from blazarr.engine import tuning


def around(skipped: list[bool], nbytes: int) -> list[Sequence[int]]:
    """The other places, in groups for the codec. A range can be used where it lies.

    A call for each short run would cost more than copying the chunks together. Such runs come as one list.
    """
    edges = list(compress(range(len(skipped) + 1), map(ne, [True, *skipped], [*skipped, True])))
    firsts, ends = edges[::2], edges[1::2]
    if len(firsts) > 1 and skipped.count(False) * nbytes < len(firsts) * tuning.RUN_COST_BYTES:
        return [[place for place, is_skipped in enumerate(skipped) if not is_skipped]]
    return list(map(range, firsts, ends))


def key_of(group: Sequence[int]) -> slice | Sequence[int]:
    """What picks the group from a block."""
    return slice(group.start, group.stop) if isinstance(group, range) else group
