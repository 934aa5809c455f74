"""A pool as its policy sees it: a guard whose ticket is a target."""

import math
from collections.abc import Hashable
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
from ..pending import both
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
from ..spent import Stall
from .balancer import PATIENCE
from .history import History, Result
from .machine import RECHECK_INTERVAL, Claim, Guards, Lease, PoolMachine, Tiers
from .tier import Member

_SUCCESS = Result.SUCCESS
_BROKEN = (Result.FAILURE, Result.TIMEOUT)
# The results after which a call may do better at another target.
_ELSEWHERE = (*_BROKEN, Result.THROTTLED, Result.SPENT)
# The ends of a stream that add nothing to what its first answer showed.
_NO_NEWS = (Result.SUCCESS, Result.CUT_SHORT, Result.ABANDONED)

# Under `bide.policy`, so many quick failovers use none of an unset `attempts`. They skip the
# backoff, so a blip that all targets share would otherwise take every attempt within a moment.
_FREE_FAILOVERS = 4


class _Line(Gate[PoolMachine]):
    """Where callers wait for any target. No policy can debit it, as the cost names the caller."""

    kind = "pool"
    has_bulkheads = False

    def __init__(self, name: str | None, *, watches_crowd: bool) -> None:
        super().__init__(PoolMachine(), name, None, watches_crowd=watches_crowd)
        self.stall = Stall(self.queue)

    @property
    def is_certain(self) -> bool:  # type: ignore[override]
        return self.max_wait < math.inf or not self.machine.stalled_for(self.queue.clock())

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        if self.max_wait < math.inf:
            return self.max_wait - waited
        with LOCK:
            return self.stall.wait_left(caller, waited)

    def rejection(self, wait: float) -> RejectedError:
        is_full = self.has_bulkheads and self.machine.balancer.is_waiting_for_a_slot()
        kind = BulkheadFullError if is_full else RateLimitedError
        return sign(kind(self.name, wait if 0 < wait < math.inf else None), self)


