"""The rate to send at.

Searching, the rate doubles quickly. Once a cluster of refusals has shown a ceiling, the rate is cut
to just below it and climbs back along a cubic that is flat at the ceiling, as in TCP CUBIC: most of
the time is spent just under the quota, yet a quota that has grown is found. When cut follows cut
and the refusals go on, they are noise: their share is tolerated, and the search starts again.
"""

import math

from .noise import Noise, find_cluster
from .traffic import Sent, Traffic

# While searching, the rate doubles in this many seconds, and grows by at most this much per call.
_DOUBLING_TIME = 0.25
_MOST_GROWTH = 1.5
# A search ignores this share of refusals, or noise would end it far below the quota.
_SEARCH_TOLERANCE = 0.15
# There is no such noise if so many calls of the search got through, before the latest few.
_CLEAN_SEARCH, _SEARCH_CLUSTER = 40, 10
# The ceiling as a share of the rate that was refused: after a search, and at least otherwise. Cuts
# are shallow, since deep ones leave clients that share a quota with unequal parts.
_AFTER_SEARCH = 0.65
_AFTER_CLUSTER = 0.85
# A cut goes deeper only when it follows another, and this share of calls is still refused.
_HEAVY_THROTTLING = 0.33
_BELOW_CEILING, _AT_CEILING = 0.9, 0.97
# A search that meets this share of refusals on top of the noise has met a quota.
_PLAIN_EXCESS = 0.25
# How far a lone refusal at the ceiling shows the rate to be above the quota.
_LONE_EXCESS = 0.04
# The seconds of demand that it takes to climb back, at and above a reference rate. Slower clients
# climb sooner, which evens out clients that share a quota, but not within a few calls,
# unless the last climb was cut short: the least of such clients would never grow.
_CLIMB_TIME = 2.5
_REFERENCE_RATE = 40.0
_FEWEST_CALLS_TO_CLIMB = 12
# A ceiling that cuts have brought this far down at a stretch is not trusted once it is passed.
_DEEP_FALL = 0.3


