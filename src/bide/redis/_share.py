"""The local bucket that stands in during an outage."""

from .._args import Duration, Unset
from .._guards.bucket import Bucket
from .._guards.limiter import LimiterGate
from .._match import On
from .._runtime import EPSILON, monotonic
from .._timing.backoff import Backoff
from ._reservations import View
from ._waiting import keep_real_time


class Share:
    """At all times it also holds the pauses that this process knows of, and decides on new ones."""

    def __init__(
        self,
        rate: float,
        per: Duration,
        burst: float,
        on: On | None,
        penalty: Backoff,
        max_pause: Duration | Unset,
        max_wait: Duration | None,
        max_waiters: int | None,
    ) -> None:
        self.bucket = Bucket(rate, per, burst, penalty, max_pause)
        self.gate = LimiterGate(self.bucket, on, None, max_wait, max_waiters)
        keep_real_time(self.gate)
        self.fleet_burst = self.bucket.burst
        self.is_standing_in = False

    def tokens_in(self, view: View, now: float) -> float:
        """What the fleet could take at `now`, as far as is known."""
        tokens, paused_until = view.earned - view.spent, self.bucket.paused_until
        if paused_until - now > EPSILON:
            return min(0.0, tokens)
        elapsed = max(0.0, now - max(view.at, paused_until))
        return max(tokens, min(tokens + elapsed * view.rate, self.fleet_burst))

    def pause_in_force(self, now: float) -> tuple[float, float, float]:
        """The seconds left of the pause, of the refusal of all callers, and of the hint."""
        bucket = self.bucket
        paused_for = max(0.0, bucket.paused_until - now)
        is_cut_short = bucket.hinted_until > bucket.paused_until + EPSILON
        return paused_for, paused_for * is_cut_short, max(0.0, bucket.hinted_until - now)

    def follow(self, view: View, paused_for: float, refusing_for: float, hinted_for: float) -> None:
        """Take in the fleet's rate, and its pause as `pause_in_force` gives one."""
        bucket, self.is_standing_in = self.bucket, False
        self.divide(view, 1)
        if not paused_for:
            return
        bucket.pause(view.at, paused_for)
        # A hint that outlasts its pause is what makes a bucket refuse, so rounding must not decide.
        if refusing_for:
            bucket.hinted_until = max(view.at + hinted_for, bucket.paused_until + 1e-6)
        elif hinted_for:
            bucket.hinted_until = min(view.at + hinted_for, bucket.paused_until)

    def divide(self, view: View, fleet: int) -> None:
        bucket = self.bucket
        bucket.quota, bucket.per, bucket.rate = view.quota / fleet, view.per, view.rate / fleet
        bucket.burst = max(1.0, self.fleet_burst / fleet)

    def take_over(self, view: View, fleet: int) -> None:
        """Begin an outage. The debt keeps it shut until the fleet's reservations have gone."""
        if not self.is_standing_in:
            now, self.is_standing_in = monotonic(), True
            self.divide(view, fleet)
            self.bucket.tokens = self.tokens_in(view, now) / fleet
            self.bucket.filled_at = max(now, self.bucket.paused_until)
