"""Runs a scenario once for each scheduler step, cancelling at that step.

A scenario makes fresh guards, hands the harness a victim and any bystanders, and then checks that
its guards have everything back:

    async def scenario(trial):
        bulkhead = bide.Bulkhead(1)

        async def use():
            async with bulkhead:
                await trial.call(1)

        await trial.run(use, use, use)  # the first is cancelled; the others must finish
        assert bulkhead.statistics().in_use == 0

    @pytest.mark.parametrize(("backend", "way"), MODES)
    def test_bulkhead(backend, way):
        sweep(scenario, backend, way)

The harness itself checks that the cancellation arrived, that no call began after it, that no
predicate saw it, that an error raised in its place was not lost, and that nobody hangs. On virtual
time it also checks that it arrived at once, and that no task or timer is left.

For guards that do real I/O, pass `virtual=False`, keep the durations to milliseconds, and open the
client in `around=`, an async context manager that spans the sweep. Its value is `trial.shared`.
"""

import asyncio
import contextlib
import contextvars
import itertools

import anyio

from bide._errors import related
from bide._timing.backoff import default_rng

from . import loops

WAYS = ["scope", "task", "task-twice", "timeout"]
MODES = [
    (backend, way) for backend in loops.BACKENDS for way in WAYS[: 1 if backend == "trio" else None]
]

_in_victim = contextvars.ContextVar("in_victim", default=False)


class Disguised(ConnectionError):
    """What a body's cleanup raises in place of a cancellation."""


class Trial:
    """One run of a scenario.

    Attributes:
        point: The point at which the victim is cancelled, from 0.
        shared: The value of the sweep's `around`.
        calls: How many calls began, the bystanders' too.
        victim_calls: How many of those were the victim's.
        failures: The errors that calls raised of their own accord.
        outcome: What the victim raised, or None.
        landed: Whether it was cancelled. In the last trial of a sweep, it finishes first.
    """

    def __init__(self, point, way, stepper, virtual, shared):
        self.point, self.shared = point, shared
        self.calls = self.victim_calls = 0
        self.failures = []
        self.outcome = None
        self.landed = False
        self._way, self._stepper, self._virtual = way, stepper, virtual
        self._points = itertools.count()
        self._timeout = self._disguise = self._cancelled_at = self._task_id = None
        self._late_calls, self._shown = [], []

    def on(self, error):
        """A predicate for `on=` that accepts everything, and must never see a cancellation."""
        self._shown.append(error)
        return True

    async def call(self, seconds=0, error=None, *, disguise=False):
        """Stand in for the dependency: take `seconds`, then raise `error` or return.

        With `disguise`, a cancellation is turned into a `Disguised` error.
        """
        self.calls += 1
        if _in_victim.get():
            self.victim_calls += 1
            if self._is_cancelled():
                self._late_calls.append(self.victim_calls)
        try:
            await anyio.sleep(seconds)
        except anyio.get_cancelled_exc_class():
            if not disguise:
                raise
            disguised = Disguised()
            disguised.is_from_outside = self._is_cancelled()
            if self._is_cancelled() and anyio.get_current_task().id == self._task_id:
                self._disguise = disguised
            raise disguised  # noqa: B904
        if error is not None:
            self.failures.append(error)
            raise error

    async def run(self, victim, *bystanders, gated=True, expected=(), keeps_disguise=True):
        """Run the functions together, and cancel `victim` at this trial's point.

        Args:
            victim: Starts after the first bystander, so that it has someone on either side.
            bystanders: Are never cancelled, and must finish.
            gated: False if no limiter or bulkhead keeps a first call out of a cancelled scope.
            expected: The errors that the victim may end with when left alone.
            keeps_disguise: False if a `Disguised` error may be dropped, as a hedge's loser's is.
        """
        with anyio.fail_after(10_000 if self._virtual else 60):
            async with anyio.create_task_group() as group:
                for function in bystanders[:1]:
                    group.start_soon(function)
                group.start_soon(self._host, victim)
                for function in bystanders[1:]:
                    group.start_soon(function)

        outcome, cancelled = self.outcome, anyio.get_cancelled_exc_class()
        if self.landed and self._way != "scope":
            assert isinstance(outcome, cancelled), f"the cancellation became {outcome!r}"
        elif outcome is not None:
            # A scope stays cancelled, so an outcome from the same tick may come out first.
            allowed = (expected, cancelled, Disguised) if self.landed else expected
            if not isinstance(outcome, allowed) and not (self.landed and outcome in self.failures):
                raise outcome
        if self.landed and self._virtual:
            assert self._ended_at == self._cancelled_at, "the cancellation was held up"
        if self._disguise is not None and keeps_disguise:
            assert self._disguise in related(outcome), "the cleanup's error was lost"
        assert self._late_calls in ([], [] if gated else [1]), "a call began after the cancellation"
        for error in self._shown:
            assert isinstance(error, Exception), "a predicate saw the cancellation"
            # `on` is asked about what a body made of the policy's own timeout.
            is_hidden = isinstance(error, Disguised) and error.is_from_outside
            assert not is_hidden, "a predicate saw a disguised cancellation"

    async def _host(self, victim):
        _in_victim.set(True)
        if self._way == "scope":
            with anyio.CancelScope() as scope:
                await self._watch(victim, scope.cancel)
        else:
            await asyncio.wait([asyncio.create_task(self._host_natively(victim))])

    async def _host_natively(self, victim):
        if self._way == "timeout":
            async with asyncio.timeout(None) as self._timeout:
                await self._watch(victim, lambda: self._timeout.reschedule(0))
            self.landed = self._timeout.expired()
        else:
            await self._watch(victim, asyncio.current_task().cancel)

    async def _watch(self, victim, cancel):
        points = (self.point, self.point + 1) if self._way == "task-twice" else (self.point,)

        def on_point():
            if next(self._points) in points:
                self.landed, self._cancelled_at = True, now()
                cancel()

        now = anyio.lowlevel.current_token().backend_class.current_time
        self._task_id = anyio.get_current_task().id
        self._stepper.on_point = on_point
        try:
            await victim()
        except BaseException as error:
            self.outcome = error
        finally:
            self._stepper.on_point = None
            self._ended_at = now()

    def _is_cancelled(self):
        return self.landed if self._timeout is None else self._timeout.expired()


def sweep(scenario, backend, way, *, virtual=True, around=contextlib.nullcontext):
    """Run `await scenario(trial)` for each point, and return the number of cancellations."""
    stepper = loops.Stepper()

    async def main():
        async with around() as shared:
            for point in itertools.count():
                default_rng.seed(0)
                trial = Trial(point, way, stepper, virtual, shared)
                tasks = loops.count_tasks(backend)
                try:
                    await scenario(trial)
                    if virtual:
                        assert loops.count_tasks(backend) == tasks, "a task was left"
                        assert not loops.has_timers(backend), "a timer was left"
                except BaseException as error:
                    error.add_note(f"cancelled by {way} at point {point} on {backend}")
                    raise
                if not trial.landed:
                    return point

    points = loops.run(main, backend, virtual=virtual, stepper=stepper)
    assert points, "the victim never waited, so nothing was tested"
    return points
