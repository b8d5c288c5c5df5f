"""The metadata of a copy, from that of its source and what the user asked to change."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from blazarr.codecs import ShardingCodec
from blazarr.codecs.chain import build_chain
from blazarr.codecs.registry import PREFIX, split_codecs
from blazarr.codecs.specs import to_spec, to_specs, to_v2_config
from blazarr.engine import Engine
from blazarr.errors import ZarrUserWarning
from blazarr.format import ArrayMetadata, CodecSpec, GroupMetadata, NodeMetadata, check_node_name
from blazarr.format.array import SHARDING, default_serializer
from blazarr.format.dimensions import dimension_names
from blazarr.format.documents import warn_unless_json
from blazarr.format.dtypes import DType
from blazarr.indexing import Edges
from blazarr.nodes.creation import legacy_array_metadata, new_array_metadata
from blazarr.nodes.layout import guess_chunks, parse_block_shape
from blazarr.nodes.properties import unsharded_codecs
from blazarr.tools.boxes import Box
from blazarr.tools.contents import Contents
from blazarr.tools.conventions import labels_for_v2, labels_for_v3
from blazarr.tools.filters import (
    compressors_for_v3,
    filters_for_v3,
    for_other_chunks,
    foreign_codecs,
    without_drift,
)
from blazarr.tools.hierarchy import Found, is_npy
from blazarr.tools.places import WORK_FOLDER

KEEP = "keep"
_CHECKSUMS = ("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3")


class Changes(NamedTuple):
    """`chunks` and `shards` are lengths by axis or by dimension name. None is no shards, or no compressor."""

    chunks: Any = KEEP
    shards: Any = KEEP
    compressor: Any = KEEP
    zarr_format: int | None = None
    default_keys: bool = False  # icechunk takes no other encoding of chunk keys


def is_kept(value: object) -> bool:
    return isinstance(value, str) and value == KEEP


def needs_v2(dtype: DType) -> bool:
    """v3 has no spelling for Python objects, or for a record's field that is an array."""
    return bool(dtype.hasobject or dtype.shape) or any(needs_v2(dtype[name]) for name in dtype.names or ())


def convert_all(nodes: Sequence[Found], changes: Changes) -> dict[str, NodeMetadata]:
    """The new metadata of each node, by its path."""
    arrays = [node.metadata for node in nodes if isinstance(node.metadata, ArrayMetadata)]
    is_group, ranks = isinstance(nodes[0].metadata, GroupMetadata), {array.ndim for array in arrays}
    names = {name for array in arrays for name in dimension_names(array) or ()}
    for option, lengths in (("chunks", changes.chunks), ("shards", changes.shards)):
        if isinstance(lengths, Mapping):
            if unknown := [name for name in lengths if name not in names]:
                known = ", ".join(sorted(map(repr, names - {None}))) or "unnamed ones"
                raise ValueError(
                    f"{option}: {nodes[0].at} has no dimension named {unknown[0]!r}; only {known}"
                )
        elif isinstance(lengths, Sequence) and not is_kept(lengths) and len(lengths) not in ranks:
            found = f"arrays only with {sorted(ranks)}" if is_group else f"the shape {arrays[0].shape}"
            raise ValueError(f"{option} has {len(lengths)} dimensions, but {nodes[0].at} has {found}")
    # In v3 a scalar need not name its dimensions, so any group of scalars may be a dataset.
    in_dataset = is_group and bool(
        names or ranks == {0} or any(array.dimension_names == () for array in arrays)
    )
    converted: dict[str, NodeMetadata] = {}
    for node in reversed(nodes):
        try:
            if isinstance(node.metadata, ArrayMetadata):
                array = convert_array(node, changes, in_dataset=in_dataset)
                _warn_if_unportable(node, array)
                converted[node.path] = _with_default_keys(array) if changes.default_keys else array
            else:
                converted[node.path] = _convert_group(node.path, node.metadata, changes, converted)
            if node.path == WORK_FOLDER:
                raise ValueError("a copy records its progress under that name")
            if node.path:
                check_node_name(node.path.rpartition("/")[2], converted[node.path].zarr_format)
        except (TypeError, ValueError) as cause:
            raise ValueError(f"cannot copy {node.at}: {cause}") from None
    return converted


def _warn_if_unportable(source: Found, array: ArrayMetadata) -> None:
    warn_unless_json(array.documents()[array.marker])
    # Other packages give their codecs other names in v3, or none.
    if source.metadata.zarr_format < array.zarr_format and (names := foreign_codecs(array)):
        message = f"zarr-python may not know {names[0]!r} in the v3 copy of {source.at}"
        warnings.warn(f"{message}; --compressor replaces it", ZarrUserWarning, stacklevel=1)


