"""Telling refusals that slowing down cures from those that come at any rate."""

import math

from .traffic import Sent, Traffic

# A greater share of refusals is never taken for noise.
_MOST_NOISE = 0.6
# How far cuts must have brought the rate down, with no cure, to show noise. To each of several
# clients that share a quota, the others look like noise too. So for a while after a quota has shown
# itself, it takes a deeper fall.
_FALL, _FALL_ON_QUOTA = 0.7, 0.27
_QUOTA_MEMORY = 60


class Noise:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.share = 0.0  # of calls that is refused at any rate
        self.fell_from = 0.0  # the rate before the cuts that have followed each other, or 0
        self._fell_after = 0  # the number of the last call before those cuts
        self._quota_seen_at = -math.inf

    def saw_quota(self, now: float) -> None:
        self._quota_seen_at, self.fell_from = now, 0.0

    def doubt(self) -> None:
        """Refusals have outgrown the share that was taken for noise."""
        self.share = self.share / 2 if self.share > 0.02 else 0.0

    def starts_fall(self, now: float, rate: float, *, has_recovered: bool) -> bool:
        """Whether a cut from `rate` is a new matter, and not one more after those that failed."""
        if rate <= self.fell_from and not (has_recovered and self._is_on_quota(now)):
            return False
        self.fell_from, self._fell_after = rate, self._traffic.count
        return True

    def explains_fall(self, now: float, rate: float) -> bool:
        """Whether refusals at `rate` show that the fall cured nothing. If so, learn their share."""
        traffic = self._traffic
        if rate > self.fell_from * (_FALL_ON_QUOTA if self._is_on_quota(now) else _FALL):
            return False
        share = traffic.refused_share(traffic.back_from(traffic.count, traffic.count - 100))
        # A great share is more often a rate far above the quota, so it takes more calls to believe.
        if share >= _MOST_NOISE or traffic.count - self._fell_after < 100 * share:
            return False
        if share > 0.25 and rate > self.fell_from * 0.08:
            return False
        self.share, self.fell_from = share, 0.0
        return True

    def _is_on_quota(self, now: float) -> bool:
        return now < self._quota_seen_at + _QUOTA_MEMORY


def find_cluster(calls: list[Sent], tolerated: float) -> tuple[float, float]:
    """Find the latest stretch of `calls` that speaks most against a `tolerated` share of refusals.

    `calls` are the latest first. Return the stretch's log-likelihood ratio, as in Page's CUSUM
    test, and its share of refusals.
    """
    usual = tolerated + 0.005
    raised = min(2 * usual + 0.05, (1 + usual) / 2)
    weights = math.log((1 - raised) / (1 - usual)), math.log(raised / usual)
    evidence, refusals, best = 0.0, 0, (0.0, 0.0)
    for length, call in enumerate(calls, 1):
        evidence += weights[call.is_refused]
        refusals += call.is_refused
        if evidence > best[0]:
            # A short unbroken run is the end of a window, and says little about the excess.
            best = evidence, (refusals - 1) / (length + 1) if refusals < length else 0.1
    return best
