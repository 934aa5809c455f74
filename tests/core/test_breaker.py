import asyncio
import contextlib
import random

import anyio
import pytest

import bide
from bide import CircuitBreaker, CircuitOpenError, retrying
from bide.testing import run

from .support import (
    Service,
    Slow,
    Throttled,
    async_forms,
    async_guard_forms,
    every_form,
    for_at_most,
    group,
    guard_forms,
    http_error,
    later,
    near,
    note_on,
    outcome_of,
    pass_time,
    together,
)


def fail(breaker, times=1):
    for _ in range(times):
        with contextlib.suppress(OSError), breaker:
            raise OSError


def tripped(**settings):
    breaker = CircuitBreaker("db", **{"consecutive": 1, "open_for": 10} | settings)
    fail(breaker)
    return breaker


@guard_forms
async def test_it_opens_rejects_and_recovers(form):
    breaker = CircuitBreaker("db", consecutive=2, open_for=[10, 20])
    service = Service("ok", OSError, OSError, OSError, "ok")
    for state in ("closed", "closed", "open"):
        await outcome_of(form(breaker, service))
        assert breaker.state == state
    pass_time(4)
    error = await outcome_of(form(breaker, service))
    assert (type(error), error.name, error.retry_after) == (CircuitOpenError, "db", near(6))
    pass_time(6)
    assert breaker.state is bide.BreakerState.HALF_OPEN
    await outcome_of(form(breaker, service))
    assert breaker.statistics().retry_after == near(20)
    pass_time(20)
    assert await form(breaker, service) == "ok"
    assert (breaker.state, service.calls) == ("closed", 5)


@pytest.mark.parametrize(
    ("settings", "results"),
    [
        ({"failure_rate": 0.5, "window_calls": 4, "min_calls": 4}, ".........x...x....x.x"),
        ({"failure_rate": 0.5, "min_calls": 6}, "...xxx"),
        ({"failure_rate": 0.5, "window_calls": 4}, "x.x."),
        ({"failure_rate": 0.5, "window": 60, "window_calls": 2, "min_calls": 6}, "...xxx"),
        ({"failure_rate": None, "consecutive": 3, "window_calls": 1}, "xx.xx..xxx"),
    ],
)
async def test_it_opens_at_the_last_of_these_results(settings, results):
    breaker = CircuitBreaker(**{"consecutive": None} | settings)
    for result in results:
        assert breaker.state == "closed"
        await outcome_of(breaker(Service(OSError if result == "x" else "ok"))())
    assert breaker.state == "open"


def test_by_default_an_outage_opens_it_and_scattered_failures_do_not():
    breaker, rng = CircuitBreaker(), random.Random(0)
    for _ in range(3000):
        with contextlib.suppress(OSError), breaker:
            if rng.random() < 0.1:
                raise OSError
    with pytest.raises(CircuitOpenError):
        fail(breaker, 100)


@every_form
@pytest.mark.parametrize(
    ("breaker_on", "policy_on", "error", "failures"),
    [
        (None, OSError, OSError(), 1),
        (None, OSError, group(OSError()), 1),
        (None, OSError, ValueError(), 0),
        (None, (), ValueError(), 1),
        (None, OSError, http_error(503), 1),
        (None, OSError, http_error(429), 0),
        (None, OSError, http_error(403), 1),
        (None, OSError, http_error(403, {"X-RateLimit-Remaining": "0"}), 0),
        (None, OSError, http_error(403, {"Retry-After": "0"}), 0),
        (None, OSError, Throttled(), 0),
        (None, (), bide.TryAgain(), 0),
        (Exception, (), group(bide.TryAgain()), 0),
        (ValueError, OSError, OSError(), 0),
        (ValueError, OSError, ValueError(), 1),
        (OSError, OSError, http_error(429), 1),
    ],
)
async def test_what_a_failure_is(form, breaker_on, policy_on, error, failures):
    breaker, limiter = CircuitBreaker(on=breaker_on), bide.TokenBucket(1, on=Throttled)
    policy = retrying(on=policy_on, attempts=1, breaker=breaker, limiter=limiter)
    await outcome_of(form(policy, Service(error)))
    assert (breaker.statistics().calls, breaker.statistics().failures) == (1, failures)


@guard_forms
@pytest.mark.parametrize("error", [bide.RateLimitedError, group(CircuitOpenError()), SystemExit])
async def test_a_rejection_further_in_is_neutral(form, error):
    breaker = CircuitBreaker(on=Exception)
    fail(breaker)
    before = breaker.statistics()
    with pytest.raises((bide.RejectedError, ExceptionGroup, SystemExit)):
        await form(breaker, Service(error))
    assert breaker.statistics() == before


async def test_an_unmet_until_means_that_the_dependency_answered():
    breaker = CircuitBreaker(consecutive=1)
    await outcome_of(retrying(on=(), until=bool, breaker=breaker).call(Service(None)))
    assert breaker.statistics() == bide.BreakerStatistics("closed", 5, 0, 0, None, 0, 0)


