"""The token bucket."""

import math

from .._args import Duration, duration, number
from .._match import On
from .._runtime import EPSILON
from .._timing.backoff import Backoff
from .base import Ticket
from .limiter import DEFAULT_PENALTY, Limiter

# Timers fire late. While callers wait, the bucket keeps this many seconds' worth of tokens above
# `burst`, which lets it reach its full rate. The promised bound allows for 10 ms.
TIMER_SLACK = 0.009
# A deficit this small is rounding.
_CRUMB = 1e-9


class TokenBucket(Limiter):
    """Admits `rate` calls every `per` seconds, evenly paced and in order of arrival.

    Args:
        rate: How many tokens are added in `per` seconds.
        per: The period of `rate`.
        burst: How many tokens an idle bucket saves up.
        on: The errors that mean "slow down", which pause the bucket for the server's hint or else
            the next `penalty`. If unset, any error with a hint pauses it.
        penalty: The schedule of pauses without a hint. A success restarts it.
        max_pause: The longest pause. After a longer hint, callers are refused for this long.
        max_wait: How long a caller may queue: 0 to try once, `None` for no limit.
        max_waiters: How many callers may queue.
        name: The name in errors, events and metrics.
    """

    def __init__(
        self,
        rate: float,
        per: Duration = 1,
        *,
        burst: float = 1,
        on: On | None = None,
        penalty: Backoff = DEFAULT_PENALTY,
        max_pause: Duration = 120,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        self._quota = number("rate", rate, positive=True)
        self._per = duration("per", per, positive=True)
        self._rate = self._quota / self._per
        self._burst = number("burst", burst, least=1)
        super().__init__(
            on=on,
            penalty=penalty,
            max_pause=max_pause,
            max_wait=max_wait,
            max_waiters=max_waiters,
            name=name,
        )

    def _restart(self) -> None:
        super()._restart()
        self._tokens = self._burst
        # The part of `_tokens` that was refunded under a backlog. The rest refills beneath it, or
        # quota would be lost whenever another limiter keeps callers from spending it at once.
        self._refunded = 0.0
        self._filled_at = -math.inf  # the time of `_tokens`; in a pause, the time that it ends
        self._spilt = 0.0  # what the latest pause earns and may not keep

    def _wait(self, now: float, cost: float) -> float:
        elapsed = now - self._filled_at
        tokens = self._tokens
        if elapsed > 0:
            self._filled_at = now
            capacity = self._burst
            if self._lanes:
                capacity += self._rate * TIMER_SLACK + self._refunded
            else:
                self._refunded = 0.0
            if tokens < capacity:  # refunds may have put it above
                tokens += elapsed * self._rate
                self._tokens = tokens = tokens if tokens < capacity else capacity
        # A cost above `burst` goes when the bucket is full, and leaves debt.
        deficit = (cost if cost < self._burst else self._burst) - tokens
        wait = deficit / self._rate if deficit > _CRUMB else 0.0
        return wait - elapsed if elapsed < -EPSILON else wait

    def _take(self, now: float, cost: float) -> Ticket:
        if self._refunded and self._tokens - self._refunded < min(cost, self._burst):
            self._refunded = max(0.0, self._refunded - cost)
        self._tokens -= cost
        return [now, cost]

    def _spare(self, now: float) -> float:
        self._wait(now, 0)
        return min(0.0, self._tokens) if self._filled_at - now > EPSILON else self._tokens

    def _forecast(self, now: float, cost: float, ahead: float) -> float:
        self._wait(now, 0)
        deficit = ahead + min(cost, self._burst) - self._tokens
        return max(0.0, self._filled_at - now) + max(0.0, deficit) / self._rate

    def _adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self._wait(now, 0)
        tokens = self._tokens + ticket[1] - actual
        # What a reservation did not use is quota, and is kept. An unused admission only puts the
        # bucket back where it was: it keeps nothing of what flowed in meanwhile.
        kept = self._quota if settling else tokens - (self._filled_at - ticket[0]) * self._rate
        most = max(self._burst, kept)
        self._tokens = min(tokens, max(most, self._tokens))
        if settling and self._lanes:
            self._refunded = min(most, max(0.0, self._refunded + ticket[1] - actual))

    def _set_rate(self, now: float, amount: float, per: float) -> None:
        self._wait(now, 0)
        if self._filled_at > now and self._rate < math.inf:
            # The rest of the pause was credited in advance, at the old rate.
            correction = (self._filled_at - now) * (amount / per - self._rate)
            self._credit_pause(correction, max(1.0, self._tokens))
        self._quota, self._per, self._rate = amount, per, amount / per
        self._tokens = min(self._tokens, max(self._burst, amount))

    def _pause(self, now: float, seconds: float) -> None:
        self._wait(now, 0)
        super()._pause(now, seconds)
        if self._paused_until > self._filled_at:
            if self._filled_at <= now:
                self._spilt = 0.0
            self._credit_pause((self._paused_until - self._filled_at) * self._rate, 1.0)
            self._filled_at = self._paused_until

    def _credit_pause(self, earned: float, most: float) -> None:
        """Debt is paid off during a pause, but no burst is saved up for its end."""
        balance = self._tokens + self._spilt + earned
        # What was spilt can absorb a loss, but never comes back as tokens.
        self._tokens = min(balance, self._tokens + max(0.0, earned), most)
        self._spilt = balance - self._tokens

    def _remembers(self, now: float) -> bool:
        return self._wait(now, self._burst) > 0

    def _describe(self) -> str:
        return f"{self._quota:g} per {self._per:g} s, burst {self._burst:g}"
