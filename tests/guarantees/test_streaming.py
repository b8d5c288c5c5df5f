import collections
import errno
import gc
import math
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blazarr
from blazarr.errors import ArrayNotFoundError, ReadOnlyError, StorageError
from blazarr.nodes import streaming
from tests.guarantees.helpers import (
    before_each,
    commits_held,
    exit_code,
    files,
    fork,
    in_threads,
    kill,
    open_descriptors,
    posix_only,
    recorded,
    run_python,
    strays,
    until,
)
from tests.support.layouts import layouts
from tests.support.memory import traced
from tests.support.s3 import s3  # noqa: F401


def stack(store, shards=(8, 4, 6), **keywords):
    return blazarr.create_array(
        store, shape=(0, 4, 6), chunks=(2, 4, 3), shards=shards, dtype="u2", **keywords
    )


def frames(count):
    return np.arange(1, count * 24 + 1, dtype="u2").reshape(count, 4, 6)


def stored(store):
    return blazarr.open_array(store, mode="r")[...]


@st.composite
def long_layouts(draw):
    """Up to five axes, short enough for a few dozen frames to cross several shards."""
    ndim = draw(st.integers(3, 5))
    shape = (draw(st.integers(0, 3)), *(draw(st.integers(1, 4)) for _ in range(ndim - 1)))
    chunks = tuple(draw(st.sampled_from([1, 1, 2, 3])) for _ in shape)
    layout = {"shape": shape, "chunks": chunks, "dtype": "i4", "fill_value": 1}
    if draw(st.booleans()):
        return layout | {"shards": tuple(edge * draw(st.integers(1, 3)) for edge in chunks)}
    return layout | draw(st.sampled_from([{}, {"zarr_format": 2}, {"zarr_format": 2, "order": "F"}]))


@settings(max_examples=70)
@given(
    layouts(min_dims=1, min_side=1) | long_layouts(),
    st.lists(st.integers(0, 30) | st.sampled_from([1, 1, "flush", "again"]), min_size=2, max_size=8),
    st.sampled_from([1, 100, 1 << 22]),
    st.sampled_from([1, 1 << 22]),
)
def test_frames_fill_the_leading_axes_in_order(layout, steps, least_buffer, spare):
    store, shape = {}, layout["shape"]
    array = blazarr.create_array(store, **layout)
    array[...] = 5
    leading = max(len(shape) - 2, 1)
    per_index, frame = math.prod(shape[1:leading]), shape[leading:]
    model, generator = np.full(shape, 5, array.dtype).reshape(-1, *frame), np.random.default_rng(0)

    def padded():
        padding = np.full((-len(model) % per_index, *frame), array.fill_value, array.dtype)
        return np.concatenate([model, padding])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "_LEAST_BUFFER_BYTES", least_buffer)
        patch.setattr(streaming, "_SPARE_BYTES", spare)
        writer = array.writer()
        for step in [*steps, "close"]:
            if isinstance(step, int):
                new = generator.integers(0, 100, (step, *frame)).astype(array.dtype)
                writer.append(new[0] if step == 1 else new)
                model = np.concatenate([model, new])
                continue
            writer.flush() if step == "flush" else writer.close()
            expected = padded().reshape(-1, *shape[1:])
            np.testing.assert_array_equal(stored(store), expected, strict=True)
            assert array.shape == expected.shape
            if step == "again":
                model, writer = padded(), array.writer()


@settings(max_examples=70)
@given(long_layouts(), st.lists(st.integers(1, 9), min_size=2, max_size=6), st.sampled_from([1, 1 << 22]))
def test_what_is_written_between_flushes_stays_unless_a_later_frame_lands_on_it(layout, counts, least_buffer):
    store, frame = {}, layout["shape"][-2:]
    array = blazarr.create_array(store, **layout)
    model = array[...].reshape(-1, *frame)
    appended = len(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "_LEAST_BUFFER_BYTES", least_buffer)
        with array.writer() as writer:
            for number, count in enumerate(counts, 2):
                writer.append(np.full((count, *frame), number))
                writer.flush()
                grown = math.prod(array.shape[:-2]) - len(model)
                model = np.concatenate([model, np.full((grown, *frame), array.fill_value)])
                model[appended : appended + count] = number
                appended += count
                np.testing.assert_array_equal(stored(store).reshape(model.shape), model)
                array[...] = model[...] = -number
    np.testing.assert_array_equal(stored(store).reshape(model.shape), model)


