"""Ending a wait when the user's `stop` event is set."""

import contextlib
import inspect
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import anyio

from .cancellation import Runtime
from .clock import current_clock
from .parking import Parker, ThreadParker

T = TypeVar("T")

# A `threading.Event` cannot be awaited, nor waited for together with a lock.
_POLL_INTERVAL = 0.02


class Stop(Protocol):
    """An event of threading, multiprocessing, asyncio, anyio or trio."""

    def is_set(self) -> bool: ...


class Stopped(Exception):
    pass


def check_stop(stop: Any) -> Stop | None:
    if stop is not None and (isinstance(stop, type) or not hasattr(stop, "is_set")):
        raise TypeError(f"stop must be an event, such as threading.Event(), not {stop!r}")
    return stop


class _WatchingParker(ThreadParker):
    __slots__ = ("_stop",)

    def __init__(self, stop: Stop) -> None:
        super().__init__()
        self._stop = stop

    async def park(self, timeout: float) -> None:
        while timeout > 0 and not self.is_woken():
            if self._stop.is_set():
                raise Stopped
            await super().park(min(timeout, _POLL_INTERVAL))
            timeout -= _POLL_INTERVAL


class _Watching(Runtime):
    def __init__(self, stop: Stop, runtime: Runtime) -> None:
        super().__init__()
        self._stop, self._runtime = stop, runtime

    def parker(self) -> Parker:
        if self._stop.is_set():
            raise Stopped
        self._runtime.parker()  # which may refuse to wait at all
        return _WatchingParker(self._stop)


def watching(stop: Stop | None, runtime: Runtime) -> Runtime:
    """The runtime whose waits to pass to `unless_stopped`."""
    return runtime if stop is None or runtime.is_async else _Watching(stop, runtime)


async def unless_stopped(stop: Stop, runtime: Runtime, wait: Callable[[], Awaitable[T]]) -> T:
    """Return `await wait()`, or raise `Stopped` if it has to wait while `stop` is set."""
    if not runtime.is_async:
        return await wait()

    async def watch() -> None:
        await _until_set(stop, runtime)
        group.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            result = await wait()
            group.cancel_scope.cancel()
            return result
    except BaseExceptionGroup as wrapped:
        error = wrapped.exceptions[0]
    else:
        error = Stopped()
    try:
        raise error
    finally:
        del error  # or the error would keep this frame, and the frame the error


class _Poller:
    """Of the tasks of one loop that wait for one event, only the first polls it."""

    def __init__(self) -> None:
        self.turn = anyio.Lock(fast_acquire=True)


_pollers: weakref.WeakValueDictionary[tuple[int, int], _Poller] = weakref.WeakValueDictionary()


async def _until_set(event: Any, runtime: Runtime) -> None:
    if inspect.iscoroutinefunction(getattr(event, "wait", None)):
        with contextlib.suppress(RuntimeError):  # it belongs to another loop, but can be polled
            await event.wait()
    if not event.is_set():
        poller = _pollers.setdefault((id(event), id(runtime.loop())), _Poller())
        clock = current_clock()
        async with poller.turn:
            while not event.is_set():
                await runtime.sleep_until(clock, clock() + _POLL_INTERVAL)
