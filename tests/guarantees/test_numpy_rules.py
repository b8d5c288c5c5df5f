"""Awkward keys and values have NumPy's outcome, and what is refused changes nothing."""

import decimal
import warnings

import numpy as np
import pytest

import blazarr
from tests.guarantees.helpers import files

s = np.s_


class Index:
    def __index__(self):
        return 1


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 0], dtype)


# fmt: off
KEYS = [
    (), ..., None, 0, -1, 3, -4, -2**70, 1.0, 1j, "a", b"a", True, False, np.True_, np.int8(-1),
    np.uint64(2), np.float64(1), np.timedelta64(1, "s"), Index(), ArrayLike(), object(), {0}, range(2),
    bytearray(b"\1"),
    s[1.0:], s[::0], s["a":], s[Index():], s[2**70:], s[::2**70], s[::-2**70], s[np.uint8(1):np.int8(-1)],
    [], [[]], [0, 0], [3], [-4], [0.0], [True], [True, False, True], [True, 0, 2], [None], [s[:]],
    [[0], [0, 1]],
    [2**70], np.array(1), np.array(1.0), np.array(True), np.array([]), np.array([], bool), np.array([], int),
    np.array([1], object), np.array([1], ">i2"), np.ones((3, 4), bool), np.ones((4, 3), bool),
    np.ones((3, 4, 1), bool), np.zeros((3, 0), bool), np.ma.array([0, 1]),
    (0, 0), (0, 0, 0), (0, 4), (..., ...), (0, 0, ...), (0, 0, None), (None,) * 70, ([0, 1], [0, 1, 2]),
    ([0, 1], [[0], [1]]), ([], [9]), ([], 9), ([9], s[:0]), (9, s[:0]), ((0, 1),), ((0, 1), (1, 2)), ((),),
    (True, 0), (0, True, 0), (False, [0]), (False, [0, 1]), (True, False), ([0], None, [1]), ([0], ..., [1]),
    (np.array(1), np.array(2)), (9, 1.0),
]
VALUES = [
    1, 300, -1, 2**70, 1.5, 1e300, np.nan, 1j, True, None, "1", "x", b"1",
    decimal.Decimal("1.5"), object(), {1},
    np.int64(300), np.int64(-1), np.float64("nan"), np.complex128(1j), np.datetime64(5, "s"), np.str_("1"),
    [1], [1, 2], [[1, 2]], [1, 2, 3], [], [1, [2]], (1, 2), range(2), ["1", "2"],
    bytearray(b"\1\2"), ArrayLike(),
    np.array(300), np.array([300]), np.array([[1, 2]]), np.array([[1], [2]]), np.array(["1", "2"]),
    np.array([1j, 2]), np.array([np.nan, 1e300]), np.zeros((0, 2)), np.array([1, 2], "M8[D]"),
    np.ma.array([1, 2], mask=[0, 1]),
]
# fmt: on
TARGETS = [(0, 0), (0, 0, ...), s[0, :2], s[0, :0], ([0, 1], [1, 2]), np.arange(12).reshape(3, 4) < 2]


def pair(dtype, shape=(3, 4)):
    model = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
    return model, blazarr.create_array({}, data=model, chunks=(2,) * len(shape), compressors=None)


def outcome(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except Exception as error:
            return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return type(result), np.shape(result), repr(np.asarray(result).tolist()), {w.category for w in caught}


def assign(array, key, value):
    array[key] = value
    return array[...]


@pytest.mark.parametrize("shape", [(3, 4), (), (0, 4)])
def test_keys(shape):
    for key in KEYS:
        model, array = pair("i4", shape)
        assert outcome(array.__getitem__, key) == outcome(model.__getitem__, key), key
        assert outcome(assign, array, key, 7) == outcome(assign, model, key, 7), key


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4", "c8", "bool", "M8[s]"])
def test_values(dtype):
    original, array = pair(dtype)
    for key in TARGETS:
        for value in VALUES:
            expected = outcome(assign, original.copy(), key, value)
            assert outcome(assign, array, key, value) == expected, (key, value)
            if isinstance(expected, type):
                np.testing.assert_array_equal(array[...], original)
            else:
                array[:2] = original[:2]


@pytest.mark.parametrize("key", [2**63, np.array([2**64 - 1], "u8")])
def test_an_index_beyond_64_signed_bits_is_out_of_bounds_and_never_wraps(key):
    with pytest.raises(IndexError, match="out of bounds"):
        pair("u1")[1][key]


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [("i4", "x"), ("i4", None), ("u1", 300), ("U2", "abc"), (bytes, "text"), (bytes, 5), (str, "\ud800")],
)
def test_one_bad_item_at_the_end_writes_nothing(dtype, bad):
    store = {}
    array = blazarr.create_array(store, shape=(3000,), chunks=(1,), dtype=dtype)
    with pytest.raises((TypeError, ValueError, OverflowError)):
        array[...] = [b"1" if dtype is bytes else 1] * 2999 + [bad]
    assert list(store) == ["zarr.json"]


