import numpy as np
import pytest
from numcodecs import AsType, Delta, FixedScaleOffset, Quantize

import blazarr
from blazarr.codecs.chain import Chain
from blazarr.engine import edges
from blazarr.nodes import streaming
from blazarr.storage import LocalStore
from tests.guarantees.helpers import before_each, files, in_threads, recorded, run_python
from tests.support.s3 import s3  # noqa: F401

LAYOUTS = {
    "chunks": {"chunks": (4, 4)},
    "v2": {"chunks": (4, 4), "zarr_format": 2},
    "shards": {"chunks": (2, 2), "shards": (8, 4)},
}


@pytest.fixture(params=LAYOUTS)
def array(request, tmp_path):
    return blazarr.create_array(
        tmp_path, data=np.ones((10, 10), "i2"), fill_value=7, **LAYOUTS[request.param]
    )


def ones_within(shape, kept):
    expected = np.full(shape, 7)
    expected[: kept[0], : kept[1]] = 1
    return expected


@pytest.mark.parametrize("key", [np.s_[...], np.s_[8:], np.s_[9, 9]])
@pytest.mark.parametrize("value", [3, 7])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_stale_handle_at_the_old_edge_keeps_what_was_appended(array, tmp_path, key, value, axis):
    fresh = blazarr.open_array(tmp_path)
    fresh.append(np.full((10, 10), 2), axis)
    array[key] = value
    expected = np.ones((10, 10))
    expected[key] = value
    np.testing.assert_array_equal(fresh[...], np.concatenate([expected, np.full((10, 10), 2)], axis))


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("value", [3, 7])
def test_a_whole_overwrite_decodes_nothing(array, monkeypatch, durable, value):
    decoded = []
    with monkeypatch.context() as patch:
        patch.setattr(Chain, "decode_into", lambda *arguments: decoded.append(arguments))
        array.with_config({"durable": durable})[...] = np.full((10, 10), value)
    assert not decoded
    assert bool(array.nchunks_initialized) == (value != 7)
    np.testing.assert_array_equal(
        array.resize((12, 12))[...], np.pad(np.full((10, 10), value), (0, 2), constant_values=7)
    )


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("value", [3, 7])
def test_an_append_just_before_an_overwrite_takes_its_locks_is_kept(
    array, tmp_path, monkeypatch, durable, value
):
    put_together, rivals = LocalStore.put_together, [blazarr.open_array(tmp_path)]

    def overtaken(*arguments):
        if rivals:
            rivals.pop().append(np.full((2, 10), 2))
        return put_together(*arguments)

    monkeypatch.setattr(LocalStore, "put_together", overtaken)
    array.with_config({"durable": durable})[...] = np.full((10, 10), value)
    assert not rivals
    np.testing.assert_array_equal(blazarr.open_array(tmp_path)[...], [[value] * 10] * 10 + [[2] * 10] * 2)


@pytest.mark.parametrize("file_locks", [True, False])
def test_an_overwrite_keeps_streamed_frames_whose_shape_is_not_yet_stored(
    array, tmp_path, monkeypatch, file_locks
):
    grow, early = streaming.Publisher._grow, []

    def overtaken(publisher, length):
        if length == 12 and not early:
            early.append(blazarr.open_array(tmp_path).shape)
            if file_locks:
                run_python("import sys, blazarr; blazarr.open_array(sys.argv[1])[...] = 3", tmp_path)
            else:
                blazarr.open_array(tmp_path)[...] = 3
        grow(publisher, length)

    monkeypatch.setattr(streaming.Publisher, "_grow", overtaken)
    with blazarr.config.set({"file_locks": file_locks}), array.writer() as writer:
        writer.append(np.full((2, 10), 2))
    assert early == [(10, 10)]
    np.testing.assert_array_equal(array[...], [[3] * 10] * 10 + [[2] * 10] * 2)


@pytest.mark.parametrize("small", [(5, 3), (8, 10), (0, 0), (1, 11), (12, 1)])
def test_shrinking_and_growing_shows_fill(array, small):
    array.resize(small).resize((12, 12))
    np.testing.assert_array_equal(array[...], ones_within((12, 12), np.minimum(small, 10)))


