"""Calls on a hierarchy in a bucket, beside zarr-python with the same client and concurrency.

    python benchmarks/hierarchy.py s3://BUCKET [--latency-ms 20] [--repeats 5]

The server is the one at AWS_ENDPOINT_URL, over plain HTTP, behind a proxy that adds the latency. Each library
works on a fresh copy of a plate of 24 wells, and what each leaves there must be the same.
"""

import argparse
import os
import statistics
import time
import uuid
import warnings
from collections import defaultdict
from urllib.parse import urlsplit

import numpy as np
import zarr
from obstore.store import S3Store

import blazarr
from blazarr.bench.suite.proxy import delayed
from blazarr.tools import copy

VALUES = np.arange(1, 41, dtype="f4")


def make_plate():
    """77 groups and 96 arrays."""
    root = blazarr.open_group({})
    for row, column, field, level in np.ndindex(4, 6, 2, 2):
        root.create_array(f"{row}/{column}/{field}/{level}", data=VALUES, chunks=(20,))
    return root


def calls(library, store):
    root = library.open_group(store, mode="r+")
    array, arrays = root["0/0/0/0"], {f"a{number}": VALUES for number in range(20)}
    return {
        "All members": lambda: len(root.members(max_depth=None)),
        "`save_group` of 20 arrays": lambda: library.save_group(store, path="saved", **arrays),
        "`create_array`": lambda: root.create_array("0/0/0/new", shape=(40,), dtype="f4").shape,
        "The same below two absent groups": lambda: (
            root.create_array("4/0/new", shape=(1,), dtype="f4").shape
        ),
        "Setting an attribute": lambda: array.attrs.update({"stain": "DAPI"}),
        "`append`": lambda: array.append(VALUES),
        "Shrinking": lambda: array.resize((20,)) and None,
        "`consolidate_metadata`": lambda: library.consolidate_metadata(store) and None,
    }


def contents(store):
    members = blazarr.open_consolidated(store).members(None)
    return {path: (dict(node.attrs), hasattr(node, "shape") and node[:].tolist()) for path, node in members}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bucket")
    parser.add_argument("--latency-ms", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    server, plate = urlsplit(os.environ["AWS_ENDPOINT_URL"]), make_plate()
    zarr.config.set({"async.concurrency": blazarr.config.get("async.concurrency")})
    warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
    times, outcomes = defaultdict(lambda: defaultdict(list)), []
    with delayed(server.hostname, server.port, options.latency_ms / 1000) as port:
        for library in [blazarr, zarr] * options.repeats:
            url = f"{options.bucket.rstrip('/')}/blazarr-bench-{uuid.uuid4().hex}"
            near = S3Store.from_url(url, client_options={"allow_http": True})
            proxied = {"endpoint": f"http://127.0.0.1:{port}"}
            far = S3Store.from_url(url, config=near.config | proxied, client_options=near.client_options)
            try:
                copy(plate, near)
                results = []
                for name, call in calls(library, library.storage.ObjectStore(far)).items():
                    started = time.perf_counter()
                    results.append(call())
                    times[name][library].append(time.perf_counter() - started)
                outcomes.append((results, contents(near)))
            finally:
                near.delete([found["path"] for found in near.list().collect()])
    if any(outcome != outcomes[0] for outcome in outcomes):
        raise SystemExit("the libraries' results differ")
    print("| Call | blazarr | zarr, obstore | Ratio |\n|---|--:|--:|--:|")
    for name, seconds in times.items():
        ours, theirs = (1000 * statistics.median(seconds[library]) for library in (blazarr, zarr))
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
