"""The profiles in the AWS config and credentials files, which obstore does not read."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from blazarr.storage.remote import fingerprint


def credentials_of(name: str) -> ProfileCredentials:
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
        return credentials_of, (self.name,)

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
