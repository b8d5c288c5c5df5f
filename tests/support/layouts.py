"""Hypothesis strategies for arrays' layouts and for NumPy's keys."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

DTYPES = ["u1", "i2", "f4", "f8", "c16", "bool"]
COMPRESSORS = [
    [],
    [{"name": "zstd", "configuration": {"level": 1, "checksum": False}}],
    [{"name": "zstd", "configuration": {"level": 1, "checksum": True}}],
    [{"name": "gzip", "configuration": {"level": 1}}],
    [
        {
            "name": "blosc",
            "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "blocksize": 128},
        }
    ],
    [{"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "blocksize": 128}}],
    [{"name": "crc32c"}],
]


@st.composite
def layouts(draw, min_dims=0, min_side=0):
    """Keywords for `create_array`."""
    shape = draw(hnp.array_shapes(min_dims=min_dims, max_dims=4, min_side=min_side, max_side=11))
    chunks = tuple(draw(st.integers(1, 7)) for _ in shape)
    layout = {
        "shape": shape,
        "dtype": draw(st.sampled_from(DTYPES)),
        "chunks": chunks,
        "compressors": draw(st.sampled_from(COMPRESSORS)),
        "fill_value": draw(st.sampled_from([0, 1])),
        "serializer": {
            "name": "bytes",
            "configuration": {"endian": draw(st.sampled_from(["little", "big"]))},
        },
    }
    if shape and draw(st.booleans()):
        layout["filters"] = [
            {"name": "transpose", "configuration": {"order": draw(st.permutations(range(len(shape))))}}
        ]
    if shape and draw(st.booleans()):
        layout["shards"] = {
            "shape": tuple(edge * draw(st.integers(1, 3)) for edge in chunks),
            "index_location": draw(st.sampled_from(["start", "end"])),
        }
    if shape and draw(st.integers(0, 3)) == 0:
        layout |= draw(_as_shards(layout))
    return layout


@st.composite
def _as_shards(draw, layout):
    """Keywords that make each chunk a shard, so that the layout's shards and codecs are around it."""
    edges = layout["chunks"]
    for transpose in layout.get("filters", ()):
        edges = [edges[axis] for axis in transpose["configuration"]["order"]]
    inner = [draw(st.sampled_from([n for n in range(1, edge + 1) if edge % n == 0])) for edge in edges]
    sharding = {"chunk_shape": inner, "codecs": [layout["serializer"], *layout["compressors"]]}
    return {
        "serializer": {"name": "sharding_indexed", "configuration": sharding},
        "compressors": draw(st.just([]) | st.sampled_from(COMPRESSORS)),
    }


def _indices(length, shape):
    return hnp.arrays(np.intp, shape, elements=st.integers(-length, length - 1), fill=st.nothing())


@st.composite
def _open_meshes(draw, shape):
    """Lists as `np.ix_` shapes them, some of which are ranges, among integers and slices."""
    key = [
        draw(
            _indices(n, st.integers(0, 6))
            | st.slices(n).map(np.arange(n).__getitem__)
            | st.slices(n)
            | st.just(0)
        )
        for n in shape
    ]
    places = [place for place, item in enumerate(key) if isinstance(item, np.ndarray)]
    for after, place in enumerate(reversed(places)):
        before = draw(st.sampled_from([0, len(places) - 1 - after]))
        key[place] = key[place].reshape((1,) * before + key[place].shape + (1,) * after)
    return tuple(key)


@st.composite
def advanced_keys(draw, shape):
    """Integer arrays and masks among integers, slices and None."""
    key, axis = [], 0
    if shape and draw(st.integers(0, 3)) == 0:
        before = draw(st.integers(0, len(shape) - 1))
        covered = draw(st.integers(1, len(shape) - before))
        mask = draw(hnp.arrays(bool, shape[before : before + covered]))
        return (*(draw(st.slices(length)) for length in shape[:before]), mask)
    if all(shape) and draw(st.integers(0, 3)) == 0:
        return draw(_open_meshes(shape))
    common = draw(hnp.array_shapes(max_dims=2, max_side=5))
    while axis < len(shape):
        length, kind = shape[axis], draw(st.sampled_from(["array", "array", "slice", "int", "none", "true"]))
        if kind in ("none", "true"):
            key.append(None if kind == "none" else True)
            continue
        if kind == "slice" or length == 0:
            key.append(draw(st.slices(length)))
        elif kind == "int":
            key.append(draw(st.integers(-length, length - 1)))
        else:
            own = tuple(draw(st.sampled_from([side, 1])) for side in common)
            key.append(draw(_indices(length, own)))
        axis += 1
    if draw(st.booleans()):
        key.insert(draw(st.integers(0, len(key))), ...)
    return tuple(key)


def keys(shape):
    return hnp.basic_indices(shape, allow_newaxis=True) | advanced_keys(shape)


@st.composite
def orthogonal_keys(draw, shape):
    """A key for `oindex`, for an array with no empty axis."""
    return tuple(
        draw(st.slices(n) | _indices(n, st.integers(0, 12)) | hnp.arrays(bool, n) | st.integers(0, n - 1))
        for n in shape
    )


def mesh(key, shape):
    """The NumPy key that selects what an orthogonal key does, and the shape of the orthogonal result."""
    picked = [np.arange(length)[item] for item, length in zip(key, shape, strict=True)]
    return np.ix_(*map(np.atleast_1d, picked)), tuple(each.size for each in picked if each.ndim)


def random_values(seed, shape, dtype):
    """Values among which runs of 0 and 1, the usual fill values, are common."""
    generator = np.random.default_rng(seed)
    return generator.integers(0, generator.choice([1, 2, 100]), shape).astype(dtype)
