"""A pool as its policy sees it: a guard whose ticket is a target."""

import math
from collections.abc import Coroutine, Hashable
from typing import Any

from ... import events
from ..._errors import (
    AttemptTimeoutError,
    BulkheadFullError,
    RateLimitedError,
    RejectedError,
    TryAgain,
    sign,
)
from ..._match import matches
from ..._runtime.lock import LOCK
from ..._telemetry import report
from ..._timing.hints import is_spent_credit
from ...events import BreakerState
from ..gate import Gate
from ..protocol import (
    FAILURE,
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    UNUSED,
    Activity,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    Pending,
    Verdict,
    judge,
)
from .balancer import PATIENCE, History, Result
from .machine import RECHECK_INTERVAL, Claim, Lease, PoolMachine, Tiers
from .tier import Member

# The results after which a call may do better at another target.
_ELSEWHERE = (Result.FAILURE, Result.TIMEOUT, Result.THROTTLED, Result.SPENT)


class _Line(Gate[PoolMachine]):
    """Where callers wait for any target. No policy can debit it, as the cost names the caller."""

    kind = "pool"

    def rejection(self, wait: float) -> RejectedError:
        is_full = self.machine.balancer.is_waiting_for_a_slot()
        kind = BulkheadFullError if is_full else RateLimitedError
        return sign(kind(self.name, wait if 0 < wait < math.inf else None), self)