def test_a_shard_that_was_flushed_within_an_index_is_published_when_it_fills(tmp_path):
    array = blazarr.create_array(
        tmp_path, shape=(0, 3, 4, 6), chunks=(2, 1, 4, 6), shards=(2, 2, 4, 6), dtype="u2"
    )
    with array.writer() as writer:
        writer.append(frames(1))
        writer.flush()
        writer.append(frames(6)[1:])
        until(lambda: len(stored(tmp_path)) == 2)
        np.testing.assert_array_equal(stored(tmp_path), frames(6).reshape(2, 3, 4, 6))


def test_whole_indices_lists_and_other_types_are_taken():
    array = blazarr.create_array({}, shape=(0, 2, 3, 2, 2), chunks=(1, 1, 2, 2, 2), dtype="i2")
    data = np.arange(4 * 24.0).reshape(4, 2, 3, 2, 2)
    with array.writer() as writer:
        writer.append(data[:2])
        writer.append(data[2])
        writer.append(data[3, 0].tolist())
        writer.append(np.asfortranarray(data[3, 1]))
    np.testing.assert_array_equal(array[...], data)


@pytest.mark.parametrize("keywords", [{"shards": (6,)}, {"zarr_format": 2}], ids=["sharded", "v2"])
def test_strings(tmp_path, keywords):
    array = blazarr.create_array(tmp_path, shape=(0,), chunks=(3,), dtype=str, **keywords)
    words = [f"é{'x' * number}" for number in range(20)]
    with array.writer() as writer:
        for word in words[:7]:
            writer.append(word)
        writer.flush()
        writer.append(words[7:])
    assert stored(tmp_path).tolist() == words


def test_the_caller_may_reuse_its_frame(tmp_path):
    frame = np.empty((4, 6), "u2")
    with stack(tmp_path).writer() as writer:
        for frame[...] in frames(20):
            writer.append(frame)
    np.testing.assert_array_equal(stored(tmp_path), frames(20))


def test_zarr_python_reads_the_result_through_a_consolidated_group(tmp_path):
    zarr = pytest.importorskip("zarr")
    group = blazarr.create_group(tmp_path)
    stack(tmp_path, name="a")
    blazarr.consolidate_metadata(tmp_path)
    with group["a"].writer() as writer:
        writer.append(frames(11))
        writer.flush()
        writer.append(frames(21)[11:])
    np.testing.assert_array_equal(zarr.open_consolidated(tmp_path)["a"][...], frames(21))


def test_on_s3(s3):  # noqa: F811
    with stack(s3.url, storage_options=s3.options).writer() as writer:
        writer.append(frames(11))
        writer.flush()
        writer.append(frames(21)[11:])
    found = blazarr.open_array(s3.url, storage_options=s3.options)
    np.testing.assert_array_equal(found[...], frames(21))


def test_on_icechunk():
    icechunk = pytest.importorskip("icechunk")
    repository = icechunk.Repository.create(icechunk.in_memory_storage())
    with repository.transaction("main", message="frames") as store, stack(store).writer() as writer:
        writer.append(frames(11))
        writer.flush()
        writer.append(frames(21)[11:])
    np.testing.assert_array_equal(stored(repository.readonly_session("main").store), frames(21))


@pytest.mark.parametrize("shards", [(8, 4, 3), None])
def test_each_object_is_written_once(tmp_path, shards):
    array = stack(tmp_path, shards)
    with recorded(os, "replace") as renames, recorded(os, "link") as links, array.writer() as writer:
        for frame in frames(21):
            writer.append(frame)
    counts = collections.Counter(target for _, target in renames + links if "/c/" in target)
    assert list(counts.values()) == [1] * (6 if shards else 22)
    assert len(files(tmp_path)) == len(counts) + 1


