"""The FIFO wait queue that every local guard stands on.

A `Gate` is a guard that can be waited for. A waiter needs one gate or several at one instant.

- Waiters that need the same gates and run on the same loop or thread share a `Lane`. Only the head
  of a lane looks at the gates or keeps a timer, so the work per waiter is constant.
- Each gate has a line of lane heads, in order of arrival. Only the first may take from it.
- Nothing is ever handed to a waiter. It is woken, and takes what it needs when it runs. So a waiter
  that is cancelled has nothing to give back, and a stalled loop cannot release a burst.
- A head that one gate holds up for long steps out of the others' lines, and later rejoins them
  with its seniority.
- A head whose loop does not let it take its turn within `CLAIM_TIME` is passed.

Everything here but `wait_at` runs under the lock.
"""

import itertools
import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter
from time import monotonic
from typing import Any

from .. import events
from .._args import Duration, count_limit
from .._runtime import (
    EPSILON,
    Clock,
    Parker,
    Runtime,
    current_clock,
    loop_thread,
    park,
    running_loop,
)
from .._runtime.lock import LOCK
from .._telemetry import report
from .base import UNUSED, Activity, Guard, OutOfTime, Ticket, exit_all, live_guards

CLAIM_TIME = 1.0

_arrivals = itertools.count()
_seniority = attrgetter("seniority")


class Gate(Guard):
    """A guard with a queue. Subclasses are state machines that are given `now` and do no I/O."""

    _spans_loops: bool  # whether a waiter may have another loop's ahead of it

    def __init__(
        self, name: str | None, max_wait: Duration | None, max_waiters: int | None = None
    ) -> None:
        super().__init__(name, max_wait)
        self._max_waiters = count_limit("max_waiters", max_waiters, least=0)
        self._clock: Clock = monotonic
        self._forget_waiters()

    def __getstate__(self) -> dict[str, Any]:
        with LOCK:
            return vars(self) | {"_blocks": {}, "_lanes": {}, "_line": [], "_clock": monotonic}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has the settings, but none of the callers, and no time of another host's clock."""
        vars(self).update(state)
        self._after_fork()
        self._restart()
        with LOCK:
            live_guards.add(self)

    def _wait(self, now: float, cost: float) -> float:
        """Seconds until `cost` can be taken: 0 if now, infinity if it depends on another call."""
        raise NotImplementedError

    def _take(self, now: float, cost: float) -> Ticket:
        raise NotImplementedError

    def _spare(self, now: float) -> float:
        """About how much could be taken now."""
        raise NotImplementedError

    def _restart(self) -> None:
        """Forget all state that refers to a time."""

    def _forecast(self, now: float, cost: float, ahead: float) -> float:
        """The least that a caller must wait behind `ahead` of queued cost."""
        wait = self._wait(now, cost)
        return 0.0 if wait == math.inf else wait

    def _recovery(self, cost: float) -> float:
        """About how long it would set a waiter back to let someone else take `cost`."""
        return 0.0

    def _recheck_in(self, now: float) -> float:
        """When to look again, without being woken, during an infinite `_wait`."""
        return math.inf

    def _refuses(self, now: float) -> bool:
        """Whether even a patient caller is turned away."""
        return False

    def _is_held_by(self, thread: int) -> bool:
        """Whether only calls on the event loop of `thread` could end an infinite `_wait`."""
        return False

    def _now(self) -> float:
        clock = current_clock()
        if clock is not self._clock:
            self._close_dead_lanes()
            if not self._lanes:
                self._clock = clock
                self._restart()
        return self._clock()

    def _close_dead_lanes(self) -> None:
        for lane in list(self._lanes.values()):
            if lane.head().parker.is_dead():
                lane.close()

    def _span_loops(self) -> None:
        if not self._spans_loops:
            self._spans_loops = True
            self._wake_heads()  # from now on they must watch for a stalled loop ahead

    def _wake_first(self) -> None:
        if self._line:
            self._line[0].wake(self._clock())

    def _wake_heads(self) -> None:
        now = self._clock()
        for lane in self._lanes.values():
            lane.head().wake(now)

    def _forget_waiters(self) -> None:
        self._lanes: dict[object, Lane] = {}
        self._line: list[Waiter] = []
        self._waiting = 0
        self._spans_loops = False

    def _after_fork(self) -> None:
        self._forget_waiters()

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._waiting or self._blocks else Activity.AT_REST

    def _has_senior(self, seniority: float, loop: object, now: float) -> bool:
        """Whether an earlier waiter is in line, once the dead and the stalled are out of it."""
        while self._line and (first := self._line[0]).seniority < seniority:
            # The caller's own loop is running again, however long it was stalled.
            if first.lane.loop is (loop or running_loop()):
                return True
            if first.parker.is_dead():
                first.lane.close()
            elif now > first.expected + CLAIM_TIME:
                for gate in first.lane.gates:
                    gate._span_loops()
                    first.step_out(gate)
            else:
                return True
        return False

    def _queued_cost(self) -> float:
        return sum(head.lane.queued[head.lane.gates.index(self)] for head in self._line)


