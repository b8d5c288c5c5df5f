"""From a cloud URL and `storage_options` to the arguments of an obstore store."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from blazarr.storage.aws_profiles import ProfileCredentials, credentials_of, read_profile
from blazarr.storage.remote import is_on, scrub

KINDS = {
    "s3": "S3Store", "s3a": "S3Store", "gs": "GCSStore", "gcs": "GCSStore",
    "az": "AzureStore", "azure": "AzureStore", "abfs": "AzureStore", "abfss": "AzureStore",
}  # fmt: skip

# Other names, mostly those of s3fs, gcsfs and adlfs, and the one that is given to obstore.
_SPELLINGS = {
    "S3Store": {
        "key": "access_key_id", "username": "access_key_id", "secret": "secret_access_key",
        "password": "secret_access_key", "token": "session_token", "endpoint_url": "endpoint",
        "region_name": "region", "requester_pays": "request_payer", "profile_name": "profile",
    },
    "GCSStore": {"endpoint_url": "base_url", "google_base_url": "base_url", "requests_timeout": "timeout"},
    "AzureStore": {
        "sas_token": "sas_key", "endpoint_url": "endpoint", "azure_endpoint": "endpoint",
        "azure_storage_endpoint": "endpoint", "azure_storage_account_name": "account_name",
    },
}  # fmt: skip
_ARGUMENTS = ("retry_config", "credential_provider")
_CLIENT_OPTIONS = ("allow_http", "allow_invalid_certificates", "connect_timeout", "read_timeout", "timeout")
# They tune fsspec's own caches and event loop, or say where to make buckets, which blazarr never does.
_NOT_NEEDED = (
    "asynchronous", "skip_instance_cache", "use_listings_cache", "default_fill_cache", "default_cache_type",
    "default_block_size", "max_pool_connections", "project", "use_ssl", "cache_regions",
    "listings_expiry_time", "max_concurrency", "tcp_keepalive", "block_size", "blocksize", "cache_timeout",
    "default_location",
)  # fmt: skip
_AS_OBSTORE_DOES: tuple[tuple[str, object], ...] = (
    ("signature_version", "s3v4"), ("addressing_style", "path"), ("addressing_style", "auto"),
    ("version_aware", False), ("consistency", "none"), ("s3_additional_kwargs", {}),
    ("request_checksum_calculation", "when_required"), ("response_checksum_validation", "when_required"),
    ("access", "full_control"), ("access", "read_write"),
)  # fmt: skip
_CONNECTION_STRING = {
    "accountname": "account_name", "accountkey": "account_key", "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint", "usedevelopmentstorage": "use_emulator",
}  # fmt: skip
_CONNECTION_VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
_SIGNED_QUERY = re.compile(r"\?(.*&)?(sig|x-amz-signature|x-goog-signature)=", re.IGNORECASE)


def endpoint_of(kind: str, config: Mapping[str, Any]) -> str:
    """The server's URL, or "" for the provider's own."""
    variables = {
        "S3Store": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "GCSStore": ("GOOGLE_BASE_URL",),
        "AzureStore": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    }.get(kind, ())
    given = [config.get(name) for name in ("aws_endpoint_url_s3", "endpoint_url_s3", "endpoint", "base_url")]
    return str(next(filter(None, [*given, *map(os.environ.get, variables)]), ""))


def bucket_of(config: Mapping[str, Any]) -> str:
    return str(config.get("bucket") or config.get("container_name") or "")


def arguments_of(store: Any) -> dict[str, Any]:
    """The keyword arguments that would build an obstore store again."""
    arguments: dict[str, Any] = store.__getnewargs_ex__()[1]
    config = arguments.get("config") or {}
    if "endpoint_url_s3" in config:  # obstore reports this key by a name that it does not accept.
        config["aws_endpoint_url_s3"] = config.pop("endpoint_url_s3")
    return arguments


def store_arguments(url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of obstore's class, and its keyword arguments."""
    scheme, _, rest = url.partition("://")
    kind = KINDS[scheme.lower()]
    bucket, _, prefix = rest.partition("/")
    if _SIGNED_QUERY.search(rest):  # It would be taken for part of the path, and shown as that.
        raise ValueError(
            f"a {scheme}:// URL takes no signature; give an Azure one as the storage option 'sas_token'"
        )
    if not bucket or ("@" in bucket and kind != "AzureStore") or ":" in bucket:
        raise ValueError(f"a URL must be {scheme}://BUCKET/PATH, with any keys in storage_options")
    if "//" in prefix.strip("/"):
        raise ValueError(f"the path {prefix!r} in the bucket {bucket!r} has two slashes in a row")
    if not {".", ".."}.isdisjoint(prefix.split("/")) or re.search(r"[\0-\x1f\x7f]", prefix):
        raise ValueError(f"the path {prefix!r} in the bucket {bucket!r} has '.', '..' or a control character")
    given = dict(options)
    for group in ("config", "client_kwargs", "config_kwargs", "s3"):
        given |= {name: value for name, value in (given.pop(group, None) or {}).items() if value is not None}
    arguments: dict[str, Any] = {name: given.pop(name) for name in _ARGUMENTS if name in given}
    client = dict(given.pop("client_options", None) or {})
    config: dict[str, Any] = {}
    for name, value in given.items():
        name = name.lower().removeprefix("aws_")
        name = "skip_signature" if name == "anon" else _SPELLINGS[kind].get(name, name)
        if value is None:
            continue
        if name in _CLIENT_OPTIONS:
            is_seconds = isinstance(value, Real) and not isinstance(value, bool)
            client[name] = f"{round(float(value) * 1000)}ms" if is_seconds and "timeout" in name else value
        elif name == "verify":
            client |= _verification(value)
        elif name == "retries":
            arguments.setdefault("retry_config", _retry_config(value))
        elif name == "signature_version" and type(value).__name__ == "UNSIGNED":  # botocore's constant
            config["skip_signature"] = True
        elif name not in _NOT_NEEDED and (name, value) not in _AS_OBSTORE_DOES:
            config[name] = value

    if kind == "AzureStore":
        _complete_azure(config, bucket)
    else:
        config["bucket"] = bucket
    if kind == "GCSStore":
        _complete_google(config)
    if kind == "S3Store":
        _complete_s3(config, arguments)
    _check_sendable(kind, config)
    if endpoint_of(kind, config).startswith("http://"):
        client.setdefault("allow_http", True)
    # obstore's timeout covers the whole body, so a slow link would fail where only a silent one should.
    if "timeout" not in client:
        client = {"timeout": "1d", "read_timeout": "60s"} | client
    return kind, arguments | {"prefix": prefix.strip("/") or None, "config": config, "client_options": client}


