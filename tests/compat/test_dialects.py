"""Arrays spelled as netCDF-C, GDAL and zarr-python 2 spell them, built by hand."""

import json
import lzma
import zlib

import numcodecs
import numpy as np
import pytest

import blazarr
from tests.support.metadata import v2_document
from tests.support.samples import assert_identical, sample


def stored(folder, chunk=None, attributes=None, **fields):
    """A 2 by 4 array of one chunk."""
    (folder / ".zarray").write_text(json.dumps(v2_document(shape=[2, 4], **fields)))
    (folder / ".zattrs").write_text(json.dumps(attributes or {}))
    if chunk is not None:
        (folder / "0.0").write_bytes(chunk)
    return blazarr.open_array(folder, mode="r+")


@pytest.mark.parametrize(("size", "dtype", "step"), [(0, "<f4", 4), ("0", ">i2", 2), (0, "|S128", 8)])
def test_netcdf_shuffles_by_the_size_of_its_c_type(tmp_path, size, dtype, step):
    values = sample(dtype, (2, 4))
    shuffled = values.view("u1").reshape(-1, step).T.tobytes()
    filters = [{"id": "shuffle", "elementsize": size}]
    array = stored(
        tmp_path,
        zlib.compress(shuffled),
        dtype=dtype,
        filters=filters,
        compressor={"id": "zlib", "level": "2"},
    )
    assert_identical(array[...], values)
    array[...] = values
    assert zlib.decompress((tmp_path / "0.0").read_bytes()) == shuffled


def test_a_shuffle_of_no_size_is_written_so_that_all_readers_agree(tmp_path):
    array = blazarr.create_array(tmp_path, shape=4, dtype="i4", zarr_format=2, filters=numcodecs.Shuffle(0))
    assert array.metadata.to_dict()["filters"] == [{"id": "shuffle", "elementsize": 4}]


def test_netcdf_writes_a_string_fill_as_text(tmp_path):
    assert (
        stored(tmp_path, dtype="|S8", fill_value="none", attributes={"_FillValue": "none"})[0, 0] == b"none"
    )
    assert stored(tmp_path, dtype="|S8", fill_value="none")[0, 0] == b"\x9e\x89\xde"


@pytest.mark.parametrize(("dtype", "spelled"), [(">S1", 0), (">S1", 9), ("|S128", "none")])
def test_netcdfs_fill_outlasts_its_attribute(tmp_path, dtype, spelled):
    document = {"zarr_format": 2, "shape": [2], "dtype": dtype, "chunks": [2], "fill_value": spelled}
    (tmp_path / ".zarray").write_text(
        json.dumps(document | {"order": "C", "compressor": None, "filters": None})
    )
    (tmp_path / ".zattrs").write_text(json.dumps({"_FillValue": spelled}))
    array = blazarr.open_array(tmp_path).resize(3)
    array.attrs.clear()
    assert array[2] == blazarr.open_array(tmp_path)[2] == str(spelled).encode()


def test_the_largest_integer_after_passing_through_a_float_is_refused(tmp_path):
    with pytest.raises(blazarr.errors.MetadataValidationError, match="out of range"):
        stored(tmp_path, dtype="<u8", fill_value=float(2**64 - 1))


@pytest.mark.parametrize(("fill", "spelled", "separator"), [(b"N/A", "Ti9B", "."), (b"NA", "TkE=", "/")])
def test_xarrays_base64_is_not_taken_for_netcdfs_text(fill, spelled, separator):
    options = {"zarr_format": 2, "attributes": {"_FillValue": spelled}, "dimension_separator": separator}
    assert blazarr.full(2, fill, dtype="S8", **options)[0] == fill


@pytest.mark.parametrize("spelling", ["<m8[generic]", "<m8[2generic]"])
def test_zarr_python_spells_out_the_generic_unit(tmp_path, spelling):
    array = stored(tmp_path, np.arange(8, dtype="<i8").tobytes(), dtype=spelling, compressor=None)
    assert array.dtype.kind == "m" and array[1].view("i8").tolist() == [4, 5, 6, 7]


def test_gdal_adds_a_delta_step_to_lzma(tmp_path):
    values = sample("<i2", (2, 4))
    steps = [{"id": lzma.FILTER_DELTA, "dist": 1}, {"id": lzma.FILTER_LZMA2, "preset": 6}]
    compressor = {"id": "lzma", "preset": 6, "delta": 1}
    assert_identical(
        stored(tmp_path, lzma.compress(values.tobytes(), filters=steps), compressor=compressor)[...], values
    )


@pytest.mark.parametrize("fill_value", [0, None])
def test_absent_v2_strings_are_empty(tmp_path, fill_value):
    array = stored(tmp_path, dtype="|O", filters=[{"id": "vlen-utf8"}], fill_value=fill_value)
    assert array[...].tolist() == [[""] * 4] * 2


def test_a_netcdf_char_array_that_calls_itself_unicode_is_refused(tmp_path):
    with pytest.raises(blazarr.errors.CorruptChunkError, match="0.0"):
        np.asarray(stored(tmp_path, b"abcdefgh", dtype="<U1", fill_value=""))


@pytest.mark.parametrize("codecs", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_pickle_is_refused_with_the_error_of_zarr_python(tmp_path, codecs):
    with pytest.raises(blazarr.errors.PickleCodecDisabledError, match=f"{tmp_path.name}.*runs whatever code"):
        stored(tmp_path, **codecs)


def test_zarr_python_3_0_gave_bytes_no_width(tmp_path):
    chunk = numcodecs.VLenBytes().encode(np.array([b"", b"abc"] * 4, object))
    array = stored(tmp_path, chunk, dtype="|S0", filters=[{"id": "vlen-bytes"}], fill_value="YWI=")
    assert array.resize((3, 2))[...].tolist() == [[b"", b"abc"], [b"", b"abc"], [b"ab", b"ab"]]


@pytest.mark.parametrize(("fill_value", "text"), [(float("nan"), "nan"), (-1, "-1")])
def test_a_number_as_the_fill_of_strings_reads_as_in_zarr_python(tmp_path, fill_value, text):
    assert stored(tmp_path, dtype="|O", filters=[{"id": "vlen-utf8"}], fill_value=fill_value)[0, 0] == text


@pytest.mark.parametrize("shuffle", ["NONE", "BYTE", "BIT"])
def test_a_blosc_shuffle_given_by_name(tmp_path, shuffle):
    values = sample("<i2", (2, 4))
    compressor = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": shuffle}
    assert_identical(stored(tmp_path, numcodecs.Blosc().encode(values), compressor=compressor)[...], values)
