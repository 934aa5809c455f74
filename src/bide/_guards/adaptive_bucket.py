"""A token bucket that learns its rate from throttling errors."""

import math

from .._args import UNSET, Duration, Unset, number
from .._match import On
from .._runtime.lock import LOCK
from .._timing.backoff import Backoff
from .._timing.rolling import RollingSum
from .bucket import Bucket, TokenBucket
from .limiter import Limiter, LimiterGate
from .protocol import FAILURE, SUCCESS, InnerOutcome, Ticket, Verdict

# While searching, the rate doubles in this many seconds, and by at most this factor per success.
_DOUBLING_TIME = 0.25
_MOST_GROWTH = 1.5
# The cut below the ceiling after an episode, and the cut when nothing gets through.
_CUT = 0.9
_DEEP_CUT = 0.7
# Seconds of demand that it takes to climb back to the rate that was last throttled, at and above
# a reference rate. Slower clients climb sooner, which evens out clients that share a quota.
_RETURN_TIME = 2.5
_REFERENCE_RATE = 40.0
_FAIRNESS = 1 / 3
# Growth is reported in steps of this factor.
_REPORTED_STEP = 1.1


class RateLearner:
    """Finds a quota, given what was admitted, accepted and throttled. No I/O and no clock.

    It searches by doubling until it is throttled. From then on each episode of throttling cuts the
    rate, which climbs back along a cubic that is flat at the rate last throttled, as in TCP CUBIC:
    most of the time is spent just under the quota, yet a quota that has grown is found quickly.
    The cubic's time passes only while callers are kept waiting and calls succeed.
    """

    def __init__(self, rate: float, least: float, most: float) -> None:
        self.rate = rate
        self._least, self._most = least, most
        self._recent = RollingSum(1.0)  # admitted and not throttled
        self._cut_at = -math.inf
        self._calls_since_cut = 0
        self._guessing = False
        self._ceiling: float | None = None  # None while searching
        self._return_time = _RETURN_TIME
        self._climbed = 0.0
        self.demand = 0.0  # seconds' worth of tokens that were waited for, and not yet climbed

    def admitted(self, now: float, cost: float, *, waited: bool) -> None:
        self._recent.add(now, cost)
        self._calls_since_cut += 1
        if waited:
            self.demand += cost / self.rate

    def corrected(self, now: float, difference: float) -> None:
        self._recent.add(now, difference)

    def succeeded(self, admitted_at: float, cost: float) -> None:
        if not self.demand or admitted_at <= self._cut_at:
            return
        step = min(self.demand, cost / self.rate)
        self.demand -= step
        if self._ceiling is None:
            target = self.rate * 2 ** min(1.0, step / _DOUBLING_TIME)
        else:
            self._climbed += step
            target = self._ceiling * (1 + (1 - _CUT) * (self._climbed / self._return_time - 1) ** 3)
        self.set(max(self.rate, min(target, self.rate * _MOST_GROWTH)))

    def throttled(self, now: float, admitted_at: float, cost: float, pause: float) -> None:
        recent = max(self._recent.add(now, -cost), cost)
        if admitted_at <= self._cut_at:  # part of an episode that has had its cut
            if self._guessing:
                self.set(min(self.rate, recent))
            return
        self._guessing = self.rate == math.inf
        if self._guessing:
            # A burst says little about the rate, so search upwards from what got through.
            self.set(recent)
        elif self._calls_since_cut <= 1:
            # Nothing gets through. When that ends, the quota may be anywhere above.
            self._ceiling = None
            self.set(self.rate * _DEEP_CUT)
        else:
            # The sooner the throttling came back, the further the rate is above the quota.
            share = 1 - 1 / (self._calls_since_cut + 4)
            # A search overshoots. Where an episode costs a pause, too slow is the cheaper error.
            if self._ceiling is None:
                share *= 0.58 if pause else 0.85
            elif pause:
                share *= 0.93
            self._ceiling = self.rate * share
            self.set(self._ceiling * _CUT)
        slowness = min(1.0, max(self.rate, 1.0) / _REFERENCE_RATE) ** _FAIRNESS
        self._return_time = _RETURN_TIME * slowness + min(4 * pause, 60.0)
        self._cut_at = now
        self._calls_since_cut = 0
        self._climbed = self.demand = 0.0

    def set(self, rate: float) -> None:
        self.rate = min(self._most, max(self._least, rate))


