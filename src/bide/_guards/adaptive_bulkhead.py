"""A bulkhead that learns its limit from latency and overload errors."""

import math

from .._args import Duration, count
from .._errors import AttemptTimeoutError
from .._match import On, matcher, matches
from .bulkhead import Bulkhead, BulkheadGate, Slots
from .deadlock import Slot
from .protocol import FAILURE, NEUTRAL, SUCCESS, Activity, InnerOutcome, Verdict
from .shells import OwnGuard

# The latency aimed for, over that of the unloaded dependency. A short queue keeps it busy.
_TOLERANCE = 1.45
_MOST_GROWTH = 1.3
_OVERLOAD_CUT = 0.75
_LEAST_SAMPLES = 40
_ROUNDS_BETWEEN_DIPS = 20
# If halving the limit brings latency below this share, the dependency was still queueing.
_STILL_QUEUEING = 0.62
# A dip needs only so many samples if latencies deviate from their mean by less than this share.
_LEAST_STEADY_SAMPLES, _STEADY = 10, 0.15
# A failure that took so many times the usual latency hung. Up to this share, that is not overload.
_HUNG, _MOST_HUNG = 3, 0.4
_MEMORY = 32  # in calls


class LimitLearner:
    """Finds a concurrency limit from latencies. No I/O and no clock.

    After each round of samples the limit moves by the ratio of the latency aimed for to the mean
    seen. Under lasting overload the unloaded latency never shows by itself, and a running average
    would drift up with the queue. So it is measured now and then by a dip: the limit is halved
    until that stops making calls faster. Rounds in which the limit was not reached change nothing.

    A few calls that hang among quick ones may have nothing to do with load, and then no cut would
    end them. They therefore cut the limit only down to where it started.
    """

    def __init__(self, start: int, least: int, most: int) -> None:
        self.limit = float(start)
        self.saturated = False
        self._start, self._least, self._most = start, least, most
        self._usual = self._hung_share = 0.0  # both are running averages
        self._is_steady = False
        self._unloaded = math.inf
        self._rounds_to_dip = 0
        self._before_dip: tuple[float, float] | None = None  # the limit, and its mean latency
        self._cut_at = -math.inf
        self._begin_round(start)

    def succeeded(self, latency: float) -> None:
        self._usual += (latency - self._usual) / _MEMORY if self._usual else latency
        self._hung_share *= 1 - 1 / _MEMORY
        if self._to_skip > 0:
            self._to_skip -= 1
            return
        self._samples += 1
        self._total += latency
        self._squares += latency * latency
        if self._samples >= self._round_size:
            mean = max(self._total / self._samples, 1e-9)
            if self._before_dip is None:
                self._is_steady = self._squares / self._samples < (1 + _STEADY**2) * mean**2
            self._begin_round(self._next_limit(mean))

    def overloaded(self, now: float, began: float) -> None:
        floor = 0.0
        if self._usual and now - began > _HUNG * self._usual:
            self._hung_share += (1 - self._hung_share) / _MEMORY
            floor = self._start if self._hung_share < _MOST_HUNG else 0
        # One cut for the calls that were in flight together.
        if began > self._cut_at and self.limit > floor:
            self._cut_at, self._before_dip = now, None
            self._begin_round(max(self.limit * _OVERLOAD_CUT, floor))

    def _next_limit(self, latency: float) -> float:
        if self._before_dip is not None:
            limit, earlier = self._before_dip
            if latency >= earlier * _STILL_QUEUEING or self.limit <= self._least:
                self._unloaded, self._before_dip = latency, None
                self._rounds_to_dip = _ROUNDS_BETWEEN_DIPS
                return limit
        elif not self.saturated:
            return self.limit
        elif self._rounds_to_dip > 0 and latency < 2 * _TOLERANCE * self._unloaded:
            self._rounds_to_dip -= 1
            step = min(_MOST_GROWTH, _TOLERANCE * self._unloaded / latency)
            return self.limit * (step if step == _MOST_GROWTH else math.sqrt(step))
        self._before_dip = (self.limit, latency)
        return self.limit / 2

    def _begin_round(self, limit: float) -> None:
        self._to_skip = round(self.limit)  # calls admitted under the old limit
        self.limit = min(self._most, max(self._least, limit))
        self._samples, self._total, self._squares, self.saturated = 0, 0.0, 0.0, False
        is_brief = self._before_dip is not None and self._is_steady
        self._round_size = max(
            _LEAST_STEADY_SAMPLES if is_brief else _LEAST_SAMPLES, 2 * self.limit
        )


class AdaptiveSlots(Slots):
    def __init__(self, start: int, least: int, most: int) -> None:
        super().__init__(start)
        self.start, self._least, self._most = start, least, most
        self.restart()

    def restart(self) -> None:
        self.set_limit(self.start)

    def set_limit(self, limit: int) -> None:
        self._learner = LimitLearner(limit, self._least, self._most)
        self.limit = round(self._learner.limit)

    def debit(self, now: float, cost: float) -> Slot:
        slot = super().debit(now, cost)
        self._learner.saturated |= len(self.held) >= self.limit
        return slot

    def record(self, now: float, ticket: Slot, verdict: Verdict, outcome: InnerOutcome) -> None:
        super().record(now, ticket, verdict, outcome)
        if verdict is SUCCESS:
            self._learner.succeeded(now - ticket.began)
        elif verdict is FAILURE:
            self._learner.overloaded(now, ticket.began)
        self.limit = round(self._learner.limit)


class AdaptiveBulkheadGate(BulkheadGate):
    machine: AdaptiveSlots

    def judge(self, outcome: InnerOutcome) -> Verdict:
        # Other errors are often quick, and would pass for the unloaded latency.
        is_overload = (
            outcome.error and not outcome.is_cut_short and matches(self.on or (), outcome.error)
        )
        return FAILURE if is_overload else NEUTRAL

    def activity(self) -> Activity:
        return max(super().activity(), Activity(self.machine.limit != self.machine.start))


class AdaptiveBulkhead(Bulkhead):
    """A bulkhead that finds its limit from latency and overload errors.

    Args:
        start: The limit to start from: 20, or the nearer bound if that is outside them.
        min_limit: The least that the limit is cut to.
        max_limit: The most that it grows to.
        on: The errors that mean overload. `AttemptTimeoutError` always does.

    The other arguments are those of `Bulkhead`.
    """

    def __init__(
        self,
        *,
        start: int | None = None,
        min_limit: int = 1,
        max_limit: int = 1000,
        on: On | None = None,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        least = count("min_limit", min_limit)
        most = count("max_limit", max_limit, least=least)
        first = min(most, max(least, 20)) if start is None else count("start", start, least=least)
        if first > most:
            raise ValueError(f"start must be at most max_limit ({most}), not {start!r}")
        gate = AdaptiveBulkheadGate(AdaptiveSlots(first, least, most), name, max_wait, max_waiters)
        gate.on = (AttemptTimeoutError, *matcher(() if on is None else on))
        OwnGuard.__init__(self, gate)
