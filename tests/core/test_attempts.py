"""What running code can learn from its attempt and tell it, and how a call is stopped."""

import asyncio
import threading
from types import SimpleNamespace

import anyio
import pytest

import bide
from bide import retrying

from ..threads.support import in_thread, join, wait_until
from .support import (
    Service,
    Slow,
    async_forms,
    every_form,
    function_forms,
    hedged_forms,
    later,
    near,
    outcome_of,
    together,
)


def advancing():
    bide.current_attempt().progress()
    return OSError()


def committing():
    bide.current_attempt().no_retry()
    return OSError()


@function_forms
async def test_a_function_can_reach_its_attempt(form):
    seen = []

    def look():
        attempt = bide.current_attempt()
        seen.append((attempt.number, type(attempt.last_error), attempt.time_left))
        return OSError() if len(seen) == 1 else "ok"

    assert await form(retrying(on=OSError), Service(look)) == "ok"
    assert seen == [(1, type(None), None), (2, OSError, None)]


async def test_the_current_attempt_is_the_innermost():
    async for outer in retrying(on=()):
        async with outer:
            assert bide.current_attempt() is outer
            assert retrying(on=()).call_sync(bide.current_attempt) is not outer
            assert bide.current_attempt() is outer


@every_form
async def test_outside_a_policy_there_is_no_attempt(form):
    await form(retrying(on=OSError), Service(OSError, "ok"))
    with pytest.raises(RuntimeError, match="policy"):
        bide.current_attempt()


@async_forms
async def test_concurrent_calls_each_see_their_own_attempt(form):
    def number():
        return bide.current_attempt().number

    policy = retrying(on=OSError, backoff=0)
    services = Service(OSError, OSError, Slow(1, number)), Service(Slow(2, number))
    outcomes, _ = await together(*(form(policy, service) for service in services))
    assert outcomes == [3, 1]


@function_forms
async def test_progress_restarts_the_count_and_the_backoff(form):
    service = Service(OSError, OSError, advancing, OSError)
    policy = retrying(on=OSError, attempts=3, backoff=[1, 2])
    assert type(await outcome_of(form(policy, service))) is OSError
    assert service.gaps == near([1, 2, 1, 2])


async def test_a_loop_that_keeps_advancing_outlasts_its_attempts():
    done = 0
    async for attempt in retrying(on=OSError, attempts=2):
        async with attempt:
            done += 1
            attempt.progress()
            if done < 20:
                raise OSError
    assert done == 20


@function_forms
async def test_progress_does_not_extend_total_timeout(form):
    service = Service(advancing)
    await outcome_of(form(retrying(on=OSError, backoff=2, total_timeout=5), service))
    assert service.times == near([0, 2, 4])


@function_forms
async def test_nothing_is_retried_past_the_point_of_no_return(form):
    breaker, service = bide.CircuitBreaker(consecutive=5), Service(OSError, committing, "ok")
    assert type(await outcome_of(form(retrying(on=OSError, breaker=breaker), service))) is OSError
    assert (service.calls, breaker.statistics().failures) == (2, 2)


@function_forms
async def test_the_point_of_no_return_holds_for_a_plain_first_attempt(form):
    service = Service(committing, "ok")
    assert type(await outcome_of(form(retrying(on=OSError), service))) is OSError
    assert service.calls == 1


@async_forms
async def test_an_outer_policy_does_not_repeat_an_inner_point_of_no_return(form):
    service = Service(committing, "ok")

    async def body():
        return await retrying(on=OSError).call(service)

    assert type(await outcome_of(form(retrying(on=OSError), body))) is OSError
    assert service.calls == 1


async def test_a_timeout_past_the_point_of_no_return_is_not_retried():
    with pytest.raises(bide.AttemptTimeoutError):
        async for attempt in retrying(on=OSError, attempt_timeout=1):
            async with attempt:
                attempt.no_retry()
                await anyio.sleep(60)
    assert attempt.number == 1


@function_forms
async def test_a_result_that_until_refuses_is_not_retried_past_the_point_of_no_return(form):
    service = Service(lambda: bide.current_attempt().no_retry())
    error = await outcome_of(form(retrying(on=(), until=bool), service))
    assert (type(error), service.calls) == (bide.GaveUpError, 1)


