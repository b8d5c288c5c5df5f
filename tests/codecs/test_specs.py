"""The ways of giving a codec, judged by zarr-python."""

import json
import pickle

import numcodecs
import numpy as np
import pytest

import blazarr
from blazarr import codecs
from blazarr.codecs.specs import describe, to_spec, to_specs, to_v2_config
from blazarr.errors import UnknownCodecError, ZarrUserWarning
from tests.support.chains import chain_of, decode, encode, noise

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not", "ignore:Combining a")
U2 = np.dtype("<u2")


def chains(module):
    """The same chains in blazarr's classes or zarr-python's."""
    little, zstd = module.BytesCodec(), module.ZstdCodec(level=3, checksum=True)
    inner = module.ShardingCodec(
        chunk_shape=(2, 2), codecs=[little, module.BloscCodec()], index_location="start"
    )
    return [
        [module.TransposeCodec(order=(1, 0)), module.BytesCodec(endian="big"), module.GzipCodec()],
        [little, module.BloscCodec(), module.Crc32cCodec()],
        [little, module.BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle", typesize=4), zstd],
        [module.ShardingCodec(chunk_shape=(2, 4))],
        [module.ShardingCodec(chunk_shape=(4, 4), codecs=[inner])],
        [module.TransposeCodec(order=(1, 0)), inner, module.ZstdCodec()],
    ]


@pytest.mark.parametrize(("ours", "theirs"), list(zip(chains(codecs), chains(zarr.codecs), strict=True)))
def test_metadata_and_chunks_agree_with_zarr_python(ours, theirs):
    store, values = {}, noise((4, 8))
    values[:2, :4] = 0
    array = zarr.create(store=store, shape=(4, 8), chunks=(4, 8), dtype=U2, codecs=theirs)
    array[:] = values
    specs = to_specs(ours, U2)
    written = json.loads(store["zarr.json"].to_bytes())["codecs"]
    assert [spec.to_dict() for spec in specs] == written
    for other in (theirs, written, map(describe, specs), pickle.loads(pickle.dumps(ours))):
        assert to_specs(other, U2) == specs

    chain = chain_of(specs, (4, 8))
    np.testing.assert_array_equal(decode(chain, store["c/0/0"].to_bytes()), values)
    store["c/0/0"] = type(store["c/0/0"]).from_bytes(encode(chain, values[::-1]))
    np.testing.assert_array_equal(array[:], values[::-1])


BLOSC = {"typesize": 2, "cname": "lz4", "clevel": 5, "shuffle": "shuffle", "blocksize": 0}


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        ("zstd", ("zstd", {"level": 0, "checksum": False})),
        ("endian", ("bytes", {"endian": "little"})),
        (codecs.BytesCodec(endian=None), ("bytes", {"endian": "little"})),
        (numcodecs.Zstd(2), ("zstd", {"level": 2, "checksum": False})),
        (numcodecs.Blosc(shuffle=-1), ("blosc", BLOSC)),
        ({"id": "blosc"}, ("blosc", BLOSC)),
        (
            codecs.BloscCodec(cname=codecs.BloscCname.lz4, shuffle=codecs.BloscShuffle.shuffle),
            ("blosc", BLOSC),
        ),
        (numcodecs.CRC32C(), ("crc32c", {})),
        (numcodecs.Zlib(3), ("numcodecs.zlib", {"level": 3})),
        ({"name": "numcodecs.delta"}, ("numcodecs.delta", {"dtype": "<u2", "astype": "<u2"})),
        ({"name": "numcodecs.shuffle"}, ("numcodecs.shuffle", {"elementsize": 2})),
    ],
    ids=repr,
)
def test_v3_spellings(codec, expected):
    assert to_spec(codec, U2) == expected


def test_zarr_pythons_wrappers_of_numcodecs():
    assert to_spec(zarr.codecs.Delta(), U2) == ("numcodecs.delta", {"dtype": "<u2", "astype": "<u2"})
    assert to_v2_config(zarr.codecs.BZ2(level=2), U2) == {"id": "bz2", "level": 2}


def test_later_codecs_see_the_type_that_a_filter_gives():
    assert to_spec("bytes", np.dtype("u1")) == ("bytes", {})
    _, serializer, blosc = to_specs([numcodecs.AsType("<i4", "u1"), "bytes", "blosc"], np.dtype("u1"))
    assert (serializer.configuration, blosc.configuration["typesize"]) == ({"endian": "little"}, 4)


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        (codecs.ZstdCodec(level=4), {"id": "zstd", "level": 4}),
        (zarr.codecs.GzipCodec(), {"id": "gzip", "level": 5}),
        (codecs.BloscCodec(), {"id": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 1, "blocksize": 0}),
        (numcodecs.Zstd(1, checksum=True), {"id": "zstd", "level": 1, "checksum": True}),
        ("zlib", {"id": "zlib", "level": 1}),
        ({"name": "numcodecs.bz2", "configuration": {"level": 2}}, {"id": "bz2", "level": 2}),
    ],
    ids=repr,
)
def test_v2_spellings(codec, expected):
    assert to_v2_config(codec, U2) == expected


@pytest.mark.parametrize(
    ("codec", "error", "message"),
    [
        (3, TypeError, "not a codec"),
        (codecs.ZstdCodec, TypeError, "must be an instance"),
        ("zfp", UnknownCodecError, "zfp"),
        ({"name": "zstd", "level": 1}, ValueError, "level belongs under 'configuration'"),
        ({"name": "zstd", "configuration": {"levle": 1}}, TypeError, "levle"),
        ({"name": "gzip", "configuration": {"level": 10}}, ValueError, "from 0 to 9"),
        ({"name": "blosc", "configuration": {"shuffle": "yes"}}, ValueError, "noshuffle, shuffle"),
        (numcodecs.Pickle(), ValueError, "runs whatever code"),
    ],
)
@pytest.mark.parametrize("convert", [to_spec, to_v2_config])
def test_bad_codecs(convert, codec, error, message):
    with pytest.raises(error, match=message):
        convert(codec, U2)


