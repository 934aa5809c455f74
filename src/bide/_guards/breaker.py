"""The circuit breaker: the guard around the state machine in `circuit`."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from .. import events
from .._args import UNSET, Duration, Unset, count, count_limit, flag, number, time_limit
from .._errors import AttemptTimeoutError, CircuitOpenError, RejectedError, TryAgain
from .._match import On, matcher, matches
from .._runtime import loop_thread
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff, Exponential, Ladder
from ..events import BreakerState
from . import nesting
from .circuit import CLOSED, HALF_OPEN, Circuit, Period, Permit, Rules
from .gate import Gate, wait_at
from .machine import Machine
from .outage_wait import outage_wait_left
from .protocol import (
    FAILURE,
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    UNUSED,
    Activity,
    InnerBreaker,
    InnerCaller,
    InnerOutcome,
    Ticket,
    Verdict,
)
from .shells import OwnGuard

DEFAULT_OPEN_FOR = Exponential(0.5, 2.5, factor=1.3, jitter="equal")
_DEFAULT_MIN_CALLS = 20
# Costs in the queue: a policy's early check takes nothing, a call takes a permit.
_CHECK, _CALL = 0, 1


@dataclass(frozen=True)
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


class Permits(Machine):
    def __init__(self, circuit: Circuit, *, shadow: bool) -> None:
        self.circuit, self.shadow = circuit, shadow
        self.down_since = math.inf

    def delay(self, now: float, cost: float) -> float:
        return 0.0 if self.shadow else self.circuit.wait(now)

    def debit(self, now: float, cost: float) -> Permit:
        if cost == _CHECK or self.circuit.wait(now):  # in shadow, it would have been refused
            return Permit(None, now)
        return self.circuit.admit(now, loop_thread())

    def available(self, now: float) -> float:
        return math.inf if self.circuit.state is CLOSED else -1

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        permit = Permit(ticket, now) if type(ticket) is Period else ticket
        self.circuit.record(now, permit, {SUCCESS: False, FAILURE: True}.get(verdict))
        self.down_since = math.inf if self.circuit.state is CLOSED else min(now, self.down_since)

    def restart(self) -> None:
        circuit, self.down_since = self.circuit, math.inf
        if circuit.state is not CLOSED and circuit.reopens_at < math.inf:
            self.circuit = Circuit(circuit.rules, circuit.open_for)
        else:
            circuit.forget_times()

    def recheck_in(self, now: float) -> float:
        return self.circuit.probe_expires_in(now)

    def holders(self) -> Collection[Permit]:
        return self.circuit.probes

    def stalled_for(self, now: float) -> float:
        return max(0.0, now - self.down_since)


class BreakerGate(Gate[Permits], InnerBreaker):
    """A healthy call takes no lock and reads no clock: its ticket is the closed period itself.

    Without the GIL two successes may be counted as one, which is harmless while the window holds
    no failure.
    """

    rejected_error = CircuitOpenError

    def __init__(
        self, permits: Permits, on: On | None, name: str | None, max_wait: Duration | None | Unset
    ) -> None:
        self.is_certain = max_wait is not UNSET
        given = 0 if max_wait is UNSET else max_wait
        super().__init__(permits, name, given, watches_crowd=max_wait is UNSET)
        self.on = None if on is None else matcher(on)
        self._clean_period: Period | None = None

    def is_passable(self) -> bool:
        return self.machine.circuit.state is CLOSED and not self.queue.line

    def try_enter(self, caller: InnerCaller, cost: float = _CALL) -> Ticket | None:
        circuit = self.machine.circuit
        if circuit.state is not CLOSED:
            return None
        if circuit.rules.slow_after == math.inf:
            return circuit.period
        return super().try_enter(caller)

    async def enter(self, caller: InnerCaller, cost: float = _CALL) -> Ticket:
        ticket = self._admit_now(cost) if cost == _CALL and not self.queue.line else None
        if ticket is None and nesting.holds(self):
            return Permit(None, 0.0)
        if ticket is None:
            [ticket] = await wait_at((self,), (cost,), caller)
        return self._admitted(ticket)

    async def check(self, caller: InnerCaller) -> None:
        await self.enter(caller, _CHECK)

    async def permit(self, caller: InnerCaller) -> Ticket | None:
        if (ticket := self._admit_now(_CALL)) is None:
            return Permit(None, 0.0) if nesting.holds(self) else None
        return self._admitted(ticket)

    def _admit_now(self, cost: float) -> Ticket | None:
        with LOCK:
            return self.machine.try_debit(self.queue.now(), cost)

    def _admitted(self, permit: Permit) -> Permit:
        try:
            if permit in self.machine.circuit.probes:
                nesting.hold(self, permit)
            self.announce()
        except BaseException:
            self.exit(permit, UNUSED, NO_OUTCOME)
            raise
        return permit

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        if self.is_certain:
            return self.max_wait - waited - caller.waited_for(self)
        if self._is_forced():
            return 0.0
        age = self.machine.stalled_for(self.queue.clock())
        waited += caller.waited_for(self)
        return outage_wait_left(caller, waited, age, is_crowded=self.queue.is_crowded)

    def judge(self, outcome: InnerOutcome) -> Verdict:
        error = outcome.error
        assert error is not None
        if outcome.is_cut_short:
            least = 10 * self.durations.most or max(0.999, outcome.spent_before)
            return FAILURE if outcome.elapsed >= least else NEUTRAL
        if matches((AttemptTimeoutError,), error):
            return FAILURE
        if matches((TryAgain,), error):
            return SUCCESS
        if self.on is not None:
            return FAILURE if matches(self.on, error) else SUCCESS
        failed = (not outcome.rules.on or outcome.is_retryable) and not outcome.is_throttling
        return FAILURE if failed else SUCCESS

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        if ticket is self._clean_period and verdict is SUCCESS:
            ticket.successes += 1
            return
        nesting.release(ticket)
        with LOCK:
            super().exit(ticket, verdict, outcome)
            period = self.machine.circuit.period
            self._clean_period = period if period.is_spotless() else None
        self.announce()

    async def answered(self, ticket: Ticket) -> Ticket:
        if ticket not in self.machine.circuit.probes:
            return ticket
        self.exit(ticket, SUCCESS, NO_OUTCOME)
        return self.try_enter(NO_OUTCOME.caller) or Permit(None, 0.0)

    def announce(self) -> None:
        """Wake waiters and report each change of state. Called without the lock."""
        circuit = self.machine.circuit
        if circuit.changes:
            with LOCK:
                changes, circuit.changes = circuit.changes, []
                self.queue.wake_first()
            report.guard_changed(self)
            for change in changes:
                report.emit(events.BreakerStateChanged(self.name, *change))

    def ready_in(self, caller: InnerCaller, cost: float = _CALL) -> float:
        if self.machine.circuit.state is CLOSED or nesting.holds(self):
            return 0.0
        if self._is_forced() and not self.max_wait:
            return math.inf
        if not self.is_certain and self.wait_left(caller, 0.0) > 0:
            return 0.0  # the retry waits in the queue, where a recovery wakes it
        return super().ready_in(caller)

    def _is_forced(self) -> bool:
        return self.machine.circuit.reopens_at == math.inf and not self.machine.shadow

    def rejection(self, wait: float) -> RejectedError:
        # While a probe is out, the last open time is the best guess there is.
        circuit = self.machine.circuit
        return super().rejection(circuit.open_for.latest if circuit.state is HALF_OPEN else wait)

    def activity(self) -> Activity:
        circuit = self.machine.circuit
        if circuit.probes:
            return Activity.IN_USE
        troubled = circuit.state is not CLOSED or circuit.period.window(self.queue.clock())[1] > 0
        return max(super().activity(), Activity(troubled))

    def gauges(self) -> dict[str, object]:
        return super().gauges() | {"state": self.machine.circuit.state}

    def after_fork(self) -> None:
        super().after_fork()
        self.machine.circuit.probes.clear()

    def describe(self) -> str:
        state = self.machine.circuit.state_at(self.queue.clock())
        return f"{state}{', shadow' if self.machine.shadow else ''}"


class CircuitBreaker(OwnGuard[BreakerGate]):
    """Stops calls to a dependency that keeps failing, and probes it until it recovers.

    Args:
        name: The name in errors, events and metrics.
        on: The errors that are failures. If unset, those of the policy's `on` (any `Exception` if
            that is empty or the breaker is alone), less throttling.
        consecutive: Open after this many failures in a row. `None` turns the rule off.
        failure_rate: Open when this share of the window has failed. `None` turns the rule off.
        window_calls: The window, as a number of calls.
        window: The window as a length of time, instead.
        min_calls: The calls that the window needs before `failure_rate` applies.
        slow_after: A call that takes longer than this is a failure.
        open_for: How long to stay open: a duration, or a schedule that grows while the dependency
            stays down.
        probes: The calls admitted at a time while half-open.
        successes: The successful probes that close the breaker.
        probe_timeout: After this long, a probe no longer keeps the next one out.
        max_wait: How long a caller may wait for recovery: 0 to fail fast, `None` for no limit.
        shadow: Record and change state, but never reject.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        on: On | None = None,
        consecutive: int | None = 10,
        failure_rate: float | None = 0.5,
        window_calls: int = 100,
        window: Duration | None = None,
        min_calls: int = _DEFAULT_MIN_CALLS,
        slow_after: Duration | None = None,
        open_for: Backoff = DEFAULT_OPEN_FOR,
        probes: int = 1,
        successes: int = 1,
        probe_timeout: Duration = 30,
        max_wait: Duration | None | Unset = UNSET,
        shadow: bool = False,
    ) -> None:
        window_calls, min_calls = count("window_calls", window_calls), count("min_calls", min_calls)
        if window is None and min_calls > window_calls:
            if min_calls != _DEFAULT_MIN_CALLS:
                raise ValueError(
                    f"min_calls must be at most window_calls ({window_calls}), not {min_calls!r}"
                )
            min_calls = window_calls
        if failure_rate is not None:
            failure_rate = number("failure_rate", failure_rate, positive=True, most=1)
        rules = Rules(
            consecutive=count_limit("consecutive", consecutive),
            failure_rate=failure_rate or math.inf,
            window_calls=window_calls,
            window=time_limit("window", window, positive=True),
            min_calls=min_calls,
            slow_after=time_limit("slow_after", slow_after, positive=True),
            probes=count("probes", probes),
            successes=count("successes", successes),
            probe_timeout=time_limit("probe_timeout", probe_timeout, positive=True),
        )
        circuit = Circuit(rules, Ladder("open_for", open_for))
        permits = Permits(circuit, shadow=flag("shadow", shadow))
        super().__init__(BreakerGate(permits, on, name, max_wait))

    @property
    def state(self) -> BreakerState:
        """`"closed"`, `"open"` or `"half_open"`."""
        return self.statistics().state

    def force_open(self) -> None:
        """Reject every call until `reset()`."""
        gate = self._inner
        with LOCK:
            now = gate.queue.now()  # first, as it may replace the circuit
            gate.machine.circuit.open(now, math.inf)
            gate.queue.wake_all()
        gate.announce()

    def reset(self) -> None:
        """Close the breaker, and forget its failures."""
        with LOCK:
            self._inner.machine.circuit.reset()
            self._inner.machine.down_since = math.inf
        self._inner.announce()

    def statistics(self) -> BreakerStatistics:
        """Return a frozen snapshot."""
        with LOCK:
            now = self._inner.queue.now()
            circuit = self._inner.machine.circuit
            wait = circuit.wait(now)
            return BreakerStatistics(
                circuit.state_at(now),
                *circuit.period.window(now),
                circuit.period.streak,
                wait if 0 < wait < math.inf else None,
                len(circuit.probes),
                self._inner.queue.waiting,
            )
