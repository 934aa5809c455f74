"""The rate bound holds in every span, order is first come first served, and nobody hangs."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bide
from bide._runtime import current_clock
from bide.testing import run

from ..cancellation.scenarios import assert_idle
from .support import durations, on_both_backends, picks, play, scripts, seeded, settle, step

ROUNDING = 1e-6


class Log:
    """One limiter, and all that happened to it."""

    def __init__(self, rate, burst):
        self.burst = burst
        self.rates = [(0, rate)]  # (since, rate)
        self.admissions = []  # (time, cost, the rate in force)
        self.paused_until = 0

    def admit(self, now, cost):
        assert now >= self.paused_until - ROUNDING, "admitted during a pause"
        self.admissions.append((now, cost, self.rates[-1][1]))
        self.check(now)


class BucketLog(Log):
    def make(self):
        return bide.TokenBucket(self.rates[0][1], burst=self.burst)

    def earned(self, start, end):
        ends = [since for since, _ in self.rates[1:]] + [end]
        spans = zip(self.rates, ends, strict=True)
        return sum(rate * max(0, until - max(since, start)) for (since, rate), until in spans)

    def check(self, now):
        slack = max(rate for _, rate in self.rates) * 0.010
        total, largest = 0, self.burst
        for time, cost, _ in reversed(self.admissions):
            total, largest = total + cost, max(largest, cost)
            assert total <= largest + self.earned(time, now) + slack + ROUNDING


class WindowLog(Log):
    def make(self):
        return bide.SlidingWindow(self.rates[0][1], 1)

    def check(self, now):
        _, cost, limit = self.admissions[-1]
        recent = sum(cost for time, cost, _ in self.admissions if time > now - 1 + ROUNDING)
        assert recent <= max(limit, cost)  # `set_rate` may have undercut a waiter's cost


class Model:
    def __init__(self, logs):
        self.logs = logs
        self.limiters = [log.make() for log in logs]
        self.waiting = []  # (scope, the limiters that it needs), in order of arrival

    async def call(self, caller, cost):
        scope, needs = caller
        charges = [self.limiters[index].take(cost) for index in needs]
        with scope:
            async for attempt in bide.retrying(on=(), limiter=charges):
                async with attempt:
                    assert not scope.cancel_called, "admitted in a cancelled scope"
                    first = next(each for each in self.waiting if each[1] == needs)
                    assert first is caller, "admitted out of turn"
                    self.waiting.remove(caller)
                    for index in needs:
                        self.logs[index].admit(anyio.current_time(), cost)

    def affordable(self, cost, needs):
        windows = [self.logs[index] for index in needs if isinstance(self.logs[index], WindowLog)]
        return min([cost, *(log.rates[-1][1] for log in windows)])

    async def arrive(self, needs, cost):
        self.waiting.append(caller := (anyio.CancelScope(), needs))
        self.group.start_soon(self.call, caller, self.affordable(cost, needs))
        await settle()

    async def try_acquire(self, index, cost):
        cost = self.affordable(cost, [index])
        if self.limiters[index].try_acquire(cost):
            self.logs[index].admit(anyio.current_time(), cost)

    async def cancel(self, pick):
        if self.waiting:
            self.waiting.pop(pick % len(self.waiting))[0].cancel()

    async def sleep(self, seconds):
        await anyio.sleep(seconds)

    async def stall(self, seconds):
        current_clock().jump(seconds)

    async def set_rate(self, index, rate):
        self.limiters[index].set_rate(rate)
        self.logs[index].rates.append((anyio.current_time(), rate))

    async def pause(self, index, seconds):
        self.limiters[index].pause(seconds)
        log = self.logs[index]
        log.paused_until = max(log.paused_until, anyio.current_time() + seconds)

    async def wind_down(self):
        # The longest pause, then each waiter's largest cost at the lowest rate, and one debt.
        await anyio.sleep(8 + 5 * (len(self.waiting) + 1) + 1)
        assert not self.waiting
        assert_idle(*self.limiters)


rates, costs = st.sampled_from([1, 2, 4, 16]), st.sampled_from([1, 1, 0.5, 2, 5])


@on_both_backends
@pytest.mark.parametrize(
    ("kinds", "needs"),
    [
        ([BucketLog], [(0,)]),
        ([WindowLog], [(0,)]),
        ([BucketLog, WindowLog, BucketLog], [(0,), (1,), (0, 1), (2, 0), (0, 1, 2)]),
    ],
    ids=["bucket", "window", "several"],
)
@seeded
@given(data=st.data())
def test_bound_and_order(backend, kinds, needs, data):
    logs = [kind(data.draw(rates), data.draw(st.sampled_from([1, 3]))) for kind in kinds]
    which = st.integers(0, len(kinds) - 1)
    script = scripts(
        *[step("arrive", st.sampled_from(needs), costs)] * 6,
        step("try_acquire", which, costs),
        step("cancel", picks),
        step("sleep", durations),
        step("stall", durations),
        step("set_rate", which, rates),
        step("pause", which, durations),
    )
    run(play, Model(logs), data.draw(script), backend=backend)
