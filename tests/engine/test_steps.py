"""However a batch is cut into steps, each value is placed once, where NumPy puts it."""

import itertools
import math
import random

import numpy as np
import pytest

import blazarr
from blazarr.cancellation import Cancellation, Cancelled
from blazarr.codecs import BloscCodec, blosc, zstd_native
from blazarr.engine import read, tuning
from blazarr.engine.blocks import Layout
from blazarr.engine.encode import Encoder
from blazarr.engine.grid import Grid
from blazarr.engine.placement import _Scattered, _short_row, places_of, steps_of
from blazarr.indexing import Span, select
from blazarr.storage import LocalStore, files
from tests.guarantees.helpers import before_each, recorded


def random_case(seed):
    dice = random.Random(seed)
    ndim = dice.randint(1, 4)
    edges = tuple(dice.choice([1, 2, 3, 8]) for _ in range(ndim))
    shape = tuple(edge * dice.choice([1, 1, 3, 5, 7]) for edge in edges)
    order = tuple(dice.sample(range(ndim), ndim) if dice.random() < 0.3 else range(ndim))
    key = []
    for length in shape:
        start = dice.randrange(length)
        stop, step = dice.randint(start + 1, length), dice.choice([1, 1, 1, 2, 5])
        key.append(dice.choice([slice(None), slice(None, None, -1), slice(start, stop, step)]))
    layout = Layout(edges, order, np.dtype(dice.choice(["<i4", "<i4", ">i4"])), np.array(-1))
    return layout, np.arange(math.prod(shape), dtype="<i4").reshape(shape), tuple(key), dice.randint(1, 40)


def chunk_of(values, layout, cell):
    box = tuple(slice(at * edge, (at + 1) * edge) for at, edge in zip(cell, layout.edges, strict=True))
    return values[box].transpose(layout.order)


@pytest.mark.parametrize("seeds", [range(start, start + 250) for start in range(0, 1000, 250)], ids=str)
def test_steps_move_what_numpy_moves(seeds):
    for seed in seeds:
        layout, values, key, most = random_case(seed)
        result, written = np.full(values[key].shape, -2, values.dtype), np.zeros_like(values)
        region = select(key, values.shape).region(result)
        cells, steps = list(region.cells(layout.edges)), steps_of(layout, region, most, 1 + seed % 5)
        assert [cell for run, _ in steps for cell in cells[run]] == cells, seed
        for run, placement in steps:
            block = np.array([chunk_of(values, layout, cell) for cell in cells[run]], layout.dtype, order="C")
            if placement.in_place is None:
                placement.unload(block)
            else:
                placement.in_place[...] = block
            block[...] = 0
            placement.load(block)
            for cell, chunk in zip(cells[run], block, strict=True):
                chunk_of(written, layout, cell)[...] = chunk
        np.testing.assert_array_equal(result, values[key], str(seed))
        assert (written[key] == values[key]).all() and written.sum() == values[key].sum(), seed
        for _, placement in steps:
            placement.unload_fill()
        assert (result == -1).all(), seed


def steps_for(edges, shape, key, most, threads=1):
    selection = select(key, shape)
    layout = Layout(edges, tuple(range(len(edges))), np.dtype("u1"), np.array(0))
    return steps_of(layout, selection.region(np.empty(selection.shape, "u1")), most, threads)


def test_two_steps_are_nearly_equal_though_no_boxes_would_be():
    steps = steps_for((4, 4, 4), (16, 16, 16), np.s_[1:9, 2:10, 3:11], 14)
    assert [run.stop - run.start for run, _ in steps] == [14, 13]


@pytest.mark.parametrize("rows", [slice(None), list(range(0, 112, 2))], ids=["strided", "scattered"])
@pytest.mark.parametrize(("threads", "last"), [(1, [16]), (7, [16]), (2, [8, 8]), (6, [4, 4, 4, 4])], ids=str)
def test_steps_that_would_leave_threads_idle_at_the_end_are_cut(rows, threads, last):
    steps = steps_for((4, 4), (112, 16), (rows, slice(None)), 16, threads)
    assert [run.stop - run.start for run, _ in steps] == [16] * 6 + last


def test_the_filled_steps_of_an_unaligned_batch_use_the_callers_memory():
    steps = steps_for((10, 6), (100, 6), np.s_[5:95], 2)
    assert [placement.in_place is not None for _, placement in steps] == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("shards", "steps"), [((64, 64), [32]), ((32, 16), [32]), ((16, 16), [16, 16])], ids=["1", "8", "16"]
)
def test_a_few_shards_are_planned_once_for_all_their_steps(tmp_path, monkeypatch, shards, steps):
    values = np.arange(1, 4097, dtype="u2").reshape(64, 64)
    array = blazarr.create_array(tmp_path, data=values, chunks=(8, 8), shards=shards)
    monkeypatch.setattr(tuning, "STEP_BYTES", 2 * 128)
    plans = []
    monkeypatch.setattr(read, "steps_of", lambda *given: plans.append(steps_of(*given)) or plans[-1])
    np.testing.assert_array_equal(array[:], values)
    assert list(map(len, plans)) == steps


