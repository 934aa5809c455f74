"""What all rate limiters share: costs, pauses, and several limiters at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .. import events
from .._args import Duration, duration, number
from .._errors import RateLimitedError
from .._match import Matcher, On, matcher, matches
from .._runtime import BLOCKING, EPSILON, Runtime, async_runtime, run_blocking
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff, Exponential, Ladder
from .._timing.hints import read_hint
from .base import (
    NEUTRAL,
    SUCCESS,
    UNUSED,
    Activity,
    Context,
    Guard,
    LimiterGuard,
    Pending,
    Ticket,
    Verdict,
    exit_all,
)
from .charge import Charge
from .queue import Gate, take_now, wait_at

DEFAULT_PENALTY = Exponential(jitter="equal")
_BLANK_TICKET = (math.inf, 1)


@dataclass(frozen=True)
class LimiterStatistics:
    """A limiter at one instant.

    Attributes:
        rate: The limit, per second. `math.inf` while an adaptive limiter is unlimited.
        tokens: What could be taken now; negative in debt.
        waiting: The callers in the queue.
        paused_for: The seconds left of a pause.
    """

    rate: float
    tokens: float
    waiting: int
    paused_for: float


def judge_throttling(on: Matcher | None, error: Exception, context: Context) -> Verdict:
    """A limiter's verdict: failed means "slow down"."""
    if on is not None and not matches(on, error):
        return NEUTRAL
    hint = read_hint(context.retry_after, error)
    return NEUTRAL if on is None and hint is None else Verdict(failed=True, hint=hint)


class Limiter(Gate, LimiterGuard):
    """A local limiter. Its ticket is the list `[time of admission, cost]`."""

    _rejected_error = RateLimitedError
    _rate: float  # per second

    def __init__(
        self,
        *,
        on: On | None,
        penalty: Backoff,
        max_pause: Duration,
        max_wait: Duration | None,
        max_waiters: int | None,
        name: str | None,
    ) -> None:
        self._on = None if on is None else matcher(on)
        self._keeps_tickets = on is not None
        self._penalty = Ladder("penalty", penalty)
        self._max_pause = duration("max_pause", max_pause)
        self._restart()
        super().__init__(name, max_wait, max_waiters)  # last, as it shows the guard to metrics

    # What a kind of limiter supplies, besides the methods of a gate.

    def _adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        """Make an earlier admission count as `actual`."""
        raise NotImplementedError

    def _set_rate(self, now: float, amount: float, per: float) -> None:
        raise NotImplementedError

    def _remembers(self, now: float) -> bool:
        """Whether a new limiter would behave differently."""
        raise NotImplementedError

    def _check_cost(self, cost: float) -> float:
        return 1 if type(cost) is int and cost == 1 else number("cost", cost)

    # The public calls.

    async def acquire(self, cost: float = 1) -> None:
        """Wait until `cost` is admitted, or raise `RateLimitedError`."""
        runtime, cost = async_runtime(), self._check_cost(cost)
        if self._try_enter(runtime, cost) is None:
            await Charge(self, cost)._admit(runtime)

    def acquire_sync(self, cost: float = 1) -> None:
        """Block until `cost` is admitted, or raise `RateLimitedError`."""
        cost = self._check_cost(cost)
        if self._try_enter(BLOCKING, cost) is None:
            run_blocking(Charge(self, cost)._admit(BLOCKING))

    def try_acquire(self, cost: float = 1) -> bool:
        """Take `cost` if that needs no wait and holds up nobody who is waiting."""
        cost = self._check_cost(cost)
        with LOCK:
            return take_now((self,), (cost,), self._now(), None, may_pass=True) is not None

    def take(self, cost: float) -> Charge:
        """Return a guard for one call that costs `cost`, which can be settled afterwards."""
        return Charge(self, self._check_cost(cost))

    def set_rate(self, rate: float, per: Duration = 1) -> None:
        """Change the limit, also for callers that are already waiting."""
        rate, per = number("rate", rate, positive=True), duration("per", per, positive=True)
        with LOCK:
            now, old = self._now(), self._rate
            self._set_rate(now, rate, per)
            self._wake_heads()
        self._report_rate(old)

    def pause(self, seconds: Duration) -> None:
        """Admit nobody for `seconds`. A longer pause that is under way stands."""
        seconds = duration("seconds", seconds)
        with LOCK:
            self._pause(self._now(), seconds)

    def statistics(self) -> LimiterStatistics:
        """Return a frozen snapshot."""
        with LOCK:
            now = self._now()
            paused_for = max(0.0, self._paused_until - now)
            return LimiterStatistics(self._rate, self._spare(now), self._waiting, paused_for)

    # The protocol.

    def _try_enter(self, runtime: Runtime, cost: float = 1) -> Ticket | None:
        if runtime.may_enter():
            with LOCK:
                now = self._now()
                if not self._line and not self._wait(now, cost):
                    return self._take(now, cost)
        return None

    async def _enter(self, runtime: Runtime, patience: float, cost: float = 1) -> Ticket:
        if not runtime.may_enter():
            await runtime.checkpoint()
        return (await wait_at((self,), (cost,), runtime, patience, self._max_wait))[0]

    def _judge(self, error: Exception, context: Context) -> Verdict:
        return judge_throttling(self._on, error, context)

    def _exit(self, ticket: Ticket, verdict: Verdict) -> None:
        if verdict is SUCCESS:
            if self._penalty.rung and self._paused_until - ticket[0] <= EPSILON:
                self._penalty.rung = 0
        elif verdict is UNUSED:
            self._settle(ticket, 0, settling=False)
        elif verdict.failed:
            with LOCK:
                self._slow_down(self._now(), ticket, verdict.hint)

    def _ready_in(self, cost: float = 1) -> float:
        with LOCK:
            now = self._now()
            return math.inf if self._refuses(now) else self._wait(now, cost)

    def _blank_ticket(self) -> Ticket:
        return _BLANK_TICKET

    def _restart(self) -> None:
        self._paused_until = self._refusing_until = self._paused_at = -math.inf
        self._penalty.rung = 0

    def _refuses(self, now: float) -> bool:
        return self._refusing_until - now > EPSILON

    def _recovery(self, cost: float) -> float:
        return max(cost, 1) / self._rate

    def _activity(self) -> Activity:
        return max(super()._activity(), Activity(self._remembers(self._clock())))

    # The rest is under the lock, except where it takes it.

    def _slow_down(self, now: float, ticket: Ticket, hint: float | None) -> None:
        if hint is None:
            # Calls that were in flight together fail together, and earn one penalty.
            if ticket[0] > self._paused_at and self._paused_until - now <= EPSILON:
                self._pause(now, min(self._penalty.climb(), self._max_pause))
            return
        if hint > self._max_pause:
            self._refusing_until = now + self._max_pause
        self._pause(now, min(hint, self._max_pause))

    def _pause(self, now: float, seconds: float) -> None:
        if seconds and now + seconds > self._paused_until:
            self._paused_at, self._paused_until = now, now + seconds
        self._wake_heads()

    def _settle(self, ticket: Ticket, actual: float, *, settling: bool = True) -> None:
        with LOCK:
            self._adjust(self._now(), ticket, actual, settling=settling)
            self._wake_first()

    def _report_rate(self, old: float) -> None:
        report.guard_changed(self)
        if report.listeners and self._rate != old:
            report.emit(events.LimitChanged(self.name, "limiter", old, self._rate))


