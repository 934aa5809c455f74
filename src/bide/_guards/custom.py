"""The public `Guard`, which users subclass, and what fits one to the inner protocol."""

import contextlib
import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar, cast

import anyio

from .._args import Duration, duration, time_limit
from .._errors import OutOfTime, RejectedError, sign
from .._runtime import AsyncRuntime, async_runtime, loop_thread, read_clock, run_blocking
from .._runtime.context import Priority
from .._runtime.job import Job
from .._runtime.lock import LOCK
from .._telemetry import report
from .gate import Gate
from .machine import Machine
from .protocol import (
    FAILURE,
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    UNUSED,
    Activity,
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
# A shorter wait may be lost in rounding, and would then be asked for again and again.
_SHORTEST_WAIT = 1e-6
# The longest that a call waits for an async `exit`, which then goes on without it.
EXIT_GRACE = 1.0

_exits: set[Job] = set()  # asyncio keeps no task alive by itself

# The private names that a subclass would break its base by using.
_RESERVED = {"_inner", "_blocks", *(name for name in vars(Shell) if name[0] == "_" != name[-1])}


def _reserved(name: str) -> AttributeError:
    return AttributeError(f"bide.guards.Guard uses {name} itself: choose another name")


class Guard(Shell["CustomGate"], ABC, Generic[T]):
    """The base of your own guards. They get `with`, `async with`, `@guard` and `guards=[...]`.

    The type parameter is that of a ticket, which may be anything but `None` and `False`. bide holds
    its lock while it calls `try_enter`, `exit` and `ready_in`, so they need none of their own, and
    must be quick.

    Args:
        name: The name in errors, events and metrics.
        max_wait: How long a caller may queue: 0 to try once, `None` for no limit.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass works without `super().__init__()`, as a dataclass has to.
        guard = super().__new__(cls)
        Shell.__init__(guard, CustomGate(guard), is_listed=cls.__hash__ is object.__hash__)
        return guard

    def __init__(self, *, name: str | None = None, max_wait: Duration | None = None) -> None:
        self.name, self.max_wait = name, max_wait

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _RESERVED.intersection(vars(cls)):
            raise _reserved(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _RESERVED and hasattr(self, name):
            raise _reserved(name)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _blocks=self._blocks)

    @property
    def max_wait(self) -> Duration | None:
        """How long a caller may queue, or `None` for no limit."""
        return None if self._inner.max_wait == math.inf else self._inner.max_wait

    @max_wait.setter
    def max_wait(self, max_wait: Duration | None) -> None:
        self._inner.max_wait = time_limit("max_wait", max_wait)

    # What a subclass writes.

    @abstractmethod
    def try_enter(self, caller: Caller) -> T | None:
        """Admit the caller and return its ticket, or return `None` to make it wait.

        It may be asked many times for one call. To refuse the call, raise `self.rejection()`.
        """

    async def enter(self, caller: Caller) -> T:
        """Wait for a ticket after `try_enter` gave none, or raise `self.rejection()`.

        By default callers queue by priority and arrival, within `max_wait` and their deadline. The
        first one tries again after `ready_in()`, and after each `exit`. An override is held to the
        same two limits, and should wait with `caller.sleep`.
        """
        return cast(T, await self._inner.wait_in_line(cast(_Visit, caller)))

    def judge(self, outcome: Outcome) -> Verdict:
        """Judge a call that returned or raised, and change nothing. By default, errors fail."""
        return SUCCESS if outcome.error is None else FAILURE

    @abstractmethod
    def exit(self, ticket: T, verdict: Verdict, outcome: Outcome) -> Awaitable[None] | None:
        """Take a ticket back. It runs once for each, maybe on another thread, and must not raise.

        If it is async, it runs in a task of its own, which the caller's cancellation leaves alone.
        """

    def ready_in(self) -> Duration:
        """Return the time for which it is known to admit nobody. By default 0."""
        return 0.0

    # What a subclass calls.

    def now(self) -> float:
        """Return the time on bide's clock, which is virtual under `bide.testing`."""
        return read_clock()

    def wake(self) -> None:
        """Let those who wait try again now, after a change that no `exit` made."""
        self._inner.wake()

    def rejection(self, retry_after: Duration | None = None) -> RejectedError:
        """Make the error that refuses a call, with this guard's name."""
        return self._inner.rejection(duration("retry_after", retry_after or 0))


class _Visit:
    """The `Caller` that a guard sees. It is also the inner ticket, and holds the guard's own."""

    ticket: Ticket = None
    is_entering = False

    def __init__(self, caller: InnerCaller, max_wait: float) -> None:
        self.inner, self.is_async = caller, caller.is_async
        self._waits_until = max_wait if max_wait == math.inf else caller.now() + max_wait

    def __repr__(self) -> str:
        return f"<Caller: {self.priority}>"

    @property
    def priority(self) -> Priority:
        return self.inner.priority

    @functools.cached_property
    def notes(self) -> dict[object, Any]:
        notes: dict[object, Any] = self.inner.notes.setdefault(_Visit, {})
        return notes

    def now(self) -> float:
        return self.inner.now()

    def time_left(self) -> float:
        return max(0.0, min(self.inner.time_left(), self._waits_until - self.now()))

    async def sleep(self, seconds: Duration) -> None:
        seconds, left = _seconds(seconds), self.time_left() if self.is_entering else math.inf
        await self.inner.sleep(min(seconds, left))
        if seconds > left:
            raise OutOfTime


class _Claim(float):
    """A cost of 1 that carries its caller through the queue."""

    visit: _Visit


def _seconds(time: Duration) -> float:
    return time.total_seconds() if isinstance(time, timedelta) else time


class _CustomMachine(Machine):
    def __init__(self, guard: Guard[Any]) -> None:
        self._guard = guard

    def delay(self, now: float, cost: Any) -> float:
        """Unlike other machines, it takes the ticket here."""
        return 0.0 if self.try_admit(cost.visit) else self.forecast(now, cost, 0) or math.inf

    def try_admit(self, visit: _Visit) -> bool:
        ticket = self._guard.try_enter(visit)
        if ticket is None or ticket is False:
            return False
        if inspect.iscoroutine(ticket):
            ticket.close()
            raise TypeError("try_enter must be a plain function: wait in `async def enter`")
        visit.ticket = ticket
        return True

    def debit(self, now: float, cost: Any) -> Ticket:
        return cost.visit

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        wait = _seconds(self._guard.ready_in())
        return max(wait, _SHORTEST_WAIT) if 0 < wait < math.inf else 0.0

    def available(self, now: float) -> float:
        return 0.0

    def recheck_in(self, now: float) -> float:
        return _RECHECK_INTERVAL

    def restart(self) -> None:
        pass


class CustomGate(Gate[_CustomMachine]):
    kind = "custom"
    # It is no debit that could be asked without being taken, and its exit may have to be awaited.
    is_remote = reads_result = True

    def __init__(self, guard: Guard[Any]) -> None:
        super().__init__(_CustomMachine(guard), None, None)
        self._guard = guard
        # An error in `judge` or `exit` would take the call's result, and the other guards' tickets.
        self.on_error: Callable[[object, Exception], None] = report.log_failure

    def try_enter(self, caller: InnerCaller, cost: float = 1) -> Ticket | None:
        try:
            return self._try(_Visit(caller, self.max_wait))
        except RejectedError:
            return None  # `enter` raises it again, where it is reported

    def _try(self, visit: _Visit) -> Ticket | None:
        with LOCK:
            if self.queue.line or not self.machine.try_admit(visit):
                return None
            self.machine.in_flight += 1
            return visit

    async def enter(self, caller: InnerCaller, cost: float = 1) -> Ticket:
        visit = _Visit(caller, self.max_wait)
        try:
            if self._try(visit):
                return visit
            if type(self._guard).enter is Guard.enter:
                ticket = await self._guard.enter(visit)
            else:
                ticket = await self._enter_in_time(visit)
        except RejectedError as rejection:
            if type(rejection) is RejectedError and rejection.name is None:
                RejectedError.__init__(rejection, self.name, rejection.retry_after)
            sign(rejection, self)
            raise
        if ticket is None or ticket is False:
            raise self.rejection(0)
        visit.ticket = ticket
        with LOCK:
            self.machine.in_flight += 1
        return visit

    async def _enter_in_time(self, visit: _Visit) -> Ticket:
        """Hold a subclass's own `enter` to the limits. With no time left, it still gets a try."""
        caller, left, visit.is_entering = visit.inner, visit.time_left(), True
        is_deadline = caller.time_left() < self.max_wait
        with contextlib.ExitStack() as limits:
            limits.callback(setattr, visit, "is_entering", False)
            limits.enter_context(contextlib.suppress(OutOfTime))
            if caller.is_async and 0 < left < math.inf:
                limits.enter_context(cast(AsyncRuntime, caller.runtime).cancel_after(left))
            return await self._guard.enter(visit)
        raise OutOfTime if is_deadline else self.rejection(0)

    async def wait_in_line(self, visit: _Visit) -> Ticket:
        claim = _Claim(1)
        claim.visit = visit
        try:
            await super().enter(visit.inner, claim)
        except BaseException:
            if visit.ticket is not None and (pending := self._give_back(visit, UNUSED, NO_OUTCOME)):
                await pending
            raise
        ticket, visit.ticket = visit.ticket, None
        return ticket

    def wake(self) -> None:
        with LOCK:
            self.queue.wake_first()

    def judge(self, outcome: InnerOutcome) -> Verdict:
        try:
            verdict = NEUTRAL if outcome.is_cut_short else self._guard.judge(outcome)
            if not isinstance(verdict, Verdict):
                raise TypeError(f"judge must return a Verdict, not {verdict!r}")
        except Exception as error:
            self.on_error(self._guard.judge, error)
            return NEUTRAL
        return verdict

    def exit(self, ticket: _Visit, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        if verdict is SUCCESS and outcome.error is None:
            verdict = self.judge(outcome)
        with LOCK:
            self.machine.in_flight = max(0, self.machine.in_flight - 1)
        return self._give_back(ticket, verdict, outcome)

    def _give_back(self, visit: _Visit, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        ticket, visit.ticket = visit.ticket, None
        try:
            with LOCK:
                self.queue.wake_first()
                rest = self._guard.exit(ticket, verdict, outcome)
            if not inspect.isawaitable(rest):
                return None
            if not (visit.is_async and loop_thread()):
                run_blocking(self._finish_exit(rest))
                return None
            job = Job(async_runtime(), lambda: self._finish_exit(rest, job))
            _exits.add(job)
            job.start()
        except Exception as error:
            self.on_error(self._guard.exit, error)
            return None
        return _wait_for(job)

    async def _finish_exit(self, rest: Awaitable[None], job: Job | None = None) -> None:
        try:
            await rest
        except Exception as error:
            self.on_error(self._guard.exit, error)
        finally:
            _exits.discard(job)
            self.wake()

    def activity(self) -> Activity:
        is_used = self.machine.in_flight or self.queue.waiting
        return Activity.IN_USE if is_used else Activity.REMEMBERS

    def gauges(self) -> dict[str, object]:
        return super().gauges() | {"in_use": self.machine.in_flight}

    def after_fork(self) -> None:
        super().after_fork()
        self.machine.in_flight = 0

    def describe(self) -> str:
        return f"{self.machine.in_flight} in use, {self.queue.waiting} waiting"


async def _wait_for(job: Job) -> None:
    with anyio.move_on_after(EXIT_GRACE, shield=True):
        await job.wait()
