"""`check_guard`: whether a guard keeps the cancellation promise, judged from the outside.

A guard's capacity is the number of callers that it admits at once. Each trial makes a new guard,
which it fills or leaves empty, sends a victim and a bystander, and disturbs the victim. The guard
must then have no less capacity than one whose victim was left alone or, if its call never began,
one that had no victim.
"""

import asyncio
import contextlib
import functools
import itertools
import types
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Iterator
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any, TypeAlias

import anyio

from .._errors import RejectedError, TotalTimeoutError
from .._facade import inner_of
from .._guards.custom import EXIT_GRACE, Guard
from .._guards.protocol import Caller, Outcome, Verdict
from .._run.policy import retrying
from .._runtime.context import deadline
from ._instant import instant
from ._virtual import run, virtual_backends

_MOST_CAPACITY = 32
_MOST_POINTS = 60
_BLOCKING_WAIT, _LONGEST_CHECK = 0.05, 120  # in real time
_CALL_TIME, _MOMENT, _REST = 0.125, 1e-6, 60.0
# A caller hangs if it waits for this long, or is woken this often.
_LONGEST_WAIT, _MOST_WAKES = 400 * 86400, 2000
# How long a cancellation may take to arrive, for cleanup that is shielded.
_GRACE = 2 * EXIT_GRACE

Factory: TypeAlias = Callable[[], Guard[Any]]
Body: TypeAlias = Callable[[], Awaitable[None]]


class _CallFailed(ConnectionError):
    pass


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


@contextlib.contextmanager
def _watched(guard: Guard[Any], situation: str) -> Iterator[None]:
    """Raise what `judge` or `exit` raised, which bide only logs, and say when a problem arose."""
    errors: list[Exception] = []
    inner_of(guard).on_error = lambda _, error: errors.append(error)
    try:
        try:
            yield
        finally:
            if errors:
                raise AssertionError(f"judge or exit raised {errors[0]!r}") from errors[0]
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, AssertionError):
            raise AssertionError(f"{situation}: {error}") from error.__cause__
        raise AssertionError(f"{situation}: the guard raised {error!r}") from error


@types.coroutine
def _stepped(
    coroutine: Coroutine[Any, Any, None], at_point: Callable[[], bool]
) -> Generator[Any, Any, None]:
    """Run `coroutine`, and call `at_point` as it begins to wait and again as it is woken.

    `at_point` returns True if it called `Task.cancel()`, which then overtakes the wake-up.
    """
    step: Callable[[Any], Any] = coroutine.send
    value = None
    for _ in range(_MOST_WAKES):
        try:
            waits_for = step(value)
        except StopIteration:
            return
        at_point()
        try:
            step, value = coroutine.send, (yield waits_for)
            if at_point():
                yield
        except BaseException as error:
            step, value = coroutine.throw, error
    with contextlib.suppress(BaseException):
        coroutine.throw(AssertionError())
    raise AssertionError(
        f"a caller never got in, in {_MOST_WAKES} tries: the guard leaked, or needs ready_in()"
    )


async def _admissions(guard: Guard[Any], callers: int, seconds: float) -> list[float]:
    """How long each caller that got in within `seconds` took, while none of them left."""
    times, start = [], anyio.current_time()

    async def hold() -> None:
        with contextlib.suppress(RejectedError):
            async with guard:
                times.append(anyio.current_time() - start)
                await anyio.sleep_forever()

    async with anyio.create_task_group() as group:
        for _ in range(callers):
            group.start_soon(hold)
        await anyio.sleep(seconds)
        admitted = times.copy()
        group.cancel_scope.cancel()
    return admitted


class _Refusing(Guard[bool]):
    def try_enter(self, caller: Caller) -> bool:
        raise self.rejection()

    def exit(self, ticket: bool, verdict: Verdict, outcome: Outcome) -> None:
        pass


class _Trial:
    """One new guard, its callers, and what is done to the victim among them."""

    def __init__(self, guard: Guard[Any], holders: int) -> None:
        self.guard, self._holders = guard, holders
        self.has_begun = self.was_cancelled = False

    async def run(self, victim: Body | None) -> None:
        with anyio.move_on_after(_LONGEST_WAIT) as scope:
            async with anyio.create_task_group() as group:
                for call in (*[self._bystander] * self._holders, victim, self._bystander):
                    if call is not None:
                        group.start_soon(_awaited, call)
                        await anyio.sleep(_MOMENT)
        _require(not scope.cancelled_caught, "a caller was left waiting for ever")

    async def _call(self, *, is_victim: bool, fails: bool = False) -> None:
        with contextlib.suppress(RejectedError, _CallFailed):
            async with self.guard:
                self.has_begun |= is_victim
                await anyio.sleep(_CALL_TIME)
                if fails:
                    raise _CallFailed

    async def _bystander(self) -> None:
        await _stepped(self._call(is_victim=False), bool)

    async def undisturbed(self) -> None:
        await _stepped(self._call(is_victim=True), bool)

    async def failing(self) -> None:
        await self._call(is_victim=True, fails=True)

    async def refused_further_in(self) -> None:
        with contextlib.suppress(RejectedError):
            await retrying(on=(), guards=[self.guard, _Refusing()]).call(anyio.sleep, 0)

    async def cancelled(self, point: int, *, natively: bool) -> None:
        points, scope, cancelled_at = itertools.count(), anyio.CancelScope(), 0.0

        def at_point() -> bool:
            nonlocal cancelled_at
            if next(points) != point:
                return False
            self.was_cancelled, cancelled_at = True, anyio.current_time()
            (task if natively else scope).cancel()
            return natively

        async def victim() -> None:
            with scope:
                await _stepped(self._call(is_victim=True), at_point)

        if natively:
            await asyncio.wait([task := asyncio.create_task(victim())])
            if not task.cancelled():
                task.result()
                _require(not self.was_cancelled, "the cancellation was swallowed")
        else:
            await victim()
        is_late = self.was_cancelled and anyio.current_time() - cancelled_at > _GRACE
        _require(not is_late, "the cancellation was held up")


