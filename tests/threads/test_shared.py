"""One guard, used at once by plain threads and by asyncio, uvloop and trio loops."""

import asyncio
import contextlib
import random
import sys
import threading
import time
from functools import partial

import anyio
import pytest

import bide
from bide._guards import queue

from ..cancellation.scenarios import assert_idle, in_block, meter, paid
from .support import PATIENCE, enter_and_leave, in_thread, join, wait_until

LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]
THREADS, TASKS = 3, 3
CALLERS = THREADS + TASKS * len(LOOPS)


@pytest.fixture(autouse=True)
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.fixture
def no_second_looks(monkeypatch):
    """Waiters look now and then for a stalled loop, which would hide a lost wake-up."""
    monkeypatch.setattr(queue, "CLAIM_TIME", 100 * PATIENCE)


def crowd(protect, block, rounds, *, refusals=(), cancels=False):
    """Every caller runs the context manager `block()` under `protect`, `rounds` times."""

    @protect
    def blocking():
        with block():
            time.sleep(0)

    @protect
    async def call():
        with block():
            await anyio.lowlevel.checkpoint()

    def thread():
        for _ in range(rounds):
            with contextlib.suppress(refusals):
                blocking()

    async def task(rng):
        for _ in range(rounds):
            limit = rng.choice([None, 0, 0.001]) if cancels else None
            with anyio.move_on_after(limit), contextlib.suppress(refusals):
                await call()

    async def main():
        async with anyio.create_task_group() as group:
            for seed in range(TASKS):
                group.start_soon(task, random.Random(seed))

    loops = [partial(anyio.run, main, backend=name, backend_options=how) for name, how in LOOPS]
    return [in_thread(each) for each in [*loops, *[thread] * THREADS]]


class Gauge:
    def __init__(self):
        self.lock = threading.Lock()
        self.inside = self.peak = self.calls = 0

    @contextlib.contextmanager
    def __call__(self):
        with self.lock:
            self.calls += 1
            self.inside += 1
            self.peak = max(self.peak, self.inside)
        try:
            yield
        finally:
            with self.lock:
                self.inside -= 1


@pytest.mark.usefixtures("no_second_looks")
@pytest.mark.parametrize("limit", [1, 3])
def test_a_bulkhead_keeps_its_limit_and_wakes_everyone(limit):
    bulkhead, gauge = bide.Bulkhead(limit), Gauge()
    join(*crowd(bulkhead, gauge, 30))
    assert gauge.calls == CALLERS * 30
    assert gauge.peak <= limit
    assert_idle(bulkhead)


@pytest.mark.usefixtures("no_second_looks")
@pytest.mark.parametrize(
    ("make", "at_once"),
    [(partial(bide.TokenBucket, 1000), 11), (partial(bide.SlidingWindow, 20, 0.02), 20)],
)
def test_a_limiter_keeps_its_rate_and_wakes_everyone(make, at_once):
    limiter, gauge, began = make(), Gauge(), time.monotonic()

    def block():
        with gauge.lock:
            assert gauge.calls <= at_once + 1000 * (time.monotonic() - began)
        return gauge()

    join(*crowd(limiter, block, 20))
    assert gauge.calls == CALLERS * 20
    assert_idle(limiter)


@pytest.mark.parametrize(
    "make",
    [partial(bide.TokenBucket, 1, 1e6, burst=100), partial(bide.SlidingWindow, 100, 1e6)],
)
def test_a_quota_is_spent_exactly(make):
    gauge = Gauge()
    join(*crowd(make(max_wait=0), gauge, 20, refusals=bide.RateLimitedError))
    assert gauge.calls == 100


def test_one_probe_gets_through():
    breaker = bide.CircuitBreaker(
        consecutive=1, open_for=0, successes=1000, window_calls=1000, probe_timeout=1000
    )
    with pytest.raises(OSError), breaker:
        raise OSError
    gauge = Gauge()
    join(*crowd(breaker, gauge, 30, refusals=bide.CircuitOpenError))
    assert gauge.peak == 1
    assert breaker.statistics().calls == gauge.calls
    assert_idle(breaker)


@pytest.mark.usefixtures("no_second_looks")
def test_the_full_stack_with_failures_and_cancellations():
    bulkhead, bucket, tokens = bide.Bulkhead(3), bide.TokenBucket(5000), meter()
    breaker = bide.CircuitBreaker(consecutive=2, open_for=0.001, max_wait=None)
    policy = bide.retrying(
        on=OSError,
        attempts=2,
        backoff=[0],
        breaker=breaker,
        bulkhead=bulkhead,
        limiter=[bucket, tokens],
    )
    gauge, rng = Gauge(), random.Random(0)

    @contextlib.contextmanager
    def block():
        with gauge():
            yield
        if rng.random() < 0.3:
            raise OSError

    join(*crowd(policy, block, 20, refusals=OSError, cancels=True))
    assert gauge.peak <= 3
    assert paid(tokens) == gauge.calls >= THREADS * 20
    assert_idle(bulkhead, bucket, tokens, breaker)


@contextlib.contextmanager
def stopped_loop(guard):
    """An asyncio loop that is not running, with two waiters in the guard's queue."""
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # "destroyed but it is pending"
    tasks = [loop.create_task(in_block(guard, partial(anyio.sleep, 0))) for _ in range(2)]
    while guard.statistics().waiting < 2:
        loop.run_until_complete(asyncio.sleep(0))
    try:
        yield loop, tasks
    finally:
        loop.close()
        for task in tasks:
            task.get_coro().close()


@pytest.mark.usefixtures("no_second_looks")
def test_the_waiters_of_a_closed_loop_are_dropped():
    bulkhead = bide.Bulkhead(1)
    bulkhead.__enter__()
    with stopped_loop(bulkhead) as (loop, _):
        loop.close()
        behind = in_thread(enter_and_leave, bulkhead)
        wait_until(lambda: bulkhead.statistics().waiting == 1)
        bulkhead.__exit__(None, None, None)
        join(behind)
        assert_idle(bulkhead)


@pytest.mark.parametrize("then", ["resumes", "closes"])
def test_the_waiters_of_a_stopped_loop_are_passed(monkeypatch, then):
    monkeypatch.setattr(queue, "CLAIM_TIME", 0.02)
    bulkhead = bide.Bulkhead(1, max_waiters=3)
    bulkhead.__enter__()
    with stopped_loop(bulkhead) as (loop, tasks):
        behind = in_thread(enter_and_leave, bulkhead)
        wait_until(lambda: bulkhead.statistics().waiting == 3)
        bulkhead.__exit__(None, None, None)
        join(behind)
        if then == "resumes":
            loop.run_until_complete(asyncio.wait_for(asyncio.gather(*tasks), PATIENCE))
        else:
            loop.close()
            with bulkhead:  # they must not keep their room in the queue
                behind = [in_thread(enter_and_leave, bulkhead) for _ in range(3)]
                wait_until(lambda: len(bulkhead._inner.queue.line) == 3)
            join(*behind)
        assert_idle(bulkhead)


def test_a_limiter_passes_a_stopped_loop(monkeypatch):
    monkeypatch.setattr(queue, "CLAIM_TIME", 0.02)
    bucket = bide.TokenBucket(1, per=1e6)
    bucket.acquire_sync()
    with stopped_loop(bucket):
        behind = in_thread(enter_and_leave, bucket)
        bucket.set_rate(1000)
        assert join(behind) == [True]
