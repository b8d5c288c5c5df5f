"""Every Python example of the manual runs, every link in it leads somewhere, and every table is whole."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL_PACKAGES = {"dask", "distributed", "fsspec", "icechunk", "ml_dtypes", "obstore", "xarray", "zarr"}


def program_of(page):
    """The page's `python` blocks as one script. Each line keeps its number, so tracebacks fit the page."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    targets = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r'\b(?:src|href)="([^"]+)"', prose)
    return [link for link in map(urlsplit, targets) if not link.scheme]


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path):
    script, folder = tmp_path / f"{page.stem}_page.py", tmp_path / "empty"
    script.write_text(program_of(page), "utf-8")
    folder.mkdir()
    run = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=os.environ | {"PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'\s*\Z", run.stderr)
    if missing and missing[1] in OPTIONAL_PACKAGES:
        pytest.skip(f"{page.name} needs {missing[1]}, which is not installed")
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in links_of(page):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and link.fragment not in anchors_of(target)):
            broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_row_of_a_table_has_its_headers_columns(page):
    # Markdown would silently drop the extra cells, or pad a short row.
    for table in re.findall(r"(?:^\|.*\n)+", prose_of(page), re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1, table
