import os
import threading

import numpy as np
import pytest

import blazarr
from blazarr import config
from blazarr.codecs.chain import Chain
from blazarr.errors import ChunkNotFoundError, CorruptChunkError, ZarrUserWarning
from tests.guarantees.helpers import before_each, files, in_threads, run_python


def test_set_lasts_and_a_with_block_restores_even_after_an_error():
    config.set({"async.concurrency": 5})
    with pytest.raises(ZeroDivisionError), config.set({"async": {"concurrency": 6}}, array__order="F"):
        with config.set({"async.concurrency": 7}):
            assert in_threads(lambda _: config.get("async.concurrency"), 1) == [7]
        assert (config.get("async.concurrency"), config.get("array.order")) == (6, "F")
        raise ZeroDivisionError
    assert (config.get("async.concurrency"), config.get("array.order")) == (5, "C")


def test_an_arrays_own_settings_win_and_stay_its_own(tmp_path):
    plain = blazarr.create_array(tmp_path, shape=(4, 4), chunks=(2, 2), dtype="u1")
    own = blazarr.open_array(tmp_path, config={"order": "F", "read_missing_chunks": True})
    assert own[...].flags.f_contiguous and plain[...].flags.c_contiguous
    with config.set({"array.read_missing_chunks": False}):
        assert own[0, 0] == 0
        with pytest.raises(ChunkNotFoundError, match="c/0/0"):
            plain[0, 0]
    with config.set({"array.write_empty_chunks": True}):
        plain[:2, :2] = 0
    assert files(tmp_path) == ["c/0/0", "zarr.json"]


def test_checksum_validation_can_be_turned_off(tmp_path):
    array = blazarr.create_array(tmp_path, data=np.ones(4, "u1"), compressors=blazarr.codecs.Crc32cCodec())
    chunk = tmp_path / "c" / "0"
    chunk.write_bytes(b"\2" + chunk.read_bytes()[1:])
    with config.set({"codec_pipeline.validate_checksums": False, "chunk_cache_bytes": 1 << 20}):
        assert array[...].tolist() == [2, 1, 1, 1]
        with pytest.raises(CorruptChunkError):
            array.with_config({"validate_checksums": True})[...]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_call_computes_on_as_many_threads_as_it_is_given(tmp_path, threads):
    array = blazarr.create_array(tmp_path, data=np.ones((48, 1 << 19), "u1"), chunks=(1, 1 << 19))
    seen, all_there = set(), threading.Barrier(threads, timeout=30)

    def meet(*_):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            all_there.wait()

    with before_each(Chain, "decode_into", meet), config.set({"threading.max_workers": threads}):
        array[...]
    assert len(seen) == threads and threading.get_ident() in seen


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot confine a process to one core")
def test_the_default_is_the_cores_that_the_process_may_use_and_the_environment_sets_keys():
    code = """
        import os, threading, numpy, blazarr
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        blazarr.array(numpy.ones((16, 1 << 19), "u1"), chunks=(1, 1 << 19))[...]
        print(threading.active_count(), *map(blazarr.config.get, ["durable", "async.concurrency"]))
    """
    assert run_python(code, BLAZARR_DURABLE="true", BLAZARR_ASYNC__CONCURRENCY="3").stdout == "1 True 3\n"


def test_a_bad_value_in_the_environment_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="BLAZARR_THREADING__MAX.*'many'"):
        patch.setenv("BLAZARR_THREADING__MAX_WORKERS", "many")
        config.reset()


@pytest.mark.parametrize(
    "use",
    [
        "blazarr.zeros(3, store=sys.argv[1])",
        "blazarr.open_group(sys.argv[1], mode='w')",
        "blazarr.config.get('durable')",
        "blazarr.config.set(order='F')",
    ],
)
def test_a_bad_value_in_the_environment_fails_each_use_but_not_the_import(use, tmp_path):
    (tmp_path / "kept").write_text("old")
    code = f"""
        import sys, blazarr
        for _ in range(2):
            try:
                {use}
            except ValueError as error:
                print(error)
    """
    lines = run_python(code, tmp_path, BLAZARR_DURABLE="perhaps").stdout.splitlines()
    assert len(lines) == 2 and all("BLAZARR_DURABLE" in line and "'perhaps'" in line for line in lines)
    assert files(tmp_path) == ["kept"]


def test_a_command_names_a_bad_value_in_the_environment_in_one_line(tmp_path):
    blazarr.zeros(3, store=tmp_path)
    done = run_python("from blazarr.cli import main; main()", "info", tmp_path, BLAZARR_DURABLE="perhaps")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("blazarr: the environment variable BLAZARR_DURABLE: ")


@pytest.mark.parametrize(
    "key", ["codec_pipeline.path", "codec_pipeline.anything", "async.timeout", "codecs.zstd"]
)
def test_zarr_pythons_other_keys_warn_that_they_do_nothing(key):
    with pytest.warns(ZarrUserWarning, match="does nothing"):
        config.set({key: 1})
    with pytest.warns(ZarrUserWarning, match="does nothing"):
        blazarr.create_array({}, shape=(1,), dtype="u1", config={key: 1})


@pytest.mark.filterwarnings("ignore:config key")
def test_all_of_zarr_pythons_defaults_are_accepted():
    config.set({"async.concurrency": 1})
    defaults = pytest.importorskip("zarr").config.defaults[0]
    config.set(defaults)
    assert config.get("async.concurrency") == defaults["async"]["concurrency"]


@pytest.mark.parametrize(
    "bad",
    [
        {"threads": 2},
        {"array.orderr": "F"},
        {"array.order": "K"},
        {"threading.max_workers": 0},
        {"threading.max_workers": True},
        {"async.concurrency": 1.5},
        {"chunk_cache_bytes": -1},
        {"file_locks": "no"},
    ],
)
def test_an_unknown_key_or_a_bad_value_is_an_error_and_changes_nothing(bad, tmp_path):
    with pytest.raises(ValueError, match=next(iter(bad))):
        config.set({"durable": True} | bad)
    assert config.get("durable") is False
    with pytest.raises(ValueError, match=next(iter(bad))):
        blazarr.create_array(tmp_path, shape=(1,), dtype="u1", config=bad)
    assert files(tmp_path) == []


def test_get_takes_a_group_of_keys_and_a_default_and_pprint_shows_all(capsys):
    with config.set({"async.concurrency": 5}):
        assert config.get("async") == {"concurrency": 5}
        assert config.get("async.concurrency", 1) == config.get("concurrency") == 5
        config.pprint()
    assert "async.concurrency: 5\narray.order: 'C'\n" in capsys.readouterr().out
    assert config.get("codec_pipeline.path", None) is None
    for unknown in ("codec_pipeline.path", "arr", "async.order"):
        with pytest.raises(KeyError, match="unknown config key"):
            config.get(unknown)


def test_no_concurrency_means_the_default():
    with config.set({"async.concurrency": 5}), config.set({"async.concurrency": None}):
        assert config.get("async.concurrency") == 64
