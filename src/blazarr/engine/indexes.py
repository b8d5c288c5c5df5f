"""Shard indexes: read from the shards, and remembered with their versions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from blazarr.buffers import Packed
from blazarr.codecs.base import DecodeError, cut_short
from blazarr.config import Settings
from blazarr.engine import caches, tuning
from blazarr.engine.scratch import Scratch
from blazarr.engine.stored import StoredArray
from blazarr.errors import CorruptChunkError
from blazarr.storage.base import Reader
from blazarr.storage.chatter import Chatter

# The offset and length of each chunk of a shard.
Index: TypeAlias = NDArray[np.int64]


def remembered(array: StoredArray, url: str, settings: Settings) -> tuple[Hashable | None, Index | None]:
    """The version of a shard that was last read, and its index."""
    return caches.indexes.get(url, _name(array, settings)) or (None, None)


def load(array: StoredArray, url: str, reader: Reader, settings: Settings) -> Index:
    """Read the index, unless that of this very version is remembered. Raises `Missing`."""
    if (index := _current(array, url, reader, settings)) is not None:
        return index
    sharding = array.sharding
    assert sharding is not None
    length = sharding.index_nbytes
    data = reader.read(0, length) if sharding.index_at_start else reader.read_tail(length)
    try:
        index = sharding.decode_index(data, reader.size, settings.validate_checksums)
    except DecodeError as cause:
        message = f"the index of shard {url} is damaged: {cause}{array.store.suspicion}"
        raise CorruptChunkError(message) from None
    _remember(array, url, reader, index, settings)
    return index


def load_many(
    array: StoredArray, urls: Sequence[str], readers: Sequence[Reader], settings: Settings
) -> list[Index]:
    """`load` for local shards, whose indexes are read and checked together. Its `DecodeError` names none."""
    assert array.sharding is not None
    with Chatter(len(urls), 0):
        found = [_current(array, url, reader, settings) for url, reader in zip(urls, readers, strict=True)]
    unread = [place for place, index in enumerate(found) if index is None]
    most = max(tuning.INDEXES_AT_ONCE_BYTES // array.sharding.index_nbytes, 1)
    for first in range(0, len(unread), most):
        places = unread[first : first + most]
        table = _read_together(array, [readers[place] for place in places], settings)
        with Chatter(len(places), 0):
            for place, row in zip(places, table, strict=True):
                found[place] = index = row.copy()  # a view would keep all the others in the cache
                _remember(array, urls[place], readers[place], index, settings)
    return cast(list[Index], found)


def _read_together(array: StoredArray, readers: list[Reader], settings: Settings) -> Index:
    sharding, sizes = array.sharding, [reader.size for reader in readers]
    assert sharding is not None
    starts, lengths = list(map(sharding.index_start, sizes)), [sharding.index_nbytes] * len(sizes)
    with Scratch() as scratch:
        if not array.store.plan_ranges(readers, starts, lengths)(room := scratch.take(sum(lengths))):
            raise cut_short()
        return sharding.decode_indexes(Packed(room, lengths), sizes, settings.validate_checksums)


def _current(array: StoredArray, url: str, reader: Reader, settings: Settings) -> Index | None:
    version, index = remembered(array, url, settings)
    return index if index is not None and version == reader.version else None


def _remember(array: StoredArray, url: str, reader: Reader, index: Index, settings: Settings) -> None:
    if (version := reader.version) is not None:
        name = _name(array, settings)
        caches.indexes.put(url, name, (version, index), index.nbytes, caches.INDEX_CACHE_BYTES)


def _name(array: StoredArray, settings: Settings) -> tuple[object, ...]:
    """What, besides the shard's bytes, a decoded index depends on."""
    return array.object_shape, array.chunk_shape, settings.validate_checksums
