"""An array's codecs and chunks, as its properties show them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from blazarr.codecs.sharding import nested_specs
from blazarr.codecs.specs import describe, split_codecs
from blazarr.format import ArrayMetadata
from blazarr.nodes.display import size_text

if TYPE_CHECKING:
    from blazarr.array import Array


class Codecs(NamedTuple):
    filters: tuple[Any, ...]
    serializer: Any
    compressors: tuple[Any, ...]


def codecs_of(metadata: ArrayMetadata) -> Codecs:
    """What one chunk passes through, inside its shard if it has one."""
    specs = list(metadata.codecs)
    if len(specs) == 1 and specs[0].name == "sharding_indexed":
        specs = nested_specs(specs[0].configuration, "codecs")
    filters, serializer, compressors = split_codecs(specs)
    described = tuple(map(describe, compressors))
    if metadata.zarr_format == 2:
        return Codecs(describe(serializer) if serializer.name == "v2_filters" else (), None, described)
    return Codecs(tuple(map(describe, filters)), describe(serializer), described)


def grid_shape(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // step) for length, step in zip(shape, chunks, strict=True))


def sizes_along_axes(shape: Sequence[int], chunks: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(
        (step,) * (length // step) + (length % step,) * bool(length % step)
        for length, step in zip(shape, chunks, strict=True)
    )


def summary(array: Array) -> dict[str, Any]:
    rows = {
        "Type": "Array",
        "Zarr format": array.metadata.zarr_format,
        "Data type": array.dtype,
        "Fill value": repr(array.fill_value) if isinstance(array.fill_value, str) else str(array.fill_value),
        "Shape": array.shape,
        "Dimensions": array.metadata.dimension_names,
        "Shard shape": array.shards,
        "Chunk shape": array.chunks,
        "Order": array.order,
        "Read-only": array.read_only,
        "Store type": type(array.store).__name__,
        "Filters": array.filters,
        "Serializer": array.serializer,
        "Compressors": array.compressors,
        "No. bytes": size_text(array.nbytes),
    }
    return {label: value for label, value in rows.items() if value is not None}
