"""Totals over the guards that exist, kept up to date one guard at a time."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from .._facade import inner_of
from .._guards.protocol import InnerGuard
from .._guards.shells import live_guards
from .._runtime.lock import LOCK

Series = TypeVar("Series", bound=Hashable)


class Census(Generic[Series]):
    """Sums what `read` says that each guard adds to each series. It keeps no guard alive."""

    def __init__(self, read: Callable[[InnerGuard], dict[Series, float]]) -> None:
        self._read = read
        self._shares: dict[weakref.ref[InnerGuard], dict[Series, float]] = {}
        # How many guards add each value. A running sum would drift, and stick at infinity.
        self._values: defaultdict[Series, Counter[float]] = defaultdict(Counter)
        # Only noted when they die, as the collector may run inside the metrics library's locks.
        self._dead: list[weakref.ref[InnerGuard]] = []

    def update(self, guard: InnerGuard) -> set[Series]:
        """Read one guard afresh, and return the series whose totals may have changed."""
        with LOCK:
            changed = self._forget_the_dead()
            key, shares = weakref.ref(guard, self._dead.append), self._read(guard)
            earlier = self._shares.get(key, {})
            if shares != earlier:
                self._shares[key] = shares
                self._count(shares, 1)
                self._count(earlier, -1)
                changed.update(shares, earlier)
            return changed

    def update_all(self) -> list[Series]:
        """Read every guard afresh, and return every series that there has been."""
        with LOCK:
            self._forget_the_dead()
        for guard in live_guards():
            self.update(inner_of(guard))
        with LOCK:
            return list(self._values)

    def total(self, series: Series) -> float:
        with LOCK:
            return sum(value * guards for value, guards in self._values[series].items())

    def _forget_the_dead(self) -> set[Series]:
        changed: set[Series] = set()
        while self._dead:
            shares = self._shares.pop(self._dead.pop(), {})
            self._count(shares, -1)
            changed.update(shares)
        return changed

    def _count(self, shares: dict[Series, float], sign: int) -> None:
        for series, value in shares.items():
            values = self._values[series]
            values[value] += sign
            if not values[value]:
                del values[value]
