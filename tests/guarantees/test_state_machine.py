import shutil
import tempfile

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import blazarr
from tests.guarantees.helpers import strays
from tests.support.layouts import keys, layouts, random_values

seeds = st.integers(0, 1000)


class ArrayAgainstNumPy(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()

    def teardown(self):
        shutil.rmtree(self.folder)

    @initialize(layout=layouts(min_dims=1).filter(lambda layout: np.prod(layout["shape"]) < 300))
    def create(self, layout):
        self.array = self.stale = blazarr.create_array(self.folder, **layout)
        self.model = np.full(layout["shape"], layout["fill_value"], layout["dtype"])

    def values(self, seed, shape):
        return random_values(seed, shape, self.model.dtype)

    @rule(data=st.data(), seed=seeds)
    def write(self, data, seed):
        key = data.draw(keys(self.model.shape))
        self.array[key] = self.model[key] = self.values(seed, np.shape(self.model[key]))

    @rule(seed=seeds)
    def write_through_an_older_handle(self, seed):
        shape = tuple(map(min, self.stale.shape, self.model.shape))
        key = tuple(map(slice, shape))
        self.stale[key] = self.model[key] = self.values(seed, shape)

    @rule(data=st.data())
    def resize(self, data):
        shape = [
            data.draw(st.integers(max(n - 5, 0), min(n + 3, 9) if n < 9 else n)) for n in self.model.shape
        ]
        resized = np.full(shape, self.array.fill_value, self.model.dtype)
        common = tuple(map(slice, map(min, shape, self.model.shape)))
        resized[common] = self.model[common]
        self.array.resize(shape)
        self.model = resized

    @precondition(lambda self: self.model.size < 600)
    @rule(axis=st.integers(0, 3), count=st.integers(0, 4), seed=seeds)
    def append(self, axis, count, seed):
        axis %= self.model.ndim
        new = self.values(seed, (*self.model.shape[:axis], count, *self.model.shape[axis + 1 :]))
        self.model = np.concatenate([self.model, new], axis)
        assert self.array.append(new, axis) == self.model.shape

    @precondition(lambda self: 0 not in self.model.shape[1:] and self.model.size < 600)
    @rule(counts=st.lists(st.integers(0, 3), max_size=3), flush=st.booleans(), seed=seeds)
    def stream(self, counts, flush, seed):
        with self.array.writer() as writer:
            for count in counts:
                new = self.values(seed, (count, *self.model.shape[1:]))
                self.model = np.concatenate([self.model, new])
                writer.append(new)
                if flush:
                    writer.flush()

    @rule(cache=st.sampled_from([0, 1 << 20]), empty=st.booleans())
    def reopen(self, cache, empty):
        config = {"chunk_cache_bytes": cache, "write_empty_chunks": empty}
        self.stale, self.array = self.array, blazarr.open_array(self.folder, config=config)

    @invariant()
    def agrees(self):
        np.testing.assert_array_equal(self.array[...], self.model, strict=True)
        assert strays(self.folder) == []


TestArrayAgainstNumPy = ArrayAgainstNumPy.TestCase
TestArrayAgainstNumPy.settings = settings(max_examples=30, stateful_step_count=15)
