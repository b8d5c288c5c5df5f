import datetime
import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blazarr.errors import MetadataValidationError
from blazarr.format import dtypes
from blazarr.format.fill import cast_fill, parse_fill, spell_fill
from tests.support.metadata import v2_array, v3_array


def extension(name, **configuration):
    return {"name": name, "configuration": configuration}


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("bool", "?"),
        ({"name": "int32"}, "i4"),
        ("complex_float32", "c8"),
        ("r24", "V3"),
        ("string", "T"),
        ("bytes", "O"),
        ("variable_length_bytes", "O"),
        (extension("fixed_length_utf32", length_bytes=12), "U3"),
        (extension("null_terminated_bytes", length_bytes=3), "S3"),
        (extension("raw_bytes", length_bytes=3), "V3"),
        (extension("numpy.datetime64", unit="μs", scale_factor=10), "M8[10us]"),
        (extension("numpy.timedelta64", unit="generic", scale_factor=1), "m8"),
        (extension("struct", fields=[{"name": "a", "data_type": "int8"}]), [("a", "i1")]),
        (
            extension("structured", fields=[["a", extension("structured", fields=[["b", "float32"]])]]),
            [("a", [("b", "f4")])],
        ),
    ],
)
def test_v3_types(spelling, dtype):
    assert v3_array(data_type=spelling, fill_value=None).dtype == np.dtype(dtype)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        (">u2", ">u2"),
        ("<u1", "u1"),
        ("<b1", "?"),
        (">S1", "S1"),
        (">m8[25ms]", ">m8[25ms]"),
        ([["a", ">i2", [2, 3]], ["b", [["c", "|S2"]]]], [("a", ">i2", (2, 3)), ("b", [("c", "S2")])]),
        ([["a", "|u1"], ["", "|V3"], ["b", "<f4"]], [("a", "u1"), ("f1", "V3"), ("b", "<f4")]),
    ],
)
def test_v2_types(spelling, dtype):
    assert v2_array(dtype=spelling).dtype == np.dtype(dtype)


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("int128", "'int128' is not supported"),
        ("r12", "'r12' is not supported"),
        ("r0", "from 1 byte"),
        (extension("int8", offset=3), "offset.*not supported"),
        (extension("fixed_length_utf32", length_bytes=6), "multiple of 4"),
        (extension("raw_bytes", length_bytes=2**30), "64 MiB"),
        (extension("numpy.datetime64", unit="fortnight"), "invalid unit"),
        (extension("struct", fields=[["a", "string"]]), "fixed size"),
        (extension("struct", fields=[["a", "int8"], ["a", "int8"]]), "more than once"),
    ],
)
def test_v3_types_that_are_refused(spelling, cause):
    with pytest.raises(MetadataValidationError, match=f"data/x.*{cause}"):
        v3_array(data_type=spelling)


@pytest.mark.parametrize(
    "spelling", ["<f16", "i4,f8", "<M8[0s]", "<M8[q]", "|S0", "|O", [["a", "|O"]], [], 4]
)
def test_v2_types_that_are_refused(spelling):
    with pytest.raises(MetadataValidationError, match="data/x.*(data type|field)"):
        v2_array(dtype=spelling)


def test_ml_types_name_the_extra_that_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(MetadataValidationError, match=r"bfloat16.*blazarr\[ml-dtypes\]"):
        v3_array(data_type="bfloat16")


@pytest.mark.parametrize(
    ("dtype", "spelling", "bits"),
    [
        ("?", True, "01"),
        ("?", 0, "00"),
        ("i1", "-3", "fd"),
        ("i1", [5], "05"),
        (">i2", 7.0, "0007"),
        (">u8", 2**64 - 1, "ff" * 8),
        (">u8", str(2**64 - 2), "ff" * 7 + "fe"),
        (">f4", -0.0, "80000000"),
        (">f4", "NaN", "7fc00000"),
        (">f4", float("nan"), "7fc00000"),
        (">f4", "-Infinity", "ff800000"),
        (">f4", "0x7f800001", "7f800001"),
        ("<f4", "0xffc00abc", "bc0ac0ff"),
        (">f4", "1.5", "3fc00000"),
        (">f2", "Infinity", "7c00"),
        (">c8", ["0x7f800001", -0.0], "7f80000180000000"),
        (">c8", {"re": 1, "im": 2}, "3f80000040000000"),
        (">c8", 1, "3f80000000000000"),
        (">M8[s]", "NaT", "8000000000000000"),
        (">M8[s]", 2**63, "8000000000000000"),
        (">M8[D]", "1970-01-03", "0000000000000002"),
        (">m8[s]", -1, "ff" * 8),
        ("S3", "YWI=", "616200"),
        ("S3", "a?", "613f00"),
        ("S3", 0, "000000"),
        (">U2", "é", "000000e900000000"),
        (">U1", 0, "00000000"),
        ("V2", [1, 255], "01ff"),
        ("V2", "Af8=", "01ff"),
        ("u1,>i2", "AQAC", "010002"),
        ("u1,>f4", {"f0": 1, "f1": "0x7f800001"}, "017f800001"),
    ],
)
def test_fill_spellings_give_these_bits(dtype, spelling, bits):
    fill = parse_fill(spelling, np.dtype(dtype))
    assert (fill.shape, fill.dtype, fill.tobytes().hex()) == ((), np.dtype(dtype), bits)


