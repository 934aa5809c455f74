"""The circuit breaker: the guard around the state machine in `circuit`."""

import dataclasses
import math
from typing import Any

from .._args import UNSET, Duration, Unset, flag
from .._errors import CircuitOpenError, RejectedError
from .._match import On, matcher
from .._runtime import context, loop_thread
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff
from ..events import BreakerState
from . import nesting
from .circuit import CLOSED, HALF_OPEN
from .circuit_setup import make_circuit, result_of, verdict_on
from .gate import Gate, wait_at
from .outage import Result
from .outage_wait import is_latecomer, outage_wait_left, spare_attempt
from .period import Pass, Permit
from .permits import CALL, CHECK, UNCOUNTED, Permits
from .protocol import (
    FAILURE,
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    UNUSED,
    Activity,
    InnerBreaker,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    Ticket,
    Verdict,
)
from .shells import OwnGuard

_CHEAP_ATTEMPTS = 3  # of the usual five


@dataclasses.dataclass(frozen=True)
class BreakerStatistics:
    """A breaker at one instant.

    Attributes:
        state: Closed, open or half-open.
        calls: The calls in the window. Each change of state empties it.
        failures: The failures among them.
        consecutive_failures: The failures since the last success.
        retry_after: The seconds left of the open time; `None` if not open, or forced open.
        probes: The probes in flight.
        waiting: The callers in the queue.
    """

    state: BreakerState
    calls: int
    failures: int
    consecutive_failures: int
    retry_after: float | None
    probes: int
    waiting: int


