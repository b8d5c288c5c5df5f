"""Whether the part of an edge object that lies beyond the array's shape may be overwritten unread.

It can hold data in two ways. An append or a resize stores its longer shape first, and a stream keeps its lock
until it has stored its own. So a writer that has locked an object, and then finds first no stream and then
the shape that it knows, cannot lose anything there.
"""

from __future__ import annotations

from contextlib import suppress

from blazarr.buffers import Buffer
from blazarr.engine import caches
from blazarr.engine.stored import StoredArray
from blazarr.errors import BaseZarrError
from blazarr.format import load_json


class Padding:
    def __init__(self, array: StoredArray) -> None:
        self._array = array
        self._with_same_shape: Buffer | None = None

    def is_spare(self) -> bool:
        """The answer holds for the objects that the caller had locked before asking."""
        array = self._array
        if caches.shared(array).writer or not array.store.is_idle(array.stream_key):
            return False
        document = array.store.get(array.metadata_key)
        if document is not None and document != self._with_same_shape:
            with suppress(BaseZarrError):
                if has_shape(array, document):
                    self._with_same_shape = document
        return document is not None and document == self._with_same_shape


def has_shape(array: StoredArray, document: Buffer) -> bool:
    return bool(load_json(document, array.url).get("shape") == list(array.shape))
