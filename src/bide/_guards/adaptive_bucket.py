"""A token bucket that learns its rate from throttling errors."""

import math

from .._args import Duration, number
from .._match import On
from .._runtime.lock import LOCK
from .._timing.backoff import Backoff
from .._timing.rolling import RollingSum
from .base import SUCCESS, Ticket, Verdict
from .bucket import TokenBucket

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
        self._demand = 0.0  # seconds' worth of tokens that were waited for, and not yet climbed

    def admitted(self, now: float, cost: float, *, waited: bool) -> None:
        self._recent.add(now, cost)
        self._calls_since_cut += 1
        if waited:
            self._demand += cost / self.rate

    def corrected(self, now: float, difference: float) -> None:
        self._recent.add(now, difference)

    def succeeded(self, admitted_at: float, cost: float) -> None:
        if not self._demand or admitted_at <= self._cut_at:
            return
        step = min(self._demand, cost / self.rate)
        self._demand -= step
        if self._ceiling is None:
            target = self.rate * 2 ** min(1.0, step / _DOUBLING_TIME)
        else:
            self._climbed += step
            target = self._ceiling * (1 + (1 - _CUT) * (self._climbed / self._return_time - 1) ** 3)
        self._set(max(self.rate, min(target, self.rate * _MOST_GROWTH)))

    def throttled(self, now: float, admitted_at: float, cost: float, pause: float) -> None:
        recent = max(self._recent.add(now, -cost), cost)
        if admitted_at <= self._cut_at:  # part of an episode that has had its cut
            if self._guessing:
                self._set(min(self.rate, recent))
            return
        self._guessing = self.rate == math.inf
        if self._guessing:
            # A burst says little about the rate, so search upwards from what got through.
            self._set(recent)
        elif self._calls_since_cut <= 1:
            # Nothing gets through. When that ends, the quota may be anywhere above.
            self._ceiling = None
            self._set(self.rate * _DEEP_CUT)
        else:
            # The sooner the throttling came back, the further the rate is above the quota.
            share = 1 - 1 / (self._calls_since_cut + 4)
            # A search overshoots. Where an episode costs a pause, too slow is the cheaper error.
            if self._ceiling is None:
                share *= 0.58 if pause else 0.85
            elif pause:
                share *= 0.93
            self._ceiling = self.rate * share
            self._set(self._ceiling * _CUT)
        slowness = min(1.0, max(self.rate, 1.0) / _REFERENCE_RATE) ** _FAIRNESS
        self._return_time = _RETURN_TIME * slowness + min(4 * pause, 60.0)
        self._cut_at = now
        self._calls_since_cut = 0
        self._climbed = self._demand = 0.0

    def _set(self, rate: float) -> None:
        self.rate = min(self._most, max(self._least, rate))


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
        max_pause: Duration = 120,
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
        self._rates = (start, least, most)
        super().__init__(
            1,
            burst=burst,
            on=on,
            penalty=penalty,
            max_pause=max_pause,
            max_wait=max_wait,
            max_waiters=max_waiters,
            name=name,
        )

    @property
    def rate(self) -> float:
        """The present limit, per second. `math.inf` until there is one."""
        return self.statistics().rate

    def _restart(self) -> None:
        super()._restart()
        self._learner = RateLearner(*self._rates)
        self._rate = self._quota = self._reported_rate = self._learner.rate
        self._kept_waiting = False

    def _wait(self, now: float, cost: float) -> float:
        if self._rate == math.inf:
            self._filled_at = max(now, self._filled_at)
            return self._filled_at - now
        wait = super()._wait(now, cost)
        self._kept_waiting |= wait > 0 and cost > 0
        return wait

    def _take(self, now: float, cost: float) -> Ticket:
        self._learner.admitted(now, cost, waited=self._kept_waiting or bool(self._line))
        self._kept_waiting = False
        return [now, cost] if self._rate == math.inf else super()._take(now, cost)

    def _spare(self, now: float) -> float:
        return (
            math.inf if self._rate == math.inf and not self._wait(now, 0) else super()._spare(now)
        )

    def _adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self._learner.corrected(now, actual - ticket[1])
        if self._rate < math.inf:
            super()._adjust(now, ticket, actual, settling=settling)

    def _set_rate(self, now: float, amount: float, per: float) -> None:
        self._learner = RateLearner(math.inf, *self._rates[1:])
        self._learner._set(amount / per)
        self._follow_learner(now)
        self._reported_rate = self._rate

    def _exit(self, ticket: Ticket, verdict: Verdict) -> None:
        if verdict.failed or (verdict is SUCCESS and self._learner._demand):
            with LOCK:
                now, old = self._now(), self._reported_rate
                if verdict.failed:
                    self._learner.throttled(now, ticket[0], ticket[1], verdict.hint or 0.0)
                else:
                    self._learner.succeeded(ticket[0], ticket[1])
                self._follow_learner(now)
                if noteworthy := not old <= self._rate < old * _REPORTED_STEP:
                    self._reported_rate = self._rate
            if noteworthy:
                self._report_rate(old)
        super()._exit(ticket, verdict)

    def _follow_learner(self, now: float) -> None:
        rate, old = self._learner.rate, self._rate
        if rate != old:
            super()._set_rate(now, rate, 1)
            if rate < old:
                self._tokens = min(self._tokens, 0.0)  # the server has none left either
            self._wake_first()

    def _remembers(self, now: float) -> bool:
        return self._rate != self._rates[0] or self._wait(now, 0) > 0

    def _describe(self) -> str:
        return "unlimited" if self._rate == math.inf else f"{self._rate:.3g} per second"
