"""Small programs, each run under blazarr and under zarr-python: results and stored metadata must agree."""

import json

import numpy as np
import pytest

import blazarr

zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore")

DATA = np.arange(120, dtype="i4").reshape(10, 12)
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def facts(z):
    names = (
        "shape ndim size nbytes dtype chunks shards order path name basename read_only nchunks cdata_shape"
    )
    counts = len(z.filters), len(z.compressors), z.serializer is None
    return [getattr(z, name) for name in names.split()], counts, z.fill_value, dict(z.attrs), z[...]


def failure(call):
    with pytest.raises(Exception) as caught:
        call()
    return type(caught.value).__name__


@program
def create_array_defaults(lib, path, v):
    return facts(lib.create_array(path, shape=(1000, 1000), dtype="f4", zarr_format=v))


@program
def create_array_from_data(lib, path, v):
    z = lib.create_array(path, name="a/b", data=DATA, chunks=[4, 5], attributes={"k": [1]}, zarr_format=v)
    return facts(z), z.nchunks_initialized


@program
def create_array_without_writing(lib, path, v):
    return facts(lib.create_array(path, data=DATA, write_data=False, fill_value=3, zarr_format=v))


@program
def sharded(lib, path, v):
    z = lib.create_array(
        path, shape=(10, 12), dtype="i4", chunks=(2, 3), shards=(4, 6), dimension_names=["y", "x"]
    )
    z[:4] = DATA[:4]
    return facts(z), z.nchunks_initialized, z.blocks[0, 1]


@program
def older_creators(lib, path, v):
    options = {"store": path, "zarr_format": v, "chunks": (2, 2)}
    return [
        facts(lib.zeros((3, 4), path="zeros", **options)),
        facts(lib.ones((3, 4), path="ones", dtype="u1", **options)),
        facts(lib.full((3, 4), 2.5, path="full", **options)),
        facts(lib.array(DATA, path="array", **options)),
        facts(lib.array([[1, 2]], path="list", dtype="f4", **options)),
        facts(lib.create((3, 4), path="create", dtype="i2", fill_value=7, **options)),
    ]


@program
def creators_like_another(lib, path, v):
    model = lib.create_array({}, shape=(6, 6), dtype="i2", chunks=(2, 3), fill_value=5, zarr_format=v)
    return [
        facts(lib.zeros_like(model, store=path, path="zeros", zarr_format=v)),
        facts(lib.ones_like(DATA, store=path, path="ones", zarr_format=v)),
        facts(lib.full_like(DATA, store=path, path="full", fill_value=9, zarr_format=v)),
        facts(lib.open_like(DATA, "opened", store=path, mode="a", zarr_format=v)),
    ]


@program
def from_array_keeps_the_layout(lib, path, v):
    extra = {"shards": (4, 6), "dimension_names": ["y", "x"]} if v == 3 else {"order": "F"}
    source = lib.create_array({}, data=DATA, chunks=(2, 3), compressors=None, zarr_format=v, **extra)
    return facts(lib.from_array(path, data=source)), facts(lib.array(source, store={}))


@program
def v2_fortran_results(lib, path, v):
    z = lib.create_array(path, data=DATA, order="F", zarr_format=2)
    return facts(z), lib.open(path)[:].flags.f_contiguous, z.compressors[0].codec_id


@program
def open_modes(lib, path, v):
    z = lib.open(path, mode="w", shape=(4,), chunks=(2,), dtype="i4", fill_value=0, zarr_format=v)
    z[:] = 3
    seen = [facts(lib.open(path, mode=mode)) for mode in ("r", "r+", "a")]
    seen += [facts(lib.open_array(path, mode="a", shape=(9,), dtype="f8")), facts(lib.open_array(path))]
    seen.append(failure(lambda: lib.open(path, mode="w-", shape=(4,), dtype="i4")))
    return seen, facts(lib.open(path, mode="w", shape=(2,), dtype="u1", fill_value=0, zarr_format=v))


@program
def refusals(lib, path, v):
    lib.create_array(path, name="a", shape=(2,), dtype="i4", zarr_format=v)
    calls = [
        lambda: lib.create_array(path, name="a", shape=(2,), dtype="i4", zarr_format=v),
        lambda: lib.create_array(path, shape=(2,), dtype="i4", zarr_format=v),
        lambda: lib.create_group(path, zarr_format=v),
        lambda: lib.open_array(path, path="absent", mode="r"),
        lambda: lib.open_group(path, path="absent", mode="r"),
        lambda: lib.open_group(path)["absent"],
        lambda: lib.open_consolidated(path),
        lambda: lib.create_array({}, data=DATA, shape=(1,)),
        lambda: lib.create_array({}, shape=(1,)),
        lambda: lib.create_array({}, shape=(1,), dtype="i4", colour="red"),
        lambda: lib.open_group(path).require_array("a", shape=(3,), dtype="i4"),
        lambda: lib.open_group(path).require_array("a", shape=(2,), dtype="i8", exact=True),
        lambda: lib.open_group(path).require_group("a"),
        lambda: lib.open_array(path, path="a").append(DATA),
        lambda: lib.save(path),
    ]
    return list(map(failure, calls))


