"""JSON documents: reading them leniently, writing them, and the pieces that all of them share."""

from __future__ import annotations

import json
import reprlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from blazarr.errors import MetadataValidationError, ZarrUserWarning

Document = dict[str, Any]

METADATA_LIMIT = 128 << 20
NESTING_LIMIT = 100

_TOO_DEEP = f"is nested more than {NESTING_LIMIT} levels deep"
_NOT_JSON = (
    "JSON has no NaN or infinity, so this array's attributes are stored in zarr-python's spelling, "
    "which stops tensorstore and zarrs from opening it; use None or a string to avoid that"
)
WEB_PAGE_HINT = "A server may send one to ask for a login, or in place of the status 404"

_SCALARS = frozenset({type(None), str, int, float, bool})
_ALL_BUT_STRUCTURE = bytes(set(range(256)).difference(b'[]{}"'))
_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 3
brief = _brief.repr


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Turn a complaint about part of a document into an error that names the document."""
    try:
        yield
    except ValueError as cause:
        raise MetadataValidationError(f"cannot use the metadata of {where}: {cause}") from None


def load_json(data: bytes | bytearray | memoryview, where: str) -> Document:
    """Parse a JSON object. A byte-order mark, bare NaN and raw control characters are accepted."""
    with naming(where):
        _check_size(memoryview(data).nbytes)
        raw = bytes(data)
        encoding = json.detect_encoding(raw)
        try:
            text = raw.decode(encoding)
            # Writers in C sometimes store the terminating NUL.
            value = json.loads(text.rstrip("\0"), strict=False)
        except RecursionError:
            raise ValueError(f"it {_TOO_DEEP}") from None
        except ValueError as cause:
            hint = f". It begins like a web page. {WEB_PAGE_HINT}" if raw.lstrip().startswith(b"<") else ""
            raise ValueError(f"it is not valid JSON ({cause}){hint}") from None
        _check_nesting(raw if encoding == "utf-8" else text.encode())
        return as_object(value, "the document")


def dump_json(document: Mapping[str, Any]) -> bytes:
    """Serialise a document, refusing one that `load_json` would not take back."""
    with naming("this node"):
        data = json.dumps(document, indent=2).encode()
        _check_size(len(data))
        _check_nesting(data)
    return data


def warn_unless_json(document: Mapping[str, Any]) -> None:
    """Call it before anything is changed, since the user may have made warnings errors."""
    if document.get("node_type") == "array":
        try:
            json.dumps(document, allow_nan=False)
        except ValueError:
            warnings.warn(_NOT_JSON, ZarrUserWarning, stacklevel=1)


def _check_size(size: int) -> None:
    if size > METADATA_LIMIT:
        raise ValueError(f"it is larger than the limit of {METADATA_LIMIT >> 20} MiB")


def _check_nesting(valid_json: bytes) -> None:
    """Count the brackets outside strings, in UTF-8: walking the values takes longer than parsing them."""
    if b"\\" in valid_json:
        valid_json = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two quotes in a row moves no bracket into a string or out of one.
    marks = valid_json.translate(_AS_STEPS, _ALL_BUT_STRUCTURE).replace(b'""', b"")
    if len(marks) > NESTING_LIMIT:
        steps = np.frombuffer(b"".join(marks.split(b'"')[::2]), np.int8)
        # One step at a time, the sum passes the limit before it can overflow.
        if steps.cumsum(dtype=np.int8).max(initial=0) > NESTING_LIMIT:
            raise ValueError(f"it {_TOO_DEEP}")


def to_json(value: Any, name: str, depth: int = 0) -> Any:
    """A deep copy made of plain JSON types. NumPy values are converted; anything else is a TypeError."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "mM":
            raise TypeError(f"{name} holds a {value.dtype}, which JSON cannot store; convert it to a string")
        wide = value.dtype.kind == "f"  # a long double has no Python equivalent
        value = (value.astype(float) if wide else value).tolist()
        if not isinstance(value, np.generic):
            return to_json(value, name, depth + 1)
    if depth >= NESTING_LIMIT:
        raise ValueError(f"{name} {_TOO_DEEP}, or contains itself")
    # Scalars are most of a large value, so they take no call of their own.
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else to_json(item, name, depth + 1) for item in value]
    if isinstance(value, dict | Mapping):
        return {
            to_key(key, name): item if type(item) in _SCALARS else to_json(item, name, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, str | int | float):  # enums and other subclasses
        return json.loads(json.dumps(value))
    raise TypeError(f"{name} holds {brief(value)}, of type {type(value).__name__}, which JSON cannot store")


def to_key(key: object, name: str) -> str:
    if type(key) is str:
        return key
    plain = to_json(key, f"a key in {name}")
    if isinstance(plain, list | dict):
        raise TypeError(f"{name} has the key {brief(key)}, but JSON keys are strings")
    return plain if isinstance(plain, str) else json.dumps(plain)


def to_attributes(attributes: Mapping[str, Any] | None) -> Document:
    if attributes is None:
        return {}
    if not isinstance(attributes, Mapping):
        raise TypeError(f"attributes must be a mapping, not {type(attributes).__name__}")
    return {
        to_key(key, "attributes"): to_json(value, f"attribute {brief(key)}", depth=1)
        for key, value in attributes.items()
    }


def same_json(first: object, second: object) -> bool:
    """Equality under which NaN equals NaN."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def as_object(value: Any, what: str) -> Document:
    """A JSON object. R's writers spell an empty one `[]`, and others `null`."""
    if isinstance(value, dict):
        return value
    if value is None or value == []:
        return {}
    raise ValueError(f"{what} must be a JSON object, not {brief(value)}")


def as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value, list):
        return value
    if value is None or value == {}:
        return []
    raise ValueError(f"{what} must be a list, not {brief(value)}")


def as_count(value: Any, what: str) -> int:
    """A whole number from 0 up. Old writers stored `true` and `4.0` too."""
    if isinstance(value, int | float) and 0 <= value < 2**63 and value == int(value):
        return int(value)
    raise ValueError(f"{what} must be a whole number from 0 to 2**63 - 1, not {brief(value)}")


def as_extension(value: Any, what: str) -> tuple[str, Document]:
    """The name and configuration of a v3 extension, given as an object or as a bare name."""
    if isinstance(value, str):
        return value, {}
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError(f"{what} must be a name or an object with a name, not {brief(value)}")
    what = f"{what} {brief(value['name'])}"
    check_understood(value, ("name", "configuration", "must_understand"), what)
    return value["name"], as_object(value.get("configuration"), f"the configuration of {what}")


def check_understood(fields: Document, known: Collection[str], what: str) -> None:
    for name, value in fields.items():
        if name not in known and not (isinstance(value, dict) and value.get("must_understand") is False):
            raise ValueError(
                f'{what} has the unknown field {brief(name)}, which is not marked "must_understand": false'
            )


def check_format(document: Document, zarr_format: int) -> None:
    stated = document.get("zarr_format", zarr_format)
    if stated not in (zarr_format, str(zarr_format)):
        raise ValueError(f"zarr_format must be {zarr_format} in this file, not {brief(stated)}")
