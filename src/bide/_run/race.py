"""Running the copies of one hedged attempt.

The first copy is the attempt's own try, in the caller's task. Each extra copy is a `Try` with a
task and tickets of its own, inside the timeout that they share. To the attempt the race is one
call: afterwards it holds the tickets of the copy whose outcome it gets.
"""

import asyncio
import contextlib
import copy
import functools
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import anyio

from .. import events
from .._errors import OutOfTime, RejectedError
from .._facade import inner_of
from .._guards.protocol import NEUTRAL, UNUSED, Verdict
from .._runtime import async_runtime, current_clock
from .._telemetry import report
from .commits import SupersededError
from .hedge import Hedger
from .trial import Try

if TYPE_CHECKING:
    from anyio.abc import TaskGroup


class Race:
    _group: "TaskGroup"
    _call_off: Callable[[], object]  # the timer of the next copy
    _was_cancelled = False  # the first copy, by asyncio

    def __init__(self, first: Try, hedger: Hedger, work: Callable[[], Awaitable[Any]]) -> None:
        self._first, self._call, self._hedger, self._work = first, first.call, hedger, work
        self._runtime = async_runtime()
        self._host = self._runtime.task()
        self._after = hedger.begin()
        self._running = 0  # extra copies
        self._scopes: list[anyio.CancelScope] = []  # of the copies that may yet be cancelled
        self._finishers: list[tuple[Try, Any]] = []  # each with its result
        self._error: Exception | None = None  # the first copy's
        self._error_stands = False  # it ended the race, so a cancellation must not replace it

    async def run(self) -> Any:
        clock = current_clock()
        began = clock()
        if self._after == math.inf:
            result = await self._work()
        else:
            try:
                await self._compete()
                if len(self._finishers) > 1:
                    await self._drop_finishers(keep=1)
                _, result = self._finishers.pop()
            finally:
                self._error = None
                if self._finishers:
                    await self._drop_finishers(keep=0)
        # For a first copy that lost this is too low, but still above the quantile, which is enough.
        self._hedger.record(clock() - began)
        return result

    async def _drop_finishers(self, *, keep: int) -> None:
        """Release and discard all but the first `keep`, however often this is cancelled."""
        if len(self._finishers) > keep:
            finisher, unwanted = self._finishers.pop()
            async with contextlib.AsyncExitStack() as last_first:
                last_first.push_async_callback(self._drop_finishers, keep=keep)
                last_first.push_async_callback(self._call.operation.discard, unwanted)
                if finisher.copy:
                    await _release(finisher)

    async def _compete(self) -> None:
        first = self._first
        try:
            async with anyio.create_task_group() as self._group:
                self._schedule(1)
                await self._run_first()
        except BaseException as escaped:
            # What is not caught in a copy, such as KeyboardInterrupt, should not become a group.
            if isinstance(escaped, BaseExceptionGroup) and len(escaped.exceptions) == 1:
                raise escaped.exceptions[0] from escaped.exceptions[0].__cause__
            if not (self._error_stands and isinstance(escaped, anyio.get_cancelled_exc_class())):
                raise
            if not self._runtime.is_cancelled():  # a scope's would come again
                raise escaped from self._error
        # The group swallows any cancellation that arose from a scope's, even `Task.cancel()`.
        if self._was_cancelled and (
            self._runtime.has_cancel_request(self._host, first.baseline)
            or (self._error is None and not self._finishers)
        ):
            raise asyncio.CancelledError
        if self._error is not None:
            if self._error_stands or not self._finishers:
                if isinstance(self._error, SupersededError):  # so the other copy was cancelled
                    await self._runtime.checkpoint()
                raise self._error
            # An extra copy won, but the error may have replaced a cancellation from outside.
            self._runtime.is_interrupted(self._error, first.baseline)
        winner, _ = self._finishers[0]
        if winner is not first:
            await _release(first)
            if first.admission is not None and winner.admission is not None:
                first.admission.tickets += winner.admission.tickets
                winner.admission.tickets.clear()
                first.began, first.outcome = winner.began, None
            if report.listeners:
                report.emit(events.HedgeWon(self._call.name, winner.copy))

    def _committed(self) -> int | None:
        """The number of the copy that has passed `no_retry()`. Only its outcome counts."""
        return None if self._first.commits is None else self._first.commits.copy

    def _stop(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def _run_first(self) -> None:
        first, scope = self._first, self._group.cancel_scope
        self._scopes.append(scope)
        try:
            try:
                self._finishers.append((first, await self._work()))
            finally:
                # From here on, any cancellation of this task is from outside.
                self._scopes.remove(scope)
                self._call_off()
                del self._call_off  # it refers to this race
        except Exception as error:
            if self._error_stands:  # that of an extra copy past its point of no return
                self._runtime.is_interrupted(error, first.baseline)
                return
            self._error = error
            may_yet_win = self._running and self._committed() != 0
            if not self._runtime.is_interrupted(error, first.baseline) and may_yet_win:
                first.outcome = await first.release(error)
                if self._running:
                    return
            self._error_stands = not self._finishers
        except asyncio.CancelledError:
            # grpc.aio raises a new one in place of the scope's. The checkpoint raises one that the
            # scope knows.
            self._was_cancelled = True
            if scope.cancel_called:
                await self._runtime.checkpoint()
            raise
        self._stop()

    def _schedule(self, number: int) -> None:
        work = functools.partial(self._take_turn, number)
        self._call_off = self._runtime.start_later(self._group, self._after, work)

    async def _take_turn(self, number: int) -> None:
        if hasattr(self, "_call_off") and not self._finishers and self._committed() is None:
            if number < self._hedger.extra:
                self._schedule(number + 1)
            with anyio.CancelScope() as scope:
                self._scopes.append(scope)
                await self._run_extra(number)

    async def _run_extra(self, number: int) -> None:
        extra = Try(self._call)
        extra.copy, extra.last_error = number, self._first.last_error
        has_finished = False
        self._running += 1
        try:
            if await self._admit(extra):
                if report.listeners:
                    report.emit(events.HedgeStarted(self._call.name, number))
                await self._run_copy(extra)
                has_finished = True
        except Exception as error:  # if it left the task, it could replace a native cancellation
            if self._committed() == number and not self._finishers:
                self._error, self._error_stands = error, True
                if not self._runtime.is_cancelled():
                    self._first.outcome = await extra.release(error)
                self._stop()
            elif not self._runtime.is_cancelled():
                await extra.release(error)
        except anyio.get_cancelled_exc_class():
            if self._runtime.is_cancelled():  # else the copy awaited something that was cancelled
                raise
        finally:
            self._running -= 1
            if self._finishers or (self._error is not None and not self._running):
                self._stop()
            if not has_finished:
                await _release(extra)

    async def _run_copy(self, extra: Try) -> None:
        extra.start()
        try:
            self._finishers.append((extra, await self._work()))
        except BaseException as error:
            extra.stop(error)
            raise
        extra.stop()

    async def _admit(self, extra: Try) -> bool:
        """Pay for an extra copy and pass its guards, if all that needs no wait."""
        call, runtime, budget = self._call, self._runtime, self._call.plan.budget
        with contextlib.ExitStack() as refunds:
            if not self._hedger.try_spend():
                return False
            refunds.callback(self._hedger.refund)
            if budget is not None:
                if (grant := inner_of(budget).try_spend(call)) is None:
                    return False
                refunds.callback(inner_of(budget).refund, grant.price)
                if grant.is_deferred:
                    return False
            if extra.admission is not None:
                extra.admission.caller = impatient = copy.copy(call)
                impatient.may_wait = False
                try:
                    await extra.admission.enter()
                except (RejectedError, OutOfTime):
                    return False
            is_over = runtime.has_cancel_request(self._host, self._first.baseline)
            if is_over or runtime.is_cancelled() or self._committed() is not None:
                await _release(extra, UNUSED)
                return False
            refunds.pop_all()
        return True


async def _release(loser: Try, verdict: Verdict = NEUTRAL) -> None:
    if loser.admission is not None and (pending := loser.admission.release(verdict)):
        await pending