class Lane:
    __slots__ = ("gates", "loop", "queued", "thread", "waiters")

    def __init__(self, gates: tuple[Gate, ...], loop: object) -> None:
        self.gates = gates
        self.loop = loop
        self.thread = loop_thread()
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.queued = [0.0] * len(gates)  # the waiters' total cost at each gate
        for gate in gates:
            if next(iter(gate._lanes.values()), self).loop is not loop:
                gate._span_loops()
            gate._lanes[gates, loop] = self

    def head(self) -> "Waiter":
        return next(iter(self.waiters))

    def add(self, waiter: "Waiter") -> None:
        self.waiters[waiter] = None
        self._count(waiter, 1)

    def remove(self, waiter: "Waiter") -> None:
        if waiter not in self.waiters:
            return
        was_head = self.head() is waiter
        del self.waiters[waiter]
        self._count(waiter, -1)
        if not was_head:
            return
        if self.waiters:
            self._promote()
        for gate in self.gates:
            waiter.step_out(gate)
            if not self.waiters:
                gate._lanes.pop((self.gates, self.loop), None)
                gate._spans_loops &= bool(gate._lanes)

    def close(self) -> None:
        for waiter in reversed(list(self.waiters)):
            self.remove(waiter)

    def _count(self, waiter: "Waiter", sign: int) -> None:
        for index, gate in enumerate(self.gates):
            gate._waiting += sign
            self.queued[index] += sign * waiter.costs[index]

    def _promote(self) -> None:
        """Put the new head in line. Wake it, and all behind it that could also go now.

        Waking them one by one would admit one caller for each turn of the event loop.
        """
        head = self.head()
        now = self.gates[0]._clock()
        for gate in self.gates:
            head.step_in(gate)
        if head.woken:
            head.expected = now
            return
        head.wake(now)
        spare = [gate._spare(now) for gate in self.gates]
        for waiter in self.waiters:
            spare = [left - cost for left, cost in zip(spare, waiter.costs, strict=True)]
            if min(spare) < 0:
                break
            waiter.wake(now)


class Waiter:
    __slots__ = ("costs", "expected", "lane", "parker", "seniority", "woken")

    def __init__(self, lane: Lane, costs: Sequence[float], parker: Parker, now: float) -> None:
        self.lane = lane
        self.costs = costs
        self.seniority = next(_arrivals)
        self.parker = parker
        self.woken = False
        self.expected = now  # when it should next look at the gates

    def wake(self, now: float) -> None:
        if not self.woken:
            self.woken = True
            self.expected = min(self.expected, now)
            self.parker.wake()

    def step_in(self, gate: Gate) -> None:
        index = bisect_left(gate._line, self.seniority, key=_seniority)
        if gate._line[index : index + 1] != [self]:
            gate._line.insert(index, self)

    def step_out(self, gate: Gate) -> None:
        index = bisect_left(gate._line, self.seniority, key=_seniority)
        if gate._line[index : index + 1] == [self]:
            del gate._line[index]
            if index == 0:
                gate._wake_first()

    def look(self, now: float) -> tuple[float, float, Gate]:
        """Return the wait as `Gate._wait` does, when to look again, and the gate in the way."""
        lane = self.lane
        if lane.head() is not self:
            return math.inf, math.inf, lane.gates[0]
        waits = [
            math.inf if gate._has_senior(self.seniority, lane.loop, now) else gate._wait(now, cost)
            for gate, cost in zip(lane.gates, self.costs, strict=True)
        ]
        longest = max(waits)
        for gate, cost, wait in zip(lane.gates, self.costs, waits, strict=True):
            # Keeping its place through a short wait elsewhere is what stops two busy gates from
            # starving a waiter that needs both. A gate with plenty to spare need not be held up.
            if wait == longest or (longest <= gate._recovery(cost) and gate._spare(now) < 2 * cost):
                self.step_in(gate)
            else:
                self.step_out(gate)
        slowest = lane.gates[waits.index(longest)]
        if longest < math.inf:
            return longest, longest, slowest
        if slowest._line[0] is self:
            return longest, slowest._recheck_in(now), slowest
        return longest, CLAIM_TIME if slowest._spans_loops else math.inf, slowest


