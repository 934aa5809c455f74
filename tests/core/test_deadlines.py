import contextlib
import datetime
import math
import random

import anyio
import pytest

import bide
from bide import retrying

from .support import (
    Service,
    Slow,
    Stopwatch,
    async_forms,
    async_guard_forms,
    blocking_forms,
    every_form,
    guard_forms,
    near,
    outcome_of,
    pass_time,
    together,
)


async def within(seconds, call):
    with bide.deadline(seconds):
        return await call


async def test_time_left_counts_down_and_the_earliest_deadline_wins():
    assert bide.time_left() is None
    with bide.deadline(datetime.timedelta(seconds=10)):
        pass_time(1)
        assert bide.time_left() == near(9)
        with bide.deadline(60):
            assert bide.time_left() == near(9)
        with bide.deadline(2):
            assert bide.time_left() == near(2)
        with bide.deadline(None):
            assert bide.time_left() is None
        pass_time(20)
        assert bide.time_left() == 0
    assert bide.time_left() is None


def test_a_deadline_needs_no_event_loop():
    with bide.deadline(600):
        assert 0 < retrying(on=()).call_sync(bide.time_left) <= 600


@pytest.mark.parametrize("seconds", ["2", math.nan, True])
def test_a_bad_deadline_names_itself(seconds):
    with pytest.raises((TypeError, ValueError), match=r"seconds|deadline"):
        bide.deadline(seconds)


async def test_a_deadline_cancels_nothing_outside_a_policy():
    elapsed = Stopwatch()
    with bide.deadline(1):
        await anyio.sleep(5)
        async with bide.Bulkhead(1):
            await anyio.sleep(5)
    assert elapsed() == near(10)


@async_forms
@pytest.mark.parametrize(("own", "expected"), [(None, 2), (60, 2), (1, 1)])
async def test_a_policy_takes_a_deadline_as_its_total_timeout(form, own, expected):
    service = Service(Slow(600))
    error = await outcome_of(within(2, form(retrying(on=OSError, total_timeout=own), service)))
    assert type(error) is bide.TotalTimeoutError
    assert (service.calls, service.elapsed()) == (1, near(expected))


@every_form
async def test_no_backoff_passes_a_deadline(form):
    service = Service(OSError)
    error = await outcome_of(within(5, form(retrying(on=OSError, backoff=[1, 2, 4]), service)))
    assert type(error) is OSError
    assert (service.times, service.elapsed()) == (near([0, 1, 3]), near(3))


@blocking_forms
async def test_a_blocking_attempt_that_overruns_keeps_its_result(form):
    assert await within(1, form(retrying(on=OSError), Service(Slow(5)))) == "ok"


@every_form
@pytest.mark.parametrize("seconds", [0, -1, datetime.timedelta(seconds=-1)])
async def test_a_deadline_that_has_passed_allows_no_attempt(form, seconds):
    service, limiter = Service(), bide.TokenBucket(1, 60)
    for policy in (retrying(on=OSError), retrying(on=OSError, limiter=limiter)):
        error = await outcome_of(within(seconds, form(policy, service)))
        assert type(error) is bide.TotalTimeoutError
    assert service.calls == 0
    assert limiter.try_acquire()


@every_form
async def test_a_lifted_deadline_does_not_bind(form):
    policy = retrying(on=OSError, backoff=10)
    assert await within(1, within(None, form(policy, Service(OSError, "ok")))) == "ok"


async def test_a_deadline_reaches_a_child_task_and_ends_with_its_block():
    seen = []

    async def child():
        seen.append(bide.time_left())
        await anyio.sleep(5)
        seen.append(bide.time_left())
        seen.append(await retrying(on=()).call(Service(Slow(60))))

    async with anyio.create_task_group() as group:
        with bide.deadline(2):
            group.start_soon(child)
            await anyio.sleep(1)
    assert seen == [near(2), None, "ok"]


async def test_a_child_task_falls_back_on_the_outer_deadline():
    seen = []

    async def child():
        await anyio.sleep(5)
        seen.append(bide.time_left())

    with bide.deadline(20):
        async with anyio.create_task_group() as group:
            with bide.deadline(2):
                group.start_soon(child)
    assert seen == near([15])


@every_form
async def test_a_policys_total_timeout_is_the_deadline_of_what_runs_inside(form):
    policy = retrying(on=OSError, total_timeout=10, backoff=3)
    assert await form(policy, Service(OSError, bide.time_left)) == near(7)
    assert bide.time_left() is None


@async_forms
async def test_an_inner_policy_does_not_sleep_past_the_outer_attempts_timeout(form):
    service, inner = Service(ConnectionError), retrying(on=ConnectionError, backoff=3)

    async def body():
        assert bide.time_left() == near(4)
        await inner.call(service)

    error = await outcome_of(form(retrying(on=(), attempt_timeout=4), body))
    assert (type(error), service.elapsed()) == (ConnectionError, near(3))


@async_forms
async def test_an_outer_attempt_that_times_out_in_an_inner_policy_is_retried(form):
    service, inner = Service(Slow(60), "ok"), retrying(on=OSError)

    async def body():
        return await inner.call(service)

    assert await form(retrying(on=bide.AttemptTimeoutError, attempt_timeout=1), body) == "ok"
    assert service.calls == 2


