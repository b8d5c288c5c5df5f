"""Small valid metadata documents, for tests to vary."""

from blazarr.format import parse_node

ABSENT = object()
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def _vary(document, changes):
    return {name: value for name, value in (document | changes).items() if value is not ABSENT}


def grid(*chunk_shape):
    return {"name": "regular", "configuration": {"chunk_shape": list(chunk_shape)}}


def v3_document(**changes):
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [6, 8],
        "data_type": "int16",
        "chunk_grid": grid(2, 4),
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0,
        "codecs": [BYTES],
        "attributes": {},
    }
    return _vary(document, changes)


def v2_document(**changes):
    document = {
        "zarr_format": 2,
        "shape": [6, 8],
        "chunks": [2, 4],
        "dtype": "<i2",
        "fill_value": 0,
        "order": "C",
        "filters": None,
        "compressor": None,
    }
    return _vary(document, changes)


def v3_array(**changes):
    return parse_node({"zarr.json": v3_document(**changes)}, "data/x")


def v2_array(**changes):
    return parse_node({".zarray": v2_document(**changes)}, "data/x")