async def _awaited(body: Body) -> None:
    await body()


class _Checker:
    """All the trials on one async runtime."""

    def __init__(self, factory: Factory, runtime: str) -> None:
        self._factory, self._runtime = factory, runtime
        self._entry_time = self._settled_after = 0.0
        self._capacity = 0

    async def check(self) -> None:
        with _watched(guard := self._factory(), f"On {self._runtime}"):
            times = await _admissions(guard, 1, _REST)
            _require(times, "a new guard admits nobody, so there is nothing to check")
            self._entry_time = times[0]
        with _watched(guard := self._factory(), f"On {self._runtime}"):
            self._capacity = await self._capacity_of(guard)
        for holders in (0, self._capacity):
            await self._check_with(holders)

    async def _capacity_of(self, guard: Guard[Any]) -> int:
        return len(await _admissions(guard, _MOST_CAPACITY, 2 * self._entry_time + _MOMENT))

    async def _left_after(self, trial: _Trial, victim: Body | None) -> int:
        """Every trial is measured as long after its start, for a guard that refills with time."""
        start = anyio.current_time()
        await trial.run(victim)
        self._settled_after = self._settled_after or anyio.current_time() - start + _REST
        await anyio.sleep_until(start + self._settled_after)
        return await self._capacity_of(trial.guard)

    @contextlib.contextmanager
    def _trial(self, holders: int, what: str) -> Iterator[_Trial]:
        trial = _Trial(self._factory(), holders)
        with _watched(trial.guard, f"On {self._runtime}, after a caller {what}"):
            yield trial

    async def _check_with(self, holders: int) -> None:
        self._settled_after = 0.0
        with self._trial(holders, "succeeded") as trial:
            with_victim = await self._left_after(trial, trial.undisturbed)
        with self._trial(holders, "succeeded") as trial:
            without_victim = await self._left_after(trial, None)

        async def compare(trial: _Trial, victim: Body) -> None:
            left = await self._left_after(trial, victim)
            least = min(self._capacity, with_victim if trial.has_begun else without_victim)
            most = max(self._capacity, with_victim, without_victim)
            _require(left >= least, f"the guard leaked: it admits {left} at once, and not {least}")
            _require(left <= most, f"the guard gave back too much: it admits {left}, not {most}")

        with self._trial(holders, "failed") as trial:  # after which it may well admit fewer
            await trial.run(trial.failing)
        with self._trial(holders, "was refused by a later guard (Verdict.UNUSED)") as trial:
            await compare(trial, trial.refused_further_in)
        for natively in (False, True) if self._runtime == "asyncio" else (False,):
            way = "Task.cancel()" if natively else "a cancel scope"
            for point in range(_MOST_POINTS):
                with self._trial(holders, f"was cancelled by {way} at its step {point}") as trial:
                    victim = functools.partial(trial.cancelled, point, natively=natively)
                    await compare(trial, victim)
                if not trial.was_cancelled:
                    break


def _use_in_blocking_code(factory: Factory) -> None:
    """A thread must be able to wait for a full guard, and errors must pass through."""
    with _watched(guard := factory(), "In blocking code"), contextlib.ExitStack() as holders:
        holders.enter_context(guard)
        with contextlib.suppress(RejectedError, TotalTimeoutError), deadline(_BLOCKING_WAIT):
            for _ in range(_MOST_CAPACITY):
                holders.enter_context(guard)
    for error in (_CallFailed, KeyboardInterrupt):
        with _watched(guard := factory(), "In blocking code"), contextlib.suppress(error), guard:
            raise error


def _check_all(factory: Factory, runtimes: Collection[str], done: "Future[None]") -> None:
    try:
        for runtime in runtimes:
            if runtime == "threads":
                with instant():
                    _use_in_blocking_code(factory)
            else:
                run(_Checker(factory, runtime).check, backend=runtime)
        done.set_result(None)
    except BaseException as error:
        done.set_exception(error)


def check_guard(factory: Factory, *, runtimes: Collection[str] | None = None) -> None:
    """Raise `AssertionError` if the guards that `factory` makes break the cancellation promise.

    A caller is cancelled at each of its steps in turn, on virtual time. The cancellation must
    arrive, nobody else may hang, and nothing may leak.

    Args:
        factory: Makes a new guard, with a limit below 32 so that a leak shows.
        runtimes: Any of `"asyncio"`, `"trio"` and `"threads"`. By default, all that are installed.
    """
    if isinstance(factory, Guard) or not isinstance(first := factory(), Guard):
        raise TypeError(f"factory must make a new bide.guards.Guard at each call, not {factory!r}")
    if factory() is first:
        raise TypeError("factory must make a new guard at each call, and not return the same one")
    known = [*(name for name, _ in virtual_backends), "threads"]
    chosen = known if runtimes is None else [runtimes] if isinstance(runtimes, str) else runtimes
    if not chosen or not set(chosen) <= set(known):
        raise ValueError(f"runtimes must be some of {known}, not {runtimes!r}")
    # In a thread, so that it works in an async test too, and a guard that blocks cannot hang it.
    done: Future[None] = Future()
    Thread(target=_check_all, args=(factory, chosen, done), daemon=True).start()
    _require(wait([done], _LONGEST_CHECK).done, "the guard blocked its thread, or never yielded")
    done.result()
