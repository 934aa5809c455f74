"""The circuit breaker: the guard around the state machine in `circuit`."""

import math
from dataclasses import dataclass

from .. import events
from .._args import Duration, count, count_limit, flag, number, time_limit
from .._errors import AttemptTimeoutError, CircuitOpenError, RejectedError, TryAgain
from .._match import On, matcher, matches
from .._runtime import Runtime, loop_thread
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff, Exponential, Ladder
from .._timing.hints import is_throttling
from ..events import BreakerState
from .base import (
    FAILURE,
    NEUTRAL,
    SUCCESS,
    UNUSED,
    Activity,
    BreakerGuard,
    Context,
    Pending,
    Ticket,
    Verdict,
)
from .circuit import CLOSED, HALF_OPEN, Circuit, Period, Permit, Rules
from .queue import Gate, wait_at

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


class CircuitBreaker(Gate, BreakerGuard):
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

    _rejected_error = CircuitOpenError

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
        max_wait: Duration | None = 0,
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
        self._on = None if on is None else matcher(on)
        self._shadow = flag("shadow", shadow)
        self._circuit = Circuit(rules, Ladder("open_for", open_for))
        self._refresh_shortcuts()
        super().__init__(name, max_wait)

    @property
    def state(self) -> BreakerState:
        """`"closed"`, `"open"` or `"half_open"`."""
        with LOCK:
            now = self._now()
            return self._circuit.state_at(now)

    def force_open(self) -> None:
        """Reject every call until `reset()`."""
        with LOCK:
            now = self._now()  # first, as it may replace the circuit
            self._circuit.open(now, math.inf)
            self._refresh_shortcuts()
        self._announce()

    def reset(self) -> None:
        """Close the breaker, and forget its failures."""
        with LOCK:
            self._circuit.reset()
            self._refresh_shortcuts()
        self._announce()

    def statistics(self) -> BreakerStatistics:
        """Return a frozen snapshot."""
        with LOCK:
            now, circuit = self._now(), self._circuit
            wait = circuit.wait(now)
            return BreakerStatistics(
                circuit.state_at(now),
                *circuit.period.window(now),
                circuit.period.streak,
                wait if 0 < wait < math.inf else None,
                len(circuit.probes),
                self._waiting,
            )

    # A healthy call takes no lock and reads no clock: its ticket is the closed period itself, and
    # its success is one addition. Without the GIL two of those may be counted as one, which is
    # harmless while the window holds no failure.

    def _refresh_shortcuts(self) -> None:
        circuit = self._circuit
        untimed = circuit.state is CLOSED and circuit.rules.slow_after == math.inf
        self._free_ticket = circuit.period if untimed and not self._is_remote else None
        self._closed_period = circuit.period if untimed else None
        self._spotless: Ticket = (
            circuit.period if untimed and circuit.period.is_spotless() else None
        )

    def _try_enter(self, runtime: Runtime) -> Ticket | None:
        if self._closed_period is not None or self._circuit.state is not CLOSED:
            return self._closed_period
        with LOCK:
            now = self._now()
            return self._circuit.admit(now) if self._circuit.state is CLOSED else None

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        return await self._pass(runtime, _CALL, patience, self._max_wait)

    def _is_passable(self) -> bool:
        return self._circuit.state is CLOSED

    async def _check(self, runtime: Runtime, patience: float, max_wait: float) -> None:
        await self._pass(runtime, _CHECK, patience, max_wait)

    async def _pass(self, runtime: Runtime, cost: int, patience: float, max_wait: float) -> Ticket:
        with LOCK:
            # Ahead of the queue, or a policy that passed its check would be refused its permit.
            now = self._now()
            wait = self._wait(now, cost)
            ticket = None if wait else self._take(now, cost)
        if ticket is None:
            if not max_wait:
                raise self._rejection(wait)
            [ticket] = await wait_at((self,), (cost,), runtime, patience, max_wait)
        try:
            self._announce()
        except BaseException:
            CircuitBreaker._exit(self, ticket, UNUSED)
            raise
        return ticket

    def _judge(self, error: Exception, context: Context) -> Verdict:
        if matches((AttemptTimeoutError,), error):
            return FAILURE
        if matches((TryAgain,), error):
            return SUCCESS
        if self._on is not None:
            failed = matches(self._on, error)
        else:
            failed = matches(context.on or (Exception,), error)
            failed = failed and not matches((is_throttling, *context.throttling), error)
        return FAILURE if failed else SUCCESS

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        if ticket is self._spotless and verdict is SUCCESS:
            ticket.successes += 1
            return None
        with LOCK:
            now = self._now()
            permit = Permit(ticket, now) if type(ticket) is Period else ticket
            failed = None if verdict is NEUTRAL or verdict is UNUSED else verdict.failed
            self._circuit.record(now, permit, failed)
            self._refresh_shortcuts()
            self._wake_first()
        self._announce()
        return None

    def _announce(self) -> None:
        """Wake waiters and report each change of state. Called without the lock."""
        if self._circuit.changes:
            with LOCK:
                changes, self._circuit.changes = self._circuit.changes, []
                self._wake_heads()
            report.guard_changed(self)
            for change in changes:
                report.emit(events.BreakerStateChanged(self.name, *change))

    def _ready_in(self) -> float:
        if self._circuit.state is CLOSED:
            return 0.0
        with LOCK:
            now = self._now()
            return (
                math.inf if self._is_forced() and not self._max_wait else self._forecast(now, 1, 0)
            )

    def _is_forced(self) -> bool:
        return self._circuit.reopens_at == math.inf and not self._shadow

    def _rejection(self, wait: float) -> RejectedError:
        # While a probe is out, the last open time is the best guess there is.
        probing = self._circuit.state is HALF_OPEN
        return super()._rejection(self._circuit.open_for.latest if probing else wait)

    def _wait(self, now: float, cost: float) -> float:
        return 0.0 if self._shadow else self._circuit.wait(now)

    def _take(self, now: float, cost: float) -> Ticket:
        if cost == _CHECK or self._circuit.wait(now):  # in shadow, it would have been refused
            return Permit(None, now)
        return self._circuit.admit(now, loop_thread())

    def _spare(self, now: float) -> float:
        return math.inf if self._circuit.state is CLOSED else -1

    def _recheck_in(self, now: float) -> float:
        return self._circuit.probe_expires_in(now)

    def _is_held_by(self, thread: int) -> bool:
        probes = self._circuit.probes
        return bool(probes) and all(probe.thread == thread for probe in probes)

    def _restart(self) -> None:
        circuit = self._circuit
        if circuit.state is not CLOSED and circuit.reopens_at < math.inf:
            self._circuit = Circuit(circuit.rules, circuit.open_for)
        else:
            circuit.forget_times()
        self._refresh_shortcuts()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._circuit.probes.clear()

    def _activity(self) -> Activity:
        circuit = self._circuit
        if circuit.probes:
            return Activity.IN_USE
        troubled = circuit.state is not CLOSED or circuit.period.window(self._clock())[1] > 0
        return max(super()._activity(), Activity(troubled))

    def _describe(self) -> str:
        return f"{self._circuit.state_at(self._clock())}{', shadow' if self._shadow else ''}"
