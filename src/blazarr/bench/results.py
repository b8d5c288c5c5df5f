"""The results file. Its format is a promise: fields are only ever added."""

from __future__ import annotations

import datetime
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from blazarr.bench.entrants import Environment, find_environments
from blazarr.bench.machine import describe_machine
from blazarr.bench.process import BenchError

FORMAT = "blazarr-results"
VERSION = 1
STATUSES = ("ok", "skipped", "failed")

Row = dict[str, Any]
Run = dict[str, Any]

_FILE_FIELDS = ("profile", "flame_graph")  # stored relative to the results file
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?\S+")


def without_secrets(text: str) -> str:
    """Without the environment's secrets, or a URL's login and query."""
    for name, value in os.environ.items():
        if len(value) >= 6 and _SECRET_VARIABLE.search(name.upper()):
            text = text.replace(value, "***")
    return _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", text))


def redact(text: str) -> str:
    """`without_secrets`, as one short line."""
    text = " ".join(without_secrets(text).split())
    return text if len(text) <= 300 else text[:299] + "…"


def new_run(
    experiment: str,
    options: Mapping[str, Any],
    results: Sequence[Row],
    environments: Sequence[Environment] | None = None,
) -> Run:
    return {
        "format": FORMAT,
        "version": VERSION,
        "experiment": experiment,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "options": {name: _saved(value) for name, value in options.items()},
        "machine": describe_machine(),
        "environments": [environment.describe() for environment in environments or find_environments()],
        "results": list(results),
    }


def _saved(option: Any) -> Any:
    if isinstance(option, str):
        return redact(option)
    return None if option == math.inf else option  # no limit, which JSON cannot spell


def _with_files(run: Run, change: Callable[[str], str]) -> Run:
    rows = [
        row | {name: change(row[name]) for name in _FILE_FIELDS if isinstance(row.get(name), str)}
        for row in run["results"]
    ]
    return run | {"results": rows}


def is_quick(run: Run) -> bool:
    return bool(run["options"].get("quick"))


def seen_from(folder: Path, file: str) -> str:
    try:
        return Path(os.path.relpath(file, folder)).as_posix()
    except ValueError:  # it is on another of Windows' drives
        return Path(file).absolute().as_posix()


def save_run(run: Run, path: str | Path) -> None:
    folder = Path(path).absolute().parent
    run = _with_files(run, lambda file: seen_from(folder, file))
    save_text(json.dumps(run, indent=1, allow_nan=False) + "\n", path)


def save_text(text: str, path: str | Path) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:  # that of a full disk names no file
        raise BenchError(f"cannot save {path}: {error.strerror or error}") from None


def load_runs(paths: Sequence[Path]) -> dict[str, Run]:
    """By file name, or by whole path where names repeat."""
    distinct = len({path.stem for path in paths}) == len(paths)
    return {path.stem if distinct else str(path): load_run(path) for path in paths}


def load_run(path: str | Path) -> Run:
    try:
        run = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} is not JSON: {error}") from None
    if not isinstance(run, dict) or run.get("format") != FORMAT:
        raise BenchError(f"{path} is not a blazarr results file")
    if run.get("version") != VERSION:
        raise BenchError(
            f"{path} has format version {run.get('version')!r}; this blazarr reads version {VERSION}"
        )
    kinds = {"experiment": str, "created": str, "options": dict, "machine": dict, "environments": list}
    for name, kind in (kinds | {"results": list}).items():
        if not isinstance(run.get(name), kind):
            raise BenchError(f"{path} has no valid {name!r}")
    for number, row in enumerate(run["results"]):
        if not _is_valid(row):
            raise BenchError(f"{path}: result {number} needs a library, a status and, when ok, seconds")
    for environment in run["environments"]:
        if not isinstance(environment, dict) or not {"name", "python", "packages"} <= environment.keys():
            raise BenchError(f"{path}: an environment needs a name, a python and packages")
    return _with_files(run, lambda file: os.path.join(Path(path).absolute().parent, file))


def _is_valid(row: Any) -> bool:
    if (
        not isinstance(row, dict)
        or not isinstance(row.get("library"), str)
        or row.get("status") not in STATUSES
    ):
        return False
    seconds = row.get("seconds")
    return row["status"] != "ok" or (isinstance(seconds, int | float) and 0 < seconds < math.inf)
