"""One try of a call: an attempt, or a hedged copy of one.

Every form takes the same steps: `try_enter` or else `enter`; `start`; the user's code; `succeed` or
`fail`; and, if that asked for a retry, `Call.back_off`.
"""

import functools
from contextvars import Token
from typing import Any, cast

from .._errors import OutOfTime, RejectedError, TotalTimeoutError, TryAgain
from .._guards.protocol import NEUTRAL, SUCCESS, TIMER_ERROR, UNUSED, InnerOutcome, Pending
from .._guards.shells import report_rejection
from .._runtime import read_clock
from .._runtime.stopping import Stopped, unless_stopped
from .._telemetry import report
from .._timing import hints
from .._timing.scheduler import Reason
from .admission import NO_GUARDS, Admission
from .call import Call
from .commits import Commits, note_failure, precedes
from .exhaustion import Link, first_running, forget_ended, running, serials
from .timer import Timer


class Try:
    # Few tries need these, so they stay the class's until they are set.
    outcome: InnerOutcome | None = None  # once its guards have heard of its failure
    commits: Commits | None = None
    view: Any = None  # the loop's `Attempt`, while it runs
    lease: Any = None  # the pool's ticket, which names the target
    copy = 0
    serial = 0  # negative if the code inside cannot see this try
    began = 0.0  # set only if it has guards
    baseline: Any = None
    is_traced = True
    is_checked = False  # whether it has just waited for its breaker

    def __init__(self, call: Call, tickets: list[Any] | None = None) -> None:
        self.call, self.number, self.last_error = call, call.number, call.error
        self.admission = None if call.lineup is None else Admission(call.lineup, call, tickets)
        self.timer: Timer | None = None
        self._token: Token[Any] | None = None
        self._link: Link | None = None
        self._span_ends: list[report.SpanEnd] | None = None

    @property
    def is_running(self) -> bool:
        return self._token is not None

    @property
    def outer(self) -> "Try | None":
        """The innermost try around this one that still runs."""
        return self._link and first_running(self._link[1])  # type: ignore[return-value]

    def time_left(self) -> float:
        if self.timer is not None:
            return self.timer.time_left()
        if self.copy and (first := self.outer) is not None:  # whose timer the copies share
            return first.time_left()
        return min(self.call.plan.attempt_timeout, self.call.seconds_left())

    # Passing the guards.

    def try_enter(self) -> bool:
        call = self.call
        if call.is_plain:
            return True
        if call.ambient is not None and call.seconds_left() <= 0:
            return False
        if self.admission is not None and not self.admission.try_enter():
            return False
        if call.plan.budget is not None:
            call.admitted()
        return True

    async def enter(self) -> None:
        call = self.call
        try:
            await self._wait_at_guards()
        except RejectedError as rejection:
            guards = call.lineup.guards if call.lineup else ()
            guard = next((each for each in guards if each.owns(rejection)), guards[0])
            await self._report(guard, rejection)
            if call.error is None:
                report.count_call(call.name, "rejected", call.started)
                raise
            reason: Reason = guard.kind
        except Stopped:
            if call.error is None:
                report.count_call(call.name, "rejected", call.started)
                raise RejectedError(call.name) from None
            reason = "stop"
        except OutOfTime:
            await call.runtime.checkpoint()
            reason = call.overall_limit()
            timeout = call.timed_out(reason)
            timeout.__cause__, timeout.__suppress_context__ = call.error, True
            call.error = timeout
            del timeout  # or the error would keep this frame, and the frame the error
        except BaseException:
            call.abandon()
            raise
        else:
            return call.admitted()
        raise call.give_up(reason, self.number - 1)  # out here, the error keeps its own context

    async def _report(self, guard: Any, rejection: RejectedError) -> None:
        try:
            await report_rejection(self.call, guard, rejection)
        except BaseException:
            self.call.abandon()
            raise

    async def _wait_at_guards(self) -> None:
        call, admission = self.call, self.admission
        try:
            if call.ambient is not None and call.seconds_left() <= 0:
                raise OutOfTime
            if admission is None:
                return
            call.has_waited = True
            enter = functools.partial(admission.enter, is_checked=self.is_checked)
            if call.plan.stop is None:
                return await enter()
            if call.plan.stop.is_set():  # a tight loop's turn to yield is no wait
                await call.runtime.checkpoint()
                if admission.try_enter():
                    return
            await unless_stopped(call.plan.stop, call.runtime, enter)
        except BaseException:  # `try_enter` may have passed some of the guards
            if admission is not None and (pending := admission.release(UNUSED)):
                await pending
            raise

    # Running.

    def start(self, is_scoped: bool = True) -> None:
        """Just before the user's code. Unless `is_scoped`, it gets no timer and no context."""
        call = self.call
        self.baseline = call.runtime.baseline()
        if is_scoped:
            outer = running.get()
            if (link := self._link) is None:
                self._link = link = [self, outer]
            else:  # a stream starts again for each item, and its source has kept the context
                link[:] = self, outer
            if outer is not None:
                forget_ended(link)
            self._token = running.set(link)
            if report.tracers and self.is_traced:
                self._span_ends = report.begin_spans(call.name, self.number, self.copy)
        if call.is_plain:
            return
        if self.admission is not None:
            self.began = read_clock()
            if self.admission.lineup.has_pool:
                self.lease = self.admission.ticket_of("pool")
        if not call.plan.retry_exhausted:
            self.serial = next(serials) if is_scoped else -next(serials)
        if (call.plan.is_timed or call.ambient is not None) and is_scoped and not self.copy:
            self.timer = Timer(call)

    def resume(self, baseline: Any) -> None:
        """In place of `start`, for a first attempt that a form began by itself."""
        self.baseline, self.began, self.call.ambient = baseline, self.call.started, None
        self.call.is_counted = True

    def stop(self, error: BaseException | None = None) -> None:
        """Undo `start`. On an error, the timer must have been stopped."""
        self.view = None
        if (token := self._token) is not None:
            self._token = self._link[0] = None  # type: ignore[index]
            try:  # noqa: SIM105
                running.reset(token)
            except ValueError:  # the block ended in another task, and is skipped in its own
                pass
        if self._span_ends:
            report.end_spans(self._span_ends, error)
        if (timer := self.timer) is not None:
            self.timer = None
            if error is None:
                timer.stop()

    # Ending.

    def succeed(self, result: object = None) -> Pending:
        """The call returned, whatever `until` makes of its result."""
        admission, is_timed = self.admission, self.timer is not None
        if admission is None:
            return self.stop()  # type: ignore[func-returns-value]
        try:
            self.stop()
        finally:
            if is_timed or self.number > 1 or admission.lineup.reads_result:
                outcome = InnerOutcome(self.call)
                outcome.result, outcome.elapsed = result, read_clock() - self.began
                pending = admission.release(SUCCESS, outcome)
            else:
                pending = admission.release(SUCCESS)
        return pending

    def is_accepted(self, result: Any) -> bool:
        """Finish a call that returned `result`, or plan its retry if `until` refuses that."""
        call, plan = self.call, self.call.plan
        if plan.until is None or not call.operation.may_poll or plan.until(result):
            call.succeed()
            return True
        # A reader of the user's was written for errors.
        is_default = plan.retry_after is hints.retry_after
        again = TryAgain(hints.retry_after(result) if is_default else None)
        # The call may have swallowed a cancellation. A scope's comes again in the backoff.
        call.runtime.is_interrupted(again, self.baseline)
        call.result = result
        if (final := call.decide(InnerOutcome(call, again), self.serial)) is None:
            return False
        if call.is_final:
            note_failure(self, final)
        try:
            raise final
        finally:
            del final  # as in `fail`

    async def release(self, error: Exception) -> InnerOutcome:
        """Tell the guards of a failure, unless a hedge already has."""
        call, admission = self.call, self.admission
        if self.outcome is not None and self.outcome.error is error:
            return self.outcome
        outcome = InnerOutcome(call, error)
        if admission is not None:
            outcome.elapsed = read_clock() - self.began
            outcome.spent_before = self.began - call.started
            outcome.is_cut_short = (
                isinstance(error, TotalTimeoutError) or call.seconds_left() <= TIMER_ERROR
            )
            if not call.operation.is_local(error):
                await admission.fail(outcome)
            elif pending := admission.release(NEUTRAL):
                await pending
        return outcome

    async def fail(self, raised: BaseException) -> bool:
        """Return True to retry, or False to let `raised` go on. May raise another in its place."""
        call = self.call
        error: BaseException | None = raised
        timeout, is_scoped = None, self._token is not None
        try:
            try:
                if (timer := self.timer) is not None:
                    error, is_timed_out = timer.stop_on(raised, self.baseline)
                    if is_timed_out:
                        timeout = call.timed_out(timer.which())
                        timeout.__cause__ = raised
            finally:
                self.stop(timeout or raised)
            call.result = None
            call.is_final = call.is_final or precedes(self, raised, is_scoped)
            if timeout is not None:
                error = await self._time_out(timeout, cast("Exception | None", error))
            elif isinstance(error, Exception) and not call.runtime.is_interrupted(
                error, self.baseline
            ):
                if self.admission is None:
                    error = call.decide(InnerOutcome(call, error), self.serial)
                else:
                    error = call.decide(await self.release(error), self.serial)
            elif call.ambient is not None and call.ambient.time_left() <= TIMER_ERROR:
                # An outer policy's timer was quicker than this one's, for the same deadline.
                await self.release(TotalTimeoutError())
            if error is not None and error is not raised:
                raise error
            return error is None
        finally:
            if error is not None:
                call.abandon()
            if call.is_final:  # also on a cancellation, which an outer timeout may retry
                note_failure(self, raised if error is None else error)
            # If raised, they hold this frame: a cycle that would keep the caller's too.
            error = timeout = self.outcome = None
            if self.admission is not None and (pending := self.admission.release(NEUTRAL)):
                await pending

    async def _time_out(self, timeout: Exception, disguise: Exception | None) -> Exception | None:
        """`disguise` is what the user's code made of the cancellation, such as "commit unknown"."""
        call = self.call
        outcome = await self.release(timeout)
        if disguise is not None and not (isinstance(disguise, TryAgain) or call.accepts(disguise)):
            return call.pass_on(disguise)
        if not isinstance(timeout, TotalTimeoutError):
            return call.decide(outcome, self.serial)
        call.error = timeout
        return call.give_up(call.overall_limit(), self.number)

    async def hand_over(self, result: Any) -> None:
        """Let a result that outlasts its call keep the guards."""
        operation = self.call.operation
        if operation.outlasts(result):
            admission = self.admission or Admission(NO_GUARDS, self.call)
            try:
                await admission.answered()
            except BaseException:
                await operation.discard(result)
                raise
            operation.keep(result, admission.detach())