class LimiterGroup(LimiterGuard):
    """Local limiters and charges that are debited at one instant. Its ticket lists theirs."""

    def __init__(self, members: Sequence[Limiter | Charge]) -> None:
        self._members = members
        self._gates = tuple(each._limiter if isinstance(each, Charge) else each for each in members)
        self._costs = [each._cost if isinstance(each, Charge) else 1 for each in members]
        self._max_wait = min(gate._max_wait for gate in self._gates)
        if len(set(self._gates)) < len(members):
            raise ValueError(f"limiter lists one limiter twice, use take(cost) once: {members!r}")

    def _try_enter(self, runtime: Runtime) -> Ticket | None:
        if not runtime.may_enter():
            return None
        with LOCK:
            for gate in self._gates:
                now = gate._now()
            tickets = take_now(self._gates, self._costs, now, None, may_pass=False)
        return tickets and self._admitted(tickets)

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        if not runtime.may_enter():
            await runtime.checkpoint()
        tickets = await wait_at(self._gates, self._costs, runtime, patience, self._max_wait)
        return self._admitted(tickets)

    def _admitted(self, tickets: list[Ticket]) -> Ticket:
        for member, ticket in zip(self._members, tickets, strict=True):
            if isinstance(member, Charge):
                member._admitted(ticket)
        return tickets

    def _judge(self, error: Exception, context: Context) -> Verdict:
        return _Verdicts([member._judge(error, context) for member in self._members])

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        members: Sequence[Guard] = self._members
        return exit_all(members, ticket, verdict.each if type(verdict) is _Verdicts else verdict)

    def _ready_in(self) -> float:
        return max(member._ready_in() for member in self._members)


class _Verdicts(Verdict):
    __slots__ = ("each",)

    def __init__(self, each: list[Verdict]) -> None:
        super().__init__(failed=any(verdict.failed for verdict in each))
        self.each = each