class InnerPool(InnerGuard):
    kind = "pool"
    reads_result = True

    def __init__(self, name: str | None, *, has_own_guards: bool) -> None:
        super().__init__(name, None)
        self.machine = PoolMachine()
        self.line = _Line(self.machine, name, None, watches_crowd=not has_own_guards)

    def update(self, tiers: Tiers, guards: dict[Hashable, tuple[InnerGuard, ...]]) -> None:
        with LOCK:
            now, machine, line = self.line.queue.now(), self.machine, self.line
            machine.tiers, machine.guards = tiers, guards
            machine.balancer.update(now, tiers)
            # A caller waits for as long as it might for some target.
            self.max_wait = line.max_wait = max(
                min((guard.max_wait for guard in own), default=math.inf) for own in guards.values()
            )
            line.max_waiters = sum(
                min((guard.max_waiters for guard in own), default=math.inf)
                for own in guards.values()
            )
            self.is_remote = any(guard.is_remote for own in guards.values() for guard in own)
            line.queue.wake_first()

    def label(self, position: tuple[int, int]) -> str:
        return f"{self.name or 'pool'}[{position[0]}][{position[1]}]"

    # Entering.

    def _history(self, caller: InnerCaller) -> History:
        notes = caller.notes
        history: History = notes.get(self) or notes.setdefault(self, History())
        return history

    def _claim(self, caller: InnerCaller) -> Claim:
        claim = Claim(1)
        claim.caller, claim.history, claim.patient_until = caller, self._history(caller), -math.inf
        if len(self.machine.tiers) > 1 or claim.history.tries:
            patience = min(PATIENCE, caller.time_left() / 2, self.max_wait)
            claim.patient_until = caller.now() + patience
        return claim

    def try_enter(self, caller: InnerCaller) -> Lease | None:
        if self.is_remote:
            return None
        lease: Lease | None = self.line.try_enter(caller, self._claim(caller))
        return lease

    async def enter(self, caller: InnerCaller) -> Lease:
        claim = self._claim(caller)
        while True:
            lease: Lease = await self.line.enter(caller, claim)
            if len(lease.tickets) == len(lease.guards) or await self._enter_remote(lease, caller):
                return lease

    async def _enter_remote(self, lease: Lease, caller: InnerCaller) -> bool:
        """Try the target's guards that are on a server. If one refuses, give the lease back."""
        impatient, pause = InnerCaller(caller.runtime), 0.0
        impatient.rules, impatient.may_wait = caller.rules, False
        try:
            for guard in lease.guards:
                if guard not in lease.tickets:
                    lease.tickets[guard] = await guard.enter(impatient)
        except RejectedError as rejection:
            pause = rejection.retry_after or RECHECK_INTERVAL
        finally:
            is_admitted = len(lease.tickets) == len(lease.guards)
            pending = None if is_admitted else self.exit(lease, UNUSED, NO_OUTCOME)
            with LOCK:
                lease.began = now = self.line.queue.now()
                self.machine.balancer.keep_busy(now, lease.pick.member, now + pause)
                self.line.queue.wake_first()
            if pending:
                await pending
        return is_admitted

    def ready_in(self, caller: InnerCaller) -> float:
        with LOCK:
            now = self.line.queue.now()
            if self.machine.refusal(now, caller) is not None:
                return math.inf
            return self.machine.balancer.ready_in(now, self._history(caller))

    # Exiting.

    def judge(self, outcome: InnerOutcome) -> Verdict:
        """A success is any sign of life, such as a 404 or a 429."""
        error = outcome.error
        if error is None or outcome.is_cut_short:
            return NEUTRAL
        if matches((AttemptTimeoutError,), error):
            return FAILURE
        _ = outcome.hint  # read here, since the user's reader may raise
        if matches((TryAgain,), error) or outcome.is_throttling:
            return SUCCESS
        return FAILURE if outcome.is_retryable else SUCCESS

    def _result(self, verdict: Verdict, outcome: InnerOutcome) -> Result:
        error = outcome.error
        if verdict is UNUSED or verdict is NEUTRAL:
            return Result.UNUSED if verdict is UNUSED else Result.ABANDONED
        if error is None or matches((TryAgain,), error):
            return Result.SUCCESS
        if matches((is_spent_credit,), error):
            return Result.SPENT
        if verdict is FAILURE:
            return Result.TIMEOUT if matches((TimeoutError,), error) else Result.FAILURE
        return Result.THROTTLED if outcome.is_throttling else Result.REFUSAL

    def _verdict_at(
        self, guard: InnerGuard, verdict: Verdict, result: Result, outcome: InnerOutcome
    ) -> Verdict:
        if outcome.error is None:
            return verdict
        if guard.on == ():  # the pool's own adaptive limiter
            return FAILURE if result is Result.THROTTLED else NEUTRAL
        try:
            return judge(guard, outcome)
        except Exception as error:  # an exit must not raise
            report.log_failure(guard.judge, error)
            return NEUTRAL

    def exit(self, ticket: Lease, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        lease, result = ticket, self._result(verdict, outcome)
        unfinished = [
            pending
            for guard, own in lease.tickets.items()
            if (
                pending := guard.exit(
                    own, self._verdict_at(guard, verdict, result, outcome), outcome
                )
            )
        ]
        with LOCK:
            now, balancer = self.line.queue.now(), self.machine.balancer
            self.machine.in_flight = max(0, self.machine.in_flight - 1)
            hint = outcome.hint if result in _ELSEWHERE else None
            if hint:
                balancer.hear_hint(now, lease.pick.member, lease.history, hint)
            balancer.end(now, lease.pick, lease.history, lease.began, result)
            if result in _ELSEWHERE:
                self._plan_retry(now, lease.history, result, outcome)
            if result is Result.SUCCESS and self.line.queue.line:
                self.line.durations.add(now - lease.began)
            self.line.queue.wake_first()
            changes = [self._event(now, *change) for change in balancer.changes]
            balancer.changes.clear()
        for event in changes:
            report.emit(event)
        return _finish_all(unfinished) if unfinished else None

    def _plan_retry(
        self, now: float, history: History, result: Result, outcome: InnerOutcome
    ) -> None:
        balancer = self.machine.balancer
        if result is Result.SPENT:
            outcome.fails_over = balancer.has_untried(history)
        else:
            outcome.fails_over = balancer.can_fail_over(now, history)
        if outcome.hint is not None:  # the call waits only as long as no target will have it
            outcome.hint = balancer.ready_in(now, history) or None

    def _event(self, now: float, member: Member, is_down: bool) -> events.Event:
        name, closed, opened = self.label(member.position), BreakerState.CLOSED, BreakerState.OPEN
        if is_down:
            return events.BreakerStateChanged(name, closed, opened, max(0.0, member.probe_at - now))
        return events.BreakerStateChanged(name, opened, closed, None)

    def observe(self, ticket: Lease, reply: object, caller: InnerCaller) -> None:
        for guard, own in ticket.tickets.items():
            guard.observe(own, reply, caller)

    def is_failing(self) -> bool:
        with LOCK:
            return self.machine.balancer.is_failing()

    def owns(self, rejection: RejectedError) -> bool:
        return self.line.owns(rejection)

    def activity(self) -> Activity:
        return Activity.IN_USE if self.machine.in_flight else Activity.REMEMBERS

    def after_fork(self) -> None:
        self.line.after_fork()
        self.machine.restart()

    def describe(self) -> str:
        tiers = self.machine.balancer.tiers
        up = " + ".join(
            f"{len(tier.members) - len(tier.down)} of {len(tier.members)}" for tier in tiers
        )
        return f"{up} up, {self.line.queue.waiting} waiting"


async def _finish_all(unfinished: list[Coroutine[Any, Any, None]]) -> None:
    try:
        await unfinished.pop()
    finally:
        if unfinished:
            await _finish_all(unfinished)
