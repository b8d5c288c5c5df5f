"""The laboratory: experiments that measure any Zarr library on any storage. Private; use `blazarr bench`."""
