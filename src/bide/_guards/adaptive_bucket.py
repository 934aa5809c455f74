"""A limiter that learns its quota from throttling errors, and from headers."""

import math
from typing import Any

from .._args import UNSET, Duration, Unset, number
from .._match import On
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff
from .bucket import TokenBucket
from .limiter import Limiter, LimiterGate, LimiterStatistics
from .protocol import FAILURE, SUCCESS, InnerCaller, InnerGuard, InnerOutcome, Ticket, Verdict
from .spent import Pause, Stall
from .throttling.bucket import AdaptiveBucket

# Growth is reported in steps of this factor.
_REPORTED_STEP = 1.1


def _may_tell_of_quota(reply: Any) -> bool:
    """A quick look at the names in a mapping of headers, which spares most replies the rest."""
    try:
        return "ratelimit" in "".join(reply.keys()).lower().replace("-", "")
    except (AttributeError, TypeError):  # a response, or names that are bytes
        return True


class AdaptiveGate(LimiterGate):
    machine: AdaptiveBucket

    def __init__(
        self,
        bucket: AdaptiveBucket,
        on: On,
        name: str | None,
        max_wait: Duration | None,
        max_waiters: int | None,
    ) -> None:
        super().__init__(bucket, on, name, max_wait, max_waiters, watches_crowd=True)
        self._stall, self._pause = Stall(self.queue), Pause()
        self._reported_rate = bucket.rate
        self._is_reported = True  # whether listeners know that it is free, if it is
        self._is_routed = False  # whether callers with a route ask for `parts`

    @property
    def is_certain(self) -> bool:  # type: ignore[override]
        return self.max_wait < math.inf or not self.machine.learner.is_spent()

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        if self.max_wait < math.inf:
            return self.max_wait - waited
        with LOCK:
            return self._stall.wait_left(caller, waited)

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        bucket = self.machine
        if verdict is SUCCESS and bucket.is_free and self._is_reported:
            with LOCK:
                bucket.in_flight -= bucket.in_flight > 0
            return
        sent = ticket[2]
        if verdict is FAILURE and bucket.ledger is not None and not sent.is_read:
            self.observe(ticket, outcome.error, outcome.caller)  # an SDK raises before that line
        with LOCK:
            now = self.queue.now()
            bucket.record(now, ticket, verdict, outcome)
            self.queue.wake_first()
            news = []
            if verdict is FAILURE:
                self._stall.goes_on(now)
                if bucket.learner.is_spent():
                    news = self._pause.begin(now, self.name, "spent", outcome.hint)
            elif verdict is SUCCESS and self._pause.since is not None:
                news = self._pause.end(sent.at, self.name)
            old = self._reported_rate
            if is_news := bucket.rate != old and not old < bucket.rate < old * _REPORTED_STEP:
                self._reported_rate = bucket.rate
            self._is_reported = self._reported_rate == math.inf and self._pause.since is None
        for event in news:
            report.emit(event)
        if is_news:
            self.report_rate(old)

    def set_rate(self, amount: float, per: float) -> None:
        super().set_rate(amount, per)
        self._reported_rate, self._is_reported = self.machine.rate, False

    # Quotas from headers.

    def parts(self, caller: InnerCaller) -> tuple[InnerGuard, ...]:
        self._is_routed = True
        if (ledger := self.machine.ledger) is None:
            return (self,)
        with LOCK:
            gate = ledger.gate_for(caller.route)
        return (self,) if gate is None else (gate, self)

    def observe(self, ticket: Ticket, reply: object, caller: InnerCaller) -> None:
        bucket = self.machine
        if bucket.ledger is None and not _may_tell_of_quota(reply):
            return
        from .quotas.ledger import hear  # most programs never need it

        route = caller.route if self._is_routed else None
        for event in hear(self, ticket[2], reply, route, caller.notes):
            report.emit(event)

    def statistics(self) -> LimiterStatistics:
        with LOCK:
            now, bucket = self.queue.now(), self.machine
            tokens = bucket.available(now)
            paused_for = max(bucket.paused_until - now, bucket.learner.held_for(now))
            if bucket.announced is not None:
                paused_for = max(paused_for, bucket.announced.spent_for(now))
            return LimiterStatistics(bucket.learner.limit(), tokens, self.queue.waiting, paused_for)

    def after_fork(self) -> None:
        super().after_fork()
        self.machine.in_flight = 0
        self.machine.ledger = self.machine.announced = None


class AdaptiveTokenBucket(TokenBucket):
    """Learns an unknown, changing quota from throttling errors, and from `attempt.observe`.

    It cuts its rate only for throttling that slowing down cures. A lone hint delays only its own
    call. A solid run of refusals holds all callers, and one at a time probes for the next window.

    Args:
        on: The errors that mean "slow down".
        start_rate: The rate per second to start from. If unset, `max_rate`, or else no limit until
            it is throttled.
        min_rate: The least that the rate is cut to, which also bounds the gap between probes.
        max_rate: The most that it grows to.
        penalty: Pauses on top of the cut, when there is no hint. By default there are none.

    The other arguments and the methods are those of `TokenBucket`.
    """

    def __init__(
        self,
        *,
        on: On,
        start_rate: float | None = None,
        min_rate: float | None = None,
        max_rate: float | None = None,
        burst: float = 1,
        penalty: Backoff = 0,
        max_pause: Duration | Unset = UNSET,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        if on is None:
            raise TypeError("on must say which errors mean 'slow down', not None")
        least = None if min_rate is None else number("min_rate", min_rate, positive=True)
        most = math.inf
        if max_rate is not None:
            most = number("max_rate", max_rate, positive=True, least=least or 0)
        start = most
        if start_rate is not None:
            start = number("start_rate", start_rate, positive=True, least=least or 0, most=most)
        bucket = AdaptiveBucket((start, least, most), burst, penalty, max_pause)
        Limiter.__init__(self, AdaptiveGate(bucket, on, name, max_wait, max_waiters))

    @property
    def rate(self) -> float:
        """The present limit, per second. `math.inf` until there is one."""
        return self.statistics().rate
