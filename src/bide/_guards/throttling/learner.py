"""Finds a quota from refusals alone, by joining the pace, the hold and forgetting."""

import math

from ..._runtime import EPSILON
from .hold import LONG_HOLD, Hold
from .pace import Pace
from .traffic import Sent, Traffic

# A run of refusals is a spent window if it is this long, spans this many seconds' worth of paced
# calls, and is this unlikely at the share of refusals that came before it.
_SHORTEST_RUN = 4
_SHORTEST_RUN_TIME = 0.02
_UNLIKELY = 1e-5
# Two measurements of a rate agree if they are within this factor.
_AGREEMENT = 1.5
# The rate that a long window's calls start from, and search upwards.
_OPENING_CALLS_PER_SECOND = 10
# The seconds without a wait or a refusal after which the ceiling, and then all, is forgotten.
_SHORT_REST, _LONG_REST = 5.0, 60.0
# A rate below this is cut no further, unless the user has set another floor.
_LEAST_RATE = 0.01


class Learner:
    """Is told of each call and its end, and says at what rate and from when calls may go."""

    def __init__(self, start: float, least: float | None, most: float) -> None:
        self._start, self._most = start, most
        self._least = min(_LEAST_RATE, start) if least is None else least
        self._longest_gap = math.inf if least is None else 1 / least
        self.traffic = Traffic()
        self.is_answering = False  # whether the latest call to end succeeded or was throttled
        self._forget(start)

    def _forget(self, rate: float) -> None:
        self.pace = Pace(self.traffic, rate, self._least, self._most)
        self.hold = Hold(self.traffic.count, self._longest_gap)
        self.stalled_since: float | None = None  # since when a hold has let nothing through
        self._busy_at = math.inf  # of the latest wait or refusal; inf with nothing to forget
        self._measured = self._hint = 0.0  # at the latest hold
        self._attempt = self._attempts_in_a_row = 0  # of the latest refusals

    def restart_from(self, rate: float) -> None:
        self._start = min(self._most, max(self._least, rate))
        self._forget(self._start)

    def is_spent(self) -> bool:
        return self.hold.since is not None and self.hold.is_confirmed

    def limit(self) -> float:
        """The most that is sent in a second, which is only the probes while a window is spent."""
        if self.is_spent() and self.hold.gap:
            return min(self.pace.rate, max(self._least, 1 / self.hold.gap))
        return self.pace.rate

    def held_for(self, now: float) -> float:
        """The seconds until a hold lets the next call go."""
        if now - self._busy_at > _SHORT_REST:
            self._fade(now)
        hold = self.hold
        if hold.since is None:
            return 0.0
        due = hold.probe_at if hold.probe is None else hold.probe.at + self.traffic.verdict_time()
        if due - now > EPSILON:
            return due - now
        if hold.probe is not None:
            self._reopen(now, hold.probe)
        return 0.0

    def admit(self, now: float, cost: float, *, waited: bool) -> Sent:
        sent = self.traffic.add(now, cost)
        if waited:
            self._busy_at = now
            if self.is_answering and self.hold.since is None:
                self.pace.grow(cost)
        self.hold.admitted(sent)
        return sent

    def correct(self, sent: Sent, cost: float) -> None:
        if sent.number > self.hold.opened_after and not (sent.is_refused or sent.is_held):
            self.hold.used += cost - sent.cost
        sent.cost = cost

    def withdraw(self, sent: Sent) -> None:
        """Nothing will be heard of a call. If it was the probe, another may go."""
        if sent is self.hold.probe:
            self.hold.probe = None

    def answered(self, now: float, sent: Sent, *, succeeded: bool) -> None:
        """A call was not refused. If it failed, the rate does not grow until one succeeds."""
        self.is_answering, self._attempts_in_a_row = succeeded, 0
        if sent is self.hold.probe:
            self._reopen(now, sent)
        self.stalled_since = now if self.is_spent() else None

    def refused(
        self, now: float, sent: Sent, hint: float | None, attempt: int, longest_pause: float
    ) -> None:
        hold, traffic = self.hold, self.traffic
        traffic.mark_refused(now, sent)
        self.is_answering, self._busy_at = True, now + min(hint or 0.0, longest_pause)
        self._attempts_in_a_row = self._attempts_in_a_row + 1 if attempt == self._attempt + 1 else 1
        self._attempt = attempt
        if sent is hold.probe:
            self._hold(now, [sent], hint, longest_pause)
        elif not sent.is_held and sent.number > hold.opened_after:
            hold.used -= sent.cost
            if hold.since is not None:
                sent.is_held = True
                if hint and not hold.is_confirmed:
                    self._hold(now, [sent], hint, longest_pause)
            elif run := traffic.run_of(sent, hold.opened_after):
                if self._is_solid(run):
                    self._hold(now, run, hint, longest_pause)
                else:
                    self.pace.refused(now, run, hint or 0.0)

    def rests_on_one_call(self) -> bool:
        """Whether a hold's latest refusals look like one call's attempts, and may be its fault."""
        return self._attempts_in_a_row >= _SHORTEST_RUN

    def _is_solid(self, run: list[Sent]) -> bool:
        rate, first = self.pace.rate, run[-1]
        paced_calls = 0 if rate == math.inf else _SHORTEST_RUN_TIME * rate / (first.cost or 1)
        if len(run) < max(_SHORTEST_RUN, min(paced_calls, 50)):
            return False
        # Calls that were sent together with the run may have reached the server in any order.
        apart = first.at - self.traffic.refusal_latency
        calls = self.traffic.back_from(first.number, 0)
        earlier = self.traffic.refused_share([call for call in calls if call.at < apart])
        usual = max(self.pace.noise.share, min(earlier, 0.5))
        return usual ** len(run) < _UNLIKELY

    def _hold(self, now: float, run: list[Sent], hint: float | None, longest: float) -> None:
        for call in run:
            call.is_held = True
        self.hold.refused(now, run[-1].at, hint, longest)
        self._hint = hint or 0.0
        if self.stalled_since is None:
            self.stalled_since = run[-1].at

    def _reopen(self, now: float, probe: Sent) -> None:
        hold, pace, cost = self.hold, self.pace, probe.cost or 1
        assert hold.since is not None and hold.opened_at is not None
        since, opened_at, used = hold.since, hold.opened_at, max(hold.used, cost)
        last_cycle = hold.cycle
        if (cycle := hold.end(probe)) is None:
            return
        self._busy_at = now
        pace.noise.saw_quota(now)
        held = probe.at - since
        if held > LONG_HOLD:
            # A long window is best used as soon as it opens. Windows of one call each are a pace.
            is_pace = used <= cost and 0 < last_cycle / _AGREEMENT < cycle < last_cycle * _AGREEMENT
            opening = 0 if is_pace else _OPENING_CALLS_PER_SECOND * cost
            pace.search_from(max(used / cycle, opening))
            self._measured = 0.0
            return
        span = max(1.0, held)
        admitted = self.traffic.admitted_between(max(since - span, opened_at), probe.at)
        rate = max(admitted, cost) / span
        # What a burst got through may be a bucket's depth and not its rate, unless it repeats.
        known = self._measured, pace.ceiling or 0.0
        if any(each / _AGREEMENT < rate < each * _AGREEMENT for each in known):
            pace.settle_below(rate, cost, self._hint)
        else:
            pace.search_from(rate)
        self._measured = rate

    def _fade(self, now: float) -> None:
        pace, hold = self.pace, self.hold
        busy_at = self._busy_at if hold.since is None else max(self._busy_at, hold.probe_at)
        rest = now - busy_at - 3 / pace.rate
        if rest > _LONG_REST:
            self._forget(max(pace.rate, self._start))
        elif rest > _SHORT_REST and pace.ceiling is not None:
            pace.search_from(pace.rate)
