import numpy as np
import pytest
from click.testing import CliRunner

import blazarr
from blazarr.cli import main


@pytest.fixture
def run():
    """Runs the command line in this process."""
    return lambda *words: CliRunner().invoke(main, list(map(str, words)))


@pytest.fixture
def images(tmp_path):
    """The path and the values of a stack of images, stored one to a chunk."""
    values = np.random.default_rng(0).integers(1, 999, (120, 60, 70)).astype("f4")
    blazarr.create_array(tmp_path / "images.zarr", data=values, chunks=(1, 60, 70), attributes={"unit": "K"})
    return tmp_path / "images.zarr", values


@pytest.fixture
def files():
    """Gives the bytes of every file below a folder, by key."""
    return lambda folder: {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
