"""Every name here is a promise for good: add with care, and never remove."""

import ast
import importlib
import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import blazarr
import blazarr.tools

NODE = (
    "attrs basename info info_complete metadata name open path read_only store store_path update_attributes"
)
ARRAY = f"""{NODE} append cdata_shape chunks compressor compressors config create dtype fill_value filters
    from_dict get_coordinate_selection get_mask_selection get_orthogonal_selection nbytes nbytes_stored
    nchunks nchunks_initialized ndim open_auto order read_chunk_sizes read_many resize serializer shape shards
    size with_config write_chunk_sizes"""
CLASSES = {
    blazarr.Array: f"""{ARRAY} async_array blocks get_basic_selection get_block_selection oindex read
        set_basic_selection set_block_selection set_coordinate_selection set_mask_selection
        set_orthogonal_selection to_dask vindex writer""",
    blazarr.AsyncArray: f"{ARRAY} getitem setitem",
    blazarr.Group: f"""{NODE} array_keys array_values arrays create create_array create_dataset create_group
        empty empty_like from_store full full_like get get_array get_group group_keys group_values groups keys
        members nmembers ones ones_like require_array require_dataset require_group require_groups tree zeros
        zeros_like""",
}
MODULES = {
    blazarr: """Array AsyncArray Group array codecs config consolidate_metadata create create_array
        create_group empty empty_like errors from_array full full_like group load ones ones_like open
        open_array open_consolidated open_group open_like save save_array save_group storage zeros
        zeros_like""",
    blazarr.config: "get pprint reset set",
    blazarr.tools: "copy info tune verify",
    blazarr.storage: "FsspecStore LocalStore MemoryStore ObjectStore StorePath ZipStore",
    blazarr.codecs: """BloscCname BloscCodec BloscShuffle BytesCodec Crc32cCodec GzipCodec ShardingCodec
        ShardingCodecIndexLocation TransposeCodec VLenBytesCodec VLenUTF8Codec ZstdCodec
        register_codec""",
    blazarr.errors: """ArrayNotFoundError BaseZarrError BoundsCheckError ChunkNotFoundError ContainsArrayError
        ContainsGroupError CorruptChunkError GroupNotFoundError MetadataValidationError NodeNotFoundError
        NodeTypeValidationError ReadOnlyError StorageError UnknownCodecError VindexInvalidSelectionError
        ZarrUserWarning ArrayIndexError ContainsArrayAndGroupError DataTypeValidationError NegativeStepError
        PickleCodecDisabledError UnstableSpecificationWarning ZarrDeprecationWarning ZarrFutureWarning
        ZarrRuntimeWarning URLPipelineError""",
}
INTEGRATIONS = {"xarray": "Backend", "zarr": "Pipeline"}


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_names_of_modules(module):
    assert sorted(module.__all__) == sorted(MODULES[module].split())
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(("package", "name"), INTEGRATIONS.items())
def test_names_of_integrations(package, name):
    pytest.importorskip(package)
    module = importlib.import_module(f"blazarr.integrations.{package}")
    assert module.__all__ == [name] and isinstance(getattr(module, name), type)


def test_errors_have_the_names_and_bases_of_zarr_python():
    theirs = pytest.importorskip("zarr.errors")
    for name, error in vars(theirs).items():
        if isinstance(error, type) and issubclass(error, Exception):
            bases = {base.__name__ for base in getattr(blazarr.errors, name).__mro__}
            assert bases >= {base.__name__ for base in error.__mro__}, name


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_names_of_classes(cls):
    assert [name for name in dir(cls) if not name.startswith("_")] == sorted(CLASSES[cls].split())


def test_array_and_group_are_the_functions_not_the_modules():
    assert isinstance(blazarr.array([1]), blazarr.Array)
    assert isinstance(blazarr.group(), blazarr.Group)


def test_import_loads_nothing_slow_or_optional():
    code = "import sys, numpy; before = set(sys.modules); import blazarr; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    packages = {name.partition(".")[0] for name in loaded.split()}
    assert packages - set(sys.stdlib_module_names) <= {"blazarr", "numpy", "_missing_stdlib_info"}
    assert not packages & {"asyncio", "concurrent", "http", "multiprocessing", "ssl", "zipfile"}
    assert "blazarr.codecs.classes" not in loaded.split()


def test_codec_classes_are_listed_before_they_load():
    code = "from blazarr import codecs; assert {*codecs.__all__} <= {*dir(codecs)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tools_need_no_import_of_their_own():
    code = "import blazarr; assert callable(blazarr.tools.info) and not hasattr(blazarr, 'tool')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_reference_has_every_name_and_setting():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "reference.md").read_text("utf-8")))
    names = " ".join([*MODULES.values(), *CLASSES.values(), *blazarr.config.Settings._fields]).split()
    assert {*names, *INTEGRATIONS.values()} - words == set()


def imports_in(path):
    """The modules that a file imports, in order."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if hasattr(node, "lineno")]
    for node in sorted(nodes, key=lambda node: node.lineno):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_a_package_is_imported_before_its_modules():
    """Or else two threads that first use it at once may get half a module."""
    root = Path(blazarr.__file__).parent
    for path in root.rglob("*.py"):
        if path.relative_to(root).parts[0] not in ("bench", "cli"):
            loaded = {"blazarr", "numpy", *sys.stdlib_module_names}
            for name in imports_in(path):
                assert "." not in name or name.partition(".")[0] in loaded, f"{path.name} imports {name}"
                loaded.add(name)


def test_a_pickle_names_the_package_before_any_of_its_modules():
    array = blazarr.zeros(1)
    for value in (array, array.async_array, blazarr.group(), blazarr.open):
        texts = [text for _, text, _ in pickletools.genops(pickle.dumps(value)) if isinstance(text, str)]
        assert next(text for text in texts if text.startswith("blazarr")) == "blazarr"


def test_the_tools_load_again_after_their_attribute_is_deleted(monkeypatch):
    tools = blazarr.tools
    monkeypatch.delattr(blazarr, "tools")
    assert blazarr.tools is tools
