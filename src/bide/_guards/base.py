"""The protocol that every guard follows, and the `with` and decorator shells over it.

A guard is entered, which gives a ticket or raises a `RejectedError`, and is later exited exactly
once with that ticket and a verdict. All state of a single call lives in its ticket.
"""

import math
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Sequence
from enum import IntEnum
from types import FrameType
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, cast

from .. import events
from .._args import Duration, label, time_limit
from .._callables import AnyFunction, decorate, refuse_awaitable
from .._errors import GuardKind, MisuseError, RejectedError
from .._match import Matcher, matches
from .._runtime import BLOCKING, Runtime, async_runtime, cancel_requests, run_blocking
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.hints import HintReader, retry_after

F = TypeVar("F", bound=Callable[..., Any])
Ticket: TypeAlias = Any  # never None
# What is left to do when a guard's state is on a server. Local guards finish at once.
Pending: TypeAlias = Coroutine[Any, Any, None] | None
# An open `with` block: its ticket, mark and task, and the block around it in the same frame.
Block: TypeAlias = tuple[Ticket, Any, object, "Block | None"]


class Verdict:
    """What a call showed about the dependency, in one guard's judgement."""

    __slots__ = ("failed", "hint")

    def __init__(self, *, failed: bool = False, hint: float | None = None) -> None:
        self.failed = failed
        self.hint = hint


SUCCESS = Verdict()
FAILURE = Verdict(failed=True)
NEUTRAL = Verdict()  # cancelled, or rejected further in: it showed nothing
UNUSED = Verdict()  # never made, so it gets back what it paid


class Context:
    """What a guard takes from its policy to judge an error. These are a lone guard's values."""

    __slots__ = ()
    on: Matcher = ()
    throttling: Matcher = ()
    retry_after: HintReader | None = staticmethod(retry_after)


_ALONE = Context()


class Activity(IntEnum):
    """What would be lost if a guard were thrown away."""

    AT_REST = 0
    REMEMBERS = 1
    IN_USE = 2


class OutOfTime(Exception):
    """The caller's own time ran out in a queue, before the guard's `max_wait` did."""


live_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


