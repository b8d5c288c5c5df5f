"""Images to time series: `blazarr copy` under a memory limit, beside dask's rechunk and `to_zarr`.

    python benchmarks/rechunk.py [--images 2000] [--max-memory 256MB] [--repeats 3] [--folder DIR]

Each run has a process of its own, and is timed after its imports. Its result is checked against the source.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import blazarr
from blazarr.bench.worker.meters import timed

SIDE, TILE = 500, 10


def make_source(path, images):
    """A drifting smooth field with sensor noise, kept to two decimals, in zarr-python's default codec."""
    array = blazarr.create_array(path, shape=(images, SIDE, SIDE), dtype="f4", chunks=(1, SIDE, SIDE))
    random = np.random.default_rng(0)
    field = 15 * np.outer(np.sin(np.arange(SIDE) / 60), np.cos(np.arange(SIDE) / 45)).astype("f4")
    for start in range(0, images, 20):
        days = np.arange(start, min(start + 20, images), dtype="f4")[:, None, None]
        noise = random.random((len(days), SIDE, SIDE), "f4")
        array[start : start + 20] = np.round(280 + 8 * np.sin(days / 58) + field + noise, 2)


def with_blazarr(source, target, chunks, limit):
    from blazarr.tools import copy

    return lambda: copy(source, target, chunks=chunks, max_memory=limit)


def with_dask(source, target, chunks, limit):
    """As it is usually written."""
    import dask.array as da
    import zarr  # noqa: F401

    return lambda: da.from_zarr(source).rechunk(chunks).to_zarr(target)


def with_dask_large_blocks(source, target, chunks, limit):
    """Tuned: few, large tasks on both sides, and zarr-python's faster pipeline where it has one."""
    import dask.array as da
    import zarr

    if hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline"):
        zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"})

    def run():
        array = da.from_zarr(source, chunks=(100, SIDE, SIDE)).rechunk((-1, 2 * TILE, SIDE))
        array.to_zarr(zarr.create_array(target, shape=array.shape, dtype=array.dtype, chunks=chunks))

    return run


WAYS = {"blazarr": with_blazarr, "dask": with_dask, "dask-tuned": with_dask_large_blocks}


def measure(way, source, target, images, limit):
    _, sample = timed(WAYS[way](source, target, (int(images), TILE, TILE), limit))
    print(json.dumps(sample))


def check(source, target):
    old, new = blazarr.open_array(source, mode="r"), blazarr.open_array(target, mode="r")
    assert new.chunks == (old.shape[0], TILE, TILE), new.chunks
    for key in (np.s_[:: max(len(old) // 8, 1), :40], np.s_[-3:, -40:]):
        np.testing.assert_array_equal(new[key], old[key])
    assert new.nchunks_initialized == new.nchunks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=2000, help="each is 1 MB")
    parser.add_argument("--max-memory", default="256MB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--way", action="append", choices=WAYS, help="default: all")
    parser.add_argument("--folder", help="default: the temporary folder")
    options = parser.parse_args()
    samples = {way: [] for way in options.way or WAYS}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        source, target = str(Path(folder, "images.zarr")), str(Path(folder, "series.zarr"))
        make_source(source, options.images)
        for _ in range(options.repeats):
            for way, own in samples.items():
                arguments = [way, source, target, str(options.images), options.max_memory]
                output = subprocess.check_output([sys.executable, __file__, "--measure", *arguments])
                own.append(json.loads(output))
                check(source, target)
                shutil.rmtree(target)
    print(f"{'':12}{'median':>9}{'range':>16}{'CPU':>9}{'peak RSS':>11}{'growth':>10}")
    for way, own in samples.items():
        times, cpu = [each["stop"] - each["start"] for each in own], statistics.median(s["cpu"] for s in own)
        peak, growth = (max(each[name] for each in own) / 1e6 for name in ("peak", "growth"))
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(
            f"{way:12}{statistics.median(times):7.1f} s{spread:>16}{cpu:7.1f} s{peak:8.0f} MB{growth:7.0f} MB"
        )


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