@guard_forms
async def test_a_slow_call_is_a_failure_but_keeps_its_result(form):
    breaker = CircuitBreaker(consecutive=1, slow_after=2)
    for seconds, state in [(1.5, "closed"), (1.5, "closed"), (2.5, "open")]:
        assert await form(breaker, Service(Slow(seconds))) == "ok"
        assert breaker.state == state


@async_forms
@pytest.mark.parametrize(
    ("limit", "queued", "state"),
    [("attempt_timeout", 9, "open"), ("total_timeout", 4, "open"), ("total_timeout", 6, "closed")],
)
async def test_it_sees_hangs_that_had_a_fair_share_of_the_time(form, limit, queued, state):
    breaker, bucket = CircuitBreaker(on=KeyError, consecutive=1), bide.TokenBucket(1)
    bucket.pause(queued)
    with pytest.raises(TimeoutError):
        policy = retrying(on=(), breaker=breaker, limiter=bucket, **{limit: 10})
        await form(policy, Service(Slow(99)))
    assert breaker.state == state


@async_guard_forms
async def test_a_stampede_at_reopening_sends_one_probe(form):
    breaker, service = tripped(), Service(Slow(1))
    pass_time(10)
    outcomes, _ = await together(*(form(breaker, service) for _ in range(100)))
    assert (outcomes[0], service.calls) == ("ok", 1)
    assert {(type(each), each.retry_after) for each in outcomes[1:]} == {(CircuitOpenError, 10)}


@async_guard_forms
async def test_a_cancelled_probe_lets_the_next_caller_probe(form):
    breaker = tripped()
    pass_time(10)
    await for_at_most(1, form(breaker, Service(Slow(9))))
    assert breaker.state == "half_open"
    assert await form(breaker, Service()) == "ok"


@async_guard_forms
async def test_a_hanging_probe_lets_a_waiter_probe_after_probe_timeout(form):
    breaker = tripped(probe_timeout=5, max_wait=None)
    _, times = await together(form(breaker, Service(Slow(99))), form(breaker, Service()))
    assert times == near([109, 15])


@every_form
async def test_a_probe_is_not_used_up_by_a_call_that_another_guard_refuses(form):
    breaker, bucket = tripped(), bide.TokenBucket(1, max_wait=0)
    bucket.pause(60)
    pass_time(10)
    with pytest.raises(bide.RateLimitedError):
        await form(retrying(on=(), breaker=breaker, limiter=bucket), Service())
    assert await breaker(Service())() == "ok"


@async_guard_forms
@pytest.mark.parametrize("stale", ["ok", OSError])
async def test_a_result_from_before_the_trip_changes_nothing(form, stale, events):
    breaker = CircuitBreaker(consecutive=1, open_for=10)
    await together(form(breaker, Service(Slow(4, stale))), form(breaker, Service(OSError)))
    assert breaker.statistics() == bide.BreakerStatistics("open", 0, 0, 1, near(6), 0, 0)
    assert [event.new for event in events] == ["open"]


@guard_forms
@pytest.mark.parametrize(("max_wait", "times"), [(None, [10]), (10.5, [10]), (9, [])])
async def test_max_wait_waits_for_recovery_or_refuses_at_once(form, max_wait, times):
    breaker, service = tripped(max_wait=max_wait), Service()
    outcome = await outcome_of(form(breaker, service))
    assert outcome == "ok" if times else type(outcome) is CircuitOpenError
    assert (service.times, service.elapsed()) == (near(times), near(sum(times)))


@async_guard_forms
async def test_waiters_probe_one_at_a_time_and_then_all_go(form):
    breaker, service = tripped(max_wait=None), Service(Slow(1, OSError), Slow(1))
    calls = [form(breaker, service) for _ in range(4)]
    outcomes, _ = await together(*calls, later(10.5, breaker.statistics))
    assert service.times == near([10, 21, 22, 22])
    assert outcomes[-1] == bide.BreakerStatistics("half_open", 0, 0, 1, None, 1, 3)


@async_guard_forms
async def test_a_waiter_leaves_when_a_failed_probe_makes_its_wait_too_long(form):
    breaker, service = tripped(max_wait=15), Service(Slow(1, OSError))
    outcomes, times = await together(form(breaker, service), form(breaker, service))
    assert {type(outcome) for outcome in outcomes} == {OSError, CircuitOpenError}
    assert times == near([11, 11])


@guard_forms
async def test_in_shadow_it_records_and_never_rejects(form):
    breaker = tripped(shadow=True)
    assert (await form(breaker, Service()), breaker.state) == ("ok", "open")
    pass_time(10)
    assert (await form(breaker, Service()), breaker.state) == ("ok", "closed")
    breaker.force_open()
    assert await retrying(on=OSError, breaker=breaker).call(Service(OSError, "ok")) == "ok"


