"""When each guard must next contact the store although no caller asks it to. No I/O."""

import heapq
import itertools
import math
from collections import Counter
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# Guards with the same duty share this many contacts a second, so that thousands of them make
# each other slower and not the server.
_CONTACTS_PER_SECOND = 1000
# Contacts that are due this soon go along with one that is due now.
_EARLY = 0.01


class Duty(NamedTuple):
    """A guard wants contact `every` so many seconds, and needs it `at_least_every`."""

    every: float
    at_least_every: float = math.inf


class Timetable(Generic[T]):
    def __init__(self) -> None:
        self.entries: dict[T, tuple[float, Duty]] = {}
        self._sharing: Counter[Duty] = Counter()
        self._heap: list[tuple[float, int, T]] = []  # also holds times that were since replaced
        self._tiebreak = itertools.count()

    def interval(self, duty: Duty) -> float:
        return min(duty.at_least_every, max(duty.every, self._sharing[duty] / _CONTACTS_PER_SECOND))

    def set(self, guard: T, duty: Duty | None, last_contact: float) -> None:
        if entry := self.entries.pop(guard, None):
            self._sharing[entry[1]] -= 1
        if duty is not None:
            self._sharing[duty] += 1
            due = last_contact + self.interval(duty)
            self.entries[guard] = due, duty
            heapq.heappush(self._heap, (due, next(self._tiebreak), guard))
        if len(self._heap) > 2 * len(self.entries):
            self._heap = [entry for entry in self._heap if self._is_current(entry)]
            heapq.heapify(self._heap)

    def next_due(self) -> float:
        while self._heap and not self._is_current(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> T | None:
        """A guard whose time has come. It is not offered again until its duty is set anew."""
        return heapq.heappop(self._heap)[2] if self.next_due() <= now + _EARLY else None

    def _is_current(self, entry: tuple[float, int, T]) -> bool:
        due, _, guard = entry
        return guard in self.entries and self.entries[guard][0] == due
