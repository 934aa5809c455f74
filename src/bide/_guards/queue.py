"""The wait queue that every local guard stands on. Everything here runs under the lock.

A waiter needs one queue's machine, or several at one instant.

- Waiters that need the same queues, have the same priority and run on the same loop or thread
  share a `Lane`. Only its head looks at the machines, so the work for each waiter is constant.
- Each queue has a line of lanes, in the order of their heads. Only the first may debit.
- Nothing is ever handed to a waiter. It is woken, and debits when it runs. So a waiter that is
  cancelled has nothing to give back, and a stalled loop cannot release a burst.
- A lane that one queue holds up for long steps out of the others' lines, and later rejoins them
  in its old place.
- A lane whose loop does not let it take its turn within `CLAIM_TIME` is passed.
"""

import itertools
import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter

from .._runtime import EPSILON, Clock, Parker, current_clock, loop_thread, monotonic, running_loop
from .._runtime.context import PRIORITIES
from .crowd import Crowd
from .machine import Machine

CLAIM_TIME = 1.0

_arrivals = itertools.count(1)
_order = attrgetter("order")


def order_of_newcomer(rank: int, *, newest_first: bool) -> int:
    """A waiter with a lower order is served sooner. `rank` is the index of its priority."""
    arrival = next(_arrivals)
    return (rank << 62) + (-arrival if newest_first else arrival)


class Queue:
    """A machine, its clock, and those who wait for it."""

    def __init__(self, machine: Machine, *, watches_crowd: bool = False) -> None:
        self.machine = machine
        self.clock: Clock = monotonic
        self.crowd = Crowd() if watches_crowd else None
        self.forget_waiters()

    def forget_waiters(self) -> None:
        self.lanes: OrderedDict[object, Lane] = OrderedDict()
        self.line: list[Lane] = []
        self.queued = [0.0] * len(PRIORITIES)  # the cost that the lanes in line need, by rank
        self.waiting = self.machine.waiters = self.machine.first_attempts = 0
        self.spans_loops = False  # whether a waiter may have another loop's ahead of it
        self.machine.has_waiters = self.machine.is_awaited = False
        self._swept_at = -math.inf

    def __getstate__(self) -> tuple[Machine, bool]:
        return self.machine, self.crowd is not None

    def __setstate__(self, state: tuple[Machine, bool]) -> None:
        """A copy has no waiters, and no time of another host's clock."""
        Queue.__init__(self, state[0], watches_crowd=state[1])
        self.machine.restart()

    @property
    def is_crowded(self) -> bool:
        return self.crowd is not None and self.crowd.is_growing

    def now(self) -> float:
        clock = current_clock()
        if clock is not self.clock:
            self._close_dead_lanes()
            if not self.lanes:
                self.clock, self.crowd = clock, self.crowd and Crowd()
                self.machine.restart()
        return self.clock()

    def sweep(self, now: float) -> None:
        """Drop the lanes of closed loops that were passed while stalled, and so are in no line."""
        is_due = abs(now - self._swept_at) > CLAIM_TIME or len(self.lanes) < 16
        if self.spans_loops and len(self.lanes) > len(self.line) and is_due:
            self._swept_at = now
            self._close_dead_lanes()

    def _close_dead_lanes(self) -> None:
        for lane in list(self.lanes.values()):
            if lane.head().parker.is_dead():
                lane.close()

    def span_loops(self) -> None:
        if not self.spans_loops:
            self.spans_loops = True
            for lane in self.lanes.values():  # from now on they must watch for a stalled loop
                lane.head().wake(self.clock())

    def wake_first(self) -> None:
        if self.line:
            self.line[0].head().wake(self.clock())

    def wake_all(self) -> None:
        """For when the time that waiters are allowed has shrunk."""
        now = self.clock()
        for lane in self.lanes.values():
            for waiter in lane.waiters:
                waiter.wake(now)

    def has_senior(self, order: float, loop: object, now: float) -> bool:
        """Whether a lane is in line before `order`, once the dead and the stalled are out of it."""
        while self.line and (first := self.line[0]).order < order:
            # The caller's own loop is running again, however long it was stalled.
            if first.loop is (loop or running_loop()):
                return True
            if first.head().parker.is_dead():
                first.close()
            elif now > first.head().expected + CLAIM_TIME:
                for index, queue in enumerate(first.queues):
                    queue.span_loops()
                    first.step_out(index)
            else:
                return True
        return False

    def cost_ahead(self, rank: int = len(PRIORITIES) - 1) -> float:
        """The queued cost that a newcomer of `rank` would wait behind."""
        return max(0.0, sum(self.queued[: rank + (not self.is_crowded)]))

    def make_room(self, order: int) -> bool:
        """Drop the waiter that would be served last, if that is after `order`."""
        if not self.line or self.line[-1].order < order:
            return False
        lane = self.line[-1]
        victim = next(reversed(lane.waiters))
        victim.dropped_by = self
        victim.wake(self.clock())
        lane.remove(victim)
        return True

    def defers(self, now: float, waited: float) -> float:
        """For how long a waiter whom a crowd has left behind should leave its turn unused.

        Where clients share a quota, it would take the place of another's call that is still wanted.
        """
        rest = 0.0 if self.crowd is None else self.crowd.passes_for(now, waited)
        return min(rest, self.machine.contested_for(now)) if rest > EPSILON else 0.0

    def count_crowd(self, now: float, *, is_new: bool = False) -> None:
        """Hear that somebody is about to join."""
        if (crowd := self.crowd) is not None:
            if not self.waiting:
                crowd.begin(now - self.machine.stalled_for(now))
            if is_new:
                crowd.joined(now)
            was_growing = crowd.is_growing
            crowd.count(now, self.waiting + self.machine.in_flight, self.machine.first_attempts)
            if crowd.is_growing and not was_growing:
                self.wake_all()


