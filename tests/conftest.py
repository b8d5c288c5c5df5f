import os
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from blazarr import config

# Without keys, cloud clients would look for a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# Tests count batches, whose length follows the limit of open files. macOS's is 256.
with suppress(ImportError, ValueError):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"


@pytest.fixture(autouse=True)
def default_config():
    yield
    config.reset()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with the public Zarr files unpacked, beside `expected.json` and `digest.py`."""
    if not (CORPUS / "expected.json").exists():
        pytest.skip("the corpus of public Zarr files is not in ../shared/corpus")
    folder = tmp_path_factory.mktemp("corpus")
    for archive in CORPUS.glob("*.tar.gz"):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    for name in ("expected.json", "digest.py"):
        (folder / name).write_bytes((CORPUS / name).read_bytes())
    return folder
