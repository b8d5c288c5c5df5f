"""The errors that blazarr raises. Where zarr-python has the same error, its name and bases are kept."""

__all__ = [
    "ArrayNotFoundError",
    "BaseZarrError",
    "BoundsCheckError",
    "ChunkNotFoundError",
    "ContainsArrayError",
    "ContainsGroupError",
    "CorruptChunkError",
    "GroupNotFoundError",
    "MetadataValidationError",
    "NodeNotFoundError",
    "NodeTypeValidationError",
    "ReadOnlyError",
    "StorageError",
    "UnknownCodecError",
    "VindexInvalidSelectionError",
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
    """An array was found where a group was asked for, or the reverse."""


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
