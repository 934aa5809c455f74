"""What all rate limiters share: costs, pauses, and the public calls."""

import math
from dataclasses import dataclass
from typing import NoReturn

from .. import events
from .._args import UNSET, Duration, Unset, duration, number
from .._errors import RateLimitedError, TotalTimeoutError
from .._match import Matcher, On, matcher, matches
from .._runtime import EPSILON, run_blocking
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff, Exponential, Ladder
from .charge import Charge, LocalCharge
from .gate import Gate, debit_now, wait_at
from .machine import Machine
from .protocol import (
    BLOCKING_CALLER,
    FAILURE,
    NEUTRAL,
    SUCCESS,
    UNUSED,
    Activity,
    InnerCaller,
    InnerOutcome,
    Ticket,
    Verdict,
    async_caller,
)
from .shells import OwnGuard, enter_alone

DEFAULT_PENALTY = Exponential(jitter="equal")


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


class Pacer(Machine):
    """A limiter's machine. Its ticket is a list that begins with the time and the cost."""

    rate: float  # per second

    def __init__(self, penalty: Backoff, max_pause: Duration | Unset) -> None:
        self.penalty = Ladder("penalty", penalty)
        self.given_max_pause = None if max_pause is UNSET else duration("max_pause", max_pause)
        self.restart()

    # What a kind of limiter supplies, besides `delay`, `debit` and `available`.

    def adjust(self, now: float, ticket: Ticket, actual: float, *, settling: bool) -> None:
        """Make an earlier admission count as `actual`."""
        raise NotImplementedError

    def set_rate(self, now: float, amount: float, per: float) -> None:
        raise NotImplementedError

    def remembers(self, now: float) -> bool:
        """Whether a new limiter would behave differently."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def check_cost(self, cost: float) -> float:
        return 1 if type(cost) is int and cost == 1 else number("cost", cost)

    # Pauses.

    def restart(self) -> None:
        self.paused_until = self._paused_at = -math.inf
        self.hinted_until = -math.inf  # later than `paused_until` if `max_pause` cut a hint short
        self.penalty.rung = 0

    def max_pause(self, caller: InnerCaller) -> float:
        return caller.max_retry_after if self.given_max_pause is None else self.given_max_pause

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        if verdict is UNUSED:
            self.adjust(now, ticket, 0, settling=False)
        elif verdict is SUCCESS:
            if self.penalty.rung and self.paused_until - ticket[0] <= EPSILON:
                self.penalty.rung = 0
        elif verdict is FAILURE:
            most, hint = self.max_pause(outcome.caller), outcome.hint
            if hint is not None:
                self.hinted_until = max(self.hinted_until, now + hint)
                self.pause(now, min(hint, most))
            elif ticket[0] > self._paused_at and self.paused_until - now <= EPSILON:
                # Calls that were in flight together fail together, and earn one penalty.
                self.pause(now, min(self.penalty.climb(), most))

    def pause(self, now: float, seconds: float) -> None:
        if seconds and now + seconds > self.paused_until:
            if self.paused_until <= now and self.hinted_until < now + seconds:
                self.hinted_until = -math.inf
            self._paused_at, self.paused_until = now, now + seconds

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        """Nobody waits for a hint that is longer than they would accept themselves."""
        if self.paused_until - now <= EPSILON:
            self.hinted_until = -math.inf
            return None
        left = self.hinted_until - now
        is_cut_short = self.hinted_until > self.paused_until + EPSILON
        return left if is_cut_short or left > self.max_pause(caller) + EPSILON else None

    def recovery(self, cost: float) -> float:
        return max(cost, 1) / self.rate


def judge_throttling(on: Matcher | None, outcome: InnerOutcome) -> Verdict:
    """A limiter's verdict: a failure means "slow down"."""
    error = outcome.error
    if error is None or isinstance(error, TotalTimeoutError):
        return NEUTRAL
    if on is not None and not matches(on, error):
        return NEUTRAL
    # The hint is read here, outside the lock, since the user may have supplied the reader.
    return NEUTRAL if outcome.hint is None and on is None else FAILURE


