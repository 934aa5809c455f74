"""Clocks, sleeping, parking and waking: the only file that knows asyncio from trio from threads.

Every wait in bide is written once, as a coroutine over a `Runtime`. The `BLOCKING` runtime never
suspends, so `run_blocking` can run those same coroutines from plain code.
"""

import asyncio
import contextlib
import contextvars
import math
import sys
import threading
import weakref
from asyncio import _get_running_loop, current_task
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import anyio

from .._errors import related

if TYPE_CHECKING:
    from anyio.abc import AsyncBackend

_library: Any
try:
    from sniffio import thread_local as _library  # trio sets its name while it runs
except ImportError:  # trio requires sniffio, so there is no trio either
    _library = SimpleNamespace(name=None)

T = TypeVar("T")
Clock: TypeAlias = Callable[[], float]

# Seconds below which a wait is over. Without it, rounding would spin under virtual time.
EPSILON = 1e-9
# Event loops time in whole milliseconds, and uvloop rounds anything shorter down to a spin.
_SHORTEST_PARK = 0.001
# Far below the most that any platform's timers take. Every caller of `park` loops.
_LONGEST_PARK = 86_400.0
# A task that makes two such runs of uncontended entries in a row is made to yield.
_ENTRIES_PER_RUN = 32
# The effective deadline inside a cancelled scope.
_CANCELLED = -math.inf


class Parker:
    """One wait of one task or thread. `wake` works from any thread, also before `park`."""

    __slots__ = ()
    blocks = False

    def wake(self) -> None:
        raise NotImplementedError

    def is_woken(self) -> bool:
        raise NotImplementedError

    async def park(self, timeout: float) -> None:
        raise NotImplementedError

    def is_dead(self) -> bool:
        """Whether the waiter can never run again."""
        return False


class _ThreadParker(Parker):
    """A bare lock, because a `KeyboardInterrupt` can break `threading.Event` halfway."""

    __slots__ = ("_lock", "_woken")
    blocks = True

    def __init__(self) -> None:
        self._woken = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self) -> None:
        self._woken = True
        with contextlib.suppress(RuntimeError):  # woken twice
            self._lock.release()

    def is_woken(self) -> bool:
        return self._woken

    async def park(self, timeout: float) -> None:
        if not self._woken:
            self._lock.acquire(timeout=min(timeout, _LONGEST_PARK))


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class _AsyncioParker(Parker):
    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self) -> None:
        loop = self._future.get_loop()
        # With no task running this may be a signal handler, and the selector needs waking too.
        if _get_running_loop() is loop and current_task(loop) is not None:
            _resolve(self._future)
        else:
            with contextlib.suppress(RuntimeError):  # the loop is closed: see `is_dead`
                loop.call_soon_threadsafe(_resolve, self._future)

    def is_woken(self) -> bool:
        return self._future.done()

    async def park(self, timeout: float) -> None:
        future = self._future
        if timeout == math.inf:
            return await future
        timer = future.get_loop().call_later(timeout, _resolve, future)
        try:
            await future
        finally:
            timer.cancel()

    def is_dead(self) -> bool:
        return self._future.get_loop().is_closed()


def _trio() -> Any:
    """The trio module, which is loaded wherever this is called."""
    return sys.modules["trio"]


class _TrioParker(Parker):
    __slots__ = ("_event", "_thread", "_token")

    def __init__(self) -> None:
        self._event = _trio().Event()
        self._token = _trio().lowlevel.current_trio_token()
        self._thread = threading.get_ident()

    def wake(self) -> None:
        if threading.get_ident() == self._thread and _trio().lowlevel.in_trio_task():
            self._event.set()
        else:
            with contextlib.suppress(_trio().RunFinishedError):
                self._token.run_sync_soon(self._event.set)

    def is_woken(self) -> bool:
        return bool(self._event.is_set())

    async def park(self, timeout: float) -> None:
        if timeout == math.inf:
            await self._event.wait()
        else:
            with _trio().move_on_after(timeout):
                await self._event.wait()


class FakeClock:
    """A clock that can jump, as tests use. Guards tell clocks apart by identity."""

    def __init__(self, read: Clock, jump: Callable[[float], None]) -> None:
        self._read = read
        self.jump = jump

    def __call__(self) -> float:
        return self._read()

    async def park(self, parker: Parker, timeout: float, certain: bool) -> None:
        timeout = max(timeout, 1e-6)  # enough to move a large float
        if not parker.blocks:
            return await parker.park(timeout)
        # The loop that would move this clock is the one that is blocked.
        if not certain:
            await parker.park(timeout)
        if not parker.is_woken() and timeout < math.inf:
            self.jump(timeout)


