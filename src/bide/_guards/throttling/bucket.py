"""The adaptive limiter's machine: a token bucket whose rate and holds come from a learner."""

import math
from typing import TYPE_CHECKING

from ..._args import Duration, Unset
from ..._runtime import EPSILON
from ..._timing.backoff import Backoff
from ..bucket import Bucket
from ..protocol import FAILURE, SUCCESS, UNUSED, InnerCaller, InnerOutcome, Ticket, Verdict
from .learner import SHORTEST_RUN, Learner

if TYPE_CHECKING:
    from ..quotas.ledger import Ledger
    from ..quotas.quota import Quota

# A refusal uses this share of an unset `attempts` while other calls' retries get through, and less
# where the limiter itself has overshot a quota.
_UNLUCKY, _OVER_QUOTA = 0.25, 0.125
# The seconds after a refusal for which the server is taken to have nothing to spare.
_CONTESTED = 10.0


class AdaptiveBucket(Bucket):
    """A ticket's third item is the learner's record of the call."""

    def __init__(
        self,
        rates: tuple[float, float | None, float],
        burst: float,
        penalty: Backoff,
        max_pause: Duration | Unset,
    ) -> None:
        self._rates = rates  # the first, the least and the most
        super().__init__(1, 1, burst, penalty, max_pause)

    def restart(self) -> None:
        super().restart()
        self.learner = Learner(*self._rates)
        self.rate = self.quota = self.learner.pace.rate
        self.in_flight = 0
        self.is_free = False  # whether it is unlimited, and has nothing to learn from a success
        self.ledger: Ledger | None = None  # once a reply has told of a quota
        self.announced: Quota | None = None  # the quota of the calls that have no route
        self._kept_waiting = False
        self._succeeded_at = self._retry_succeeded_at = self._refused_at = -math.inf

    def delay(self, now: float, cost: float) -> float:
        wait = self.learner.held_for(now, has_new_calls=self.first_attempts > 0)
        self.learner.hold.is_awaited |= self.first_attempts > 0
        if self.learner.pace.rate != self.rate:
            self._follow_learner(now)
        if self.rate == math.inf or self.learner.hold.since is not None:
            wait = max(wait, self.paused_until - now if self.paused_until - now > EPSILON else 0.0)
        elif wait := super().delay(now, cost):
            self._kept_waiting |= cost > 0
        return wait if self.announced is None else max(wait, self.announced.delay(now, cost))

    def try_debit(self, now: float, cost: float) -> Ticket | None:
        if self.is_free:  # as it is for most clients, all their life
            self.in_flight += 1
            return [now, cost, self.learner.admit(now, cost)]
        if self.delay(now, cost):
            return None
        self.is_free = self.learner.is_free() and self.announced is None and not self.penalty.rung
        return self.debit(now, cost)

    def debit(self, now: float, cost: float) -> Ticket:
        self.in_flight += 1
        waited = self._kept_waiting or (self.is_awaited and self.tokens < self.burst + cost)
        sent = self.learner.admit(now, cost, waited=waited, waiters=self.waiters)
        self._kept_waiting = False
        if self.announced is not None:
            sent.debit = self.announced, self.announced.debit(now, cost)
        if self.rate < math.inf and not sent.is_held:
            super().debit(now, cost)
        return [now, cost, sent]

    def available(self, now: float) -> float:
        if self.learner.hold.since is not None or self.announced is not None:
            return 0.0 if self.delay(now, 1) else 1.0
        if self.rate == math.inf:
            return 0.0 if self.delay(now, 0) else math.inf
        return super().available(now)

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        wait = max(self.learner.held_for(now, has_new_calls=True), self.paused_until - now)
        if self.rate < math.inf and self.learner.hold.since is None:
            # A rate that is being searched for may soon be far higher.
            is_settled = self.learner.pace.ceiling is not None or self.rate == self._rates[2]
            wait = super().forecast(now, cost, ahead * is_settled)
        return max(
            0.0, wait if self.announced is None else max(wait, self.announced.spent_for(now))
        )

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        hold = self.learner.hold
        is_certain = self.learner.is_spent() and hold.doubt <= 0
        if is_certain and hold.probe is None and now < hold.probe_at - EPSILON:
            left = hold.hinted_until - now
            if left > min(self.max_pause(caller), caller.time_left()) + EPSILON:
                return left
        return None if self.announced is None else self.announced.refusal(now, caller)

    def contested_for(self, now: float) -> float:
        left = self._refused_at + _CONTESTED - now
        return left if left > EPSILON and self.learner.hold.since is None else 0.0  # a hold probes

    def stalled_for(self, now: float) -> float:
        since = self.learner.stalled_since
        if since is not None and self.learner.is_spent():
            return now - since
        return 0.0 if self.announced is None else self.announced.stalled_for(now)

    def adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        self.learner.correct(ticket[2], actual)
        if self.rate < math.inf:
            super().adjust(now, ticket, actual, settling=settling)

    def set_rate(self, now: float, amount: float, per: float) -> None:
        self.is_free = False
        self.learner.restart_from(amount / per)
        self._follow_learner(now)

    def pause(self, now: float, seconds: float) -> None:
        self.is_free = False
        if self.rate < math.inf:
            return super().pause(now, seconds)
        return super(Bucket, self).pause(now, seconds)

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        learner, sent = self.learner, ticket[2]
        self.in_flight = max(0, self.in_flight - 1)
        if sent.debit is not None:
            sent.debit[0].record(now, sent.debit[1], verdict, outcome)
        if verdict is FAILURE:
            self._refused(now, ticket, outcome)
        elif verdict is SUCCESS or outcome.error is not None:
            learner.answered(now, sent, outcome.caller.number, succeeded=verdict is SUCCESS)
        else:
            learner.withdraw(sent)
        if verdict is SUCCESS:
            self._succeeded_at = now
            if outcome.caller.number > 1:
                self._retry_succeeded_at = now
        if learner.pace.rate != self.rate:
            self._follow_learner(now)
        # A hint is the learner's business, but a penalty that the user gave is the bucket's.
        if verdict is UNUSED or (outcome.hint is None if verdict is FAILURE else self.penalty.rung):
            super().record(now, ticket, verdict, outcome)

    def _refused(self, now: float, ticket: Ticket, outcome: InnerOutcome) -> None:
        learner, sent, caller = self.learner, ticket[2], outcome.caller
        self.is_free, self._refused_at = False, now
        began = now - outcome.elapsed - outcome.spent_before
        noise = learner.pace.noise
        weight = _UNLUCKY if self._retry_succeeded_at > began else 1.0
        is_common = self.rate < math.inf or noise.share or learner.traffic.is_first_burst(now)
        if is_common and not noise.are_retries_futile():
            weight = _OVER_QUOTA if noise.is_on_quota(now) else _UNLUCKY
        if sent.spent is None:
            learner.refused(now, sent, caller.number, began, outcome.hint, self.max_pause(caller))
            if self._succeeded_at <= began:
                # Its attempts last until its refusals could show a spent window.
                weight = min(weight, SHORTEST_RUN / learner.solid_run)
            stalled_for, weight = self.stalled_for(now), weight * (not learner.is_spent())
        else:  # the headers explain it, so it says nothing about any other limit
            learner.withdraw(sent)
            stalled_for = sent.spent()
        is_hopeless = stalled_for >= caller.max_retry_after > 0
        outcome.weight = math.inf if is_hopeless else min(outcome.weight, weight)

    def _follow_learner(self, now: float) -> None:
        rate, old = self.learner.pace.rate, self.rate
        if rate < math.inf and old < math.inf:
            super().delay(now, 0)
        else:
            self.filled_at = max(now, self.paused_until)
        self.rate = self.quota = rate
        if rate < old:
            self.tokens = min(self.tokens, 0.0)  # the server has none left either

    def remembers(self, now: float) -> bool:
        has_learned = self.delay(now, 0) > 0 or self.rate != self._rates[0]
        return has_learned or self.learner.hold.since is not None or self.ledger is not None

    def describe(self) -> str:
        if self.learner.is_spent():
            return "waiting for a spent quota"
        return "unlimited" if self.rate == math.inf else f"{self.rate:.3g} per second"
