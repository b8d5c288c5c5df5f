"""The errors that blazarr raises. Every name in `zarr.errors` is here, with the same bases."""

__all__ = [
    "ArrayIndexError",
    "ArrayNotFoundError",
    "BaseZarrError",
    "BoundsCheckError",
    "ChunkNotFoundError",
    "ContainsArrayAndGroupError",
    "ContainsArrayError",
    "ContainsGroupError",
    "CorruptChunkError",
    "DataTypeValidationError",
    "GroupNotFoundError",
    "MetadataValidationError",
    "NegativeStepError",
    "NodeNotFoundError",
    "NodeTypeValidationError",
    "PickleCodecDisabledError",
    "ReadOnlyError",
    "StorageError",
    "URLPipelineError",
    "UnknownCodecError",
    "UnstableSpecificationWarning",
    "VindexInvalidSelectionError",
    "ZarrDeprecationWarning",
    "ZarrFutureWarning",
    "ZarrRuntimeWarning",
    "ZarrUserWarning",
]


class BaseZarrError(ValueError):
    """The base of the errors about Zarr data."""


class NodeNotFoundError(BaseZarrError, FileNotFoundError):
    """No array or group is at the path."""


class ArrayNotFoundError(NodeNotFoundError):
    """No array is at the path."""


class GroupNotFoundError(NodeNotFoundError):
    """No group is at the path."""


class ContainsArrayError(BaseZarrError):
    """An array is already at the path."""


class ContainsGroupError(BaseZarrError):
    """A group is already at the path."""


class MetadataValidationError(BaseZarrError):
    """A metadata document is invalid, or describes something that blazarr lacks."""


class NodeTypeValidationError(MetadataValidationError):
    """A group was found where an array was asked for."""


class PickleCodecDisabledError(MetadataValidationError):
    """The pickle codec was asked for."""


class UnknownCodecError(BaseZarrError):
    """The metadata names a codec that is not available."""


class ChunkNotFoundError(BaseZarrError):
    """A chunk is absent and `array.read_missing_chunks` is off."""


class CorruptChunkError(BaseZarrError):
    """A stored chunk or shard index is damaged."""


class ReadOnlyError(BaseZarrError, PermissionError):
    """A change was asked of an array, group or store that is open for reading."""


class StorageError(OSError):
    """A store could not do what was asked of it."""


class BoundsCheckError(IndexError):
    """An index is outside the array."""


class VindexInvalidSelectionError(IndexError):
    """`vindex` was given something other than coordinate arrays or a mask."""


class ZarrUserWarning(UserWarning):
    """An option has no effect here, or a result may surprise."""


# blazarr raises none of the rest. Programs written for zarr-python catch or filter them.


class ContainsArrayAndGroupError(BaseZarrError):
    """Not raised: where a v2 node has both documents, it is an array."""


class DataTypeValidationError(ValueError):
    """Not raised: an unknown stored type is a `MetadataValidationError`."""


class ArrayIndexError(IndexError):
    """Not raised: an invalid index raises what NumPy would."""


class URLPipelineError(BaseZarrError):
    """Not raised: URL pipelines are not implemented."""


class NegativeStepError(IndexError):
    """Not raised: negative steps work."""


class ZarrFutureWarning(FutureWarning):
    """Not given."""


class UnstableSpecificationWarning(ZarrFutureWarning):
    """Not given."""


class ZarrDeprecationWarning(DeprecationWarning):
    """Not given."""


class ZarrRuntimeWarning(RuntimeWarning):
    """Not given."""
