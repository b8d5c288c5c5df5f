import re
import subprocess
import sys
from pathlib import Path

import blazarr

PAGE = Path(__file__).resolve().parents[2] / "docs" / "integrations.md"


def test_the_documented_loader_fetches_each_batch_in_one_plan(tmp_path):
    [example] = [
        code for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S) if "fork" in code
    ]
    counting = (
        "import os, blazarr, numpy as np\n"
        "from blazarr.engine.read import Read\n"
        "run = Read.run\n"
        "Read.run = lambda self: (os.write(1, b'%d ' % os.getpid()), run(self))\n"
    )
    done = subprocess.run([sys.executable, "-c", counting + example], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    readers = done.stdout.split()
    assert len(readers) == 8 and len(set(readers)) == 2


def test_html_shows_the_layout_and_keeps_text_as_text():
    group = blazarr.create_group({}, attributes={"<u>": "<script>"})
    array = group.create_array(
        "<i>", shape=(30, 20), chunks=(5, 4), dtype="u2", attributes={"<u>": "<script>"}
    )
    assert all(fact in array._repr_html_() for fact in ("(30, 20)", "(5, 4)", "uint16"))
    for page in array._repr_html_(), group._repr_html_():
        assert "&lt;script&gt;" in page and not re.search("<script>|<u>|<i>", page)
