"""The workers of `map`, and its record of the items.

An item is in `taken` from when it is read until its result is handed over. On its way it passes
through `_queued`, a worker, `_done`, perhaps `_early` (finished before its turn), and `_ready`.
Busy workers take no lock: with threads, a contended lock would cost a switch for every item.

A plain iterable is read by the consumer, because a database cursor may belong to its thread. An
async one is read by a task of its own, so that results still flow while it has nothing to give.
"""

import asyncio
import contextlib
import contextvars
import inspect
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from operator import length_hint
from typing import Any, Generic, TypeVar

import anyio

from .._callables import name_of
from .._errors import MisuseError
from .._match import Matcher, matches
from .._runtime import EPSILON, Parker, Runtime, current_clock, fallbacks, is_task_cancelled, park
from .._runtime.context import Change
from .._runtime.job import Job, Work, finish, in_context
from .progress import Bar
from .stall import Stall

Item = TypeVar("Item")
Value = TypeVar("Value")

# How many results may wait behind a slow item, for each worker. It bounds an ordered map's memory.
_EARLY_PER_WORKER = 64
_REDRAW_EVERY = 0.5
_MOST_SCOUTS = 3


class Result(Generic[Item, Value]):
    """What became of one item of a `map`.

    Attributes:
        index: The item's position in `items`, from 0.
        item: The item.
        error: What the function raised, or `None`.
    """

    __slots__ = ("_value", "error", "index", "item")

    def __init__(self, index: int, item: Item, value: Any, error: Exception | None) -> None:
        self.index = index
        self.item = item
        self.error = error
        self._value: Value = value

    @property
    def value(self) -> Value:
        """What the function returned. If it failed, this raises its error."""
        if self.error is not None:
            raise self.error
        return self._value

    def __repr__(self) -> str:
        outcome = f"value={self._value!r}" if self.error is None else f"error={self.error!r}"
        return f"Result(item={self.item!r}, {outcome})"