class BreakerGate(Gate[Permits], InnerBreaker):
    """A ticket is a `Permit`, or the circuit's `Pass`."""

    rejected_error = CircuitOpenError
    free_ticket: Pass
    reported_as: InnerGuard | None = None  # a guard that holds this one

    def __init__(
        self, permits: Permits, on: On | None, name: str | None, max_wait: Duration | Unset | None
    ) -> None:
        self.is_certain = max_wait is not UNSET
        given = 0 if max_wait is UNSET else max_wait
        super().__init__(permits, name, given, watches_crowd=max_wait is UNSET)
        self.on = None if on is None else matcher(on)
        self.circuit, self.free_ticket = permits.circuit, permits.circuit.free_pass

    def is_passable(self) -> bool:
        return (self.free_ticket.is_valid or self.circuit.is_free) and not self.queue.line

    def try_enter(self, caller: InnerCaller, cost: float = CALL) -> Ticket | None:
        # A batch's calls are all timed, as only their order tells its bad items from an outage.
        ticket, change = self.free_ticket, context.changes.get()
        if ticket.spare > 0 and (change is None or change.situation.batch is None):
            ticket.spare -= 1
            return ticket
        if not self.circuit.is_free:
            return None
        with LOCK:
            now = self.queue.now()
            if not self.circuit.delay(now) and self.circuit.is_free:
                return self.circuit.admit(now)
        return None

    async def enter(self, caller: InnerCaller, cost: float = CALL) -> Ticket:
        with LOCK:
            if self._is_latecomer(caller) and self.circuit.delay(self.queue.now()):
                self.circuit.hurry(self.queue.now())
                self.queue.wake_first()
            ticket = self._admit_now(caller, cost, is_next=not self.queue.line)
            is_refused = ticket is None and not self.queue.line and not self._may_queue(caller)
            wait = self.circuit.delay(self.queue.clock()) if is_refused else 0.0
        if ticket is None:
            self.announce()
            if wait:
                raise self.rejection(wait)
            [ticket] = await wait_at((self,), (cost,), caller)
        return self._admitted(ticket, caller)

    async def check(self, caller: InnerCaller) -> None:
        await self.enter(caller, CHECK)
        # A failed probe uses an attempt, so a call that has few left lets the others go first.
        for _ in range(min(caller.number - _CHEAP_ATTEMPTS, 2)):
            if self.queue.line and self._is_costly_probe(caller):
                await self.enter(caller, CHECK)

    def goes_first(self, caller: InnerCaller) -> bool:
        return self.queue.is_crowded or self._is_latecomer(caller)

    def _is_latecomer(self, caller: InnerCaller) -> bool:
        """The outage may be only a run of bad jobs, which the newest is likeliest to be past."""
        if self.is_certain or self.queue.is_crowded or self.circuit.rules.fixed_open_time:
            return False
        return is_latecomer(caller, self.circuit.outage_age(self.queue.now()))

    def _is_costly_probe(self, caller: InnerCaller) -> bool:
        """Whether it has few attempts left, and time to wait."""
        if caller.number <= _CHEAP_ATTEMPTS or self.circuit.state is CLOSED or self.is_certain:
            return False
        with LOCK:
            return self.wait_left(caller, math.inf) > 0

    async def permit(self, caller: InnerCaller) -> Ticket | None:
        with LOCK:
            ticket = self._admit_now(caller, CALL, is_next=True)
        return ticket and self._admitted(ticket, caller)

    def _admit_now(self, caller: InnerCaller, cost: float, *, is_next: bool) -> Permit | None:
        now = self.queue.now()
        if not self.machine.delay(now, cost) and is_next:
            return self.machine.debit(now, cost)
        if nesting.holds(self):
            return UNCOUNTED
        # The ramp only delays calls, so it lets those pass that it would have to refuse.
        if self.circuit.state is CLOSED and not self._may_queue(caller):
            return self.machine.debit(now, cost)
        return None

    def _may_queue(self, caller: InnerCaller) -> bool:
        if not caller.may_wait:
            return False
        if self.is_certain:
            return self.max_wait > 0
        return caller.may_retry and self._wait_by_default(caller, 0.0) > 0

    def _admitted(self, permit: Permit, caller: InnerCaller) -> Permit:
        try:
            if permit is not UNCOUNTED and not self.circuit.is_free:
                permit.is_blocking = not caller.is_async
                permit.is_costly = self.queue.waiting > 2 and self._is_costly_probe(caller)
                nesting.hold(self, permit)
            self.announce()
        except BaseException:
            self.exit(permit, UNUSED, NO_OUTCOME)
            raise
        return permit

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        waited += caller.waited_for(self)
        return self.max_wait - waited if self.is_certain else self._wait_by_default(caller, waited)

    def _wait_by_default(self, caller: InnerCaller, waited: float) -> float:
        if self._is_forced() or (not caller.is_async and self._needs_loop_of(caller)):
            return 0.0
        now, crowd = self.queue.clock(), self.queue.crowd
        crowded_for = crowd.age(now) if crowd is not None and crowd.is_growing else 0.0
        return outage_wait_left(caller, waited, self.circuit.outage_age(now), crowded_for)

    def _needs_loop_of(self, caller: InnerCaller) -> bool:
        """Whether to block this thread would hold up the tasks that a waiter depends on."""
        if not (thread := loop_thread()):
            return False
        own = caller.runtime.loop()
        lanes = (lane for lane in self.queue.lanes.values() if lane.loop is not own)
        probes = self.circuit.probes
        return thread in (*(lane.thread for lane in lanes), *(probe.thread for probe in probes))

    def judge(self, outcome: InnerOutcome) -> Verdict:
        is_unfair = not self.circuit.latency.samples and outcome.elapsed < outcome.spent_before
        return NEUTRAL if outcome.is_cut_short and is_unfair else verdict_on(outcome, self.on)

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        if type(ticket) is Pass and verdict is SUCCESS and ticket.succeed():
            return
        if ticket is UNCOUNTED:
            return
        nesting.release(ticket)
        circuit, result = self.circuit, result_of(verdict, outcome)
        caller = outcome.caller
        is_retry = caller.number > 1
        if verdict is FAILURE:  # a pool may have kept the call's earlier failures to itself
            is_retry = caller.notes.setdefault((self, "failed"), caller.number) < caller.number
        with LOCK:
            now = self.queue.now()
            permit = ticket
            if type(ticket) is Pass:
                permit = circuit.permit_of(ticket, now - outcome.elapsed, result)
            circuit.record(now, permit, result, is_retry=is_retry)
            if result is Result.SUCCESS and permit.is_timed:
                self.durations.add(now - permit.began)
            elif verdict is FAILURE and not self.machine.shadow:
                spare_attempt(circuit, now, outcome)
            self.free_ticket = circuit.free_pass
            self.queue.wake_first()
        if circuit.changes:
            self.announce()

    async def answered(self, ticket: Ticket) -> Ticket:
        """A stream may stay open for hours, which is neither silence nor a place in the ramp."""
        if not self.circuit.is_automatic and ticket not in self.circuit.probes:
            return ticket
        self.exit(ticket, SUCCESS, NO_OUTCOME)
        with LOCK:
            return self.circuit.follow(self.queue.now())

    def announce(self) -> None:
        """Wake waiters and report each change of state or limit. Called without the lock."""
        circuit = self.circuit
        if circuit.changes:
            with LOCK:
                changes, circuit.changes = circuit.changes, []
                self.queue.wake_first()
            report.guard_changed(self.reported_as or self)
            for change in changes:
                report.emit(dataclasses.replace(change, name=self.name))

    def ready_in(self, caller: InnerCaller, cost: float = CALL) -> float:
        if self.circuit.state is CLOSED or nesting.holds(self):
            return 0.0
        if self._is_forced() and not self.max_wait:
            return math.inf
        with LOCK:
            if not self.is_certain and self.wait_left(caller, 0.0) > 0:
                return 0.0  # the retry waits in the queue, where a recovery wakes it
        return super().ready_in(caller)

    def _is_forced(self) -> bool:
        return self.circuit.reopens_at == math.inf and not self.machine.shadow

    def rejection(self, wait: float) -> RejectedError:
        # While a probe is out, the last open time is the best guess there is.
        circuit = self.circuit
        is_probing = circuit.state is HALF_OPEN or circuit.probes_elsewhere
        return super().rejection(circuit.open_for.latest if is_probing else wait)

    def activity(self) -> Activity:
        circuit = self.circuit
        if circuit.probes:
            return Activity.IN_USE
        with LOCK:
            troubled = circuit.state is not CLOSED or circuit.window(self.queue.clock())[1] > 0
        return max(super().activity(), Activity(troubled))

    def gauges(self) -> dict[str, object]:
        return super().gauges() | {"state": self.circuit.state}

    def after_fork(self) -> None:
        super().after_fork()
        self.circuit.forget_calls()

    def describe(self) -> str:
        state = self.circuit.state_at(self.queue.clock())
        return f"{state}{', shadow' if self.machine.shadow else ''}"

    def force_open(self) -> None:
        with LOCK:
            self.circuit.open(self.queue.now(), math.inf)
            self.queue.wake_all()
        self.announce()

    def reset(self) -> None:
        with LOCK:
            self.circuit.reset()
        self.announce()

    def statistics(self) -> BreakerStatistics:
        circuit = self.circuit
        with LOCK:
            now = self.queue.now()
            delay = circuit.delay(now)
            statistics = BreakerStatistics(
                circuit.state_at(now),
                *circuit.window(now),
                circuit.consecutive_failures,
                delay if 0 < delay < math.inf else None,
                len(circuit.probes),
                self.queue.waiting,
            )
        self.announce()
        return statistics


