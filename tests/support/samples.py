"""Seeded values of any data type, and an exact comparison."""

import math

import numpy as np

WORDS = ["", "a", "né", "日本", "x y"]


def sample(dtype, shape, seed=0):
    """`dtype` may be `str` or `bytes`, for the variable-length types."""
    rng = np.random.default_rng(seed)
    if dtype is bytes:
        items = [rng.bytes(rng.integers(4)) for _ in range(math.prod(shape))]
        return np.array(items, object).reshape(shape)
    dtype = np.dtype("T" if dtype is str else dtype)
    if dtype.names:
        values = np.zeros(shape, dtype)
        for number, name in enumerate(dtype.names):
            values[name] = sample(dtype[name].base, shape + dtype[name].shape, seed + number)
        return values
    if dtype.kind in "TU":
        return np.asarray(rng.choice(WORDS, shape)).astype(dtype)
    if dtype.kind in "iumMS" or dtype.type is np.void:
        return np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape).copy()
    numbers = rng.integers(-7, 8, (2, *shape))
    if dtype.kind == "c":
        return np.asarray(numbers[0] / 4 + 1j * numbers[1]).astype(dtype)
    return np.asarray(numbers[0] > 0 if dtype.kind == "b" else numbers[0] / 4).astype(dtype)


def assert_identical(found, expected):
    """The same shape, type and bits, byte order aside."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    if expected.dtype.kind in "OT":
        assert found.tolist() == expected.tolist()
    else:
        assert np.can_cast(found.dtype, expected.dtype, "equiv"), f"{found.dtype} is not {expected.dtype}"
        assert found.astype(expected.dtype).tobytes() == expected.tobytes()
