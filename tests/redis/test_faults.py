"""Awkward uses that every guard must survive, and what a program says once for all its calls."""

import asyncio
import copy
import gc
import pickle
import time
import weakref

import anyio
import freezegun
import httpx
import pytest

import bide
import bide.redis
from bide import events as e
from bide._facade import inner_of
from bide.http.asgi import Middleware

from .fleet import channel_of, connect, gather, until
from .test_contract import HOUR, Throttled, about, rejection
from .test_sharing import once


@once
async def test_breaker_that_is_met_twice_on_one_path_recovers(fleet):
    breaker = fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(breaker)
    await fleet.call(breaker, fleet.call, bide.retrying(on=OSError, breaker=breaker))
    other = fleet.breaker()
    await fleet.call(other)
    assert breaker.state == other.state == "closed"


@once
async def test_stream_that_is_the_probe_holds_up_nobody(fleet):
    breaker = fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(breaker)

    async def lines():
        yield 1
        yield 2

    async with bide.retrying(on=OSError, breaker=breaker).stream(lines) as items:
        assert await anext(items) == 1
        await fleet.until_admits(fleet.breaker())
        assert await fleet.admits(breaker)
        assert [item async for item in items] == [2]


@once
async def test_opening_keeps_the_count_of_failures(fleet):
    breaker = fleet.breaker(consecutive=3, open_for=HOUR)
    for _ in range(3):
        await fleet.fail(breaker)
    assert breaker.statistics().consecutive_failures == 3


@pytest.mark.parametrize("members", [1, 2])
async def test_holders_that_all_wait_for_a_second_slot_get_an_error(fleet, members):
    bulkheads, holding, errors = [fleet.bulkhead(2) for _ in range(members)], [], []

    def twice_blocking(bulkhead):
        with bulkhead:
            holding.append(None)
            while len(holding) < 2:
                time.sleep(0.001)
            with bulkhead:
                pass

    async def twice(bulkhead):
        try:
            if fleet.blocks:
                return await anyio.to_thread.run_sync(twice_blocking, bulkhead)
            async with bulkhead:
                holding.append(None)
                await until(lambda: len(holding) == 2)
                async with bulkhead:
                    pass
        except TypeError as error:
            errors.append(str(error))

    await gather(twice, [bulkheads[0], bulkheads[-1]])
    [error] = errors
    assert "second slot" in error


@once
async def test_holder_may_wait_for_a_second_slot_that_will_be_freed(fleet, admin):
    bulkhead = fleet.bulkhead(2)

    async def twice():
        async with bulkhead, bulkhead:
            pass

    async with anyio.create_task_group() as group, fleet.holding(fleet.bulkhead(2)):
        group.start_soon(twice)
        await until(lambda: admin.exists(f"bide:1:{{bulkhead:{fleet.key}}}:stuck"))
        await anyio.sleep(0.06)
    assert not admin.exists(f"bide:1:{{bulkhead:{fleet.key}}}:stuck")


@pytest.mark.parametrize("kind", ["redis", "redis-blocking"])
async def test_waits_end_under_a_frozen_clock(fleet):
    bucket, bulkhead = fleet.bucket(50), fleet.bulkhead(1, max_wait=0.02)
    breaker = fleet.breaker(consecutive=1, open_for=0.02, max_wait=None)
    await fleet.fail(breaker)
    with freezegun.freeze_time("2020-01-01"):
        for guard in (bucket, bucket, breaker):
            await fleet.call(guard)
        async with fleet.holding(bulkhead):
            assert not await fleet.admits(bulkhead)


@once
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
async def test_copy_is_another_member_on_the_same_client(fleet, duplicate):
    bucket, bulkhead = fleet.bucket(1, HOUR, burst=2, max_wait=0), fleet.bulkhead(1, max_wait=0)
    breaker = fleet.breaker(consecutive=1, open_for=HOUR)
    await fleet.fail(breaker)
    await fleet.call(bucket)
    twin = duplicate(bucket)
    assert [await fleet.admits(each) for each in (twin, twin, bucket)] == [True, False, False]
    assert channel_of(twin).fleet == 2
    assert channel_of(twin).link is channel_of(bucket).link
    async with fleet.holding(bulkhead):
        assert not await fleet.admits(duplicate(bulkhead))
    assert await rejection(fleet, duplicate(breaker), bide.CircuitOpenError) == about(HOUR)
    assert breaker.state == "open"


@once
async def test_pickling_names_the_way_out(fleet):
    for guard in (fleet.bucket(1), fleet.breaker(), fleet.bulkhead(1)):
        with pytest.raises(TypeError, match="make it in each process"):
            pickle.dumps(guard)


@once
async def test_fleet_waits_for_a_hint_that_its_policies_accept(fleet):
    def patient(bucket):
        return bide.retrying(on=(), limiter=bucket, max_retry_after=3700)

    await fleet.fail(patient(fleet.bucket(1000)), Throttled(1800))
    other = fleet.bucket(1000)
    assert await rejection(fleet, other) == about(1800)  # alone, it accepts 120 s
    async with anyio.create_task_group() as group:
        group.start_soon(fleet.call, patient(other))
        await until(lambda: other.statistics().waiting)
        assert other.statistics().paused_for == about(1800)
        group.cancel_scope.cancel()


