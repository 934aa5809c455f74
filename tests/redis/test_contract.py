"""What local and Redis guards have in common."""

import time
from datetime import timedelta

import anyio
import pytest

import bide
from bide import events as e

from .fleet import RUNTIMES, until

pytestmark = pytest.mark.parametrize("kind", ["local", *RUNTIMES])

HOUR = 3600


class Throttled(Exception):
    def __init__(self, retry_after=None):
        self.retry_after = retry_after


async def rejection(fleet, guard, kind=bide.RateLimitedError):
    with pytest.raises(kind) as caught:
        await fleet.call(guard)
    assert caught.value.name == fleet.key
    return caught.value.retry_after


def about(seconds):
    return pytest.approx(seconds, abs=10)


async def until_told(fleet, bucket, seconds):
    with anyio.fail_after(10):
        while await rejection(fleet, bucket) != about(seconds):
            await anyio.sleep(0.005)


async def test_bucket_admits_its_burst_and_says_when_to_return(fleet, events):
    bucket = fleet.bucket(1, timedelta(hours=1), burst=3, max_wait=60)
    assert [await fleet.do(bucket.try_acquire) for _ in range(4)] == [True, True, True, False]
    assert await rejection(fleet, bucket) == about(HOUR)
    assert events == [e.Rejected(fleet.key, "limiter", about(HOUR))]
    assert bucket.statistics().tokens == pytest.approx(0, abs=0.01)


async def test_bucket_paces(fleet):
    bucket, began = fleet.bucket(200), time.monotonic()
    times = await fleet.crowd([bucket] * 10)
    assert all(at - began >= index / 200 - 1e-4 for index, at in enumerate(times))


async def test_cost_above_burst_leaves_debt(fleet):
    bucket = fleet.bucket(1, HOUR, burst=2, max_wait=0)
    await fleet.call(bucket.take(5))
    assert await rejection(fleet, bucket) == about(4 * HOUR)


@pytest.mark.parametrize(("actual", "hours"), [(2, 2), (7, 7)])
async def test_settle(fleet, actual, hours):
    bucket = fleet.bucket(1, HOUR, max_wait=0)
    charge = bucket.take(5)
    await fleet.call(charge)
    await fleet.do(charge.settle, actual)
    assert await rejection(fleet, bucket) == about(hours * HOUR)
    with pytest.raises(RuntimeError, match="once"):
        charge.settle(actual)


async def test_hint_pauses_and_a_long_one_refuses(fleet):
    bucket = fleet.bucket(1000, burst=10, max_wait=1, max_pause=500)
    await fleet.fail(bucket, Throttled(100))
    assert await rejection(fleet, bucket) == about(100)
    assert bucket.statistics().paused_for == about(100)

    fleet.key += "2"
    bucket = fleet.bucket(1000, max_pause=500)
    await fleet.fail(bucket, Throttled(HOUR))
    assert await rejection(fleet, bucket) == about(HOUR)
    assert bucket.statistics().paused_for == about(500)


async def test_penalty_without_a_hint(fleet):
    bucket = fleet.bucket(1000, burst=10, on=Throttled, penalty=[100], max_wait=0)
    await fleet.fail(bucket, OSError())
    await fleet.fail(bucket, Throttled())
    assert await rejection(fleet, bucket) == about(100)


async def test_new_rate_reaches_a_waiter_and_max_waiters_holds(fleet, events):
    bucket = fleet.bucket(1, HOUR, max_waiters=1)
    await fleet.call(bucket)
    async with anyio.create_task_group() as group:
        group.start_soon(fleet.call, bucket)
        await until(lambda: bucket.statistics().waiting)
        assert await rejection(fleet, bucket) == about(2 * HOUR)
        await fleet.do(bucket.set_rate, 1000)
    assert e.LimitChanged(fleet.key, "limiter", 1 / HOUR, 1000) in events
    assert [event.guard for event in events if isinstance(event, e.Waited)] == ["limiter"]


