"""The C++ libraries: tensorstore, z5py and acquire-zarr."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..layout import Layout, Selection
from . import stores
from .base import REQUESTS_IN_FLIGHT, BoxArray, Library, OpenArray, Unsupported


class _TensorStoreArray(OpenArray):
    def read(self, key: Selection) -> Any:
        return self.native[key].read().result()

    def write(self, key: Selection, value: Any) -> None:
        self.native[key].write(value, can_reference_source_data_indefinitely=True).result()


class TensorStore(Library):
    name = "tensorstore"
    packages = ("tensorstore",)

    def set_up(self) -> None:
        import tensorstore

        resources = {
            "file_io_sync": False,
            "data_copy_concurrency": {"limit": self.pool_size},
            "s3_request_concurrency": {"limit": REQUESTS_IN_FLIGHT},
        }
        self.tensorstore, self.context = tensorstore, tensorstore.Context(resources)

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        store = {"driver": "file", "path": f"{url}/"}
        if url.startswith("s3://"):
            bucket, prefix = stores.split(url)
            store = {"driver": "s3", "bucket": bucket, "path": f"{prefix}/", "aws_region": stores.region()}
            if address := stores.endpoint():
                store["endpoint"] = address
        spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": store}
        opening = self.tensorstore.open(spec, read=True, write=write, context=self.context)
        return _TensorStoreArray(opening.result())


class Z5py(Library):
    name = "z5py"
    packages = ("z5py>=3",)
    schemes = ("file",)

    def set_up(self) -> None:
        import z5py

        self.z5py = z5py

    def open(self, url: str, zarr_format: int, *, write: bool) -> OpenArray:
        path = Path(url)
        if not any((path.parent / name).exists() for name in ("zarr.json", ".zgroup")):
            raise Unsupported("opens only arrays that are in a group")
        try:
            dataset = self.z5py.File(path.parent, "r+" if write else "r", use_zarr_format=True)[path.name]
        except (RuntimeError, ValueError, IndexError) as error:
            raise Unsupported(f"cannot open this array: {error}") from None
        dataset.n_threads = self.threads
        return BoxArray(dataset, dataset.shards or dataset.chunks)


class AcquireZarr(Library):
    name = "acquire-zarr"
    packages = ("acquire-zarr",)
    schemes = ("file",)

    def stream(self, url: str, layout: Layout) -> Callable[[Any], None]:
        import acquire_zarr as aqz

        kinds = (aqz.DimensionType.TIME, aqz.DimensionType.SPACE, aqz.DimensionType.SPACE)
        axes = zip("tyx", kinds, (0, *layout.shape[1:]), layout.chunks, layout.shards or (), strict=True)
        array = aqz.ArraySettings(
            data_type=np.dtype(layout.dtype).type,
            dimensions=[
                aqz.Dimension(
                    name=name,
                    kind=kind,
                    array_size_px=size,
                    chunk_size_px=chunk,
                    shard_size_chunks=shard // chunk,
                )
                for name, kind, size, chunk, shard in axes
            ],
        )
        if layout.codec == "zstd":
            array.compression = aqz.CompressionSettings(
                compressor=aqz.Compressor.ZSTD, codec=aqz.CompressionCodec.ZSTD, level=1, shuffle=0
            )
        settings = aqz.StreamSettings(
            store_path=url, overwrite=True, max_threads=self.threads, arrays=[array]
        )
        stream = aqz.ZarrStream(settings)

        def append_all(frames: Any) -> None:
            for frame in frames:
                stream.append(frame)
            stream.close()

        return append_all
