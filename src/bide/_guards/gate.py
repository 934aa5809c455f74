"""A gate makes a guard of a machine: it adds the lock, the clock, the queue and time limits."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from .. import events
from .._args import Duration, count_limit
from .._errors import OutOfTime
from .._runtime import EPSILON, fake_clocks, loop_thread, monotonic, park
from .._runtime.clock import library, real_time
from .._runtime.context import PRIORITIES
from .._runtime.lock import LOCK, acquire_lock, release_lock
from .._telemetry import report
from .._timing.durations import Durations
from .crowd import MOST_WAITERS
from .machine import Machine
from .protocol import (
    ASYNCIO_CALLER,
    NO_OUTCOME,
    UNUSED,
    Activity,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    Pending,
    Ticket,
    Verdict,
)
from .queue import CLAIM_TIME, Lane, Queue, Waiter, order_of_newcomer

M = TypeVar("M", bound=Machine, covariant=True)
# Around a wait. It may give a check to repeat, which raises if the wait could never end.
Watch: TypeAlias = contextlib.AbstractContextManager[Callable[[], None] | None]

# The first in line repeats that check at doubling intervals, until it has waited this long.
_WATCHED_FOR = 60.0


class Debit(InnerGuard):
    """A guard that is one debit at a gate. A policy makes all its debits at one instant."""

    gate: "Gate[Machine]"
    cost: float = 1

    def admitted(self, ticket: Ticket) -> Ticket:
        """Hear of a debit that was made for this guard, outside the lock."""
        return ticket


class Gate(Debit, Generic[M]):
    # Whether a waiter is refused as soon as its delay is known to be too long. If not, it first
    # waits as long as it may.
    is_certain = True

    def __init__(
        self,
        machine: M,
        name: str | None,
        max_wait: Duration | None,
        max_waiters: int | None = None,
        *,
        watches_crowd: bool = False,
    ) -> None:
        super().__init__(name, max_wait)
        self.machine = machine
        self.max_waiters = count_limit("max_waiters", max_waiters, least=0)
        self.queue = Queue(machine, watches_crowd=watches_crowd)
        self.durations = Durations()  # of calls that succeeded, as far as they were timed

    @property
    def gate(self) -> "Gate[M]":  # type: ignore[override]
        return self

    def try_enter(self, caller: InnerCaller, cost: float = 1.0) -> Ticket | None:
        queue = self.queue
        try:
            acquire_lock()  # a third of the cost of `with`
            if queue.line:
                return None
            is_trio = caller is not ASYNCIO_CALLER and library.name  # whose clock may be a test's
            if queue.clock is monotonic and not (fake_clocks or is_trio):
                return self.machine.try_debit(real_time.read(), cost)
            return self.machine.try_debit(queue.now(), cost)
        finally:
            try:  # noqa: SIM105
                release_lock()
            except RuntimeError:  # a KeyboardInterrupt ended the wait for it
                pass

    async def enter(self, caller: InnerCaller, cost: float = 1) -> Ticket:
        return (await wait_at((self,), (cost,), caller))[0]

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        with LOCK:
            self.machine.record(self.queue.now(), ticket, verdict, outcome)
            self.queue.wake_first()
        return None

    def ready_in(self, caller: InnerCaller, cost: float = 1) -> float:
        with LOCK:
            now = self.queue.now()
            if self.machine.refusal(now, caller) is not None:
                return math.inf
            if (line := self.queue.line) and line[-1].rank > PRIORITIES.index(caller.priority):
                return 0.0  # if it waited outside the line, a lower priority could take its turn
            return self.machine.forecast(now, cost, 0)

    def goes_first(self, caller: InnerCaller) -> bool:
        """Whether a newcomer is served before those of its priority who already wait."""
        return self.queue.is_crowded

    def has_room(self) -> bool:
        most = MOST_WAITERS if self.queue.is_crowded else math.inf
        return self.queue.waiting < min(self.max_waiters, most)

    def watch_wait(self, caller: InnerCaller) -> Watch:
        return _UNWATCHED

    def activity(self) -> Activity:
        return Activity.IN_USE if self.queue.waiting else Activity.AT_REST

    def gauges(self) -> dict[str, object]:
        return {"waiting": self.queue.waiting}

    def after_fork(self) -> None:
        self.queue.forget_waiters()


_UNWATCHED = contextlib.nullcontext()
Gates = Sequence[Gate[Machine]]


def debit_now(
    gates: Gates, costs: Sequence[float], now: float, order: float = math.inf, *, may_pass: bool
) -> list[Ticket] | None:
    """Debit all the gates or none, for a caller whose place would be `order`. Under the lock.

    With `may_pass`, waiters do not stand in the way if there is enough for them as well: a caller
    that cannot queue should not be refused only because they have yet to run.
    """
    for gate, cost in zip(gates, costs, strict=True):
        if gate.queue.has_senior(order, None, now) and not (
            may_pass and gate.machine.available(now) >= gate.queue.cost_ahead() + cost
        ):
            return None
        if gate.machine.delay(now, cost):
            return None
    return [gate.machine.debit(now, cost) for gate, cost in zip(gates, costs, strict=True)]


class _Wait:
    """One caller's wait. If there is a bulkhead, it is the first of the gates.

    The bulkhead's `max_wait` and `max_waiters` apply while it is the one in the way. The others'
    apply the rest of the time, and the shortest of them counts.
    """

    __slots__ = ("_began", "_caller", "_costs", "_gates", "_lane", "_slot_time", "_waiter")

    def __init__(self, gates: Gates, costs: Sequence[float], caller: InnerCaller) -> None:
        self._gates, self._costs, self._caller = gates, costs, caller

    def _in_the_way(self, index: int) -> Gates:
        gates = self._gates
        if gates[0].kind != "bulkhead":
            return gates
        return gates[1:] if index else gates[:1]

    def _allowance(self, gates: Gates, waited: float) -> float:
        return min([gate.wait_left(self._caller, waited) for gate in gates], default=math.inf)

    def join(self) -> list[Ticket] | None:
        """Debit at once, or join the line, or raise if that is hopeless."""
        gates, costs, caller = self._gates, self._costs, self._caller
        for gate in gates:
            now = gate.queue.now()
            gate.queue.sweep(now)
            gate.queue.count_crowd(now, is_new=caller.number == 1)
        rank = PRIORITIES.index(caller.priority)
        order = order_of_newcomer(rank, newest_first=any(each.goes_first(caller) for each in gates))
        first = gates[0]
        has_slot = len(gates) > 1 and first.machine.available(now) > first.queue.cost_ahead(rank)
        blockers = self._in_the_way(has_slot)
        limit = min(self._allowance(blockers, 0.0), caller.time_left())
        full = [gate for gate in blockers if not gate.has_room()]
        if tickets := debit_now(gates, costs, now, order, may_pass=limit <= 0 or bool(full)):
            return tickets
        for gate in gates:
            if (retry_after := gate.machine.refusal(now, caller)) is not None:
                raise gate.rejection(retry_after)
        if full or min(limit, caller.time_left()) < math.inf:
            forecasts = {
                gate: gate.machine.forecast(now, cost, gate.queue.cost_ahead(rank))
                for gate, cost in zip(gates, costs, strict=True)
            }
            for candidates, most in ((blockers, limit), (gates, caller.time_left())):
                slowest = max(candidates, key=forecasts.__getitem__)
                if most <= 0 or (forecasts[slowest] > most + EPSILON and slowest.is_certain):
                    raise slowest.rejection(forecasts[slowest])
            for gate in full:
                if not gate.queue.make_room(order):
                    raise gate.rejection(forecasts[gate])
        if not caller.is_async:
            _refuse_to_block_own_loop(gates)
        queues, loop = tuple(gate.queue for gate in gates), caller.runtime.loop()
        is_first = caller.number == 1
        self._waiter = Waiter(costs, order, caller.runtime.parker(), now, is_first=is_first)
        self._lane = first.queue.lanes.get((queues, loop, rank)) or Lane(queues, loop, rank)
        self._lane.add(self._waiter)
        self._began, self._slot_time = now, self._lane.time_at_first(now)
        return None

    def _look(self, now: float) -> tuple[float, float]:
        """Return the delay, which is 0 if it may debit, and when to look again. Or raise."""
        gates, lane, waiter, caller = self._gates, self._lane, self._waiter, self._caller
        if waiter.dropped_by is not None:
            raise gates[lane.queues.index(waiter.dropped_by)].rejection(math.inf)
        delay, timeout = lane.look(now) if lane.head() is waiter else (math.inf, math.inf)
        blocker, time_left = gates[lane.blocker], caller.time_left()
        if not delay:
            rest = max([gate.queue.defers(now, now - self._began) for gate in gates])
            if rest and rest < min(time_left, self._allowance(gates, now - self._began)):
                return rest, rest
            if time_left < math.inf:
                self._refuse_if_too_late(now, time_left)
            return 0.0, 0.0
        if (retry_after := blocker.machine.refusal(now, caller)) is not None:
            raise blocker.rejection(retry_after)
        waited, blockers = now - self._began, self._in_the_way(lane.blocker)
        if blockers is not gates and len(gates) > 1:
            for_slot = lane.time_at_first(now) - self._slot_time
            waited, other = (
                (waited - for_slot, for_slot) if lane.blocker else (for_slot, waited - for_slot)
            )
            # The other kind may get in the way while this waiter sleeps.
            others = self._in_the_way(not lane.blocker)
            timeout = min(timeout, max(self._allowance(others, other), CLAIM_TIME))
        allowance = self._allowance(blockers, waited)
        left = min(allowance, time_left)
        if max(left, 0) + EPSILON < delay < math.inf and blocker.is_certain:
            raise blocker.rejection(delay)
        if left <= EPSILON:
            if time_left < allowance:
                raise OutOfTime
            raise blocker.rejection(blocker.machine.forecast(now, 1, blocker.queue.cost_ahead()))
        return delay, min(timeout, left)

    def _refuse_if_too_late(self, now: float, time_left: float) -> None:
        """A call that will not finish in its time would only take another's turn."""
        for gate in self._gates:
            is_contended = gate.queue.waiting > max(1.0, gate.machine.available(now))
            if time_left < (gate.durations.most if is_contended else gate.durations.least):
                raise gate.rejection(math.inf)

    async def finish(self, check: Callable[[], None] | None) -> tuple[list[Ticket], float]:
        """Return the tickets, and the time waited."""
        gates, waiter, caller = self._gates, self._waiter, self._caller
        runtime, clock = caller.runtime, gates[0].queue.clock
        while True:
            with LOCK:
                now = clock()
                blocker = self._lane.blocker
                delay, timeout = self._look(now)
                if not delay:
                    self._lane.blocker = blocker
                    pairs = zip(gates, self._costs, strict=True)
                    return [
                        gate.machine.debit(now, cost) for gate, cost in pairs
                    ], now - self._began
                if check is not None and self._lane.head() is waiter:
                    if (waited := now - self._began) > CLAIM_TIME / 2:
                        check()
                    if waited < _WATCHED_FOR:
                        timeout = min(timeout, max(CLAIM_TIME, waited))
                waiter.parker = runtime.parker()
                waiter.is_woken, waiter.expected = False, now + timeout
            await park(waiter.parker, clock, timeout, certain=delay < math.inf)
            if runtime.is_cancelled():  # in the same tick as the wake-up
                await runtime.checkpoint()

    def leave(self) -> Gate[Machine]:
        """Leave the line, and return the gate that was last in the way."""
        with LOCK:
            self._lane.remove(self._waiter)
            return self._gates[self._lane.blocker]


async def wait_at(gates: Gates, costs: Sequence[float], caller: InnerCaller) -> list[Ticket]:
    """Debit `costs` from `gates` at one instant, waiting in line as long as the limits allow."""
    wait = _Wait(gates, costs, caller)
    with LOCK:
        if tickets := wait.join():
            return tickets
    try:
        with gates[0].watch_wait(caller) as check:
            tickets, waited = await wait.finish(check)
    finally:
        blocker = wait.leave()
    if report.listeners:
        try:
            report.emit(events.Waited(blocker.name, blocker.kind, waited))
        except BaseException:
            for gate, ticket in zip(gates, tickets, strict=True):
                gate.exit(ticket, UNUSED, NO_OUTCOME)
            raise
    return tickets


def _refuse_to_block_own_loop(gates: Gates) -> None:
    if thread := loop_thread():
        for gate in gates:
            holders, lanes = gate.machine.holders(), gate.queue.lanes.values()
            is_held = holders and all(holder.thread == thread for holder in holders)
            if is_held or any(lane.thread == thread for lane in lanes):
                raise RuntimeError(
                    f"this would block the event loop while waiting for its own tasks at a "
                    f"{gate.kind}: use the async form (`async with`, `async for` or `await`)"
                )