@pytest.mark.parametrize(
    ("dtype", "fits", "too_long"),
    [
        ("U3", "éé€", "abcd"),
        ("U3", ["a", "abc"], ["a", "abcd"]),
        ("U3", np.array(["a", "abc"], "U9"), np.array(["a", "abcd"], "T")),
        ("U3", np.array([1, 999]), np.array([1, 1000])),
        ("S3", np.array([b"abc"], object), np.array([b"abcd"], object)),
        ("S3", np.bytes_(b"abc"), np.bytes_(b"abcd")),
        ([("n", "u1"), ("s", "S2")], (1, b"ab"), (1, b"abc")),
    ],
)
def test_strings_too_long_for_a_fixed_width_are_refused(dtype, fits, too_long):
    array, model = blazarr.create_array({}, shape=(2,), dtype=dtype), np.empty(2, dtype)
    array[...] = model[...] = fits
    last = too_long[-1] if isinstance(too_long, list | np.ndarray) else too_long
    for key, value in [(..., too_long), (0, last), ([0, 1], too_long)]:
        with pytest.raises(ValueError, match="does not fit"):
            array[key] = value
    np.testing.assert_array_equal(array[...], model)


def from_bits(bits, dtype):
    return np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype)[()]


@pytest.mark.parametrize(
    "layout", [{"chunks": (64,)}, {"chunks": (8,), "shards": (64,)}, {"chunks": (1 << 19,)}]
)
@pytest.mark.parametrize(
    ("dtype", "fill", "other"),
    [
        ("f2", 0.0, -0.0),
        ("f8", -0.0, 0.0),
        ("f4", from_bits(0x7FC00000, "f4"), from_bits(0x7FC00001, "f4")),
        ("f8", from_bits(0x7FF8000000000123, "f8"), np.nan),
        ("f4", np.nan, from_bits(0xFFC00000, "f4")),
        ("c8", 0j, complex(0.0, -0.0)),
        ("c16", 0j, complex(-0.0, 0.0)),
        ("c16", complex(np.nan, 1), complex(np.nan, 2)),
    ],
)
def test_only_chunks_equal_to_the_fill_bit_for_bit_are_left_out(tmp_path, layout, dtype, fill, other):
    length = layout.get("shards", layout["chunks"])[0]
    array = blazarr.create_array(tmp_path, shape=(length,), dtype=dtype, fill_value=fill, **layout)
    values = np.full(length, fill, dtype)
    array[...] = values
    assert files(tmp_path) == ["zarr.json"]
    values[-3] = other
    array[...] = values
    assert blazarr.open_array(tmp_path)[...].tobytes() == values.tobytes()
    array[-3] = fill
    assert files(tmp_path) == ["zarr.json"]
    array.with_config({"write_empty_chunks": True})[...] = fill
    assert files(tmp_path) == ["c/0", "zarr.json"]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((4, 3)), ValueError, "shape"),
        (np.zeros((1, 3, 4)), ValueError, "shape"),
        (read_only(np.zeros((3, 4))), ValueError, "read-only"),
        (np.zeros((3, 4), "i8"), TypeError, "cannot hold"),
        (np.zeros((3, 4), "U1"), TypeError, "cannot hold"),
        ([[0.0] * 4] * 3, TypeError, "NumPy array"),
        (bytearray(96), TypeError, "NumPy array"),
    ],
)
def test_a_bad_out_is_refused_before_anything_is_filled(out, error, message):
    _, array = pair("f8")
    with pytest.raises(error, match=message):
        array.read(..., out=out)
    good = np.zeros(4)
    with pytest.raises(error, match=message):
        array.read_many([1, ...], out=[good, out])
    assert not good.any()


@pytest.mark.parametrize("out", [np.zeros((3, 4)), np.zeros(()), [], [np.zeros(4)], {0: 1, 1: 2}])
def test_out_must_match_the_number_of_selections(out):
    with pytest.raises((ValueError, TypeError), match="out must"):
        pair("f8")[1].read_many([0, 1], out=out)


def test_out_may_be_strided_swapped_or_wider_and_only_it_is_touched():
    model, array = pair("i2")
    for dtype in ["i2", ">i2", "f8"]:
        canvas = np.full((8, 9), -1, dtype)
        expected, out = canvas.copy(), canvas[::-2, 1::3].T
        expected[::-2, 1::3] = model.T
        assert array.read(out=out) is out
        np.testing.assert_array_equal(canvas, expected)


def test_columns_of_pandas_with_missing_values():
    pandas = pytest.importorskip("pandas")
    array, column = blazarr.zeros(3, dtype="i8"), pandas.Series([1, None, 2**53 + 1], dtype="Int64")
    with pytest.raises(ValueError, match=r"missing|NA"):
        array[:] = column
    with pytest.raises(ValueError, match=r"missing|NA"):
        blazarr.array(column, dtype="i8")
    array[:] = column.fillna(0)
    assert array[:].tolist() == [1, 0, 2**53 + 1]
    assert np.isnan(blazarr.array(column, dtype="f4")[1])


@pytest.mark.parametrize("dtype", [str, "U2"])
@pytest.mark.parametrize("kind", ["string", "category", "str"])
def test_columns_of_text_from_pandas(kind, dtype):
    column = pytest.importorskip("pandas").Series(["a", "bc"], dtype=kind)
    array = blazarr.zeros(2, dtype=dtype)
    array[:] = column
    assert array[:].tolist() == ["a", "bc"]


@pytest.mark.parametrize("order", "CF")
def test_the_mask_of_out_is_left_alone(order):
    out = np.ma.array(np.zeros((2, 2), order=order), mask=True)
    blazarr.array([1.0, 2, 3, 4]).read(([[0, 1], [2, 3]],), out=out)
    assert out.mask.all() and out.data.tolist() == [[1, 2], [3, 4]]


def test_a_tiny_fill_value_is_taken_whatever_numpy_is_set_to_raise():
    with np.errstate(all="raise"):
        z = blazarr.create_array(None, shape=2, dtype="f2", fill_value=1e-5)
    assert z[0] == np.float16(1e-5)
