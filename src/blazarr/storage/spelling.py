"""Names beyond ASCII, under a locale that does not spell file names in UTF-8."""

from __future__ import annotations

import os
import sys
import warnings
from contextlib import suppress

from blazarr.errors import StorageError, ZarrUserWarning

_ENCODING = sys.getfilesystemencoding()
_ADVICE = f"Python takes file names for {_ENCODING} here, so set PYTHONUTF8=1"


def require_reachable(folder: str, path: str) -> None:
    """Consolidated metadata may name such a member, whose chunks would then all seem absent."""
    if _ENCODING == "utf-8":
        return
    in_utf8 = os.fsencode(folder) + path.encode(errors="replace")
    if os.path.lexists(in_utf8) and not os.path.lexists(folder + path):
        raise StorageError(f"cannot reach {path!r} in {folder}, as it is named in UTF-8; {_ADVICE}")


def as_listed(name: str) -> str:
    """The same name, with a warning if it is garbled: a copy or consolidated metadata would keep it so."""
    with suppress(UnicodeError):
        if not name.isascii() and (meant := os.fsencode(name).decode()) != name:
            warnings.warn(f"{meant!r} is listed as {name!r}; {_ADVICE}", ZarrUserWarning, stacklevel=1)
    return name
