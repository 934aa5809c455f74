"""One tier of a pool's targets, kept so that no choice has to look at all of them."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

from ..._runtime import EPSILON
from .health import LEAST_LATENCY, Health

FIRST_PROBE_GAP = 0.5
# How many targets a choice compares, and how much dearer than the cheapest still counts as equal.
_COMPARED = 5
_TOLERANCE = 1.5
# The weight of one call in what is usual for a tier.
_WEIGHT = 0.02
_LONGEST_RUN_COUNTED = 10


class Member:
    """A target, and where it stands in its pool.

    Attributes:
        guards: Its limiters and bulkhead, which the choice itself never looks at.
        is_down: Whether it gets only probes.
        is_reported: Whether listeners were told that it is down.
        hints: The hints that it has given since its last success.
        paused_until: When its hints end, or sooner if one was too long to be believed.
        busy_until: When its guards or a hint let it take another call. Infinite for a slot.
        probe_at: When it has earned a call that it would not get on merit.
    """

    tier: "Tier"
    position: tuple[int, int]
    guards: Any

    def __init__(self, target: Hashable) -> None:
        self.target = target
        self.health = Health()
        self.is_down = self.is_reported = self.is_removed = False
        self.hints = 0
        self.busy_until = self.probe_at = self.picked_at = -math.inf
        self.hinted_until = self.paused_until = -math.inf
        self.probe_gap = FIRST_PROBE_GAP


class Timetable:
    """Members with a time each. It iterates in the order in which they were added."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Member, tuple[float, int, Member]] = OrderedDict()
        self._heap: list[tuple[float, int, Member]] = []
        self._added = 0
        self.endless: set[Member] = set()  # those whose time is infinite

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Member]:
        return iter(self._entries)

    def add(self, member: Member, time: float) -> None:
        self._added += 1
        entry = self._entries[member] = (time, self._added, member)
        heapq.heappush(self._heap, entry)
        if time == math.inf:
            self.endless.add(member)
        if len(self._heap) > 2 * len(self._entries) + 8:  # most are outdated
            self._heap = sorted(self._entries.values())

    def discard(self, member: Member) -> None:
        self._entries.pop(member, None)
        self.endless.discard(member)

    def earliest(self) -> float:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def due(self, now: float) -> Member | None:
        return self._heap[0][2] if self._entries and self.earliest() - now <= EPSILON else None


class Tier:
    """Each member is in `rotation`, `busy` or `down`.

    Attributes:
        failed: The members that are not down, and have failed since the pool's last answer.
    """

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.rotation: OrderedDict[Member, None] = OrderedDict()
        self.busy, self.down = Timetable(), Timetable()
        self.failed: set[Member] = set()
        self.latency = self.error_rate = 0.0

    @property
    def up(self) -> int:
        """How many members are not down."""
        return len(self.members) - len(self.down)

    def place(self, member: Member, now: float) -> None:
        """File a member whose state has changed."""
        self.rotation.pop(member, None)
        self.busy.discard(member)
        self.down.discard(member)
        if member.is_down:
            self.down.add(member, max(member.probe_at, member.busy_until))
        elif member.busy_until - now > EPSILON:
            self.busy.add(member, member.busy_until)
        else:
            self.rotation[member] = None

    def next_in_turn(self, now: float, extra: int) -> list[Member]:
        """The few members that a choice compares."""
        if len(self.rotation) < len(self.members):
            while member := self.busy.due(now):
                self.place(member, now)
        return list(itertools.islice(self.rotation, _COMPARED + extra))

    def best(self, now: float, members: list[Member]) -> Member:
        """The first that is about as cheap as any, so that equals take turns."""
        latency, error_rate = self.latency or LEAST_LATENCY, self.error_rate
        costs = [member.health.cost(now, latency, error_rate) for member in members]
        enough, index = min(costs) * _TOLERANCE, 0
        while costs[index] > enough:
            index += 1
        return members[index]

    def turn_past(self, member: Member) -> None:
        """Send a chosen member, and those that it was preferred to, to the back."""
        while member in self.rotation:
            self.rotation.move_to_end(first := next(iter(self.rotation)))
            if first is member:
                return

    def count_success(self, latency: float, failures_before: int) -> None:
        """Failures count only once their target works again, or the dead would pass as usual."""
        if failures_before:
            self.count_errors(min(failures_before, _LONGEST_RUN_COUNTED))
        self.error_rate *= 1 - _WEIGHT
        self.latency += (latency - self.latency) * (_WEIGHT if self.latency else 1)

    def count_errors(self, errors: int) -> None:
        self.error_rate = 1 - (1 - self.error_rate) * (1 - _WEIGHT) ** errors