# `bide.testing` puts its clocks here: under a virtual asyncio loop, or under None for everyone.
fake_clocks: dict[object, FakeClock] = {}
_mock_clocks: "weakref.WeakKeyDictionary[object, FakeClock]" = weakref.WeakKeyDictionary()


def current_clock() -> Clock:
    if _library.name == "trio":
        lowlevel = _trio().lowlevel
        clock = lowlevel.current_clock()
        if hasattr(clock, "jump"):  # a MockClock; one that is reused counts as new in each run
            run = lowlevel.current_trio_token()
            if run not in _mock_clocks:
                _mock_clocks[run] = FakeClock(clock.current_time, clock.jump)
            return _mock_clocks[run]
    if fake_clocks:
        return fake_clocks.get(_get_running_loop()) or fake_clocks.get(None) or monotonic
    return monotonic


def read_clock() -> float:
    return current_clock()() if fake_clocks or _library.name else monotonic()


def park(parker: Parker, clock: Clock, timeout: float, *, certain: bool) -> Awaitable[None]:
    """Wait to be woken, for about `timeout` at most.

    `certain` says that only time is awaited, not somebody's work, so that a test may skip it.
    """
    if isinstance(clock, FakeClock):
        return clock.park(parker, timeout, certain)
    return parker.park(max(timeout, _SHORTEST_PARK))


def loop_thread() -> int:
    """This thread's id if an event loop is running on it, else 0."""
    return threading.get_ident() if _get_running_loop() or _library.name == "trio" else 0


class Runtime:
    """How to wait and how cancellation shows, here for plain threads."""

    is_async = False
    parker: Callable[[], Parker] = _ThreadParker

    def __init__(self) -> None:
        # Attributes, not methods, which saves a call on every entry of a guard.
        # What is running: the task, or the thread.
        self.task: Callable[[], object] = threading.current_thread
        # What `is_interrupted` must know from before the user's code ran.
        self.mark: Callable[[], Any] = sys.exception

    def loop(self) -> object:
        """What runs this waiter: the event loop, or the thread."""
        return threading.current_thread()

    def is_cancelled(self) -> bool:
        """Whether the caller is inside a cancelled scope."""
        return False

    def may_enter(self) -> bool:
        """Whether a limiter or bulkhead may admit the caller without a checkpoint."""
        return True

    async def checkpoint(self) -> None:
        pass

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> object:
        """Run `work`, which must not raise, beyond the caller's cancellation. Keep the result."""
        thread = threading.Thread(target=lambda: run_blocking(work()), name="bide", daemon=True)
        thread.start()
        return thread

    async def sleep_until(self, clock: Clock, deadline: float) -> None:
        """Always a checkpoint, and never early, although timers can be."""
        if deadline - clock() <= EPSILON:
            await self.checkpoint()
        while (left := deadline - clock()) > EPSILON:
            await park(self.parker(), clock, left, certain=True)
        if self.is_cancelled():  # in the same tick as the timer
            await self.checkpoint()

    def is_interrupted(self, error: Exception, mark: Any) -> bool:
        """Whether `error` may stem from a cancellation, and so is not to be retried or counted.

        If the error has replaced a cancellation that would not come again by itself, this raises
        that cancellation anew.
        """
        links = related(error, stop=mark)
        if any(isinstance(link, KeyboardInterrupt) for link in links):
            raise KeyboardInterrupt from error
        # A plain `with` in a task may have awaits inside it.
        return is_task_cancelled() and _has_cancellation(links)


def _has_cancellation(links: list[BaseException]) -> bool:
    cancelled = anyio.get_cancelled_exc_class()
    return any(isinstance(link, cancelled) for link in links)


class _Streak:
    """A thread's uncontended entries. Shared, the count could always run out on another."""

    __slots__ = ("entries_left", "suspect")

    def __init__(self) -> None:
        self.entries_left = _ENTRIES_PER_RUN
        self.suspect: object = None  # the task that ended the last run


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streak = _Streak()


def cancel_requests() -> int:
    """The async runtimes' `mark`: how often `Task.cancel()` has been called on this task."""
    if (loop := _get_running_loop()) is None or (task := current_task(loop)) is None:
        return 0
    return task.cancelling()


