"""The commands under odd locales, working directories and pipes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import blazarr
from blazarr.cli import tune as tune_command
from blazarr.tools import copy, tune
from tests.guarantees.helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's locales and shell")
MAIN = "from blazarr.cli import main; main()"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_a_name_in_utf8_under_another_locale(tmp_path):
    blazarr.open_group(source := tmp_path / "in").create_array("température", data=[1, 2])
    blazarr.consolidate_metadata(source)
    read = run_python("import sys, blazarr; blazarr.open(sys.argv[1])['temp\\xe9rature']", source, **ASCII)
    assert "StorageError: cannot reach 'temp" in read.stderr
    [line] = run_python(MAIN, "copy", source, tmp_path / "out", **ASCII).stderr.splitlines()
    assert line.startswith("blazarr: warning: 'temp")
    assert line.endswith("set PYTHONUTF8=1")


def test_no_text_is_read_in_an_unnamed_encoding(images, tmp_path):
    strict = {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONWARNINGS": "error::EncodingWarning"}
    done = run_python(MAIN, "copy", images[0], tmp_path / "out", "--chunks", "8,8,8", **strict)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_deleted_working_directory(tmp_path, monkeypatch):
    blazarr.create_array(tmp_path / "in", data=[1, 2])
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    copy(tmp_path / "in", tmp_path / "out")
    assert blazarr.load(tmp_path / "out").tolist() == [1, 2]
    assert str(tmp_path / "in-tuned.zarr") in tune(tmp_path / "in", [(1,)], budget=0.5)["command"]


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash here")
def test_the_advised_command_can_be_pasted_whatever_the_name(tmp_path, run):
    blazarr.create_array(source := tmp_path / "it's\u3000\x1b\n.zarr", data=[1, 2])
    command = run("tune", source, "--read", 1, "--budget", 0.5).stdout.splitlines()[-1]
    assert command.isprintable()
    words = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {command}"]).split(b"\0")
    assert words[2] == os.fsencode(source)


def test_advice_is_saved_though_nobody_reads_the_output(tmp_path, run, monkeypatch):
    def closed(table):
        raise BrokenPipeError

    monkeypatch.setattr(tune_command, "show_table", closed)
    blazarr.create_array(tmp_path / "in", data=[1, 2])
    outputs = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    assert run("tune", tmp_path / "in", "--read", 1, "--budget", 0.5, *outputs).exit_code == 1
    assert json.loads((tmp_path / "r.json").read_bytes())["results"]
    assert b"blazarr copy" in (tmp_path / "r.html").read_bytes()
