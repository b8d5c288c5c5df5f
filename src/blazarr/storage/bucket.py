"""A bucket: the client that works in this process, and its failures as blazarr's errors."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from blazarr.errors import StorageError
from blazarr.storage import forks, remote
from blazarr.storage.base import Conflict, Unlistable
from blazarr.storage.cloud_client import Client, Failure, ObstoreClient, cloud_environment
from blazarr.storage.cloud_options import arguments_of, bucket_of, endpoint_of
from blazarr.storage.listing import join
from blazarr.storage.locks import lock_named

T = TypeVar("T")

_SCHEMES = {"S3Store": "s3", "GCSStore": "gs", "AzureStore": "az"}
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect")
_METADATA_SERVICE = re.compile("/latest/(api/token|meta-data)|computeMetadata|/metadata/identity")
# Each may hold 64 idle connections, and a process often has only 1,024 descriptors.
_KEPT = 8
_recent: dict[object, Bucket] = {}


class Failed(Exception):
    """A request failed. It has no cause or context, since those of the clients can hold secrets."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.status)
        self.failure = failure


class Bucket:
    """Give it the user's obstore `store`, or the `kind` and `arguments` to build one from."""

    def __init__(self, store: Any = None, kind: str = "", arguments: dict[str, Any] | None = None) -> None:
        self._ours = store is None
        self.kind = kind or type(store).__name__
        self.store = _build(kind, arguments or {}) if store is None else store
        self._client = ObstoreClient(self.store, ours=self._ours)
        self._stand_in: tuple[int, Client] | None = None
        self._region_found = False
        self._arguments = arguments_of(self.store) if self.kind in _SCHEMES else {}
        config = self._arguments.get("config", {})
        setting = config.get("conditional_put", os.environ.get("AWS_CONDITIONAL_PUT"))
        self.conditional = self.kind in (*_SCHEMES, "MemoryStore") and setting != "disabled"
        self.name = self._describe(config)

    @classmethod
    def shared(cls, kind: str, arguments: dict[str, Any]) -> Bucket:
        """Building a client takes as long as a request, and an old one has its connections open."""
        provider = arguments.get("credential_provider")
        key = kind, remote.fingerprint((arguments, cloud_environment())), id(provider)
        with lock_named(Bucket):
            bucket = _recent[key] = _recent.pop(key) if key in _recent else cls(None, kind, arguments)
            if len(_recent) > _KEPT:
                del _recent[next(iter(_recent))]
        return bucket

    def __reduce__(self) -> tuple[Any, ...]:
        return (Bucket.shared, (self.kind, self._arguments)) if self._ours else (Bucket, (self.store,))

    def store_at(self, folder: str) -> Any:
        """An obstore store for users' own requests."""
        if not folder:
            return self.store
        return Bucket.shared(self.kind, self._arguments | {"prefix": folder}).store

    def _describe(self, config: dict[str, Any]) -> str:
        if self.kind == "MemoryStore":
            # The store keeps its name, so that every wrapper of it has the same.
            return str(vars(self.store).setdefault("_blazarr_name", f"memory://{os.urandom(8).hex()}"))
        if self.kind not in _SCHEMES:
            url = getattr(self.store, "url", None)
            return (remote.scrub(url) if url else f"file://{self.store.prefix or ''}").rstrip("/")
        server = endpoint_of(self.kind, config).partition("://")[2].rpartition("@")[2].rstrip("/")
        server = remote.scrub(server or config.get("account_name", ""))
        url = join(f"{_SCHEMES[self.kind]}://{bucket_of(config)}", self.store.prefix or "")
        return f"{server}::{url}" if server else url

    def _usable_client(self) -> Client:
        if forks.claim("obstore"):
            return self._client
        with lock_named((Bucket, id(self))):
            if self._stand_in is None or self._stand_in[0] != os.getpid():
                self._stand_in = os.getpid(), self._new_stand_in()
            return self._stand_in[1]

    def _new_stand_in(self) -> Client:
        if self.kind == "S3Store":
            with suppress(ImportError):
                from blazarr.storage.boto_client import BotoClient, can_stand_in

                if can_stand_in(self._arguments):
                    return BotoClient(self._arguments)
        raise forks.refusal("obstore", self.name)

    def call(self, request: Callable[[Client], T]) -> T:
        """Run `request`, in the right region and to its end. The errors of the client become `Failed`."""
        retries = 0
        while True:
            client = self._usable_client()
            try:
                return request(client)
            except (MemoryError, Conflict):
                raise
            except Exception as error:
                failure = client.explain(error)
            if failure.broke_off and (retries := retries + 1) < remote.ATTEMPTS:
                remote.pause_before(retries)
            elif not (self._is_wrong_region(failure) and self._move_region(client, failure)):
                raise Failed(failure)

    def _is_wrong_region(self, failure: Failure) -> bool:
        return self.kind == "S3Store" and (failure.status == 301 or failure.code in _WRONG_REGION)

    def _move_region(self, failed: Client, failure: Failure) -> bool:
        with lock_named((Bucket, id(self))):
            if not self._region_found and failed is self._client:
                region = failure.region or self._ask_region()
                if region and re.fullmatch(r"[\w-]+", region):
                    self._arguments["config"]["region"] = region
                    self._client = ObstoreClient(_build(self.kind, self._arguments), ours=self._ours)
                    self._region_found = True
            return isinstance(failed, ObstoreClient) and failed is not self._client

    def _ask_region(self) -> str | None:
        import urllib3

        config = self._arguments["config"]
        server = endpoint_of(self.kind, config) or "https://s3.amazonaws.com"
        try:
            answer = urllib3.request("HEAD", f"{server}/{config['bucket']}", redirect=False, timeout=10)
        except urllib3.exceptions.HTTPError:
            return None
        return answer.headers.get("x-amz-bucket-region")

    def error(self, action: str, key: str, failure: Failure) -> StorageError:
        secrets = remote.secrets_in(self._arguments | cloud_environment())
        cause = remote.scrub(failure.text, secrets).rstrip(".")
        if self._is_wrong_region(failure):
            cause += ". The bucket is in another region: name it in storage_options={'region': ...}"
        elif failure.may_hide_absence and action == "read":
            cause += f". Check the credentials. {remote.FORBIDDEN_HINT}"
        elif failure.status == 501 and action == "update":
            cause += ". If it has no conditional puts, pass storage_options={'conditional_put': 'disabled'}"
        elif self.kind == "GCSStore" and "Content-Length Header missing" in cause:
            cause += ". An object with a Content-Encoding can be read only through its https:// URL"
        elif _METADATA_SERVICE.search(cause):
            provider = {"S3Store": "AWS", "GCSStore": "GOOGLE"}.get(self.kind, "AZURE")
            cause += ". No credentials were found: for public data pass storage_options={'anon': True}"
            cause += f" or set {provider}_SKIP_SIGNATURE=true"
        kind = Unlistable if action == "list" and self._lacks_listing(failure) else StorageError
        kind = remote.Forbidden if failure.status in (401, 403) else kind
        return kind(f"cannot {action} {join(self.name, key)}: {cause}")

    def _lacks_listing(self, failure: Failure) -> bool:
        if self.kind == "HTTPStore":  # A plain web server may give any answer to WebDAV's request.
            return failure.status is None or not failure.may_pass
        return failure.status in (405, 501)

    def run(self, action: str, key: str, request: Callable[[Client], T]) -> T:
        """`call`, for a request whose every failure is an error."""
        try:
            return self.call(request)
        except Failed as failed:
            failure = failed.failure
        raise self.error(action, key, failure)


def _build(kind: str, arguments: dict[str, Any]) -> Any:
    try:
        import obstore
        import obstore.store
    except ImportError:
        raise ImportError(f"{_SCHEMES[kind]}:// URLs need obstore: pip install 'blazarr[cloud]'") from None
    try:
        return getattr(obstore.store, kind)(**arguments)
    except Exception as error:
        cause = remote.scrub(str(error).partition("\n\nDebug source")[0], remote.secrets_in(arguments))
    raise ValueError(f"invalid storage_options: {cause}")
