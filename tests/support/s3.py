"""An S3 server on loopback: the one at BLAZARR_TEST_S3_ENDPOINT, else MinIO if it is on PATH, else moto.

Import the fixtures that you use: `from tests.support.s3 import s3, s3_proxy`.
"""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import pytest
import urllib3

from tests.support.http import Proxy

KEY, SECRET = "testing", "testing123"
BUCKET = "blazarr-tests"


class S3(NamedTuple):
    """An empty folder of a bucket."""

    endpoint: str
    prefix: str
    # moto checks a condition and writes in two steps, so it cannot judge a race.
    atomic: bool

    @property
    def url(self):
        return f"s3://{BUCKET}/{self.prefix}"

    @property
    def options(self):
        """For `storage_options`, in the spelling that s3fs takes too."""
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    @property
    def environment(self):
        """For a subprocess."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def obstore(self, **config):
        from obstore.store import S3Store

        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "endpoint": self.endpoint}
        return S3Store(BUCKET, prefix=self.prefix, client_options={"allow_http": True}, **keys | config)

    def boto(self):
        session = pytest.importorskip("botocore.session").get_session()
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return session.create_client("s3", "us-east-1", endpoint_url=self.endpoint, **keys)


def _start(command, environment, folder):
    owner = os.getpid()
    process = subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    @atexit.register
    def stop():
        if os.getpid() == owner:
            process.kill()
            process.wait()
            shutil.rmtree(folder, ignore_errors=True)


def _launch():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    minio = shutil.which("minio")
    if not minio:
        pytest.importorskip("moto.server", reason="neither MinIO nor moto is installed")
    folder = tempfile.mkdtemp(prefix="s3-")
    if minio:
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        command = [
            minio,
            "server",
            f"{folder}/data",
            "--address",
            f"127.0.0.1:{port}",
            "-S",
            f"{folder}/certs",
        ]
        _start(command, {f"MINIO_{name}": value for name, value in settings.items()}, folder)
    else:
        _start([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], {}, folder)
    return f"http://127.0.0.1:{port}", bool(minio)


@functools.cache
def server():
    """The server, started at the first call and stopped at exit."""
    pytest.importorskip("obstore")
    given = os.environ.get("BLAZARR_TEST_S3_ENDPOINT")
    endpoint, atomic = (given, True) if given else _launch()
    for _ in range(600):
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", endpoint, retries=False, timeout=5).status < 500:
                break
        time.sleep(0.1)
    found = S3(endpoint, "", atomic)
    client = found.boto()
    with suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=BUCKET)
    return found


def new_folder():
    return server()._replace(prefix=uuid.uuid4().hex)


@pytest.fixture
def s3():
    return new_folder()


@pytest.fixture
def s3_proxy():
    """A `Proxy` to count or fail requests. Its `.s3` goes through it, and its `.direct` does not."""
    direct = new_folder()
    with Proxy(direct.endpoint) as proxy:
        proxy.direct, proxy.s3 = direct, direct._replace(endpoint=proxy.url)
        yield proxy