def _check_sendable(kind: str, config: Mapping[str, Any]) -> None:
    """obstore would panic, with an error that is no `Exception`."""
    if (endpoint := endpoint_of(kind, config)) and not re.fullmatch(r"https?://\S+", endpoint, re.IGNORECASE):
        raise ValueError(
            f"the endpoint {scrub(endpoint)!r} must start with http:// or https://, and have no spaces"
        )
    for name in ("access_key_id", "session_token", "bearer_token", "token"):
        if re.search(r"[\0-\x1f\x7f]", str(config.get(name))):
            raise ValueError(f"the storage option {name!r} has a line break or another control character")


def _retry_config(retries: Mapping[str, Any] | int) -> dict[str, int]:
    """From a count, or from botocore's, whose `max_attempts` does not count the first."""
    if isinstance(retries, int):
        return {"max_retries": retries}
    if "total_max_attempts" in retries:
        return {"max_retries": retries["total_max_attempts"] - 1}
    return {"max_retries": retries["max_attempts"]} if "max_attempts" in retries else {}


def _verification(verify: bool | str) -> dict[str, Any]:
    if isinstance(verify, bool):
        return {"allow_invalid_certificates": not verify}
    with open(verify, encoding="latin-1") as certificates:
        return {"root_certificate": certificates.read()}


