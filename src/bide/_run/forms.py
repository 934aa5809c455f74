"""The call and decorator forms: thin shells that step a `Try`."""

import functools
import math
import sys
from asyncio import _get_running_loop, current_task
from types import CodeType, CoroutineType, FrameType
from typing import Any

from .. import _callables
from .._callables import AnyFunction, is_async, name_of, require_awaitable
from .._facade import inner_of
from .._guards import protocol
from .._guards.protocol import async_caller
from .._runtime import (
    async_runtime,
    cancel_requests,
    cancellation,
    clock,
    context,
    read_clock,
    run_blocking,
)
from .._runtime.clock import real_time
from .._telemetry import report
from . import exhaustion
from .attempt import Attempt, entered_in, view_of
from .call import Call
from .plan import Plan
from .race import Race
from .trial import Try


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


async def run(call: Call, fn: AnyFunction, current: Try | None) -> Any:
    """Await a function until the policy is done. Without a `current` try, a retry is due."""
    operation, args, kwargs = call.operation, call.args, call.kwargs
    hedge = call.plan.hedge if operation.may_hedge else None
    try:
        while True:
            if current is None:
                await call.back_off()
                current = Try(call)
            if not current.try_enter():
                await current.enter()
            current.start()
            try:
                if hedge is None:
                    work = fn(*args, **kwargs)
                    if type(work) is not CoroutineType:
                        require_awaitable(fn, work)
                    result = await work
                else:
                    start = functools.partial(_start_copy, fn, args, kwargs)
                    result = await Race(current, inner_of(hedge), start).run()
                if operation.may_outlast:
                    await current.hand_over(result)
            except BaseException as error:
                if not await current.fail(error):
                    raise
            else:
                is_accepted = False
                try:
                    if pending := current.succeed(result):
                        await pending
                    is_accepted = current.is_accepted(result)
                finally:
                    if not is_accepted:
                        await operation.discard(result)
                if is_accepted:
                    return result
            current.last_error = None
            current = None
    finally:
        if call.is_counted:
            call.abandon()
        if call.error is not None:
            _forget_errors(call, current)


def _forget_errors(call: Call, current: Try | None) -> None:
    """The errors' frames hold the call, a cycle that would keep them."""
    call.error = call.result = None
    if current is not None:
        current.last_error = None


def _start_copy(fn: AnyFunction, args: Any, kwargs: Any) -> Any:
    return require_awaitable(fn, fn(*args, **kwargs))


def run_sync(call: Call, fn: AnyFunction, current: Try | None) -> Any:
    """Call a blocking function. Not in `run`, where `StopIteration` would become an error."""
    try:
        while True:
            if current is None:
                run_blocking(call.back_off())
                current = Try(call)
            if not current.try_enter():
                run_blocking(current.enter())
            current.start()
            try:
                result = fn(*call.args, **call.kwargs)
                if type(result) not in _callables.finished_types:
                    _callables.refuse_unfinished(fn, result)
            except BaseException as error:
                if not run_blocking(current.fail(error)):
                    raise
            else:
                if pending := current.succeed(result):
                    run_blocking(pending)
                if current.is_accepted(result):
                    return result
            current.last_error = None
            current = None
    finally:
        if call.is_counted:
            call.abandon()
        if call.error is not None:
            _forget_errors(call, current)


# Where they can, the decorators make the first attempt themselves. They make a `Try` only if it
# waits, fails or is asked for, so that a success costs next to nothing. They reach shared state
# through modules, which cloudpickle refers to and does not copy.

_ASKED = "bide.try"  # in `kwargs`, which the function has been given a copy of


def _is_direct(plan: Plan, fn: AnyFunction) -> bool:
    lineup = plan.lineup
    return not (
        plan.is_timed
        or plan.until
        or plan.hedge
        or plan.stop is not None
        or not plan.retry_exhausted
        or (lineup is not None and (lineup.is_remote or lineup.reads_result))
        # Only a context variable reaches the tasks and threads that it may start.
        or _names_current_attempt(getattr(fn, "__code__", None))
    )


def _names_current_attempt(code: object) -> bool:
    return isinstance(code, CodeType) and (
        "current_attempt" in code.co_names or any(map(_names_current_attempt, code.co_consts))
    )


def _adopt(frame: FrameType) -> Try:
    """The try for the first attempt that a decorator's `frame` is making."""
    names = frame.f_locals
    kwargs = names["kwargs"]
    if _ASKED not in kwargs:
        arguments = names["plan"], names["name"], names["args"], kwargs.copy()
        kwargs[_ASKED] = _running_try(
            *arguments, names["started"], names["tickets"], names["baseline"]
        )
    return kwargs[_ASKED]  # type: ignore[no-any-return]