@hedged_forms
async def test_no_copy_starts_past_the_point_of_no_return(form):
    service = Service(Slow(5))

    async def body():
        bide.current_attempt().no_retry()
        return await service()

    assert await form(retrying(on=OSError, hedge=bide.Hedge(1)), body) == "ok"
    assert service.calls == 1


@async_forms
@pytest.mark.parametrize("native", [False, True])
async def test_stop_ends_a_backoff_at_once_with_the_last_error(form, native, anyio_backend_name):
    stop = asyncio.Event() if native and anyio_backend_name == "asyncio" else anyio.Event()
    service, policy = Service(OSError), retrying(on=OSError, backoff=60, stop=stop)
    outcomes, times = await together(form(policy, service), later(5, stop.set))
    assert (type(outcomes[0]), times[0], service.calls) == (OSError, near(5), 1)


@async_forms
async def test_stop_lets_a_running_attempt_finish_and_allows_no_retry(form):
    stop = anyio.Event()
    policy, failing = retrying(on=OSError, stop=stop), Service(Slow(10, OSError))
    calls = form(policy, Service(Slow(10))), form(policy, failing), later(5, stop.set)
    outcomes, times = await together(*calls)
    assert (outcomes[0], type(outcomes[1]), failing.calls) == ("ok", OSError, 1)
    assert times[:2] == near([10, 10])


@async_forms
async def test_stop_ends_a_wait_in_a_guards_queue(form):
    stop, limiter, service = anyio.Event(), bide.TokenBucket(1, 60), Service()
    await limiter.acquire()
    call = form(retrying(on=OSError, limiter=limiter, stop=stop), service)
    outcomes, times = await together(call, later(5, stop.set))
    assert isinstance(outcomes[0], bide.BideError)
    assert (times[0], service.calls, limiter.statistics().waiting) == (near(5), 0, 0)


def test_stop_ends_a_blocking_backoff(events):
    stop, calls = threading.Event(), []

    def fail():
        calls.append(True)
        raise OSError

    thread = in_thread(retrying(on=OSError, backoff=3600, stop=stop).call_sync, fail)
    wait_until(lambda: events)
    stop.set()
    with pytest.raises(OSError):
        join(thread)
    assert len(calls) == 1


def test_stop_must_be_an_event():
    with pytest.raises(TypeError, match="stop"):
        retrying(on=OSError, stop=3)


def response(status, **headers):
    return SimpleNamespace(status_code=status, headers=headers)


@function_forms
async def test_a_hint_is_read_from_a_result_that_until_refused(form, events):
    busy, done = response(202, **{"Retry-After": "30"}), response(200)
    service = Service(busy, done)
    assert await form(retrying(on=(), until=lambda r: r.status_code == 200), service) is done
    assert 30 <= service.gaps[0] <= 40
    assert (events[0].cause, events[0].result) == ("hint", busy)


@function_forms
async def test_a_results_hint_obeys_retry_after_and_max_retry_after(form):
    policy = retrying(on=(), until=lambda r: r.status_code == 200, backoff=1)
    outcomes = response(202, **{"Retry-After": "600"}), response(200)
    assert type(await outcome_of(form(policy, Service(*outcomes)))) is bide.GaveUpError
    await form(policy.replace(retry_after=None), service := Service(*outcomes))
    assert service.gaps == near([1])


@async_forms
@pytest.mark.parametrize("inner_form", async_forms.args[1])
async def test_an_outer_timeout_does_not_repeat_an_inner_point_of_no_return(form, inner_form):
    commits = []

    async def commit():
        bide.current_attempt().no_retry()
        commits.append(True)
        await anyio.sleep(60)

    async def body():
        await inner_form(retrying(on=OSError), commit)

    error = await outcome_of(form(retrying(on=TimeoutError, attempt_timeout=1), body))
    assert (type(error), commits) == (bide.AttemptTimeoutError, [True])


@pytest.mark.parametrize("decorated", [True, False])
async def test_a_task_that_the_function_starts_can_reach_the_attempt(decorated):
    async def fan_out():
        async def child():
            return bide.current_attempt().number

        return (await together(child()))[0]

    policy = retrying(on=())
    assert await (policy(fan_out)() if decorated else policy.call(fan_out)) == [1]


async def test_a_loop_inside_a_decorated_function_is_the_innermost():
    service = Service(committing, "ok")

    @retrying(on=())
    async def outer():
        async for attempt in retrying(on=OSError):
            async with attempt:
                await service()

    assert (type(await outcome_of(outer())), service.calls) == (OSError, 1)
