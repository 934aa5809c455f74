"""One process's view of a shared bucket, and its callers who wait for their turn. No I/O.

Only the first of them keeps a timer, so a reply or a pause costs the same however many wait.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from .._runtime import EPSILON
from ._request import Request


class View(NamedTuple):
    """The shared bucket as last heard of. bucket.lua explains the fields."""

    created_at: float
    term: int
    earned: float
    spent: float
    quota: float
    per: float
    gap_start: float = 0  # the first gap that is worth moving up into
    gap_stop: float = 0
    has_waiters: bool = False
    at: float = -math.inf  # the time of `earned`, on this process's clock

    @property
    def rate(self) -> float:
        return self.quota / self.per

    def due(self, token: float, paused_until: float) -> float:
        """When the tokens up to number `token` exist."""
        return max(self.at, paused_until) + max(0.0, token - self.earned) / self.rate


class Place(NamedTuple):
    """Where a reservation's tokens start. It is void in a new bucket, or in a new term."""

    start: float
    created_at: float
    term: int

    def is_void(self, view: View) -> bool:
        return self.term != view.term or self.created_at != view.created_at


class Reservation:
    __slots__ = (
        "cost",
        "due_at_token",
        "entry",
        "has_queued",
        "place",
        "released_at",
        "request",
        "wake",
    )
    request: Request  # the latest that asked for a place

    def __init__(self, wake: Callable[[], None], cost: float) -> None:
        self.wake = wake
        self.cost = cost
        self.has_queued = False
        self.place: Place | None = None
        self.due_at_token = 0.0
        self.entry: int | None = None  # its number in the heap, while it is there
        self.released_at = math.inf  # the time at which it was found to be due


class Reservations:
    def __init__(self) -> None:
        self.waiting: dict[Reservation, None] = {}
        # Those that are not yet due, in order. It also holds entries that have been withdrawn.
        self._heap: list[tuple[float, int, Reservation]] = []
        self._entries = itertools.count()

    def first(self) -> Reservation | None:
        heap = self._heap
        while heap and heap[0][2].entry != heap[0][1]:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def line_up(self, reservation: Reservation) -> None:
        self.waiting[reservation] = None
        if reservation.entry is None:
            reservation.entry, reservation.released_at = next(self._entries), math.inf
            heapq.heappush(self._heap, (reservation.due_at_token, reservation.entry, reservation))

    def step_out(self, reservation: Reservation) -> None:
        was_first = self.first() is reservation
        reservation.entry = None
        if was_first:
            self.wake_first()
        if len(self._heap) > 2 * len(self.waiting) + 8:
            self._heap = [entry for entry in self._heap if entry[2].entry == entry[1]]
            heapq.heapify(self._heap)

    def remove(self, reservation: Reservation) -> None:
        self.waiting.pop(reservation, None)
        self.step_out(reservation)

    def wake_first(self) -> None:
        if first := self.first():
            first.wake()

    def release(self, view: View, paused_until: float, now: float) -> None:
        """Wake all whose turn has come, and the one who then keeps the timer."""
        has_released = False
        while (first := self.first()) and (
            due := view.due(first.due_at_token, paused_until)
        ) - now <= EPSILON:
            first.entry, first.released_at, has_released = None, due, True
            first.wake()
        if has_released:
            self.wake_first()

    def drop_void(self, view: View) -> None:
        """Wake those who must reserve again, in the order in which they stood."""
        void = [each for each in self.waiting if each.place and each.place.is_void(view)]
        for reservation in sorted(void, key=lambda each: each.due_at_token):
            del self.waiting[reservation]
            reservation.entry = None
            reservation.wake()
