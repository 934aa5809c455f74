"""What a pool knows about one target. No I/O, no lock and no clock: it is given `now`."""

import math

# An average forgets in about this many seconds, so that one probe can outweigh an old bad spell.
_MEMORY = 0.5
# The least weight of a new sample, for a target that gets many calls.
_LEAST_WEIGHT = 0.15
# A cost is divided by the share of successes to this power, as a failure is dearer than a wait.
_ERROR_AVERSION = 4
_MOST_ERROR_RATE = 0.9

# A run of failures means "down" when chance would give it this seldom.
_CHANCE = 1e-3
_SHORTEST_RUN, _LONGEST_RUN = 3, 15

# So does this many calls going unanswered for so many usual latencies, and at least this long.
_SILENT_CALLS = 3
_SILENT_LATENCIES = 8
_SHORTEST_SILENCE = 0.25
# A call that its caller left has failed if it had run for this many usual latencies.
_OVERDUE_LATENCIES = 3
_SAMPLES_TO_TRUST = 10


class Health:
    """The latency, errors and load of a target.

    Attributes:
        latency: The average time of a success, or 0 before the first. A failure never counts, or
            a target that fails fast would attract all the calls.
        error_rate: The recent share of calls that raised.
        streak: The failures since it last showed that it works.
    """

    def __init__(self) -> None:
        self.latency = self.error_rate = 0.0
        self.in_flight = self.calls = self.failures = self.streak = 0
        self._samples = 0
        self._longest_run = _SHORTEST_RUN
        self._sampled_at = self._answered_at = -math.inf
        self._unanswered = 0  # calls in flight that began after the last answer
        self._waiting_since = self._silent_since = math.inf

    def cost(self, now: float, usual_latency: float, usual_error_rate: float) -> float:
        """How dear another call looks, given what is usual among the target's peers."""
        latency = self.latency or usual_latency
        if self._unanswered and now - self._waiting_since > latency:
            latency = now - self._waiting_since
        cost = latency * (self.in_flight + 1)
        if self.error_rate > usual_error_rate:
            cost *= ((1 - usual_error_rate) / (1 - self.error_rate)) ** _ERROR_AVERSION
        return cost

    def is_silent(self, now: float) -> bool:
        return (
            self._unanswered >= _SILENT_CALLS
            and self._samples >= _SAMPLES_TO_TRUST
            and now - self._silent_since > max(_SHORTEST_SILENCE, _SILENT_LATENCIES * self.latency)
        )

    def is_overdue(self, seconds: float) -> bool:
        return self._samples >= _SAMPLES_TO_TRUST and seconds > _OVERDUE_LATENCIES * self.latency

    def is_failing(self) -> bool:
        return self.streak >= self._longest_run

    def begin(self, now: float) -> None:
        self.calls += 1
        self.in_flight += 1
        if now > self._answered_at:
            self._unanswered += 1
            if self._unanswered == 1:
                self._waiting_since = now
            elif self._unanswered == _SILENT_CALLS:
                self._silent_since = now

    def end(self, now: float, began: float, *, is_answered: bool) -> None:
        self.in_flight -= 1
        if is_answered:
            self._unanswered, self._answered_at = 0, now
        elif began > self._answered_at:
            self._unanswered -= 1

    def succeed(self, now: float, began: float) -> None:
        self._samples += 1
        weight = self._count(now, 0)
        self.latency += (max(now - began, 1e-6) - self.latency) * max(weight, 1 / self._samples)

    def fail(self, now: float, usual_error_rate: float) -> None:
        if not self.streak:
            by_chance = math.log(_CHANCE) / math.log(min(max(usual_error_rate, 0.01), 0.99))
            self._longest_run = min(_LONGEST_RUN, max(_SHORTEST_RUN, round(by_chance)))
        self.streak += 1
        self.count_error(now)

    def count_error(self, now: float) -> None:
        self.failures += 1
        self._count(now, _MOST_ERROR_RATE)

    def _count(self, now: float, error: float) -> float:
        """Add a sample to the error rate, and return its weight."""
        weight = max(_LEAST_WEIGHT, 1 - math.exp((self._sampled_at - now) / _MEMORY))
        self._sampled_at = now
        self.error_rate += (error - self.error_rate) * weight
        return weight
