"""What the token bucket and the sliding window have in common."""

import functools
from datetime import timedelta

import pytest

import bide
from bide import RateLimitedError, SlidingWindow, TokenBucket

from .support import (
    Service,
    Slow,
    Stopwatch,
    Throttled,
    async_guard_forms,
    for_at_most,
    group,
    guard_forms,
    later,
    near,
    outcome_of,
    pass_time,
    together,
)


@pytest.fixture(params=[TokenBucket, SlidingWindow])
def one_a_second(request):
    return functools.partial(request.param, 1, timedelta(seconds=1))


@pytest.fixture(params=[TokenBucket, SlidingWindow])
def roomy(request):
    return functools.partial(request.param, 1000, 1)


@guard_forms
async def test_calls_are_paced(form, one_a_second):
    limiter, service = one_a_second(), Service()
    for _ in range(4):
        await form(limiter, service)
    assert service.times == near([0, 1, 2, 3])


async def test_the_three_ways_to_acquire(one_a_second):
    limiter, elapsed = one_a_second(), Stopwatch()
    limiter.acquire_sync()
    assert limiter.try_acquire() is False
    await limiter.acquire()
    limiter.acquire_sync()
    assert elapsed() == near(2)
    pass_time(1)
    assert [limiter.try_acquire(0.5) for _ in range(3)] == [True, True, False]
    assert limiter.try_acquire(0)


@async_guard_forms
async def test_waiters_go_in_order_and_move_up_when_one_is_cancelled(form, one_a_second):
    limiter = one_a_second()
    calls = [for_at_most(limit, form(limiter, Service())) for limit in (9, 0.5, 9, 1.5, 9)]
    _, times = await together(*calls)
    assert times == near([0, 0.5, 1, 1.5, 2])


@guard_forms
@pytest.mark.parametrize("settings", [{"max_wait": 0}, {"max_wait": 0.7}, {"max_waiters": 0}])
async def test_a_wait_known_to_be_too_long_is_refused_at_once(form, one_a_second, settings):
    limiter, service = one_a_second(name="api", **settings), Service()
    await form(limiter, service)
    pass_time(0.25)
    error = await outcome_of(form(limiter, service))
    assert (type(error), error.name, error.retry_after) == (RateLimitedError, "api", near(0.75))
    assert service.elapsed() == near(0.25)
    pass_time(error.retry_after)
    assert await form(limiter, service) == "ok"


@pytest.mark.parametrize("settings", [{"max_wait": 2}, {"max_waiters": 2}])
async def test_the_queue_ahead_counts_towards_the_wait(one_a_second, settings):
    limiter = one_a_second(**settings)
    outcomes, times = await together(*(limiter.acquire() for _ in range(4)))
    assert times == near([0, 1, 2, 0])
    assert outcomes[3].retry_after == near(3)


async def test_try_acquire_does_not_jump_the_queue(one_a_second):
    limiter = one_a_second()
    limiter.try_acquire(0.5)
    outcomes, _ = await together(limiter.acquire(), later(0.1, limiter.try_acquire, 0.25))
    assert outcomes[1] is False


@pytest.mark.parametrize(("per", "expected"), [(10, [0, 10, 20]), (0.5, [0, 0.5, 1])])
async def test_set_rate_affects_those_already_waiting(one_a_second, per, expected):
    limiter = one_a_second()
    calls = [limiter.acquire() for _ in range(3)]
    _, times = await together(*calls, later(0, limiter.set_rate, 1, per))
    assert times[:3] == near(expected)
    assert limiter.statistics().rate == 1 / per


async def test_pause_affects_those_already_waiting_and_the_longest_stands(one_a_second):
    limiter = one_a_second()
    pauses = later(0.5, limiter.pause, 5), later(0.6, limiter.pause, timedelta(seconds=2))
    calls = [limiter.acquire() for _ in range(3)]
    outcomes, times = await together(*calls, later(1.5, limiter.statistics), *pauses)
    assert times[:3] == near([0, 5.5, 6.5])
    assert outcomes[3] == bide.LimiterStatistics(rate=1, tokens=0, waiting=2, paused_for=near(4))


