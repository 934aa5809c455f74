"""The ways in which wait queues are known to go wrong."""

import asyncio
from functools import partial
from itertools import pairwise

import anyio
import pytest

import bide
from bide._runtime import current_clock
from bide.testing._virtual import VirtualLoop

from . import loops
from .scenarios import assert_idle, in_block


async def test_a_grant_is_not_lost_with_a_waiter_cancelled_in_the_same_tick():
    bulkhead, served, scope = bide.Bulkhead(1), [], anyio.CancelScope()

    async def wait(name, scope):
        with scope:
            async with bulkhead:
                served.append(name)

    async with anyio.create_task_group() as group:
        async with bulkhead:
            for waiter in (("first", scope), ("second", anyio.CancelScope())):
                group.start_soon(wait, *waiter)
                await anyio.sleep(1)
        scope.cancel()
    assert served == ["second"]
    assert_idle(bulkhead)


async def test_a_grant_is_not_doubled_by_a_caller_that_cannot_wait():
    bulkhead = bide.Bulkhead(1, max_waiters=1)
    async with anyio.create_task_group() as group:
        async with bulkhead:
            group.start_soon(in_block, bulkhead, partial(anyio.sleep, 1))
            await anyio.sleep(1)
        with pytest.raises(bide.BulkheadFullError):
            await in_block(bulkhead, partial(pytest.fail, "took the waiter's slot"))
    assert_idle(bulkhead)


@pytest.mark.parametrize("stall", [0.6, 10])
async def test_a_token_is_not_taken_from_a_waiter_that_has_yet_to_run(stall):
    bucket = bide.TokenBucket(1)
    await bucket.acquire()
    async with anyio.create_task_group() as group:
        group.start_soon(bucket.acquire)
        await anyio.sleep(0.5)
        current_clock().jump(stall)
        assert not bucket.try_acquire()


@pytest.mark.parametrize("make", [partial(bide.TokenBucket, 1), partial(bide.SlidingWindow, 1, 1)])
async def test_a_stalled_loop_releases_no_burst(make):
    limiter, clock, times = make(), current_clock(), []

    async def call():
        await limiter.acquire()
        times.append(clock())

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(call)
        await anyio.sleep(1)
        clock.jump(10)
    assert len(times) == 6
    assert all(later - earlier >= 0.99 for earlier, later in pairwise(times))


@pytest.mark.parametrize("backend", loops.BACKENDS)
@pytest.mark.parametrize("make", [partial(bide.TokenBucket, 1), partial(bide.Bulkhead, 1)])
def test_one_grant_wakes_one_of_a_thousand(make, backend):
    stepper, points = loops.Stepper(), []

    async def main():
        guard = make()
        async with anyio.create_task_group() as group:
            for _ in range(1000):
                group.start_soon(in_block, guard, partial(anyio.sleep, 1))
            await anyio.sleep(0.5)
            stepper.on_point = partial(points.append, 1)
            await anyio.sleep(1)
            stepper.on_point = None
            assert guard.statistics().waiting == 998
            group.cancel_scope.cancel()
        assert_idle(guard)

    loops.run(main, backend, stepper=stepper)
    assert len(points) < 20


async def test_a_large_cost_is_not_starved_by_small_ones():
    bucket, served = bide.TokenBucket(1, burst=10), []

    async def call(cost):
        await bucket.acquire(cost)
        served.append(cost)

    async with anyio.create_task_group() as group:
        for cost in [5, 10, *[1] * 20]:
            group.start_soon(call, cost)
            await anyio.sleep(0.5)
    assert served[:2] == [5, 10]


async def test_a_paused_tenant_does_not_hold_up_a_daily_quota():
    daily, own = bide.SlidingWindow(1000, per=86_400), bide.TokenBucket(1)
    own.pause(60)
    began = anyio.current_time()
    async with anyio.create_task_group() as group:
        group.start_soon(bide.retrying(on=(), limiter=[own, daily]).call, anyio.sleep, 0)
        await anyio.sleep(1)
        await daily.acquire()
        assert anyio.current_time() - began == pytest.approx(1)


async def test_two_busy_limiters_do_not_starve_a_caller_that_needs_both():
    limiters = bide.TokenBucket(1), bide.TokenBucket(1)

    async def hog(limiter):
        while True:
            await limiter.acquire()

    async with anyio.create_task_group() as group:
        for limiter in limiters:
            group.start_soon(hog, limiter)
            await anyio.sleep(0.5)
        with anyio.fail_after(5):
            await bide.retrying(on=(), limiter=limiters).call(anyio.sleep, 0)
        group.cancel_scope.cancel()
    assert_idle(*limiters)


@pytest.mark.parametrize("virtual", [True, False])
def test_a_global_guard_outlives_its_loops(virtual):
    guards = bulkhead, bucket = bide.Bulkhead(1), bide.TokenBucket(1000)
    policy, done = bide.retrying(on=(), bulkhead=bulkhead, limiter=bucket), []

    async def body():
        await anyio.sleep(0.001)
        done.append(1)

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(policy.call, body)

    for backend in loops.BACKENDS * 2:
        loops.run(main, backend, virtual=virtual)
        assert_idle(*guards)
    assert len(done) == 6 * len(loops.BACKENDS)


def test_waiters_abandoned_on_a_virtual_loop_do_not_freeze_the_clock():
    bucket, loop = bide.TokenBucket(1), VirtualLoop()
    loop.set_exception_handler(lambda loop, context: None)  # "destroyed but it is pending"
    tasks = [loop.create_task(bucket.acquire()) for _ in range(3)]
    loop.run_until_complete(asyncio.sleep(0.5))
    loop.close()

    async def main():
        with anyio.fail_after(5):
            await bucket.acquire()
            await bucket.acquire()

    loops.run(main, "trio")
    assert_idle(bucket)
    for task in tasks:
        task.get_coro().close()
