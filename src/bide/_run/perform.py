"""Running an adapter's `Operation` under a policy."""

import contextlib
from typing import Any

from .._errors import GAVE_UP, GaveUpError, find_notes, leave_note
from .._runtime import BLOCKING, async_runtime, read_clock
from .attempt import view_of
from .call import Call
from .exhaustion import innermost_try
from .forms import run
from .operation import Operation
from .plan import Plan
from .trial import Try


async def perform(
    plan: Plan, operation: Operation, *, is_async: bool, after: Exception | None = None
) -> Any:
    """Return the result. Unless `is_async`, this never suspends, and suits `run_blocking`.

    `after` is the failure of earlier work, such as a stream, that this call is to make up for. It
    counts as the first attempt.
    """
    call = Call(plan, async_runtime() if is_async else BLOCKING, plan.name, read_clock())
    call.operation = operation
    if operation.route is not None and call.lineup is not None:
        call.route = operation.route
        call.lineup = call.lineup.for_route(call)
    # Results that stand for errors. They are kept until the retry begins, as it may be refused.
    failed: list[tuple[Exception, Any]] = []

    async def start() -> Any:
        current = innermost_try()
        if failed and not current.copy:
            await _discard(operation, failed)
        result = await operation.start(view_of(current))
        if (error := operation.error_in(result)) is None:
            return result
        failed.append((error, result))
        try:
            raise error
        finally:
            del error  # or the error would keep this frame, and the frame the error

    first: Try | None = Try(call)
    if first is not None and after is not None:
        first.baseline = call.runtime.baseline()
        if not await first.fail(after):
            raise after
        first = None
    try:
        return await run(call, start, first)
    except Exception as error:
        return _result_for(error, failed)
    finally:
        # A connection or a timer that an attempt started keeps its context, and so this call.
        call.operation, call.route = plan.operation, None
        if failed:
            await _discard(operation, failed)


def _result_for(error: Exception, failed: list[tuple[Exception, Any]]) -> Any:
    """Take the result that `error` stands for, or raise `error` again."""
    for index, (own, result) in enumerate(failed):
        if own is error or (isinstance(error, GaveUpError) and error.result is None):
            del failed[index]
            # An outer policy then knows an error that is made from this result.
            for note in find_notes(error, GAVE_UP)[:1]:
                with contextlib.suppress(TypeError):  # it may have no attributes of its own
                    leave_note(result, note, origin=getattr(note, "origin", None))
            return result
    raise


async def _discard(operation: Operation, failed: list[tuple[Exception, Any]]) -> None:
    try:
        await operation.discard(failed.pop()[1])
    finally:
        if failed:
            await _discard(operation, failed)
