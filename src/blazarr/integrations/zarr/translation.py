"""zarr-python's metadata, stores and settings as blazarr's."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
import zarr.codecs
import zarr.storage

from blazarr.codecs.registry import KINDS as CODEC_KINDS
from blazarr.codecs.registry import PREFIX
from blazarr.config import Settings, current
from blazarr.engine import Engine
from blazarr.engine.cores import thread_count
from blazarr.format import ArrayMetadata, dtypes, node_from_dict
from blazarr.format.fill import boxed, spell_fill
from blazarr.format.keys import MARKER_NAMES
from blazarr.storage.base import Store
from blazarr.storage.cloud_options import KINDS
from blazarr.storage.filesystems import is_stock, protocol_of
from blazarr.storage.local import LocalStore
from blazarr.storage.object_store import ObjectStore
from blazarr.storage.resolve import resolve

_DEFAULT_CONCURRENCY = zarr.config.defaults[0]["async"]["concurrency"]


def metadata_of(theirs: Any, where: str) -> ArrayMetadata:
    """Not by `to_dict`, which warns about some data types and drops the payload of a NaN."""
    dtype = theirs.dtype.to_native_dtype()
    # zarr-python treats v2's null as the type's default, in reading and in leaving out empty chunks.
    value = theirs.dtype.default_scalar() if theirs.fill_value is None else theirs.fill_value
    fill = boxed(value) if dtype.kind == "O" else np.asarray(value, dtype)
    document = {"zarr_format": theirs.zarr_format, "shape": theirs.shape}
    if theirs.zarr_format == 2:
        _refuse_replacements(filter(None, [*(theirs.filters or ()), theirs.compressor]))
        document |= {
            "dtype": dtypes.to_v2(dtype),
            "chunks": theirs.chunks,
            "order": theirs.order,
            # zarr-python says "." also where the document names none.
            "dimension_separator": theirs.dimension_separator.strip(".") or None,
            "filters": [codec.get_config() for codec in theirs.filters or ()],
            "compressor": theirs.compressor and theirs.compressor.get_config(),
        }
    else:
        _refuse_replacements(theirs.codecs)
        if _is_plug_in(theirs.chunk_key_encoding):
            raise ValueError(f"the key encoding {theirs.chunk_key_encoding} is another package's")
        fill = fill if dtype.isnative else fill.astype(dtype.newbyteorder("="))
        document |= {
            "node_type": "array",
            "data_type": dtypes.to_v3(fill.dtype),
            "chunk_grid": theirs.chunk_grid.to_dict(),
            "chunk_key_encoding": theirs.chunk_key_encoding.to_dict(),
            "codecs": [codec.to_dict() for codec in theirs.codecs],
            "storage_transformers": theirs.storage_transformers,
        }
    metadata = node_from_dict(document | {"fill_value": spell_fill(fill, theirs.zarr_format)}, where)
    assert isinstance(metadata, ArrayMetadata)
    return metadata


def _is_plug_in(part: Any) -> bool:
    return type(part).__module__.partition(".")[0] not in ("zarr", "numcodecs")


def _refuse_replacements(codecs: Iterable[Any]) -> None:
    """Another package's class may do anything under a name for which blazarr would use its own."""
    for codec in codecs:
        if _is_plug_in(codec):
            name = codec.to_dict()["name"] if hasattr(codec, "to_dict") else PREFIX + codec.codec_id
            if name in CODEC_KINDS:
                raise ValueError(f"{type(codec).__name__} takes the place of the usual codec {name!r}")
        elif isinstance(codec, zarr.codecs.ShardingCodec):
            _refuse_replacements([*codec.codecs, *codec.index_codecs])


def store_of(theirs: Any, path: str) -> Store:
    """The store with the safest writes among those that reach the array's chunks."""
    if type(theirs) is zarr.storage.LocalStore and str(theirs.root).startswith("~"):
        # Some arrays have their chunks, but no metadata, where "~" means home: this pipeline put them there.
        at_home = LocalStore(theirs.root, read_only=theirs.read_only)
        if (names := set(at_home.children(path))) and names.isdisjoint(MARKER_NAMES):
            return at_home
    if type(theirs) is zarr.storage.FsspecStore and (scheme := protocol_of(theirs.fs)) in KINDS:
        # fsspec has no conditional puts, but it must do where obstore is absent or refuses an option.
        with suppress(Exception):
            if is_stock(theirs.fs) and not theirs.fs.storage_args:
                url = f"{scheme}://{theirs.path}"
                return ObjectStore.from_url(url, theirs.fs.storage_options, theirs.read_only)
    return resolve(theirs, mode=None).store


def settings_of(array_config: Any) -> Settings:
    """blazarr's settings, under those of the zarr-python array and process."""
    ours = current()
    workers, concurrency = zarr.config.get("threading.max_workers"), zarr.config.get("async.concurrency")
    if ours.max_workers is None and _in_dask_worker():
        workers = 1
    return ours._replace(
        max_workers=min(workers, thread_count(ours)) if workers else ours.max_workers,
        concurrency=ours.concurrency if concurrency in (None, _DEFAULT_CONCURRENCY) else concurrency,
        write_empty_chunks=array_config.write_empty_chunks,
        read_missing_chunks=getattr(array_config, "read_missing_chunks", True),
        # zarr-python deletes and resizes behind the engine's back.
        chunk_cache_bytes=0,
    )


def may_pass_limit(engine: Engine) -> bool:
    """Whether a chunk can decode to more than zarr-python's setting allows. It words the refusal itself."""
    limit, chain = zarr.config.get("codec_pipeline.max_decompressed_nbytes", None), engine.array.chain
    return limit is not None and not (type(limit) is int and chain.flat and chain.nbytes <= limit)


def _in_dask_worker() -> bool:
    """The engine asks this of its thread, but here the task's thread is not the one that does the work."""
    module: Any = sys.modules.get("distributed.worker")
    workers = getattr(getattr(module, "Worker", None), "_instances", ())
    return any(worker.status in module.WORKER_ANY_RUNNING for worker in list(workers))
