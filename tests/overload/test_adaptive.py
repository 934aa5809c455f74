import contextlib
import itertools
import math

import anyio
import pytest

import bide
from bide._guards.adaptive_bucket import RateLearner
from bide._guards.adaptive_bulkhead import LimitLearner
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


async def test_bucket_reports_growth_in_steps(events):
    bucket = bide.AdaptiveTokenBucket(on=Throttled, start_rate=100, max_rate=200)
    await together(60, bucket, seconds=0)
    assert bucket.rate == 200
    steps = [event for event in events if isinstance(event, LimitChanged)]
    assert (steps[0].old, len(steps)) == (100, 6)
    assert all(1.1 <= step.new / step.old < 1.15 for step in steps)
    assert all(earlier.new == later.old for earlier, later in itertools.pairwise(steps))


def throttled_after(calls, pause=0, learner=None, now=0):
    learner = learner or RateLearner(100, 0.1, math.inf)
    for _ in range(calls):
        learner.admitted(now, 1, waited=False)
    learner.throttled(now, now, 1, pause)
    return learner


def climb(learner, seconds, now=1):
    """Keep callers waiting for so long, with every call succeeding. Return the rate."""
    while seconds > 0:
        seconds -= 1 / learner.rate
        learner.admitted(now, 1, waited=True)
        learner.succeeded(now, 1)
    return learner.rate


def test_the_sooner_throttling_comes_back_the_deeper_the_cut():
    rates = [throttled_after(calls).rate for calls in range(2, 50)]
    assert rates == sorted(set(rates))
    assert 60 < rates[0] < rates[-1] < 80


@pytest.mark.parametrize(("calls", "searches"), [(1, True), (2, False)])
def test_the_rate_searches_afresh_only_if_nothing_got_through(calls, searches):
    learner = throttled_after(calls)
    cut = learner.rate
    assert climb(learner, 0.25) / cut == pytest.approx(2 if searches else 1.03, rel=0.03)


def test_the_rate_climbs_back_lingers_where_it_was_throttled_and_then_takes_off():
    learner = throttled_after(1000, learner=throttled_after(1000), now=1)
    throttled_at = throttled_after(1000).rate
    shares = [climb(learner, seconds, now=2) / throttled_at for seconds in (0, 1, 1, 1, 2, 2.5)]
    assert shares == pytest.approx([0.9, 0.98, 1, 1, 1.1, 1.8], rel=0.015)


def test_the_rate_climbs_back_more_slowly_where_throttling_costs_a_pause():
    gains = []
    for pause in (0, 0.5, 5):
        learner = throttled_after(1000, pause)
        cut = learner.rate
        gains.append(climb(learner, 1) / cut)
    assert gains[0] > gains[1] > gains[2] > 1


def test_one_success_after_a_backlog_earns_only_its_own_growth():
    learner = RateLearner(100, 0.1, math.inf)
    for _ in range(50):
        learner.admitted(0, 1, waited=True)
    learner.succeeded(0, 1)
    assert learner.rate == pytest.approx(103, abs=0.5)


def next_limit(learner, latency):
    """Keep the bulkhead full of calls of this latency until the limit moves."""
    before = learner.limit
    for _ in range(1000):
        learner.saturated = True
        learner.succeeded(latency)
        if learner.limit != before:
            break
    return learner.limit


def measured():
    """At a limit of 20, having seen that an unloaded call takes 1 s."""
    learner = LimitLearner(20, 1, 100_000)
    assert [next_limit(learner, 1), next_limit(learner, 1)] == [10, 20]
    return learner


def test_a_dip_goes_on_until_calls_get_no_faster():
    learner = LimitLearner(32, 1, 1000)
    assert [next_limit(learner, latency) for latency in (4, 2, 1, 1)] == [16, 8, 4, 8]


@pytest.mark.parametrize(("latency", "limit"), [(1, 26), (1.3, 21.1), (2, 17), (5, 10)])
def test_the_limit_follows_latency_and_dips_when_that_leaps(latency, limit):
    assert next_limit(measured(), latency) == pytest.approx(limit, abs=0.1)


def test_the_limit_dips_again_now_and_then():
    learner = measured()
    limits = [next_limit(learner, 1.4) for _ in range(30)]
    falls = [later / earlier for earlier, later in itertools.pairwise(limits) if later < earlier]
    assert falls == [0.5]


def test_calls_admitted_under_the_old_limit_are_not_measured():
    learner = measured()
    for _ in range(10):
        learner.succeeded(100)
    assert next_limit(learner, 1) == pytest.approx(26)


def test_a_slow_client_climbs_back_sooner_than_a_fast_one():
    gains = []
    for rate in (10, 100):
        learner = throttled_after(1000, learner=RateLearner(rate, 0.1, math.inf))
        cut = learner.rate
        gains.append(climb(learner, 0.8) / cut)
    assert gains[0] > gains[1] > 1


async def test_bucket_guesses_from_the_last_second_only():
    bucket = bide.AdaptiveTokenBucket(on=Throttled)
    await together(100, bucket, seconds=1.2)
    await together(30, bucket)
    await call(bucket, Throttled)
    assert bucket.rate == 30


@pytest.mark.parametrize("hint", [None, 2])
async def test_bucket_cuts_deeper_where_throttling_costs_a_pause(hint):
    bucket, error = bide.AdaptiveTokenBucket(on=Throttled, start_rate=100, burst=50), Throttled()
    error.retry_after = hint
    await together(45, bucket)
    await call(bucket, error)
    assert bucket.rate == pytest.approx(51 if hint else 75, abs=0.5)


async def test_bucket_grows_for_demand_that_it_refused_without_a_queue():
    bucket = bide.AdaptiveTokenBucket(on=Throttled, start_rate=10, max_rate=20)
    await call(bucket, seconds=0)
    assert not bucket.try_acquire()
    await anyio.sleep(1)
    await call(bucket, seconds=0)
    assert bucket.rate == pytest.approx(13.2, abs=0.1)


def test_calls_that_take_no_time_let_the_limit_grow():
    learner = LimitLearner(20, 1, 1000)
    assert [next_limit(learner, 0) for _ in range(3)] == pytest.approx([10, 20, 26])
