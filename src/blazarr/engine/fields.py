"""Writing some fields of records, while other writers may be setting the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

import numpy as np

from blazarr.config import Settings
from blazarr.engine.encode import Encoder
from blazarr.engine.objects import attempts
from blazarr.engine.placement import places_of
from blazarr.engine.read import Read
from blazarr.engine.stored import StoredArray
from blazarr.engine.write import Write
from blazarr.indexing import Region
from blazarr.storage.base import Conflict, Missing, Reader


class FieldWrite(Write):
    """The region's array holds the given fields. The others are put in it once each object is locked."""

    def __init__(
        self, array: StoredArray, settings: Settings, region: Region, fields: Collection[str]
    ) -> None:
        super().__init__(array, settings._replace(read_missing_chunks=True), region)
        self._others = [name for name in array.dtype.names or () if name not in fields]
        self._stored = np.empty_like(region.array)

    def _tasks(self) -> Iterator[Callable[[], None]]:
        return self._single_objects()

    def _write_object(self, key: str, region: Region) -> None:
        for _ in attempts(self.store, key):
            with contextlib.suppress(Conflict):
                return self._update(key, region, reads_old=True)
        return None

    def _prepare(self, region: Region, old: Reader | None) -> Reader | None:
        try:
            # A remote version is fixed by its first request, and the commit fails if another follows it.
            old = old if old is not None and old.size >= 0 else None
        except Missing:
            old = None
        Read(self.array, self.settings, [Region(region.parts, self._stored)]).run()
        places = places_of(region)
        for name in self._others:
            region.array[name][places] = self._stored[name][places]
        if region.array.size == 1:  # An encoder takes one value for a constant, and encodes it only once.
            self.encoder = Encoder(self.array, self.settings, region, self.effort)
        return old
