"""The loop, call and decorator forms: thin shells that step an `Attempt`."""

import functools
import math
import sys
import warnings
from types import CoroutineType, GeneratorType
from typing import Any, Self

from .._callables import (
    AnyFunction,
    is_async,
    name_of,
    refuse_awaitable,
    refuse_generator,
    require_awaitable,
)
from .._errors import TryAgain
from .._guards.base import SUCCESS, Ticket, exit_all
from .._runtime import (
    BLOCKING,
    Runtime,
    async_runtime,
    is_task_cancelled,
    mark_and_time,
    read_clock,
    run_blocking,
)
from .._telemetry import report
from .attempt import FINISHED, NEW, RETRYING, Attempt
from .hooks import NO_HOOKS, Held, Hooks
from .plan import Plan
from .race import Race


def check_blocking(plan: Plan) -> None:
    if plan.attempt_timeout < math.inf:
        raise TypeError(
            "attempt_timeout cannot interrupt blocking code: use an async form, "
            "or drop it and give the call its own timeout (see attempt.time_left)"
        )
    if plan.hedge is not None:
        raise TypeError("hedge needs an async function: use `await policy.call(fn)`, or drop it")
    if plan.before_retry is not None and is_async(plan.before_retry):
        raise TypeError("an async before_retry needs an async form: make it a plain function")