@pytest.mark.parametrize("shards", [(8, 4, 6), None])
def test_a_full_object_is_published_without_a_flush(tmp_path, shards):
    with stack(tmp_path, shards).writer() as writer:
        for frame in frames(9):
            writer.append(frame)
        until(lambda: len(stored(tmp_path)) == 8)
        np.testing.assert_array_equal(stored(tmp_path), frames(8))


@posix_only
def test_full_shards_are_not_kept_open(tmp_path):
    array, seen = stack(tmp_path, (2, 4, 6)), []
    before = open_descriptors()
    with before_each(os, "replace", lambda *_: seen.append(open_descriptors())), array.writer() as writer:
        writer.append(frames(600))
    assert max(seen) < before + 10 + 2 * os.cpu_count()


@pytest.mark.parametrize("compressors", [None, "auto"])
def test_memory_is_about_one_layer(tmp_path, compressors, monkeypatch):
    monkeypatch.setattr(streaming, "_SPARE_BYTES", 1 << 20)
    array = blazarr.create_array(
        tmp_path,
        shape=(0, 512, 512),
        chunks=(32, 64, 64),
        shards=(128, 512, 512),
        dtype="u2",
        compressors=compressors,
        config={"max_workers": 1},
    )
    frame = np.random.default_rng(0).integers(0, 9, (512, 512), "u2")
    with traced() as memory, array.writer() as writer:
        for _ in range(130):
            writer.append(frame)
    assert memory.peak < 1.75 * 32 * frame.nbytes
    np.testing.assert_array_equal(array[::43, 7], [frame[7]] * 4)


def test_append_returns_before_storage_but_never_runs_far_ahead(tmp_path):
    taken = []
    with stack(tmp_path).writer() as writer:
        feeder = threading.Thread(target=lambda: [taken.append(writer.append(f)) for f in frames(80)])
        with commits_held() as waiting:
            feeder.start()
            assert waiting.wait(30)
            until(lambda: len(taken) == 15)
            feeder.join(0.1)
            assert len(taken) == 15
        feeder.join()
    np.testing.assert_array_equal(stored(tmp_path), frames(80))


def test_threads_may_share_a_writer(tmp_path):
    with stack(tmp_path).writer() as writer:
        in_threads(lambda number: [writer.append(frame) for frame in frames(200)[number::4]], 4)
    found = stored(tmp_path)
    np.testing.assert_array_equal(found[np.argsort(found[:, 0, 0])], frames(200))


def test_a_background_error_is_raised_and_ends_the_writer(tmp_path):
    def fail(_, target):
        if target.endswith("c/1/0/0"):
            raise OSError(errno.ENOSPC, "No space left on device")

    array, threads = stack(tmp_path), threading.active_count()
    writer = array.writer()
    with before_each(os, "replace", fail), pytest.raises(OSError, match="No space"):
        for frame in frames(80):
            writer.append(frame)
    with pytest.raises(ValueError, match="is closed"):
        writer.append(frames(1))
    writer.close()
    assert (strays(tmp_path), threading.active_count()) == ([], threads)
    with array.writer() as writer:
        writer.append(frames(20)[8:])
    np.testing.assert_array_equal(stored(tmp_path), frames(20))


def test_an_error_in_the_block_keeps_the_frames(tmp_path):
    with pytest.raises(ZeroDivisionError), stack(tmp_path).writer() as writer:
        writer.append(frames(11))
        raise ZeroDivisionError
    np.testing.assert_array_equal(stored(tmp_path), frames(11))


def test_ctrl_c_just_after_a_hand_over_loses_and_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_LEAST_BUFFER_BYTES", 1)
    array = blazarr.create_array(
        tmp_path, shape=(0, 8, 4, 6), chunks=(1, 2, 4, 6), shards=(1, 4, 4, 6), dtype="u2"
    )
    hand_over = streaming.ArrayWriter._hand_over

    def interrupted(*arguments, flush):
        hand_over(*arguments, flush=flush)
        if not flush:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), array.writer() as writer:
        writer.append(frames(2))
        monkeypatch.setattr(streaming.ArrayWriter, "_hand_over", interrupted)
        writer.append(frames(4)[2:])
    np.testing.assert_array_equal(stored(tmp_path)[0], [*frames(4), *0 * frames(4)])


