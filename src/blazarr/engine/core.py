"""What an array asks of the engine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blazarr.config import Settings
from blazarr.engine import edges, inventory, small_write, tuning, values
from blazarr.engine.cached_read import read
from blazarr.engine.fields import FieldWrite
from blazarr.engine.small_read import SmallReader
from blazarr.engine.stored import StoredArray
from blazarr.engine.stream import refuse_own_stream
from blazarr.engine.write import Write
from blazarr.errors import ReadOnlyError
from blazarr.format import ArrayMetadata
from blazarr.indexing import Edges, Selection, select, stacked
from blazarr.storage.path import StorePath


class Engine:
    """Reads and writes the array that some metadata describes. Making one does no I/O."""

    def __init__(self, store_path: StorePath, metadata: ArrayMetadata) -> None:
        self.store_path, self.metadata = store_path, metadata
        self.array = StoredArray(store_path, metadata)
        inside = self.array.whole_chain.chunks_inside
        self.chunks: Edges = metadata.chunk_shape if inside is None else inside
        self.shards: Edges | None = None if inside is None else metadata.chunk_shape
        self._small = SmallReader(self.array)

    def get(self, key: Any, settings: Settings) -> Any:
        found = self._small.read(key, settings)
        return self.read(select(key, self.array.shape), settings) if found is None else found

    def read(self, selection: Selection, settings: Settings, out: Any = None) -> Any:
        return self.read_many([selection], settings, None if out is None else [out])[0]

    def read_many(self, selections: Sequence[Selection], settings: Settings, out: Any = None) -> Any:
        """One plan for all: each chunk is fetched and decoded once."""
        if out is None:
            results = [np.empty(each.shape, self.array.dtype, settings.order) for each in selections]
        else:
            results = self._checked_outputs(selections, out)
        wanted, regions, detours = list(zip(selections, results, strict=True)), [], []
        if len(selections) > 1 and (joint := stacked(selections)):
            if isinstance(out, np.ndarray):
                wanted = [(joint, out)]
            elif math.prod(joint.shape) * self.array.dtype.itemsize <= tuning.LARGEST_STACK_BYTES:
                wanted = [(joint, stack := np.empty(joint.shape, self.array.dtype))]
                detours = [(result, stack[place, ...]) for place, result in enumerate(results)]
        for selection, result in wanted:
            if result.size == 0:
                continue
            if selection.merged != selection.shape and not result.flags.c_contiguous:
                detours.append((result, np.empty(result.shape, result.dtype)))
                result = detours[-1][1]
            regions.append(selection.region(np.asarray(result)))
        if regions:
            read(self.array, settings, regions)
        for result, contiguous in detours:
            np.asarray(result)[...] = contiguous
        if out is not None:
            return out
        return [r[()] if each.scalar else r for each, r in zip(selections, results, strict=True)]

    def _checked_outputs(self, selections: Sequence[Selection], out: Any) -> list[NDArray[Any]]:
        if not isinstance(out, np.ndarray | list | tuple):
            raise TypeError(f"out must be a NumPy array or a list of them, not {type(out).__name__}")
        if getattr(out, "ndim", 1) == 0 or len(out) != len(selections):
            raise ValueError(f"out must have one entry for each of the {len(selections)} selections")
        if isinstance(out, np.ndarray):  # A subclass may index by rules of its own.
            out = [np.asarray(out)[place, ...] for place in range(len(out))]
        outputs = list(out)
        for selection, output in zip(selections, outputs, strict=True):
            if not isinstance(output, np.ndarray):
                raise TypeError(f"out must be a NumPy array, not {type(output).__name__}")
            if output.shape != selection.shape:
                raise ValueError(
                    f"out has shape {output.shape}, but the selection has shape {selection.shape}"
                )
            if not output.flags.writeable:
                raise ValueError("out is read-only")
            if not np.can_cast(self.array.dtype, output.dtype, values.casting_into(output)):
                raise TypeError(
                    f"out of type {output.dtype} cannot hold the {self.array.dtype} of {self.array.url}"
                )
        return outputs

    def write(self, selection: Selection, value: Any, settings: Settings) -> None:
        self.require_writable()
        fitted = self._storable(values.fit(value, selection, self.array.dtype))
        if fitted.size:
            region = selection.region(fitted)
            if not small_write.write(self.array, settings, region):
                refuse_own_stream(self.array, region)
                Write(self.array, settings, region).run()

    def write_fields(
        self, selection: Selection, names: str | list[str], value: Any, settings: Settings
    ) -> None:
        self.require_writable()
        records = np.empty(selection.shape, self.array.dtype)
        records[names] = values.coerce(value, records.dtype[names].base)
        if records.size:
            region = selection.region(records)
            refuse_own_stream(self.array, region)
            FieldWrite(self.array, settings, region, [names] if isinstance(names, str) else names).run()

    def _storable(self, items: NDArray[Any]) -> NDArray[Any]:
        if self.array.dtype.kind == "O" and isinstance(self.metadata.fill_value, bytes):
            values.require_bytes(items, self.array.url)
        return items

    def require_writable(self) -> None:
        if self.array.store.read_only:
            raise ReadOnlyError(f"the array {self.array.url} is open read-only")

    def coerce(self, value: Any) -> NDArray[Any]:
        return self._storable(values.coerce(value, self.array.dtype))

    def stored_objects(self) -> Iterator[tuple[Edges, str, int]]:
        """The grid coordinates, key and size of each chunk or shard in the store, inside the shape or not."""
        return inventory.objects(self.array)

    def clear_outside(self, shape: Edges, settings: Settings) -> None:
        refuse_own_stream(self.array)
        edges.clear_outside(self.array, shape, settings)

    def clear_overhang(self, shape: Edges, settings: Settings) -> None:
        refuse_own_stream(self.array)
        edges.clear_overhang(self.array, shape, settings)