@pytest.mark.parametrize("shards", [None, (30, 50_000)])
@pytest.mark.parametrize("rows", [6, 30], ids=["a few files", "a ring of them"])
def test_a_step_of_one_block_blosc_chunks_takes_one_call(tmp_path, monkeypatch, shards, rows):
    values = np.arange(1, 1_500_001).reshape(30, -1).astype("u2")
    options = {"chunks": (1, 50_000), "shards": shards, "config": {"max_workers": 1}}
    array = blazarr.create_array(tmp_path, data=values, compressors=BloscCodec(cname="lz4"), **options)
    calls, decompress = [], blosc.decompress
    monkeypatch.setattr(blosc, "decompress", lambda *given: calls.append(decompress(*given)))
    np.testing.assert_array_equal(array[:rows], values[:rows])
    assert len(calls) == 1
    # Each run between absent chunks borrows the same bytes for its header.
    array[2], values[2] = 0, 0
    array[:rows, 5], values[:rows, 5] = values[:rows, 6], values[:rows, 6]
    np.testing.assert_array_equal(array[:], values)


@pytest.mark.parametrize(("key", "calls"), [(np.s_[:], 8), (np.s_[:, 1:], 16)], ids=["in place", "copied"])
def test_a_large_chunk_is_read_in_longer_slabs_where_they_take_no_memory(tmp_path, key, calls):
    values = np.arange(16 << 20, dtype="u4").reshape(4096, -1)
    options = {"chunks": values.shape, "compressors": None, "config": {"max_workers": 2}}
    array = blazarr.create_array(tmp_path, data=values, **options)
    with recorded(files.FileReader, "read_into") as reads:
        assert np.array_equal(array[key], values[key])
    assert len(reads) == calls


def test_runs_are_counted_right_without_being_made():
    for start, step, count, edge in itertools.product(range(13), range(1, 14), range(1, 15), range(1, 9)):
        span = Span(0, start, step, count)
        assert span.run_count((edge,)) == len(span.runs((edge,))), (start, step, count, edge)


def test_a_stride_that_differs_in_each_chunk_is_not_planned_chunk_by_chunk():
    with recorded(Span, "runs") as calls:
        steps = steps_for((7,), (70_000,), np.s_[::3], 1000)
    assert len(steps) == 10 and not calls


@pytest.mark.parametrize("chunks", [(128, 128, 3), (128, 128, 1), (256, 300, 1)], ids=str)
@pytest.mark.parametrize("channels", [[2, 1, 0], [0, 2], [1, 1], [2, 0, 2]], ids=str)
def test_listed_channels_move_by_strided_copies(chunks, channels):
    model = np.random.default_rng(0).integers(1, 9999, (256, 300, 3), "u2")
    array = blazarr.create_array({}, data=model, chunks=chunks)
    new = np.random.default_rng(1).integers(1, 9999, (256, 300, len(channels)), "u2")
    with recorded(_Scattered, "__init__") as fancy:
        np.testing.assert_array_equal(array[..., channels], model[..., channels])
        array[..., channels] = model[..., channels] = new
    assert not fancy
    np.testing.assert_array_equal(array[:], model)


def test_a_whole_chunk_that_is_listed_twice_is_placed_twice():
    model = np.arange(3 * 8192, dtype="u4").reshape(3, -1)
    array = blazarr.create_array({}, data=model, chunks=(1, 8192))
    np.testing.assert_array_equal(array[[1, 1]], model[[1, 1]])
    array[[1, 1]] = model[[1, 1]] = model[[0, 2]]
    np.testing.assert_array_equal(array[:], model)


@pytest.mark.parametrize("shards", [None, (128, 256 * 40)])
def test_a_row_of_uncompressed_tiles_fetches_only_that_row(tmp_path, shards):
    values = np.arange(128 * 256 * 40, dtype="f4").reshape(128, -1)
    array = blazarr.create_array(tmp_path, data=values, chunks=(128, 256), shards=shards, compressors=None)
    with recorded(LocalStore, "plan_ranges") as reads:
        assert np.array_equal(array[5], values[5])
        assert np.array_equal(array.read_many([90, 5]), values[[90, 5]])
    assert sum(sum(lengths) for *_, lengths in reads) == 3 * values[5].nbytes
    with recorded(files.FileReader, "read_into") as reads:
        assert np.array_equal(np.vstack(array.read_many([5, np.s_[6:8]])), values[5:8])
    assert sum(len(out) for *_, out in reads) == values[5:8].nbytes