@posix_only
@pytest.mark.parametrize("shards", [(8, 4, 3), None])
def test_after_kill_9_every_published_frame_is_there(tmp_path, shards):
    array, data = stack(tmp_path, shards), frames(2700)

    def feed():
        with array.writer() as writer:
            for number in range(len(array), len(data)):
                writer.append(data[number])
                if number % 13 == 0:
                    writer.flush()
            time.sleep(60)

    for round_ in range(8):
        length, pid = len(stored(tmp_path)), fork(feed)
        until(lambda: blazarr.open_array(tmp_path).shape[0] > length)  # noqa: B023
        time.sleep(round_ * 0.0007)
        assert kill(pid) == -signal.SIGKILL
        found = stored(tmp_path)
        np.testing.assert_array_equal(found, data[: len(found)])
    with array.writer() as writer:
        writer.append(data[len(array) : len(array) + 24])
    np.testing.assert_array_equal(stored(tmp_path), data[: len(found) + 24])
    assert strays(tmp_path) == []


@pytest.mark.parametrize("shards", [(2, 1, 4, 1, 1), None])
def test_what_a_dead_writer_left_does_not_show_in_an_unfinished_index(tmp_path, shards):
    array = blazarr.create_array(
        tmp_path, shape=(1, 3, 9, 1, 1), chunks=(1, 1, 2, 1, 1), shards=shards, dtype="u1"
    )
    document = (tmp_path / "zarr.json").read_bytes()
    array.append(np.full(array.shape, 9))
    (tmp_path / "zarr.json").write_bytes(document)
    with array.writer() as writer:
        writer.append(np.ones((10, 1, 1)))
    assert array[1].ravel().tolist() == [1] * 10 + [0] * 17


def test_a_dropped_writer_publishes_and_warns(tmp_path):
    with pytest.warns(ResourceWarning, match="not closed"):
        stack(tmp_path).writer().append(frames(3))
        gc.collect()
    np.testing.assert_array_equal(stored(tmp_path), frames(3))
    assert strays(tmp_path) == []


def test_a_writer_outlives_the_main_thread_and_is_closed_at_exit(tmp_path):
    stack(tmp_path)
    code = """
        import sys, threading, numpy, blazarr
        writer = blazarr.open_array(sys.argv[1]).writer()
        def feed():
            threading.main_thread().join()
            writer.append(numpy.ones((11, 4, 6)))
        threading.Thread(target=feed).start()
    """
    assert run_python(code, tmp_path).stderr == ""
    assert stored(tmp_path).sum() == 11 * 24
    assert strays(tmp_path) == []


@posix_only
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("lingering_thread", [False, True])
def test_a_worker_process_keeps_the_frames_of_a_writer_left_open(tmp_path, method, lingering_thread):
    stack(tmp_path / "stack")
    (tmp_path / "program.py").write_text(
        textwrap.dedent(f"""
            import multiprocessing, sys, threading, numpy, blazarr, blazarr.nodes.streaming
            def feed():
                threading.main_thread().join()
                with writer:
                    writer.append(numpy.ones((2, 4, 6)))
            def work():
                global writer
                writer = blazarr.open_array(sys.argv[1]).writer()
                writer.append(numpy.ones((11, 4, 6)))
                if {lingering_thread}:
                    threading.Thread(target=feed).start()
            if __name__ == "__main__":
                multiprocessing.get_context("{method}").Process(target=work).start()
        """)
    )
    subprocess.run([sys.executable, tmp_path / "program.py", tmp_path / "stack"], check=True, timeout=60)
    assert stored(tmp_path / "stack").sum() == (13 if lingering_thread else 11) * 24
    assert strays(tmp_path / "stack") == []


