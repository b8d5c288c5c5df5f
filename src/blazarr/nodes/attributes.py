"""The `attrs` mapping of arrays and groups."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from blazarr.format.documents import to_attributes, to_key

if TYPE_CHECKING:
    from blazarr.nodes.node import Node

Edit: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def _as_stored(key: Any) -> Any:
    """JSON's keys are strings, so a number was stored as one."""
    return to_key(key, "attributes") if key is None or isinstance(key, Real) else key


class Attributes(MutableMapping[str, Any]):
    """Reads come from memory. Each change is one edit of the stored attributes, whatever they are by then."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def _values(self) -> Mapping[str, Any]:
        return self._node.metadata.attributes

    def __getitem__(self, key: str) -> Any:
        return self._values[_as_stored(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __setitem__(self, key: str, value: Any) -> None:
        self._node.update_attributes({key: value})

    def __delitem__(self, key: str) -> None:
        if (key := _as_stored(key)) not in self._values:
            raise KeyError(key)
        self._node._edit_attributes(lambda stored: {name: stored[name] for name in stored if name != key})

    def update(self, other: Any = (), /, **keywords: Any) -> None:
        """Merge in several attributes with one write."""
        self._node.update_attributes(dict(other, **keywords))

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Set an attribute unless it is stored already, and return its value."""
        if (key := _as_stored(key)) not in self._values:
            new = to_attributes({key: default})
            self._node._edit_attributes(lambda stored: stored if key in stored else stored | new)
        return self[key]

    def put(self, d: Mapping[str, Any]) -> None:
        """Replace all the attributes."""
        new = to_attributes(d)
        self._node._edit_attributes(lambda stored: new)

    def clear(self) -> None:
        self.put({})

    def asdict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._values))

    def __repr__(self) -> str:
        return repr(dict(self._values))
