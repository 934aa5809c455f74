"""One call under a policy: its deadline, and what happens after each try.

A `Try` says what happened. Only the `Call` says what happens next.
"""

import inspect
import math
from collections.abc import Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, cast

from .. import events
from .._args import UNSET
from .._callables import refuse_awaitable
from .._errors import (
    GAVE_UP,
    AttemptTimeoutError,
    GaveUpError,
    MisuseError,
    RejectedError,
    TotalTimeoutError,
    TryAgain,
    leave_note,
    plural,
    related,
)
from .._facade import inner_of
from .._guards.protocol import InnerCaller, InnerOutcome
from .._match import leaves, matches
from .._runtime import AsyncRuntime, Runtime, current_clock, read_clock
from .._runtime.context import limit_for, limits, situation
from .._runtime.stopping import Stopped, unless_stopped, watching
from .._telemetry import report
from .._timing.backoff import DEFAULT_BACKOFF
from .._timing.hints import is_spent_credit, read_hint, retry_after
from .._timing.replies import is_bare
from .._timing.scheduler import Cause, KnownWait, Reason, Scheduler
from . import exhaustion
from .plan import Plan

TimeLimit: TypeAlias = Literal["attempt_timeout", "total_timeout", "deadline"]

_EXPLANATIONS: dict[Reason, str] = {
    "attempts": "no attempts are left",
    "backoff": "the backoff schedule ran out",
    "total_timeout": "total_timeout leaves no time for another",
    "deadline": "the deadline leaves no time for another",
    "max_retry_after": "the server asked for a wait above max_retry_after",
    "budget": "the retry budget is spent",
    "exhausted": "an inner policy had already given up",
    "stop": "its stop event was set",
    "breaker": "the circuit breaker is open",
    "limiter": "the rate limiter refused a retry",
    "bulkhead": "the bulkhead is full",
    "pool": "the pool has no target to offer",
    "custom": "a guard refused a retry",
}


