"""Each public name of zarr-python works in blazarr, or the compatibility page accounts for it."""

import re
from pathlib import Path

import pytest

import blazarr

PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"


def public_names(owner):
    return {name for name in getattr(owner, "__all__", None) or dir(owner) if not name.startswith("_")}


@pytest.mark.parametrize("owner", ["", "Array", "AsyncArray", "Group", "codecs", "errors", "storage"])
def test_absent_names_are_documented(owner):
    zarr = pytest.importorskip("zarr")
    if not zarr.__version__.startswith("3.5."):
        pytest.skip("the page describes zarr-python 3.5")
    theirs, ours = (getattr(package, owner) if owner else package for package in (zarr, blazarr))
    prefix = f"{owner}." if isinstance(ours, type) else ""
    absent = {prefix + name for name in public_names(theirs) if not hasattr(ours, name)}
    assert absent - set(re.findall(r"`([\w.]+)`", PAGE.read_text(encoding="utf-8"))) == set()
