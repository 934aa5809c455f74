"""The public `Guard`, which users subclass, and what fits one to the inner protocol."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any, Generic, TypeVar, cast

from .._args import Duration
from .._errors import RejectedError, sign
from .._runtime.lock import LOCK
from .._telemetry import report
from .gate import Gate
from .machine import Machine
from .protocol import (
    FAILURE,
    Caller,
    InnerCaller,
    InnerOutcome,
    Outcome,
    Pending,
    Ticket,
    Verdict,
)
from .shells import Shell

T = TypeVar("T")

# A guard that does not know when it will be ready is asked again after each exit, and this often.
_RECHECK_INTERVAL = 0.1


class Guard(Shell["_CustomGate"], ABC, Generic[T]):
    """The base of your own guards. They get `with`, `async with`, `@guard` and `guards=[...]`.

    The type parameter is that of a ticket, which may be anything but `None`. bide holds its lock
    while it calls `try_enter`, `exit` and `ready_in`, so they need none of their own, and must be
    quick.

    Args:
        name: The name in errors, events and metrics.
        max_wait: How long a caller may queue: 0 to try once, `None` for no limit.
    """

    def __init__(self, *, name: str | None = None, max_wait: Duration | None = None) -> None:
        super().__init__(_CustomGate(self, name, max_wait))

    @abstractmethod
    def try_enter(self, caller: Caller) -> T | None:
        """Admit the caller at once and return its ticket, or return `None`. No I/O."""

    async def enter(self, caller: Caller) -> T:
        """Wait for a ticket, or raise `self.rejection()`.

        By default callers queue by priority and arrival, within `max_wait` and their deadline. The
        first one tries again after `ready_in()`, and after each `exit`.
        """
        return cast(T, await self._inner.wait_in_line(cast(InnerCaller, caller)))

    def judge(self, outcome: Outcome) -> Verdict:
        """Judge a call that raised, and change nothing. By default it is a failure."""
        return FAILURE

    @abstractmethod
    def exit(self, ticket: T, verdict: Verdict, outcome: Outcome) -> Awaitable[None] | None:
        """Take a ticket back. It runs once for each, maybe on another thread, and must not raise."""

    def ready_in(self) -> float:
        """Return the seconds for which it is known to admit nobody. By default 0."""
        return 0.0

    def rejection(self, retry_after: float | None = None) -> RejectedError:
        """Make the error that refuses a call, with this guard's name."""
        return self._inner.rejection(retry_after or 0.0)


class _Claim(float):
    """A cost of 1 that carries its caller to `try_enter`, and the ticket back."""

    caller: InnerCaller
    ticket: Ticket = None


class _CustomMachine(Machine):
    def __init__(self, guard: Guard[Any]) -> None:
        self._guard = guard

    def delay(self, now: float, cost: Any) -> float:
        cost.ticket = self._guard.try_enter(cost.caller)
        return 0.0 if cost.ticket is not None else self.forecast(now, cost, 0) or math.inf

    def debit(self, now: float, cost: Any) -> Ticket:
        return cost.ticket

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        return max(0.0, self._guard.ready_in())

    def available(self, now: float) -> float:
        return 0.0

    def recheck_in(self, now: float) -> float:
        return _RECHECK_INTERVAL

    def restart(self) -> None:
        pass


class _CustomGate(Gate[_CustomMachine]):
    kind = "custom"
    is_remote = reads_result = True

    def __init__(self, guard: Guard[Any], name: str | None, max_wait: Duration | None) -> None:
        super().__init__(_CustomMachine(guard), name, max_wait)
        self._guard = guard

    def try_enter(self, caller: InnerCaller, cost: float = 1) -> Ticket | None:
        with LOCK:
            return None if self.queue.line else self._guard.try_enter(caller)

    async def enter(self, caller: InnerCaller, cost: float = 1) -> Ticket:
        ticket = self.try_enter(caller)
        try:
            return await self._guard.enter(caller) if ticket is None else ticket
        except RejectedError as rejection:
            sign(rejection, self)
            raise

    async def wait_in_line(self, caller: InnerCaller) -> Ticket:
        claim = _Claim(1)
        claim.caller = caller
        return await super().enter(caller, claim)

    def judge(self, outcome: InnerOutcome) -> Verdict:
        return self._guard.judge(outcome)

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        try:
            with LOCK:
                self.queue.wake_first()
                pending = self._guard.exit(ticket, verdict, outcome)
        except Exception as error:  # or it would take the call's result, and the others' tickets
            report.log_failure(self._guard.exit, error)
            return None
        return self._finish_exit(pending) if inspect.isawaitable(pending) else None

    async def _finish_exit(self, pending: Awaitable[None]) -> None:
        try:
            await pending
        except Exception as error:
            report.log_failure(self._guard.exit, error)
        finally:
            with LOCK:
                self.queue.wake_first()

    def describe(self) -> str:
        return f"{self.queue.waiting} waiting"
