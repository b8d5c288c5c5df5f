"""What the stores behind a round trip have in common: one version per reader, retries, and no secrets."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from blazarr.buffers import Buffer
from blazarr.cancellation import sleep
from blazarr.errors import StorageError
from blazarr.green import lock_for_io
from blazarr.storage.base import Conflict, Missing, Reader

# (start, stop); (0, None) for all of an object; (-n, None) for its last n bytes.
Span: TypeAlias = tuple[int, int | None]
WHOLE: Span = (0, None)

ATTEMPTS = 8
FIRST_PAUSE = 0.05
PIECE = 256 << 10
_LARGEST_WITNESS = 4 << 20

FORBIDDEN_HINT = (
    "If this server answers 403 for absent keys, as a bucket that may not be listed does, pass "
    "storage_options={'forbidden_as_missing': True}"
)

_SECRET_NAME = re.compile("key|secret|token|pass|auth|credential|cookie|sas|sig|header|connection_str", re.I)


class Forbidden(StorageError, PermissionError):
    """The server refused the request."""


def pause_before(retry: int) -> None:
    """The pause doubles with each retry, and is spread at random."""
    import random

    sleep(min(FIRST_PAUSE * 2 ** (retry - 1), 15) * (0.5 + random.SystemRandom().random()))


def attempts(count: int = ATTEMPTS) -> Iterator[int]:
    """Counts attempts, with a pause before each retry."""
    for attempt in range(count):
        if attempt:
            pause_before(attempt)
        yield attempt


def is_on(value: object) -> bool:
    """An option may be text, as from the environment or a file of settings."""
    return str(value).lower() in ("true", "1", "yes", "on", "y")


def secrets_in(options: Any, is_secret: bool = False) -> Iterator[str]:
    """The values, at any depth, whose names suggest a secret."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            if name != "fo":  # The references of a kerchunk file can be millions.
                yield from secrets_in(value, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif is_secret and isinstance(options, str) and len(options) > 5:
        yield options


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without `secrets`, the passwords and queries of URLs, or control characters."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    text = re.sub(r"(?<=\S)\?[^\s'\"]*=[^\s'\"]*", "", text)
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def fingerprint(value: object) -> str:
    """Tells apart, in a store's URL, what may not be shown there."""
    import hashlib

    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def fill(out: memoryview, pieces: Iterable[Buffer]) -> memoryview:
    """The part of `out` that `pieces` filled."""
    done = 0
    for piece in pieces:
        part = memoryview(piece)[: len(out) - done]
        out[done : done + len(part)] = part
        done += len(part)
        if len(part) < len(piece):
            break
    return out[:done]


class Stamp(NamedTuple):
    """What a server says about the version it answered from."""

    size: int
    tag: Any
    # Any other bytes would have another tag.
    trusted: bool


class RemoteReader(Reader):
    """Holds every answer to the stamp of the first.

    Where stamps cannot be trusted, the first range read (a shard's index) is read again after each later one,
    and must be the same.
    """

    def __init__(self, key: str, version: Hashable | None = None) -> None:
        self.key = key
        self.stamp = version if isinstance(version, Stamp) else None
        self._witness: tuple[Span, Buffer] | None = None
        self._pinning = lock_for_io()

    @abstractmethod
    def _fetch(self, span: Span, out: memoryview | None) -> Buffer:
        """Request a span and `_pin` the answer. The result may be a view of `out`, filled."""

    @abstractmethod
    def _probe(self) -> None:
        """`_pin` the present version."""

    def _needs_witness(self) -> bool:
        return self.version is None

    def _pin(self, stamp: Stamp) -> None:
        with self._pinning:
            if self.stamp is None:
                self.stamp = stamp
            elif self.stamp[:2] != stamp[:2]:
                raise Conflict(self.key)

    def _absent(self) -> Exception:
        return Missing(self.key) if self.stamp is None else Conflict(self.key)

    def _bounds(self, span: Span) -> tuple[int, int]:
        start, stop, _ = slice(*span).indices(self.size)
        return start, max(start, stop)

    def _get(self, span: Span, out: memoryview | None = None) -> Buffer:
        if span != WHOLE and (self.stamp is not None or (span[1] is not None and span[1] <= span[0])):
            span = self._bounds(span)
            if span[0] == span[1]:
                return b""
        witness = self._witness
        data = self._fetch(span, out)
        if span != WHOLE and self._needs_witness():
            if witness is not None:
                if self._fetch(witness[0], None) != witness[1]:
                    raise Conflict(self.key)
            elif 0 < len(data) <= _LARGEST_WITNESS:
                self._witness = self._bounds(span), bytes(data)
        return data

    @property
    def size(self) -> int:
        if self.stamp is None:
            self._probe()
        assert self.stamp is not None
        return self.stamp.size

    @property
    def version(self) -> Hashable | None:
        return self.stamp if self.stamp is not None and self.stamp.trusted else None

    def read(self, start: int, stop: int) -> Buffer:
        return self._get((start, stop))

    def read_into(self, start: int, out: memoryview) -> int:
        data = self._get((start, start + len(out)), out)
        if not (isinstance(data, memoryview) and data.obj is out.obj):
            out[: len(data)] = data
        return len(data)

    def read_tail(self, length: int) -> Buffer:
        return self._get((-length, None) if length else (0, 0))

    def read_all(self) -> Buffer:
        return self._get(WHOLE)


def range_header(span: Span) -> str:
    start, stop = span
    return f"bytes={start}" if stop is None else f"bytes={start}-{stop - 1}"
