"""Fast, safe Zarr arrays in pure Python."""

__version__ = "0.1.0"
