"""Pools, and guards of the user's own."""

from functools import partial

import anyio

import bide
from bide.guards import Verdict

from ..testing.guards import Reserved
from .scenarios import (
    assert_idle,
    called,
    decorated,
    in_block,
    in_loop,
    meter,
    paid,
    scenario,
    script,
)


@scenario(loop=(in_loop, None), hedged=(decorated, 1))
async def pool(form, hedge_after, trial):
    """The victim queues for a slot, fails over, and may spill to the backup."""
    slots = {name: bide.Bulkhead(1) for name in "abc"}
    meters = {name: meter() for name in "abc"}
    targets = bide.Pool(["a", "b"], ["c"], limiter=meters.get, bulkhead=slots.get)
    policy = bide.policy(
        on=trial.on, backoff=[1], pool=targets, hedge=hedge_after and bide.Hedge(hedge_after)
    )
    victim = partial(form, policy, script(trial, 1, 2, 1, disguise=True))
    other = partial(called, policy.replace(hedge=None), partial(trial.call, 2))
    await trial.run(victim, other, other, other, other, keeps_disguise=not hedge_after)
    statistics = targets.statistics()
    assert sum(map(paid, meters.values())) == sum(each.calls for each in statistics) == trial.calls
    assert sum(each.failures for each in statistics) <= len(trial.failures)
    assert [each.in_flight for each in statistics] == [0, 0, 0]
    assert "0 waiting" in repr(targets)
    assert_idle(*slots.values(), policy.breaker)


@scenario()
async def pool_probe(trial):
    """The victim may be the probe of a primary that is down, which must still come back."""
    targets = bide.Pool(["main"], ["spare"])
    policy = bide.retrying(on=OSError, pool=targets)

    def fail_at_main():
        if bide.current_attempt().target == "main":
            raise OSError

    for _ in range(3):
        policy.call_sync(fail_at_main)
    assert targets.statistics()[0].state == "down"
    await anyio.sleep(1)
    await trial.run(partial(called, policy, partial(trial.call, 1, disguise=True)))
    await anyio.sleep(10)
    await called(policy, trial.call)
    assert [(each.state, each.in_flight) for each in targets.statistics()] == [("up", 0)] * 2


class Judged(Reserved):
    def exit(self, ticket, verdict, outcome):
        self.free += verdict is not Verdict.FAILURE


@scenario(
    block=(in_block,),
    policy=(lambda guard, body: in_loop(bide.retrying(on=(), guards=[guard]), body),),
)
async def own_guard(form, trial):
    guard, began = Judged(1), anyio.current_time()
    use = partial(form, guard, partial(trial.call, 1, disguise=True))
    await trial.run(use, use, use)
    assert anyio.current_time() - began <= trial.calls + 1e-6, "a free slot went unused"
    assert (guard.free, repr(guard)) == (1, "<Judged: 0 in use, 0 waiting>")
