"""Event loops that report each point at which a cancellation could land.

There is a point after every step of every task, and one more before a step if a timer or a socket
has woken a task since. That second kind is "in the same tick as" a grant, a timeout or a reply.
"""

import asyncio
import heapq
import math
import sys
from unittest import mock

import anyio
import trio
import trio.testing
import uvloop

from bide._runtime import FakeClock, fake_clocks
from bide.testing._virtual import VirtualLoop

BACKENDS = ["asyncio", *(["eager"] if sys.version_info >= (3, 12) else []), "uvloop", "trio"]


class Stepper(trio.abc.Instrument):
    """Calls `on_point`, if set, between steps. On asyncio, `watch` drives the same hooks."""

    on_point = None
    _in_step = _woken = False

    def task_scheduled(self, task=None):
        self._woken |= not self._in_step

    def before_task_step(self, task=None):
        if self._woken and self.on_point:
            self.on_point()
        self._in_step, self._woken = True, False

    def after_task_step(self, task=None):
        if self.on_point:
            self.on_point()
        self._in_step = False

    def watch(self, loop):
        call_soon = loop.call_soon

        def step(callback, *args):
            self.before_task_step()
            callback(*args)
            self.after_task_step()

        def schedule(callback, *args, context=None):
            self.task_scheduled()
            return call_soon(step, callback, *args, context=context)

        loop.call_soon = schedule


class VirtualUvloop(uvloop.Loop):
    """uvloop's own scheduling of callbacks, with timers that fire as soon as it is idle."""

    def __init__(self):
        super().__init__()
        self._now, self._scheduled, self._busy = 0.0, [], False
        fake_clocks[self] = FakeClock(self.time, None)
        super().call_soon(self._advance)

    def time(self):
        return self._now

    def call_soon(self, callback, *args, context=None):
        self._busy = True
        return super().call_soon(callback, *args, context=context)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._scheduled, timer)
        return timer

    def _timer_handle_cancelled(self, timer):
        pass

    def _advance(self):
        timers, idle, self._busy = self._scheduled, not self._busy, False
        while timers and timers[0].cancelled():
            heapq.heappop(timers)
        if idle and timers and timers[0].when() < math.inf:
            self._now = max(self._now, timers[0].when())
        while timers and timers[0].when() <= self._now:
            if not (timer := heapq.heappop(timers)).cancelled():
                timer._run()
        super().call_soon(self._advance)

    def close(self):
        super().close()
        fake_clocks.pop(self, None)


def run(main, backend, *, virtual=True, stepper=None):
    """Run `main()` on one of `BACKENDS`."""
    if backend == "trio":
        options = {
            "clock": trio.testing.MockClock(autojump_threshold=0) if virtual else None,
            "instruments": [stepper] if stepper else [],
        }
        # trio shuffles each batch of tasks. These are the hooks that it keeps for seeding that.
        trio._core._run._r.seed(0)
        with mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True):
            return anyio.run(main, backend="trio", backend_options=options)

    def make_loop():
        if backend == "uvloop":
            loop = VirtualUvloop() if virtual else uvloop.new_event_loop()
        else:
            loop = VirtualLoop() if virtual else asyncio.SelectorEventLoop()
        if backend == "eager":
            loop.set_task_factory(asyncio.eager_task_factory)
        if stepper:
            stepper.watch(loop)
        return loop

    return anyio.run(main, backend_options={"loop_factory": make_loop})


def count_tasks(backend):
    if backend == "trio":
        return trio.lowlevel.current_statistics().tasks_living
    return len(asyncio.all_tasks())


def has_timers(backend):
    """On virtual time only."""
    if backend == "trio":
        return trio.lowlevel.current_statistics().seconds_to_next_deadline < math.inf
    return any(not timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)
