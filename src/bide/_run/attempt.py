"""The public view of a try, and the loop that hands them out."""

import contextlib
import math
import sys
import warnings
from types import FrameType
from typing import Any, Self, cast

from .._errors import MisuseError, OutOfTime, RejectedError
from .._runtime import (
    BLOCKING,
    AsyncRuntime,
    Runtime,
    async_runtime,
    cancel_requests,
    is_task_cancelled,
    read_clock,
    run_blocking,
)
from .._runtime.context import limits
from .._runtime.frames import EXIT_STACKS, GENERATOR, block_yields
from .._runtime.stopping import Stopped, unless_stopped
from .._telemetry import report
from . import commits
from .call import Call
from .exhaustion import running
from .plan import Plan
from .trial import Try

_NEW, _ENTERED, _FINISHED, _RETRYING = range(4)


class Attempt:
    """One pass of a retry loop. Enter it once, with `async with` or `with`.

    In a decorated or called function, `bide.current_attempt()` gives it.
    """

    # The first attempt of a plain policy makes its `Try` only if it fails or is asked about.
    __slots__ = ("_baseline", "_made", "_plan", "_runtime", "_stage", "_started")
    _baseline: Any

    def __init__(self, made: Try | None, plan: Plan, runtime: Runtime) -> None:
        self._plan, self._runtime, self._made = plan, runtime, made
        self._started, self._stage = read_clock(), _NEW
        if made is None and not plan.is_plain:
            self._made = self._try

    @property
    def _try(self) -> Try:
        if self._made is None:
            self._made = Try(Call(self._plan, self._runtime, self._plan.name, self._started))
            if self._stage != _NEW:
                self._made.resume(self._baseline)
        return self._made

    @property
    def number(self) -> int:
        """Which attempt this is, from 1."""
        return self._try.number

    @property
    def last_error(self) -> Exception | None:
        """What the attempt before it raised."""
        return self._try.last_error

    @property
    def time_left(self) -> float | None:
        """The seconds that this attempt has left, or `None` if it has no limit."""
        left = self._try.time_left()
        return None if left == math.inf else max(0.0, left)

    @property
    def target(self) -> Any:
        """The target that the policy's pool chose for this attempt."""
        admission = self._try.admission
        if admission is None or not admission.lineup.has_pool:
            raise AttributeError("an attempt has a target only if its policy has a `pool`")
        if (lease := self._try.lease) is None:
            raise AttributeError("the target is chosen on entry: read it in `async with attempt:`")
        return lease.target

    def progress(self) -> None:
        """Say that work advanced: the count of attempts and the backoff start again."""
        self._try.call.progress()

    def no_retry(self) -> None:
        """Mark a point of no return, such as a commit: whatever happens next is not retried."""
        commits.begin(self._try)

    def observe(self, response_or_headers: object) -> None:
        """Tell the policy's adaptive limiter what a reply said about the quota."""
        if self._try.admission is not None:
            self._try.admission.observe(response_or_headers)

    def __repr__(self) -> str:
        name = self._try.call.name
        return f"<Attempt {self.number}{'' if name is None else f' of {name!r}'}>"

    def _is_alone(self) -> bool:
        """Whether it can be entered with no `Try`: there is no deadline, and no try around it."""
        return self._stage == _NEW and limits.get() is running.get() and not report.tracers

    def _claim(self, inner: Try, frame: FrameType) -> bool:
        """Return whether the block that `frame` enters may have a timer and a context."""
        if self._stage != _NEW:
            raise RuntimeError(
                "an attempt can be entered only once: go round the loop to get the next"
            )
        self._stage = _FINISHED  # unless it is admitted
        call, code = inner.call, frame.f_code
        # A deadline may have been set inside the loop, around this attempt.
        if (ambient := limits.get()) is not None and not ambient.has_fired():
            call.ambient, call.is_plain = ambient, False
        if not ((code.co_flags & GENERATOR or code.co_name in EXIT_STACKS) and block_yields(frame)):
            return True
        if call.plan.is_timed and call.is_async:
            raise MisuseError(
                "a timeout around `yield` would cancel the generator's consumer: fetch inside the "
                "attempt and yield outside it, or use `policy.stream`"
            )
        return False

    async def __aenter__(self) -> Self:
        if self._made is None and self._runtime.is_async and self._is_alone():
            self._stage, self._baseline = _ENTERED, cancel_requests()
            return self
        is_scoped = self._claim(inner := self._try, sys._getframe(1))
        if not inner.call.is_async:
            raise TypeError("`async with attempt:` needs `async for`; in a `for` loop, use `with`")
        if not inner.try_enter():
            await inner.enter()
        self._stage, inner.view = _ENTERED, self
        inner.start(is_scoped)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._made is None and error is None and not report.call_observers:
            self._stage = _FINISHED
            return False
        inner, self._stage = self._try, _FINISHED
        if error is None:
            if pending := inner.succeed():
                await pending
            inner.call.succeed()
        elif await inner.fail(error):
            self._stage = _RETRYING
        return self._stage == _RETRYING

    def __enter__(self) -> Self:
        if self._made is None and self._is_alone():
            self._stage, self._baseline = _ENTERED, self._runtime.baseline()
            return self
        is_scoped = self._claim(inner := self._try, sys._getframe(1))
        if inner.call.is_async:
            _enter_without_awaiting(inner)
        elif not inner.try_enter():
            run_blocking(inner.enter())
        self._stage, inner.view = _ENTERED, self
        inner.start(is_scoped)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._made is None and error is None and not report.call_observers:
            self._stage = _FINISHED
            return False
        inner, self._stage = self._try, _FINISHED
        if error is None:
            if pending := inner.succeed():
                run_blocking(pending)
            inner.call.succeed()
        elif run_blocking(inner.fail(error)):
            self._stage = _RETRYING
        return self._stage == _RETRYING


