"""The local bucket that stands in during an outage."""

from time import monotonic

from .._guards.bucket import TokenBucket
from .._runtime import EPSILON
from ._reservations import View


class Share(TokenBucket):
    """At all times it also holds the pauses that this process knows of, and decides on new ones."""

    fleet_burst: float

    def _now(self) -> float:
        return monotonic()

    @property
    def paused_until(self) -> float:
        return self._paused_until

    def tokens_in(self, view: View, now: float) -> float:
        """What the fleet could take at `now`, as far as is known."""
        tokens = view.earned - view.spent
        if self._paused_until - now > EPSILON:
            return min(0.0, tokens)
        elapsed = max(0.0, now - max(view.at, self._paused_until))
        return max(tokens, min(tokens + elapsed * view.rate, self.fleet_burst))

    def follow(self, view: View, paused_for: float, refusing_for: float) -> None:
        self.divide(view, 1)
        if paused_for:
            self._pause(view.at, paused_for)
        if refusing_for:
            self._refusing_until = view.at + refusing_for

    def divide(self, view: View, fleet: int) -> None:
        self._quota, self._per, self._rate = view.quota / fleet, view.per, view.rate / fleet
        self._burst = max(1.0, self.fleet_burst / fleet)

    def take_over(self, view: View, fleet: int) -> None:
        """Begin an outage. The debt keeps it shut until the fleet's reservations have gone."""
        now = self._now()
        self.divide(view, fleet)
        self._tokens = self.tokens_in(view, now) / fleet
        self._filled_at = max(now, self._paused_until)
