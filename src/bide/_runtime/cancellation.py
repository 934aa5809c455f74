"""How code waits, and how a cancellation shows, in threads, on asyncio and on trio.

Every wait in bide is written once, as a coroutine over a `Runtime`. The `BLOCKING` runtime never
suspends, so `run_blocking` can run those same coroutines from plain code.

A *baseline* is what was already being cancelled when the user's code began, as it is in cleanup
code. Only a cancellation beyond the baseline counts against a call.
"""

import asyncio
import contextlib
import contextvars
import math
import sys
import threading
import weakref
from asyncio import _get_running_loop, current_task
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from .._errors import related
from .clock import EPSILON, Clock, current_clock, is_frozen, library, trio
from .parking import Abandoned, AsyncioParker, Parker, ThreadParker, TrioParker, is_abandoned, park
from .taskgroups import withdraw_stale_requests

if TYPE_CHECKING:
    from anyio.abc import AsyncBackend, TaskGroup

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, None]]

# A task that makes two such runs of uncontended entries in a row is made to yield.
_ENTRIES_PER_RUN = 32
# The effective deadline inside a cancelled scope.
_CANCELLED = -math.inf


def loop_thread() -> int:
    """This thread's id if an event loop is running on it, else 0."""
    return threading.get_ident() if _get_running_loop() or library.name == "trio" else 0


class Runtime:
    """The runtime of plain threads, and the base of the others."""

    is_async = False
    parker: Callable[[], Parker] = ThreadParker

    def __init__(self) -> None:
        # Attributes, not methods, which saves a call on every entry of a guard.
        self.task: Callable[[], Any] = threading.current_thread
        self.baseline: Callable[[], Any] = sys.exception

    def loop(self) -> object:
        """What runs this waiter: the event loop, or the thread."""
        return threading.current_thread()

    def is_cancelled(self) -> bool:
        """Whether the caller is inside a cancelled scope, or a thread of a `map` that stopped."""
        return is_abandoned()

    def may_enter(self) -> bool:
        """Whether a limiter or bulkhead may admit the caller without a checkpoint."""
        return True

    async def checkpoint(self) -> None:
        if is_abandoned():
            raise Abandoned

    def spawn(self, work: Work) -> object:
        """Run `work`, which must not raise, beyond the caller's cancellation. Keep the result."""
        thread = threading.Thread(target=lambda: run_blocking(work()), name="bide", daemon=True)
        thread.start()
        return thread

    async def sleep_until(self, clock: Clock, deadline: float) -> None:
        """Always a checkpoint, and never early, although timers can be."""
        if deadline - clock() <= EPSILON:
            await self.checkpoint()
        else:
            while (left := deadline - clock()) > EPSILON:
                await park(self.parker(), clock, left, certain=True)
        if self.is_cancelled():  # in the same tick as the timer
            await self.checkpoint()

    def is_interrupted(self, error: Exception, baseline: Any) -> bool:
        """Whether `error` may stem from a cancellation, and so is not to be retried or counted.

        If the error has replaced a cancellation that would not come again by itself, this raises
        that cancellation anew.
        """
        links = related(error, stop=baseline)
        for link in links:
            if isinstance(link, KeyboardInterrupt):
                raise KeyboardInterrupt from error
        # A plain `with` in a task may have awaits inside it.
        return is_task_cancelled() and _has_cancellation(links)


def _has_cancellation(links: list[BaseException]) -> bool:
    cancelled = anyio.get_cancelled_exc_class()
    return any(isinstance(link, cancelled) for link in links)


class _Streak:
    """A thread's uncontended entries. Shared, the count could always run out on another."""

    __slots__ = ("entries_left", "last_task")

    def __init__(self) -> None:
        self.entries_left = _ENTRIES_PER_RUN
        self.last_task: object = None  # the one that ended the last run


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streak = _Streak()


def cancel_requests() -> int:
    """The async runtimes' baseline: how often `Task.cancel()` has been called on this task."""
    if (loop := _get_running_loop()) is None or (task := current_task(loop)) is None:
        return 0
    return task.cancelling()