class Call(InnerCaller):
    # Most calls succeed at once, so these stay the class's until something happens.
    result: Any = None  # the latest that `until` refused
    is_final = False  # past `attempt.no_retry()`
    has_advanced = False  # in the latest attempt
    _cause: Cause
    _used = 0.0  # of `attempts`, since the latest progress
    _scheduler: Scheduler | None = None
    _price = 0.0  # paid to the budget for a retry still to come
    is_counted = False  # by the budget, as a call in progress

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        name: str | None,
        started: float,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] = MappingProxyType({}),
    ) -> None:
        self.rules = self.plan = plan
        self.name, self.started, self.is_async = name, started, runtime.is_async
        self.args, self.kwargs = args, kwargs
        self.runtime = runtime if plan.stop is None else watching(plan.stop, runtime)
        self.operation, self.lineup = plan.operation, plan.lineup
        self.deadline = started + plan.total_timeout
        self.number, self.has_waited = 1, False
        self._notes: dict[object, Any] = {}
        self.error: Exception | None = None  # the latest attempt's
        self.ambient = limits.get() and limit_for(runtime.is_async)
        self.is_plain = plan.is_plain and self.ambient is None

    # What guards ask.

    @property
    def notes(self) -> dict[object, Any]:
        return self._notes

    @property
    def may_retry(self) -> bool:  # type: ignore[override]
        return self.plan.most_attempts > 1 and bool(self.plan.on or self.plan.until)

    @property
    def max_retry_after(self) -> float:
        given = self.plan.max_retry_after
        return super().max_retry_after if given is UNSET else given

    def time_left(self) -> float:
        return self.seconds_left() if self.may_wait else 0.0

    # The deadline.

    def seconds_left(self) -> float:
        """Until the earlier of `total_timeout` and the deadline of the code that made the call."""
        own = self.deadline - read_clock() if self.deadline < math.inf else math.inf
        return own if self.ambient is None else min(own, self.ambient.time_left())

    def overall_limit(self) -> Literal["total_timeout", "deadline"]:
        is_own = self.ambient is None or self.deadline - read_clock() <= self.ambient.time_left()
        return "total_timeout" if is_own else "deadline"

    def timed_out(self, limit: TimeLimit) -> Exception:
        is_own = limit != "deadline"
        seconds = getattr(self.plan, limit) if is_own else read_clock() - self.started
        if report.listeners:
            report.emit(events.TimedOut(self.name, self.number, limit, seconds))
        kind = AttemptTimeoutError if limit == "attempt_timeout" else TotalTimeoutError
        cause = f"{limit}={seconds:g}" if is_own else "the deadline"
        return kind(f"attempt {self.number} was cut short by {cause}")

    # After a try.

    def admitted(self) -> None:
        """Hear that an attempt got past its guards. Asked only if there is a budget."""
        self._price = 0.0
        if not self.is_counted and self.plan.budget is not None:
            self.is_counted = True
            inner_of(self.plan.budget).count_call()

    def progress(self) -> None:
        self._used, self._scheduler, self.has_advanced = 0.0, None, True
        if (batch := situation().batch) is not None:
            batch.got_through()

    def succeed(self) -> None:
        if self.plan.budget is not None:
            self.is_counted = False
            inner_of(self.plan.budget).count_success(is_retry=self.number > 1)
        if self.has_waited and (batch := situation().batch) is not None:
            batch.got_through()
        if self.number > 1 and report.is_heard():
            elapsed = read_clock() - self.started
            report.emit(events.SucceededAfterRetries(self.name, self.number, elapsed))
        if report.call_observers:
            report.count_call(self.name, "success", self.started)

    def decide(self, outcome: InnerOutcome, serial: int) -> Exception | None:
        """Return None to retry, or the error to raise. `serial` is that of the failed try."""
        error = outcome.error
        assert error is not None
        is_asked = isinstance(error, (TryAgain, ExceptionGroup)) and matches((TryAgain,), error)
        if not (is_asked or self.accepts(error, fails_over=outcome.fails_over)):
            return self.pass_on(error)
        self.error = error
        is_mute = is_bare(error)  # most errors carry nothing, and need not be searched
        if self.is_final:
            return self.give_up("attempts", self.number) if is_asked else self.pass_on(error)
        if not self.plan.retry_exhausted and exhaustion.is_within(error, serial):
            return self.give_up("exhausted", self.number)
        if is_asked:
            hint = read_hint(attrgetter("after"), error)
        else:
            hint = None if is_mute and self.plan.retry_after is retry_after else outcome.hint
        reason = self._schedule(outcome, error, hint)
        return None if reason is None else self.give_up(reason, self.number)

    def accepts(self, error: Exception, *, fails_over: bool = False) -> bool:
        """Whether `error` is one to retry, if attempts and time are left."""
        if isinstance(error, (ExceptionGroup, RejectedError, MisuseError)):
            for leaf in leaves(error):
                is_own = isinstance(leaf, RejectedError) and self.lineup and self.lineup.owns(leaf)
                if is_own or isinstance(leaf, MisuseError):
                    return False
        # Credit is spent for good at one target, but another may have some.
        if matches(self.plan.on, error) or (fails_over and is_spent_credit(error)):
            return self.operation.may_repeat(error)
        if isinstance(error, AttemptTimeoutError) and not hasattr(error, "__notes__"):
            error.add_note(
                "Not retried, as the call may have taken effect. "
                "If it is safe to repeat, add TimeoutError to `on`."
            )
        return False

    def _schedule(
        self, outcome: InnerOutcome, error: Exception, hint: float | None
    ) -> Reason | None:
        """Plan the retry, or return why there is none."""
        plan, now = self.plan, read_clock()
        if plan.stop is not None and plan.stop.is_set():
            return "stop"
        weight = 1.0
        if plan.attempts is UNSET:
            weight = outcome.weight * self.operation.weight(error)
        self._used += weight
        if (scheduler := self._scheduler) is None:
            scheduler = self._scheduler = Scheduler(plan.backoff, plan.most_attempts, self.deadline)
        is_extra = 0 < weight < 1 and "limiter" in outcome.failed_at
        if is_extra and plan.backoff is DEFAULT_BACKOFF and self.number % plan.most_attempts == 0:
            scheduler.rewind()  # or one unlucky call would outlast the rest of its batch
        if hint is not None:
            scheduler.max_hint = self.max_retry_after
        if self.ambient is not None:
            scheduler.deadline = now + self.seconds_left()
        waits = () if self.lineup is None else self._known_waits(outcome, hint)
        # A guard that does not count the failure also sets the pace of the retry.
        is_prompt = outcome.fails_over or not outcome.weight
        decision = scheduler.decide(now, self._used, hint, waits, skip_backoff=is_prompt)
        if isinstance(decision, str):
            return self.overall_limit() if decision == "total_timeout" else decision
        self._delay, self._cause = decision
        budget = None if plan.budget is None else inner_of(plan.budget)
        if budget and not self.operation.is_local(error) and budget.charges(self, outcome):
            if (grant := budget.try_spend(self)) is None:
                return "budget"
            self._price = grant.price
            if grant.is_deferred and (wait := scheduler.deferral(now)) > self._delay:
                self._delay, self._cause = wait, "budget"
        self._due = now + self._delay
        return None

    def _known_waits(self, outcome: InnerOutcome, hint: float | None) -> list[KnownWait]:
        is_paced = hint and "limiter" in outcome.failed_at
        waits: list[KnownWait] = []
        for guard in self.lineup.guards if self.lineup is not None else ():
            wait = guard.ready_in(self)
            # A limiter that refuses everyone because of this hint stops before the hint is over.
            if wait and not (is_paced and guard.kind == "limiter" and wait == math.inf):
                waits.append((guard.kind, wait, max(0.0, guard.wait_left(self, 0.0))))
        return waits

    async def back_off(self) -> None:
        """Announce the retry that was planned, and sleep until it is due."""
        plan, reason = self.plan, None
        self.has_waited, self.has_advanced = True, False
        try:
            if plan.before_retry is not None or report.is_heard():
                await self._announce()
            if self.operation is not plan.operation:
                await self.operation.before_wait()
            if self.is_plain and not self._delay:
                await self.runtime.checkpoint()
            elif plan.stop is None:
                await self._sleep()
            else:
                await unless_stopped(plan.stop, self.runtime, self._sleep)
        except Stopped:
            reason = "stop"
        except BaseException as error:
            self.abandon()
            if isinstance(error, Exception):
                if error.__context__ is None and error not in related(self.error or error):
                    # Or the error that was to be retried would be lost.
                    BaseException.__setattr__(error, "__context__", self.error)
                report.count_call(self.name, "error", self.started)
            raise
        if reason or (not self.is_plain and self.seconds_left() <= 0):
            raise self.give_up(cast(Reason, reason or self.overall_limit()), self.number)
        if self.route is not None and plan.lineup is not None:  # a reply may have named its quota
            self.lineup = plan.lineup.for_route(self)
        self.number += 1

    async def _sleep(self) -> None:
        clock, batch = current_clock(), situation().batch
        if batch is not None:
            batch.begin_wait(self._cause, self.name)
        try:
            await self.runtime.sleep_until(clock, self._due)
        finally:
            if batch is not None:
                batch.end_wait()

    async def _announce(self) -> None:
        # Not in `back_off`: trio's timer can keep that frame, and so the error, beyond the call.
        assert self.error is not None
        details = self._delay, self._cause, self.error, self.result, self.args, self.kwargs
        event = events.RetryScheduled(self.name, self.number, *details)
        report.emit(event)
        if (hook := self.plan.before_retry) is None:
            return
        outcome = hook(event)
        if not self.is_async:
            refuse_awaitable(hook, outcome)
        elif inspect.isawaitable(outcome):
            with cast(AsyncRuntime, self.runtime).cancel_after(self.seconds_left()):
                await outcome

    # Ending without a success.

    def abandon(self) -> None:
        """Tell the budget that the call is over, and refund a retry that will not be made."""
        if self.plan.budget is not None:
            if self._price:
                inner_of(self.plan.budget).refund(self._price)
            if self.is_counted:
                inner_of(self.plan.budget).count_end()
        self._price, self.is_counted = 0.0, False

    def pass_on(self, error: Exception) -> Exception:
        """Return an error that is not one to retry."""
        report.count_call(self.name, "error", self.started)
        return error

    def give_up(self, reason: Reason, attempts: int) -> Exception:
        """Return the error to raise: the latest attempt's own, with a note."""
        self.abandon()
        error = cast(Exception, self.error)
        if matches((TryAgain,), error):
            error = GaveUpError(self.result, attempts)
        elapsed = read_clock() - self.started
        is_noted = reason == "exhausted" and GAVE_UP in str(getattr(error, "__notes__", ""))
        if not (self.is_final or is_noted):
            detail = f" after {plural(attempts, 'attempt')} in {elapsed:.3g} s: "
            origin = exhaustion.origin(is_inner=self.plan.retry_exhausted)
            leave_note(error, GAVE_UP, detail + _EXPLANATIONS[reason], origin)
        if report.is_heard():
            report.emit(events.GaveUp(self.name, attempts, elapsed, reason, error))
        report.count_call(self.name, "gave_up", self.started)
        return error