class Guard:
    _kind: ClassVar[GuardKind]
    _rejected_error: ClassVar[type[RejectedError]]
    # Whether entering and exiting go to a server, and so may have to be awaited.
    _is_remote = False
    # Whether a `with` block must keep its ticket. If not, `_blank_ticket` stands in for it.
    _keeps_tickets = True
    # If set, the ticket that anyone may take without asking.
    _free_ticket: Ticket | None = None

    def __init__(self, name: str | None, max_wait: Duration | None) -> None:
        self.name = label(name)
        self._max_wait = time_limit("max_wait", max_wait)
        self._blocks: dict[FrameType, Block] = {}
        with LOCK:
            live_guards.add(self)
        report.guard_changed(self)

    # The protocol.

    def _try_enter(self, runtime: Runtime) -> Ticket | None:
        """Return a ticket if that needs no wait and no checkpoint."""
        return None

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        """Return a ticket within `patience` seconds, or raise `RejectedError` or `OutOfTime`."""
        raise NotImplementedError

    def _judge(self, error: Exception, context: Context) -> Verdict:
        """Judge a call that raised. This may run the user's predicates, so it changes nothing."""
        return NEUTRAL

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        raise NotImplementedError

    def _ready_in(self) -> float:
        """The seconds for which the guard is known to admit nobody. No I/O."""
        return 0.0

    def _activity(self) -> Activity:
        return Activity.AT_REST

    def _blank_ticket(self) -> Ticket:
        raise NotImplementedError

    def _after_fork(self) -> None:
        """Forget callers: the other threads do not exist in the child."""

    def _rejection(self, wait: float) -> RejectedError:
        error = self._rejected_error(self.name, wait if 0 < wait < math.inf else None)
        error._guard_id = id(self)
        return error

    def _describe(self) -> str:
        """The settings and state for `repr`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<{type(self).__name__}{name}: {self._describe()}>"

    # What the shells share.

    async def _admit(self, runtime: Runtime) -> Ticket:
        try:
            return await self._enter(runtime, math.inf)
        except RejectedError as rejection:
            await before_refusing(runtime, rejection)
            raise

    async def _finish(
        self, runtime: Runtime, ticket: Ticket, mark: Any, error: BaseException | None
    ) -> None:
        verdict = SUCCESS if error is None else NEUTRAL
        try:
            if isinstance(error, Exception) and not runtime.is_interrupted(error, mark):
                verdict = judge(self, error, _ALONE)
        finally:
            if pending := self._exit(ticket, verdict):
                await pending

    # A guard is shared, so a `with` block must find its own ticket again when it exits. Its frame
    # is the one thing that is the same at both ends, even in generators that interleave in one
    # task or move between threads, where a ContextVar would not be. A guard that keeps no tickets
    # records only the rare block that has a mark: one entered during cleanup. No lock is needed, as
    # whoever pops a block owns it.

    def _open_block(self, frame: FrameType, runtime: Runtime, ticket: Ticket) -> None:
        blocks = self._blocks
        blocks[frame] = (ticket, runtime.mark(), runtime.task(), blocks.pop(frame, None))

    def _close_block(self, frame: FrameType, get_runtime: Callable[[], Runtime]) -> Block:
        while (block := self._blocks.pop(frame, None)) is None:
            task = get_runtime().task()
            if (found := self._find_frame(task)) is None:
                return self._blank_ticket(), 0, task, None
            frame = found
        if block[3] is not None:
            self._blocks[frame] = block[3]
        return block

    def _find_frame(self, task: object) -> FrameType | None:
        """Match an exit that came through a helper, such as an `ExitStack`, by its task."""
        blocks = self._blocks.copy()
        for frame, block in reversed(blocks.items()):
            if block[2] is task:
                return frame
        if not self._keeps_tickets:
            return None
        if not blocks:
            raise RuntimeError(f"{self!r} was exited more often than it was entered")
        # It has changed tasks too. A `with` statement's own block will be claimed by its frame.
        return next(filter(_is_helper, blocks), next(iter(blocks)))

    # The shells.

    async def __aenter__(self) -> Self:
        runtime = async_runtime()
        ticket = self._free_ticket or self._try_enter(runtime)
        if ticket is None:
            ticket = await self._admit(runtime)
        if self._keeps_tickets or cancel_requests():
            self._open_block(sys._getframe(1), runtime, ticket)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._keeps_tickets or self._blocks:
            ticket, mark, task, _ = self._close_block(sys._getframe(1), async_runtime)
        else:
            ticket, mark, task = self._blank_ticket(), 0, None
        if error is not None:
            runtime = async_runtime()
            if task is not None and task is not runtime.task():
                mark = runtime.mark()  # another task's count says nothing about this one
            await self._finish(runtime, ticket, mark, error)
        elif pending := self._exit(ticket, SUCCESS):
            await pending

    def __enter__(self) -> Self:
        ticket = self._free_ticket or self._try_enter(BLOCKING)
        if ticket is None:
            ticket = run_blocking(self._admit(BLOCKING))
        if self._keeps_tickets or sys.exception() is not None:
            self._open_block(sys._getframe(1), BLOCKING, ticket)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._keeps_tickets or self._blocks:
            ticket, mark, _, _ = self._close_block(sys._getframe(1), _blocking_runtime)
        else:
            ticket, mark = self._blank_ticket(), None
        if error is not None:
            run_blocking(self._finish(BLOCKING, ticket, mark, error))
        elif pending := self._exit(ticket, SUCCESS):
            run_blocking(pending)

    def __call__(self, fn: F) -> F:
        """Guard every call of a function, async or blocking."""
        return cast(F, decorate(fn, self._wrap_async, self._wrap_blocking))

    def _wrap_async(self, fn: AnyFunction) -> AnyFunction:
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            ticket = self._free_ticket or self._try_enter(async_runtime())
            if ticket is None:
                ticket = await self._admit(async_runtime())
            mark = cancel_requests()
            try:
                result = await fn(*args, **kwargs)
            except BaseException as error:
                await self._finish(async_runtime(), ticket, mark, error)
                raise
            if pending := self._exit(ticket, SUCCESS):
                await pending
            return result

        return guarded

    def _wrap_blocking(self, fn: AnyFunction) -> AnyFunction:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            ticket = self._free_ticket or self._try_enter(BLOCKING)
            if ticket is None:
                ticket = run_blocking(self._admit(BLOCKING))
            mark = sys.exception()
            try:
                result = fn(*args, **kwargs)
                if hasattr(result, "__await__"):
                    refuse_awaitable(fn, result)
            except BaseException as error:
                run_blocking(self._finish(BLOCKING, ticket, mark, error))
                raise
            if pending := self._exit(ticket, SUCCESS):
                run_blocking(pending)
            return result

        return guarded


class BreakerGuard(Guard):
    """What a policy's `breaker=` takes. A policy checks it before the other guards, too."""

    _kind = "breaker"

    def _is_passable(self) -> bool:
        """Whether `_check` is sure to pass at once. No I/O."""
        raise NotImplementedError

    async def _check(self, runtime: Runtime, patience: float, max_wait: float) -> None:
        """Like `_enter`, but take nothing."""
        raise NotImplementedError


class LimiterGuard(Guard):
    """What a policy's `limiter=` takes."""

    _kind = "limiter"
    _on: Matcher | None


class BulkheadGuard(Guard):
    """What a policy's `bulkhead=` takes."""

    _kind = "bulkhead"

    def _call_begins(self, ticket: Ticket) -> None:
        """Hear that the holder has got past the later guards' queues."""


def _blocking_runtime() -> Runtime:
    return BLOCKING


def _is_helper(frame: FrameType) -> bool:
    return frame.f_code.co_name in {
        "enter_context",
        "enter_async_context",
        "__enter__",
        "__aenter__",
    }


def judge(guard: Guard, error: Exception, context: Context) -> Verdict:
    if matches((RejectedError, MisuseError), error):
        return NEUTRAL
    return guard._judge(error, context)


def exit_all(
    guards: Sequence[Guard], tickets: list[Ticket], verdict: Verdict | list[Verdict]
) -> Pending:
    """Exit the guards whose tickets are given, last first, and empty `tickets`."""
    unfinished: Pending = None
    index = len(tickets)
    while index:
        index -= 1
        own = verdict[index] if type(verdict) is list else verdict
        if pending := guards[index]._exit(tickets.pop(), own):  # type: ignore[arg-type]
            unfinished = pending if unfinished is None else _both(unfinished, pending)
    return unfinished


async def _both(first: Coroutine[Any, Any, None], second: Coroutine[Any, Any, None]) -> None:
    try:
        await first
    finally:
        await second


async def before_refusing(runtime: Runtime, rejection: RejectedError) -> None:
    """Report a rejection after a checkpoint, so that a loop that catches it can be cancelled."""
    await runtime.checkpoint()
    if report.listeners:
        report.emit(events.Rejected(rejection.name, rejection._kind, rejection.retry_after))


def _reset_guards_in_child() -> None:
    for guard in list(live_guards):
        guard._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_guards_in_child)