def test_a_sharding_codec_from_a_dict_holds_codecs():
    inner = codecs.ShardingCodec(chunk_shape=(1,), codecs=[codecs.BytesCodec(), codecs.GzipCodec(level=2)])
    outer = codecs.ShardingCodec(chunk_shape=(2,), codecs=[inner])
    assert codecs.ShardingCodec.from_dict(outer.to_dict()) == outer
    foreign = codecs.ShardingCodec(chunk_shape=(2,), codecs=[codecs.BytesCodec(), numcodecs.Zlib()]).to_dict()
    assert codecs.ShardingCodec.from_dict(foreign).to_dict() == foreign
    foreign["configuration"]["codecs"] = [{"name": "bytes", "endian": "big"}]
    misplaced = codecs.ShardingCodec.from_dict(foreign)
    with pytest.raises(ValueError, match="endian belongs under 'configuration'"):
        blazarr.create_array({}, shape=4, chunks=4, dtype="i2", serializer=misplaced, compressors=None)


def test_classes_compare_and_show_their_settings():
    assert codecs.ZstdCodec(level=np.int8(1)) == codecs.ZstdCodec.from_dict(
        codecs.ZstdCodec(level=1).to_dict()
    )
    assert codecs.ZstdCodec() != codecs.ZstdCodec(level=1)
    assert codecs.VLenUTF8Codec() != codecs.VLenBytesCodec()
    assert len({codecs.TransposeCodec(order=[1, 0]), codecs.TransposeCodec(order=(1, 0))}) == 1
    assert repr(codecs.ZstdCodec()) == repr(zarr.codecs.ZstdCodec())
    assert codecs.ShardingCodec(chunk_shape=(1,)).index_location is codecs.ShardingCodecIndexLocation.end
    with pytest.warns(ZarrUserWarning, match="does nothing"):
        codecs.ShardingCodec(chunk_shape=(1,), subchunk_write_order="morton")


class Invert(numcodecs.abc.Codec):
    codec_id = "test-invert"

    def encode(self, buf):
        return ~numcodecs.compat.ensure_ndarray(buf)

    def decode(self, buf, out=None):
        return self.encode(buf)


@pytest.fixture
def private_registry(monkeypatch):
    monkeypatch.setattr(numcodecs.registry, "codec_registry", dict(numcodecs.registry.codec_registry))


@pytest.mark.parametrize(
    "names",
    [
        ["numcodecs.test-invert", "bytes"],
        ["numcodecs.test-invert"],
        ["bytes", "numcodecs.test-invert"],
        [("v2_filters", {"filters": [{"id": "test-invert"}]})],
    ],
)
def test_a_registered_codec_can_stand_anywhere(names, private_registry):
    with pytest.raises(UnknownCodecError, match="register_codec"):
        chain_of(names, (2, 3))
    codecs.register_codec(Invert)
    assert to_spec(Invert(), U2) == ("numcodecs.test-invert", {})
    chain, values = chain_of(names, (2, 3)), noise((2, 3))
    assert encode(chain, values) == (~values).tobytes()
    np.testing.assert_array_equal(decode(chain, (~values).tobytes()), values)


class Reusing(Invert):
    codec_id, room = "test-reusing", np.empty(4, "u1")

    def encode(self, buf):
        self.room[:] = np.frombuffer(buf, "u1")
        return self.room

    def decode(self, buf, out=None):
        return buf


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("slot", ["filters", "compressors"])
def test_a_registered_codec_may_reuse_its_buffer(zarr_format, slot, private_registry):
    codecs.register_codec(Reusing)
    options = {"compressors": None, slot: [Reusing()], "zarr_format": zarr_format}
    np.testing.assert_array_equal(blazarr.create_array({}, data=noise(6), chunks=2, **options)[:], noise(6))


def test_a_configuration_that_is_no_dict_is_named():
    with pytest.raises(TypeError, match="'zstd': 'configuration' must be a dict"):
        to_spec({"name": "zstd", "configuration": [1]}, U2)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("slot", ["filters", "compressors"])
def test_a_registered_codec_in_an_array(tmp_path, zarr_format, slot, private_registry):
    codecs.register_codec(Invert)
    options = {"compressors": None, slot: [Invert()]}
    blazarr.create_array(tmp_path, data=noise(6), zarr_format=zarr_format, **options)
    assert (tmp_path / ("0" if zarr_format == 2 else "c/0")).read_bytes() == (~noise(6)).tobytes()
    array = blazarr.open_array(tmp_path)
    assert getattr(array, slot) == (Invert(),)
    np.testing.assert_array_equal(array[:], noise(6))


def test_pickle_under_another_name_is_refused(private_registry):
    codecs.register_codec(numcodecs.Pickle, "harmless")
    with pytest.raises(ValueError, match="runs whatever code"):
        chain_of(["bytes", "numcodecs.harmless"], (1,))


def test_codecs_work_once_numcodecs_has_dropped_pickle(monkeypatch):
    monkeypatch.delattr(numcodecs, "Pickle")
    array = blazarr.create_array({}, shape=6, dtype=U2, zarr_format=2, compressors=numcodecs.BZ2())
    array[:] = noise(6)
    np.testing.assert_array_equal(array[:], noise(6))


def test_only_codec_classes_can_be_registered():
    with pytest.raises(TypeError, match="lacks encode"):
        codecs.register_codec(dict)