class AsyncRuntime(Runtime):
    is_async = True

    def __init__(self, task: Callable[[], Any]) -> None:
        self.task = task
        self.baseline = cancel_requests
        self._backend: type[AsyncBackend] | None = None
        self._deadline: Clock = lambda: self._find_backend().current_effective_deadline()
        self._thread = _PerThread()

    def _find_backend(self) -> "type[AsyncBackend]":
        # Kept, because most of the cost of anyio's own functions is in finding this.
        self._backend = anyio.lowlevel.current_token().backend_class
        self._deadline = self._backend.current_effective_deadline
        return self._backend

    def is_cancelled(self) -> bool:
        return self._deadline() == _CANCELLED

    def may_enter(self) -> bool:
        streak = self._thread.streak
        streak.entries_left = left = streak.entries_left - 1
        if left <= 0:
            # Yielding for a task that is not in a tight loop would only cost it its place.
            task = weakref.ref(self.task())
            if streak.last_task == task:
                return False
            streak.last_task, streak.entries_left = task, _ENTRIES_PER_RUN
        return self._deadline() != _CANCELLED

    async def checkpoint(self) -> None:
        streak = self._thread.streak
        streak.last_task, streak.entries_left = None, _ENTRIES_PER_RUN
        await (self._backend or self._find_backend()).checkpoint()

    def scope_time(self) -> float:
        """The time on the clock that cancel scopes go by."""
        return (self._backend or self._find_backend()).current_time()

    def cancel_after(self, seconds: float) -> "anyio.CancelScope":
        backend = self._backend or self._find_backend()
        return backend.create_cancel_scope(deadline=backend.current_time() + seconds)

    def leave(
        self, scope: "anyio.CancelScope", raised: BaseException, baseline: int
    ) -> BaseException | None:
        """Exit `scope` on an error. Return what is left of that without its cancellation."""
        try:
            scope.__exit__(type(raised), raised, raised.__traceback__)
        except BaseException as rest_of_group:
            return rest_of_group
        # grpc.aio raises a new CancelledError in place of the scope's, which anyio does not know.
        is_replaced = (
            scope.cancel_called
            and isinstance(raised, asyncio.CancelledError)
            and cancel_requests() <= baseline
            and not self.is_cancelled()
        )
        return None if scope.cancelled_caught or is_replaced else raised

    def start_later(self, group: "TaskGroup", seconds: float, work: Work) -> Callable[[], object]:
        """Start `work` in `group` after `seconds`. Return a function that calls that off."""
        scope, clock = anyio.CancelScope(), current_clock()
        due = clock() + seconds

        async def wait_then_work() -> None:
            with scope:
                await self.sleep_until(clock, due)
            if not scope.cancel_called:
                await work()

        group.start_soon(wait_then_work)
        return scope.cancel

    def call_soon(self, loop: Any, callback: Callable[[], None]) -> None:
        """From any thread, have `loop` call `callback`, unless that loop has ended."""
        raise NotImplementedError

    def is_interrupted(self, error: Exception, baseline: Any) -> bool:
        return self.is_cancelled()

    def stems_from_cancellation(self, error: BaseException) -> bool:
        return _has_cancellation(related(error))

    def has_cancel_request(self, task: Any, baseline: int) -> bool:
        """Whether `Task.cancel()` has been called on `task` since `baseline`."""
        return False


class _Trio(AsyncRuntime):
    parker = TrioParker

    def spawn(self, work: Work) -> object:
        return trio().lowlevel.spawn_system_task(work, name="bide")

    def loop(self) -> object:
        return trio().lowlevel.current_trio_token()

    def call_soon(self, loop: Any, callback: Callable[[], None]) -> None:
        with contextlib.suppress(trio().RunFinishedError):
            loop.run_sync_soon(callback)


class _Asyncio(AsyncRuntime):
    parker = AsyncioParker

    def spawn(self, work: Work) -> object:
        # Not create_task(): an eager task factory would run it inside the caller.
        return asyncio.Task(work(), name="bide", context=contextvars.Context())

    def loop(self) -> object:
        return _get_running_loop()

    def start_later(self, group: "TaskGroup", seconds: float, work: Work) -> Callable[[], object]:
        async def start() -> None:  # anyio finds its backend only in a task
            group.start_soon(work)

        if is_frozen():
            return super().start_later(group, seconds, work)
        # A timer costs a fraction of a task, and most are called off.
        loop = asyncio.get_running_loop()
        pending: list[asyncio.Handle | asyncio.Task[None]] = []

        def fire() -> None:
            pending[0] = asyncio.Task(start())  # in place of the timer, which refers to this list

        pending.append(loop.call_later(seconds, fire))
        return lambda: pending.pop().cancel()

    def call_soon(self, loop: Any, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    def has_cancel_request(self, task: Any, baseline: int) -> bool:
        return bool(task.cancelling() > baseline)

    def is_interrupted(self, error: Exception, baseline: Any) -> bool:
        if self._deadline() == _CANCELLED:
            return True
        if cancel_requests() <= baseline:
            return False
        if sys.version_info < (3, 13):
            withdraw_stale_requests(error, baseline)
            if cancel_requests() <= baseline:
                return False
            if not self.stems_from_cancellation(error):
                # Perhaps a stale request, of a task group whose error the body swallowed.
                # Neither retrying nor raising a cancellation is safe, so the error goes on.
                return True
        raise asyncio.CancelledError from error


BLOCKING = Runtime()
ASYNCIO = _Asyncio(current_task)
TRIO = _Trio(lambda: trio().lowlevel.current_task())


def async_runtime() -> AsyncRuntime:
    return TRIO if library.name == "trio" else ASYNCIO


def running_loop() -> object:
    """The event loop that runs on this thread, as `Runtime.loop` gives it, or None."""
    return async_runtime().loop()


def is_task_cancelled() -> bool:
    """Whether a task is running, and is being cancelled. Safe to ask from anywhere."""
    if library.name == "trio":
        return bool(trio().lowlevel.in_trio_task()) and TRIO.is_cancelled()
    if _get_running_loop() is None or current_task() is None:
        return False
    return cancel_requests() > 0 or ASYNCIO.is_cancelled()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise TypeError("a blocking form had to await something: use the async form")


def current_task_or_thread() -> object:
    """What is running. Safe to ask from anywhere."""
    if library.name == "trio" and trio().lowlevel.in_trio_task():
        return TRIO.task()
    return (_get_running_loop() and current_task()) or threading.current_thread()
