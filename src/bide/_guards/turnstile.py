"""Sharing an event loop between the requests that it runs and those that it has yet to read.

A handler that never awaits ends before the next begins, so a bulkhead never fills. The queue is then
in the sockets, where nobody can order or cut it. A turnstile moves it into the bulkhead's line:

- Requests start in turns. A turn begins with its first request and lasts `_TURN`. Requests that
  take next to no time prolong it, since to refuse one would cost as much as to serve it.
- The next turn waits until the loop has made a few passes in which no request arrived. That shows
  that the sockets are drained, which the loop's lag does not: libuv accepts one connection a pass.
- A priority whose line has stood for `_STANDING` and has lost a request is served newest first,
  because the oldest are the next to be given up.
- While that lasts, starts are spaced by what a request costs the loop. Otherwise handlers that
  await first and compute later would all be let in while the first of them sleeps.
"""

import itertools
import math
import time

from .._errors import BulkheadFullError
from .._runtime import async_runtime, monotonic
from .._runtime.context import Priority, situation
from .._runtime.lock import LOCK
from .._runtime.passes import each_pass
from .gate import Gate
from .machine import Machine
from .protocol import InnerCaller, InnerGuard, InnerOutcome, Ticket, Verdict
from .queue import Queue

_TURN = 0.005
_CHEAP = 0.0005
_QUIET_PASSES = 4
# A loop that is kept busy by other work is never quiet. After this long, requests get as long again.
_STARVED = 0.1
_STANDING = 0.5
# What a request costs is measured over this long, and is taken a little low so that the loop fills.
_COST_PERIOD = 0.25
_COST_SHARE = 0.8


class Turns(Machine):
    """The turns of one loop. It is told of each of the loop's passes while a turn is not settled."""

    def __init__(self) -> None:
        self.has_arrival = False
        self.restart()

    def restart(self) -> None:
        self.ends = math.inf  # of the present turn. Infinite while the next has yet to begin.
        self.started = 0  # requests, in the latest turn
        self._length = _TURN
        self._quiet = 0
        self.pace(0.0, 0.0)

    def pace(self, now: float, cost: float) -> None:
        self._cost, self._paid_until = cost, now

    def delay(self, now: float, cost: float) -> float:
        if now > self.ends:
            return math.inf
        return max(0.0, self._paid_until - now - _TURN) if self._cost else 0.0

    def debit(self, now: float, cost: float) -> Ticket:
        if self.ends == math.inf:
            self.ends, self.started = now + self._length, 0
        elif self.ends < now + _TURN:
            self.ends += _CHEAP
        if self._cost:
            self._paid_until = max(self._paid_until, now) + self._cost
        self.started += 1
        self._quiet = 0
        return True

    def available(self, now: float) -> float:
        return self.started if now <= self.ends else 0

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        pass

    def hear_pass(self, now: float) -> bool:
        """Return whether the next turn may begin."""
        self._quiet = 0 if self.has_arrival else self._quiet + 1
        self.has_arrival = False
        is_drained = self._quiet >= _QUIET_PASSES
        if is_drained or now > self.ends + _STARVED:
            self.ends, self._length = math.inf, _TURN if is_drained else _STARVED
        return self.ends == math.inf


class _Line(Queue):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.overloaded: set[Priority] = set()

    @property
    def is_crowded(self) -> bool:
        """It is asked in the task that joins the line."""
        return situation().priority in self.overloaded


class Arrival(InnerCaller):
    """A request that has to wait."""

    def __init__(self) -> None:
        super().__init__(async_runtime())
        self.arrived = self.now()


class Turnstile(Gate[Turns]):
    """Stands beside `bulkhead` on one loop, and is debited at the same instant."""

    kind = "bulkhead"
    rejected_error = BulkheadFullError
    is_certain = hears_success = False
    queue: _Line

    def __init__(self, bulkhead: InnerGuard) -> None:
        # A bulkhead that lets nobody wait for a slot still means those who have one to be served.
        super().__init__(Turns(), bulkhead.name, max(bulkhead.max_wait, _STANDING))
        self.queue = _Line(self.machine)
        self._bulkhead = bulkhead
        self._lines: dict[Priority, tuple[float, int]] = {}  # since when, and how many wait
        self._period: tuple[float, float] | None = None  # when it began, and the CPU time then
        self._starts = 0
        self._is_watching = False

    def is_open(self, now: float) -> bool:
        """Whether a request may start without joining the line. If it does, call `start`."""
        return now <= self.machine.ends and not self._lines

    def start(self, now: float) -> None:
        self.machine.debit(now, 1)
        self.admitted(True)

    def admitted(self, ticket: Ticket) -> Ticket:
        self._starts += 1
        if not self._is_watching:
            self._is_watching = True
            each_pass(self._hear_pass)
        return ticket

    def try_enter(self, caller: InnerCaller, cost: float = 1) -> Ticket | None:
        ticket = super().try_enter(caller, cost)
        return ticket and self.admitted(ticket)

    async def enter(self, caller: InnerCaller, cost: float = 1) -> Ticket:
        return self.admitted(await super().enter(caller, cost))

    def _hear_pass(self) -> bool:
        now = self.queue.clock()
        self._is_watching = not self.machine.hear_pass(now)
        if not self._is_watching and self.queue.line:
            # All at once, since other work may make each pass longer than a turn.
            with LOCK:
                waiters = itertools.chain.from_iterable(lane.waiters for lane in self.queue.line)
                for waiter in itertools.islice(waiters, 2 * self.machine.started):
                    waiter.wake(now)
        return self._is_watching

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        """The time spent in waiting for a slot counts too."""
        assert isinstance(caller, Arrival)
        return self.max_wait - (caller.now() - caller.arrived)

    def has_room(self) -> bool:
        most = self._bulkhead.max_waiters + self._bulkhead.gauges().get("limit", 1)
        return bool(self.queue.waiting < most) and super().has_room()

    # Whether the line is hopeless.

    def hear_join(self, caller: Arrival) -> None:
        since, count = self._lines.get(caller.priority, (caller.arrived, 0))
        self._lines[caller.priority] = since, count + 1

    def hear_leave(self, caller: Arrival, *, is_lost: bool) -> None:
        priority, overloaded, now = caller.priority, self.queue.overloaded, caller.now()
        since, count = self._lines.pop(priority)
        if count > 1:
            self._lines[priority] = since, count - 1
            if is_lost and now - since >= _STANDING:
                overloaded.add(priority)
        else:
            overloaded.discard(priority)
        self._measure_cost(now)

    def _measure_cost(self, now: float) -> None:
        if not self.queue.overloaded or self.queue.clock is not monotonic:
            self._period = None
            self.machine.pace(now, 0.0)
        elif self._period is None or (now - self._period[0] > _COST_PERIOD and self._starts):
            spent = time.thread_time()
            if self._period is not None:
                self.machine.pace(now, _COST_SHARE * (spent - self._period[1]) / self._starts)
            self._period, self._starts = (now, spent), 0
