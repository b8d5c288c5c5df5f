"""Every route through the engine gives what NumPy gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blazarr
from tests.support.layouts import keys, layouts, mesh, orthogonal_keys, random_values
from tests.support.stores import STORES

pytestmark = pytest.mark.usefixtures("route")
seeds, orders = st.integers(0, 2**32), st.sampled_from("CF")


@st.composite
def arrays(draw, **limits):
    """An empty array, and a NumPy model of it."""
    layout = draw(layouts(**limits))
    config = {
        "max_workers": 3,
        "concurrency": 4,
        "order": draw(orders),
        "write_empty_chunks": draw(st.booleans()),
        "chunk_cache_bytes": draw(st.sampled_from([0, 0, 20_000])),
    }
    store = draw(st.sampled_from(STORES))()
    array = blazarr.create_array(store, config=config, **layout)
    return array, np.full(layout["shape"], layout["fill_value"], layout["dtype"])


def assert_same(found, expected):
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


@settings(max_examples=100)
@given(arrays(), st.data())
def test_writes_then_reads(pair, data):
    array, model = pair
    for _ in range(3):
        key = data.draw(keys(model.shape) | st.just(...))
        shape = model[key].shape
        shape = data.draw(st.sampled_from([shape, shape, shape[1:], ()]))
        dtype = data.draw(st.sampled_from([model.dtype, "u1"]))
        value = np.asarray(random_values(data.draw(seeds), shape, dtype), order=data.draw(orders))
        array[key] = value
        model[key] = value.copy(order="C")
        key = data.draw(keys(model.shape))
        assert_same(array[key], model[key])
    assert_same(array[...], model[...])


@settings(max_examples=30)
@given(arrays(min_dims=1, min_side=1), st.data())
def test_orthogonal_selections(pair, data):
    array, model = pair
    for _ in range(2):
        key = data.draw(orthogonal_keys(model.shape))
        grid, shape = mesh(key, model.shape)
        value = random_values(data.draw(seeds), model[grid].shape, model.dtype)
        array.oindex[key] = value.reshape(shape)
        model[grid] = value
        key = data.draw(orthogonal_keys(model.shape))
        grid, shape = mesh(key, model.shape)
        np.testing.assert_array_equal(array.oindex[key], model[grid].reshape(shape), strict=True)
    assert_same(array[...], model)


@settings(max_examples=30)
@given(arrays(min_dims=1), st.data())
def test_many_selections_as_one_plan(pair, data):
    array, model = pair
    written = data.draw(keys(model.shape) | st.just(...))
    model[written] = array[written] = random_values(data.draw(seeds), model[written].shape, model.dtype)
    crops = data.draw(st.lists(keys(model.shape), max_size=6))
    for found, crop in zip(array.read_many(crops), crops, strict=True):
        assert_same(found, model[crop])


@settings(max_examples=40)
@given(arrays(min_dims=1, min_side=1), st.data())
def test_a_batch_that_differs_only_in_single_indices(pair, data):
    array, model = pair
    model[...] = array[...] = random_values(data.draw(seeds), model.shape, model.dtype)
    columns = []
    for length in model.shape:
        indices = st.integers(0, length - 1)
        thin = indices.map(lambda index: slice(index, index + 1))
        columns += [st.none()] * data.draw(st.integers(0, 1))
        columns.append(data.draw(st.sampled_from([indices, thin]) | st.slices(length).map(st.just)))
    batch = data.draw(st.lists(st.tuples(*columns), min_size=2, max_size=9))
    expected = [model[key] for key in batch]
    for found, wanted in zip(array.read_many(batch), expected, strict=True):
        assert_same(found, wanted)
        assert found.base is None
    out = np.empty(np.shape(expected), data.draw(st.sampled_from([model.dtype, "c16"])), data.draw(orders))
    assert array.read_many(batch, out=out) is out
    np.testing.assert_array_equal(out, expected)


@settings(max_examples=40)
@given(arrays(min_dims=1, min_side=1), st.data())
def test_a_batch_of_crops(pair, data):
    array, model = pair
    written = data.draw(keys(model.shape) | st.just(...))
    model[written] = array[written] = random_values(data.draw(seeds), model[written].shape, model.dtype)
    columns = []
    for length in model.shape:
        starts = st.integers(0, length - 1)
        forward = st.builds(lambda start, count: slice(start, start + count), starts, st.integers(1, 6))
        columns.append(starts | forward | st.builds(slice, starts, st.none(), st.just(-1)))
    batch = data.draw(st.lists(st.tuples(*columns), min_size=4, max_size=12))
    for found, key in zip(array.read_many(batch), batch, strict=True):
        assert_same(found, model[key])
    out = [np.empty(model[key].shape, "c16", data.draw(orders)) for key in batch]
    for found, key in zip(array.read_many(batch, out=out), batch, strict=True):
        np.testing.assert_array_equal(found, model[key])


@settings(max_examples=20)
@given(arrays(min_dims=1, min_side=1), st.data())
def test_reading_into_a_strided_array_of_another_type(pair, data):
    array, model = pair
    model[...] = array[...] = random_values(data.draw(seeds), model.shape, model.dtype)
    key = data.draw(keys(model.shape))
    room = np.full((*np.shape(model[key]), 2), -7, "c16")
    out = room[..., 0]
    assert array.read(key, out=out) is out
    np.testing.assert_array_equal(out, model[key])
    assert (room[..., 1] == -7).all()


@pytest.mark.parametrize("key", [([3, 0], [1, 4]), np.ix_([3, 0], [1, 4]), np.eye(5, 6, dtype=bool)])
def test_scattered_long_strings(key):
    """Older releases of NumPy garble them, and so are not supported."""
    expected = np.full((5, 6), "f" * 30, object)
    array = blazarr.full((5, 6), "f" * 30, dtype=str, chunks=(2, 3))
    words = np.array([str(number) * 150 for number in range(30)], object).reshape(5, 6)
    array[key] = expected[key] = words[key]
    assert array[...].tolist() == expected.tolist() and array[key].tolist() == words[key].tolist()


@pytest.mark.parametrize("ndim", [2, 3])
def test_a_mask_selects_in_c_order_however_it_lies(ndim):
    model = np.arange(4 * 6 * 5).reshape(4, 6, 5)
    array = blazarr.create_array({}, data=model, chunks=(3, 4, 2))
    mask = np.random.default_rng(0).random(model.shape[:ndim]) < 0.4
    odd_bytes = (mask * np.uint8(254)).view(bool)
    for laid in mask, np.asfortranarray(mask), mask[::-1], np.broadcast_to(mask[0], mask.shape), odd_bytes:
        assert_same(array[laid], model[laid])


@pytest.mark.parametrize("damaged", [False, True])
def test_listed_points_fill_a_chunk_only_if_none_is_missing(damaged):
    store, model = {}, np.arange(1, 13)
    array = blazarr.create_array(store, data=model, chunks=(4,))
    if damaged:
        store["c/0"] = b"only a write of all its points can replace this"
    key = [3, 5, 0, 5, 2, 4, 1, 6, 0]
    model[key] = array[key] = -np.arange(9)
    assert_same(array[...], model)
    store["c/1"] = b"as many points, but one of them twice"
    with pytest.raises(blazarr.errors.CorruptChunkError):
        array[key] = 1


@st.composite
def patchy_masks(draw, shape):
    """A key with one mask over some axes, whose density differs between boxes."""
    start = draw(st.integers(0, len(shape) - 1))
    stop = draw(st.integers(start + 1, len(shape)))
    mask, dice = np.zeros(shape[start:stop], bool), np.random.default_rng(draw(seeds))
    for density in draw(st.lists(st.sampled_from([1, 0.9, 0.5, 0.1, 0]), min_size=1, max_size=3)):
        box = tuple(slice(dice.integers(n // 2 + 1), n - dice.integers(n // 2 + 1)) for n in mask.shape)
        mask[box] = dice.random(mask[box].shape) < density
    others = [draw(st.just(slice(None)) | st.slices(n) | st.integers(0, n - 1)) for n in shape]
    return (*others[:start], mask, *others[stop:])


@settings(max_examples=50)
@given(arrays(min_dims=1, min_side=5), st.data())
def test_masks_of_every_density(pair, data):
    array, model = pair
    for _ in range(3):
        key = data.draw(patchy_masks(model.shape))
        shape = data.draw(st.sampled_from([model[key].shape, model[key].shape, ()]))
        model[key] = array[key] = random_values(data.draw(seeds), shape, model.dtype)
        other = data.draw(patchy_masks(model.shape))
        assert_same(array[other], model[other])
    for found, each in zip(array.read_many([key, other]), [key, other], strict=True):
        assert_same(found, model[each])
    assert_same(array[...], model)
