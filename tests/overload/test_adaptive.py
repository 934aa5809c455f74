import contextlib
import itertools
import math

import anyio
import pytest

import bide
from bide.events import LimitChanged


class Throttled(Exception):
    retry_after = None


async def call(guard, error=None, seconds=0.01):
    with contextlib.suppress(Throttled, ValueError):
        async with guard:
            await anyio.sleep(seconds)
            if error:
                raise error


async def together(count, *args, **kwargs):
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(lambda: call(*args, **kwargs))


async def test_bucket_is_unlimited_until_throttled(events):
    bucket = bide.AdaptiveTokenBucket(on=Throttled)
    began = anyio.current_time()
    await together(200, bucket, ValueError)
    assert anyio.current_time() - began == pytest.approx(0.01)
    assert (bucket.rate, bucket.statistics().tokens) == (math.inf, math.inf)
    assert "unlimited" in repr(bucket)
    await call(bucket, Throttled)
    assert bucket.rate <= 200
    assert events[-1] == LimitChanged(None, "limiter", math.inf, bucket.rate)


async def test_bucket_guesses_from_what_got_through_less_refunds():
    bucket = bide.AdaptiveTokenBucket(on=Throttled)
    async with bucket.take(4000) as charge:
        charge.settle(500)
    await call(bucket, Throttled)
    assert bucket.rate == 500


async def test_bucket_cuts_once_for_calls_that_were_in_flight_together():
    once, many = (bide.AdaptiveTokenBucket(on=Throttled, start_rate=50, burst=20) for _ in "ab")
    await together(20, many, Throttled)
    await together(19, once)
    await call(once, Throttled)
    assert 25 < many.rate == once.rate < 50


async def test_bucket_grows_only_under_demand_and_within_bounds():
    bucket = bide.AdaptiveTokenBucket(on=Throttled, start_rate=10, min_rate=2, max_rate=80)
    for _ in range(50):
        await call(bucket, seconds=0.2)
    assert bucket.rate == 10
    await together(100, bucket)
    assert bucket.rate == 80
    for _ in range(30):
        await call(bucket, Throttled)
    assert bucket.rate == 2


async def test_bucket_does_not_grow_while_calls_fail():
    bucket = bide.AdaptiveTokenBucket(on=Throttled, start_rate=10)
    await together(50, bucket, ValueError)
    assert bucket.rate == 10


async def test_bucket_recovers_quickly_after_everything_was_throttled():
    bucket = bide.AdaptiveTokenBucket(on=Throttled, start_rate=100, max_rate=100)
    for _ in range(25):
        await call(bucket, Throttled)
    assert bucket.rate == pytest.approx(0.1)
    began = anyio.current_time()
    await together(100, bucket)
    assert bucket.rate == 100
    assert anyio.current_time() - began < 40


async def test_an_unlimited_bucket_can_be_paused_and_given_a_rate():
    bucket = bide.AdaptiveTokenBucket(on=Throttled)
    bucket.pause(3)
    assert not bucket.try_acquire()
    began = anyio.current_time()
    await together(10, bucket, seconds=0)
    assert anyio.current_time() - began == pytest.approx(3)
    bucket.set_rate(120, per=60)
    assert bucket.rate == 2
    began = anyio.current_time()
    for _ in range(5):
        await bucket.acquire()
    assert anyio.current_time() - began == pytest.approx(2.5, abs=0.5)


async def test_a_hint_pauses_the_adaptive_bucket():
    bucket, error = bide.AdaptiveTokenBucket(on=Throttled), Throttled()
    error.retry_after = 5
    await call(bucket, error)
    assert bucket.statistics().paused_for == pytest.approx(5)


async def test_bulkhead_cuts_once_per_episode_down_to_its_least(events):
    bulkhead = bide.AdaptiveBulkhead(on=Throttled, start=20, min_limit=3, name="db")
    await together(20, bulkhead, Throttled)
    assert events == [LimitChanged("db", "bulkhead", 20, 15)]
    for _ in range(20):
        await anyio.sleep(0.01)
        await call(bulkhead, Throttled)
    assert bulkhead.statistics() == bide.BulkheadStatistics(3, 0, 0)


async def test_bulkhead_is_not_moved_by_light_load_or_other_errors():
    bulkhead = bide.AdaptiveBulkhead(on=Throttled)
    for seconds in itertools.islice(itertools.cycle([0.01, 1]), 200):
        await call(bulkhead, seconds=seconds)
    await together(200, bulkhead, ValueError)
    assert bulkhead.limit == 20


async def test_bulkhead_grows_to_its_most_while_latency_holds():
    bulkhead = bide.AdaptiveBulkhead(max_limit=40)
    await together(800, bulkhead)
    assert bulkhead.limit == 40


async def test_an_attempt_timeout_is_overload():
    bulkhead = bide.AdaptiveBulkhead()
    with pytest.raises(bide.AttemptTimeoutError):
        await bide.retrying(on=(), attempt_timeout=1, bulkhead=bulkhead).call(anyio.sleep, 2)
    assert bulkhead.limit < 20


async def test_keyed_keeps_guards_that_have_learned_something():
    buckets = bide.Keyed(lambda _: bide.AdaptiveTokenBucket(on=Throttled), max_keys=2)
    bulkheads = bide.Keyed(lambda _: bide.AdaptiveBulkhead(on=Throttled), max_keys=2)
    for keyed in (buckets, bulkheads):
        await call(keyed["learned"], Throttled)
        for key in range(5):
            await call(keyed[key])
        assert "learned" in keyed


@pytest.mark.parametrize(
    ("kind", "arguments", "culprit"),
    [
        (bide.AdaptiveTokenBucket, {"on": None}, "on"),
        (bide.AdaptiveTokenBucket, {"on": OSError, "min_rate": 0}, "min_rate"),
        (bide.AdaptiveTokenBucket, {"on": OSError, "min_rate": 5, "max_rate": 2}, "max_rate"),
        (bide.AdaptiveTokenBucket, {"on": OSError, "start_rate": 9, "max_rate": 2}, "start_rate"),
        (bide.AdaptiveBulkhead, {"start": 50, "max_limit": 10}, "start"),
        (bide.AdaptiveBulkhead, {"start": 2, "min_limit": 5}, "start"),
        (bide.AdaptiveBulkhead, {"min_limit": 5, "max_limit": 2}, "max_limit"),
    ],
)
def test_bad_arguments_are_named(kind, arguments, culprit):
    with pytest.raises((TypeError, ValueError), match=f"^{culprit} must"):
        kind(**arguments)


def test_the_default_start_keeps_within_the_bounds():
    assert bide.AdaptiveBulkhead(max_limit=8).limit == 8
    assert bide.AdaptiveBulkhead(min_limit=50).limit == 50
