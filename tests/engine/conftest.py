import pytest

from blazarr import buffers
from blazarr.engine import grid, placement, shard_sources, tuning
from blazarr.indexing import masks
from blazarr.storage import ring

# Sizes under which small arrays take the routes that are meant for large ones.
ROUTES = {
    "default": {},
    "small batches on threads": {
        "STEP_BYTES": 256,
        "QUICK_STEP_BYTES": 256,
        "STEPS_IN_BATCH": 6,
        "OBJECTS_AT_ONCE": 3,
        "SMALL_COPY_BYTES": 8,
        "RAW_SLAB_BYTES": 256,
        "LEAST_SHARE_BYTES": 1,
        "LEAST_QUICK_SHARE_BYTES": 1,
        "LEAST_ABSENT_SHARE_BYTES": 1,
        "LEAST_RAW_SHARE_BYTES": 1,
    },
    "slabs": {
        "STEP_BYTES": 1,
        "QUICK_STEP_BYTES": 1,
        "SLAB_BYTES": 48,
        "RAW_SLAB_BYTES": 48,
        "REMOTE_SLAB_BYTES": 64,
        "REQUEST_BYTES": 100,
        "WHOLE_SHARD_BYTES": 200,
        "LARGE_CHUNK_BYTES": 48,
        "LARGEST_WHOLE_BYTES": 64,
        "UNCOPIED_BYTES": 96,
        "BAND_SLAB_BYTES": 12,
        "SMALL_COPY_BYTES": 8,
        "STRETCH_COST_BYTES": 2,
        "WORTH_STRETCHES_BYTES": 1,
        "AHEAD_OF_TURN_BYTES": 40,
        "LEAST_SHARE_BYTES": 1,
        "LEAST_QUICK_SHARE_BYTES": 1,
        "LEAST_ABSENT_SHARE_BYTES": 1,
        "LEAST_RAW_SHARE_BYTES": 1,
    },
    "stretches": {
        "RAW_SLAB_BYTES": 64,
        "STRETCH_COST_BYTES": 1,
        "WORTH_STRETCHES_BYTES": 1,
        "OPENING_COST_BYTES": 0,
        "LEAST_RAW_SHARE_BYTES": 1,
    },
    "skipping": {
        "WORTH_SKIPPING_BYTES": 1,
        "WORTH_SKIPPING_LOCAL_RAW_BYTES": 1,
        "RUN_COST_BYTES": 1,
    },
    "shortcuts within batches": {
        "WORTH_SKIPPING_IN_BATCH_BYTES": 1,
        "LEAST_FILES": 2,
        "LEAST_RANGES": 2,
        "FEW_CHUNKS": 1,
        "INDEXES_AT_ONCE_BYTES": 200,
    },
}
# On every route but the default.
DENSE_MASKS = {"FEW_POINTS": 0, "SPARSE": 3, "FEW_IN_ROW": 1}
BESIDE_TUNING = buffers, grid, masks, placement, ring, shard_sources


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    sizes = ROUTES[request.param]
    for name, value in (sizes and DENSE_MASKS | sizes).items():
        owners = [each for each in BESIDE_TUNING if hasattr(each, name)]
        for module in owners or [tuning]:
            monkeypatch.setattr(module, name, value)