def _complete_azure(config: dict[str, Any], bucket: str) -> None:
    container, _, host = bucket.partition("@")
    fields = _connection_fields(config, may_use_environment=not host)
    config["container_name"], account = container, host.partition(".")[0]
    for name in fields.keys() & _CONNECTION_STRING:
        config.setdefault(_CONNECTION_STRING[name], fields[name])
    server = re.match(r"\w+://(\w+)\.blob\.", fields.get("blobendpoint", ""))
    if account:
        config.setdefault("account_name", account)
    elif server and "AZURE_STORAGE_ACCOUNT_NAME" not in os.environ:
        config.setdefault("account_name", server[1])
    if "endpoint" in config:
        config["endpoint"] = config["endpoint"].rstrip("/")
    if endpoint_of("AzureStore", config) or is_on(config.get("use_emulator")):
        return
    if account and config["account_name"].lower() != account.lower():
        raise ValueError(f"the URL names the account {account!r}, and the options {config['account_name']!r}")
    if fields.get("endpointsuffix") and "account_name" in config:
        host = f"{config['account_name']}.blob.{fields['endpointsuffix']}"
    # An account in another of Azure's clouds may have a namesake in the public one.
    host = host.replace(".dfs.", ".blob.")
    if ".blob." in host and not host.endswith(".core.windows.net"):
        config["endpoint"] = f"{fields.get('defaultendpointsprotocol') or 'https'}://{host}"


def _connection_fields(config: dict[str, Any], *, may_use_environment: bool) -> dict[str, str]:
    """Takes the connection string out of `config`. The environment's gives way to any other setting."""
    variables = {name for name in os.environ if name.startswith(("AZURE_STORAGE_", "AZURE_ENDPOINT"))}
    is_alone = variables == {_CONNECTION_VARIABLE} and not any(config.values())
    text = os.environ[_CONNECTION_VARIABLE] if may_use_environment and is_alone else ""
    fields = (field.partition("=") for field in (config.pop("connection_string", "") or text).split(";"))
    return {name.strip().lower(): value.strip() for name, _, value in fields}


def _complete_google(config: dict[str, Any]) -> None:
    if config.get("requester_pays") is False:
        del config["requester_pays"]
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "default")
    if emulator not in ("", "default"):
        config.setdefault("base_url", emulator if "://" in emulator else f"http://{emulator}")
    if endpoint := endpoint_of("GCSStore", config):
        config["base_url"] = endpoint.rstrip("/")
    token = config.pop("token", "google_default")
    if isinstance(token, Mapping):
        token = json.dumps(token)
    if not isinstance(token, str | os.PathLike) or token in ("browser", "cache"):
        raise ValueError(
            "the storage option 'token' must be 'anon', 'google_default', a key, its path or a token"
        )
    if token == "anon":
        config["skip_signature"] = True
    elif isinstance(token, str) and token.lstrip().startswith("{"):
        if '"authorized_user"' in token:
            raise ValueError(
                "the storage option 'token' takes a user's credentials only as their file's path"
            )
        config["service_account_key"] = token
    elif os.path.isfile(path := os.path.expanduser(token)):
        config["application_credentials"] = os.path.abspath(path)  # for a worker in another folder
    elif isinstance(token, os.PathLike) or token.endswith(".json") or token.startswith(("/", "~", ".")):
        raise FileNotFoundError(f"the storage option 'token' names {path}, which is not a file")
    elif token not in ("google_default", "cloud"):
        config["bearer_token"] = token


def _complete_s3(config: dict[str, Any], arguments: dict[str, Any]) -> None:
    """obstore reads no AWS profiles, so this does, in the order that the AWS tools use."""
    name, key = config.pop("profile", None), config.get("access_key_id")
    if key and "AWS_SESSION_TOKEN" in os.environ and os.environ.get("AWS_ACCESS_KEY_ID", key) != key:
        config.setdefault("session_token", "")  # obstore would send the token of the other key.
    if "access_key_id" in config or "credential_provider" in arguments or is_on(config.get("skip_signature")):
        name = None
    elif name is None and not os.environ.keys() & {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"}:
        name = os.environ.get("AWS_PROFILE", "default")
    if name is not None:
        profile = read_profile(name)
        if not profile and name != "default":
            raise ValueError(f"there is no AWS profile {name!r} in the AWS config and credentials files")
        if profile.keys() & ProfileCredentials.SOURCES:
            arguments["credential_provider"] = credentials_of(name)
        if "region" in profile and not os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
            config.setdefault("region", profile["region"])
        if "endpoint_url" in profile and not endpoint_of("S3Store", config):
            config["endpoint"] = profile["endpoint_url"]
    if endpoint := endpoint_of("S3Store", config):
        config["endpoint"] = endpoint.rstrip("/")  # So that a pickle names the same server.
        if config.pop("endpoint_url_s3", None) or "AWS_ENDPOINT_URL_S3" in os.environ:  # It would win.
            config["aws_endpoint_url_s3"] = config["endpoint"]