def breaker_gate(
    name: str | None,
    *,
    on: On | None = None,
    max_wait: Duration | Unset | None = UNSET,
    shadow: bool = False,
    **rules: Any,
) -> BreakerGate:
    """Check the arguments, which are `CircuitBreaker`'s."""
    permits = Permits(make_circuit(**rules), shadow=flag("shadow", shadow))
    return BreakerGate(permits, on, name, max_wait)


class CircuitBreaker(OwnGuard[BreakerGate]):
    """Holds calls back while a dependency is down, and probes it until it recovers.

    By default it opens on a run of failures that the recent failure rate cannot explain, or on
    calls that go unanswered far longer than usual. It then lets concurrency grow back gradually.

    Args:
        name: The name in errors, events and metrics.
        on: The errors that are failures. If unset, those of the policy's `on` (any `Exception` if
            that is empty or the breaker is alone), less throttling.
        consecutive: In place of the default rules, open after exactly this many failures in a
            row. `None` leaves only `failure_rate`.
        failure_rate: Also open when this share of the window has failed. If unset, it is 0.5 when
            the window, `min_calls` or `consecutive=None` is given, and otherwise off.
        window_calls: The window, as a number of calls; 100 if unset.
        window: The window as a length of time, instead.
        min_calls: The calls that the window needs before `failure_rate` applies; 20 if unset.
        slow_after: A call that takes longer than this is a failure.
        open_for: How long to stay open: a duration, or a schedule that grows while the dependency
            stays down. If unset, it grows to about 2 s.
        probes: The calls admitted at a time while half-open.
        successes: The successful probes that close the breaker.
        probe_timeout: After this long, a probe no longer keeps the next one out. If unset, it
            follows the latency, up to 30 s.
        max_wait: How long a caller may wait for recovery: 0 to fail fast, `None` for no limit. If
            unset, only the calls of a policy that retries wait, for as long as suits their caller.
        shadow: Record and change state, but never hold a call back.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        on: On | None = None,
        consecutive: int | Unset | None = UNSET,
        failure_rate: float | Unset | None = UNSET,
        window_calls: int | Unset = UNSET,
        window: Duration | None = None,
        min_calls: int | Unset = UNSET,
        slow_after: Duration | None = None,
        open_for: Backoff | Unset = UNSET,
        probes: int = 1,
        successes: int = 1,
        probe_timeout: Duration | Unset = UNSET,
        max_wait: Duration | Unset | None = UNSET,
        shadow: bool = False,
    ) -> None:
        gate = breaker_gate(
            name,
            on=on,
            max_wait=max_wait,
            shadow=shadow,
            consecutive=consecutive,
            failure_rate=failure_rate,
            window_calls=window_calls,
            window=window,
            min_calls=min_calls,
            slow_after=slow_after,
            open_for=open_for,
            probes=probes,
            successes=successes,
            probe_timeout=probe_timeout,
        )
        super().__init__(gate)

    @property
    def state(self) -> BreakerState:
        """`"closed"`, `"open"` or `"half_open"`."""
        return self.statistics().state

    def force_open(self) -> None:
        """Reject every call until `reset()`."""
        self._inner.force_open()

    def reset(self) -> None:
        """Close the breaker, and forget its failures."""
        self._inner.reset()

    def statistics(self) -> BreakerStatistics:
        """Return a frozen snapshot."""
        return self._inner.statistics()
