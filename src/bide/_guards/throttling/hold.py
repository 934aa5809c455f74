"""Holding all calls while a quota's window is spent.

During a hold one call at a time goes out as a probe: when the server's hint says, or else at gaps
that grow with the hold's age. The first probe that is not refused ends it. A long hold teaches the
cycle: how much a window admits, and how long it lasts. The next hold then starts when that much has
been sent, so that only its first probe is refused, and probes little until the window is due.
"""

import math

from .traffic import Sent

_FIRST_GAP, _LONGEST_GAP = 0.25, 60.0
_GAP_PER_AGE = 0.15
_LAST_CHANCE = 0.5
_LATE_GAP, _LATE_GAP_IF_AWAITED = 3.0, 0.4
# A window whose hold is shorter is better served by an even pace.
LONG_HOLD = 2.0
# The share of a cycle by which the probe for its end comes early. It doubles while that succeeds.
_LEAST_LEAD, _MOST_LEAD = 0.03, 0.4


class Hold:
    def __init__(self, opened_after: int, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self.since: float | None = None  # None while calls may go
        self.is_confirmed = False  # by a refusal
        self.doubt = 0.0  # how many more calls must be refused to show that it concerns them all
        self.is_awaited = False  # not so at a pool's target, whose callers can go elsewhere
        self.probe: Sent | None = None  # in flight
        self.probe_at = self.gap = 0.0
        self.hinted_until = -math.inf  # later than `probe_at` if the hint is too long to trust
        # This window: when it opened, the number of the last call before it, and its use so far.
        self.opened_at: float | None = None
        self.opened_after = opened_after
        self.used = 0.0
        # The previous window: what it admitted, in all and for each call, and its length if known.
        self._size, self._cost, self.cycle = 0.0, 1.0, 0.0
        self._allowance = math.inf
        self._lead = _LEAST_LEAD
        self._was_retested = False
        self._was_early = False  # whether a probe was refused after the window was due

    def admitted(self, sent: Sent) -> None:
        if self.since is not None:
            self.probe, sent.is_held = sent, True
            return
        if self.opened_at is None:
            self.opened_at = sent.at
        self.used += sent.cost
        if self.used >= self._allowance and sent.at < self.opened_at + self.cycle:
            self.since, self.is_confirmed, self.hinted_until = sent.at, False, -math.inf
            self.doubt, self.probe_at = 0.0, sent.at  # a prediction alone holds nobody for long

    def refused(self, now: float, sent_at: float, hint: float | None, longest: float) -> None:
        """Start or prolong the hold, for at most `longest`: a call from `sent_at` was refused."""
        if self.since is None:
            self.since, self._was_retested = sent_at, False
        self.is_confirmed, self.probe = True, None
        self._was_early = now >= self._due()
        self._schedule(now)
        # Callers stop waiting when the hold is `longest` old. One probe goes just before that, and
        # from then on every gap costs the calls that come in it.
        until_late = self.since + longest - _LAST_CHANCE - now
        late_gap = _LATE_GAP_IF_AWAITED if self.is_awaited else _LATE_GAP
        self.gap = min(self.gap, until_late if until_late > 0 else late_gap)
        self.gap = min(hint or self.gap, longest)
        self.probe_at = now + self.gap
        self.hinted_until = now + hint if hint else -math.inf

    def slot_freed(self) -> None:
        """A call from before the hold has ended. If the limit is on concurrency, another fits."""
        if not self._was_retested:
            self._was_retested, self.doubt = True, max(self.doubt, 1)

    def cancel(self) -> None:
        self.since = self.probe = None

    def end(self, probe: Sent) -> float | None:
        """`probe` got through. Return the length of the window that has ended, if one has."""
        assert self.since is not None and self.opened_at is not None
        held, cycle = probe.at - self.since, probe.at - self.opened_at
        self.since = self.probe = None
        self._allowance = math.inf
        if not self.is_confirmed and cycle < self.cycle / 2:
            self.used += probe.cost  # this window admits more than the last
            return None
        size = max(self.used, probe.cost)
        # A first window may have begun at any time, unless most of it was spent on hold.
        is_whole = self._size > 0 or held > cycle / 2
        is_regular = not self._size or 0.5 <= size / self._size <= 2
        self._lead = _LEAST_LEAD if self._was_early else min(_MOST_LEAD, 2 * self._lead)
        self.cycle = cycle if held > LONG_HOLD and is_whole and is_regular else 0.0
        if self.cycle:
            self._allowance = size
        self._size, self._cost, self._was_early = size, probe.cost, False
        self.opened_at, self.opened_after, self.used = probe.at, probe.number - 1, probe.cost
        return cycle

    def _due(self) -> float:
        """When to try whether the next window has opened."""
        return (self.opened_at or 0.0) + self.cycle * (1 - self._lead)

    def _schedule(self, now: float) -> None:
        assert self.since is not None
        age, until_due = now - self.since, self._due() - now
        gap = min(_LONGEST_GAP, _FIRST_GAP + _GAP_PER_AGE * age)
        if self.cycle and until_due > 0:
            # A few probes all the same, in case this is another limit or the quota has changed.
            even_pace = self.cycle * self._cost / self._size
            gap = min(until_due, max(even_pace, 2 * age, _FIRST_GAP))
        elif self.cycle:
            gap = min(gap, max(_FIRST_GAP, _LEAST_LEAD * self.cycle, -until_due))
        self.gap = min(gap, self._longest_gap)
        self.probe_at = now + self.gap
