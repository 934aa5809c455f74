"""Telling refusals that slowing down cures from those that come at any rate."""

import math

from .traffic import Sent, Traffic

# A greater share of refusals is never taken for noise, and a smaller one is forgotten.
_MOST_NOISE, _LEAST_NOISE = 0.6, 0.02
# How far cuts must have brought the rate below what got through, with no cure, to show noise.
_FALL = 0.7
# To each of several clients that share a quota, the others look like noise too. So for a while
# after a quota has shown itself it takes a deeper fall, above all to tolerate more than a little.
_QUOTA_MEMORY = 60.0
_LITTLE = 0.1
_FALL_ON_QUOTA, _DEEPEST_FALL = 0.4, 0.08
# Retries are futile when so many in a row are refused, with a new call's success between each two.
_FUTILE_RETRIES = 7


class Noise:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.share = 0.0  # of calls that is refused at any rate
        self.fell_from = 0.0  # the rate before the cuts that have followed each other, or 0
        self._got_through = 0.0  # the part of that rate that was not refused
        self._fell_after = 0  # the number of the last call before those cuts
        self._quota_seen_at = -math.inf
        self._refused_retries = 0
        self._has_success = False  # since the latest of those

    def succeeded(self, attempt: int) -> None:
        self._has_success = True
        if attempt > 1:
            self._refused_retries = 0

    def refused(self, attempt: int) -> None:
        if attempt > 1:
            self._refused_retries += self._has_success
            self._has_success = False

    def are_retries_futile(self) -> bool:
        """Whether new calls get through and retries never do, as when one tenant is shut out."""
        return self._refused_retries >= _FUTILE_RETRIES

    def is_on_quota(self, now: float) -> bool:
        return now < self._quota_seen_at + _QUOTA_MEMORY

    def saw_quota(self, now: float) -> None:
        self._quota_seen_at, self.fell_from = now, 0.0
        self.share = min(self.share, _LITTLE)

    def revise(self, now: float, before: list[Sent]) -> None:
        """A cluster has outgrown the share that was taken for noise. `before` led up to it."""
        seen = self._traffic.refused_share(before)
        is_telling = len(before) > 20
        if is_telling or self.share > _LITTLE:
            share = min(self.share, max(self.share / 2, 1.2 * seen))
            self.share = share if share > _LEAST_NOISE else 0.0
        if is_telling and not seen and self.is_on_quota(now):
            self._quota_seen_at = now  # the latest cut was a cure

    def starts_fall(self, now: float, rate: float) -> bool:
        """Whether a cut from `rate` is a new matter, and not one more after those that failed."""
        if rate <= self.fell_from:
            return False
        self.fell_from, self._fell_after = rate, self._traffic.count
        self._got_through = self._traffic.admitted_rate(now)
        return True

    def explains_fall(self, now: float, rate: float) -> bool:
        """Whether refusals at `rate` show that the fall cured nothing. If so, learn their share."""
        traffic = self._traffic
        calls = traffic.back_from(traffic.count, max(self._fell_after, traffic.count - 100))
        share = traffic.refused_share(calls)
        # A great share is more often a rate far above the quota, so it takes more calls to believe.
        if share >= _MOST_NOISE or len(calls) < 100 * share:
            return False
        fall = _FALL * (1 - share)
        if self.is_on_quota(now):
            fall = _FALL_ON_QUOTA if share <= _LITTLE else _DEEPEST_FALL
        # A search may have overshot far beyond what ever got through.
        if rate > fall * min(self.fell_from, 1.2 * self._got_through / (1 - share)):
            return False
        self.share, self.fell_from = share, 0.0
        return True


def find_cluster(calls: list[Sent], tolerated: float) -> tuple[float, float, int]:
    """Find the latest stretch of `calls` that speaks most against a `tolerated` share of refusals.

    `calls` are the latest first. Return the stretch's log-likelihood ratio, as in Page's CUSUM
    test, its share of refusals, and its length.
    """
    usual = tolerated + 0.005
    raised = min(2 * usual + 0.05, (1 + usual) / 2)
    weights = math.log((1 - raised) / (1 - usual)), math.log(raised / usual)
    evidence, refusals, best = 0.0, 0, (0.0, 0.0, 0)
    for length, call in enumerate(calls, 1):
        evidence += weights[call.is_refused]
        refusals += call.is_refused
        if evidence > best[0]:
            # A short unbroken run is the end of a window, and says little about the excess.
            best = evidence, (refusals - 1) / (length + 1) if refusals < length else 0.1, length
    return best
