"""Work in a task or thread of its own, which its owner cancels and then waits for.

Unlike a task group, a job puts no cancel scope around its owner. So it can outlive the call that
started it, and its owner may be an async generator.
"""

import asyncio
import contextlib
import math
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, TypeAlias, TypeVar

import anyio

from .cancellation import Runtime
from .parking import Abandoned, Abandonment, this_thread

T = TypeVar("T")
Work: TypeAlias = Callable[[], Awaitable[None]]

# Turns of the event loop that a cancellation may take to reach its task.
_TURNS_TO_CANCEL = 3


class Job:
    """Runs `work`, which must let out nothing but the job's own cancellation."""

    def __init__(self, runtime: Runtime, work: Work) -> None:
        self._runtime = runtime
        self._work = work
        self._scope = anyio.CancelScope() if runtime.is_async else None
        self._handle: object = None
        self._ended = runtime.parker()
        self._abandonment = Abandonment()

    def start(self) -> None:
        self._handle = self._runtime.spawn(self._run)

    async def _run(self) -> None:
        try:
            if self._scope is None:
                this_thread.abandonment = self._abandonment
                self._handle = threading.current_thread()  # in case Ctrl-C broke into `start`
            with self._scope or contextlib.suppress(Abandoned):
                if not self._abandonment.is_set:
                    await self._work()
        finally:
            del self._work
            self._ended.wake()

    def cancel(self) -> None:
        """Cancel a task. A thread's code runs on, but each of its waits in bide raises."""
        self._abandonment.set()
        if self._scope is not None and not self._ended.is_woken():  # cancelling a scope is slow
            self._scope.cancel()

    async def wait(self) -> None:
        if isinstance(self._handle, threading.Thread):
            self._handle.join()
        elif isinstance(self._handle, asyncio.Task):
            # Not `_ended`: a task that is cancelled before its first step runs none of its code.
            if not self._handle.done():
                await asyncio.wait([self._handle])
        elif self._handle is not None:
            await self._ended.park(math.inf)


async def finish(runtime: Runtime, jobs: list[Job]) -> None:
    """Cancel `jobs` and wait for them. Only `KeyboardInterrupt` cuts that wait short."""
    for job in jobs:
        job.cancel()
    # Oldest first, because one job may be in the midst of starting the next.
    left, cancellations = jobs[::-1], []
    with anyio.CancelScope(shield=True) if runtime.is_async else contextlib.nullcontext():
        while left:
            try:
                await left[-1].wait()
                left.pop()
            except asyncio.CancelledError as cancellation:  # `Task.cancel()` pierces a shield
                cancellations.append(cancellation)
    if cancellations:
        raise cancellations.pop()


@types.coroutine
def in_context(
    context: Context, coroutine: Coroutine[Any, Any, T], owner: anyio.TaskInfo | None = None
) -> Generator[Any, Any, T]:
    """Await `coroutine` with the context variables of `context`, for less than a task costs.

    If `owner` has been cancelled, it first gets the turns that it needs to cancel this job. So no
    call begins after a cancellation.
    """
    step: Callable[[Any], Any] = coroutine.send
    reply = None
    while True:
        try:
            if owner is not None and _is_being_cancelled(owner):
                for _ in range(_TURNS_TO_CANCEL):
                    yield from anyio.lowlevel.cancel_shielded_checkpoint().__await__()
        except BaseException as error:
            step, reply = coroutine.throw, error
        try:
            request = context.run(step, reply)
        except StopIteration as finished:
            result: T = finished.value
            return result
        finally:
            reply = None  # an error's traceback leads to this frame
        try:
            step, reply = coroutine.send, (yield request)
        except BaseException as error:
            step, reply = coroutine.throw, error


def _is_being_cancelled(task: anyio.TaskInfo) -> bool:
    try:
        return task.has_pending_cancellation()
    except AttributeError:  # anyio's answer for a trio task that has ended
        return False