def _running_try(
    plan: Plan,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    started: float,
    tickets: list[Any] | None,
    baseline: Any,
) -> Try:
    if _ASKED in kwargs:
        return kwargs.pop(_ASKED)  # type: ignore[no-any-return]
    runtime = async_runtime() if type(baseline) is int else cancellation.BLOCKING
    current = Try(Call(plan, runtime, name, started, args, kwargs), tickets)
    current.resume(baseline)
    return current


def wrap_async(plan: Plan, fn: AnyFunction) -> AnyFunction:
    name, lineup = plan.name or name_of(fn), plan.lineup
    budget = None if plan.budget is None else inner_of(plan.budget)

    async def stepwise(*args: Any, **kwargs: Any) -> Any:
        call = Call(plan, async_runtime(), name, read_clock(), args, kwargs)
        return await run(call, fn, Try(call))

    async def direct(*args: Any, **kwargs: Any) -> Any:
        tickets: list[Any] | None = None
        # The second branch is the first, written out for a task on a real asyncio loop.
        if clock.fake_clocks or not (
            (loop := _get_running_loop()) and (task := current_task(loop))
        ):
            baseline, started, caller = cancel_requests(), read_clock(), async_caller()
        else:
            baseline, started, caller = task.cancelling(), real_time.read(), protocol.ASYNCIO_CALLER
        if (
            context.limits.get() is not exhaustion.running.get()  # unless both are None
            or report.tracers
            or (lineup is not None and not lineup.try_enter(tickets := [], caller))
        ):
            call = Call(plan, caller.runtime, name, started, args, kwargs)
            current = Try(call, tickets)
            return await run(call, fn, current)
        if budget is not None:
            budget.count_call()
        try:
            result = await fn(*args, **kwargs)
        except BaseException as error:
            current = _running_try(plan, name, args, kwargs, started, tickets, baseline)
            if not await current.fail(error):
                _forget_errors(current.call, current)
                raise
        else:
            if tickets:
                lineup.succeed(tickets)  # type: ignore[union-attr]
            if budget is not None:
                budget.count_success(is_retry=False)
            if report.call_observers:
                report.count_call(name, "success", started)
            return result
        return await run(current.call, fn, None)

    return direct if _is_direct(plan, fn) else stepwise


def wrap_blocking(plan: Plan, fn: AnyFunction) -> AnyFunction:
    check_blocking(plan)
    name, lineup = plan.name or name_of(fn), plan.lineup
    budget = None if plan.budget is None else inner_of(plan.budget)

    def stepwise(*args: Any, **kwargs: Any) -> Any:
        call = Call(plan, cancellation.BLOCKING, name, read_clock(), args, kwargs)
        return run_sync(call, fn, Try(call))

    def direct(*args: Any, **kwargs: Any) -> Any:
        tickets: list[Any] | None = None
        if (
            context.limits.get() is not exhaustion.running.get()
            or report.tracers
            or (
                lineup is not None and not lineup.try_enter(tickets := [], protocol.BLOCKING_CALLER)
            )
        ):
            call = Call(plan, cancellation.BLOCKING, name, read_clock(), args, kwargs)
            return run_sync(call, fn, Try(call, tickets))
        baseline, started = (
            sys.exception(),
            read_clock() if clock.fake_clocks or clock.library.name else real_time.read(),
        )
        if budget is not None:
            budget.count_call()
        try:
            result = fn(*args, **kwargs)
            if type(result) not in _callables.finished_types:
                _callables.refuse_unfinished(fn, result)
        except BaseException as error:
            current = _running_try(plan, name, args, kwargs, started, tickets, baseline)
            if not run_blocking(current.fail(error)):
                _forget_errors(current.call, current)
                raise
        else:
            if tickets:
                lineup.succeed(tickets)  # type: ignore[union-attr]
            if budget is not None:
                budget.count_success(is_retry=False)
            if report.call_observers:
                report.count_call(name, "success", started)
            return result
        return run_sync(current.call, fn, None)

    return direct if _is_direct(plan, fn) else stepwise


def current_attempt() -> Attempt:
    """Return the attempt of the innermost policy that is running this code."""
    if (current := exhaustion.innermost_try()) is not None:
        return view_of(current)
    # The first attempts that set no context variable are found on the stack.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_ours = frame.f_code.co_name == "direct" and frame.f_code.co_filename == __file__
        if is_ours and "baseline" in frame.f_locals and "current" not in frame.f_locals:
            return view_of(_adopt(frame))
        if (attempt := entered_in(frame)) is not None:
            return attempt
        frame = frame.f_back
    raise RuntimeError(
        "no policy is running this code: call current_attempt() in the function that the policy "
        "calls, and hand the attempt to any task or thread that needs it"
    )