async def test_breaker_opens_probes_once_and_closes(fleet, events):
    breaker = fleet.breaker(consecutive=2, open_for=0.02)
    await fleet.fail(breaker)
    await fleet.fail(breaker)
    await until(lambda: breaker.state == "half_open")
    async with fleet.holding(breaker):
        assert await rejection(fleet, breaker, bide.CircuitOpenError) == 0.02
        assert breaker.statistics().probes == 1
    assert [event for event in events if isinstance(event, e.BreakerStateChanged)] == [
        e.BreakerStateChanged(fleet.key, "closed", "open", 0.02),
        e.BreakerStateChanged(fleet.key, "open", "half_open", None),
        e.BreakerStateChanged(fleet.key, "half_open", "closed", None),
    ]


async def test_failed_probe_opens_for_longer(fleet):
    breaker = fleet.breaker(consecutive=1, open_for=[0.01, HOUR], max_wait=5)
    await fleet.fail(breaker)
    await fleet.fail(breaker)
    assert await rejection(fleet, breaker, bide.CircuitOpenError) == about(HOUR)


async def test_result_from_before_the_trip_is_ignored(fleet):
    breaker = fleet.breaker(consecutive=1, open_for=HOUR)
    async with fleet.holding(breaker):
        await fleet.fail(breaker)
    assert breaker.state == "open"


async def test_force_open_until_reset_which_wakes_waiters(fleet):
    breaker = fleet.breaker(max_wait=None)
    await fleet.do(breaker.force_open)
    async with anyio.create_task_group() as group:
        group.start_soon(fleet.call, breaker)
        await until(lambda: breaker.statistics().waiting)
        await fleet.do(breaker.reset)
    assert breaker.state == "closed"


async def test_shadow_never_rejects(fleet):
    breaker = fleet.breaker(consecutive=1, open_for=HOUR, shadow=True)
    await fleet.fail(breaker)
    await fleet.call(breaker)
    assert breaker.state == "open"


@pytest.mark.parametrize("options", [{"max_wait": 0}, {"max_wait": 0.02}, {"max_waiters": 0}])
async def test_full_bulkhead_rejects(fleet, options):
    bulkhead = fleet.bulkhead(2, **options)
    async with fleet.holding(bulkhead), fleet.holding(bulkhead):
        assert await rejection(fleet, bulkhead, bide.BulkheadFullError) is None
        assert bulkhead.statistics() == bide.BulkheadStatistics(2, 2, 0)
    assert bulkhead.statistics() == bide.BulkheadStatistics(2, 0, 0)


async def test_bulkhead_serves_in_order(fleet):
    bulkhead, served = fleet.bulkhead(1), []

    async def serve(index):
        served.append(index)

    async with anyio.create_task_group() as group, fleet.holding(bulkhead):
        for index in range(4):
            group.start_soon(fleet.call, bulkhead, serve, index)
            await until(lambda index=index: bulkhead.statistics().waiting > index)
    assert served == [0, 1, 2, 3]


async def test_policy_pays_for_each_attempt_and_keeps_the_last_error(fleet):
    bucket, bulkhead = fleet.bucket(1, HOUR, burst=6, max_wait=0), fleet.bulkhead(1)
    guards = {"limiter": bucket.take(2), "bulkhead": bulkhead, "breaker": fleet.breaker()}
    policy, error = bide.retrying(on=Exception, backoff=[0] * 9, **guards), OSError()
    await fleet.fail(policy, error)
    assert "3 attempts" in error.__notes__[0]
    assert await rejection(fleet, policy) == about(2 * HOUR)
    assert bulkhead.statistics().in_use == 0


async def test_total_timeout_in_a_queue(fleet):
    bulkhead = fleet.bulkhead(1)
    async with fleet.holding(bulkhead):
        with pytest.raises(bide.TotalTimeoutError):
            await fleet.call(bide.retrying(on=(), bulkhead=bulkhead, total_timeout=0.03))


async def test_call_refused_by_a_later_guard_gets_its_tokens_back(fleet):
    bucket, breaker = fleet.bucket(1, HOUR, burst=2), fleet.breaker()
    bulkhead = bide.Bulkhead(1)
    policy = bide.retrying(on=(), limiter=bucket, breaker=breaker, bulkhead=bulkhead)
    async with anyio.create_task_group() as group, fleet.holding(bulkhead):
        group.start_soon(rejection, fleet, policy, bide.CircuitOpenError)
        await until(lambda: bulkhead.statistics().waiting)
        await fleet.do(breaker.force_open)
    assert await fleet.do(bucket.try_acquire, 2)