@program
def selections(lib, path, v):
    z = lib.create_array(path, data=DATA, chunks=(4, 5), zarr_format=v)
    mask = DATA % 7 == 0
    z.oindex[[1, 8], [0, 11]] = [[-1, -2], [-3, -4]]
    z.vindex[[2, 3], [4, 5]] = [-5, -6]
    z.blocks[2, 2] = -7
    z.set_mask_selection(mask, -8)
    z.set_coordinate_selection(([0], [1]), [-9])
    z.set_orthogonal_selection(([5], slice(0, 2)), [[-10, -11]])
    z.set_block_selection((1, 2), -12)
    z.set_basic_selection((9, slice(0, 3)), -13)
    return [
        z[...],
        z.oindex[[3, 1], 2:9:3],
        z.vindex[mask],
        z.blocks[1:, 0],
        z.get_basic_selection((1, slice(None))),
        z.get_orthogonal_selection((mask[:, 0], [1])),
        z.get_coordinate_selection(([1, 2], [3, 4])),
        z.get_mask_selection(mask),
        z.get_block_selection((0, 1)),
        np.asarray(z, dtype="f4"),
    ]


@program
def resize_and_append(lib, path, v):
    z = lib.create_array(path, data=DATA, chunks=(4, 5), zarr_format=v)
    shapes = [z.append(DATA[:3]), z.append(np.ones((13, 2), "i4"), axis=1)]
    z.resize((8, 20))
    return shapes, facts(z), facts(lib.open(path)), z.nchunks_initialized


@program
def attributes(lib, path, v):
    z = lib.create_array(path, name="a", shape=(1,), dtype="i4", zarr_format=v)
    seen = []
    for node in (z, lib.open_group(path)):
        node.attrs["a"] = 1
        node.attrs.update({"b": [1, 2]}, c=None)
        del node.attrs["a"]
        seen.append((node.attrs.asdict(), node.attrs.pop("c"), len(node.attrs), "b" in node.attrs))
        node.attrs.put({"only": "é"})
        seen.append(dict(node.update_attributes({"more": {"x": 1}}).attrs))
    return seen


@program
def groups(lib, path, v):
    root = lib.open_group(path, mode="w", zarr_format=v, attributes={"top": 1})
    root.create_group("g", attributes={"k": 2}).create_array("x", shape=(3,), dtype="u2")
    root.require_groups("g", "h/i")
    root.require_array("r", shape=(2, 2), dtype="f4")
    root.zeros(name="z", shape=(2,), dtype="i1", zarr_format=v)
    root["set"] = DATA
    root.create_group("doomed/child")
    del root["doomed"]
    return [
        sorted(root),
        sorted(root.array_keys()),
        sorted(root.group_keys()),
        sorted((name, node.name) for name, node in root.members(max_depth=None)),
        sorted(name for name, _ in root.members(max_depth=1)),
        (len(root), root.nmembers(None), "g/x" in root, "nope" in root, root.get("nope", 5)),
        facts(root["g/x"]),
        facts(root["set"]),
        facts(root.require_array("r", shape=(2, 2), dtype="f8")),
        (root["h"]["i"].path, root.name, root.basename, type(lib.open(path)).__name__),
    ]


@program
def saving(lib, path, v):
    lib.save(path, DATA, zarr_format=v, named=DATA[0])
    lib.save(path, DATA.T, path="single", zarr_format=v)
    return [lib.load(path, path=name) for name in ("arr_0", "named", "single")]


def stored_metadata(folder):
    documents = {}
    for file in sorted(folder.rglob("*")):
        if file.name in ("zarr.json", ".zarray", ".zgroup", ".zattrs"):
            document = json.loads(file.read_text())
            document.pop("consolidated_metadata", None)
            for codec in filter(None, [document.get("compressor")]):
                codec.pop("checksum", None)
            documents[str(file.relative_to(folder))] = document
    return documents


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_program_gives_what_zarr_python_gives(run, zarr_format, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    np.testing.assert_equal(run(blazarr, ours, zarr_format), run(zarr, theirs, zarr_format))
    assert stored_metadata(ours) == stored_metadata(theirs)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("writer", "reader"), [(blazarr, zarr), (zarr, blazarr)], ids=["ours", "theirs"])
def test_consolidated_hierarchies_cross_over(writer, reader, zarr_format, tmp_path):
    root = writer.open_group(tmp_path, mode="w", zarr_format=zarr_format)
    paths = ["a/x", "a-b/y", "a/z", "a/deep/w", "top"]
    for path in paths:
        root.create_array(path, data=DATA, attributes={"path": path})
    writer.consolidate_metadata(tmp_path)
    blazarr.open_consolidated(tmp_path)["a"].create_array("late", data=DATA, attributes={"path": "a/late"})
    for file in list(tmp_path.glob("*/**/*")):
        if file.name in ("zarr.json", ".zarray", ".zgroup", ".zattrs"):
            file.unlink()

    members = dict(reader.open_consolidated(tmp_path, mode="r").members(max_depth=None))
    assert set(members) == {*paths, "a/late", "a", "a-b", "a/deep"}
    for path in [*paths, "a/late"]:
        assert members[path].attrs["path"] == path
        np.testing.assert_array_equal(members[path][...], DATA)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_from_array_takes_a_zarr_python_array(zarr_format):
    source = zarr.create_array({}, data=DATA, chunks=(4, 5), attributes={"a": 1}, zarr_format=zarr_format)
    np.testing.assert_equal(facts(blazarr.from_array({}, data=source)), facts(source))