class AsyncRuntime(Runtime):
    is_async = True

    def __init__(self, task: Callable[[], object]) -> None:
        self.task = task
        self._backend: type[AsyncBackend] | None = None
        self._deadline: Clock = lambda: self._find_backend().current_effective_deadline()
        self._thread = _PerThread()
        self.mark = cancel_requests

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
            if streak.suspect == task:
                return False
            streak.suspect, streak.entries_left = task, _ENTRIES_PER_RUN
        return self._deadline() != _CANCELLED

    async def checkpoint(self) -> None:
        self._thread.streak.suspect = None
        await (self._backend or self._find_backend()).checkpoint()

    def cancel_after(self, seconds: float) -> "anyio.CancelScope":
        backend = self._backend or self._find_backend()
        return backend.create_cancel_scope(deadline=backend.current_time() + seconds)

    def is_interrupted(self, error: Exception, mark: Any) -> bool:
        return self.is_cancelled()

    def stems_from_cancellation(self, error: BaseException) -> bool:
        return _has_cancellation(related(error))

    def has_cancel_request(self, task: Any, mark: int) -> bool:
        """Whether `Task.cancel()` has been called on `task` since `mark`."""
        return False


class _Trio(AsyncRuntime):
    parker = _TrioParker

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> object:
        return _trio().lowlevel.spawn_system_task(work, name="bide")

    def loop(self) -> object:
        return _trio().lowlevel.current_trio_token()


class _Asyncio(AsyncRuntime):
    parker = _AsyncioParker

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> object:
        # Not create_task(): an eager task factory would run it inside the caller.
        return asyncio.Task(work(), name="bide", context=contextvars.Context())

    def loop(self) -> object:
        return _get_running_loop()

    def has_cancel_request(self, task: Any, mark: int) -> bool:
        return bool(task.cancelling() > mark)

    def is_interrupted(self, error: Exception, mark: Any) -> bool:
        if self.is_cancelled():
            return True
        if cancel_requests() <= mark:
            return False
        if sys.version_info < (3, 13):
            _withdraw_stale_requests(error, mark)
            if cancel_requests() <= mark:
                return False
            if not self.stems_from_cancellation(error):
                # Perhaps a stale request, of a task group whose error the body swallowed.
                # Neither retrying nor raising a cancellation is safe, so the error goes on.
                return True
        raise asyncio.CancelledError from error


def _withdraw_stale_requests(error: Exception, mark: int) -> None:
    """Undo what a failed `asyncio.TaskGroup` leaves in `Task.cancelling()` before Python 3.13.

    A child that fails while the group waits in `__aexit__` cancels the parent, and the request is
    never withdrawn. Only the group's private state tells that from a real cancellation; the two
    versions that need this no longer change.
    """
    task = current_task()
    for link in related(error):
        traceback = link.__traceback__ if isinstance(link, BaseExceptionGroup) else None
        while traceback is not None and task is not None and task.cancelling() > mark:
            if traceback.tb_frame.f_globals is vars(asyncio.taskgroups):
                names = traceback.tb_frame.f_locals
                if names["et"] is None and names["self"]._parent_cancel_requested:
                    names["self"]._parent_cancel_requested = False
                    task.uncancel()
            traceback = traceback.tb_next


BLOCKING = Runtime()
_ASYNCIO = _Asyncio(current_task)
_TRIO = _Trio(lambda: _trio().lowlevel.current_task())


def async_runtime() -> AsyncRuntime:
    return _TRIO if _library.name == "trio" else _ASYNCIO


def running_loop() -> object:
    """The event loop that runs on this thread, as `Runtime.loop` gives it, or None."""
    return async_runtime().loop()


def mark_and_time() -> tuple[int, float]:
    """`cancel_requests()` and `read_clock()`, for less than the two in an asyncio task."""
    if fake_clocks or (loop := _get_running_loop()) is None or (task := current_task(loop)) is None:
        return cancel_requests(), read_clock()
    return task.cancelling(), monotonic()


def is_task_cancelled() -> bool:
    """Whether a task is running, and is being cancelled. Safe to ask from anywhere."""
    if _library.name == "trio":
        return bool(_trio().lowlevel.in_trio_task()) and _TRIO.is_cancelled()
    if _get_running_loop() is None or current_task() is None:
        return False
    return cancel_requests() > 0 or _ASYNCIO.is_cancelled()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise TypeError("a blocking form had to await something: use the async form")