class InnerPool(InnerGuard):
    kind = "pool"
    reads_result = True

    def __init__(self, name: str | None, *, has_own_guards: bool) -> None:
        self.line = _Line(name, watches_crowd=not has_own_guards)
        self.machine = self.line.machine
        super().__init__(name, None)

    def update(self, tiers: Tiers, guards: dict[Hashable, Guards]) -> None:
        each_targets, line = [own.every for own in guards.values()], self.line
        with LOCK:
            self.machine.update(line.queue.now(), tiers, guards)
            self.max_wait = line.max_wait = max(
                min((guard.max_wait for guard in own), default=math.inf) for own in each_targets
            )
            line.max_waiters = sum(
                min((guard.max_waiters for guard in own), default=math.inf) for own in each_targets
            )
            line.has_bulkheads = any(
                each.kind == "bulkhead" for own in each_targets for each in own
            )
            self.is_remote = any(own.remote for own in guards.values())
            line.queue.wake_first()

    @property
    def name(self) -> str | None:
        return self.line.name

    @name.setter
    def name(self, name: str | None) -> None:
        self.line.name = name

    def label(self, position: tuple[int, int]) -> str:
        return f"{self.name or 'pool'}[{position[0]}][{position[1]}]"

    # Entering.

    def _history(self, caller: InnerCaller) -> History:
        history: History = caller.notes.setdefault(self, History())
        return history

    def _claim(self, caller: InnerCaller) -> Claim:
        claim = Claim(1)
        claim.caller, claim.history, claim.patient_until = caller, self._history(caller), -math.inf
        claim.queue = self.line.queue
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
            for guard in lease.guards[len(lease.tickets) :]:
                lease.tickets.append(await guard.enter(impatient))
        except RejectedError as rejection:
            pause = rejection.retry_after or RECHECK_INTERVAL
        finally:
            is_admitted = len(lease.tickets) == len(lease.guards)
            pending = None if is_admitted else self.exit(lease, UNUSED, NO_OUTCOME)
            with LOCK:
                now = self.line.queue.now()
                self.machine.balancer.keep_busy(now, lease.pick[0], now + pause)
                self.line.queue.wake_first()
            if pending:
                await pending
        return is_admitted

    def ready_in(self, caller: InnerCaller) -> float:
        with LOCK:
            now = self.line.queue.now()
            wait = self.machine.balancer.ready_in(now, self._history(caller))
            return wait if self.machine.refusal(now, caller) is None else math.inf

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        return self.line.wait_left(caller, waited)

    # During the call.

    def observe(self, ticket: Lease, reply: object, caller: InnerCaller) -> None:
        for guard, own in ticket.held():
            if guard.on != () or caller.rules.throttled:
                guard.observe(own, reply, caller)

    async def answered(self, ticket: Lease) -> Lease:
        """The time to a stream's first answer is the latency. Its length is only load."""
        with LOCK:
            if not ticket.is_answered:
                now, member = self.line.queue.now(), ticket.pick[0]
                self.machine.balancer.end(
                    now, ticket.pick, ticket.history, ticket.began, Result.SUCCESS
                )
                member.health.in_flight += 1
                ticket.pick, ticket.is_answered = (member, False), True
        for index, (guard, own) in enumerate(ticket.held()):
            ticket.tickets[index] = await guard.answered(own)
        self._announce()
        return ticket

    # Exiting.

    def judge(self, outcome: InnerOutcome) -> Verdict:
        """A success is any sign of life, such as a 404 or a 429."""
        error = outcome.error
        if error is None or outcome.is_cut_short:
            return NEUTRAL
        _ = outcome.hint  # read here, since the user's reader may raise
        if matches((AttemptTimeoutError,), error):
            return FAILURE
        if matches((TryAgain,), error) or outcome.is_throttling:
            return SUCCESS
        return FAILURE if outcome.is_retryable or not outcome.rules.on else SUCCESS

    def is_failing(self, lease: Lease) -> bool:
        """Whether a failure of this attempt is one of the pool as a whole."""
        with LOCK:
            return self.machine.balancer.is_failing(lease.pick[0])

    def exit(self, ticket: Lease, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        lease, pending, error = ticket, None, outcome.error
        result = _SUCCESS if verdict is SUCCESS and error is None else _result(verdict, outcome)
        for index, own in enumerate(lease.tickets):
            guard = lease.guards[index]
            judged = verdict if error is None else _verdict_at(guard, result, outcome)
            if more := guard.exit(own, judged, outcome):
                pending = both(pending, more)
        queue, machine = self.line.queue, self.machine
        with LOCK:
            now = queue.now()
            if machine.in_flight:  # else the lease is from before a restart
                machine.in_flight -= 1
            if lease.is_answered and result in _NO_NEWS:
                lease.pick[0].health.in_flight -= 1
                machine.balancer.recheck(now, lease.pick[0])
            elif error is None or result not in _ELSEWHERE:
                machine.balancer.end(now, lease.pick, lease.history, lease.began, result)
            else:
                shown = Result.REFUSAL if result in _BROKEN and _has_advanced(outcome) else result
                machine.balancer.end(now, lease.pick, lease.history, lease.began, shown)
                self._plan_retry(now, lease, result, outcome)
            if queue.line:
                if result is _SUCCESS:
                    self.line.durations.add(now - lease.began)
                queue.wake_first()
        if machine.balancer.changes:
            self._announce()
        return pending

    def _plan_retry(self, now: float, lease: Lease, result: Result, outcome: InnerOutcome) -> None:
        balancer, history, member = self.machine.balancer, lease.history, lease.pick[0]
        longest = max(outcome.caller.max_retry_after, PATIENCE)
        if hint := outcome.hint:
            balancer.hear_hint(now, member, history, hint, longest)
        if result is Result.SPENT:
            outcome.fails_over = balancer.has_credit()
        else:
            outcome.fails_over = balancer.can_fail_over(now, history)
        if outcome.fails_over and balancer.has_sound_target(now, history):
            # The retry adds no load to a failing dependency, so an earned budget asks nothing.
            outcome.failed_at = tuple(kind for kind in outcome.failed_at if kind != "breaker")
        is_free = len(history.tries) <= _FREE_FAILOVERS
        if outcome.fails_over and is_free and result is Result.FAILURE and outcome.rules.throttled:
            outcome.weight = 0.0
        if result is Result.THROTTLED:
            self.line.stall.goes_on(now)
            if outcome.weight > 1 and self.machine.stalled_for(now) < longest:
                outcome.weight = 0.0  # its limiter has given up on that target, not on the pool
        if _has_advanced(outcome):
            history.restart(member)
        if hint is not None:  # the call waits only as long as no target will have it
            wait = self.machine.refusal(now, outcome.caller) or balancer.ready_in(now, history)
            outcome.replace_hint(min(hint, wait) or None)

    def _announce(self) -> None:
        with LOCK:
            now, balancer = self.line.queue.now(), self.machine.balancer
            changes = [self._event(now, *change) for change in balancer.changes]
            balancer.changes.clear()
        for event in changes:
            report.guard_changed(self)
            report.emit(event)

    def _event(self, now: float, member: Member, is_down: bool) -> events.Event:
        name, closed, opened = self.label(member.position), BreakerState.CLOSED, BreakerState.OPEN
        if is_down:
            return events.BreakerStateChanged(name, closed, opened, max(0.0, member.probe_at - now))
        return events.BreakerStateChanged(name, opened, closed, None)

    # The rest of the protocol.

    def owns(self, rejection: RejectedError) -> bool:
        return self.line.owns(rejection)

    def activity(self) -> Activity:
        is_used = self.machine.in_flight or self.line.queue.waiting
        return Activity.IN_USE if is_used else Activity.REMEMBERS

    def gauges(self) -> dict[str, Any]:
        """`paused` is as of the latest choice."""
        tiers = self.machine.balancer.tiers
        return {
            "up": sum(len(tier.rotation) for tier in tiers),
            "paused": sum(len(tier.busy) for tier in tiers),
            "down": sum(len(tier.down) for tier in tiers),
            "in_use": self.machine.in_flight,
            "waiting": self.line.queue.waiting,
        }

    def after_fork(self) -> None:
        self.line.after_fork()
        self.machine.restart()

    def describe(self) -> str:
        up = " + ".join(f"{tier.up} of {len(tier.members)}" for tier in self.machine.balancer.tiers)
        return f"{up} up, {self.line.queue.waiting} waiting"


def _result(verdict: Verdict, outcome: InnerOutcome) -> Result:
    error = outcome.error
    if verdict is UNUSED:
        return Result.UNUSED
    if verdict is NEUTRAL or error is None:
        return Result.CUT_SHORT if outcome.is_cut_short else Result.ABANDONED
    if matches((TryAgain,), error):
        return Result.SUCCESS
    if matches((is_spent_credit,), error):
        return Result.SPENT
    if verdict is FAILURE:
        return Result.TIMEOUT if matches((TimeoutError,), error) else Result.FAILURE
    return Result.THROTTLED if outcome.is_throttling else Result.REFUSAL


def _has_advanced(outcome: InnerOutcome) -> bool:
    """Whether the attempt called `progress()`."""
    return getattr(outcome.caller, "has_advanced", False)


def _verdict_at(guard: InnerGuard, result: Result, outcome: InnerOutcome) -> Verdict:
    """The verdict of one of a target's own guards on a call that raised."""
    if guard.on == ():  # the default limiter, which learns only under `bide.policy`
        verdict = FAILURE if result is Result.THROTTLED and outcome.rules.throttled else NEUTRAL
    else:
        try:
            verdict = judge(guard, outcome)
        except Exception as error:  # an exit must not raise
            report.log_failure(guard.judge, error)
            verdict = NEUTRAL
    if verdict is FAILURE:
        outcome.failed_at += (guard.kind,)
    return verdict
