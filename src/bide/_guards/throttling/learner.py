"""Finds a quota from refusals alone, by joining the pace, the hold and forgetting."""

import math

from ..._runtime import EPSILON
from .hold import LONG_HOLD, Hold
from .pace import Pace
from .traffic import Sent, Traffic

# A run of refusals is a spent window if it is this long, spans this many seconds' worth of paced
# calls, and is this unlikely at the share of refusals that came before it.
SHORTEST_RUN = 4
_SHORTEST_RUN_TIME = 0.02
_UNLIKELY = 1e-5
# What a retry that probes early counts for, of a new call, in showing that a hold concerns all.
_EARLY_RETRY = 0.1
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
        self.solid_run: float = SHORTEST_RUN
        self._measured = self._hint = 0.0  # at the latest hold

    def restart_from(self, rate: float) -> None:
        self._start = min(self._most, max(self._least, rate))
        self._forget(self._start)

    def is_free(self) -> bool:
        """Whether there is no limit, and no refusal to remember."""
        return self.pace.rate == self._busy_at == math.inf

    def is_spent(self) -> bool:
        return self.hold.since is not None and self.hold.is_confirmed

    def limit(self) -> float:
        """The most that is sent in a second, which is only the probes while a window is spent."""
        if self.is_spent() and self.hold.gap:
            return min(self.pace.rate, max(self._least, 1 / self.hold.gap))
        return self.pace.rate

    def held_for(self, now: float, *, has_new_calls: bool = False) -> float:
        """The seconds until a hold lets the next call go. A new call may test a doubtful one."""
        if now - self._busy_at > _SHORT_REST:
            self._fade(now)
        hold = self.hold
        if hold.since is None:
            return 0.0
        if hold.probe is not None:
            due = hold.probe.at + self.traffic.verdict_time()
        else:
            due = now if has_new_calls and hold.doubt > 0 else hold.probe_at
        if due - now > EPSILON:
            return due - now
        if hold.probe is not None:
            self._reopen(now, hold.probe)
        return 0.0

    def admit(self, now: float, cost: float, *, waited: bool = False) -> Sent:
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

    def answered(self, now: float, sent: Sent, attempt: int, *, succeeded: bool) -> None:
        """A call was not refused. If it failed, the rate does not grow until one succeeds."""
        self.is_answering = succeeded
        if succeeded:
            self.pace.noise.succeeded(attempt)
        if sent is self.hold.probe:
            self._reopen(now, sent)
        elif self._hint and self.is_spent():
            self.hold.slot_freed()
        self.stalled_since = now if self.is_spent() else None

    def refused(
        self, now: float, sent: Sent, attempt: int, hint: float | None, longest_pause: float
    ) -> None:
        hold, traffic = self.hold, self.traffic
        traffic.mark_refused(now, sent, attempt)
        self.pace.noise.refused(attempt)
        self.pace.is_hinted = bool(hint)
        self.is_answering, self._busy_at = True, now + min(hint or 0.0, longest_pause)
        if hold.since is not None:
            # Retries that go early, because they are ahead of a new call, must run out too.
            hold.doubt -= _EARLY_RETRY * (sent.at < hold.probe_at) if attempt > 1 else 1
        if sent is hold.probe:
            self._hold(now, [sent], hint, longest_pause)
        elif not sent.is_held and sent.number > hold.opened_after:
            hold.used -= sent.cost
            if hold.since is not None:
                sent.is_held = True
                if hint and not hold.is_confirmed:
                    self._hold(now, [sent], hint, longest_pause)
            elif run := traffic.run_of(sent, hold.opened_after):
                self.solid_run = self._solid_run_from(run[-1])
                if len(run) >= self.solid_run:
                    self._hold(now, run, hint, longest_pause)
                    hold.doubt = self.solid_run - sum(call.attempt == 1 for call in run)
                else:
                    self.pace.refused(now, run, hint or 0.0)

    def _solid_run_from(self, first: Sent) -> float:
        """How many refusals in a row, from `first` on, show that the window is spent."""
        rate = self.pace.rate
        paced_calls = 0 if rate == math.inf else _SHORTEST_RUN_TIME * rate / (first.cost or 1)
        # Calls that were sent together with the run may have reached the server in any order.
        apart = first.at - self.traffic.refusal_latency
        calls = self.traffic.back_from(first.number - 1, 0)
        calls = [call for call in calls if call.at < apart]
        earlier = max(self.traffic.refused_share(calls), self.traffic.refused_share(calls[:30]))
        usual = max(self.pace.noise.share, min(earlier, 0.5), _UNLIKELY)
        return max(SHORTEST_RUN, min(paced_calls, 50), math.log(_UNLIKELY, usual))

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
        if hold.doubt > 0 and probe.at < hold.probe_at - EPSILON:
            return hold.cancel()  # only some calls were being refused
        if (cycle := hold.end(probe)) is None:
            return
        self._busy_at = now
        held = probe.at - since
        if held > 0.5:
            pace.noise.saw_quota(now)
        if held > LONG_HOLD:
            # A long window is best used as soon as it opens. Windows of one call each are a pace.
            is_pace = (
                not self._hint
                and used <= cost
                and 0 < last_cycle / _AGREEMENT < cycle < last_cycle * _AGREEMENT
            )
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
            pace.settle_below(min(rate, 1.1 * pace.rate), cost, self._hint)
        else:
            # Of several clients that start together, some get nothing through at first.
            opening = min(_OPENING_CALLS_PER_SECOND * cost, self.traffic.sending_rate(now) / 2)
            pace.search_from(rate if self._measured else max(rate, opening))
        self._measured = rate

    def _fade(self, now: float) -> None:
        pace, hold = self.pace, self.hold
        busy_at = self._busy_at if hold.since is None else max(self._busy_at, hold.probe_at)
        rest = now - busy_at - 3 / pace.rate
        if rest > _LONG_REST:
            self._forget(max(pace.rate, self._start))
        elif rest > _SHORT_REST and pace.ceiling is not None:
            pace.search_from(pace.rate)
