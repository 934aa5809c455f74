"""Whatever happens in whatever order, every call ends, and the pool is left whole."""

import contextlib
import random

import anyio
import pytest

import bide

from ..core.support import Throttled
from ..threads.support import in_thread, join
from .test_quotas import out_of_credit

NAMES = "abcdefgh"
ERRORS = [OSError, ValueError, Throttled, lambda: Throttled(3), bide.TryAgain, out_of_credit]


def random_tiers(rng):
    names = rng.sample(NAMES, rng.randint(1, len(NAMES)))
    return names[: (cut := rng.randint(0, len(names)))], names[cut:]


@pytest.mark.parametrize("seed", range(2))
async def test_calls_failures_cancellations_and_updates(seed):
    rng, slots = random.Random(seed), {name: bide.Bulkhead(2) for name in NAMES}
    pool = bide.Pool(*random_tiers(rng), bulkhead=slots.get if seed % 2 else None)
    policy = bide.policy(on=OSError, throttled=Throttled, attempt_timeout=3, pool=pool)
    policies, failure_rate = [policy, policy.replace(hedge=bide.Hedge(0.5))], rng.random()

    async def serve():
        assert any(bide.current_attempt().target in tier for tier in pool.tiers)
        await anyio.sleep(rng.choice([0, 0.01, 0.2, 0.2, 5]))
        if rng.random() < failure_rate:
            raise rng.choice(ERRORS)()

    async def call():
        with (
            anyio.move_on_after(rng.choice([None, None, 0.3])),
            bide.deadline(rng.choice([None, None, 2])),
            bide.priority(rng.choice(["critical", "normal", "background"])),
            contextlib.suppress(OSError, ValueError, bide.BideError),
        ):
            await rng.choice(policies).call(serve)

    with anyio.fail_after(3600):
        async with anyio.create_task_group() as group:
            for _ in range(120):
                group.start_soon(call)
                await anyio.sleep(rng.choice([0.001, 0.05, 1]))
                if rng.random() < 0.05:
                    pool.update(*random_tiers(rng))
        assert {each.in_flight for each in pool.statistics()} == {0}
        assert {each.statistics().in_use for each in slots.values()} == {0}
        await anyio.sleep(130)
        for _ in range(200):
            await policy.call(anyio.sleep, 0.5)
    assert {each.state for each in pool.statistics() if each.position[0] == 0} <= {"up"}


def test_threads_call_while_another_updates():
    pool, rng = bide.Pool([*NAMES], bulkhead=lambda _: bide.Bulkhead(1)), random.Random(0)
    target = bide.policy(on=OSError, pool=pool)(lambda: bide.current_attempt().target)
    callers = [in_thread(lambda: {target() for _ in range(300)}) for _ in range(4)]
    for _ in range(100):
        pool.update(*random_tiers(rng))
    assert set.union(*join(*callers)) <= set(NAMES)
    assert {each.in_flight for each in pool.statistics()} == {0}
