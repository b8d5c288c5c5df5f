from pathlib import PurePosixPath

import pytest

from blazarr.format import KeyEncoding, check_node_name, normalize_path


@pytest.mark.parametrize(
    ("name", "separator", "coordinates", "key"),
    [
        ("default", "/", (1, 23), "c/1/23"),
        ("default", ".", (1, 23), "c.1.23"),
        ("default", "/", (), "c"),
        ("v2", ".", (1, 23), "1.23"),
        ("v2", "/", (0, 0, 5), "0/0/5"),
        ("v2", ".", (), "0"),
    ],
)
def test_keys_both_ways(name, separator, coordinates, key):
    encoding = KeyEncoding(name, separator)
    assert encoding.template(len(coordinates)) % coordinates == key
    assert encoding.parse(key, len(coordinates)) == coordinates


@pytest.mark.parametrize(
    "key", ["zarr.json", "c/1", "c/1/2/3", "c/01/2", "c/-1/2", "d/1/2", "1/2", "c/1/.2.partial", "c/١/2", ""]
)
def test_other_keys_are_not_chunks(key):
    assert KeyEncoding("default", "/").parse(key, 2) is None


@pytest.mark.parametrize(
    ("path", "normal"),
    [
        (None, ""),
        ("/", ""),
        ("/a//b/", "a/b"),
        ("a\\b", "a/b"),
        (PurePosixPath("a/b"), "a/b"),
        ("a..b", "a..b"),
    ],
)
def test_paths_are_normalised(path, normal):
    assert normalize_path(path) == normal


@pytest.mark.parametrize("path", ["..", "a/../b", "a\\..\\b", "./a", "a\0"])
def test_paths_cannot_lead_outside(path):
    with pytest.raises(ValueError, match="is invalid"):
        normalize_path(path)


@pytest.mark.parametrize("name", ["", "...", "a/b", "zarr.json", ".zattrs", ".0.partial", "__x"])
def test_reserved_names(name):
    with pytest.raises(ValueError, match="cannot name"):
        check_node_name(name, 3)


def test_only_v3_reserves_double_underscores():
    check_node_name("__categories", 2)
    check_node_name("__xarray_dataarray_variable__", 3)
    with pytest.raises(ValueError, match="reserves"):
        check_node_name("__categories", 3)
