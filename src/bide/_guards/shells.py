"""What makes a guard usable alone: `async with`, `with` and the decorator."""

import contextlib
import copy
import os
import sys
from types import FrameType
from typing import Any, Self, TypeVar, cast

from .. import _callables, events
from .._args import label
from .._callables import AnyFunction, decorate
from .._errors import OutOfTime, RejectedError, TotalTimeoutError
from .._facade import Facade, Frozen, inner_of
from .._runtime import cancel_requests, context, run_blocking
from .._runtime.cancellation import current_task_or_thread
from .._runtime.clock import library
from .._runtime.lock import LOCK
from .._telemetry import report
from . import protocol
from .blocks import Block, Blocks, may_change_hands
from .protocol import (
    ASYNCIO_CALLER,
    BLOCKING_CALLER,
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    TRIO_CALLER,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    Pending,
    Ticket,
    async_caller,
    judge,
)

F = TypeVar("F", bound=AnyFunction)
G = TypeVar("G", bound=InnerGuard, covariant=True)


async def report_rejection(caller: InnerCaller, guard: InnerGuard, error: RejectedError) -> None:
    """A checkpoint comes first, so that a loop that catches rejections can be cancelled."""
    await caller.runtime.checkpoint()
    if report.listeners or (guard.kind != "breaker" and report.is_heard()):  # it logs its opening
        report.emit(events.Rejected(error.name, guard.kind, error.retry_after))


async def enter_alone(guard: InnerGuard, caller: InnerCaller) -> Ticket:
    if guard.is_checkpoint and not caller.runtime.may_enter():
        await caller.runtime.checkpoint()
        if (ticket := guard.try_enter(caller)) is not None:
            return ticket
    try:
        return await guard.enter(caller)
    except RejectedError as rejection:
        if guard.owns(rejection):  # else it is an error that a `Chaos` injects
            await report_rejection(caller, guard, rejection)
        raise
    except OutOfTime:
        await caller.runtime.checkpoint()
        raise TotalTimeoutError(f"the deadline passed in the {guard.kind}'s queue") from None


def succeed_alone(guard: InnerGuard, ticket: Ticket, result: object) -> Pending:
    if not guard.reads_result:
        return guard.exit(ticket, SUCCESS, NO_OUTCOME)
    outcome = InnerOutcome(BLOCKING_CALLER)
    outcome.result = result
    return guard.exit(ticket, SUCCESS, outcome)


async def fail_alone(
    guard: InnerGuard, ticket: Ticket, caller: InnerCaller, baseline: Any, error: BaseException
) -> None:
    verdict, outcome = NEUTRAL, NO_OUTCOME
    try:
        if isinstance(error, Exception) and not caller.runtime.is_interrupted(error, baseline):
            outcome = InnerOutcome(caller, error)
            outcome.is_cut_short = context.seconds_left() <= protocol.TIMER_ERROR
            verdict = judge(guard, outcome)
    finally:
        if pending := guard.exit(ticket, verdict, outcome):
            await pending