@pytest.mark.parametrize(
    ("dtype", "spelling"),
    [
        ("u1", 256),
        ("u1", -1),
        ("u8", -1),
        ("i8", 2**63),
        ("i4", 10**30),
        ("i4", 0.5),
        ("i4", "NaN"),
        ("?", 2),
        ("f4", "0x7fc0"),
        ("f4", "many"),
        ("c8", [1, 2, 3]),
        ("U1", "ab"),
        ("S1", "YWI="),
        ("V2", [1]),
        ("V1", [256]),
        ("u1,u1", {"other": 1}),
        ("T", [5]),
    ],
)
def test_fills_that_the_type_cannot_hold(dtype, spelling):
    with pytest.raises(ValueError, match="fill_value .* does not suit the data type"):
        parse_fill(spelling, np.dtype(dtype))


@given(
    st.sampled_from(
        [
            "i1",
            "u8",
            "i8",
            "f2",
            "f4",
            "f8",
            "c8",
            "c16",
            "M8[ns]",
            "S4",
            "V3",
            "f4,u1,c8",
            "bfloat16",
            "float8_e4m3fn",
            "float8_e5m2",
        ]
    ),
    st.lists(st.sampled_from([0, 1, 0x7F, 0x80, 0xC0, 0xF0, 0xF8, 0xFF]), min_size=16, max_size=16),
)
def test_every_bit_pattern_survives_v3(name, bits):
    if "float" in name:
        pytest.importorskip("ml_dtypes")
    dtype = dtypes.named(name) or np.dtype(name)
    stored = bytes(bits[: dtype.itemsize])
    fill = cast_fill(np.frombuffer(stored, dtype)[0], dtype)
    text = json.dumps(spell_fill(fill, 3), allow_nan=False)
    assert parse_fill(json.loads(text), dtype).tobytes() == stored


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("i2", np.float32(3), 3),
        ("f4", True, 1),
        ("c8", 1 - 2j, 1 - 2j),
        ("M8[h]", np.datetime64("2020-01-02"), np.datetime64("2020-01-02T00")),
        ("M8[D]", datetime.date(2020, 1, 2), np.datetime64("2020-01-02")),
        ("m8[s]", datetime.timedelta(minutes=1), np.timedelta64(60, "s")),
        ("S4", "YWI=", b"YWI="),
        ("O", b"\0\xff", b"\0\xff"),
        ("T", 0, ""),
        ("T", 1, "1"),
        ("i1,f4", (1, 2.5), np.array((1, 2.5), "i1,f4")[()]),
        ("M8[D]", "2020", np.datetime64("2020-01-01")),
        ("m8[s]", "5", np.timedelta64(5, "s")),
        ("c8", "1+2j", 1 + 2j),
        ("i1,f4", 1, np.ones((), "i1,f4")[()]),
        ("S4,i4", {"f0": b"abcd", "f1": np.int32(1)}, np.array((b"abcd", 1), "S4,i4")[()]),
        ("S4,i4", {"f0": "YWJj"}, np.array((b"abc", 0), "S4,i4")[()]),
        ("f4,?", -9999, np.array((-9999, True), "f4,?")[()]),
        ("(2,2)i1,f4", ([[1, 2], [3, 4]], 0), np.array(([[1, 2], [3, 4]], 0), "(2,2)i1,f4")[()]),
    ],
)
def test_what_users_pass_as_fill(dtype, value, expected):
    assert cast_fill(value, np.dtype(dtype))[()] == expected


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("f2", 1e9), ("f8", 1j), ("i4", np.nan), ("i4", np.arange(2))],
        *[("i1,U1", (1, "ab")), ("i1,i1", (1,)), ("u1,i4", -1), ("f4,i4", np.nan), ("f4,i4", 1.5)],
        *[("(2,)i1,f4", ([1, 1.5], 0)), ("(2,)i1,f4", 1.5)],
        *[("M8[ns]", "9999-12-31"), ("M8[D]", "2020-01-01T12"), ("m8[s]", np.timedelta64(1500, "ms"))],
    ],
)
def test_a_users_fill_is_never_changed_silently(dtype, value):
    with pytest.raises(ValueError, match="does not suit"):
        cast_fill(value, np.dtype(dtype))


def test_v2_null_fill():
    metadata = v2_array(fill_value=None)
    assert metadata.fill_value is None
    assert metadata.fill == 0


@pytest.mark.parametrize(
    ("codec", "kind", "fill"), [("vlen-utf8", "T", ""), ("vlen-bytes", "O", b""), ("json2", "O", 0)]
)
def test_the_filter_gives_a_v2_object_type_its_meaning(codec, kind, fill):
    metadata = v2_array(dtype="|O", filters=[{"id": codec}], fill_value=0)
    assert (metadata.dtype.kind, metadata.fill_value) == (kind, fill)


@pytest.mark.parametrize(
    ("name", "value"), [("float4_e2m1fn", np.nan), ("float4_e2m1fn", 100), ("float8_e4m3fn", 1e9)]
)
def test_a_small_float_refuses_a_fill_beyond_it(name, value):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), name))
    assert float(cast_fill(1.4, dtype)) == pytest.approx(1.4, abs=0.11)
    with pytest.raises(ValueError, match="does not suit.*would become"):
        cast_fill(value, dtype)
