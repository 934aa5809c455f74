"""The breaker agrees, after every step, with a plain restatement of its rules."""

import contextlib
import math
from dataclasses import dataclass

import anyio
from hypothesis import given
from hypothesis import strategies as st

import bide
from bide._runtime import current_clock
from bide.testing import run

from ..cancellation.scenarios import assert_idle
from .support import durations, on_both_backends, picks, play, scripts, seeded, settle, step

OPEN_FOR, PROBE_TIMEOUT, WINDOW, MIN_CALLS = 1, 4, 4, 3


@dataclass(eq=False)
class Call:
    results: list  # of the state that admitted it
    began: float
    scope: anyio.CancelScope
    ended: anyio.Event
    fails: bool = False
    admitted: bool = False


class Model:
    def __init__(self, **rules):
        self.rules = rules
        self.breaker = bide.CircuitBreaker(
            open_for=OPEN_FOR,
            probe_timeout=PROBE_TIMEOUT,
            window_calls=WINDOW,
            min_calls=MIN_CALLS,
            **rules,
        )
        self.calls = []
        self.change(None)

    def change(self, reopens_at):
        """`None` closes it."""
        self.reopens_at, self.results = reopens_at, []

    @property
    def state(self):
        if self.reopens_at is None:
            return "closed"
        return "open" if anyio.current_time() < self.reopens_at else "half_open"

    def would_admit(self):
        recent = anyio.current_time() - PROBE_TIMEOUT
        probes = sum(call.results is self.results and call.began > recent for call in self.calls)
        return self.state == "closed" or (
            self.state == "half_open" and probes < self.rules["probes"]
        )

    def record(self, failed):
        self.results.append(failed)
        window, streak = self.results[-WINDOW:], self.rules["consecutive"]
        if self.state == "half_open":
            trips = failed
            if not failed and len(self.results) == self.rules["successes"]:
                self.change(None)
        else:
            share = sum(window) / len(window) if len(window) >= MIN_CALLS else 0
            trips = share >= (self.rules["failure_rate"] or 2)
            trips |= streak is not None and self.results[-streak:] == [True] * streak
        if trips:
            self.change(anyio.current_time() + OPEN_FOR)

    async def run_call(self, call):
        with call.scope, contextlib.suppress(OSError, bide.CircuitOpenError):
            async with self.breaker:
                call.admitted = True
                await call.ended.wait()
                if call.fails:
                    raise OSError

    async def check(self):
        await settle()
        assert self.breaker.state == self.state
        assert self.breaker.statistics().failures == sum(self.results[-WINDOW:])

    async def begin(self):
        call = Call(self.results, anyio.current_time(), anyio.CancelScope(), anyio.Event())
        self.group.start_soon(self.run_call, call)
        await self.check()
        assert call.admitted == self.would_admit()
        if call.admitted:
            self.calls.append(call)

    async def end(self, pick, outcome):
        if self.calls:
            call = self.calls.pop(-1 - pick % len(self.calls))
            if outcome == "cancel":
                call.scope.cancel()
            else:
                call.fails = outcome == "fail"
                call.ended.set()
                if call.results is self.results:
                    self.record(call.fails)
            await self.check()

    async def quick_call(self, outcome):
        before = len(self.calls)
        await self.begin()
        if len(self.calls) > before:
            await self.end(0, outcome)

    async def stall(self, seconds):
        current_clock().jump(seconds)
        await self.check()

    async def operate(self, force):
        (self.breaker.force_open if force else self.breaker.reset)()
        self.change(math.inf if force else None)
        await self.check()

    async def wind_down(self):
        while self.calls:
            await self.end(0, "cancel")
        assert_idle(self.breaker)


outcomes = st.sampled_from(["fail", "succeed", "fail", "cancel"])


@on_both_backends
@seeded
@given(
    rules=st.fixed_dictionaries(
        {
            "consecutive": st.sampled_from([1, 2, None]),
            "failure_rate": st.sampled_from([0.5, 0.75, None]),
            "probes": st.integers(1, 2),
            "successes": st.integers(1, 2),
        }
    ),
    script=scripts(
        *[step("begin"), step("end", picks, outcomes), step("stall", durations)] * 3,
        *[step("quick_call", outcomes)] * 4,
        step("operate", st.sampled_from([False, False, True])),
    ),
)
def test_transitions(backend, rules, script):
    run(play, Model(**rules), script, backend=backend)
