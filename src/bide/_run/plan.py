"""A policy's checked settings, and the order in which an attempt passes its guards.

    breaker check -> bulkhead -> limiters -> breaker permit -> the call

So every attempt pays a token, the rate holds at the wire, and waiting for a breaker holds nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

from .._args import Duration
from .._errors import CircuitOpenError, RejectedError
from .._guards.base import (
    NEUTRAL,
    UNUSED,
    BreakerGuard,
    BulkheadGuard,
    Context,
    Guard,
    LimiterGuard,
    Ticket,
    exit_all,
    judge,
)
from .._guards.charge import Charge
from .._guards.limiter import Limiter, LimiterGroup
from .._runtime import Runtime, current_clock
from ..events import RetryScheduled
from .budget import RetryBudget
from .hedge import Hedge

ARGUMENTS = (
    "on",
    "attempts",
    "backoff",
    "attempt_timeout",
    "total_timeout",
    "until",
    "retry_after",
    "max_retry_after",
    "breaker",
    "limiter",
    "bulkhead",
    "budget",
    "hedge",
    "retry_exhausted",
    "before_retry",
    "name",
)


class Plan(Context):
    """Filled in by `retrying()`, and never changed. A limit that is off holds infinity."""

    __slots__ = (*ARGUMENTS, "guards", "is_plain", "throttling")

    attempts: float
    backoff: Iterable[Duration]
    attempt_timeout: float
    total_timeout: float
    until: Callable[[Any], object] | None
    max_retry_after: float
    breaker: BreakerGuard | None
    limiter: tuple[LimiterGuard, ...]
    bulkhead: BulkheadGuard | None
    budget: RetryBudget | None
    hedge: Hedge | None
    retry_exhausted: bool
    before_retry: Callable[[RetryScheduled], object] | None
    name: str | None
    # In the order entered. A list of tickets holds those of the first so many.
    guards: tuple[Guard, ...]
    # Whether a first attempt is only the call itself: no guard, timeout, budget, hedge or `until`.
    is_plain: bool

    def arrange_guards(self) -> None:
        local = [each for each in self.limiter if isinstance(each, Limiter | Charge)]
        # Shared quota is taken last, so that a paused local limiter holds none of it.
        remote = [each for each in self.limiter if each not in local]
        limiters = [LimiterGroup(local)] if len(local) > 1 else local
        ordered = (self.bulkhead, *limiters, *remote, self.breaker)
        self.guards = tuple(guard for guard in ordered if guard is not None)
        self.throttling = tuple(test for each in self.limiter for test in each._on or ())

    def owns(self, rejection: RejectedError) -> bool:
        guards = (self.breaker, self.bulkhead, *self.limiter)
        return any(id(getattr(guard, "_limiter", guard)) == rejection._guard_id for guard in guards)

    def try_admit(self, tickets: list[Ticket], runtime: Runtime) -> bool:
        """Pass as many guards as need no wait, and return whether that was all of them."""
        if self.breaker is not None and not self.breaker._is_passable():
            return False
        try:
            for guard in self.guards:
                ticket = guard._free_ticket or guard._try_enter(runtime)
                if ticket is None:
                    return False
                tickets.append(ticket)
        except BaseException:  # a KeyboardInterrupt, or a remote guard in the wrong form
            self.withdraw(tickets)
            raise
        return True

    def withdraw(self, tickets: list[Ticket]) -> None:
        """Give back what `try_admit` took."""
        if pending := exit_all(self.guards, tickets, UNUSED):
            pending.close()

    async def admit(self, tickets: list[Ticket], runtime: Runtime, patience: float) -> None:
        """Pass the remaining guards within `patience` seconds, or give everything back."""
        clock, breaker = current_clock(), self.breaker
        deadline = clock() + patience
        breaker_allowance = breaker._max_wait if breaker else 0.0
        while True:
            if breaker and not tickets and not breaker._is_passable():
                began = clock()
                await breaker._check(runtime, deadline - began, breaker_allowance)
                breaker_allowance = max(0.0, breaker_allowance - (clock() - began))
            try:
                for guard in self.guards[len(tickets) :]:
                    left = 0.0 if guard is breaker else deadline - clock()
                    tickets.append(await guard._enter(runtime, left))
            except BaseException as error:
                if pending := exit_all(self.guards, tickets, UNUSED):
                    await pending
                # The breaker opened, or its probe was taken, while this attempt was queueing.
                may_wait = breaker_allowance > 0 and clock() < deadline
                if not (may_wait and isinstance(error, CircuitOpenError)):
                    raise
                await runtime.checkpoint()
            else:
                if self.bulkhead:
                    self.bulkhead._call_begins(tickets[0])
                return

    async def release(self, tickets: list[Ticket], error: Exception) -> bool:
        """Exit the guards after a call that raised. Return whether a limiter was slowed by it."""
        verdicts = [NEUTRAL] * len(tickets)
        try:
            verdicts = [judge(guard, error, self) for guard in self.guards[: len(tickets)]]
        finally:  # a predicate may raise
            if pending := exit_all(self.guards, tickets, verdicts):
                await pending
        judged = zip(self.guards, verdicts, strict=False)
        return any(verdict.failed and guard._kind == "limiter" for guard, verdict in judged)