@once
async def test_refusal_tells_the_whole_fleet_the_true_time(fleet):
    await fleet.fail(fleet.bucket(1000), Throttled(HOUR))
    other = fleet.bucket(1000)
    assert await rejection(fleet, other) == about(HOUR)
    assert other.statistics().paused_for == about(120)


@once
async def test_middleware_accepts_max_waiters(fleet):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    limiter, bulkhead = fleet.bucket(1, HOUR, max_waiters=0), fleet.bulkhead(1, max_waiters=0)
    transport = httpx.ASGITransport(Middleware(app, limiter=limiter, bulkhead=bulkhead))
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        assert [(await client.get("/")).status_code for _ in range(2)] == [200, 429]
    assert bulkhead.statistics().in_use == 0


@once
async def test_settings_that_would_do_nothing_are_refused(fleet):
    class Counting(bide.redis.TokenBucket):
        async def acquire(self, cost=1):
            await super().acquire(cost)

    with pytest.raises(TypeError, match="overrides acquire"):
        bide.retrying(on=(), limiter=Counting(fleet.client, fleet.key, 1))
    with pytest.raises(AttributeError, match="no effect"):
        fleet.bucket(1).rate = 2


@once
async def test_pool_obeys_a_shared_limiter_for_each_target(fleet):
    def limiter(target):
        return bide.redis.TokenBucket(fleet.client, fleet.key + target, 1, HOUR, max_wait=0)

    policy = bide.retrying(on=(), pool=bide.Pool(["a"], limiter=limiter))
    assert [await fleet.admits(policy) for _ in range(2)] == [True, False]
    assert not await limiter("a").try_acquire()


@once
async def test_keyed_keeps_a_bulkhead_that_is_in_use(fleet):
    keyed = bide.Keyed(lambda key: bide.redis.Bulkhead(fleet.client, key, 1), max_keys=2)
    busy = keyed[fleet.key]
    async with fleet.holding(busy):
        for tenant in "abcd":
            keyed[tenant]
        assert fleet.key in keyed


async def test_deadline_bounds_a_wait_in_line(fleet):
    bucket, bulkhead = fleet.bucket(1, HOUR), fleet.bulkhead(1)
    breaker = fleet.breaker(max_wait=None)
    await fleet.call(bucket)
    await fleet.do(breaker.force_open)
    with bide.deadline(60):
        assert await rejection(fleet, bucket) == about(HOUR)
    async with fleet.holding(bulkhead):
        for guard in (bulkhead, breaker):
            with pytest.raises(bide.TotalTimeoutError), bide.deadline(0.03):
                await fleet.call(guard)
            assert guard.statistics().waiting == 0


@once
@pytest.mark.parametrize("kind_of_guard", ["bucket", "bulkhead"])
async def test_priority_does_not_change_the_order(fleet, kind_of_guard):
    guard = fleet.bucket(1, HOUR) if kind_of_guard == "bucket" else fleet.bulkhead(1)
    levels, served = ["background", "normal", "critical"], []

    async def call(level):
        with bide.priority(level):
            async with guard:
                served.append(level)

    async with anyio.create_task_group() as group, fleet.holding(guard):
        for index, level in enumerate(levels):
            group.start_soon(call, level)
            await until(lambda index=index: guard.statistics().waiting > index)
        if kind_of_guard == "bucket":
            await guard.set_rate(20)
    assert served == levels


async def test_set_limit_lets_a_waiter_in(fleet, events):
    bulkhead = fleet.bulkhead(1)
    async with fleet.holding(bulkhead), anyio.create_task_group() as group:
        group.start_soon(fleet.call, bulkhead)
        await until(lambda: bulkhead.statistics().waiting)
        assert inner_of(bulkhead).gauges() == {"limit": 1, "in_use": 1, "waiting": 1}
        bulkhead.set_limit(2)
    assert e.LimitChanged(fleet.key, "bulkhead", 1, 2) in events


@once
async def test_each_guard_is_listed_and_measured_once(fleet):
    guards = [fleet.bucket(5), fleet.breaker(), fleet.bulkhead(3)]
    await guards[0].set_rate(7)
    await guards[1].force_open()
    assert {each for each in bide.live_guards() if each.name == fleet.key} == set(guards)
    assert [inner_of(each).gauges() for each in guards] == [
        {"rate": 7, "waiting": 0},
        {"state": "open", "waiting": 0},
        {"limit": 3, "in_use": 0, "waiting": 0},
    ]


def test_guards_that_are_dropped_are_freed(server):
    async def main():
        async with connect("redis", server) as client:
            guards = {
                "limiter": bide.redis.TokenBucket(client, "dropped", 1000),
                "breaker": bide.redis.CircuitBreaker(client, "dropped"),
                "bulkhead": bide.redis.Bulkhead(client, "dropped", 1),
            }
            await bide.retrying(on=(), **guards).call(asyncio.sleep, 0)
            inners = [weakref.ref(inner_of(each)) for each in guards.values()]
            link = channel_of(guards["breaker"]).link
            del guards
            await until(lambda: link.worker is None)
            await asyncio.sleep(0.01)
            gc.collect()
            assert [inner() for inner in inners] == [None] * 3

    asyncio.run(main())