class AdaptiveBucket(Bucket):
    def __init__(
        self,
        rates: tuple[float, float, float],
        burst: float,
        penalty: Backoff,
        max_pause: Duration | Unset,
    ) -> None:
        self._rates = rates
        super().__init__(1, 1, burst, penalty, max_pause)

    def restart(self) -> None:
        super().restart()
        self.learner = RateLearner(*self._rates)
        self.rate = self.quota = self.reported_rate = self.learner.rate
        self._kept_waiting = False

    def delay(self, now: float, cost: float) -> float:
        if self.rate == math.inf:
            self.filled_at = max(now, self.filled_at)
            return self.filled_at - now
        wait = super().delay(now, cost)
        self._kept_waiting |= wait > 0 and cost > 0
        return wait

    def debit(self, now: float, cost: float) -> Ticket:
        self.learner.admitted(now, cost, waited=self._kept_waiting or self.has_waiters)
        self._kept_waiting = False
        return [now, cost] if self.rate == math.inf else super().debit(now, cost)

    def available(self, now: float) -> float:
        return (
            math.inf if self.rate == math.inf and not self.delay(now, 0) else super().available(now)
        )

    def adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self.learner.corrected(now, actual - ticket[1])
        if self.rate < math.inf:
            super().adjust(now, ticket, actual, settling=settling)

    def set_rate(self, now: float, amount: float, per: float) -> None:
        self.learner = RateLearner(math.inf, *self._rates[1:])
        self.learner.set(amount / per)
        self._follow_learner(now)
        self.reported_rate = self.rate

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        if verdict is FAILURE:
            self.learner.throttled(now, ticket[0], ticket[1], outcome.hint or 0.0)
        elif verdict is SUCCESS:
            self.learner.succeeded(ticket[0], ticket[1])
        self._follow_learner(now)
        super().record(now, ticket, verdict, outcome)

    def _follow_learner(self, now: float) -> None:
        rate, old = self.learner.rate, self.rate
        if rate != old:
            super().set_rate(now, rate, 1)
            if rate < old:
                self.tokens = min(self.tokens, 0.0)  # the server has none left either

    def remembers(self, now: float) -> bool:
        return self.rate != self._rates[0] or self.delay(now, 0) > 0

    def describe(self) -> str:
        return "unlimited" if self.rate == math.inf else f"{self.rate:.3g} per second"


class AdaptiveGate(LimiterGate):
    machine: AdaptiveBucket

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        bucket = self.machine
        if verdict is SUCCESS and not (bucket.learner.demand or bucket.penalty.rung):
            return
        with LOCK:
            old = bucket.reported_rate
            bucket.record(self.queue.now(), ticket, verdict, outcome)
            self.queue.wake_first()
            if noteworthy := not old <= bucket.rate < old * _REPORTED_STEP:
                bucket.reported_rate = bucket.rate
        if noteworthy:
            self.report_rate(old)


class AdaptiveTokenBucket(TokenBucket):
    """Learns an unknown, changing quota from throttling errors.

    Args:
        on: The errors that mean "slow down".
        start_rate: The rate per second to start from. If unset, `max_rate`, or else no limit until
            the first throttling error.
        min_rate: The least that the rate is cut to.
        max_rate: The most that it grows to.
        penalty: Pauses on top of the cut, when there is no hint. By default there are none.

    The other arguments and the methods are those of `TokenBucket`.
    """

    def __init__(
        self,
        *,
        on: On,
        start_rate: float | None = None,
        min_rate: float = 0.1,
        max_rate: float | None = None,
        burst: float = 1,
        penalty: Backoff = 0,
        max_pause: Duration | Unset = UNSET,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        if on is None:
            raise TypeError("on must say which errors mean 'slow down', not None")
        least = number("min_rate", min_rate, positive=True)
        most = math.inf if max_rate is None else number("max_rate", max_rate, least=least)
        start = most
        if start_rate is not None:
            start = number("start_rate", start_rate, least=least, most=most)
        bucket = AdaptiveBucket((start, least, most), burst, penalty, max_pause)
        gate = AdaptiveGate(bucket, on, name, max_wait, max_waiters, watches_crowd=True)
        Limiter.__init__(self, gate)

    @property
    def rate(self) -> float:
        """The present limit, per second. `math.inf` until there is one."""
        return self.statistics().rate
