"""Requests to S3 through botocore, for a forked child in which obstore would hang."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import IncompleteReadError, ResponseStreamingError
from botocore.session import Session

from blazarr.buffers import Buffer
from blazarr.storage import remote
from blazarr.storage.aws_profiles import ProfileCredentials
from blazarr.storage.cloud_client import HISTORY, Answer, Failure, Upload
from blazarr.storage.cloud_options import endpoint_of
from blazarr.storage.listing import join
from blazarr.storage.remote import PIECE, WHOLE, Span, Stamp, is_on

# Any other setting, such as encryption, would be dropped without a word.
_UNDERSTOOD = {
    "bucket", "access_key_id", "secret_access_key", "session_token", "endpoint", "region", "default_region",
    "skip_signature", "request_payer", "conditional_put", "unsigned_payload", "aws_endpoint_url_s3",
}  # fmt: skip
# obstore takes these from the environment, and botocore only with each request.
_ENCRYPTION = {"ServerSideEncryption": "AWS_SERVER_SIDE_ENCRYPTION", "SSEKMSKeyId": "AWS_SSE_KMS_KEY_ID"}


def can_stand_in(arguments: Mapping[str, Any]) -> bool:
    provider = arguments.get("credential_provider")
    if "AWS_SSE_CUSTOMER_KEY_BASE64" in os.environ:
        return False
    return arguments["config"].keys() <= _UNDERSTOOD and isinstance(provider, ProfileCredentials | None)


class BotoClient:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        config, provider = arguments["config"], arguments.get("credential_provider")
        anonymous = is_on(config.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE")))
        self._client = Session(profile=provider and provider.name).create_client(
            "s3",
            region_name=config.get("region") or os.environ.get("AWS_REGION") or config.get("default_region"),
            endpoint_url=endpoint_of("S3Store", config) or None,
            aws_access_key_id=config.get("access_key_id"),
            aws_secret_access_key=config.get("secret_access_key"),
            aws_session_token=config.get("session_token"),
            config=Config(
                signature_version=UNSIGNED if anonymous else None,
                max_pool_connections=256,
                retries={"mode": "standard", "total_max_attempts": remote.ATTEMPTS},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )
        self._encryption = {name: os.environ[own] for name, own in _ENCRYPTION.items() if own in os.environ}
        self._prefix = arguments.get("prefix") or ""
        self._bucket = {"Bucket": config["bucket"]}
        if str(config.get("request_payer")).lower() in ("true", "requester"):
            self._bucket["RequestPayer"] = "requester"

    def _at(self, key: str) -> dict[str, Any]:
        return self._bucket | {"Key": join(self._prefix, key)}

    def get(self, key: str, span: Span | None, etag: str | None) -> Answer:
        request = self._at(key) | ({"IfMatch": etag} if etag else {})
        if span is not None and span != WHOLE:
            request["Range"] = remote.range_header(span)
        answer = (self._client.head_object if span is None else self._client.get_object)(**request)
        size = (
            int(answer["ContentRange"].rpartition("/")[2]) if "Range" in request else answer["ContentLength"]
        )
        history = {name.lower(): value for name, value in answer["Metadata"].items()}.get(HISTORY, "")
        body = answer.get("Body")
        stamp = Stamp(size, (answer["ETag"], None), True)
        return Answer(stamp, history, lambda: body.read(), lambda: body.iter_chunks(PIECE))

    def get_whole(self, key: str, limit: int | None) -> Buffer:
        answer = self.get(key, WHOLE, None)
        if limit is not None and answer.stamp.size > limit:
            return remote.fill(memoryview(bytearray(limit + 1)), answer.pieces())
        return answer.read()

    def put(self, key: str, buffers: Sequence[Buffer], over: Stamp | None = None, history: str = "") -> None:
        request = self._at(key) | self._encryption
        if history:
            request |= {"IfMatch": over.tag[0]} if over else {"IfNoneMatch": "*"}
            request["Metadata"] = {HISTORY: history}
        self._client.put_object(Body=b"".join(buffers), **request)

    def upload(self, key: str) -> Upload:
        return _Spooled(self._client, self._at(key) | self._encryption)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._client.delete_object(**self._at(key))

    def _pages(self, prefix: str, **options: str) -> Any:
        folder = join(self._prefix, prefix)
        pages = self._client.get_paginator("list_objects_v2")
        return pages.paginate(Prefix=folder and f"{folder}/", **self._bucket, **options)

    def _key(self, name: str) -> str:
        return name.removeprefix(self._prefix).strip("/")

    def walk(self, prefix: str) -> Iterator[tuple[str, int]]:
        for page in self._pages(prefix):
            yield from ((self._key(item["Key"]), item["Size"]) for item in page.get("Contents", ()))

    def children(self, prefix: str) -> list[str]:
        return [
            self._key(item.get("Key") or item["Prefix"])
            for page in self._pages(prefix, Delimiter="/")
            for item in (*page.get("CommonPrefixes", ()), *page.get("Contents", ()))
        ]

    def explain(self, error: Exception) -> Failure:
        answer = getattr(error, "response", None) or {}
        about, code = answer.get("ResponseMetadata", {}), answer.get("Error", {}).get("Code", "")
        sent_once = about.get("RetryAttempts") == 0
        broke_off = isinstance(error, IncompleteReadError | ResponseStreamingError)
        is_of_object = "Object" in getattr(error, "operation_name", "")
        return Failure(
            about.get("HTTPStatusCode"), code, str(error), sent_once, None, broke_off, is_of_object
        )


class _Spooled:
    def __init__(self, client: Any, request: dict[str, Any]) -> None:
        self._client, self._request = client, request
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            self._client.put_object(Body=self._file, **self._request)

    def abort(self) -> None:
        self._file.close()
