"""Telling refusals that slowing down cures from those that come at any rate.

A cut or a hold starts a fall, which is an experiment. If calls are still refused once the rate is
below what used to get through, the fall has cured nothing, and its rate is given back.
"""

import math

from .floor import Floor
from .traffic import Sent, Traffic

# A greater share of refusals is never taken for noise, and a smaller one is forgotten.
_MOST_NOISE, _LEAST_NOISE = 0.6, 0.02
# So many refusals in a row are no noise, or fewer in a hold, and nor are so many paced successes.
TELLING_RUN, _TELLING_HOLD, _CURE = 14, 11, 50
# Each lone refusal speaks for noise by how far the rate is below what got through, up to a limit.
_SHOWS_NOISE, _MOST_FROM_ONE = 0.45, 0.2
# A fall stays while a greater share than this is refused, or the share has fallen by some standard
# errors. If that share has plainly fallen, there is a quota.
_HEAVY = 0.65
_SOME_RELIEF, _CLEAR_RELIEF, _PLAIN_RELIEF = 1.3, 2.2, 3.2
# It takes more refusals after a hold, as clients that met at a quota need time to make room.
_SLOWER_AFTER_HOLD = 2.5
# What gets through in these first seconds may have been saved up, so only a part of it counts.
_FIRST_SECONDS, _NOT_SAVED = 2.0, 0.6
# A share is learned from few calls, so somewhat more is tolerated.
_MARGIN = 1.25
# To each of several clients that share a quota, the others look like noise too. So for a while
# after a quota has shown itself, only a little of it is tolerated, apart from a `Floor`.
_QUOTA_MEMORY = 60.0
_LITTLE = 0.1
# A rate within this factor of what got through is no longer taken to be above the quota.
_NEAR = 1.1
# Retries are futile when so many in a row are refused, with a new call's success between each two.
_FUTILE_RETRIES = 7


