"""An experiment's own folder under the store prefix. Nothing is written or deleted outside it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from blazarr.bench.process import BenchError, Failure
from blazarr.bench.results import redact
from blazarr.bench.worker.layout import Layout
from blazarr.bench.worker.libraries import stores
from blazarr.storage.resolve import file_path
from blazarr.tools.places import absent_folders, remove_if_empty

_PREFIX = "blazarr-bench-"


@contextlib.contextmanager
def _failing(action: str) -> Iterator[None]:
    """A store's error becomes a `Failure` of one line. obstore's panics are not an `Exception`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, ImportError):
        raise
    except BaseException as error:
        said = re.search("<Message>(.*?)</Message>", str(error))
        cause = said[1] if said else str(error).partition("\n")[0]
        raise Failure(redact(f"cannot {action}: {cause}")) from None


class Scratch:
    url: str

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def new_array(self, layout: Layout) -> str:
        """The URL of an empty array, in a group of its own because z5py needs one."""
        folder = str(next(self._numbers))
        if layout.zarr_format == 3:
            documents = {
                "zarr.json": {"zarr_format": 3, "node_type": "group"},
                "a/zarr.json": layout.metadata(),
            }
        else:
            documents = {".zgroup": {"zarr_format": 2}, "a/.zarray": layout.metadata()}
        with _failing("create an array"):
            for key, document in documents.items():
                self._put(f"{folder}/{key}", json.dumps(document).encode())
        return f"{self.url}/{folder}/a"

    def remove(self, array_url: str) -> None:
        with contextlib.suppress(Failure), _failing("delete an array"):  # `close` tries again
            self._delete(array_url.removeprefix(f"{self.url}/").partition("/")[0])

    def close(self, warn: Callable[[str], None]) -> None:
        """A failure is only a warning, so that the results are kept."""
        try:
            with _failing("delete it"):
                self._delete("")
        except Failure as failure:
            warn(f"{self.url} is left behind: {failure}")
        except BaseException:
            warn(f"{self.url} is left behind")
            raise

    def free_space(self) -> int | None:
        return None

    def _put(self, key: str, data: bytes) -> None:
        raise NotImplementedError

    def _delete(self, folder: str) -> None:
        raise NotImplementedError


class _Directory(Scratch):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        parent = Path(prefix)
        self._made = absent_folders(prefix)
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.url = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        except OSError as error:
            cause = "it is not a directory" if parent.is_file() else error.strerror
            raise BenchError(f"cannot write under {parent}: {cause}") from None

    def close(self, warn: Callable[[str], None]) -> None:
        super().close(warn)
        remove_if_empty(self._made)

    def free_space(self) -> int:
        return shutil.disk_usage(self.url).free

    def _put(self, key: str, data: bytes) -> None:
        path = Path(self.url, key)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)

    def _delete(self, folder: str) -> None:
        shutil.rmtree(Path(self.url, folder))


class _Bucket(Scratch):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        if not (os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")):
            raise BenchError(
                "an s3:// prefix needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "the one kind of credentials that every library reads"
            )
        self.url = f"{prefix.rstrip('/')}/{_PREFIX}{secrets.token_hex(4)}"
        if not (stores.endpoint() or "http://").lower().startswith(("http://", "https://")):
            raise BenchError("the endpoint in AWS_ENDPOINT_URL must start with http:// or https://")
        try:
            with _failing(f"write under {prefix}"):
                self._store = stores.obstore_at(self.url, retry_config={"max_retries": 2})
                self._put("probe", b"")
        except ImportError:
            raise BenchError("an s3:// prefix needs obstore: pip install 'blazarr[bench]'") from None
        except Failure as failure:
            raise BenchError(str(failure)) from None

    def _put(self, key: str, data: bytes) -> None:
        self._store.put(key, data)

    def _delete(self, folder: str) -> None:
        if keys := [found["path"] for batch in self._store.list(folder or None) for found in batch]:
            self._store.delete(keys)


def locate(path: str) -> str:
    """A URL or a real path. Most libraries do not take file:// URLs."""
    if path.startswith("file://"):
        path = file_path(path)
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))


def open_scratch(prefix: str | None) -> Scratch:
    if not prefix or prefix.startswith("file://") or "://" not in prefix:
        return _Directory(locate(prefix or tempfile.gettempdir()))
    if not prefix.startswith("s3://"):
        raise BenchError(
            f"the store prefix must be a directory or an s3:// URL, not {prefix.split(':')[0]}://"
        )
    if not stores.split(prefix)[0]:
        raise BenchError("the store prefix names no bucket")
    if "@" in prefix.split("/")[2]:
        raise BenchError("the store prefix holds a login: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return _Bucket(prefix)


def evict(place: str) -> None:
    """Drop an array's files from the page cache, which needs no privilege once they are on disk."""
    # One in a zip file is at or below that file's path.
    for path in filter(Path.is_file, [Path(place), *Path(place).parents, *Path(place).glob("**/*")]):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
