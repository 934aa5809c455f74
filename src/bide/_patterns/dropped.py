"""What a `Keyed` has dropped but others still use."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

from .._runtime.lock import LOCK


class Dropped:
    """Objects by their place, held weakly.

    Each object has one place only, its latest. So a guard that many keys share takes no more memory
    than any other, and the factory gives it again anyway.
    """

    def __init__(self) -> None:
        self._by_place: dict[Hashable, tuple[int, weakref.ref[Any]]] = {}
        self._places: dict[int, Hashable] = {}  # by `id`, as a user's guard may not be hashable

    def add(self, place: Hashable, value: object) -> None:
        self._forget(id(value))
        self.take(place)
        self._places[id(value)] = place
        forget = functools.partial(self._forget, id(value))
        self._by_place[place] = id(value), weakref.ref(value, forget)

    def take(self, place: Hashable) -> Any:
        """Remove and return the object at `place`, or return `None`."""
        if (entry := self._by_place.pop(place, None)) is None:
            return None
        value = entry[1]()
        self._places.pop(entry[0], None)
        return value

    def _forget(self, identity: int, _: object = None) -> None:
        with LOCK:
            if (place := self._places.pop(identity, None)) is not None:
                self._by_place.pop(place, None)