async def test_an_attempts_time_left_includes_the_deadline():
    with bide.deadline(3):
        async for attempt in retrying(on=(), total_timeout=10):
            async with attempt:
                assert attempt.time_left == near(3)


async def test_other_cancel_scopes_are_not_a_deadline():
    with anyio.move_on_after(3):
        assert bide.time_left() is None


@guard_forms
async def test_a_limiter_refuses_at_once_a_wait_that_would_pass_the_deadline(form):
    limiter, service = bide.TokenBucket(1, 60), Service()
    await limiter.acquire()
    error = await outcome_of(within(2, form(limiter, service)))
    assert isinstance(error, bide.RateLimitedError | bide.TotalTimeoutError)
    assert (service.calls, service.elapsed()) == (0, near(0))
    assert await within(61, form(limiter, service)) == "ok"


async def test_a_deadline_bounds_acquire():
    limiter = bide.TokenBucket(1, 60)
    await limiter.acquire()
    with bide.deadline(2), pytest.raises((bide.RateLimitedError, bide.TotalTimeoutError)):
        await limiter.acquire()


@async_guard_forms
async def test_a_deadline_bounds_the_wait_for_a_slot(form):
    bulkhead = bide.Bulkhead(1)
    calls = form(bulkhead, Service(Slow(60))), within(2, form(bulkhead, Service()))
    outcomes, times = await together(*calls)
    assert isinstance(outcomes[1], bide.BulkheadFullError | bide.TotalTimeoutError)
    assert times[1] == near(2)


@async_forms
@pytest.mark.parametrize("through", ["deadline", "total_timeout"])
async def test_impatient_callers_do_not_open_a_healthy_breaker(form, through):
    breaker, service = bide.CircuitBreaker(consecutive=3), Service(Slow(0.1))
    policy = retrying(on=OSError, breaker=breaker)
    for _ in range(30):
        await form(policy, service)
    for _ in range(10):
        if through == "deadline":
            call = within(0.05, form(policy, service))
        else:
            call = form(policy.replace(total_timeout=0.05), service)
        assert type(await outcome_of(call)) is bide.TotalTimeoutError
    assert (breaker.state, breaker.statistics().failures) == ("closed", 0)


@async_forms
async def test_calls_that_hang_until_their_deadline_open_the_breaker(form):
    breaker = bide.CircuitBreaker(consecutive=3, open_for=60)
    policy = retrying(on=OSError, breaker=breaker)
    for _ in range(30):
        await form(policy, Service(Slow(0.1)))
    for _ in range(3):
        await outcome_of(within(5, form(policy, Service(Slow(600)))))
    assert breaker.state == "open"


async def test_a_deadline_does_not_cancel_the_consumer_of_a_generator():
    async def produce():
        async for attempt in retrying(on=OSError):
            async with attempt:
                yield 1
                yield 2

    seen = []
    with bide.deadline(1):
        async with contextlib.aclosing(produce()) as items:
            async for item in items:
                await anyio.sleep(5)
                seen.append(item)
    assert seen == [1, 2]


async def test_a_policys_deadline_does_not_outlive_a_loop_that_was_left():
    async for attempt in retrying(on=OSError, total_timeout=5):
        async with attempt:
            break
    assert bide.time_left() is None


async def test_a_generators_policy_is_not_the_deadline_of_its_consumer():
    async def produce():
        async for attempt in retrying(on=OSError, total_timeout=5):
            async with attempt:
                page = await Service()()
            yield page

    assert [bide.time_left() async for _ in produce()] == [None]


@pytest.mark.parametrize("through", ["deadline", "total_timeout"])
async def test_a_bulkhead_at_three_times_its_capacity_keeps_its_goodput(through):
    seconds, latency, rng, served = 10, 0.25, random.Random(0), []
    capacity = 10 / latency
    policy = retrying(on=(), bulkhead=bide.Bulkhead(10))
    if through == "total_timeout":
        policy = policy.replace(total_timeout=1)

    async def request():
        with bide.deadline(1 if through == "deadline" else None):
            if await outcome_of(policy.call(anyio.sleep, latency)) is None:
                served.append(elapsed())

    elapsed = Stopwatch()
    async with anyio.create_task_group() as group:
        while elapsed() < seconds:
            group.start_soon(request)
            await anyio.sleep(rng.expovariate(3 * capacity))
    assert sum(2 <= time < seconds for time in served) >= 0.95 * capacity * (seconds - 2)


@async_guard_forms
async def test_shielded_cleanup_may_wait_for_a_guard_after_a_timeout(form):
    limiter, cleanup = bide.TokenBucket(1, 5), Service()

    async def body():
        try:
            await limiter.acquire()
            await anyio.sleep(60)
        finally:
            with anyio.CancelScope(shield=True):
                await form(limiter, cleanup)

    error = await outcome_of(retrying(on=(), attempt_timeout=1).call(body))
    assert (type(error), cleanup.times) == (bide.AttemptTimeoutError, near([5]))
