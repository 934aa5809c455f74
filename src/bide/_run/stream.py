"""`policy.stream`: an iterator under a policy, which goes on from its last item after a failure.

One `Try` lasts as long as one connection, and holds the guards throughout. It runs only while an
item is awaited, so neither its timer nor its context ever applies to the consumer.
"""

import functools
import math
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

from .._callables import callback
from .._errors import MisuseError, TotalTimeoutError, TryAgain, leave_note
from .._guards.protocol import NEUTRAL, InnerOutcome
from .._runtime import Runtime, async_runtime, read_clock, run_blocking
from .._runtime.context import Limit, limits
from .._runtime.frames import runtime_of_loop
from .._runtime.stopping import Stopped, unless_stopped
from .call import Call
from .forms import check_blocking
from .plan import Plan
from .source import END, Source, SourceInTask
from .trial import Try

T = TypeVar("T")

_HOW = (
    "iterate a stream inside its block: `async with policy.stream(...) as items` and `async for`, "
    "or in blocking code `with` and `for`"
)
_READING = "another task or thread is waiting for this stream's next item"
_BROKEN = "this stream has ended with an error, or with a cancellation of the wait for an item"
_STOPPED = object()


async def _or_stop(call: Call, runtime: Runtime, read: Callable[[], Awaitable[Any]]) -> Any:
    """Return `await read()`, or `_STOPPED`. A healthy feed has no other wait for `stop` to end."""
    stop = call.plan.stop
    assert stop is not None
    try:
        return _STOPPED if stop.is_set() else await unless_stopped(stop, runtime, read)
    except Stopped:
        return _STOPPED


class _StreamCall(Call):
    may_restart = True

    def decide(self, outcome: InnerOutcome, serial: int) -> Exception | None:
        if self.may_restart or (error := outcome.error) is None:
            return super().decide(outcome, serial)
        if self.accepts(error):
            leave_note(
                error, "bide did not retry the stream: it has given items, and has no resume"
            )
        return self.pass_on(error)

    def follow(self, ambient: Limit | None) -> None:
        """Each wait for an item obeys the deadline that it is in."""
        if ambient is not self.ambient and not (ambient is not None and ambient.has_fired()):
            self.ambient, self.is_plain = ambient, False


class Stream(Generic[T]):
    """What `Policy.stream` returns. Iterate it inside its `async with` or `with` block."""

    def __init__(
        self, plan: Plan, start: Callable[[], Any], resume: Callable[[Any], Any] | None
    ) -> None:
        if plan.until is not None or plan.hedge is not None:
            raise TypeError(
                "until and hedge do not apply to a stream: use replace(until=None, hedge=None)"
            )
        self._plan, self._start = plan, callback("start", start, may_be_async=True)
        self._resume = None if resume is None else callback("resume", resume, may_be_async=True)
        self._runtime: Runtime | None = None
        self._refusal: str | None = _HOW  # why it cannot be read now
        self._has_ended = False
        self._call: _StreamCall | None = None
        self._try: Try | None = None
        self._source: Source | SourceInTask | None = None
        self._last: Any = END
        self._handed_over_at = 0.0

    async def __aenter__(self) -> Self:
        return self._enter(async_runtime())

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._exit(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        item: T = await self._read(is_async=True)
        if item is END:
            raise StopAsyncIteration
        return item

    def __enter__(self) -> Self:
        check_blocking(self._plan)
        return self._enter(runtime_of_loop(sys._getframe(1)))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_blocking(self._exit(error))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        item: T = run_blocking(self._read(is_async=False))
        if item is END:
            raise StopIteration
        return item

    def _enter(self, runtime: Runtime) -> Self:
        if self._runtime is not None:
            raise MisuseError("a stream runs once: call policy.stream() again")
        self._runtime, self._refusal = runtime, None
        return self

    async def _read(self, *, is_async: bool) -> Any:
        runtime = self._runtime
        if runtime is None or runtime.is_async != is_async or self._refusal:
            raise MisuseError(self._refusal or _HOW)
        if self._has_ended:
            return END
        if (call := self._call) is None:
            call = self._call = _StreamCall(self._plan, runtime, self._plan.name, read_clock())
        elif call.deadline < math.inf:  # the consumer's own time is not the stream's
            call.deadline += read_clock() - self._handed_over_at
        call.follow(ambient := limits.get())
        self._refusal = _READING
        try:
            while not await self._try_to_read(call, runtime):
                await call.back_off()
        except BaseException as error:
            # The source is gone. Reading on must not look like the end of the items.
            self._refusal = _BROKEN
            if isinstance(error, KeyboardInterrupt):  # it may have broken into the timer's own code
                limits.set(ambient)
            raise
        self._refusal = None
        if call.deadline < math.inf:
            self._handed_over_at = read_clock()
        return END if self._has_ended else self._last

    async def _try_to_read(self, call: _StreamCall, runtime: Runtime) -> bool:
        """Read one item into `_last`, or the end. Return False if a retry is due."""
        current = self._try
        if is_first := (current is None or self._source is None):
            current = self._try = Try(call)
            if not current.try_enter():
                await current.enter()
        assert current is not None
        current.start()
        try:
            try:
                # A source that never has to wait would give the timer no chance.
                if current.timer is not None and call.seconds_left() <= 0:
                    raise TotalTimeoutError
                read = (self._source or self._connect(current, runtime)).read
                item = await (read() if call.plan.stop is None else _or_stop(call, runtime, read))
            except BaseException as error:
                await self._disconnect(error)
                raise
            if item is END or item is _STOPPED:
                await self._disconnect(None)
        except BaseException as error:
            if not await current.fail(error):
                raise
            current.last_error = None  # or each error's frames would keep the error before it
            return False
        if item is _STOPPED:  # an error, or a part of the items would pass for all of them
            current.stop()
            call.error = TryAgain()
            raise call.give_up("stop", call.number)
        if item is END:
            self._has_ended = True
            await self._succeed(current)
            return True
        current.stop()
        self._last = item
        call.progress()
        if is_first:
            call.may_restart, current.is_traced = self._resume is not None, False
            if current.admission is not None:
                await current.admission.answered()
        return True

    def _connect(self, current: Try, runtime: Runtime) -> Source | SourceInTask:
        if self._resume is None or self._last is END:
            self._source = Source(runtime, self._start)
        else:
            self._source = Source(runtime, functools.partial(self._resume, self._last))
        if runtime.is_async and (current.timer is not None or self._plan.stop is not None):
            self._source = SourceInTask(runtime, self._source)
        return self._source

    async def _disconnect(self, error: BaseException | None) -> None:
        source, self._source = self._source, None
        if source is not None:
            await source.close(error)

    async def _succeed(self, current: Try) -> None:
        if pending := current.succeed():
            await pending
        current.call.succeed()

    async def _exit(self, error: BaseException | None) -> None:
        current, self._try = self._try, None
        is_healthy = error is None and not (self._refusal or self._has_ended)
        self._refusal, self._last = _HOW, END
        if current is None:
            return
        try:
            await self._disconnect(error)
            if is_healthy:
                await self._succeed(current)
        finally:
            current.stop()  # a KeyboardInterrupt may have come between the steps of a read
            current.call.abandon()
            # The errors' frames hold this stream, a cycle that would keep them.
            current.call.error = current.last_error = None
            if current.admission is not None and (pending := current.admission.release(NEUTRAL)):
                await pending
