"""One small adapter for each library, set up to be as fast as that library can be."""

from .base import Library, OpenArray, Unsupported
from .blazarr import Blazarr
from .limit import Limit
from .native import AcquireZarr, TensorStore, Z5py
from .zarr import Zarr, ZarrBlazarr, ZarrFused, ZarrIcechunk, ZarrObstore, Zarrs
from .zarrista import Zarrista, ZarristaIcechunk, ZarristaObstore

__all__ = ["LIBRARIES", "Library", "Limit", "OpenArray", "Unsupported"]

LIBRARIES: dict[str, type[Library]] = {
    library.name: library
    for library in (
        Blazarr,
        ZarrBlazarr,
        Zarr,
        ZarrFused,
        ZarrObstore,
        ZarrIcechunk,
        Zarrs,
        TensorStore,
        Z5py,
        Zarrista,
        ZarristaObstore,
        ZarristaIcechunk,
        AcquireZarr,
    )
}