class Pace:
    """Rates are in tokens per second. The rate grows only while callers are kept waiting."""

    def __init__(self, traffic: Traffic, rate: float, least: float, most: float) -> None:
        self._traffic = traffic
        self._least, self._most = least, most
        self.rate = rate
        self.ceiling: float | None = None  # None while searching
        self.is_hinted = False  # whether a refusal costs its caller a pause
        self.noise = Noise(traffic)
        self._cut_after = traffic.count  # the number of the last call before the latest cut
        self._climb_time = self._climbed = 0.0

    def grow(self, cost: float) -> None:
        """A call that had to wait was admitted."""
        if self.ceiling is None:
            target = self.rate * self._search_step(cost)
        else:
            self._climbed += cost / self.rate
            progress = self._climbed / self._climb_time
            target = self.ceiling * (1 + (1 - _BELOW_CEILING) * (progress - 1) ** 3)
            if progress > 1.3 and self.ceiling < _DEEP_FALL * self.noise.fell_from:
                self.ceiling = None
        self.rate = max(self.rate, min(target, self.rate * _MOST_GROWTH, self._most))

    def search_from(self, rate: float) -> None:
        self.rate = min(self._most, max(self._least, rate))
        self.ceiling = None
        self._cut_after = self._traffic.count

    def settle_below(self, ceiling: float, cost: float, hint: float) -> None:
        was_cut_short = self.rate < (self.ceiling or 0.0)
        self.search_from(_BELOW_CEILING * ceiling)
        self.ceiling = max(ceiling, self.rate)
        self._climbed = 0.0
        calls_per_second = self.rate / cost
        climb_time = _CLIMB_TIME * min(1.0, calls_per_second / _REFERENCE_RATE) ** (1 / 3)
        # Where a refusal costs its caller a pause, the ceiling is tested less often.
        climb_time += min(4 * hint, 10.0)
        fewest_calls = _FEWEST_CALLS_TO_CLIMB / (4 if was_cut_short else 1)
        self._climb_time = max(climb_time, fewest_calls / calls_per_second)

    def refused(self, now: float, run: list[Sent], hint: float) -> None:
        """Cut the rate if the refusals that end with `run` are more than chance explains."""
        traffic, noise, cost = self._traffic, self.noise, run[0].cost or 1
        if run[-1].number <= self._cut_after:
            return  # part of an episode that has had its cut
        if self.rate == math.inf and traffic.is_first_burst(now):
            return  # a first burst says little about a rate
        if self.ceiling is None and len(run) > 1 and not noise.share:
            # Or a slow search would be far past the quota before it had the refusals to show it.
            self.rate = max(self._least, self.rate / self._search_step(cost) ** 2)
        calls = traffic.back_from(run[0].number, self._cut_after)
        is_on_quota = noise.is_on_quota(now)
        calls = [call for call in calls if not call.is_echo and (is_on_quota or not call.is_held)]
        # At the ceiling of a known quota one refusal is enough, unless cuts should have cured it.
        is_at_ceiling = self.rate > _AT_CEILING * (self.ceiling or math.inf)
        is_expected = is_at_ceiling and is_on_quota and not noise.share
        is_expected = is_expected and not noise.has_fallen(self.rate)
        if not is_expected and find_cluster(calls, noise.share)[0] < 3:
            return  # spares most refusals the measuring below

        sending = traffic.sending_rate(now)
        latest = max(sending, traffic.latest_rate(now))
        is_binding = self.rate < 2 * latest
        is_searching = is_binding and self.ceiling is None
        if is_binding:
            sending = self.rate if is_searching else min(self.rate, 1.2 * latest)
        earlier = calls[_SEARCH_CLUSTER:]
        was_clean = len(earlier) >= _CLEAN_SEARCH and not any(call.is_refused for call in earlier)
        tolerated = noise.share or _SEARCH_TOLERANCE * (is_searching and not was_clean)
        evidence, share, length = find_cluster(calls, tolerated)
        # The faster the calls, the more clusters chance makes between one climb and the next.
        needed = max(4, math.log(_CLIMB_TIME * sending / cost or 1))
        if noise.share and not is_on_quota:
            # With no sign of a quota, a cut is likely to be a mistake: it is rare, and soon undone.
            needed, hint = needed + 3, 0.0
        elif noise.share > 0.1:
            needed += 2
        if not is_expected and evidence + is_searching < needed:
            return

        ends_search = self.ceiling is None and self.rate < math.inf
        is_excess = share > noise.share + _PLAIN_EXCESS
        if is_searching and noise.share and is_excess:
            noise.saw_quota(now)  # the rate that was given back has raised the share
        elif ends_search and (not noise.share or is_excess):
            noise.suspect_quota(now)
        noise.revise(now, calls[length:])
        if is_searching:
            if not noise.is_on_quota(now):
                noise.starts_fall(now, sending, self.rate)
            self.settle_below(_AFTER_SEARCH * sending, cost, hint)
        else:
            self._cut(now, sending, share if evidence >= needed else _LONE_EXCESS, cost, hint)

    def _cut(self, now: float, sending: float, share: float, cost: float, hint: float) -> None:
        kept = max(_AFTER_CLUSTER, 1 - share)
        is_repeated = not self.noise.starts_fall(now, sending, self.rate)
        if is_repeated and share >= _HEAVY_THROTTLING and self.rate < (self.ceiling or math.inf):
            kept = 1 - share
        self.settle_below(kept * sending, cost, hint)

    def _search_step(self, cost: float) -> float:
        # An overshoot costs more where each refusal makes its caller pause.
        slowness = 2 if self.is_hinted and not self.noise.share else 1
        doubling_time = max(slowness * _DOUBLING_TIME, self._traffic.verdict_time())
        return min(_MOST_GROWTH, math.pow(2, min(1.0, cost / self.rate / doubling_time)))
