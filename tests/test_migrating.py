"""Common uses of other libraries, each beside the equivalent that docs/migrating.md gives."""

import asyncio
import contextlib
import itertools
import random
import re
from pathlib import Path

import aiolimiter
import backoff
import freezegun
import pybreaker
import pytest
import stamina
import tenacity
from tenacity import wait_exponential, wait_fixed, wait_random, wait_random_exponential

import bide
from bide import Constant, Exponential, Fibonacci, testing
from bide._timing.backoff import default_rng

MOST_CALLS = 12


def from_the_page(name):
    page = (Path(__file__).parent.parent / "docs" / "migrating.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(rf"```python\n([^`]*class {name}[^`]*)```", page)[1], namespace)
    return namespace[name]


AddedJitter = from_the_page("AddedJitter")


@pytest.fixture(params=[0.1, 0.9])
def times_of_calls(request, monkeypatch):
    """Every jitter draws the same point of its range, so two points show that two ranges agree."""
    share = request.param
    monkeypatch.setattr(random, "random", lambda: share)
    monkeypatch.setattr(random, "uniform", lambda least, most: least + share * (most - least))
    monkeypatch.setattr(default_rng, "random", lambda: 1 - share)  # bide measures from the top
    monkeypatch.setattr("stamina._core._jitter", lambda most: share * most)

    async def run(decorator, polls):
        clock, times = asyncio.get_running_loop().time, []

        @decorator
        async def call():
            times.append(clock())
            if len(times) < MOST_CALLS and not polls:
                raise OSError
            return len(times) == MOST_CALLS

        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", clock)
            with contextlib.suppress(OSError, tenacity.RetryError, bide.GaveUpError):
                await call()
        return times

    return lambda decorator, polls=False: testing.run(run, decorator, polls)


def by_tenacity(attempts, wait):
    return tenacity.retry(stop=tenacity.stop_after_attempt(attempts), wait=wait)


def by_bide(attempts, schedule, **options):
    return bide.retrying(on=OSError, attempts=attempts, backoff=schedule, **options)


SAME_TIMING = {
    "tenacity, bare": (tenacity.retry, by_bide(None, 0)),
    "tenacity, a floor": (
        by_tenacity(6, wait_exponential(multiplier=1, min=4, max=10)),
        by_bide(6, Exponential(1, 10, min_delay=4, jitter="none")),
    ),
    "tenacity, random": (
        by_tenacity(9, wait_random_exponential(multiplier=1, max=60)),
        by_bide(9, Exponential(1, 60)),
    ),
    "tenacity, fixed plus random": (
        by_tenacity(5, wait_fixed(3) + wait_random(0, 2)),
        by_bide(5, Constant(5, min_delay=3, jitter="full")),
    ),
    "tenacity, a floor plus random": (
        by_tenacity(8, wait_exponential(min=4, max=60) + wait_random(0, 2)),
        by_bide(8, AddedJitter(Exponential(1, 60, min_delay=4, jitter="none"), 2)),
    ),
    "tenacity, added jitter": (
        by_tenacity(8, tenacity.wait_exponential_jitter(multiplier=2, max=30)),
        by_bide(8, AddedJitter(Exponential(2, 30, jitter="none"), 1, cap=30)),
    ),
    "tenacity, incrementing": (
        by_tenacity(6, tenacity.wait_incrementing(1, 2, 60)),
        by_bide(6, bide.Linear(1, 60, step=2, jitter="none")),
    ),
    "tenacity, a time limit": (
        tenacity.retry(stop=tenacity.stop_before_delay(30), wait=wait_fixed(7)),
        by_bide(None, 7, total_timeout=30),
    ),
    "stamina, defaults": (
        stamina.retry(on=OSError),
        by_bide(10, AddedJitter(Exponential(0.1, 5, jitter="none"), 1, cap=5), total_timeout=45),
    ),
    "stamina, a first wait above the cap": (
        stamina.retry(on=OSError, attempts=3, wait_initial=10),
        by_bide(3, 5),
    ),
    "stamina, a time limit": (
        stamina.retry(on=OSError, timeout=30, wait_initial=7, wait_max=7),
        by_bide(10, 7, total_timeout=30),
    ),
    "backoff, expo": (
        backoff.on_exception(backoff.expo, OSError, max_tries=5),
        by_bide(5, Exponential(1, 3600)),
    ),
    "backoff, endless with a cap": (
        backoff.on_exception(backoff.expo, OSError, factor=0.1, base=3, max_value=1200),
        by_bide(None, Exponential(0.1, 1200, factor=3)),
    ),
    "backoff, fibo": (
        backoff.on_exception(backoff.fibo, OSError, max_tries=10),
        by_bide(10, Fibonacci(1, 3600)),
    ),
}


@pytest.mark.parametrize(("theirs", "ours"), SAME_TIMING.values(), ids=SAME_TIMING)
def test_the_calls_come_at_the_same_times(theirs, ours, times_of_calls):
    expected = times_of_calls(theirs)
    assert len(expected) >= 3
    assert times_of_calls(ours) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("theirs", "schedule"),
    [
        (backoff.on_predicate(backoff.constant, interval=2, max_tries=5), Constant(2, jitter=1)),
        (backoff.on_predicate(backoff.fibo, max_tries=5, jitter=None), Fibonacci(1, jitter=0)),
    ],
)
def test_polls_come_at_the_same_times(theirs, schedule, times_of_calls):
    ours = bide.retrying(on=(), until=bool, attempts=5, backoff=schedule)
    assert times_of_calls(ours, polls=True) == pytest.approx(times_of_calls(theirs, polls=True))