class Lane:
    __slots__ = (
        "_blocked_since",
        "_slot_time",
        "blocker",
        "in_line",
        "key",
        "loop",
        "order",
        "queued",
        "queues",
        "rank",
        "thread",
        "waiters",
    )

    def __init__(self, queues: tuple[Queue, ...], loop: object, rank: int) -> None:
        self.queues, self.loop, self.rank = self.key = queues, loop, rank
        self.thread = loop_thread()
        self.order = 0  # its head's
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.queued = [0.0] * len(queues)  # the waiters' total cost at each queue
        self.in_line = [False] * len(queues)
        self.blocker = 0  # the index of the queue that the head last found in its way
        self._slot_time, self._blocked_since = 0.0, math.inf
        for queue in queues:
            if next(iter(queue.lanes.values()), self).loop is not loop:
                queue.span_loops()
            queue.lanes[self.key] = self
            queue.machine.has_waiters = True

    def head(self) -> "Waiter":
        return next(iter(self.waiters))

    def time_at_first(self, now: float) -> float:
        """The total time for which the first of the queues has been the one in the way."""
        return self._slot_time + max(0.0, now - self._blocked_since)

    def add(self, waiter: "Waiter") -> None:
        self.waiters[waiter] = None
        self._count(waiter, 1)
        if waiter.order < self.order or len(self.waiters) == 1:
            self.waiters.move_to_end(waiter, last=False)
            self._follow_head()
        for queue in self.queues:
            if waiter.is_first_attempt and queue.machine.first_attempts == 1 < queue.waiting:
                queue.wake_first()  # a hold may now have a call worth trying

    def remove(self, waiter: "Waiter") -> None:
        if waiter not in self.waiters:
            return
        was_head = self.head() is waiter
        del self.waiters[waiter]
        self._count(waiter, -1)
        if not was_head:
            return
        if self.waiters:
            self._follow_head()
            self._wake_those_who_could_go()
        for index, queue in enumerate(self.queues):
            if not self.waiters:
                self._leave_line(index)
                queue.lanes.pop(self.key, None)
                queue.machine.has_waiters = bool(queue.lanes)
                queue.spans_loops &= bool(queue.lanes)
            queue.wake_first()

    def close(self) -> None:
        for waiter in reversed(list(self.waiters)):
            self.remove(waiter)

    def step_in(self, index: int) -> None:
        if not self.in_line[index]:
            queue, self.in_line[index] = self.queues[index], True
            queue.line.insert(bisect_left(queue.line, self.order, key=_order), self)
            queue.queued[self.rank] += self.queued[index]
            queue.machine.is_awaited = True

    def step_out(self, index: int) -> None:
        queue = self.queues[index]
        was_first = self.in_line[index] and queue.line[:1] == [self]
        self._leave_line(index)
        if was_first:
            queue.wake_first()

    def _leave_line(self, index: int) -> None:
        queue, was_in_line, self.in_line[index] = self.queues[index], self.in_line[index], False
        if was_in_line and queue.lanes.get(self.key) is self:  # else it is from before a fork
            del queue.line[bisect_left(queue.line, self.order, key=_order)]
            queue.queued[self.rank] -= self.queued[index]
            queue.machine.is_awaited = bool(queue.line)

    def _follow_head(self) -> None:
        indices = range(len(self.queues))
        for index in indices:
            self._leave_line(index)
        self.order = self.head().order
        for index in indices:
            self.step_in(index)

    def _count(self, waiter: "Waiter", sign: int) -> None:
        for index, queue in enumerate(self.queues):
            cost = sign * waiter.costs[index]
            queue.waiting = queue.machine.waiters = queue.waiting + sign
            queue.machine.first_attempts += sign * waiter.is_first_attempt
            queue.queued[self.rank] += cost * self.in_line[index]
            self.queued[index] += cost

    def _wake_those_who_could_go(self) -> None:
        """Waking them one by one would admit one caller for each turn of the event loop."""
        head, now = self.head(), self.queues[0].clock()
        if head.is_woken:
            head.expected = now
            return
        head.wake(now)
        spare = [queue.machine.available(now) for queue in self.queues]
        for waiter in self.waiters:
            spare = [left - cost for left, cost in zip(spare, waiter.costs, strict=True)]
            if min(spare) < 0:
                break
            waiter.wake(now)

    def look(self, now: float) -> tuple[float, float]:
        """For the head: return its delay, as `Machine.delay` does, and when to look again."""
        costs = self.head().costs
        delays = [
            math.inf
            if queue.has_senior(self.order, self.loop, now)
            else queue.machine.delay(now, cost)
            for queue, cost in zip(self.queues, costs, strict=True)
        ]
        longest = max(delays)
        for index, delay in enumerate(delays):
            # Keeping its place through a short wait elsewhere is what stops two busy queues from
            # starving a lane that needs both. A machine with plenty to spare need not be held up.
            machine, cost = self.queues[index].machine, costs[index]
            if delay == longest or (
                longest <= machine.recovery(cost) and machine.available(now) < 2 * cost
            ):
                self.step_in(index)
            else:
                self.step_out(index)
        self.blocker = delays.index(longest)
        self._slot_time = self.time_at_first(now)
        self._blocked_since = math.inf if self.blocker else now
        blocker = self.queues[self.blocker]
        if longest < math.inf:
            return longest, longest
        if blocker.line[0] is self:
            return longest, blocker.machine.recheck_in(now)
        return longest, CLAIM_TIME if blocker.spans_loops else math.inf


class Waiter:
    __slots__ = (
        "costs",
        "dropped_by",
        "expected",
        "is_first_attempt",
        "is_woken",
        "order",
        "parker",
    )

    def __init__(
        self, costs: Sequence[float], order: int, parker: Parker, now: float, *, is_first: bool
    ) -> None:
        self.costs, self.order, self.parker = costs, order, parker
        self.is_first_attempt = is_first
        self.is_woken = False
        self.expected = now  # when it should next look at the machines
        self.dropped_by: Queue | None = None

    def wake(self, now: float) -> None:
        if not self.is_woken:
            self.is_woken = True
            self.expected = min(self.expected, now)
            self.parker.wake()
