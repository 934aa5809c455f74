"""The circuit breaker's state machine. No I/O, no lock and no clock: it is given `now`.

    closed    -> open       a run of failures, a silence, or too high a share of recent calls
    open      -> half-open  the open time has passed, and a caller takes a probe
    half-open -> closed     enough probes succeeded
    half-open -> open       a probe failed

Each change of state begins a new `Period`, and a result counts only in the period that admitted it.
The open time grows with each failed probe.

Unless `consecutive` is set, the circuit is automatic: a `Monitor` says when it opens, and limits
the calls in flight after it closes. A late success that disproves the outage closes it.
"""

import math
from typing import NamedTuple

from .._runtime import EPSILON
from .._timing.backoff import Exponential, Ladder
from ..events import BreakerState, BreakerStateChanged, LimitChanged
from .outage import ANSWERS, Monitor, Outage, Result
from .period import Pass, Period, Permit
from .ramp import Latency

CLOSED, OPEN, HALF_OPEN = BreakerState.CLOSED, BreakerState.OPEN, BreakerState.HALF_OPEN
_LONGEST_GAP = 1.8  # between the probes of a busy client
_LONGEST_COSTLY_GAP = 6.0
# For callers that wait only a second, and would otherwise be given up untried.
_HURRIED_GAP = 0.4
DEFAULT_OPEN_FOR = Exponential(0.1, _LONGEST_GAP, factor=1.6, jitter=0.3)
PROBE_TIMEOUT = 30.0

# A fixed open time goes on growing if the circuit opens again within this time, or twice its own.
_HEALTHY_SPELL = 10.0
# If nobody came to probe for this long, it is not known that the outage went on.
_UNWATCHED = 30.0
_WIDESPREAD = 4
# Calls that come closer together than this are not all timed.
_FAST = 0.004
# Retries that get a 500 for this long may all be bad requests, which must not hold up the rest.
_LONGEST_DOUBT = 8.0


class Rules(NamedTuple):
    """The breaker's arguments, checked. A rule that is off holds infinity."""

    consecutive: float | None = None  # None: the circuit is automatic
    shortest_run: float = 10  # that opens an automatic circuit
    failure_rate: float = math.inf
    window_calls: int = 100
    window: float = math.inf
    min_calls: int = 20
    slow_after: float = math.inf
    probes: int = 1
    successes: int = 1
    probe_timeout: float | None = None  # None: it follows the latency
    fixed_open_time: bool = False  # whether the ladder alone says how long it stays open