def take_now(
    gates: tuple[Gate, ...], costs: Sequence[float], now: float, loop: object, *, may_pass: bool
) -> list[Ticket] | None:
    """Take from all the gates or from none.

    With `may_pass`, waiters do not stand in the way if there is enough for them as well: a caller
    that cannot queue should not be refused only because they have yet to run.
    """
    for gate, cost in zip(gates, costs, strict=True):
        if gate._has_senior(math.inf, loop, now) and not (
            may_pass and gate._spare(now) >= gate._queued_cost() + cost
        ):
            return None
        if gate._wait(now, cost):
            return None
    return _take_all(gates, costs, now)


def _take_all(gates: tuple[Gate, ...], costs: Sequence[float], now: float) -> list[Ticket]:
    return [gate._take(now, cost) for gate, cost in zip(gates, costs, strict=True)]


def _refuse_if_hopeless(
    gates: tuple[Gate, ...], costs: Sequence[float], now: float, limit: float
) -> None:
    """Refuse a newcomer that has no room to queue, or whose wait is known to pass `limit`."""
    closed = [gate for gate in gates if gate._waiting >= gate._max_waiters or gate._refuses(now)]
    if closed or limit < math.inf:
        waits = {
            gate: gate._forecast(now, cost, gate._queued_cost())
            for gate, cost in zip(gates, costs, strict=True)
        }
        slowest = max(closed or gates, key=waits.__getitem__)
        if closed or limit <= 0 or waits[slowest] > limit + EPSILON:
            raise slowest._rejection(waits[slowest])


def _refuse_to_block_own_loop(gates: tuple[Gate, ...]) -> None:
    if thread := loop_thread():
        for gate in gates:
            lanes = gate._lanes.values()
            if gate._is_held_by(thread) or any(lane.thread == thread for lane in lanes):
                raise RuntimeError(
                    f"this would block the event loop while waiting for its own tasks at {gate!r}: "
                    "use the async form (`async with`, `async for` or `await`)"
                )


async def wait_at(
    gates: tuple[Gate, ...],
    costs: Sequence[float],
    runtime: Runtime,
    patience: float,
    max_wait: float,
) -> list[Ticket]:
    """Take `costs` from `gates` at one instant, waiting in line as long as both limits allow."""
    limit = min(patience, max_wait)
    loop = runtime.loop()
    waiter = None
    try:
        with LOCK:
            for gate in gates:
                began = gate._now()
                if gate._spans_loops and len(gate._lanes) > len(gate._line):
                    gate._close_dead_lanes()  # passed while stalled, they are in no line
            clock = gate._clock
            cannot_queue = limit <= 0 or any(each._waiting >= each._max_waiters for each in gates)
            if tickets := take_now(gates, costs, began, loop, may_pass=cannot_queue):
                return tickets
            _refuse_if_hopeless(gates, costs, began, limit)
            if not runtime.is_async:
                _refuse_to_block_own_loop(gates)
            lane = gate._lanes.get((gates, loop)) or Lane(gates, loop)
            waiter = Waiter(lane, costs, runtime.parker(), began)
            lane.add(waiter)

        while True:
            with LOCK:
                now = clock()
                left = began + limit - now
                wait, timeout, slowest = waiter.look(now)
                if not wait:
                    tickets = _take_all(gates, costs, now)
                    break
                if wait < math.inf and (wait > max(left, 0) + EPSILON or slowest._refuses(now)):
                    raise slowest._rejection(wait)
                if left <= EPSILON:
                    if patience < max_wait:
                        raise OutOfTime
                    raise slowest._rejection(slowest._forecast(now, 1, slowest._queued_cost()))
                timeout = min(timeout, left)
                waiter.parker = runtime.parker()
                waiter.woken, waiter.expected = False, now + timeout
            gate = slowest
            await park(waiter.parker, clock, timeout, certain=wait < math.inf)
            if runtime.is_cancelled():  # in the same tick as the wake-up
                await runtime.checkpoint()
    finally:
        if waiter is not None:
            with LOCK:
                waiter.lane.remove(waiter)

    if report.listeners:
        try:
            report.emit(events.Waited(gate.name, gate._kind, now - began))
        except BaseException:
            exit_all(gates, tickets, UNUSED)
            raise
    return tickets
