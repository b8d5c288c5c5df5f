"""An array's codecs and chunks, as its properties show them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from blazarr.codecs.registry import split_codecs
from blazarr.codecs.sharding import nested_specs
from blazarr.engine import Engine
from blazarr.format import ArrayMetadata, CodecSpec
from blazarr.format.array import SHARDING
from blazarr.nodes.display import exact_size_text
from blazarr.nodes.tiling import grid_shape

if TYPE_CHECKING:
    from blazarr.array import Array


class Codecs(NamedTuple):
    filters: tuple[Any, ...]
    serializer: Any
    compressors: tuple[Any, ...]


def chunk_codecs(metadata: ArrayMetadata) -> list[CodecSpec]:
    """What one chunk passes through, inside its shard if it has one."""
    specs = list(metadata.codecs)
    if len(specs) == 1 and specs[0].name == SHARDING:
        return nested_specs(specs[0].configuration, "codecs")
    return specs


def has_codecs_around_shards(array: Array) -> bool:
    """The sharding codec can then be given to `create_array` only as the serializer."""
    return array.shards is not None and len(array.metadata.codecs) > 1


def unsharded_codecs(metadata: ArrayMetadata) -> list[CodecSpec]:
    """All that values pass through, with each sharding codec replaced by the codecs inside it."""
    specs = list(metadata.codecs)
    while SHARDING in (names := [spec.name for spec in specs]):
        at = names.index(SHARDING)
        specs[at : at + 1] = nested_specs(specs[at].configuration, "codecs")
    return specs


def codecs_of(metadata: ArrayMetadata) -> Codecs:
    from blazarr.codecs.specs import describe

    filters, serializer, compressors = split_codecs(chunk_codecs(metadata))
    described = tuple(map(describe, compressors))
    if metadata.zarr_format == 2:
        return Codecs(describe(serializer) if serializer.name == "v2_filters" else (), None, described)
    return Codecs(tuple(map(describe, filters)), describe(serializer), described)


def live_objects(engine: Engine) -> Iterator[tuple[tuple[int, ...], str, int]]:
    """The cell, key and size of each stored object that lies inside the array's shape."""
    grid = grid_shape(engine.metadata.shape, engine.metadata.chunk_shape)
    return (found for found in engine.stored_objects() if all(map(int.__lt__, found[0], grid)))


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
        "No. bytes": exact_size_text(array.nbytes),
    }
    return {label: value for label, value in rows.items() if value is not None}
