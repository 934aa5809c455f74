"""What a call knows once an attempt has failed: whether to go on, and the wait until it does."""

import inspect
import math
from operator import attrgetter
from typing import Any

from .. import events
from .._callables import refuse_awaitable
from .._errors import GaveUpError, TryAgain, note_giving_up, plural, related, was_given_up_on
from .._match import matches
from .._runtime import Runtime, current_clock
from .._telemetry import report
from .._timing.hints import read_hint
from .._timing.scheduler import Cause, Reason, Scheduler
from .plan import Plan

_EXPLANATIONS: dict[Reason, str] = {
    "attempts": "no attempts are left",
    "backoff": "the backoff schedule ran out",
    "total_timeout": "total_timeout leaves no time for another",
    "max_retry_after": "the server asked for a wait above max_retry_after",
    "budget": "the retry budget is spent",
    "exhausted": "an inner policy had already given up",
    "breaker": "the circuit breaker is open",
    "limiter": "the rate limiter refused a retry",
    "bulkhead": "the bulkhead is full",
}


class Retries:
    __slots__ = (
        "_cause",
        "_clock",
        "_deadline",
        "_delay",
        "_due",
        "_name",
        "_plan",
        "_scheduler",
        "_started",
        "attempts",
        "error",
        "paid",
        "result",
    )

    error: Exception  # the latest attempt's
    _cause: Cause

    def __init__(self, plan: Plan, name: str | None, started: float) -> None:
        self._plan = plan
        self._name = name
        self._clock = current_clock()
        self._started = started
        self._deadline = started + plan.total_timeout
        self._scheduler = Scheduler(
            plan.backoff, plan.attempts, self._deadline, plan.max_retry_after
        )
        self.attempts = 0
        self.result: Any = None  # the latest that `until` refused
        self.paid = False  # whether the budget has paid for a retry that is yet to be made

    def schedule(self, attempt: int, error: Exception, *, paced: bool) -> Reason | None:
        """Plan the retry after a failed attempt, or return why there is none.

        `paced` says that the error slowed a limiter, which makes the retry free of the budget.
        """
        plan = self._plan
        self.attempts, self.error = attempt, error
        if not plan.retry_exhausted and was_given_up_on(error):
            return "exhausted"
        reader = attrgetter("after") if matches((TryAgain,), error) else plan.retry_after
        hint = read_hint(reader, error)
        holds = [(guard._kind, guard._ready_in(), guard._max_wait) for guard in plan.guards]
        if paced and hint:
            # A limiter that refuses everyone because of this hint stops before the hint is over.
            holds = [hold for hold in holds if hold[:2] != ("limiter", math.inf)]
        now = self._clock()
        decision = self._scheduler.decide(now, attempt, hint, holds)
        if isinstance(decision, str):
            return decision
        if plan.budget is not None and not paced:
            self.paid = plan.budget._try_spend()
            if not self.paid:
                return "budget"
        self._delay, self._cause = decision
        self._due = now + self._delay
        return None

    async def wait(self, runtime: Runtime) -> None:
        """Announce the scheduled retry, and sleep until it is due."""
        try:
            if self._plan.before_retry is not None or report.is_heard():
                await self._announce(runtime)
            await runtime.sleep_until(self._clock, self._due)
        except BaseException as error:
            self.refund()
            if isinstance(error, Exception):
                if error.__context__ is None and error not in related(self.error):
                    # Or the error that was to be retried would be lost.
                    BaseException.__setattr__(error, "__context__", self.error)
                report.count_call(self._name, "error")
            raise
        if self._deadline < math.inf and self._clock() >= self._deadline:
            raise self.give_up("total_timeout")

    async def _announce(self, runtime: Any) -> None:
        # Not in `wait`: trio's timer can keep that frame, and so the error, beyond the call.
        event = events.RetryScheduled(
            self._name, self.attempts, self._delay, self._cause, self.error
        )
        report.emit(event)
        if (hook := self._plan.before_retry) is None:
            return
        outcome = hook(event)
        if not runtime.is_async:
            refuse_awaitable(hook, outcome)
        elif inspect.isawaitable(outcome):
            with runtime.cancel_after(self._deadline - self._clock()):
                await outcome

    def refund(self) -> None:
        if self.paid and self._plan.budget is not None:
            self.paid = False
            self._plan.budget._refund()

    def give_up(self, reason: Reason) -> Exception:
        """Return the error to raise: the latest attempt's own, with a note."""
        self.refund()
        error = self.error
        if matches((TryAgain,), error):
            error = GaveUpError(self.result, self.attempts)
        elapsed = self._clock() - self._started
        detail = f"after {plural(self.attempts, 'attempt')} in {elapsed:.3g} s"
        # The inner policy's note says more.
        note_giving_up(error, f"{detail}: {_EXPLANATIONS[reason]}", replace=reason != "exhausted")
        if report.is_heard():
            report.emit(events.GaveUp(self._name, self.attempts, elapsed, reason, error))
        report.count_call(self._name, "gave_up")
        return error

    def succeeded(self) -> None:
        if report.is_heard():
            elapsed = self._clock() - self._started
            report.emit(events.SucceededAfterRetries(self._name, self.attempts + 1, elapsed))
