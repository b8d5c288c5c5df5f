"""Damaged metadata gives a value or a clear error, never another exception."""

import copy
import json
import random

import pytest

from blazarr.codecs.chain import build_chain
from blazarr.errors import MetadataValidationError, UnknownCodecError
from blazarr.format import ArrayMetadata, dump_json, load_json, parse_node
from tests.support.metadata import BYTES, v2_document, v3_document

pytestmark = pytest.mark.filterwarnings("ignore:JSON has no NaN")

ROUNDS = 800

TIME = {"name": "numpy.datetime64", "configuration": {"unit": "s", "scale_factor": 10}}
TEXT = {"name": "fixed_length_utf32", "configuration": {"length_bytes": 8}}
FIELDS = [
    {"name": "t", "data_type": TIME},
    {"name": "u", "data_type": TEXT},
    {"name": "z", "data_type": "complex64"},
]
BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 2, "blocksize": 0}
SHARDING = {
    "chunk_shape": [1, 2],
    "codecs": [
        {"name": "transpose", "configuration": {"order": [1, 0]}},
        BYTES,
        {"name": "blosc", "configuration": BLOSC},
    ],
    "index_codecs": [BYTES, {"name": "crc32c"}],
    "index_location": "start",
}
SEEDS = {
    "sharded": (
        "zarr.json",
        v3_document(
            codecs=[{"name": "sharding_indexed", "configuration": SHARDING}], dimension_names=["y", "x"]
        ),
    ),
    "float": (
        "zarr.json",
        v3_document(
            data_type="float32",
            fill_value="0x7fc00001",
            codecs=[BYTES, {"name": "zstd", "configuration": {"level": 1, "checksum": True}}],
        ),
    ),
    "record": (
        "zarr.json",
        v3_document(
            data_type={"name": "struct", "configuration": {"fields": FIELDS}},
            fill_value={"t": "NaT", "u": "ab", "z": [1, "NaN"]},
        ),
    ),
    "v2": (
        ".zarray",
        v2_document(
            order="F", filters=[{"id": "delta", "dtype": "<i2"}], compressor={"id": "zlib", "level": 1}
        ),
    ),
    "v2 record": (
        ".zarray",
        v2_document(dtype=[["a", ">i2", [2]], ["b", [["c", "<M8[3s]"]]]], fill_value="A" * 16),
    ),
    "v2 strings": (".zarray", v2_document(dtype="|O", filters=[{"id": "vlen-utf8"}], fill_value="")),
    "group": (
        "zarr.json",
        {
            "node_type": "group",
            "consolidated_metadata": {
                "kind": "inline",
                "metadata": {"a": {"node_type": "group"}, "a/x": v3_document()},
            },
        },
    ),
    "v2 group": (
        ".zmetadata",
        {
            "zarr_consolidated_format": 1,
            "metadata": {".zgroup": {"zarr_format": 2}, "x/.zarray": v2_document(), "x/.zattrs": {"a": 1}},
        },
    ),
}
ODD = [
    *(None, True, -1, 0, 3, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "..", "\ud800", "NaN", "0x", "bfloat16", "r16", "string", "|O"),
    *([], [[]], [None], [2**62, 2**62], {}, {"name": 1}),
]


def slots(value):
    """Every (container, key) in a document."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def mutate_values(document, rng):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2])):
        places = list(slots(document))
        container, key = rng.choice(places)
        donor, donor_key = rng.choice(places)
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.8 else donor[donor_key])
    return json.dumps(document).encode()


def mutate_bytes(document, rng):
    data = bytearray(json.dumps(document).encode())
    start = rng.randrange(len(data))
    data[start : start + rng.randrange(3)] = rng.choice(
        [b"", b"0", b"-", b"[", b'"', b"e9", rng.randbytes(1)]
    )
    return bytes(data)


def use(metadata):
    stored = {name: load_json(dump_json(file), name) for name, file in metadata.documents().items()}
    assert parse_node(stored, "somewhere") == metadata
    if isinstance(metadata, ArrayMetadata):
        assert (metadata.fill.shape, metadata.fill.dtype) == ((), metadata.dtype)
        build_chain(metadata.codecs, metadata.chunk_shape, metadata.dtype, metadata.fill, "somewhere")
    else:
        for member in (metadata.consolidated or {}).values():
            use(member)


@pytest.mark.parametrize("mutate", [mutate_values, mutate_bytes])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_value_or_a_clear_error(seed, mutate):
    name, document = SEEDS[seed]
    use(parse_node({name: document}, "somewhere"))
    rng = random.Random(seed)
    refused = 0
    for _ in range(ROUNDS):
        data = mutate(document, rng)
        try:
            use(parse_node({name: load_json(data, "somewhere")}, "somewhere"))
        except (MetadataValidationError, UnknownCodecError) as error:
            assert "somewhere" in str(error)
            refused += 1
        except Exception as error:
            error.add_note(f"from {data!r}")
            raise
    assert 0 < refused < ROUNDS
