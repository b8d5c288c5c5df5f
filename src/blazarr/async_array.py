"""AsyncArray: an Array whose calls run on a few threads, so that the event loop never waits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Self

from numpy.typing import NDArray

from blazarr.array import Array
from blazarr.imports import _restore
from blazarr.nodes.display import Report
from blazarr.nodes.offloading import off_loop


async def _read(method: Callable[..., Any], selection: Any, keywords: dict[str, Any]) -> Any:
    return await off_loop(partial(method, selection, **keywords), wait=keywords.get("out") is not None)


class _FromArray:
    """A property of the Array that needs no I/O."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: AsyncArray | None, owner: type) -> Any:
        return self if instance is None else getattr(instance._array, self._name)

    def __set__(self, instance: AsyncArray, value: object) -> None:
        raise AttributeError(f"{self._name} cannot be set")


class AsyncArray:
    """An array for use with `await`. It has Array's properties, and coroutines for what does I/O.

    Once a cancelled write has raised, it changes nothing more; each chunk is wholly old or wholly new.
    A change of metadata, `append` included, that has begun is carried through.
    """

    def __init__(self, array: Array) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._array), vars(self)

    @classmethod
    async def create(cls, store: Any, **keywords: Any) -> Self:
        """As `Array.create`."""
        return cls(await off_loop(partial(Array.create, store, **keywords), interrupt=False))

    @classmethod
    async def open(cls, store: Any, zarr_format: int | None = 3, *, config: Any = None) -> Self:
        """As `Array.open`."""
        return cls(await off_loop(partial(Array.open, store, zarr_format, config=config), wait=False))

    @classmethod
    async def open_auto(cls, store: Any, *, config: Any = None) -> Self:
        """As `Array.open_auto`."""
        return await cls.open(store, None, config=config)

    @classmethod
    def from_dict(cls, store_path: Any, data: Mapping[str, Any], *, config: Any = None) -> Self:
        """As `Array.from_dict`. It does no I/O, so it is not a coroutine."""
        return cls(Array.from_dict(store_path, data, config=config))

    async def getitem(self, selection: Any, *, out: NDArray[Any] | None = None) -> Any:
        """`array[selection]`, into `out` if that is given."""
        if out is None:
            return await off_loop(partial(self._array.__getitem__, selection), wait=False)
        return await off_loop(partial(self._array.read, selection, out))

    async def setitem(self, selection: Any, value: Any) -> None:
        """`array[selection] = value`."""
        await off_loop(partial(self._array.__setitem__, selection, value))

    async def read_many(self, selections: Iterable[Any], out: Any = None) -> Any:
        return await off_loop(partial(self._array.read_many, selections, out), wait=out is not None)

    async def get_orthogonal_selection(self, selection: Any, **keywords: Any) -> Any:
        return await _read(self._array.get_orthogonal_selection, selection, keywords)

    async def get_coordinate_selection(self, selection: Any, **keywords: Any) -> Any:
        return await _read(self._array.get_coordinate_selection, selection, keywords)

    async def get_mask_selection(self, mask: Any, **keywords: Any) -> Any:
        return await _read(self._array.get_mask_selection, mask, keywords)

    async def resize(self, new_shape: int | Sequence[int]) -> Self:
        await off_loop(partial(self._array.resize, new_shape), interrupt=False)
        return self

    async def append(self, data: Any, axis: int = 0) -> tuple[int, ...]:
        return await off_loop(partial(self._array.append, data, axis), interrupt=False)

    async def update_attributes(self, new_attributes: Mapping[str, Any]) -> Self:
        await off_loop(partial(self._array.update_attributes, new_attributes), interrupt=False)
        return self

    async def nchunks_initialized(self) -> int:
        return await off_loop(lambda: self._array.nchunks_initialized, wait=False)

    async def nbytes_stored(self) -> int:
        return await off_loop(self._array.nbytes_stored, wait=False)

    async def info_complete(self) -> Report:
        return await off_loop(self._array.info_complete, wait=False)

    def with_config(self, config: Any) -> Self:
        return type(self)(self._array.with_config(config))

    @property
    def attrs(self) -> Mapping[str, Any]:
        """For reading: change them with `update_attributes`."""
        return MappingProxyType(self._array.attrs.asdict())

    basename = _FromArray()
    cdata_shape = _FromArray()
    chunks = _FromArray()
    compressor = _FromArray()
    compressors = _FromArray()
    config = _FromArray()
    dtype = _FromArray()
    fill_value = _FromArray()
    filters = _FromArray()
    info = _FromArray()
    metadata = _FromArray()
    name = _FromArray()
    nbytes = _FromArray()
    nchunks = _FromArray()
    ndim = _FromArray()
    order = _FromArray()
    path = _FromArray()
    read_chunk_sizes = _FromArray()
    read_only = _FromArray()
    serializer = _FromArray()
    shape = _FromArray()
    shards = _FromArray()
    size = _FromArray()
    store = _FromArray()
    store_path = _FromArray()
    write_chunk_sizes = _FromArray()

    def __eq__(self, other: object) -> bool:
        return self._array == other._array if isinstance(other, AsyncArray) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._array)

    def __repr__(self) -> str:
        return f"<Async{repr(self._array)[1:]}"