class AttemptLoop:
    """The iterator of one `for` or `async for` over a policy."""

    __slots__ = ("_attempt", "_plan", "_policy")

    def __init__(self, policy: object, plan: Plan) -> None:
        self._attempt: Attempt | None = None
        self._policy = policy  # kept alive, so that a `Keyed` knows that it is in use
        self._plan = plan
        if plan.until is not None or plan.hedge is not None:
            raise TypeError(
                "until and hedge need a function to call: use the decorator or `policy.call(fn)`; "
                "in a loop, `raise TryAgain` retries on a result"
            )

    def _misuse(self, attempt: Attempt) -> RuntimeError:
        problem = "never entered" if attempt._stage == NEW else "not exited"
        return RuntimeError(
            f"attempt {attempt.number} was {problem}: put the call in `async with attempt:` "
            "(in a blocking loop, `with attempt:`)"
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Attempt:
        attempt = self._attempt
        if attempt is None:
            plan = self._plan
            attempt = self._attempt = Attempt(plan, async_runtime(), plan.name, read_clock())
            if plan.breaker is not None and not plan.breaker._is_passable():
                await attempt._runtime.checkpoint()  # a plain `with` could not, on rejection
        elif attempt._stage == FINISHED:
            raise StopAsyncIteration
        elif attempt._stage == RETRYING:
            attempt = self._attempt = await attempt._next()
        else:
            raise self._misuse(attempt)
        return attempt

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Attempt:
        attempt = self._attempt
        if attempt is None:
            attempt = self._attempt = first_attempt(self._plan, BLOCKING, self._plan.name)
        elif attempt._stage == FINISHED:
            raise StopIteration
        elif attempt._stage == RETRYING:
            attempt = self._attempt = run_blocking(attempt._next())
        else:
            raise self._misuse(attempt)
        return attempt

    def __del__(self) -> None:
        attempt = self._attempt
        if attempt is not None and attempt._stage == RETRYING and attempt._retries is not None:
            attempt._retries.refund()
            if is_task_cancelled():
                return
            warnings.warn(
                f"a retry loop was left while {type(attempt._retries.error).__name__} awaited its "
                "retry, so that error is lost: put `break` or `return` inside the attempt's block",
                RuntimeWarning,
                stacklevel=2,
            )


def _accepts(attempt: Attempt, result: Any) -> bool:
    """Finish a call that returned `result`, or schedule its retry if `until` refuses that."""
    until = attempt._plan.until
    if until is None or until(result):
        attempt._succeed()
        return True
    again = TryAgain()
    # The call may have swallowed a cancellation. A scope's comes again in the backoff.
    attempt._runtime.is_interrupted(again, attempt._mark)
    return not attempt._schedule(again, result=result)


def _hand_over(attempt: Attempt, result: Any) -> None:
    tickets = attempt._tickets.copy()
    if attempt._hooks.keep(result, Held(attempt._plan, tickets)):
        attempt._tickets.clear()


async def run(attempt: Attempt, fn: AnyFunction, args: Any, kwargs: Any) -> Any:
    """Call an async function until the policy is done, starting with `attempt`."""
    hooks = attempt._hooks
    hedge = attempt._plan.hedge if hooks.may_hedge else None
    try:
        while True:
            if attempt._stage == RETRYING:
                attempt = await attempt._next()
            if not attempt._try_begin():
                await attempt._begin()
            try:
                if hedge is None:
                    call = fn(*args, **kwargs)
                    if type(call) is not CoroutineType:
                        require_awaitable(fn, call)
                    result = await call
                else:
                    start = functools.partial(_start_copy, fn, args, kwargs)
                    result = await Race(attempt, hedge, start).run()
                if hooks.may_keep:
                    _hand_over(attempt, result)
            except BaseException as error:
                if await attempt._fail(error):
                    continue
                raise
            accepted = False
            try:
                if pending := attempt._release():
                    await pending
                accepted = _accepts(attempt, result)
            finally:
                if not accepted:
                    await hooks.discard(result)
            if accepted:
                return result
    finally:
        if attempt._retries is not None:
            attempt._forget_errors()


def _start_copy(fn: AnyFunction, args: Any, kwargs: Any) -> Any:
    return require_awaitable(fn, fn(*args, **kwargs))


def run_sync(attempt: Attempt, fn: AnyFunction, args: Any, kwargs: Any) -> Any:
    """Call a blocking function. Not in `run`, where `StopIteration` would become an error."""
    hooks = attempt._hooks
    try:
        while True:
            if attempt._stage == RETRYING:
                attempt = run_blocking(attempt._next())
            if not attempt._try_begin():
                run_blocking(attempt._begin())
            try:
                result = fn(*args, **kwargs)
                if hasattr(result, "__await__"):
                    refuse_awaitable(fn, result)
                elif isinstance(result, GeneratorType) or hasattr(result, "ag_frame"):
                    refuse_generator(fn)
                if hooks.may_keep:
                    _hand_over(attempt, result)
            except BaseException as error:
                if run_blocking(attempt._fail(error)):
                    continue
                raise
            accepted = False
            try:
                if pending := attempt._release():
                    run_blocking(pending)
                accepted = _accepts(attempt, result)
            finally:
                if not accepted:
                    run_blocking(hooks.discard(result))
            if accepted:
                return result
    finally:
        if attempt._retries is not None:
            attempt._forget_errors()


def first_attempt(
    plan: Plan, runtime: Runtime, name: str | None, hooks: Hooks = NO_HOOKS
) -> Attempt:
    return Attempt(plan, runtime, name, read_clock(), hooks)


# Where they can, the decorators make the first call themselves, and an `Attempt` only if it waits
# or fails, so that a success costs next to nothing.


def wrap_async(policy: Any, fn: AnyFunction) -> AnyFunction:
    plan: Plan = policy._plan
    name = plan.name or name_of(fn)

    def start(started: float, tickets: list[Ticket]) -> Attempt:
        attempt = Attempt(policy._plan, async_runtime(), name, started)
        attempt._tickets = tickets
        return attempt

    async def stepwise(*args: Any, **kwargs: Any) -> Any:
        return await run(start(read_clock(), []), fn, args, kwargs)

    async def direct(*args: Any, **kwargs: Any) -> Any:
        mark, started = mark_and_time()
        tickets: list[Ticket] | None = None
        if not plan.is_plain:
            tickets = []
            if not plan.try_admit(tickets, async_runtime()):
                await start(started, tickets)._begin()
            elif plan.budget is not None:
                plan.budget._count_call()
        try:
            result = await fn(*args, **kwargs)
        except BaseException as error:
            attempt = start(started, tickets or [])
            attempt._mark = mark
            if not await attempt._fail(error):
                attempt._forget_errors()
                raise
        else:
            if tickets and (pending := exit_all(plan.guards, tickets, SUCCESS)):
                await pending
            if report.call_observers:
                report.count_call(name, "success")
            return result
        return await run(attempt, fn, args, kwargs)

    is_timed = min(plan.attempt_timeout, plan.total_timeout) < math.inf
    return stepwise if is_timed or plan.until or plan.hedge else direct


def wrap_blocking(policy: Any, fn: AnyFunction) -> AnyFunction:
    plan: Plan = policy._plan
    check_blocking(plan)
    name = plan.name or name_of(fn)

    def stepwise(*args: Any, **kwargs: Any) -> Any:
        return run_sync(Attempt(policy._plan, BLOCKING, name, read_clock()), fn, args, kwargs)

    def direct(*args: Any, **kwargs: Any) -> Any:
        mark, started = sys.exception(), read_clock()
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            attempt = Attempt(policy._plan, BLOCKING, name, started)
            attempt._mark = mark
            if not run_blocking(attempt._fail(error)):
                attempt._forget_errors()
                raise
        else:
            if hasattr(result, "__await__"):
                refuse_awaitable(fn, result)
            if report.call_observers:
                report.count_call(name, "success")
            return result
        return run_sync(attempt, fn, args, kwargs)

    return direct if plan.is_plain else stepwise
