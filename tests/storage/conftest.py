import pytest

from blazarr.storage import disk, file_lock, files, remote
from tests.support.s3 import s3, s3_proxy  # noqa: F401


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.001)


@pytest.fixture
def portable(monkeypatch):
    """As on a system without flock or the positional and vector calls."""
    monkeypatch.setattr(file_lock, "HAS_FLOCK", False)
    monkeypatch.setattr(file_lock, "fcntl", None, raising=False)
    monkeypatch.setattr(disk, "NO_WAIT", 0)
    for name in ("pread", "preadv", "writev"):
        monkeypatch.setattr(files, name, getattr(files, f"portable_{name}"))
