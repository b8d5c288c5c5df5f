"""From a cloud URL and `storage_options` to the arguments of an obstore store."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from blazarr.storage.remote import fingerprint, is_on, scrub

KINDS = {
    "s3": "S3Store", "s3a": "S3Store", "gs": "GCSStore", "gcs": "GCSStore",
    "az": "AzureStore", "azure": "AzureStore", "abfs": "AzureStore", "abfss": "AzureStore",
}  # fmt: skip

# s3fs, gcsfs and adlfs call them the first; obstore the second.
_SPELLINGS = {
    "S3Store": {
        "key": "access_key_id", "username": "access_key_id", "secret": "secret_access_key",
        "password": "secret_access_key", "token": "session_token", "endpoint_url": "endpoint",
        "region_name": "region", "requester_pays": "request_payer", "profile_name": "profile",
    },
    "GCSStore": {"endpoint_url": "base_url"},
    "AzureStore": {"sas_token": "sas_key", "endpoint_url": "endpoint"},
}  # fmt: skip
_ARGUMENTS = ("retry_config", "credential_provider")
_CLIENT_OPTIONS = ("allow_http", "allow_invalid_certificates", "connect_timeout", "read_timeout", "timeout")
# They tune fsspec's own caches and event loop, or name a project, which reading and writing do not need.
_NOT_NEEDED = (
    "asynchronous", "skip_instance_cache", "use_listings_cache", "default_fill_cache", "default_cache_type",
    "default_block_size", "max_pool_connections", "project", "use_ssl", "cache_regions",
    "listings_expiry_time", "max_concurrency", "tcp_keepalive",
)  # fmt: skip
_AS_OBSTORE_DOES: tuple[tuple[str, object], ...] = (
    ("signature_version", "s3v4"), ("addressing_style", "path"), ("addressing_style", "auto"),
    ("version_aware", False), ("s3_additional_kwargs", {}),
    ("request_checksum_calculation", "when_required"), ("response_checksum_validation", "when_required"),
)  # fmt: skip
_CONNECTION_STRING = {
    "AccountName": "account_name", "AccountKey": "account_key", "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}  # fmt: skip


def endpoint_of(kind: str, config: Mapping[str, Any]) -> str:
    """The server's URL, or "" for the provider's own."""
    variables = {
        "S3Store": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "AzureStore": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
    }.get(kind, ())
    given = [config.get(name) for name in ("aws_endpoint_url_s3", "endpoint_url_s3", "endpoint", "base_url")]
    return str(next(filter(None, [*given, *map(os.environ.get, variables)]), ""))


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
            config["skip_signature" if name == "anon" else _SPELLINGS[kind].get(name, name)] = value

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
    for name in ("access_key_id", "session_token"):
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
    with open(verify) as certificates:
        return {"root_certificate": certificates.read()}


def _complete_azure(config: dict[str, Any], bucket: str) -> None:
    config["container_name"], _, host = bucket.partition("@")
    if host:
        config.setdefault("account_name", host.partition(".")[0])
    for setting in config.pop("connection_string", "").split(";"):
        name, _, value = setting.partition("=")
        if name in _CONNECTION_STRING:
            config.setdefault(_CONNECTION_STRING[name], value)


def _complete_google(config: dict[str, Any]) -> None:
    token = config.pop("token", "google_default")
    if token == "anon":
        config["skip_signature"] = True
    elif isinstance(token, Mapping):
        config["service_account_key"] = json.dumps(token)
    elif not isinstance(token, str | os.PathLike) or token in ("browser", "cache"):
        raise ValueError(
            "the storage option 'token' must be 'anon', 'google_default', a key, its path or a token"
        )
    elif os.path.isfile(token):
        config["application_credentials"] = os.fspath(token)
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
            arguments["credential_provider"] = _credentials_of(name)
        if "region" in profile and not os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
            config.setdefault("region", profile["region"])
        if "endpoint_url" in profile and not endpoint_of("S3Store", config):
            config["endpoint"] = profile["endpoint_url"]
    if endpoint := endpoint_of("S3Store", config):
        config["endpoint"] = endpoint.rstrip("/")  # So that a pickle names the same server.
        if config.pop("endpoint_url_s3", None) or "AWS_ENDPOINT_URL_S3" in os.environ:  # It would win.
            config["aws_endpoint_url_s3"] = config["endpoint"]


def _credentials_of(name: str) -> ProfileCredentials:
    """The same object while the profile and its source are unchanged, so that stores can share a client."""
    profile = read_profile(name)
    return _credentials_at(name, fingerprint((profile, read_profile(profile.get("source_profile", name)))))


@functools.lru_cache
def _credentials_at(name: str, version: str) -> ProfileCredentials:
    return ProfileCredentials(name)


def read_profile(name: str) -> dict[str, str]:
    import configparser

    settings: dict[str, str] = {}
    for variable, default, sections in (
        ("AWS_CONFIG_FILE", "~/.aws/config", [f"profile {name}", *[name] * (name == "default")]),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", [name]),
    ):
        path = os.path.expanduser(os.environ.get(variable, default))
        parser = configparser.RawConfigParser(strict=False)
        try:
            readable = parser.read(path) is not None
        except (configparser.Error, UnicodeError):
            readable = False  # The parser's error quotes the line, which may be a key.
        if not readable:
            raise ValueError(f"{path} is not a valid AWS settings file")
        for section in filter(parser.has_section, sections):
            settings |= parser[section]
        for_s3 = parser.get(f"services {settings.get('services')}", "s3", fallback="")
        if endpoint := re.search(r"^endpoint_url\s*=\s*(\S+)", for_s3, re.MULTILINE):
            settings["endpoint_url"] = endpoint[1]
    return settings


class ProfileCredentials:
    """Gives obstore the keys of an AWS profile. Its pickle holds only the profile's name."""

    SOURCES = frozenset(
        {"aws_access_key_id", "role_arn", "credential_process", "sso_session", "sso_start_url"}
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self._renewing: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _credentials_of, (self.name,)

    def __call__(self) -> dict[str, Any]:
        from datetime import UTC, datetime, timedelta

        profile = read_profile(self.name)
        keys = [
            profile.get(f"aws_{part}") for part in ("access_key_id", "secret_access_key", "session_token")
        ]
        if "role_arn" in profile or not keys[0]:
            keys = list(self._from_botocore().get_frozen_credentials()[:3])
        # botocore renews keys that have less than ten minutes left.
        expiry = datetime.now(UTC) + timedelta(minutes=10)
        return {
            "access_key_id": keys[0],
            "secret_access_key": keys[1],
            "token": keys[2],
            "expires_at": expiry,
        }

    def _from_botocore(self) -> Any:
        if self._renewing is None:
            try:
                from botocore import session
            except ImportError:
                raise ImportError(
                    f"the AWS profile {self.name!r} holds no keys, so it needs botocore"
                ) from None
            self._renewing = session.Session(profile=self.name).get_credentials()
        return self._renewing
