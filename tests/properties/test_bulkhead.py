"""The callers inside a bulkhead are always the earliest `limit` of those that have not left."""

import anyio
from hypothesis import given
from hypothesis import strategies as st

import bide
from bide._runtime import current_clock
from bide.testing import run

from ..cancellation.scenarios import assert_idle
from .support import durations, on_both_backends, picks, play, scripts, seeded, settle, step


class Model:
    def __init__(self, limit, max_waiters):
        self.bulkhead = bide.Bulkhead(limit, max_waiters=max_waiters)
        self.limit, self.room = limit, limit + max_waiters
        self.callers = []  # (scope, the event that lets it finish), in order of arrival
        self.inside, self.refused = [], []

    async def call(self, caller):
        scope, finished = caller
        with scope:
            try:
                async with self.bulkhead:
                    self.inside.append(caller)
                    try:
                        assert len(self.inside) <= self.limit
                        await finished.wait()
                    finally:
                        self.inside.remove(caller)
            except bide.BulkheadFullError:
                self.refused.append(caller)

    async def arrive(self):
        await self.check()
        caller = (anyio.CancelScope(), anyio.Event())
        self.group.start_soon(self.call, caller)
        await settle()
        assert (caller in self.refused) == (len(self.callers) == self.room)
        if caller not in self.refused:
            self.callers.append(caller)

    # These do not yield, so that several can fall in one tick.

    async def finish(self, pick):
        if running := [caller for caller in self.callers if caller in self.inside]:
            self.callers.remove(caller := running[pick % len(running)])
            caller[1].set()

    async def cancel(self, pick):
        if self.callers:
            self.callers.pop(pick % len(self.callers))[0].cancel()

    async def stall(self, seconds):
        current_clock().jump(seconds)

    async def tick(self):
        await anyio.lowlevel.checkpoint()

    async def check(self):
        await settle()
        assert self.inside == self.callers[: self.limit]
        waiting = len(self.callers[self.limit :])
        assert self.bulkhead.statistics() == bide.BulkheadStatistics(
            self.limit, len(self.inside), waiting
        )

    async def wind_down(self):
        await self.check()
        while self.callers:
            await self.finish(0)
            await self.check()
        assert_idle(self.bulkhead)


@on_both_backends
@seeded
@given(
    limit=st.integers(1, 3),
    max_waiters=st.sampled_from([100, 0, 2]),
    script=scripts(
        *[step("arrive")] * 5,
        step("finish", picks),
        step("cancel", picks),
        step("stall", durations),
        step("tick"),
    ),
)
def test_order_and_capacity(backend, limit, max_waiters, script):
    run(play, Model(limit, max_waiters), script, backend=backend)
