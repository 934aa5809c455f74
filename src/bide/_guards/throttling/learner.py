"""Finds a quota from refusals alone, by joining the pace, the hold and forgetting."""

import math

from ..._runtime import EPSILON
from .hold import LONG_HOLD, Hold
from .noise import TELLING_RUN
from .pace import Pace
from .traffic import Sent, Traffic

# A run of refusals is a spent window if it is this long, spans this many seconds' worth of paced
# calls, and is this unlikely at the share of refusals that came before it.
SHORTEST_RUN = 4
_SHORTEST_RUN_TIME = 0.02
_UNLIKELY = 1e-5
# What a retry that probes early counts for, of a new call, in showing that a hold concerns all.
_EARLY_RETRY = 0.1
# A run may have been chance once so many calls that were sent after it have succeeded.
_OVERTAKEN = 8
# Once callers have stopped waiting, the new calls are tried together at gaps of these seconds.
_WAVE_GAP = 0.4
# Waiters are a backlog if they need more than these seconds at the present rate.
_BACKLOG = 3.0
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
        self._got_through_at = -math.inf  # when the latest call to succeed was sent
        self._forget(start)

    def _forget(self, rate: float) -> None:
        self.pace = Pace(self.traffic, rate, self._least, self._most)
        self.hold = Hold(self.traffic.count, self._longest_gap)
        self.stalled_since: float | None = None  # since when a hold has let nothing through
        self._busy_at = math.inf  # of the latest wait or refusal; inf with nothing to forget
        self.solid_run: float = SHORTEST_RUN
        self._measured = self._hint = 0.0  # at the latest hold
        # The first call of the run that began that hold, and how many later calls have succeeded.
        self._run_from = self._overtaken = 0
        self._patience = math.inf  # of the callers that it holds
        self._wave_at, self._wave = -math.inf, 0  # the latest wave, and its calls still to go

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
        until_wave = self._until_wave(now) if has_new_calls else math.inf
        if until_wave <= EPSILON:
            return 0.0
        if hold.probe is not None:
            due = hold.probe.at + self.traffic.verdict_time()
        else:
            is_late = self.stalled_since is not None and now >= self.stalled_since + self._patience
            due = now if has_new_calls and hold.doubt > 0 and not is_late else hold.probe_at
        if due - now > EPSILON:
            return min(due - now, until_wave)
        if hold.probe is not None:
            self._reopen(now, hold.probe)
        return 0.0

    def _until_wave(self, now: float) -> float:
        """No call is given up untried: the refusals may have concerned only the calls before it."""
        if self.stalled_since is None:
            return math.inf
        due = max(self.stalled_since + self._patience, self._wave_at) + _WAVE_GAP
        return 0.0 if self._wave else due - now

    def admit(self, now: float, cost: float, *, waited: bool = False, waiters: int = 0) -> Sent:
        sent = self.traffic.add(now, cost)
        if waited:
            self._busy_at = now
            if self.is_answering and self.hold.since is None:
                self.pace.grow(cost)
                is_backlog = waiters > 1 and waiters * cost > _BACKLOG * self.pace.rate
                if is_backlog and self.pace.noise.ends_probation(now):
                    self.pace.search_from(max(self.pace.rate, self.pace.noise.given_back))
        if waiters and not self._wave and self._until_wave(now) <= EPSILON:
            self._wave_at, self._wave = now, waiters
        self._wave = max(0, min(self._wave, waiters) - 1)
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
            self.pace.noise.count(now, is_refused=False)
            self._got_through_at = max(self._got_through_at, sent.at)
        if self.is_spent() and sent.number > self._run_from > 0:
            self._overtaken += 1
        if self.hold.since is not None and sent.is_held and sent.at >= self.hold.since:
            self._reopen(now, sent)
        elif self._overtaken == _OVERTAKEN and self.pace.noise.explains_run(now, self._run_from):
            self.hold.cancel()
        elif self._hint and self.is_spent():
            self.hold.slot_freed()
        self.stalled_since = now if self.is_spent() else None
        if not self.is_spent():
            self._run_from = self._overtaken = 0

    def refused(
        self,
        now: float,
        sent: Sent,
        attempt: int,
        began: float,
        hint: float | None,
        longest_pause: float,
    ) -> None:
        """An attempt was refused, of a call that `began` then."""
        hold, traffic, noise = self.hold, self.traffic, self.pace.noise
        noise.refused(attempt)
        is_futile = attempt > 1 and noise.are_retries_futile()
        if is_futile and hold.since is None and began < self._got_through_at:
            sent.is_echo = True  # later calls got through, so it concerns this call alone
            return
        traffic.mark_refused(now, sent, attempt)
        sent.is_echo |= is_futile
        self.pace.is_hinted = bool(hint)
        self.is_answering, self._busy_at = True, now + min(hint or 0.0, longest_pause)
        if hold.since is not None:
            # Retries that go early, because they are ahead of a new call, must run out too.
            early = _EARLY_RETRY * (sent.at < hold.probe_at) / (10 if is_futile else 1)
            hold.doubt -= early if attempt > 1 else 1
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
                    noise.suspect_quota(now)
                    new_calls = sum(call.attempt == 1 for call in run)
                    # Retries show little, and a hint that is obeyed in error holds all for long.
                    is_weak = bool(hint or new_calls < len(run)) and not noise.is_on_quota(now)
                    hold.doubt = max(self.solid_run, TELLING_RUN * is_weak) - new_calls
                    self._run_from, self._overtaken = run[-1].number, 0
                elif not is_futile:
                    self._judge_pace(now, sent, run, hint)

    def _judge_pace(self, now: float, sent: Sent, run: list[Sent], hint: float | None) -> None:
        pace = self.pace
        pace.noise.count(now, is_refused=True)
        if pace.noise.explains_fall(now, sent, pace.rate):
            pace.search_from(max(pace.rate, 2 * pace.noise.given_back))
        else:
            pace.refused(now, run, hint or 0.0)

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
        self._hint, self._patience = hint or 0.0, longest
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
        pace.noise.hold_ended(now, pace.rate)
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
