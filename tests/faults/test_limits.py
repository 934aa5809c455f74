"""Limits that must neither be lost nor hold up a call for nothing."""

import functools
import time

import anyio
import freezegun
import pytest

import bide
from bide import retrying

from ..core.support import (
    Service,
    Slow,
    Stopwatch,
    Throttled,
    async_forms,
    every_form,
    hedged_forms,
    outcome_of,
    together,
)
from ..threads.support import PATIENCE, in_thread
from .support import ASYNC, BLOCKING, bulkheads, without_hanging

LIMITERS = {
    "bucket": lambda **settings: bide.TokenBucket(100, **settings),
    "window": lambda **settings: bide.SlidingWindow(100, 1, **settings),
    "adaptive": lambda **settings: bide.AdaptiveTokenBucket(on=Throttled, **settings),
}
limiters = pytest.mark.parametrize("make", LIMITERS.values(), ids=LIMITERS)


@async_forms
@bulkheads
@pytest.mark.parametrize("limiter", [bide.TokenBucket, bide.SlidingWindow])
async def test_a_caller_that_waits_for_a_token_holds_no_slot(form, make, limiter):
    shared, hosts = make(3), [Service(Slow(0.01)) for _ in range(8)]
    calls = []
    for host in hosts:
        policy = retrying(on=(), limiter=limiter(1, 1), bulkhead=shared)
        calls += [form(policy, host) for _ in range(5)]
    outcomes, times = await together(*calls)
    assert outcomes == ["ok"] * 40
    assert max(times) < 4.5
    assert min(gap for host in hosts for gap in host.gaps) > 0.98


@async_forms
async def test_the_rate_holds_when_many_slots_come_free_at_once(form):
    bulkhead, service = bide.Bulkhead(3), Service()
    holder = retrying(on=(), bulkhead=bulkhead)
    policy = holder.replace(limiter=bide.TokenBucket(1))
    holders = [form(holder, Service(Slow(10))) for _ in range(3)]
    await together(*holders, *(form(policy, service) for _ in range(3)))
    assert service.times == pytest.approx([10, 11, 12], abs=0.02)


def about_to_wait(name):
    """A guard that makes its next caller wait 20 ms."""
    if name == "breaker":
        guard = bide.CircuitBreaker(consecutive=1, open_for=0.02, max_wait=None)
        with pytest.raises(OSError), guard:
            raise OSError
    elif name == "pause":
        guard = bide.TokenBucket(1000)
        guard.pause(0.02)
    else:
        guard = (bide.TokenBucket if name == "bucket" else bide.SlidingWindow)(1, 0.02)
        guard.acquire_sync()
    return guard


async def nothing():
    return "ok"


def wait_at(name, shell, backend):
    guard = about_to_wait(name)
    if shell in BLOCKING:
        return shell(guard, lambda: "ok")
    return anyio.run(shell, guard, nothing, backend=backend)


def back_off(form, backend):
    errors = [OSError]

    def flaky():
        if errors:
            raise errors.pop()
        return "ok"

    async def flaky_async():
        return flaky()

    async def delays():
        return [delay async for delay in bide.delays(0.02, attempts=2)] and "ok"

    policy = retrying(on=OSError, backoff=0.02, total_timeout=60)
    return {
        "blocking": lambda: policy.call_sync(flaky),
        "async": lambda: anyio.run(policy.call, flaky_async, backend=backend),
        "blocking delays": lambda: list(bide.delays(0.02, attempts=2)) and "ok",
        "async delays": lambda: anyio.run(delays, backend=backend),
    }[form]()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_every_wait_ends_after_the_real_delay_under_a_frozen_clock(backend):
    # One test, as freezing is slow. asyncio's own timers need `real_asyncio`.
    waits = [
        functools.partial(wait_at, name, shell, backend)
        for name in ("bucket", "window", "pause", "breaker")
        for shell in (*ASYNC[:3], *BLOCKING[:3])
    ]
    forms = ["blocking", "async", "blocking delays", "async delays"]
    waits += [functools.partial(back_off, form, backend) for form in forms]

    def timed(wait):
        began = time.clock_gettime(time.CLOCK_MONOTONIC)
        return wait(), time.clock_gettime(time.CLOCK_MONOTONIC) - began >= 0.015

    with freezegun.freeze_time("2020-01-01", real_asyncio=True):
        threads = [in_thread(timed, wait) for wait in waits]
        assert [thread.result(PATIENCE) for thread in threads] == [("ok", True)] * len(waits)


