"""One attempt under a policy: its guards, its timeout, and what its outcome means.

Every form takes the same steps: `_try_begin` or else `_begin`; the call; `_succeed` or `_fail`;
and, if that asked for a retry, `_next`.
"""

import math
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from .. import events
from .._errors import (
    AttemptTimeoutError,
    MisuseError,
    RejectedError,
    TotalTimeoutError,
    TryAgain,
)
from .._guards.base import (
    FAILURE,
    NEUTRAL,
    SUCCESS,
    OutOfTime,
    Pending,
    Ticket,
    before_refusing,
    exit_all,
)
from .._match import leaves, matches
from .._runtime import AsyncRuntime, Runtime, read_clock, run_blocking
from .._telemetry import report
from .hooks import NO_HOOKS, Hooks
from .plan import Plan
from .retries import Retries

if TYPE_CHECKING:
    from anyio import CancelScope

NEW, RUNNING, FINISHED, RETRYING = range(4)
_INF = math.inf


class Attempt:
    """One pass of a retry loop. Enter it once, with `async with` or `with`.

    Attributes:
        number: Which attempt this is, from 1.
        last_error: What the attempt before it raised.
    """

    __slots__ = (
        "_began",
        "_hooks",
        "_mark",
        "_name",
        "_plan",
        "_retries",
        "_runtime",
        "_scope",
        "_stage",
        "_started",
        "_tickets",
        "last_error",
        "number",
    )

    _began: float  # when this attempt got past its guards; set only if it has a `_scope`
    _mark: Any

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        name: str | None,
        started: float,
        hooks: Hooks = NO_HOOKS,
    ) -> None:
        self._plan = plan
        self._runtime = runtime
        self._name = name
        self._started = started  # when the first attempt did
        self._hooks = hooks
        self._stage = NEW
        self._tickets: list[Ticket] = []
        self._scope: CancelScope | None = None
        self._retries: Retries | None = None
        self.number = 1
        self.last_error: Exception | None = None

    @property
    def time_left(self) -> float | None:
        """The seconds that this attempt has left, or `None` if it has no limit."""
        plan, now = self._plan, read_clock()
        began = now if self._scope is None else self._began
        left = min(began + plan.attempt_timeout, self._started + plan.total_timeout) - now
        return None if left == _INF else max(0.0, left)

    def __repr__(self) -> str:
        name = "" if self._name is None else f" of {self._name!r}"
        return f"<Attempt {self.number}{name}>"

    # Beginning.

    def _try_begin(self) -> bool:
        if self._stage != NEW:
            raise RuntimeError(
                "an attempt can be entered only once: go round the loop to get the next"
            )
        self._stage = RUNNING
        plan = self._plan
        if plan.is_plain:
            self._mark = self._runtime.mark()
            return True
        try:
            if not plan.try_admit(self._tickets, self._runtime):
                return False
            self._start()
        except BaseException:
            self._stage = FINISHED
            plan.withdraw(self._tickets)
            raise
        return True

    async def _begin(self) -> None:
        plan, retries = self._plan, self._retries
        self._stage = FINISHED  # unless it is admitted
        try:
            patience = self._started + plan.total_timeout - read_clock()
            try:
                await plan.admit(self._tickets, self._runtime, patience)
            except RejectedError as rejection:
                await before_refusing(self._runtime, rejection)
                raise
        except RejectedError as rejection:
            if retries is None:
                report.count_call(self._name, "rejected")
                raise
            reason = rejection._kind
        except OutOfTime:
            raise self._give_up_in_queue()  # noqa: B904
        except BaseException:
            if retries is not None:
                retries.refund()
            raise
        else:
            self._stage = RUNNING
            return self._start()
        raise retries.give_up(reason)  # out here, the error keeps its own context

    def _start(self) -> None:
        plan, runtime = self._plan, self._runtime
        if plan.budget is not None:
            if self._retries is None:
                plan.budget._count_call()
            else:
                self._retries.paid = False
        self._mark = runtime.mark()
        if (plan.attempt_timeout < _INF or plan.total_timeout < _INF) and runtime.is_async:
            self._began = now = read_clock()
            seconds = min(plan.attempt_timeout, self._started + plan.total_timeout - now)
            self._scope = cast(AsyncRuntime, runtime).cancel_after(seconds)
            self._scope.__enter__()

    # Ending.

    def _release(self) -> Pending:
        """The first half of success: the call returned, whatever `until` makes of its result."""
        self._stage = FINISHED
        try:
            if self._scope is not None:
                self._scope.__exit__(None, None, None)
        finally:
            pending = exit_all(self._plan.guards, self._tickets, SUCCESS) if self._tickets else None
        return pending

    def _succeed(self) -> None:
        if self._retries is not None:
            self._retries.succeeded()
        if report.call_observers:
            report.count_call(self._name, "success")

    async def _fail(self, raised: BaseException) -> bool:
        """Return True to retry, or False to let `raised` go on. May raise another in its place."""
        self._stage = FINISHED
        plan, tickets, error = self._plan, self._tickets, raised
        try:
            if self._scope is not None:
                error = self._leave_scope(self._scope, raised)
            if not isinstance(error, Exception) or self._runtime.is_interrupted(error, self._mark):
                retry = False
            elif isinstance(error, TotalTimeoutError) and error is not raised:
                if tickets and plan.breaker and self._had_half_the_time():
                    verdicts = [NEUTRAL] * (len(tickets) - 1) + [FAILURE]
                    if pending := exit_all(plan.guards, tickets, verdicts):
                        await pending
                raise self._give_up_on_timeout(error, self.number)
            else:
                paced = False
                if tickets and not self._hooks.is_local(error):
                    paced = await plan.release(tickets, error)
                retry = self._is_retryable(error) and self._schedule(error, paced=paced)
            if not retry and error is not raised:
                raise error
            return retry
        finally:
            del error  # if raised, it holds this frame: a cycle that would keep the caller's too
            if tickets and (pending := exit_all(plan.guards, tickets, NEUTRAL)):
                await pending

    def _leave_scope(self, scope: "CancelScope", raised: BaseException) -> BaseException:
        """Close the timeout's scope, and return the error that the attempt really ended with."""
        error = raised
        try:
            scope.__exit__(type(raised), raised, raised.__traceback__)
        except BaseException as rest:  # of a group, without this scope's cancellations
            return rest
        runtime = cast(AsyncRuntime, self._runtime)
        # Cleanup may have turned the timeout's cancellation into an error of its own.
        disguised = (
            scope.cancel_called
            and isinstance(raised, Exception)
            and not isinstance(raised, TimeoutError)
            and runtime.stems_from_cancellation(raised)
            and not runtime.is_interrupted(raised, self._mark)
        )
        if scope.cancelled_caught or disguised:
            plan = self._plan
            own_limit = self._began + plan.attempt_timeout < self._started + plan.total_timeout
            error = self._timed_out("attempt_timeout" if own_limit else "total_timeout")
            error.__cause__ = raised
        return error

    def _timed_out(self, limit: Literal["attempt_timeout", "total_timeout"]) -> Exception:
        seconds = getattr(self._plan, limit)
        if report.listeners:
            report.emit(events.TimedOut(self._name, self.number, limit, seconds))
        kind = AttemptTimeoutError if limit == "attempt_timeout" else TotalTimeoutError
        return kind(f"attempt {self.number} was cut short by {limit}={seconds:g}")

    def _had_half_the_time(self) -> bool:
        """Whether it is fair to blame the dependency for a `total_timeout`."""
        return self._began - self._started <= self._plan.total_timeout / 2

    def _is_retryable(self, error: Exception) -> bool:
        plan = self._plan
        if matches((TryAgain,), error):
            return True
        if isinstance(error, ExceptionGroup | RejectedError | MisuseError) and any(
            isinstance(leaf, MisuseError) or (isinstance(leaf, RejectedError) and plan.owns(leaf))
            for leaf in leaves(error)
        ):
            pass
        elif matches(plan.on, error):
            if self._hooks.may_retry(error):
                return True
        elif isinstance(error, AttemptTimeoutError) and not hasattr(error, "__notes__"):
            error.add_note(
                "Not retried, as the call may have taken effect. "
                "If it is safe to repeat, add TimeoutError to `on`."
            )
        report.count_call(self._name, "error")
        return False

    def _get_retries(self) -> Retries:
        if self._retries is None:
            self._retries = Retries(self._plan, self._name, self._started)
        return self._retries

    def _schedule(self, error: Exception, *, paced: bool = False, result: Any = None) -> bool:
        """Return whether a retry follows. Running out on `TryAgain` raises `GaveUpError`."""
        retries = self._get_retries()
        retries.result = result
        reason = retries.schedule(self.number, error, paced=paced)
        if reason is None:
            self._stage = RETRYING
            return True
        if (final := retries.give_up(reason)) is error:
            return False
        try:
            raise final
        finally:
            del final  # as in `_fail`

    def _give_up_in_queue(self) -> Exception:
        timeout = self._timed_out("total_timeout")
        timeout.__cause__, timeout.__suppress_context__ = self.last_error, True
        return self._give_up_on_timeout(timeout, self.number - 1)

    def _give_up_on_timeout(self, error: Exception, attempts: int) -> Exception:
        retries = self._get_retries()
        retries.attempts, retries.error = attempts, error
        return retries.give_up("total_timeout")

    async def _next(self) -> "Attempt":
        """Wait out the backoff, and return the attempt that follows."""
        retries = self._get_retries()
        self._stage = FINISHED
        self.last_error = None  # or a kept attempt would keep an older error, and its frames
        await retries.wait(self._runtime)
        following = Attempt(self._plan, self._runtime, self._name, self._started, self._hooks)
        following._retries = retries
        following.number = self.number + 1
        following.last_error = retries.error
        return following

    def _forget_errors(self) -> None:
        """End a call. Its errors' frames hold its attempts, a cycle that would keep them."""
        if self._retries is not None:
            del self._retries.error
        self.last_error = self._retries = None

    # The shells of the loop form.

    async def __aenter__(self) -> Self:
        if not self._runtime.is_async:
            self._stage = FINISHED
            raise TypeError("`async with attempt:` needs `async for`; in a `for` loop, use `with`")
        if not self._try_begin():
            await self._begin()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None:
            return await self._fail(error)
        if pending := self._release():
            await pending
        self._succeed()
        return False

    def __enter__(self) -> Self:
        plan = self._plan
        if plan.guards and self._runtime.is_async:
            self._begin_without_awaiting()
        elif not self._try_begin():
            run_blocking(self._begin())
        return self

    def _begin_without_awaiting(self) -> None:
        plan, runtime = self._plan, self._runtime
        breaker = plan.breaker
        if plan.guards != (breaker,) or not breaker or breaker._max_wait or breaker._is_remote:
            self._stage = FINISHED
            raise TypeError("this policy has a guard that may wait: use `async with attempt:`")
        if not self._try_begin():
            self._runtime = _NoCheckpoints(cast(AsyncRuntime, runtime))
            try:
                run_blocking(self._begin())
            finally:
                self._runtime = runtime

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is not None:
            return run_blocking(self._fail(error))
        if pending := self._release():
            run_blocking(pending)
        self._succeed()
        return False


class _NoCheckpoints(Runtime):
    """For a plain `with` in the async loop, which has made a rejection's checkpoint in advance."""

    is_async = True

    def __init__(self, runtime: AsyncRuntime) -> None:
        self.task, self.mark = runtime.task, runtime.mark
        self.cancel_after = runtime.cancel_after
