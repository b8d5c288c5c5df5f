"""A sharding codec inside another, or with codecs before or after it."""

import itertools

import numpy as np
import pytest

import blazarr
from blazarr.codecs import BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec
from blazarr.codecs.chain import Chain
from blazarr.errors import CorruptChunkError
from blazarr.tools import copy
from tests.guarantees.helpers import recorded

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

SHAPE, SHARDS, CHUNKS = (7, 11, 20), (4, 9, 16), (2, 3, 4)
VALUES = np.arange(1, 1 + np.prod(SHAPE), dtype="u2").reshape(SHAPE)
NUMBERS = np.ravel_multi_index(np.indices(SHAPE) // np.reshape(CHUNKS, (3, 1, 1, 1)), SHAPE)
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
# tensorstore refuses these.
WRAPPED = {
    "compressed": [*transposed([(2, 0, 1)]), GzipCodec()],
    "nested and checked": [ShardingCodec(chunk_shape=(4, 9, 8), codecs=[*transposed([]), Crc32cCodec()])],
}
each_layout = pytest.mark.parametrize("codecs", (LAYOUTS | WRAPPED).values(), ids=LAYOUTS | WRAPPED)


def create(store, codecs, **options):
    return blazarr.create(
        SHAPE, chunks=SHARDS, dtype="u2", fill_value=9, store=store, codecs=codecs, **options
    )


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


@each_layout
def test_a_read_decodes_only_the_chunks_that_it_touches(tmp_path, codecs):
    array = create(tmp_path, codecs)
    array[...] = VALUES
    crops = [np.s_[at : at + 2, 2:4, 3 * at : 3 * at + 2] for at in range(4)]
    for keys in [(3, 4, 5)], [np.s_[:, :, 7]], [np.s_[::4, 2:7, ::9]], [([0, 3], [0, 8], [0, 7])], crops:
        with recorded(Chain, "decode_into") as calls:
            found = array.read_many(keys)
        assert chunks_through(calls) == len({n for key in keys for n in np.ravel(NUMBERS[key])})
        for key, values in zip(keys, found, strict=True):
            np.testing.assert_array_equal(values, VALUES[key])


@each_layout
def test_a_write_encodes_only_the_chunks_that_it_touches(tmp_path, codecs):
    array, model = create(tmp_path, codecs), np.full(SHAPE, 9, "u2")
    keys = np.s_[3, 2:4, 5], np.s_[:, :, 7], np.s_[:5, :, 1:], np.s_[::4, 2:7, ::9], ([0, 3], [0, 8], [0, 7])
    for turn, key in enumerate(keys, 10):
        with recorded(Chain, "encode") as calls:
            array[key] = model[key] = VALUES[key] + turn
        assert chunks_through(calls) == len(np.unique(NUMBERS[key]))
        np.testing.assert_array_equal(array[...], model)


@each_layout
@pytest.mark.parametrize("keeps_empty", [False, True])
def test_a_shard_goes_with_its_last_value(tmp_path, codecs, keeps_empty):
    array = create(tmp_path, codecs, config={"write_empty_chunks": keeps_empty})
    array[0, 0, 0] = array[3, 8, 7] = 1
    array[0, 0, 0] = 9
    assert array[3, 8, 7] == 1
    array[3, 8, 7] = 9
    assert (tmp_path / "c/0/0/0").exists() == keeps_empty
    assert (array[...] == 9).all()


@pytest.mark.parametrize("codecs", [LAYOUTS["nested"], *WRAPPED.values()], ids=["nested", *WRAPPED])
def test_a_write_does_not_build_on_a_damaged_chunk(tmp_path, codecs):
    array, path = create(tmp_path, codecs), tmp_path / "c/0/0/0"
    array[...] = VALUES
    path.write_bytes(damaged := bytes(20) + path.read_bytes()[20:])
    with pytest.raises(CorruptChunkError, match="c/0/0/0"):
        array[0, 0, 0] = 1
    assert path.read_bytes() == damaged


def test_zarr_python_reads_nested_strings_that_were_written_in_parts(tmp_path):
    zarr = pytest.importorskip("zarr")
    codecs = [ShardingCodec(chunk_shape=(4, 9, 8), codecs=transposed([], codecs=[{"name": "vlen-utf8"}]))]
    ours = blazarr.create(SHAPE, chunks=SHARDS, dtype=str, fill_value="-", store=tmp_path, codecs=codecs)
    model = np.full(SHAPE, "-", object)
    for key in np.s_[1:5, 2], np.s_[:, 1:4, 3:18], np.s_[2, :, 5]:
        ours[key] = model[key] = VALUES[key].astype(str)
    assert zarr.open_array(tmp_path)[...].tolist() == model.tolist()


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