def test_a_writer_cannot_be_pickled(tmp_path):
    with stack(tmp_path).writer() as writer, pytest.raises(TypeError, match="send the array"):
        pickle.dumps(writer)


@pytest.mark.parametrize("shape", [(), (6,), (6, 4), (2, 4, 5), (1, 1, 4, 6), (48,)])
def test_frames_of_the_wrong_shape_are_refused_and_the_writer_goes_on(tmp_path, shape):
    with stack(tmp_path).writer() as writer:
        with pytest.raises(ValueError, match=r"frames have shape \(4, 6\)"):
            writer.append(np.ones(shape))
        writer.append(frames(1))
    np.testing.assert_array_equal(stored(tmp_path), frames(1))


def test_arrays_that_cannot_be_streamed_to(tmp_path):
    for shape in [(), (3, 0, 2)]:
        with pytest.raises(ValueError, match="cannot stream"):
            blazarr.create_array({}, shape=shape, dtype="u1").writer()
    stack(tmp_path)
    with pytest.raises(ReadOnlyError):
        blazarr.open_array(tmp_path, mode="r").writer()


def test_what_would_hang_or_lose_frames_is_refused(tmp_path):
    array = stack(tmp_path)
    other = blazarr.open_array(tmp_path)
    with array.writer() as writer:
        with pytest.raises(RuntimeError, match="already has an open writer"):
            other.writer()
        writer.append(frames(11))
        writer.flush()
        array[10] = frames(11)[10]
        writer.append(frames(14)[11:])
        with pytest.raises(RuntimeError, match="flush"):
            array[10] = 0
        with pytest.raises(RuntimeError, match="flush"):
            other.append(frames(1))
        with pytest.raises(RuntimeError, match="flush"):
            in_threads(lambda _: other.resize((1, 4, 6)), 1)
        array[0] = frames(1)
        other.attrs["note"] = 1
    np.testing.assert_array_equal(stored(tmp_path), frames(14))
    assert blazarr.open_array(tmp_path).attrs["note"] == 1


@pytest.mark.parametrize("shards", [(8, 4, 6), None])
def test_append_from_any_thread_spares_unpublished_frames(tmp_path, shards):
    array = stack(tmp_path, shards)
    with array.writer() as writer:
        writer.append(frames(3))
        with pytest.raises(RuntimeError, match="flush"):
            in_threads(lambda _: array.append(frames(1)), 1)
    np.testing.assert_array_equal(stored(tmp_path), frames(3))


@pytest.mark.parametrize("shards", [(8, 4, 6), None])
def test_a_writer_does_not_overwrite_a_rivals_append(tmp_path, shards):
    array = stack(tmp_path, shards)
    with pytest.raises(StorageError, match="resized or replaced"), array.writer() as writer:
        blazarr.open_array(tmp_path).append(frames(3))
        writer.append(np.ones((9, 4, 6)))
    np.testing.assert_array_equal(stored(tmp_path), frames(3))


def test_a_replaced_or_deleted_array_is_left_alone(tmp_path):
    with pytest.raises(StorageError, match="resized or replaced"), stack(tmp_path).writer() as writer:
        stack(tmp_path, None, overwrite=True)
        writer.append(frames(9))
    with pytest.raises(ArrayNotFoundError), blazarr.open_array(tmp_path).writer() as writer:
        (tmp_path / "zarr.json").unlink()
        writer.append(frames(9))
    assert files(tmp_path) == []


@posix_only
def test_a_childs_writer_waits_its_turn_and_the_parents_is_not_the_childs(tmp_path):
    array = stack(tmp_path, (8, 4, 3))

    def child():
        with pytest.raises(ValueError, match="belongs to the process"):
            writer.append(frames(1))
        writer.close()
        with array.writer() as own:
            own.append(frames(30)[19:])

    with array.writer() as writer:
        writer.append(frames(5))
        pid = fork(child)
        time.sleep(0.05)
        writer.append(frames(19)[5:])
    assert exit_code(pid) == 0
    np.testing.assert_array_equal(stored(tmp_path), frames(30))