class Noise:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._share = 0.0  # as falls have shown it
        self._floor = Floor()
        self.fell_from = 0.0  # the rate sent before the cuts that have followed each other, or 0
        self.given_back = 0.0  # the rate to search from once they have proved needless
        self._got_through = 0.0  # the part of that rate that was not refused
        self._fell_after = 0  # the number of the last call before those cuts
        self._caution = 1.0
        self._needless = 0.0  # the weight of the refusals that the fall should have cured
        self._quota_seen_at = -math.inf
        self._refused_retries = 0
        self._has_success = False  # since the latest of those
        self._do_retries_help = False  # whether one has succeeded since they were last futile

    @property
    def share(self) -> float:
        """Of calls that is refused at any rate."""
        return max(self._share, min(self._floor.share, _MOST_NOISE))

    def count(self, now: float, *, is_refused: bool) -> None:
        """Hear of a success, or of a refusal that no hold explains."""
        if self._quota_seen_at > -math.inf:
            self._floor.count(now, is_refused=is_refused)

    def succeeded(self, attempt: int) -> None:
        self._has_success = True
        if attempt > 1:
            self._refused_retries, self._do_retries_help = 0, True

    def refused(self, attempt: int) -> None:
        if attempt > 1:
            self._refused_retries += self._has_success
            self._has_success = False
            self._do_retries_help &= not self.are_retries_futile()

    def are_retries_futile(self) -> bool:
        """Whether new calls get through and retries never do, as when one tenant is shut out."""
        return self._refused_retries >= _FUTILE_RETRIES

    def is_on_quota(self, now: float) -> bool:
        return now < self._quota_seen_at + _QUOTA_MEMORY

    def suspect_quota(self, now: float, telling: int = TELLING_RUN) -> None:
        """Believe in a quota if the latest calls fared as they would under no noise."""
        calls = self._traffic.back_from(self._traffic.count, 0)
        if self.is_on_quota(now) and sum(call.is_refused for call in calls[:40]) < 10:
            return self.saw_quota(now)
        evidence, clean = 0.0, 0
        for call in calls:
            if call.is_refused and call.attempt > 1 and not self._do_retries_help:
                continue
            evidence = max(0.0, evidence + (1 if call.is_refused else -3))
            clean = 0 if call.is_refused or call.number <= self._fell_after else clean + 1
            if evidence >= telling or (clean >= _CURE and self._fell_after):
                return self.saw_quota(now)

    def hold_ended(self, now: float, limit: float) -> None:
        if self.is_on_quota(now):
            return self.saw_quota(now)
        self.suspect_quota(now, _TELLING_HOLD)
        if not self.is_on_quota(now):
            self.starts_fall(now, min(limit, self._traffic.sending_rate(now)), limit)
            self._caution = 1.0 if self.share else _SLOWER_AFTER_HOLD

    def saw_quota(self, now: float) -> None:
        self._share = min(self._share, _LITTLE * self.is_on_quota(now))
        self._quota_seen_at, self.fell_from, self._caution = now, 0.0, _SLOWER_AFTER_HOLD

    def revise(self, now: float, before: list[Sent]) -> None:
        """A cluster has outgrown the share that was taken for noise. `before` led up to it."""
        seen = self._traffic.refused_share(before)
        is_telling = len(before) > 20
        if is_telling or (self._share > _LITTLE and self.is_on_quota(now)):
            share = min(self._share, max(self._share / 2, 1.2 * seen))
            self._share = share if share > _LEAST_NOISE else 0.0
        if is_telling and not seen and self.is_on_quota(now):
            self._quota_seen_at = now  # the latest cut was a cure

    def starts_fall(self, now: float, rate: float, limit: float) -> bool:
        """Whether a cut from `rate` is a new matter, and not one more after those that failed."""
        if rate <= self.fell_from:
            return False
        self.fell_from, self._fell_after, self._needless = rate, self._traffic.count, 0
        self._got_through = self._traffic.admitted_rate(now)
        if self._traffic.age(now) < _FIRST_SECONDS and limit == math.inf:
            self._got_through *= _NOT_SAVED
        return True

    def explains_run(self, now: float, first: int) -> bool:
        """Whether the calls from number `first` on show a run to be chance. Learn their share."""
        calls = self._traffic.back_from(self._traffic.count, first - 1)
        share = sum(call.is_refused for call in calls) / len(calls)
        self.suspect_quota(now)
        if share > _HEAVY or self.is_on_quota(now):
            return False
        self._share = min(_MARGIN * share, _MOST_NOISE)
        return True

    def has_fallen(self, rate: float) -> bool:
        """Whether cuts have brought `rate` down to about what got through before them."""
        return bool(self.fell_from) and rate < _NEAR * self._got_through

    def explains_fall(self, now: float, sent: Sent, rate: float) -> bool:
        """Whether refusing `sent` at `rate` shows that the fall cured nothing. Learn the share."""
        if not self.fell_from or sent.number <= self._fell_after or self.is_on_quota(now):
            return False
        if self.are_retries_futile() and self._quota_seen_at == -math.inf:
            return self._end_fall()
        is_due = False
        if rate < self._got_through and len(self._traffic.run_of(sent, 0)) == 1:
            self._needless += min(_MOST_FROM_ONE, 1 - rate / self._got_through)
            is_due = self._needless >= _SHOWS_NOISE * self._caution
        return not self._may_be_quota(now, _SOME_RELIEF) and is_due and self._end_fall()

    def ends_probation(self, now: float) -> bool:
        """Whether a fall that has caused a backlog has shown no quota, and so must be undone.

        If there is one after all, the rate that is given back soon shows it.
        """
        if not self.fell_from or self._quota_seen_at > -math.inf:
            return False
        return not self._may_be_quota(now, _CLEAR_RELIEF) and self._end_fall()

    def _may_be_quota(self, now: float, enough_relief: float) -> bool:
        """Whether the fall has lowered the share of refusals, or that is too great for noise."""
        traffic = self._traffic
        latest = [call.is_refused for call in traffic.back_from(traffic.count, traffic.count - 60)]
        before = [call.is_refused for call in traffic.back_from(self._fell_after, 0)]
        relief = _relief(before, latest[: min(40, traffic.count - self._fell_after)])
        if relief > _PLAIN_RELIEF or (sum(latest) > 40 and self._do_retries_help):
            self.saw_quota(now)
            return True
        if self._caution > 1 and sum(latest) < _LITTLE * len(latest):
            return True  # so little noise would not have caused a hold
        return relief > enough_relief or sum(latest) > _HEAVY * len(latest)

    def _end_fall(self) -> bool:
        calls = self._traffic.back_from(self._traffic.count, 0)
        share = max(self._traffic.refused_share(calls[:length]) for length in (15, 50, None))
        self._share = min(_MARGIN * share, _MOST_NOISE)
        self.given_back, self.fell_from = self.fell_from, 0.0
        self._caution = 1.0
        return True


def _relief(before: list[bool], after: list[bool]) -> float:
    """By how many standard errors the share of refusals has fallen. The latest calls are first."""
    # Only the calls between the first refusal and those that were picked as a cluster are unbiased.
    before = before[3 : len(before) - 1 - before[::-1].index(True)] if any(before) else []
    if not (any(before) and after):
        return 0.0
    share = (sum(before) + sum(after)) / (len(before) + len(after) + 1)
    error = math.sqrt(share * (1 - share) * (1 / len(before) + 1 / len(after)))
    return (sum(before) / len(before) - sum(after) / len(after)) / error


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