@guard_forms
async def test_force_open_lasts_until_reset(form):
    breaker = CircuitBreaker(consecutive=2)
    fail(breaker)
    breaker.force_open()
    pass_time(1000)
    error = await outcome_of(form(breaker, Service()))
    assert (type(error), error.retry_after) == (CircuitOpenError, None)
    assert (breaker.state, breaker.statistics().retry_after) == ("open", None)
    breaker.reset()
    fail(breaker)
    assert breaker.statistics() == bide.BreakerStatistics("closed", 1, 1, 1, None, 0, 0)


async def test_reset_releases_those_who_wait():
    breaker = CircuitBreaker(max_wait=None)
    breaker.force_open()
    _, times = await together(breaker(Service())(), breaker(Service())(), later(7, breaker.reset))
    assert times == near([7, 7, 7])


@every_form
@pytest.mark.parametrize(
    ("backoff", "max_wait", "times"),
    [(1, 0, [0]), (1, 8, [0]), (1, 9.5, [0, 10]), (11, 0, [0, 11])],
)
async def test_a_retry_waits_for_the_reopening_only_if_it_may(form, backoff, max_wait, times):
    breaker = CircuitBreaker(consecutive=1, open_for=10, max_wait=max_wait)
    service = Service(error := OSError(), "ok")
    policy = retrying(on=Exception, backoff=backoff, breaker=breaker)
    outcome = await outcome_of(form(policy, service))
    assert (service.times, service.elapsed()) == (near(times), near(times[-1]))
    assert outcome == "ok" if times[-1] else outcome is error and "circuit" in note_on(error)


@pytest.mark.parametrize(("max_wait", "ends_at"), [(0, 0), (None, 7)])
async def test_a_retry_meets_a_breaker_that_was_forced_open(max_wait, ends_at):
    breaker = CircuitBreaker(max_wait=max_wait)
    service = Service(lambda: breaker.force_open() or OSError(), "ok")
    policy = retrying(on=OSError, backoff=1, breaker=breaker)
    outcomes, times = await together(policy.call(service), later(7, breaker.reset))
    assert (outcomes[0] == "ok", times[0]) == (bool(ends_at), near(ends_at))


async def test_a_plain_with_in_the_async_loop_is_rejected_and_probes():
    policy = retrying(on=(), breaker=(breaker := tripped()), attempt_timeout=5)

    async def call():
        async for attempt in policy:
            with attempt:
                await anyio.sleep(1)

    assert type(await outcome_of(call())) is CircuitOpenError
    pass_time(10)
    await call()
    assert breaker.state == "closed"


async def test_a_blocking_caller_does_not_wait_for_a_probe_of_its_own_loop():
    breaker = tripped(max_wait=None)
    pass_time(10)
    outcomes, _ = await together(breaker(Service(Slow(2)))(), later(1, fail, breaker))
    assert type(outcomes[1]) is RuntimeError
    assert "async with" in str(outcomes[1])


@async_forms
@pytest.mark.parametrize(("max_wait", "times"), [(18, []), (20, [21])])
async def test_max_wait_covers_all_of_an_attempts_waits_for_the_breaker(form, max_wait, times):
    pass_time(100)
    breaker, bucket, service = tripped(max_wait=max_wait), bide.TokenBucket(1), Service()
    bucket.pause(12)
    policy = retrying(on=(), breaker=breaker, limiter=bucket)
    await together(form(policy, service), later(11, fail, breaker))
    assert service.times == near(times)


async def test_by_default_the_failure_rate_applies_from_twenty_calls():
    breaker = CircuitBreaker(consecutive=None)
    fail(breaker, 19)
    assert breaker.state == "closed"
    fail(breaker)
    assert breaker.state == "open"


async def test_a_decorrelated_open_time_starts_from_its_base():
    breaker = CircuitBreaker(consecutive=1, open_for=bide.Decorrelated(0.1, 60))
    for _ in range(20):
        fail(breaker)
        assert 0.1 <= breaker.statistics().retry_after <= 0.3
        breaker.reset()


def test_a_plain_with_does_not_count_an_error_that_replaced_task_cancel():
    breaker = CircuitBreaker()

    async def call():
        with breaker:
            asyncio.current_task().cancel()
            try:
                await asyncio.sleep(1)
            finally:
                raise OSError

    async def main():
        error = await outcome_of(asyncio.create_task(call()))
        return type(error), breaker.statistics().calls

    assert run(main, backend="asyncio") == (OSError, 0)


async def test_by_default_the_open_time_grows_from_half_a_second_to_two_and_a_half():
    breaker, waits = CircuitBreaker(consecutive=1), []
    for _ in range(12):
        fail(breaker)
        waits.append(breaker.statistics().retry_after)
        pass_time(waits[-1])
    assert 0.25 <= waits[0] <= 0.5
    assert all(1.25 <= wait <= 2.5 for wait in waits[7:])
