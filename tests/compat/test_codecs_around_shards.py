"""A sharding codec inside another, or with codecs before or after it."""

import itertools

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BytesCodec, GzipCodec, ShardingCodec, TransposeCodec
from blazarr.codecs.chain import Chain
from blazarr.tools import copy
from tests.guarantees.helpers import recorded

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

SHAPE, SHARDS, CHUNKS = (7, 11, 20), (4, 9, 16), (2, 3, 4)
VALUES = np.arange(1, 1 + np.prod(SHAPE), dtype="u2").reshape(SHAPE)
ORDERS = list(itertools.permutations(range(3)))


def transposed(orders, **sharding):
    edges, sharding = CHUNKS, {"codecs": [BytesCodec(), GzipCodec()]} | sharding
    for order in orders:
        edges = tuple(edges[axis] for axis in order)
    return [*(TransposeCodec(order=order) for order in orders), ShardingCodec(chunk_shape=edges, **sharding)]


LAYOUTS = {
    **{f"transposed{order}": transposed([order]) for order in ORDERS},
    "transposed twice": transposed([(1, 2, 0), (0, 2, 1)], index_location="start"),
    "transposed inside too": transposed(
        [(1, 2, 0)],
        codecs=[TransposeCodec(order=(0, 2, 1)), BytesCodec(endian="big"), GzipCodec()],
        index_codecs=[TransposeCodec(order=(3, 0, 2, 1)), BytesCodec()],
    ),
    "nested": [ShardingCodec(chunk_shape=(4, 9, 8), codecs=transposed([]))],
    "transposed and nested": [
        TransposeCodec(order=(2, 0, 1)),
        ShardingCodec(chunk_shape=(8, 4, 9), codecs=[ShardingCodec(chunk_shape=(4, 2, 3))]),
    ],
    "nested and transposed": [ShardingCodec(chunk_shape=(4, 9, 8), codecs=transposed([(2, 0, 1)]))],
}


def create(store, codecs):
    return blazarr.create(SHAPE, chunks=SHARDS, dtype="u2", fill_value=9, store=store, codecs=codecs)


@pytest.mark.parametrize(
    "codecs", [*LAYOUTS.values(), transposed([(1, 2, 0)], codecs=[BytesCodec()])], ids=[*LAYOUTS, "raw"]
)
def test_taking_turns_with_tensorstore(tmp_path, codecs):
    tensorstore = pytest.importorskip("tensorstore")
    ours, model = create(tmp_path, codecs), np.full(SHAPE, 9, "u2")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path)}}
    theirs = tensorstore.open(spec, context=tensorstore.Context({"file_io_sync": False})).result()
    keys = np.s_[1:6, 2:5], np.s_[:, 7, 3:], np.s_[3, 4:, 5], np.s_[2:, :, 8:17], np.s_[:, :, :], np.s_[1:3]
    for turn, (key, writer) in enumerate(zip(keys, itertools.cycle([theirs, ours]))):
        writer[key] = model[key] = VALUES[key] + turn
        np.testing.assert_array_equal(theirs.read().result(), model)
        for each in keys:
            np.testing.assert_array_equal(ours[each], model[each])


def chunks_through(calls):
    """How many of the smallest chunks some calls of a chain were given."""
    return sum(len(batch) for chain, batch, *_ in calls if sorted(chain.shape) == sorted(CHUNKS))


@pytest.mark.parametrize(
    "codecs", [*LAYOUTS.values(), [*transposed([(2, 0, 1)]), GzipCodec()]], ids=[*LAYOUTS, "compressed"]
)
def test_a_read_decodes_only_the_chunks_that_it_touches(tmp_path, codecs):
    array = create(tmp_path, codecs)
    array[...] = VALUES
    numbers = np.ravel_multi_index(np.indices(SHAPE) // np.reshape(CHUNKS, (3, 1, 1, 1)), SHAPE)
    crops = [np.s_[at : at + 2, 2:4, 3 * at : 3 * at + 2] for at in range(4)]
    for keys in [(3, 4, 5)], [np.s_[:, :, 7]], [np.s_[::4, 2:7, ::9]], [([0, 3], [0, 8], [0, 7])], crops:
        with recorded(Chain, "decode_into") as calls:
            found = array.read_many(keys)
        assert chunks_through(calls) == len({n for key in keys for n in np.ravel(numbers[key])})
        for key, values in zip(keys, found, strict=True):
            np.testing.assert_array_equal(values, VALUES[key])


@pytest.mark.parametrize("order", ORDERS)
def test_a_write_to_a_transposed_shard_encodes_only_the_chunks_that_it_touches(tmp_path, order):
    array = create(tmp_path, transposed([order]))
    array[...] = VALUES
    with recorded(Chain, "encode") as calls:
        array[3, 2:4, 5] = 1
    assert chunks_through(calls) == 2


@pytest.mark.parametrize("order", ORDERS)
def test_zarr_python_reads_a_transposed_shard_of_strings(tmp_path, order):
    zarr = pytest.importorskip("zarr", minversion="3.4")
    words, codecs = VALUES.astype(str), transposed([order], codecs=[{"name": "vlen-utf8"}])
    # It holds the inner shape against the shard's own, untransposed.
    ours = blazarr.create(SHAPE, chunks=(12, 12, 12), dtype=str, store=tmp_path, codecs=codecs)
    ours[...] = words
    theirs = zarr.open_array(tmp_path)
    assert theirs[...].tolist() == words.tolist()
    theirs[...] = words[::-1]
    assert ours[1:, 4].tolist() == words[::-1][1:, 4].tolist()


@pytest.mark.parametrize("changes", [{"shards": None}, {"shards": (8, 3, 8)}, {"zarr_format": 2}, {}])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_has_the_same_values(tmp_path, layout, changes):
    source = create(tmp_path / "source", LAYOUTS[layout])
    source[1:, :9] = VALUES[1:, :9]
    if "nested" in layout:
        changes = changes | {"chunks": CHUNKS}
    copy(tmp_path / "source", tmp_path / "copy", **changes)
    expected = np.full(SHAPE, 9, "u2")
    expected[1:, :9] = VALUES[1:, :9]
    np.testing.assert_array_equal(blazarr.open_array(tmp_path / "copy")[...], expected)
