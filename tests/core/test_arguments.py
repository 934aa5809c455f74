"""A nonsensical argument fails at once, and the error names it and its value."""

import functools
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from math import inf, nan

import pytest

import bide


async def coroutine_function(*args):
    pass


LIMIT = [-0.5, nan, "5", True]  # what no time limit may be
POSITIVE_LIMIT = [*LIMIT, 0]
NUMBER = [*LIMIT, None, inf, 10**400]
POSITIVE = [*NUMBER, 0]
COUNT_LIMIT = [0, -1, 2.5, "3", True]
COUNT = [*COUNT_LIMIT, None, inf]
ON = ["OSError", OSError(), int, coroutine_function]
BACKOFF = [-1, None, "1", {1}, {1: 2}, bide.Exponential, iter([1])]
FUNCTION = [5, coroutine_function]
JITTER = {"jitter": ["half", None, True, 1.5, -0.1, nan], "rng": [7]}
BOUNDS = {"base_delay": NUMBER, "max_delay": [*NUMBER, 0.05]}
QUEUE = {"max_wait": LIMIT, "max_waiters": [-1, 2.5], "name": [5]}
LIMITER = dict(per=POSITIVE, on=ON, penalty=[*BACKOFF, []], max_pause=NUMBER, **QUEUE)

bucket = bide.TokenBucket(1)
BAD = {
    bide.Exponential: dict(factor=[*POSITIVE, 0.5], **BOUNDS, **JITTER),
    bide.Linear: dict(step=LIMIT, **BOUNDS, **JITTER),
    bide.Fibonacci: BOUNDS | JITTER,
    bide.Decorrelated: dict(rng=[7], **BOUNDS),
    functools.partial(bide.Constant, delay=1): dict(delay=NUMBER, **JITTER),
    functools.partial(bide.delays, reset_after=1): {
        "backoff": BACKOFF,
        "attempts": COUNT_LIMIT,
        "total_timeout": POSITIVE_LIMIT,
        "reset_after": POSITIVE_LIMIT,
    },
    bide.delays().hint: {"seconds": LIMIT},
    bide.retrying(on=()).replace: {
        "on": [*ON, None],
        "attempts": COUNT_LIMIT,
        "backoff": BACKOFF,
        "attempt_timeout": POSITIVE_LIMIT,
        "total_timeout": POSITIVE_LIMIT,
        "until": FUNCTION,
        "retry_after": FUNCTION,
        "max_retry_after": LIMIT,
        "breaker": [bucket, bide.CircuitBreaker],
        "limiter": [100, bide.Bulkhead(1)],
        "bulkhead": [10, bucket],
        "budget": [0.2],
        "hedge": [0.1],
        "retry_exhausted": ["no", None, 1],
        "before_retry": [5],
        "name": [5],
    },
    bide.TryAgain: {"after": LIMIT},
    bide.CircuitBreaker: {
        "name": [5],
        "on": ON,
        "consecutive": COUNT_LIMIT,
        "failure_rate": [*POSITIVE_LIMIT, 1.5],
        "window_calls": COUNT,
        "window": POSITIVE_LIMIT,
        "min_calls": [*COUNT, 10**6],
        "slow_after": POSITIVE_LIMIT,
        "open_for": [*BACKOFF, []],
        "probes": COUNT,
        "successes": COUNT,
        "probe_timeout": POSITIVE_LIMIT,
        "max_wait": LIMIT,
        "shadow": ["yes"],
    },
    functools.partial(bide.TokenBucket, rate=1): dict(
        rate=POSITIVE, burst=[*POSITIVE, 0.5], **LIMITER
    ),
    functools.partial(bide.SlidingWindow, limit=1, per=1): dict(limit=[*POSITIVE, 0.5], **LIMITER),
    functools.partial(bucket.set_rate, rate=1): {"rate": POSITIVE, "per": POSITIVE},
    bucket.pause: {"seconds": NUMBER},
    bucket.take: {"cost": NUMBER},
    bucket.try_acquire: {"cost": NUMBER},
    bucket.acquire_sync: {"cost": NUMBER},
    bucket.take(1).settle: {"actual": NUMBER},
    functools.partial(bide.Bulkhead, limit=1): dict(limit=COUNT, **QUEUE),
    bide.RetryBudget: {"ratio": NUMBER, "min_per_second": NUMBER, "window": POSITIVE, "name": [5]},
    bide.Hedge: {
        "after": LIMIT,
        "quantile": [*POSITIVE, 1.5],
        "extra": COUNT,
        "max_load": POSITIVE,
    },
    functools.partial(bide.fallback, handler=print, on=()): {"handler": [5], "on": ON},
    functools.partial(bide.Keyed, factory=print): {"factory": FUNCTION, "max_keys": COUNT},
}


@pytest.mark.parametrize(
    ("make", "name", "values"),
    [
        pytest.param(make, name, values, id=f"{getattr(make, 'func', make).__name__}-{name}")
        for make, arguments in BAD.items()
        for name, values in arguments.items()
    ],
)
def test_a_bad_argument_is_named(make, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{name} ") as caught:
            make(**{name: value})
        assert repr(value) in str(caught.value)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: bide.Constant("1"), TypeError, "delay must be seconds or a timedelta, not '1'"),
        (lambda: bide.Constant(timedelta(-1)), ValueError, "delay must be at least 0 and finite"),
        (lambda: bide.Hedge(quantile=95), ValueError, "must be above 0 and at most 1, not 95"),
        (lambda: bide.retrying(on=(), backoff=[1, -2]), ValueError, "backoff .* not -2"),
        (lambda: bide.retrying(on=[OSError, None]), TypeError, "on .* not None"),
        (lambda: bide.retrying(), TypeError, "'on'"),
        (lambda: bide.retrying(on=()).replace(tries=3), TypeError, "'tries'"),
        (lambda: bide.retrying(on=(), limiter=[bucket, bucket.take(2)]), ValueError, "twice"),
        (lambda: bide.SlidingWindow(5, 1).set_rate(0.5), ValueError, "at least 1 .* not 0.5"),
        (lambda: bide.Keyed(str)["a"], TypeError, "factory must return a guard or a policy"),
    ],
)
def test_other_mistakes(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


@pytest.mark.parametrize("two", [2.0, timedelta(seconds=2), Decimal(2), Fraction(2)], ids=repr)
def test_a_duration_may_be_written_in_any_way(two):
    def make(two):
        bucket = bide.TokenBucket(1, two, penalty=two, max_pause=two, max_wait=two)
        breaker = bide.CircuitBreaker(window=two, slow_after=two, open_for=two, probe_timeout=two)
        limits = dict.fromkeys(["backoff", "attempt_timeout", "total_timeout"], two)
        extras = {"hedge": bide.Hedge(two), "budget": bide.RetryBudget(window=two)}
        return repr(bide.retrying(on=(), limiter=bucket, breaker=breaker, **limits, **extras))

    assert make(two) == make(2)


def test_infinity_turns_a_limit_off():
    names = ["attempts", "attempt_timeout", "total_timeout", "max_retry_after"]
    policies = [bide.retrying(on=(), **dict.fromkeys(names, off)) for off in (None, inf)]
    assert repr(policies[0]) == repr(policies[1])
