"""The circuit breaker's state machine. No I/O, no lock and no clock: it is given `now`.

    closed    -> open       too many failures in a row, or too high a share of recent calls
    open      -> half-open  the open time has passed, and a caller takes a probe
    half-open -> closed     enough probes succeeded
    half-open -> open       a probe failed

Each change of state begins a new `Period`. A result counts only in the period that admitted it.
The open time grows with each failed probe or quick relapse, and restarts after a healthy spell.
"""

import math
from collections import deque
from typing import NamedTuple

from .._runtime import EPSILON
from .._timing.backoff import Ladder
from .._timing.rolling import RollingSum
from ..events import BreakerState

CLOSED, OPEN, HALF_OPEN = BreakerState.CLOSED, BreakerState.OPEN, BreakerState.HALF_OPEN

# A breaker that opens again within this time, or twice its last open time, has relapsed.
_HEALTHY_SPELL = 10.0


class Rules(NamedTuple):
    """The breaker's arguments, checked. A rule that is off holds infinity."""

    consecutive: float
    failure_rate: float
    window_calls: int
    window: float
    min_calls: int
    slow_after: float
    probes: int
    successes: int
    probe_timeout: float


class Period:
    """The results in one stretch of one state."""

    __slots__ = ("_failed_at", "_rules", "_timed", "failures", "streak", "successes")

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.clear()

    def clear(self) -> None:
        self.successes = self.failures = self.streak = 0
        self._failed_at: deque[int] = deque()  # the ordinals of the failed calls in the window
        window = self._rules.window
        self._timed = (RollingSum(window), RollingSum(window)) if window < math.inf else None

    def record(self, now: float, *, failed: bool) -> None:
        self.failures += failed
        self.successes += not failed
        self.streak = self.streak + 1 if failed else 0
        if self._timed:
            self._timed[0].add(now, 1)
            self._timed[1].add(now, failed)
        elif failed:
            self._failed_at.append(self.successes + self.failures)

    def window(self, now: float) -> tuple[int, int]:
        """The calls in the window, and the failures among them."""
        if self._timed:
            return round(self._timed[0].add(now)), round(self._timed[1].add(now))
        calls = self.successes + self.failures
        while self._failed_at and self._failed_at[0] <= calls - self._rules.window_calls:
            self._failed_at.popleft()
        return min(calls, self._rules.window_calls), len(self._failed_at)

    def is_spotless(self) -> bool:
        """Whether a success needs only to be added to `successes`."""
        return not (self._failed_at or self.streak or self._timed)


class Permit:
    """A call that the breaker admitted. `period` is None if its result is not to count."""

    __slots__ = ("began", "period", "thread")

    def __init__(self, period: Period | None, began: float, thread: int = 0) -> None:
        self.period = period
        self.began = began
        self.thread = thread


class Circuit:
    def __init__(self, rules: Rules, open_for: Ladder) -> None:
        self.rules = rules
        self.open_for = open_for
        self.state = CLOSED
        self.period = Period(rules)
        self.reopens_at = -math.inf  # infinity if forced open
        self.probes: list[Permit] = []  # in flight, oldest first
        # (old, new, seconds open) for each change of state that is yet to be reported.
        self.changes: list[tuple[BreakerState, BreakerState, float | None]] = []
        self._closed_at = -math.inf

    def state_at(self, now: float) -> BreakerState:
        due = self.state is OPEN and self.reopens_at - now <= EPSILON
        return HALF_OPEN if due else self.state

    def wait(self, now: float) -> float:
        """Seconds until a call can be admitted; infinity if that depends on a probe or a reset."""
        state = self.state_at(now)
        if state is OPEN:
            return self.reopens_at - now
        while self.probes and self.probe_expires_in(now) <= EPSILON:
            del self.probes[0]  # its place is free, but its result still counts
        return math.inf if len(self.probes) >= self.rules.probes else 0.0

    def probe_expires_in(self, now: float) -> float:
        return self.probes[0].began + self.rules.probe_timeout - now if self.probes else math.inf

    def admit(self, now: float, thread: int = 0) -> Permit:
        """Admit a call. `wait` must be 0."""
        if self.state is OPEN:
            self._change(HALF_OPEN)
        permit = Permit(self.period, now, thread)
        if self.state is HALF_OPEN:
            self.probes.append(permit)
        return permit

    def record(self, now: float, permit: Permit, failed: bool | None) -> None:
        """Record a call's result. `failed` is None if it showed nothing."""
        if permit in self.probes:
            self.probes.remove(permit)
        if failed is None or permit.period is not self.period:
            return
        rules, period = self.rules, self.period
        failed = failed or now - permit.began > rules.slow_after
        period.record(now, failed=failed)
        if self.state is HALF_OPEN:
            if failed:
                self._trip(now)
            elif period.successes >= rules.successes:
                self.close(now)
            return
        calls, failures = period.window(now)
        too_many = calls >= rules.min_calls and failures / calls >= rules.failure_rate
        if too_many or period.streak >= rules.consecutive:
            if now - self._closed_at > max(_HEALTHY_SPELL, 2 * self.open_for.latest):
                self.open_for.rung = 0
            self._trip(now)

    def open(self, now: float, seconds: float) -> None:
        self.reopens_at = now + seconds
        self._change(OPEN, seconds if seconds < math.inf else None)

    def close(self, now: float) -> None:
        self._closed_at = now
        self.reopens_at = -math.inf
        self._change(CLOSED)

    def reset(self) -> None:
        self.close(-math.inf)

    def forget_times(self) -> None:
        """Prepare for another clock, while closed or forced open."""
        self._closed_at = -math.inf
        # In place, as calls in flight hold the period. A clean count refers to no time.
        if not self.period.is_spotless():
            self.period.clear()

    def _trip(self, now: float) -> None:
        self.open(now, self.open_for.climb())

    def _change(self, state: BreakerState, open_for: float | None = None) -> None:
        if state is not self.state:
            self.changes.append((self.state, state, open_for))
        self.state = state
        self.period = Period(self.rules)
        self.probes = []
