"""Names for data that lives in a Python object."""

from __future__ import annotations

import os
from weakref import WeakValueDictionary

from blazarr.storage.locks import lock_named


class Identity:
    """What all the stores on one object have in common. It keeps the object, and so its `id`, for itself."""

    def __init__(self, holder: object) -> None:
        self._holder = holder
        self.name = os.urandom(8).hex()
        # A version is a serial number and not the value, so that caches keep no replaced data alive.
        self.versions: dict[str, tuple[bytes, int]] = {}


_by_id: WeakValueDictionary[int, Identity] = WeakValueDictionary()


def identity_of(holder: object) -> Identity:
    with lock_named(Identity):
        return _by_id.setdefault(id(holder), Identity(holder))