class Batch:
    """One run of a `map`, on tasks or on threads."""

    def __init__(
        self,
        runtime: Runtime,
        fn: Callable[[Any], Any],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        concurrency: int,
        ordered: bool,
        stop_on: Matcher,
        max_wait: float,
        bar: Bar | None,
    ) -> None:
        self.runtime = runtime
        self.taken: dict[int, Any] = {}
        self._fn, self._stop_on = fn, stop_on
        self._concurrency = concurrency
        self._reach = 2 * concurrency  # the items to hold; more while there is scouting
        self._scouts: set[int] = set()  # items that run besides the workers
        self._queued: deque[int] = deque()
        self._done: deque[Result[Any, Any]] = deque()
        self._early: dict[int, Result[Any, Any]] = {}
        self._ready: deque[Result[Any, Any]] = deque() if ordered else self._done
        self._read = self._next_in_order = 0
        self._has_more = True
        self._is_stopped = False
        self._error: BaseException | None = None  # to raise after the last result

        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._busy = 0  # workers that are not idle
        self._waking = 0  # workers that were called to the queue, and have not yet arrived
        self._idle: list[Parker] = []
        self._consumers: dict[Parker, None] = {}
        self._reader: Parker | None = None

        self._clock = current_clock()
        self._stall = Stall(max_wait, self._clock, lambda: self._busy, self._wake_consumers)
        self._context = contextvars.copy_context()
        self._context.run(Change(batch=self._stall).__enter__)
        self._context.run(fallbacks.innermost.set, None)  # an item's error never reaches them
        self._host = anyio.get_current_task() if runtime.is_async else None

        self._source: Iterator[tuple[int, Any]] | None = None
        self._may_block = not isinstance(items, Sized)  # reading on would then hold up a result
        if runtime.is_async and isinstance(items, AsyncIterable):
            context = contextvars.copy_context()
            self._new_job(lambda: in_context(context, self._read_async(items))).start()
        else:
            assert isinstance(items, Iterable)
            self._source = itertools.chain(enumerate(items), iter(self._end_items, None))
        total = None if bar is None else length_hint(items) or None
        self._bar = bar if bar is not None and bar.open(total, self._stall) else None

    # The consumer's side

    def poll(self) -> Result[Any, Any] | None:
        """Read more items, and return a result if one is ready. Its item is still in `taken`."""
        if self._done is not self._ready:
            self._put_in_order()
        while (source := self._source) is not None and self._has_room():
            try:
                # One call into C, so that Ctrl-C cannot fall between reading and recording.
                self.taken.update(itertools.islice(source, 1))
            except Exception as error:
                self._end_items(error)
            if self._has_more:
                self._enqueue()
            if self._may_block and (self._ready or self._done):
                break
        if self._reader is not None and self._has_room():
            self._reader.wake()
        return self._ready.popleft() if self._ready else None

    def _put_in_order(self) -> None:
        while self._done:
            result = self._done.popleft()
            self._early[result.index] = result
        while self._next_in_order in self._early:
            self._ready.append(self._early.pop(self._next_in_order))
            self._next_in_order += 1

    def _enqueue(self) -> None:
        self._queued.append(self._read)
        self._read += 1
        if self._busy < self._concurrency:
            self._call_worker()

    async def wait(self) -> Result[Any, Any] | None:
        """Return the next result, or `None` after the last."""
        while not self._is_stopped:
            parker = self.runtime.parker()
            self._consumers[parker] = None
            try:
                if (result := self.poll()) is not None:
                    return result
                if not self._has_more and not self.taken:
                    self._stop(None)
                elif (pause := self._stall.pause()) is not None and pause.time_left <= EPSILON:
                    self._stop(self._stall.timed_out(pause))
                elif not (self._is_stopped or self._done):
                    left = math.inf if pause is None else min(pause.time_left, self._scout())
                    if self._bar is not None:
                        self._bar.draw()
                        left = min(left, _REDRAW_EVERY)
                    await park(parker, self._clock, left, certain=False)
                    if (result := self.poll()) is not None:
                        return result
            finally:
                self._consumers.pop(parker, None)
        await self._finish()
        if self._ready:
            return self._ready.popleft()
        if self._error is not None:
            raise self._take_error()
        return None

    def _scout(self) -> float:
        """Take the step of a stall's scouting that is due, and return the time until the next."""
        step = self._stall.scout(self._concurrency)
        self._reach = max(self._reach, step.reach * self._concurrency)
        if step.sends and len(self._scouts) < _MOST_SCOUTS:
            with contextlib.suppress(IndexError):  # no item is left to send
                self._scouts.add(index := self._queued.pop())
                self._queued.appendleft(index)
                self._call_worker()
        return step.due_in

    async def close(self) -> None:
        try:
            self._stop(None)
            await self._finish()
        finally:
            if self._bar is not None:
                self._bar.close()
        if self._error is not None and not isinstance(self._error, Exception):
            raise self._take_error()

    async def _finish(self) -> None:
        if self._jobs:
            await finish(self.runtime, self._jobs)
            self._jobs = []
            if self._done is not self._ready:
                self._put_in_order()
            self._ready.extend(self._early.pop(index) for index in sorted(self._early))

    def _take_error(self) -> BaseException:
        error, self._error = self._error, None
        assert error is not None
        return error

    def _has_room(self) -> bool:
        # A queue as long as the workers are many keeps them busy while the consumer is.
        early = len(self._early)
        return (
            len(self.taken) - early < self._reach and early < _EARLY_PER_WORKER * self._concurrency
        )

    def _wake_consumers(self) -> None:
        for parker in list(self._consumers):
            self._consumers.pop(parker, None)
            parker.wake()

    def _end_items(self, error: Exception | None = None) -> None:
        self._has_more, self._source = False, None
        self._error = self._error or error
        self._wake_consumers()

    def _stop(self, error: BaseException | None) -> None:
        with self._lock:
            if self._is_stopped:
                return
            self._error = error or self._error
            self._is_stopped, self._source = True, None
        for job in self._jobs:
            job.cancel()
        self._wake_consumers()

    # The workers' side

    def _new_job(self, work: Work) -> Job:
        async def guarded() -> None:
            try:
                await work()
            except BaseException as error:  # such as SystemExit, or a broken `stop_on`
                if not self._is_stopped:
                    self._stop(error)

        job = Job(self.runtime, guarded)
        self._jobs.append(job)
        return job

    async def _read_async(self, items: AsyncIterable[Any]) -> None:
        source = aiter(items)
        with anyio.CancelScope() as cleanup:
            try:
                while True:
                    while not self._has_room():
                        self._reader = self.runtime.parker()
                        await self._reader.park(math.inf)
                    self._reader = None
                    if self._is_stopped:
                        break
                    self.taken[self._read] = await anext(source)
                    self._enqueue()
            except Exception as error:
                self._end_items(None if isinstance(error, StopAsyncIteration) else error)
            finally:
                # A generator may hold cancel scopes of this task, so no other task can close it.
                if inspect.isasyncgen(source):
                    cleanup.shield = True
                    await source.aclose()

    def _call_worker(self) -> None:
        """Wake or start a worker, if a queued item needs one."""
        # Waking a thread costs more than a quick item, so each one wakes the next if work is left.
        if self._waking >= len(self._queued) or (self._waking and not self.runtime.is_async):
            return
        with self._lock:
            if self._busy >= self._concurrency + len(self._scouts) or self._is_stopped:
                return
            self._busy += 1
            self._waking += 1
            if self._idle:
                return self._idle.pop().wake()
            job = self._new_job(self._work)
        job.start()

    async def _work(self) -> None:
        if not self.runtime.is_async:
            time.sleep(0)  # lets the thread that started this one go on, and perhaps do it all
        while not self._is_stopped:
            with self._lock:
                self._waking -= 1
            while self._queued and not self._is_stopped:
                try:
                    index = self._queued.popleft()
                except IndexError:  # another thread was quicker
                    break
                if self._busy < self._concurrency:
                    self._call_worker()
                run = self._run_scout if index in self._scouts else self._run
                await in_context(self._context.copy(), run(index), self._host)
                if self._busy > self._concurrency + len(self._scouts):
                    break
            with self._lock:
                self._busy -= 1
                if not self._has_more and not self._queued:
                    return
                self._idle.append(parker := self.runtime.parker())
            self._call_worker()  # for an item that came while this worker still counted as busy
            if not self._busy and self._has_room():
                self._stall.got_through()  # time spent waiting for items is no stall
            while not parker.is_woken():
                await parker.park(math.inf)

    async def _run_scout(self, index: int) -> None:
        with self._stall.as_scout():
            await self._run(index)
        self._scouts.remove(index)

    async def _run(self, index: int) -> None:
        if self._is_stopped:
            return
        item = self.taken[index]
        try:
            value = self._fn(item)
            if hasattr(value, "__await__") != self.runtime.is_async:
                return self._stop(_wrong_form(self._fn, value))
            if self.runtime.is_async:
                value = await value
        except asyncio.CancelledError as stray:
            if is_task_cancelled():
                raise
            error = RuntimeError(f"something that {name_of(self._fn)} awaited was cancelled")
            error.__cause__ = stray
            self._record(Result(index, item, None, error))
        except Exception as error:
            if self.runtime.is_async and self._is_stopped:
                return  # the cleanup's error, in place of the cancellation
            if isinstance(error, MisuseError) or matches(self._stop_on, error):
                return self._stop(error)
            if (hopeless := self._stall.hear_failure(error)) is not None:
                return self._stop(hopeless)
            self._record(Result(index, item, None, error))
        else:
            self._stall.got_through()
            self._reach = 2 * self._concurrency
            self._record(Result(index, item, value, None))

    def _record(self, result: Result[Any, Any]) -> None:
        self._done.append(result)
        if self._bar is not None:
            self._bar.count(failed=result.error is not None)
        if self._consumers:
            self._wake_consumers()


def _wrong_form(fn: Callable[..., Any], value: object) -> MisuseError:
    if not inspect.isawaitable(value):
        return MisuseError(f"{name_of(fn)} did not return an awaitable: use a plain `with` for it")
    if inspect.iscoroutine(value):
        value.close()
    return MisuseError(f"{name_of(fn)} returned an awaitable: use `async with` for it")