class Shell(Facade[G]):
    """The base of the public guards."""

    def __init__(self, inner: G, *, is_listed: bool = True) -> None:
        self._inner, self._blocks = inner, Blocks()
        if is_listed:
            with LOCK:
                report.live_guards.add(self)
            report.guard_changed(inner)

    @property
    def name(self) -> str | None:
        """The name in errors, events and metrics."""
        return self._inner.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._inner.name = label(name)

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<{type(self).__name__}{name}: {self._inner.describe()}>"

    # A copy has the settings, but none of the callers.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _blocks=Blocks())
        with LOCK:
            report.live_guards.add(self)

    def __copy__(self) -> Self:
        with LOCK:
            return copy.deepcopy(self, {id(test): test for test in self._inner.on or ()})

    async def __aenter__(self) -> Self:
        guard = self._inner
        if (ticket := guard.free_ticket) is not None and ticket.spare > 0 and not cancel_requests():
            ticket.spare -= 1
            self._blocks.passes.append(ticket)
            return self
        caller = TRIO_CALLER if library.name == "trio" else ASYNCIO_CALLER
        may_enter = not guard.is_checkpoint or caller.runtime.may_enter()
        if not may_enter or (ticket := guard.try_enter(caller)) is None:
            ticket = await enter_alone(guard, caller)
        baseline = cancel_requests()
        if baseline or guard.reads_ticket:
            self._open(sys._getframe(1), ticket, baseline, caller)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        guard, blocks = self._inner, self._blocks
        ticket, baseline, task = None, 0, 0
        if blocks.by_frame or blocks.by_helper or (guard.reads_ticket and not blocks.passes):
            ticket, baseline, task, _ = self._close(sys._getframe(1), 0)
        elif guard.reads_ticket:
            ticket = blocks.passes.pop()
            if error is None and ticket.succeed():
                return
        if error is not None:
            caller = async_caller()
            if isinstance(error, Exception) and task and task != id(caller.runtime.task()):
                baseline = cancel_requests()  # another task's count says nothing about this one
            await fail_alone(guard, ticket, caller, baseline, error)
        elif guard.hears_success and (pending := guard.exit(ticket, SUCCESS, NO_OUTCOME)):
            await pending

    def __enter__(self) -> Self:
        guard = self._inner
        ticket = guard.free_ticket
        if ticket is not None and ticket.spare > 0 and sys.exception() is None:
            ticket.spare -= 1
            self._blocks.passes.append(ticket)
            return self
        if (ticket := guard.try_enter(BLOCKING_CALLER)) is None:
            ticket = run_blocking(enter_alone(guard, BLOCKING_CALLER))
        baseline = sys.exception()
        if baseline is not None or guard.reads_ticket:
            self._open(sys._getframe(1), ticket, baseline, BLOCKING_CALLER)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        guard, blocks = self._inner, self._blocks
        ticket = baseline = None
        if blocks.by_frame or blocks.by_helper or (guard.reads_ticket and not blocks.passes):
            ticket, baseline, _, _ = self._close(sys._getframe(1), None)
        elif guard.reads_ticket:
            ticket = blocks.passes.pop()
            if error is None and ticket.succeed():
                return
        if error is not None:
            run_blocking(fail_alone(guard, ticket, BLOCKING_CALLER, baseline, error))
        elif guard.hears_success and (pending := guard.exit(ticket, SUCCESS, NO_OUTCOME)):
            run_blocking(pending)

    def _open(self, frame: FrameType, ticket: Ticket, baseline: Any, caller: InnerCaller) -> None:
        guard = self._inner
        if guard.kind == "bulkhead" and may_change_hands(frame):
            ticket.holder = None
        self._blocks.open(frame, ticket, baseline, id(caller.runtime.task()))

    def _close(self, frame: FrameType, no_baseline: Any) -> Block:
        if (block := self._blocks.close(frame)) is not None:
            return block
        if not self._inner.reads_ticket:
            return None, no_baseline, 0, None
        with contextlib.suppress(IndexError):
            return self._blocks.passes.pop(), no_baseline, 0, None
        if (block := self._blocks.close_stray(id(current_task_or_thread()))) is None:
            raise RuntimeError(f"{self!r} was exited more often than it was entered")
        return block

    def __call__(self, fn: F) -> F:
        """Guard every call of a function, async or blocking."""
        return cast(F, decorate(fn, self._wrap_async, self._wrap_blocking))

    # The wrappers reach shared state through modules, which cloudpickle does not copy.

    def _wrap_async(self, fn: AnyFunction) -> AnyFunction:
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            guard = self._inner
            free: Any = guard.free_ticket
            if (ticket := free) is not None and ticket.spare > 0:
                ticket.spare -= 1
            else:
                caller = async_caller()
                may_enter = not guard.is_checkpoint or caller.runtime.may_enter()
                if not may_enter or (ticket := guard.try_enter(caller)) is None:
                    ticket = await enter_alone(guard, caller)
            baseline = cancel_requests()
            try:
                result = await fn(*args, **kwargs)
            except BaseException as error:
                await fail_alone(guard, ticket, async_caller(), baseline, error)
                raise
            if ticket is free and ticket.left > 0:
                ticket.left -= 1
                ticket.spare += 1
                return result
            if guard.reads_result:
                pending = succeed_alone(guard, ticket, result)
            else:
                pending = guard.exit(ticket, SUCCESS, protocol.NO_OUTCOME)
            if pending:
                await pending
            return result

        return guarded

    def _wrap_blocking(self, fn: AnyFunction) -> AnyFunction:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            guard, caller = self._inner, protocol.BLOCKING_CALLER
            free: Any = guard.free_ticket
            if (ticket := free) is not None and ticket.spare > 0:
                ticket.spare -= 1
            elif (ticket := guard.try_enter(caller)) is None:
                ticket = run_blocking(enter_alone(guard, caller))
            baseline = sys.exception()
            try:
                result = fn(*args, **kwargs)
                if type(result) not in _callables.finished_types:
                    _callables.refuse_unfinished(fn, result)
            except BaseException as error:
                run_blocking(fail_alone(guard, ticket, caller, baseline, error))
                raise
            if ticket is free and ticket.left > 0:
                ticket.left -= 1
                ticket.spare += 1
                return result
            if pending := succeed_alone(guard, ticket, result):
                run_blocking(pending)
            return result

        return guarded


class OwnGuard(Frozen, Shell[G]):
    """One of bide's own guards."""


def live_guards() -> list[Shell[Any]]:
    """Return the guards that exist in this process, also those that bide made for a client."""
    with LOCK:
        return list(report.live_guards)


def _reset_guards_in_child() -> None:
    for guard in live_guards():
        inner_of(guard).after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_guards_in_child)
