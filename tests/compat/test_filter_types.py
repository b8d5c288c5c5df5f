"""numcodecs filters take a chunk's bytes for the type in their settings, whatever the array holds."""

import numcodecs
import numpy as np
import pytest

import blazarr
import blazarr.tools

VALUES = [1, 2, 700]
BIG_ENDIAN = [
    (">f4", numcodecs.FixedScaleOffset(0, 10, ">f4", "<i2")),
    (">f4", numcodecs.AsType(">f8", ">f4")),
    (">f4", numcodecs.Quantize(2, ">f4")),
    (">f4", numcodecs.BitRound(10)),
    (">i4", numcodecs.Delta(">i4")),
]
formats = pytest.mark.parametrize("zarr_format", [2, 3])
pytestmark = pytest.mark.filterwarnings("ignore:::zarr", "ignore:Numcodecs codecs")


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr", minversion="3.4")


@pytest.mark.parametrize(("dtype", "codec"), BIG_ENDIAN[:3] + BIG_ENDIAN[4:], ids=repr)
def test_big_endian_data_that_zarr_python_filtered_in_v3(zarr, tmp_path, dtype, codec):
    config = codec.get_config()
    spec = {"name": f"numcodecs.{config.pop('id')}", "configuration": config}
    zarr.create_array(tmp_path, data=np.array(VALUES, dtype), filters=[spec])
    assert blazarr.open(tmp_path)[:].tolist() == VALUES


@formats
@pytest.mark.parametrize(("dtype", "codec"), BIG_ENDIAN, ids=repr)
def test_big_endian_data_is_filtered_and_converted(zarr, tmp_path, dtype, codec, zarr_format):
    blazarr.create_array(tmp_path / "a", data=np.array(VALUES, dtype), filters=codec, zarr_format=zarr_format)
    blazarr.tools.copy(tmp_path / "a", tmp_path / "b", zarr_format=5 - zarr_format)
    for path in (tmp_path / "a", tmp_path / "b"):
        assert blazarr.open(path)[:].tolist() == VALUES
        if (zarr_format, codec.codec_id) != (2, "bitround"):  # which numcodecs cannot do
            assert zarr.open(path)[:].tolist() == VALUES


@formats
@pytest.mark.parametrize(
    ("dtype", "codec"),
    [
        ("f4", numcodecs.FixedScaleOffset(0, 10, "f8", "i2")),
        ("i4", numcodecs.Quantize(1, "f4")),
        ("i8", numcodecs.Delta("f8")),
        ("f4", numcodecs.AsType("i2", "i4")),
        ("i8", numcodecs.PackBits()),
        (str, numcodecs.Categorize(["a"], object)),
    ],
    ids=repr,
)
def test_a_filter_for_another_type_is_refused(dtype, codec, zarr_format):
    with pytest.raises(ValueError, match="would store wrong values"):
        blazarr.create_array(None, shape=4, dtype=dtype, filters=codec, zarr_format=zarr_format)


@pytest.mark.parametrize(("dtype", "codec"), [("f8", ("i4",)), ("M8[s]", ("i8", "i4")), ("i4", ("u4",))])
def test_integer_differences_suit_other_types(dtype, codec):
    data = np.array(VALUES).astype(dtype)
    array = blazarr.create_array(None, data=data, filters=numcodecs.Delta(*codec), zarr_format=2)
    np.testing.assert_array_equal(array[:], data)


@formats
def test_a_filter_behind_one_that_changes_the_type_is_accepted(zarr_format):
    data, filters = np.arange(16) > 3, [numcodecs.PackBits(), numcodecs.AsType("u2", "u1")]
    array = blazarr.create_array(None, data=data, filters=filters, zarr_format=zarr_format)
    np.testing.assert_array_equal(array[:], data)


@formats
def test_an_array_of_another_type_inherits_only_what_suits_it(zarr_format):
    model = blazarr.create_array(
        None,
        shape=3,
        dtype="f4",
        fill_value=np.nan,
        filters=numcodecs.Quantize(1, "f4"),
        zarr_format=zarr_format,
    )
    model[:] = VALUES
    converted = blazarr.array(model, dtype="i4")
    assert (converted[:].tolist(), converted.filters, converted.fill_value) == (VALUES, (), 0)
    assert np.isnan(blazarr.empty_like(model, dtype="f8").fill_value)
    assert blazarr.empty_like(model).filters == model.filters
