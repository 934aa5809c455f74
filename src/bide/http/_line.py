"""The order in which one loop's requests wait for the middleware's bulkhead. No I/O.

They do not wait in the bulkhead's own queue, because in a storm most of them are refused, and a
wait there would cost the loop a tenth of its time.

A priority whose line has stood for `STANDING` and has lost a request is overloaded until that line
is empty. It is then served newest first, because the oldest are the next to be given up.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator

from .._runtime import EPSILON, Parker
from .._runtime.context import PRIORITIES, Priority

STANDING = 0.5
# In an overloaded line, a request that comes so soon after a patient one waits only briefly.
_PATIENT_EVERY = 0.1


class Place:
    __slots__ = ("is_brief", "is_dropped", "lane", "parker", "since")
    parker: Parker | None

    def __init__(self, lane: "_Lane", since: float) -> None:
        self.lane, self.since = lane, since
        self.is_brief = self.is_dropped = False
        self.parker = None

    def wake(self) -> None:
        parker, self.parker = self.parker, None
        if parker is not None:
            parker.wake()


class _Lane:
    """The requests of one priority, in the order in which they are to be served."""

    def __init__(self) -> None:
        self.places: OrderedDict[Place, None] = OrderedDict()
        self.is_overloaded = False
        self.since = self.patient_at = -math.inf

    def hear_loss(self, now: float) -> None:
        self.is_overloaded |= bool(self.places) and now - self.since >= STANDING - EPSILON


class Line:
    def __init__(self) -> None:
        self.waiting = 0
        self._lanes = {priority: _Lane() for priority in PRIORITIES}

    def __iter__(self) -> Iterator[Place]:
        return itertools.chain.from_iterable([lane.places for lane in self._lanes.values()])

    @property
    def is_overloaded(self) -> bool:
        return any(lane.is_overloaded for lane in self._lanes.values())

    def first(self) -> Place | None:
        for lane in self._lanes.values():
            for place in lane.places:
                return place
        return None

    def join(self, priority: Priority, now: float, *, is_full: bool) -> Place | None:
        """A full line drops the request that it would serve last, which may be this one."""
        lane = self._lanes[priority]
        if is_full and not self._make_room(lane, now):
            return None
        place = Place(lane, now)
        if not lane.places:
            lane.since = now
        lane.places[place] = None
        self.waiting += 1
        if lane.is_overloaded:
            lane.places.move_to_end(place, last=False)
            place.is_brief = now < lane.patient_at + _PATIENT_EVERY
            lane.patient_at = lane.patient_at if place.is_brief else now
        return place

    def _make_room(self, own: _Lane, now: float) -> bool:
        for lane in reversed(self._lanes.values()):
            lane.hear_loss(now)
            if lane.places and (lane is not own or lane.is_overloaded):
                last = next(reversed(lane.places))
                last.is_dropped = True
                last.wake()
                self.leave(last, now, is_lost=True)
                return True
            if lane is own:
                break
        return False

    def leave(self, place: Place, now: float, *, is_lost: bool) -> None:
        lane = place.lane
        if place in lane.places:
            del lane.places[place]
            self.waiting -= 1
            lane.is_overloaded &= bool(lane.places)
            if is_lost:
                lane.hear_loss(now)

    def wake_first(self, count: int = 1) -> None:
        for place in itertools.islice(self, count):
            place.wake()
