import anyio
import pytest

import bide
from bide import retrying

from ..threads.support import in_thread, join, wait_until
from .support import Service, Slow, async_guard_forms, later, near, outcome_of, together

# Each admits one call of a second's length every second.
QUEUES = {
    "bucket": lambda **settings: bide.TokenBucket(1, **settings),
    "window": lambda **settings: bide.SlidingWindow(1, 1, **settings),
    "bulkhead": lambda **settings: bide.Bulkhead(1, **settings),
}
queues = pytest.mark.parametrize("make", QUEUES.values(), ids=QUEUES)


async def at(level, call):
    with bide.priority(level):
        return await call


@pytest.mark.parametrize("level", ["urgent", 1, None])
def test_a_bad_priority_lists_the_good_ones(level):
    with pytest.raises((TypeError, ValueError), match=r"critical.*normal.*background"):
        bide.priority(level)


@queues
@async_guard_forms
async def test_a_queue_serves_higher_priorities_first_and_equals_in_order(make, form):
    guard, service = make(), Service(Slow(1))
    levels = ["normal", "background", "background", "normal", "critical", "critical"]
    calls = [at(level, form(guard, service)) for level in levels]
    _, times = await together(*calls, form(guard, service))
    assert times == pytest.approx([1, 6, 7, 4, 2, 3, 5], abs=0.02)


async def test_priorities_hold_across_several_guards():
    limiters = [bide.TokenBucket(1), bide.SlidingWindow(10, 1)]
    policy = retrying(on=(), limiter=limiters, bulkhead=bide.Bulkhead(2))
    levels = ["background"] * 5 + ["critical"]
    _, times = await together(*(at(level, policy.call(Service())) for level in levels))
    assert times == pytest.approx([0, 2, 3, 4, 5, 1], abs=0.02)


@pytest.mark.parametrize("kind", ["limiter", "bulkhead"])
async def test_a_critical_call_behind_a_batch_waits_for_one_turn(kind):
    guard = bide.TokenBucket(1) if kind == "limiter" else bide.Bulkhead(1)
    policy, urgent = retrying(on=(), **{kind: guard}), Service()
    async with anyio.create_task_group() as batch:
        with bide.priority("background"):
            for _ in range(3000):
                batch.start_soon(policy.call, anyio.sleep, 1)
            await anyio.sleep(0.5)
        assert guard.statistics().waiting == 2999
        await at("critical", policy.call(urgent))
        batch.cancel_scope.cancel()
    assert urgent.times == pytest.approx([1], abs=0.02)


@queues
@async_guard_forms
async def test_a_full_queue_drops_its_newest_lowest_waiter_for_a_higher_one(make, form):
    guard, service = make(max_waiters=3), Service(Slow(1))
    levels = ["normal", "background", "background", "normal"]
    calls = [at(level, form(guard, service)) for level in levels]
    outcomes, times = await together(*calls, later(0.5, at, "critical", form(guard, service)))
    assert isinstance(outcomes.pop(2), bide.RejectedError)
    assert outcomes == ["ok"] * 4
    assert times == pytest.approx([1, 4, 0.5, 3, 2], abs=0.02)


@queues
@pytest.mark.parametrize("level", ["normal", "background"])
async def test_a_full_queue_drops_nobody_for_an_equal_or_a_lower_one(make, level):
    guard = make(max_waiters=1)
    call = guard(Service(Slow(1)))
    outcomes, _ = await together(call(), call(), at(level, call()))
    assert outcomes[:2] == ["ok", "ok"]
    assert isinstance(outcomes[2], bide.RejectedError)


async def test_the_wait_that_a_limiter_foresees_leaves_out_lower_waiters():
    call = bide.TokenBucket(1, max_wait=10)(Service())
    batch = [at("background", call()) for _ in range(9)]

    async def urgent():
        with bide.deadline(1.5):
            return await at("critical", call())

    outcomes, times = await together(*batch, urgent())
    assert (outcomes[-1], times[-1]) == ("ok", pytest.approx(1, abs=0.02))


async def test_a_retry_keeps_its_priority():
    limiter = bide.TokenBucket(1)
    policy, urgent = retrying(on=OSError, backoff=0, limiter=limiter), Service(OSError, "ok")
    batch = [at("background", policy.call(Service())) for _ in range(5)]
    await together(*batch, at("critical", policy.call(urgent)))
    assert urgent.times == pytest.approx([1, 2], abs=0.02)


async def test_a_priority_ends_with_its_block_and_the_innermost_wins():
    call = bide.Bulkhead(1)(Service(Slow(1)))

    async def after_a_block():
        with bide.priority("critical"):
            pass
        await call()

    calls = call(), at("critical", at("background", call())), call(), after_a_block()
    assert (await together(*calls))[1] == near([1, 4, 2, 3])


async def test_a_waiter_that_was_dropped_pays_nothing():
    limiter = bide.TokenBucket(1, max_waiters=1)
    await limiter.acquire()
    await together(at("background", limiter.acquire()), at("critical", limiter.acquire()))
    service = Service()
    assert await outcome_of(limiter(service)()) == "ok"
    assert service.times == pytest.approx([1], abs=0.02)


def test_threads_are_served_by_priority():
    bulkhead, order, threads = bide.Bulkhead(1), [], []

    def enter(level):
        with bide.priority(level), bulkhead:
            order.append(level)

    with bulkhead:
        for level in ("background", "normal", "critical"):
            threads.append(in_thread(enter, level))
            wait_until(lambda: bulkhead.statistics().waiting == len(threads))
    join(*threads)
    assert order == ["critical", "normal", "background"]
