"""Guards as module globals, which meet one loop and one clock after another."""

import asyncio
import contextlib
import threading
import time

import anyio
import pytest
import trio
import trio.testing

import bide
from bide.testing import run

from .support import Service, Slow, near, outcome_of, together

backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@backends
@pytest.mark.parametrize("kind", [bide.TokenBucket, bide.SlidingWindow])
def test_a_global_starts_afresh_on_each_clock(backend, kind):
    limiter, budget = kind(1, 60), bide.RetryBudget(0, min_per_second=0.001, window=1000)
    breaker = bide.CircuitBreaker(consecutive=2, open_for=[500, 900])
    policy = bide.retrying(on=OSError, attempts=2, limiter=limiter, breaker=breaker, budget=budget)

    async def main():
        service = Service(OSError)
        await outcome_of(policy.call(service))
        limiter.pause(1000)
        return [*service.times, breaker.statistics().retry_after]

    assert [run(main, backend=backend) for _ in range(3)] == [near([0, 60, 500])] * 3


@backends
@pytest.mark.parametrize("window", [None, 60])
def test_a_closed_breaker_counts_exactly_the_failures_on_its_new_clock(backend, window):
    breaker = bide.CircuitBreaker(window=window)

    async def main():
        await outcome_of(breaker(Service(OSError))())
        return breaker.statistics().failures

    assert [run(main, backend=backend) for _ in range(3)] == [1, 1, 1]


def test_force_open_holds_across_clocks():
    breaker = bide.CircuitBreaker(consecutive=1, open_for=60)
    with contextlib.suppress(OSError), breaker:
        raise OSError

    async def force():
        breaker.force_open()

    run(force)
    assert breaker.state == "open"


def test_trios_mock_clock_needs_no_set_up():
    bucket = bide.TokenBucket(1, per=3600)

    async def main():
        await bide.retrying(on=OSError, limiter=bucket).call(Service(OSError, "ok"))
        return trio.current_time()

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == near(3600)


def test_real_time_is_shared_by_every_loop_and_by_blocking_code():
    bucket, threads = bide.TokenBucket(1, per=3600, burst=3), threading.active_count()
    asyncio.run(bucket.acquire())
    trio.run(bucket.acquire)
    assert [bucket.try_acquire(), bucket.try_acquire()] == [True, False]
    assert threading.active_count() <= threads


def test_real_waits_are_never_cut_short():
    policy, times = bide.retrying(on=OSError, backoff=[0.005]), []

    def fail():
        times.append(time.monotonic())
        raise OSError

    async def async_fail():
        fail()

    for backend in ("asyncio", "trio"):
        anyio.run(outcome_of, policy.call(async_fail), backend=backend)
    with pytest.raises(OSError):
        policy.call_sync(fail)
    assert [b - a > 0.00499 for a, b in zip(times[::2], times[1::2], strict=True)] == [True] * 3


def test_a_global_that_had_waiters_works_in_the_next_loop():
    bulkhead = bide.Bulkhead(1)

    async def main():
        return (await together(*(bulkhead(Service(Slow(1)))() for _ in range(2))))[1]

    for backend in ("asyncio", "trio", "asyncio"):
        assert run(main, backend=backend) == near([1, 2])


async def test_virtual_time_does_not_skip_a_blocking_wait_for_another_thread():
    bulkhead, entered = bide.Bulkhead(1, max_wait=30), threading.Event()

    def hold():
        with bulkhead:
            entered.set()
            while not bulkhead.statistics().waiting:
                time.sleep(0.001)

    (thread := threading.Thread(target=hold, daemon=True)).start()
    entered.wait()
    service = Service()
    bulkhead(service.blocking)()
    thread.join()
    assert service.times == [0]


def test_a_task_of_one_trio_run_wakes_a_waiter_of_another():
    bulkhead, parked, service = bide.Bulkhead(1), threading.Event(), Service()

    async def wait():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bulkhead(service))
            await trio.testing.wait_all_tasks_blocked()
            parked.set()

    async def hold():
        async with bulkhead:
            thread.start()
            parked.wait()

    thread = threading.Thread(target=trio.run, args=(wait,), daemon=True)
    trio.run(hold)
    thread.join()
    assert (service.calls, bulkhead.statistics()) == (1, bide.BulkheadStatistics(1, 0, 0))