def test_a_random_wait_with_a_floor_differs_only_where_tenacity_has_no_spread(times_of_calls):
    theirs, ours = (
        [later - earlier for earlier, later in itertools.pairwise(times_of_calls(decorator))]
        for decorator in (
            by_tenacity(9, wait_random_exponential(min=1, max=60)),
            by_bide(9, Exponential(1, 60, min_delay=1)),
        )
    )
    assert theirs[0] == 1 < ours[0] < 2
    assert ours[1:] == pytest.approx(theirs[1:])


@pytest.mark.parametrize(
    ("theirs", "last"),
    [
        (backoff.on_exception(backoff.constant, OSError, interval=7, jitter=None, max_time=30), 30),
        (tenacity.retry(stop=tenacity.stop_after_delay(30), wait=wait_fixed(7)), 35),
    ],
)
def test_bide_makes_no_call_at_or_after_its_time_limit(theirs, last, times_of_calls):
    ours = times_of_calls(by_bide(None, 7, total_timeout=30))
    assert [*ours, last] == pytest.approx(times_of_calls(theirs))


@pytest.mark.parametrize(("rate", "per"), [(20, 60), (8, 1), (1, 4)])
def test_a_bucket_admits_calls_when_aiolimiter_does(rate, per):
    async def admissions(limiter):
        times = []
        for number in range(50):
            await asyncio.sleep(per / 2 if number == 30 else 0)
            async with limiter:
                times.append(asyncio.get_running_loop().time())
        return times

    ours = testing.run(admissions, bide.TokenBucket(rate, per=per, burst=rate))
    assert ours == pytest.approx(testing.run(admissions, aiolimiter.AsyncLimiter(rate, per)))


@pytest.mark.parametrize(("failures", "seconds", "successes"), [(3, 30, 1), (5, 60, 3)])
def test_a_breaker_lets_through_the_calls_that_pybreaker_does(failures, seconds, successes):
    def calls_made(breaker, skip):
        made = []

        @breaker
        def call(number):
            made.append(number)
            if 2 <= number < 25 or number == 33:
                raise OSError

        for number in range(60):
            with contextlib.suppress(OSError, pybreaker.CircuitBreakerError, bide.CircuitOpenError):
                call(number)
            skip(7)
        return made

    with freezegun.freeze_time() as frozen:
        theirs = pybreaker.CircuitBreaker(failures, seconds, success_threshold=successes)
        expected = calls_made(theirs, frozen.tick)
    with testing.instant() as clock:
        ours = bide.CircuitBreaker(
            consecutive=failures, failure_rate=None, open_for=seconds, successes=successes
        )
        assert calls_made(ours, clock.jump) == expected
    assert 20 < len(expected) < 50