class LimiterGate(Gate[Pacer]):
    kind = "limiter"
    rejected_error = RateLimitedError

    def __init__(
        self,
        pacer: Pacer,
        on: On | None,
        name: str | None,
        max_wait: Duration | None,
        max_waiters: int | None,
        *,
        watches_crowd: bool = False,
    ) -> None:
        super().__init__(pacer, name, max_wait, max_waiters, watches_crowd=watches_crowd)
        self.on = None if on is None else matcher(on)
        self.hears_success = self.reads_ticket = on is not None

    async def enter(self, caller: InnerCaller, cost: float = 1) -> Ticket:
        if self.max_wait:
            return (await wait_at((self,), (cost,), caller))[0]
        with LOCK:  # nobody may queue, and under overload most callers come this way
            now, pacer = self.queue.now(), self.machine
            if not self.queue.line and (ticket := pacer.try_debit(now, cost)) is not None:
                return ticket
            wait = pacer.refusal(now, caller) or pacer.forecast(now, cost, 0)
        raise self.rejection(wait)

    def judge(self, outcome: InnerOutcome) -> Verdict:
        return judge_throttling(self.on, outcome)

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        if verdict is not NEUTRAL and (verdict is not SUCCESS or self.machine.penalty.rung):
            super().exit(ticket, verdict, outcome)

    def settle(self, ticket: Ticket, actual: float) -> None:
        with LOCK:
            self.machine.adjust(self.queue.now(), ticket, actual, settling=True)
            self.queue.wake_first()

    def set_rate(self, amount: float, per: float) -> None:
        with LOCK:
            now, old = self.queue.now(), self.machine.rate
            self.machine.set_rate(now, amount, per)
            self.queue.wake_first()
        self.report_rate(old)

    def report_rate(self, old: float) -> None:
        report.guard_changed(self)
        if self.machine.rate != old:
            report.emit(events.LimitChanged(self.name, "limiter", old, self.machine.rate))

    def pause(self, seconds: float) -> None:
        with LOCK:
            self.machine.pause(self.queue.now(), seconds)
            self.queue.wake_first()

    def statistics(self) -> LimiterStatistics:
        with LOCK:
            now, pacer = self.queue.now(), self.machine
            paused_for = max(0.0, pacer.paused_until - now)
            return LimiterStatistics(
                pacer.rate, pacer.available(now), self.queue.waiting, paused_for
            )

    def activity(self) -> Activity:
        return max(super().activity(), Activity(self.machine.remembers(self.queue.clock())))

    def gauges(self) -> dict[str, object]:
        return super().gauges() | {"rate": self.machine.rate}

    def describe(self) -> str:
        return self.machine.describe()


def refuse_overridden_acquire(cls: type) -> None:
    """Make a subclass unusable as a guard if it overrides what no guard's form calls."""
    if overridden := {"acquire", "acquire_sync"} & vars(cls).keys():

        def refuse(*_: object) -> NoReturn:
            raise TypeError(
                f"{cls.__name__} overrides {min(overridden)}(), which blocks, decorators and "
                "policies do not call: call it yourself, or write a bide.guards.Guard"
            )

        for name in ("__enter__", "__aenter__", "__call__", "__bide_refuse__"):
            setattr(cls, name, refuse)


class Limiter(OwnGuard[LimiterGate]):
    """The base of the local limiters."""

    def __init_subclass__(cls) -> None:
        refuse_overridden_acquire(cls)

    async def acquire(self, cost: float = 1) -> None:
        """Wait until `cost` is admitted, or raise `RateLimitedError`."""
        gate, caller = self._inner, async_caller()
        cost = gate.machine.check_cost(cost)
        if not caller.runtime.may_enter() or gate.try_enter(caller, cost) is None:
            await enter_alone(LocalCharge(gate, cost), caller)

    def acquire_sync(self, cost: float = 1) -> None:
        """Block until `cost` is admitted, or raise `RateLimitedError`."""
        gate = self._inner
        cost = gate.machine.check_cost(cost)
        if gate.try_enter(BLOCKING_CALLER, cost) is None:
            run_blocking(enter_alone(LocalCharge(gate, cost), BLOCKING_CALLER))

    def try_acquire(self, cost: float = 1) -> bool:
        """Take `cost` if that needs no wait and holds up nobody who is waiting."""
        gate = self._inner
        cost = gate.machine.check_cost(cost)
        with LOCK:
            return debit_now((gate,), (cost,), gate.queue.now(), may_pass=True) is not None

    def take(self, cost: float) -> Charge:
        """Return a guard for one call that costs `cost`, which can be settled afterwards."""
        return Charge(self, LocalCharge(self._inner, self._inner.machine.check_cost(cost)))

    def set_rate(self, rate: float, per: Duration = 1) -> None:
        """Change the limit, also for callers that are already waiting."""
        self._inner.set_rate(
            number("rate", rate, positive=True), duration("per", per, positive=True)
        )

    def pause(self, seconds: Duration) -> None:
        """Admit nobody for `seconds`. A longer pause that is under way stands."""
        self._inner.pause(duration("seconds", seconds))

    def statistics(self) -> LimiterStatistics:
        """Return a frozen snapshot."""
        return self._inner.statistics()
