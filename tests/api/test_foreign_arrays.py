"""Objects of other array libraries as data, fill values and outputs, judged by NumPy."""

from decimal import Decimal
from enum import Enum
from fractions import Fraction

import numpy as np
import pytest

import blazarr


class Packed:
    """As netCDF4's variables and nibabel's images: it states the stored type, and gives unpacked values."""

    dtype, shape = np.dtype("i2"), (3,)

    def __init__(self, values):
        self.values = values

    def __getitem__(self, key):
        return self.values[key]


@pytest.mark.parametrize("values", [np.array([0.01, 0.25, 101325]), np.array([1, 2, 50000], "u2")])
@pytest.mark.parametrize("make", [blazarr.array, lambda data: blazarr.from_array({}, data=data)])
def test_a_source_is_stored_in_the_type_that_it_gives(make, values):
    np.testing.assert_array_equal(make(Packed(values))[:], values, strict=True)


def test_a_model_is_not_read():
    assert blazarr.zeros_like(Packed(None)).dtype == "i2"
    assert blazarr.from_array({}, data=Packed(None), write_data=False).dtype == "i2"


def test_a_scalar_that_was_never_written_keeps_its_type():
    source = Packed({...: np.ma.masked})
    source.shape = ()
    assert blazarr.array(source).dtype == "i2"


def test_a_dask_array_is_computed_once():
    da, calls = pytest.importorskip("dask.array"), []
    data = da.arange(4, chunks=4).map_blocks(lambda block: calls.append(1) or block, meta=np.arange(0))
    assert (blazarr.from_array({}, data=data)[:].tolist(), calls) == ([0, 1, 2, 3], [1])


def test_a_series_is_not_sliced_by_label():
    class ByLabel(pytest.importorskip("pandas").Series):
        """As pandas 2 treats an index of floats."""

        def __getitem__(self, key):
            return self.loc[key]

    assert blazarr.array(ByLabel([1, 2, 3, 4], index=[3.0, 10.0, 20.0, 30.0]))[:].tolist() == [1, 2, 3, 4]


def test_any_whole_number_is_a_fill_value_for_integers():
    least = pytest.importorskip("xarray").DataArray([3, 5]).min()
    for value in (least, Decimal(3), Fraction(6, 2)):
        assert blazarr.full(2, value, dtype="i4")[:].tolist() == [3, 3]
    for value in (least / 2, Decimal("NaN"), Fraction(1, 2)):
        with pytest.raises(ValueError, match="not a whole number"):
            blazarr.full(2, value, dtype="i4")


def test_a_fill_value_is_kept_as_assignment_would_keep_it():
    pd, label = pytest.importorskip("pandas"), Enum("Label", {"NONE": "none"}, type=str).NONE
    for value, dtype, expected in [
        (label, "U4", "none"),
        (label, "T", "none"),
        (pd.Timedelta(1, "ns"), "m8[ns]", 1),
        (pd.Timestamp.min, "M8[ns]", 1 - 2**63),
        (pd.NaT, "M8[ns]", None),
        (pd.NaT, "m8[s]", None),
    ]:
        assert blazarr.full(1, value, dtype=dtype)[:].tolist() == [expected]


def test_an_output_is_filled_however_its_class_indexes():
    class Copying(np.ndarray):
        def __getitem__(self, key):
            return super().__getitem__(key).copy()

    out = np.zeros((2, 2), int).view(Copying)
    blazarr.array(np.arange(9), chunks=4).read_many([np.s_[1:3], [8, 5]], out=out)
    assert out.tolist() == [[1, 2], [8, 5]]
