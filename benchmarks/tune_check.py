"""Does the advice of `blazarr tune`, applied to the full array, deliver the gain that it predicts?

python benchmarks/tune_check.py [--megabytes 1000] [--budget 10] [--folder DIR]
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import blazarr
from blazarr.tools import info, tune


def time_series(path, megabytes):
    """Maps stored one to a chunk, and read a point's whole history at a time."""
    shape = (4 * megabytes, 250, 250)
    array = blazarr.create_array(path, shape=shape, dtype="f4", chunks=(1, 250, 250))
    random = np.random.default_rng(0)
    field = 15 * np.outer(np.sin(np.arange(250) / 30), np.cos(np.arange(250) / 22)).astype("f4")
    for start in range(0, shape[0], 100):
        days = np.arange(start, min(start + 100, shape[0]), dtype="f4")[:, None, None]
        noise = random.random((len(days), 250, 250), "f4")
        array[start : start + 100] = np.round(280 + 8 * np.sin(days / 58) + field + noise, 2)
    return shape[0], 1, 1


def image_tiles(path, megabytes):
    """Large images stored in strips, and read by a viewer in tiles."""
    side = 8192
    shape = (max(round(megabytes * 1e6 / (2 * side**2)), 1), side, side)
    array = blazarr.create_array(path, shape=shape, dtype="u2", chunks=(1, 128, side))
    random = np.random.default_rng(0)
    columns = np.cos(np.arange(side, dtype="f4") / 90)
    for image in range(shape[0]):
        for start in range(0, side, 1024):
            rows = np.sin(np.arange(start, start + 1024, dtype="f4") / 70 + image)
            signal = (1000 + 600 * np.outer(rows, columns)).astype("u2")
            array[image, start : start + 1024] = signal + random.integers(16, size=signal.shape, dtype="u2")
    return 1, 256, 256


def read_time(array, read, random, seconds=0.3):
    """The mean over reads at random places."""
    times = []
    while sum(times) < seconds:
        corner = random.integers(np.subtract(array.shape, read) + 1).tolist()
        key = tuple(slice(low, low + span) for low, span in zip(corner, read, strict=True))
        started = time.perf_counter()
        array[key]
        times.append(time.perf_counter() - started)
    return statistics.mean(times)


def check(case, folder, options):
    source = str(Path(folder, "array.zarr"))
    read = case(source, options.megabytes)
    advice = tune(source, [read], budget=options.budget, store_prefix=folder)
    command = shlex.split(advice["command"])
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
    paths, random = (source, command[3]), np.random.default_rng(1)
    arrays = [blazarr.open_array(path, mode="r") for path in paths]
    corner = tuple(slice(-span, None) for span in read)
    np.testing.assert_array_equal(*(array[corner] for array in arrays))
    rounds = [[read_time(array, read, random) for array in arrays] for _ in range(5)]
    times = [statistics.median(own) for own in zip(*rounds, strict=True)]
    print(f"{case.__name__}: shape {arrays[0].shape}, read {read}, advice {shlex.join(command[4:])}")
    for role, seconds, path in zip(("present", "best"), times, paths, strict=True):
        row, size = next(row for row in advice["results"] if row[role]), info(path)["stored_bytes"]
        print(
            f"  {role:8} read: predicted {row['seconds'] * 1e3:.3f} ms, measured {seconds * 1e3:.3f} ms;"
            f" size: predicted {row['stored_bytes'] / 1e6:.0f} MB, measured {size / 1e6:.0f} MB"
        )
    print(f"  gain: predicted {advice['gain']:.1f}, measured {times[0] / times[1]:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of each array")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--folder", help="default: the temporary folder")
    options = parser.parse_args()
    for case in (time_series, image_tiles):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            check(case, folder, options)


if __name__ == "__main__":
    main()
