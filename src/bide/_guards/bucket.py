"""The token bucket."""

import math

from .._args import UNSET, Duration, Unset, duration, number
from .._match import On
from .._runtime import EPSILON
from .._timing.backoff import Backoff
from .limiter import DEFAULT_PENALTY, Limiter, LimiterGate, Pacer
from .protocol import Ticket

# Timers fire late. While callers wait, the bucket keeps this many seconds' worth of tokens above
# `burst`, which lets it reach its full rate. The promised bound allows for 10 ms.
TIMER_SLACK = 0.009


class Bucket(Pacer):
    def __init__(
        self,
        rate: float,
        per: Duration,
        burst: float,
        penalty: Backoff,
        max_pause: Duration | Unset,
    ) -> None:
        self.quota = number("rate", rate, positive=True)
        self.per = duration("per", per, positive=True)
        self.rate = self.quota / self.per
        self.burst = number("burst", burst, least=1)
        super().__init__(penalty, max_pause)

    def restart(self) -> None:
        super().restart()
        self.tokens = self.burst
        # The part of `_tokens` that was refunded under a backlog. The rest refills beneath it, or
        # quota would be lost whenever another limiter keeps callers from spending it at once.
        self._refunded = 0.0
        self.filled_at = -math.inf  # the time of `_tokens`; in a pause, the time that it ends
        self._overflow = 0.0  # what the latest pause earns and may not keep

    def try_debit(self, now: float, cost: float) -> Ticket | None:
        """Refill and debit in one, as every call passes here. An infinite cost only refills."""
        elapsed = now - self.filled_at
        tokens, burst = self.tokens, self.burst
        if elapsed > 0:
            self.filled_at = now
            capacity = burst
            if self.has_waiters:
                capacity += self.rate * TIMER_SLACK * self.is_awaited + self._refunded
            else:
                self._refunded = 0.0
            if tokens < capacity:  # refunds may have put it above
                tokens += elapsed * self.rate
                self.tokens = tokens = tokens if tokens < capacity else capacity
        if elapsed < 0.0 or tokens < cost or self._refunded:
            return None if cost == math.inf else super().try_debit(now, cost)
        self.tokens = tokens - cost
        return [now, cost]

    def delay(self, now: float, cost: float) -> float:
        Bucket.try_debit(self, now, math.inf)
        # A cost above `burst` goes when the bucket is full, and leaves debt.
        deficit = min(cost, self.burst) - self.tokens
        wait = deficit / self.rate if deficit > EPSILON else 0.0
        paused_for = self.filled_at - now
        return wait + paused_for if paused_for > EPSILON else wait

    def debit(self, now: float, cost: float) -> Ticket:
        if self._refunded and self.tokens - self._refunded < min(cost, self.burst):
            self._refunded = max(0.0, self._refunded - cost)
        self.tokens -= cost
        return [now, cost]

    def available(self, now: float) -> float:
        self.delay(now, 0)
        return min(0.0, self.tokens) if self.filled_at - now > EPSILON else self.tokens

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        self.delay(now, 0)
        deficit = ahead + min(cost, self.burst) - self.tokens
        return max(0.0, self.filled_at - now) + max(0.0, deficit) / self.rate

    def adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self.delay(now, 0)
        tokens = self.tokens + ticket[1] - actual
        # What a reservation did not use is quota, and is kept. An unused admission only puts the
        # bucket back where it was: it keeps nothing of what flowed in meanwhile.
        kept = self.quota if settling else tokens - (self.filled_at - ticket[0]) * self.rate
        most = max(self.burst, kept)
        self.tokens = min(tokens, max(most, self.tokens))
        if settling and self.has_waiters:
            self._refunded = min(most, max(0.0, self._refunded + ticket[1] - actual))

    def set_rate(self, now: float, amount: float, per: float) -> None:
        self.delay(now, 0)
        if self.filled_at > now and self.rate < math.inf:
            # The rest of the pause was credited in advance, at the old rate.
            correction = (self.filled_at - now) * (amount / per - self.rate)
            self._credit_pause(correction, max(1.0, self.tokens))
        self.quota, self.per, self.rate = amount, per, amount / per
        self.tokens = min(self.tokens, max(self.burst, amount))

    def pause(self, now: float, seconds: float) -> None:
        self.delay(now, 0)
        super().pause(now, seconds)
        if self.paused_until > self.filled_at:
            if self.filled_at <= now:
                self._overflow = 0.0
            self._credit_pause((self.paused_until - self.filled_at) * self.rate, 1.0)
            self.filled_at = self.paused_until

    def _credit_pause(self, earned: float, most: float) -> None:
        """Debt is paid off during a pause, but no burst is saved up for its end."""
        balance = self.tokens + self._overflow + earned
        # The overflow can absorb a loss, but never comes back as tokens.
        self.tokens = min(balance, self.tokens + max(0.0, earned), most)
        self._overflow = balance - self.tokens

    def remembers(self, now: float) -> bool:
        return self.delay(now, self.burst) > 0

    def describe(self) -> str:
        return f"{self.quota:g} per {self.per:g} s, burst {self.burst:g}"


class TokenBucket(Limiter):
    """Admits `rate` calls every `per` seconds, evenly paced and in order of arrival.

    Args:
        rate: How many tokens are added in `per` seconds.
        per: The period of `rate`.
        burst: How many tokens an idle bucket saves up.
        on: The errors that mean "slow down", which pause the bucket for the server's hint or else
            the next `penalty`. If unset, any error with a hint pauses it.
        penalty: The schedule of pauses without a hint. A success restarts it.
        max_pause: The longest pause. After a longer hint, callers are refused for this long. If
            unset, the policy's `max_retry_after`, or 120 s without a policy.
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
        max_pause: Duration | Unset = UNSET,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        bucket = Bucket(rate, per, burst, penalty, max_pause)
        super().__init__(LimiterGate(bucket, on, name, max_wait, max_waiters))