def test_max_wait_ends_under_a_frozen_clock():
    bulkhead = bide.Bulkhead(1, max_wait=0.02)
    with freezegun.freeze_time("2020-01-01"), bulkhead, pytest.raises(bide.BulkheadFullError):
        without_hanging(BLOCKING[0], bulkhead, str)


@async_forms
@limiters
async def test_a_hint_that_the_policy_accepts_makes_every_caller_wait(form, make):
    policy, elapsed = retrying(on=Throttled, max_retry_after=3700, limiter=make()), Stopwatch()

    async def service():
        await anyio.sleep(0.1)
        if elapsed() < 1800:
            raise Throttled(1800 - elapsed())
        return "ok"

    async def worker():
        return [await outcome_of(form(policy, service)) for _ in range(10)]

    async def late_worker():
        await anyio.sleep(1)
        return await worker()

    outcomes, times = await together(worker(), late_worker(), late_worker(), late_worker())
    assert outcomes == [["ok"] * 10] * 4
    assert max(times) < 2000


@every_form
@limiters
async def test_a_refusal_after_a_long_hint_gives_the_true_time(form, make):
    policy = retrying(on=Throttled, limiter=make())
    # The adaptive limiter believes a run of refusals, and not a lone one.
    for _ in range(14 if isinstance(policy.limiter, bide.AdaptiveTokenBucket) else 1):
        assert type(await outcome_of(form(policy, Service(Throttled(1800))))) is Throttled
    refusal = await outcome_of(form(policy, Service()))
    assert type(refusal) is bide.RateLimitedError
    assert refusal.retry_after == pytest.approx(1800, abs=1)


@hedged_forms
@pytest.mark.parametrize("latencies", [(2, 2), (2, 0.5), (1.5, 0.5)])
async def test_a_retry_is_free_when_both_copies_were_throttled(form, latencies):
    budget = bide.RetryBudget()
    limiter = bide.TokenBucket(100, burst=10, on=Throttled)
    policy = retrying(on=Throttled, limiter=limiter, budget=budget, hedge=bide.Hedge(1))
    service = Service(*(Slow(latency, Throttled) for latency in latencies), "ok")
    assert await form(policy, service) == "ok"
    assert service.calls == 3
    assert budget.statistics().retries == 1  # the extra copy's


@every_form
async def test_an_error_object_that_is_raised_again_gets_all_its_attempts(form):
    policy, error = retrying(on=OSError, attempts=3, retry_exhausted=False), OSError()
    for _ in range(3):
        service = Service(error)
        assert await outcome_of(form(policy, service)) is error
        assert service.calls == 3


@every_form
async def test_a_cause_that_an_earlier_call_gave_up_on_costs_no_attempts(form):
    policy, cause = retrying(on=OSError, attempts=3, retry_exhausted=False), OSError()
    await outcome_of(form(policy, Service(cause)))

    def wrapped():
        raise OSError from cause

    service = Service(wrapped)
    await outcome_of(form(policy, service))
    assert service.calls == 3


@async_forms
async def test_calls_that_overlap_and_share_an_error_object_each_get_all_attempts(form):
    policy = retrying(on=OSError, attempts=3, backoff=1, retry_exhausted=False)
    error = OSError()
    quick, slow = Service(error), Service(Slow(10, error))
    await together(form(policy, quick), form(policy, slow))
    assert (quick.calls, slow.calls) == (3, 3)


@async_forms
async def test_an_inner_policy_that_gives_up_on_an_old_error_still_stops_the_outer(form):
    policy, error = retrying(on=OSError, attempts=3, retry_exhausted=False), OSError()
    for _ in range(2):
        service = Service(error)
        await outcome_of(form(policy, functools.partial(form, policy, service)))
        assert service.calls == 3
