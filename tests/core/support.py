"""What the core's tests share. A scenario is written once, and run in each form of a policy.

The blocking forms run on the test's own loop, whose virtual clock they move.
"""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import anyio
import pytest

import bide
from bide._facade import inner_of
from bide._runtime import current_clock


def kind_of(guard):
    return inner_of(guard).kind


def near(expected):
    return pytest.approx(expected, abs=1e-4)


def pass_time(seconds):
    """Let time pass with no task running, as blocking work does."""
    current_clock().jump(seconds)


class Stopwatch:
    def __init__(self):
        self._clock = current_clock()
        self._began = self._clock()

    def __call__(self):
        return self._clock() - self._began


@dataclass
class Slow:
    """An outcome that takes time."""

    seconds: float
    outcome: object = "ok"


class Service:
    """Raises or returns each outcome in turn, and then the last one for ever."""

    def __init__(self, *outcomes):
        self._outcomes = outcomes or ("ok",)
        self.elapsed = Stopwatch()
        self.times = []
        self.running = 0

    @property
    def calls(self):
        return len(self.times)

    @property
    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.times)]

    def _begin(self):
        step = self._outcomes[min(self.calls, len(self._outcomes) - 1)]
        self.times.append(self.elapsed())
        return step if isinstance(step, Slow) else Slow(0, step)

    def _end(self, outcome):
        result = outcome() if callable(outcome) else outcome
        if isinstance(result, BaseException):
            raise result
        return result

    def blocking(self):
        step = self._begin()
        pass_time(step.seconds)
        return self._end(step.outcome)

    async def __call__(self):
        step = self._begin()
        self.running += 1
        try:
            if step.seconds:
                await anyio.sleep(step.seconds)
        finally:
            self.running -= 1
        return self._end(step.outcome)


async def async_loop(policy, service):
    async for attempt in policy:
        async with attempt:
            result = await service()
    return result


async def async_decorator(policy, service):
    return await policy(service)()


async def async_call(policy, service):
    return await policy.call(service)


def loop_over(policy, function):
    for attempt in policy:
        with attempt:
            result = function()
    return result


async def blocking_loop(policy, service):
    return loop_over(policy, service.blocking)


async def blocking_decorator(policy, service):
    return policy(service.blocking)()


async def blocking_call(policy, service):
    return policy.call_sync(service.blocking)


async def async_with(guard, service):
    async with guard:
        return await service()


async def blocking_with(guard, service):
    with guard:
        return service.blocking()


async def async_policy(guard, service):
    return await bide.retrying(on=(), **{kind_of(guard): guard}).call(service)


async def blocking_policy(guard, service):
    return bide.retrying(on=(), **{kind_of(guard): guard}).call_sync(service.blocking)


def _in(*forms):
    return pytest.mark.parametrize("form", forms)


async_forms = _in(async_loop, async_decorator, async_call)
blocking_forms = _in(blocking_loop, blocking_decorator, blocking_call)
every_form = _in(*async_forms.args[1], *blocking_forms.args[1])
function_forms = _in(async_decorator, async_call, blocking_decorator, blocking_call)
decorator_forms = _in(async_decorator, blocking_decorator)
hedged_forms = _in(async_decorator, async_call)
async_guard_forms = _in(async_with, async_decorator, async_policy)
guard_forms = _in(*async_guard_forms.args[1], blocking_with, blocking_decorator, blocking_policy)


async def outcome_of(call):
    """The result of `call`, or its error."""
    try:
        return await call
    except Exception as error:
        return error


async def together(*calls):
    """Start the calls in order, at one instant. Return their outcomes and when each ended."""
    outcomes, times, elapsed = [None] * len(calls), [None] * len(calls), Stopwatch()

    async def run(index, started):
        started.set()
        outcomes[index] = await outcome_of(calls[index])
        times[index] = elapsed()

    async with anyio.create_task_group() as group:
        for index in range(len(calls)):
            group.start_soon(run, index, started := anyio.Event())
            await started.wait()
    return outcomes, times


async def later(seconds, function, *args):
    await anyio.sleep(seconds)
    result = function(*args)
    return await result if hasattr(result, "__await__") else result


async def for_at_most(seconds, call):
    with anyio.move_on_after(seconds):
        return await call
    return "cancelled"


def note_on(error):
    [note] = error.__notes__
    return note


class Throttled(OSError):
    def __init__(self, retry_after=None):
        self.retry_after = retry_after


def http_error(status=503, headers=None):
    error = OSError()
    error.response = SimpleNamespace(status_code=status, headers=headers or {})
    return error


def group(*errors):
    return ExceptionGroup("from a task group", errors)