def _with_default_keys(array: ArrayMetadata) -> ArrayMetadata:
    if array.zarr_format == 2:
        raise ValueError("icechunk holds only Zarr v3; ask for format 3 (zarr_format=3)")
    encoding = {"chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}}}
    return ArrayMetadata({"zarr.json": array.documents()["zarr.json"] | encoding}, "the copy")


def _convert_group(
    path: str, group: GroupMetadata, changes: Changes, done: Mapping[str, NodeMetadata]
) -> NodeMetadata:
    consolidated = group.consolidated is not None
    if changes.zarr_format and changes.zarr_format != group.zarr_format:
        group = GroupMetadata.new(changes.zarr_format, group.attributes)
    if not consolidated:
        return group.with_consolidated(None)
    prefix = f"{path}/" if path else ""
    below = {key.removeprefix(prefix): node for key, node in done.items() if key.startswith(prefix)}
    return group.with_consolidated(below)


def convert_array(node: Found, changes: Changes, *, in_dataset: bool = False) -> ArrayMetadata:
    source = node.metadata
    assert isinstance(source, ArrayMetadata)
    engine = Engine(node.at, source)
    chunks, shards = engine.chunks, engine.shards
    zarr_format = changes.zarr_format or source.zarr_format
    if is_npy(node):
        zarr_format = changes.zarr_format or (2 if needs_v2(source.dtype) else 3)
        chunks = guess_chunks(source.shape, source.dtype.itemsize)
    if (given := _lengths_for(source, changes.chunks, chunks)) is not None:
        chunks = parse_block_shape(given, source.shape, "chunks")
    inherited = Box.whole(shards or chunks).rounded(chunks).shape
    if (given := _lengths_for(source, changes.shards, inherited)) is not None:
        if zarr_format == 2:
            raise ValueError("Zarr v2 has no shards; ask for format 3 (--zarr-format 3)")
        if isinstance(changes.shards, Mapping):
            given = list(map(_around_one_chunk, given, chunks, source.shape))
        shards = parse_block_shape(given, source.shape, "shards", chunks)
    elif changes.shards is None or zarr_format == 2 or any(map(int.__mod__, shards or (), chunks)):
        shards = None
    if is_npy(node):
        source = new_array_metadata(
            shape=source.shape, dtype=source.dtype, chunks=chunks, order="C", zarr_format=zarr_format
        )
    elif zarr_format != source.zarr_format:
        source = _to_v3(source, chunks) if zarr_format == 3 else _to_v2(source, chunks, in_dataset)
    elif (chunks, shards) == (engine.chunks, engine.shards) and is_kept(changes.compressor):
        return source
    if chunks != engine.chunks:
        source = for_other_chunks(source)
    old, target = engine.metadata, _laid_out(source, chunks, shards, changes.compressor)
    moves_fill = chunks != engine.chunks or not same_fill(old, target)
    if moves_fill or not same_chunks(engine, Engine(node.at, target)):
        steady = without_drift(source, old.fill, lambda: moves_fill and not _is_full(node))
        return _laid_out(steady, chunks, shards, changes.compressor)
    return target


def _around_one_chunk(shard: Any, chunk: int, length: int) -> Any:
    """A dataset's coordinate is one chunk as a rule, so a length meant for its variables may not fit it."""
    return chunk if chunk >= length and isinstance(shard, int) and shard > 0 and shard % chunk else shard


def _is_full(node: Found) -> bool:
    """Whether a listing shows that no chunk is absent."""
    engine = node.engine()
    return not engine.shards and Contents(engine).is_known_full


def _lengths_for(array: ArrayMetadata, given: Any, present: Edges) -> Any:
    """None where what was given is not about this array."""
    if given is None or is_kept(given):
        return None
    if isinstance(given, Mapping):
        names = dimension_names(array) or ()
        return list(map(given.get, names, present)) if given.keys() & names else None
    return None if isinstance(given, Sequence) and len(given) != array.ndim else given


def _laid_out(source: ArrayMetadata, chunks: Edges, shards: Edges | None, compressor: Any) -> ArrayMetadata:
    """Every other field stays as it was read."""
    documents, dtype = source.documents(), source.dtype
    if source.zarr_format == 2:
        document = documents[".zarray"] | {"chunks": list(chunks)}
        if not is_kept(compressor):
            document |= _recompressed_v2(document, compressor, dtype)
        documents[".zarray"] = document
    else:
        specs = unsharded_codecs(source)
        if not is_kept(compressor):
            specs = _recompressed(specs, compressor, dtype)
        codecs = [spec.to_dict() for spec in specs]
        if shards is not None:
            sharding = to_spec(ShardingCodec(chunk_shape=chunks), dtype).to_dict()
            if source.codecs[0].name == SHARDING:
                sharding["configuration"] |= source.codecs[0].configuration
            sharding["configuration"] |= {"chunk_shape": list(chunks), "codecs": codecs}
            codecs = [sharding]
        grid = {"name": "regular", "configuration": {"chunk_shape": list(shards or chunks)}}
        documents["zarr.json"] = documents["zarr.json"] | {"chunk_grid": grid, "codecs": codecs}
    metadata = ArrayMetadata(documents, "the copy")
    build_chain(metadata.codecs, metadata.chunk_shape, metadata.dtype, metadata.fill, "the copy")
    return metadata


def _recompressed(specs: Sequence[CodecSpec], compressor: Any, dtype: DType) -> list[CodecSpec]:
    filters, serializer, old = split_codecs(specs)
    # Only filters that change the type bear on it; the others may be spelled as none is today.
    casts = [each for each in filters if each.name.startswith(PREFIX)]
    new = [] if compressor is None else to_specs([*casts, compressor], dtype)[-1:]
    if any(spec.name.removeprefix(PREFIX) == "zstd" and spec.configuration.get("checksum") for spec in old):
        new = [CodecSpec(spec.name, _with_checksum(spec.name, spec.configuration)) for spec in new]
    checksums = [spec for spec in old if spec.name.removeprefix(PREFIX) in _CHECKSUMS]
    return [*filters, serializer, *new, *checksums]


def _recompressed_v2(document: Mapping[str, Any], compressor: Any, dtype: DType) -> dict[str, Any]:
    old, filters = document.get("compressor") or {}, document.get("filters")
    if old.get("id") in _CHECKSUMS or (dtype.hasobject and not filters):  # It is no compressor.
        filters = [*(filters or ()), old]
    new = None if compressor is None else to_v2_config(compressor, dtype)
    if new and old.get("id") == "zstd" and old.get("checksum"):
        new = _with_checksum(new["id"], new)
    return {"filters": filters, "compressor": new}


def _with_checksum(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "checksum": True} if name.removeprefix(PREFIX) == "zstd" else dict(config)


def _as_numcodecs(specs: Sequence[CodecSpec], source: ArrayMetadata) -> Iterator[dict[str, Any]]:
    """The codecs that do more than lay values out, as v2 names them."""
    for spec in specs:
        if spec.name == "v2_filters":
            yield from (to_v2_config(config, source.dtype) for config in spec.configuration["filters"])
        elif spec.name.startswith(PREFIX):
            yield to_v2_config({**spec.configuration, "id": spec.name.removeprefix(PREFIX)}, source.dtype)
        elif spec.name not in ("transpose", "bytes", "endian"):
            yield to_v2_config(spec, source.dtype)


def _to_v3(source: ArrayMetadata, chunks: Edges) -> ArrayMetadata:
    dtype, labels, configs = source.dtype, labels_for_v3(source), list(_as_numcodecs(source.codecs, source))
    serializer = default_serializer(dtype)
    if dtype.hasobject and configs.pop(0)["id"] != serializer.name:
        raise ValueError("Zarr v3 has no data type for arbitrary Python objects")
    specs = to_specs(configs, dtype)
    filters = filters_for_v3(specs, dtype)
    if dtype.byteorder == ">":
        serializer = CodecSpec("bytes", {"endian": "big"})
    if not filters and not dtype.hasobject:
        filters = [spec for spec in source.codecs if spec.name == "transpose"]
    return legacy_array_metadata(
        shape=source.shape,
        dtype=bytes if dtype.kind == "O" else dtype,
        chunks=chunks,
        codecs=[*filters, serializer, *compressors_for_v3(specs)],
        zarr_format=3,
        **labels._asdict(),
    )


def _to_v2(source: ArrayMetadata, chunks: Edges, in_dataset: bool) -> ArrayMetadata:
    # Few v2 readers know the crc32c codec, and v2's bitround takes only floats.
    unwanted = ("crc32c",) if source.dtype.kind == "f" else ("crc32c", "bitround")
    specs = [spec for spec in unsharded_codecs(source) if spec.name not in unwanted]
    chain = build_chain(specs, chunks, source.dtype, source.fill, "the copy")
    dtype = source.dtype if chain.roundings else chain.stored_dtype  # v2's bitround cannot swap bytes
    configs = list(_as_numcodecs(specs, source))
    compressor = configs.pop() if split_codecs(specs)[2] else None
    return new_array_metadata(
        shape=source.shape,
        dtype=bytes if source.dtype.kind == "O" else dtype,
        chunks=chunks,
        filters=configs,
        compressors=compressor,
        order="F" if source.ndim > 1 and chain.order == tuple(reversed(range(source.ndim))) else "C",
        zarr_format=2,
        **labels_for_v2(source, in_dataset)._asdict(),
    )


def same_fill(source: ArrayMetadata, target: ArrayMetadata) -> bool:
    if source.dtype.hasobject:
        return bool(source.fill[()] == target.fill[()])
    return source.fill.astype(target.dtype).tobytes() == target.fill.tobytes()


def same_chunks(source: Engine, target: Engine) -> bool:
    """Whether an encoded chunk of the one is an encoded chunk of the other."""
    old, new = source.array.chain, target.array.chain
    if (old.shape, old.order, old.stored_dtype) != (new.shape, new.order, new.stored_dtype):
        return False
    first, second = old.specs, new.specs
    if first == second:
        return True
    is_text = source.array.dtype.hasobject and not any(spec.name == "transpose" for spec in first + second)
    with contextlib.suppress(TypeError, ValueError):  # v2 has no name for some codec
        if (old.flat and new.flat) or is_text:
            return list(_as_numcodecs(first, source.metadata)) == list(_as_numcodecs(second, target.metadata))
    return False
