"""Stores for the adapters, from one reading of the AWS environment variables."""

from __future__ import annotations

import os
from typing import Any

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def endpoint() -> str | None:
    address = next(filter(None, map(os.environ.get, ENDPOINT_VARIABLES)), None)
    return address and address.rstrip("/")  # tensorstore would double the slash


def region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def split(url: str) -> tuple[str, str]:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return bucket, prefix.strip("/")


def obstore_at(url: str, **options: Any) -> Any:
    from obstore.store import LocalStore, S3Store

    if not url.startswith("s3://"):
        return LocalStore(url)
    bucket, prefix = split(url)
    if address := endpoint():
        options |= {"endpoint": address, "client_options": {"allow_http": True}}
    # Unsigned bodies save hashing every byte.
    return S3Store(bucket, prefix=prefix or None, region=region(), unsigned_payload=True, **options)


def icechunk_at(url: str) -> Any:
    import icechunk

    icechunk.set_logs_filter("error")
    if not url.startswith("s3://"):
        return icechunk.local_filesystem_storage(f"{url}/repository")
    bucket, prefix = split(url)
    return icechunk.s3_storage(
        bucket=bucket,
        prefix=f"{prefix}/repository",
        region=region(),
        endpoint_url=endpoint(),
        allow_http=True,
        force_path_style=bool(endpoint()),
        from_env=True,
    )


def icechunk_session(url: str, *, write: bool) -> Any:
    import icechunk

    # The other libraries have no chunk cache either.
    config = icechunk.RepositoryConfig(caching=icechunk.CachingConfig(num_bytes_chunks=0))
    repository = icechunk.Repository.open(icechunk_at(url), config=config)
    return repository.writable_session("main") if write else repository.readonly_session("main")
