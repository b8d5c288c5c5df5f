"""v2 chunks stored as `0/0` under metadata that names no separator, as NestedDirectoryStore left them."""

import json
import shutil

import numpy as np
import pytest

import blazarr
from blazarr import tools

# The first chunk is absent.
VALUES = np.array([[0, 0, 1, 2], [3, 4, 5, 6]], "u1")
DOCUMENT = {"zarr_format": 2, "shape": [2, 4], "chunks": [1, 2], "dtype": "|u1", "fill_value": 0}
CHUNKS = {"0/1": b"\1\2", "1/0": b"\3\4", "1/1": b"\5\6"}


def lay_out(root, chunks):
    files = {".zgroup": b'{"zarr_format": 2}', "a/.zarray": json.dumps(DOCUMENT).encode()}
    for key, data in (files | {f"a/{key}": data for key, data in chunks.items()}).items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(data)
    return root


@pytest.fixture
def root(tmp_path):
    return lay_out(tmp_path / "root", CHUNKS)


def test_every_way_of_opening_finds_the_chunks(root, tmp_path):
    arrays = [blazarr.open(root / "a"), blazarr.Array.open_auto(root / "a"), blazarr.open_group(root)["a"]]
    arrays.append(blazarr.consolidate_metadata(root)["a"])
    arrays.append(blazarr.open(shutil.make_archive(tmp_path / "packed", "zip", root), mode="r")["a"])
    for array in arrays:
        np.testing.assert_array_equal(array[:], VALUES)


def test_the_commands_find_the_chunks(root, tmp_path):
    blazarr.consolidate_metadata(root)
    report = tools.verify(root)
    assert (report["ok"], report["objects"]) == (True, 3)
    tools.copy(root, tmp_path / "copy")
    np.testing.assert_array_equal(blazarr.open(tmp_path / "copy")["a"][:], VALUES)


def test_writes_stay_nested_and_a_new_shape_is_stored_with_the_separator(root):
    array = blazarr.open(root / "a")
    array[0, 0] = 9
    assert (root / "a/0/0").read_bytes() == b"\x09\0"
    with array.writer() as writer:
        writer.append([7, 7, 7, 7])
    assert (root / "a/2/1").read_bytes() == b"\7\7"
    assert json.loads((root / "a/.zarray").read_text())["dimension_separator"] == "/"


@pytest.mark.parametrize("others", [{}, {"0": b"stray"}, {"7/notes.txt": b""}, {"1.1": b"\0\0"} | CHUNKS])
def test_other_arrays_keep_flat_keys(tmp_path, others):
    blazarr.open(lay_out(tmp_path, others) / "a")[0, 0] = 9
    assert (tmp_path / "a/0.0").read_bytes() == b"\x09\0"