@pytest.mark.parametrize("steps", [[(12, 12)], [(6, 3), (6, 12), (12, 12)], [(12, 2), (12, 12)]])
def test_growing_shows_fill_after_zarr_python_shrank(array, tmp_path, steps):
    zarr = pytest.importorskip("zarr")
    zarr.open_array(tmp_path).resize((5, 3))
    for shape in steps:
        array.resize(shape)
    np.testing.assert_array_equal(array[...], ones_within((12, 12), (5, min(3, steps[0][1]))))


def test_writes_inside_the_shape_survive_resizes(array, tmp_path):
    def work(number):
        own = blazarr.open_array(tmp_path)
        for step in range(10):
            if number:
                own[number + 4, step] = number + 1
            else:
                own.resize((9 + step % 2 * 4, 10))

    in_threads(work, 4)
    assert (array[5:8].T == [2, 3, 4]).all()


@pytest.mark.parametrize("shards", [None, (4, 4, 4)])
def test_resizing_10_to_the_18_chunks_costs_what_is_stored(tmp_path, shards):
    side = 2 * 10**6
    array = blazarr.create_array(tmp_path, shape=(side,) * 3, chunks=(2, 2, 2), shards=shards, dtype="u1")
    assert array.nchunks == 10**18
    array[0, 0, 0] = array[-1, -1, -1] = 1
    array[side // 2 : side // 2 + 2, 5, 5] = 2
    with recorded(LocalStore, "open") as opens, recorded(LocalStore, "begin") as writes:
        array.resize((side // 2 + 1, side - 1, side - 1)).resize((2 * side,) * 3)
    assert len(opens) + len(writes) < 20
    assert (array[0, 0, 0], array[side - 1, side - 1, side - 1]) == (1, 0)
    assert array[side // 2 : side // 2 + 2, 5, 5].tolist() == [2, 0]
    assert len(files(tmp_path)) == 3


NESTED = {
    "v3": {},
    "v2": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "named": {"name": "group/100%d"},
}


@pytest.mark.parametrize("probes", [0, 4096])
@pytest.mark.parametrize("layout", NESTED)
@pytest.mark.parametrize("remote", [False, True])
def test_moving_the_end_of_the_first_axis_lists_only_that_end(
    tmp_path, request, monkeypatch, remote, layout, probes
):
    bucket = request.getfixturevalue("s3") if remote else None
    store, options = (bucket.url, bucket.options) if remote else (tmp_path, None)
    array = blazarr.create_array(
        store, data=np.ones((24, 4), "u1"), chunks=(2, 2), storage_options=options, **NESTED[layout]
    )
    kind, listed = type(array.store), []
    walk = kind.walk

    def counted(self, prefix):
        listed.extend(found := list(walk(self, prefix)))
        return iter(found)

    monkeypatch.setattr(edges, "_MOST_PROBES", probes)
    monkeypatch.setattr(kind, "walk", counted)
    array.resize((19, 4))
    assert len(listed) == 6
    array.resize((24, 4))
    assert len(listed) == (6 if probes else 8)
    assert array[...].tolist() == [[1] * 4] * 19 + [[0] * 4] * 5
    assert array.nchunks_initialized == 20


@pytest.mark.parametrize("separator", ["/", "."])
def test_shrinking_removes_what_a_stale_handle_left_beyond_the_shape(tmp_path, separator):
    encoding = {"name": "default", "separator": separator}
    stale = blazarr.create_array(
        tmp_path, shape=(40, 2), dtype="u1", chunks=(2, 2), chunk_key_encoding=encoding
    )
    array = blazarr.open_array(tmp_path).resize((10, 2))
    stale[...] = 1
    assert array.resize((5, 2)).resize((40, 2))[:, 0].tolist() == [1] * 5 + [0] * 35


def test_growing_an_empty_array_with_a_vast_axis():
    array = blazarr.create_array({}, shape=(0, 10**15, 3), chunks=(1, 1, 2), dtype="u1")
    assert array.resize((1, 10**15, 4))[0, -1].tolist() == [0] * 4


def test_growing_on_s3_keeps_an_append_that_came_between(s3):  # noqa: F811
    array = blazarr.create_array(s3.url, data=np.array([1, 2]), chunks=(8,), storage_options=s3.options)
    rivals = ["import sys, blazarr; blazarr.open_array(sys.argv[1]).append([3, 4])"]

    def come_between(*_):
        if rivals:
            run_python(rivals.pop(), s3.url, **s3.environment).check_returncode()

    with before_each(edges, "clear_overhang", come_between):
        array.resize(6)
    assert array[...].tolist() == [1, 2, 3, 4, 0, 0]


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (4, 8)}], ids=str)
@pytest.mark.parametrize(
    ("delta", "fill", "step"), [(Delta("f8"), np.nan, 1), (Delta("f8"), 1e20, 1), (Delta("i8", "i1"), 0, 100)]
)
def test_resizing_keeps_values_that_a_delta_filter_would_carry_the_fill_into(layout, delta, fill, step):
    values = (np.arange(8).reshape(2, 4) * step).astype(delta.dtype)
    array = blazarr.create_array({}, data=values, chunks=(2, 4), fill_value=fill, filters=[delta], **layout)
    np.testing.assert_array_equal(array.resize((2, 3))[...], values[:, :3])
    with pytest.warns(UserWarning, match="shows other values than the fill value"):
        array.resize((2, 4))
    np.testing.assert_array_equal(array[...], values)


@pytest.mark.filterwarnings("error:growing")
@pytest.mark.parametrize(
    ("codec", "shape"), [(Delta("f8"), (1, 4)), (Quantize(2, "f8"), (2, 3)), (Delta("i8"), (2, 3))], ids=str
)
def test_a_filter_that_keeps_the_other_values_does_not_stop_the_blanking(codec, shape):
    values = np.arange(1, 9, dtype=codec.dtype).reshape(2, 4)
    expected = np.full_like(values, fill := np.nan if values.dtype.kind == "f" else -1)
    array = blazarr.create_array({}, data=values, chunks=(2, 4), fill_value=fill, filters=[codec])
    expected[: shape[0], : shape[1]] = values[: shape[0], : shape[1]]
    np.testing.assert_array_equal(array.resize(shape).resize((2, 4))[...], expected)


@pytest.mark.filterwarnings("error:growing")
def test_an_absent_chunk_does_not_stop_the_blanking_of_its_shard():
    scaled = FixedScaleOffset(offset=0, scale=1, dtype="f8", astype="i2")
    options = {"chunks": (1, 2), "shards": (2, 4), "fill_value": 0.5, "filters": [scaled]}
    array = blazarr.create_array({}, shape=(2, 4), dtype="f8", **options)
    array[0, 2:] = 3
    assert array.resize((2, 1)).resize((2, 4))[...].tolist() == [[0.5] * 4] * 2


def test_growing_warns_where_a_filter_cannot_store_the_fill_value():
    scaled = FixedScaleOffset(offset=0, scale=1, dtype="f8", astype="i2")
    array = blazarr.create_array({}, data=np.full(4, 7.0), fill_value=0.25, filters=[scaled])
    with pytest.warns(UserWarning, match="shows other values than the fill value"):
        assert array.resize(2).resize(4)[...].tolist() == [7, 7, 0, 0]


def test_a_failed_append_keeps_values_that_a_delta_filter_would_carry_the_fill_into():
    class Full(dict):
        def __setitem__(self, key, value):
            if key == "1.0":
                raise OSError("no room")
            super().__setitem__(key, value)

    values, options = (
        np.arange(16.0).reshape(4, 4),
        {"zarr_format": 2, "order": "F", "filters": [Delta("f8")]},
    )
    array = blazarr.create_array(Full(), data=values, fill_value=np.nan, **options).resize((2, 4))
    with pytest.raises(OSError, match="no room"):
        array.append(values)
    np.testing.assert_array_equal(array[...], values[:2])


@pytest.mark.filterwarnings("error:growing")
def test_growing_does_not_warn_of_a_fill_value_that_is_only_rounded():
    array = blazarr.create_array(
        {}, data=np.ones(3), chunks=(4,), fill_value=1e20, filters=[AsType("f4", "f8")]
    )
    assert array.resize(4)[3] == np.float32(1e20)
