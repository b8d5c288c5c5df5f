"""A batch of selections that differ only in single indices is one selection, which is planned far faster."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import cast

import numpy as np

from blazarr.indexing.parts import Points, Span
from blazarr.indexing.regions import Part
from blazarr.indexing.selection import Selection

_start, _extent = attrgetter("start"), attrgetter("step", "count")


def stacked(selections: Sequence[Selection]) -> Selection | None:
    """The selection of all their results along a new first axis, if there is one."""
    first = selections[0]
    if any(each.kind != "basic" or each.view != first.view for each in selections):
        return None
    parts: list[Part] = []
    starts: dict[int, list[int]] = {}
    for spans in zip(*[cast(Sequence[Span], each.parts) for each in selections], strict=True):
        span, differ = spans[0], len(set(map(_start, spans))) > 1
        if (differ and span.count != 1) or len(set(map(_extent, spans))) > 1:
            return None
        if differ:
            starts[span.axis] = list(map(_start, spans))
        else:
            parts.append(span)
    if not starts:
        return None
    parts.insert(min(starts), Points(tuple(starts), tuple(map(np.array, starts.values()))))
    # The points' axis stands for those that they replace, which `view` then need neither add nor keep.
    view: list[object] = [slice(None)]
    axis = 0
    for item in first.view:
        if item == 0 or axis not in starts:
            view.append(item)
        elif item is not None:
            view.append(0)
        axis += item != 0
    shape = (len(selections), *first.shape)
    return Selection(tuple(parts), shape, shape, tuple(view), moved_from=min(starts), kind="advanced")