class Circuit:
    def __init__(self, rules: Rules, open_for: Ladder) -> None:
        self.rules = rules
        self.open_for = open_for
        self.is_automatic = rules.consecutive is None
        self.state = CLOSED
        self.period = Period(rules.window_calls, rules.window)
        self.reopens_at = -math.inf  # infinity if forced open
        self.probes: list[Permit] = []  # in flight, oldest first
        self.probes_elsewhere = 0  # in other processes, if the breaker is shared
        self.changes: list[BreakerStateChanged | LimitChanged] = []  # to be named and reported
        self.consecutive_failures = 0
        self.in_flight = 0  # the timed calls of this period
        self.outstanding = 0  # and of any period
        self.free_pass = Pass(None, 0)
        self._serial = 0  # of the latest timed call
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.latency = Latency()
        self._monitor = Monitor(self.latency, self.rules.shortest_run)
        self._outage = Outage(math.inf)
        self._closed_at = self._admitted_at = self._sampled_at = self._hurried_at = -math.inf
        self._clock_after = self._serial  # earlier calls were timed by another clock

    def forget_times(self) -> None:
        """Prepare for another clock. Only a circuit that was forced open stays open."""
        self._revoke_pass()
        self._start_afresh()
        if self.state is not CLOSED and self.reopens_at < math.inf:
            self.reset()
            self.changes.clear()
        if not self.period.is_clean():  # in place, as calls in flight hold the period
            self.period.clear()
            self.consecutive_failures = 0

    def forget_calls(self) -> None:
        """The calls in flight will never end, as they belong to another process."""
        self.probes.clear()
        self.in_flight = self.outstanding = 0
        self._monitor.silence.end()

    def state_at(self, now: float) -> BreakerState:
        due = self.state is OPEN and self.reopens_at - now <= EPSILON
        return HALF_OPEN if due else self.state

    @property
    def limit(self) -> float:
        """The most calls in flight while it is closed."""
        return self._monitor.ramp.limit

    @property
    def is_free(self) -> bool:
        """Whether it is closed, with no limit."""
        return self.state is CLOSED and self._monitor.ramp.limit == math.inf

    @property
    def is_widespread(self) -> bool:
        """Whether so many different calls have failed that their requests cannot be the cause."""
        return self.state is not CLOSED and self._monitor.struck >= _WIDESPREAD

    def outage_age(self, now: float) -> float:
        return 0.0 if self.state is CLOSED else max(0.0, now - self._outage.since)

    def window(self, now: float) -> tuple[int, int]:
        """The calls in the window, and the failures among them."""
        self._catch_up()
        return self.period.window(now)

    def counts(self, permit: Permit) -> bool:
        return permit.period is self.period

    # Admission.

    def delay(self, now: float) -> float:
        """Seconds until a call can be admitted; infinity if that depends on another call.

        The time that has passed may change the state here.
        """
        if self.state is CLOSED:
            self._catch_up()
            if (outage := self._monitor.check_silence(now)) is None:
                return 0.0 if self.limit == math.inf or self._has_room(now) else math.inf
            self._trip(now, outage, "silence")
        if self.state_at(now) is OPEN:
            return self.reopens_at - now
        while self.probes and self.recheck_in(now) <= EPSILON:
            if self._failure_shows_in() < self.probe_timeout:
                self.close(now)
                return self.delay(now)
            del self.probes[0]  # its place is free, but its result may still count
        return math.inf if len(self.probes) + self.probes_elsewhere >= self.rules.probes else 0.0

    def recheck_in(self, now: float) -> float:
        """Seconds until an infinite `delay` may end, though no call does."""
        if self.probes:
            probe, seconds = self.probes[0], self.probe_timeout
            if probe.is_blocking and self.rules.probe_timeout is None:
                # Each probe that hangs holds a thread, so they get rarer as the outage goes on.
                seconds = min(PROBE_TIMEOUT, max(seconds, self.outage_age(probe.began)))
            elif self._outage.timeout < math.inf and self.rules.probe_timeout is None:
                seconds = min(seconds, self._longest_gap(now))
            return probe.began + min(seconds, self._failure_shows_in()) - now
        if self.state is CLOSED and self.limit < math.inf:
            # Calls that never end must not hold every place.
            return self._admitted_at + max(1.0, 2 * self.latency.recent) - now
        return math.inf

    def hurry(self, now: float) -> None:
        """Probe often for the next second."""
        self._hurried_at = now
        if self.reopens_at < math.inf:
            self.reopens_at = min(self.reopens_at, self._admitted_at + _HURRIED_GAP)

    def _longest_gap(self, now: float) -> float:
        return _HURRIED_GAP if now < self._hurried_at + 1 else math.inf

    @property
    def probe_timeout(self) -> float:
        if self.rules.probe_timeout is not None:
            return self.rules.probe_timeout
        gap = max(_LONGEST_GAP, self._monitor.probe_gap(self._outage))
        return min(PROBE_TIMEOUT, max(self._monitor.overdue_after, gap))

    def admit(self, now: float, thread: int = 0) -> Permit:
        """Admit a call, and time it. `delay` must be 0, or the circuit closed."""
        if self.state is OPEN:
            if now - self.reopens_at > _UNWATCHED:
                self._outage = self._outage._replace(since=now)
            self._change(HALF_OPEN)
        permit = Permit(self.period, now, thread)
        permit.serial = self._serial = self._serial + 1
        self._admitted_at = now
        self.in_flight += 1
        self.outstanding += 1
        permit.concurrency = self.in_flight + self.free_pass.in_flight
        if self.state is not CLOSED:
            self.probes.append(permit)
        elif self.is_automatic:
            self._monitor.admit(now, permit.serial)
        return permit

    def follow(self, now: float) -> Permit:
        """A permit for the rest of a call that has been answered, such as a stream's body."""
        permit = Permit(self.period if self.state is CLOSED else None, now)
        permit.serial, permit.is_answered = self._serial, True
        return permit

    def _has_room(self, now: float) -> bool:
        limit = self.limit
        has_room = self._monitor.ramp.has_room(now, self.in_flight)
        self._report_limit(limit)
        return has_room or self.recheck_in(now) <= EPSILON

    def _failure_shows_in(self) -> float:
        """Where failures are quick and successes slow, a probe that lasts this long has passed."""
        seconds, rules = max(0.5, 3 * self._outage.fails_in), self.rules
        is_free = rules.probe_timeout is None and rules.successes == 1
        return seconds if is_free and seconds < self.latency.recent / 2 else math.inf

    # Results.

    def permit_of(self, ticket: Pass, began: float, result: Result) -> Permit:
        """A permit for an untimed call. Only a failure may count as one of the latest calls."""
        permit = Permit(ticket.period, began)
        is_old = result in ANSWERS or began < self._sampled_at
        permit.serial = ticket.serial if is_old else self._serial
        ticket.places -= 1
        return permit

    def record(self, now: float, permit: Permit, result: Result, *, is_retry: bool = False) -> None:
        self._catch_up()
        counts, is_probe = self.counts(permit), permit in self.probes
        if is_probe:
            self.probes.remove(permit)
        if permit.is_timed:
            self.outstanding -= 1
            self.in_flight -= counts
        if (permit.is_timed and permit.serial <= self._clock_after) or permit.is_answered:
            permit.began, permit.concurrency = now, 0
        result = self._weigh_duration(permit, now - permit.began, result)
        if result is Result.NOTHING or (permit.is_answered and result in ANSWERS):
            return
        self._monitor.count_struck(permit, result, is_retry=is_retry)
        if not counts:
            if result in ANSWERS and self.state is not CLOSED:
                self._record_late_success(now, permit)
        elif self.state is CLOSED:
            self._record_call(now, permit, result, is_retry=is_retry)
        elif is_probe or result in ANSWERS or self.rules.fixed_open_time:
            self._record_probe(now, permit, result, is_retry=is_retry)

    def _weigh_duration(self, permit: Permit, took: float, result: Result) -> Result:
        if result is Result.SUCCESS and permit.is_timed:
            self.latency.add(took, permit.concurrency)
        if result in ANSWERS:
            return Result.FAILURE if took > self.rules.slow_after else result
        if result is Result.TIMEOUT and took < 0.01:  # it held nobody up
            return Result.FAILURE
        if result is Result.CUT_SHORT and took > self.latency.far_longer(least=0.1, unknown=0.99):
            return Result.TIMEOUT
        if result is Result.CUT_SHORT or result is Result.NOTHING:
            if took < self._monitor.overdue_after:
                self._monitor.silence.withdraw(permit.serial)
            return Result.NOTHING
        return result

    def _record_call(self, now: float, permit: Permit, result: Result, *, is_retry: bool) -> None:
        rules, period, monitor = self.rules, self.period, self._monitor
        self._count(now, result)
        calls, failures = period.window(now)
        if rules.consecutive is None:
            limit = self.limit
            outage = monitor.record(now, permit, result, self.in_flight + 1, is_retry=is_retry)
            if self.limit < limit - 1:
                self._report_limit(limit)
        else:
            outage = Outage(now) if period.streak >= rules.consecutive else None
        if outage is not None:
            self._trip(now, outage, "failures" if outage.timeout == math.inf else "timeouts")
        elif calls >= rules.min_calls and failures / calls >= rules.failure_rate:
            self._trip(now, Outage(now), "failure_rate")
        elif result not in ANSWERS:
            self._revoke_pass()
        elif result is Result.SUCCESS and permit.is_timed:
            self._review_pass(now, permit)

    def _review_pass(self, now: float, permit: Permit) -> None:
        """After a timed success, let a call pass untimed if they are frequent and all is well."""
        rules, self._sampled_at = self.rules, permit.began
        is_fast = now - permit.began < _FAST * permit.concurrency
        is_well = self.is_free and not self._monitor.run.length
        needs_time = min(rules.slow_after, rules.window) < math.inf
        needs_count = rules.failure_rate < math.inf and not self.period.is_clean()
        if not (is_fast and is_well) or needs_time or needs_count:
            return self._revoke_pass()
        if not self.free_pass.is_valid:
            self.free_pass = Pass(self.period, self._serial)
        self.free_pass.add_place()

    def _revoke_pass(self) -> None:
        if self.free_pass.is_valid:
            self._catch_up()
            self.free_pass.revoke()

    def _record_probe(self, now: float, permit: Permit, result: Result, *, is_retry: bool) -> None:
        took = now - permit.began
        self._count(now, result)
        is_in_doubt = is_retry and result is Result.REQUEST_FAILURE
        if is_in_doubt and self.outage_age(now) > _LONGEST_DOUBT and not self.rules.fixed_open_time:
            self._monitor.run.length = 0
            self.close(now, ramp=False)
        elif result not in ANSWERS:
            timeout = took if result is Result.TIMEOUT else math.inf
            self._trip(now, self._outage._replace(timeout=timeout, fails_in=took), "probe", permit)
        elif self.period.successes >= self.rules.successes:
            self.close(now, ramp=not self._outage.was_hiccup(now - took))

    def _record_late_success(self, now: float, permit: Permit) -> None:
        rules = self.rules
        if permit.serial < self._outage.first_call:
            self._outage = self._outage._replace(served_meanwhile=True)
        elif self.reopens_at < math.inf and rules.successes == 1 and not rules.fixed_open_time:
            self.close(now, ramp=False)  # it began amid the failures, so they were no outage

    def _count(self, now: float, result: Result) -> None:
        self.period.record(now, failed=result not in ANSWERS)
        self.consecutive_failures = 0 if result in ANSWERS else self.consecutive_failures + 1

    def _catch_up(self) -> None:
        if self.free_pass.is_valid and (successes := self.free_pass.take_successes()):
            self.period.successes += successes
            self._monitor.record_untimed(successes)

    # Changes of state.

    def open(self, now: float, seconds: float) -> None:
        """Open for a reason from outside: an operator, or the rest of a fleet."""
        if self.state is CLOSED:
            self._outage = Outage(now, concurrency=max(1, self.latency.concurrency, self.in_flight))
        self.reopens_at = now + seconds
        self._change(OPEN, seconds if seconds < math.inf else None)

    def close(self, now: float, *, ramp: bool = True) -> None:
        ramp = ramp and self.is_automatic and self.state is not CLOSED
        self._closed_at, self.reopens_at = now, -math.inf
        self.consecutive_failures = 0
        self._change(CLOSED)
        limit = self.limit
        self._monitor.resume(now, self._outage if ramp else None)
        self._report_limit(limit)

    def reset(self) -> None:
        self.close(-math.inf, ramp=False)
        limit, self._monitor = self.limit, Monitor(self.latency, self.rules.shortest_run)
        self._report_limit(limit)

    def _trip(self, now: float, outage: Outage, reason: str, probe: Permit | None = None) -> None:
        is_fixed, ladder = self.rules.fixed_open_time, self.open_for
        relapsed = is_fixed and now - self._closed_at <= max(_HEALTHY_SPELL, 2 * ladder.latest)
        if self.state is CLOSED and not relapsed:
            ladder.rung = 0
        seconds = ladder.climb()
        if not is_fixed:
            if probe is not None:
                if probe.is_costly:
                    seconds = max(seconds, min(self.outage_age(now) / 4, _LONGEST_COSTLY_GAP))
                seconds -= now - probe.began
            seconds = min(max(seconds, self._monitor.probe_gap(outage)), self._longest_gap(now))
        self._outage, self.reopens_at = outage, now + seconds
        self._change(OPEN, seconds, reason)

    def _change(
        self, state: BreakerState, open_for: float | None = None, reason: str | None = None
    ) -> None:
        self._revoke_pass()
        if state is not self.state:
            self.changes.append(BreakerStateChanged(None, self.state, state, open_for, reason))
        self.state = state
        self.period = Period(self.rules.window_calls, self.rules.window)
        self.probes, self.in_flight = [], 0

    def _report_limit(self, old: float) -> None:
        """Report a ramp's start or end. Its steps, one for each call, are too many to report."""
        if self.limit != old:
            self.changes.append(LimitChanged(None, "breaker", old, self.limit))
