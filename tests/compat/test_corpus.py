"""Public files from many writers, against digests that other libraries agreed on."""

import json
import runpy

import numpy as np
import pytest

import blazarr

ARRAYS = 153


@pytest.fixture(scope="module")
def entries(corpus):
    return json.loads((corpus / "expected.json").read_text())


@pytest.fixture(scope="module")
def digest(corpus):
    return runpy.run_path(str(corpus / "digest.py"))["digest"]


def test_no_array_is_left_out(entries):
    assert len(entries) == ARRAYS


@pytest.mark.parametrize("number", range(ARRAYS))
def test_values_match_their_digest(corpus, entries, digest, number):
    entry = entries[number]
    array = blazarr.open_array(corpus / entry["store"], path=entry["path"], mode="r")
    values = array[...]
    assert (array.metadata.zarr_format, list(array.shape)) == (entry["zarr_format"], entry["shape"])
    if entry["dtype"] in ("string", "bytes"):
        assert array.dtype.kind in "OTU"
    else:
        assert array.dtype.newbyteorder("<").str == entry["dtype"]
    assert digest(values) == entry["sha256"], f"{entry['store']}/{entry['path']}"

    if array.ndim:
        part = tuple(slice(length // 3, None, 2) for length in array.shape)
        assert digest(array[part]) == digest(np.asarray(values)[part])