async def test_a_waiter_leaves_at_once_when_a_pause_makes_its_wait_too_long(one_a_second):
    limiter = one_a_second(max_wait=3)
    limiter.try_acquire()
    outcomes, times = await together(limiter.acquire(), later(0.5, limiter.pause, 5))
    assert (outcomes[0].retry_after, times[0]) == near((5, 0.5))


@guard_forms
@pytest.mark.parametrize(
    ("on", "error", "pause"),
    [
        (None, Throttled(3), 3),
        (None, group(Throttled(3)), 3),
        (None, Throttled(), 0),
        (None, RateLimitedError("other", 3), 0),
        (Exception, RateLimitedError("other", 3), 0),
        (Throttled, Throttled(3), 3),
        (Throttled, Throttled(0), 0),
        (Throttled, Throttled(), 7),
        (KeyError, Throttled(3), 0),
    ],
)
async def test_which_errors_pause_it(form, roomy, on, error, pause):
    limiter = roomy(on=on, penalty=7)
    assert await outcome_of(form(limiter, Service(error))) is error
    assert limiter.statistics().paused_for == near(pause)


@guard_forms
async def test_the_penalty_grows_up_to_max_pause_and_a_success_restarts_it(form, roomy):
    limiter = roomy(on=Throttled, penalty=[0.1, 0.7, 9], max_pause=5)
    service = Service(*[Throttled] * 4, "ok", Throttled, "ok")
    for _ in range(7):
        await outcome_of(form(limiter, service))
    assert service.gaps == pytest.approx([0.1, 0.7, 5, 5, 0, 0.1], abs=0.002)


@async_guard_forms
async def test_calls_that_were_in_flight_together_count_once(form, roomy):
    limiter = roomy(on=Throttled, penalty=[1, 2, 4])
    outcomes = Slow(1, Throttled), Slow(1.5, Throttled), Slow(3, Throttled), Slow(3.1, "ok")
    await together(*(form(limiter, Service(outcome)) for outcome in outcomes))
    assert limiter.statistics().paused_for == 0
    await outcome_of(form(limiter, Service(Throttled)))
    assert limiter.statistics().paused_for == near(2)


@guard_forms
async def test_after_a_hint_above_max_pause_callers_are_refused_for_max_pause(form, roomy):
    limiter, service = roomy(), Service(Throttled(120), Throttled(3600), "ok")
    for _ in range(2):
        await outcome_of(form(limiter, service))
    error = await outcome_of(form(limiter, service))
    assert (type(error), error.retry_after) == (RateLimitedError, near(3600))
    assert service.elapsed() == near(120)
    pass_time(120)
    assert await form(limiter, service) == "ok"


async def test_a_hint_above_max_pause_also_sends_waiters_away(one_a_second):
    limiter = one_a_second()
    throttled = limiter(Service(Slow(0.5, Throttled(3600))))
    outcomes, times = await together(throttled(), limiter.acquire(), limiter.acquire())
    assert list(map(type, outcomes)) == [Throttled, RateLimitedError, RateLimitedError]
    assert times == near([0.5] * 3)


async def test_a_waiter_with_a_moment_left_also_leaves_at_once(one_a_second):
    limiter = one_a_second(max_wait=1.1)
    limiter.try_acquire()
    outcomes, times = await together(limiter.acquire(), later(0.75, limiter.pause, 0.5))
    assert (outcomes[0].retry_after, times[0]) == near((0.5, 0.75))


async def test_a_wait_is_reported_by_its_length(one_a_second, events):
    pass_time(100)
    limiter = one_a_second(name="api")
    await together(limiter.acquire(), limiter.acquire())
    assert events == [bide.events.Waited("api", "limiter", near(1))]


async def test_only_a_rate_that_differs_is_reported(one_a_second, events):
    limiter = one_a_second(name="api")
    limiter.set_rate(60, per=60)
    limiter.set_rate(2)
    assert events == [bide.events.LimitChanged("api", "limiter", 1, 2)]
