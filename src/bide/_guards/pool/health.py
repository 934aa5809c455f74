"""What a pool knows about one target. No I/O, no lock and no clock: it is given `now`."""

import math

# Differences below this are noise.
LEAST_LATENCY = 0.001
# An average forgets in about this many seconds, so that one probe can outweigh an old bad spell.
_MEMORY = 0.5
# The least weight of a new sample, for a target that gets many calls.
_LEAST_WEIGHT = 0.15
_LEAST_GAP = -_MEMORY * math.log(1 - _LEAST_WEIGHT)
# A cost is divided by the share of successes to this power, as a failure is dearer than a wait.
_ERROR_AVERSION = 4
_MOST_ERROR_RATE = 0.9
# A lucky probe clears a target's record. A failure within a few successes of the last restores it.
_RELAPSE_WITHIN, _RELAPSE_ERROR_RATE = 8, 0.4

# A run of failures means "down" when chance would give it this seldom.
_CHANCE = 1e-3
_SHORTEST_RUN, _LONGEST_RUN = 3, 15

# A call is overdue after this many latencies; after more, while the latency is only a guess.
_OVERDUE_LATENCIES, _OVERDUE_GUESSES = 3, 10
_SAMPLES_TO_TRUST = 10
_SOONEST_OVERDUE = 0.025
_SILENT_CALLS = 3


class Health:
    """The latency, errors and load of a target.

    Attributes:
        latency: The average time of a success, or 0 before the first. A failure never counts, or
            a target that fails fast would attract all the calls.
        error_rate: The recent share of calls that raised.
        streak: The failures since it last showed that it works.
        unanswered: The calls in flight that began after its last answer.
    """

    def __init__(self) -> None:
        self.latency = self.error_rate = 0.0
        self.in_flight = self.calls = self.failures = self.streak = self.unanswered = 0
        self._samples, self._samples_at_failure = 0, -_RELAPSE_WITHIN
        self._longest_run = _SHORTEST_RUN
        self._sampled_at = self._answered_at = -math.inf
        self._waiting_since = self._silent_from = math.inf

    def cost(self, now: float, usual_latency: float, usual_error_rate: float) -> float:
        """How dear another call looks, given what is usual among the target's peers."""
        latency = self.latency or usual_latency
        if self.unanswered and now - self._waiting_since > latency:
            latency = now - self._waiting_since
        cost = latency * (self.in_flight + 1)
        if self.error_rate > usual_error_rate:
            cost *= ((1 - usual_error_rate) / (1 - self.error_rate)) ** _ERROR_AVERSION
        return cost

    def overdue_after(self, usual_latency: float) -> float:
        """How long is far longer than a call should take. Infinity if nothing is known."""
        if self._samples >= _SAMPLES_TO_TRUST:
            return max(_SOONEST_OVERDUE, _OVERDUE_LATENCIES * self.latency)
        guess = max(self.latency, usual_latency) or math.inf
        return max(_SOONEST_OVERDUE, _OVERDUE_GUESSES * guess)

    def is_silent(self, now: float) -> bool:
        """Whether it was given a call while others were overdue, and that one is overdue too.

        If our own process stalls, only the calls from before the stall look overdue.
        """
        return self.unanswered >= _SILENT_CALLS and now > self._silent_from

    def is_failing(self) -> bool:
        return self.streak >= self._longest_run

    def begin(self, now: float, usual_latency: float) -> None:
        self.calls += 1
        self.in_flight += 1
        if now <= self._answered_at:
            return
        self.unanswered += 1
        if self.unanswered == 1:
            self._waiting_since, self._silent_from = now, math.inf
        elif self._silent_from == math.inf:
            overdue_after = self.overdue_after(usual_latency)
            if now - self._waiting_since > overdue_after:
                self._silent_from = now + overdue_after

    def end(self, now: float, began: float, *, is_answered: bool) -> None:
        self.in_flight -= 1
        if is_answered:
            self.unanswered, self._answered_at = 0, now
        elif began > self._answered_at:
            self.unanswered -= 1

    def succeed(self, now: float, latency: float) -> None:
        self._samples += 1
        if (weight := self._count(now, 0.0)) * self._samples < 1:
            weight = 1 / self._samples
        self.latency += (latency - self.latency) * weight

    def extend_streak(self, usual_error_rate: float) -> None:
        if not self.streak:
            by_chance = math.log(_CHANCE) / math.log(min(max(usual_error_rate, 0.01), 0.99))
            self._longest_run = min(_LONGEST_RUN, max(_SHORTEST_RUN, round(by_chance)))
        self.streak += 1
        if self._samples - self._samples_at_failure < _RELAPSE_WITHIN:
            self.error_rate = max(self.error_rate, _RELAPSE_ERROR_RATE)
        self._samples_at_failure = self._samples

    def count_error(self, now: float) -> None:
        self.failures += 1
        self._count(now, _MOST_ERROR_RATE)

    def _count(self, now: float, error: float) -> float:
        """Add a sample to the error rate, and return its weight."""
        gap, self._sampled_at = now - self._sampled_at, now
        weight = _LEAST_WEIGHT if gap < _LEAST_GAP else 1 - math.exp(-gap / _MEMORY)
        self.error_rate += (error - self.error_rate) * weight
        return weight
