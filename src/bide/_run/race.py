"""Running the copies of one hedged attempt.

The first copy runs in the caller's task, on the attempt's own tickets; each extra copy has a task
and tickets of its own. To the attempt the race is one call: afterwards its list holds the tickets
of the copy whose outcome it gets.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import anyio

from .. import events
from .._errors import RejectedError
from .._guards.base import NEUTRAL, UNUSED, OutOfTime, Ticket, Verdict, exit_all
from .._runtime import async_runtime, current_clock
from .._telemetry import report
from .attempt import Attempt
from .hedge import Hedge

if TYPE_CHECKING:
    from anyio.abc import TaskGroup


class Race:
    _group: "TaskGroup"

    def __init__(self, attempt: Attempt, hedge: Hedge, call: Callable[[], Awaitable[Any]]) -> None:
        self._attempt = attempt
        self._plan = attempt._plan
        self._hedge = hedge
        self._call = call
        self._runtime = async_runtime()
        self._host = self._runtime.task()
        self._after = hedge._begin()
        self._running = 0  # extra copies
        self._scopes: list[anyio.CancelScope] = []  # of the copies that may yet be cancelled
        self._finishers: list[tuple[int, Any, list[Ticket]]] = []  # copy, result, tickets
        self._error: Exception | None = None  # the first copy's
        self._error_stands = False  # it ended the race, so a cancellation must not replace it

    async def run(self) -> Any:
        clock = current_clock()
        began = clock()
        if self._after == math.inf:
            result = await self._call()
        else:
            try:
                await self._compete()
                await self._drop_finishers(keep=1)
                _, result, _ = self._finishers.pop()
            finally:
                self._error = None
                await self._drop_finishers(keep=0)
        # For a first copy that lost this is too low, but still above the quantile, which is enough.
        self._hedge._record(clock() - began)
        return result

    async def _drop_finishers(self, *, keep: int) -> None:
        """Release and discard all but the first `keep`, however often this is cancelled."""
        if len(self._finishers) > keep:
            _, unwanted, tickets = self._finishers.pop()
            async with contextlib.AsyncExitStack() as last_first:
                last_first.push_async_callback(self._drop_finishers, keep=keep)
                last_first.push_async_callback(self._attempt._hooks.discard, unwanted)
                await self._let_go(tickets)

    async def _compete(self) -> None:
        attempt = self._attempt
        try:
            async with anyio.create_task_group() as self._group:
                self._start_extra(1)
                await self._run_first()
        except BaseException as escaped:
            # What is not caught in a copy, such as KeyboardInterrupt, should not become a group.
            if isinstance(escaped, BaseExceptionGroup) and len(escaped.exceptions) == 1:
                raise escaped.exceptions[0] from escaped.exceptions[0].__cause__
            if not (self._error_stands and isinstance(escaped, anyio.get_cancelled_exc_class())):
                raise
            if not self._runtime.is_cancelled():  # a scope's would come again
                raise escaped from self._error
        if self._error is not None:
            if self._error_stands or not self._finishers:
                raise self._error
            # An extra copy won, but the error may have replaced a cancellation from outside.
            self._runtime.is_interrupted(self._error, attempt._mark)
        copy, _, tickets = self._finishers[0]
        if copy:
            await self._let_go(attempt._tickets)
            attempt._tickets += tickets
            tickets.clear()
            if report.listeners:
                report.emit(events.HedgeWon(attempt._name, copy))

    def _stop(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def _run_first(self) -> None:
        attempt = self._attempt
        self._scopes.append(self._group.cancel_scope)
        try:
            try:
                self._finishers.append((0, await self._call(), []))
            finally:
                # From here on, any cancellation of this task is from outside.
                self._scopes.remove(self._group.cancel_scope)
        except Exception as error:
            self._error = error
            if not self._runtime.is_interrupted(error, attempt._mark) and self._running:
                await self._fail(attempt._tickets, error)
                if self._running:
                    return
            self._error_stands = not self._finishers
        self._stop()

    def _start_extra(self, copy: int) -> None:
        self._scopes.append(scope := anyio.CancelScope())
        self._group.start_soon(self._await_turn, copy, scope)

    async def _await_turn(self, copy: int, scope: "anyio.CancelScope") -> None:
        with scope:
            await anyio.sleep(self._after)
            if self._error is None and not self._finishers:
                if copy < self._hedge._extra:
                    self._start_extra(copy + 1)
                await self._run_extra(copy)

    async def _run_extra(self, copy: int) -> None:
        tickets: list[Ticket] = []
        self._running += 1
        try:
            if await self._admit(tickets):
                if report.listeners:
                    report.emit(events.HedgeStarted(self._attempt._name, copy))
                self._finishers.append((copy, await self._call(), tickets))
                tickets = []
        except Exception as error:  # if it left the task, it could replace a native cancellation
            if not self._runtime.is_cancelled():
                await self._fail(tickets, error)
        finally:
            self._running -= 1
            if self._finishers or (self._error is not None and not self._running):
                self._stop()
            await self._let_go(tickets)

    async def _admit(self, tickets: list[Ticket]) -> bool:
        """Pay for an extra copy and pass its guards, if all that needs no wait."""
        paid: list[Any] = []
        try:
            for payer in (self._hedge, self._plan.budget):
                if payer is not None:
                    if not payer._try_spend():
                        return False
                    paid.append(payer)
            await self._plan.admit(tickets, self._runtime, 0.0)
            runtime, mark = self._runtime, self._attempt._mark
            if runtime.is_cancelled() or runtime.has_cancel_request(self._host, mark):
                await self._let_go(tickets, UNUSED)
                return False
            paid.clear()
        except (RejectedError, OutOfTime):
            return False
        finally:
            for each in paid:
                each._refund()
        return True

    async def _fail(self, tickets: list[Ticket], error: Exception) -> None:
        if self._attempt._hooks.is_local(error):
            await self._let_go(tickets)
        else:
            await self._plan.release(tickets, error)

    async def _let_go(self, tickets: list[Ticket], verdict: Verdict = NEUTRAL) -> None:
        if pending := exit_all(self._plan.guards, tickets, verdict):
            await pending