def view_of(current: Try) -> Attempt:
    """The public view of a try that is running."""
    if (view := current.view) is None:
        view = Attempt(current, current.call.plan, current.call.runtime)
        view._stage = _ENTERED
    return view  # type: ignore[no-any-return]


def entered_in(frame: FrameType) -> Attempt | None:
    """The innermost attempt that a loop in `frame` has entered, as its variables show."""
    code = frame.f_code  # one that it was handed is that of a loop further out
    handed = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
    variables = list(frame.f_locals.items())
    attempts = [each for name, each in variables if type(each) is Attempt and name not in handed]
    entered = [each for each in reversed(attempts) if each._stage == _ENTERED]
    return max(entered, key=lambda attempt: attempt._started, default=None)


def _suits_plain_with(call: Call) -> bool:
    """Whether the only guard is a breaker that the async loop can wait for in advance."""
    lineup = call.lineup
    return lineup is None or all(
        guard.kind == "breaker" and not (guard.max_wait or guard.is_remote)
        for guard in lineup.guards
    )


def _enter_without_awaiting(inner: Try) -> None:
    call, runtime = inner.call, inner.call.runtime
    if not _suits_plain_with(call):
        raise TypeError("this policy has a guard that may wait: use `async with attempt:`")
    if not inner.try_enter():
        call.runtime, call.may_wait = _NoCheckpoints(cast(AsyncRuntime, runtime)), False
        try:
            run_blocking(inner.enter())
        finally:
            call.runtime, call.may_wait = runtime, True


class _NoCheckpoints(Runtime):
    """For a plain `with` in the async loop, which has made a rejection's checkpoint in advance."""

    def __init__(self, runtime: AsyncRuntime) -> None:
        self.task, self.baseline = runtime.task, runtime.baseline


class AttemptLoop:
    """The iterator of one `for` or `async for` over a policy."""

    __slots__ = ("_attempt", "_plan", "_runtime")

    def __init__(self, plan: Plan, runtime: Runtime = BLOCKING) -> None:
        self._attempt: Attempt | None = None
        self._plan, self._runtime = plan, runtime
        if not plan.is_plain and (plan.until is not None or plan.hedge is not None):
            raise TypeError(
                "until and hedge need a function to call: use the decorator or `policy.call(fn)`; "
                "in a loop, `raise TryAgain` retries on a result"
            )

    async def _retry(self, attempt: Attempt) -> Attempt:
        """Wait out the backoff after `attempt`."""
        if attempt._stage != _RETRYING:
            problem = "never entered" if attempt._stage == _NEW else "not exited"
            raise RuntimeError(
                f"attempt {attempt.number} was {problem}: put the call in `async with attempt:` "
                "(in a blocking loop, `with attempt:`)"
            )
        # An attempt that the user keeps must not keep an older error, and its frames.
        failed, attempt._stage = attempt._try, _FINISHED
        failed.last_error = None
        await failed.call.back_off()
        return Attempt(Try(failed.call), self._plan, failed.call.runtime)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Attempt:
        if (attempt := self._attempt) is None:
            attempt = self._attempt = Attempt(None, self._plan, async_runtime())
        elif attempt._stage == _FINISHED:
            raise StopAsyncIteration
        else:
            attempt = self._attempt = await self._retry(attempt)
        if (inner := attempt._made) is not None and inner.admission is not None:
            breaker = inner.admission.lineup.breaker
            if breaker is not None and not breaker.is_passable() and _suits_plain_with(inner.call):
                await _wait_for_breaker(inner)
        return attempt

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Attempt:
        if (attempt := self._attempt) is None:
            attempt = self._attempt = Attempt(None, self._plan, self._runtime)
        elif attempt._stage == _FINISHED:
            raise StopIteration
        else:
            attempt = self._attempt = run_blocking(self._retry(attempt))
        return attempt

    def __del__(self) -> None:
        attempt = self._attempt
        if attempt is not None and attempt._stage == _RETRYING:
            call = attempt._try.call
            call.abandon()
            if not is_task_cancelled():
                warnings.warn(
                    f"a retry loop was left while {type(call.error).__name__} awaited its retry, "
                    "so that error is lost: put `break` or `return` inside the attempt's block",
                    RuntimeWarning,
                    stacklevel=2,
                )


async def _wait_for_breaker(inner: Try) -> None:
    """A plain `with` could neither wait, nor make the checkpoint of a rejection."""
    call = inner.call
    try:
        await call.runtime.checkpoint()
        with contextlib.suppress(RejectedError, OutOfTime, Stopped):  # entering will raise it
            if inner.admission is not None:
                check, stop = inner.admission.check, call.plan.stop
                await (check() if stop is None else unless_stopped(stop, call.runtime, check))
                inner.is_checked = True
    except BaseException:
        call.abandon()
        raise