@pytest.mark.skipif(not zstd_native.IS_TESTED, reason="needs a tested release of zstd inside numcodecs")
def test_a_large_zstd_chunk_is_decoded_in_the_result_and_can_still_be_cancelled(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, 12 << 20, "u1")
    array = blazarr.create_array(tmp_path, data=values, chunks=values.shape)
    with recorded(zstd_native.Stream, "read_all") as calls:
        result = array[:]
    assert np.array_equal(result, values) and np.shares_memory(calls[0][1], result)
    assert len(calls[0][1]) == values.nbytes
    token = Cancellation()
    cancelling = before_each(files.FileReader, "read_into", lambda *_: token.cancel())
    with cancelling, token, recorded(files.FileReader, "read_into") as reads, pytest.raises(Cancelled):
        array[:]
    assert len(reads) == 1


@pytest.mark.parametrize("shards", [(40, 60), (20, 20)])
@pytest.mark.parametrize("compressors", [None, "auto", BloscCodec(cname="lz4")], ids=str)
def test_many_small_chunks_are_not_looked_up_one_by_one(tmp_path, shards, compressors):
    values = np.arange(1, 40 * 60 * 64 + 1, dtype="u4").reshape(40, 60, 64)
    values[:20, 20:40] = values[5, 7] = 0
    options = {"chunks": (1, 1, 64), "shards": (*shards, 64), "config": {"max_workers": 1}}
    array = blazarr.create_array(tmp_path, data=values, compressors=compressors, **options)
    rows, columns = np.random.default_rng(0).integers(0, (40, 60), (900, 2)).T
    with recorded(Grid, "slots") as calls:
        for key in np.s_[:], np.s_[rows], np.s_[1::2, 3:], np.s_[rows, columns]:
            np.testing.assert_array_equal(array[key], values[key])
    assert not calls


@pytest.mark.parametrize("dtype", ["u1", "<f4", "M8[s]", "S3", "u2,f4"])
@pytest.mark.parametrize("columns", [slice(None), slice(1, 3)], ids=str)
def test_listed_short_rows_move_as_one_item_each(dtype, columns):
    model = np.arange(1, 161).reshape(40, 4).astype(dtype)
    model[20:30] = np.zeros((), dtype)
    array = blazarr.create_array({}, data=model, chunks=(10, 4), fill_value=model[20, 0])
    for rows in [31, 2, 25, 2, 17], [27, 21]:
        region = select((rows, columns), model.shape).region(model[rows, columns])
        assert _short_row(array._engine.array.layout, region).itemsize == model[0, columns].nbytes
        np.testing.assert_array_equal(array[rows, columns], model[rows, columns], strict=True)
    array[[31, 2, 25], columns] = model[[31, 2, 25], columns] = model[:3, columns].copy()
    np.testing.assert_array_equal(array[:], model, strict=True)


@pytest.mark.parametrize(("edge", "plans", "encoded"), [(40, 1, 4**3), (200, 7, 14**3 - 12**3 + 1)])
@pytest.mark.parametrize("shards", [None, (224,) * 3], ids=str)
def test_a_constant_is_planned_apart_from_its_faces_only_if_it_is_large(shards, edge, plans, encoded):
    options = {"chunks": (16,) * 3, "shards": shards, "config": {"max_workers": 1}}
    array = blazarr.create_array({}, shape=(224,) * 3, dtype="u4", **options)
    expected, key = np.zeros(array.shape, "u4"), (slice(13, 13 + edge),) * 3
    with recorded(Encoder, "plan") as planned, recorded(Encoder, "_encode") as blocks:
        array[key] = expected[key] = 7
    assert (len(planned), sum(len(block) for _, block, _ in blocks)) == (plans, encoded)
    assert np.array_equal(array[:], expected)


def test_peeling_parts_a_region_into_filled_cells_and_faces():
    for seed in range(200):
        draw = random.Random(seed)
        shape = tuple(draw.randint(1, 9) for _ in range(draw.randint(1, 3)))
        edges = tuple(draw.randint(1, 3) for _ in shape)
        key = tuple(slice(draw.randrange(n), None, draw.choice([1, 1, 1, 2])) for n in shape)
        selection = select(key, shape)
        region = selection.region(visits := np.zeros(selection.shape, int))
        first, *faces = parts = region.peeled(edges)
        for part in parts:
            part.array[places_of(part)] += 1
        assert (visits == 1).all() and len(faces) <= 2 * len(shape)
        assert sum(part.cell_count(edges) for part in parts) == region.cell_count(edges)
        assert sum(first.filled(edges)) == sum(region.filled(edges))
        assert first.fills(edges) or not faces
